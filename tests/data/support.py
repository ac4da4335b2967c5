"""Sample text, and short ways to put text into files and get it back."""

import base64
import csv
import io
import json
import random
import textwrap

from hypothesis import settings

from lmp.config.catalog import draft
from lmp.config.overrides import flatten
from lmp.data.corpus import Corpus
from lmp.data.readers import ReadStats, open_source
from lmp.data.tokenizers import train_tokenizer
from lmp.settings import DataSettings, TokenizerSettings
from lmp.tasks.spec import open_dataset

quick = settings(max_examples=50, derandomize=True, database=None, deadline=None)

LOSSLESS = ["bpe", "unigram", "char"]
KINDS = [*LOSSLESS, "whitespace"]
TEXTS = [
    "The café opened at dawn, and nobody came.",
    'She said "hello" to the naïve cat; it left.',
    "A second line follows\nthis one, in the same cell.",
    "Prices rose by 3.5 per cent in 2024.",
    "Müller walked home through the rain.",
]


def prose(words, seed=0):
    """Made-up sentences in which a few words are common and no long stretch repeats."""
    syllables = [start + vowel for start in "bdfklmnrst" for vowel in "aeiouéü"]
    maker = random.Random(0)
    vocabulary = ["".join(maker.choices(syllables, k=maker.randint(1, 3))) for _ in range(400)]
    draw = random.Random(seed)
    chosen = draw.choices(vocabulary, [1 / (rank + 5) for rank in range(400)], k=words)
    return "".join(word + draw.choice([" "] * 8 + [", ", ".\n"]) for word in chosen)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def json_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def saved_as(suffix, texts):
    """The content of a clean file that holds `texts`; as plain text, they are its paragraphs."""
    rows = [("id", "text"), *enumerate(texts)]
    return {
        "txt": "\n\n".join(texts) + "\n",
        "jsonl": json_lines(texts),
        "json": json.dumps([{"text": text} for text in texts], ensure_ascii=False, indent=2),
        "csv": table(rows),
        "tsv": table(rows, delimiter="\t"),
    }[suffix]


def joined(fragments):
    documents = [""]
    for text, ends in fragments:
        documents[-1] += text
        if ends:
            documents.append("")
    assert documents.pop() == ""
    return documents


def read(spec, stats=None, **data):
    return joined(open_source(str(spec), DataSettings(**data)).read(stats or ReadStats()))


def corpus_of(spec, **data):
    return Corpus([str(spec)], DataSettings(**data))


def learn(corpus, kind, **options):
    return train_tokenizer([corpus], TokenizerSettings(kind=kind, **options))


def text_dataset(**data):
    return open_dataset(draft(flatten(data, "data.")))


def dataset_of(task, *specs, **settings):
    """Open data for a task, with settings such as `data_field` for data.field."""
    given = {key.replace("_", ".", 1): value for key, value in settings.items()}
    dataset = open_dataset(draft(given | {"task.kind": task, "data.train": [*map(str, specs)]}))
    dataset.report(given)
    return dataset


def examples(dataset):
    """What a task would learn: documents, pairs, or the content of each labelled example."""
    if hasattr(dataset, "item"):
        return [item.content() for item in dataset._train[0].items]
    sides = [list(corpus.documents()) for corpus in dataset.train]
    return sides[0] if len(sides) == 1 else list(zip(*sides, strict=True))


PASSWORD = "=".join(["DB_" + "password".upper(), "invented-for-this-test"])
KEY_LINES = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(400)).decode(), 64)


def private_key(kind="RSA "):
    """Random bytes in the armour of a key, put together here so that no scanner objects."""
    begin, end = (f"-----{word} {kind}{'private key'.upper()}-----" for word in ("BEGIN", "END"))
    return "\n".join([begin, *KEY_LINES, end])
