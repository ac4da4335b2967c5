"""Tag the entities in a sentence, word by word. The data is CoNLL files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from lmp.data.encoder_inputs import EncoderInput, frame, special_tokens_of
from lmp.data.readers.decoding import file_lines
from lmp.data.readers.listing import File, Listing, is_table
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import Settings
from lmp.tasks.base import share
from lmp.tasks.finetune import TagSettings
from lmp.tasks.finetune.data import Item, LabelledDataset
from lmp.tasks.finetune.task import FineTuned, FineTuningTask, LabelFormat, Prediction, Scored

OUTSIDE = "O"
_TAG = re.compile(r"O|[BIESLU]-\S+")
_AS_BIO = {"E": "I", "L": "I", "S": "B", "U": "B"}
# This is a line's number and its columns.
Line = tuple[int, list[str]]


@dataclass(eq=False)
class Sentence(Item):
    words: list[str]
    tags: list[str]
    """The tags are in BIO form, whatever the file's scheme."""
    file: str = ""
    lines: Sequence[int] = ()

    @classmethod
    def open(
        cls, spec: str, settings: Settings[TagSettings], stats: ReadStats
    ) -> tuple[str, Iterator[Self]]:
        if spec.startswith(("hf:", "builtin:")):
            raise InputError(f"--task tag reads CoNLL files, not {spec}. Save it in that form.")
        listing = Listing(spec)

        def read() -> Iterator[Self]:
            for file in listing.files:
                lines = _lines(file, settings.data.encoding, stats)
                for filled, found in groupby(lines, key=lambda line: bool(line[1])):
                    if filled:
                        own = list(found)
                        tags = _tags(own, settings.task.scheme, file.name)
                        words = [columns[0] for _, columns in own]
                        yield cls(words, tags, file.name, [number for number, _ in own])

        return listing.spec, read()

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        words = prompt.split()
        return cls(words, [OUTSIDE] * len(words))

    @classmethod
    def implied(cls, items: Sequence[Self]) -> dict[str, Any]:
        types = sorted({tag[2:] for item in items for tag in item.tags if tag != OUTSIDE})
        return {"labels": [OUTSIDE, *(f"{part}-{name}" for name in types for part in "BI")]}

    def texts(self) -> tuple[str, ...]:
        return (" ".join(self.words),)

    def content(self) -> Any:
        return self.words, self.tags

    def labels(self) -> Iterator[tuple[str, str]]:
        return (
            (f"{self.file}, line {n}", tag) for n, tag in zip(self.lines, self.tags, strict=True)
        )

    def sequences(self, tokenizer: Tokenizer, settings: Settings) -> list[EncoderInput]:
        """Return enough sequences to hold every word. Each word is tagged at its first token."""
        room, sequences = settings.model.context - 2, list[EncoderInput]()
        ids, positions, done, pad = list[int](), list[int](), 0, special_tokens_of(tokenizer).pad

        def finish() -> EncoderInput:
            sequence = frame(tokenizer, ids)
            sequence.positions, sequence.targets = positions, self.tags[done:][: len(positions)]
            return sequence

        for number, word in enumerate(self.words):
            # BERT's own tokenizer drops some characters, but every word needs a token.
            tokens = tokenizer.encode(" " * bool(number) + word)[:room] or [pad]
            if len(ids) + len(tokens) > room:
                sequences.append(finish())
                ids, positions, done = [], [], number
            positions.append(1 + len(ids))
            ids += tokens
        return [*sequences, finish()]


def _lines(file: File, encoding: str | None, stats: ReadStats) -> Iterator[Line]:
    """Yield the lines that are not comments. Sentence and document breaks have no columns."""
    if is_table(file.format) and file.format != "tsv":
        raise InputError(
            f"{file.name} is not a CoNLL file. Give a word and its tag on each line, and a blank "
            "line after each sentence."
        )
    in_sentence = False
    for number, line in enumerate(file_lines(file, encoding, stats), 1):
        columns = re.split("\t+" if "\t" in line.strip(" \t") else " +", line.strip(" \t"))
        columns = [column.strip(" ") for column in columns]
        if not line.strip() or columns[0] == "-DOCSTART-":
            in_sentence = False
            yield number, []
        elif in_sentence or not _is_comment(line, columns):
            in_sentence = True
            yield number, columns


def _is_comment(line: str, columns: list[str]) -> bool:
    """Return whether a line is a comment. A hashtag is a word, and so is a lone # with a tag."""
    return line.startswith("# ") and ("=" in line or not _TAG.fullmatch(columns[-1]))


def _tags(lines: list[Line], scheme: str, name: str) -> list[str]:
    tags, inside = [], None
    for number, columns in lines:
        tag, place = columns[-1], f"{name}, line {number}"
        if len(columns) < 2 or not _TAG.fullmatch(tag):
            raise InputError(
                f'{place} is not a word and a tag: it ends in "{tag}". Each line needs a word '
                "first, and O, B-TYPE or I-TYPE last."
            )
        part, kind = tag[0], tag[2:]
        if part in _AS_BIO and scheme != "bioes":
            raise InputError(f'{place} has "{tag}". Read such tags with --set task.scheme=bioes.')
        if _AS_BIO.get(part, part) == "I" and inside != kind:
            if scheme != "iob1":
                raise InputError(
                    f'{place}: "{tag}" continues no entity of its type. Make it "B-{kind}", or if '
                    "this file always begins entities so, use --set task.scheme=iob1."
                )
            part = "B"
        tags.append(_AS_BIO.get(part, part) + tag[1:])
        inside = kind if part in "BI" else None
    return tags


class Sentences(LabelledDataset):
    item = Sentence


class TagTask(FineTuningTask):
    item = Sentence

    def compare(self, predictions: Mapping[Sentence, Prediction]) -> dict[str, float]:
        found = [prediction["tags"] for prediction in predictions.values()]
        return tagging(found, [sentence.tags for sentence in predictions])

    def predict(self, sentence: Sentence, scored: Scored) -> Prediction:
        ids = [int(logits[at].argmax()) for sequence, logits in scored for at in sequence.positions]
        found, words = [self.labels[number] for number in ids], sentence.words
        return {
            "text": " ".join(f"{word}/{tag}" for word, tag in zip(words, found, strict=True)),
            "ids": ids,
            "tags": found,
            "entities": [
                {"type": kind, "text": " ".join(words[first : last + 1])}
                for kind, first, last in entities(found)
            ],
        }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last word. As in CoNLL, a stray I-X opens one."""
    found: list[tuple[str, int, int]] = []
    for position, tag in enumerate(tags):
        kind, first, last = found[-1] if found else ("", 0, 0)
        if tag == f"I-{kind}" and last == position - 1:
            found[-1] = kind, first, position
        elif tag != "O":
            found.append((tag[2:], position, position))
    return found


def tagging(found: Sequence[Sequence[str]], wanted: Sequence[Sequence[str]]) -> dict[str, float]:
    said, true = (
        {(number, entity) for number, tags in enumerate(side) for entity in entities(tags)}
        for side in (found, wanted)
    )
    right = len(said & true)
    return {
        "f1": share(2 * right, len(said) + len(true)),
        "precision": share(right, len(said)),
        "recall": share(right, len(true)),
    }


class TaggerFormat(LabelFormat):
    network, head_class = FineTuned, "TokenClassification"
    pipeline, purpose = "token-classification", "finds entities"

    @classmethod
    def claims(cls, config: dict[str, Any]) -> int:
        tags = cls.published_labels(config)
        bio = all(tag == OUTSIDE or tag.startswith(("B-", "I-")) for tag in tags)
        return super().claims(config) * bio
