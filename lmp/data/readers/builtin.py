"""A corpus that every installation has: the source of Python's standard library."""

import os
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from lmp.config.schema import DataSettings
from lmp.data.readers import plain
from lmp.data.readers.checksums import checksums
from lmp.data.readers.listing import File
from lmp.data.readers.source import Fragment, Source
from lmp.data.readers.tally import Tally
from lmp.errors import InputError

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class PythonSource(Source):
    def __init__(self, spec: str, settings: DataSettings) -> None:
        if spec != "builtin:python":
            raise InputError(f"There is no {spec}. The only built-in corpus is builtin:python.")
        self.spec, self.settings = spec, settings
        self._root = sysconfig.get_path("stdlib")
        paths = sorted(_modules(self._root), key=lambda path: path.parts)
        self._files = [File(str(path), path.stat().st_size, "text") for path in paths]
        if not self._files:
            raise InputError(
                f"This Python has no source files in {self._root}. Give your own text."
            )
        self.size = sum(file.size for file in self._files)

    def content(self) -> list[str]:
        return checksums(f"{self.spec}:{self._root}", [file.path for file in self._files])

    def read(self, tally: Tally) -> Iterator[Fragment]:
        for file in self._files:
            with tokenize.open(file.path) as module:
                text = module.read()
            tally.files += 1
            tally.position += file.size
            # Packages have an empty __init__.py, which is nothing to tell the user about.
            yield from plain.documents([text], file, self.settings.document, Tally())


def _modules(root: str) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _LEFT_OUT]
        paths = (Path(folder, name) for name in names if name.endswith(".py"))
        yield from filter(Path.is_file, paths)
