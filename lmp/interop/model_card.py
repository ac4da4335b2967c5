"""The README of an exported model."""

import re
from pathlib import PurePath
from textwrap import indent

from lmp.config import kinds, layers
from lmp.config.schema import Settings
from lmp.experiment.history import read_metrics
from lmp.interop.layout import FAMILIES
from lmp.interop.stored import StoredModel
from lmp.terminal import printable

_CARD = """\
---
library_name: transformers
pipeline_tag: {pipeline}
tags:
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

# For each task: the Hub's name for it, what the model does, and what to try it on.
_USES = {
    "causal": ("text-generation", "continues text", '"Once upon a time", max_new_tokens=50'),
    "bert": ("fill-mask", "fills masks", '"The [MASK] was open."'),
    "electra": ("feature-extraction", "finds the tokens that generator/ replaces", '"Your text"'),
    "classify": ("text-classification", "labels texts", '"Your text"'),
    "tag": ("token-classification", "finds entities", '"Your text"'),
    "span": ("question-answering", "finds answers in a passage", ""),
}


def usage(settings: Settings, path: str) -> str:
    """A few lines of Python that use the export."""
    pipeline, _, arguments = _USES[settings.task.kind]
    if not arguments:  # transformers 5 has no pipeline for it
        return (
            "from transformers import AutoModelForQuestionAnswering, AutoTokenizer\n\n"
            f"tokenizer = AutoTokenizer.from_pretrained({path!r})\n"
            f"model = AutoModelForQuestionAnswering.from_pretrained({path!r})\n"
            'model(**tokenizer("Your question", "Your passage", return_tensors="pt"))'
        )
    return f"from transformers import pipeline\n\npipeline({pipeline!r}, {path!r})({arguments})"


def _what(settings: Settings) -> str:
    model = settings.model
    name = model.family.upper() if model.family else FAMILIES[bool(model.qk_norm)].capitalize()
    return f"A model of the {name} architecture that {_USES[settings.task.kind][1]}"


def model_card(stored: StoredModel) -> str:
    training = ""
    if stored.checkpoint:
        progress = stored.checkpoint.progress
        training = f"It was trained for {progress.step:,} steps, on {progress.tokens:,} tokens.\n"
    return _CARD.format(
        title=re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(printable(stored.name).split())),
        pipeline=_USES[stored.settings.task.kind][0],
        what=_what(stored.settings),
        usage=indent(usage(stored.settings, "path/to/this/folder"), "    "),
        training=training,
        scores=_scores(stored),
        # Markdown leaves an indented block as it is, whatever it holds.
        settings=indent(printable(_settings(stored)), "    "),
    )


def _scores(stored: StoredModel) -> str:
    if not (stored.experiment and stored.checkpoint):
        return ""
    last = stored.checkpoint.progress.step
    lines = read_metrics(stored.experiment.path)
    scored = [line for line in lines if "valid/loss" in line and line["step"] <= last]
    if not scored:
        return ""
    line = scored[-1]
    which = ", before averaging" if stored.source.endswith(":average") else ""
    rows = [
        f"| {key.replace('_', ' ').capitalize()} | {line[f'valid/{key}']:.4f} |\n"
        for key in kinds.SCORES[stored.settings.task.kind]
        if f"valid/{key}" in line
    ]
    return (
        f"\n## Scores\n\nOn validation text, at step {line['step']:,}{which}.\n\n"
        f"| Score | Value |\n|---|---|\n{''.join(rows)}"
    )


def _settings(stored: StoredModel) -> str:
    """With files by their names alone, since a card is meant to be published."""

    def public(source: str) -> str:
        return PurePath(source).name if PurePath(source).is_absolute() else source

    settings = stored.settings.model_copy(deep=True)
    data, train = settings.data, settings.train
    data.train, data.valid = [*map(public, data.train)], [*map(public, data.valid)]
    train.init_from = train.init_from and public(train.init_from)
    settings.tokenizer.vocab_size = stored.tokenizer.vocab_size  # the setting is only a ceiling
    text = layers.as_toml(settings)
    # Of a model that was trained elsewhere, only the shape is known.
    return text if stored.experiment else text[text.index("[model]") : text.index("\n[optim]")]
