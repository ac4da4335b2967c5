"""Implement Muon, Adam, SGD and RMSprop over named parameters, and the learning rate schedules.

The optimizers are built on torch's functions, not its `Optimizer` classes, whose first use imports
the compiler and so takes longer than a short run's start. Their state is plain named tensors.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.adam import adam

from lmp.config.plugins import OPTIMIZERS
from lmp.distributed.strategy import Distributed, Size, Strategy
from lmp.errors import InputError
from lmp.kernels import updates
from lmp.kernels.functions import want_sparse_gradient
from lmp.models.parameters import Role
from lmp.settings import OptimSettings, Settings

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# Muon stacks matrices to save calls. That stops paying off at about this size, long before the
# copies would strain the memory.
_STACK_ELEMENTS = 2**25
# Weight decay reads a whole table, so sparse updates apply that of several steps at once.
_TABLE_DECAY_INTERVAL = 4


def orthogonalize(stack: Tensor, dtype: torch.dtype, kernels: bool = False) -> Tensor:
    """Move the singular values of each matrix to about 1."""
    if kernels and updates.can_orthogonalize(stack, dtype):
        return updates.orthogonalize(stack, dtype, _NEWTON_SCHULZ, _ITERATIONS)
    tall = stack.shape[1] > stack.shape[2]
    x = (stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    x = x.mT if tall else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Group(ABC):
    """A group's parameters share an update rule, a learning rate and a weight decay."""

    slots: ClassVar[tuple[str, ...]]

    def __init__(self, parameters: Mapping[str, Tensor], settings: OptimSettings) -> None:
        self.settings, self.names = settings, list(parameters)
        self.weights = list(parameters.values())
        self.state = {slot: [torch.zeros_like(w) for w in self.weights] for slot in self.slots}

    @property
    def gradients(self) -> list[Tensor]:
        return [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]

    @abstractmethod
    def step(self, update: int, lr: float, decay: float) -> None:
        """Apply update number `update`, counted from 1."""


class Adam(Group):
    slots = ("mean", "variance")

    def step(self, update: int, lr: float, decay: float) -> None:
        settings, device = self.settings, self.weights[0].device
        # A huge step count makes the bias correction 1, which turns it off.
        done = update - 1 if settings.bias_correction else 2**40
        counts = torch.full((len(self.weights),), done, dtype=torch.float32, device=device)
        adam(
            self.weights,
            self.gradients,
            self.state["mean"],
            self.state["variance"],
            [],
            list(counts),
            fused=True,
            decoupled_weight_decay=settings.kind != "adam",
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=settings.eps,
            maximize=False,
        )


class Sgd(Group):
    slots = ("momentum",)

    def step(self, update: int, lr: float, decay: float) -> None:
        momenta = self.state["momentum"]
        torch._foreach_mul_(momenta, self.settings.momentum)
        torch._foreach_add_(momenta, torch._foreach_add(self.gradients, self.weights, alpha=decay))
        torch._foreach_add_(self.weights, momenta, alpha=-lr)


class RowRmsprop(Group):
    """This group updates tables by RMSprop, with one second moment for each row.

    Without momentum, a row that has no gradient does not move, so a gradient may be sparse.
    """

    slots = ()

    def __init__(
        self, parameters: Mapping[str, Tensor], settings: OptimSettings, dtype: torch.dtype
    ) -> None:
        """`dtype` names the build of the kernels that the run uses."""
        super().__init__(parameters, settings)
        self.dtype = dtype
        self.state = {"row_variance": [weight.new_zeros(len(weight), 1) for weight in self.weights]}

    def step(self, update: int, lr: float, decay: float) -> None:
        beta, eps = self.settings.betas[1], self.settings.eps
        lr_corrected = lr * math.sqrt(1 - beta**update)
        for weight, gradient, variance in zip(
            self.weights, self.gradients, self.state["row_variance"], strict=True
        ):
            if decay and update % _TABLE_DECAY_INTERVAL == 0:
                weight.mul_((1 - lr * decay) ** _TABLE_DECAY_INTERVAL)
            variance.mul_(beta)
            if gradient.is_sparse:
                updates.row_rmsprop(weight, variance, gradient, self.dtype, lr_corrected, beta, eps)
            else:
                variance.add_(gradient.square().mean(1, keepdim=True), alpha=1 - beta)
                weight.addcdiv_(gradient, variance.sqrt() + eps, value=-lr_corrected)


class Muon(Group):
    """This group updates matrices of one shape, which are orthogonalized together.

    They have `rows` rows, of which this process may hold only some.
    """

    slots = ("momentum",)

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        settings: OptimSettings,
        rows: int,
        orthogonalize: Callable[[Tensor, int], Tensor],
    ) -> None:
        super().__init__(parameters, settings)
        self.rows, self.orthogonalize = rows, orthogonalize

    def step(self, update: int, lr: float, decay: float) -> None:
        momentum, first = self.settings.momentum, self.weights[0]
        rows, columns = self.rows, first.shape[1]
        stack = first.new_empty(len(self.weights), *first.shape)
        for gradient, kept, ahead in zip(
            self.gradients, self.state["momentum"], stack, strict=True
        ):
            torch.add(gradient, kept, alpha=momentum, out=kept)
            torch.add(gradient, kept, alpha=momentum, out=ahead)
        if decay:
            torch._foreach_mul_(self.weights, 1 - lr * decay)
        directions = list(self.orthogonalize(stack, rows))
        torch._foreach_add_(self.weights, directions, alpha=-lr * max(1, rows / columns) ** 0.5)


