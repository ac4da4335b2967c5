"""CSV and TSV, as programs write them and as people save them."""

import csv
import gzip

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lmp.data.readers import ReadStats
from lmp.errors import InputError
from tests.data.support import TEXTS, quick, read, saved_as, table, write

BODY = [[text, number, f"2024-03-1{number}"] for number, text in enumerate(TEXTS)]


def layouts(name):
    header = [name, "stars", "date"]
    rows = [header, *BODY]
    return {
        "commas": table(rows),
        "semicolons": table(rows, delimiter=";"),
        "tabs": table(rows, delimiter="\t"),
        "bars": table(rows, delimiter="|"),
        "all quoted": table(rows, quoting=csv.QUOTE_ALL),
        "hint for Excel": "sep=;\n" + table(rows, delimiter=";"),
        "title": table([["Reviews, spring 2024"], [], *rows]),
        "padded title": table([["Reviews", "", ""], ["", "", ""], *rows], delimiter=";"),
        "capitals": table([[cell.title() for cell in header], *BODY]),
        "padded names": table([[f" {cell} " for cell in header], *BODY]),
        "empty rows": table([header, [], *BODY[:2], ["", "", ""], *BODY[2:], []]),
        "empty columns": table([*row, "", ""] for row in rows),
        "index of pandas": table([number or "", *row] for number, row in enumerate(rows)),
        "joined files": table([header, *BODY[:2], header, *BODY[2:]]),
        "totals": table([*rows, ["Total", 10, ""], []]),
        "code fence": f"```csv\n{table(rows)}```\n",
        "rows end in CR": table([header, *BODY], lineterminator="\r\n").replace("\r\n", "\r"),
        "one column": table(row[:1] for row in rows),
    }


@pytest.mark.parametrize("layout", layouts("text"))
@pytest.mark.parametrize("name", ["text", "review"])
@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_layouts(tmp_path, suffix, name, layout):
    assert read(write(tmp_path / f"a.{suffix}", layouts(name)[layout])) == TEXTS


def test_a_table_needs_no_header(tmp_path):
    path = write(tmp_path / "a.csv", table(BODY))
    assert read(path) == read(path, field="1") == TEXTS


def test_a_short_first_row_is_no_header_if_its_label_comes_again(tmp_path):
    texts = ["great film", "far too long for me", "it was fine I suppose"]
    content = table(zip(texts, ["good", "bad", "good"], strict=True))
    assert read(write(tmp_path / "a.csv", content)) == texts


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_cells_arrive_unchanged(tmp_path, suffix):
    cells = ["null", "NA", "007", "1e3", "TRUE", " a ", 'a "b"', "a\n\nb", "=1+1", "long " * 40_000]
    assert read(write(tmp_path / f"a.{suffix}", saved_as(suffix, cells))) == cells


def test_quotes_are_text_in_a_tsv_that_knows_no_quoting(tmp_path):
    texts = ['"Stop," she said', 'a 5" nail', '"never closed', '"wholly quoted"', "plain"]
    content = "sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read(write(tmp_path / "a.tsv", content)) == texts


def test_a_quoted_line_break_is_kept_where_each_line_looks_like_a_row(tmp_path):
    texts = ["Dear Ann\nThank you, and goodbye", "Yours"]
    assert read(write(tmp_path / "a.csv", saved_as("csv", texts))) == texts


def test_quotes_are_text_in_a_csv_that_knows_no_quoting(tmp_path):
    content = 'id,text\n1,"Stop" she said\n2,a 5" nail\n'
    assert read(write(tmp_path / "a.csv", content)) == ['"Stop" she said', 'a 5" nail']


def test_total_is_text_anywhere_but_in_the_last_row(tmp_path):
    stats = ReadStats()
    assert read(write(tmp_path / "a.csv", "text,n\ntotal,1\nb,2\nTotal,3\n"), stats) == [
        "total",
        "b",
    ]
    assert "skipped 1 totals row" in stats.remarks()


@pytest.mark.parametrize(
    ("row", "problem"),
    [("2,one, two", "line 3 has 3 cells"), ('2,"open\n3,b', "line 3 has a stray")],
)
def test_a_broken_row_is_reported_with_its_line(tmp_path, row, problem):
    with pytest.raises(InputError, match=problem):
        read(write(tmp_path / "a.csv", f'id,text\n1,"a, b"\n{row}\n'))


def test_a_missing_column_lists_those_there_are(tmp_path):
    with pytest.raises(InputError, match=r'(?s)no column "body".*id: "0", "1".*text: "The café'):
        read(write(tmp_path / "a.csv", saved_as("csv", TEXTS)), field="body")


@quick
@given(
    st.lists(st.text('ab ,;|\t"\n\\é', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_whatever_csv_writes_is_read_back(scratch, texts, delimiter, quoting):
    # Such a cell cannot be told from two rows of a TSV that knows no quoting.
    assume(delimiter != "\t" or not any("\n" in text and "\t" in text for text in texts))
    content = table([("id", "text"), *enumerate(texts)], delimiter=delimiter, quoting=quoting)
    assert read(write(scratch / "a.csv", content)) == texts


@pytest.mark.parametrize("name", ["dev.tsv", "train.tsv.gz"])
def test_sst2(corpora, name):
    content = (corpora / "sst2" / name).read_bytes()
    rows = (gzip.decompress(content) if name.endswith(".gz") else content).decode().split("\n")
    assert read(corpora / "sst2" / name) == [row.partition("\t")[0] for row in rows[1:-1]]
