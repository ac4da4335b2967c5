"""Check the arguments of the public functions, and convert them to the forms used inside."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from lmp import terminal
from lmp.api.advice import in_python_terms
from lmp.config import plugins
from lmp.data.cache import Metadata, cached
from lmp.errors import InputError, LmpError

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]
Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS: dict[Any, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    os.PathLike: "a path",
    Mapping: "a dict",
    Callable: "a function",
}
# The first release took these beyond the annotations, such as seed=time.time().
_ALSO_TAKEN: dict[str, Callable[[Any], bool]] = {
    "seed": lambda value: isinstance(value, float | str | bool),
    "max_tokens": lambda value: isinstance(value, float) and value == math.inf,
    "prompts": lambda value: isinstance(value, Mapping),
    "settings": lambda value: isinstance(value, list | tuple) and not value,
    "ids": lambda value: isinstance(value, bytes),
}


def public(function: Function) -> Function:
    """Make a function fit to be called from Python.

    Its arguments are checked against their annotations, after NumPy's values and data sets have
    been converted. Its errors advise in Python's terms, and in a notebook it shows its progress.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if terminal.in_command():
            return function(*positional, **named)
        try:
            bound = signature.bind(*positional, **named)
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}() {error}") from None
        try:
            with terminal.notices_in_notebook():
                plugins.load()
                for name, value in bound.arguments.items():
                    bound.arguments[name] = _converted(signature.parameters[name], value)
                return function(*bound.args, **bound.kwargs)
        except LmpError as error:
            error.args = (in_python_terms(str(error)),)
            raise

    return cast(Function, call)


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    name, wanted = parameter.name, parameter.annotation
    if wanted is parameter.empty or (name in _ALSO_TAKEN and _ALSO_TAKEN[name](value)):
        return value
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    if parameter.kind is parameter.VAR_POSITIONAL:
        wanted = Sequence[wanted]  # type: ignore[valid-type]
    value = _plain(value)
    if wanted == Data:
        value = [*map(_saved, value)] if isinstance(value, list) else _saved(value)
    try:
        return _adapter(wanted).validate_python(value)
    except ValidationError:
        also = " or a datasets.Dataset" * (wanted == Data)
        inside = sorted({type(item).__name__ for item in value}) if isinstance(value, list) else []
        found = f"a list of {' and '.join(inside)}" if inside else type(value).__name__
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            found = "a dict with keys that are not strings"
        raise InputError(f"`{name}` must be {_in_words(wanted)}{also}, not {found}.") from None


@cache
def _adapter(wanted: Any) -> TypeAdapter[Any]:
    return TypeAdapter(wanted, config=ConfigDict(arbitrary_types_allowed=True))


def _in_words(wanted: Any) -> str:
    kind, parts = get_origin(wanted) or wanted, get_args(wanted)
    if kind in (Union, UnionType):
        return " or ".join(_in_words(part) for part in parts if part is not NoneType)
    if kind is Sequence:
        return f"a list (each {_in_words(parts[0])})"
    return _KINDS.get(kind) or f"an lmp.{kind.__name__}"


def _plain(value: Any) -> Any:
    """Turn the values of NumPy, pandas and torch into Python's own, and iterables into lists."""
    if callable(value) or isinstance(value, os.PathLike):  # These may be iterable too.
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__module__.startswith("datasets.") and hasattr(value, "column_names"):
        return value
    if isinstance(value, Mapping):
        own = {key: _plain(item) for key, item in value.items()}
        return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in own.items()}
    # Iterating over a table would give the names of its columns.
    if isinstance(value, Iterable) and not (
        isinstance(value, str | bytes) or hasattr(value, "columns")
    ):
        return [_plain(item) for item in value]
    return value


def _saved(data: Any) -> Any:
    """Return the path of a cached copy of a `datasets.Dataset`, and anything else as it is."""
    # Path.exists would raise for a text that is too long to be a name.
    if isinstance(data, str) and "\n" in data and not os.path.lexists(data):
        raise InputError(
            "A string in `data` is a path, and this one looks like the text itself. Save it to a "
            'file, or give datasets.Dataset.from_dict({"text": texts}).'
        )
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.DatasetDict):
        raise InputError(f"That is a DatasetDict. Give one of its splits: {', '.join(data)}.")
    if not (datasets and isinstance(data, datasets.Dataset)):
        return data

    def write(folder: Path) -> Metadata:
        data.to_parquet(folder / "dataset.parquet")
        return {}

    return str(cached("datasets", data._fingerprint, write)[0] / "dataset.parquet")


def checked_ids(ids: Sequence[int], vocab_size: int) -> Sequence[int]:
    if wrong := [token for token in ids if not 0 <= token < vocab_size]:
        raise InputError(f"The ids run from 0 to {vocab_size - 1}, so {wrong[0]} is not one.")
    return ids


def model_source(source: Place, checkpoint: str | int | None) -> tuple[str, str | None]:
    """Return both as strings. A path object always means a folder, never the name of a run."""
    spelled = source if isinstance(source, str) else str(Path(source).absolute())
    return spelled, None if checkpoint is None else str(checkpoint)


def sources(data: Data) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def strings(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
