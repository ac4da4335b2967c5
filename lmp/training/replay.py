"""Training again from one checkpoint to a later one, to see whether the same bits come out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lmp import terminal
from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings
from lmp.data.datasets import open_dataset
from lmp.distributed.layout import STRATEGIES, Method, Rank
from lmp.distributed.strategy import Strategy
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.hardware import devices, host
from lmp.interop.stored import run_tokenizer
from lmp.training import origins, report, state
from lmp.training.plan import Plan, facts_of
from lmp.training.resolution import choose_execution
from lmp.training.run import load_state
from lmp.training.trainer import Trainer

# How many processes, or threads, one core is asked to stand in for.
_MOST_PER_CORE = 8


@dataclass(frozen=True)
class Result:
    first_step: int
    differences: dict[str, float]
    """The largest difference in each tensor that has one."""
    conditions: Layer
    """Those of the replay, which are the run's own as far as this machine allows."""


def replay(name: str, settings: Settings, start: Checkpoint | None, end: Checkpoint) -> Result:
    """Repeat the steps after `start`, or all of them, as the run took them. It writes nothing."""
    recorded = end.progress.conditions
    execution = {key: recorded[key] for key in changes.EXECUTION & recorded.keys()}
    settings = layers.validate(layers.as_layer(settings) | execution)
    train = settings.train
    if not devices.is_present(train.device):
        train.device = train.precision = train.compile = train.kernels = "auto"
    processes, method = _arrangement(recorded, train.device)
    if processes != recorded.get("processes") or train.device == "auto":
        train.micro_batch_size = None
    work = partial(_replay, name, settings, start, end)
    if method is None:
        return work(Strategy())

    from lmp.distributed.job import Job
    from lmp.distributed.launch import launch

    return launch(Job(processes), partial(_in_group, work, method), __name__)


def _arrangement(recorded: Layer, device: str) -> tuple[int, Method | None]:
    """The run's processes, all on this host; or only this one, if they do not fit.

    A group of one stays a group, since a strategy may add in another order even then.
    """
    strategy, *more = str(recorded.get("strategy", "single")).split()
    processes = _count(recorded, "processes")
    room = torch.cuda.device_count() if device == "cuda" else _MOST_PER_CORE * host.cores()
    if strategy not in STRATEGIES or device == "auto" or not 0 < processes <= room:
        return 1, None
    return processes, Method(strategy, next((int(w) for w in more if w.isdecimal()), None))


def _count(recorded: Layer, key: str) -> int:
    return recorded[key] if isinstance(recorded.get(key), int) else 0


def _in_group(work: partial[Result], method: Method) -> Result:
    from lmp.distributed.group import joined

    rank = Rank.from_environment()
    assert rank is not None
    with joined(rank, method) as strategy:
        return work(strategy)


def _replay(
    name: str, settings: Settings, start: Checkpoint | None, end: Checkpoint, strategy: Strategy
) -> Result:
    dataset, tokenizer = open_dataset(settings), run_tokenizer(Experiment(name))
    data = strategy.first_on_each_host(lambda: dataset.tokenize(tokenizer))
    origin = None if start else origins.open_origin(layers.as_layer(settings))
    with _threads(_count(end.progress.conditions, "threads")):
        choose_execution(settings, facts_of(data, tokenizer, strategy.layout))
        trainer = Trainer(settings, tokenizer, data, strategy)
        load_state(trainer, Plan(settings, tokenizer, dataset, data, origin, start))
        first, last = trainer.progress.step, end.progress.step
        with terminal.progress("Replaying", last, first) as show:
            for step in range(first + 1, last + 1):
                trainer.update()
                show(step, f"step {step:,}/{last:,}")
        conditions = report.conditions(settings, strategy.layout)
    differences = {
        f"{part}/{name}": difference
        for part, tensors in state.tensors_by_part(trainer).items()
        for name, difference in _differences(strategy, tensors, end, part)
    }
    return Result(first, differences, conditions)


def _differences(
    strategy: Strategy, tensors: Mapping[str, Tensor], end: Checkpoint, part: str
) -> Iterator[tuple[str, float]]:
    for name, shape in strategy.whole_shapes(tensors).items():
        found = strategy.whole(tensors, name, shape)
        if strategy.is_main:
            found, stored = found.detach().cpu(), end.tensor(part, name, shape).float()
            if not torch.equal(found.view(torch.int32), stored.view(torch.int32)):
                yield name, float((found - stored).abs().max())


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Their number decides the order of sums, and does not have to follow the cores."""
    before = torch.get_num_threads()
    if 0 < count <= _MOST_PER_CORE * host.cores():
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
