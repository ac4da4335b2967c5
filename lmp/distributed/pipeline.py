"""`pipeline`: every process has some of the layers, and micro-batches flow through them.

The schedule is 1F1B with a flush before each update, so the gradient is that of one process.
With `train.weight_stashing`, stream.py takes its place in training.
With fewer stages than processes there are several pipelines, each with a part of the batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from lmp.distributed.ddp import map_in_shares
from lmp.distributed.group import subgroup
from lmp.distributed.strategy import Batch, Collate, Distributed, Totals, add_to, coarse, part
from lmp.distributed.stream import Stream
from lmp.errors import InputError
from lmp.hardware import devices
from lmp.tensorfile import Outline

# A schedule keeps a buffer for each of its micro-batches, so evaluation runs in rounds.
_SCORED_PER_STAGE = 4
_KEPT_SCHEDULES = 32


class Pipeline(Distributed):
    """A stage's replicas communicate the most, so they get adjacent ranks and share a host."""

    holds_whole_model = False

    def collated(self, examples: Sequence[Any], collate: Collate) -> list[Batch]:
        own = self.own(examples)
        return self._padded(own, len(own), collate)

    def run_pipeline(
        self, micro_batches: Sequence[Batch], scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        self._scales = scales
        return self._added_up(self._run(micro_batches, training=True), scales)

    def new_stream(self) -> Stream:
        ranks = range(self.rank % self.layout.replicas, self.processes, self.layout.replicas)
        return Stream(self._stage, self._number, ranks, self._chain, self.device)

    def finish_oldest(self, stream: Stream) -> dict[str, Tensor]:
        """Give the weights the gradient of the stream's oldest batch, and return its sums."""
        work = stream.finish_oldest()
        for weight, version in work.weights.items():
            weight.grad = version.grad
        return self._added_up(work.sums, work.scales)

    def _added_up(
        self, sums: Mapping[str, Tensor], scales: Mapping[str, float]
    ) -> dict[str, Tensor]:
        for parameters, group in self._replicated:
            _add_up_gradients(parameters, group)
        nothing = torch.zeros((), device=self.device)
        return self.reduce({term: sums.get(term, nothing).float() for term in scales})

    def gradient_norm(self) -> Tensor:
        return self._joint_norm(self._counted)

    def map_matrices(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, rows: int
    ) -> Tensor:
        return map_in_shares(function, stack, self._copies)

    def outlines(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Outline]:
        outlines: dict[str, Outline] = {}
        by_rank = list(enumerate(self.all_gather(super().outlines(tensors))))
        for rank, held in reversed(by_rank):
            outlines |= held
            self._holders |= dict.fromkeys(held, rank)
        return outlines

    def _whole(self, tensors: Mapping[str, Tensor], name: str, outline: Outline) -> Tensor:
        holder = self._holders[name]
        if (value := tensors.get(name)) is None:
            value = torch.empty(outline.shape, dtype=outline.dtype, device=self.device)
        if holder and self.rank == holder:
            dist.send(value.detach(), 0)
        elif holder and self.is_main:
            dist.recv(value, holder)
        return value

    def _place(self) -> dict[str, Tensor]:
        model = self.objective.model
        if model.stored_buffers() or model.loss_weights:
            raise InputError(
                "A pipeline cannot cut a model that has persistent buffers or loss terms of its "
                "own. Use --strategy ddp or fsdp."
            )
        stages, replicas = self.layout.stages, self.layout.replicas
        self._number = self.rank // replicas
        layers = self.objective.parameters_by_layer()
        spans = cut(layers, stages)
        users: dict[Tensor, tuple[int, ...]] = defaultdict(tuple)
        for stage, span in enumerate(spans):
            for parameter in dict.fromkeys(p for layer in span for p in layers[layer]):
                users[parameter] += (stage,)
        for parameter, using in users.items():
            if self._number not in using:
                parameter.data = parameter.new_empty(0)
        held = {n: p for n, p in super()._place().items() if self._number in users[p]}

        self._chain = subgroup(
            [range(first, self.processes, replicas) for first in range(replicas)]
        )
        self._copies = subgroup([self._ranks([stage]) for stage in range(stages)])
        # A tied embedding is in the first stage and the last, and its gradient is the sum of both.
        self._replicated: list[tuple[list[Tensor], Any]] = []
        for using in sorted(set(users.values())):
            group = subgroup([self._ranks(using)]) if len(using) > 1 else self._copies
            if self._number in using and len(self._ranks(using)) > 1:
                same = [p for p in held.values() if users[p] == using and p.requires_grad]
                self._replicated.append((same, group))
        self._counted = [p for p in held.values() if self.rank == self._ranks(users[p])[0]]

        autocast = partial(devices.autocast, self.device, self.precision)
        self._stage = Stage(self.objective, spans[self._number], autocast)
        self._schedules: dict[object, Any] = {}
        self._holders: dict[str, int] = {}
        return held

    def release(self) -> None:
        super().release()
        del self._stage, self._schedules, self._replicated, self._counted

    def _ranks(self, stages: Sequence[int]) -> list[int]:
        replicas = self.layout.replicas
        return [stage * replicas + replica for stage in stages for replica in range(replicas)]

    @torch.no_grad()
    def _evaluate_own(self, examples: Sequence[Any], collate: Collate) -> Totals:
        own = self.own(examples)
        most = _SCORED_PER_STAGE * self.layout.stages * self.micro_batch_size
        rounds, totals = math.ceil(len(own) / most), Totals()
        for number in range(rounds):
            sequences = part(own, number, rounds)
            micro_batches = self._padded(sequences, math.ceil(len(own) / rounds), collate)
            sums = self._run(micro_batches, training=False)
            add_to(totals, {key: float(value) for key, value in sums.items()})
        return totals

    def _padded(self, sequences: Sequence[Any], room: int, collate: Collate) -> list[Batch]:
        """Return micro-batches of one shape, with at least `room` sequences in all."""
        count = max(self.layout.stages, math.ceil(room / self.micro_batch_size))
        if self.settings and self.settings.weight_stashing:  # The stream is this far ahead.
            count = max(count, 2 * (self.layout.stages - 1))
        each = max(1, math.ceil(room / count))
        if (
            self.objective.ragged
        ):  # A few sizes serve every batch, so that their schedules are reused.
            each = min(self.micro_batch_size, coarse(each))
        batch = collate([*sequences, *[None] * (count * each - len(sequences))])
        return [{key: value.chunk(count)[n] for key, value in batch.items()} for n in range(count)]

    def _run(self, micro_batches: Sequence[Batch], *, training: bool) -> dict[str, Tensor]:
        """Return the objective's sums on the last stage, and nothing elsewhere."""
        joined = {key: torch.cat([own[key] for own in micro_batches]) for key in micro_batches[0]}
        batch, count = self.to_device(joined), len(micro_batches)
        # A schedule serves only the shapes that it first saw.
        shapes = training, count, *(value.shape for value in batch.values())
        schedule = self._schedules.pop(shapes, None)
        self._schedules[shapes] = schedule or self._new_schedule(batch, count, training=training)
        if len(self._schedules) > _KEPT_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]  # the one unused for longest
        if training:
            self.zero_grad()
        sums = self._step(self._schedules[shapes], batch, count, training=training)
        if not self._stage.is_last:
            return {}
        return dict(zip(self._stage.terms, sums.detach().sum(0), strict=True))

    def _new_schedule(self, batch: Batch, count: int, *, training: bool) -> Any:
        stages = self.layout.stages
        stage = PipelineStage(self._stage, self._number, stages, self.device, group=self._chain)
        if not training:
            return ScheduleGPipe(stage, count)
        schedule = Schedule1F1B(stage, count, self._loss, scale_grads=False)
        # Its first step runs the model once more to learn the shapes. Were that a real step, it
        # would draw other dropout masks in a resumed run than in an unbroken one.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self._step(schedule, batch, count, training=True)
        return schedule

    def _step(self, schedule: Any, batch: Batch, count: int, *, training: bool) -> Tensor:
        # A schedule insists on an input and a target, though here all of both is in the batch.
        unused = torch.zeros(count, device=self.device)
        inputs = [unused] if self._stage.is_first else []
        return schedule.step(*inputs, target=unused if training else None, **batch)

    def _loss(self, sums: Tensor, _: Tensor) -> Tensor:
        named = dict(zip(self._stage.terms, sums[0], strict=True))
        return torch.stack([named[term] * scale for term, scale in self._scales.items()]).sum()


