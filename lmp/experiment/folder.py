"""Manage `exp/<name>`: its name, settings and manifest, and the paths of its other files."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging import FileHandler, Formatter, LogRecord
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, ValidationError

from lmp import ownership, sharing, storage
from lmp.config import plugins
from lmp.config.catalog import TIME, as_when_stored, draft
from lmp.config.overrides import (
    as_toml,
    from_file,
    from_recipe,
    merge,
    normalise,
    read_toml,
    rules_of,
)
from lmp.config.plugins import Record
from lmp.data.manifest import is_prepared
from lmp.data.readers.source import READER_VERSION
from lmp.data.tokenizers import TOKENIZER, load_tokenizer
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError, NewerFormat
from lmp.experiment import project
from lmp.experiment.checkpoints import Checkpoints
from lmp.experiment.contents import EVENTS, RUN
from lmp.settings import Overrides, Settings, differences
from lmp.tasks.spec import model_spec
from lmp.terminal import copied_to, duration, human, log, printable

FORMAT = 1
_SPELLED: dict[str, Callable[[Any], str]] = {
    "model.layers": "{}layers".format,
    "model.width": "{}wide".format,
    "optim.kind": str,
    "optim.lr": "lr{}".format,
    "train.steps": "{}steps".format,
    "train.epochs": "{:g}epochs".format,
    "train.tokens": lambda tokens: f"{human(tokens)}tokens",
    TIME: duration,
    "train.seed": "seed{}".format,
}
_VAGUE = {"", "train", "data", "input", "text", "corpus"}


class Manifest(BaseModel, defer_build=True):
    format: int = FORMAT
    command: list[str]
    request: Overrides  # what the user gave, to recognise the same command again
    settings: Overrides  # those that define the run, to notice an edited config.toml
    data: dict[str, list[str]]  # the text_sha256 of each training and validation corpus
    reader_version: int = 1  # of the code that turned the files into that text
    tokenizer: str
    environment: dict[str, Any]
    code_edit: str | None = None  # see Network.code_edit
    plugins: dict[str, Record] = {}
    parameters: int | None = None  # which a plug-in's checkpoint mixes with its buffers
    parent: str | None = None  # the checksum of the weights of the run that this one starts from
    allowance: dict[str, Any] | None = None  # what was left of --time when the steps began
    seen_by: str | None = None  # an ancestor that was trained on this run's validation text
    sweep: str | None = None  # the name of the sweep that began the run
    recipe: str | None = None


class Experiment:
    def __init__(self, spec: str) -> None:
        """`spec` is a name, or the path of a folder that is among the runs or holds one already."""
        root, name = project.locate(spec)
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
        self.path = root / name
        self.is_elsewhere = root != storage.experiments_root()
        self.reference = str(self.path) if self.is_elsewhere else name
        """This opens the same folder again, from any working directory if it is elsewhere."""
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.divergence = self.path / "diverged.txt"
        """This file holds the error of a run that has diverged."""
        self.sweep = self.path / "sweep.json"
        self._config = self.path / "config.toml"
        self._manifest = self.path / "manifest.json"
        self._refuse_links()

    @classmethod
    def existing(cls, name: str) -> "Experiment":
        if project.is_path(name) and not Path(name, "manifest.json").expanduser().exists():
            raise InputError(f"There is no run in {name}. Give a run's name, or its folder.")
        experiment = cls(name)
        if not experiment.has_run():
            found = sorted(p.parent.name for p in experiment.path.parent.glob("*/manifest.json"))
            hint = f"Runs there: {', '.join(found)}." if found else "Start one with lmp train."
            raise InputError(f'There is no run "{name}" in {experiment.path.parent}. {hint}')
        return experiment

    @classmethod
    def unused(cls) -> "Experiment":
        """Return a folder that does not exist, to plan a run that finds nothing there."""
        return cls(uuid.uuid4().hex)

    def warn_of_seen_text(self) -> None:
        if ancestor := self.manifest().seen_by:
            log.warning(
                f'"{self.name}" descends from "{ancestor}", which was trained on its validation '
                "text. That score is too good, so it is never published, nor ranked with those of "
                "other parents. For a true one, give lmp eval some text that neither has seen."
            )

    def has_run(self) -> bool:
        """Say whether a run is here, even a damaged one. Others write a manifest.json too."""
        if ownership.is_incomplete(self.path):
            return False
        if self.checkpoints.steps():
            return True
        if not self._manifest.exists():
            return False
        try:
            self.manifest()
        except NewerFormat:
            return not is_prepared(self.path)
        except InputError:
            return EVENTS.are_in(self.path / "tensorboard")
        return True

    def has_tokenizer(self) -> bool:
        return TOKENIZER.are_in(self.tokenizer)

    def has_diverged(self) -> bool:
        return self.divergence.exists() and RUN.may_write(self.divergence)

    def is_part_of(self, sweep: str) -> bool:
        """Say whether that sweep began this run. An earlier lmp recorded only the command."""
        manifest = self.manifest()
        if manifest.sweep is not None:
            return manifest.sweep == sweep
        arguments = manifest.command[1:]
        return arguments[:1] == ["sweep"] and bool({sweep, f"--name={sweep}"} & {*arguments})

    def is_source_in(self, given: Overrides) -> bool:
        """Say whether a run with these settings starts from this one."""
        source = given.get("train.init_from") or given.get("train.branch_from")
        return source is not None and project.parent_of(source)[0] == self.path.resolve()

    def was_begun_with(self, recipe: str) -> bool:
        """Say whether a run of that recipe is here. An earlier lmp recorded only the command."""
        manifest = self.manifest() if self._manifest.exists() and self.has_run() else None
        return manifest is not None and recipe in (manifest.recipe, *manifest.command)

    def stamp(self) -> int | None:
        """Return a number that tells this run from a later one of the same name."""
        is_here = self._manifest.exists() and self.has_run()
        return self._manifest.stat().st_mtime_ns if is_here else None

    def stored_settings(self) -> Overrides:
        """Return config.toml as it is, which needs no plug-in."""
        return read_toml(self._config)

    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate(storage.read_sealed(self._manifest, FORMAT))
        except ValidationError as error:
            raise InputError(f"{self._manifest} is damaged. Restore it from a copy.") from error

    def settings(self) -> Settings:
        plugins.require(self.manifest().plugins, self.name)
        defining = self.manifest().settings
        settings = draft(as_when_stored(merge(from_file(self._config))))
        # An earlier lmp fixed some settings that the text's checksum now vouches for.
        fixed = defining.keys() - settings.select(on_resume="moved").keys()
        if edits := differences(defining, settings.select() | settings.defining(), fixed):
            raise InputError(
                "\n".join([f"{self._config} was edited:", *edits])
                + "\nUndo that, or start a new run from it with --config and another --name."
            )
        for key, value in settings.select(on_resume="free", automatic=True).items():
            if value is None:
                raise InputError(f"{self._config} was edited: {key} is gone. Put it back.")
        data, typed = settings.data, self.manifest().request
        data.train = project.relocated(data.train, typed.get("data.train") or [], self.path)
        data.valid = project.relocated(data.valid, typed.get("data.valid") or [], self.path)
        return settings

    def has_other_code(self) -> bool:
        """Say whether the model's code or a plug-in's is not what the run was started with."""
        manifest, settings = self.manifest(), self.settings()
        now = plugins.records(settings)
        return manifest.code_edit != model_spec(settings).network.code_edit() or any(
            now[section]["sha256"] != record["sha256"]
            for section, record in manifest.plugins.items()
        )

    def warn_of_other_code(self, settings: Settings) -> None:
        now = plugins.records(settings)
        for section, record in self.manifest().plugins.items():
            if now[section]["sha256"] != record["sha256"]:
                log.warning(
                    f'The plug-in {now[section]["origin"]} has changed since "{self.name}" was '
                    "started, so the run may now compute something else."
                )
        if self.manifest().code_edit != model_spec(settings).network.code_edit():
            log.warning(
                f'The model\'s code is not what it was when "{self.name}" was started, so the same '
                "weights may now compute something else."
            )

    def load_tokenizer(self) -> Tokenizer:
        if not (self.has_tokenizer() or self.has_run()):
            raise InputError(f'There is no tokenizer "{self.name}". Make one with lmp tokenize.')
        tokenizer = load_tokenizer(self.tokenizer)
        if self.has_run() and tokenizer.fingerprint != self.manifest().tokenizer:
            raise InputError(
                f"{self.tokenizer} is not the tokenizer that this run was trained with. "
                "Restore it from a copy."
            )
        return tokenizer

    def describe(self, settings: Settings, manifest: Manifest) -> None:
        """Write the settings, then the manifest, which is what makes the folder a run."""
        self.store_settings(settings)
        storage.write_sealed(self._manifest, manifest.model_dump())

    def store_settings(self, settings: Settings) -> None:
        storage.write_text(self._config, as_toml(settings.tables()))

    def has_named_tokenizer(self) -> bool:
        """Say whether the folder's tokenizer was there before its run, from `lmp tokenize`."""
        with suppress(InputError):  # A damaged run can be replaced too.
            return self.stored_settings().get("tokenizer.source") == self.name
        return False

    def refuse_removal(self) -> None:
        try:
            self.manifest()
        except NewerFormat:  # Its files cannot be told from the user's.
            raise
        except InputError:
            pass
        if self.checkpoints.path.is_symlink():
            raise InputError(f"{self.checkpoints.path} is a link. Delete this run yourself.")

    def remove(self, keep_tokenizer: bool = False) -> None:
        """Delete the run, but not the user's files or a named tokenizer. Hold its lock."""
        self.refuse_removal()
        spared = ["tokenizer"] if keep_tokenizer or self.has_named_tokenizer() else []
        with storage.writing(self.path):
            RUN.remove(self.path, spared)

    @contextmanager
    def explaining_corrected_reading(self) -> Iterator[None]:
        """Add to an error about the data that an earlier lmp may have read the files wrongly."""
        try:
            yield
        except InputError as error:
            if self.manifest().reader_version >= READER_VERSION:
                raise
            raise InputError(
                f"{error}\nIf the files have changed, restore them. If not, an earlier lmp began "
                "this run. Name the columns or the encoding that it read with --set, and the run "
                "resumes if the text is then the same. If its reading was wrong and has since been "
                f"corrected, start another run, with --init-from {self.name} to keep the weights."
            ) from error

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder for writing, and remove what a killed process left half written."""
        with storage.lock(self.path, wait=False):
            with storage.writing(self.path):
                RUN.tidy(self.path)
                for remains in self.path.parent.glob(f"{storage.PARTIAL}*"):
                    if ownership.final_name(remains) == self.name:
                        RUN.remove(remains)
            yield

    @contextmanager
    def logging(self, rank: int) -> Iterator[None]:
        path = self.path / "logs" / f"rank-{rank}.log"
        with storage.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = _LogFile(path, encoding="utf-8")
        try:
            with copied_to(handler):
                yield
        except Exception as error:
            handler.handle(log.makeRecord(log.name, 40, "", 0, str(error), (), None))
            raise
        finally:
            handler.close()

    def _refuse_links(self) -> None:
        """Refuse links, which in an untrusted folder could make lmp read or overwrite any file."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Choose another name.")
        is_allowed = os.environ.get("LMP_LINKED_CHECKPOINTS") == "1"
        for parent, folders, files in os.walk(self.path, followlinks=is_allowed):
            for path in (Path(parent, name) for name in folders + files):
                if path == self.checkpoints.path and path.is_symlink() and path.is_dir():
                    if not is_allowed:
                        raise InputError(
                            f"{path} is a link. If you made it, allow it with "
                            "LMP_LINKED_CHECKPOINTS=1. Otherwise replace it with a copy."
                        )
                elif path.is_symlink() or (path.exists() and not (path.is_file() or path.is_dir())):
                    raise InputError(
                        f"{path} is a link or a special file, which an experiment folder may not "
                        "hold. Replace it with a copy."
                    )


