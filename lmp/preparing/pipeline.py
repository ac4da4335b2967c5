"""Lead through the steps of `lmp prepare`.

Each task leaves a file that is named by all that it depends on, and is skipped if that file exists
and is sound. So a killed job goes on where it stopped, whoever ran which task.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lmp import storage
from lmp.data.cache import checksums
from lmp.data.dataset import READING, refuse_unused
from lmp.data.manifest import MANIFEST, REPORT, SHARD_FILES, TOKENIZER, WORK, Manifest, Shard
from lmp.data.readers.secrets import PRIVATE_KEY, SECRET_FILE
from lmp.data.readers.source import READER_VERSION
from lmp.data.tokenizers import Tokenizer, settings_of, trainable, vocab_size_for
from lmp.data.tokenizers.base import normalise
from lmp.errors import InputError, RunError
from lmp.preparing import filters, losses, output, report
from lmp.preparing.chunks import BATCH, INDEX, Note, chunks_in, used_settings
from lmp.preparing.cleaning import Cleaning, assess, discard_damage
from lmp.preparing.executors import EXECUTORS, Executor, Task
from lmp.preparing.inputs import Inputs
from lmp.preparing.ledger import Batch, Ledger, batches
from lmp.preparing.reading import read_batch
from lmp.preparing.selection import Selection
from lmp.preparing.shards import ShardJob, write_shard
from lmp.settings import DataSettings, Overrides, TokenizerSettings, differences
from lmp.terminal import log, progress

# Raise this whenever the same files would be extracted or judged differently.
VERSION = 5
SHARD_BYTES = 2**24
_ALPHABET_BYTES = 1_000_000


@dataclass(frozen=True)
class Request:
    data: DataSettings
    out: Path
    clean: str
    languages: tuple[str, ...]
    exclude: tuple[str, ...]
    decontaminate: tuple[str, ...]
    tokenizer: Tokenizer | TokenizerSettings
    given: Overrides
    executor: str
    workers: int | None
    show: int


def prepare(request: Request) -> dict[str, Any]:
    out, data = request.out, request.data
    inputs = Inputs(data, request.exclude, out)
    if not inputs.found:
        raise report.no_text(inputs.skipped)
    output.refuse_foreign(out, inputs.labels)
    unwanted = None
    if request.decontaminate:
        unwanted = filters.evaluation_ngrams(request.decontaminate, data.encoding)
    with EXECUTORS[request.executor](request.workers, out / WORK) as run, output.claimed(out):
        return _Job(request, inputs, unwanted, run).finish()


class _Job:
    def __init__(
        self, request: Request, inputs: Inputs, unwanted: np.ndarray | None, run: Executor
    ) -> None:
        self._request, self._inputs, self._executor = request, inputs, run
        self._out, self._work = request.out, request.out / WORK
        self._before = Ledger.of_corpus(self._out)
        # A corpus of the first release has no ledger, so only its text tells what it was made of.
        self._lacks_ledger = not self._before and (self._out / MANIFEST).exists()
        self._changed = losses.check_files(self._out, self._before, inputs) if self._before else []
        if self._lacks_ledger or (self._before and self._before.readers < VERSION):
            log.info(f"{self._out} was read by an earlier lmp, so its files are read again.")
        self._batches = batches(inputs.found, self._out)
        self._ledger = Ledger.of(self._batches, request.data.keep_secrets, inputs.places, VERSION)
        evaluation = None
        if unwanted is not None:
            evaluation = self._work / f"{storage.digest(unwanted.tobytes().hex())[:16]}.npy"
            with storage.staged(evaluation) as aside:
                np.save(aside, unwanted)
        data = request.data
        self._cleaning = Cleaning(
            request.clean, request.languages, evaluation, data.encoding, data.keep_secrets
        )

    def finish(self) -> dict[str, Any]:
        if not self._lacks_ledger:
            self._ledger.begin(self._out)
        folders = self._read()
        chunks = [chunks_in(folder) for folder in folders]
        selection = self._clean([chunk for own in chunks for chunk in own])
        notes = self._inputs.skipped + selection.notes
        if not (selection.kept & ~selection.held_out).any():
            raise report.no_text(notes, selection)
        refuse_unused(self._request.given, {name for f in folders for name in used_settings(f)})
        if self._lacks_ledger:
            self._check_text(selection, notes, folders)
        edges = accumulate(map(len, chunks), initial=0)
        plan = list(self._plan(selection, [range(*span) for span in pairwise(edges)]))
        alphabet = len({*"".join(selection.passages(_ALPHABET_BYTES))})
        tokenizer = self._tokenizer(selection, alphabet, notes)
        jobs = [self._shard_job(selection, name, rows, tokenizer) for name, rows in plan]
        shards = self._write(jobs)

        (opening,) = report.examples(selection, np.flatnonzero(selection.kept)[:1])
        facts = self._request.clean, tokenizer.fingerprint, alphabet, opening["text"]
        manifest = Manifest(self._inputs.labels, *facts, report.dropped(notes, selection), shards)
        work = [*(folder / INDEX for folder in folders), *(job.receipt for job in jobs)]
        work += [*selection.paths, *map(self._cleaning.result, selection.paths)]
        self._ledger.finish(self._out)
        output.finish(self._out, manifest, report.rows(notes, selection), work)
        report.warn(notes, self._out / REPORT)
        return report.summary(manifest, selection, self._request.show)

    def _check_text(self, selection: Selection, notes: list[Note], folders: list[Path]) -> None:
        try:
            self._changed = losses.check_text(self._out, selection.hashes, notes, self._inputs)
        except InputError:
            for folder in folders:
                BATCH.remove(folder)
            raise
        self._ledger.begin(self._out)

    def _read(self) -> list[Path]:
        request = self._request
        reading = request.data.model_dump(include={*READING, "skip_bad", "keep_secrets"})

        def folder(batch: Batch) -> Path:
            files = [(one.key, one.checksum) for one in batch.inputs]
            key = storage.digest(VERSION, READER_VERSION, reading, request.exclude, files)
            return self._work / f"batch-{key[:24]}"

        folders, tasks = [folder(batch) for batch in self._batches], {}
        for batch, place in zip(self._batches, folders, strict=True):
            if place.exists():
                discard_damage(place, self._cleaning)
            tasks[place / INDEX] = partial(read_batch, batch.inputs, request.exclude, place)
        self._make("Reading", tasks)
        return folders

    def _clean(self, chunks: list[Path]) -> Selection:
        cleaning = self._cleaning
        self._make("Cleaning", {cleaning.result(c): partial(assess, c, cleaning) for c in chunks})
        if not chunks:
            raise report.no_text(self._inputs.skipped)
        with storage.writing(self._work):
            return Selection(chunks, cleaning, self._inputs.found, self._work)

    def _plan(self, selection: Selection, spans: list[range]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the rows of each shard. `spans` has the chunks of each batch."""
        for _, group in groupby(zip(self._batches, spans, strict=True), lambda p: p[0].round):
            added = list(group)
            held_out = selection.hold_out(range(added[0][1].start, added[-1][1].stop))
            yield from _cut(f"valid-{added[0][0].number:05}", held_out, selection)
            for batch, span in added:
                yield from _cut(f"train-{batch.number:05}", selection.rows(span), selection)

    def _tokenizer(self, selection: Selection, alphabet: int, notes: list[Note]) -> Tokenizer:
        """Return the given tokenizer, or else the one from an earlier run, or else learn one."""
        wanted, stored = self._request.tokenizer, output.stored_tokenizer(self._out)
        if isinstance(wanted, TokenizerSettings):
            if stored and not differences(has := settings_of(stored), self._request.given, has):
                if stored.settings.kind == "imported" or not self._held_secrets(notes):
                    self._explain_kept_tokenizer()
                    return stored
                log.warning(f"{self._out / TOKENIZER} may have learned secrets, so it is replaced.")
                wanted = stored.settings
            size = int(selection.sizes[selection.kept].sum())
            limit = wanted.vocab_size or vocab_size_for(wanted.kind, size, alphabet)
            kind, settings = trainable(wanted), wanted.model_copy(update={"vocab_size": limit})
            log.info(f"Learning a tokenizer of at most {limit:,} tokens.")
            texts = selection.passages(kind.sample_size(limit))
            model = kind.learn((normalise(text, settings) for text in texts), limit, settings)
            wanted = kind(settings, model)
        output.store_tokenizer(self._out, wanted)
        return wanted

    def _held_secrets(self, notes: list[Note]) -> bool:
        """Return whether the earlier corpus had the secrets that are now left out."""
        kept_secrets = self._before.keep_secrets if self._before else self._lacks_ledger
        return kept_secrets and any(note.reason in (SECRET_FILE, PRIVATE_KEY) for note in notes)

    def _explain_kept_tokenizer(self) -> None:
        folder = self._out / TOKENIZER
        if self._changed:
            log.warning(
                f"The tokenizer is kept, and may still spell words and names that have left the "
                f"corpus, from {losses.listed(self._changed)}. To learn a new tokenizer, delete "
                f"{folder} and run the same command again."
            )
        else:
            log.info(f"Keeping {folder}. Delete it to learn a new tokenizer.")

    def _shard_job(
        self, selection: Selection, name: str, rows: np.ndarray, tokenizer: Tokenizer
    ) -> ShardJob:
        parts = selection.parts(rows)
        content = [(part.chunk.parts[-2:], part.numbers.tolist()) for part in parts]
        key = storage.digest(tokenizer.fingerprint, content)[:12]
        return ShardJob(self._out, f"{name}-{key}", parts, tokenizer.fingerprint)

    def _write(self, jobs: list[ShardJob]) -> list[Shard]:
        """Write the shards that are missing or damaged, and return them all."""
        found = {job.name: shard for job in jobs if (shard := job.written())}
        paths = [str(s.path(self._out, kind)) for s in found.values() for kind in SHARD_FILES]
        sums = dict(zip(paths, checksums(f"{self._out}:shards", paths), strict=True))
        for job in jobs:
            own = {kind: sums.get(str(job.path(kind))) for kind in SHARD_FILES}
            if job.name not in found or found[job.name].sha256 != own:
                storage.remove(job.receipt)
        self._make("Tokenizing", {job.receipt: partial(write_shard, job) for job in jobs})
        return [shard for job in jobs if (shard := job.written())]

    def _make(self, title: str, tasks: Mapping[Path, Task]) -> None:
        """Run each task whose result does not exist yet."""
        due = [task for result, task in tasks.items() if not result.exists()]
        with progress(title, len(tasks), done := len(tasks) - len(due)) as advance:
            for count, _ in enumerate(self._executor(due) if due else (), done + 1):
                advance(count, f"{count:,} of {len(tasks):,} parts")
        # NFS remembers that a file was absent, until its folder is read again.
        listed = {path for folder in {own.parent for own in tasks} for path in folder.glob("*")}
        if not listed.issuperset(tasks):
            raise RunError(f"The workers' results are not in {self._out}. All hosts must share it.")


def _cut(name: str, rows: np.ndarray, selection: Selection) -> Iterator[tuple[str, np.ndarray]]:
    numbers = (selection.sizes[rows].cumsum() - selection.sizes[rows]) // SHARD_BYTES
    for number, own in enumerate(np.split(rows, 1 + np.flatnonzero(np.diff(numbers)))):
        if len(own):
            yield f"{name}-{number:05}", own
