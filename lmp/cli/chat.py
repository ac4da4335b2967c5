"""Define `lmp chat`, a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show
from lmp.errors import InputError
from lmp.terminal import log

_HELP = (
    "/new starts over. /exit or Ctrl-D leaves. Ctrl-C ends a reply. "
    "A line that ends in \\ goes on in the next."
)


@click.command()
@options.model_source
@options.checkpoint
@click.option("--system", metavar="TEXT", help="Open the conversation with this system turn.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=512,
    metavar="K",
    help="Per reply. Default: 512.",
)
@options.sampling
@options.device
@options.plugin
def chat(
    name: str, checkpoint: str | None, system: str | None, device: str, **sampling: Any
) -> None:
    """Talk to a model. From a pipe, each line is one turn.

    NAME is a run, the folder of a Hugging Face model, or hf:ORG/MODEL.
    """
    from lmp import api

    model, is_live = api.load(name, checkpoint=checkpoint, device=device), sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    # An empty reply checks the options and the template, and gives any notice, at the start.
    empty: Any = sampling | {"max_tokens": 0}
    api.chat(model, [*opening, {"role": "user", "content": "Hi"}], **empty)
    if is_live:
        with suppress(ImportError):  # Windows has no readline, and its console edits lines itself.
            import readline  # noqa: F401 (Importing it gives input() line editing and history.)
        log.info(_HELP)
    messages = opening
    for turn in _turns(is_live):
        match turn.strip():
            case "/exit" | "/quit" | "/bye":
                return
            case "/new" | "/clear":
                messages = opening
                log.info("This is a new conversation.")
            case "/help" | "/?":
                log.info(_HELP)
            case text if text:
                asked = [*messages, {"role": "user", "content": turn}]
                if reply := _reply(model, asked, is_live, sampling):
                    messages = [*asked, {"role": "assistant", "content": reply}]


def _reply(model: Any, messages: list[Any], is_live: bool, sampling: dict[str, Any]) -> str:
    """Stream a reply, and return as much of it as was shown. In a terminal, no fault is fatal."""
    from lmp import api

    chunks: list[str] = []

    def stream(chunk: str) -> None:
        chunks.append(chunk)
        show(chunk, end="")

    try:
        notice = ""
        if (
            len(api.chat(model, messages, on_text=stream, **sampling)["ids"])
            == sampling["max_tokens"]
        ):
            notice = "The reply was cut short. --max-tokens allows a longer one."
    except (KeyboardInterrupt, InputError) as error:
        if not is_live:
            raise
        notice = str(error)
    show("")
    if notice:
        log.info(notice)
    return "".join(chunks)


def _turns(is_live: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = _typed("... " if lines else "\n> ") if is_live else input()
        except EOFError:
            yield "\n".join(lines)
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not valid {error.encoding}. Convert it.") from None
        except KeyboardInterrupt:
            if not is_live:
                raise
            lines = []
            log.info("\nCtrl-D or /exit leaves.")
            continue
        line = line.removeprefix("\ufeff").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _typed(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)  # Only the replies belong in redirected output.
    return input()
