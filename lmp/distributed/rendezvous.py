"""Let the launchers of a job find each other, exchange heartbeats, and learn how the job ended.

They talk through torch's TCPStore, which the first host serves and the workers use as well.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import DistError, TCPStore

from lmp.distributed.job import Ended, Job, Outcome, interface_settings, listen
from lmp.distributed.layout import host_label
from lmp.errors import InputError
from lmp.terminal import duration, log

Value = TypeVar("Value")
_RETRY_SECONDS = 0.1
_FAREWELL_SECONDS = 3
_ANSWER_SECONDS = 9


@dataclass(frozen=True)
class HostInfo:
    """Each host publishes this about itself."""

    label: str
    hosts: int
    processes: int
    own_address: str
    main_address: str


class Rendezvous:
    """This connects the hosts for one attempt at a job. Methods raise `Ended` once it is over."""

    def __init__(self, job: Job) -> None:
        self._job, self._address = job, job.rendezvous
        self.label = host_label(job.node_rank, socket.gethostname())
        self._store: Any = None
        self._hosts: list[HostInfo] = []
        self._beats: dict[int, tuple[int, float]] = {}

    def gather(self) -> None:
        """Wait until every host has joined."""
        job = self._job
        deadline = time.monotonic() + job.timeout
        addresses = self._connect(deadline) if job.node_rank else self._serve()
        info = HostInfo(self.label, job.nnodes, job.nproc, *addresses)
        # However short the timeout, a store that is slow to answer is not yet a lost one.
        patience = max(job.timeout, _ANSWER_SECONDS)
        self._ask(lambda: self._sign_in(info), patience)
        while missing := self._ask(self._missing, patience):
            self._raise_if_ended(patience)
            if job.node_rank == 0 and time.monotonic() > deadline:
                raise Ended.by_accident(
                    f"Waited {duration(job.timeout)} at {self._address}, and no host came with "
                    f"--node-rank {', '.join(map(str, missing))}. Start it, or raise --timeout."
                )
            time.sleep(_RETRY_SECONDS)
        found = self._ask(lambda: self._store.multi_get(self._keys("card")), patience)
        self._hosts = [HostInfo(**json.loads(text)) for text in found]

    def environments(self) -> list[dict[str, str]]:
        """Return the environment variables that torchrun would give each of this host's workers."""
        job, hosts = self._job, self._hosts
        # The first host is reached on the interface that the others see it on.
        own = hosts[job.node_rank].own_address if job.node_rank else hosts[-1].main_address
        first = sum(info.processes for info in hosts[: job.node_rank])
        common = {
            "MASTER_ADDR": hosts[job.node_rank].main_address,
            "MASTER_PORT": str(self._address.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "WORLD_SIZE": str(sum(info.processes for info in hosts)),
            "LOCAL_WORLD_SIZE": str(job.nproc),
            "GROUP_RANK": str(job.node_rank),
            **interface_settings(own),
        }
        return [
            common | {"RANK": str(first + number), "LOCAL_RANK": str(number)}
            for number in range(job.nproc)
        ]

    def check(self, patience: float) -> None:
        """Send a heartbeat. A host that is silent for `patience` seconds counts as lost."""
        if self._job.nnodes == 1:
            return
        self._ask(lambda: self._store.add(f"beat/{self._job.node_rank}", 1), patience)
        self._raise_if_ended(patience)
        if self._job.node_rank == 0:
            beats, now = self._store.multi_get(self._keys("beat")), time.monotonic()
            for host, beat in enumerate(map(int, beats)):
                last, since = self._beats.setdefault(host, (beat, now))
                if beat != last:
                    self._beats[host] = beat, now
                elif now - since > patience:
                    raise self._lost(self._hosts[host].label)

    def close(self, outcome: Outcome) -> Outcome:
        """Tell the other hosts how the job ended, and return the outcome that was told first."""
        if self._store is not None and self._job.nnodes > 1:
            with suppress(Ended):
                outcome = self._ask(lambda: self._announce(outcome), _FAREWELL_SECONDS)
            deadline = time.monotonic() + _FAREWELL_SECONDS
            serves = self._job.node_rank == 0
            while serves and self._awaits_readers() and time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
        self._store = None  # which frees the port
        return outcome

    def _serve(self) -> tuple[str, str]:
        listener = listen(self._address, alone=self._job.nnodes == 1)
        number = self._address.resolve()[1]
        self._address = self._address._replace(port=listener.getsockname()[1])
        self._store = TCPStore(
            number,
            self._address.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._store.set("hosts", str(self._job.nnodes))
        if self._job.nnodes > 1:
            log.info(f"Waiting at {self._address} for {self._job.nnodes - 1} more of the hosts.")
        return number, number

    def _connect(self, deadline: float) -> tuple[str, str]:
        target = self._address.resolve()[1], self._address.port
        log.info(f"Joining the first host at {self._address}, which shows the progress.")

        def attempt() -> tuple[Any, str]:
            # Torch retries slowly and noisily, so it is called only once the port is open.
            with socket.create_connection(target, _FAREWELL_SECONDS) as probe:
                own = probe.getsockname()[0]
            store = TCPStore(*target, timeout=timedelta(seconds=_FAREWELL_SECONDS))
            store.wait(["hosts"])
            if store.check(["outcome"]):
                raise OSError("the job there has ended")
            return store, own

        while True:
            try:
                self._store, own = _within(_ANSWER_SECONDS, attempt)
                return own, target[0]
            except (OSError, DistError) as error:
                if time.monotonic() > deadline:
                    reason = str(error).partition("\n")[0] or "no answer"
                    raise Ended.by_accident(
                        f"Found no first host at {self._address} in {duration(self._job.timeout)} "
                        f"({reason}). Start it with --node-rank 0, or raise --timeout."
                    ) from None
            time.sleep(2 * _RETRY_SECONDS)

    def _sign_in(self, info: HostInfo) -> None:
        if (hosts := int(self._store.get("hosts"))) != info.hosts:
            raise InputError(
                f"--nnodes is {info.hosts} on {self.label} and {hosts} on the first host. "
                "Give every host the same."
            )
        if self._store.add(f"claims/{self._job.node_rank}", 1) > 1:
            self._store = None  # the job belongs to the host that came first, and goes on
            raise InputError(
                f"The job at {self._address} has a host with --node-rank {self._job.node_rank} "
                "already. Give every host its own."
            )
        self._store.add(f"beat/{self._job.node_rank}", 1)
        self._store.set(f"card/{self._job.node_rank}", json.dumps(asdict(info)))

    def _missing(self) -> list[int]:
        return [host for host, key in enumerate(self._keys("card")) if not self._store.check([key])]

    def _raise_if_ended(self, patience: float) -> None:
        if self._ask(lambda: self._store.check(["outcome"]), patience):
            raise Ended(Outcome(**json.loads(self._ask(self._read_outcome, patience))))

    def _read_outcome(self) -> bytes:
        return self._store.get("outcome")

    def _announce(self, outcome: Outcome) -> Outcome:
        first = self._store.compare_set("outcome", "", json.dumps(asdict(outcome)))
        self._store.add(f"left/{self._job.node_rank}", 1)
        return Outcome(**json.loads(first))

    def _awaits_readers(self) -> bool:
        pairs = zip(self._keys("card"), self._keys("left"), strict=True)
        return any(self._store.check([a]) and not self._store.check([b]) for a, b in pairs)

    def _keys(self, kind: str) -> list[str]:
        return [f"{kind}/{host}" for host in range(self._job.nnodes)]

    def _ask(self, question: Callable[[], Value], patience: float) -> Value:
        try:
            return _within(patience, question)
        except (TimeoutError, DistError):
            self._store = None
            first = self._hosts[0].label if self._hosts else f"the first host ({self._address})"
            raise self._lost(first) from None

    def _lost(self, label: str) -> Ended:
        return Ended.by_accident(f"Lost {label}: it has died, or the link to it is cut.")


def _within(seconds: float, call: Callable[[], Value]) -> Value:
    """Call with a time limit. Over a cut link the store can ignore its own for many minutes."""
    future: Future[Value] = Future()

    def attempt() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return future.result(seconds)