def _add_up_gradients(parameters: Sequence[Tensor], group: Any) -> None:
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    for work in [dist.all_reduce(p.grad, group=group, async_op=True) for p in parameters]:
        work.wait()


def cut(layers: Sequence[Sequence[Tensor]], stages: int) -> list[range]:
    """Return each stage's range of layers: the embedding, the blocks, then the heads and loss.

    Every stage gets a block, and about as many weights to multiply by as the others. Looking up
    embeddings counts as no work. A module without blocks has only one place to cut.
    """
    blocks = len(layers) - 2
    if not blocks:
        return [range(1), range(1, 2)]
    if blocks < stages:
        raise InputError(
            f"A pipeline of {stages} stages needs as many layers, and the model has {blocks}. "
            "Lower --stages, or raise model.layers."
        )
    work = list(accumulate((sum(map(Tensor.numel, layer)) for layer in layers[1:]), initial=0))
    starts = [0]
    for stage in range(1, stages):
        allowed = range(max(1, starts[-1]) + 1, blocks - (stages - stage) + 2)
        fair = work[-1] * stage / stages
        starts.append(min(allowed, key=lambda start: abs(work[start - 1] - fair)))
    return list(map(range, starts, [*starts[1:], len(layers)]))


class Stage(nn.Module):
    """This is one stage. Each builds the batch for itself, so only the hidden state is sent."""

    def __init__(
        self, objective: Any, layers: range, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.objective, self._autocast = objective, autocast
        self._blocks = list(objective.blocks)[max(0, layers.start - 1) : layers.stop - 1]
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(objective.blocks) + 2
        self.terms: list[str] = []

    def forward(self, hidden: Tensor, **batch: Tensor) -> Tensor:
        """Return the next stage's input, or on the last stage a row of the sums of `terms`."""
        with self._autocast():
            if self.is_first:
                hidden = self.objective.embed(batch)
            for block in self._blocks:
                hidden = self.objective.through(block, hidden, batch)
            if not self.is_last:
                # A schedule runs the backward pass even of a stage that is all frozen.
                return hidden if hidden.requires_grad else hidden.detach().requires_grad_()
            sums = self.objective.finish(hidden, batch)
        self.terms = list(sums)
        return torch.stack([value.double().reshape(1) for value in sums.values()], 1)
