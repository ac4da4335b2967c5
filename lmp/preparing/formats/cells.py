"""Read the formats that hold their text in short pieces: subtitles and notebooks."""

import html
import json
import re

from lmp.preparing.formats import Document

_STYLING = re.compile(r"<rt>.*?</rt>|</?[A-Za-z][^>]*>|<[\d:.]+>|\{\\[^}]*\}")
_PICTURE = re.compile(r"!\[[^\]]*\]\((data|attachment):[^)]*\)|<img[^>]*>")
_LONGEST_OUTPUT = 2000


def subtitles(document: Document) -> str:
    """Return what is said. Rolling captions repeat each line in the next cue."""
    said: list[str] = []
    before: list[str] = []
    # A cue ends at a blank line, or at the number and the times of the next.
    parts = re.split(r"(?m)^(?:\d+\n)?([\d:]+)[.,]\d+ *--> *([\d:]+).*$", document.text)
    cues = [*zip(parts[1::3], parts[2::3], parts[3::3], strict=True)]
    ended = 0
    if not cues and document.text.strip() not in ("", "WEBVTT"):
        raise ValueError("it has no cues with times")
    for start, end, rest in cues:
        cue = rest.partition("\n\n")[0]
        before, ended = before * (_seconds(start) <= ended + 1), _seconds(end)
        lines = [html.unescape(_STYLING.sub("", line)).strip() for line in cue.split("\n")]
        lines = [line for line in lines if line]
        kept = max(n for n in range(len(lines) + 1) if lines[:n] == before[len(before) - n :])
        said += lines[kept:]
        before = lines or before
    return "\n".join(said)


def _seconds(time: str) -> int:
    return sum(int(part or 0) * 60**place for place, part in enumerate(time.split(":")[::-1]))


def notebook(document: Document) -> str:
    """Return the cells, with the code in fences and what it printed."""
    book = json.loads(document.text)
    language = book.get("metadata", {}).get("language_info", {}).get("name", "")
    parts = []
    for cell in book["cells"] if "cells" in book else book["worksheets"][0]["cells"]:
        source = "".join(cell.get("source") or cell.get("input") or "").strip("\n")
        is_code = cell["cell_type"] == "code" and source
        parts.append(f"```{language}\n{source}\n```" if is_code else _PICTURE.sub("", source))
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            printed = "".join(output.get("text") or data.get("text/plain", ""))
            if any(kind.startswith("image") for kind in data):
                continue
            if not printed or len(printed) > _LONGEST_OUTPUT:
                document.left_out["notebook output"] += 1
            else:
                parts.append(re.sub(r"\x1b\[[\d;]*m", "", printed).rstrip())
    return "\n\n".join(filter(str.strip, parts))
