"""Check the arguments of the public functions, and convert them to the forms used inside."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, ValidationError, validate_call

from lmp import terminal
from lmp.config import plugins
from lmp.data.cache import Metadata, cached
from lmp.errors import InputError

Place = str | os.PathLike[str]
Data = Annotated[Place | Sequence[Place], BeforeValidator(lambda data: _saved(data))]
Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function) -> Function:
    """Check a function's arguments against their annotations, and show progress in a notebook."""

    @cache
    def validated() -> Callable[..., Any]:
        return validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)

    @wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if terminal.in_command():
            return function(*positional, **named)
        try:
            with terminal.notices_in_notebook():
                plugins.load()
                named = {name: _plain(value) for name, value in named.items()}
                return validated()(*map(_plain, positional), **named)
        except ValidationError as error:
            if not error.title.endswith(function.__name__):  # It is a callback's own.
                raise
            raise _refusal(error, list(inspect.signature(function).parameters)) from None

    return cast(Function, call)


def _refusal(error: ValidationError, parameters: list[str]) -> InputError:
    first, *others = error.errors()
    place = first["loc"][0]
    name = parameters[min(place, len(parameters) - 1)] if isinstance(place, int) else place
    reasons = {problem["msg"] for problem in (first, *others) if problem["loc"][0] == place}
    return InputError(f"{error.title}() cannot take that `{name}`: {'; '.join(sorted(reasons))}.")


def _plain(value: Any) -> Any:
    """Turn the values of NumPy, pandas and torch into Python's own, and iterables into lists."""
    if callable(value) or isinstance(value, os.PathLike):  # These may be iterable too.
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__module__.startswith("datasets.") and hasattr(value, "column_names"):
        return value
    if isinstance(value, Mapping):
        return {
            key: os.fspath(item) if isinstance(item, os.PathLike) else _plain(item)
            for key, item in value.items()
        }
    # Iterating over a table would give the names of its columns.
    if isinstance(value, Iterable) and not (
        isinstance(value, str | bytes) or hasattr(value, "columns")
    ):
        return [_plain(item) for item in value]
    return value


def _saved(data: Any) -> Any:
    """Return the path of a cached copy of a `datasets.Dataset`, and anything else as it is."""
    if data is None or isinstance(data, list):
        return [_saved(item) for item in data or ()]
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
