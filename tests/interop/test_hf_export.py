import json
import logging
import sys
import warnings
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, safe_open

import lmp
from lmp.data.corpus import Corpus
from lmp.data.tokenizers import train_tokenizer
from lmp.interop import tokenizer_json
from lmp.interop.decoder import DecoderFormat
from lmp.settings import DataSettings, TokenizerSettings
from tests.interop.support import AWKWARD, WITH_SPACE_MARK, logits, random_ids
from tests.support import run, run_json, snapshot, train, values


def export(name, out, *more, status=0):
    return run("export", name, "--format=hf", "--out", out, *more, status=status)


def test_transformers_computes_the_same_without_a_warning(shaped, tmp_path):
    assert run_json("export", shaped, "--format=hf", "--out", tmp_path)["logit_difference"] < 1e-4
    ours = lmp.load(shaped)
    with warnings.catch_warnings(), mock.patch.object(logging.Logger, "_log") as logged:
        warnings.simplefilter("error")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        pipeline = transformers.pipeline("text-generation", str(tmp_path))
    assert not logged.call_args_list
    for text in AWKWARD + WITH_SPACE_MARK:
        ids = tokenizer.encode(text, verbose=False)
        assert ids == [2, *ours.encode(text)]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
    ids = random_ids(len(tokenizer), 64)
    assert (model(ids).logits - logits(shaped, ids)).abs().max() < 1e-4
    assert model.generation_config.suppress_tokens == [0, 1, 3, 4]
    [theirs] = pipeline("The cat", do_sample=False, max_new_tokens=32)
    [own] = lmp.generate(ours, "The cat", temperature=0, max_tokens=32)
    assert theirs["generated_text"] == "The cat" + own["text"]


@pytest.mark.parametrize(
    ("language", "settings"),
    [("zh", {}), ("ru", {}), ("ru", {"lowercase": True, "nfkc": True}), ("zh", {"kind": "char"})],
)
def test_the_ids_are_the_same_on_real_text(corpora, tmp_path, language, settings):
    whole = (corpora / "multilingual" / f"{language}.txt").read_text(encoding="utf-8")
    (tmp_path / "start.txt").write_text(whole[:40_000], encoding="utf-8")
    corpus = Corpus([str(tmp_path / "start.txt")], DataSettings())
    ours = train_tokenizer([corpus], TokenizerSettings(vocab_size=2000, **settings))
    theirs = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json.describe(ours)))
    theirs.encode_special_tokens = True
    for text in [whole[20_000:120_000], *AWKWARD, *WITH_SPACE_MARK]:
        assert theirs.encode(text).ids == ours.encode_prompt(text)


def test_an_export_can_be_imported_again(shaped, tmp_path, text):
    export(shaped, tmp_path / "out")
    scores = [run_json("eval", source, text) for source in (shaped, tmp_path / "out")]
    assert scores[1] == scores[0] | {"step": 0}


def test_the_card_has_the_scores_of_the_checkpoint_and_no_local_path(trained, tmp_path, text):
    export(trained, tmp_path / "out", "--checkpoint=60")
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert f"| Bits per byte | {values(trained, 'valid/bits_per_byte')[0]:.4f} |" in card
    assert "    width = 32" in card
    size = json.loads((tmp_path / "out" / "config.json").read_bytes())["vocab_size"]
    assert f"    vocab_size = {size}\n" in card
    assert text.name in card
    assert str(text.parent) not in card


def test_the_card_keeps_names_as_text(text, exp, tmp_path):
    from markdown_it import MarkdownIt

    name = "<img src=x> *a* [b](c) `{d}`"
    copy = tmp_path / "```\n<script>.txt"
    copy.write_bytes(text.read_bytes())
    train(copy, name, {"train.steps": 1})
    export(name, tmp_path / "out")
    page = MarkdownIt().render((tmp_path / "out" / "README.md").read_text(encoding="utf-8"))
    assert "<h1>&lt;img src=x&gt; *a* [b](c) `{d}`</h1>" in page
    assert "<script" not in page


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tokenizer.kind": "unigram"}, "unigram tokenizer cannot be exported"),
        ({"tokenizer.kind": "whitespace"}, "whitespace tokenizer cannot be exported"),
        ({"model.qk_norm": False, "model.heads": 3, "model.head_width": 8}, "divide model.width"),
    ],
)
def test_what_the_format_cannot_express_is_refused(text, exp, tmp_path, settings, reason):
    train(text, "run", settings | {"train.steps": 1})
    assert reason in export("run", tmp_path / "out", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["exp"]


@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_nothing_is_overwritten(trained, tmp_path, kind):
    (tmp_path / "mine.txt").write_text("precious")
    before = snapshot(tmp_path)
    for out in (tmp_path, tmp_path / "mine.txt"):
        assert "exists" in run("export", trained, "--format", kind, "--out", out, status=2).stderr
    assert snapshot(tmp_path) == before


def test_a_place_that_would_be_of_no_use_is_refused(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "exists" in export(trained, tmp_path, status=2).stderr
    assert "not UTF-8" in export(trained, "caf\udce9", status=2).stderr
    assert not any(tmp_path.iterdir())


def test_an_export_that_fails_its_check_is_not_kept(trained, tmp_path, monkeypatch):
    honest = DecoderFormat.config
    monkeypatch.setattr(DecoderFormat, "config", lambda *a: honest(*a) | {"rope_theta": 99.0})
    assert "logits that differ" in export(trained, tmp_path / "out", status=1).stderr
    assert not any(tmp_path.iterdir())


def test_without_transformers_the_export_is_written_unchecked(trained, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert "pip install transformers" in export(trained, tmp_path).stderr
    ids = random_ids(200, 32)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model(ids).logits, logits(trained, ids), rtol=0, atol=1e-4)


def test_bf16_holds_the_rounded_weights(trained, tmp_path):
    for dtype in ("f32", "bf16"):
        export(trained, tmp_path / dtype, "--dtype", dtype)
        with safe_open(tmp_path / dtype / "model.safetensors", "pt") as file:
            assert file.metadata() == {"format": "pt"}
    full, half = (load_file(tmp_path / dtype / "model.safetensors") for dtype in ("f32", "bf16"))
    torch.testing.assert_close(half, {k: v.bfloat16() for k, v in full.items()}, rtol=0, atol=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")
    assert model.dtype == torch.bfloat16


def test_an_old_transformers_skips_the_check(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("lmp.interop.export.version", lambda _: "4.46.3")
    assert "needs transformers 5 and not 4.46.3" in export(trained, tmp_path).stderr
