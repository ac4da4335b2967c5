"""Open a model by what the user calls it: a run, or a model that was published for transformers.

Reading a published model needs no transformers, and runs none of the model's code.
"""

import json
import re

from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.stored import StoredModel, open_run
from lmp.interop.hf_files import open_files
from lmp.tasks.spec import task_spec, tasks_and_models


def open_stored(source: str, choice: str | None = None) -> StoredModel:
    """Open `RUN[:CHECKPOINT]` by its name or path, a Hugging Face folder or `hf:ORG/MODEL`."""
    if project.run_in(source) is not None:
        return open_run(source, choice)
    if choice not in (None, "last"):
        raise InputError(f"{source} is not a run, so it has no checkpoints to choose from.")
    return _open_published(source)


def _open_published(source: str) -> StoredModel:
    files = open_files(source)
    config = files.json("config.json")
    specs = {run: task_spec(run[0]).model_spec(run[1]) for run in tasks_and_models()}
    formats = {run: spec.format for run, spec in specs.items() if spec.format}
    (task, model), best = max(formats.items(), key=lambda item: item[1].claims(config))
    problem = f"{source} cannot be imported. In its config.json,"
    if not best.claims(config):
        known = ", ".join(dict.fromkeys(name for one in formats.values() for name in one.families))
        kind = json.dumps(config.get("model_type"))
        raise InputError(f"{problem} model_type is {kind}. Only these can be read: {known}.")
    try:
        settings = draft(best.overrides(config) | {"task.kind": task, "model.kind": model})
    except InputError as error:
        keys = best.families[config["model_type"]].config_keys
        ours = r"\b(?:model|tokenizer)\.(\w+)"
        reason = re.sub(ours, lambda key: keys.get(key[1], key[1]), str(error))
        raise InputError(f"{problem} {reason}") from None
    tokenizer, weights = best.read(files, config, settings)
    return StoredModel(files.source, settings, tokenizer, weights.fetch, weights.parts.keys())
