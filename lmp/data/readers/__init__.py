"""Turn any DATA argument into documents, or into tables of rows. See docs/data-formats.md.

listing, hub → files → decoding → plain                   → documents
                                → json_records, delimited → table → columns → documents, examples
                     → columnar                           →
"""

from lmp.data.manifest import Manifest, prepared_folder
from lmp.data.readers.files import FileSource, LocalSource, PreparedSource, PythonSource
from lmp.data.readers.hub import HubSource
from lmp.data.readers.source import ReadStats, Source
from lmp.settings import DataSettings

__all__ = ["ReadStats", "Source", "open_source"]


def open_source(spec: str, settings: DataSettings) -> FileSource:
    """Find the data that `spec` names, without reading it yet."""
    if spec.startswith("builtin:"):
        return PythonSource(spec, settings)
    if spec.startswith("hf:"):
        return HubSource(spec, settings)
    if folder := prepared_folder(spec):
        return PreparedSource(folder, Manifest.read(folder).shards)
    return LocalSource(spec, settings)
