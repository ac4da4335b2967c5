"""Define `lmp sweep`."""

import shlex
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.cli.tables import show_comparison
from lmp.cli.train import pop_settings, train
from lmp.terminal import log, printable


@click.command()
@click.option("--name", required=True, metavar="N", help="The sweep to start or resume.")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=V1,V2",
    shell_complete=options.settings,
    help="Try each of these values; repeatable.",
)
@click.option(
    "--seeds", type=click.IntRange(1), metavar="K", help="Seeds for each combination. Default: 1."
)
@click.option(
    "--jobs",
    type=click.IntRange(1, 2**16),
    metavar="J",
    help="Runs at a time. Default: one for each GPU, or core.",
)
@click.option("--dry-run", is_flag=True, help="Check and list the runs, and stop.")
def sweep(as_json: bool, **arguments: Any) -> None:
    """Train a grid of settings and seeds, and compare the results.

    It takes the options of train. Each combination and seed is an ordinary run. Automatic choices
    are made once and held. The same command again resumes, and may add values or seeds.
    """
    from lmp.api import training

    settings = pop_settings(arguments)
    rows = training.sweep(settings=settings, **arguments)
    if as_json:
        show_json(rows)
    elif arguments["dry_run"]:
        show(printable("\n".join(name for row in rows for name in row["runs"])))
    else:
        show_comparison(rows, "table", named=False)
        log.info(f"Next: lmp runs {shlex.quote(arguments['name'])} --group --plot curves.png")


_LEFT_OUT = {"profile", "assume", *(own.name for own in sweep.params)}
sweep.params += [own for own in train.params if own.name not in _LEFT_OUT]
