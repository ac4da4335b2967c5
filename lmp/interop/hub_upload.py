"""Upload an exported folder to the Hugging Face Hub."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, errors

from lmp.data.readers.hub import reason
from lmp.errors import InputError, LmpError, RunError
from lmp.terminal import log

# A loader would take any of these files for a part of the model, or prefer it to the export's.
_MODEL_FILES = (
    *("*.safetensors", "*.index.json", "*.gguf", "*.onnx", "*.onnx_data", "consolidated*.pth"),
    *("pytorch_model*.bin", "adapter_model.bin", "tf_model*.h5", "flax_model*.msgpack"),
    *("config.json", "generation_config.json", "adapter_config.json", "params.json"),
    *("quantize_config.json", "quantization_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model*", "spiece.model", "sentencepiece*.model", "tekken.json", "*.tiktoken"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
# These folders hold a part or a conversion of the model at the top. Others are models of their own.
_MODEL_FOLDERS = ("", "generator", "onnx", "original")
_TEMPLATE_FOLDER = "additional_chat_templates"


def check_target(repository: str, public: bool) -> None:
    """Refuse what would fail or be published by mistake, before the work of an export."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII):
        raise InputError(f'--push takes a name of the form ORG/NAME, not "{repository}".')
    with _explained(repository):
        (api := HfApi()).whoami()
        if not public and api.repo_exists(repository) and not api.repo_info(repository).private:
            raise InputError(
                f"{repository} exists and is public. Add --public to upload there, or choose "
                "another name."
            )


def upload(folder: Path, repository: str, public: bool) -> str:
    """Put the folder's model in place of the repository's, and return its URL.

    The repository is made if need be. Its files that are no part of a model stay.
    """
    api = HfApi()
    with _explained(repository):
        url = api.create_repo(repository, private=not public, exist_ok=True)
        present = [file.rfilename for file in api.model_info(repository).siblings or []]
        stale = [name for name in present if _is_of_a_model(name) and not (folder / name).exists()]
        api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Export from lmp",
            delete_patterns=[glob.escape(name) for name in stale] or None,
        )
    if stale:
        log.info(
            f"Removed the earlier model's {', '.join(stale)} from {repository}. "
            "The repository's history still has them."
        )
    return str(url)


def _is_of_a_model(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if folder == _TEMPLATE_FOLDER:
        return name.endswith(".jinja")
    return folder in _MODEL_FOLDERS and any(fnmatchcase(name, pattern) for pattern in _MODEL_FILES)


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except LmpError:
        raise
    except Exception as error:  # The library's errors share no narrower class.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403) or isinstance(error, errors.LocalTokenNotFoundError):
            raise InputError(
                f"You are not logged in with the right to write to {repository}. Run "
                "`hf auth login`, with a token that may write."
            ) from error
        raise RunError(
            f"Could not upload to {repository} ({reason(error)}). Check the name and the "
            "connection, and try again."
        ) from error
