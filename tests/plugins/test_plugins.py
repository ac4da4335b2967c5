import inspect
import json
import os
import random
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lmp
from lmp import plugin
from lmp.tools import checks
from tests.distributed.support import assert_close, train_in
from tests.support import (
    TINY,
    flags,
    folder,
    interrupted_at,
    run,
    run_json,
    train,
    values,
    weight_bytes,
    weights,
)

MINE = {"model.kind": "mine"}


class Bigram(nn.Module):
    def __init__(self, settings, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.mix = nn.Linear(settings.width, settings.width)

    def forward(self, ids):
        return self.mix(self.embedding(ids))


class WithHead(Bigram):
    def __init__(self, settings, vocab_size):
        super().__init__(settings, vocab_size)
        self.out = nn.Linear(settings.width, vocab_size)

    def forward(self, ids):
        return self.out(super().forward(ids))


@pytest.mark.parametrize(("file", "key"), [("own_model", "model"), ("own_task", "task")])
def test_an_example_trains_resumes_and_is_known_to_every_command(text, examples, forget, file, key):
    path, settings = examples / f"{file}.py", {f"{key}.kind": "example", "train.steps": 40}
    assert len(path.read_text().splitlines()) < 60
    own = "--plugin", path
    train(text, "whole", settings, *own)
    losses = values("whole", "train/loss")
    assert losses[-1] < losses[0] / 2
    with interrupted_at(3):
        train(text, "broken", settings, *own, status=130)
    for command in (
        ("train", "--name", "broken"),
        ("eval", "broken"),
        ("generate", "broken", "The", "--max-tokens=3"),
        ("verify", "broken"),
    ):
        forget()
        refused = run(*command, status=1 if command[0] == "verify" else 2)
        assert re.search(f"{file}.py.*--plugin FILE", refused.output)
        assert run_json("runs")[0]["name"] == "broken"
        run(*command, *own)
    assert weight_bytes("broken") == weight_bytes("whole")
    assert run_json("eval", "whole")["loss"] == pytest.approx(
        values("whole", "valid/loss")[-1], 0.1
    )


def test_both_examples_train_together_on_two_processes_as_on_one(text, examples):
    settings = {"model.kind": "example", "task.kind": "example", "task.typos": 0.3}
    settings |= {"optim.kind": "sgd", "optim.lr": 0.05, "train.batch_size": 5}
    own = [f"--plugin={examples / name}" for name in ("own_model.py", "own_task.py")]
    train(text, "one", settings, *own)
    train_in("ddp-2", text, "two", settings | {"train.micro_batch_size": 2}, *own)
    assert_close("two", "one", 1e-5)
    run("verify", "two")
    assert run_json("settings", "task.typos")[0]["meaning"].startswith("This share")


def test_a_task_that_overrides_nothing_is_the_causal_task(text):
    plugin.register("mine")(type("Spec", (plugin.TaskSpec,), {"task": plugin.Task}))
    settings = {"optim.kind": "sgd", "train.kernels": False}
    train(text, "mine", settings | {"task.kind": "mine"})
    train(text, "causal", settings)
    assert_close("mine", "causal", 1e-5)


def test_a_changed_plugin_is_noticed(text, examples, tmp_path, forget):
    (path := tmp_path / "mine.py").write_text((examples / "own_model.py").read_text())
    train(text, "run", {"model.kind": "example"}, "--plugin", path)
    record = json.loads((folder("run") / "manifest.json").read_text())["plugins"]["model"]
    assert (record["name"], record["origin"]) == ("example", "mine.py")
    assert "has changed" not in run("eval", "run", "--plugin", path).stderr
    path.write_text(path.read_text().replace("hidden + self", "hidden - self"))
    for command in (("eval", "run"), ("train", "--name=run")):
        assert "mine.py has changed" in run(*command, "--plugin", path).stderr

    # Nothing is loaded from the folder, or by the name that it records.
    forget()
    (folder("run") / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(lmp.LmpError, match=r"--plugin FILE"):
        lmp.load("run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("module", [Bigram, WithHead])
def test_hidden_states_and_logits_are_told_apart_even_at_equal_sizes(text, module):
    plugin.register("mine")(module)
    settings = {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 300, "model.width": 300}
    train(text, "run", MINE | settings)
    assert ("head.weight" in weights("run")) == (module is Bigram)
    model = lmp.load("run")
    assert type(model.module) is module
    assert [*model._network.roles().values()].count("head") == 1
    ids = torch.tensor([2, *model.encode("The cat sees the moon.")])
    logits = model.module(ids)
    logits = logits @ weights("run")["head.weight"].T if module is Bigram else logits
    expected = float(F.cross_entropy(logits[:-1], ids[1:]))
    assert lmp.score(model, text="The cat sees the moon.")["loss"] == pytest.approx(expected, 1e-5)


def test_the_optimizer_in_the_docs_resumes_exactly_and_takes_its_own_steps(
    text, examples, tmp_path
):
    page = (examples.parent / "docs" / "plugins.md").read_text(encoding="utf-8")
    assert all(f"plugin.{name}" in page for name in plugin.__all__)
    model, optimizer, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (path := tmp_path / "page.py").write_text(model + optimizer)
    settings = {"model.kind": "bigram", "optim.kind": "signum", "optim.lr": 0.25}
    settings |= {"schedule.kind": "constant", "train.save_every": 1}
    train(text, "whole", settings, "--plugin", path)
    moved = weights("whole")["head.weight"] - weights("whole", -2)["head.weight"]
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 0.25))
    with interrupted_at(3):
        train(text, "broken", settings, status=130)
    run("train", "--name=broken")
    assert weight_bytes("broken") == weight_bytes("whole")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "Could not read the plug-in"),
        ("x = 1", "registers nothing"),
        ("x = (", "SyntaxError"),
        ("\nimport absent_package", 'mine.py", line 2'),
        ("register('lstm')(nn.Linear)", '"lstm" is taken by lmp'),
        ("register('My Model')(nn.Linear)", "lower-case"),
        ("register('mine')(int)", "subclass of nn.Module"),
        ("register('mine')(type('S', (ModelSpec,), {}))", "network = "),
        ("@register('mine')\nclass M(nn.Identity): ...", "it gave [1, 16]"),
    ],
)
def test_a_bad_plugin_is_refused_with_the_cause(text, tmp_path, code, message):
    if code:
        imports = "from torch import nn; from lmp.plugin import *" + "\n" * ("absent" not in code)
        (tmp_path / "mine.py").write_text(imports + code)
    assert message in train(text, "run", MINE, "--plugin", tmp_path / "mine.py", status=2).stderr
    assert not folder("run").exists()


