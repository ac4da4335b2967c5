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
    document.left_out["attachment"] += sum(part.is_attachment() for part in parsed.walk())
    if (body := parsed.get_body(("plain", "html"))) is None:
        return ""
    payload = body.get_payload(decode=True)
    text = body.get_content() if body.get_content_charset() else document.decode(payload)
    text = all_text(text) if body.get_content_subtype() == "html" else text.replace("\r\n", "\n")
    text, quoted = re.subn(r"(?m)^>.*\n?", "", text)
    document.left_out["quoted line"] += quoted
    return f"{parsed['subject'] or ''}\n\n{text.strip()}".strip()
