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
from pathlib import Path

from click.testing import CliRunner

import lmp
from lmp.cli import lmp as commands
from tests.release import surface

SAMPLE = "The naïve cat  sees\tﬁve ships 🎉\nOld Tom"


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(commands, list(map(str, arguments)), stdin, catch_exceptions=False)


def ask(*arguments, stdin=None):
    """Run a command that must succeed, and return it with its JSON result."""
    result = invoke(*arguments, "--json", stdin=stdin)
    assert result.exit_code == 0, f"lmp {' '.join(arguments)}\n{result.stderr}"
    return {"command": arguments, "stdin": stdin, "result": json.loads(result.stdout)}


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
    found = {}
    for kind in ("hf", "gguf"):
        out = f"exports/{name}.{kind}"
        result = invoke("export", name, "--format", kind, "--out", out, "--json")
        assert result.exit_code in (0, 2), result.stderr
        if result.exit_code == 0:
            found[kind] = json.loads(result.stdout)
    return found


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
    }
    Path("record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
