"""These base classes say what the tasks and the training loop may assume about a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmp.kernels.ops import KernelOps, kernel_dtype
from lmp.kernels.plain import IGNORED, Ops, Sampled
from lmp.models.loss import log_probs, summed_loss
from lmp.models.parameters import Declaration, Initializer, Role, declaration_of, vocab_matrix
from lmp.models.recompute import recomputed
from lmp.models.spec import TyingSettings
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tensorfile import Fetch, Outline


class Module(nn.Module):
    """A module whose operations can run on the CPU kernels."""

    kernels = False

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self._dropout = dropout

    @property
    def dropout_rate(self) -> float:
        return self._dropout if self.training else 0.0

    def ops(self, *, frozen: bool = False) -> Ops:
        """Return the fastest operations that apply. If `frozen`, they may cache the weights."""
        dtype = kernel_dtype(next(self.parameters())) if self.kernels else None
        return KernelOps(dtype, frozen=frozen) if dtype else Ops()


class Network(Module):
    """A whole model. It may mix ordinary torch layers and buffers with declared parameters."""

    blocks: nn.ModuleList
    loss_weights: Mapping[str, float] = {}
    """These are the names and weights of the model's own loss terms."""
    gathers_in_16_bits = False
    """If true, the blocks work with 16-bit weights, so `fsdp` may gather them as such."""
    warning: str | None = None
    """This says what looks wrong with a plug-in's module, once one has been built."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        model = settings.model
        super().__init__(model.dropout)
        self.vocab_size, self.context, self.width = vocab_size, model.context, model.width
        self._optim = settings.optim

    @classmethod
    def create(cls, settings: Settings, vocab_size: int) -> Self:
        """Build the model. Its parameters are then to be loaded, or filled by `initial_value`."""
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.default_generator.manual_seed(derive_seed(settings.train.seed, "init"))
            model = cls._with_adapters(settings, vocab_size)
        model.declarations  # noqa: B018 (They are read before a strategy replaces parameters.)
        return model

    @classmethod
    def outline(cls, settings: Settings, vocab_size: int) -> Self:
        """Build the model without any memory, to be asked for its sizes."""
        with torch.device("meta"):
            return cls._with_adapters(settings, vocab_size)

    @classmethod
    def _with_adapters(cls, settings: Settings, vocab_size: int) -> Self:
        model = cls(settings, vocab_size)
        if settings.lora.rank or settings.lora.base_bits:
            import_module("lmp.models.lora").apply(model, settings.lora)
        return model

    @classmethod
    def code_edit(cls) -> str | None:
        """Return a digest of the model's code if that was edited, and is no longer stock."""
        return None

    @torch.no_grad()
    def load(self, fetch: Fetch) -> Self:
        """Fill the model with stored values, for inference."""
        for name, value in (*self.weights().items(), *self.stored_buffers().items()):
            value.copy_(fetch(name, tuple(value.shape)))
        return self.eval().requires_grad_(False)

    def stored_name(self, path: str) -> str:
        """Return the name that checkpoints, seeds and exports have for a parameter."""
        return path

    def part_name(self, name: str) -> str:
        """Return what messages call the part of the model that holds a parameter."""
        return name.partition(".")[0]

    def weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters by their stored names."""
        return {self.stored_name(path): value for path, value in self.named_parameters()}

    @cached_property
    def declarations(self) -> dict[str, Declaration]:
        return {
            self.stored_name(path): declaration_of(
                value, self.get_submodule(path.rpartition(".")[0])
            )
            for path, value in self.named_parameters()
        }

    def roles(self) -> dict[str, Role]:
        return {name: declared.role for name, declared in self.declarations.items()}

    def frozen(self) -> set[str]:
        """Name the parameters that are not trained, by their own wish or by a rate of 0."""
        return {
            name
            for name, role in self.roles().items()
            if not self.declarations[name].requires_grad or self._optim.lr_scale(role) == 0
        }

    def parameter_count(self, role: Role | None = None, *, only_trained: bool = False) -> int:
        left_out = self.frozen() if only_trained else ()
        names = (name for name, own in self.roles().items() if role in (None, own))
        declared = (self.declarations[name] for name in names if name not in left_out)
        # In 4 bits, a byte holds two weights.
        return sum(math.prod(one.size) * (1 + (one.dtype == torch.uint8)) for one in declared)

    def frozen_bytes(self) -> int:
        declared = map(self.declarations.__getitem__, self.frozen())
        return sum(Outline(one.size, one.dtype).bytes for one in declared)

    def initial_value(self, name: str, seed: int) -> Tensor:
        declared = self.declarations[name]
        generator = torch.Generator().manual_seed(derive_seed(seed, "init", name))
        return declared.initializer(torch.empty(declared.size, dtype=declared.dtype), generator)

    def stored_buffers(self) -> dict[str, Tensor]:
        """Return the persistent buffers, which checkpoints hold beside the parameters."""
        buffers = dict(self.named_buffers())
        return {name: buffers[name] for name in buffers and self.state_dict() if name in buffers}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def all_blocks(self) -> Sequence[nn.Module]:
        """Return the modules that are sharded, compiled and recomputed one at a time."""
        return list(self.blocks)

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters that may be used before the blocks, and those used after them."""
        inner = set(self.blocks.parameters())
        outer: list[Tensor] = [value for value in self.parameters() if value not in inner]
        return outer, outer

    def is_linear(self, layer: nn.Module) -> bool:
        """Say whether a layer is one that LoRA replaces."""
        return type(layer) is nn.Linear

    def parts_of(self, path: str) -> Sequence[int]:
        """Return the number of outputs of each projection that a linear layer fuses."""
        return [len(self.get_parameter(f"{path}.weight"))]

    def tables(self) -> Sequence[nn.Parameter]:
        """Return the large tensors, other than linear layers', that can be frozen in 16 bits."""
        return []

    def trained_beside_adapters(self) -> Sequence[nn.Parameter]:
        return []

    def use_kernels(self, wanted: bool = True) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                module.kernels = wanted

    def build_tables(self) -> None:
        """Put any table of positions on the device. Built during a step, it would be compiled."""

    def recompute_blocks(self) -> None:
        """Have each block repeat its forward pass, instead of keeping its activations."""
        for block in self.all_blocks():
            block.forward = partial(recomputed, block.forward)

    def flops_per_token(self) -> int:
        """Estimate the FLOPs of one forward and one backward pass."""
        weights, trained = (self.parameter_count("matrix", only_trained=x) for x in (False, True))
        return 4 * weights + 2 * trained

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """Estimate the memory that one block keeps of one token for the backward pass."""
        return 80 * self.width


