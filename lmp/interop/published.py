"""Open a model by what the user calls it: a run, or a model that was published for transformers.

The families of families.py need no transformers. No model's own code is ever run.
"""

import json
import re
from typing import Any

from lmp import extras
from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.experiment import project
from lmp.experiment.stored import StoredModel, as_task, open_run
from lmp.interop import sentence_models
from lmp.interop.format import OtherVariant
from lmp.interop.hf_files import Files, open_files
from lmp.settings import Draft
from lmp.tasks import TASKS
from lmp.tasks.spec import task_spec, tasks_and_models


def open_stored(source: str, choice: str | None = None, task: str | None = None) -> StoredModel:
    """Open `RUN[:CHECKPOINT]` by its name or path, a Hugging Face folder or `hf:ORG/MODEL`.

    A model that cannot start a run of the `task` is refused before its weights are fetched. For
    the `task` "", which is whatever it was pretrained on, a sentence model is a plain encoder.
    """
    if project.run_in(source) is not None:
        return open_run(source, choice)
    if choice not in (None, "last"):
        raise InputError(f"{source} is not a run, so it has no checkpoints to choose from.")
    files = open_files(source)
    if not files.find("config.json") and files.find("adapter_config.json"):
        raise InputError(
            f"{files.label} holds only adapters. Give the run that they came from, or merge them "
            "into their model with PEFT's merge_and_unload()."
        )
    stored = _open_published(files, task)
    is_encoder = task_spec(stored.settings.task.kind).architecture == "encoder"
    if task in (None, "embed") and is_encoder and files.find("modules.json"):
        return as_task(
            stored, "embed", sentence_models.overrides(files, stored.settings.model.context)
        )
    return stored


def _open_published(files: Files, task: str | None) -> StoredModel:
    config = files.json("config.json")
    try:
        own, settings = _in_own_family(files, config)
    except OtherVariant as error:
        if remedy := extras.missing("transformers"):
            raise InputError(f"{error} Any other needs transformers. {remedy}") from None
        from lmp.interop import hosted

        settings = hosted.settings_of(files, config)
        refuse_other_architecture(files.label, settings, task)
        return hosted.open_hosted(files, settings)
    refuse_other_architecture(files.label, settings, task)
    tokenizer, weights = own.read(files, config, settings)
    names = weights.parts.keys()
    return StoredModel(
        files.source, settings, tokenizer, weights.fetch, names, is_bf16=weights.in_bf16
    )


def refuse_other_architecture(source: str, settings: Draft, task: str | None) -> None:
    own = settings.task.kind
    architecture = task_spec(own).architecture
    if task and task_spec(task).architecture != architecture:
        possible = (name for name in TASKS if task_spec(name).architecture == architecture)
        raise InputError(
            f"{source} is a model for --task {own}, so --task {task} cannot start from it. "
            f"These tasks can: {', '.join(possible)}."
        )


def _in_own_family(files: Files, config: dict[str, Any]) -> tuple[Any, Draft]:
    """Return the format that reads a model, and its settings, if lmp has code for it."""
    specs = {run: task_spec(run[0]).model_spec(run[1]) for run in tasks_and_models()}
    formats = {run: spec.format for run, spec in specs.items() if not spec.needs_parent}
    formats = {run: one for run, one in formats.items() if one}
    (task, model), best = max(formats.items(), key=lambda item: item[1].claims(config))
    problem = f"{files.label} cannot be imported. In its config.json,"
    if not best.claims(config):
        known = ", ".join(dict.fromkeys(name for one in formats.values() for name in one.families))
        kind = json.dumps(config.get("model_type"))
        raise OtherVariant(f"{problem} model_type is {kind}. lmp's own code reads {known}.")
    try:
        return best, draft(best.overrides(config) | {"task.kind": task, "model.kind": model})
    except InputError as error:
        keys = best.families[config["model_type"]].config_keys
        ours = r"\b(?:model|tokenizer)\.(\w+)"
        reason = re.sub(ours, lambda key: keys.get(key[1], key[1]), str(error))
        raise type(error)(f"{problem} {reason}") from None
