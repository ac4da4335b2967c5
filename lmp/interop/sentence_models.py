"""Read and write the files in which sentence-transformers says how a model makes its vectors."""

import json
from typing import Any

from lmp.errors import InputError
from lmp.interop.hf_files import Files
from lmp.settings import Overrides, Settings

_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_LENGTH, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"


def overrides(files: Files, positions: int) -> Overrides:
    try:
        listed = json.loads(files.get("modules.json").read_bytes())
        paths = {own["type"].rpartition(".")[2]: own["path"] for own in listed}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"modules.json in {files.label} is damaged.") from error
    pooling = files.json(f"{paths['Pooling']}/config.json") if "Pooling" in paths else {}
    modes = [key.removeprefix("pooling_mode_") for key in pooling if pooling[key] is True]
    modes = [mode for mode in modes if mode != "include_prompt"] or [
        pooling.get("pooling_mode", "")
    ]
    mode = next((ours for ours, theirs in _POOLINGS.items() if modes in ([ours], [theirs])), None)
    found = files.present(_LENGTH, _PROMPTS, "tokenizer_config.json")
    lacking = [f"the module {name}" for name in paths if name not in _MODULES]
    lacking += [f"the pooling {modes}"] * (mode is None)
    lacking += ["pooling without the prompt"] * (pooling.get("include_prompt") is False)
    lacking += ["do_lower_case"] * bool(found.get(_LENGTH, {}).get("do_lower_case"))
    if lacking:
        raise InputError(
            f"{files.label} makes its vectors with {lacking[0]}, which lmp lacks. To use only its "
            "encoder, delete modules.json from a copy of it."
        )
    usual = found.get("tokenizer_config.json", {}).get("model_max_length", positions)
    prompts = found.get(_PROMPTS, {}).get("prompts") or {}
    return {
        "model.context": int(min(positions, found.get(_LENGTH, {}).get("max_seq_length") or usual)),
        "task.pooling": mode,
        "task.normalize": "Normalize" in paths,
        "task.query_prompt": prompts.get("query", ""),
        "task.document_prompt": next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), ""),
        "task.prompt": prompts.get(found.get(_PROMPTS, {}).get("default_prompt_name"), ""),
    }


def files_of(settings: Settings[Any, Any]) -> dict[str, Any]:
    task = settings.task
    modules = [*_MODULES.items()][: 2 + task.normalize]
    modes = {f"pooling_mode_{theirs}": ours == task.pooling for ours, theirs in _POOLINGS.items()}
    prompts = {"query": task.query_prompt, "document": task.document_prompt}
    default = {"text": task.prompt} if task.prompt else {}
    return {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
            for n, (name, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": settings.model.width, **modes},
        _LENGTH: {"max_seq_length": settings.model.context, "do_lower_case": False},
        _PROMPTS: {"prompts": prompts | default, "default_prompt_name": next(iter(default), None)},
    }


def usage(path: str) -> str:
    return (
        "from sentence_transformers import SentenceTransformer\n\n"
        f'print(SentenceTransformer({path!r}).encode(["Your text"]))'
    )
