"""Write the model card of an export, which is published with it."""

import re
from textwrap import indent

from lmp import sharing
from lmp.config.overrides import as_toml
from lmp.data.readers.source import counted
from lmp.experiment import measures
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.lineage import ancestors
from lmp.experiment.scores import Scores
from lmp.experiment.stored import StoredModel
from lmp.interop import peft
from lmp.interop.format import Format
from lmp.settings import Overrides, without_none
from lmp.tasks.spec import outline, task_spec
from lmp.terminal import duration, printable

_CARD = """\
---
library_name: {library}
pipeline_tag: {pipeline}
{base_model}tags:
- lmp
---

# {title}

{what}, exported by lmp.
{training}
## Use

{usage}
{scores}
## Settings

{settings}"""


def model_card(
    stored: StoredModel, model: Format, repository: str | None, is_adapter: bool = False
) -> str:
    path = repository or "path/to/this/folder"
    training, base = "", _base_model(stored)
    if stored.checkpoint:
        state = stored.checkpoint.state
        training = f"It was trained for {state.step:,} steps, on {state.tokens:,} tokens.\n"
        training += _cost(stored, state)
    if base:
        training += f"It is derived from [`{base}`](https://huggingface.co/{base}).\n"
    return _CARD.format(
        base_model=f'base_model: "{base}"\n' if base else "",
        title=_escaped(stored.name),
        pipeline=model.pipeline,
        what=f"A model of the type `{model.model_type}` that {model.purpose}",
        library="peft" if is_adapter else "transformers",
        usage=indent(peft.usage(stored, model, path) if is_adapter else model.usage(path), "    "),
        training=training,
        scores=_scores(stored) + _measures(stored),
        # Markdown leaves an indented block as it is, whatever it holds.
        settings=indent(printable(_settings(stored)), "    "),
    )


def _escaped(text: str) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(printable(text).split()))


def _cost(stored: StoredModel, state: TrainState) -> str:
    flops = state.tokens * outline(stored.settings, stored.tokenizer.vocab_size).flops_per_token()
    machine = state.conditions
    hardware = machine.get("hardware") or stored.settings.train.device
    processes = counted(machine.get("processes", 1), "worker")
    if machine.get("train.device") == "cpu":
        processes = counted(machine.get("processes", 1) * machine.get("threads", 1), "thread")
    return (
        f"That took {duration(state.seconds)} and about {flops:.1e} FLOPs, with {processes} on "
        f"{_escaped(str(hardware))}.\n"
    )


def _measures(stored: StoredModel) -> str:
    if not (stored.experiment and stored.checkpoint):
        return ""
    rows = [
        f"| {_escaped(own.name)} | {_escaped(name)} | {value:.4f} | {_escaped(own.describe())} |\n"
        for own in measures.read(stored.experiment.path)
        if own.weights == stored.checksum
        for name, value in own.scores.items()
        if isinstance(value, float)
    ]
    head = "\n## Benchmarks\n\n| Test | Score | Value | Data and method |\n|---|---|---|---|\n"
    return head + "".join(rows) if rows else ""


def _base_model(stored: StoredModel) -> str | None:
    """Return the model on the Hub that this one descends from, through any runs that remain."""
    eldest = [stored.settings, *(run.settings() for run in ancestors(stored.settings))][-1]
    source = (eldest.train.init_from or "") if stored.experiment else stored.source
    return found[1] if (found := re.match(r"hf:([\w./-]+)", source)) else None


def _scores(stored: StoredModel) -> str:
    if not (stored.experiment and stored.checkpoint) or stored.experiment.manifest().seen_by:
        return ""
    is_average = stored.is_average
    score = Scores(stored.experiment).of(stored.checkpoint, "average" if is_average else "model")
    if score is None or score.sampled:
        return ""
    rows = [
        f"| {name.replace('_', ' ').capitalize()} | {score.values[name]:.4f} |\n"
        for name in task_spec(stored.settings.task.kind).metrics
        if name in score.values
    ]
    weights = "with the averaged weights" if is_average else f"at step {score.step:,}"
    return (
        f"\n## Scores\n\nOn the whole validation text, {weights}.\n\n"
        f"| Score | Value |\n|---|---|\n{''.join(rows)}"
    )


def _settings(stored: StoredModel) -> str:
    values = without_none(stored.settings.select())
    values["tokenizer.vocab_size"] = stored.tokenizer.vocab_size  # The setting is only a ceiling.
    for key in ("model.chat_template", "model.config"):  # Other files hold these.
        values.pop(key, None)
    tables: dict[str, Overrides] = {}
    for key, value in sharing.settings(values).items():
        table, _, name = key.partition(".")
        tables.setdefault(table, {})[name] = value
    # Of a model that was trained elsewhere, only the shape is known.
    return as_toml(tables if stored.experiment else {"model": tables["model"]})
