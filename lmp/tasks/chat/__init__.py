"""In chat tuning, a causal model learns the assistant's replies in conversations."""

import math
from typing import Annotated, Any

from pydantic import Field

from lmp.models import DECODERS
from lmp.models.spec import Lazy
from lmp.settings import NUMBER, Draft, setting
from lmp.tasks.examples import BatchingSettings, ExampleSizing
from lmp.tasks.spec import LOSS, TaskSpec, instance


class ChatSettings(BatchingSettings):
    text_share: Annotated[float, Field(gt=0, le=0.9), NUMBER] = setting(
        0.2, on_branch="kept", on_init_from="reset"
    )
    """If some of the DATA is plain text, it makes up this share of the training tokens."""


class ChatSizing(ExampleSizing):
    """A budget counts every token that the model reads, whether it is scored or not."""

    usual_batching = "tokens"

    def max_epochs(self) -> float:
        """A trained model soon learns the replies by heart. A new one has the language to learn."""
        return 4 if self.draft.train.init_from else math.inf

    def recitals(self, epochs: float) -> float:
        data: Any = self.stats.data
        return epochs * (data.reply_copies if data else 1)

    def default_tokens(self) -> int:
        return 2 * self.stats.train_tokens


class ChatSpec(TaskSpec[ChatSettings]):
    settings, sizing = ChatSettings, ChatSizing
    task = Lazy("lmp.tasks.chat.task:ChatTask")
    dataset = Lazy("lmp.tasks.chat.data:ChatDataset")
    architecture = "decoder"
    opt_in = ("data.weights", "data.field", "data.pair_field", "data.document", "data.separator")
    metrics = dict.fromkeys(("loss", "perplexity", "bits_per_byte"), LOSS)
    max_stages = math.inf
    replies = True

    @property
    def models(self) -> dict[str, Any]:  # type: ignore[override]
        """These are the decoders that can hold a chat template."""
        return {
            kind: spec
            for kind, spec in DECODERS.items()
            if "chat_template" in instance(spec).settings.model_fields
        }

    def set_defaults(self, draft: Draft[ChatSettings, Any]) -> None:
        draft.model.fill(context=256)
