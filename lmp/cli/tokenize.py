"""Define `lmp tokenize`."""

import json
import sys
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_key_values
from lmp.errors import InputError
from lmp.terminal import printable


@click.command()
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option(
    "--name",
    required=True,
    metavar="N",
    shell_complete=options.tokenizer_names,
    help="The name to save or load the tokenizer under.",
)
@options.flag(
    "--kind",
    "tokenizer.kind",
    type=click.Choice(["bpe", "unigram", "char", "whitespace"]),
    help="The type of tokenizer. Default: bpe.",
)
@options.flag(
    "--vocab-size",
    "tokenizer.vocab_size",
    metavar="V",
    help="Maximum vocabulary size. Default: chosen from the text.",
)
@options.assignments
@click.option(
    "--show", "shown", type=click.IntRange(0), metavar="K", help="Print the start of K documents."
)
@click.option("--encode", is_flag=True, help="Turn standard input into a JSON list of ids.")
@click.option("--decode", is_flag=True, help="Turn a JSON list of ids back into text.")
@options.as_json
def tokenize(
    data: tuple[str, ...],
    name: str,
    assignments: tuple[str, ...],
    shown: int | None,
    encode: bool,
    decode: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train a tokenizer on DATA, or use one."""
    from lmp import api
    from lmp.config import overrides

    flags = options.pop_flags(arguments)
    if encode or decode:
        if (encode and decode) or data or any(flags.values()) or assignments or shown:
            raise InputError("--encode and --decode each take only --name and standard input.")
        return _encode(name) if encode else _decode(name, as_json)
    settings = overrides.merge(flags, overrides.from_assignments(assignments))
    result = api.tokenize(data, name=name, settings=settings, show=shown or 0)
    if as_json:
        return show_json(result)
    for number, tokens in enumerate(result.pop("shown", []), 1):
        show(printable(f"Document {number}:\n{''.join(tokens)}\nAs tokens:\n{'|'.join(tokens)}\n"))
    return show_key_values(result)


def _encode(name: str) -> None:
    from lmp.experiment.folder import Experiment

    tokenizer = Experiment(name).load_tokenizer()
    try:
        text = sys.stdin.buffer.read().decode()
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not UTF-8 at byte {error.start}.") from None
    show_json(tokenizer.encode(text))


def _decode(name: str, as_json: bool) -> None:
    from lmp.experiment.folder import Experiment

    tokenizer = Experiment(name).load_tokenizer()
    size = tokenizer.vocab_size
    try:
        ids = json.loads(sys.stdin.buffer.read())
    except (ValueError, RecursionError):
        ids = None
    if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < size for i in ids):
        raise InputError(f"Standard input must be a JSON list of ids from 0 to {size - 1}.")
    text = tokenizer.decode(ids)
    if as_json:
        show_json(text)
    elif sys.stdout.isatty():
        show(text)
    else:
        sys.stdout.buffer.write(text.encode())  # exactly what --encode read, in any locale
        sys.stdout.buffer.flush()
