"""Describe how a job's processes are arranged, and this one's rank. Nothing here needs torch."""

import os
import shlex
from dataclasses import dataclass

from lmp.errors import InputError
from lmp.hardware.gpus import Gpu

STRATEGIES = {
    "ddp": "lmp.distributed.ddp:Ddp",
    "fsdp": "lmp.distributed.fsdp:Fsdp",
    "pipeline": "lmp.distributed.pipeline:Pipeline",
}


@dataclass(frozen=True)
class Method:
    """This is the strategy that the user asks for, before the number of processes is known."""

    strategy: str = "ddp"
    stages: int | None = None

    def __post_init__(self) -> None:
        if self.stages and self.strategy != "pipeline":
            raise InputError("--stages is the length of a pipeline. Add --strategy pipeline.")

    def layout(self, processes: int, local_processes: int) -> "Layout":
        stages = (self.stages or processes) if self.strategy == "pipeline" else 1
        if processes % stages:
            raise InputError(
                f"--stages ({stages}) must divide the number of processes ({processes})."
            )
        strategy = "ddp" if self.strategy == "pipeline" and stages == 1 else self.strategy
        return Layout(strategy, processes, local_processes, stages)


@dataclass(frozen=True)
class Layout:
    strategy: str = "single"
    processes: int = 1
    local_processes: int = 1
    stages: int = 1
    gpu: Gpu | None = None
    """A dry run plans as if each process had this GPU."""

    @property
    def replicas(self) -> int:
        """Return the number of data-parallel replicas, among which a batch is divided."""
        return self.processes // self.stages

    @property
    def shards(self) -> int:
        """Return the number of parts into which the weights and optimizer state are divided."""
        return self.processes if self.strategy == "fsdp" else self.stages

    def how_to_resume(self, name: str) -> str:
        if self.strategy == "single":
            return f"lmp train --name {shlex.quote(name)}"
        if self.processes > self.local_processes:
            return "the same command on every host"
        options = f"--nproc {self.processes} --strategy {self.strategy}"
        options += f" --stages {self.stages}" if 1 < self.stages < self.processes else ""
        return f"lmp train-ddp {options} --name {shlex.quote(name)}"

    def __str__(self) -> str:
        copies = f" of {self.stages} stages" if self.strategy == "pipeline" else ""
        return self.strategy + copies


@dataclass(frozen=True)
class Rank:
    """This is a process's place in a job, from the variables that torchrun or lmp sets."""

    number: int
    processes: int
    local_number: int
    local_processes: int
    host: int

    @classmethod
    def from_environment(cls) -> "Rank | None":
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        missing = [name for name in names if not os.environ.get(name, "").isdecimal()]
        if (
            missing
            and not {"RANK", "WORLD_SIZE"} & {*missing}
            and int(os.environ["WORLD_SIZE"]) > 1
        ):
            raise InputError(
                f"RANK and WORLD_SIZE say that this process is one of a job, but it lacks "
                f"{' and '.join(missing)}. Start it with torchrun, or set those too. To train "
                "alone, unset WORLD_SIZE."
            )
        return None if missing else cls(*(int(os.environ[name]) for name in names))


def is_main_process() -> bool:
    """Return whether this process is rank 0, or runs alone."""
    rank = Rank.from_environment()
    return rank is None or rank.number == 0


def host_label(number: int, name: str) -> str:
    return f"host {number} ({name})"
