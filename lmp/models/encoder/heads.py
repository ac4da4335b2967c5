"""Each of these networks holds an encoder, and adds the head of a task."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.data.encoder_inputs import EncoderInput, pack
from lmp.kernels.calls import PANEL
from lmp.kernels.plain import Ops, within
from lmp.models.base import Module, Network
from lmp.models.encoder import EncoderSettings
from lmp.models.encoder.model import Encoder, Stack, layer_shape
from lmp.models.layers import LayerNorm, LayerShape, Linear
from lmp.models.loss import summed_loss
from lmp.models.parameters import constant, normal, padded_vocab_size, parameter
from lmp.models.pooling import pooled
from lmp.settings import Settings

# With a larger norm weight, the tied embedding would make the first predictions far from uniform.
_INITIAL_NORM_WEIGHT = 0.3


class Reader(Network):
    """This reads ids, segments and lengths, as an encoder does."""

    positions: int
    """It can read this many tokens."""

    @torch.no_grad()
    def map_batches(
        self, function: Callable[..., Iterable[Any]], inputs: Sequence[EncoderInput], tokens: int
    ) -> list[Any]:
        """Return a result for each input, computed in batches of about `tokens` tokens.

        Inputs of similar length share a batch. `function` gets a batch and then the arguments of
        `forward`, and yields the batch's results.
        """
        results: dict[int, Any] = {}
        order = sorted(range(len(inputs)), key=lambda number: -len(inputs[number].ids))
        while (done := len(results)) < len(order):
            length = len(inputs[order[done]].ids)
            batch = [inputs[number] for number in order[done : done + max(1, tokens // length)]]
            arguments = (torch.from_numpy(x).to(self.device) for x in pack(batch, length).values())
            results |= zip(order[done:], function(batch, *arguments), strict=False)
        return [results[number] for number in range(len(inputs))]


class Headed(Reader):
    """`forward` gives the encoder's hidden states, from which a subclass computes its logits."""

    gathers_in_16_bits = True

    def __init__(self, settings: Settings[Any, Any], vocab_size: int, encoder: Encoder) -> None:
        super().__init__(settings, vocab_size)
        self.encoder = encoder
        self.positions = settings.model.positions

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.encoder.stack.blocks

    def embed(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        """Return the first block's input."""
        return self.encoder.embed(ids, segments)

    def forward(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        return self.encoder(ids, segments, lengths)

    def is_output(self, name: str) -> bool:
        """Say whether a parameter belongs to the layer that has a row for each label."""
        return name.startswith("output.")

    def is_linear(self, layer: nn.Module) -> bool:
        return type(layer) is Linear

    def parts_of(self, path: str) -> Sequence[int]:
        (outputs,) = super().parts_of(path)
        return [outputs // 3] * 3 if path.endswith("qkv") else [outputs]

    def tables(self) -> list[nn.Parameter]:
        return [self.encoder.embeddings.tokens]

    def trained_beside_adapters(self) -> list[nn.Parameter]:
        """A head for labels is new. One that fills masks is as trained as the encoder."""
        return [] if self.encoder.tied else self.outer_parameters()[1]  # type: ignore[return-value]

    def stored_name(self, path: str) -> str:
        return path.replace("encoder.embeddings", "embeddings").replace("encoder.stack", "encoder")

    def outer_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        in_blocks = set(self.blocks.parameters())
        before: list[Tensor] = [x for x in self.encoder.parameters() if x not in in_blocks]
        heads = [part for part in self.children() if part is not self.encoder]
        after: list[Tensor] = [value for head in heads for value in head.parameters()]
        return before, after + [self.encoder.embeddings.tokens] * self.encoder.tied

    def flops_per_token(self) -> int:
        return super().flops_per_token() + 12 * len(self.blocks) * self.width * self.context

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        return self.encoder.shape.kept_bytes(value_bytes)


class Tagger(Headed):
    """The logits are [batch, time, labels]."""

    choice_axis = -1
    """The softmax runs over this axis of the logits."""

    def __init__(self, settings: Settings[Any, Any], vocab_size: int, outputs: int = 0) -> None:
        super().__init__(settings, vocab_size, Encoder(settings.model, vocab_size))
        outputs = outputs or len(settings.task.labels or ())
        self.output = Linear(self.width, outputs, normal(0.02), "head")

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        return self.output(ops.dropout(hidden, self.dropout_rate), ops).float()


class Classifier(Tagger):
    """This labels only the hidden state of [CLS], so the logits are [batch, labels]."""

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.pooler = Linear(self.width, self.width)
        self._is_bert = settings.model.family == "bert"

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        first = self.pooler(hidden[:, 0], ops)
        return super().logits(first.tanh() if self._is_bert else ops.gelu(first), lengths)


class SpanFinder(Tagger):
    """The logits are [batch, tokens, 2], for the start and the end of the answer."""

    choice_axis = 1

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size, outputs=2)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        # Padding is masked out, or a sequence's loss would depend on the rest of its batch.
        real = within(lengths, hidden.shape[1])[..., None]
        return self.output(hidden, self.ops()).float().masked_fill(~real, -torch.inf)


class Embedder(Headed):
    def __init__(self, settings: Settings[Any, Any], vocab_size: int) -> None:
        super().__init__(settings, vocab_size, Encoder(settings.model, vocab_size))
        self._task = settings.task

    def vectors(self, ids: Tensor, lengths: Tensor) -> Tensor:
        return pooled(self(ids, torch.zeros_like(ids), lengths), lengths, self._task)


class MaskedHead(Module):
    """This head computes MLM logits with the token embedding, at the chosen positions only."""

    def __init__(self, inputs: int, model: EncoderSettings, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size, width = vocab_size, model.embedding_width
        self.dense = Linear(inputs, width)
        self.norm = LayerNorm(width, model.norm_eps, _INITIAL_NORM_WEIGHT)
        self.bias = parameter("vector", constant(0), padded_vocab_size(vocab_size))

    def forward(self, hidden: Tensor, positions: Tensor, tokens: Tensor, ops: Ops) -> Tensor:
        logits = ops.linear(self._features(hidden, positions, ops), tokens, self.bias)
        # Even a slice that keeps everything would cost a copy in the backward pass.
        padded = len(tokens) > self.vocab_size
        return (logits[..., : self.vocab_size] if padded else logits).float()

    def loss(
        self, hidden: Tensor, positions: Tensor, targets: Tensor, tokens: Tensor, ops: Ops
    ) -> Tensor:
        """Sum the cross-entropy of those logits, without ever holding them all.

        The bias becomes the weight of one more feature, which is always 1.
        """
        features = self._features(hidden, positions, ops).flatten(0, 1)
        features = _with_column(features, features.new_ones(len(features)))
        weight = _with_column(tokens, self.bias)
        return summed_loss(ops, features, weight, targets.flatten(), self.vocab_size)

    def _features(self, hidden: Tensor, positions: Tensor, ops: Ops) -> Tensor:
        picked = hidden.take_along_dim(positions[..., None], 1)
        return self.norm(ops.gelu(self.dense(picked, ops)))


def _with_column(matrix: Tensor, column: Tensor) -> Tensor:
    """Append a column, and zeros after it up to a width that the kernels take."""
    return torch.cat((matrix, F.pad(column[:, None], (0, PANEL - 1))), 1)


class MaskedModel(Headed):
    """This predicts masked tokens, with the token embedding as its head's weight."""

    mlm_bias: str
    """This names the parameter that holds its head's bias for each token."""

    def __init__(self, settings: Settings[Any, Any], vocab_size: int, *others: LayerShape) -> None:
        encoder = Encoder(settings.model, vocab_size, *others, tied=True)
        super().__init__(settings, vocab_size, encoder)
        self._logits_per_token = round(settings.task.mask_ratio * vocab_size)

    def mlm_logits(self, ids: Tensor, segments: Tensor, lengths: Tensor, at: Tensor) -> Tensor:
        """Return the logits at the positions `at[batch, count]`."""
        raise NotImplementedError

    def flops_per_token(self) -> int:
        return (
            super().flops_per_token() + 6 * self._logits_per_token * self.encoder.embeddings.width
        )

    def block_bytes(self, value_bytes: int, fused: bool) -> int:
        """Add a block's share of the logits, of which three copies exist at once."""
        logits = 12 * self._logits_per_token // len(self.blocks)
        return super().block_bytes(value_bytes, fused) + logits


class Bert(MaskedModel):
    mlm_bias = "masked.bias"

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        width = self.width
        self.masked = MaskedHead(width, settings.model, vocab_size)
        if settings.task.pairs != "none":
            # At a head's learning rate, the pooler's tanh would saturate and NSP stay at chance.
            self.pooler = Linear(width, width)
            self.pair = Linear(width, 2, normal(0.02), "head")

    def token_logits(self, hidden: Tensor, positions: Tensor) -> Tensor:
        return self.masked(hidden, positions, self.encoder.embeddings.tokens, self.ops())

    def token_loss(self, hidden: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        tokens = self.encoder.embeddings.tokens
        return self.masked.loss(hidden, positions, targets, tokens, self.ops())

    def pair_logits(self, hidden: Tensor) -> Tensor:
        ops = self.ops()
        return self.pair(self.pooler(hidden[:, 0], ops).tanh(), ops).float()

    def mlm_logits(self, ids: Tensor, segments: Tensor, lengths: Tensor, at: Tensor) -> Tensor:
        return self.token_logits(self(ids, segments, lengths), at)


def generator_shape(model: Any) -> LayerShape:
    shape, ratio = layer_shape(model), model.generator_ratio
    heads = max(1, round(shape.heads * ratio))
    width = 2 * heads * max(1, round(shape.width * ratio / (2 * heads)))
    ffn_width = max(1, round(shape.ffn_width * ratio))
    return replace(shape, width=width, heads=heads, ffn_width=ffn_width)


class Electra(MaskedModel):
    """`encoder` is the discriminator. The generator reads its embeddings too."""

    mlm_bias = "generator_head.bias"

    def __init__(self, settings: Settings[Any, Any], vocab_size: int) -> None:
        model, small = settings.model, generator_shape(settings.model)
        super().__init__(settings, vocab_size, small)
        width, self.temperature = self.width, settings.task.temperature
        self.detector = Linear(width, width)
        # At first nearly every chosen token is replaced.
        share = settings.task.mask_ratio
        self.verdict = Linear(width, 1, normal(0.02), "head", math.log(share / (1 - share)))
        self.generator = Stack(self.encoder.embeddings, small, model.layers)
        self.generator_head = MaskedHead(small.width, model, vocab_size)

    def all_blocks(self) -> Sequence[nn.Module]:
        return [*self.generator.blocks, *self.blocks]

    def mlm_logits(self, ids: Tensor, segments: Tensor, lengths: Tensor, at: Tensor) -> Tensor:
        ops = self.ops()
        hidden = self.generator(self.encoder.embeddings(ids, segments, ops), lengths, ops)
        return self.generator_head(hidden, at, self.encoder.embeddings.tokens, ops)

    def rtd_logits(self, hidden: Tensor) -> Tensor:
        """Return for each token the logit of its having been replaced."""
        ops = self.ops()
        return self.verdict(ops.gelu(self.detector(hidden, ops)), ops).squeeze(-1).float()
