"""Read a message of mail, and the messages of a mailbox."""

import email
import email.policy
import re
from collections.abc import Iterator
from typing import IO, Any

from lmp.preparing.formats import Document
from lmp.preparing.formats.markup import all_text

_ENVELOPE = re.compile(rb"From \S+ .*\d\d:\d\d")


def messages(mailbox: IO[bytes]) -> Iterator[bytes]:
    lines: list[bytes] = []
    for line in mailbox:
        if not _ENVELOPE.match(line):
            lines.append(re.sub(rb"^>(>*From )", rb"\1", line))
        elif lines:
            yield b"".join(lines)
            lines = []
    if lines:
        yield b"".join(lines)


def message(document: Document) -> str:
    """Return the subject and the body. The addresses stay out, as do the lines that it quotes."""
    parsed: Any = email.message_from_bytes(document.data, policy=email.policy.default)
    text = "\n\n".join(filter(None, (own.strip() for own in _bodies(parsed, document))))
    text, quoted = re.subn(r"(?m)^>.*\n?", "", text)
    document.left_out["quoted line"] += quoted
    return f"{parsed['subject'] or ''}\n\n{text.strip()}".strip()


def _bodies(part: Any, document: Document) -> Iterator[str]:
    if part.get_content_type() == "multipart/alternative":
        part = part.get_body(("plain", "html")) or part
    if part.is_multipart() and not part.is_attachment():
        for inner in part.get_payload():
            yield from _bodies(inner, document)
    elif part.is_attachment() or part.get_content_type() not in ("text/plain", "text/html"):
        document.left_out["attachment"] += 1
    else:
        payload = part.get_payload(decode=True)
        text = part.get_content() if part.get_content_charset() else document.decode(payload)
        yield all_text(text) if part.get_content_subtype() == "html" else text.replace("\r\n", "\n")
