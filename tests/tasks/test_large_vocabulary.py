"""The sampled softmax's candidates, the start from counts, and when the sizing rule uses them."""

import numpy as np
import pytest
import torch

from lmp.config.catalog import draft
from lmp.data.order import picked
from lmp.data.tokens import TokenStream
from lmp.errors import InputError
from lmp.planning.autoconfig import resolve
from lmp.tasks.counts import Candidates, Text, bigram_tables, tied_table
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import sizing_for
from tests.support import flags, folder, run, run_json, train, values, weight_bytes, weights
from tests.tasks.support import CASES, pairs, write_pairs

ZIPF = 1e6 / np.arange(1, 501)[np.random.RandomState(0).permutation(500)]


def test_a_token_is_drawn_as_often_as_its_offset_says():
    candidates, draws = Candidates(ZIPF, 64, seed=1), 20_000
    seen = np.bincount(candidates.draw(range(draws)).ravel(), minlength=500)
    expected = draws * np.exp(-candidates.offsets.astype(float))
    assert expected.sum() == pytest.approx(64 * draws)
    assert (abs(seen - expected) <= 5 * np.sqrt(expected)).all()
    assert seen[ZIPF.argmax()] == draws


def test_candidates_depend_on_the_seed_and_the_position_alone():
    drawn = Candidates(ZIPF, 64, seed=1).draw([5, 2**40, 7])
    assert (Candidates(ZIPF, 64, seed=1).draw([7, 5]) == drawn[[2, 0]]).all()
    assert (drawn[0] != drawn[1]).any()
    assert (Candidates(ZIPF, 64, seed=2).draw([5]) != drawn[0]).any()


def text_of(tmp_path, vocab_size, *streams, weights=()):
    paths = [tmp_path / f"{number}.bin" for number in range(len(streams))]
    for path, ids in zip(paths, streams, strict=True):
        np.array(ids, "<u2").tofile(path)
    return Text(tuple(TokenStream(path, "<u2", 1, 0) for path in paths), weights, vocab_size)


def test_streams_are_counted_by_their_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("lmp.tasks.counts._COUNTED_TOKENS", 64_000)
    counts = text_of(tmp_path, 3, [0] * 10**5, [1] * 10**6, weights=(3, 1)).counts()
    assert counts == pytest.approx([48_000, 16_000, 1], rel=0.01)
    (tmp_path := tmp_path / "short").mkdir()
    counts = text_of(tmp_path, 2, [0] * 30_000, [1] * 10**6, weights=(3, 1)).counts()
    assert counts == pytest.approx([30_000, 10_000], rel=0.01)


def test_the_tables_start_out_knowing_which_token_follows_which(tmp_path):
    """Each of 200 tokens is followed by one of the next class of 20. Ten more never occur."""
    ids = np.arange(50_000) % 10 * 20 + np.random.RandomState(0).randint(20, size=50_000)
    tables = bigram_tables(text_of(tmp_path, 210, ids), 32, 0)
    logits = torch.nn.functional.rms_norm(tables["embedding"], [32]) @ tables["head"].T
    loss = torch.nn.functional.cross_entropy(logits[ids[:-1]], torch.tensor(ids[1:]))
    # The best possible loss is log(20) = 3.0, and knowing only the frequencies gives 5.3.
    assert np.log(20) - 0.05 < loss < 4.0
    assert logits.isfinite().all()

    table = tied_table(text_of(tmp_path, 210, ids), 32, 0)[:200]
    nearest = torch.cdist(table, table).fill_diagonal_(torch.inf).argmin(1)
    assert (nearest // 20 == torch.arange(200) // 20).all()


@pytest.mark.parametrize("ids", [[0, 0], [2] * 500, [0, 1] * 300, [0, 1, 2, 3]])
def test_a_text_with_fewer_tokens_than_features_gives_modest_tables(tmp_path, ids):
    tables = bigram_tables(text_of(tmp_path, 40, ids), 64, 0)
    assert all(table.abs().max() < 20 for table in tables.values())
    assert tied_table(text_of(tmp_path, 40, ids), 64, 0).abs().max() < 20


def chosen(given, vocab_size=32768):
    settings = resolve(draft({"train.tokens": 10**7} | given), DataStats(10**11, 10**6, vocab_size))
    train = settings.train
    return bool(train.candidates), bool(train.start_from_counts), settings.optim.sparse_tables


def test_the_methods_are_used_only_while_the_head_is_costly(monkeypatch):
    monkeypatch.setattr("lmp.hardware.devices.memory", lambda device: 10**12)
    assert chosen({}) == (True, True, True)
    assert chosen({}, vocab_size=300) == (False, False, False)
    for given in ({"train.tokens": 10**9}, {"train.candidates": 0}):
        assert chosen(given) == (False, False, False)
    assert chosen({"model.kind": "lstm"}) == chosen({"model.tied": True}) == (True, False, False)
    assert chosen({"task.kind": "bert"}) == (False, True, False)


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.candidates": 5000}, "must be fewer than the"),
        ({"train.start_from_counts": True, "model.tied": True}, "model.tied=false"),
        ({"train.start_from_counts": True, "model.kind": "gru"}, "needs a Transformer"),
        ({"train.candidates": 32, "task.kind": "bert"}, "has no effect on --task bert"),
    ],
)
def test_a_method_that_cannot_work_is_refused(text, settings, message):
    assert message in train(text, "run", settings, status=2).stderr


