import subprocess
import sys

import pytest

from tests.support import run_json

PEAK_OF_A_RUN = """
import re, sys, lmp
text, name, tokens = sys.argv[1:]
shape = {"tokenizer.vocab_size": 4096, "model.layers": 1, "model.width": 32, "model.context": 64}
budget = {"train.steps": 1, "train.batch_size": 8, "train.eval_tokens": tokens}
budget |= {"data.keep_apart": False}
lmp.train(text, valid=text, name=name, settings=shape | budget | {"train.device": "cpu"})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.usefixtures("exp")
def test_char_quick_reaches_nanogpts_published_loss(corpora):
    plays = corpora / "tinyshakespeare"
    data = plays / "train.txt", "--valid", plays / "valid.txt"
    run_json("train", *data, "--name", "plays", "--recipe", "char-quick")
    scores = run_json("eval", "plays")
    assert scores["bytes"] == (plays / "valid.txt").stat().st_size
    assert scores["loss"] <= 1.88


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("exp")
def test_memory_does_not_grow_with_the_validation_text(corpora):
    command = [sys.executable, "-c", PEAK_OF_A_RUN, corpora / "tinyshakespeare" / "train.txt"]
    short, long = (
        int(subprocess.check_output([*command, f"scoring-{tokens}", tokens]))
        for tokens in ("2k", "100k")
    )
    assert long < 1.3 * short
