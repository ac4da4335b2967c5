"""Choosing columns: the same for every task, in any container, at any size and in any order."""

import csv
import json
import random

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from lmp.errors import InputError
from tests.data.support import dataset_of, examples, json_lines, quick, read, table, write

ENGLISH = [f"Goats sleep for {n} days." for n in range(30)]
GERMAN = [f"Ziegen schlafen {n} Tage lang." for n in range(30)]
PAIRS = list(zip(ENGLISH, GERMAN, strict=True))
CONTAINERS = ["csv", "tsv", "jsonl", "json", "wrapped.json", "parquet", "arrow"]


def save(path, rows):
    """Write dicts in the container that the suffix of `path` names."""
    kind = path.name.partition(".")[2]
    if kind in ("parquet", "arrow"):
        writer = parquet.write_table if kind == "parquet" else feather.write_feather
        writer(pyarrow.Table.from_pylist(rows), path)
        return path
    if kind in ("csv", "tsv"):
        cells = [rows[0].keys(), *(row.values() for row in rows)]
        return write(path, table(cells, delimiter="," if kind == "csv" else "\t"))
    if kind == "jsonl":
        return write(path, "\n".join(map(json.dumps, rows)))
    return write(path, json.dumps(rows if kind == "json" else {"version": "1", "data": rows}))


def columns(**values):
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def test_short_pairs_beside_a_credit_are_shown_and_the_remedy_works(tmp_path):
    rows = [(f"Go{'!' * n}", f"走{'！' * n}", f"Free to share, entry {n}") for n in range(1, 30)]
    path = write(tmp_path / "a.tsv", table(rows, delimiter="\t"))
    with pytest.raises(InputError, match=r'(?s)1: "Go!".*2: "走！".*3: "Free.*data\.field=NAME'):
        dataset_of("translate", path)
    named = dataset_of("translate", path, data_field="1", data_pair_field="2")
    assert examples(named) == [row[:2] for row in rows]


@pytest.mark.parametrize("credit", ["", "\tCC-BY 2.0 (France) Attribution: tatoeba.org #{}"])
def test_pairs_with_tabs_are_a_table_under_any_name(tmp_path, credit):
    lines = [f"{en}\t{de}{credit.format(n)}\n" for n, (en, de) in enumerate(PAIRS)]
    paths = [write(tmp_path / f"{n}.txt", "".join(lines)) for n in range(2)]
    assert examples(dataset_of("translate", paths[0])) == PAIRS
    assert examples(dataset_of("translate", *paths)) == PAIRS * 2


@pytest.mark.parametrize(
    "rows",
    [
        columns(source=["en"] * 30, target=["de"] * 30, source_text=ENGLISH, target_text=GERMAN),
        columns(english=ENGLISH, german=GERMAN, source=["wiki", "news", "wiki"] * 10),
        columns(source=[f"s{n:03}" for n in range(30)], english=ENGLISH, german=GERMAN),
        columns(target=GERMAN, english=ENGLISH, note=["the same few words"] * 30),
    ],
)
def test_constant_and_counting_columns_are_not_sides(tmp_path, rows):
    assert examples(dataset_of("translate", save(tmp_path / "a.csv", rows))) == PAIRS


def test_a_dictionary_keeps_its_direction_though_its_headwords_repeat(tmp_path):
    words = ["".join(random.Random(n).choices("abcdef", k=8)) for n in range(300)]
    rows = columns(headword=words[:60] * 4, meaning=words[60:])
    assert examples(dataset_of("translate", save(tmp_path / "a.csv", rows)))[0] == (
        words[0],
        words[60],
    )


@pytest.mark.parametrize("header", [True, False])
def test_two_candidates_for_the_label_are_shown(tmp_path, header):
    rows = [(f"kind{n % 3}", text, "*" * (n % 2), n % 2) for n, text in enumerate(ENGLISH)]
    names = ["category", "text", "mark", "sentiment"] if header else ["1", "2", "3", "4"]
    path = write(tmp_path / "a.csv", table([names] * header + rows))
    with pytest.raises(InputError, match=f'(?s)in "{names[0]}" or "{names[3]}".*"kind0", "kind1"'):
        dataset_of("classify", path)
    found = examples(dataset_of("classify", path, data_label_field=names[3]))
    assert found == [((text,), str(n % 2)) for n, text in enumerate(ENGLISH)]


def test_a_cell_named_text_is_no_header(tmp_path):
    rows = columns(message=[*ENGLISH[:10], "on my way", *GERMAN], kind=["email"] * 41)
    rows[10]["kind"] = "text"
    assert read(save(tmp_path / "a.csv", rows)) == [row["message"] for row in rows]
    with pytest.raises(InputError, match="no evident text"):
        read(save(tmp_path / "a.csv", [row | {"message": ""} for row in rows]))


@pytest.mark.parametrize("size", [3, 5000])
def test_two_arrays_are_refused_at_any_size_until_one_is_named(tmp_path, caplog, size):
    news, blogs = [{"text": "news " * 200}] * size, [{"text": text} for text in ENGLISH]
    path = write(tmp_path / "a.json", json.dumps({"news": news, "blogs": blogs}))
    with pytest.raises(InputError, match=r"news\.text, blogs\.text.*data\.field"):
        read(path)
    assert examples(dataset_of("causal", path, data_field="blogs.text")) == ENGLISH
    assert '"news" in' in caplog.text


