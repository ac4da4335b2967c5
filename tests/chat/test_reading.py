"""Every usual layout of conversations gives the same ones, and a broken one is named."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.tasks.spec import open_dataset
from tests.chat.support import talk

SYSTEM, A, B, C, D = "Be brief.", "Who is there?", 'Me, "Tom".\nHi', "Add these\n\n1 and 2", "3"
WANTED = [("system", SYSTEM), ("user", A), ("assistant", B), ("user", C), ("assistant", D)]
MESSAGES = talk(A, B, C, D, system=SYSTEM)
SPEAKERS = {"user": "human", "assistant": "gpt"}
LAYOUTS = {
    "messages": {"id": 7, "messages": [*MESSAGES, {"role": "user", "content": "Unanswered."}]},
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    },
    "lists": {"messages": {key: [m[key] for m in MESSAGES] for key in ("role", "content")}},
    "sharegpt": {
        "system": SYSTEM,
        "conversations": [
            {"from": SPEAKERS[m["role"]], "value": m["content"]} for m in MESSAGES[1:]
        ],
    },
    "alpaca": {"instruction": "Add these", "input": "1 and 2", "output": D, "text": "All in one."}
    | {"history": [[A, B]], "system": SYSTEM},
    "trl": {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]},
}
PAIRS = [("prompt", "completion"), ("Question", "Answer"), ("input", "output")]


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(rows)
    else:
        lines = [json.dumps(rows, indent=1)] if path.suffix == ".json" else map(json.dumps, rows)
        path.write_text("\n".join(lines))
    return path


def dataset(*paths, **data):
    settings = {f"data.{key}": value for key, value in data.items()}
    return open_dataset(draft({"task.kind": "chat", "data.train": [*map(str, paths)]} | settings))


def read(path, **data):
    return [list(turns) for _, turns in dataset(path, **data).train[0]]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_every_layout_in_every_format(tmp_path, suffix):
    for name, row in LAYOUTS.items():
        assert read(save(tmp_path / f"{name}.{suffix}", [row] * 3)) == [WANTED] * 3, name
    for prompt, reply in PAIRS:
        path = save(tmp_path / f"{prompt}.{suffix}", [{prompt: C, reply: 3}] * 3)
        assert read(path) == [WANTED[3:]] * 3, prompt


def test_columns_with_other_names_are_shown_and_can_be_chosen(tmp_path):
    path = save(tmp_path / "faq.csv", [{"frage": C, "antwort": D}] * 3)
    with pytest.raises(InputError, match=r"(?s)frage: .*data\.field"):
        read(path)
    assert read(path, field="frage", pair_field="antwort") == [WANTED[3:]] * 3
    path = save(tmp_path / "preferred.jsonl", [{"chosen": MESSAGES, "rejected": MESSAGES[:3]}] * 3)
    assert read(path, field="chosen") == [WANTED] * 3
    with pytest.raises(InputError, match='"answer" or "response"'):
        read(save(tmp_path / "two.jsonl", [{"question": A, "answer": B, "response": D}] * 3))


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (talk("Only a question"), "has no reply"),
        (talk("Hi", " "), "has an empty turn of the assistant"),
        ([{"role": "tool", "content": "7"}], "has a turn with the role 'tool'"),
        (talk("Hi", [{"type": "image"}]), "holds {'type': 'image'}"),
        ([*talk("Hi"), {"role": "assistant", "content": "No", "weight": 0}], "has a tool call or"),
        ("Hi", "has no list of messages"),
    ],
)
def test_a_broken_conversation_is_named_and_counted(tmp_path, messages, problem):
    rows = [{"messages": MESSAGES}] * 30
    found = dataset(save(tmp_path / "few.jsonl", [*rows[:2], {"messages": messages}, *rows]))
    assert f"few.jsonl, line 3 {problem}" in found.warnings()[0]
    assert found.describe()[0].endswith('32 conversations; field "messages"; skipped 1 bad row')
    with pytest.raises(InputError, match=r"(?s)too many.*many\.jsonl, line 2"):
        dataset(save(tmp_path / "many.jsonl", [rows[0], {"messages": messages}]))


def test_a_line_of_spaces_is_no_fault(tmp_path):
    (path := tmp_path / "faq.csv").write_text(f"question,answer\n{A},{D}\n   \n{A},{D}\n")
    assert read(path) == [[("user", A), ("assistant", D)]] * 2


def test_plain_text_is_told_from_conversations(tmp_path, text, talks):
    table = save(tmp_path / "books.jsonl", [{"text": A, "title": B}] * 3)
    lines = dataset(text, talks, table).describe()
    assert ["27 conversations" in lines[0], lines[1].endswith("as plain text")] == [True, True]
    with pytest.raises(InputError, match="--task causal"):
        dataset(table)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "cell",
    [
        {"role": "user", "content": "Hi", "age": 3},
        {"from": "Tom", "to": "Ann", "text": "Hi"},
        [{"name": "Ann", "role": "user"}],
    ],
)
def test_a_prompt_or_reply_that_is_json_stays_text(tmp_path, suffix, cell):
    row = dict.fromkeys(("prompt", "completion"), text := json.dumps(cell))
    assert read(save(tmp_path / f"x.{suffix}", [row] * 3))[0] == [
        ("user", text),
        ("assistant", text),
    ]


def test_no_part_of_a_conversation_is_passed_over(tmp_path):
    row = {"messages": MESSAGES[:-1], "completion": D}
    assert read(save(tmp_path / "last.jsonl", [row] * 3)) == [WANTED] * 3
    row = {"instruction": "Add these", "input": "1", "context": "2", "output": D}
    assert read(save(tmp_path / "both.jsonl", [row] * 3))[0][0] == ("user", "Add these\n\n1\n\n2")


def test_conversations_are_not_taken_for_plain_text(tmp_path, talks):
    pairs = save(tmp_path / "pairs.csv", [{"text": C, "response": D}] * 3)
    parts = [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in MESSAGES]
    gemini = save(tmp_path / "gemini.jsonl", [{"contents": parts}] * 3)
    for path, field, wanted in (pairs, "text", WANTED[3:]), (gemini, "contents", WANTED):
        with pytest.raises(InputError, match=r"data\.field"):
            dataset(talks, path)
        assert read(path, field=field) == [wanted] * 3


def test_a_message_in_each_row_is_explained(tmp_path):
    with pytest.raises(InputError, match="one message in each row"):
        dataset(save(tmp_path / "one.json", MESSAGES))
