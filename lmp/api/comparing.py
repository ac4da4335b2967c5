"""What `lmp runs` shows."""

from collections.abc import Sequence
from typing import Any

from lmp import storage
from lmp.config import layers
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.experiment.history import History
from lmp.terminal import log


def histories(names: Sequence[str]) -> list[History]:
    """Of the named runs, or else of all. One that is damaged does not hide the others."""
    if names:
        return [History.read(Experiment.existing(name)) for name in dict.fromkeys(names)]
    found = []
    for manifest in sorted(storage.experiments_root().glob("[!.]*/manifest.json")):
        try:
            found.append(History.read(Experiment(manifest.parent.name)))
        except InputError as error:
            log.warning(f"Left out {manifest.parent}: {error}")
    return found


def compare(runs: Sequence[History]) -> list[dict[str, Any]]:
    """The facts of each run, and those of its settings that are not the same in all."""
    settings = [layers.as_layer(run.settings) for run in runs]
    keys = [key for key in layers.KEYS if any(own[key] != settings[0][key] for own in settings)]
    return [
        _facts(run) | {"settings": {key: own[key] for key in keys}}
        for run, own in zip(runs, settings, strict=True)
    ]


def _facts(run: History) -> dict[str, Any]:
    (step, tokens, seconds), best = run.position(), run.best() or {}
    return {
        "name": run.name,
        "state": run.state,
        "step": step,
        "steps": run.settings.train.steps,
        "tokens": tokens,
        "seconds": seconds,
        "best_step": best.get("step"),
        "best_loss": best.get("valid/loss"),
        "best_by": (name := run.settings.train.best_by),
        "best_score": best.get(f"valid/{name}"),
        "best_bits_per_byte": best.get("valid/bits_per_byte"),
    }
