"""Beam search against greedy and exhaustive search."""

from itertools import product

import pytest
import torch

import lmp
from lmp.decoding.beam import Beam
from lmp.seeding import derive_seed
from tests.support import run

END, SUPPRESSED, VOCABULARY, SOURCE = 0, 1, 5, 3


def made_up(text):
    """The logits and the attention of a model for which every text is different."""
    generator = torch.Generator().manual_seed(derive_seed(0, *text))
    logits, attention = torch.randn(VOCABULARY + SOURCE, generator=generator).split(VOCABULARY)
    return logits, (2 * attention).softmax(0)


class Texts:
    def __init__(self, texts):
        self.texts = texts
        self.logits, self.attention = map(torch.stack, zip(*map(made_up, texts), strict=True))

    def advance(self, parents, tokens):
        self.__init__([(*self.texts[p], t) for p, t in zip(parents, tokens.tolist(), strict=True)])


def exhaustive(beam, start, limit):
    def score(ids):
        steps = [made_up((start, *ids[:n])) for n in range(len(ids))]
        total = sum(logits.log_softmax(0)[i] for (logits, _), i in zip(steps, ids, strict=True))
        return beam.score(total, len(ids), sum(attention for _, attention in steps))

    texts = [(*ids, END)[:limit] for n in range(limit + 1) for ids in product((2, 3, 4), repeat=n)]
    return [token for token in max(texts, key=score) if token != END]


@pytest.mark.parametrize("penalties", [(0, 0), (0.6, 0.1), (2, 0), (1, 1)])
def test_a_wide_beam_is_exhaustive(penalties):
    beam, limits = Beam(200, *penalties), [4, 1, 3, 4, 2, 4]
    found = beam.search(Texts([(n,) for n in range(6)]), limits, END, [SUPPRESSED])
    assert found == [exhaustive(beam, start, limit) for start, limit in enumerate(limits)]


def test_the_score_is_gnmts():
    score = Beam(5, 0.6, 0.1).score(torch.tensor(-6.0), 10, torch.tensor([1.3, 0.5, 1.0]))
    assert score.item() == pytest.approx(-3.531794)


def test_a_causal_model_searches_too_and_past_its_context(trained):
    model, prompts = lmp.load(trained), ["The cat ", "", "Old Tom paints seven ships. My aunt "]
    options = {"max_tokens": 45, "stop": "!"}
    greedy = lmp.generate(model, prompts, temperature=0, **options)
    assert lmp.generate(model, prompts, beam=1, **options) == greedy
    wide = lmp.generate(model, prompts, beam=4, max_tokens=12)
    assert wide == [lmp.generate(model, prompt, beam=4, max_tokens=12)[0] for prompt in prompts]
    assert "draws no samples" in run("generate", trained, "--beam=2", "--top-k=3", status=2).stderr
