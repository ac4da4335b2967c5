"""Tags, labels and answers in the shapes that published data sets have."""

import json
import tracemalloc
from csv import QUOTE_ALL

import datasets
import numpy as np
import pytest

from lmp.errors import InputError
from lmp.tasks.finetune.classify import ClassifyTask, Text
from lmp.tasks.finetune.span import answering
from lmp.tasks.finetune.tag import Sentence, entities, tagging
from tests.data.support import dataset_of, examples, learn, table, write

WORDS = ["Old", "Quillby", "Choir", "sang", "1"]
TAGS = ["B-ORG", "I-ORG", "I-ORG", "O", "O"]
INNER = ["O", "B-ORG", "O", "O", "O"]
PARTS = ["ADJ", "PROPN", "NOUN", "VERB", "NUM"]
NUMBERS, BLANK = list("12345"), ["_"] * 5


def conll(*columns, comment=""):
    return (comment + table(zip(*columns, strict=True), delimiter="\t") + "\n") * 3


TAGGED = {
    "numbered": (conll(NUMBERS, WORDS, TAGS), TAGS),
    "nested": (conll(WORDS, TAGS, INNER), TAGS),
    "tags first": (conll(INNER, TAGS, WORDS), TAGS),
    "nothing nested": (conll(WORDS, TAGS, ["O"] * 5), TAGS),
    "chunks first": (conll(WORDS, PARTS, ["B-NP", "I-NP", "I-NP", "B-VP", "O"], TAGS), TAGS),
    "comment with a tab": (conll(NUMBERS, WORDS, TAGS, INNER, comment="#\tZoo\t[2009]\n"), TAGS),
    "header": ("Token\tTag\n" + conll(WORDS, TAGS), TAGS),
    "BMES": (conll(WORDS, ["B-ORG", "M-ORG", "E-ORG", "O", "O"]), TAGS),
    "untyped": (conll(WORDS, "BIIOO"), list("BIIOO")),
    "parts of speech": (conll(WORDS, PARTS), PARTS),
    "CoNLL-U": (
        conll(
            NUMBERS,
            WORDS,
            BLANK,
            PARTS,
            *[BLANK] * 6,
            comment="# id = 1\n1-2\tOQ" + "\t_" * 8 + "\n",
        ),
        PARTS,
    ),
}


@pytest.mark.parametrize("shape", TAGGED)
def test_conll_shapes(tmp_path, shape):
    content, tags = TAGGED[shape]
    assert examples(dataset_of("tag", write(tmp_path / "a.conll", content))) == [(WORDS, tags)] * 3


def test_settings_choose_conll_columns(tmp_path):
    path = write(tmp_path / "a.conll", conll(NUMBERS, WORDS, PARTS, TAGS, INNER))
    dataset = dataset_of("tag", path, data_field="3", data_label_field="5")
    assert examples(dataset)[0] == (PARTS, INNER)


def test_a_space_can_be_a_word(tmp_path):
    path = write(tmp_path / "a.conll", "of\tO\n \tO\nOslo\tB-LOC\n")
    assert examples(dataset_of("tag", path)) == [(["of", " ", "Oslo"], ["O", "O", "B-LOC"])]


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
def test_tokens_and_tags_in_a_table(tmp_path, container):
    path, row = tmp_path / f"a.{container}", {"tokens": WORDS, "pos_tags": PARTS, "ner_tags": TAGS}
    if container == "parquet":
        names = datasets.ClassLabel(names=["O", "B-ORG", "I-ORG"])
        numbered = datasets.Dataset.from_list([row | {"ner_tags": names.str2int(TAGS)}])
        numbered.cast_column("ner_tags", datasets.Sequence(names)).to_parquet(path)
    else:
        write(path, json.dumps(row) if container == "jsonl" else table([row, row.values()]))
    assert examples(dataset_of("tag", path)) == [(WORDS, TAGS)]


def test_a_table_with_a_word_in_each_row_is_refused(tmp_path):
    content = table([("word", "tag"), *zip(WORDS, TAGS, strict=True)])
    with pytest.raises(InputError, match=r"If each row is one word, save it as \.conll"):
        dataset_of("tag", write(tmp_path / "a.csv", content))


