"""A program that has a release carry out plan.json, and writes what it found to record.json.

It runs with the release's `lmp`, so it uses only the commands and the public names, and neither
`tests.support` nor anything else that needs today's code.
"""

import json
import logging
import re
import signal
import sys
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from click.testing import CliRunner

import lmp
from lmp.cli import lmp as commands
from tests.release import surface

SAMPLE = "The naïve cat  sees\tﬁve ships 🎉\nOld Tom"
DRY_RUN = ["--name", "new", "--dry-run"]


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(commands, list(map(str, arguments)), stdin, catch_exceptions=False)


def attempt(*arguments, stdin=None):
    """Run a command, and return it with its JSON result or else with the message of its refusal."""
    done = invoke(*arguments, "--json", stdin=stdin)
    assert done.exit_code in (0, 2), f"lmp {' '.join(arguments)}\n{done.stderr}"
    outcome = {"refusal": done.stderr} if done.exit_code else {"result": json.loads(done.stdout)}
    return {"command": arguments, "stdin": stdin, **outcome}


def ask(*arguments, stdin=None):
    asked = attempt(*arguments, stdin=stdin)
    assert "result" in asked, f"lmp {' '.join(arguments)}\n{asked['refusal']}"
    return asked


def assignments(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


class Interrupter(logging.Handler):
    def emit(self, record):
        if re.search(r"validation loss", record.getMessage(), re.IGNORECASE):
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupted_at_first_validation():
    logging.getLogger("lmp").addHandler(handler := Interrupter())
    yield
    logging.getLogger("lmp").removeHandler(handler)


def record_tokenizer(name, options):
    made = ask("tokenize", "data/prose.txt", "--name", name, "--show", "1", *options)
    encoded = ask("tokenize", "--name", name, "--encode", stdin=SAMPLE)
    decoded = ask("tokenize", "--name", name, "--decode", stdin=json.dumps(encoded["result"]))
    return {"made": made, "used": [encoded, decoded]}


def record_run(name, plan):
    """Make the unbroken run `name`, and the same run without a name, which is stopped."""
    command = ["train", *plan["data"], *assignments(plan["settings"])]
    trained = ask(*command, "--name", name)
    before = {*Path("exp").iterdir()}
    with interrupted_at_first_validation():
        result = invoke(*command)
    assert result.exit_code == 128 + signal.SIGINT, f"{name} was not stopped.\n{result.stderr}"
    (stopped,) = (path.name for path in {*Path("exp").iterdir()} - before)
    model = lmp.load(stopped, device="cpu")
    ids = model.encode(SAMPLE)
    return {
        "command": command,
        "stopped": stopped,
        "parents": plan["parents"],
        "trained": trained["result"],
        "finished": ask(*command, "--name", name),
        "listed": ask("runs", name, stopped),
        "planned": ask("train", "--name", stopped, "--dry-run"),
        "loaded": {"step": model.step, "text": SAMPLE, "ids": ids, "decoded": model.decode(ids)},
        "eval": [ask("eval", stopped, "--device", "cpu", *own) for own in plan["eval"]],
        "generate": [ask("generate", stopped, "--device", "cpu", *own) for own in plan["generate"]],
        "exported": record_exports(name),
    }


def record_exports(name):
    """Return the result for each format that the release does not refuse."""
    found = {
        kind: attempt("export", name, "--format", kind, "--out", f"exports/{name}.{kind}")
        for kind in ("hf", "gguf")
    }
    return {kind: asked["result"] for kind, asked in found.items() if "result" in asked}


def record_settings(runs, choices, plan):
    """Return the dry runs that the release accepts, for one run of each task and model."""
    stored = {name: surface.dotted(own["trained"]["settings"]) for name, own in runs.items()}
    anywhere = {key: [value] for own in stored.values() for key, value in own.items()}
    apart = {key for combination in plan["combinations"] for key in combination} - {*plan["values"]}
    found, seen = {}, set()
    for name, own in stored.items():
        if (kinds := (own["task.kind"], own["model.kind"])) in seen:
            continue
        seen.add(kinds)
        # Reproducing the run shows that the values it has stored are accepted.
        unset = {key: anywhere[key] for key in anywhere.keys() - own.keys() - apart}
        offers = unset | plan["values"] | {key: some for key, some in choices.items() if some}
        offers["data.valid"] = [own["data.train"]]
        columns = [
            [(key, value) for value in values if value != own.get(key)]
            for key, values in sorted(offers.items())
            # A run stores all the settings of its own task and model, and no others.
            if key in own.keys() - {"task.kind", "model.kind"}
            or not key.startswith(("task.", "model."))
        ]
        found[name] = [
            asked
            for row in zip_longest(*columns)
            for asked in accepted_parts(name, dict(filter(None, row)))
        ]
        combined = [offer(name, combination) for combination in plan["combinations"]]
        found[name] += [asked for asked in combined if "result" in asked]
    return found


def accepted_parts(name, settings):
    """Offer many settings at once, to save time. If they are refused, offer them in two parts."""
    asked = offer(name, settings)
    if "result" in asked:
        return [asked]
    if len(settings) == 1:
        return []
    keys = list(settings)
    blamed = [key for key in keys if key in asked["refusal"]][:1] or keys[: len(keys) // 2]
    parts = blamed, [key for key in keys if key not in blamed]
    return [a for part in parts for a in accepted_parts(name, {key: settings[key] for key in part})]


def offer(name, settings):
    """Attempt a dry run of `name` with `settings` changed."""
    given = [word.replace("<run>", name) for word in assignments(settings)]
    asked = attempt("train", "--config", f"exp/{name}/config.toml", *DRY_RUN, *given)
    return asked | {"given": settings}


def record_recipe(name):
    """Return a dry run of the recipe on the first data that suits it."""
    small = assignments({"model.context": 16, "train.steps": "1M", "train.device": "cpu"})
    for data in (["data/prose.txt"], ["data/pairs.de", "data/pairs.en"]):
        asked = attempt("train", *data, "--recipe", name, *DRY_RUN, *small)
        if "result" in asked:
            return asked
    raise AssertionError(f"The recipe {name} takes none of the data.\n{asked['refusal']}")


def knows(choices, settings):
    return all(
        key in choices and (not choices[key] or value in choices[key])
        for key, value in settings.items()
    )


def main(code):
    assert Path(lmp.__file__).parent == code / "lmp", f"{lmp.__file__} is not the release."
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # An export is checked with transformers if that is installed, and importing it is slow.
    sys.modules["transformers"] = None
    plan, choices = json.loads(Path("plan.json").read_bytes()), surface.settings()
    record = {
        "settings": choices,
        "tokenizers": {
            name: record_tokenizer(name, own) for name, own in plan["tokenizers"].items()
        },
        "runs": {
            name: record_run(name, own)
            for name, own in plan["runs"].items()
            if knows(choices, own["settings"])
        },
        "verified": ask("verify", "causal", "--all"),
        "commands": surface.commands(),
        "python": surface.python(),
        "exit_status": lmp.LmpError.exit_status,
        "recipes": {name: record_recipe(name) for name in surface.recipes()},
        "by_recipe": ask("train", *plan["by_recipe"]),
        "unnamed": [ask("train", *own, "--dry-run") for own in plan["unnamed"]],
    }
    record["accepted"] = record_settings(record["runs"], choices, plan)
    Path("record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
