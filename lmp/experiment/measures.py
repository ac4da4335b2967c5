"""Keep what `lmp eval` has measured of a run, each score with its checkpoint, data and method."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, ValidationError

from lmp import storage
from lmp.data.cache import checksums
from lmp.data.readers.listing import Listing
from lmp.errors import InputError, RunError
from lmp.experiment.contents import RUN

FORMAT = 1
FILE_NAME = "measures.json"
_SIZES = ("examples", "bytes", "tokens")
_HEADLINES = (
    "acc_norm",
    "acc",
    "accuracy",
    "bits_per_byte",
    "ndcg_at_10",
    "spearman",
    "f1",
    "bleu",
)


class Measure(BaseModel, defer_build=True):
    name: str
    """This is the benchmark or the task of the harness, or else the data."""
    data: list[str]
    data_sha256: str
    method: dict[str, Any]
    step: int
    is_average: bool
    weights: str
    """This is their checksum."""
    scores: dict[str, int | float]

    @property
    def headline(self) -> str:
        return next((name for name in _HEADLINES if name in self.scores), next(iter(self.scores)))

    @property
    def size(self) -> str:
        return next((f"{self.scores[unit]:,} {unit}" for unit in _SIZES if unit in self.scores), "")

    @property
    def basis(self) -> str:
        """Scores compare only if this is equal."""
        size = next((self.scores[unit] for unit in _SIZES if unit in self.scores), None)
        return storage.digest(self.name, self.data_sha256, self.method, size)

    def describe(self) -> str:
        method = (f"{key} {value}" for key, value in self.method.items())
        return ", ".join(filter(None, [*self.data, self.size, *method]))


def of_result(
    result: Mapping[str, Any], specs: Sequence[str], method: Mapping[str, Any], **weights: Any
) -> list[Measure]:
    """Files are named without their folders, since measures are published."""
    data = [spec if spec.startswith("hf:") else PurePath(spec).name for spec in specs]
    stem = data[0].partition(".")[0] if data else ""
    name = result.get("benchmark", stem)
    name = f"{name} {stem}" if name in ("answers", "multiple-choice") else name
    said = ("context", "harness", "chat_template")
    method = {**method, **{key: result[key] for key in said if result.get(key)}}
    local = [spec for spec in specs if not spec.startswith(("hf:", "builtin:"))]
    sums = [checksums(spec, [file.path for file in Listing(spec).files]) for spec in local]
    content, found = storage.digest(sums, [spec for spec in specs if spec not in local]), []
    for own, scores in result.get("tasks", {name: result}).items():
        numbers = {k: v for k, v in scores.items() if isinstance(v, int | float) and k not in said}
        if numbers := {key: value for key, value in numbers.items() if key != "step"}:
            found.append(
                Measure(
                    name=own,
                    data=data,
                    data_sha256=content,
                    method=method,
                    scores=numbers,
                    **weights,
                )
            )
    return found


def read(folder: Path) -> list[Measure]:
    if not (path := folder / FILE_NAME).exists() or not RUN.may_write(path):
        return []
    try:
        return [
            Measure.model_validate(own) for own in storage.read_sealed(path, FORMAT)["measures"]
        ]
    except (KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{path} is damaged. Delete it, and run lmp eval again.") from error


def keep(folder: Path, new: Sequence[Measure]) -> None:
    """A run in a read-only folder keeps nothing."""
    if RUN.may_write(path := folder / FILE_NAME):
        with (
            suppress(RunError, OSError),
            storage.lock(folder.with_name(f".{folder.name}.measures"), wait=True),
        ):
            latest = {(own.basis, own.weights): own.model_dump() for own in (*read(folder), *new)}
            storage.write_sealed(path, {"format": FORMAT, "measures": [*latest.values()]})
