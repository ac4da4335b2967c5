"""These tasks fine-tune an encoder to label texts, to tag words or to find answers."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lmp.errors import InputError
from lmp.models.encoder import EncoderSettings, EncoderSpec
from lmp.models.spec import Lazy, power_of_two
from lmp.settings import Draft, Positive, TaskSettings, automatic, setting
from lmp.tasks import rates
from lmp.tasks.examples import BatchingSettings, ExampleSizing
from lmp.tasks.spec import ACCURACY, LOSS, TaskSpec


def _spelled(value: Any) -> Any:
    """Accept labels that are numbers."""
    listed = isinstance(value, list)
    return [str(item) if type(item) is int else item for item in value] if listed else value


class LabelSettings(BatchingSettings):
    labels: Annotated[list[str], Field(min_length=2), BeforeValidator(_spelled)] = automatic(
        on_branch="kept", on_init_from="reset"
    )
    """The model chooses among these labels, by default those of the training data. An example with
    any other is refused."""

    def check(self) -> None:
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise InputError("task.labels names a label twice.")


class ClassifySettings(LabelSettings):
    paired: bool | None = automatic(on_init_from="reset")
    """Each example is a pair of texts. An example of the other form is refused."""
    multi_label: bool = automatic(on_branch="kept", on_init_from="reset", if_not_stored=False)
    """A text may have any number of the labels. By default it may if the file gives lists."""


class TagSettings(LabelSettings):
    scheme: Literal["bio", "iob1", "bioes"] = setting("bio", on_eval=True)
    """The files' tags follow this scheme. In `iob1`, `I-X` may begin an entity. The other two
    both read BIO, BIOES, BILOU and BMES. Predictions are always BIO."""


class SpanSettings(BatchingSettings):
    doc_stride: Positive = setting(128, on_branch="kept")
    """The windows of a long passage begin this many tokens apart, or fewer if they would not
    overlap by an answer. In transformers, `stride` is the overlap instead."""
    max_question: Positive = setting(64, on_branch="kept")
    """A question is cut to this many tokens."""
    max_answer: Positive = 30
    """A predicted answer has at most this many tokens."""
    unanswerable: bool | None = automatic(on_init_from="reset")
    """The model may answer with nothing. By default it may if a training question has no answer."""


def labels_of(task: TaskSettings) -> list[str]:
    return (task.labels or []) if isinstance(task, LabelSettings) else []


class FineTuningSizing(ExampleSizing):
    usual_batching = "shards"

    def max_epochs(self) -> float:
        return 10

    def default_tokens(self) -> int:
        return 3 * self.stats.train_tokens

    def batch_tokens(self, tokens: float) -> int:
        """Take 32 examples, or fewer where that would leave a short run too few steps."""
        each = self.sequence_tokens()
        return round(each * power_of_two(tokens / each / 300, 8, 32))

    def batch_tokens_for_steps(self, steps: int) -> int:
        return round(32 * self.sequence_tokens())

    def fill_optimizer(self, epochs: float) -> None:
        optim = self.draft.optim
        optim.fill(**rates.for_fine_tuning(self.draft).settings())
        optim.fill(weight_decay=0.01 if optim.kind == "adamw" else 0.0, sparse_tables=False)


class FineTuningSpec(TaskSpec[Any]):
    architecture, sizing = "encoder", FineTuningSizing
    opt_in: Collection[str] = ("data.field", "data.pair_field", "data.label_field")
    fine_tunes = True
    context = 128

    def set_defaults(self, draft: Draft[Any, EncoderSettings]) -> None:
        positions = draft.model.positions or self.context
        draft.model.fill(context=min(self.context, positions), dropout=0.1)
        draft.optim.fill(kind="adamw", betas=[0.9, 0.999], eps=1e-8, momentum=0.9)
        draft.schedule.fill(kind="linear")


class ClassifierSpec(EncoderSpec):
    network = Lazy("lmp.models.encoder.heads:Classifier")
    format = Lazy("lmp.interop.encoder:ClassifierFormat")


class ClassifySpec(FineTuningSpec):
    settings = ClassifySettings
    task = Lazy("lmp.tasks.finetune.classify:ClassifyTask")
    dataset = Lazy("lmp.tasks.finetune.classify:Texts")
    models = {
        "transformer": "lmp.tasks.finetune:ClassifierSpec",
        "hf": "lmp.models.hosted:HostedClassifierSpec",
    }
    summary = ("accuracy", "micro_f1", "macro_f1", "mcc")
    metrics = dict.fromkeys(summary, ACCURACY) | {"loss": LOSS}

    def example_prompt(self, task: ClassifySettings) -> str:
        return "$'One text\\tAnother'" if task.paired else '"Your text"'


class TaggerSpec(EncoderSpec):
    network = Lazy("lmp.models.encoder.heads:Tagger")
    format = Lazy("lmp.interop.encoder:TaggerFormat")


class TagSpec(FineTuningSpec):
    settings = TagSettings
    task = Lazy("lmp.tasks.finetune.tag:TagTask")
    dataset = Lazy("lmp.tasks.finetune.tag:Sentences")
    models = {
        "transformer": "lmp.tasks.finetune:TaggerSpec",
        "hf": "lmp.models.hosted:HostedTaggerSpec",
    }
    opt_in = ("data.field", "data.label_field")
    summary = ("f1", "precision", "recall", "accuracy")
    metrics = dict.fromkeys(summary, ACCURACY) | {"loss": LOSS}

    def example_prompt(self, task: TagSettings) -> str:
        return '"Your words"'


class SpanFinderSpec(EncoderSpec):
    network = Lazy("lmp.models.encoder.heads:SpanFinder")
    format = Lazy("lmp.interop.encoder:SpanFinderFormat")


class SpanSpec(FineTuningSpec):
    settings = SpanSettings
    task = Lazy("lmp.tasks.finetune.span:SpanTask")
    dataset = Lazy("lmp.tasks.finetune.span:Questions")
    models = {
        "transformer": "lmp.tasks.finetune:SpanFinderSpec",
        "hf": "lmp.models.hosted:HostedSpanFinderSpec",
    }
    summary = ("exact_match", "f1")
    metrics = {"f1": ACCURACY, "exact_match": ACCURACY, "loss": LOSS}
    context = 384

    def example_prompt(self, task: SpanSettings) -> str:
        return "$'Your question\\tYour passage'"
