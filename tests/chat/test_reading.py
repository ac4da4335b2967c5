"""Every usual layout of conversations gives the same ones, and a broken one is named."""

import csv
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from lmp.config.catalog import draft
from lmp.data.chat_template import Message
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
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [{"role": m["role"], "parts": [{"text": m["content"]}]} for m in MESSAGES[1:]],
    },
    "bedrock": {
        "system": [{"text": SYSTEM}],
        "messages": [m | {"content": [{"text": m["content"]}]} for m in MESSAGES[1:]],
    },
    "repeated": {"prompt": C, "chosen": MESSAGES, "rejected": MESSAGES[:3]},
    "beside": {"messages": MESSAGES[:-1], "chosen": MESSAGES[-1], "rejected": MESSAGES[2]},
    "transcript": {
        "system": SYSTEM,
        "chosen": f"\n\nHuman: {A}\n\nAssistant: {B}\n\nHuman: {C}\n\nAssistant: {D}",
    },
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
    return [[turn.stored() for turn in turns] for _, turns in dataset(path, **data).train[0]]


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
        ([{"role": "judge", "content": "7"}], "has a turn with the role 'judge'"),
        (talk("Hi", [{"type": "image"}]), "holds {'type': 'image'}"),
        ([*talk("Hi"), {"role": "assistant", "content": "No", "weight": 0}], "has no reply"),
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
    with pytest.raises(InputError, match=r"data\.field"):
        dataset(talks, pairs)
    assert read(pairs, field="text") == [WANTED[3:]] * 3


def test_a_message_in_each_row_is_explained(tmp_path):
    with pytest.raises(InputError, match="one message in each row"):
        dataset(save(tmp_path / "one.json", MESSAGES))


def only(tmp_path, row, name="x.jsonl", **data):
    """Return the turns of a row, and what is said about its file."""
    found = dataset(save(tmp_path / name, [row]), **data)
    return [turns for _, turns in found.train[0]], found.describe()[0]


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}, {"train": False}])
def test_a_marked_reply_is_context_only(tmp_path, mark):
    (turns,), _ = only(tmp_path, {"messages": [*MESSAGES[:2], MESSAGES[2] | mark, *MESSAGES[3:]]})
    assert [turn.content for turn in turns if turn.is_learned_reply] == [D]
    assert [turn[:2] for turn in turns] == WANTED


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_badly_rated_row_is_left_out_and_counted(tmp_path, suffix):
    rows = [{"prompt": C, "completion": reply, "label": reply == D} for reply in (D, "No", D)]
    path = save(tmp_path / f"x.{suffix}", rows)
    assert read(path) == [WANTED[3:]] * 2
    assert "1 badly rated row" in dataset(path).describe()[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*talk(C), {"role": "assistant", "content": D, "reasoning_content": A}]},
        {"messages": [*talk(C), {"role": "assistant", "content": D, "thinking": A}]},
        {"messages": talk(C, [{"type": "thinking", "thinking": A}, {"type": "text", "text": D}])},
        {"Question": C, "Complex_CoT": A, "Response": D},
    ],
)
def test_reasoning_is_read(tmp_path, row):
    assert only(tmp_path, row)[0] == [(Message("user", C), Message("assistant", D, A))]


def test_what_is_not_read_is_counted(tmp_path):
    parts = [{"type": "input_text", "text": text} for text in (A, C)]
    turns = [{"role": "user", "content": parts, "mood": "glad", "id": 3}, *talk(A, D, C)[1:]]
    (found,), said = only(tmp_path, {"messages": turns})
    assert found[0].content == f"{A}\n{C}"
    assert said.endswith('1 unread "mood" value, 1 last turn without a reply to learn')


def test_tool_calls_are_read_alike_from_openai_and_sharegpt(tmp_path):
    call, tool = {"name": "add", "arguments": '{"a": 1}'}, {"name": "add", "parameters": {}}
    openai = [*talk(C), {"role": "assistant", "tool_calls": [{"function": call}]}]
    openai += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": D}]
    speakers = ["human", "function_call", "observation", "gpt"]
    values = zip(speakers, [C, json.dumps(call), "3", D], strict=True)
    sharegpt = [{"from": speaker, "value": value} for speaker, value in values]
    (turns,), _ = only(tmp_path, {"messages": openai, "tools": [tool]})
    assert only(tmp_path, {"conversations": sharegpt, "tools": json.dumps([tool])})[0] == [turns]
    assert json.loads(turns[1].tool_calls)[0]["function"]["arguments"] == {"a": 1}
    assert json.loads(turns[0].tools) == [{"type": "function", "function": tool}]


