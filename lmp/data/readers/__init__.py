"""Turn any DATA argument into a stream of documents. See docs/data-formats.md.

listing → decoding → plain                            → fragments of documents
                   → json_records, delimited → fields →
        → columnar, hub                      → fields →
"""

from lmp.data.readers.decoding import codec_name
from lmp.data.readers.hub import HubSource
from lmp.data.readers.local import LocalSource, PythonSource
from lmp.data.readers.source import ReadStats, Source
from lmp.settings import DataSettings

__all__ = ["ReadStats", "Source", "open_source"]


def open_source(spec: str, settings: DataSettings) -> Source:
    """Find the data that `spec` names, without reading it yet."""
    if settings.encoding is not None:
        settings = settings.model_copy(update={"encoding": codec_name(settings.encoding)})
    if spec.startswith("builtin:"):
        return PythonSource(spec, settings)
    if spec.startswith("hf:"):
        return HubSource(spec, settings)
    return LocalSource(spec, settings)
