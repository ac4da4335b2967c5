"""Run independent tasks on this machine, under Slurm or on a Ray cluster.

A task leaves its result in a file and may be run twice, so an executor needs only to call it.
"""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmp import extras
from lmp.child import Child, Died, shared_out
from lmp.errors import InputError, LmpError, RunError
from lmp.hardware.host import cores, keep_freed_memory

Task = Callable[[], None]
Executor = Callable[[list[Task]], Iterator[object]]
"""An executor runs the tasks, and yields once for each that has finished."""

_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
_AGAIN = "Run the same command again to go on, with fewer --workers if memory ran out."


@contextmanager
def local(workers: int | None, scratch: Path) -> Iterator[Executor]:
    children = [Child(_ONE_THREAD) for _ in range(workers or cores())]

    def run(tasks: list[Task]) -> Iterator[object]:
        try:
            for call in shared_out(children, lambda child, task: child.call(_run, task), tasks):
                yield call.result()
        except Died as error:
            raise RunError(f"A worker was killed. {_AGAIN}") from error

    try:
        yield run
    finally:
        for child in children:
            child.close()


@contextmanager
def ray(workers: int | None, scratch: Path) -> Iterator[Executor]:
    extras.require("ray", "--executor ray")
    import ray

    def run(tasks: list[Task]) -> Iterator[object]:
        waiting, running = tasks[::-1], list[Any]()
        # Each wait looks at all the tasks that are under way.
        most = workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 0)))
        try:
            while waiting or running:
                while waiting and len(running) < most:
                    running.append(remote.remote(waiting.pop()))
                (finished,), running = ray.wait(running)
                yield ray.get(finished)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), LmpError):
                raise cause from None
            raise RunError(f"A task failed on the Ray cluster: {error}\n{_AGAIN}") from error

    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level="ERROR", log_to_driver=False)
    except ConnectionError as error:
        raise InputError(
            "There is no Ray cluster to join. Start one with `ray start`, or set RAY_ADDRESS."
        ) from error
    try:
        remote = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_run)
        yield run
    finally:
        ray.shutdown()


@contextmanager
def slurm(workers: int | None, scratch: Path) -> Iterator[Executor]:
    """Run each step with one `srun`, whose processes take every n-th task."""
    if not shutil.which("srun"):
        raise InputError("--executor slurm needs srun, which is not on the PATH.")
    if not (count := workers or int(os.environ.get("SLURM_NTASKS", 0))):
        raise InputError("Give --workers, or run inside an allocation that sets --ntasks.")

    def run(tasks: list[Task]) -> Iterator[object]:
        (path := scratch / "tasks.pickle").write_bytes(pickle.dumps(tasks))
        options = [f"--ntasks={min(count, len(tasks))}", "--kill-on-bad-exit", "--quiet"]
        command = ["srun", *options, sys.executable, "-P", "-m", __name__, str(path)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
            try:
                yield from job.stdout or ()
                job.wait()
            finally:
                job.terminate()
                path.unlink()
        if job.returncode:
            raise RunError(f"srun ended with status {job.returncode}. {_AGAIN}")

    yield run


def _run_slurm_share(path: Path) -> None:
    rank, count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    try:
        for task in pickle.loads(path.read_bytes())[rank::count]:
            _run(task)
            print(flush=True)
    except LmpError as error:
        sys.exit(f"Error: {error}")


def _run(task: Task) -> None:
    os.environ |= _ONE_THREAD
    keep_freed_memory()
    task()


EXECUTORS = {"local": local, "ray": ray, "slurm": slurm}

if __name__ == "__main__":
    _run_slurm_share(Path(sys.argv[1]))
