"""Train several runs at once, each in a process of its own, on a share of the cores or a GPU."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from logging.handlers import BufferingHandler
from types import FrameType

import torch

from lmp import terminal
from lmp.child import Child, Died, shared_out
from lmp.config import plugins
from lmp.distributed.job import Outcome
from lmp.distributed.strategy import Strategy
from lmp.errors import Diverged, Interrupted, LmpError, RunError
from lmp.hardware import devices, host
from lmp.planning import Request
from lmp.running.recovery import retrying
from lmp.running.run import run
from lmp.terminal import log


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
    places = _places(requests[0].given.get("train.device", "auto"), threads, jobs, run_bytes)
    children = [Child(place) for place in places[: len(requests)]]
    log.info(f"Training {len(children)} at a time.")
    errors: list[LmpError] = []

    def stop(number: int, _: FrameType | None) -> None:
        if errors and errors[0].exit_status == 128 + number == 128 + signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        errors.insert(0, Interrupted(_stopped(), number))
        for process in filter(None, (child.process for child in children)):
            process.terminate()

    def train_in(child: Child, request: Request) -> tuple[str, list[str]] | None:
        try:
            return (
                None if errors else child.call(plugins.carried(partial(_train, request, threads)))
            )
        except Died:
            hint = "If the memory ran out, give a lower --jobs. The same command goes on."
            errors.append(RunError(f'The process of "{request.name}" was killed. {hint}'))
        except LmpError as error:
            errors.append(error)
        return None

    with ExitStack() as stack:
        for child in children:
            stack.callback(child.close)
        stack.enter_context(host.signals_handled_by(stop))
        report = stack.enter_context(terminal.progress("Sweep", len(requests)))
        results = filter(None, map(Future.result, shared_out(children, train_in, requests)))
        for done, (outcome, warnings) in enumerate(results, 1):
            for warning in warnings:
                log.warning(warning)
            log.info(f"[{done}/{len(requests)}] {outcome}")
            report(done, f"{done} of {len(requests)} runs")
    if errors:
        raise errors[0]


def _stopped() -> str:
    """A child that is terminated saves at the end of its step, but on Windows it ends at once."""
    if sys.platform == "win32":
        return "Stopped. The same command goes on from each run's last checkpoint."
    return "Stopped and saved. The same command goes on."


def _train(request: Request, threads: int) -> tuple[str, list[str]]:
    """Train one run in a child. Return how it ended, and the warnings that it met."""
    torch.set_num_threads(threads)
    log.handlers = [warnings := BufferingHandler(capacity=sys.maxsize)]
    log.setLevel(logging.WARNING)
    try:
        result = retrying(lambda attempt: run(attempt, Strategy()), request)
        sample = ", on a sample" if result["sampled"] else ""
        outcome = f"{result['settings']['train']['best_by']} {result['best_score']:.4f}{sample}"
    except Diverged:
        outcome = "diverged"
    except LmpError as error:
        raise Outcome(error.exit_status, f"{request.name}: {error}").error() from None
    except Exception:
        raise RunError(f"{request.name} crashed:\n{traceback.format_exc().rstrip()}") from None
    return f"{request.name}: {outcome}", [record.getMessage() for record in warnings.buffer]
