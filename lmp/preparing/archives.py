"""Walk through zip and tar archives, and find what is sound in a damaged one."""

import errno
import io
import mmap
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from lmp.data.readers import compression
from lmp.data.readers.listing import File
from lmp.errors import InputError, LmpError

Member = tuple[str, Iterator[bytes]]
"""A member is the path and the content of an ordinary file."""
Spend = Callable[[int], None]
"""This is told of bytes that were unpacked, and raises if they are too many."""


class DamagedStream(InputError):
    """The compression is damaged, so even what came before the error may be garbled."""


@contextmanager
def unpacking() -> Iterator[None]:
    try:
        yield
    except LmpError:
        raise
    except Exception as error:  # The archive libraries share no narrower class of errors.
        problem = "encrypted" if "encrypted" in str(error) else f"damaged ({error})"
        raise InputError(f"It is {problem}.") from error


def is_failure_of_system(error: BaseException | None) -> bool:
    """Return whether `error` says nothing of a file's content, so that another try may succeed."""
    # A damaged zip can send its reader to a negative offset.
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def blocks(open_member: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    with unpacking():
        member: Any = open_member()
        yield from iter(partial(member.read, 2**20), b"")


def is_compressed(file: File) -> bool:
    with unpacking(), file.open() as stored:
        return compression.compression_of(stored) is not None


@contextmanager
def opened(file: File) -> Iterator[io.BufferedReader]:
    """Open the content of an archive. Damage raises an error that no library takes for the end."""

    def checked(kind: compression.Compression) -> Iterator[bytes]:
        try:
            yield from (block for block, _ in compression.blocks(stored, kind))
        except compression.DAMAGE as error:
            raise DamagedStream(f"It is damaged ({error}).") from error

    with unpacking(), file.open() as stored:
        kind = compression.compression_of(stored)
        yield compression.as_file(checked(kind)) if kind else stored


def zip_members(file: File) -> Iterator[Member]:
    with opened(file) as content:
        begins_as_zip = content.peek(4).startswith(b"PK\3\4")
        archive = zipfile.ZipFile(content)
        for info in archive.infolist():
            if not info.is_dir() and info.external_attr >> 28 != 0xA:  # 0xA marks a link.
                yield info.filename, blocks(partial(archive.open, info))
        if begins_as_zip and all(info.header_offset for info in archive.infolist()):
            raise InputError("Its index lacks its first files. Repair it with zip -FF.")


class _Tar(tarfile.TarFile):
    def next(self) -> None:
        """Leave the headers to `tar_members`. This would take a damaged one for the end."""


def tar_members(file: File, spend: Spend) -> Iterator[Member]:
    """Yield every member with a sound header, also of joined archives. Then raise any damage."""
    damage, has_ended = "", False
    with opened(file) as content, _Tar.open(fileobj=content, mode="r|") as tar:
        stream: Any = tar.fileobj
        while True:
            place = stream.tell()
            try:
                entry = tarfile.TarInfo.fromtarfile(tar)
            except (tarfile.EmptyHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
                break
            except tarfile.HeaderError as error:
                spend(tarfile.BLOCKSIZE)
                has_ended = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
                if not (has_ended or damage):
                    damage = f"It has a damaged header at byte {place:,}, so files are missing."
                continue
            has_ended = False
            if entry.isfile():
                yield entry.name, blocks(partial(tar.extractfile, entry))
            stream.seek(tar.offset)
        is_cut = not has_ended or stream.tell() > place
    if problems := [problem for problem in (damage, "It is cut short." * is_cut) if problem]:
        raise InputError(" ".join(problems))


def sound_parts(file: File, place: Path, spend: Spend, problems: list[str]) -> Iterator[File]:
    """Unpack each run of sound streams in a compressed file to `place`, and yield it.

    A stream that is only cut short is sound. One with other damage is added to the `problems`, and
    none of it is kept, since its checksum cannot tell which of its bytes are wrong.
    """
    with unpacking(), file.open() as stored:
        kind = compression.compression_of(stored)
        start: int | None = 0
        while kind and start is not None:
            stored.seek(start)
            with place.open("wb") as part:
                size, start = _unpack_while_sound(stored, kind, part, spend, problems)
                part.truncate(size)
            if size:
                yield File(str(place), size, file.format)
            if start is not None:
                with mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    following = kind.magic.search(mapped, start + 1)
                    start = following.start() if following else None


def _unpack_while_sound(
    stored: IO[bytes],
    kind: compression.Compression,
    part: IO[bytes],
    spend: Spend,
    problems: list[str],
) -> tuple[int, int | None]:
    """Return how many bytes of `part` are sound, and where the damaged stream starts, if any."""
    sound, start = 0, stored.tell()
    try:
        for block, end in compression.blocks(stored, kind):
            spend(part.write(block))
            if end is not None:
                sound, start = part.tell(), end
    except EOFError:
        problems.append("It is cut short.")
        return part.tell(), None
    except compression.DAMAGE as error:
        if is_failure_of_system(error):
            raise
        problems.append(
            f"Its compressed stream at byte {start:,} is damaged ({error}), and is left out whole."
        )
        return sound, start
    return sound, None
