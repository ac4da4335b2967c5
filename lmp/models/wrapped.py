"""Make a causal model of an ordinary torch module, which maps ids to hidden states or logits."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.errors import InputError
from lmp.kernels.plain import IGNORED, Ops, Sampled
from lmp.models.base import LanguageModel
from lmp.models.parameters import Role
from lmp.settings import ModelSettings, Settings


class Wrapped(LanguageModel):
    """The module runs as one piece, so there are no blocks to shard or to recompute."""

    module_class: ClassVar[Any]
    _gives_logits: ClassVar[bool | None] = None

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        if self._gives_logits is None:
            own = type(self)
            own._gives_logits, own.warning = _probe(self.module_class, settings.model)
        if self._gives_logits and settings.train.candidates:
            raise InputError("train.candidates needs a module that returns hidden states.")
        self.module = self.module_class(settings.model, vocab_size)
        self.head = None if self._gives_logits else nn.Linear(self.width, vocab_size, bias=False)
        self.blocks, self._layers = nn.ModuleList(), settings.model.layers

    def embed(self, ids: Tensor) -> Tensor:
        return self.module(ids)

    def finish(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor, ops: Ops | None = None) -> Tensor:
        if self._gives_logits:
            return hidden.float()
        return super().logits(hidden, ops)

    def loss(self, hidden: Tensor, targets: Tensor, sampled: Sampled | None = None) -> Tensor:
        if not self._gives_logits:
            return super().loss(hidden.contiguous(), targets, sampled)
        return -self.log_probs(hidden, targets).sum()

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if not self._gives_logits:
            return super().log_probs(hidden, targets)
        logits = self.logits(hidden).flatten(0, -2)
        losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
        return -losses.view(targets.shape)

    def roles(self) -> dict[str, Role]:
        """The head is the last layer with a row for each token, which may be a tied embedding."""
        layers = (own for own in self.modules() if isinstance(own, nn.Linear | nn.Embedding))
        tables = [layer.weight for layer in layers if len(layer.weight) == self.vocab_size]
        head = [name for name, value in self.named_parameters() if tables and value is tables[-1]]
        roles = {name: declared.role for name, declared in self.declarations.items()}
        return roles | dict.fromkeys(head, "head")

    def flops_per_token(self) -> int:
        used = (name for name, role in self.roles().items() if role != "embedding")
        return 6 * sum(math.prod(self.declarations[name].size) for name in used)

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        logits = 6 * self.vocab_size if self._gives_logits else 0
        return self._layers * super().block_bytes(value_bytes, fused) // 2 + logits


def wrap(module_class: type) -> type[Wrapped]:
    """Return the network around `module_class(model_settings, vocab_size)`."""
    return type(module_class.__name__, (Wrapped,), {"module_class": module_class})


def _probe(module_class: Any, settings: ModelSettings) -> tuple[bool, str | None]:
    """Return whether the module gives logits, and any warning about it.

    It is tried with a vocabulary that cannot be mistaken for its width.
    """
    vocab_size, width, length = settings.width + 1, settings.width, settings.context
    with torch.device("cpu"), torch.random.fork_rng(devices=[], device_type="cpu"), torch.no_grad():
        module = module_class(settings, vocab_size).eval()
        output = module(torch.zeros(1, length, dtype=torch.long))
        shape = [*output.shape] if isinstance(output, Tensor) else []
        if shape[:-1] != [1, length] or shape[-1] not in (width, vocab_size):
            raise InputError(
                f"{module_class.__name__} must turn ids of [batch, time] into one tensor: hidden "
                "states of [batch, time, width], or logits of [batch, time, vocab_size]. For "
                f"[1, {length}], a width of {width} and {vocab_size} tokens, it gave "
                f"{shape or type(output).__name__}."
            )
        warning = (
            f"The output of {module_class.__name__} at a position depends on later ids, or on "
            "other sequences of the batch, so its loss may be too good to be true. Check its "
            "causal mask, its padding and batch_first=True."
        )
        return shape[-1] != width, warning if sees_too_much(module, length) else None


def sees_too_much(module: nn.Module, length: int) -> bool:
    """Change everything in a batch but the start of one sequence, and watch its outputs."""

    def outputs(ids: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)  # A module may draw noise even in eval mode.
        return module(ids)[1].float()

    ids = torch.randint(2, (2, length), generator=torch.Generator().manual_seed(0))
    first = outputs(ids)
    tolerance = 1e-4 * first.abs().max()
    if (first - outputs(ids)).abs().max() > tolerance:
        return False
    # A leak may reach only so far, or stay within blocks of an even size.
    for start in {1, length // 2 | 1, max(1, length - 1)}:
        changed = 1 - ids
        changed[1, :start] = ids[1, :start]
        if (first - outputs(changed))[:start].abs().max() > tolerance:
            return True
    return False
