"""Describe every setting from its declaration, for `lmp settings` and docs/settings.md."""

import ast
import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

from lmp.config.catalog import all_keys, allowed, declaration, draft, schema_of, takes
from lmp.config.effects import NEEDS
from lmp.config.plugins import OPTIMIZERS
from lmp.settings import Section
from lmp.tasks import TASKS
from lmp.tasks.spec import task_spec, tasks_and_models

_ON_RESUME = {
    "fixed": "It cannot change on resume.",
    "free": "It may change on resume.",
    "rounding": "It may change on resume, but the run is then no longer bit-exact.",
    "moved": "It may change on resume, if it still names the same text.",
}
Run = tuple[str, str]
"""A kind of run is a pair of a task name and a model name."""


def describe(flags: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return what `lmp settings --json` prints. `flags` maps setting keys to their flags."""
    runs = tasks_and_models()
    blanks = {run: draft({"task.kind": run[0], "model.kind": run[1]}).select() for run in runs}
    kinds = {"task.kind": [*TASKS], "model.kind": [*dict.fromkeys(model for _, model in runs)]}
    kinds["optim.kind"] = [*OPTIMIZERS]
    entries = []
    for key in all_keys():
        section, name = declaration(key)
        rules, schema = section.rules(name), schema_of(section, name)
        schema |= {"enum": kinds[key]} if key in kinds else {}
        users = [run for run in runs if key in blanks[run] and takes(task_spec(run[0]), key)]
        defaults: dict[str, list[Run]] = defaultdict(list)
        for run in users[:1] if key in ("task.kind", "model.kind") else users:
            unset, value = "automatic" if rules.automatic else "not set", blanks[run][key]
            defaults[unset if value in (None, []) else json.dumps(value).strip('"')].append(run)
        usual, *others = sorted(defaults, key=lambda value: -len(defaults[value]))
        exceptions = (f"{value} for {_named(defaults[value], users)}" for value in others)
        need = f" It needs {NEEDS[key].text}." if key in NEEDS else ""
        entries.append(
            {
                "key": key,
                "flag": flags.get(key),
                "meaning": _meaning(section, name) + need,
                "allowed": allowed(schema),
                "choices": [
                    c for one in (schema, *schema.get("anyOf", ())) for c in one.get("enum", ())
                ],
                "default": "; ".join([usual, *exceptions]),
                "used_by": "every task" if users == runs else _named(users, runs),
                "on_resume": _ON_RESUME[rules.on_resume],
            }
        )
    return entries


def _named(some: list[Run], among: list[Run]) -> str:
    """List the tasks in `some`, with their models unless those are all that `among` has."""
    names = []
    for task in dict.fromkeys(task for task, _ in some):
        models, every = ([model for own, model in runs if own == task] for runs in (some, among))
        names.append(task if models == every else f"{task} ({', '.join(models)})")
    return ", ".join(names)


def _meaning(section: type[Section], name: str) -> str:
    """Return the docstring after a setting's declaration, which Python itself does not keep."""
    owners = (owner for owner in section.__mro__ if issubclass(owner, Section))
    return next(filter(None, (_docstrings(owner).get(name) for owner in owners)), "")


@cache
def _docstrings(section: type[Section]) -> dict[str, str]:
    (tree,), found = ast.parse(textwrap.dedent(inspect.getsource(section))).body, {}
    for pair in pairwise(ast.iter_child_nodes(tree)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found
