"""A `TaskSpec` describes a task to the rest of lmp. The functions here find a run's parts by it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from typing_extensions import TypeVar

from lmp.errors import InputError
from lmp.models.spec import ModelSpec
from lmp.settings import Draft, Settings, TaskSettings
from lmp.tasks import TASKS
from lmp.tasks.sizing import DataStats, Sizing

if TYPE_CHECKING:
    from lmp.data.dataset import Dataset
    from lmp.models.base import Network

Own = TypeVar("Own", bound=TaskSettings, default=TaskSettings)


class Metric(NamedTuple):
    """A score is better when it is lower or higher, and lies between 0 and `maximum`."""

    lower_is_better: bool
    maximum: float = math.inf

    def shortfall(self, score: float, wanted: float) -> float:
        """Return by how much `score` is worse than `wanted`, or below zero if it is better."""
        return score - wanted if self.lower_is_better else wanted - score


LOSS, ERROR_RATE = Metric(True, math.inf), Metric(True, 1)
ACCURACY, PERCENT = Metric(False, 1), Metric(False, 100)
TEXT_SETTINGS = (
    *("data.weights", "data.max_bytes", "data.sample_bytes"),
    *("data.field", "data.document", "data.separator"),
)
"""A task that reads running text opts in to these settings."""


class TaskSpec(Generic[Own]):
    task: Any
    """This `Task` class makes the batches, the losses, the scores and the answers to prompts."""
    dataset: Any
    """This `Dataset` class reads the data."""
    models: Mapping[str, str]
    """This names the `ModelSpec` of each --model. The first is the default."""
    architecture: str
    """A run can start from the weights of any task with the same architecture."""
    settings: type[TaskSettings] = TaskSettings
    opt_in: Collection[str] = ()
    """The task uses these of the shared settings that only some tasks use."""
    sizing: type[Sizing] = Sizing
    metrics: Mapping[str, Metric] = {"loss": LOSS}
    """These scores can choose the best checkpoint, or be a target. The first is the default."""
    summary: Sequence[str] = ()
    """These scores are shown beside the loss when a run ends."""
    running_text = False
    """If true, the sequences are cut from documents to `model.context` tokens."""
    fine_tunes = False
    """If true, the task is meant to start from pretrained weights, and has its own learning
    rates."""
    continues_prompts = False
    """If true, the model generates a continuation of the prompt, and not an answer to it."""
    replies = False
    """If true, the model replies to the prompt as the assistant of a conversation."""
    has_reference = False
    """If true, the loss compares the model with the one that the run began with. New adapters are
    then the default, since turning them off gives that model."""
    command = "generate"
    """This command puts the model to use."""
    max_stages: float = 1
    """A pipeline can split the task's `LayeredObjective` into at most this many stages."""

    def set_defaults(self, draft: Draft[Own, Any]) -> None:
        """Fill in the defaults that differ from the declared ones."""

    def example_prompt(self, task: Own) -> str:
        """Return the arguments to try `lmp generate` with, as they are typed in a shell."""
        return '"Your prompt"'

    def advice(self, scores: Mapping[str, Any]) -> str | None:
        """Return what a user should know about a run that ends with these scores."""
        return None

    def model_spec(self, kind: str) -> ModelSpec:
        return instance(self.models[kind])


def instance(spec: Any) -> Any:
    """The tables name lmp's own specs as "module:name", and hold the class of a plug-in's."""
    return (resolve_name(spec) if isinstance(spec, str) else spec)()


def unknown_kind(section: str, kind: str, choices: Iterable[str], where: str = "") -> InputError:
    return InputError(
        f"{section}.kind cannot be {kind!r}: {where}it must be {' or '.join(choices)}. "
        "If a plug-in has it, load it with --plugin FILE."
    )


def task_spec(kind: str) -> TaskSpec:
    if kind not in TASKS:
        raise unknown_kind("task", kind, TASKS)
    return instance(TASKS[kind])


def replying_task() -> str:
    return next(kind for kind in TASKS if task_spec(kind).replies)


def tasks_and_models() -> list[tuple[str, str]]:
    return [(task, model) for task in TASKS for model in task_spec(task).models]


def model_spec(settings: Settings) -> ModelSpec:
    return task_spec(settings.task.kind).model_spec(settings.model.kind)


def best_metric(settings: Settings) -> Metric:
    return task_spec(settings.task.kind).metrics[settings.train.best_by]


def open_dataset(settings: Settings, scoring: bool = False) -> "Dataset":
    return task_spec(settings.task.kind).dataset(settings, scoring)


def sizing_for(draft: Draft, stats: DataStats) -> Sizing:
    return task_spec(draft.task.kind).sizing(draft, stats, model_spec(draft))


def build_model(settings: Settings, vocab_size: int) -> "Network":
    return model_spec(settings).network.create(settings, vocab_size)


def outline(settings: Settings, vocab_size: int) -> "Network":
    return model_spec(settings).network.outline(settings, vocab_size)
