"""A document gives the text that a person would read in it."""

import gzip
import html
import json
import shutil
from email.message import EmailMessage
from pathlib import Path

import brotli
import docx
import pytest

from lmp.data.readers.compression import zstd
from tests.data.support import write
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
    zipped,
)
from tests.support import prose, run

pytestmark = pytest.mark.usefixtures("inline")
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def text_of(name, content):
    write(Path("in", name), content)
    prepare("in", "--clean", "none")
    return "\n".join(row["text"] for row in kept())


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        ("pdf-tex-accents-german.pdf", ["Fähre"], ["¨"]),
        ("pdf-arabic-lam-alef.pdf", ["الطلاب", "خلال"], ["خالل"]),
        ("pdf-compound-at-line-end.pdf", ["well-known"], ["wellknown"]),
        ("pdf-running-header.pdf", ["ramp goes up. In winter"], []),
        ("docx-equations.docx", [r"\frac{d}{v}"], []),
        ("html-mathml.html", ["$L=n+4$"], []),
        ("wiki-pages-articles.xml.bz2", ["Ferry 0 serves the town."], ["[[", "{{", "<"]),
        ("docx-superscript.docx", ["10⁶"], ["106"]),
        ("html-superscript.html", ["10⁶"], ["106"]),
        ("epub-ruby-with-parentheses.epub", ["船は港を出た。"], ["（"]),
    ],
)
def test_a_sample(samples, name, wanted, unwanted):
    text = text_of(name, (samples / name).read_bytes())
    assert [part for part in wanted + unwanted if part in text] == wanted


def test_a_pdf_of_debris_is_named(samples):
    write(Path("in/a.txt"), STORY)
    shutil.copy(samples / "pdf-font-without-unicode-map.pdf", "in/b.pdf")
    prepare("in", "--clean", "none")
    assert "OCR" in skipped()["in/b.pdf"]["detail"]


def test_a_word_file_loses_hidden_text_and_readings_and_keeps_powers():
    document = docx.Document()
    paragraph = document.add_paragraph("In 1921 it was 10")
    paragraph.add_run("6").font.superscript = True
    paragraph.add_run("secret").font.hidden = True
    ruby = "<rt><r><t>ふね</t></r></rt><rubyBase><r><t>船</t></r></rubyBase>"
    paragraph._p.append(docx.oxml.parse_xml(f'<r xmlns="{WORD}"><ruby>{ruby}</ruby></r>'))
    document.save(write(Path("a.docx"), ""))
    assert text_of("a.docx", Path("a.docx").read_bytes()) == "In 1921 it was 10⁶船"


def test_a_page_of_unclosed_tags_is_whole():
    paragraphs = [f"Paragraph {number} says that {prose(1, number)}" for number in range(400)]
    text = text_of("a.html", "<html><body>" + "".join(f"<font><p>{own}" for own in paragraphs))
    assert text.count("Paragraph ") == 400


def test_a_book_keeps_its_cdata_and_finds_a_chapter_with_an_unflagged_name():
    book = zipped(
        {
            "META-INF/container.xml": '<container><rootfile full-path="b.opf"/></container>',
            "b.opf": '<package><item id="a" href="глава.html"/><itemref idref="a"/></package>',
            "0123456789.html": "<html><body><p>One <![CDATA[two & three]]></p></body></html>",
        }
    )
    assert text_of("a.epub", book.replace(b"0123456789", "глава".encode())) == "One two & three"
    assert "船は" in text_of("b.epub", epub(["<p><ruby>船<rp>(</rp><rt>ふね</rt></ruby>は</p>"]))


def mail():
    message = EmailMessage()
    message["Subject"], message["From"] = "Ice", "a@example.org"
    message.set_content(STORY, cte="base64")
    message.add_attachment(bytes(999), "image", "png", filename="a.png")
    return message.as_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.eml", mail()),
        ("a.mbox", b"From a@example.org Thu Jan  1 00:00:00 2026\n" + mail()),
        ("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n<i>{STORY}</i>\n"),
        (
            "a.vtt",
            f"WEBVTT\n\n00:01.000 --> 00:02.000\n{STORY}\n\n00:02.000 --> 00:03.000\n{STORY}",
        ),
        ("a.ipynb", json.dumps({"cells": [{"cell_type": "markdown", "source": [STORY]}]})),
        ("a.odt", zipped({"content.xml": f"<d><body><p>{STORY}</p></body></d>"})),
        ("a.rtf", "{\\rtf1\\ansi " + "".join(f"\\u{ord(c)}?" for c in STORY) + "}"),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_other_sources(name, content):
    assert text_of(name, content).removeprefix("Ice").strip() == STORY
    assert "lmp prepare" in run("train", f"in/{name}", "--dry-run", status=2).stderr


