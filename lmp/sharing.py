"""Decide what leaves the machine: in trackers, tables for a paper and model cards.

Folders tell of their owner, such as a login name or a client's, so a path is shared as its last
name alone. The command line, the user's name and the host's name are never shared.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

# These hold the user's own text, which may have a slash in it.
_TEXT_KEYS = {"data.field", "data.pair_field", "data.label_field", "data.separator", "task.labels"}
# Any other value is judged by its look, also a plug-in's. Markup and templates are no paths.
_LOOKS_LIKE_PATH = re.compile(r"(?:[A-Za-z]:|~|\.\.?)?[/\\].*|[^<>{}\n]*[/\\][^<>{}\n]*", re.DOTALL)
_HOME = re.compile(r"(?:[A-Za-z]:)?[/\\](?:home|Users)[/\\][^/\\]+")


def settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings, by dotted key, as they may be shared."""
    return settings_of_runs([values])[0]


def table(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Do the same for one table of config.toml."""
    shared = settings({f"{name}.{key}": value for key, value in values.items()})
    return dict(zip(values, shared.values(), strict=True))


def settings_of_runs(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Do the same for several runs. Different paths with one last name are numbered."""
    paths_by_name: dict[str, list[str]] = {}

    def shared(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shared(key, item) for item in value]
        if isinstance(value, Mapping):
            return {name: shared(key, item) for name, item in value.items()}
        if not _is_path(key, value):
            return value
        name = last_name(value)
        paths = paths_by_name.setdefault(name, [])
        if value not in paths:
            paths.append(value)
        number = paths.index(value) + 1
        return name if number == 1 else f"{name} ({number})"

    return [{key: shared(key, value) for key, value in run.items()} for run in runs]


def last_name(path: str) -> str:
    """Return the name of a file or folder. That of a home folder would be its user's."""
    # This kind of path splits at both separators, and a run may come from another system.
    return PureWindowsPath(below_home(path)).name or path[-1:]


def below_home(path: str) -> str:
    """Return the path with ~ in place of a home folder at its start."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user without one)
    if len(home) > 1 and re.match(rf"{re.escape(home)}($|[/\\])", path):
        return "~" + path.removeprefix(home)
    found = _HOME.match(path)
    return "~" + path[found.end() :] if found else path


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or value.startswith(("hf:", "builtin:")) or key in _TEXT_KEYS:
        return False
    return bool(_LOOKS_LIKE_PATH.fullmatch(value))
