"""Duplicates, the web filters and decontamination."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmp.preparing.ngrams import Words, similarity
from tests.data.support import json_lines, prose, quick, write
from tests.preparing.support import STORY, kept, prepare
from tests.support import run

pytestmark = pytest.mark.usefixtures("inline")
POEM = "床前明月光，疑是地上霜。\n舉頭望明月，低頭思故鄉。\n"
POEM += "白日依山盡，黃河入海流。\n欲窮千里目，更上一層樓。"
GERMAN = (
    "Der Hafen fror im Januar zu, und die Fähre blieb liegen, wo sie war. Niemand im Dorf konnte "
    "sich an einen solchen Winter erinnern, auch wenn es einige behaupteten."
)


def cleaned(texts, *options):
    result = prepare(write(Path("in.jsonl"), json_lines(texts)), *options)
    return {row["text"] for row in kept()}, result["dropped"]


def changed(text, share, seed=0):
    words = text.split(" ")
    for place in random.Random(seed).sample(range(len(words)), round(share * len(words))):
        words[place] = f"other{place}"
    return " ".join(words)


@quick
@given(st.lists(st.text("aB1é ,\n月。—", max_size=30), min_size=1, max_size=4))
def test_words_are_those_that_a_regular_expression_finds(texts):
    expected = [re.findall("月|[ab1é]+", text.lower()) for text in texts]
    words = Words.of([text.encode() for text in texts])
    assert words.counts.tolist() == [*map(len, expected)]
    alone = [Words.of([word.encode()]).hashes[0] for own in expected for word in own]
    assert words.hashes.tolist() == alone


@pytest.mark.parametrize("share", [0.01, 0.05, 0.2])
def test_signatures_estimate_the_jaccard_similarity(share):
    def shingles(text):
        words = re.findall(r"\w+", text)
        return {tuple(words[at : at + 5]) for at in range(len(words) - 4)}

    pairs = [(text := prose(500, seed), changed(text, share, seed)) for seed in range(30)]
    exact = [len(shingles(a) & shingles(b)) / len(shingles(a) | shingles(b)) for a, b in pairs]
    sides = (Words.of([pair[side].encode() for pair in pairs]).signatures() for side in (0, 1))
    errors = similarity(*sides) - exact
    assert abs(errors.mean()) < 0.02
    assert np.abs(errors).max() < 0.15


def test_light_drops_copies_and_keeps_the_first_and_all_that_differ():
    texts = [prose(400, seed) for seed in range(20)]
    chinese = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5E00), k=400)))
    table = " ".join(f"row {number}" for number in range(200))
    texts += [chinese, changed(texts[0], 0.2), table, changed(table, 0.01), "Yes.", "Yes!"]
    near = [*(changed(text, 0.01) for text in texts[:10]), f"{chinese[:200]}月{chinese[201:]}"]
    found, dropped = cleaned([*texts, *texts[-5:], *near])
    assert found == set(texts)
    assert dropped == {"exact duplicate": 5, "near duplicate": 11}
    assert cleaned([STORY, STORY], "--clean", "none")[1] == {}


def test_web_drops_junk_and_keeps_prose_in_any_script():
    junk = ["Buy cheap shoes now, and save. " * 30, "Too short.", "Home page\nAbout us\n" * 2]
    junk += [
        " ".join(f"{n * 7919:x} = {n};" for n in range(60)),
        "\n".join(re.findall(r"\w+", prose(40))),
    ]
    found, dropped = cleaned([STORY, POEM, GERMAN, *junk], "--clean", "web")
    assert found == {STORY, POEM, GERMAN}
    assert dropped == {"quality": 4, "repetition": 1}
    options = "--clean", "web", "--language", "de", "--language", "EN"
    assert cleaned([STORY, POEM, GERMAN], *options) == ({STORY, GERMAN}, {"language": 1})
    wrong = run("prepare", "in.jsonl", "--out", "out", *options[:3], "english", status=2)
    assert 'cannot be "english"' in wrong.stderr


def test_decontamination_matches_any_field_whatever_its_case_and_punctuation():
    short = "How many lamps stood along the frozen road?"
    write(Path("test.jsonl"), json.dumps({"question": short, "answers": [STORY, "yes"]}))
    twelve, thirteen = (" ".join(STORY.split()[14:end]) for end in (26, 27))
    clean = [f"{prose(50, 1)} {twelve} {prose(50, 2)}", "yes"]
    leaked = [f"{prose(50, 3)} {thirteen.replace('Nobody', 'NOBODY,')} x", f"Q: {short} A: Two."]
    found = cleaned(clean + leaked, "--decontaminate", "test.jsonl")
    assert found == (set(clean), {"contamination": 2})


def test_show_prints_examples_with_their_files():
    for name in "ab":
        write(Path(f"in/{name}.txt"), f"\x1b[2J{STORY}")
    shown = run("prepare", "in", "--out", "out", "--show", 1).stdout
    assert "Kept, from in/a.txt:\n\\x1b[2JThe harbour" in shown
    assert "Dropped (exact duplicate), from in/b.txt:" in shown
