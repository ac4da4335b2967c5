"""`exp/<name>`: its settings and manifest, and the paths of all else in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from logging import FileHandler, Formatter, LogRecord
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from lmp import storage
from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings
from lmp.errors import InputError
from lmp.experiment.checkpoints import Checkpoints
from lmp.terminal import log, printable

FORMAT = 1
# These may be edited, but a run cannot go on without them.
_INTERVALS = ("log_every", "eval_every", "save_every")


class Manifest(BaseModel, defer_build=True):
    format: int = FORMAT
    command: list[str]
    request: Layer  # what the user gave, to recognise the same command again
    settings: Layer  # those that define the run, to notice an edited config.toml
    data: dict[str, list[str]]  # the text_sha256 of each training and validation corpus
    tokenizer: str
    environment: dict[str, Any]


class Experiment:
    def __init__(self, name: str) -> None:
        if (
            not 0 < len(name.encode(errors="replace")) <= 200
            or name[0] in ".-"
            or any(character in name for character in "/\\:\t\n")
            or name != printable(name)
        ):
            raise InputError(
                f'"{name}" cannot be a name. Use up to 200 plain characters, without / \\ or :, '
                "and not starting with . or -."
            )
        self.name = name
        self.path = storage.experiments_root() / name
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._config = self.path / "config.toml"
        self._manifest = self.path / "manifest.json"
        self._refuse_links()

    @classmethod
    def existing(cls, name: str) -> "Experiment":
        experiment = cls(name)
        if not experiment.has_run():
            found = sorted(p.parent.name for p in experiment.path.parent.glob("*/manifest.json"))
            hint = f"Runs there: {', '.join(found)}." if found else "Start one with lmp train."
            raise InputError(f'There is no run "{name}" in {experiment.path.parent}. {hint}')
        return experiment

    def has_run(self) -> bool:
        return self._manifest.exists() or self.checkpoints.path.exists()

    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate(storage.read_sealed(self._manifest, FORMAT))
        except ValidationError as error:
            raise InputError(f"{self._manifest} is damaged. Restore it from a copy.") from error

    def settings(self) -> Settings:
        defining = self.manifest().settings
        settings = layers.validate(layers.merge(layers.from_file(self._config)))
        if edits := changes.differences(defining, layers.as_layer(settings), defining):
            raise InputError(
                "\n".join([f"{self._config} was edited:", *edits])
                + "\nUndo that, or start a new run from it with --config and another --name."
            )
        for key in _INTERVALS:
            if getattr(settings.train, key) is None:
                raise InputError(f"{self._config} was edited: train.{key} is gone. Put it back.")
        return settings

    def describe(self, settings: Settings, manifest: Manifest) -> None:
        """Write the settings, then the manifest, which is what makes the folder a run."""
        storage.write_text(self._config, layers.as_toml(settings))
        storage.write_sealed(self._manifest, manifest.model_dump())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, and clear away what a killed one left half written."""
        with storage.lock(self.path, wait=False):
            with storage.writing(self.path):
                for folder in (self.path, self.checkpoints.path):
                    for remains in folder.glob(f"{storage.PARTIAL}*"):
                        storage.remove(remains)
            yield

    @contextmanager
    def logging(self, rank: int) -> Iterator[None]:
        path = self.path / "logs" / f"rank-{rank}.log"
        with storage.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = _LogFile(path, encoding="utf-8")
        log.addHandler(handler)
        try:
            yield
        except Exception as error:
            handler.handle(log.makeRecord(log.name, 40, "", 0, str(error), (), None))
            raise
        finally:
            log.removeHandler(handler)
            handler.close()

    def _refuse_links(self) -> None:
        """A link in a stranger's folder could make us read or overwrite any file."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Choose another name.")
        for parent, folders, files in os.walk(self.path):
            for path in (Path(parent, name) for name in folders + files):
                if path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                    raise InputError(
                        f"{path} is a link or a special file, which an experiment folder may not "
                        "hold. Replace it with a copy."
                    )


class _LogFile(FileHandler):
    def format(self, record: LogRecord) -> str:
        return printable(Formatter("%(asctime)s %(levelname)s %(message)s").format(record))

    def handleError(self, record: LogRecord) -> None:
        """A full disk is reported by the next write that matters."""

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            return
