"""Reading pairs, labelled texts, CoNLL and SQuAD."""

import json

import pytest

from lmp.config.catalog import draft
from lmp.errors import InputError
from lmp.settings import TokenizerSettings
from lmp.tasks.spec import open_dataset


@pytest.fixture
def opened(tmp_path):
    def open_files(task, files, **settings):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        given = {"task.kind": task, "data.train": [str(tmp_path / name) for name in files]}
        given |= {key.replace("_", ".", 1): value for key, value in settings.items()}
        return open_dataset(draft(given))

    return open_files


def pairs(dataset):
    return list(zip(*(corpus.documents() for corpus in dataset.train), strict=True))


def filled(dataset):
    """Return the settings, with those that follow from the data."""
    dataset.fill_settings(dataset.settings, None)
    return dataset.settings


def items(dataset):
    return [item.content() for item in dataset._train[0].items]


def test_only_a_line_feed_ends_an_aligned_line(opened):
    sources = ["a\rb", "c\x85d", "", "e\u2028f", "g\th"]
    dataset = opened(
        "translate", {"x.pt": "\n".join(sources), "x.so": "\ufeff1\r\n2\r\n3\r\n4\r\n5\r\n \r\n"}
    )
    assert pairs(dataset) == [("a\rb", "1"), ("c\x85d", "2"), ("e\u2028f", "4"), ("g\th", "5")]
    assert "skipped 1 blank pair" in dataset.describe()[0]


@pytest.mark.parametrize("counts", [(100, 99), (3, 70)])
def test_files_of_unequal_length_are_refused_with_both_counts(opened, counts):
    dataset = opened("translate", {"x.de": "a\n" * counts[0], "x.en": "b\n" * counts[1]})
    with pytest.raises(InputError, match=f"x.de has {counts[0]} lines, and .*x.en has {counts[1]}"):
        dataset.fingerprints()
    with pytest.raises(InputError, match="has no partner"):
        opened("translate", {"x.de": "a\n"})


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("x.csv", 'id,de,en\n1,"Ja, gut.",Fine.\n2,,Lost\n3,null,007\n', {}),
        ("x.tsv", "Ja, gut.\tFine.\nnull\t007\n", {}),
        ("x.tsv", "en\tsource\nFine.\tJa, gut.\n007\tnull\n", {}),
        (
            "x.jsonl",
            '{"t": {"en": "Fine.", "de": "Ja, gut."}}\n{"t": {"de": "null", "en": "007"}}',
            {"data_field": "de"},
        ),
    ],
)
def test_pairs_from_a_table(opened, name, text, settings):
    assert pairs(opened("translate", {name: text}, **settings)) == [
        ("Ja, gut.", "Fine."),
        ("null", "007"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("x.tsv", "sentence\tlabel\nso good \t10\nNA\t9\n", [("so good",), ("NA",)]),
        ("x.csv", "text,source,target,label\nso good,a,b,10\nNA,c,d,9\n", [("so good",), ("NA",)]),
        ("x.csv", "Label;Review\n10;so good\n9;NA\n", [("so good",), ("NA",)]),
        (
            "x.jsonl",
            '{"idx": 0, "premise": "a", "hypothesis": "b", "label": 10}\n\n'
            '{"idx": 1, "premise": "c", "hypothesis": "d", "label": 9.0}',
            [("a", "b"), ("c", "d")],
        ),
    ],
)
def test_labelled_texts(opened, name, text, parts):
    dataset = opened("classify", {name: text})
    assert items(dataset) == list(zip(parts, ["10", "9"], strict=True))
    task = filled(dataset).task
    assert (task.labels, task.paired) == (["9", "10"], len(parts[0]) == 2)


CONLL = "-DOCSTART- -X- O\n\n# text = vitamin B-12\n#1 NN O\nNew\t{}\nYork NNP {}\n\t\nOslo {}\n"


@pytest.mark.parametrize(
    ("scheme", "tags"), [("bio", "B-L I-L B-L"), ("iob1", "I-L I-L I-L"), ("bioes", "B-L E-L S-L")]
)
def test_conll_in_every_scheme(opened, scheme, tags):
    assert items(opened("tag", {"x.conll": CONLL.format(*tags.split())}, task_scheme=scheme)) == [
        (["#1", "New", "York"], ["O", "B-L", "I-L"]),
        (["Oslo"], ["B-L"]),
    ]


