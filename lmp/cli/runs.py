"""Define the commands that inspect runs: `lmp runs` and `lmp verify`."""

import json
import shutil
import sys
from os.path import commonprefix
from pathlib import Path
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_table
from lmp.errors import InputError, RunError
from lmp.storage import experiments_root
from lmp.terminal import duration, human, log, printable

_HEADINGS = ["run", "state", "steps", "tokens", "time", "best loss", "bits/byte", "at step"]


@click.command()
@click.argument("names", nargs=-1, shell_complete=options.run_names)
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
@options.as_json
def runs(names: tuple[str, ...], plot: Path | None, against: str | None, as_json: bool) -> None:
    """Compare the named runs, or all of them."""
    from lmp.experiment import history

    if against and not plot:
        raise InputError("--against chooses the axis of a plot. Give --plot FILE too.")
    histories = history.histories(names)
    if plot:
        from lmp.experiment.plot import draw

        draw(histories, plot, against or "steps")
        log.info(f"Wrote {plot}.")
    results = history.compare(histories)
    if as_json:
        show_json(results)
    elif results:
        table = [_HEADINGS, *map(_row, results)]
        if any(run["best_by"] != "loss" for run in results):
            scores = ["best score", *map(_best_score, results)]
            table = [[*row, score] for row, score in zip(table, scores, strict=True)]
        show_table(table, text_columns=2)
        _show_settings(results)
    else:
        log.info(f"There are no runs in {experiments_root()}. Start one with lmp train.")


def _row(run: dict[str, Any]) -> list[str]:
    steps = f"{run['step']:,}" + (f"/{run['steps']:,}" if run["step"] != run["steps"] else "")
    best = [(run["best_loss"], ".4f"), (run["best_bits_per_byte"], ".4f"), (run["best_step"], ",")]
    scores = ["-" if value is None else format(value, form) for value, form in best]
    spent = [human(run["tokens"]), duration(run["seconds"])]
    return [run["name"], run["state"], steps, *spent, *scores]


def _best_score(run: dict[str, Any]) -> str:
    return "-" if run["best_score"] is None else f"{run['best_by']} {run['best_score']:.4f}"


def _show_settings(results: list[dict[str, Any]]) -> None:
    """Print the runs' settings, one column per run, split into tables that fit the terminal."""
    if not (keys := list(results[0]["settings"])):
        return
    rows = [["setting", *(run["name"] for run in results)]]
    rows += [[key, *_abbreviated([run["settings"][key] for run in results])] for key in keys]
    first, *widths = (2 + max(map(len, column)) for column in zip(*rows, strict=True))
    room = shutil.get_terminal_size().columns - first if sys.stdout.isatty() else sum(widths)
    count = max(1, room // max(widths)) if sum(widths) > room else len(results)
    for start in range(1, len(results) + 1, count):
        show("")
        show_table([[row[0], *row[start : start + count]] for row in rows], text_columns=count + 1)


def _abbreviated(values: list[Any]) -> list[str]:
    """Format each value briefly, without the leading folders that all the paths share."""
    lists = [[] if v is None else v if isinstance(v, list) else [v] for v in values]
    paths = [item for items in lists for item in items if str(item).startswith("/")]
    folder = commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
    shared = folder and f"{folder}/"

    def spell(item: Any) -> str:
        return item.removeprefix(shared) if isinstance(item, str) else json.dumps(item)

    def join(items: list[Any]) -> str:
        more = f" and {len(items) - 3} more" if len(items) > 3 else ""
        return ", ".join(map(spell, items[:3])) + more or "-"

    return [join(items) for items in lists]


@click.command()
@click.argument("name", shell_complete=options.run_names)
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option("--valid", multiple=True, metavar="DATA", help="The validation text, if it moved.")
@click.option("--all", "whole", is_flag=True, help="Replay the whole run, not only its last part.")
@options.as_json
def verify(
    name: str, data: tuple[str, ...], valid: tuple[str, ...], whole: bool, as_json: bool
) -> None:
    """Check a run's files, and that training repeats bit for bit.

    It replays the steps between the two newest checkpoints, and changes nothing. Give DATA if
    the training text has moved.
    """
    from lmp.training.verify import verify as run_checks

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
