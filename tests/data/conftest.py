import pytest

from tests.data.support import KINDS, corpus_of, learn, prose, write


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LMP_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """A folder for property tests, whose examples overwrite each other's files."""
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session")
def tokenizers(scratch):
    """One of each kind, from text that also tempts it with spaces and control tokens."""
    text = prose(3000) + "<s> </s>  <unk>    [MASK] <0x41> a▁b 月月 月\n\n" * 30
    corpus = corpus_of(write(scratch / "learned.txt", text))
    return {kind: learn(corpus, kind, vocab_size=500) for kind in KINDS}
