"""From files of every kind to documents, and from bad files to the report."""

import gzip
import os
import random
import time
from pathlib import Path

import docx
import pytest

from lmp import extras
from lmp.child import Child, Died, Failed
from lmp.preparing import inputs, ledger, reading
from tests.data.support import TEXTS, json_lines, prose, saved_as, write
from tests.preparing.support import (
    STORY,
    crawl_record,
    epub,
    kept,
    page,
    pdf,
    prepare,
    response,
    skipped,
    tarred,
    texts_by_source,
    zipped,
)
from tests.support import run

pytestmark = pytest.mark.usefixtures("inline")


def extracted(files, *options):
    for name, content in files.items():
        write(Path("in", name), content)
    return prepare("in", "--clean", "none", *options)


def test_a_page_gives_its_main_text_however_it_is_stored():
    files = {
        "plain.html": page(STORY),
        "packed.htm.gz": gzip.compress(page(STORY).encode()),
        "declared.html": page(STORY, '<meta charset="windows-1252">').encode("cp1252"),
        "wide.html": page(STORY).encode("utf-16"),
        "misdeclared.html": page(STORY, '<meta charset="iso-8859-1">'),
        "fragment.html": f"<p>{STORY}</p>",
        "no-suffix": page(STORY),
        "rows.jsonl": json_lines([page(STORY, '<meta charset="windows-1252">')]),
    }
    extracted(files)
    assert texts_by_source() == {f"in/{name}": STORY for name in files}


@pytest.mark.parametrize("head", ["", '<meta charset="utf-8">'])
def test_the_encoding_of_a_page_is_never_guessed(head):
    spanish = "El niño comió mañana, y ¿qué pasó después? Nadie lo sabe todavía, señor." * 4
    stray = page(STORY, head).encode().replace(b"All rights", b"\xa9")
    extracted({"old.html": page(spanish, head).encode("cp1252"), "stray.html": stray})
    assert texts_by_source() == {"in/stray.html": STORY}
    assert "--set data.encoding=" in skipped()["in/old.html"]["detail"]
    extracted({}, "--set", "data.encoding=cp1252")
    assert texts_by_source() == {"in/old.html": spanish, "in/stray.html": STORY}


def test_the_rows_and_cells_of_a_form_are_read():
    document = docx.Document()
    table = document.add_table(2, 2)
    for cell, text in zip((cell for row in table.rows for cell in row.cells), "abcd", strict=True):
        cell.text = text
    for element in (table.cell(0, 1)._tc, table.rows[1]._tr):
        element.addprevious(control := docx.oxml.OxmlElement("w:sdt"))
        control.append(docx.oxml.OxmlElement("w:sdtContent"))
        control[0].append(element)
    document.save(write(Path("in/form.docx"), ""))
    extracted({})
    assert texts_by_source() == {"in/form.docx": "a\tb\nc\td"}


def test_documents_of_other_formats_are_named():
    files = {"a.txt": STORY, "old.doc": "?", "b.7z": "?", "c.zip": zipped({"d.odp": "?"})}
    assert extracted(files)["dropped"] == {"file of another format": 3}
    notices = run("prepare", "in", "--out", "out").stderr
    assert "in/old.doc: Its format" in notices and "in/c.zip/d.odp: Its format" in notices


def test_pdf_docx_and_epub():
    document = docx.Document()
    document.add_paragraph(STORY)
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, "ab", strict=True):
        cell.text = text
    document.save(write(Path("in/a.docx"), ""))
    chapters = ["<h1>Één</h1><p>A <i>ro</i>se,\n a<br/>rose</p>", "<pre>if a:\n  b</pre>"]
    extracted({"a.pdf": pdf("Hello there."), "a.epub": epub(chapters)})
    assert texts_by_source() == {
        "in/a.docx": f"{STORY}\n\na\tb",
        "in/a.epub": "Één\n\nA rose, a\nrose\n\nif a:\n  b",
        "in/a.pdf": "Hello there.",
    }