class GenerativeModel(Network):
    """A model that predicts the next token. It generates by `start`, `step` and `state.reorder`."""

    embedding: Any
    head: Any
    """Both are a [vocabulary, width] parameter, or a torch layer with such a weight. If the head is
    None, the embedding serves as one, and so needs small initial values."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self._trained_logits = settings.train.candidates or vocab_size

    @classmethod
    def create(cls, settings: Settings, vocab_size: int) -> Self:
        model = super().create(settings, vocab_size)
        heads = {name for name in model.declarations if name.startswith("head.")}
        if hasattr(model, "head") and heads - {"head.weight"}:
            raise TypeError(
                f"The head of {cls.__name__} must be one matrix, such as nn.Linear(width, "
                "vocab_size, bias=False). Put any other layers in finish()."
            )
        return model

    @property
    def output_weight(self) -> Tensor:
        head = self.embedding if self.head is None else self.head
        return head if isinstance(head, Tensor) else head.weight

    def _head_name(self) -> str:
        """Return the name of `output_weight`. A tied one is known by the embedding's name."""
        names = ("head", "head.weight", "embedding", "embedding.weight")
        return next(name for name in names if name in self.declarations)

    def roles(self) -> dict[str, Role]:
        """Whatever serves as the head is trained as one, even if it is the embedding too."""
        return super().roles() | {self._head_name(): "head"}

    def flops_per_token(self) -> int:
        head_width = self.declarations[self._head_name()].size[1]
        products = 2 if self._head_name() in self.frozen() else 3
        return super().flops_per_token() + 2 * products * self._trained_logits * head_width

    def logits(self, hidden: Tensor, ops: Ops | None = None) -> Tensor:
        ops = ops or self.ops()
        return ops.linear(hidden, self.output_weight)[..., : self.vocab_size].float()

    def loss(self, hidden: Tensor, targets: Tensor, sampled: Sampled | None = None) -> Tensor:
        """Sum the cross-entropy, or a sampled estimate, over the targets that are not `IGNORED`."""
        if sampled:
            return self.ops().sampled_cross_entropy(hidden, self.output_weight, targets, sampled)
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        return summed_loss(self.ops(), hidden, self.output_weight, targets, self.vocab_size)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the log-probability of each target, or 0 where it is `IGNORED`."""
        given = hidden.flatten(0, -2), self.output_weight, targets.flatten()
        return log_probs(self.ops(), *given, self.vocab_size).view(targets.shape)

    def extra_losses(self, hidden: Tensor) -> dict[str, Tensor]:
        """Return each term of `loss_weights`, for every token as [batch, time] or as a mean."""
        return {}

    def extra_loss_sums(self, hidden: Tensor, targets: Tensor) -> dict[str, Tensor]:
        terms = self.extra_losses(hidden)
        if set(terms) != set(self.loss_weights):
            raise ValueError(
                f"extra_losses returns the terms {[*terms]}, but loss_weights has weights for "
                f"{[*self.loss_weights]}."
            )
        return {term: (value * (targets != IGNORED)).sum() for term, value in terms.items()}


@dataclass
class Prefixes:
    """The decoding state of a model without a cache is the tokens so far."""

    padding: Tensor
    capacity: int
    ids: Tensor

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    def reorder(self, rows: Tensor) -> None:
        self.padding, self.ids = self.padding[rows.cpu()], self.ids[rows.to(self.ids.device)]


class LanguageModel(GenerativeModel, ABC):
    """A causal model: `embed`, then each of `blocks`, then `finish`."""

    carries_state = False
    """Whether it has a method `read`, which takes in a text of any length in parts."""

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides forward, which training would skip. Put that work in "
                "embed(), the blocks or finish()."
            )

    @property
    def max_seq_len(self) -> int:
        """One decoding state can take in this many tokens."""
        return self.context

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Turn ids of [batch, time] into the first block's input."""

    @abstractmethod
    def finish(self, hidden: Tensor) -> Tensor:
        """Turn the last block's output into the head's input."""

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.finish(hidden)

    def start(self, padding: Tensor, capacity: int) -> Any:
        """Begin decoding `capacity` tokens, of which sequence i's first `padding[i]` are blank.

        The weights and the precision must not change until that decoding ends.
        """
        return Prefixes(padding, capacity, padding.new_empty(len(padding), 0).to(self.device))

    def step(self, ids: Tensor, state: Any) -> Tensor:
        """Read `ids[batch, time]`, and return the fp32 logits of each sequence's next token.

        This reads each whole sequence again. A model with a cache overrides it, and `start`.
        """
        state.ids = torch.cat((state.ids, ids), 1)
        sequences = zip(state.ids, state.padding.tolist(), strict=True)
        return self.logits(torch.cat([self(own[None, blank:])[:, -1] for own, blank in sequences]))


