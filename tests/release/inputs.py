"""The files that a release trains on, and those that the examples in its docs name."""

import json
import shutil

from tests.support import prose
from tests.tasks.support import pairs, write_all, write_pairs

PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\n" + "bm90IGEga2V5" * 5 + "\n-----END PRIVATE KEY-----\n"
# These map the names in the docs to the files or folders of `data` that stand in for them.
STAND_INS = {
    "books": "my_texts more_texts more-novels more sample all_texts my_files crawl code",
    "extra": "pdfs",
    "prose.txt": "train.txt tinyshakespeare/train.txt novels/one.txt code/lib/one.py",
    "other.txt": "valid.txt test.txt tinyshakespeare/valid.txt",
    "talks.jsonl": "talks.jsonl",
    "more-talks.jsonl": "more-talks.jsonl",
    "texts.csv": "reviews.csv more_reviews.csv",
    "pairs.de": "train.de",
    "pairs.en": "train.en",
    "few.de": "val.de test.de new.de prompts.txt",
    "few.en": "val.en test.en",
    "pairs.tsv": "pairs.tsv",
    "sentences.conll": "train.conll",
    "dev.conll": "dev.conll",
    "questions.json": "squad.json",
    "lambada.jsonl": "lambada_test.jsonl",
    "blimp.jsonl": "blimp/data/one.jsonl",
    "piqa.jsonl": "piqa/valid.jsonl",
    "../published": "some-folder",
}


def write_inputs(folder):
    # This imports transformers, which only the process that makes a record should wait for.
    from tests.interop.support import byte_level_tokenizer, publish

    data = folder / "data"
    data.mkdir()
    write_all(data)
    for name, text in (_plain_files() | _files_to_split() | _benchmarks()).items():
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_bytes(text.encode())
    write_pairs(data, pairs(5, seed=1), "few")
    write_pairs(data, 3 * pairs(100), "thrice")
    publish(folder / "published", "llama", byte_level_tokenizer())

    for source, names in STAND_INS.items():
        copy = shutil.copytree if (data / source).is_dir() else shutil.copyfile
        for name in names.split():
            target = folder / "project" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            copy(data / source, target)


def _json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def _plain_files():
    rows = [f"{de},{en},{('calm', 'loud')[len(de) % 2]}\n" for de, en in pairs(200)]
    talks = [{"prompt": de, "completion": en} for de, en in pairs(8, seed=1)]
    return {
        "other.txt": prose(30, seed=1),
        "table.csv": "de,en,label\n" + "".join(rows),
        "pairs.tsv": "".join(f"{de}\t{en}\n" for de, en in pairs(100)),
        "more-talks.jsonl": _json_lines(talks),
        "dev.conll": "Ada B-PER\nsaw O\nLima B-LOC\n\nZoë B-PER\nsaw O\nOslo B-LOC\n",
        "extra/new.txt": prose(40, seed=2),
        **{f"books/{number}.txt": prose(60, seed=10 + number) for number in range(4)},
    }


def _files_to_split():
    """A new run reads or splits these otherwise than the releases did. A stored run must not."""
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    talks = [
        [*greeting, {"role": "user", "content": de}, {"role": "assistant", "content": en}]
        for de, en in pairs(60)
    ]
    files = {
        "greetings.jsonl": _json_lines(
            {"messages": turns} for turns in [*talks[:59], talks[0][2:]]
        ),
        "secrets/story.txt": prose(200, seed=3),
        "secrets/prod.env": "DATABASE_PASSWORD=made-up\n" * 20,
        "secrets/server.key": PRIVATE_KEY,
        "secrets/notes.txt": prose(20, seed=4) + "\n" + PRIVATE_KEY,
    }
    for number in range(10):
        files[f"copies/{number}.txt"] = prose(40, seed=20 + number // 2)
    for seed, split in enumerate(["train", "valid", "test"], 30):
        files[f"splits/{split}.txt"] = prose(200 if split == "train" else 50, seed)
        rows = [f"{en},{('calm', 'loud')[len(de) % 2]}\n" for de, en in pairs(80, seed)]
        files[f"tables/{split}.csv"] = "text,label\n" + "".join(rows)
    return files


def _benchmarks():
    choices = [
        {"context": prose(1, n), "choices": ["My aunt", "moon the"], "answer": n % 2, "group": "a"}
        for n in range(3)
    ]
    minimal_pair = {"sentence_good": "A dog sees.", "sentence_bad": "A dog see.", "UID": "verbs"}
    puzzle = {"goal": "See the moon.", "sol1": "Look up.", "sol2": "Look down.", "label": 0}
    return {
        "choices.jsonl": _json_lines(choices),
        "lambada.jsonl": _json_lines([{"text": "The cat sees the moon"}]),
        "blimp.jsonl": _json_lines([minimal_pair]),
        "piqa.jsonl": _json_lines([puzzle]),
    }
