"""The files of a published model, in a folder or on the Hub. Only data is ever read."""

import json
import os
import re
from pathlib import Path
from typing import Any

from lmp.errors import InputError

_HUB = re.compile(r"hf:(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?:@(?P<revision>.+))?")


class Files:
    """A folder."""

    def __init__(self, source: str) -> None:
        self.label = source
        self._folder = Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111
        # Spelled so that it finds the same model later, from any working directory.
        self.source = str(self._folder)
        if not os.path.isdir(self._folder):  # noqa: PTH112
            raise InputError(
                f"{source} is not a folder. Give the name of a run, the folder of a Hugging Face "
                "model, or hf:ORG/MODEL for one on the Hub."
            )
        if self.find("manifest.json") and not self.find("config.json"):
            raise InputError(
                f'{source} is the folder of a run. Give its name, "{self._folder.name}", with '
                f"LMP_EXP_DIR={self._folder.parent} if that is not where your runs are."
            )

    def find(self, name: str) -> Path | None:
        return self._folder / name if (self._folder / name).is_file() else None

    def get(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise InputError(f"{self.label} has no {name}, so it is not a whole model.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.get(name).read_bytes())
        except OSError as error:
            raise InputError(f"Could not read {name} in {self.label}: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} in {self.label} is not valid JSON: {error}.") from error
        if not isinstance(value, dict):
            raise InputError(f"{name} in {self.label} does not hold a JSON object.")
        return value


class HubFiles(Files):
    """Each file is fetched when it is needed, so a model that cannot be used costs little."""

    def __init__(self, source: str) -> None:
        if not (parts := _HUB.fullmatch(source)):
            raise InputError(f"{source} is not of the form hf:ORG/MODEL[@REVISION].")
        self.label, (self._name, self._revision) = source, parts.groups()
        # The Hub's cache keeps a revision's files in a folder named after its commit.
        self._revision = self.get("config.json").parent.name
        self.source = f"hf:{self._name}@{self._revision}"

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except Exception as error:  # The library's errors share no narrower class.
            if isinstance(error, errors.LocalEntryNotFoundError):
                # Offline, the cache may still remember that there is no such file.
                if try_to_load_from_cache(self._name, name, revision=self._revision):
                    return None
            elif isinstance(error, errors.EntryNotFoundError):
                return None
            cause = error.__cause__ or error
            reason = " ".join(str(cause).split())[:300].rstrip(".") or type(cause).__name__
            raise InputError(
                f"Could not fetch {name} of {self.label} ({reason}). Check the name and the "
                "connection. A private or gated model needs `hf auth login`."
            ) from error


def open_files(source: str) -> Files:
    return HubFiles(source) if source.startswith("hf:") else Files(source)
