"""Read a share of a large corpus, from all over it, in a time that does not grow with its size."""

import codecs
import copy
import json
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any

from lmp.data.cache import checksums
from lmp.data.readers.compression import DAMAGE, as_file, compression_of, decompressed
from lmp.data.readers.decoding import is_binary
from lmp.data.readers.files import LocalSource
from lmp.data.readers.listing import File, is_compressed
from lmp.data.readers.source import Fragment, ReadStats

# A resumed run reads its sample again, so these are part of the stored format.
_BLOCK_BYTES, _WHOLE_FILE_BYTES = 2**16, 2**21
_COMPRESSION_RATIO = 3
# A compressed file has no places to jump to. At most this many times its sample is unpacked.
_MOST_SKIPPED = 16
_BY_LINES = ("text", "unknown", "jsonl")
_KEY_MARKER = re.compile(rb"----[- ](BEGIN|END) [A-Z0-9 ]{0,40}PRIVATE KEY.*\n?")
_CHARACTER_START = re.compile(rb"[^\x80-\xbf]")
_BLOCKS_AHEAD = 8


def text_bytes(file: File) -> int:
    """Estimate how much text a file holds."""
    if file.format == "unknown" and file.size > _WHOLE_FILE_BYTES and is_binary(_head(file)):
        return 0
    return file.size * packing_ratio(file)


def packing_ratio(file: File) -> int:
    return _COMPRESSION_RATIO if is_compressed(file.path) or file.format == "parquet" else 1


@dataclass(frozen=True)
class Excerpts(File):
    """These are evenly spaced blocks of a file, each of whole lines."""

    share: float
    may_cut_lines: bool
    start: int
    """The first block begins at the line after this byte, unless the file is compressed."""

    @property
    def name(self) -> str:
        return f"the sample of {super().name}"

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        with super().open() as stored, ThreadPoolExecutor(1) as reader:
            yield as_file(_read_ahead(self._blocks(stored), reader))

    def _blocks(self, stored: BufferedReader) -> Iterator[bytes]:
        can_jump = compression_of(stored) is None
        stream = decompressed(stored)
        share = self.share if can_jump else max(self.share, 1 / _MOST_SKIPPED)
        most = self.share * text_bytes(self) if share > self.share else float("inf")
        start, taken = self.start * can_jump, 0
        if start:
            stream.seek(start)
            self._rest_of_line(stream)
            if not stream.peek(1):  # That was the last line.
                start = stream.seek(0)
        while taken < most and (block := stream.read(_BLOCK_BYTES)):
            block += self._rest_of_line(stream)
            yield _after_key(block)
            taken += len(block)
            skipped = start + round(taken / share) - stream.tell()
            if skipped > 0:
                stream.seek(skipped, 1) if can_jump else stream.read(skipped)
                self._rest_of_line(stream)

    def _rest_of_line(self, stream: BufferedReader) -> bytes:
        """In a text without line ends, stop at the end of a character instead."""
        rest = stream.readline(_BLOCK_BYTES if self.may_cut_lines else -1)
        following = None if rest.endswith(b"\n") else _CHARACTER_START.search(stream.peek(4))
        return rest + stream.read(following.start() if following else 0)


class SampledSource(LocalSource):
    """Small files are taken whole, evenly spaced. Of a large one, lines are taken from all over it,
    and the rows of another kind of table from its start."""

    share: float
    from_start: list[str]

    @classmethod
    def of(cls, source: LocalSource, share: float) -> "SampledSource":
        sample: Any = copy.copy(source)
        sample.__class__, sample.share = cls, share
        files, owed = [], 0.0
        # The blocks are evenly spaced over all the large files, of which some may get none.
        due, period, draw = 0, round(_BLOCK_BYTES / share), random.Random(0).random
        for file in source.files:
            if file.size <= _WHOLE_FILE_BYTES:
                if (owed := owed + share * file.size) > 0:
                    files.append(file)
                    owed -= file.size
            elif excerpts := _excerpts(file, share, source.settings.encoding, draw()):
                size = text_bytes(file)
                files += [excerpts] * (due < size)
                due = (due - size) % period
            else:
                files.append(file)
        large = (file for file in files if file.size > _WHOLE_FILE_BYTES and text_bytes(file))
        sample.from_start = [file.name for file in large if not isinstance(file, Excerpts)]
        sample.is_slow = any(is_compressed(file.path) for file in files)
        return sample.part(files or source.files[:1])

    def content(self) -> Any:
        """A large file is known by its times. A run still checks the text that it gets."""
        small = [file.path for file in self.files if file.size <= _WHOLE_FILE_BYTES]
        paths = (file.path for file in self.files if file.size > _WHOLE_FILE_BYTES)
        large = [(path, Path(path).stat()) for path in paths]
        stamps = [(path, own.st_size, own.st_mtime_ns, own.st_ctime_ns) for path, own in large]
        return self.share, checksums(f"{self.spec} (sample)", small), stamps, self._skipped

    def read_file(self, file: File, stats: ReadStats) -> Iterator[Fragment]:
        is_whole = isinstance(file, Excerpts) or file.size <= _WHOLE_FILE_BYTES
        left = float("inf") if is_whole else self.share * text_bytes(file)
        for text, ends in super().read_file(file, stats):
            left -= len(text)
            yield text, ends or left <= 0
            if left <= 0:
                return


def _excerpts(file: File, share: float, encoding: str | None, phase: float) -> Excerpts | None:
    """Return None for a file that cannot be read from the start of any line.

    `phase`, from 0 to 1, places the first block. Or all files might give only their openings.
    """
    head = _head(file)
    if file.format not in _BY_LINES or not json.detect_encoding(head).startswith("utf-8"):
        return None
    first = head.removeprefix(codecs.BOM_UTF8).lstrip()
    is_json = file.format == "jsonl" or first.startswith(b"{")
    line, has_end, _ = first.partition(b"\n")
    if not head or (is_json and has_end and not line.rstrip().endswith(b"}")):
        return None
    start = int(phase * (min(_BLOCK_BYTES / share, file.size) - _BLOCK_BYTES))
    return Excerpts(file.path, file.size, file.format, share, not (is_json or encoding), start)


def _read_ahead(blocks: Iterator[bytes], reader: ThreadPoolExecutor) -> Iterator[bytes]:
    """Seek and unpack in another thread, while this one parses the blocks before."""

    def read() -> bytes:
        return b"".join(islice(filter(None, blocks), _BLOCKS_AHEAD))

    coming = reader.submit(read)
    while joined := coming.result():
        coming = reader.submit(read)
        yield joined


def _after_key(block: bytes) -> bytes:
    """A block may begin inside a private key, which could then not be recognised."""
    marker = _KEY_MARKER.search(block)
    return block[marker.end() :] if marker and marker[1] == b"END" else block


def _head(file: File) -> bytes:
    try:
        with file.open() as stored:
            return decompressed(stored).read(4096)
    except DAMAGE:  # Reading the file will name the fault.
        return b""
