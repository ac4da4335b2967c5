"""What `lmp verify` checks. Each check returns what it found, or raises what is wrong."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lmp.config import changes
from lmp.config.schema import Settings
from lmp.data.datasets import open_dataset
from lmp.data.tokenizers import load_tokenizer
from lmp.errors import InputError, NewerFormat
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.experiment.history import is_running

Check = dict[str, Any]

_UNEXPLAINED = """\
The recorded versions, hardware and settings are those of this replay.
So the run was altered, or something differs that it does not record:
  lmp's source code under the same version number, or the compiler of its kernels
  the conditions before a resume whose checkpoint is no longer kept"""


def verify(name: str, data: Sequence[str], valid: Sequence[str], whole: bool) -> Iterator[Check]:
    """The outcome of each check as it is made. One that needs what has failed is left out."""
    experiment = Experiment.existing(name)
    if is_running(experiment):
        raise InputError(f'"{name}" is being trained. Verify it once it has stopped.')
    yield (check := _outcome("settings", partial(_settings, experiment)))
    if not check["passed"]:
        return
    settings = experiment.settings()
    settings.data.train = list(data) or settings.data.train
    settings.data.valid = list(valid) or settings.data.valid
    stored = [
        _outcome("tokenizer", partial(_tokenizer, experiment)),
        _outcome("checkpoints", partial(_checkpoints, experiment)),
        _outcome("data", partial(_data, experiment, settings)),
    ]
    yield from stored
    if all(check["passed"] for check in stored):
        kept = [experiment.checkpoints.at(step, ()) for step in experiment.checkpoints.steps()]
        spans = list(zip([None, *kept], kept, strict=False))
        for start, end in spans if whole else spans[-1:]:
            yield _outcome("replay", partial(_replay, experiment, settings, start, end))


def _outcome(name: str, check: Callable[[], str]) -> Check:
    try:
        return {"check": name, "passed": True, "detail": check()}
    except NewerFormat:
        raise
    except InputError as error:
        return {"check": name, "passed": False, "detail": str(error)}


def _settings(experiment: Experiment) -> str:
    experiment.settings()
    return "config.toml is as the run began."


def _tokenizer(experiment: Experiment) -> str:
    if load_tokenizer(experiment.tokenizer).fingerprint != experiment.manifest().tokenizer:
        raise InputError(f"{experiment.tokenizer} is not the one that the run began with.")
    return "It is the one that the run began with."


def _checkpoints(experiment: Experiment) -> str:
    if not (steps := experiment.checkpoints.steps()):
        raise InputError("There is none yet. Train the run further.")
    for step in steps:
        experiment.checkpoints.at(step)
    return f"The checksums match at step {', '.join(map(str, steps))}."


def _data(experiment: Experiment, settings: Settings) -> str:
    data = settings.data
    try:
        found, stored = open_dataset(settings).fingerprints(), experiment.manifest().data
    except InputError as error:
        raise InputError(f"{error}\nIf the text has moved, give it as DATA and --valid.") from error
    if lines := [
        f"data.{part} ({', '.join(getattr(data, part))}) is not the text that the run began with."
        for part in found
        if found[part] != stored.get(part)
    ]:
        raise InputError("\n".join(lines))
    return "The text is as the run began."


def _replay(
    experiment: Experiment, settings: Settings, start: Checkpoint | None, end: Checkpoint
) -> str:
    from lmp.training.replay import replay

    result = replay(experiment.name, settings, start, end)
    span = f"From step {result.first_step:,} to {end.progress.step:,}"
    if not (differences := result.differences):
        return f"{span}, the weights match bit for bit."
    worst = max(differences, key=lambda name: (name.startswith("model/"), differences[name]))
    lines = [f"{span}, {len(differences):,} tensors differ: {worst} by {differences[worst]:.2g}."]
    recorded = end.progress.conditions
    before = start.progress.conditions if start else experiment.manifest().environment
    if changed := changes.differences(recorded, result.conditions, recorded):
        lines += [
            "These differ between the run and this replay, and change the rounding:",
            *changed,
        ]
    elif changed := changes.differences(before, recorded, before):
        lines += ["The run was resumed with these changed, perhaps within these steps:", *changed]
    else:
        lines.append(_UNEXPLAINED)
        if result.conditions["train.device"] != "cpu":
            lines.append("  the order in which a GPU adds")
    raise InputError("\n".join(lines))
