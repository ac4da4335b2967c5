"""Find each setting's declaration, and check values against it."""

import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from lmp.config.plugins import OPTIMIZERS
from lmp.errors import InputError
from lmp.settings import (
    DataSettings,
    Draft,
    LoraSettings,
    ModelSettings,
    OptimSettings,
    Overrides,
    ScheduleSettings,
    Section,
    Settings,
    TaskSettings,
    TokenizerSettings,
    TrainSettings,
    without_none,
)
from lmp.tasks import TASKS
from lmp.tasks.spec import Metric, TaskSpec, task_spec, unknown_kind

SHARED: dict[str, type[Section]] = {
    "data": DataSettings,
    "tokenizer": TokenizerSettings,
    "task": TaskSettings,
    "model": ModelSettings,
    "lora": LoraSettings,
    "optim": OptimSettings,
    "schedule": ScheduleSettings,
    "train": TrainSettings,
}
TIME = "--time"
"""The time budget is not a setting: the run stores the settings that were derived from it."""
Kind = TypeVar("Kind", bound=Section)


def sections(table: str) -> Iterator[type[Section]]:
    """Yield every class that declares settings of `table`. Specs are imported only as needed."""
    yield SHARED[table]
    for spec in map(task_spec, TASKS if table in ("task", "model") else ()):
        if table == "task":
            yield spec.settings
        else:
            yield from (spec.model_spec(model).settings for model in spec.models)


def all_keys() -> list[str]:
    names = ((table, own.model_fields) for table in SHARED for own in sections(table))
    return list(dict.fromkeys(f"{table}.{name}" for table, own in names for name in own))


def declaration(key: str) -> tuple[type[Section], str]:
    """Return the first section that declares `key`, and the setting's name in it."""
    table, _, name = key.partition(".")
    for section in sections(table) if table in SHARED else ():
        if name in section.model_fields:
            return section, name
    same_name = [known for known in all_keys() if known.split(".")[1] == key.split(".")[-1]]
    nearest = difflib.get_close_matches(key, same_name or all_keys(), n=1, cutoff=0)[0]
    raise InputError(f'There is no setting "{key}". Did you mean {nearest}? See lmp settings.')


def draft(given: Overrides) -> Draft:
    """Apply `given` to its task's and model's defaults, and reject settings without effect."""
    tables: dict[str, dict[str, Any]] = {table: {} for table in SHARED}
    for key, value in without_none(given).items():
        if key != TIME:
            _, name = declaration(key)
            tables[key.partition(".")[0]][name] = value
    task = tables["task"].setdefault("kind", TaskSettings().kind)
    spec = task_spec(task)
    model = tables["model"].setdefault("kind", next(iter(spec.models)))
    if model not in spec.models:
        _refuse_model(task, model)
    classes = SHARED | {"task": spec.settings, "model": spec.model_spec(model).settings}
    for table, values in tables.items():
        for name, value in values.items():
            known = classes[table].model_fields.get(name)
            # A stored run has the defaults of the opt-in settings, whatever its task.
            if not (known and (takes(spec, f"{table}.{name}") or value == known.default)):
                raise InputError(
                    f"{table}.{name} has no effect on --task {task} --model {model}. Leave it out."
                )
    built: dict[str, Any] = {t: validate(classes[t], t, values) for t, values in tables.items()}
    settings = Settings(**built)
    if settings.optim.kind not in OPTIMIZERS:
        raise unknown_kind("optim", settings.optim.kind, OPTIMIZERS)
    spec.set_defaults(settings)
    spec.model_spec(model).set_defaults(settings)
    settings.train.fill(best_by=next(iter(spec.metrics)))
    settings.check()
    _check_target(settings, spec.metrics)
    return settings


def as_when_stored(given: Overrides) -> Overrides:
    """Give the settings that a stored run lacks the values that its release behaved like."""
    spec = task_spec(given.get("task.kind", TaskSettings().kind))
    before = {key: section.rules(name).if_not_stored for key, section, name in _shared()}
    return {key: value for key, value in without_none(before).items() if takes(spec, key)} | given


def _shared() -> Iterator[tuple[str, type[Section], str]]:
    for table, section in SHARED.items():
        yield from ((f"{table}.{name}", section, name) for name in section.model_fields)


def takes(spec: TaskSpec, key: str) -> bool:
    """Return whether the setting `key` affects the task. An opt-in one must be in its spec."""
    section, name = declaration(key)
    return not section.rules(name).opt_in or key in spec.opt_in


def _check_target(settings: Draft, metrics: Mapping[str, Metric]) -> None:
    name, target = settings.train.best_by, settings.train.target
    if name not in metrics:
        raise InputError(
            f'train.best_by cannot be "{name}" for --task {settings.task.kind}. '
            f"Choose from: {', '.join(metrics)}."
        )
    if target is not None and not 0 <= target <= (most := metrics[name].maximum):
        limits = "above 0" if most == math.inf else f"from 0 to {most}"
        raise InputError(f"train.target is a score of {name}, so it is {limits}, not {target:g}.")


def _refuse_model(task: str, model: str) -> NoReturn:
    if others := [name for name in TASKS if model in task_spec(name).models]:
        raise InputError(
            f"The model {model} is for --task {' or '.join(others)}, not {task}. "
            "Change one of the two."
        )
    raise unknown_kind("model", model, task_spec(task).models, f"for --task {task} ")


def complete(settings: Draft) -> Settings:
    """Validate a draft whose automatic settings have been filled in, and return its settings."""
    built = {t: validate(type(own), t, dict(own)) for t, own in vars(settings).items()}
    return Settings(**built)


def validate(section: type[Kind], table: str, values: dict[str, Any]) -> Kind:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        wrong = {str(problem["loc"][0]): problem["input"] for problem in error.errors()}
        lines = (
            f"{table}.{name} cannot be {value!r}: it must be {allowed(schema_of(section, name))}."
            for name, value in wrong.items()
        )
        raise InputError("\n".join(lines)) from None


def schema_of(section: type[Section], name: str) -> dict[str, Any]:
    return section.model_json_schema()["properties"][name]


def allowed(schema: dict[str, Any]) -> str:
    """Say in words which values the JSON schema of one setting allows."""
    if "description" in schema:
        return schema["description"]
    if "anyOf" in schema:
        return " or ".join(allowed(s) for s in schema["anyOf"] if s.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return " or ".join(map(str, schema.get("enum") or [schema["const"]]))
    if schema["type"] == "array":
        count = f" of {schema['maxItems']}" if "maxItems" in schema else ""
        return f"a list{count}, each {allowed(schema['items'])}"
    kinds = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}
    bounds = {"minimum": "at least", "exclusiveMinimum": "above"}
    bounds |= {"maximum": "at most", "exclusiveMaximum": "below"}
    limits = [
        f"{words} {schema[b]:,}" for b, words in bounds.items() if schema.get(b, 2**63) < 2**63
    ]
    return ", ".join(filter(None, [kinds.get(schema["type"], "text"), " and ".join(limits)]))
