"""Internal: each command parses its arguments, calls the public API and prints the result."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from lmp.cli.chat import chat
from lmp.cli.clean import clean
from lmp.cli.doctor import doctor
from lmp.cli.embed import embed
from lmp.cli.models import evaluate, export, generate
from lmp.cli.prepare import prepare
from lmp.cli.runs import runs, verify
from lmp.cli.settings import settings
from lmp.cli.sweep import sweep
from lmp.cli.tokenize import tokenize
from lmp.cli.train import train, train_ddp
from lmp.errors import Interrupted, LmpError
from lmp.terminal import Notices, log, printable


class Commands(click.Group):
    """This group reports an `LmpError` with its message and exit status, and no traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except OSError as error:
            # Any output that is left would fail again, when Python flushes it at exit.
            with suppress(OSError):
                _discard_output()
            place = f"{error.filename}: " if error.filename else ""
            click.echo(printable(f"Error: {place}{error.strerror or error}."), err=True)
            sys.exit(1)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _escaped_refusals():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        notices = Notices()
        log.addHandler(notices)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            with _escaped_refusals():
                return super().invoke(ctx)
        except LmpError as error:
            prefix = "" if isinstance(error, Interrupted) else "Error: "
            click.echo(prefix + printable(str(error)), err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            # The reader closed the pipe. Python would raise again when it flushes at exit.
            _discard_output()
        finally:
            log.removeHandler(notices)
            log.propagate = True


def _discard_output() -> None:
    descriptor = sys.stdout.fileno()
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def _escaped_refusals() -> Iterator[None]:
    """Escape the control characters of an argument that Click repeats in its message."""
    try:
        yield
    except click.ClickException as error:
        error.message = printable(error.message)  # type: ignore[misc]
        raise


@click.group(
    cls=Commands,
    commands=[
        prepare,
        tokenize,
        train,
        train_ddp,
        sweep,
        evaluate,
        generate,
        embed,
        chat,
        export,
        runs,
        verify,
        clean,
        settings,
        doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="lmp")
def lmp() -> None:
    """Pretrain language models from your own text.

    \b
    lmp train my_texts/ --name first
    lmp eval first
    lmp generate first "Once upon a time"
    """


def main() -> None:
    # Windows would write redirected output in a code page that lacks most scripts.
    encoding = "utf-8" if sys.platform == "win32" else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    # Importing torch creates a million long-lived objects, which each garbage collection visits.
    gc.set_threshold(1_000_000)
    try:
        # lmp expands globs itself. On Windows, Click would turn a quoted one into many arguments.
        lmp(prog_name="lmp", windows_expand_args=False)
    finally:
        gc.freeze()