def squad(**answer):
    asked = {"id": "q7", "question": "Who?", "answers": [answer]}
    return json.dumps({"data": [{"paragraphs": [{"context": "Then Ada left.", "qas": [asked]}]}]})


@pytest.mark.parametrize(
    ("task", "name", "text", "message"),
    [
        ("classify", "x.csv", "text,label\na,x\nb,x\n", "nothing to tell apart"),
        pytest.param(
            "classify",
            "x.csv",
            "text,label\n" + "".join(f"a,{n / 5}\n" for n in range(26)),
            "no regression",
            id="scale",
        ),
        ("classify", "x.csv", "text,stars\na,1\nb,2\n", '(?s)stars: "1", "2".*data.label_field'),
        (
            "classify",
            "x.jsonl",
            '{"text": ["a", "b"], "label": 1}',
            'line 1 holds a list in "text"',
        ),
        ("classify", "x.txt", "some text", "is not a table"),
        ("tag", "x.conll", CONLL.format("B-L", "I-P", "O"), 'line 4 .*"I-P" continues no entity'),
        ("tag", "x.conll", CONLL.format("O", "O", ""), "line 8 is not a word and a tag"),
        ("tag", "x.conll", "a B-X\nb O\n#fun\tBX\n", 'line 1 .* "BX"'),
        ("span", "x.json", squad(text="Bo", answer_start=5), '"Bo", which is not in its'),
        ("span", "x.json", squad(answer_start=3), "record 1 needs answers such as"),
    ],
)
def test_a_fault_is_named_with_its_place(opened, task, name, text, message):
    with pytest.raises(InputError, match=message):
        opened(task, {name: text})


def test_every_table_is_read_in_the_direction_of_the_first(opened):
    dataset = opened(
        "translate", {"a.csv": "de,zh\nJa.,是的。\n", "b.csv": "zh,de\n不是。,Nein.\n"}
    )
    assert pairs(dataset) == [("Ja.", "是的。"), ("Nein.", "不是。")]
    settings = filled(dataset)
    assert (settings.data.field, settings.task.bleu_tokenizer) == ("de", "char")


def test_single_texts_and_pairs_are_not_mixed(opened):
    with pytest.raises(InputError, match="line 2 has one text, and the model reads two"):
        opened("classify", {"a.csv": "text1,text2,label\na,b,x\n", "b.csv": "text,label\nc,y\n"})


@pytest.mark.parametrize(
    ("paired", "text", "message"),
    [
        (True, "text,label\na,x\nb,y\n", "one text, and the model reads two"),
        (False, "text1,text2,label\na,b,x\nc,d,y\n", "two texts, and the model reads one"),
    ],
)
def test_the_data_must_have_the_form_that_was_asked_for(opened, paired, text, message):
    with pytest.raises(InputError, match=f"line 2 has {message}"):
        opened("classify", {"x.csv": text}, task_paired=paired)


def test_labels_that_take_turns_are_all_held_out_and_all_trained_on(opened):
    rows = "".join(f"text {n},{n % 10}\n" for n in range(1000))
    train, (valid,), _ = opened("classify", {"x.csv": "text,label\n" + rows})._split()
    assert [len({item.label for item in part}) for part in (train, valid)] == [10, 10]


@pytest.mark.parametrize("answers", ["北京", ["北京"], {"text": "北京"}, {"text": ["北京"]}])
@pytest.mark.parametrize("before", range(0, 24, 5))
def test_an_answer_lies_whole_in_some_window_though_normalising_moves_it(opened, answers, before):
    row = {"context": "…" + "好" * before + "去北京看朋友。", "question": "哪", "answers": answers}
    dataset = opened("span", {"x.jsonl": json.dumps(row)}, model_context=16)
    tokenizer = dataset.train_tokenizer(TokenizerSettings(kind="char", nfkc=True))
    rows = dataset._train[0].items[0].sequences(tokenizer, dataset.settings)
    found = {tokenizer.decode(row.ids[row.positions[0] : row.positions[1] + 1]) for row in rows}
    assert found - {""} == {"北京"}
