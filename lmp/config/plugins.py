"""Load plug-ins, and keep track of what they have registered.

Only the user loads a plug-in, by naming its file or installing its package. A run records the
name and the checksum of each one that it uses, and nothing is ever imported from that record.
"""

import inspect
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from typing_extensions import TypedDict

from lmp.errors import InputError
from lmp.models import DECODERS
from lmp.settings import Settings
from lmp.storage import digest
from lmp.tasks import TASKS
from lmp.terminal import log

ENTRY_POINTS = "lmp.plugins"
OPTIMIZERS: dict[str, Any] = dict.fromkeys(("muon", "adamw", "adam", "sgd"))
"""This holds the choices of `optim.kind`. Only a plug-in's optimizer has a class here."""
_TABLES: dict[str, dict[str, Any]] = {"task": TASKS, "model": DECODERS, "optim": OPTIMIZERS}


class Record(TypedDict):
    """A run's manifest holds this for each section whose kind comes from a plug-in."""

    name: str
    origin: str
    """This is the name of the plug-in's file or package."""
    sha256: str


@dataclass(frozen=True)
class _Registered:
    module: str
    record: Record


_registered: dict[tuple[str, str], _Registered] = {}
_files: dict[str, Path] = {}
"""This maps the name of each module that `load` made to its file."""


def add(module: str, section: str, name: str, spec: type, written: list[type]) -> None:
    """Let `module` make `spec` a choice of `section.kind`. `written` are the classes behind it."""
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f'"{name}" cannot be registered. Use lower-case letters, digits and -.')
    origin = _files[module].name if module in _files else module.partition(".")[0]
    earlier = _registered.get((section, name))
    owner = earlier.record["origin"] if earlier else "lmp"
    if name in _TABLES[section] and owner != origin:
        raise InputError(f'{section}.kind "{name}" is taken by {owner}. Register another name.')
    texts = {text for own in written for text in _code(own.__module__) or _methods(own)}
    sha256 = digest(sorted(texts | {*_code(module)}))
    _registered[section, name] = _Registered(
        module, Record(name=name, origin=origin, sha256=sha256)
    )
    _TABLES[section][name] = spec


def _code(name: str) -> list[str]:
    """Return the code of a module's package, or of its file. A notebook has none."""
    module = sys.modules.get(package := name.partition(".")[0])
    if package in ("lmp", "torch"):
        return []
    if not getattr(module, "__file__", None):  # A namespace package has no file of its own.
        module = sys.modules.get(name)
    if file := getattr(module, "__file__", None):
        files = Path(file).parent.rglob("*.py") if hasattr(module, "__path__") else [Path(file)]
        return [path.read_text("latin-1") for path in files if path.is_file()]
    return []


def _methods(own: type) -> list[str]:
    """Return the code of the methods of a class that a notebook defines."""
    if own.__module__ == "__main__":
        with suppress(OSError):  # Code that was typed at a prompt has no source.
            return [inspect.getsource(f) for f in vars(own).values() if inspect.isfunction(f)]
    return []


def load(files: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Load the installed plug-ins, and then those in `files`."""
    _load_installed()
    for file in files:
        _load_file(Path(file).expanduser())


@cache
def _load_installed() -> None:
    for point in entry_points(group=ENTRY_POINTS):
        try:
            point.load()
        except Exception as error:
            log.warning(f"The installed plug-in {point.value} could not be loaded: {error!r}")


def _load_file(path: Path) -> None:
    try:
        code = path.read_bytes()
    except OSError as error:
        raise InputError(f"Could not read the plug-in {path}: {error.strerror}.") from error
    # Every process derives the same name, so they can send each other the plug-in's objects.
    name, file = f"lmp_plugin_{digest(code.hex())[:16]}", path.resolve()
    if any(own.module == name for own in _registered.values()):
        return
    module = sys.modules[name] = ModuleType(name)
    module.__file__, _files[name] = str(file), file
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # As a script does, it may import the files beside it.
    before = dict(_registered)
    try:
        exec(compile(code, file, "exec"), vars(module))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        lines = "".join(traceback.format_exception(type(error), error, own_frames))
        raise InputError(f"The plug-in {path} could not be loaded:\n{lines.rstrip()}") from error
    if _registered == before:
        raise InputError(f"{path} registers nothing. Put @lmp.plugin.register(NAME) on a class.")


def records(settings: Settings) -> dict[str, Record]:
    """Return the record of each plug-in that a run with these settings uses, by section."""
    found = {own: _registered.get((own, getattr(settings, own).kind)) for own in _TABLES}
    return {section: own.record for section, own in found.items() if own}


def require(recorded: dict[str, Record], run: str) -> None:
    """Raise unless something is registered under each name that a run recorded."""
    for section, record in recorded.items():
        if (section, record["name"]) not in _registered:
            raise InputError(
                f'The run "{run}" needs the plug-in {record["origin"]} for its {section}.kind '
                f'"{record["name"]}". If you trust its code, load it with --plugin FILE, or '
                "install its package."
            )


def files() -> list[str]:
    """Return the paths of the plug-ins that were loaded from files."""
    modules = dict.fromkeys(own.module for own in _registered.values())
    return [os.path.relpath(_files[module]) for module in modules if module in _files]


def carried(work: Callable[[], Any]) -> Callable[[], Any]:
    """Return `work` in a form that loads this process's plug-ins in the process that calls it."""
    if not _registered:
        return work
    modules = {own.module: _files.get(own.module) for own in _registered.values()}
    return partial(_load_and_call, modules, pickle.dumps(work))


def _load_and_call(modules: dict[str, Path | None], work: bytes) -> Any:
    for module, file in modules.items():
        if file:
            _load_file(file)
        else:
            import_module(module)
    return pickle.loads(work)()
