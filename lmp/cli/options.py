"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from lmp.cli import completion

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
assignments = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    shell_complete=completion.settings,
    help="Give a setting; repeatable.",
)
checkpoint = click.option(
    "--checkpoint",
    metavar="C",
    shell_complete=completion.checkpoints,
    help="last (default), best, average or a step.",
)
device = click.option(
    "--device", default="auto", metavar="D", help="auto (default), cpu, mps, cuda or cuda:N."
)
model_source = click.argument("name", shell_complete=completion.sources)


def beam_search(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--coverage-penalty", type=float, metavar="B", help="For skipped source."),
        click.option("--length-penalty", type=float, metavar="A", help="Higher is longer."),
        click.option("--beam", type=int, metavar="B", help="Search with B texts at a time."),
    ):
        command = option(command)
    return command
