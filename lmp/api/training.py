"""`lmp.train`."""

from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from lmp.api.arguments import Data, Place, sources
from lmp.config import layers
from lmp.config.layers import Layer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.experiment.naming import default_name
from lmp.models import kernels


def train(
    data: Data = (),
    *,
    name: str | None = None,
    valid: Data = (),
    recipe: str | None = None,
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    time: str | None = None,
    dry_run: bool = False,
    profile: Place | None = None,
) -> dict[str, Any]:
    """Start the run `name`, or resume it, and return what `lmp train --json` prints.

    `settings` holds dotted keys, as in `{"train.steps": 100}`, and wins over `config`, which wins
    over `recipe`. `time` is a length such as "10m". `profile` is a file for a trace of a few steps.
    """
    began = monotonic()
    flags: Layer = {
        "data.train": sources(data) or None,
        "data.valid": sources(valid) or None,
        layers.TIME: None if time is None else layers.parse_time(time),
    }
    given = layers.normalise(
        layers.merge(
            {} if recipe is None else layers.from_recipe(recipe),
            {} if config is None else layers.from_file(Path(config)),
            flags,
            layers.flatten(settings or {}),
        )
    )
    experiment = Experiment(default_name(given, recipe) if name is None else name)
    if not (given.get("data.train") or "train.branch_from" in given or experiment.has_run()):
        missing = f'There is no run "{name}" to resume, and' if name else "There is"
        raise InputError(f"{missing} no text to train on. Give DATA: a file, a folder or a glob.")
    if given.get("train.kernels") is not False:
        kernels.start_build()  # on another core, while torch is imported

    from lmp.parallel.single import Strategy
    from lmp.training.run import Request, run

    trace = None if profile is None else Path(profile)
    return run(Request(experiment.name, given, began, dry_run, trace), Strategy())
