import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmp.data.readers import ReadStats
from lmp.data.readers.json_records import JsonFile
from lmp.data.readers.listing import File
from lmp.errors import InputError
from tests.data.support import TEXTS, json_lines, quick, read, saved_as, write

RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
SHAPES = {
    "array": json.dumps(RECORDS),
    "lines": json_lines(TEXTS),
    "lines with commas": json_lines(TEXTS).replace("}\n", "},\n"),
    "joined files": json_lines(TEXTS[:2]).strip() + "\ufeff" + json_lines(TEXTS[2:]),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "comma after the last": json.dumps(RECORDS)[:-1] + ",]",
    "comment": "// exported on Monday\n" + json_lines(TEXTS),
    "comment before an array": "// exported on Monday\n" + json.dumps(RECORDS, indent=2),
    "code fence": f"```json\n{json.dumps(RECORDS, indent=2)}\n```\n",
    "fenced lines": f"```\n{json_lines(TEXTS)}```",
    "wrapped": json.dumps({"version": "1.0", "data": RECORDS}, indent=2),
    "by key": json.dumps({f"r{record['id']}": record for record in RECORDS}, indent=2),
    "by column": json.dumps({"text": dict(enumerate(TEXTS))}, indent=2),
    "split": json.dumps({"columns": ["id", "text"], "data": list(enumerate(TEXTS))}, indent=2),
    "strings": json.dumps(TEXTS, indent=2),
    "capitals": json_lines(TEXTS).replace('"text"', '"Text"', 2),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_shapes_under_either_suffix(tmp_path, suffix, shape):
    assert read(write(tmp_path / f"a.{suffix}", SHAPES[shape])) == TEXTS


def test_other_keys_may_change_type_and_empty_rows_are_counted(tmp_path):
    rows = ['{"text": "a", "x": 1}', "", '{"text": null, "x": "s"}', '{"x": [{}]}', '{"text": " "}']
    path, stats = (
        write(tmp_path / "a.jsonl", "\n".join([*rows, '{"x": {}, "text": "b"}'])),
        ReadStats(),
    )
    assert read(path, stats) == ["a", "b"]
    assert stats.remarks() == [
        'field "text"',
        'skipped 2 empty rows, 1 blank line, 1 row without "text"',
    ]


@pytest.mark.parametrize(
    "broken", ['{"text": "cut', "{'text': 'a'}", '{"text": "a"} b', '{"text": "a",}', "words"]
)
def test_a_broken_line_is_reported_with_file_and_line(tmp_path, broken):
    path = write(tmp_path / "a.jsonl", f"{json_lines('ab')}\n{broken}\n{json_lines('c')}")
    with pytest.raises(InputError, match=r"a\.jsonl, line 4 is not valid JSON"):
        read(path)


def test_an_array_cut_short_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.json, line 16 .*cut short"):
        read(write(tmp_path / "a.json", saved_as("json", TEXTS)[:-2]))


def test_half_an_emoji_is_replaced_and_reported(tmp_path):
    stats = ReadStats()
    assert read(write(tmp_path / "a.jsonl", r'{"text": "cut \ud83d"}'), stats) == ["cut \ufffd"]
    assert stats.repaired == {"broken character": 1}


def test_a_long_wrapped_array_is_read(tmp_path):
    texts = [f"{number} " * 2000 for number in range(1000, 2000)]
    content = json.dumps({"data": [{"text": text} for text in texts], "version": 1})
    assert read(write(tmp_path / "a.json", content)) == texts


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": "a1", "content": TEXTS[0], "title": "A few words here"}, None),
        ({"url": "http://example.org/a", "review": TEXTS[0], "stars": "5"}, None),
        ({"text": "other", "Body Text": TEXTS[0]}, "body_text"),
        ({"meta": {"story": TEXTS[0]}, "text": "other"}, "meta.story"),
        ({"turns": [{"said": TEXTS[0]}], "text": "other"}, "said"),
    ],
)
def test_choice_of_field(tmp_path, record, field):
    assert read(write(tmp_path / "a.jsonl", json.dumps(record)), field=field) == TEXTS[:1]


def test_an_ambiguous_field_lists_the_choices(tmp_path):
    path = write(tmp_path / "a.jsonl", json.dumps({"question": TEXTS[0], "answer": TEXTS[1]}))
    with pytest.raises(
        InputError, match=r'(?s)in "question" or "answer".*question: "The café.*data\.field'
    ):
        read(path)


def test_a_field_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'line 2 holds .* in "text", which is not text'):
        read(write(tmp_path / "a.jsonl", json_lines(["a", {"b": "c"}])))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@quick
@given(st.lists(st.dictionaries(st.text(), values, max_size=3)), st.integers(1, 40))
def test_an_array_in_any_chunks_is_what_json_reads(records, size):
    text = json.dumps(records * 20, indent=size % 2 or None)
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    found = JsonFile(lambda _: iter(chunks), File("a.json", 0, "json"), "").records(ReadStats())
    assert [record for _, record in found] == records * 20