@pytest.mark.usefixtures("exp")
def test_validation_uses_the_full_softmax_and_training_estimates_it(text):
    train(text, "run", CASES["sampled"] | {"train.steps": 60, "train.eval_tokens": 0})
    loss = values("run", "valid/loss")[-1]
    assert run_json("eval", "run")["loss"] == pytest.approx(loss, rel=1e-5)
    assert np.mean(values("run", "train/loss")[-10:]) == pytest.approx(loss, rel=0.15)


@pytest.mark.usefixtures("exp")
def test_a_runs_config_keeps_its_choice_of_methods(text, tmp_path, monkeypatch):
    monkeypatch.setattr("lmp.tasks.causal.sizing.LARGE_VOCABULARY", 0)
    large = {"tokenizer.kind": "bpe", "model.layers": 1, "model.width": 16}
    train(text, "new", large)
    train(text, "old", large | {"train.candidates": 0})
    assert weight_bytes("new") != weight_bytes("old")
    run("train", "--config", folder("old") / "config.toml", "--name", "again")
    assert weight_bytes("again") == weight_bytes("old")

    (typed := tmp_path / "typed.toml").write_text("[model]\nlayers = 1\nwidth = 16\n")
    planned = run_json("train", text, "--config", typed, "--dry-run")
    assert planned["settings"]["train"]["candidates"] == 64


@pytest.mark.usefixtures("exp")
@pytest.mark.parametrize("task", ["bert", "electra"])
def test_an_encoder_starts_all_but_its_special_tokens_from_counts(text, task):
    frozen = CASES[task] | {"train.steps": 1, "optim.head_lr_scale": 0.0}
    for name, counts in (("random", False), ("counted", True)):
        train(text, name, frozen | {"train.start_from_counts": counts})
    random, counted = (weights(name)["embeddings.tokens"][:330] for name in ("random", "counted"))
    assert torch.allclose(counted[:5], random[:5])
    assert (counted[5:] != random[5:]).all()
    assert counted.std().item() == pytest.approx(random.std().item(), rel=0.05)


def test_only_a_short_run_of_a_translating_transformer_starts_from_counts():
    task = {"task.kind": "translate", "task.bleu_tokenizer": "13a", "task.bleu_lowercase": False}
    short = task | {"train.tokens": 10**6}
    assert chosen(short) == (False, True, False)
    assert chosen(task) == chosen(short, vocab_size=300) == (False, False, False)
    assert chosen(short | {"model.width": 256}) == (False, False, False)
    for other in ({"model.kind": "gnmt"}, {"model.tied": False}, {"tokenizer.separate": True}):
        assert chosen(short | other) == (False, False, False)
        with pytest.raises(InputError, match="needs a Transformer"):
            chosen(short | other | {"train.start_from_counts": True})


