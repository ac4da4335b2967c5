"""What all models have in common, and what those that write text add to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmp.config.schema import Settings
from lmp.kernels.primitives import KernelPrimitives, kernel_dtype
from lmp.models.base import Role
from lmp.models.parameters import Declaration
from lmp.models.primitives import Primitives
from lmp.models.recompute import recomputed
from lmp.seeding import derive_seed


class Module(nn.Module):
    """Remembers how its parameters were declared, since a strategy may replace them."""

    _kernels = _recompute = False

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.declared: dict[str, Declaration] = {}
        self._dropout = dropout

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if declaration := getattr(param, "declaration", None):
            self.declared[name] = declaration

    @property
    def dropout(self) -> float:
        return self._dropout if self.training else 0.0

    @property
    def kernels(self) -> bool:
        """Whether to use the compiled CPU kernels wherever they apply."""
        return self._kernels

    @kernels.setter
    def kernels(self, value: bool) -> None:
        self.apply(lambda module: setattr(module, "_kernels", value))

    @property
    def recompute(self) -> bool:
        """Whether blocks repeat their forward pass, instead of keeping its results for backward."""
        return self._recompute

    @recompute.setter
    def recompute(self, value: bool) -> None:
        self.apply(lambda module: setattr(module, "_recompute", value))

    def primitives(self, *, frozen: bool = False) -> Primitives:
        """The fastest that apply here and now. If `frozen`, they may keep copies of weights."""
        dtype = kernel_dtype(next(self.parameters())) if self.kernels else None
        return KernelPrimitives(dtype, frozen=frozen) if dtype else Primitives()

    def as_block(self, function: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
        """Call `function`, and with `recompute` call it again for the backward pass."""
        if self.recompute and torch.is_grad_enabled():
            return recomputed(function, hidden, *rest)
        return function(hidden, *rest)


class Network(Module, ABC):
    """Parameters start undefined: load them, or fill each from `initial_value`."""

    vocab_size: int

    @classmethod
    def of(cls, settings: Settings, vocab_size: int) -> Self:
        return cls(settings, vocab_size)  # type: ignore[arg-type, call-arg]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    @abstractmethod
    def units(self) -> Sequence[nn.Module]:
        """The blocks, each of which needs its own parameters only while it is called."""

    @abstractmethod
    def flops_per_token(self) -> int:
        """Of one forward and backward pass, counting attention over the whole context."""

    @abstractmethod
    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """What a block keeps of one token for the backward pass."""

    def declarations(self) -> dict[str, Declaration]:
        return {
            f"{prefix}.{name}".lstrip("."): declaration
            for prefix, module in self.named_modules()
            if isinstance(module, Module)
            for name, declaration in module.declared.items()
        }

    def roles(self) -> dict[str, Role]:
        return {name: declaration.role for name, declaration in self.declarations().items()}

    def weight_count(self, role: Role | None = None) -> int:
        found = self.declarations().values()
        return sum(torch.Size(one.size).numel() for one in found if role in (None, one.role))

    def initial_value(self, name: str, seed: int) -> Tensor:
        """The start value of one parameter, which depends on no other."""
        owner, _, own_name = name.rpartition(".")
        size, _, start = self.get_submodule(owner).declared[own_name]  # type: ignore[index]
        generator = torch.Generator().manual_seed(derive_seed(seed, "init", name))
        return start(torch.empty(size), generator)


class Writer(Network):
    """Ends in a choice of token. It writes by `start`, `step` and the state's `reorder`."""

    context: int

    @property
    @abstractmethod
    def output_table(self) -> Tensor: ...

    @abstractmethod
    def step(self, ids: Tensor, state: Any) -> Tensor:
        """Read `ids[rows, positions]` and return the fp32 logits of each row's next token."""

    def logits(self, hidden: Tensor, ops: Primitives | None = None) -> Tensor:
        ops = ops or self.primitives()
        return ops.linear(hidden, self.output_table)[..., : self.vocab_size].float()

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy summed over the targets that are not `IGNORED`."""
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        return self.primitives().cross_entropy(hidden, self.output_table, targets, self.vocab_size)


class LanguageModel(Writer):
    """`embed`, then `blocks`, then `finish`."""

    blocks: nn.ModuleList
    reach: int
    """How many tokens one decoding state can take in."""

    @property
    def units(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def finish(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those that are used before the blocks, and those that are used after them."""

    @abstractmethod
    def start(self, padding: Tensor, capacity: int) -> Any:
        """Make room for `capacity` positions a row, of which the first `padding[row]` are blank.

        The weights and the precision must not change until that decoding ends.
        """

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.finish(hidden)
