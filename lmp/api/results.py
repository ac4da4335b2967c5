"""Read what runs have recorded, as lists of flat dicts that pandas takes."""

from typing import Any

from lmp.api.arguments import public
from lmp.api.models import Model
from lmp.errors import InputError
from lmp.experiment import comparison, history
from lmp.experiment.folder import Experiment


@public
def runs(*names: str, group: bool = False) -> list[dict[str, Any]]:
    """Return a row for each run that `names` stand for, or for every run.

    A name may be a pattern such as "lstm-*", or a sweep's name. The rows are those of
    `lmp runs --json`, with a key for each setting in which they differ. With `group`, runs that
    differ only in their seed share a row, with a "mean" and a "std".
    """
    return [comparison.flat(row) for row in comparison.compare(history.histories(names), group)]


@public
def metrics(run: Model | str) -> list[dict[str, Any]]:
    """Return a row for each step at which a run logged something, with "step" and those tags."""
    experiment = run._stored.experiment if isinstance(run, Model) else Experiment.existing(run)
    if experiment is None:
        raise InputError("This model was not trained here, so it has no metrics.")
    return history.read_metrics(experiment.path)
