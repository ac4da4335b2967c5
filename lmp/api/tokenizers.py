"""Train a tokenizer, or open one."""

from collections.abc import Mapping, Sequence
from typing import Any

from lmp.api.arguments import Data, checked_ids, public, sources
from lmp.config import effects
from lmp.config.catalog import draft
from lmp.config.overrides import flatten, merge, normalise
from lmp.data import tokens
from lmp.data.dataset import TextDataset
from lmp.data.tokenizers import load_tokenizer, save_tokenizer, train_tokenizer
from lmp.data.tokenizers.base import Tokenizer as AnyTokenizer
from lmp.errors import InputError
from lmp.experiment.contents import refuse_prepared
from lmp.experiment.folder import Experiment

_SHOWN_CHARACTERS = 300


class Tokenizer:
    """This turns text into ids and back. `Tokenizer(name)` opens a tokenizer, or a run's."""

    @public
    def __init__(self, name: str) -> None:
        self._own = Experiment(name).load_tokenizer()

    @classmethod
    def _around(cls, own: AnyTokenizer) -> "Tokenizer":
        tokenizer = cls.__new__(cls)
        tokenizer._own = own
        return tokenizer

    def __repr__(self) -> str:
        return f"<lmp.Tokenizer: {self._own.settings.kind}, {self.vocab_size:,} tokens>"

    @property
    def vocab_size(self) -> int:
        """Return the number of ids, counting the special tokens and the bytes."""
        return self._own.vocab_size

    @public
    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without any special token."""
        return self._own.encode(text)

    @public
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`. Special tokens have none."""
        return self._own.decode(checked_ids(ids, self.vocab_size))

    @public
    def tokens(self, text: str) -> list[str]:
        """Return a string for each id of `text`. A part of a character shows as escaped bytes."""
        spelled = (self._own.token_bytes[token] for token in self._own.encode(text))
        return [token.decode(errors="backslashreplace") for token in spelled]


@public
def tokenize(
    data: Data, *, name: str, settings: Mapping[str, Any] | None = None, show: int = 0
) -> dict[str, Any]:
    """Train the tokenizer `name` on `data`, and return what `lmp tokenize --json` prints.

    `settings` holds dotted keys of the `data` and `tokenizer` sections. With `show`, the result
    also has the start of that many documents, split into tokens.
    """
    given = normalise(merge({"data.train": sources(data)}, flatten(settings or {})))
    effects.refuse_for_command("tokenize", given)
    chosen = draft(given)
    experiment = Experiment(name)
    if not chosen.data.train:
        raise InputError("There is no text to tokenize. Give DATA: a file, a folder or a glob.")
    refuse_prepared(experiment.path)
    with experiment.locked():
        dataset = TextDataset(chosen)
        dataset.report(given)
        (corpus,) = dataset.train
        tokenizer = train_tokenizer([corpus], chosen.tokenizer)
        taken = experiment.has_tokenizer()
        if taken and load_tokenizer(experiment.tokenizer).fingerprint != tokenizer.fingerprint:
            raise InputError(f"{experiment.path} holds another tokenizer. Choose another --name.")
        stream = tokens.tokenize(corpus, tokenizer)
        if not taken:
            save_tokenizer(tokenizer, experiment.tokenizer)
    stats = corpus.stats
    result = {
        "documents": stats.documents,
        "bytes": stats.bytes,
        "tokens": stream.tokens,
        "vocab_size": tokenizer.vocab_size,
        "text_sha256": stats.text_sha256,
    }
    if show:
        # More is read than is shown, since a word that is cut short has other tokens.
        documents = corpus.first_documents(show, 2 * _SHOWN_CHARACTERS)
        result["shown"] = [_shown_tokens(tokenizer, document) for document in documents]
    return result


def _shown_tokens(tokenizer: AnyTokenizer, text: str) -> list[str]:
    """Return the first tokens as strings. Byte tokens that spell one character are joined."""
    shown, pending = list[str](), b""
    for token in tokenizer.encode(text):
        pending += tokenizer.token_bytes[token]
        if pending.decode(errors="ignore").encode() == pending:
            shown.append(pending.decode())
            pending = b""
            if sum(map(len, shown)) >= _SHOWN_CHARACTERS:
                break
    return shown