def test_tags_without_entities_are_scored_word_by_word():
    assert tagging([["ADJ", "ADJ", "NOUN", "IN"]], [["ADJ", "VERB", "NOUN", "IN"]])["f1"] == 0.75
    assert entities(list("BIOB")) == [("", 0, 1), ("", 3, 3)]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("山羊住在 New York", [*"山羊住在", "New", "York"]), ("山羊 住 在", ["山羊", "住", "在"])],
)
def test_an_unspaced_prompt_is_tagged_by_character(prompt, words):
    assert Sentence.from_prompt(prompt).words == words
    assert Sentence.from_prompt("住在青石湾。").phrase(2, 4) == "青石湾"


def labelled(folder, labels, name="a.csv"):
    rows = [(f"text number {n}", label) for n, label in enumerate(labels)]
    return write(folder / name, table([("text", "label"), *rows]))


def labels_in(dataset):
    return [item.label for item in dataset._train[0].items]


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ("0 1 2 -1", "0 1 2"),
        ("0.0 1.0 2.0 -1.0", "0 1 2"),
        ("yes no - ", "yes no"),
        ("-1 1", "-1 1"),
        ("-1 0 1", "-1 0 1"),
        ("-2 -1 2", "-2 -1 2"),
        ("+ -", "+ -"),
    ],
)
def test_unlabelled_rows_are_dropped_unless_the_value_is_plainly_a_class(tmp_path, labels, kept):
    dataset = dataset_of("classify", labelled(tmp_path, labels.split(" ")))
    assert labels_in(dataset) == kept.split()
    assert ("without a label" in dataset.describe()[0]) == (labels != kept)


def test_a_test_split_without_labels_is_not_scored(tmp_path):
    valid = [str(labelled(tmp_path, [-1] * 4, "hidden.csv"))]
    with pytest.raises(InputError, match="4 rows without a label"):
        dataset_of("classify", labelled(tmp_path, "01"), data_valid=valid)


def test_class_names_are_kept_and_a_run_that_knows_only_numbers_goes_on(tmp_path):
    rows = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, 0, -1]})
    rows.cast_column("label", datasets.ClassLabel(names=["poor", "good"])).save_to_disk(tmp_path)
    named, numbered = (dataset_of("classify", tmp_path, task_labels=x) for x in (None, ["0", "1"]))
    assert (labels_in(named), labels_in(numbered)) == (["good", "poor"], ["1", "0"])
    assert named.describe()[0].endswith("2 labels: poor, good")
    assert named.fingerprints() == numbered.fingerprints()


def test_a_number_is_the_label_that_transformers_names_after_it(tmp_path):
    dataset = dataset_of("classify", labelled(tmp_path, "10"), task_labels=["LABEL_0", "LABEL_1"])
    assert labels_in(dataset) == ["LABEL_1", "LABEL_0"]


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["positive", "POSITIVE", "negative"], "each is a class: POSITIVE, positive"),
        ([f"name{n}" for n in range(50)], "occur only once"),
    ],
)
def test_suspicious_labels_are_warned_of(tmp_path, caplog, labels, warning):
    dataset_of("classify", labelled(tmp_path, labels))
    assert warning in caplog.text


def test_scoring_keeps_no_probability_for_each_label():
    task = ClassifyTask.__new__(ClassifyTask)
    task.labels, logits = [f"name{n}" for n in range(20_000)], np.arange(20_000.0)
    tracemalloc.start()
    kept = [task.predict(Text(("a",), "name0"), [(None, logits)]) for _ in range(50)]
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (kept[0]["text"], size < 10**6) == ("name19999", True)


def questions(*answers):
    rows = [
        {"context": "Ada met Bo and Ada left.", "question": "Who?", "answers": a} for a in answers
    ]
    return "\n".join(map(json.dumps, rows))


def test_an_answer_moves_to_its_nearest_occurrence_or_is_dropped(tmp_path):
    answers = [[{"text": "Ada", "answer_start": at}] for at in (1, 14, 99, *[0] * 20)]
    dataset = dataset_of("span", write(tmp_path / "a.jsonl", questions(*answers, ["Cy"])))
    assert [found[2][0][0] for found in examples(dataset)] == [0, 15, 15, *[0] * 20]
    assert "skipped 1 bad row; repaired 3 answer offsets" in dataset.describe()[0]


