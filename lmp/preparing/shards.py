"""Write one shard of the result: its text, its ids, and the length of each of its documents."""

import gzip
import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from lmp import storage
from lmp.data import passages
from lmp.data.manifest import SHARD_FILES, TOKENIZER, WORK, Shard
from lmp.data.tokenizers import Tokenizer, load_tokenizer
from lmp.data.tokens import PassageEncoder, StreamWriter
from lmp.errors import InputError
from lmp.preparing.chunks import Record
from lmp.preparing.selection import Part

# Higher levels save a tenth of the space, and take longer than all the other steps together.
_GZIP_LEVEL = 2
_RECEIPT_FORMAT = 1


@dataclass(frozen=True)
class ShardJob:
    out: Path
    name: str
    parts: list[Part]
    tokenizer: str
    """This is the fingerprint of the tokenizer in `out`."""

    def path(self, kind: str) -> Path:
        return self.out / SHARD_FILES[kind].format(self.name)

    @property
    def receipt(self) -> Path:
        return self.out / WORK / f"{self.name}.json"

    def written(self) -> Shard | None:
        """Return the shard that the receipt describes, if that is sound and no file is gone."""
        with suppress(InputError):
            shard = Shard(**storage.read_sealed(self.receipt, _RECEIPT_FORMAT)["shard"])
            if shard.name == self.name and all(self.path(kind).exists() for kind in SHARD_FILES):
                return shard
        return None


def write_shard(job: ShardJob) -> None:
    tokenizer, encode = _encoder(job.out / TOKENIZER, job.tokenizer)
    lengths, size, tokens, text_sha256 = [], 0, 0, hashlib.sha256()
    with (
        storage.staged(job.path("text")) as text_path,
        storage.staged(job.path("ids")) as ids_path,
        text_path.open("wb") as compressed,
        gzip.GzipFile("", "wb", _GZIP_LEVEL, compressed, mtime=0) as text_file,
        ids_path.open("wb") as ids_file,
    ):
        writer = StreamWriter(ids_file, tokenizer)
        for part in job.parts:
            records = part.records()
            texts = [record.data.decode() for record in records]
            text_file.write(b"".join(map(_line, records, texts)))
            text_sha256.update(b"".join(record.data + b"\xff" for record in records))
            size += sum(len(record.data) for record in records)
            piece = encode([*passages.cut((text, True) for text in texts)])
            tokens += writer.write(piece)
            lengths.append(np.diff(piece.lengths.cumsum()[piece.closes], prepend=0))
    with storage.staged(job.path("lengths")) as lengths_path:
        np.concatenate(lengths).astype("<u4").tofile(lengths_path)
    sums = {kind: storage.file_sha256(job.path(kind)) for kind in SHARD_FILES}
    shard = Shard(job.name, sum(map(len, lengths)), size, tokens, text_sha256.hexdigest(), sums)
    storage.write_sealed(job.receipt, {"format": _RECEIPT_FORMAT, "shard": asdict(shard)})


def _line(record: Record, text: str) -> bytes:
    # Only the name of a file can hold what is not Unicode.
    source = record.source.encode(errors="backslashreplace").decode()
    return f"{json.dumps({'text': text, 'source': source}, ensure_ascii=False)}\n".encode()


@lru_cache(maxsize=1)  # A worker keeps its memo of words from one shard to the next.
def _encoder(folder: Path, fingerprint: str) -> tuple[Tokenizer, PassageEncoder]:
    tokenizer = load_tokenizer(folder)
    return tokenizer, PassageEncoder(tokenizer)
