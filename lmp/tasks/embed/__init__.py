"""An encoder learns a vector for each text, such that texts that belong together are near."""

from collections.abc import Mapping
from typing import Any, Literal

from lmp.models.encoder import EncoderSpec
from lmp.models.spec import Lazy, power_of_two
from lmp.settings import AboveZero, automatic
from lmp.tasks.examples import BatchingSettings
from lmp.tasks.finetune import FineTuningSizing, FineTuningSpec
from lmp.tasks.spec import ACCURACY, LOSS

KIND = "embed"
Kind = Literal["pairs", "scores", "labels", "documents"]


class EmbedSettings(BatchingSettings):
    learns_from: Kind = automatic(on_branch="kept", on_init_from="reset")
    """The DATA holds matching pairs, pairs with scores, labelled texts, or plain documents."""
    pooling: Literal["mean", "cls", "max"] = "mean"
    """A text's vector is made of its tokens' in this way."""
    normalize: bool = True
    """Each vector has a length of 1."""
    scale: AboveZero = 20.0
    """The loss multiplies each cosine by this."""
    query_prompt: str = ""
    """This goes before a query, which is the first text of a pair."""
    document_prompt: str = ""
    """This goes before a text that is searched for."""
    prompt: str = ""
    """This goes before any other text."""

    def prompt_for(self, role: str | None) -> str:
        return getattr(self, f"{role}_prompt" if role else "prompt")


class EmbedSizing(FineTuningSizing):
    usual_batching = "random"

    def batch_tokens(self, tokens: float) -> int:
        """A larger batch has more negatives."""
        each = self.sequence_tokens()
        return round(each * power_of_two(tokens / each / 300, 16, 128))


class EmbedderSpec(EncoderSpec):
    network = Lazy("lmp.models.encoder.heads:Embedder")
    format = Lazy("lmp.interop.encoder:EmbedderFormat")


class EmbedSpec(FineTuningSpec):
    settings, sizing = EmbedSettings, EmbedSizing
    task = Lazy("lmp.tasks.embed.task:EmbedTask")
    dataset = Lazy("lmp.tasks.embed.data:EmbedDataset")
    models = {
        "transformer": "lmp.tasks.embed:EmbedderSpec",
        "hf": "lmp.models.hosted:HostedEmbedderSpec",
    }
    opt_in = (*FineTuningSpec.opt_in, "data.document", "data.separator")
    summary = ("ndcg_at_10", "recall_at_1", "bm25_ndcg_at_10", "spearman")
    metrics = dict.fromkeys(("ndcg_at_10", "recall_at_1", "spearman"), ACCURACY) | {"loss": LOSS}
    command = KIND
    context = 256

    def example_prompt(self, task: EmbedSettings) -> str:
        return '"Your text"'

    def advice(self, scores: Mapping[str, Any]) -> str | None:
        if scores.get("bm25_ndcg_at_10", 0) <= scores.get("ndcg_at_10", 0):
            return None
        return (
            "BM25, a search by words, does better than this model. More pairs would help, or more "
            "--time, or --init-from an encoder that is tuned for search in this language."
        )
