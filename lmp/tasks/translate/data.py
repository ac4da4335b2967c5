"""Prepare pairs for translation. Each side is a corpus with one document for each pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from lmp.data.cache import Metadata, cached
from lmp.data.corpus import Corpus
from lmp.data.dataset import Dataset, quoted, set_names
from lmp.data.holdout import hold_out, key_of, numbered, without_copies
from lmp.data.sources import Sources
from lmp.data.tokenizers import Tokenizer, train_tokenizer
from lmp.data.tokenizers.two_sided import TwoSidedTokenizer
from lmp.data.tokens import TokenStream, tokenize
from lmp.data.words import is_unspaced
from lmp.errors import InputError
from lmp.settings import Draft, Settings, TokenizerSettings
from lmp.tasks.context import remedy
from lmp.tasks.translate import TranslateSettings
from lmp.tasks.translate.sources import Side, TableSide, open_side, paired

Pair = tuple[np.ndarray, np.ndarray]
"""These are the ids of a source and of its target, without control tokens."""
_COUNTED_TOKENS = 2**22
_HELD_OUT_SHARE = 0.05


@dataclass(frozen=True, eq=False)  # It is hashed by identity, as a key of the cache of tables.
class Pairs:
    sides: Sequence[TokenStream]
    numbers: np.ndarray
    """These are the indices of the pairs among the streams' documents."""
    references: Sequence[str] = ()
    """These are the original texts of the validation targets, since a tokenizer may lose text."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Pair:
        source, target = (s.ids[slice(*s.documents[self.numbers[index]])] for s in self.sides)
        return source, target

    @cached_property
    def lengths(self) -> np.ndarray:
        """The lengths are [pairs, 2], and count each side's end token."""
        return np.hstack([np.diff(side.documents[self.numbers]) for side in self.sides]) + 1