def test_a_reference_for_scoring_need_not_be_in_the_passage(tmp_path):
    valid = [str(write(tmp_path / "b.jsonl", questions(["Ada Byron"], ["Cy", "Bo"])))]
    dataset = dataset_of("span", write(tmp_path / "a.jsonl", questions("Ada")), data_valid=valid)
    found = [item.answers for item in dataset._valid[0].items]
    assert found == [[(-1, "Ada Byron")], [(8, "Bo"), (-1, "Cy")]]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_answers_may_be_spelled_in_a_cell(tmp_path, spell):
    cell = spell({"text": ["Ada"], "answer_start": [8]})
    content = table([("Context", "Question", "Answers"), ("Ada met Ada.", "Whom?", cell)])
    assert examples(dataset_of("span", write(tmp_path / "a.csv", content)))[0][2] == [(8, "Ada")]


def test_answers_are_scored_as_mlqa_and_squad_2_do():
    assert answering(["青石湾北岸。"], [["青石湾北"]])["f1"] == pytest.approx(8 / 9)
    assert answering(["«Oslo»"], [["Oslo"]])["exact_match"] == 1
    assert answering([""], [[".", "Oslo"]]) == {"exact_match": 0, "f1": 0}


def test_sentence_numbers_take_the_place_of_blank_lines(tmp_path):
    rows = [(number, *pair) for number in range(3) for pair in zip(WORDS, TAGS, strict=True)]
    header = ("Sentence #", "Word", "Tag")
    path = write(tmp_path / "a.tsv", table([header, *rows], delimiter="\t"))
    usual = write(tmp_path / "a.conll", conll(WORDS, TAGS))
    assert examples(dataset_of("tag", path)) == examples(dataset_of("tag", usual))
    write(path, table([header, *rows, ("", "again", "O")], delimiter="\t"))
    with pytest.raises(InputError, match='Fill in "Sentence #"'):
        dataset_of("tag", path)


def test_words_without_any_break_are_pointed_out(tmp_path):
    path = write(tmp_path / "a.conll", "Quillby B-ORG\nsang O\n" * 1001)
    assert "words in one sentence" in dataset_of("tag", path).warnings()[0]


def test_a_label_that_may_be_a_missing_one_is_pointed_out(tmp_path):
    rows = [(f"Goats sleep for {n} days.", x) for n, x in enumerate(["yes", "no", "NA"] * 3)]
    path = write(tmp_path / "a.csv", table([("text", "label"), *rows]))
    assert "each is a class: NA." in dataset_of("classify", path).warnings()[0]


def test_only_the_tasks_own_settings_are_blamed_for_a_cut(tmp_path):
    rows = [(f"Goats sleep for {n} days.", n % 2) for n in range(10)]
    path = write(tmp_path / "a.csv", table([("text", "label"), *rows]))
    dataset = dataset_of("classify", path, model_context=8)
    prepared = dataset.tokenize(learn(dataset.train[0], "char"))
    assert prepared.remarks == [
        "Cut 10 of 10 examples short, to fit the context of 8 tokens. "
        "To keep more, train with --set model.context=64."
    ]


def test_lists_that_the_datasets_library_saved_as_csv(tmp_path):
    words = [*WORDS, "don't", '"', "]"] * 5
    tags = [*TAGS, "O", "O", "O"] * 5
    passage = "Old Quillby Choir sang."
    answers = {"text": ["Quillby", "Quillby Choir"], "answer_start": [4, 4]}
    rows = {
        "tag": {"tokens": words, "ner_tags": tags},
        "span": {"context": passage, "question": "Who sang?", "answers": answers},
    }
    for task, row in rows.items():
        saved = datasets.Dataset.from_list([row] * 3)
        saved.to_csv(csv := tmp_path / f"{task}.csv")
        saved.to_json(lines := tmp_path / f"{task}.jsonl")
        assert examples(dataset_of(task, csv)) == examples(dataset_of(task, lines))


def test_tagged_words_whose_cells_are_all_quoted(tmp_path):
    words, tags = [*WORDS, '"'], [*TAGS, "O"]
    rows = [*zip(words, tags, strict=True), ("", "")] * 3
    quoted = write(tmp_path / "a.tsv", table(rows, delimiter="\t", quoting=QUOTE_ALL))
    plain = write(tmp_path / "a.conll", "".join(f"{word}\t{tag}\n" for word, tag in rows))
    assert examples(dataset_of("tag", quoted)) == examples(dataset_of("tag", plain))
