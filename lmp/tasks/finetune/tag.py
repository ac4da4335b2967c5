"""Tag each word of a sentence: as part of an entity, or with a class such as a part of speech."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from statistics import fmean
from typing import Any, Self

from lmp.data.encoder_inputs import EncoderInput, frame, special_tokens_of
from lmp.data.readers.files import FileSource
from lmp.data.readers.source import ReadStats
from lmp.data.tokenizers.base import Tokenizer
from lmp.data.words import is_unspaced
from lmp.settings import Settings
from lmp.tasks.base import share
from lmp.tasks.finetune import TagSettings
from lmp.tasks.finetune.data import Item, LabelledDataset
from lmp.tasks.finetune.tag_files import OUTSIDE, read_sentences
from lmp.tasks.finetune.task import FineTuningTask, Prediction, Scored

_BIO = re.compile(r"O|[BI](-.+)?")
_SHOWN_WORDS = 30


@dataclass(eq=False)
class Sentence(Item):
    words: list[str]
    tags: list[str]
    """The tags of entities are in BIO form, whatever the file's scheme."""
    place: str = ""
    is_spaced: bool = True
    """If false, the words are the characters of a prompt that was written without spaces."""

    @classmethod
    def read(
        cls, source: FileSource, task: TagSettings, stats: ReadStats, scored: bool
    ) -> Iterator[Self]:
        return (cls(*found) for found in read_sentences(source, task.scheme, stats))

    @classmethod
    def from_prompt(cls, prompt: str) -> Self:
        """Split at spaces, and split Chinese and the like by character unless it has been split."""
        words = prompt.split()
        is_split = any(is_unspaced(a[-1]) and is_unspaced(b[0]) for a, b in pairwise(words))
        if not is_split:
            words = "".join(f" {c} " if is_unspaced(c) else c for c in prompt).split()
        return cls(words, [OUTSIDE] * len(words), is_spaced=is_split)

    @classmethod
    def implied(cls, items: Sequence[Self]) -> dict[str, Any]:
        tags = {tag for item in items for tag in item.tags}
        if not all(map(_BIO.fullmatch, tags)):
            return {"labels": sorted(tags)}
        types = sorted({tag[1:] for tag in tags - {OUTSIDE}})
        return {"labels": [OUTSIDE, *(part + name for name in types for part in "BI")]}

    def texts(self) -> tuple[str, ...]:
        return (" ".join(self.words),)

    def content(self) -> Any:
        return self.words, self.tags

    def labels(self) -> Sequence[str]:
        return self.tags

    def shown(self) -> str:
        pairs = [f"{word}/{tag}" for word, tag in zip(self.words, self.tags, strict=True)]
        return " ".join(pairs[:_SHOWN_WORDS]) + " …" * (len(pairs) > _SHOWN_WORDS)

    def phrase(self, first: int, last: int) -> str:
        """Join the words from `first` to `last` as the prompt had them."""
        words = self.words[first : last + 1]
        runs = groupby(words, key=lambda word: not self.is_spaced and is_unspaced(word[0]))
        return "".join(("" if unspaced else " ").join(run) for unspaced, run in runs)

    def sequences(self, tokenizer: Tokenizer, settings: Settings) -> list[EncoderInput]:
        """Return enough sequences to hold every word. Each word is tagged at its first token."""
        room, sequences = settings.model.context - 2, list[EncoderInput]()
        ids, positions, pad = list[int](), list[int](), special_tokens_of(tokenizer).pad

        def finish() -> EncoderInput:
            sequence = frame(tokenizer, ids)
            sequence.positions = positions
            return sequence

        for number, word in enumerate(self.words):
            # BERT's own tokenizer drops some characters, but every word needs a token.
            tokens = tokenizer.encode(" " * bool(number) + word)[:room] or [pad]
            if len(ids) + len(tokens) > room:
                sequences.append(finish())
                ids, positions = [], []
            positions.append(1 + len(ids))
            ids += tokens
        return [*sequences, finish()]


class Sentences(LabelledDataset):
    item = Sentence


class TagTask(FineTuningTask):
    item = Sentence

    def compare(self, predictions: Mapping[Sentence, Prediction]) -> dict[str, float]:
        found = [prediction["tags"] for prediction in predictions.values()]
        wanted = [sentence.tags for sentence in predictions]
        pairs = zip(chain(*found), chain(*wanted), strict=True)
        return tagging(found, wanted) | {"accuracy": fmean(said == true for said, true in pairs)}

    def predict(self, sentence: Sentence, scored: Scored) -> Prediction:
        ids = [int(logits[at].argmax()) for sequence, logits in scored for at in sequence.positions]
        found, words = [self.labels[number] for number in ids], sentence.words
        return {
            "text": " ".join(f"{word}/{tag}" for word, tag in zip(words, found, strict=True)),
            "ids": ids,
            "tags": found,
            "entities": [
                {"type": kind, "text": sentence.phrase(first, last)}
                for kind, first, last in entities(found)
            ],
        }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last word. As in CoNLL, a stray I-X opens one.

    A word whose tag is not in BIO form, such as a part of speech, is an entity by itself.
    """
    found: list[tuple[str, int, int]] = []
    for position, tag in enumerate(tags):
        kind, first, last = found[-1] if found else ("", 0, 0)
        if tag == (f"I-{kind}" if kind else "I") and found and last == position - 1:
            found[-1] = kind, first, position
        elif tag != OUTSIDE:
            found.append((tag[2:] if _BIO.fullmatch(tag) else tag, position, position))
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
