"""What `lmp train-ddp` is asked to start, and the ways in which that can end."""

from dataclasses import dataclass
from typing import Any

from lmp.config import layers
from lmp.errors import InputError, Interrupted, LmpError, RunError
from lmp.parallel.network import LOOPBACK, Address

_ANY_LOCAL_PORT = Address(LOOPBACK, 0)


@dataclass(frozen=True)
class Job:
    processes: int
    """On this host. Other hosts may have other numbers."""
    hosts: int = 1
    host: int = 0
    rendezvous: Address = _ANY_LOCAL_PORT
    timeout: float = 60
    restarts: int = 0

    @classmethod
    def parse(cls, **given: Any) -> "Job":
        """From the values as they are typed."""
        if "rendezvous" in given:
            given["rendezvous"] = Address.parse(given["rendezvous"])
        if "timeout" in given:
            try:
                given["timeout"] = layers.parse_time(given["timeout"])
            except InputError as error:
                raise InputError(str(error).replace(layers.TIME, "--timeout", 1)) from None
        return cls(**given)

    def __post_init__(self) -> None:
        if self.host >= self.hosts:
            raise InputError(
                f"--node-rank ({self.host}) counts from 0, so it must be below --nnodes "
                f"({self.hosts})."
            )
        if self.hosts > 1 and not self.rendezvous.port:
            raise InputError(
                "Several hosts need --rendezvous HOST:PORT: the address of the host with "
                "--node-rank 0, and a free port there."
            )


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    message: str = ""
    accident: bool = False
    """Whether a process or host was lost, so that another attempt might fare better."""

    @classmethod
    def of(cls, error: LmpError) -> "Outcome":
        return cls(error.exit_status, str(error))

    def error(self) -> LmpError:
        if self.status > 128:
            return Interrupted(self.message, self.status - 128)
        return (InputError if self.status == InputError.exit_status else RunError)(self.message)


class Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @classmethod
    def by_accident(cls, message: str) -> "Ended":
        return cls(Outcome(RunError.exit_status, message, accident=True))
