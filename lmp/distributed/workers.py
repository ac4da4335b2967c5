"""Fork a launcher's workers from one preloaded process, and define what runs inside each."""

import atexit
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import forkserver, resource_tracker
from typing import Any

import psutil

from lmp import terminal
from lmp.distributed.job import Outcome, interface_settings
from lmp.errors import LmpError, LostContact
from lmp.hardware import host
from lmp.terminal import log

LOST_CONTACT = 75
"""A worker exits with this status if it failed only because another did, which will say why."""

_AGENTS_VARIABLE = re.compile("RANK$|WORLD_SIZE$|(GROUP|LOCAL|MASTER|TORCHELASTIC|TORCH_NCCL)_")
_preloaded = threading.Event()


def preload(modules: Sequence[str]) -> None:
    """Start the process that workers are forked from, so that `modules` are imported only once.

    None of them may touch CUDA, which does not survive a fork.
    """
    if _preloaded.is_set():
        return  # one such process serves every launch
    _preloaded.set()
    forkserver.set_forkserver_preload(list(modules))
    # It must outlast a signal to the whole job, or nobody would learn how its workers ended.
    with host.signals_handled_by(signal.SIG_IGN), _same_import_path():
        resource_tracker.ensure_running()
        others = set(psutil.Process().children())
        forkserver.ensure_running()
    for server in set(psutil.Process().children()) - others:
        atexit.register(kill, server)


@contextmanager
def _same_import_path() -> Iterator[None]:
    """Keep the working folder off helpers' import path, where a `tokenize.py` hides Python's."""
    wanted = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)


def kill(process: psutil.Process) -> None:
    """Kill a process together with those that it has started, such as a compiler."""
    with suppress(psutil.Error):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                member.kill()


def main(
    work: Callable[[], Any], environment: Mapping[str, str], label: str, notices: bool, stopped: Any
) -> Any:
    """Return the result of `work`. If it fails, end the whole job with the reason."""
    from torch.distributed import DistError, TCPStore

    # A terminal signals every process. Only the launcher listens, and passes on a SIGTERM.
    host.serve_parent(heeded=[signal.SIGTERM])
    if stopped.poll():  # Until now, this process ignored signals, as the one that forked it does.
        signal.raise_signal(signal.SIGTERM)
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(terminal.Notices() if notices else logging.NullHandler())
    given = {name: value for name, value in os.environ.items() if _AGENTS_VARIABLE.match(name)}
    store = TCPStore(given["MASTER_ADDR"], int(given["MASTER_PORT"]))
    interface = interface_settings(store.get(f"address/{given['GROUP_RANK']}").decode())
    os.environ.clear()
    os.environ.update({**interface, **environment, **given})
    try:
        return work()
    except LostContact as error:
        with suppress(DistError):
            store.set("broken", str(error))
        time.sleep(1)  # The agent names the first worker to exit.
        os._exit(LOST_CONTACT)
    except LmpError as error:
        outcome = Outcome.of(error)
    except Exception:
        outcome = Outcome.by_accident(f"Rank {given['RANK']} crashed:\n{traceback.format_exc()}")
    if given["GROUP_RANK"] != "0" and outcome.status < 128 and label not in outcome.message:
        outcome = replace(outcome, message=f"On {label}: {outcome.message}")
    with suppress(DistError):
        outcome.publish(store)
    while True:  # Exiting would break the others' connections, so wait to be killed.
        signal.pause()
