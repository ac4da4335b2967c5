"""Small files of each format, and short ways to prepare them and to read the result."""

import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

from tests.data.support import prose, write
from tests.support import run_json

STORY = (
    "The harbour at Ærøskøbing froze in January, and the ferry stayed where it was. "
    "Nobody in the café could remember such a winter, though several claimed to. "
    "By March the children had built a road across the ice, with lamps along both sides."
)


def prepare(*arguments, out="out"):
    return run_json("prepare", *arguments, "--out", out)


def kept(out="out", split="*"):
    paths = sorted(Path(out).glob(f"text/{split}-*.jsonl.gz"))
    return [
        json.loads(row) for path in paths for row in gzip.decompress(path.read_bytes()).splitlines()
    ]


def texts_by_source(out="out"):
    return {row["source"]: row["text"] for row in kept(out)}


def skipped(out="out"):
    rows = map(json.loads, Path(out, "skipped.jsonl").read_text().splitlines())
    return {row["source"]: row for row in rows}


def contents(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def stories(folder, seeds=range(30)):
    for seed in seeds:
        write(Path(folder, f"{seed:03}.txt"), prose(300, seed))
    return folder


def page(text, head=""):
    menu = "".join(f'<li><a href="/{n}">Section {n}</a></li>' for n in range(8))
    return (
        f"<!DOCTYPE html><html><head>{head}<script>var tracker = 1;</script></head><body>"
        f"<nav><ul>{menu}</ul></nav><article><p>{text}</p></article>"
        "<footer>All rights reserved</footer></body></html>"
    )


def pdf(line=""):
    stream = f"BT /F1 12 Tf 72 720 Td ({line}) Tj ET" if line else ""
    return (
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        "2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources"
        "<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        f"4 0 obj<</Length {len(stream)}>>stream\n{stream}\nendstream endobj\n"
        "trailer<</Root 1 0 R>>\n%%EOF"
    ).encode()


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(members, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, data in members.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def epub(chapters, **more):
    """The chapters are stored in the opposite order to that in which they are read."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{n}" href="text/c%20{n}.xhtml"/>' for n in reversed(numbers))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in numbers)
    opening = '<?xml version="1.0" encoding="utf-8"?><html><head><title/></head><body>'
    container = '<container xmlns="a"><rootfile full-path="O/b.opf"/></container>'
    return zipped(
        {
            "META-INF/container.xml": container,
            "O/b.opf": f'<package xmlns="b">{items}{spine}</package>',
            **{f"O/text/c {n}.xhtml": f"{opening}{chapters[n]}</body></html>" for n in numbers},
            **more,
        }
    )


def crawl_record(kind, url, media_type, body):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nContent-Type: {media_type}"
    return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


def response(url, media_type, body, status="200 OK"):
    http = f"HTTP/1.1 {status}\r\nContent-Type: {media_type}\r\n\r\n".encode() + body
    return crawl_record("response", url, "application/http; msgtype=response", http)


def as_first_release(out):
    """Leave a prepared folder with no more of a ledger than the first release kept."""
    Path(out, ".lmp-sources.json").unlink()
    ledger = Path(out, ".lmp-prepare/batches.json")
    ledger.write_text(json.dumps(json.loads(ledger.read_text())["rows"]))
