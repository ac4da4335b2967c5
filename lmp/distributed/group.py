"""Join the process group of a job that `lmp train-ddp` or torchrun has started."""

import json
import os
import platform
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from datetime import timedelta
from importlib.metadata import version
from itertools import count
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist

from lmp import terminal
from lmp.distributed.job import LOOPBACK, interface_settings
from lmp.distributed.layout import STRATEGIES, Method, Rank, host_label
from lmp.distributed.strategy import Strategy, Value
from lmp.errors import InputError, LostContact, RunError
from lmp.hardware import devices, host
from lmp.settings import differences

# This timeout is for a process that hangs. The launcher notices a dead process or host far sooner.
_STEP_LIMIT = timedelta(minutes=30)
# Preparing data or writing a checkpoint can take any length of time.
_NO_LIMIT = timedelta(days=20)
_PEER_GONE = re.compile(
    "closed by peer|reset by peer|Broken pipe|pair closure|Timed out waiting|connectFullMesh"
)
_MISCONFIGURED = re.compile("/dev/shm|ncclInvalid|no socket interface")
_joinings = count()


def run_in_group(work: Callable[[Strategy], Value], method: Method) -> Value:
    """Call `work` together with the job's other processes, or alone if there is no job."""
    if (rank := Rank.from_environment()) is None:
        return work(Strategy())
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), host.cores())
        torch.set_num_threads(max(1, cores // rank.local_processes))
    if rank.processes == rank.local_processes:
        for name, value in interface_settings(LOOPBACK).items():
            os.environ.setdefault(name, value)
    if devices.is_present(f"cuda:{rank.local_number}"):
        torch.cuda.set_device(rank.local_number)
    with terminal.quiet() if rank.number else nullcontext(), _naming_lost_contact(rank):
        store = _open_store()
        hosts, method = _introduce(store, rank, method)
        layout = method.layout(rank.processes, rank.local_processes)
        gpus = dist.is_nccl_available() and torch.cuda.is_available()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if gpus else "gloo",
            store=store,
            rank=rank.number,
            world_size=rank.processes,
            timeout=_STEP_LIMIT,
        )
        slow_group = dist.new_group(backend="gloo", timeout=_NO_LIMIT)
        strategy = resolve_name(STRATEGIES[layout.strategy])(rank, layout, hosts, slow_group)
        result = work(strategy)
        strategy.barrier()
        # This is skipped after a failure, since it could wait for processes that are gone.
        dist.destroy_process_group()
    return result


def subgroup(groups: Sequence[Sequence[int]]) -> Any:
    """Make all of `groups`, as every process must, and return the one that has this process."""
    ranks = [list(group) for group in groups]
    return dist.new_subgroups_by_enumeration(ranks, timeout=_STEP_LIMIT)[0]


def _open_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=_STEP_LIMIT))
    # torchrun may keep one store through its restarts, and a script may train twice.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"lmp/{attempt}/{next(_joinings)}", store)


def _introduce(store: dist.Store, rank: Rank, method: Method) -> tuple[list[str], Method]:
    """Check that all ranks run the same versions. Return each one's host, and rank 0's method.

    This exchange must work between any two versions of lmp.
    """
    versions = {package: version(package) for package in ("lmp", "torch")}
    versions["python"] = ".".join(platform.python_version_tuple()[:2])
    name = host_label(rank.host, socket.gethostname())
    own = {"host": name, "versions": versions, "method": asdict(method)}
    store.set(f"card/{rank.number}", json.dumps(own))
    cards = [json.loads(store.get(f"card/{number}")) for number in range(rank.processes)]
    for card in cards:
        if lines := differences(cards[0]["versions"], card["versions"]):
            heading = f"The software on {card['host']} differs from that on {cards[0]['host']}:"
            raise InputError("\n".join([heading, *lines, "Install the same on every host."]))
    return [card["host"] for card in cards], Method(**cards[0]["method"])


@contextmanager
def _naming_lost_contact(rank: Rank) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, so only the text tells a lost connection from a bug.
        if not (isinstance(error, dist.DistError) or _PEER_GONE.search(str(error))):
            raise
        cause = re.sub(r"^\[\S+\] ", "", str(error)).splitlines()[0].partition(". ")[0]
        if own := " ".join(str(error).partition("Last error:")[2].split()):  # This is NCCL's.
            cause = own
            if _MISCONFIGURED.search(str(error)):  # No restart would help.
                remedy = " In Docker, give --shm-size=1g." * ("/dev/shm" in cause)
                raise InputError(f"NCCL fails on rank {rank.number}: {cause}{remedy}") from error
            if "ncclRemoteError" not in str(error) and not _PEER_GONE.search(cause):
                raise RunError(f"NCCL fails on rank {rank.number}: {cause}") from error
        raise LostContact(f"Rank {rank.number} lost contact with another one: {cause}") from error
