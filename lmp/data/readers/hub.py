"""Stream data sets from the Hugging Face Hub at a pinned revision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmp.data.readers import fields
from lmp.data.readers.source import Fragment, ReadStats, Record, Source, Table
from lmp.errors import InputError, LmpError, RunError
from lmp.settings import DataSettings

_SPEC = re.compile(
    r"hf:(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?"
    r"(?::(?P<config>[^:]*)(?::(?P<split>[^:]*))?)?"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30


class HubSource(Source):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        if not (parts := _SPEC.fullmatch(spec)):
            raise InputError(
                f"{spec} is not of the form hf:NAME[@REVISION][:CONFIG[:SPLIT]], "
                "as in hf:HuggingFaceFW/fineweb:sample-10BT:train."
            )
        self._name, revision, self._config, self._split = parts.groups("")
        self._commit = revision if _COMMIT.fullmatch(revision) else self._pin(revision)
        self.spec = self._spec_for(self._split)
        self.settings = settings

    def content(self) -> str:
        return self.spec

    def read(self, stats: ReadStats) -> Iterator[Fragment]:
        with self._opening():
            dataset = self._load()
            sample = fields.Sample(self._records(dataset))
        field = sample.choose(self.settings.field, f"hf:{self._name}")
        yield from fields.documents(sample.records, field, f"hf:{self._name}, row", stats)

    def tables(self, stats: ReadStats, column: str | None) -> Iterator[Table]:
        with self._opening():
            dataset = self._load()
        yield Table(f"hf:{self._name}", "row", self._records(dataset))

    def _pin(self, revision: str) -> str:
        from huggingface_hub import HfApi

        with self._opening():
            info = HfApi().dataset_info(
                self._name, revision=revision or None, timeout=_TIMEOUT_SECONDS, expand=["sha"]
            )
        return str(info.sha)

    def _load(self) -> Any:
        import datasets

        splits = datasets.load_dataset(
            self._name, self._config or None, revision=self._commit, streaming=True
        )
        names = list(map(str, splits))
        split = self._split or (names[0] if len(names) == 1 else "train")
        if split not in names:
            raise InputError(
                f'hf:{self._name} has no split "{split}" (found: {", ".join(names)}). '
                f"Choose one, as in {self._spec_for(names[0])}."
            )
        # Decoding the images or audio beside the text would be slow and need more packages.
        return splits[split].decode(False) if splits[split].features else splits[split]

    def _records(self, dataset: Any) -> Iterator[Record]:
        try:
            yield from enumerate(dataset, 1)
        except Exception as error:
            raise RunError(
                f"Reading hf:{self._name} failed ({_reason(error)}). "
                "Check the connection, then run the same command again."
            ) from error

    def _spec_for(self, split: str) -> str:
        return f"hf:{self._name}@{self._commit}:{self._config}:{split}".rstrip(":")

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except LmpError:
            raise
        except Exception as error:  # The libraries below share no narrower class of errors.
            raise InputError(
                f"Could not open hf:{self._name} ({_reason(error)}). Check its name, revision and "
                "configuration, and the connection. A private or gated one needs `hf auth login`."
            ) from error


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
