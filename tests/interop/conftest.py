import pytest

from tests.support import train

SHAPES = {
    "plain": {},
    "tied-grouped": {"model.tied": True, "model.kv_heads": 2},
    "llama-grouped": {"model.qk_norm": False, "model.kv_heads": 1, "model.rope_base": 500.0},
    "llama-tied-char": {"model.qk_norm": False, "model.tied": True, "tokenizer.kind": "char"},
}


@pytest.fixture(scope="session", params=SHAPES)
def shaped(request, text, shared_cache):
    """The name of a trained run, for each shape that an export treats in its own way."""
    settings = {"tokenizer.kind": "bpe", "model.heads": 4, "model.head_width": 16}
    settings |= {"model.context": 64, "train.steps": 40} | SHAPES[request.param]
    train(text, f"shaped-{request.param}", settings)
    return f"shaped-{request.param}"
