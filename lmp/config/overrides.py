"""Read overrides from recipes, TOML files and `--set`, and merge them in that order."""

import codecs
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from lmp.config.catalog import TIME, declaration, sections, validate
from lmp.errors import InputError
from lmp.settings import Overrides, Rules, without_none

_RECIPES = resources.files("lmp") / "recipes"


def recipe_names() -> list[str]:
    return sorted(f.name[:-5] for f in _RECIPES.iterdir() if f.name.endswith(".toml"))


def from_recipe(name: str) -> Overrides:
    if name not in recipe_names():
        raise InputError(f'There is no recipe "{name}". Choose from: {", ".join(recipe_names())}.')
    return flatten(tomllib.loads((_RECIPES / f"{name}.toml").read_text(encoding="utf-8")))


def from_file(path: Path) -> Overrides:
    overrides = read_toml(path)
    try:
        for key in overrides:
            declaration(key)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return overrides


def read_toml(path: Path) -> Overrides:
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return flatten(tomllib.loads(text))
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}{_line_at(error, text)}.") from error


def _line_at(error: Exception, text: str) -> str:
    """Return the line that `error` names, quoted with `repr` so that a no-break space shows."""
    place = re.search(r"at line (\d+)", str(error))
    return ", in " + repr(text.split("\n")[int(place[1]) - 1][:200]) if place else ""


def from_assignments(assignments: Iterable[str]) -> Overrides:
    """Read KEY=VALUE, where VALUE is TOML or, failing that, bare text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f'--set takes KEY=VALUE, such as optim.lr=0.01, not "{assignment}".')
        key = key.strip().lower()
        section, name = declaration(key)
        overrides[key] = parse_value(text)
        is_text = section.model_fields[name].annotation == str | None
        if is_text and not isinstance(overrides[key], str):
            overrides[key] = text
    return overrides


def parse_value(text: str) -> Any:
    spelled = text.lower() if text.lower() in ("true", "false") else text
    # Also accept what people type but TOML rejects: True, .5, and a list without its brackets.
    for candidate in (spelled, f"0{text}" if text.startswith(".") else f"[{text}]"):
        try:
            return tomllib.loads(f"value = {candidate}")["value"] if text else text
        except (tomllib.TOMLDecodeError, RecursionError):
            continue
    return text


def flatten(table: Mapping[str, Any], prefix: str = "") -> Overrides:
    overrides: Overrides = {}
    for key, value in table.items():
        dotted = prefix + key.lower()
        overrides |= flatten(value, dotted + ".") if isinstance(value, Mapping) else {dotted: value}
    return overrides


def rules_of(key: str) -> Rules:
    if key == TIME:
        return Rules(group="budget")
    section, name = declaration(key)
    return section.rules(name)


def merge(*sources: Overrides) -> Overrides:
    """Merge overrides so that later ones win. A value of None counts as not given."""
    merged: Overrides = {}
    for given in map(without_none, sources):
        groups: dict[str | None, str] = {}
        for key in given:
            if (group := rules_of(key).group) and groups.setdefault(group, key) != key:
                raise InputError(f"{groups[group]} and {key} say the same thing. Give only one.")
        for key in list(merged):
            rules = rules_of(key)
            other, needed = rules.only_with or ("", None)
            borrowed = key.startswith("tokenizer.") and "tokenizer.source" in given
            if (
                {rules.group, rules.only_for} & groups.keys()
                or given.get(other, needed) != needed
                or borrowed
            ):
                del merged[key]
        merged |= given
    return merged


def normalise(given: Overrides) -> Overrides:
    """Validate each value by itself, and convert it to its stored form, such as "2k" to 2000."""
    spelled = without_none(given)
    for key in [key for key in spelled if key != TIME]:
        spelled[key] = _stored_form(key, given[key])
    return spelled


def _stored_form(key: str, value: Any) -> Any:
    """Models may declare one name differently, so any of their declarations may accept it here."""
    (first, name), table = declaration(key), key.partition(".")[0]
    for section in (section for section in sections(table) if name in section.model_fields):
        with suppress(InputError):
            return getattr(validate(section, table, {name: value}), name)
    return validate(first, table, {name: value})  # This raises the error.


def as_toml(tables: Mapping[str, Any]) -> str:
    try:
        text = tomli_w.dumps(tables)
        text.encode()
    except UnicodeEncodeError as error:
        line = error.object[: error.end].rpartition("\n")[2].strip()
        raise InputError(f"A setting or path is not valid Unicode: {line}. Rename it.") from error
    return text
