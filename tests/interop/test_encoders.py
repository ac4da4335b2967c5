"""Our encoders against transformers' classes, with the same weights and the same batch."""

import json

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import lmp
from lmp.interop.published import open_stored
from lmp.kernels.plain import within
from lmp.tasks.masked.bert import BertTask
from lmp.tasks.masked.electra import ElectraTask
from lmp.tasks.spec import build_model, model_spec, open_dataset
from tests.support import run, run_json
from tests.tasks.support import data_of, train_case

pytestmark = pytest.mark.usefixtures("exp")

WIDE = {
    "model.width": 64,
    "model.heads": 2,
    "train.steps": 1,
    "train.batch_size": 6,
    "task.short_ratio": 0.5,
}


def scrambled(data, case, kind, folder, settings):
    """A task, whose weights all matter and are exported to `folder`, and a batch."""
    with torch.enable_grad():
        train_case(data, case, "run", settings)
    stored = open_stored("run")
    network, generator = build_model(stored.settings, 330), torch.Generator().manual_seed(0)
    for name, value in network.named_parameters():
        value.data = ("norm.weight" in name) + torch.randn(value.shape, generator=generator) / 8
    values = network.weights()
    exported = model_spec(stored.settings).format
    exported(stored.settings, stored.tokenizer, lambda name, _: values[name]).write(folder)
    network.use_kernels()
    prepared = open_dataset(stored.settings).tokenize(stored.tokenizer)
    task = kind(stored.settings, stored.tokenizer, prepared, network)
    batch = task.collate(task.examples(0))
    assert len(batch["lengths"].unique()) > 1
    return task, batch, task.counts(task.examples(0))


def their_inputs(batch):
    labels = torch.full_like(batch["inputs"], -100).scatter(1, batch["positions"], batch["targets"])
    mask = within(batch["lengths"], labels.shape[1])
    return {
        "input_ids": batch["inputs"],
        "token_type_ids": batch["segments"],
        "attention_mask": mask,
        "labels": labels,
    }


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@torch.no_grad()
def test_bert_has_the_loss_and_logits_of_bert_for_pretraining(data, tmp_path):
    task, batch, counts = scrambled(data, "bert", BertTask, tmp_path / "hf", WIDE)
    stock = transformers.BertForPreTraining.from_pretrained(tmp_path / "hf")
    theirs = stock(**their_inputs(batch), next_sentence_label=batch["follows"])
    sums, network = task.objective(batch), task.objective.model
    assert_close(sum(sums[term] / count for term, count in counts.items()), theirs.loss)
    hidden, positions = (
        network(batch["inputs"], batch["segments"], batch["lengths"]),
        batch["positions"],
    )
    wanted = theirs.prediction_logits.take_along_dim(positions[..., None], 1)
    assert_close(network.token_logits(hidden, positions), wanted)
    assert_close(network.pair_logits(hidden), theirs.seq_relationship_logits)


@torch.no_grad()
def test_electra_has_the_losses_and_logits_of_both_stock_classes(data, tmp_path):
    task, batch, counts = scrambled(
        data, "electra", ElectraTask, tmp_path / "hf", WIDE | {"model.embedding_width": 32}
    )
    network, inputs, shown = task.objective.model, their_inputs(batch), []
    network.register_forward_pre_hook(lambda _, arguments: shown.append(arguments[0]))
    sums = task.objective.eval()(batch)

    theirs = transformers.ElectraForMaskedLM.from_pretrained(tmp_path / "hf/generator")(**inputs)
    assert_close(sums["mlm_loss"] / counts["mlm_loss"], theirs.loss)
    logits = network.mlm_logits(
        *(batch[key] for key in ("inputs", "segments", "lengths", "positions"))
    )
    assert_close(logits, theirs.logits.take_along_dim(batch["positions"][..., None], 1))

    original = inputs["labels"].where(inputs["labels"] >= 0, batch["inputs"])
    inputs |= {"input_ids": shown[0], "labels": shown[0] != original}
    theirs = transformers.ElectraForPreTraining.from_pretrained(tmp_path / "hf")(**inputs)
    assert torch.equal(sums["replaced"], inputs["labels"])
    assert_close(sums["rtd_loss"] / counts["rtd_loss"], theirs.loss)
    assert_close(
        sums["rtd_logits"][inputs["attention_mask"]], theirs.logits[inputs["attention_mask"]]
    )


@pytest.mark.parametrize(
    ("case", "settings", "stock"),
    [
        ("bert", {}, "BertForPreTraining"),
        ("bert", {"task.pairs": "none"}, "BertForMaskedLM"),
        ("classify", {}, "BertForSequenceClassification"),
        ("classify", {"model.family": "electra"}, "ElectraForSequenceClassification"),
        ("tag", {}, "BertForTokenClassification"),
        (
            "span",
            {"model.family": "electra", "model.embedding_width": 16},
            "ElectraForQuestionAnswering",
        ),
    ],
)
def test_an_export_is_the_stock_class_and_comes_back_the_same(
    data, tmp_path, case, settings, stock
):
    train_case(data, case, "run", settings)
    result = run_json("export", "run", "--format", "hf", "--out", tmp_path / "hf")
    assert result["logit_difference"] < 1e-4
    assert json.loads((tmp_path / "hf/config.json").read_text())["architectures"] == [stock]
    exec(result["usage"], {})
    prompt = "Who?\tAda left." if case == "span" else "Ada [MASK]."
    ours, back = (run_json("generate", source, prompt)[0] for source in ("run", tmp_path / "hf"))
    assert (ours["text"], ours["ids"]) == (back["text"], back["ids"])
    assert run_json("eval", tmp_path / "hf", *data_of(data, case))["loss"] > 0


def test_a_bare_published_encoder_with_word_pieces_can_only_be_fine_tuned(data, tmp_path):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 40,
    }
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "os", "##lo", "left"]
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=24, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bare")
    (tmp_path / "bare/vocab.txt").write_text("\n".join(words))
    assert "Fine-tune it" in run("generate", tmp_path / "bare", "[MASK]", status=2).stderr
    arguments = "--task", "span", "--init-from", tmp_path / "bare", "--steps", 2, "--name", "run"
    assert (
        run_json("train", data / "questions.json", *arguments)["settings"]["model"]["context"] == 24
    )
    assert lmp.load("run").encode("Ada left OSLO") == [5, 8, 6, 7]
    assert lmp.export("run", tmp_path / "out", format="hf")["logit_difference"] < 1e-4
    assert "Use --format hf" in run("export", "run", "--format=gguf", "--out=x", status=2).stderr


def test_bert_base_fills_masks_as_transformers_does():
    name, prompt = "google-bert/bert-base-uncased", "The naïve [MASK] of France is Paris."
    # Fetched here first, so that no error of ours can pass for a failed download.
    try:
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    (ours,) = lmp.generate(lmp.load(f"hf:{name}"), prompt)[0]["candidates"]
    theirs = transformers.pipeline("fill-mask", name)(prompt)
    assert [guess["id"] for guess in ours] == [guess["token"] for guess in theirs]
    wanted = pytest.approx([guess["score"] for guess in theirs], abs=1e-4)
    assert [guess["probability"] for guess in ours] == wanted
