"""Sizing the pretraining and the fine-tuning of encoders."""

import math

from lmp.config.layers import Layer
from lmp.data.segments import row_counts, text_room
from lmp.errors import InputError
from lmp.training.sizing.base import Rule, dividing_heads, power_of_two, rounded, usual_head_width
from lmp.training.sizing.examples import ExampleRule

_SHORTEST_CONTEXT = 8
# Room for a second phase, or for fine-tuning, at a longer context.
_POSITIONS = 512


class EncoderRule(Rule):
    squares_per_layer = 12

    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        wanted = power_of_two(64 * (tokens / 2e7) ** 0.5, 64, 128)
        context = self.context(given, min(wanted, given.get("model.positions", wanted)))
        if context < _SHORTEST_CONTEXT:
            raise InputError(f"An encoder needs a model.context of at least {_SHORTEST_CONTEXT}.")
        if given["model.family"] == "bert" and given.get("model.embedding_width", width) != width:
            raise InputError(
                "BERT's embeddings are as wide as its layers. Leave out model.embedding_width, "
                "or use --set model.family=electra."
            )
        return {
            "model.heads": dividing_heads(width, min(64, usual_head_width(width))),
            "model.ffn_width": 4 * width,
            "model.embedding_width": width,
            "model.context": context,
            "model.positions": max(_POSITIONS, context),
        }

    def muon_rates(self, width: int) -> tuple[float, float, float, float]:
        narrowness = math.sqrt(min(1, 128 / width))
        return 0.01 * narrowness, 0.004 * narrowness, 0.016 * narrowness, 0.008 * narrowness

    def warmup_steps(self, kind: str, steps: int) -> int:
        """With a norm after each branch, a quick start can make layers ignore their input."""
        return min(steps // 10, 10_000)


class MaskedRule(EncoderRule):
    def vocabulary(self, tokens: float) -> int:
        """A piece is learned only where it is hidden, but the head runs only there too."""
        return max(4096, super().vocabulary(tokens / 5))

    def shape(self, given: Layer, layers: int, width: int, tokens: float) -> Layer:
        choice = super().shape(given, layers, width, tokens)
        # A thirtieth above the share gives BERT's 20 and 80.
        most = math.ceil(given["task.mask_ratio"] * choice["model.context"] * 31 / 30)
        if given["task.kind"] == "electra":
            choice["model.generator_ratio"] = min(1.0, max(32, width // 128 * 32) / width)
        elif given["model.family"] == "electra" and given["task.pairs"] != "none":
            raise InputError("ELECTRA has no head for sentence pairs. Use --set task.pairs=none.")
        return choice | {"task.max_predictions": most}

    def row_tokens(self, layer: Layer) -> float:
        """A short document makes a short row."""
        context = layer.get("model.context", 128)
        if (lengths := self.facts.lengths) is None:
            return context
        room = max(1, text_room(context, layer.get("task.pairs")))
        return self.facts.corpus_tokens / max(1, int(row_counts(lengths, room).sum()))

    def dropout(self, epochs: float) -> float:
        """With other masks in every epoch, a text lasts longer."""
        return super().dropout(epochs / 4)

    def weight_decay(self, lr: float, steps: int, epochs: float) -> float:
        """Weak, or it would erase the heads that start on the neighbours before they are used."""
        return rounded(super().weight_decay(lr, steps, epochs / 4) / 10)


class FineTuningRule(ExampleRule, EncoderRule):
    usual_batching = "shards"
    most_epochs = 10

    def default_tokens(self, given: Layer) -> int:
        return 3 * self.facts.corpus_tokens

    def batch_tokens(self, tokens: float) -> int:
        """32 rows, or fewer where that would leave a short run too few steps."""
        row = self.row_tokens({})
        return round(row * power_of_two(tokens / row / 300, 8, 32))

    def batch_tokens_for_steps(self, steps: int) -> int:
        return round(32 * self.row_tokens({}))

    def optimisation(self, layer: Layer, epochs: float) -> Layer:
        """From random weights too, since pretraining's rates are too high for so few labels."""
        kind = layer.get("optim.kind", "adamw")
        # The narrower a model is, the larger its weights are, and the more it has left to learn.
        narrowness = 768 / layer["model.width"]
        wanted = min(1e-3, 5e-5 * narrowness**1.5)
        # Faster than this, pretrained layers can collapse into one answer for every text.
        adam = min(3e-4, wanted) if "train.init_from" in layer else wanted
        factor = {"muon": 10, "sgd": 100}.get(kind, 1)
        scale = 1 / factor if kind == "muon" else 1.0
        unhindered = scale * wanted / adam
        choice = {
            "optim.kind": kind,
            "optim.lr": rounded(adam * factor),
            # A small model learns much of its task in the embeddings, whose rows are seldom used.
            "optim.embedding_lr_scale": rounded(min(10, max(1, narrowness)) * unhindered),
            "optim.vector_lr_scale": scale,
            # A short run would end before the new head had moved.
            "optim.head_lr_scale": rounded(10 * unhindered),
            "optim.betas": [0.9, 0.999],
            "optim.eps": 1e-8,
            "optim.momentum": 0.9,
            "optim.weight_decay": 0.01 if kind == "adamw" else 0.0,
            "model.dropout": 0.1,
            "schedule.kind": "linear",
        }
        return choice | layer
