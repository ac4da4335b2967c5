"""Judge each document on its own: by the `web` filters, and against the evaluation sets."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from lmp.data.readers import ReadStats, open_source
from lmp.data.readers.listing import TABLES, File
from lmp.errors import InputError
from lmp.preparing.ngrams import Words, groups
from lmp.settings import DataSettings

MIN_WORDS = 20
# An evaluation text is matched by any 13 words in a row, or whole if it has 8 to 12.
_OVERLAP_WORDS = range(8, 14)
_REPEATED_WORDS, _MOST_REPEATED = 10, 0.3
_JUDGED_CHARACTERS, _LANGUAGE_CHARACTERS = 20_000, 1000
_SENTENCE_MARK = re.compile("[.!?,;:。，、！？；।،؟።]")
_NO_LANGUAGE = ("und", "zxx")


def repetitive(words: Words) -> np.ndarray:
    """Return whether much of each text repeats itself. The n-grams are long, since the short ones
    of any long book recur."""
    hashes, owners = words.ngrams(_REPEATED_WORDS)
    _, firsts = np.unique(hashes + owners.astype(np.uint64), return_index=True)
    total = np.bincount(owners, minlength=len(words.counts))
    return total - np.bincount(owners[firsts], minlength=len(total)) > _MOST_REPEATED * total


def is_poor(text: str, words: int) -> bool:
    """Return whether a text is too short, mostly symbols, garbled, or only a list of links."""
    text = _middle(text, _JUDGED_CHARACTERS)
    visible = "".join(text.split())
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    # Vowel signs are not letters to Python, so only ASCII is counted against a text.
    symbols = len(re.findall(r"[!-@\[-`{-~]", visible))
    stubs = sum(len(line) for line in lines if len(line) < 40 and not _SENTENCE_MARK.search(line))
    return (
        words < MIN_WORDS
        or symbols > 0.4 * len(visible)
        or visible.count("\ufffd") > 0.01 * len(visible)
        or stubs > 0.7 * sum(map(len, lines))
        or sum(line.endswith(("...", "…")) for line in lines) > max(2, 0.3 * len(lines))
        or "lorem ipsum dolor" in text.lower()
    )


def is_foreign(text: str, languages: Sequence[str]) -> bool:
    """Return whether a text is in none of `languages`, or without them, in no language at all."""
    found, _ = _identifier().classify(_middle(text, _LANGUAGE_CHARACTERS))
    return found not in languages if languages else found in _NO_LANGUAGE


def refuse_unknown(languages: Sequence[str]) -> None:
    known = sorted({*_identifier().nb_classes} - {*_NO_LANGUAGE})
    if unknown := [code for code in languages if code not in known]:
        raise InputError(f'--language cannot be "{unknown[0]}". Choose from: {", ".join(known)}.')


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def _middle(text: str, length: int) -> str:
    start = max(0, len(text) - length) // 2
    return text[start : start + length]


def evaluation_ngrams(specs: Sequence[str], encoding: str | None) -> np.ndarray:
    """Return the sorted hashes that `contaminated` looks for. Every field of a table counts."""
    found = []
    for spec in specs:
        texts, own = [text.encode(errors="replace") for text in _texts(spec, encoding)], []
        for group in groups(texts):
            words = Words.of(texts[group])
            for n in _OVERLAP_WORDS:
                hashes, owners = words.ngrams(n)
                own.append(hashes if n == _OVERLAP_WORDS[-1] else hashes[words.counts[owners] == n])
        if not any(map(len, own)):
            raise InputError(
                f"{spec} has no text of {_OVERLAP_WORDS[0]} words or more, so nothing can be "
                "matched against it. Check --decontaminate."
            )
        found += own
    return np.unique(np.concatenate(found))


def contaminated(words: Words, known: np.ndarray) -> np.ndarray:
    # A table of the top bits rules out most n-grams, far faster than a search would.
    shift, found = np.uint64(40), np.zeros(len(words.counts), bool)
    table = np.zeros(2**24, bool)
    table[known >> shift] = True
    for n in _OVERLAP_WORDS:
        hashes, owners = words.ngrams(n)
        likely = np.flatnonzero(table[hashes >> shift])
        places = known.searchsorted(hashes[likely]) % len(known)
        found[owners[likely[known[places] == hashes[likely]]]] = True
    return found


def _texts(spec: str, encoding: str | None) -> Iterator[str]:
    source = open_source(spec, DataSettings(encoding=encoding))

    def read(file: File, stats: ReadStats) -> Iterator[str]:
        if file.format in TABLES:
            for _, row in source.table(file, stats).rows():
                yield from _strings(row)
        else:
            lines = list(source.lines(file, stats))
            yield from ("\n".join(lines), *lines)

    return source.each(read, ReadStats())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