def test_crawls():
    records = [
        response("http://a/", "text/html; charset=ISO-8859-1", page(STORY).encode("latin-1")),
        response("http://b/", "text/html", page("Gone. " * 60).encode(), "404 Not Found"),
        response("http://c/", "image/png", b"\x89PNG"),
        response("http://d/", "application/pdf", pdf("A paper.")),
    ]
    text = crawl_record("conversion", "http://e/", "text/plain", STORY.encode())
    files = {"a.warc.gz": b"".join(map(gzip.compress, records)), "b.warc.wet": text + text[:-50]}
    assert extracted(files)["dropped"] == {"crawl record without text": 2, "unreadable file": 1}
    assert [(row["source"], row["text"]) for row in sorted(kept(), key=lambda r: r["source"])] == [
        ("in/a.warc.gz#http://a/", STORY),
        ("in/a.warc.gz#http://d/", "A paper."),
        ("in/b.warc.wet#http://e/", STORY),
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv"])
def test_tables_are_read_as_train_reads_them_also_in_an_archive(suffix):
    extracted({"a.zip": zipped({f"a.{suffix}": saved_as(suffix, TEXTS)})})
    assert sorted(row["text"] for row in kept()) == sorted(TEXTS)


def test_archives_nest_up_to_a_limit_and_their_names_lead_nowhere(tmp_path):
    third = zipped({"c.txt": "third", "d.zip": zipped({"d.txt": "fourth"})})
    second = tarred({"../../b.txt": b"second", "c.zip": third, "__MACOSX/x.txt": b"no"})
    extracted({"a.zip": zipped({"a.html": page(STORY), "b.tgz": second})})
    assert sorted(texts_by_source().values()) == [STORY, "second", "third"]
    assert skipped()["in/a.zip/b.tgz/c.zip/d.zip"]["reason"] == "file past a limit"
    assert not list(tmp_path.rglob("b.txt"))


def test_bad_files_are_named_and_counted_and_none_of_their_text_is_kept(monkeypatch):
    monkeypatch.setattr(reading, "SPARE_BYTES", 10_000)
    locked = bytearray(zipped({"secret.txt": "hidden"}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    lock = {"META-INF/encryption.xml": '<e><CipherReference URI="O/text/c%200.xhtml"/></e>'}
    unreadable = {
        "cut.pdf": pdf("Hello")[:60],
        "cut.jsonl.gz": gzip.compress(json_lines(prose(99, n) for n in range(999)).encode())[:-99],
        "late-byte.txt": prose(60_000).encode() + b"\xe9 ",
        "noise.docx": random.Random(0).randbytes(500),
        "noise.zip": b"PK\3\4 and no more",
        "drm.epub": epub(["<p>Text</p>"], **lock),
    }
    others = {
        "scan.pdf": (pdf(), "file without text"),
        "bomb.zip": (zipped({"a.txt": "fine", "b.zip": zipped({"b.txt": "a " * 10**6})}), None),
        "bomb.txt.gz": (gzip.compress(b"a " * 10**6), None),
        "photo.png": (b"\x89PNG", "image"),
    }
    files = unreadable | {name: content for name, (content, _) in others.items()}
    result = extracted(files | {"good.txt": STORY, "locked.zip": bytes(locked)})
    assert texts_by_source() == {"in/good.txt": STORY}
    assert {name: row["reason"] for name, row in skipped().items()} == {
        **{f"in/{name}": "unreadable file" for name in [*unreadable, "locked.zip/secret.txt"]},
        **{f"in/{name}": reason or "file past a limit" for name, (_, reason) in others.items()},
    }
    assert sum(result["dropped"].values()) == len(skipped())
    assert all(
        "encrypted" in skipped()[f"in/{n}"]["detail"] for n in ("drm.epub", "locked.zip/secret.txt")
    )


def test_a_cut_archive_keeps_its_whole_members():
    whole = tarred({"a.txt": b"first", "b.txt": prose(3000).encode()}, "w")
    extracted({"a.tar": whole[:4000]})
    assert texts_by_source() == {"in/a.tar/a.txt": "first"}
    assert "in/a.tar/b.txt" in skipped()


def test_a_long_text_is_cut_between_paragraphs_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(reading, "DOCUMENT_CHARACTERS", 3000)
    text = "\n\n".join(prose(50, seed) for seed in range(40))
    extracted({"a.txt": text})
    parts = sorted((row["text"] for row in kept()), key=text.index)
    assert "".join(parts) == text
    assert len(parts) > 3
    assert all(len(part) <= 3000 and part.endswith("\n\n") for part in parts[:-1])


@pytest.mark.parametrize("pattern", ["*.log", "logs", "logs/", "in/**/logs/*", "**/b.*"])
def test_exclude_matches_at_any_depth(pattern):
    files = {"a.txt": "a", "x/logs/b.log": "b", "c.zip": zipped({"logs/b.log": "c"})}
    assert extracted(files, "--exclude", pattern)["dropped"] == {"excluded file": 2}
    assert texts_by_source() == {"in/a.txt": "a"}


@pytest.mark.parametrize("size", [77, 78, 500])
def test_the_slices_of_a_large_file_hold_each_line_once(monkeypatch, inline, size):
    monkeypatch.setattr(inputs, "SLICE_BYTES", size)
    monkeypatch.setattr(ledger, "_BATCH_BYTES", size)
    texts = [f"{'word ' * 12}{n:04}" for n in range(20)] + [prose(100), "The end."]
    content = json_lines(texts)
    assert content.index("\n") == 76
    assert extracted({"a.jsonl": content.strip()}, "--set=tokenizer.kind=char")["dropped"] == {}
    assert sorted(row["text"] for row in kept()) == sorted(texts)
    assert sum(task.func is reading.read_batch for task in inline) > 3


def test_a_missing_library_stops_the_job_and_skips_nothing(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda package: None)
    write(Path("in/a.zip"), zipped({"a.pdf": pdf("Hello")}))
    assert "[prepare]" in run("prepare", "in", "--out", "out", status=2).stderr


def test_no_text_is_an_error_that_says_why():
    write(Path("in/scan.pdf"), pdf())
    assert "needs OCR" in run("prepare", "in", "--out", "out", status=2).stderr


def test_a_call_that_hangs_or_crashes_costs_only_itself():
    sandbox = Child(seconds=0.5)
    for call in [(time.sleep, 600), (os.abort,)]:
        with pytest.raises(Died):
            sandbox.call(*call)
    sandbox = Child(memory_bytes=2**31)
    with pytest.raises(Failed, match="memory"):
        sandbox.call(bytearray, 2**40)
    os.kill(sandbox.call(os.getpid), 9)
    with pytest.raises(Died):
        sandbox.call(len, "")
    assert sandbox.call(len, "it starts again") == 15
    sandbox.close()


@pytest.mark.parametrize(
    ("name", "setting"),
    [("a.txt", "field=title"), ("a.txt", "separator=###"), ("a.jsonl", "document=line")],
)
def test_a_reading_setting_without_effect_is_refused(name, setting):
    write(Path("in", name), json_lines([STORY]) if name == "a.jsonl" else STORY)
    notices = run("prepare", "in", "--out", "out", f"--set=data.{setting}", status=2).stderr
    assert "has no effect" in notices
