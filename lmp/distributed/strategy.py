"""Define the single-process `Strategy`, and the base class of the distributed strategies."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lmp.distributed.layout import Layout, Rank
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.settings import TrainSettings
from lmp.tensorfile import Outline, Tensors

Batch = dict[str, Tensor]
Collate = Callable[[Sequence[Any]], Batch]
Size = tuple[int, ...]
Totals = dict[str, Any]
Value = TypeVar("Value")


def add_to(totals: Totals, more: Totals) -> None:
    """Add numbers to numbers, and lists to lists."""
    for key, value in more.items():
        totals.setdefault(key, type(value)())
        totals[key] += value


def _off_device(value: Tensor, count: int) -> Any:
    return list(value[:count].cpu().numpy().copy()) if value.ndim else value.item()


def _coalesced(gradient: Tensor) -> Tensor:
    """Give each row of a sparse gradient one entry. Autograd forgets when that is so already."""
    rows = gradient._indices()[0].numpy()
    return gradient._coalesced_(True) if (rows[1:] > rows[:-1]).all() else gradient.coalesce()


class Strategy:
    """This strategy runs in one process, and its subclasses spread the same work over several.

    Every process of a job must call the same methods in the same order.
    """

    rank = local_rank = 0
    layout = Layout()
    holds_whole_model = True
    settings: TrainSettings | None = None

    @property
    def processes(self) -> int:
        return self.layout.processes

    @property
    def is_main(self) -> bool:
        """The main process makes every choice, and alone reads and writes the experiment folder."""
        return self.rank == 0

    # Computing

    def prepare(self, objective: Any, settings: TrainSettings) -> None:
        """Place a task's module on the device and compile it if asked. Weights are loaded later."""
        self.settings, self.device = settings, self._own_device(settings.device)
        devices.configure(self.device)
        self.precision, self.micro_batch_size = settings.precision, settings.micro_batch_size
        self.objective = self.forward = objective
        frozen = objective.model.frozen()
        for name, value in objective.model.weights().items():
            value.requires_grad_(name not in frozen)
        placed = self._place()
        self.parameters = {name: value for name, value in placed.items() if name not in frozen}
        self.frozen = {name: value for name, value in placed.items() if name in frozen}
        objective.model.build_tables()
        if settings.compile:
            # Otherwise two sizes that happen to be equal in the first batch are compiled as one.
            import_module("torch.fx.experimental._config").use_duck_shape = False  # type: ignore[attr-defined]
            self._compile()

    def release(self) -> None:
        """Let go of the prepared module."""
        self.objective = self.forward = None
        self.parameters = self.frozen = {}

    def arithmetic(self) -> AbstractContextManager[None]:
        deterministic = bool(self.settings and self.settings.deterministic)
        return devices.arithmetic(self.device, self.precision, deterministic)

    def own(self, examples: Sequence[Any]) -> Sequence[Any]:
        """Return this process's share of a global batch."""
        return examples

    def total(self, counts: Mapping[str, int]) -> dict[str, int]:
        """Add up what each process has counted in its `own` examples."""
        return dict(counts)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def micro_batches(self, examples: Sequence[Any]) -> list[Sequence[Any]]:
        """Cut this process's share of a global batch into micro-batches."""
        size = self.micro_batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def collated(self, examples: Sequence[Any], collate: Collate) -> list[Batch]:
        """Return this process's micro-batches on the CPU. This needs no other process."""
        micro_batches = self.micro_batches(examples)
        if self.objective.ragged and self.settings and self.settings.device == "mps":
            # MPS compiles and keeps a graph for each shape.
            micro_batches = [
                [*own, *[None] * (coarse(len(own)) - len(own))] for own in micro_batches
            ]
        return list(map(collate, micro_batches))

    def begin_micro_batch(self, *, last: bool) -> None:
        """Start a micro-batch. A strategy may wait for the last before it reduces gradients."""

    def to_device(self, batch: Batch) -> Batch:
        if self.device.type == "cuda":
            # From pinned memory the host does not wait for the GPU.
            return {k: v.pin_memory().to(self.device, non_blocking=True) for k, v in batch.items()}
        return {key: value.to(self.device) for key, value in batch.items()}

    def reduce(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Finish adding up all processes' gradients, and return the totals of their `sums`."""
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = _coalesced(parameter.grad)
        return dict(sums)

    def run_pipeline(
        self, micro_batches: Sequence[Batch], scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Run the forward and backward passes of a model that is cut into stages."""
        raise NotImplementedError

    def broadcast_buffers(self) -> None:
        """Give every process the main process's values of the model's buffers."""

    def gradients(self) -> list[Tensor]:
        """Return this process's gradients. A sparse one is represented by the rows that it has."""
        found = [p.grad for p in self.parameters.values() if p.grad is not None]
        return [gradient.values() if gradient.is_sparse else gradient for gradient in found]

    def gradient_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(self.gradients())).norm()

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        """Apply `function` to whole matrices of `rows` rows, and return this process's shard.

        `stack` holds this process's shard of each matrix, and may be overwritten.
        """
        return function(stack)

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Any], collate: Collate) -> Totals:
        """Return the objective's sums over `examples`, and per-example outputs as array lists."""
        totals: Totals = {}
        for micro_batch in self.micro_batches(examples):
            with self.arithmetic(), devices.autocast(self.device, self.precision):
                sums = self.objective(self.to_device(collate(micro_batch)))
            # Keep no tensors: each would stop glibc from reusing the freed logits before it.
            count = sum(example is not None for example in micro_batch)
            add_to(totals, {key: _off_device(value, count) for key, value in sums.items()})
        return totals

    # Loading and saving. `tensors` is this process's part of the weights, the optimizer state or
    # the weight average.

    def outlines(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Outline]:
        """Return the unsharded outline of every tensor that any process has a part of."""
        return Tensors.of(tensors).outlines

    def gathered(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Every process must fetch each of these, which gathers it on the main process."""
        outlines = self.outlines(tensors)
        return Tensors(outlines, lambda name: self._whole(tensors, name, outlines[name]).detach())

    def _whole(self, tensors: Mapping[str, Tensor], name: str, outline: Outline) -> Tensor:
        """Gather one tensor on the main process. Other processes must ignore the result."""
        return tensors[name]

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], fetch: Callable[[str, Size], Tensor]) -> None:
        """Set the tensors from whole values, which the main process fetches one at a time."""
        for name, tensor in tensors.items():
            tensor.copy_(fetch(name, tuple(tensor.shape)))

    # Communication

    def broadcast(self, value: Value) -> Value:
        """Return the main process's value on every process."""
        return value

    def run_on_main(self, choose: Callable[[], Value]) -> Value:
        """Call `choose` on the main process only, and return its result on every process."""
        return self.broadcast(choose() if self.is_main else None)  # type: ignore[return-value]

    def by_host(self, value: Value) -> dict[str, Value]:
        """Return the value of each host's first process, keyed by host name, in rank order."""
        return {"this host": value}

    def all_gather(self, value: Value) -> list[Value]:
        return [value]

    def all_reduce_max(self, number: int) -> int:
        return number

    def barrier(self) -> None:
        """Return once every process has come this far, however long that takes."""

    def first_on_each_host(self, work: Callable[[], Value]) -> Value:
        """Run `work` on each host's first process, then on the others, which reuse its cache."""
        if self.local_rank:
            self.barrier()
            return work()
        result = work()
        self.barrier()
        return result

    # Hooks that other strategies override

    def _own_device(self, name: str) -> torch.device:
        return torch.device(name)

    def _place(self) -> dict[str, Tensor]:
        """Put this process's part of the module on its device, and return its weights."""
        return self.objective.to(self.device).model.weights()

    def _compile(self) -> None:
        # Left to choose, Dynamo starts static and turns dynamic, so a resumed run would differ.
        self.forward = torch.compile(self.objective, dynamic=self.objective.ragged)


def coarse(count: int) -> int:
    """Round up by less than a quarter, to one of a few sizes."""
    unit = 2 ** max(0, count.bit_length() - 3)
    return math.ceil(count / unit) * unit


def part(items: Sequence[Value], number: int, parts: int) -> Sequence[Value]:
    """Split `items` into `parts` slices of nearly equal length, and return slice `number`."""
    return items[len(items) * number // parts : len(items) * (number + 1) // parts]


class Distributed(Strategy):
    def __init__(self, rank: Rank, layout: Layout, hosts: Sequence[str], slow_group: Any) -> None:
        """`hosts` names the host of each rank. The group `slow_group` has no real time limit."""
        self.rank, self.local_rank, self.layout = rank.number, rank.local_number, layout
        self._hosts, self._slow_group = hosts, slow_group
        self._replica = rank.number % layout.replicas

    def own(self, examples: Sequence[Any]) -> Sequence[Any]:
        return part(examples, self._replica, self.layout.replicas)

    def total(self, counts: Mapping[str, int]) -> dict[str, int]:
        totals = torch.tensor(list(counts.values()))
        dist.all_reduce(totals)
        return dict(zip(counts, (totals // self.layout.stages).tolist(), strict=True))

    def micro_batches(self, examples: Sequence[Any]) -> list[Sequence[Any]]:
        """Give every process equally many, as each joins the collectives. None marks padding."""
        count = math.ceil(len(examples) / (self.layout.replicas * self.micro_batch_size))
        own = self.own(examples)
        return [part(own, number, count) or [None] for number in range(count)]

    def reduce(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        return dict(zip(sums, totals, strict=True))

    def broadcast_buffers(self) -> None:
        for buffer in self.objective.model.stored_buffers().values():
            dist.broadcast(buffer, 0)

    def evaluate(self, examples: Sequence[Any], collate: Collate) -> Totals:
        totals: Totals = {}
        for sums in self.all_gather(self._evaluate_own(examples, collate)):
            add_to(totals, sums)
        return totals

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], fetch: Callable[[str, Size], Tensor]) -> None:
        for name, (shape, dtype) in self.outlines(tensors).items():
            value = torch.empty(shape, dtype=dtype, device=self.device)
            if self.is_main:
                value.copy_(fetch(name, shape))
            dist.broadcast(value, 0)
            if name in tensors:
                tensors[name].copy_(self._own_part(value))

    def broadcast(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, 0, self._slow_group)
        return box[0]

    def by_host(self, value: Value) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for host, found in zip(self._hosts, self.all_gather(value), strict=True):
            values.setdefault(host, found)
        return values

    def all_reduce_max(self, number: int) -> int:
        # The tensor is on the CPU, so that no process has to wait for its GPU.
        box = torch.tensor([number])
        dist.all_reduce(box, dist.ReduceOp.MAX)
        return int(box)

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._slow_group)

    def all_gather(self, value: Value) -> list[Value]:
        values = [value] * self.processes
        dist.all_gather_object(values, value, self._slow_group)
        return values

    def _own_device(self, name: str) -> torch.device:
        if name == "cpu":
            return torch.device(name)
        if name != "cuda":
            raise InputError(
                f"Several processes cannot share {name}. Set train.device to cpu, or to cuda "
                "with CUDA_VISIBLE_DEVICES to choose the GPUs."
            )
        if not devices.is_present(f"cuda:{self.layout.local_processes - 1}"):
            raise InputError(
                f"Each of the {self.layout.local_processes} processes on {self._hosts[self.rank]} "
                f"needs a GPU of its own, and torch finds {torch.cuda.device_count()} there. "
                "Lower --nproc, or use --set train.device=cpu."
            )
        return torch.device("cuda", self.local_rank)

    def _compile(self) -> None:
        # Compile each block separately. With one graph, no gradient could be sent until the whole
        # backward pass was done.
        dynamic = self.objective.ragged
        for block in self.objective.model.all_blocks():
            block.compile(dynamic=dynamic)
        if hasattr(self.objective, "finish"):
            self.objective.finish = torch.compile(self.objective.finish, dynamic=dynamic)

    def _evaluate_own(self, examples: Sequence[Any], collate: Collate) -> Totals:
        return super().evaluate(examples, collate)

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole

    def _joint_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the global gradient norm. No two processes may pass the same parameters."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        square = torch.zeros(1, device=self.device)
        if gradients:
            square += torch.stack(torch._foreach_norm(gradients)).square().sum()
        dist.all_reduce(square)
        return square.sqrt().squeeze()
