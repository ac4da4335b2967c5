import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmp.data.readers import ReadStats, plain
from lmp.data.readers.listing import File
from lmp.errors import InputError
from tests.data.support import corpus_of, joined, quick, read, write


def documents(chunks, unit):
    return joined(plain.documents(chunks, File("a.txt", 0, "text"), unit, ReadStats()))


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["\none\n two \n \n\n  three\n"]),
        ("paragraph", ["one\n two ", "  three"]),
        ("line", ["one", " two ", "  three"]),
    ],
)
def test_units(tmp_path, unit, expected):
    assert read(write(tmp_path / "a.md", "\none\n two \n \n\n  three\n"), document=unit) == expected


@quick
@given(st.lists(st.text("ab \n\n\t", max_size=6)), st.sampled_from(["file", "paragraph", "line"]))
def test_documents_do_not_depend_on_chunks_and_lose_only_white_space(chunks, unit):
    found = documents(chunks, unit)
    assert found == documents(["".join(chunks)], unit)
    assert all(map(str.strip, found))
    assert re.findall(r"\S+", " ".join(found)) == "".join(chunks).split()


@pytest.mark.parametrize("content", ["", " \n\n", "\ufeff"])
def test_a_file_without_text_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="holds no text"):
        corpus_of(write(tmp_path / "a.txt", content)).describe()


def test_the_standard_library_is_a_corpus():
    corpus = corpus_of("builtin:python", max_documents=20)
    assert corpus.stats.documents == 20
    assert any("import " in text for text in corpus.first_documents(20, 5000))
    with pytest.raises(InputError, match="builtin:python"):
        corpus_of("builtin:ruby")
