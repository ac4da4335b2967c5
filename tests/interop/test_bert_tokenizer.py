"""A published encoder's tokenizer gives the ids that transformers gives, or is refused."""

import json

import pytest
from tokenizers import BertWordPieceTokenizer
from transformers import AutoTokenizer

from lmp.errors import InputError
from lmp.interop.bert_tokenizer import read_tokenizer
from lmp.interop.hf_files import Files

VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "goat", "café", "cafe", "##s"]
TEXT = "The goats, the Zorbling zorblings and the café"
ADDED = {"content": "zorbling", "normalized": True, "special": False}


def publish(folder, files, lowercases=None):
    (folder / "vocab.txt").write_text("\n".join(VOCAB), encoding="utf-8")
    if lowercases is not None:
        tokenizer = BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=lowercases)
        tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in ({"config": {"model_type": "bert"}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    published = Files(str(folder))
    return read_tokenizer(published, published.json("config.json"), len(VOCAB) + 1)


@pytest.mark.parametrize(
    ("files", "lowercases"),
    [
        ({"added_tokens": {"zorbling": 11}}, None),
        ({"tokenizer_config": {"added_tokens_decoder": {"11": ADDED}}}, None),
        ({"tokenizer_config": {"do_lower_case": False}}, True),
        ({"tokenizer_config": {"do_lower_case": True, "strip_accents": False}}, False),
        ({}, False),
    ],
)
def test_the_ids_are_those_of_transformers(tmp_path, files, lowercases):
    ours = publish(tmp_path, files, lowercases).encode(TEXT)
    assert ours == AutoTokenizer.from_pretrained(tmp_path).encode(TEXT, add_special_tokens=False)


def test_a_class_that_config_json_names_is_heeded(tmp_path):
    with pytest.raises(InputError, match="BertJapaneseTokenizer needs code of its own"):
        publish(tmp_path, {"config": {"tokenizer_class": "BertJapaneseTokenizer"}})