@pytest.mark.usefixtures("exp")
def test_a_translators_table_starts_from_its_training_pairs_alone(tmp_path):
    frozen = CASES["translate"] | {"train.steps": 1, "optim.head_lr_scale": 0.0}
    frozen |= {"tokenizer.kind": "char", "model.context": 64}

    def table(name, changed=(), counts=True):
        found = list(dict.fromkeys(pairs(1000)))[:400]
        for number in changed:  # Reversing a text changes its neighbours and not its alphabet.
            found[number] = tuple(side[::-1] for side in found[number])
        paths = write_pairs(tmp_path, found, name)
        given = frozen | {"train.start_from_counts": counts}
        run("train", *paths, "--name", name, *flags(given))
        return weights(name)["embedding"]

    held = set(picked(400, 20).tolist())
    counted = table("counted")
    assert torch.equal(table("held", held), counted)
    assert not torch.equal(table("trained", {*range(50)} - held), counted)
    random = table("random", counts=False)
    assert not torch.equal(counted, random)
    assert counted.std().item() == pytest.approx(random.std().item(), rel=0.05)


@pytest.mark.parametrize(
    ("budget", "factor"),
    [
        ({}, 4),
        ({"train.epochs": 8.0}, 4),
        ({"train.epochs": 30.0}, 1),
        ({"train.tokens": 2 * 10**6}, 4),
        ({"train.tokens": 10**7}, 1),
        ({"train.steps": 500}, 4),
        ({"train.steps": 5000}, 1),
        ({"train.steps": 500, "train.batch_tokens": 2**15}, 1),
        ({"train.steps": 500, "train.batch_size": 256}, 1),
        ({"train.steps": 3000, "train.batch_size": 2}, 4),
    ],
)
def test_a_text_that_is_repeated_often_keeps_the_usual_vocabulary(budget, factor):
    a_megabyte = DataStats(250_000, 1, 1024)
    assert sizing_for(draft(budget), a_megabyte).vocabulary_factor() == factor


def sized(corpus, vocab_size, tokens):
    return resolve(draft({"train.tokens": tokens}), DataStats(corpus, 10**4, vocab_size))


@pytest.mark.parametrize(
    ("corpus", "vocab_size", "tokens", "shape"),
    [
        (358_000, 6144, 3 * 10**6, (3, 96)),
        (358_000, 6144, 14 * 10**6, (4, 128)),
        (358_000, 6144, 10**8, (4, 128)),
        (956_000, 8192, 14 * 10**6, (3, 128)),
    ],
)
def test_a_small_text_that_is_repeated_gets_a_larger_model(corpus, vocab_size, tokens, shape):
    model = sized(corpus, vocab_size, tokens).model
    assert (model.layers, model.width) == shape


@pytest.mark.parametrize(
    ("given", "free"),
    [
        ({"model.width": 32}, "model.layers"),
        ({"model.width": 64}, "model.layers"),
        ({"model.layers": 1}, "model.width"),
        ({"model.layers": 2}, "model.width"),
    ],
)
def test_half_a_shape_is_never_completed_to_a_smaller_model_for_a_larger_budget(given, free):
    stats = DataStats(358_000, 10**4, 6144)
    budgets = [given | {"train.epochs": float(epochs)} for epochs in range(1, 41)]
    sizes = [resolve(draft(budget), stats).select()[free] for budget in budgets]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("vocab_size", [4096, 6144])
def test_a_model_that_grows_on_a_small_text_keeps_the_methods(vocab_size):
    for tokens in (10**6, 3 * 10**6, 10**7, 10**8):
        settings = sized(358_000, vocab_size, tokens)
        assert settings.train.candidates and settings.optim.sparse_tables


def test_a_larger_text_bears_more_epochs_with_a_large_vocabulary():
    sizing = sizing_for(draft({"train.epochs": 16.0}), DataStats(850_000, 1, 2048))
    assert sizing.vocabulary_factor() == 4


@pytest.mark.parametrize(
    ("tokens", "usual", "factor"),
    [(350_000, 1024 + 5120, 1), (25_000_000, 8192 + 6144, 2), (3_000_000, 4096 + 512, 4)],
)
def test_only_a_small_text_with_a_large_alphabet_keeps_the_usual_vocabulary(tokens, usual, factor):
    assert sizing_for(draft({}), DataStats(tokens, 1, usual)).vocabulary_factor() == factor
