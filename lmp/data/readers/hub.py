"""Read a data set on the Hugging Face Hub at a pinned revision, as if its files were local.

The `datasets` library says which files make up a split, and `huggingface_hub` fetches them.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

from lmp import storage
from lmp.data.cache import Metadata, cached
from lmp.data.readers.files import FileSource
from lmp.data.readers.listing import UNREADABLE, File, format_of, training_split
from lmp.data.readers.sampling import packing_ratio
from lmp.data.readers.source import ReadStats
from lmp.data.readers.table import Record, Table
from lmp.errors import InputError, LmpError, RunError
from lmp.settings import DataSettings

_SPEC = re.compile(
    r"hf:(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?"
    r"(?::(?P<config>[^:]*)(?::(?P<split>[^:]*))?)?"
)
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class HubFile(File):
    url: str
    streams: bool
    """If true, only the part that is read is fetched. Otherwise the Hub's cache keeps it all."""

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        from huggingface_hub import HfFileSystem, hf_hub_download

        try:
            if self.streams:
                stored = BufferedReader(HfFileSystem().open(self.url))
            else:
                name, commit, path = re.split(
                    r"@(\w{40})/", self.url.removeprefix("hf://datasets/")
                )
                place = hf_hub_download(name, path, repo_type="dataset", revision=commit)
                stored = Path(place).open("rb")  # noqa: SIM115
            with stored:
                yield stored
        except Exception as error:
            if type(error).__module__.startswith(("huggingface_hub", "httpx", "requests")):
                raise _interruption(self.name, error) from error
            raise


class HubSource(FileSource):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        if not (parts := _SPEC.fullmatch(spec)):
            raise InputError(
                f"{spec} is not of the form hf:NAME[@REVISION][:CONFIG[:SPLIT]], "
                "as in hf:HuggingFaceFW/fineweb:sample-10BT:train."
            )
        self._name, revision, self._config, self._split = parts.groups("")
        self._commit = revision if _COMMIT.fullmatch(revision) else self._pin(revision)
        self.spec = f"hf:{self._name}@{self._commit}:{self._config}:{self._split}".rstrip(":")
        self.settings = settings

    def content(self) -> str:
        return self.spec

    @cached_property
    def files(self) -> list[File]:  # type: ignore[override]
        urls = self._index["urls"]
        if any(format_of(url) in UNREADABLE or f"@{self._commit}/" not in url for url in urls):
            return [File(self.spec, 0, "arrow")]  # Only `datasets` can open archives and the like.
        streams = bool(self.settings.max_bytes or self.settings.max_documents)
        names = (f"hf:{self._name}{url.partition(self._commit)[2]}" for url in urls)
        pairs = zip(names, urls, strict=True)
        return [HubFile(name, 0, format_of(Path(url).name), url, streams) for name, url in pairs]

    @property
    def text_bytes(self) -> int:
        """Estimate how much text the split holds, from the size of its first file."""
        first = replace(self.files[0], size=self._index.get("first_size", 0))
        return len(self._index["urls"]) * first.size * packing_ratio(first)

    def table(self, file: File, stats: ReadStats) -> Table:
        if isinstance(file, HubFile):
            table = super().table(file, stats)
        else:
            table = Table(file.name, "row", self._rows, self.settings, stats)
        return replace(table, features=self._features) if self._index["features"] else table

    def _features(self) -> Any:
        from datasets import Features

        return Features.from_dict(self._index["features"])

    def _rows(self, *_: object) -> Iterator[Record]:
        try:
            rows = self._builder().as_streaming_dataset(self._index["split"])
            # Decoding the images or audio beside the text would be slow and need more packages.
            yield from enumerate(rows.decode(False) if rows.features else rows, 1)
        except Exception as error:
            raise _interruption(self.spec, error) from error

    @cached_property
    def _index(self) -> Metadata:
        """This lists the split's files and features. It is cached, for use without a network."""

        def ask(_: Path) -> Metadata:
            from huggingface_hub import HfFileSystem

            with self._opening():
                builder = self._builder()
            files = {str(split): urls for split, urls in builder.config.data_files.items()}
            prefix = f"hf:{self._name}:{self._config}:"
            split = training_split(list(files), f"hf:{self._name}", prefix, self._split)
            features = builder.info.features and builder.info.features.to_dict()
            urls = list(files[split])
            with self._opening():
                size = HfFileSystem().size(urls[0]) if urls[0].startswith("hf://") else 0
            return {"split": split, "urls": urls, "features": features, "first_size": size}

        return cached("hub", self.spec, ask)[1]

    def _builder(self) -> Any:
        import datasets

        url = f"hf://datasets/{self._name}"  # A bare name could also mean a local folder.
        try:
            return datasets.load_dataset_builder(url, self._config or None, revision=self._commit)
        except ValueError as error:
            configs = datasets.get_dataset_config_names(url, revision=self._commit)
            if self._config in configs or not (self._config or configs[1:]):
                raise
            raise InputError(
                f"hf:{self._name} needs one of its configurations ({', '.join(configs)}), "
                f"as in hf:{self._name}:{configs[0]}."
            ) from error

    def _pin(self, revision: str) -> str:
        """Return the commit of `revision`. Without a network, that is the one seen last."""
        from huggingface_hub import HfApi

        memo = storage.cache_root() / "revisions" / storage.digest(self._name, revision)[:32]
        with self._opening():
            try:
                info = HfApi().dataset_info(self._name, revision=revision or None, timeout=30)
            except Exception as error:
                if getattr(error, "response", None) is None and memo.exists():
                    return memo.read_text()
                raise
        with suppress(RunError):
            storage.write_text(memo, str(info.sha))
        return str(info.sha)

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except LmpError:
            raise
        except Exception as error:  # The libraries below share no narrower class of errors.
            raise InputError(
                f"Could not open hf:{self._name} ({reason(error)}). Check its name and the "
                "connection. For a gated or private one, accept its licence on the Hub and run "
                "`hf auth login`."
            ) from error


def _interruption(name: str, error: Exception) -> RunError:
    return RunError(
        f"Reading {name} failed ({reason(error)}). Check the connection, and that you have "
        "accepted its licence if it is gated. Then run the same command again."
    )


def reason(error: BaseException) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
