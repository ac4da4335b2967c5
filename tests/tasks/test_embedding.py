"""Vectors, their loss and their scores equal those of sentence-transformers and scikit-learn."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sklearn.metrics import ndcg_score

import lmp
from lmp.config.catalog import draft
from lmp.tasks.embed.task import Contrasting
from lmp.tasks.spec import open_dataset
from tests.chat.test_reading import save
from tests.distributed.support import LAYOUTS
from tests.interop.test_hosted import encoder, tune
from tests.support import interrupted_at, prose, run, run_json, train, values, weight_bytes
from tests.tasks.support import SMALL

pytestmark = pytest.mark.usefixtures("exp")
EMBED = {"task.kind": "embed", "model.context": 32}
TEXTS = [f"{n} {prose(1 + n % 3, n).strip()}" for n in range(120)]
TRIPLES = [
    {"query": TEXTS[n], "positive": TEXTS[n + 40], "negative": TEXTS[n + 80]} for n in range(40)
]
SCORED = [
    {"sentence1": TEXTS[n], "sentence2": TEXTS[n + 40], "score": n % 7 / 2} for n in range(40)
]
LABELLED = [{"text": text, "category": "abc"[n % 3]} for n, text in enumerate(TEXTS)]
A, B, C = "Who paints the boat?", "My aunt paints it red.", "The cat sees the moon."


@pytest.fixture(scope="module")
def start(text, shared_cache, tmp_path_factory):
    """An encoder that lmp pretrained, as sentence-transformers takes it."""
    folder = tmp_path_factory.mktemp("embedder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMP_EXP_DIR", str(folder))
        train(text, "bert", SMALL | {"task.kind": "bert"})
        given = EMBED | {"task.query_prompt": "q: ", "task.document_prompt": "d: "}
        tune(save(folder / "a.jsonl", TRIPLES), "bert", "embed", given)
        run("export", "embed", "--format=hf", "--out", folder / "hf")
    return folder / "hf"


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "kind", "texts"),
    [
        ({"question": A, "passage": B}, "pairs", (A, B)),
        ({"query": A, "pos": [B], "neg": [C, A]}, "pairs", (A, B, C, A)),
        ({"label": 3, "headline": A, "text": B}, "pairs", (A, B)),
        ({"": 7, "question": A, "answer": B}, "pairs", (A, B)),
        ({"query": A, "positive": B, "negative": C, "score": 3}, "pairs", (A, B, C)),
        ({"query": A, "document": B, "relevance": 0}, "scores", (A, B)),
        ({"frage": A, "antwort": B}, "pairs", (A, B)),
        ({"sentence1": A, "sentence2": B, "score": 2.5}, "scores", (A, B)),
        ({"text": A, "category": "boats"}, "labels", (A,)),
    ],
)
def test_every_layout(tmp_path, suffix, row, kind, texts):
    other = {
        key: f"{value} And more." if isinstance(value, str) else value for key, value in row.items()
    }
    path = save(tmp_path / f"x.{suffix}", [row, other])
    found = open_dataset(draft({"task.kind": "embed", "data.train": [str(path)]})).train[0]
    assert found.rows[0][:2] == (kind, texts)


@pytest.mark.parametrize("name", ["label", "Label", "gold_label"])
def test_the_classes_of_nli_are_no_scores(tmp_path, name):
    rows = [{"premise": A, "hypothesis": TEXTS[n], name: n % 4 - 1} for n in range(9)]
    assert (
        "may be no similarity"
        in run("train", save(tmp_path / "a.csv", rows), "--task=embed", status=2).stderr
    )


@pytest.mark.parametrize("layout", [None, "ddp-2", "fsdp-2"])
@pytest.mark.parametrize(("rows", "micro"), [(TRIPLES, 7), (TRIPLES, 2), (SCORED, 3)])
def test_the_loss_and_the_gradient_equal_theirs(start, tmp_path, layout, rows, micro):
    path = save(tmp_path / "a.jsonl", rows := rows[:7])
    given = EMBED | {"train.batch_size": 7, "train.micro_batch_size": micro, "train.steps": 1}
    given |= {"data.valid": [str(path)], "data.keep_apart": False}
    tune(path, start, "a", given, command=("train-ddp", *LAYOUTS[layout]) if layout else ("train",))

    model, is_scored = SentenceTransformer(str(start), device="cpu").eval(), "score" in rows[0]
    prompts = {
        "query": "q: ",
        "positive": "d: ",
        "negative": "d: ",
        "sentence1": "",
        "sentence2": "",
    }
    columns = [[prompts[key] + row[key] for row in rows] for key in prompts if key in rows[0]]
    function = (losses.CoSENTLoss if is_scored else losses.MultipleNegativesRankingLoss)(model)
    scores = torch.tensor([row.get("score", 0) for row in rows])
    (loss := function([model.preprocess(texts) for texts in columns], scores)).backward()
    norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None])
    assert values("a", "train/loss") == pytest.approx([loss.item()], rel=1e-4)
    assert values("a", "train/grad_norm") == pytest.approx([norm.item()], rel=1e-4)


@pytest.mark.parametrize("kind", ["triples", "scores", "labels", "documents"])
def test_it_resumes_to_the_bit(start, text, tmp_path, kind):
    rows = {"triples": TRIPLES, "scores": SCORED, "labels": LABELLED}.get(kind)
    path = save(tmp_path / "a.jsonl", rows) if rows else text
    given = EMBED | {"model.dropout": 0.1, "train.micro_batch_size": 3, "lora.rank": 2 * bool(rows)}
    tune(path, start, "whole", given)
    with interrupted_at(2):
        tune(path, start, "stopped", given, status=130)
    run("train", "--name", "stopped")
    assert weight_bytes("stopped") == weight_bytes("whole")
    assert run_json("eval", "whole:last")["loss"] == pytest.approx(
        values("whole", "valid/loss")[-1], rel=1e-3
    )


def test_both_passes_drop_out_alike(start, tmp_path):
    path, seen = save(tmp_path / "a.jsonl", TRIPLES), []

    def recorded(self, ids, lengths, vectors=Contrasting._vectors):
        found = vectors(self, ids, lengths)
        seen.extend([found.detach().clone()] * self.training)
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Contrasting, "_vectors", recorded)
        tune(path, start, "a", EMBED | {"model.dropout": 0.3, "train.micro_batch_size": 2})
    assert all(map(torch.allclose, seen[-4:-2], seen[-2:]))


def test_texts_that_match_are_no_negatives(start, tmp_path):
    rows = [{"query": TEXTS[n], "positive": A if n else B} for n in range(30)]
    path = save(tmp_path / "a.jsonl", rows)
    tune(path, start, "a", EMBED | {"data.valid": [str(path)], "data.keep_apart": False})
    assert min(values("a", "train/loss")) == 0
    refused = tune(save(path, [*rows[1:], rows[1] | {"query": ""}]), start, "b", EMBED, status=2)
    assert "only one text" in refused.stderr


def test_the_scores(start, tmp_path):
    found = run_json("eval", start, save(tmp_path / "a.jsonl", TRIPLES))
    cosines = (
        lmp.embed(start, TEXTS[:40], role="query") @ lmp.embed(start, TEXTS[40:], role="document").T
    )
    assert found["ndcg_at_10"] == pytest.approx(ndcg_score(np.eye(40, 80), cosines, k=10))
    assert found["recall_at_1"] == np.mean(cosines.argmax(1) == np.arange(40))
    same = [{"query": f"word{n}", "positive": f"It has word{n}."} for n in range(30)]
    assert run_json("eval", start, save(tmp_path / "b.jsonl", same))["bm25_ndcg_at_10"] == 1
    assert (
        "BM25"
        in tune(
            save(tmp_path / "c.jsonl", same),
            start,
            "a",
            EMBED
            | {
                "optim.lr": 1e-9,
                "data.valid": [str(tmp_path / "b.jsonl")],
                "data.keep_apart": False,
            },
        ).stderr
    )

    cosines = (lmp.embed(start, TEXTS[:40]) * lmp.embed(start, TEXTS[40:80])).sum(1)
    wanted = spearmanr(cosines, [row["score"] for row in SCORED]).statistic
    assert run_json("eval", start, save(tmp_path / "d.csv", SCORED))["spearman"] == pytest.approx(
        wanted, abs=1e-3
    )


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
@pytest.mark.parametrize("family", ["own", "roberta"])
def test_an_export_gives_the_same_vectors(start, tmp_path, family, pooling):
    if family != "own":
        encoder(start := tmp_path / "base", family)
    given = {"task.pooling": pooling, "task.normalize": pooling != "cls", "task.prompt": "a: "}
    tune(save(tmp_path / "a.jsonl", TRIPLES), start, "a", EMBED | given)
    run("export", "a", "--format=hf", "--out", out := tmp_path / "out")
    theirs, texts = SentenceTransformer(str(out), device="cpu"), [*TEXTS[:9], "", A * 20]
    for source in ("a", out):
        np.testing.assert_allclose(lmp.embed(source, texts), theirs.encode(texts), atol=1e-4)
    np.testing.assert_allclose(
        lmp.embed("a", texts, role="query"), theirs.encode_query(texts), atol=1e-4
    )


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_published_model_gives_its_own_vectors(name):
    try:
        theirs = SentenceTransformer(name, device="cpu")
    except Exception as error:
        pytest.skip(f"The model could not be downloaded: {error}")
    texts = [A, "", "Ünïcode 中文 🎉", B * 200]
    np.testing.assert_allclose(lmp.embed(f"hf:{name}", texts), theirs.encode(texts), atol=1e-4)


def test_the_command_keeps_each_text_in_its_place(start, tmp_path, monkeypatch):
    monkeypatch.setattr("lmp.api.vectors._AT_ONCE", 2)
    texts = [A, "", B, C, A]
    wanted = lmp.embed(start, iter(texts))
    (tmp_path / "a.txt").write_text("\n".join(texts) + "\n")
    save(tmp_path / "a.csv", [{"id": n, "text": text} for n, text in enumerate(texts)])
    for name in ("a.txt", "a.csv"):
        run("embed", start, "--input", tmp_path / name, "--out", out := tmp_path / f"{name}.npy")
        np.testing.assert_allclose(np.load(out), wanted, atol=1e-6)
    np.testing.assert_allclose(
        json.loads(run("embed", start, *texts, "--json").stdout), wanted, atol=1e-6
    )
    assert "already exists" in run("embed", start, A, "--out", out, status=2).stderr


def test_a_column_of_words_asks_whether_its_first_is_a_header(start, tmp_path):
    (path := tmp_path / "words.csv").write_text("plum\npear\nfig\n")
    assert "--field plum" in run("embed", start, "--input", path, status=2).stderr
    assert len(run("embed", start, "--input", path, "--field=plum").stdout.splitlines()) == 2