@pytest.mark.parametrize("gap", [1, 2500])
def test_a_late_quote_swallows_no_rows(tmp_path, gap):
    texts = ['"Well, no"', *["plain"] * gap, '"I shall go', *ENGLISH, 'and not come back"']
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(write(tmp_path / "a.tsv", content)) == texts


@pytest.mark.parametrize("before", [10, 300])
def test_a_key_that_changes_midway_is_named(tmp_path, before):
    later = json_lines(GERMAN).replace('"text"', '"content"')
    path = write(tmp_path / "a.jsonl", json_lines(ENGLISH[:1] * before) + later)
    with pytest.raises(InputError, match=f'line {before + 1} has its text in "content"'):
        read(path)
    named = dataset_of("causal", path, data_field="content")
    assert examples(named) == GERMAN
    assert f'{before} rows without "content"' in named.describe()[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "Hello there, you."}]},
        {"question": "How many goats are there?", "answer": "3"},
        {"instruction": "Name a large animal.", "input": "", "output": "A whale is one."},
    ],
)
def test_conversations_are_noticed_whether_read_or_refused(tmp_path, caplog, row):
    try:
        dataset_of("causal", save(tmp_path / "a.jsonl", [row]))
        said = caplog.text
    except InputError as error:
        said = str(error)
    assert "--task chat" in said


def _row(number, text, other):
    passage = f"{text} Ada{number} left."
    return {
        "causal": (
            {"n": number, "remark": f"{text} and so on, {number}", "mood": "ab"[number % 2]}
        ),
        "classify": {"n": number, "remark": f"{text} said {number}", "mood": "ab"[number > 1]},
        "translate": {"n": number, "left": f"{text} l {number}", "right": f"{other} r {number}"},
        "span": {"context": passage, "question": f"Who, {other}?", "answers": f"Ada{number}"},
        "tag": {"tokens": f"Ada{number} left", "tags": "B-PER O"},
    }


def _expected(task, row):
    values = list(row.values())
    if task == "span":
        passage, question, answer = values
        return question, passage, [(passage.index(answer), answer)], passage
    if task == "tag":
        return values[0].split(), values[1].split()
    return {"causal": values[1], "classify": ((values[1],), values[2])}.get(task, (*values[1:],))


phrases = st.text('ab é,;"|', max_size=8).map(lambda text: f"x{text}x")


@pytest.mark.parametrize("task", ["causal", "classify", "translate", "span", "tag"])
@settings(quick, max_examples=20)
@given(
    texts=st.lists(phrases, min_size=2, max_size=5),
    size=st.sampled_from([6, 40, 450]),
    order=st.integers(0, 9),
    container=st.sampled_from(CONTAINERS),
)
def test_a_table_reads_the_same_at_any_size_in_any_order_and_container(
    scratch, task, texts, size, order, container
):
    rows = [_row(n, texts[n % len(texts)], texts[0])[task] for n in range(size)]
    if order:
        random.Random(order).shuffle(rows)
    else:  # The first rows of a table that is sorted by its label show only one.
        rows.reverse()
    if (task, container) == ("tag", "tsv"):  # That is a CoNLL file.
        container = "csv"
    found = examples(dataset_of(task, save(scratch / f"{task}.{container}", rows)))
    assert found == [_expected(task, row) for row in rows]


def test_numbers_under_the_name_text_are_not_taken_beside_prose(tmp_path):
    path = save(tmp_path / "a.csv", columns(text=range(30), review=ENGLISH))
    with pytest.raises(InputError, match='"text" or "review"'):
        read(path)
    assert read(path, field="review") == ENGLISH
    assert read(save(tmp_path / "b.csv", columns(text=range(3)))) == ["0", "1", "2"]


@pytest.mark.parametrize("shape", ["R with commas", "R with tabs", "lists"])
def test_labelled_texts_as_r_and_dictionaries_save_them(tmp_path, shape):
    labels = ["yes", "no"] * 15
    rows = [("text", "label"), *zip(range(1, 31), ENGLISH, labels, strict=True)]
    name, content = {
        "R with commas": ("a.csv", table(rows, quoting=csv.QUOTE_ALL)),
        "R with tabs": ("a.tsv", table(rows, quoting=csv.QUOTE_ALL, delimiter="\t")),
        "lists": ("a.json", json.dumps({"text": ENGLISH, "label": labels})),
    }[shape]
    path = write(tmp_path / name, content)
    assert examples(dataset_of("classify", path)) == [((row[1],), row[2]) for row in rows[1:]]
    assert read(path) == ENGLISH


@pytest.mark.parametrize("indent", [None, 1])
def test_json_that_is_read_as_plain_text_is_pointed_out(tmp_path, indent):
    records = columns(review=ENGLISH)
    content = json.dumps(records, indent=1) if indent else "\n".join(map(json.dumps, records))
    (warning,) = dataset_of("causal", write(tmp_path / "a.txt", content)).warnings()
    assert "end its name in .json" in warning
    assert read(write(tmp_path / "a.json", content)) == ENGLISH


def test_prose_that_opens_with_a_record_is_prose(tmp_path):
    content = "\n".join(['{"text": "Hello"} is what a record looks like.', *ENGLISH])
    assert read(write(tmp_path / "a.txt", content)) == [content]
