import inspect
import re
from pathlib import Path

import lmp
from tests.support import TINY


def test_the_example_in_the_docs_runs(text, exp, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in page for name in lmp.__all__)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_texts").mkdir()
    (tmp_path / "my_texts" / "a.txt").write_bytes(text.read_bytes())
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(example.replace('{"train.steps": 200}', repr(TINY)), names := {})
    assert names["scores"]["step"] == names["model"].step == 6
    assert names["results"][0]["prompt"] == "Once upon a time"
    assert (tmp_path / "first.gguf").read_bytes().startswith(b"GGUF")


def test_every_public_name_is_documented():
    assert all(inspect.getdoc(getattr(lmp, name)) for name in lmp.__all__)
