"""Train several runs at once, each in a process of its own, on a share of the cores or a GPU."""

import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, wait
from types import FrameType
from typing import Any, NamedTuple

import torch

from lmp import terminal
from lmp.config import plugins
from lmp.distributed.job import Outcome
from lmp.distributed.strategy import Strategy
from lmp.errors import Diverged, Interrupted, LmpError
from lmp.hardware import devices, host
from lmp.planning import Request
from lmp.running.recovery import retrying
from lmp.running.run import run
from lmp.terminal import log


class _Worker(NamedTuple):
    name: str
    process: Any
    place: dict[str, str]
    """These environment variables give the process its GPU."""


def threads_for_each(runs: int, jobs: int | None, device: str) -> int:
    """Share the cores among the runs that go at once. One thread each does the most work."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    at_once = min(runs, jobs or len(_gpus(device)) or host.cores())
    return max(1, min(torch.get_num_threads(), host.cores() // at_once))


def _gpus(device: str) -> list[dict[str, str]]:
    """Return the variables that confine a process to each GPU. Without GPUs, the list is empty."""
    if (device := devices.choose_device(device)) != "cuda":
        return [] if device == "cpu" else [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names[: torch.cuda.device_count()]]


def _places(device: str, threads: int, jobs: int | None, run_bytes: float) -> list[dict[str, str]]:
    gpus = _gpus(device)
    fitting = min(host.cores() // threads, int(host.free_memory() // run_bytes))
    count = jobs or len(gpus) or max(1, fitting)
    return [gpus[number % len(gpus)] if gpus else {} for number in range(count)]


def train(requests: Sequence[Request], threads: int, jobs: int | None, run_bytes: float) -> None:
    """Train until each run has finished or diverged. After any other failure, no more start."""
    if not requests:
        return
    free = _places(requests[0].given.get("train.device", "auto"), threads, jobs, run_bytes)
    log.info(f"Training {min(len(free), len(requests))} at a time.")
    waiting, running, done = list(requests), dict[Any, _Worker](), 0
    errors: list[LmpError] = []

    def stop(number: int, _: FrameType | None) -> None:
        if errors and errors[0].exit_status == 128 + number == 128 + signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        errors.insert(0, Interrupted("Stopped and saved. The same command goes on.", number))

    with host.signals_handled_by(stop), terminal.progress("Sweep", len(requests)) as report:
        while running or (waiting and not errors):
            while waiting and free and not errors:
                pipe, worker = _start(waiting.pop(0), threads, free.pop())
                running[pipe] = worker
            for ready in wait(list(running), 0.2):
                worker = running.pop(ready)
                outcome, done = _outcome(ready, worker), done + 1
                free.append(worker.place)
                if outcome.status:
                    errors.append(outcome.error())
                else:
                    log.info(f"[{done}/{len(requests)}] {outcome.message}")
                report(done, f"{done} of {len(requests)} runs")
            if errors and isinstance(errors[0], Interrupted):
                for worker in running.values():
                    worker.process.terminate()  # It saves at the end of its step.
    if errors:
        raise errors[0]


def _start(request: Request, threads: int, place: dict[str, str]) -> tuple[Connection, _Worker]:
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    pipe, end = context.Pipe(duplex=False)
    work = plugins.carried(partial(_train, request, threads))
    arguments = work, request.name, os.environ | place, end
    (process := context.Process(target=_serve, args=arguments, daemon=True)).start()
    end.close()
    return pipe, _Worker(request.name, process, place)


def _outcome(pipe: Any, worker: _Worker) -> Outcome:
    try:
        outcome, warnings = pipe.recv()
    except EOFError:
        hint = "If the memory ran out, give a lower --jobs. The same command goes on."
        outcome, warnings = Outcome(1, f'The process of "{worker.name}" was killed. {hint}'), []
    pipe.close()
    worker.process.join()
    for warning in warnings:
        log.warning(warning)
    return outcome


def _serve(work: Callable[[], str], name: str, environment: dict[str, str], pipe: Any) -> None:
    """This is a worker's life. It sends back its outcome, and the warnings that it met."""
    host.serve_parent(heeded=[signal.SIGTERM])
    multiprocessing.current_process().daemon = False  # It may start workers that build batches.
    os.environ.clear()
    os.environ.update(environment)
    log.addHandler(warnings := BufferingHandler(capacity=sys.maxsize))
    log.setLevel(logging.WARNING)
    try:
        outcome = Outcome(0, f"{name}: {work()}")
    except Diverged:
        outcome = Outcome(0, f"{name}: diverged")
    except LmpError as error:
        outcome = Outcome(error.exit_status, f"{name}: {error}")
    except Exception:
        outcome = Outcome(1, f"{name} crashed:\n{traceback.format_exc().rstrip()}")
    pipe.send((outcome, [record.getMessage() for record in warnings.buffer]))


def _train(request: Request, threads: int) -> str:
    torch.set_num_threads(threads)
    result = retrying(lambda own: run(own, Strategy()), request)
    sample = ", on a sample" if result["sampled"] else ""
    return f"{result['settings']['train']['best_by']} {result['best_score']:.4f}{sample}"