class _LogFile(FileHandler):
    def format(self, record: LogRecord) -> str:
        return printable(Formatter("%(asctime)s %(levelname)s %(message)s").format(record))

    def handleError(self, record: LogRecord) -> None:
        """Ignore the error. A full disk is reported by the next write that matters."""

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            return


def default_name(given: Overrides, recipe: str | None) -> str:
    """Name a run after its data, recipe and main settings, with a digest if there are others.

    The same request always gets the same name, and so resumes. A name is shared, so it is not taken
    from the user's home folder, unless an earlier release stored the run so.
    """
    shipped = normalise(from_recipe(recipe)) if recipe else {}
    telling = (key for key in given if rules_of(key).on_resume in ("fixed", "moved"))
    own = {key: given[key] for key in telling if given[key] != shipped.get(key)}
    first, *more = own.pop("data.train", None) or [own.get("train.branch_from", "run")]
    words = [recipe, *(f(own.pop(key)) for key, f in _SPELLED.items() if key in own)]
    if own or more:
        words.append(storage.digest(own, more)[:4])
    ending = "".join(f"-{word}" for word in words if word)
    if Experiment(_stem(first) + ending).has_run():
        return _stem(first) + ending
    return _stem(sharing.below_home(first)) + ending


def _stem(source: str) -> str:
    parts = (part.partition(".")[0] for part in PurePath(source.removeprefix("builtin:")).parts)
    stems = [re.sub(r"\W+", "-", part).strip("-") for part in parts]
    telling = [stem for stem in stems if stem.lower() not in _VAGUE] or stems or [""]
    return telling[-1][:40] or "run"
