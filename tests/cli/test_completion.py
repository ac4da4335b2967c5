import pytest
from click.shell_completion import ShellComplete

from lmp.cli import lmp


@pytest.fixture(autouse=True)
def folders(exp):
    for name in ("first", "fine", "other", "fi;rm x"):
        (exp / name / "checkpoints" / "step-00000200").mkdir(parents=True)
        (exp / name / "manifest.json").touch()
    (exp / "fitted" / "tokenizer").mkdir(parents=True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ex", ["export"]),
        *(
            (f"{command} fi", ["fine", "first"])
            for command in ("eval", "generate", "export", "verify", "runs other", "train --name")
        ),
        ("train --init-from o", ["other"]),
        ("train --tokenizer fi", ["fitted"]),
        ("train --recipe char-q", ["char-quick"]),
        ("train --set model.w", ["model.width"]),
        ("eval first --checkpoint ", ["last", "best", "average", "200"]),
    ],
)
def test_the_shell_is_offered(line, offered):
    *words, begun = line.split(" ")
    items = ShellComplete(lmp, {}, "lmp", "_LMP_COMPLETE").get_completions(words, begun)
    assert [item.value for item in items] == offered
