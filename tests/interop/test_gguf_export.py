import sys
import unicodedata

import gguf
import numpy as np
import pytest

import lmp
from tests.interop.support import (
    AWKWARD,
    LLAMA3_ROPE,
    byte_level_tokenizer,
    edit_json,
    llama2_tokenizer,
    llama_cpp_greedy,
    llama_cpp_ids,
    publish,
    qwen_tokenizer,
)
from tests.support import prose, run, train, weights


def export(name, out, *more, status=0):
    return run("export", name, "--format=gguf", "--out", out, *more, status=status)


def test_llama_cpp_gives_the_same_ids_and_greedy_text(shaped, tmp_path):
    export(shaped, file := tmp_path / "model.gguf")
    model, text = lmp.load(shaped), "".join(AWKWARD) + prose(50, seed=1)
    assert llama_cpp_ids(file, text) == [2, *model.encode(text)]
    [own] = lmp.generate(model, "The cat", temperature=0, max_tokens=32)
    assert len(own["ids"]) == 32
    assert llama_cpp_greedy(file, "The cat", 32) == own["ids"]


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, llama2_tokenizer, qwen_tokenizer])
def test_an_imported_tokenizer_gives_the_same_ids(tmp_path, make_tokenizer):
    publish(tmp_path / "hf", "llama", tokenizer := make_tokenizer(), spare_rows=3)
    export(tmp_path / "hf", file := tmp_path / "model.gguf")
    text = unicodedata.normalize("NFC", prose(50, seed=1) + "".join(AWKWARD))
    assert llama_cpp_ids(file, text) == tokenizer.encode(text, split_special_tokens=True)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"rope_parameters": LLAMA3_ROPE}), ("qwen2", {"head_dim": 8})]
)
def test_scaled_positions_and_biases_reach_both_formats(tmp_path, family, options):
    publish(folder := tmp_path / "hf", family, qwen_tokenizer(), **options)
    assert lmp.export(folder, tmp_path / "again", format="hf")["logit_difference"] < 1e-4
    export(folder, file := tmp_path / "model.gguf")
    [own] = lmp.generate(lmp.load(folder), prompt := prose(2).strip(), temperature=0, max_tokens=16)
    assert llama_cpp_greedy(file, prompt, 16) == own["ids"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_matrices_are_stored_in_the_type_asked_for(trained, tmp_path, dtype, tolerance):
    export(trained, file := tmp_path / "model.gguf", "--dtype", dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    stored, own = tensors["blk.1.ffn_down.weight"], weights(trained)["blocks.1.ffn_out"].numpy()
    assert stored.tensor_type.name == dtype.upper()
    error = gguf.dequantize(stored.data, stored.tensor_type) - own
    assert np.abs(error).max() <= tolerance * np.abs(own).max()
    [expected] = lmp.generate(lmp.load(trained), "The cat fol", temperature=0, max_tokens=4)
    assert llama_cpp_greedy(file, "The cat fol", 4) == expected["ids"]


def test_rows_that_do_not_fill_blocks_stay_16_bit(text, exp, tmp_path):
    train(text, "run", {"model.width": 48, "train.steps": 1})
    export("run", file := tmp_path / "model.gguf", "--dtype=q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("F16", "Q8_0")


def test_a_normalising_tokenizer_is_refused(text, exp, tmp_path):
    train(text, "run", {"tokenizer.lowercase": True, "train.steps": 1})
    assert "does not lower-case" in export("run", tmp_path / "model.gguf", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["exp"]


def test_a_tokenizer_that_cuts_no_words_is_refused(tmp_path):
    publish(folder := tmp_path / "hf", "llama", byte_level_tokenizer())
    uncut = {"add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "ByteLevel", **uncut})
    assert "cut text into words" in export(folder, tmp_path / "model.gguf", status=2).stderr


def test_a_missing_package_is_named_with_its_command(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in export(trained, tmp_path / "model.gguf", status=2).stderr
