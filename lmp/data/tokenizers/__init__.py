"""Train, save and load tokenizers."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from lmp import storage
from lmp.data.cache import Metadata, cached
from lmp.data.corpus import Corpus
from lmp.data.tokenizers.base import Tokenizer, Trainable, normalise
from lmp.errors import InputError
from lmp.ownership import ANYTHING, Contents
from lmp.settings import Overrides, TokenizerSettings
from lmp.terminal import log

__all__ = ["Tokenizer", "default_vocab_size", "load_tokenizer", "save_tokenizer", "train_tokenizer"]

FORMAT = 1
MAX_VOCAB_SIZE = 32768
# This is part of the cache's key. Raise it when the same text could give another tokenizer.
_LEARNING = 2
KINDS = {
    "bpe": "lmp.data.tokenizers.subword:SubwordTokenizer",
    "unigram": "lmp.data.tokenizers.subword:SubwordTokenizer",
    "char": "lmp.data.tokenizers.counted:CharTokenizer",
    "whitespace": "lmp.data.tokenizers.counted:WhitespaceTokenizer",
    "imported": "lmp.data.tokenizers.imported:ImportedTokenizer",
}
_TWO_SIDED = "lmp.data.tokenizers.two_sided:TwoSidedTokenizer"
_DESCRIPTION = "description.json"
TOKENIZER = Contents(
    {r"(description|vocabulary|imported|sides)\.json|sentencepiece\.model": ANYTHING}
)


def default_vocab_size(
    kind: str, corpora: Sequence[Corpus], most: int = MAX_VOCAB_SIZE, factor: int = 1
) -> int:
    size = sum(corpus.stats.bytes for corpus in corpora)
    alphabet = max(corpus.stats.alphabet for corpus in corpora)
    return vocab_size_for(kind, size, alphabet, most, factor)


def vocab_size_for(
    kind: str, size: int, alphabet: int, most: int = MAX_VOCAB_SIZE, factor: int = 1
) -> int:
    """Return about the square root of the text's size in bytes, plus room for a large alphabet."""
    if kind in ("char", "whitespace"):
        return 65536
    return min(most, max(512, factor * 2 ** round(math.log2(size) / 2))) + alphabet // 512 * 512


def trainable(settings: TokenizerSettings) -> type[Trainable]:
    kind = resolve_name(KINDS[settings.kind])
    if not issubclass(kind, Trainable):
        raise InputError(
            f'A tokenizer of kind "{settings.kind}" cannot be trained. It comes with --init-from.'
        )
    return kind


def train_tokenizer(corpora: Sequence[Corpus], settings: TokenizerSettings) -> Tokenizer:
    """Learn from a sample of `corpora`. The same text and settings give the same tokenizer."""
    kind = trainable(settings)
    limit = settings.vocab_size or default_vocab_size(settings.kind, corpora)

    def learn(folder: Path) -> Metadata:
        share = kind.sample_size(limit) // len(corpora)
        texts = (normalise(text, settings) for c in corpora for text in c.sample(share))
        (folder / kind.filename).write_bytes(kind.learn(texts, limit, settings))
        return {}

    limited = settings.model_copy(update={"vocab_size": limit})
    key = [corpus.stats.text_sha256 for corpus in corpora], limited.model_dump(), _LEARNING
    folder, _ = cached("tokenizers", key, learn)
    tokenizer = kind(limited, (folder / kind.filename).read_bytes())
    if settings.vocab_size and tokenizer.vocab_size < limit:
        log.info(f"The text yields {tokenizer.vocab_size:,} tokens, fewer than {limit:,}.")
    return tokenizer


def settings_of(tokenizer: Tokenizer) -> Overrides:
    own = tokenizer.settings.model_dump(exclude={"source"})
    return {f"tokenizer.{name}": value for name, value in own.items()}


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    with TOKENIZER.staged(folder) as aside:
        aside.mkdir()
        (aside / tokenizer.filename).write_bytes(tokenizer.model)
        description = {
            "format": FORMAT,
            "settings": tokenizer.settings.model_dump(exclude={"source"}),
            "sha256": hashlib.sha256(tokenizer.model).hexdigest(),
        }
        storage.write_sealed(aside / _DESCRIPTION, description)


def load_tokenizer(folder: Path) -> Tokenizer:
    description = storage.read_sealed(folder / _DESCRIPTION, FORMAT)
    try:
        settings = TokenizerSettings.model_validate(description["settings"])
        name = _TWO_SIDED if settings.separate else KINDS[settings.kind]
        kind: type[Tokenizer] = resolve_name(name)
        model = (folder / kind.filename).read_bytes()
        if hashlib.sha256(model).hexdigest() != description["sha256"]:
            raise ValueError(f"{kind.filename} does not match its checksum")
        return kind(settings, model)
    except (OSError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder} is damaged: {error}. Restore it from a copy.") from error