def test_pages_of_a_crawl_in_every_coding():
    def coded(header, body):
        http = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n{header}\r\n\r\n".encode() + body
        return crawl_record("response", f"http://a/{len(header)}", "application/http", http)

    pages = [page(f"{STORY} {number}").encode() for number in range(3)]
    crawl = coded("Content-Encoding: br", brotli.compress(pages[0]))
    crawl += coded("Content-Encoding: zstd", zstd.compress(pages[1]))
    crawl += coded(
        "Transfer-Encoding: Chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(pages[2]), pages[2])
    )
    cut = response("http://a/cut", "text/html", page("The rest of this is").encode())
    crawl += cut.replace(b"WARC-Type", b"WARC-Truncated: length\r\nWARC-Type")
    text = text_of("a.wacz", zipped({"archive/data.warc.gz": gzip.compress(crawl)}))
    assert sorted(text.splitlines()) == [f"{STORY} {number}" for number in range(3)]
    assert "cut" in str(skipped()) or "truncated" in str(skipped())


def test_a_crawl_with_a_dictionary():
    records = [
        response(f"http://a/{n}", "text/html", page(prose(3, n)).encode()) for n in range(99)
    ]
    shared = zstd.train_dict(records, 2000)
    head = b"\x5d\x2a\x4d\x18" + len(shared.dict_content).to_bytes(4, "little")
    record = response("http://a", "text/html", page(STORY).encode())
    crawl = head + shared.dict_content + zstd.compress(record, zstd_dict=shared)
    assert text_of("a.warc.zst", crawl) == STORY


def test_modules_with_one_licence_are_all_kept_and_a_copy_is_named():
    header = "".join(f"# {line}\n" for line in prose(30).splitlines())
    for number in range(40):
        write(Path(f"in/m{number}.py"), f"{header}\ndef f{number}(x):\n    return x * {number}\n")
    shutil.copy("in/m0.py", "in/z.py")
    prepare("in")
    assert len(kept()) == 40
    assert skipped()["in/z.py"]["reason"] == "exact duplicate"


def wiki(source):
    page = f"<page><title>T</title><revision><text>{html.escape(source)}</text></revision></page>"
    return f'<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/">{page}</mediawiki>'


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        (
            "a.rtf",
            r"{\rtf1 10{\super 16} in 1921{\super\chftn}{\footnote Note.}{\v no}{\deleted no}!}",
            "10¹⁶ in 1921!\nNote.",
        ),
        ("a.pdf", pdf("It is 10) Tj /F1 8 Tf 5 Ts (16) Tj /F1 12 Tf 0 Ts ( of A4"), "10¹⁶ of A4"),
        ("a.pdf", pdf("It is H) Tj /F1 8 Tf -2 Ts (2) Tj /F1 12 Tf 0 Ts (O"), "It is H₂O"),
        (
            "a.pdf",
            pdf("It is x) Tj /F1 8 Tf 5 Ts (n) Tj /F1 12 Tf 0 Ts (, or less"),
            "x^n, or less",
        ),
        ("a.pdf", pdf("It is in) Tj /F1 8 Tf ( small type"), "It is in small type"),
        ("a.epub", epub(["<p>x<sup>a</sup> in the XIX<sup>e</sup></p>"]), "xᵃ in the XIXᵉ"),
        (
            "a.epub",
            epub(["<ol type=I start=4><li>A<li><p>B</p></ol>"]),
            "IV. A\n\nV. B",
        ),
        ("a.pdf", pdf("It is of ) Tj /F1 8 Tf 5 Ts (235) Tj /F1 12 Tf 0 Ts (U"), "It is of ²³⁵U"),
        ("a.pdf", pdf(r"It is in-) Tj 0 -14 Td (ter-) Tj 0 -14 Td (national"), "is international"),
        ("a.epub", epub(["<p>A</p><ol style='list-style:none'><li>1. B</ol>"]), "A\n\n1. B"),
        ("a.epub", epub(["<p>A<br/><span style='display:block'>B<br/></span>C</p>"]), "A\nB\nC"),
        ("a.epub", epub(["<p><span style='float:left'>1</span>984 came</p>"]), "1984 came"),
        ("a.epub", epub(["<p>10<sup><span style='vertical-align:super'>2</span></sup>"]), "10²"),
        ("a.epub", epub(["<p>10<sup>16</sup></p><div hidden=''><p>no</p></div>"]), "10¹⁶"),
        ("a.xml", wiki("<math>f''(x)</math> in 1914{{ndash}}18[[de:T]]"), "$f''(x)$ in 1914–18"),
        ("a.xml", wiki("<code>f('')</code> {{convert|5|ft|11|in}}"), "f('') 5 ft 11 in"),
        ("a.srt", "1\n0:01,0 --> 0:02,0\n<I>No</I>\n2\n5:00,0 --> 5:01,0\nNo\n", "No\nNo"),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_every_format_shows_what_a_reader_sees(name, content, wanted):
    assert text_of(name, content).endswith(wanted)


