"""Define `lmp prepare`."""

import shlex
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_key_values
from lmp.terminal import log, printable

_PATH = click.Path(readable=False)


@click.command()
@click.argument("data", nargs=-1, required=True, type=_PATH)
@click.option("--out", required=True, metavar="DIR", type=_PATH, help="The folder to write.")
@click.option(
    "--clean",
    type=click.Choice(["none", "light", "web"]),
    default="light",
    help="light (default) removes duplicates. web adds repetition, quality and language filters.",
)
@click.option(
    "--language",
    "languages",
    multiple=True,
    metavar="CODE",
    help="With --clean web, keep only this language, such as en; repeatable.",
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these files; repeatable.")
@click.option(
    "--decontaminate",
    multiple=True,
    metavar="DATA",
    type=_PATH,
    help="Drop the documents that overlap this evaluation set; repeatable.",
)
@click.option(
    "--tokenizer",
    metavar="N",
    shell_complete=options.tokenizer_names,
    help="Use the tokenizer of this name or prepared folder. Default: learn one.",
)
@options.assignments
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="W",
    help="Run W tasks at once. Default: all cores.",
)
@click.option(
    "--executor",
    type=click.Choice(["local", "slurm", "ray"]),
    default="local",
    help="Where the workers run. Default: local.",
)
@click.option(
    "--show",
    type=click.IntRange(0),
    default=0,
    metavar="K",
    help="Print K kept documents, and K for each reason to drop one.",
)
@options.as_json
def prepare(
    data: tuple[str, ...], out: str, assignments: tuple[str, ...], as_json: bool, **arguments: Any
) -> None:
    """Extract, clean and tokenize DATA, into a folder that trains on any machine.

    DATA may also hold HTML, PDF, DOCX, EPUB, WARC and WET files, and zip or tar archives. Run the
    same command again to go on after a stop, or to take in new files.
    """
    from lmp.api import preparing
    from lmp.config import overrides

    result = preparing.prepare(data, out, overrides.from_assignments(assignments), **arguments)
    if as_json:
        return show_json(result)
    for verdict, examples in result.pop("shown", {}).items():
        heading = "Kept" if verdict == "kept" else f"Dropped ({verdict})"
        for example in examples:
            show(printable(f"{heading}, from {example['source']}:\n{example['text'].strip()}\n"))
    dropped = {f"dropped: {reason}": count for reason, count in result.pop("dropped").items()}
    show_key_values(result | dropped)
    return log.info(f"To train on it: lmp train {shlex.quote(out)} --name NAME")