class Frozen(WithHead):
    def forward(self, ids):
        return 0 * super().forward(ids)


class Unseeded(Bigram):
    def forward(self, ids):
        return super().forward(ids) * random.SystemRandom().uniform(0.9, 1.1)


class Leaky(Bigram):
    def forward(self, ids):
        hidden = super().forward(ids)
        return hidden - hidden.mean(0)


@pytest.mark.parametrize(
    ("module", "name"), [(Frozen, "overfit"), (Unseeded, "resume"), (Leaky, "accumulation")]
)
def test_each_check_catches_its_fault(text, module, name):
    plugin.register("mine")(module)
    (check,) = checks.run(TINY | MINE | {"data.train": [str(text)]}, [name])
    assert not check["ok"], check


class Peeking(Bigram):
    def forward(self, ids):
        return super().forward(ids.roll(-1, 1))


@pytest.mark.parametrize("module", [Bigram, Peeking, Leaky])
def test_a_module_that_sees_what_it_should_predict_is_refused(text, module):
    plugin.register("mine")(module)
    said = train(text, "run", MINE, status=0 if module is Bigram else 2).stderr
    assert ("too good to be true" in said) == (module is not Bigram)
    (check,) = checks.run(TINY | MINE | {"data.train": [str(text)]}, ["overfit"])
    assert ("too good to be true" in check["detail"]) == (module is not Bigram)


class Masked(Bigram):
    def __init__(self, settings, vocab_size):
        super().__init__(settings, vocab_size)
        self.register_buffer("mask", torch.ones(settings.context, settings.context).tril())


def test_buffers_are_not_counted_as_parameters(text):
    plugin.register("mine")(Masked)
    train(text, "run", MINE)
    trained = (own.numel() for name, own in weights("run").items() if "mask" not in name)
    assert run_json("runs")[0]["parameters"] == sum(trained)


def test_a_plugin_may_register_a_class_that_it_imports(text, tmp_path):
    (tmp_path / "their_model.py").write_text("from torch import nn\n" + inspect.getsource(Bigram))
    (path := tmp_path / "mine.py").write_text(
        "import lmp, their_model\nlmp.plugin.register('mine')(their_model.Bigram)"
    )
    run("sweep", text, "--name=s", "--seeds=1", "--plugin", path, *flags(MINE))
    record = json.loads((folder("s-seed0") / "manifest.json").read_text())["plugins"]["model"]
    assert record["origin"] == "mine.py"


PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "gated"
version = "1"

[project.entry-points."lmp.plugins"]
gated = "gated.model"
"""


def test_an_installed_package_passes_the_standard_checks(text, examples, tmp_path):
    (package := tmp_path / "source" / "gated").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "model.py").write_text((examples / "own_model.py").read_text())
    (package.parent / "pyproject.toml").write_text(PROJECT)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    install = sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site"
    subprocess.run([*install, package.parent], check=True, capture_output=True)
    script = f"""import json, lmp
print(json.dumps(lmp.check({str(text)!r}, settings={{"model.kind": "example"}})))"""
    path = os.pathsep.join([str(tmp_path / "site"), str(examples.parent)])
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}
    )
    found = {check["name"]: check["ok"] for check in json.loads(output)}
    assert found == {"overfit": True, "resume": True, "accumulation": True, "ddp": True}, output


def test_a_sweep_refuses_a_plugin_that_has_changed(text, examples, tmp_path, forget):
    (file := tmp_path / "model.py").write_text((examples / "own_model.py").read_text())
    sweep = "sweep", text, "--name=s", "--plugin", file, *flags({"model.kind": "example"})
    run(*sweep, "--seeds=1")
    forget()
    file.write_text(file.read_text() + "\nEDITED = True\n")
    assert "the plug-in for model.kind example changed" in run(*sweep, "--seeds=2", status=2).stderr
    assert not folder("s-seed1").exists()
