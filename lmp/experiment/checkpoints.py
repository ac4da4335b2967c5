"""Store each checkpoint as one folder of safetensors files and their checksums.

The frozen weights are one file beside the folders, which all of them share.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from lmp import ownership, storage
from lmp.errors import InputError, NewerFormat
from lmp.experiment.contents import CHECKPOINT, CLEANED, DAMAGED_STEP, FROZEN, STEP
from lmp.tensorfile import Tensors, open_tensors, write_tensors
from lmp.terminal import log

if TYPE_CHECKING:
    from torch import Tensor
FORMAT = 2  # Version 1 has the frozen weights in each checkpoint, among the others.
PARTS = ("model", "frozen", "optimizer", "average", "buffers")
UNTRAINED = ("frozen", "buffers")
"""With either "model" or "average", these parts make a whole model."""
_STATE = "state.json"
_QUICKLY_READ_BYTES = 2**25


class TrainState(BaseModel, defer_build=True):
    """This is a run's state apart from its tensors. The step gives the position in the data."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    seconds_left: float | None = None  # of --time
    finished: bool = False
    scores: dict[str, float] = {}  # the latest validation scores
    best_step: int | None = None
    best_loss: float | None = None  # at the best step, whichever score chose that
    best_score: float | None = None
    stale_evaluations: int = 0
    earlier_updates: int = 0  # of the run whose optimizer this one took over
    averaged: int = 0  # how many sets of weights the average holds
    loss_scale: float | None = None
    steps_at_scale: int = 0
    record_sizes: dict[str, int] = {}  # the sizes of the metrics and event files at this step
    conditions: dict[str, Any] = {}  # the machine and the settings that decide the rounding


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState
    checksums: dict[str, str]

    @classmethod
    def open(cls, path: Path, parts: Collection[str] = PARTS) -> "Checkpoint":
        """Open a checkpoint, and verify the checksums of those `parts` that it has."""
        stored = storage.read_sealed(path / _STATE, FORMAT)
        try:
            state = TrainState.model_validate(stored["progress"])
            checkpoint = cls(path, state, dict(stored["sha256"]))
        except (KeyError, TypeError, ValueError, ValidationError) as error:
            raise InputError(f"{path / _STATE} is damaged.") from error
        if path.name != _folder_name(checkpoint.state.step):
            raise InputError(f"{path} is damaged: it holds step {checkpoint.state.step}.")
        if (path.parent / CLEANED).exists() and not checkpoint.file("optimizer").exists():
            checkpoint.checksums.pop("optimizer", None)
        for part in filter(checkpoint.checksums.__contains__, parts):
            file = checkpoint.file(part)
            if not file.is_file() or storage.file_sha256(file) != checkpoint.checksums[part]:
                raise InputError(f"{file} is missing or damaged: it fails its checksum.")
        return checkpoint

    def check_quickly(self) -> None:
        """Raise if a file is missing or cut short, or if a small one fails its checksum."""
        for part in self.checksums:
            if self.names(part) and self.file(part).stat().st_size <= _QUICKLY_READ_BYTES:
                self.open(self.path, [part])

    @property
    def is_cleaned(self) -> bool:
        return "optimizer" not in self.checksums and (self.path.parent / CLEANED).exists()

    def file(self, part: str) -> Path:
        return (self.path.parent if part == "frozen" else self.path) / f"{part}.safetensors"

    def names(self, part: str) -> list[str]:
        if part not in self.checksums:
            return []
        with open_tensors(self.file(part), "np") as file:
            return list(file.keys())

    def weight(self, name: str, shape: tuple[int, ...], trained: str = "model") -> "Tensor":
        """Return a weight or a buffer, from whichever part has it."""
        return self.tensor(self._untrained.get(name, trained), name, shape)

    @cached_property
    def _untrained(self) -> dict[str, str]:
        return {name: part for part in UNTRAINED for name in self.names(part)}

    def tensor(self, part: str, name: str, shape: tuple[int, ...]) -> "Tensor":
        with open_tensors(self.file(part)) as file:
            if name not in file.keys():  # noqa: SIM118
                raise InputError(f"{self.file(part)} has no {name}, which the model needs.")
            tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise InputError(f"{name} in {self.file(part)} does not have the model's shape.")
        return tensor


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        """Return the steps of the checkpoints. The user's files may keep a deleted one's folder."""
        folders = filter(CHECKPOINT.are_in, self.path.glob("step-*"))
        names = (re.fullmatch(STEP, folder.name) for folder in folders)
        return sorted(int(name[1]) for name in names if name)

    def at(self, step: int, parts: Collection[str] = PARTS) -> Checkpoint:
        if step not in self.steps():
            kept = ", ".join(map(str, self.steps())) or "none"
            why = " The run was cleaned by lmp clean." * (self.path / CLEANED).exists()
            raise InputError(f"{self.path} has no checkpoint at step {step} (kept: {kept}).{why}")
        return Checkpoint.open(self.folder(step), parts)

    def newest(self, parts: Collection[str] = PARTS) -> Checkpoint | None:
        """Return the newest intact checkpoint, and warn of each damaged one after it."""
        for step in reversed(steps := self.steps()):
            try:
                return self.at(step, parts)
            except NewerFormat:
                raise
            except InputError as error:
                if step == steps[0]:
                    raise InputError(
                        f"{error} No intact checkpoint is left. Restore one from a copy, "
                        f"or delete {self.path} to train from the start."
                    ) from error
                log.warning(f"{error} Using the checkpoint before it.")
        return None

    def last(self, parts: Collection[str]) -> Checkpoint:
        if not (steps := self.steps()):
            raise InputError(f"{self.path.parent} has no checkpoint yet. Train it further.")
        return self.sound(steps[-1], parts)

    def sound(self, step: int, parts: Collection[str]) -> Checkpoint:
        """Open a checkpoint. If it is damaged, say which one can be used instead."""
        try:
            return self.at(step, parts)
        except NewerFormat:
            raise
        except InputError as error:
            if step not in self.steps():
                raise
            raise InputError(f"{error} {self._remedy(damaged=step)}") from error

    def _remedy(self, damaged: int) -> str:
        name, steps = self.path.parent.name, self.steps()
        for step in reversed(steps):
            with suppress(InputError):
                if step != damaged and self.at(step, ("model", *UNTRAINED)):
                    remedy = f"Step {step} is sound: give --checkpoint {step}, or {name}:{step}."
                    again = f" To train the rest again: lmp train --name {shlex.quote(name)}"
                    return remedy + again * (damaged == steps[-1])
        return "No intact checkpoint is left. Restore one from a copy."

    def frozen_checksum(self) -> str | None:
        """Return the checksum of the frozen weights, if a checkpoint vouches for them."""
        steps = self.steps()
        return self.at(steps[-1], ()).checksums.get("frozen") if steps else None

    def save_frozen(self, tensors: Tensors) -> str:
        path = self.path / "frozen.safetensors"
        ownership.refuse_foreign(path, FROZEN, "file of frozen weights")
        with storage.staged(path) as aside:
            return write_tensors(aside, tensors, {"writtenBy": "lmp"})

    def save(self, state: TrainState, parts: Mapping[str, Tensors], frozen: str | None) -> None:
        """`frozen` is the checksum of the frozen weights, if the run has any."""
        with CHECKPOINT.staged(self.folder(state.step)) as aside:
            aside.mkdir()
            checksums = {"frozen": frozen} if frozen else {}
            for part, tensors in parts.items():
                checksums[part] = write_tensors(aside / f"{part}.safetensors", tensors)
            stored = {"format": FORMAT, "progress": state.model_dump(), "sha256": checksums}
            storage.write_sealed(aside / _STATE, stored)

    def prune(self, keep: int, spared: Collection[int | None]) -> None:
        """Remove all but the `keep` newest checkpoints, and those of the `spared` steps."""
        with storage.writing(self.path):
            for step in self.steps()[:-keep]:
                # Windows refuses while a program has a file of it open. The next save tries again.
                with suppress(PermissionError):
                    if step not in spared:
                        CHECKPOINT.remove(self.folder(step))

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resumed run is about to write again."""
        with storage.writing(self.path):
            for folder in (self.folder(later) for later in self.steps() if later > step):
                names = (folder.with_name(f"damaged-{n}-{folder.name}") for n in count(1))
                CHECKPOINT.move(folder, next(name for name in names if not name.exists()))

    def set_aside(self) -> list[Path]:
        """Return the folders of the damaged checkpoints that were renamed."""
        folders = self.path.glob("damaged-*/")
        return [folder for folder in folders if re.fullmatch(DAMAGED_STEP, folder.name)]

    def clean(self, dropped: Collection[int], stripped: Collection[int]) -> None:
        """Delete the `dropped` steps, the optimizer state of the `stripped`, and the damaged.

        The note of that is written first, so that what is missing never passes for damage.
        """
        if dropped or stripped:
            ownership.refuse_foreign(self.path / CLEANED, ownership.SEALED, "note of lmp clean")
            storage.write_sealed(self.path / CLEANED, {"format": FORMAT})
        with storage.writing(self.path):
            for folder in (*map(self.folder, dropped), *self.set_aside()):
                CHECKPOINT.remove(folder)
            for step in stripped:
                self.at(step, ()).file("optimizer").unlink(missing_ok=True)

    def folder(self, step: int) -> Path:
        return self.path / _folder_name(step)


def _folder_name(step: int) -> str:
    return f"step-{step:08}"
