"""Every command, flag, setting, recipe and Python signature of each release is still there.

The keys of the --json outputs are checked with their values, mostly in test_runs.py.
"""

import tomllib

import pytest

import lmp
from lmp.config.overrides import earlier_recipes, flatten, from_recipe
from tests.release import surface
from tests.release.support import assert_kept
from tests.support import run_json

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(autouse=True)
def brief_dry_runs(monkeypatch):
    """Hundreds of dry runs take three steps each, and none if their model is large."""
    monkeypatch.setattr("lmp.training.run._DRY_RUN_SECONDS", 0)
    monkeypatch.setattr("lmp.hardware.devices.matmul_rate", lambda *_: 1e9)


def parameter_breaks(place, old, new):
    """Yield what a script would notice. A flag may gain choices, and stop being required."""
    if new is None:
        yield f"{place} is gone"
        return
    for fact in ("values", "multiple", "default"):
        if old[fact] != new[fact]:
            yield f"{place} had {fact} {old[fact]!r}, and has {new[fact]!r}"
    if new["required"] and not old["required"]:
        yield f"{place} has become required"
    if new["choices"] and not (old["choices"] and {*old["choices"]} <= {*new["choices"]}):
        yield f"{place} took {old['choices'] or 'any value'}, and takes only {new['choices']}"


def command_breaks(command, old, new):
    if new is None:
        yield f"{command} is gone"
        return
    before, now = (
        own["flags"] | {f"argument {n}": facts for n, facts in enumerate(own["arguments"], 1)}
        for own in (old, new)
    )
    for name, facts in before.items():
        yield from parameter_breaks(f"{command} {name}", facts, now.get(name))
    for name in now.keys() - before.keys():
        if now[name]["required"]:
            yield f"{command} {name} is new and required"


def signature_breaks(function, old, new):
    """Yield what a caller would notice. A new parameter needs a default, and must shift none."""
    for position, (name, was) in enumerate(old.items()):
        place, now = f"lmp.{function}({name})", new.get(name)
        if now is None:
            yield f"{place} is gone"
            continue
        if now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            yield f"{place} was {was['kind']}, and is {now['kind']}"
        if was["kind"] in POSITIONAL and list(new).index(name) != position:
            yield f"{place} has moved"
        if was["default"] not in (None, now["default"]):
            yield f"{place} had the default {was['default']}, and has {now['default']}"
    for name in new.keys() - old.keys():
        if new[name]["default"] is None and not new[name]["kind"].startswith("VAR_"):
            yield f"lmp.{function}({name}) is new and has no default"


def test_every_command_and_flag_is_kept(release):
    today = surface.commands()
    breaks = [
        line
        for command, old in release.record["commands"].items()
        for line in command_breaks(command, old, today.get(command))
    ]
    assert not breaks, "\n".join(breaks)


def test_every_python_name_and_signature_is_kept(release):
    today, breaks = surface.python(), []
    for name, old in release.record["python"].items():
        if name not in today:
            breaks.append(f"lmp.{name} is gone")
        elif (old is None) != (today[name] is None):
            breaks.append(f"lmp.{name} is {'now' if old is None else 'no longer'} a function")
        elif old is not None:
            breaks += signature_breaks(name, old, today[name])
    assert not breaks, "\n".join(breaks)


def test_an_error_has_the_exit_status_of_its_command(release):
    assert lmp.LmpError.exit_status == release.record["exit_status"]
    with pytest.raises(lmp.LmpError) as raised:
        lmp.load("missing")
    assert raised.value.exit_status == 2


def test_every_recipe_is_kept_for_its_task_and_model(release):
    """A recipe's other settings may be tuned."""
    assert {*release.record["recipes"]} <= {*surface.recipes()}
    for name, asked in release.record["recipes"].items():
        old, new = asked["result"]["settings"], run_json(*asked["command"])["settings"]
        for section in ("task", "model"):
            assert new[section]["kind"] == old[section]["kind"], name


def test_a_run_is_continued_by_its_command_though_the_recipe_was_retuned(release, exp):
    asked = release.record["by_recipe"]
    release.copy_runs([asked["result"]["name"]], exp)
    again = run_json(*asked["command"], "--set", "train.keep=5")
    assert_kept(asked["result"]["settings"]["model"], again["settings"]["model"])
    assert again["best_loss"] == asked["result"]["best_loss"]


def test_a_retuned_recipe_keeps_its_released_values(release):
    for file in (release.code / "lmp/recipes").glob("*.toml"):
        released = flatten(tomllib.loads(file.read_text(encoding="utf-8")))
        assert released in [from_recipe(file.stem), *earlier_recipes(file.stem)], file.stem


def test_a_run_without_a_name_is_given_the_same_one(release):
    for asked in release.record["unnamed"]:
        assert run_json(*asked["command"])["name"] == asked["result"]["name"]


def test_every_setting_is_taken_by_the_tasks_and_models_that_took_it(release, exp):
    """What a setting leaves open may be chosen differently, but what it says must hold."""
    for name, accepted in release.record["accepted"].items():
        release.copy_runs([name], exp)
        for asked in accepted:
            old = surface.dotted(asked["result"]["settings"])
            held = {key: value for key, value in asked["given"].items() if old.get(key) == value}
            new = surface.dotted(run_json(*asked["command"])["settings"])
            assert_kept(held, new, place=name)


def test_every_setting_and_choice_of_the_release_has_been_tried(release):
    """If this fails for a new release, add to `plan.VALUES` or `plan.COMBINATIONS`."""
    record, tried = release.record, []
    for run in record["runs"].values():
        tried += surface.dotted(run["trained"]["settings"]).items()
    for accepted in record["accepted"].values():
        tried += [pair for asked in accepted for pair in asked["given"].items()]
    assert not record["settings"].keys() - dict(tried).keys()
    choices = [(key, value) for key, values in record["settings"].items() for value in values]
    assert not [choice for choice in choices if choice not in tried]
