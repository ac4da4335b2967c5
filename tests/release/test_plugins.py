"""The plug-ins that a release shows, and the runs that it made with them, still work.

A plug-in cannot be unloaded, so each check runs in one process that is kept for them.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

import lmp
from tests.release import documents
from tests.release.plan import PLUGIN_RUNS
from tests.support import TINY, flags, run, run_json


@pytest.fixture(scope="module")
def apart():
    """A function that calls a check in the other process, with this one's folder and variables."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda *call: pool.submit(call_in, Path.cwd(), dict(os.environ), *call).result()


def call_in(folder, environment, check, *arguments):
    os.chdir(folder)
    os.environ.update(environment)
    check(*arguments)


@pytest.mark.parametrize("name", PLUGIN_RUNS)
def test_a_run_with_a_plugin_scores_and_resumes(name, release, apart):
    apart(check_stored_run, release, release.old_run(name))


def check_stored_run(release, old):
    for asked in old["answers"]:
        release.assert_same_answer(asked)
    assert run_json(*old["command"])["name"] == old["stopped"]
    release.assert_ends_like(old, old["stopped"])


def test_the_pages_examples_run(project, apart):
    apart(check_examples, project)


def check_examples(release):
    examples = release.folder / "code/examples"
    for arguments in documents.commands(release.commit):
        if "--plugin" in arguments:
            tiny = flags() if arguments[0] == "train" else ["--max-tokens=8"]
            run(*(word.replace("examples/", f"{examples}/") for word in arguments), *tiny)

    model, optimizer, checking = documents.blocks(
        documents.pages(release.commit)["plugins.md"], "python"
    )
    Path("mine.py").write_text(model + optimizer)
    lmp.plugin.load("mine.py")
    settings = TINY | {"model.kind": "bigram", "optim.kind": "signum", "train.steps": 30}
    lmp.train("my_texts", name="mine", settings=settings)
    losses = [row["train/loss"] for row in lmp.metrics("mine") if "train/loss" in row]
    assert losses[-1] < losses[0]

    names = {"__name__": "__main__"}
    exec(checking.replace("examples/", f"{examples.as_posix()}/"), names)
    assert names["check"]["ok"]
