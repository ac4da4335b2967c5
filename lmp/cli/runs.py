"""Define the commands that inspect runs: `lmp runs` and `lmp verify`."""

from pathlib import Path

import click

from lmp import sharing
from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.cli.tables import FORMATS, show_comparison, show_measures
from lmp.errors import InputError, RunError
from lmp.storage import experiments_root
from lmp.terminal import log, printable


@click.command()
@click.argument("names", nargs=-1, shell_complete=options.run_names)
@click.option("--group", is_flag=True, help="Average the runs that differ only in their seed.")
@click.option("--scores", is_flag=True, help="Show what lmp eval has measured, and little else.")
@click.option("--sort", metavar="KEY", help="A key of --json, or a setting. -KEY sorts downwards.")
@click.option("--format", type=click.Choice(FORMATS), help="How to write the table.")
@click.option(
    "--plot",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Draw their curves in a .png, .svg or .pdf.",
)
@click.option(
    "--against",
    type=click.Choice(["steps", "tokens", "time"]),
    help="The plot's horizontal axis. Default: steps.",
)
@click.option("--log", "log_axes", type=click.Choice(["x", "y", "xy"]), help="Logarithmic axes.")
@options.plugin
@options.as_json
def runs(
    names: tuple[str, ...],
    group: bool,
    scores: bool,
    sort: str | None,
    format: str | None,
    plot: Path | None,
    against: str | None,
    log_axes: str | None,
    as_json: bool,
) -> None:
    """Compare the named runs, or all of them.

    A name may be a pattern such as 'lstm-*', or the name of a sweep.
    """
    from lmp.experiment import comparison, history

    if (against or log_axes) and not plot:
        flag = "--against" if against else "--log"
        raise InputError(f"{flag} chooses the axis of a plot. Give --plot FILE too.")
    if format and as_json:
        raise InputError("Give either --format or --json, not both.")
    histories = history.histories(names)
    if scores:
        if group or sort or plot:
            raise InputError("--scores takes no --group, --sort or --plot.")
        measured = comparison.measured(histories)
        show_json(measured) if as_json else show_measures(measured, format or "table")
        return
    rows = comparison.compare(histories, group, sort)
    if plot:
        from lmp.experiment.plot import draw

        groups = comparison.by_seed(histories) if group else [[run] for run in histories]
        draw(groups, plot, against or "steps", log_axes or "")
        log.info(f"Wrote {plot}.")
    if format not in (None, "table"):
        shared = sharing.settings_of_runs([row["settings"] for row in rows])
        rows = [row | {"settings": settings} for row, settings in zip(rows, shared, strict=True)]
    if as_json:
        show_json(rows)
    elif rows:
        show_comparison(rows, format or "table")
    else:
        log.info(f"There are no runs in {experiments_root()}. Start one with lmp train.")


@click.command()
@click.argument("name", shell_complete=options.run_names)
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option("--valid", multiple=True, metavar="DATA", help="The validation text, if it moved.")
@click.option("--all", "whole", is_flag=True, help="Replay the whole run, not only its last part.")
@options.plugin
@options.as_json
def verify(
    name: str, data: tuple[str, ...], valid: tuple[str, ...], whole: bool, as_json: bool
) -> None:
    """Check a run's files, and that training repeats bit for bit.

    It replays the steps between the two newest checkpoints, and changes nothing. Give DATA if
    the training text has moved.
    """
    from lmp.tools.verify import verify as run_checks

    checks = []
    for check in run_checks(name, data, valid, whole):
        checks.append(check)
        if not as_json:
            label = f"{'ok' if check['passed'] else 'FAILED':<8}{check['check']:<13}"
            show(printable(label + check["detail"].replace("\n", "\n" + " " * len(label))))
    failed = dict.fromkeys(check["check"] for check in checks if not check["passed"])
    if as_json:
        show_json({"name": name, "passed": not failed, "checks": checks})
    if failed:
        raise RunError(f'"{name}" could not be verified. Failed: {", ".join(failed)}.')
