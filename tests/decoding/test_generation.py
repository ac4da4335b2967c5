import os
import random
from collections import Counter

import pytest
import torch

import lmp
from lmp.decoding.generation import Continuation, Sampler, window_start
from tests.support import run, run_json, spawn, train

PROMPTS = ["", "The", "A dog paints the café. My aunt", "日本語 🎉", "Old Tom sees nothing! " * 4]
LOGITS = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()


@pytest.fixture(scope="module")
def model(trained):
    return lmp.load(trained)


def uncached_greedy(model, prompt, count):
    network, ids = model._network, [2, *model.encode(prompt)]
    for _ in range(count):
        window = torch.tensor([ids[window_start(len(ids), 32) :]])
        assert min(len(ids), 24) <= window.shape[1] <= 32
        ids.append(int(network.logits(network(window))[0, -1].argmax()))
    return ids[-count:]


def test_cached_and_batched_equal_uncached_also_past_the_context(model):
    results = lmp.generate(model, PROMPTS, max_tokens=50, temperature=0)
    assert [r["ids"] for r in results] == [uncached_greedy(model, p, 50) for p in PROMPTS]
    assert [r["text"] for r in results] == [model.decode(r["ids"]) for r in results]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    options = {"max_tokens": 40, "temperature": 1.2, "stop": "moon", "samples": 2}
    together = lmp.generate(model, PROMPTS, **options)
    assert together == [r for prompt in PROMPTS for r in lmp.generate(model, prompt, **options)]
    assert together != lmp.generate(model, PROMPTS, seed=1, **options)
    assert together[0] != together[1]


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-8}, {"temperature": 2e-6}, {"top_k": 1}, {"top_p": 1e-9}]
)
def test_extremes_are_greedy(model, options):
    greedy = lmp.generate(model, "The", max_tokens=20, temperature=0)
    assert lmp.generate(model, "The", max_tokens=20, **options) == greedy


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(), [0.15, 0.5, 0.05, 0.3]),
        (Sampler(top_k=10**6), [0.15, 0.5, 0.05, 0.3]),
        (Sampler(top_k=2), [0, 0.625, 0, 0.375]),
        (Sampler(top_p=0.9), [0.158, 0.526, 0, 0.316]),
        (Sampler(temperature=0.5), [0.062, 0.685, 0.007, 0.247]),
    ],
)
def test_draws_follow_the_distribution(sampler, expected):
    counts = Counter(sampler(LOGITS.expand(8000, 4), [random.Random(0)] * 8000))
    assert [counts[token] / 8000 for token in range(4)] == pytest.approx(expected, abs=0.015)
    assert all(expected[token] for token in counts)


@pytest.mark.parametrize("kind", ["char", "bpe", "whitespace"])
def test_a_barely_trained_model_emits_only_text(text, exp, kind):
    train(text, "run", {"train.steps": 1, "tokenizer.kind": kind})
    size = run_json("train", "--name", "run")["vocab_size"]
    results = run_json("generate", "run", "", "--samples=40", "--max-tokens=60", "--temperature=9")
    emitted = {token for result in results for token in result["ids"]}
    assert size % 64
    assert len(emitted) > size / 2
    assert emitted <= set(range(5, size))


@pytest.mark.parametrize(
    ("stops", "expected"),
    [([], "né 日本🎉 ab abc"), (["abc"], "né 日本🎉 ab "), (["🎉 a", "本🎉x", "c"], "né 日本")],
)
def test_chunks_join_across_characters_and_stop_strings(model, stops, expected):
    chunks, ids = [], model.encode("né 日本🎉 ab abc")
    row = Continuation(model._stored.tokenizer, "", len(ids), stops, 0, chunks.append)
    for token in ids:
        if row.room:
            row.add(token)
    assert "".join(chunks) == row.text == model.decode(row.ids) == expected
    assert len(chunks) > 3


def test_the_command_streams_what_json_reports(trained, tmp_path):
    result = run("generate", trained, "The", "--seed", 3)
    assert (
        result.stdout == "The" + run_json("generate", trained, "The", "--seed", 3)[0]["text"] + "\n"
    )
    assert "slides" in result.stderr
    assert "slides" not in run("generate", trained, "The", "--max-tokens", 5).stderr
    (tmp_path / "prompts").write_bytes("\ufeffThe\r\n\r\nA é\r\n".encode())
    results = run_json("generate", trained, "--input", tmp_path / "prompts")
    assert [result["prompt"] for result in results] == ["The", "", "A é"]


def test_a_closed_pipe_and_an_ascii_terminal_are_no_crash(trained):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with spawn("generate", trained, "日本", "--max-tokens=99999", env=environment) as process:
        assert process.stdout.read(6) == "\\u65e5"
        process.stdout.close()
        assert "Error" not in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.parametrize(
    "option", ["--temperature=-1", "--temperature=nan", "--top-k=0", "--top-p=0", "--stop="]
)
def test_bad_options(trained, option):
    assert "must be" in run("generate", trained, option, status=2).stderr
