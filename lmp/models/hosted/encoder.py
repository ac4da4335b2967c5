"""Encoders that run as transformers' own classes, each with the head of a task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lmp.kernels.plain import within
from lmp.models.encoder.heads import Reader
from lmp.models.hosted.network import Hosted
from lmp.models.pooling import pooled
from lmp.settings import Settings


class HostedEncoder(Hosted, Reader):
    """`embed` runs the whole module, head and all."""

    choice_axis = -1

    def inputs(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> dict[str, Any]:
        is_token = within(lengths, ids.shape[1])
        config = self.hosted.config
        # Some models count their positions by the ids that are not padding.
        ids = ids.masked_fill(~is_token, config.pad_token_id or 0)
        given = {"input_ids": ids, "attention_mask": is_token.long()}
        has_segments = getattr(config, "type_vocab_size", 0) > 1
        return given | ({"token_type_ids": segments} if has_segments else {})

    def embed(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        return self.run(**self.inputs(ids, segments, lengths)).logits

    def forward(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        return self.embed(ids, segments, lengths)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return hidden.float()

    def is_output(self, name: str) -> bool:
        layers = (path for path, layer in self.hosted.named_modules() if type(layer) is nn.Linear)
        return name.startswith(f"{[*layers][-1]}.")

    def trained_beside_adapters(self) -> Sequence[nn.Parameter]:
        """A pooler is part of the head, though transformers keeps it in the body."""
        body = self.hosted.base_model
        pooler = getattr(body, "pooler", None) or nn.Identity()
        inner = set(body.parameters()) - set(pooler.parameters())
        return [value for value in self.parameters() if value not in inner]


class HostedClassifier(HostedEncoder):
    auto_class = "ForSequenceClassification"


class HostedTagger(HostedEncoder):
    auto_class = "ForTokenClassification"


class HostedSpanFinder(HostedEncoder):
    auto_class = "ForQuestionAnswering"
    choice_axis = 1

    def embed(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        output = self.run(**self.inputs(ids, segments, lengths))
        return torch.stack((output.start_logits, output.end_logits), -1)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return hidden.float().masked_fill(~within(lengths, hidden.shape[1])[..., None], -torch.inf)


class HostedEmbedder(HostedEncoder):
    """It is a masked model without the head, so that its weights have the usual names."""

    auto_class = "ForMaskedLM"
    head_layer = None

    def __init__(self, settings: Settings[Any, Any], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self._task = settings.task

    @classmethod
    def build(cls, config: Any) -> Any:
        module = super().build(config)
        for name in {name for name, _ in module.named_children()} - {module.base_model_prefix}:
            delattr(module, name)
        return module

    @classmethod
    def exported(cls, module: Any) -> Any:
        return module.base_model

    def embed(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        return self.hosted.base_model(**self.inputs(ids, segments, lengths)).last_hidden_state

    def vectors(self, ids: Tensor, lengths: Tensor) -> Tensor:
        return pooled(self(ids, torch.zeros_like(ids), lengths), lengths, self._task)


class HostedBert(HostedEncoder):
    auto_class = "ForMaskedLM"
    mlm_bias = ""

    def embed(self, ids: Tensor, segments: Tensor, lengths: Tensor) -> Tensor:
        return self.before_head(**self.inputs(ids, segments, lengths))

    def token_logits(self, hidden: Tensor, positions: Tensor) -> Tensor:
        picked, head = hidden.take_along_dim(positions[..., None], 1), self.head_layer
        if self._has_plain_head:
            picked = self.ops().linear(picked, head.weight, head.bias)
        return picked.float()

    def mlm_logits(self, ids: Tensor, segments: Tensor, lengths: Tensor, at: Tensor) -> Tensor:
        return self.token_logits(self(ids, segments, lengths), at)

    def trained_beside_adapters(self) -> Sequence[nn.Parameter]:
        return []
