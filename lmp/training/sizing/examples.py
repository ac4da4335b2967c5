"""Sizing the batches of tasks whose rows are the user's own examples."""

from lmp.config import layers
from lmp.config.layers import Layer
from lmp.data.batching import Batches
from lmp.errors import InputError
from lmp.training.sizing.base import Load, Rule


class ExampleRule(Rule):
    usual_batching: str

    def row_tokens(self, layer: Layer) -> float:
        lengths = self.facts.lengths
        return super().row_tokens(layer) if lengths is None else float(lengths[:, -1].mean())

    def batch(self, layer: Layer, tokens: float) -> Layer:
        by_rows, by_tokens = "train.batch_size" in layer, "train.batch_tokens" in layer
        usual = "shards" if by_rows else "tokens" if by_tokens else self.usual_batching
        buckets = layer.keys() & {"task.buckets", "task.bucket_widths"}
        method = layer.get("task.batching", "buckets" if buckets else usual)
        if by_rows and method == "tokens":
            raise InputError(
                "task.batching=tokens fills each batch up to train.batch_tokens. Give that in "
                "place of train.batch_size, or batch by buckets, by shards or at random."
            )
        if buckets and method != "buckets":
            raise InputError(f"{min(buckets)} has no effect on task.batching={method}.")
        choice: Layer = {"task.batching": method}
        if method == "buckets":
            choice |= {"task.buckets": 20, "task.bucket_widths": "exponential"}
        if method in ("shards", "random"):
            choice["train.batch_size"] = max(1, round(tokens / self.row_tokens(layer)))
        elif not by_rows:
            choice["train.batch_tokens"] = max(round(tokens), layer["model.context"])
        return choice | layer

    def load(self, layer: Layer) -> Load:
        rows, context = layer.get("train.batch_size"), layer["model.context"]
        tokens = None if rows else layer["train.batch_tokens"]
        if (lengths := self.facts.lengths) is None:
            return Load(tokens or rows * context, rows or tokens // context, context)
        batches = Batches(
            lengths, layers.validate(layers.section(layer, "task")).task, rows, tokens
        )
        average = self.facts.corpus_tokens / batches.per_epoch
        return Load(average, batches.most_rows, int(lengths.max()))
