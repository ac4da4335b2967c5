"""Find the settings and the data that a stored model is scored with."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lmp import kernels
from lmp.config.catalog import draft
from lmp.config.overrides import rules_of
from lmp.data.chat_template import ChatTemplate
from lmp.errors import InputError
from lmp.experiment import measures
from lmp.experiment.checkpoints import Checkpoint
from lmp.experiment.folder import Experiment
from lmp.experiment.stored import StoredModel, as_task, open_checkpoint
from lmp.hardware import devices
from lmp.settings import DataSettings, Overrides
from lmp.tasks.base import EvalRequest
from lmp.tasks.spec import model_spec, open_dataset, replying_task, task_spec
from lmp.terminal import log


def validation_scores(experiment: Experiment, checkpoint: Checkpoint, part: str) -> dict[str, Any]:
    """Return what `lmp eval` gives for a checkpoint, on the run's own device if it is here."""
    kernels.start_build("fp32")
    if experiment.has_other_code():
        raise InputError("The code of its model or plug-in has changed since it was trained.")
    stored = open_checkpoint(experiment, checkpoint, part)
    settings = stored.settings
    data = scored_data(stored, [], {})
    device = settings.train.device if devices.is_present(settings.train.device) else "auto"
    network = stored.build(torch.device(devices.choose_device(device)))
    task = task_spec(settings.task.kind).task(settings, stored.tokenizer, None, network)
    return task.score(EvalRequest([], {}, lambda: data))


def for_scoring(
    stored: StoredModel, task: str | None, context: int | None, stride: int | None
) -> StoredModel:
    """Return a causal model with the task and the context that it is to be scored with.

    A published one defaults to the context of a run that starts from it, so that the two compare,
    unless the `stride` needs longer windows.
    """
    stored = as_task(stored, task or stored.settings.task.kind)
    settings, own = stored.settings, stored.settings.model.context
    if context is None:
        usual = model_spec(settings).imported_context
        context = own if stored.experiment or (stride or 0) > usual else min(own, usual)
    elif context < 1:
        raise InputError(f"The context must be at least 1, not {context}.")
    elif context > own:
        log.warning(f"This is longer than the context of {own:,} that the model was trained with.")
    model = settings.model.model_copy(update={"context": context})
    return replace(stored, settings=replace(settings, model=model))


def for_prompting(stored: StoredModel, task: str | None) -> StoredModel:
    """A base model may have a template too, but it does not stop at the end of a reply."""
    source = dict(stored.settings.model).get("chat_template")
    if source and not task and not task_spec(stored.settings.task.kind).replies:
        with suppress(InputError):
            ends_reply = ChatTemplate(source, stored.tokenizer).reply_end_id
            task = replying_task() if ends_reply in stored.tokenizer.end_ids else None
    return as_task(stored, task or stored.settings.task.kind)


def keep_scores(
    stored: StoredModel, result: dict[str, Any], specs: list[str], method: Overrides
) -> None:
    """The score of the run's own training data is not one to publish."""
    if stored.experiment is None or stored.checkpoint is None:
        return
    if any(str(Path(spec).resolve()) in stored.settings.data.train for spec in specs):
        return
    weights = {"step": stored.step, "is_average": stored.is_average, "weights": stored.checksum}
    measures.keep(stored.experiment.path, measures.of_result(result, specs, method, **weights))


def scored_data(stored: StoredModel, specs: list[str], given: Overrides) -> Any:
    """Return the data to score, as the validation part of a data set."""
    if unusable := [key for key in given if not rules_of(key).on_eval]:
        raise InputError(
            f"{min(unusable)} cannot be set for scoring. Give data settings only. "
            "A search is set by --beam and the penalties' flags."
        )
    settings, data = stored.settings, stored.settings.data
    spec = task_spec(settings.task.kind)
    if specs:
        reading = DataSettings(**data.model_dump(include={*spec.dataset.kept_for_scoring}))
        reading_settings = replace(settings, data=reading).select() | given
        settings = draft(reading_settings | {"data.train": [], "data.valid": specs})
        dataset = open_dataset(settings, scoring=True)
        dataset.report(given)
        trained_on = stored.experiment.manifest().data["train"] if stored.experiment else []
        if set(trained_on) & set(dataset.fingerprints()["valid"]):
            log.warning(
                f"This is the text that {stored.name} was trained on, so the score says nothing "
                "about other text. Without DATA, its validation text is scored."
            )
        prepared = dataset.tokenize(stored.tokenizer)
        for remark in prepared.remarks:
            log.warning(remark)
        return prepared
    if given or stored.experiment is None or not (data.train or data.valid):
        raise InputError(f"Give the DATA to score{', or --text' * spec.continues_prompts}.")
    # Given validation data is scored even when the training data is gone.
    part = "valid" if data.valid else "train"
    if data.valid:
        settings = replace(settings, data=data.model_copy(update={"train": [], "weights": []}))
    try:
        dataset = open_dataset(settings)
        found, recorded = dataset.fingerprints(), stored.experiment.manifest().data
        if any(found[side] != recorded.get(side) for side in (part, "valid")):
            raise InputError(f"{getattr(data, part)[0]} has changed since the run began.")
    except InputError as error:
        raise InputError(f"{error}\n{_how_to_find_data(stored.experiment, part)}") from error
    stored.experiment.warn_of_seen_text()
    return dataset.tokenize(stored.tokenizer)


def _how_to_find_data(experiment: Experiment, part: str) -> str:
    """Never suggest the training files as DATA: all their text would be scored."""
    if part == "valid":
        return "If the validation text has moved, give it as DATA."
    return (
        "The validation text was held out of it. If it has moved, tell the run, which also resumes "
        f"it if it is unfinished: lmp train NEW_PATH --name {shlex.quote(experiment.reference)}\n"
        "Otherwise give as DATA some text that the run was not trained on."
    )
