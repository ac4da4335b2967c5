import pytest
import torch

from tests.models.helpers import TOLERANCE, assert_near, autocast, random_batch, random_model

SHAPES = {
    "small": {},
    "grouped llama": {"heads": 4, "qk_norm": False, "tied": True},
    "narrow heads": {"heads": 4, "head_width": 16},
}


def decode(model, ids, pieces, padding=None):
    """The logits after each piece of `ids`, as [rows, pieces, vocabulary]."""
    state = model.start(torch.tensor(padding or [0] * len(ids)), ids.shape[1])
    return torch.stack([model.step(piece, state) for piece in ids.split(pieces, 1)], 1)


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_cached_equals_uncached(with_kernels, precision, changes):
    model = random_model(kernels=with_kernels, **changes)
    ids, _ = random_batch(model, length=45)  # beyond the context
    pieces = [33, 1, 1, 9, 1]
    with autocast(precision):
        expected = model.logits(model(ids))[:, torch.tensor(pieces).cumsum(0) - 1]
        assert_near(decode(model, ids, pieces), expected, TOLERANCE[precision])


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_a_padded_batch_equals_its_rows(with_kernels, precision, changes):
    model = random_model(kernels=with_kernels, **changes)
    (ids, _), padding = random_batch(model, length=20), [0, 5, 16]
    with autocast(precision), torch.inference_mode():
        together = decode(model, ids, [17, 1, 2], padding)
        for row, blanks in enumerate(padding):
            alone = decode(model, ids[row : row + 1, blanks:], [17 - blanks, 1, 2])
            assert_near(together[row], alone[0], TOLERANCE[precision])


@pytest.mark.parametrize("rows", [[2, 0, 1], [1, 1, 2, 0, 2], [2]])
def test_reorder_keeps_repeats_and_drops_rows(with_kernels, rows):
    model = random_model(kernels=with_kernels)
    (ids, _), padding = random_batch(model, length=10), [0, 3, 5]
    state = model.start(torch.tensor(padding), 10)
    model.step(ids[:, :8], state)
    model.step(ids[:, 8:9], state)
    state.reorder(torch.tensor(rows))
    expected = decode(model, ids, [10], padding)[rows, 0]
    assert_near(model.step(ids[rows, 9:], state), expected, TOLERANCE["fp32"])


def test_decoding_has_no_dropout(with_kernels):
    model, still = (random_model(kernels=with_kernels, dropout=rate) for rate in (0.5, 0.0))
    ids, _ = random_batch(model)
    assert torch.equal(decode(model.train(), ids, [40]), decode(still, ids, [40]))


@pytest.mark.parametrize("size", [(2, 5), (3, 1), (2, 0)])
def test_tokens_that_do_not_fit_raise(size):
    model = random_model()
    with pytest.raises(ValueError, match="do not fit"):
        model.step(torch.zeros(size, dtype=torch.long), model.start(torch.tensor([0, 0]), 4))


def test_negative_padding_raises():
    with pytest.raises(ValueError, match="negative"):
        random_model().start(torch.tensor([-1]), 4)


def test_the_state_of_another_model_is_refused():
    state = random_model(width=128).start(torch.tensor([0]), 4)
    with pytest.raises(ValueError, match="another model"):
        random_model().step(torch.tensor([[1]]), state)