class OwnOptimizer(Group):
    """A plug-in's optimizer names its `slots`, and updates one parameter at a time."""

    slots: ClassVar[tuple[str, ...]] = ()
    """Each parameter has a tensor of its shape for each of these. They start at zero."""

    def step(self, update: int, lr: float, decay: float) -> None:
        for index, (weight, gradient) in enumerate(zip(self.weights, self.gradients, strict=True)):
            state = {slot: values[index] for slot, values in self.state.items()}
            self.update(weight, gradient, MappingProxyType(state), update, lr, decay)

    @abstractmethod
    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: Mapping[str, Tensor],
        step: int,
        lr: float,
        decay: float,
    ) -> None:
        """Change `weight` and the tensors of `state` in place. `step` counts from 1."""


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        roles: Mapping[str, Role],
        settings: OptimSettings,
        precision: str,
        kernels: bool = False,
        strategy: Strategy | None = None,
    ) -> None:
        self._settings, strategy = settings, strategy or Strategy()
        if (own_rule := OPTIMIZERS[settings.kind]) and strategy.layout.strategy == "fsdp":
            raise InputError("A plug-in's optimizer needs whole parameters. Use --strategy ddp.")
        # fp16 is too narrow for the iteration, and bf16 would spoil the accuracy of an fp32 run.
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        iterate = partial(
            strategy.map_matrices, partial(orthogonalize, dtype=dtype, kernels=kernels)
        )
        shapes = {name: whole.shape for name, whole in strategy.outlines(parameters).items()}
        self._groups: list[tuple[Role, Group]] = []
        for role in dict.fromkeys(roles[name] for name in parameters):
            members = {name: value for name, value in parameters.items() if roles[name] == role}
            if settings.kind == "muon" and role == "matrix":
                for shape, stack in _stacks(members, shapes, strategy.layout.replicas):
                    self._groups.append((role, Muon(stack, settings, shape[0], iterate)))
            elif settings.sparse_tables and role in ("embedding", "head"):
                self._groups.append((role, RowRmsprop(members, settings, dtype)))
                for table in members.values():  # The other strategies exchange whole gradients.
                    want_sparse_gradient(table, not isinstance(strategy, Distributed))
            else:
                rule = own_rule or (Sgd if settings.kind == "sgd" else Adam)
                self._groups.append((role, rule(members, settings)))

    @property
    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{slot}": value
            for _, group in self._groups
            for slot, values in group.state.items()
            for name, value in zip(group.names, values, strict=True)
        }

    @torch.no_grad()
    def step(self, update: int, lr: float) -> None:
        for role, group in self._groups:
            scale = self._settings.lr_scale(role)
            # Embeddings and matrices decay by the same fraction, whatever their learning rates.
            decay = 0.0 if role == "vector" else self._settings.weight_decay / scale
            group.step(update, lr * scale, decay)


def _stacks(
    matrices: Mapping[str, Tensor], shapes: Mapping[str, Size], processes: int
) -> Sequence[tuple[Size, dict[str, Tensor]]]:
    """Group matrices by shape into stacks that divide evenly among `processes` where possible."""
    stacks: dict[Size, list[dict[str, Tensor]]] = defaultdict(lambda: [{}])
    for name, matrix in matrices.items():
        same_shape = stacks[shapes[name]]
        count = len(same_shape[-1])
        if count * math.prod(shapes[name]) >= _STACK_ELEMENTS and count % processes == 0:
            same_shape.append({})
        same_shape[-1][name] = matrix
    return [(shape, stack) for shape, same_shape in stacks.items() for stack in same_shape]


def learning_rate(settings: Settings, updates: int) -> float:
    """Return the learning rate after so many updates, which depends on nothing else."""
    schedule, peak = settings.schedule, settings.optim.lr
    steps, warmup = settings.train.planned_at(0), schedule.warmup_steps
    step = settings.train.position(updates)
    if schedule.kind == "multistep":
        return peak * _multistep(settings, step + 1)
    if step < warmup:
        start = schedule.start_lr or 0.0
        return start + (peak - start) * (step + 1) / (warmup + 1)

    floor, progress = schedule.min_lr, (step - warmup) / (steps - warmup)
    match schedule.kind:
        case "constant":
            return peak
        case "linear":
            return peak * (1 - progress)
        case "square":
            return max(peak * (1 - progress) ** 2, floor)
        case "cosine":
            return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
        case "inverse-sqrt":
            return peak * math.sqrt((warmup + 1) / (step + 1))
        case "wsd":
            return floor + (peak - floor) * min(1, (steps - step) / max(1, _decay_steps(settings)))


def decay_start(settings: Settings) -> int | None:
    """Return the last step that a longer `wsd` run would have taken alike, if there is one."""
    train = settings.train
    position = train.planned_at(0) - _decay_steps(settings)
    start = bisect(range(train.steps + 1), float(position), key=train.position) - 1
    return start if settings.schedule.kind == "wsd" and start else None


def _decay_steps(settings: Settings) -> int:
    return round((settings.schedule.decay_ratio or 0) * settings.train.planned_at(0))


def _multistep(settings: Settings, update: float) -> float:
    """Return GNMT's learning rate factor: an exponential warmup, then cuts at even intervals."""
    schedule, peak = settings.schedule, settings.optim.lr
    first_cut, interval = schedule.decay_start or 0, schedule.decay_interval or 1
    warmup = min(schedule.warmup_steps, first_cut)
    if update <= warmup:
        start = schedule.start_lr / peak if schedule.start_lr else 0.01
        return start ** ((warmup - update) / warmup)
    cuts = 0 if update < first_cut else 1 + (update - first_cut) // interval
    return schedule.decay_factor ** min(schedule.decay_count, cuts)
