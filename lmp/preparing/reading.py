"""Read a batch of files into chunks. Archives are unpacked, and documents are left to be parsed."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from lmp import extras, storage
from lmp.data.corpus import is_html
from lmp.data.readers.decoding import NotText, byte_chunks
from lmp.data.readers.documents import NoText
from lmp.data.readers.files import MAILBOX, WIKI_DUMP, FileSource, refuse_pointer
from lmp.data.readers.listing import (
    TABLES,
    UNREADABLE,
    File,
    format_of,
    is_for_prepare,
    is_hidden,
    suffix_of,
)
from lmp.data.readers.secrets import PRIVATE_KEY, SECRET_FILE, is_secret_name
from lmp.data.readers.source import Fragment, ReadStats
from lmp.errors import InputError, MissingPackage
from lmp.preparing import archives, crawls
from lmp.preparing.archives import DamagedStream, Member
from lmp.preparing.chunks import BATCH, TEXT, ChunkWriter, Note, Record, unparsed
from lmp.preparing.formats import mail, wiki
from lmp.preparing.inputs import Input, Slice, excluder, left_out, stamp
from lmp.preparing.parsers import (
    DOCX,
    EPUB,
    HTML,
    MAIL,
    NOTEBOOK,
    ODT,
    PARSERS,
    PDF,
    RTF,
    SUBTITLES,
    WIKI,
)

# Longer texts are cut into several documents. War and Peace has 3.2 million characters.
DOCUMENT_CHARACTERS = 4_000_000
ARCHIVE_DEPTH = 3
# A file may unpack to this many times its size, and this many bytes more.
EXPANSION, SPARE_BYTES = 200, 32 * 10**6
_MEMBER_BYTES = 512  # Even an empty member counts as this many, so their number is bounded too.
_CONTAINERS = _WARC, _ZIP, _TAR, _MAILBOX, _DUMP = "warc", "zip", "tar", "mbox", "dump"
_SUFFIXES = {
    **dict.fromkeys(["html", "htm", "xhtml"], HTML),
    "pdf": PDF,
    "docx": DOCX,
    "epub": EPUB,
    "warc": _WARC,
    "wet": _WARC,
    "zip": _ZIP,
    "wacz": _ZIP,
    "odt": ODT,
    "rtf": RTF,
    "eml": MAIL,
    "mbox": _MAILBOX,
    "srt": SUBTITLES,
    "vtt": SUBTITLES,
    "ipynb": NOTEBOOK,
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz"], _TAR),
}
_SIGNATURES = {rb"%PDF-\d": PDF, rb"WARC/\d\.\d+\r\n": _WARC, rb"(?s).{257}ustar[\0 ]": _TAR}
_SIGNATURES |= {rb"\{\\rtf1": RTF, MAILBOX.encode(): _MAILBOX, WIKI_DUMP.encode(): _DUMP}
_USUAL_BLANKS = {"blank line"}
_NAMED_PROBLEMS = 5


class _TooLarge(InputError):
    """A file is past a limit."""


class _Bomb(_TooLarge):
    """An input unpacks to too much, so none of it is kept."""


class _Unavailable(InputError):
    """The system failed to deliver a file. Unlike damage, that is no result to remember."""


_FATAL = (MissingPackage, _Unavailable)


def read_batch(inputs: list[Input], exclude: Sequence[str], folder: Path) -> None:
    with BATCH.staged(folder) as aside:
        aside.mkdir()
        writer, is_excluded = ChunkWriter(aside), excluder(exclude)
        for one in inputs:
            with _unchanged(one):
                if isinstance(one.file, Slice) and not one.file.open().peek(1):
                    continue  # It lies within one long line, which an earlier slice has.
                limit = SPARE_BYTES + EXPANSION * one.file.size if one.file.size else math.inf
                reading = _Reading(one.reader, writer, is_excluded, aside, limit)
                reading.read(one.name, one.file, 0)
        writer.close()


@contextmanager
def _unchanged(one: Input) -> Iterator[None]:
    """Raise unless the block reads the content whose checksum names the batch."""
    if one.stamp is None:
        yield
        return
    changed = InputError(
        f"{one.file.name} changed or vanished while it was being prepared. Run the same command "
        "again, or leave out a file that is still being written with --exclude."
    )
    before = stamp(one.file)
    try:
        # The file may only have been touched, or this host may see other times.
        if before != one.stamp and storage.file_sha256(Path(one.file.path)) != one.checksum:
            raise changed
    except OSError as error:
        raise changed from error
    try:
        yield
    finally:
        if stamp(one.file) != before:
            raise changed


class _Reading:
    """This reads one input file, with all that is inside it."""

    def __init__(
        self,
        reader: FileSource,
        writer: ChunkWriter,
        is_excluded: Callable[[str], bool],
        scratch: Path,
        limit: float,
    ) -> None:
        self._reader, self._writer, self._is_excluded = reader, writer, is_excluded
        self._scratch, self._limit = scratch, limit
        self._spent = {"parts": 0, "unpacked": 0, "kept": 0}

    def read(self, name: str, file: File, depth: int) -> None:
        start, kind = self._writer.position(), None
        try:
            refuse_pointer(file)
            kind = _kind(name, file)
            if kind in _CONTAINERS:
                self._container(name, file, kind, depth)
            elif kind:
                self._keep([unparsed(name, kind, byte_chunks(file, ReadStats()))])
            else:
                self._keep(self._texts(name, file))
        except InputError as error:
            if isinstance(error, _FATAL) or (depth and isinstance(error, _Bomb)):
                raise
            _refuse_unavailable(name, error)
            # What came before the damage in an archive is whole, but half a text is not.
            if kind not in _CONTAINERS or isinstance(error, _Bomb):
                self._writer.rewind(start)
            self._skip(name, _reason(error, file), _renamed(str(error), file, name))

    def _container(self, name: str, file: File, kind: str, depth: int) -> None:
        """Read an archive or a crawl. If it is compressed and fails, read only what is sound."""
        start, spent = self._writer.position(), dict(self._spent)
        try:
            self._unpack(name, file, kind, depth)
        except (_TooLarge, *_FATAL):
            raise
        except InputError as error:
            _refuse_unavailable(name, error)
            if not archives.is_compressed(file):
                raise
            self._writer.rewind(start)
            self._spent = spent
            self._salvage(name, file, kind, depth)

    def _salvage(self, name: str, file: File, kind: str, depth: int) -> None:
        place, problems = self._scratch / f"part-{depth}", list[str]()
        try:
            for part in archives.sound_parts(file, place, partial(self._spend, "parts"), problems):
                try:
                    self._unpack(name, part, kind, depth)
                except (_TooLarge, *_FATAL):
                    raise
                except InputError as error:
                    problems.append(str(error))
        finally:
            place.unlink(missing_ok=True)
        if problems:
            raise InputError(" ".join([*dict.fromkeys(problems)][:_NAMED_PROBLEMS]))

    def _unpack(self, name: str, file: File, kind: str, depth: int) -> None:
        if kind == _WARC:
            self._keep(crawls.records(name, file, self._reader.settings.keep_secrets))
        elif kind in (_MAILBOX, _DUMP):
            self._keep(_collected(name, file, kind))
        elif kind == _ZIP:
            self._archive(name, archives.zip_members(file), depth)
        else:
            self._archive(name, archives.tar_members(file, partial(self._spend, "unpacked")), depth)

    def _archive(self, name: str, members: Iterator[Member], depth: int) -> None:
        if depth == ARCHIVE_DEPTH:
            raise _TooLarge(f"It is an archive within {ARCHIVE_DEPTH} others.")
        # A member is copied to a name of our own, so that its name cannot lead anywhere.
        place = self._scratch / f"member-{depth}"
        for path, content in members:
            self._spend("unpacked", _MEMBER_BYTES)
            inner, kind = f"{name}/{path.removeprefix('./')}", format_of(path)
            if self._is_excluded(inner):
                self._skip(inner, "excluded file")
            elif any(is_hidden(part) for part in path.split("/") if part.strip(".")):
                self._skip(inner, "hidden file")
            elif suffix_of(name) == "wacz" and not path.startswith("archive/"):
                continue  # The rest is an index of the crawl.
            elif is_secret_name(Path(path).name) and not self._reader.settings.keep_secrets:
                self._writer.add(left_out(inner, SECRET_FILE).record())
            elif kind in UNREADABLE and not is_for_prepare(path):
                self._writer.add(left_out(inner, kind).record())
            else:
                try:
                    size = self._copy(content, place)
                except (_Bomb, DamagedStream):
                    raise
                except InputError as error:
                    _refuse_unavailable(name, error)
                    self._skip(inner, "unreadable file", str(error))
                else:
                    self.read(inner, File(str(place), size, kind), depth + 1)
                finally:
                    place.unlink(missing_ok=True)

    def _copy(self, content: Iterable[bytes], place: Path) -> int:
        with place.open("wb") as copy:
            for block in content:
                self._spend("unpacked", copy.write(block))
            return copy.tell()

    def _texts(self, name: str, file: File) -> Iterator[Record]:
        stats = ReadStats()
        for text in _documents(self._reader.read_file(file, stats)):
            yield Record(name, f"{HTML}; charset=utf-8" if is_html(text) else TEXT, text.encode())
        self._writer.used_settings |= stats.used
        detail = _renamed(" ".join(stats.warnings), file, name)
        explained = next((kind for kind in ("bad row", PRIVATE_KEY) if stats.skipped[kind]), None)
        for reason, count in (+stats.skipped).items():
            if reason not in _USUAL_BLANKS:
                yield Note(name, reason, detail * (reason == explained), count).record()
        if detail and not explained:
            yield Note(name, "warning", detail, 0).record()

    def _keep(self, records: Iterable[Record]) -> None:
        for record in records:
            self._spend("kept", len(record.data))
            if parser := PARSERS.get(record.kind.partition(";")[0]):
                extras.require(parser.package, f"Reading {record.source}")
            self._writer.add(record)

    def _skip(self, name: str, reason: str, detail: str = "") -> None:
        self._writer.add(Note(name, reason, detail).record())

    def _spend(self, account: str, size: int) -> None:
        self._spent[account] += size
        if self._spent[account] > self._limit:
            raise _Bomb(f"It unpacks to more than {EXPANSION} times its size.")


def is_extracted(name: str) -> bool:
    """Say whether a file of this name holds documents that are parsed."""
    return _SUFFIXES.get(suffix_of(name), _ZIP) not in (_ZIP, _TAR)


def _kind(name: str, file: File) -> str | None:
    """Return the kind of a document or an archive, or None if the usual readers take the file."""
    if file.format in TABLES:
        return None
    by_suffix = _SUFFIXES.get(suffix_of(name))
    try:
        with closing(byte_chunks(file, ReadStats())) as chunks:
            head = next(chunks, b"")[:4096]
    except InputError:  # Reading it will meet the damage again, and keep what is sound.
        return by_suffix
    signed = next((kind for mark, kind in _SIGNATURES.items() if re.match(mark, head)), None)
    by_content = signed or (HTML if is_html(head.decode(errors="replace")) else None)
    return by_content or by_suffix


def _refuse_unavailable(name: str, error: InputError) -> None:
    if archives.is_failure_of_system(error.__cause__):
        raise _Unavailable(
            f"Could not read {name}: {getattr(error.__cause__, 'strerror', '')}. "
            "Run the same command again, or leave it out with --exclude."
        ) from error


def _renamed(message: str, file: File, name: str) -> str:
    """Make a reader's message name the file as the corpus does."""
    if isinstance(file, Slice) and file.start:
        name += f" (counting from byte {file.start:,})"
    return message.replace(file.name, name)