class PairText(NamedTuple):
    """These are pairs as one running text, whose two sides share a vocabulary."""

    pairs: Pairs
    vocab_size: int

    def excerpts(self) -> np.ndarray:
        """Return evenly spaced pairs. The streams themselves hold the held-out pairs too."""
        pairs, end = self.pairs, [self.pairs.sides[1].end_id]
        numbers = range(0, len(pairs), 1 + int(pairs.lengths.sum()) // _COUNTED_TOKENS)
        parts = [part for number in numbers for side in pairs[number] for part in (side, end)]
        return np.concatenate(parts).astype(np.uint32)


@dataclass(frozen=True)
class PairSets:
    train: Pairs
    valid: dict[str, Pairs]
    remarks: list[str]

    @property
    def train_tokens(self) -> int:
        return int(self.lengths[:, 1].sum())

    @property
    def valid_tokens(self) -> int:
        return sum(int(pairs.lengths[:, 1].sum()) for pairs in self.valid.values())

    @property
    def lengths(self) -> np.ndarray:
        return self.train.lengths


class PairDataset(Dataset):
    """`train` and `valid` hold a source corpus and then its target corpus, for each set."""

    settings: Settings[TranslateSettings]

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings, opener=open_side)
        data, self._columns = settings.data, {}
        # Every table is read by the first one's column names, so that none has its sides swapped.
        tables = [side for side, _ in paired(self.sources.train) if isinstance(side, TableSide)]
        if tables:
            self._columns = dict(zip(("field", "pair_field"), tables[0].columns(), strict=True))
            data = data.model_copy(update=self._columns)
            self.sources = Sources(data, open_side)
        train, valid = paired(self.sources.train), paired(self.sources.valid)

        def corpora(sides: list[tuple[Side, Side]], limited: bool) -> list[Corpus]:
            return [Corpus(side, data, limited) for side in zip(*sides, strict=True)]

        self.train = corpora(train, limited=True)
        sets = [valid] if scoring else [[sides] for sides in valid]
        self.valid = [corpus for sides in sets for corpus in corpora(sides, limited=scoring)]

    def describe(self) -> list[str]:
        corpora, lines = self.train + self.valid, []
        for source, target in zip(corpora[::2], corpora[1::2], strict=True):
            names = " → ".join(dict.fromkeys((source.label, target.label)))
            facts = [f"{target.stats.documents:,} pairs", *target.stats.remarks]
            same = source.stats.text_sha256 == target.stats.text_sha256
            lines.append(f"{names}: {'; '.join(facts + ['both sides are the same'] * same)}")
        return lines

    def example(self) -> str:
        return " → ".join(quoted(side.stats.opening) for side in (self.train or self.valid)[:2])

    def warnings(self) -> list[str]:
        suffixes = [{PurePath(spec).suffix for spec in side.specs} for side in self.train]
        is_mixed = suffixes and len(suffixes[0] & suffixes[1]) > 1 and not self._columns
        order = "Files come two by two, each source before its target. Check their order."
        return super().warnings() + ([order] if is_mixed else [])

    def fill_settings(self, draft: Draft[TranslateSettings], parent: Settings | None) -> None:
        """Fill in the columns and BLEU's settings. Text without spaces is scored by character."""
        targets = "".join(self.train[1].first_documents(200, 200))
        unspaced = sum(map(is_unspaced, targets)) > len(targets) / 2
        draft.data.fill(**self._columns)
        draft.task.fill(bleu_tokenizer="char" if unspaced else "13a")
        draft.task.fill(bleu_lowercase=draft.tokenizer.lowercase)

    def train_tokenizer(self, settings: TokenizerSettings) -> Tokenizer:
        if not settings.separate:
            return super().train_tokenizer(settings)
        one_side = settings.model_copy(update={"separate": False})
        source, target = (train_tokenizer([corpus], one_side) for corpus in self.train)
        return TwoSidedTokenizer.of(source, target)

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        source, target = self.train
        sides = tokenize(source, tokenizer.source_side), tokenize(target, tokenizer)
        return Pairs(sides, np.arange(target.stats.documents)).lengths.max(1)

    def tokenize(self, tokenizer: Tokenizer) -> PairSets:
        def encode(source: Corpus, target: Corpus) -> Pairs:
            sides = tokenize(source, tokenizer.source_side), tokenize(target, tokenizer)
            return Pairs(sides, np.arange(target.stats.documents))

        sources, targets = self.valid[::2], self.valid[1::2]
        valid = {
            name: replace(encode(source, target), references=list(target.documents()))
            for name, source, target in zip(set_names(targets), sources, targets, strict=True)
        }
        if not self.train:
            return PairSets(Pairs((), np.arange(0)), valid, [])
        train = encode(*self.train)
        copies: list[str] = []
        label = self.train[0].label
        keys = _keys(self.train[0]) if self.settings.data.keep_apart else None
        if not valid:
            groups = train.numbers if keys is None else numbered(keys.tolist())
            kept, held, copies = hold_out(groups, keys, _HELD_OUT_SHARE, label, "pair")
            references = _documents_at(self.train[1], held)
            valid = {set_names(self.train)[0]: Pairs(train.sides, held, references)}
            train = Pairs(train.sides, kept)
        elif keys is not None:
            kept, _, copies = without_copies(keys, [_keys(source) for source in sources], label)
            train = Pairs(train.sides, kept)
        train, remarks = self._within_limits(train)
        return PairSets(train, valid, copies + remarks)

    def _within_limits(self, pairs: Pairs) -> tuple[Pairs, list[str]]:
        least, context = self.settings.task.min_length, self.settings.model.context
        long = (pairs.lengths > context).any(1)
        short = (pairs.lengths <= least).any(1) & ~long
        advice = remedy(pairs.lengths.max(initial=0), self.settings)
        reasons = {
            f"longer than model.context ({context:,} tokens). {advice}": long.sum(),
            f"shorter than task.min_length ({least}).": short.sum(),
        }
        remarks = [
            f"Dropped {count:,} of {len(pairs):,} pairs, which have a side {reason}"
            for reason, count in reasons.items()
            if count
        ]
        if (long | short).all():
            raise InputError(" ".join([*remarks, "None is left to train on. Widen the limits."]))
        return Pairs(pairs.sides, pairs.numbers[~(long | short)]), remarks


def _keys(sources: Corpus) -> np.ndarray:
    """Return a key for each pair, which those with the same source share."""

    def compute(folder: Path) -> Metadata:
        np.save(folder / "keys.npy", np.fromiter(map(key_of, sources.documents()), np.int64))
        return {}

    folder, _ = cached("keys", sources.stats.text_sha256, compute)
    return np.load(folder / "keys.npy")


def _documents_at(corpus: Corpus, numbers: np.ndarray) -> list[str]:
    def pick(_: Path) -> Metadata:
        wanted = set(numbers.tolist())
        return {"texts": [text for i, text in enumerate(corpus.documents()) if i in wanted]}

    return cached("references", (corpus.stats.text_sha256, numbers.tolist()), pick)[1]["texts"]
