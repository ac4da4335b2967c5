"""Recognise secrets, which a model must not learn: files by their names, and keys within text."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

SECRET_FILE, PRIVATE_KEY = "secret file", "private key"
TO_KEEP = "--set data.keep_secrets=true"

_NAME = re.compile(
    r"""(?:
        .*\.(?:env|envrc|key|pem|ppk|p8|p12|pfx|jks|keystore|keytab|kdbx|ovpn|tfstate|tfvars)
      | (?:.*\.)?env\.(?:local|dev|development|test|staging|prod|production)(?:\.local)?
      | \.env\..* | [._]netrc | \.(?:pgpass|npmrc|pypirc|git-credentials) | \.?htpasswd
      | id_(?:rsa|dsa|ecdsa|ed25519)[\w-]* | kubeconfig | pgpass\.conf | kaggle\.json
      | (?:passwords?|secrets|api[_-]?keys?)(?:\.txt|\.csv)? | token | env
      | (?:.*[._-])?credentials | client_secret.*\.json | .*_accesskeys\.csv
      | (?:.*[._-])?(?:credentials|secrets)\.(?:ya?ml|toml|ini|cfg|conf|properties)
      | (?:credentials|secrets|application_default_credentials)\.(?:json|xml) | credentials\.csv
    )(?:\.(?:bak|backup|old|orig|save|gz|gzip|bz2|xz|zst|zstd)|~)*""",
    re.IGNORECASE | re.VERBOSE,
)
_PEM_HINT, _ENCODED_HINT = "PRIVATE KEY", "LS0tLS1CRUdJTi"  # The second is "-----BEGIN" in base64.
# Nearly all text lacks these hints, and is then not searched any further.
_KEYS_BY_HINT = {
    "Private-Lines:": r"Private-Lines: \d+[\s\w+/=\\]{20,9000}?Private-MAC: \w+",  # PuTTY
    "hf_": r"\bhf_[A-Za-z0-9]{34}\b",
    "AKIA": r"\bAKIA[A-Z0-9]{16}\b(?:[\s\S]{1,60}?(?<![\w/+])[A-Za-z0-9/+]{40}(?![\w/+]))?",
    "ghp_": r"\bghp_[A-Za-z0-9]{36}\b",
    "github_pat_": r"\bgithub_pat_\w{82}\b",
    "sk-": r"\bsk-(?:[A-Za-z0-9]{48}\b|(?:proj|ant|svcacct)-[\w-]{80,})",
}
_HINTS = (_PEM_HINT, _ENCODED_HINT, *_KEYS_BY_HINT)
_ENCODED = re.compile(rf"{_ENCODED_HINT}[A-Za-z0-9+/]{{50,}}=*")
_MARKER = re.compile(r"----[- ](BEGIN|END) (?:[A-Z0-9]{1,12} ){0,3}PRIVATE KEY(?: BLOCK)?[- ]----")
_MARKER_CHARACTERS = 80
_HEADER = r"(?:Proc-Type|DEK-Info|Version|Comment|Subject|Charset): [^\n\\]{0,100}"
_BASE64 = r"(?:[A-Za-z0-9+/=]|\\/|\\u00[23][bBdDfF])"  # JSON may escape the last three.
_BODY = re.compile(rf"{_HEADER}|({_BASE64}{{20,}})")
# Between its lines, a key may have the quotes, escapes or comment marks of the code around it.
_GAP = rf"(?:{_HEADER}|\\+[nrt]|<br ?/?>|\W){{0,200}}+"
_BODY_WITHOUT_END = re.compile(rf"(?:{_GAP}{_BASE64}{{40,}}+)+(?:\n{_BASE64}++(?![^\n]))?")
# An RSA key of 16,384 bits has 12,700 characters.
_KEY_CHARACTERS = 2**15
_SHORTEST_KEY = 20

OnKey = Callable[[], None]


def is_secret_name(name: str) -> bool:
    """Return whether a file of this name usually holds keys or passwords."""
    return _NAME.fullmatch(name) is not None


def without_keys(text: str, on_key: OnKey) -> str:
    """Remove the block of each private key, and call `on_key` for it."""
    return "".join(chunks_without_keys([text], on_key)) if _has_hint(text) else text


def chunks_without_keys(
    chunks: Iterable[str], on_key: OnKey, keep_lines: bool = False
) -> Iterator[str]:
    """Do as `without_keys` in a stream. With `keep_lines`, a key leaves blank lines behind."""
    text, stream = "", iter(chunks)
    following = next(stream, None)
    while following is not None:
        text += following
        following = next(stream, None)
        # A key that begins before this place is here in full.
        settled = len(text)
        if following is not None:
            settled -= _KEY_CHARACTERS + _MARKER_CHARACTERS
        done = 0
        for start, end in sorted(_keys(text)) if settled > 0 else ():
            if start >= settled:
                break
            if start < done:
                continue
            on_key()
            yield text[done:start] + "\n" * (keep_lines * text.count("\n", start, end))
            done = end
        settled = max(settled, done)
        yield text[done:settled]
        text = text[settled:]


def mentions_key(value: Any) -> bool:
    """Return whether a row may hold a key, in any cell and at any depth."""
    waiting = [value]
    for item in waiting:
        kind = type(item)
        if kind is str:
            if _has_hint(item):
                return True
        elif kind is dict:
            waiting += item.values()
        elif kind is list:
            waiting += item
        elif kind is bytes and _has_hint(item.decode("latin-1")):
            return True
    return False


def row_without_keys(value: Any, on_key: OnKey) -> Any:
    match value:
        case str():
            return without_keys(value, on_key)
        case bytes():
            return without_keys(value.decode("latin-1"), on_key).encode("latin-1")
        case dict():
            return {name: row_without_keys(cell, on_key) for name, cell in value.items()}
        case list():
            return [row_without_keys(item, on_key) for item in value]
    return value


def _has_hint(text: str) -> bool:
    return len(text) >= _SHORTEST_KEY and any(map(text.__contains__, _HINTS))


def _keys(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each key starts and ends."""
    if _PEM_HINT in text:
        yield from _pem_blocks(text)
    for found in _ENCODED.finditer(text) if _ENCODED_HINT in text else ():
        if _PEM_HINT.encode() in base64.b64decode(found[0][:64]):
            yield found.span()
    for hint, pattern in _KEYS_BY_HINT.items():
        if hint in text:
            yield from (found.span() for found in re.finditer(pattern, text))


def _pem_blocks(text: str) -> Iterator[tuple[int, int]]:
    """Text that only mentions the markers has no body."""
    for opening in _MARKER.finditer(text):
        if opening[1] != "BEGIN":
            continue
        limit = opening.start() + _KEY_CHARACTERS
        closing = _MARKER.search(text, opening.end(), limit)
        if closing and closing[1] == "END" and _is_body(text[opening.end() : closing.start()]):
            yield opening.start(), closing.end()
        elif body := _BODY_WITHOUT_END.match(text, opening.end(), limit):
            yield opening.start(), body.end()


def _is_body(text: str) -> bool:
    """Return whether `text` is mostly base64, leaving aside its headers and white space."""
    encoded = sum(map(len, _BODY.findall(text)))
    others = len("".join(_BODY.sub("", text).split()))
    return encoded > others
