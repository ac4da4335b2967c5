"""Describe a job of `lmp train-ddp`: its processes, its rendezvous address and its outcome."""

import errno
import ipaddress
import json
import re
import socket
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import psutil

from lmp.errors import InputError, Interrupted, LmpError, Retry, RunError
from lmp.terminal import parse_time

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([^]]+)\]|([^:\s]+)):([0-9]{1,5})", text)
        if not match or not 0 < int(match[3]) < 2**16:
            raise InputError(f'--rendezvous takes HOST:PORT, such as node1:29500, not "{text}".')
        return cls(match[1] or match[2], int(match[3]))

    def resolve(self) -> tuple[socket.AddressFamily, str]:
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f'--rendezvous: "{self.host}" is not a known host ({error}).'
            ) from None
        family, *_, (number, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, str(number)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(address: Address, *, alone: bool) -> socket.socket:
    """Listen on that address only. Left to itself, torch's store would listen on all."""
    family, number = address.resolve()
    if alone and not ipaddress.ip_address(number).is_loopback:
        raise InputError("--rendezvous is where other hosts find this one. Add --nnodes.")
    # Debian gives a machine's own name a loopback address, which means nothing to other hosts.
    named = address.host not in (number, "localhost")
    everywhere = named and not alone and ipaddress.ip_address(number).is_loopback
    try:
        return socket.create_server(
            ("" if everywhere else number, address.port), family=family, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise RunError(
                f"Port {address.port} on {address.host} is in use. Give --rendezvous another."
            ) from error
        raise InputError(
            f"This host cannot listen on {address} ({errno.errorcode.get(error.errno or 0)}). "
            "--rendezvous must be an address of the host with --node-rank 0."
        ) from error


def interface_settings(number: str) -> dict[str, str]:
    """Return the variables that make gloo and NCCL use the interface with this IP address.

    By default they go by the host name, which may lead to loopback or to another network.
    """
    wanted = LOOPBACK if ipaddress.ip_address(number).is_loopback else number
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == wanted for address in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
    return {}


@dataclass(frozen=True)
class Job:
    nproc: int
    """This host starts this many processes. Other hosts may start a different number."""
    nnodes: int = 1
    node_rank: int = 0
    rendezvous: Address = Address(LOOPBACK, 0)  # noqa: RUF009
    timeout: float = 60
    restarts: int = 0

    @classmethod
    def parse(cls, **given: Any) -> "Job":
        """Build a job from the values as they are typed on the command line."""
        if "rendezvous" in given:
            given["rendezvous"] = Address.parse(given["rendezvous"])
        if "timeout" in given:
            given["timeout"] = parse_time(given["timeout"], "--timeout")
        return cls(**given)

    def __post_init__(self) -> None:
        if self.node_rank >= self.nnodes:
            raise InputError(
                f"--node-rank ({self.node_rank}) counts from 0, so it must be below --nnodes "
                f"({self.nnodes})."
            )
        if self.nnodes > 1 and not self.rendezvous.port:
            raise InputError(
                "Several hosts need --rendezvous HOST:PORT: the address of the host with "
                "--node-rank 0, and a free port there."
            )


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    message: str = ""
    accident: bool = False
    """This is true if a process or host was lost, so that a restart might succeed."""
    changes: dict[str, Any] | None = None
    """These are the settings of a `Retry`."""

    @classmethod
    def of(cls, error: LmpError) -> "Outcome":
        return cls(error.exit_status, str(error), changes=getattr(error, "changes", None))

    @classmethod
    def by_accident(cls, message: str) -> "Outcome":
        return cls(RunError.exit_status, message.rstrip(), accident=True)

    @classmethod
    def published(cls, store: Any) -> "Outcome | None":
        return cls(**json.loads(store.get("outcome"))) if store.check(["outcome"]) else None

    def publish(self, store: Any) -> None:
        """Make this the outcome of the job, unless another was published first."""
        store.compare_set("outcome", "", json.dumps(asdict(self)))

    def error(self) -> LmpError:
        if self.status > 128:
            return Interrupted(self.message, self.status - 128)
        if self.changes:
            return Retry(self.message, self.changes)
        return (InputError if self.status == InputError.exit_status else RunError)(self.message)
