"""Define `lmp embed`."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show
from lmp.errors import InputError
from lmp.terminal import log


@click.command()
@options.model_source
@click.argument("texts", nargs=-1)
@options.checkpoint
@click.option("--input", "file", metavar="FILE", help="Texts, in lines or a table; - is stdin.")
@click.option("--field", metavar="NAME", help="The column of a table that holds the texts.")
@click.option("--out", type=click.Path(readable=False, path_type=Path), metavar="FILE.npy")
@click.option("--role", type=click.Choice(["query", "document"]), help="Use the prompt for this.")
@options.device
@options.plugin
@options.as_json
def embed(
    name: str,
    texts: tuple[str, ...],
    checkpoint: str | None,
    file: str | None,
    field: str | None,
    out: Path | None,
    role: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Give a vector for each of TEXTS, in their order.

    NAME is a run, the folder of a Hugging Face model, or hf:ORG/MODEL.
    """
    from lmp.api import load
    from lmp.api.vectors import in_blocks

    if bool(texts) == bool(file):
        raise InputError("Give either TEXTS or --input FILE.")
    if out and (as_json or out.suffix != ".npy"):
        raise InputError("--out names a .npy file, and takes the place of --json.")
    if out and os.path.lexists(out):
        raise InputError(f"{out} already exists. Remove it, or choose another --out.")
    model = load(name, checkpoint=checkpoint, device=device)
    blocks = in_blocks(model, _texts_in(file, field) if file else texts, role)
    if out:
        _save(blocks, out)
        return
    vectors = (vector for block in blocks for vector in block.tolist())
    for number, vector in enumerate(vectors):
        line = json.dumps(vector) if as_json else " ".join(f"{value:.8g}" for value in vector)
        show((",\n" if number else "[") + line if as_json else f"{line}\n", end="")
    show("]\n" * as_json, end="")


def _texts_in(name: str, field: str | None) -> Iterator[str]:
    """An empty line or cell is a text too, so that the vectors keep their places."""
    from lmp.data.readers.columns import Columns, called
    from lmp.data.readers.files import LocalSource
    from lmp.data.readers.listing import TABLES
    from lmp.data.readers.source import ReadStats
    from lmp.data.readers.table import BadRow
    from lmp.settings import DataSettings

    def cells(path: str) -> Iterator[str]:
        source, stats = LocalSource(path, DataSettings(field=field, keep_secrets=True)), ReadStats()
        for file in source.files:
            if file.format not in TABLES:
                yield from source.lines(file, stats)
                continue
            columns = Columns(table := source.table(file, stats))
            column = columns.choose(
                "field", "text", [called(columns.first, ["text"]), columns.texts()]
            )
            has_empty_rows = len(columns.first) == 1 and file.format in ("csv", "tsv")
            is_named = field or column.name.lower() == "text" or column.name == "1"
            if has_empty_rows and not (is_named or column.is_prose):
                raise InputError(
                    f'The first line of {table.name}, "{column.name}", may be a header or a text. '
                    f"For a header, add --field {shlex.quote(column.name)}. Otherwise rename the "
                    "file to end in .txt."
                )
            for number, row in table.read(stats, None):
                try:
                    if isinstance(row, BadRow):
                        raise row
                    if row is not None or has_empty_rows:
                        yield "" if row is None else column.text(row, stats)
                except BadRow as problem:
                    raise InputError(f"{table.place(number)} {problem}. Repair it.") from None

    count, typed = 0, (line.rstrip("\r\n") for line in sys.stdin)
    for count, text in enumerate(typed if name == "-" else cells(name), 1):  # noqa: B007
        yield text
    if not count:
        raise InputError(f"{name} holds no text.")


def _save(blocks: Iterable[Any], path: Path) -> None:
    """NumPy pads a header, so that it can be written again with more rows."""
    from numpy.lib import format as npy

    from lmp import storage

    count = 0
    with storage.staged(path) as aside, aside.open("wb") as file:
        for block in blocks:
            count += len(block)
            header = npy.header_data_from_array_1_0(block) | {"shape": (count, block.shape[1])}
            file.seek(0)
            npy.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(block.tobytes())
    log.info(f"Wrote {count:,} vectors to {path}.")
