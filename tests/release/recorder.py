"""A program that has a release carry out plan.json, and writes what it found to record.json.

It runs with the release's `lmp`, so it imports nothing that needs today's code.
"""

import json
import logging
import re
import signal
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest import mock

from click.testing import CliRunner

import lmp
from lmp.cli import lmp as group

SAMPLE = "The naïve cat  sees\tﬁve ships 🎉\nOld Tom"
LAST = ["--checkpoint", "last", "--device", "cpu"]


def invoke(*arguments, stdin=None):
    sys.argv = ["lmp", *arguments]  # A run stores its command line.
    return CliRunner().invoke(group, list(arguments), stdin, catch_exceptions=False)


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
        message = record.getMessage()
        if re.search(r"validation loss", message, re.IGNORECASE) and self.is_under_way(message):
            signal.raise_signal(signal.SIGINT)

    @staticmethod
    def is_under_way(message):
        return not re.search(r"step 0\b", message, re.IGNORECASE)


def stop_at_first_validation(command):
    """Return the name of the run that the command began."""
    before = {*Path("exp").iterdir()}
    interrupter = Interrupter()
    logging.getLogger("lmp").addHandler(interrupter)
    done = invoke(*command)
    logging.getLogger("lmp").removeHandler(interrupter)
    assert done.exit_code == 128 + signal.SIGINT, f"{command} was not stopped.\n{done.stderr}"
    (name,) = (path.name for path in {*Path("exp").iterdir()} - before)
    return name


@contextmanager
def stand_in_for_wandb():
    client = mock.MagicMock(__spec__=ModuleSpec("wandb", None))
    sys.modules["wandb"] = client
    yield client
    del sys.modules["wandb"]


def record_tokenizer(name, options):
    made = ask("tokenize", "data/prose.txt", "--name", name, *options)
    ids = ask("tokenize", "--name", name, "--encode", stdin=SAMPLE)["result"]
    decoded = ask("tokenize", "--name", name, "--decode", stdin=json.dumps(ids))["result"]
    return {"command": made["command"], "text": SAMPLE, "ids": ids, "decoded": decoded}


def record_run(name, plan):
    """Make the finished run `name`, and the same run without a name, which is stopped."""
    plugin = plan["plugin"]
    command = ["train", *plan["data"], *assignments(plan["settings"]), *plugin]
    trained = ask(*command, "--name", name)["result"]
    stopped = stop_at_first_validation(command)
    model = lmp.load(stopped, device="cpu")
    ids = model.encode(SAMPLE)
    answers = [ask("eval", stopped, *LAST, *more, *plugin) for more in plan["eval"]]
    answers.append(ask("generate", stopped, *LAST, *plan["generate"], *plugin))
    if "train.average_ratio" in plan["settings"]:
        answers.append(ask("eval", name, "--checkpoint", "average", "--device", "cpu"))
    return {
        "command": command,
        "plugin": plugin,
        "stopped": stopped,
        "parents": plan["parents"],
        "settings": trained["settings"],
        "listed": ask("runs", name, stopped),
        "loaded": {"step": model.step, "text": SAMPLE, "ids": ids, "decoded": model.decode(ids)},
        "answers": answers,
        "final": ask("eval", name, *LAST, *plugin),
        "exports": record_exports(name, plan),
    }


def record_exports(name, plan):
    """Return the formats that the release writes, and what its model for transformers answers."""
    formats = [
        kind
        for kind in ("hf", "gguf")
        if "result" in attempt("export", name, "--format", kind, "--out", f"exports/{name}.{kind}")
    ]
    asked = attempt("generate", f"./exports/{name}.hf", "--device", "cpu", *plan["generate"])
    return {"formats": formats, "answer": asked if "result" in asked else None}


def record_sweep(plan):
    command = [*plan["sweep"], *assignments(plan["common"])]
    swept = ask(*command)
    names = [name for row in swept["result"] for name in row["runs"]]
    return {"swept": swept, "scores": {name: ask("eval", name, *LAST) for name in names}}


def record_tracked_run(plan):
    command = ["train", "data/prose.txt", "--name", "tracked", *assignments(plan["common"])]
    with stand_in_for_wandb() as wandb:
        stop_at_first_validation([*command, "--tracker", "wandb"])
    sent = [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list]
    return {"id": wandb.init.call_args.kwargs["id"], "sent": sent}


def settings():
    """Map each setting's key to its choices, which are empty if its value is free."""
    if "settings" in group.commands:
        return {row["key"]: row["choices"] or [] for row in ask("settings")["result"]}

    # The release 9857f72 has no such command. This is the only look inside a release.
    from lmp.config.schema import Settings

    return {
        f"{section}.{key}": _choices(field.annotation)
        for section, table in Settings.model_fields.items()
        for key, field in table.annotation.model_fields.items()
    }


def _choices(annotation):
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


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
    plan = json.loads(Path("plan.json").read_bytes())
    record = {
        "settings": settings(),
        "help": {name: invoke(name, "--help").stdout for name in group.commands},
        "tokenizers": {name: record_tokenizer(name, o) for name, o in plan["tokenizers"].items()},
        "by_recipe": ask(*plan["by_recipe"]),
    }
    if "prepare" in group.commands:
        record["prepared"] = ask(*plan["prepare"], "--out", "corpus")
    else:
        del plan["runs"][plan["needs_prepare"]]
    record["runs"] = {
        name: record_run(name, run)
        for name, run in plan["runs"].items()
        if knows(record["settings"], run["settings"])
    }
    if "prepare" in group.commands:
        record["prepared_score"] = ask("eval", "causal", "corpus", *LAST)
    if "sweep" in group.commands:
        record["sweep"] = record_sweep(plan)
    if "--tracker" in record["help"]["train"]:
        record["tracked"] = record_tracked_run(plan)
    if "--plugin" in record["help"]["train"]:
        record["runs"] |= {name: record_run(name, run) for name, run in plan["plugin_runs"].items()}
    Path("record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
