"""Define `lmp clean`."""

from typing import TYPE_CHECKING

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.terminal import human, log

if TYPE_CHECKING:
    from lmp.tools.clean import Cleaning, RunCleaning


@click.command()
@click.argument("names", nargs=-1, shell_complete=options.run_names)
@click.option("--dry-run", is_flag=True, help="Say what would be freed, and delete nothing.")
@options.plugin
@options.as_json
def clean(names: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Free the disk space that finished runs no longer need.

    Their last, best and averaged weights stay, but they can no longer be branched from. A name may
    be a pattern or a sweep. Without names, it cleans every finished run, and the cache entries
    that no run uses.
    """
    from lmp.tools.clean import carry_out, plan

    cleaning = plan(names)
    _announce(cleaning)
    if not dry_run:
        carry_out(cleaning)
    if as_json:
        runs = {run.experiment.name: run.bytes for run in cleaning.runs}
        show_json({"bytes": cleaning.bytes, "runs": runs, "cache": cleaning.cache_bytes})
    elif not cleaning.bytes:
        show("There is nothing to free.")
    else:
        show(f"{'This would free' if dry_run else 'Freed'} {human(cleaning.bytes, 'B')}.")


def _announce(cleaning: "Cleaning") -> None:
    for run in cleaning.runs:
        log.info(_described(run))
    if cleaning.remains_bytes:
        log.info(f"Remains of replaced runs: {human(cleaning.remains_bytes, 'B')}.")
    if cleaning.cache:
        log.info(f"Cache entries that no run uses: {human(cleaning.cache_bytes, 'B')}.")
    if any(run.dropped or run.stripped for run in cleaning.runs):
        log.info(
            "It will no longer be possible to branch from these runs (--branch-from), to take over "
            "their optimizer (train.keep_optimizer), to open a deleted step, or to replay just "
            "their last steps with lmp verify. Scoring, generating, exporting and --init-from "
            "work as before."
        )


def _described(run: "RunCleaning") -> str:
    def steps(numbers: list[int]) -> str:
        return f"step{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"

    parts = []
    if run.stripped:
        parts.append("the optimizer state")
    if run.dropped:
        parts.append(steps(run.dropped))
    freed = " and ".join(parts) or "damaged and half-written files"
    needed = f", with what {', '.join(run.needed_by)} may still need" if run.needed_by else ""
    size = human(run.bytes, "B")
    return f"{run.experiment.name}: {size} of {freed}. It keeps {steps(run.kept)}{needed}."
