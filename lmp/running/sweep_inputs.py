"""Keep a sweep's table to one text and one model, whatever changes while it is under way."""

from collections.abc import Iterable

from lmp import storage
from lmp.config.grid import Grid
from lmp.errors import InputError
from lmp.experiment.folder import Manifest

Inputs = dict[str, str]
"""This maps the name of each thing that a run reads to a digest of its content."""


def inputs_of(manifest: Manifest, varied: Grid | None = None) -> Inputs:
    """Name the inputs so that two runs of a sweep share a name only if they must agree on it."""
    request, settings = manifest.request, manifest.settings

    def chosen(*prefixes: str) -> str:
        values = [f"{key}={request.get(key)}" for key in varied or () if key.startswith(prefixes)]
        return f" of {', '.join(values)}" if values else ""

    text = chosen("data.", "task.kind", "train.branch_from")
    model = f"{settings['task.kind']} {settings['model.kind']}"
    inputs = {
        f"the text{text}": storage.digest(manifest.data),
        f"the code of the model {model}": manifest.code_edit or "",
    }
    for section, record in manifest.plugins.items():
        inputs[f"the plug-in for {section}.kind {record['name']}"] = record["sha256"]
    if manifest.parent:
        start = chosen("train.init_from", "train.branch_from")
        inputs[f"the starting weights{start}"] = manifest.parent
    return inputs


def refuse_changes(runs: Iterable[Inputs]) -> None:
    first: Inputs = {}
    for inputs in runs:
        for name, content in inputs.items():
            if first.setdefault(name, content) != content:
                raise InputError(
                    f"Since the sweep began, {name} changed, so its runs would not compare. "
                    "Undo that, choose another --name, or start it again with --replace."
                )
