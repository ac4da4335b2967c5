"""Export a stored model for transformers, with a model card, or for llama.cpp."""

import copy
import os
import re
import shlex
from pathlib import Path, PurePath
from textwrap import indent
from typing import Any

from lmp import extras, storage
from lmp.config.overrides import as_toml
from lmp.errors import InputError
from lmp.experiment.history import read_metrics
from lmp.experiment.stored import StoredModel, open_stored
from lmp.interop.format import Format, GgufFormat
from lmp.tasks.spec import model_spec, task_spec
from lmp.terminal import log, printable

_DTYPES = {"hf": ("f32",), "gguf": ("f32", "f16", "q8_0")}
_LLAMA = 'llama-completion -m {} -n 100 -p "Your prompt"'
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


def export(
    source: str, checkpoint: str | None, path: Path, format: str, dtype: str
) -> dict[str, Any]:
    if format not in _DTYPES:
        raise InputError(f'The format must be hf or gguf, not "{format}".')
    if dtype not in _DTYPES[format]:
        raise InputError(f'{format} is written as {" or ".join(_DTYPES[format])}, not "{dtype}".')
    if format == "gguf":
        extras.require("gguf", "Exporting as GGUF")
    if format == "hf" and re.search("[\ud800-\udfff]", str(path)):
        raise InputError(f"transformers cannot open {path}, whose name is not UTF-8.")
    _refuse_taken(path, may_be_folder=format == "hf")

    stored = open_stored(source, checkpoint)
    model, difference = _exportable(stored, format), None
    storage.remove_abandoned(path)
    with storage.staged(path) as aside:
        if format == "gguf":
            from lmp.interop import gguf_export

            gguf_export.write_file(model, stored.name, aside, dtype)
        else:
            model.write(aside)
            (aside / "README.md").write_bytes(_model_card(stored, model).encode())
            if remedy := extras.missing("transformers"):
                log.info(f"The export was not checked, which needs transformers. {remedy}")
            else:
                difference = model.check(aside)
        _refuse_taken(path, may_be_folder=format == "hf")
    return {
        "source": stored.source,
        "path": str(path),
        "format": format,
        "bytes": sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()),
        "logit_difference": difference,
        "usage": model.usage(str(path))
        if format == "hf"
        else _LLAMA.format(shlex.quote(str(path))),
    }


def _exportable(stored: StoredModel, format: str) -> Any:
    """Return the `Format` of a stored model, or refuse a model that has none."""
    settings = stored.settings
    which = f"--task {settings.task.kind} --model {settings.model.kind}"
    if not (own := model_spec(settings).format):
        raise InputError(
            f"No other tool has a stock class for {which}, so it cannot be exported. Its folder "
            "can be moved, and lmp.load opens it."
        )
    if format == "gguf" and not issubclass(own, GgufFormat):
        raise InputError(f"A model of {which} cannot be written as GGUF. Use --format hf.")
    if stored.experiment and stored.experiment.manifest().code_edit:
        raise InputError(
            f"{stored.name} was trained with edited model code, which no other tool has, so it "
            "cannot be exported."
        )
    stored.require_heads()
    return own(settings, stored.tokenizer, stored.fetch)


def _refuse_taken(path: Path, may_be_folder: bool) -> None:
    if not os.path.lexists(path):
        return
    # Replacing the working directory would leave the user's shell in a deleted one.
    usable = may_be_folder and path.is_dir() and not (path.is_symlink() or path.samefile("."))
    if not usable or any(path.iterdir()):
        raise InputError(f"{path} already exists. Remove it, or choose another --out.")


def _model_card(stored: StoredModel, model: Format) -> str:
    training = ""
    if stored.checkpoint:
        state = stored.checkpoint.state
        training = f"It was trained for {state.step:,} steps, on {state.tokens:,} tokens.\n"
    return _CARD.format(
        title=re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(printable(stored.name).split())),
        pipeline=model.pipeline,
        what=f"A model of the type `{model.family()}` that {model.purpose}",
        usage=indent(model.usage("path/to/this/folder"), "    "),
        training=training,
        scores=_scores(stored),
        # Markdown leaves an indented block as it is, whatever it holds.
        settings=indent(printable(_settings(stored)), "    "),
    )


def _scores(stored: StoredModel) -> str:
    if not (stored.experiment and stored.checkpoint):
        return ""
    last = stored.checkpoint.state.step
    lines = read_metrics(stored.experiment.path)
    scored = [line for line in lines if "valid/loss" in line and line["step"] <= last]
    if not scored:
        return ""
    line = scored[-1]
    which = ", before averaging" if stored.source.endswith(":average") else ""
    rows = [
        f"| {key.replace('_', ' ').capitalize()} | {line[f'valid/{key}']:.4f} |\n"
        for key in task_spec(stored.settings.task.kind).metrics
        if f"valid/{key}" in line
    ]
    return (
        f"\n## Scores\n\nOn validation text, at step {line['step']:,}{which}.\n\n"
        f"| Score | Value |\n|---|---|\n{''.join(rows)}"
    )


def _settings(stored: StoredModel) -> str:
    """Return the settings as TOML, without absolute paths, since a model card is published."""

    def public(source: str) -> str:
        return PurePath(source).name if PurePath(source).is_absolute() else source

    settings = copy.deepcopy(stored.settings)
    data, train = settings.data, settings.train
    data.train, data.valid = [*map(public, data.train)], [*map(public, data.valid)]
    train.init_from = train.init_from and public(train.init_from)
    settings.tokenizer.vocab_size = stored.tokenizer.vocab_size  # the setting is only a ceiling
    tables = settings.tables()
    # Of a model that was trained elsewhere, only the shape is known.
    return as_toml(tables if stored.experiment else {"model": tables["model"]})
