"""Each reply is trained after the tokens of transformers' generation prompt for it."""

import json
import random
import re
from importlib.resources import files

import numpy as np
import pytest

from lmp.data.chat_template import FIXED_DATE, ChatTemplate, Message
from lmp.data.tokenizers.imported import ImportedTokenizer
from lmp.tasks.chat.replies import Replies
from lmp.tasks.chat.sequences import write_sequences
from tests.chat.support import CHATML, talk, write_talks
from tests.chat.test_reading import dataset
from tests.interop.support import byte_level_tokenizer

PUBLISHED = ["qwen2_5", "qwen3", "llama3_2", "mistral_nemo", "mistral_7b_v0_3", "gemma3", "smollm2"]
PUBLISHED += ["deepseek_r1_distill", "phi3_5"]
DATE = FIXED_DATE.strftime("%d %b %Y")
WORDS = ["the", " cat", "\n", "\n\n", " ", ".", "é", "中", "Assistant:", "1", "sees"]
HIDES_THOUGHTS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content.split('</think>')[-1] }}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{% endif %}"
)


def both(source):
    """Return transformers' tokenizer and lmp's template, with the tokens that `source` uses."""
    if source in PUBLISHED:
        source = (files("trl") / "chat_templates" / f"{source}.jinja").read_text(encoding="utf-8")
    theirs = byte_level_tokenizer()
    names = re.findall(r"<[|｜][^<>|｜]+[|｜]>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>", source)
    theirs.add_tokens(sorted({*names}), special_tokens=True)
    theirs.add_tokens(["<think>", "</think>"])
    theirs.chat_template, theirs.bos_token = source, theirs.eos_token
    description, end = json.loads(theirs.backend_tokenizer.to_str()), theirs.eos_token_id
    return theirs, ChatTemplate(source, ImportedTokenizer.of(description, len(theirs), end, end))


def replies(template, turns):
    """Return the ids before each reply, and its text."""
    (laid_out,) = Replies(template).exact([tuple(turns)])
    found = []
    for ids, in_reply, _ in laid_out.sequences:
        edges = np.flatnonzero(np.diff(in_reply, prepend=False, append=False))
        found += [(ids[:start].tolist(), ids[start:end]) for start, end in edges.reshape(-1, 2)]
    return found, laid_out.left_out


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_tokens_before_each_reply(name):
    theirs, template = both(name)
    draw = random.Random(name)
    for _ in range(25):
        texts = ["".join(draw.choices(WORDS, k=draw.randint(0, 3))) + f"x{n}" for n in range(7)]
        given = talk(*texts[: 2 * draw.randint(1, 3)], system=draw.choice([None, texts[-1]]))
        turns = [Message(**own) for own in given]
        for number in range(len(turns) - 1, 0, -2):
            if draw.random() < 0.2:
                given[number]["reasoning_content"] = "Hmm."
                turns[number] = turns[number]._replace(reasoning="Hmm.")
            if draw.random() < 0.2 and number < len(turns) - 1:
                turns[number] = turns[number]._replace(learned=False)
        learned = [number for number, turn in enumerate(turns) if turn.is_learned_reply]
        for number, (before, reply) in zip(learned, replies(template, turns)[0], strict=True):
            wanted = theirs.apply_chat_template(
                given[:number], add_generation_prompt=True, date_string=DATE
            )
            assert before == wanted["input_ids"]
            assert theirs.decode(reply[:-1]).endswith(turns[number].content.strip())
            assert reply[-1] == template.reply_end_id


@pytest.mark.parametrize(
    "reply",
    [Message("assistant", "Four.", "Add."), Message("assistant", "<think>Add.</think>Four.")],
)
@pytest.mark.parametrize("source", ["qwen3", HIDES_THOUGHTS])
def test_reasoning_is_learned_in_every_reply(source, reply):
    theirs, template = both(source)
    found, left_out = replies(template, [Message("user", "Sum?"), reply] * 2)
    for _, ids in found:
        assert theirs.decode(ids).endswith("Add.\n</think>\n\nFour.<|im_end|>")
    assert (len(found), left_out) == (2, [])


def test_what_a_template_leaves_out_is_counted(tmp_path):
    _, template = both(
        CHATML.replace("for m in messages", "for m in messages if m.role != 'system'")
    )
    call = json.dumps([{"function": {"name": "add", "arguments": {}}}])
    user = Message("user", "Sum?")
    talks = [
        (Message("system", "Count."), user, Message("assistant", "Four.", "Add.")),
        (user, Message("assistant", "", tool_calls=call)),
    ]
    facts = write_sequences(zip("ab", talks, strict=True), template, 100, tmp_path)
    said = " ".join(line for line, _ in facts["remarks"])
    assert "reasoning of 1 of 2" in said and "system turn of 1 of 2" in said
    assert "the first is b. The model's chat template has no place for tool calls" in said


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_2", "mistral_nemo"])
def test_tool_calls_are_learned_and_their_results_are_not(name):
    theirs, template = both(name)
    tools = [{"type": "function", "function": {"name": "add", "description": "Sum."}}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]
    given = [*talk("Sum?"), {"role": "assistant", "content": "", "tool_calls": calls}]
    calls[0]["id"] = "call00000"
    given += [
        {"role": "tool", "content": "4", "tool_call_id": "call00000"},
        {"role": "assistant", "content": "Four."},
    ]
    turns = [Message(own["role"], own["content"]) for own in given]
    turns[0] = turns[0]._replace(tools=json.dumps(tools))
    turns[1] = turns[1]._replace(tool_calls=json.dumps(calls))
    found, left_out = replies(template, turns)
    options = {"add_generation_prompt": True, "date_string": DATE}
    wanted = [theirs.apply_chat_template(given[:n], tools, **options)["input_ids"] for n in (1, 3)]
    assert ([before for before, _ in found], left_out) == (wanted, [])
    assert '{"a": 2}' in theirs.decode(found[0][1])


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_the_work_grows_as_the_conversation_does(tmp_path, monkeypatch, name):
    _, template = both(name)
    render, work = template.render, []

    def counting(talks, **options):
        work[-1] += sum(map(len, talks := [*talks]))
        return render(talks, **options)

    monkeypatch.setattr(template, "render", counting)
    for count in (100, 1000):
        work.append(0)
        turns = (Message("user", "Sum?"), Message("assistant", "Four.")) * count
        write_sequences([("a", turns)], template, 256, tmp_path)
    assert work[1] < 12 * work[0]


def test_a_system_turn_that_fills_the_context_is_named(tmp_path):
    turns = (Message("user", "Sum?"), Message("assistant", "Four.")) * 2000
    talks = [("a", turns[:2]), ("b", (Message("system", "word " * 40_000), *turns))]
    facts = write_sequences(talks, both("smollm2")[1], 256, tmp_path)
    assert facts["sequences"] == 1
    assert re.match("Dropped 2,000 of 2,001 exchanges .* the first is b", facts["remarks"][0][0])


def test_sources_are_weighted(tmp_path):
    paths = [
        write_talks(tmp_path / f"{size}.jsonl", [talk(f"{size} {n}", "a") for n in range(size)])
        for size in (20, 200)
    ]
    opened = dataset(*paths, weights=[1, 3])
    opened.settings.model.chat_template = CHATML
    numbers = opened.tokenize(both(CHATML)[1].tokenizer).train.conversations
    assert (numbers < 20).mean() == pytest.approx(0.25, abs=0.01)
    assert len({*numbers}) == 209
