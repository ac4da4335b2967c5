"""A whole task in one folder: naming the token that came a few positions earlier."""

from lmp.models import DECODERS
from lmp.models.spec import Lazy
from lmp.settings import Count, TaskSettings, setting
from lmp.tasks.spec import ACCURACY, LOSS, TEXT_SETTINGS, TaskSpec


class EchoSettings(TaskSettings):
    delay: Count = setting(1, on_branch="kept")
    """The model names the token that came this many positions earlier."""


class EchoSpec(TaskSpec):
    settings = EchoSettings
    task = Lazy("tests.extending.toy_task.task:EchoTask")
    dataset = Lazy("lmp.data.dataset:TextDataset")
    models, architecture = DECODERS, "decoder"
    opt_in, running_text = TEXT_SETTINGS, True
    metrics = {"recall": ACCURACY, "loss": LOSS}
