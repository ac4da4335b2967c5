"""Settings arrive in layers (recipe, file, flags, --set), each a dict with dotted keys."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from lmp.config.schema import Settings
from lmp.errors import InputError

Layer = dict[str, Any]

# `--time` is a request, not a setting: the run stores the settings that it led to.
TIME = "--time"
KEYS = [
    f"{table}.{key}"
    for table, field in Settings.model_fields.items()
    for key in field.annotation.model_fields  # type: ignore[union-attr]
]
# Ways to say one thing. A layer may use one of each, and it replaces those of earlier layers.
ALTERNATIVES = [
    ("train.steps", "train.epochs", "train.tokens", TIME),
    ("train.batch_size", "train.batch_tokens"),
    ("schedule.warmup_steps", "schedule.warmup_ratio", "schedule.warmup_epochs"),
    ("train.init_from", "train.branch_from"),
]
_TEXT_KEYS = (
    *("data.field", "data.pair_field", "data.label_field", "data.encoding", "tokenizer.source"),
    *ALTERNATIVES[-1],
)
_RECIPES = resources.files("lmp") / "recipes"


def recipe_names() -> list[str]:
    return sorted(f.name[:-5] for f in _RECIPES.iterdir() if f.name.endswith(".toml"))


def from_recipe(name: str) -> Layer:
    if name not in recipe_names():
        raise InputError(f'There is no recipe "{name}". Choose from: {", ".join(recipe_names())}.')
    return flatten(tomllib.loads((_RECIPES / f"{name}.toml").read_text(encoding="utf-8")))


def from_file(path: Path) -> Layer:
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return _known(flatten(tomllib.loads(text)))
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_line_at(error, text)}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _line_at(error: Exception, text: str) -> str:
    """The line that `error` names, spelled so that a no-break space shows."""
    place = re.search(r"at line (\d+)", str(error))
    return ", in " + repr(text.split("\n")[int(place[1]) - 1][:200]) if place else ""


def from_assignments(assignments: Iterable[str]) -> Layer:
    """Read KEY=VALUE, where VALUE is TOML or, failing that, bare text."""
    layer = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f'--set takes KEY=VALUE, such as optim.lr=0.01, not "{assignment}".')
        key = key.strip().lower()
        layer[key] = _parse(text)
        if key in _TEXT_KEYS and not isinstance(layer[key], str):
            layer[key] = text
    return _known(layer)


def _parse(text: str) -> Any:
    spelled = text.lower() if text.lower() in ("true", "false") else text
    # Beyond TOML, as people type them: True, .5, and a list without its brackets.
    for candidate in (spelled, f"0{text}" if text.startswith(".") else f"[{text}]"):
        try:
            return tomllib.loads(f"value = {candidate}")["value"] if text else text
        except (tomllib.TOMLDecodeError, RecursionError):
            continue
    return text


def parse_time(text: str) -> float:
    """90s, 10m, 1.5h, 2d or 1h30m, in seconds."""
    number = r"(\d+(?:\.\d+)?) *([smhd])(?:ec|in|ours?|ays?)? *"
    if re.fullmatch(f"(?:{number})+", text.lower()):
        units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        seconds = sum(float(n) * units[unit] for n, unit in re.findall(number, text.lower()))
        if 0 < seconds < 10**9:
            return seconds
    raise InputError(f'--time takes a length such as 90s, 10m, 1h30m or 2d, not "{text}".')


def flatten(table: Mapping[str, Any], prefix: str = "") -> Layer:
    layer: Layer = {}
    for key, value in table.items():
        dotted = prefix + key.lower()
        layer |= flatten(value, dotted + ".") if isinstance(value, Mapping) else {dotted: value}
    return layer


def merge(*layers: Layer) -> Layer:
    """Later layers over earlier ones. A value of None counts as not given."""
    merged: Layer = {}
    for layer in layers:
        given = {key: value for key, value in layer.items() if value is not None}
        for keys in ALTERNATIVES:
            used = [key for key in keys if key in given]
            if len(used) > 1:
                raise InputError(f"{' and '.join(used)} say the same thing. Give only one.")
            if used:
                merged = {key: value for key, value in merged.items() if key not in keys}
        if "tokenizer.source" in given:
            merged = {k: v for k, v in merged.items() if not k.startswith("tokenizer.")}
        if given.get("task.batching", "buckets") != "buckets":
            merged = {k: v for k, v in merged.items() if not k.startswith("task.bucket")}
        merged |= given
    return merged


def validate(layer: Layer) -> Settings:
    tables: dict[str, Layer] = {}
    for key, value in _known({k: v for k, v in layer.items() if k != TIME}).items():
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    try:
        return Settings.model_validate(tables)
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def normalise(layer: Layer) -> Layer:
    """Validate `layer`, and spell its values as they are stored: "2k" as 2000."""
    complete = as_layer(validate(layer))
    return {key: complete.get(key, value) for key, value in layer.items()}


def section(layer: Layer, name: str) -> Layer:
    return {key: value for key, value in layer.items() if key.startswith(f"{name}.")}


def as_layer(settings: Settings) -> Layer:
    return flatten(settings.model_dump())


def as_toml(settings: Settings) -> str:
    try:
        text = tomli_w.dumps(settings.model_dump(exclude_none=True))
        text.encode()
    except UnicodeEncodeError as error:
        line = error.object[: error.end].rpartition("\n")[2].strip()
        raise InputError(f"A setting or path is not valid Unicode: {line}. Rename it.") from error
    return text


def _known(layer: Layer) -> Layer:
    for key in layer:
        if key not in KEYS:
            same_name = [known for known in KEYS if known.split(".")[1] == key.split(".")[-1]]
            nearest = difflib.get_close_matches(key, same_name or KEYS, n=1, cutoff=0)[0]
            raise InputError(f'There is no setting "{key}". Did you mean {nearest}?')
    return layer


def _explain(error: ValidationError) -> str:
    lines: dict[str, str] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"][:2]))
        if problem["type"] == "value_error":
            lines[key] = f"{problem['ctx']['error']}."
        else:
            lines[key] = f"{key} cannot be {problem['input']!r}: it must be {_allowed(key)}."
    return "\n".join(lines.values())


def _allowed(key: str) -> str:
    table, name = key.split(".")
    schema = Settings.model_fields[table].annotation.model_json_schema()  # type: ignore[union-attr]
    return _describe(schema["properties"][name])


def _describe(schema: dict[str, Any]) -> str:
    """Put a JSON schema of one setting into words."""
    if "description" in schema:
        return schema["description"]
    if "anyOf" in schema:
        return " or ".join(_describe(s) for s in schema["anyOf"] if s.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return " or ".join(schema.get("enum") or [schema["const"]])
    if schema["type"] == "array":
        count = f" of {schema['maxItems']}" if "maxItems" in schema else ""
        return f"a list{count}, each {_describe(schema['items'])}"
    kinds = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}
    bounds = {
        "minimum": "at least",
        "exclusiveMinimum": "above",
        "maximum": "at most",
        "exclusiveMaximum": "below",
    }
    limits = [
        f"{words} {schema[b]:,}" for b, words in bounds.items() if schema.get(b, 2**63) < 2**63
    ]
    return ", ".join(filter(None, [kinds.get(schema["type"], "text"), " and ".join(limits)]))
