"""`lmp.export`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from lmp import extras, storage
from lmp.api.arguments import Place, model_source
from lmp.config import kinds
from lmp.config.schema import Settings
from lmp.errors import InputError

_DTYPES = {"hf": ("f32",), "gguf": ("f32", "f16", "q8_0")}
_LLAMA = 'llama-completion -m {} -n 100 -p "Your prompt"'


def export(
    source: Place,
    out: Place,
    *,
    format: str,
    checkpoint: str | int | None = None,
    dtype: str = "f32",
) -> dict[str, Any]:
    """Write a model as an "hf" folder or a "gguf" file, and return what `lmp export --json` prints.

    `source` and `checkpoint` are as for `load`. `out` must not exist yet. A GGUF file's `dtype`
    may also be "f16" or "q8_0".
    """
    if format not in _DTYPES:
        raise InputError(f'The format must be hf or gguf, not "{format}".')
    if dtype not in _DTYPES[format]:
        raise InputError(f'{format} is written as {" or ".join(_DTYPES[format])}, not "{dtype}".')
    if format == "gguf":
        extras.require("gguf", "Exporting as GGUF")
    path = Path(out)
    if format == "hf" and re.search("[\ud800-\udfff]", str(path)):
        raise InputError(f"transformers cannot open {path}, whose name is not UTF-8.")
    _refuse_taken(path, may_be_folder=format == "hf")

    from lmp.interop.model_card import usage
    from lmp.interop.stored import open_stored

    stored = open_stored(model_source(source), None if checkpoint is None else str(checkpoint))
    _refuse_model(stored.settings, format)
    difference = None
    with storage.staged(path) as aside:
        if format == "hf":
            from lmp.interop import hf_check, hf_export

            hf_export.write_folder(stored, aside)
            difference = hf_check.check(stored, aside)
        else:
            from lmp.interop import gguf_export

            gguf_export.write_file(stored, aside, dtype)
        _refuse_taken(path, may_be_folder=format == "hf")
    return {
        "source": stored.source,
        "path": str(path),
        "format": format,
        "bytes": sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()),
        "logit_difference": difference,
        "usage": usage(stored.settings, str(path))
        if format == "hf"
        else _LLAMA.format(shlex.quote(str(path))),
    }


def _refuse_model(settings: Settings, format: str) -> None:
    task, model = settings.task.kind, settings.model.kind
    architecture = kinds.architecture(task, model)
    if architecture == "encoder" and format == "gguf":
        raise InputError("Only a causal model is written as GGUF. Use --format hf for an encoder.")
    if architecture not in ("encoder", "decoder"):
        raise InputError(
            f"No other tool has a stock class for --task {task} --model {model}, so it cannot be "
            "exported. Its folder can be moved, and lmp.load opens it."
        )


def _refuse_taken(path: Path, may_be_folder: bool) -> None:
    if not os.path.lexists(path):
        return
    # Replacing the working directory would leave the user's shell in a deleted one.
    usable = may_be_folder and path.is_dir() and not (path.is_symlink() or path.samefile("."))
    if not usable or any(path.iterdir()):
        raise InputError(f"{path} already exists. Remove it, or choose another --out.")
