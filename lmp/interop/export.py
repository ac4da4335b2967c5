"""Export a stored model for transformers, llama.cpp or Ollama."""

import os
import re
import shlex
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lmp import extras, storage
from lmp.errors import InputError
from lmp.experiment.stored import StoredModel
from lmp.hardware import host
from lmp.interop import peft
from lmp.interop.card import model_card
from lmp.interop.decoder import DecoderFormat
from lmp.interop.format import Format
from lmp.interop.published import open_stored
from lmp.tasks.spec import model_spec, outline
from lmp.terminal import log

_GGUF_DTYPES = ("f32", "f16", "q8_0", "q4_0")
_HF_DTYPES = ("f32", "bf16")
_DTYPES = {"hf": _HF_DTYPES, "peft": _HF_DTYPES, "gguf": _GGUF_DTYPES, "ollama": _GGUF_DTYPES}
_OLDEST_TRANSFORMERS = 5


def export(
    source: str,
    checkpoint: str | None,
    out: Path | None,
    format: str,
    dtype: str,
    push: str | None = None,
    public: bool = False,
) -> dict[str, Any]:
    _check_request(out, format, dtype, push, public)
    stored = open_stored(source, checkpoint)
    model = _exportable(stored, format)
    if not push:
        assert out
        return _write(stored, model, out, format, dtype)

    from lmp.interop import hub_upload

    hub_upload.check_target(push, public)
    with tempfile.TemporaryDirectory() as scratch:
        result = _write(stored, model, folder := out or Path(scratch, "model"), format, dtype, push)
        url = hub_upload.upload(folder, push, public)
    return result | {"path": out and str(out), "url": url, "usage": model.usage(push)}


def _check_request(
    out: Path | None, format: str, dtype: str, push: str | None, public: bool
) -> None:
    if format not in _DTYPES:
        raise InputError(f'The format must be {" or ".join(_DTYPES)}, not "{format}".')
    if dtype not in _DTYPES[format]:
        raise InputError(f'{format} is written as {" or ".join(_DTYPES[format])}, not "{dtype}".')
    if push and format != "hf":
        raise InputError("--push is for --format hf. Upload other files with `hf upload`.")
    if public and not push:
        raise InputError("--public is for --push ORG/NAME. Give that too.")
    if format not in ("hf", "peft"):
        extras.require("gguf", "Exporting as GGUF")
    if out is None:
        if not push:
            raise InputError("Say where to write the model: --out PATH, or --push ORG/NAME.")
        return
    if str(out).startswith("hf:"):
        raise InputError(f"--out is a local path. To upload, give --push {str(out)[3:]} instead.")
    if format == "hf" and re.search("[\ud800-\udfff]", str(out)):
        raise InputError(f"transformers cannot open {out}, whose name is not UTF-8.")
    _refuse_taken(out, may_be_folder=format != "gguf")


def _write(
    stored: StoredModel, model: Any, path: Path, format: str, dtype: str, push: str | None = None
) -> dict[str, Any]:
    difference = None
    storage.remove_abandoned(path)
    with storage.staged(path) as aside:
        if format == "hf":
            model.write(aside, dtype)
            (aside / "README.md").write_bytes(model_card(stored, model, push).encode())
            difference = _checked(model, aside, dtype)
        elif format == "peft":
            peft.write(stored, model, aside, dtype)
            (aside / "README.md").write_bytes(model_card(stored, model, push, True).encode())
        else:
            from lmp.interop import gguf_export, ollama

            write = gguf_export.write_file if format == "gguf" else ollama.write_folder
            write(model, stored.name, aside, dtype)
        _refuse_taken(path, may_be_folder=format != "gguf")
        if path.is_dir():  # Windows cannot rename onto an empty folder.
            path.rmdir()
    if format == "gguf" and (model.chat or ollama.is_misread(model)):
        fault = "garbles its prompts" if ollama.is_misread(model) else "ignores its chat template"
        log.warning(f"For Ollama, use --format ollama. Given this file, Ollama 0.24 {fault}.")
    return {
        "source": stored.source,
        "path": str(path),
        "format": format,
        "bytes": sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()),
        "logit_difference": difference,
        "usage": _usage(stored, model, path, format),
    }


def _checked(model: Format, folder: Path, dtype: str) -> float | None:
    if remedy := extras.missing("transformers"):
        log.info(f"The export was not checked, which needs transformers. {remedy}")
    elif int((found := version("transformers")).partition(".")[0]) < _OLDEST_TRANSFORMERS:
        log.info(
            f"The export was not checked, which needs transformers {_OLDEST_TRANSFORMERS} and not "
            f"{found}. Upgrade it with: pip install -U transformers"
        )
    elif (
        4 * outline(model.settings, model.tokenizer.vocab_size).parameter_count()
        > host.memory() / 2
    ):
        log.info("The export was not checked, which needs the memory to hold the model in fp32.")
    else:
        return model.check(folder, dtype)
    return None


def _usage(stored: StoredModel, model: Any, path: Path, format: str) -> str:
    if format == "peft":
        return peft.usage(stored, model, str(path))
    if format == "hf":
        return model.usage(str(path))
    if format == "ollama":
        return f"ollama create mine -f {shlex.quote(str(path / 'Modelfile'))}\nollama run mine"
    if model.chat:
        return f"llama-server -m {shlex.quote(str(path))}"
    return f'llama-completion -m {shlex.quote(str(path))} -n 100 -p "Your prompt"'


def _exportable(stored: StoredModel, format: str) -> Any:
    """Return the `Format` of a stored model, or refuse a model that has none."""
    settings = stored.settings
    which = f"--task {settings.task.kind} --model {settings.model.kind}"
    if not (own := model_spec(settings).format):
        raise InputError(
            f"No other tool has a stock class for {which}, so it cannot be exported. Its folder "
            "can be moved, and lmp.load opens it."
        )
    if format == "peft" and not settings.lora.rank:
        raise InputError(f"{stored.name} has no adapters. Use --format hf.")
    if format not in ("hf", "peft") and not issubclass(own, DecoderFormat):
        raise InputError(
            f"lmp cannot write a model of {which} as GGUF. Use --format hf, and give that folder "
            "to llama.cpp's convert_hf_to_gguf.py."
        )
    if stored.experiment and stored.experiment.manifest().code_edit:
        raise InputError(
            f"{stored.name} was trained with edited model code, which no other tool has, so it "
            "cannot be exported."
        )
    stored.require_heads()
    plain = stored.merged(with_adapters=format != "peft")
    return own(plain.settings, plain.tokenizer, plain.fetch)


def _refuse_taken(path: Path, may_be_folder: bool) -> None:
    if not os.path.lexists(path):
        return
    # Replacing the working directory would leave the user's shell in a deleted one.
    usable = may_be_folder and path.is_dir() and not (path.is_symlink() or path.samefile("."))
    if not usable or any(path.iterdir()):
        raise InputError(f"{path} already exists. Remove it, or choose another --out.")