def test_a_book_is_read_as_its_style_sheet_shows_it():
    sheet = """p[*|type="a"] { display: none } span { display: inline }
        p .up { vertical-align: super } .key { display: none }
        .line { float: right } .verse { margin-right: 1em } .first::before { display: none }"""
    chapter = """<link rel="stylesheet" href="../b.css"/><p><span class="verse">7</span><span
        class="first">It</span> was 10<span class="up">6</span><span class="key">no</span>,<span
        class="line">20</span></p>"""
    assert text_of("a.epub", epub([chapter], **{"O/b.css": sheet})) == "7 It was 10⁶,"


def test_a_word_file_keeps_the_numbers_of_its_clauses():
    def level(depth, form, text):
        parts = f'<start w:val="1"/><numFmt w:val="{form}"/><lvlText w:val="{text}"/>'
        return f'<lvl w:ilvl="{depth}">{parts}</lvl>'

    def item(text, depth, number=1):
        numbered = f'<numPr><ilvl w:val="{depth}"/><numId w:val="{number}"/></numPr>'
        return f"<p><pPr>{numbered}</pPr><r><t>{text}</t></r></p>"

    levels = level(0, "decimal", "%1.") + level(1, "lowerLetter", "%1(%2)")
    scheme = '<abstractNumId w:val="0"/>'
    again = '<lvlOverride w:ilvl="0"><startOverride w:val="1"/></lvlOverride>'
    styled = '<p><pPr><pStyle w:val="Clause"/></pPr><r><t>Term</t></r></p>'
    parts = {
        "numbering": f'<abstractNum w:abstractNumId="0">{levels}</abstractNum>'
        f'<num w:numId="1">{scheme}</num><num w:numId="2">{scheme}{again}</num>',
        "styles": '<style w:styleId="Clause"><pPr><numPr><numId w:val="1"/></numPr></pPr></style>',
        "document": item("Rent", 0) + item("Sum", 1) + item("Day", 1) + styled + item("End", 1),
    }
    parts["numbering"] += f'<num w:numId="3">{scheme}{again}</num>'
    parts["document"] += item("Fee", 1, 3) + item("Annex", 0, 2)
    opening = f'<all xmlns="{WORD}" xmlns:w="{WORD}">'
    stored = zipped({f"word/{name}.xml": f"{opening}{part}</all>" for name, part in parts.items()})
    wanted = ["1. Rent", "1(a) Sum", "1(b) Day", "2. Term", "2(a) End", "2(b) Fee", "1. Annex"]
    assert text_of("a.docx", stored).split("\n\n") == wanted


def test_an_open_document_keeps_the_numbers_of_its_lists():
    scheme = """<list-style name="L"><level level="1" num-format="I" num-suffix="."/><level
        level="2" num-format="a" display-levels="2"/></list-style>"""
    inner = "<list><list-item><p>Sum</p></list-item></list>"
    body = f'<list style-name="L"><list-item><p>Rent</p>{inner}</list-item></list>'
    body += (
        '<list style-name="L" continue-numbering="true"><list-item><p>Term</p></list-item></list>'
    )
    body += '<list style-name="L"><list-item><p>Annex</p></list-item></list>'
    stored = zipped({"content.xml": f"<d>{scheme}<body>{body}</body></d>"})
    assert text_of("a.odt", stored).split("\n\n") == ["I. Rent", "I.a Sum", "II. Term", "I. Annex"]


def test_every_text_of_a_message_is_read():
    message = EmailMessage()
    message.set_content("Before.")
    message.add_attachment(bytes(9), "image", "png", disposition="inline")
    message.add_attachment("After.", disposition="inline")
    assert text_of("a.eml", message.as_bytes()) == "Before.\n\nAfter."
