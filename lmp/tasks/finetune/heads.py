"""These are the networks of the fine-tuning tasks, and their export formats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmp.kernels.plain import within
from lmp.models.encoder import EncoderSettings
from lmp.models.encoder.format import EncoderFormat
from lmp.models.encoder.model import Encoder
from lmp.models.layers import Linear
from lmp.models.parameters import normal
from lmp.settings import Overrides, Settings
from lmp.tasks.finetune import labels_of
from lmp.tasks.finetune.tag_files import OUTSIDE


class FineTuned(Encoder):
    """This encoder has one output head. By default its logits are [batch, time, labels]."""

    choice_axis = -1
    """The softmax runs over this axis of the logits."""

    def __init__(self, settings: Settings[Any, Any], vocab_size: int, outputs: int = 0) -> None:
        super().__init__(settings, vocab_size)
        outputs = outputs or len(labels_of(settings.task))
        self.output = Linear(self.width, outputs, normal(0.02), "head")

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        return self.output(ops.dropout(hidden, self.dropout_rate), ops).float()


class FineTunedFormat(EncoderFormat):
    head_class: str
    """This ends the name of the stock class, as in BertFor..."""
    head_names = {family: {"output": "classifier"} for family in EncoderFormat.model_types}

    def stock_class(self) -> str:
        return f"{self.family().capitalize()}For{self.head_class}"

    def logits(self, model: FineTuned, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return [model.logits(hidden, lengths)]

    def config(self) -> dict[str, Any]:
        names = dict(enumerate(labels_of(self.settings.task)))
        labels = {"id2label": names, "label2id": {name: number for number, name in names.items()}}
        return super().config() | (labels if names else {})

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        """Outrank BERT's format, which reads any encoder, if the model has this task's head."""
        has_head = cls.head_class in str(config.get("architectures"))
        return 2 * (super().claims(config) and has_head)


class LabelFormat(FineTunedFormat):
    """This format reads single-label heads, and not regression or multi-label ones."""

    @classmethod
    def published_labels(cls, config: dict[str, Any]) -> list[str]:
        named = config.get("id2label")
        named = named if isinstance(named, dict) else {"0": "LABEL_0", "1": "LABEL_1"}
        return [str(named.get(str(number), f"LABEL_{number}")) for number in range(len(named))]

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        single = config.get("problem_type") in (None, "single_label_classification")
        return super().claims(config) * (single and len(cls.published_labels(config)) > 1)

    @classmethod
    def overrides(cls, config: dict[str, Any]) -> Overrides:
        return super().overrides(config) | {"task.labels": cls.published_labels(config)}


class Classifier(FineTuned):
    """This encoder classifies from the hidden state of [CLS]. Its logits are [batch, labels]."""

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.pooler = Linear(self.shape.width, self.shape.width)
        self._family = settings.model.family

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        ops = self.ops()
        pooled = self.pooler(hidden[:, 0], ops)
        return super().logits(
            pooled.tanh() if self._family == "bert" else ops.gelu(pooled), lengths
        )


class ClassifierFormat(LabelFormat):
    network, head_class = Classifier, "SequenceClassification"
    pipeline, purpose = "text-classification", "labels texts"
    head_names = {
        "bert": {"pooler": "bert.pooler.dense", "output": "classifier"},
        "electra": {"pooler": "classifier.dense", "output": "classifier.out_proj"},
    }


class SpanFinder(FineTuned):
    """This encoder's logits are [batch, tokens, 2], for the start and the end of the answer."""

    choice_axis = 1

    def __init__(self, settings: Settings[Any, EncoderSettings], vocab_size: int) -> None:
        super().__init__(settings, vocab_size, outputs=2)

    def logits(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        # Padding is masked out, or a sequence's loss would depend on the rest of its batch.
        real = within(lengths, hidden.shape[1])[..., None]
        return self.output(hidden, self.ops()).float().masked_fill(~real, -torch.inf)


class SpanFinderFormat(FineTunedFormat):
    network, head_class = SpanFinder, "QuestionAnswering"
    pipeline, purpose = "question-answering", "finds answers in a passage"
    head_names = {family: {"output": "qa_outputs"} for family in FineTunedFormat.model_types}

    def logits(self, model: FineTuned, hidden: Tensor, lengths: Tensor) -> Sequence[Tensor]:
        return model.logits(hidden, lengths).unbind(-1)

    def usage(self, path: str) -> str:
        """Return example code that calls the model, as transformers 5 has no pipeline for it."""
        return (
            "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
            f"tokenizer = AutoTokenizer.from_pretrained({path!r})\n"
            f"model = AutoModelForQuestionAnswering.from_pretrained({path!r})\n"
            'model(**tokenizer("Your question", "Your passage", return_tensors="pt"))'
        )


class TaggerFormat(LabelFormat):
    network, head_class = FineTuned, "TokenClassification"
    pipeline, purpose = "token-classification", "finds entities"

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        tags = cls.published_labels(config)
        bio = all(tag == OUTSIDE or tag.startswith(("B-", "I-")) for tag in tags)
        return super().claims(config) * bio
