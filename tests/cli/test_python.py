import inspect
import re
from pathlib import Path
from unittest import mock

import datasets
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from nbclient import NotebookClient

import lmp
from tests.support import TINY, folder, snapshot, train, values, weight_bytes


def test_the_example_in_the_docs_runs(text, exp, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in page for name in lmp.__all__)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_texts").mkdir()
    (tmp_path / "my_texts" / "a.txt").write_bytes(text.read_bytes())
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(example.replace('{"train.steps": 200}', repr(TINY)), names := {})
    assert names["scores"]["step"] == names["model"].step == 6
    assert names["results"][0]["prompt"] == "Once upon a time"
    assert (tmp_path / "first.gguf").read_bytes().startswith(b"GGUF")


def test_every_public_name_is_documented():
    assert all(inspect.getdoc(getattr(lmp, name)) for name in lmp.__all__)


def test_a_name_serves_as_a_model_and_numpy_numbers_as_numbers(trained, tmp_path):
    model = lmp.load(trained, checkpoint=np.int64(60))
    assert re.search(r"'trained' at step 60: causal transformer, [\d.]+k parameters", repr(model))
    plain = lmp.generate(lmp.load(trained), ["A", "The"], max_tokens=5, seed=3, temperature=0.5)
    numpys = {"max_tokens": np.int32(5), "seed": np.int64(3), "temperature": np.float32(0.5)}
    assert lmp.generate(trained, pd.Series(["A", "The"]), **numpys) == plain
    assert lmp.score(trained, text="The cat")["step"] == 120
    assert lmp.export(model, tmp_path / "out", format="gguf")["source"] == "trained:60"
    curve = pd.DataFrame(lmp.metrics(model))["valid/loss"].dropna()
    assert curve.tolist() == values(trained, "valid/loss")
    assert pd.DataFrame(lmp.runs("train*")).set_index("name").loc[trained, "step"] == 120


def test_a_model_gives_its_logits_its_module_and_its_tokens(trained):
    model, tokenizer, text = lmp.load(trained), lmp.Tokenizer(trained), "The café"
    assert tokenizer.tokens("café ñ") == [*"café ", "\\xc3", "\\xb1"]
    ids = tokenizer.encode(text)
    assert tokenizer.decode(np.array(ids)) == text
    loss = F.cross_entropy(model.logits(text)[:-1], torch.tensor(ids))
    assert float(loss) == pytest.approx(lmp.score(model, text=text)["loss"], rel=1e-5)
    seen = []
    model.module.blocks[0].register_forward_hook(lambda *call: seen.append(call[-1].shape))
    assert model.logits(ids).shape == (len(ids), tokenizer.vocab_size)
    assert seen == [(1, len(ids), 32)]


def test_a_dataset_trains_as_the_same_rows_in_a_file_do(text, exp, tmp_path):
    rows = datasets.Dataset.from_dict({"text": text.read_text(encoding="utf-8").split("\n")})
    rows = rows.select(range(99, 0, -1))
    rows.to_json(path := tmp_path / "rows.jsonl")
    lmp.train(rows, name="rows", settings=TINY | {"train.steps": np.int64(6)})
    train(path, "file")
    assert weight_bytes("rows") == weight_bytes("file")
    assert lmp.score("rows", rows) == lmp.score("file", path)

    def messages(name):
        lines = (folder(name) / "logs" / "rank-0.log").read_text().splitlines()
        return [re.sub(r"^[\d :,-]+", "", line) for line in lines]

    assert messages("rows") == messages("file")
    assert "validation loss" in messages("rows")[-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lmp.generate(5), "generate() cannot take that `model`"),
        (lambda: lmp.generate("trained", ["a", None]), "`prompts`"),
        (lambda: lmp.generate("trained", max_tokens=2.5), "`max_tokens`: Input should be a valid"),
        (lambda: lmp.generate("trained", tokens=2), "`tokens`: Unexpected keyword"),
        (lambda: lmp.train(pd.DataFrame({"text": ["a"]})), "train() cannot take that `data`"),
        (lambda: lmp.train(datasets.DatasetDict()), "one of its splits"),
        (lambda: lmp.train("a", settings=["train.steps=1"]), "`settings`"),
        (lambda: lmp.train("a", settings={1: 2}), "`settings`"),
        (lambda: lmp.train("a", on_log=3), "`on_log`: Input should be callable"),
        (lambda: lmp.train("a", tracker="neptune"), "wandb or mlflow"),
        (lambda: lmp.Tokenizer("trained").decode([-1]), "-1 is not one"),
        (lambda: lmp.load("trained").logits("a" * 99), "1 to 32 tokens"),
        (lambda: lmp.score("trained", carry=True), "carry has no effect"),
    ],
)
def test_a_wrong_argument_is_named(trained, call, message):
    with pytest.raises(lmp.LmpError, match=re.escape(message)):
        call()


def test_a_run_is_replaced_only_on_purpose_and_only_by_a_valid_one(text, exp):
    other = TINY | {"tokenizer.kind": "whitespace", "train.steps": 4}
    lmp.train(text, name="run", settings=TINY)
    before = snapshot(folder("run"))
    for settings, replace, message in (
        (other, False, "--replace"),
        (other | {"schedule.warmup_steps": 9}, True, "warmup"),
        ({"train.init_from": "run:best"}, True, "starts from"),
    ):
        with pytest.raises(lmp.LmpError, match=message):
            lmp.train(text, name="run", settings=settings, replace=replace)
    assert snapshot(folder("run")) == before
    lmp.train(text, name="run", settings=other, replace=True)
    lmp.train(text, name="fresh", settings=other, replace=True)
    assert weight_bytes("run") == weight_bytes("fresh")
    assert values("run", "train/loss") == values("fresh", "train/loss")


def test_the_example_notebook_runs_in_a_real_kernel(exp, tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.setenv("PYTHONPATH", str(root))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(root / "examples" / "lstm_or_transformer.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    pages = [own.get("text/html", "") for own in shown]
    printed = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"Training .* left, step", printed)
    assert any("<table" in page and "lstm" in page for page in pages)
    assert any("image/png" in own for own in shown)
    assert "validation loss" in printed
    notices = [output["text"] for output in outputs if output.get("name") == "stderr"]
    assert all("of validation text" in notice for notice in notices)


def test_a_callback_or_a_path_that_is_iterable_is_left_as_it_is(trained, tmpdir):
    [result] = lmp.generate(trained, "A", max_tokens=4, on_text=(listener := mock.MagicMock()))
    assert "".join(call.args[1] for call in listener.call_args_list) == result["text"]
    lmp.export(trained, tmpdir / "out", format="gguf")
    assert (tmpdir / "out").exists()


def test_text_in_place_of_a_path_is_not_echoed(exp):
    for data in ("To be,\nor not" * 999, ["To be", "or\nnot"]):
        with pytest.raises(lmp.LmpError, match="looks like the text itself"):
            lmp.train(data, name="run")
