"""`lmp.tokenize`."""

from collections.abc import Mapping
from typing import Any

from lmp.api.arguments import Data, sources
from lmp.config import layers
from lmp.config.layers import Layer
from lmp.data import tokens
from lmp.data.corpus import Corpus
from lmp.data.tokenizers import Tokenizer, load_tokenizer, save_tokenizer, train_tokenizer
from lmp.errors import InputError
from lmp.experiment.folder import Experiment
from lmp.terminal import log

_SHOWN_CHARACTERS = 300
_FOR_TRAINING = (
    *("tokenizer.source", "tokenizer.separate", "data.valid", "data.weights"),
    *("data.pair_field", "data.label_field"),
)


def tokenize(
    data: Data, *, name: str, settings: Mapping[str, Any] | None = None, show: int = 0
) -> dict[str, Any]:
    """Train the tokenizer `name` on `data`, and return what `lmp tokenize --json` prints.

    `settings` holds dotted keys of the `data` and `tokenizer` sections. With `show`, the result
    also has the start of that many documents, cut into pieces.
    """
    given = layers.flatten(settings or {})
    chosen = layers.validate(layers.merge({"data.train": sources(data)}, given))
    _refuse_others(given)
    experiment = Experiment(name)
    if not chosen.data.train:
        raise InputError("There is no text to tokenize. Give DATA: a file, a folder or a glob.")
    with experiment.locked():
        corpus = Corpus(chosen.data.train, chosen.data)
        log.info(f"Read {corpus.describe()}")
        tokenizer = train_tokenizer([corpus], chosen.tokenizer)
        taken = experiment.tokenizer.exists()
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
        result["shown"] = [_pieces(tokenizer, document) for document in documents]
    return result


def stored_tokenizer(name: str) -> Tokenizer:
    experiment = Experiment(name)
    if not experiment.tokenizer.is_dir():
        raise InputError(f'There is no tokenizer "{name}". Make one with lmp tokenize DATA.')
    return load_tokenizer(experiment.tokenizer)


def _refuse_others(given: Layer) -> None:
    for key, value in given.items():
        usable = key.startswith(("data.", "tokenizer.")) and key not in _FOR_TRAINING
        if value is not None and not usable:
            raise InputError(f"{key} has no effect on a tokenizer. Give it to lmp train instead.")


def _pieces(tokenizer: Tokenizer, text: str) -> list[str]:
    """The text of each of the first tokens, with the bytes that spell one character joined."""
    pieces, waiting = list[str](), b""
    for token in tokenizer.encode(text):
        waiting += tokenizer.token_bytes[token]
        if waiting.decode(errors="ignore").encode() == waiting:
            pieces.append(waiting.decode())
            waiting = b""
            if sum(map(len, pieces)) >= _SHOWN_CHARACTERS:
                break
    return pieces