def _reason(error: InputError, file: File) -> str:
    if isinstance(error, _TooLarge):
        return "file past a limit"
    if isinstance(error, NoText):
        return "file without text"
    is_binary = isinstance(error, NotText) and file.format == "unknown"
    return "binary file" if is_binary else "unreadable file"


def _documents(fragments: Iterable[Fragment]) -> Iterator[str]:
    """Join the fragments of each document, and cut one that is too long between paragraphs."""
    text = ""
    for fragment, ends in fragments:
        text += fragment
        while len(text) > (most := DOCUMENT_CHARACTERS):
            places = (text.rfind(mark, most // 2, most) + len(mark) for mark in ("\n\n", "\n", " "))
            cut = next((place for place in places if place > most // 2), most)
            yield text[:cut]
            text = text[cut:]
        if ends:
            yield text
            text = ""


def _collected(name: str, file: File, kind: str) -> Iterator[Record]:
    """Yield each message of a mailbox, or each article of a wiki's dump."""
    skipped = Counter[str]()
    with archives.opened(file) as content:
        if kind == _MAILBOX:
            for number, message in enumerate(mail.messages(content), 1):
                yield unparsed(f"{name}#message:{number}", MAIL, [message])
        else:
            for title, source in wiki.articles(content, skipped):
                yield unparsed(f"{name}#page:{title}", WIKI, [source.encode()])
    for reason, count in skipped.items():
        yield Note(name, reason, number=count).record()
