"""The README of an exported model."""

import re
from pathlib import PurePath
from textwrap import indent

from lmp.config import layers
from lmp.experiment.history import read_metrics
from lmp.interop.layout import FAMILIES
from lmp.interop.stored import StoredModel
from lmp.terminal import printable

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- lmp
---

# {title}

A causal language model of the {family} architecture, exported by lmp. It continues text.
{training}
## Use

    from transformers import pipeline

    write = pipeline("text-generation", model="path/to/this/folder")
    write("Once upon a time", max_new_tokens=50)
{scores}
## Settings

{settings}"""


def model_card(stored: StoredModel) -> str:
    training = ""
    if stored.checkpoint:
        progress = stored.checkpoint.progress
        training = f"It was trained for {progress.step:,} steps, on {progress.tokens:,} tokens.\n"
    return _CARD.format(
        title=re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(printable(stored.name).split())),
        family=FAMILIES[stored.settings.model.qk_norm].capitalize(),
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
        for key in ("loss", "perplexity", "bits_per_byte")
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
