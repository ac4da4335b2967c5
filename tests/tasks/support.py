"""A little data for every task, and a table of every task with every model."""

import json
import random

from tests.support import flags, prose, run

NUMBERS = dict(
    zip(
        ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht"],
        ["one", "two", "three", "four", "five", "six", "seven", "eight"],
        strict=True,
    )
)
PEOPLE, PLACES = ["Ada", "Bo Lin", "Zoë"], ["Oslo", "New York", "Lima"]
SMALL = {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 330, "model.context": 32}
CASES = {
    **{kind: {"model.kind": kind} for kind in ("elman", "gru", "lstm-1997", "lstm-2000")},
    "lstm": {"model.kind": "lstm", "model.residual": True, "model.tied": False},
    "sampled": SMALL
    | {"train.candidates": 32, "train.start_from_counts": True, "optim.sparse_tables": True},
    "lstm-2002": {"model.kind": "lstm-2002", "model.cells": 4},
    **{task: SMALL | {"task.kind": task} for task in ("bert", "classify", "tag", "translate")},
    "chat": SMALL | {"task.kind": "chat", "model.context": 64},
    "electra": SMALL | {"task.kind": "electra", "model.generator_ratio": 0.5},
    "span": SMALL | {"task.kind": "span", "task.doc_stride": 8},
    "gnmt": SMALL | {"task.kind": "translate", "model.kind": "gnmt", "model.layers": 3},
}
FILES = {
    "chat": ["talks.jsonl", "prose.txt"],
    "classify": ["texts.csv"],
    "tag": ["sentences.conll"],
    "span": ["questions.json"],
    "translate": ["pairs.de", "pairs.en"],
}


def pairs(count, seed=0):
    draw = random.Random(seed)
    sources = [draw.sample(list(NUMBERS), draw.randint(1, 5)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(NUMBERS.get, words))) for words in sources]


def write_pairs(folder, found, stem="pairs"):
    paths = [folder / f"{stem}.{language}" for language in ("de", "en")]
    for path, lines in zip(paths, zip(*found, strict=True), strict=True):
        path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return paths


def write_all(folder):
    draw = random.Random(0).choice
    (folder / "prose.txt").write_text(prose(300), encoding="utf-8")
    write_pairs(folder, pairs(400))
    talks = [{"prompt": german, "completion": english} for german, english in pairs(200)]
    (folder / "talks.jsonl").write_text("\n".join(map(json.dumps, talks)))
    texts = [prose(1 + n % 2, n).strip().replace("\n", " ") for n in range(600)]
    rows = [f'"{text}",{"loud" if "!" in text else "calm"}\n' for text in texts]
    (folder / "texts.csv").write_text("text,label\n" + "".join(rows), encoding="utf-8")

    sentences, articles = [], []
    for number in range(80):
        who, where, filler = draw(PEOPLE), draw(PLACES), draw(["left", "never saw", "went to"])
        parts = (who, "PER"), (filler, None), (where, "LOC")
        sentences.append(
            "".join(
                f"{word} {'BI'[bool(n)]}-{kind}\n" if kind else f"{word} O\n"
                for text, kind in parts
                for n, word in enumerate(text.split())
            )
        )
        passage = "It rained. " * (number % 4) + f"{who} {filler} {where}."
        asked = [
            {"question": question, "answers": [{"text": text, "answer_start": passage.index(text)}]}
            for question, text in (("Who?", who), ("Where?", where))
        ]
        articles.append({"title": str(number), "paragraphs": [{"context": passage, "qas": asked}]})
    (folder / "sentences.conll").write_text("\n".join(sentences), encoding="utf-8")
    (folder / "questions.json").write_text(json.dumps({"data": articles}))


def data_of(folder, case):
    return [folder / name for name in FILES.get(CASES[case].get("task.kind"), ["prose.txt"])]


def train_case(folder, case, name, settings=None, *more, command=("train",), status=0):
    given = flags(CASES[case] | (settings or {}))
    return run(*command, *data_of(folder, case), "--name", name, *given, *more, status=status)
