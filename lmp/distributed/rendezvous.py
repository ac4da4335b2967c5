"""Let the hosts of a job find each other, notice a lost one, and agree on how the job ended.

Torch's own rendezvous listens on every interface, and cannot tell one host why another has failed.
"""

import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistError, Store, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from lmp.distributed.job import Job, Outcome, listen
from lmp.distributed.layout import host_label
from lmp.terminal import duration, log

_BEAT_SECONDS = 0.05
# After a broken connection, its cause has this long to come to light.
_GRACE_SECONDS = 3
# However short --timeout is, a store that is slow to answer is not yet a lost one.
_ANSWER_SECONDS = 9


class Rendezvous(StaticTCPRendezvous):
    """The first host serves a store. Only a thread talks to it, since a cut link blocks a call."""

    def __init__(self, job: Job) -> None:
        listener = None if job.node_rank else listen(job.rendezvous, alone=job.nnodes == 1)
        port = listener.getsockname()[1] if listener else job.rendezvous.port
        address, patience = job.rendezvous.resolve()[1], max(job.timeout, _ANSWER_SECONDS)
        super().__init__(address, port, job.node_rank, job.nnodes, "lmp", int(patience))
        self.label, self.gathered = host_label(job.node_rank, socket.gethostname()), False
        self._job, self._first = job, f"the first host ({job.rendezvous})"
        self._answered = time.monotonic()
        self._proposed: Outcome | None = None
        self._agreed: Future[Outcome] = Future()
        threading.Thread(target=self._take_part, args=[listener], daemon=True).start()

    def next_rendezvous(self) -> RendezvousInfo:
        store = TCPStore(self.master_addr, self.master_port, timeout=self.timeout)
        place = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(store, self.rank, self.world_size, place)

    def end(self, outcome: Outcome) -> None:
        """End the job on every host with this outcome, unless it has one already."""
        self._proposed = self._proposed or outcome

    def outcome(self) -> Outcome | None:
        """Wait for a moment, and return how the job ended if it has."""
        with suppress(TimeoutError):
            return self._agreed.result(_BEAT_SECONDS)
        silent = time.monotonic() - self._answered > self.timeout.total_seconds()
        return self._proposed or _lost(self._first) if silent and self.rank else None

    def _take_part(self, listener: socket.socket | None) -> None:
        try:
            store = self._serve(listener) if listener else self._join()
            outcome = store if isinstance(store, Outcome) else self._beat(store)
            del store  # That frees the port for a restart.
            self._agreed.set_result(outcome)
        except DistError:
            self._agreed.set_result(_lost(self._first))
        except Exception as error:
            self._agreed.set_exception(error)

    def _serve(self, listener: socket.socket) -> Store:
        address = self.master_addr, self.master_port
        store = TCPStore(*address, None, True, master_listen_fd=listener.detach())
        store.set("address/0", self.master_addr)
        store.set("hosts", str(self.world_size))
        if self.world_size > 1:
            log.info(
                f"Waiting at {self._job.rendezvous} for {self.world_size - 1} more of the hosts."
            )
        return store

    def _join(self) -> Store | Outcome:
        job, address = self._job, (self.master_addr, self.master_port)
        log.info(f"Joining the first host at {job.rendezvous}, which shows the progress.")
        deadline, reason = time.monotonic() + job.timeout, "the job there has ended"
        while not self._proposed and time.monotonic() < deadline:
            self._answered = time.monotonic()
            try:
                # Torch retries slowly and noisily, so it is called only once the port is open.
                with socket.create_connection(address, _GRACE_SECONDS) as probe:
                    own = probe.getsockname()[0]
                store = TCPStore(*address, timeout=timedelta(seconds=_GRACE_SECONDS))
                hosts = int(store.get("hosts"))
                if not Outcome.published(store):
                    break
            except (OSError, DistError) as error:
                reason = str(error).partition("\n")[0] or "no answer"
            time.sleep(4 * _BEAT_SECONDS)
        else:
            return self._proposed or Outcome.by_accident(
                f"Found no first host at {job.rendezvous} in {duration(job.timeout)} ({reason}). "
                "Start it with --node-rank 0, or raise --timeout."
            )
        if hosts != job.nnodes:
            message = f"--nnodes is {job.nnodes} on {self.label} and {hosts} on the first host."
            self.end(Outcome(2, f"{message} Give every host the same."))
        elif store.add(f"claims/{self.rank}", 1) > 1:  # The job goes on without this host.
            message = (
                f"The job at {job.rendezvous} has a host with --node-rank {self.rank} already."
            )
            return Outcome(2, f"{message} Give every host its own.")
        store.set(f"address/{self.rank}", own)
        store.set("address/0", self.master_addr)  # Its workers use the interface that we reach.
        return store

    def _beat(self, store: Store) -> Outcome:
        labels = [f"label/{host}" for host in range(self.world_size)]
        store.set(labels[self.rank], self.label)
        store.add("present", 1)
        changed: dict[str, tuple[int, float]] = {}
        while True:
            store.add(f"beat/{self.rank}", 1)
            self._answered = time.monotonic()
            if not self.rank:
                self._watch(store, changed)
            if self._proposed:
                self._proposed.publish(store)
            if outcome := Outcome.published(store):
                break
            if not self.gathered and store.check(labels):
                self._first, self.gathered = store.get(labels[0]).decode(), True
            time.sleep(_BEAT_SECONDS)
        # The first host keeps the store open until the others have read the outcome.
        with suppress(DistError):
            store.add("present", -1)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self.rank and store.add("present", 0) and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS)
        return outcome

    def _watch(self, store: Store, changed: dict[str, tuple[int, float]]) -> None:
        """On the first host, end the job if another host has not joined, or has gone silent."""

        def age(key: str) -> float:
            if (count := store.add(key, 0)) != changed.get(key, (None,))[0]:
                changed[key] = count, time.monotonic()
            return time.monotonic() - changed[key][1]

        job, broken = self._job, store.check(["broken"])
        patience = min(job.timeout, _GRACE_SECONDS) if broken else job.timeout
        silent = [host for host in range(1, job.nnodes) if age(f"beat/{host}") > patience]
        if silent and store.check([label := f"label/{silent[0]}"]):
            self.end(_lost(store.get(label).decode()))
        elif silent:
            waited = f"Waited {duration(job.timeout)} at {job.rendezvous}, and no host came with"
            ranks = f"--node-rank {', '.join(map(str, silent))}"
            self.end(Outcome.by_accident(f"{waited} {ranks}. Start it, or raise --timeout."))
        elif broken and age("since broken") > 2 * _GRACE_SECONDS:
            self.end(Outcome.by_accident(store.get("broken").decode()))


def _lost(label: str) -> Outcome:
    return Outcome.by_accident(f"Lost {label}: it has died, or the link to it is cut.")