@pytest.mark.parametrize("answers", [[0, 2], [1, 3], ["A", "C"], ["one", "three"]])
def test_a_quiz_is_answered_with_the_text_of_its_choice(tmp_path, answers):
    rows = [{"question": A, "choices": ["one", "two", "three"], "answer": own} for own in answers]
    asked = "user", f"{A}\nA. one\nB. two\nC. three"
    wanted = [[asked, ("assistant", text)] for text in ("one", "three")]
    assert read(save(tmp_path / "x.jsonl", rows)) == wanted


def test_chatgpts_export_gives_the_branch_that_was_shown(tmp_path):
    def node(parent, role, text):
        return {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": text}}}

    nodes = {"0": {"parent": None}, "1": node("0", "system", [""]), "2": node("1", "user", [C, {}])}
    nodes |= {"old": node("2", "assistant", ["No"]), "3": node("2", "assistant", [D])}
    (turns,), said = only(tmp_path, {"mapping": nodes, "current_node": "3"}, "conversations.json")
    assert [turn.stored() for turn in turns] == WANTED[3:]
    assert "1 replaced message, 1 attachment" in said


def test_telegrams_export_is_split_at_long_pauses(tmp_path):
    said = [(1, 0, A), (2, 1, "Me"), (2, 2, ["T", {"text": "om"}]), (1, 10**5, C), (2, 10**5, D)]
    messages = [
        {"type": "message", "date": "", "date_unixtime": str(time), "text": text}
        | {"from": f"P{sender}", "from_id": f"user{sender}"}
        for sender, time, text in said
    ]
    chat = {"name": "P2", "type": "personal_chat", "id": 2, "messages": messages}
    wanted = [[("user", A), ("assistant", "Me\nTom")], WANTED[3:]]
    (path := tmp_path / "result.json").write_text(json.dumps(chat))
    assert read(path) == wanted
    path.write_text(json.dumps(chat | {"type": "private_group"}))
    with pytest.raises(InputError, match=r"P1, P2.*data\.pair_field"):
        read(path)
    assert read(path, pair_field="P2") == wanted


def test_open_assistants_trees_give_the_best_replies(tmp_path):
    flat = [("q", None, "prompter", C, None), ("b", "q", "assistant", "No", 1)]
    flat += [("a", "q", "assistant", D, 0)]
    keys = "message_id", "parent_id", "role", "text", "rank"
    rows = [dict(zip(keys, row, strict=True)) for row in flat]
    assert read(save(tmp_path / "flat.parquet", rows)) == [WANTED[3:]]
    tree = {"message_tree_id": "q", "prompt": rows[0] | {"replies": rows[1:]}}
    assert read(save(tmp_path / "trees.jsonl", [tree] * 2)) == [WANTED[3:]] * 2


def test_a_workbook_is_a_table(tmp_path):
    book = openpyxl.Workbook()
    for row in [("question", "answer"), (C, 3), (C, 3)]:
        book.active.append(row)
    book.active.append((C, 0.19))
    book.active["B4"].number_format = "0%"
    for line in ("Read me", "Ask Ann about these."):
        (book["Notes"] if "Notes" in book else book.create_sheet("Notes", 0)).append([line])
    book.save(tmp_path / "faq.xlsx")
    assert read(tmp_path / "faq.xlsx") == [WANTED[3:]] * 2 + [[WANTED[3], ("assistant", "19%")]]


def test_a_column_that_is_not_read_is_named_and_a_picture_is_refused(tmp_path):
    rows = [{"messages": MESSAGES, "documents": f"{A} {n}", "label": n % 2} for n in range(4)]
    found = dataset(save(tmp_path / "x.jsonl", rows))
    assert '"documents"' in found.warnings()[0] and "2 badly rated" in found.describe()[0]
    with pytest.raises(InputError, match='has "images"'):
        read(save(tmp_path / "y.jsonl", [{"messages": MESSAGES, "images": ["a.png"]}]))
    (path := tmp_path / "z.json").write_text(json.dumps({"messages": MESSAGES}, indent=1))
    assert read(path) == [WANTED]
