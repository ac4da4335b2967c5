"""Upload an exported folder to the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors

from lmp.data.readers.hub import reason
from lmp.errors import InputError, LmpError, RunError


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
    """Commit the folder's files to the repository, which is made if need be. Return its URL."""
    with _explained(repository):
        url = (api := HfApi()).create_repo(repository, private=not public, exist_ok=True)
        api.upload_folder(repo_id=repository, folder_path=folder, commit_message="Export from lmp")
    return str(url)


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
