"""Prepare a corpus. Only the command uses this, since its workers import the main module anew."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmp import extras
from lmp.config import effects
from lmp.config.catalog import draft
from lmp.config.overrides import flatten, merge, normalise
from lmp.data.prepared import prepared_tokenizer
from lmp.data.tokenizers import Tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.preparing import filters, pipeline


def prepare(
    data: Sequence[str],
    out: str,
    settings: Mapping[str, Any],
    *,
    clean: str,
    languages: Sequence[str],
    tokenizer: str | None,
    **options: Any,
) -> dict[str, Any]:
    """Return what `lmp prepare --json` prints. The `options` are those of a `Request`."""
    given = normalise(merge({"data.train": list(data)}, flatten(settings)))
    effects.refuse_for_command("prepare", given)
    for key in given:
        if tokenizer and key.startswith("tokenizer."):
            raise InputError(f"{key} has no effect with --tokenizer. Leave out one of the two.")
    if not out:
        raise InputError("--out is empty. Give a new or an empty folder.")
    if languages and clean != "web":
        raise InputError("--language is one of the web filters. Give --clean web too.")
    if clean == "web":
        extras.require("py3langid", "--clean web")
        filters.refuse_unknown(languages := sorted({code.lower() for code in languages}))
    chosen = draft(given)
    request = pipeline.Request(
        data=chosen.data,
        out=Path(out).expanduser().resolve(),
        clean=clean,
        languages=tuple(languages),
        tokenizer=_named_tokenizer(tokenizer) if tokenizer else chosen.tokenizer,
        given=given,
        **options,
    )
    return pipeline.prepare(request)


def _named_tokenizer(name: str) -> Tokenizer:
    """Return the tokenizer of a run or of a prepared folder. A name with a / is a folder."""
    is_run = "/" not in name and Experiment(name).has_tokenizer()
    if not is_run and (tokenizer := prepared_tokenizer([name])):
        return tokenizer
    if "/" in name and not Path(name, "tokenizer").is_dir():
        raise InputError(f"{name} is not a prepared folder. Give one, or a tokenizer or a run.")
    return Experiment(name).load_tokenizer()
