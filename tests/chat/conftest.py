import pytest

from tests.chat.support import publish_chatml, talk, write_talks
from tests.support import run, train

ANSWERS = {
    "Who paints?": "My aunt.",
    "Who counts?": "Old Tom.",
    "And then?": "The cat sees\nships.",
}


@pytest.fixture(scope="session")
def talks(tmp_path_factory):
    """Conversations of three exchanges, in which each question always has the same answer."""
    pairs = list(ANSWERS.items())
    found = [talk(*pairs[n % 3], *pairs[n // 3 % 3], *pairs[n // 9]) for n in range(27)]
    return write_talks(tmp_path_factory.mktemp("talks") / "talks.jsonl", found)


@pytest.fixture(scope="session")
def tuned(talks, text, shared_cache):
    """The name of a run that was pretrained as "base", and has then learned `ANSWERS`."""
    settings = {"tokenizer.kind": "bpe", "model.context": 256, "model.heads": 2}
    train(text, "base", settings | {"model.kv_heads": 1, "model.tied": True, "train.steps": 30})
    tuning = (
        "--task=chat --init-from=base --steps=120 --set=train.precision=fp32 --set=optim.lr=0.02"
    )
    valid = "--valid", talks, "--set=data.keep_apart=false"
    run("train", talks, *valid, "--name=tuned", *tuning.split())
    return "tuned"


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return publish_chatml(tmp_path_factory.mktemp("chatml"))