@dataclass
class TranslationState:
    """The decoding state of a translator. Every tensor in it has the batch as its first axis."""

    ops: Ops
    source_lengths: Tensor
    kept: list[Tensor]
    length: int = 0
    attention: Tensor = field(init=False)
    """The last step paid this attention to the source, as [batch, source tokens]."""

    def reorder(self, rows: Tensor) -> None:
        rows = rows.to(self.source_lengths.device)
        self.source_lengths = self.source_lengths[rows]
        self.kept = [value.index_select(0, rows) for value in self.kept]


class Translator(GenerativeModel, ABC):
    """An encoder-decoder model."""

    encoder: nn.Module
    decoder: nn.Module

    def __init__(
        self, settings: Settings[Any, TyingSettings], vocab_size: int, initializer: Initializer
    ) -> None:
        super().__init__(settings, vocab_size)
        new = partial(vocab_matrix, "embedding", initializer, vocab_size, self.width)
        self.embedding = new()
        self.source_embedding = new() if settings.tokenizer.separate else None
        self.head = None if settings.model.tied else new()

    @property
    def source_weight(self) -> Tensor:
        return self.embedding if self.source_embedding is None else self.source_embedding

    def halves(self) -> list[Sequence[Tensor]]:
        """Return the parameters that `encode` uses, and those that the rest does."""
        return [
            [self.source_weight, *self.encoder.parameters()],
            [self.embedding, *self.decoder.parameters(), self.output_weight],
        ]

    @abstractmethod
    def encode(self, source: Tensor, lengths: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, encoded: Tensor, lengths: Tensor, ids: Tensor) -> Tensor:
        """Return the head's input after each of `ids`. `lengths` are those of the sources."""

    @abstractmethod
    def start(self, source: Tensor, lengths: Tensor) -> TranslationState:
        """Begin decoding. The weights must not change until that ends."""

    @abstractmethod
    def step(self, ids: Tensor, state: TranslationState) -> Tensor:
        """Read one token of each sequence, and return the fp32 logits of the next."""
