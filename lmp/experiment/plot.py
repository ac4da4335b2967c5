"""Plot the curves of several runs in one figure."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmp import extras, storage
from lmp.errors import InputError
from lmp.experiment.history import History
from lmp.tasks.spec import task_spec
from lmp.terminal import human, printable

_MAKER = "lmp runs --plot"
_MAKER_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
_LINE_STYLES = ("-", "--", ":", "-.")
# Names are drawn as they are, even with dollar signs or under a user's matplotlibrc.
_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def draw(runs: Sequence[History], path: Path, against: str) -> None:
    suffix = path.suffix.lower()
    if suffix not in _MAKER_KEYS:
        raise InputError(f"The name of a plot must end in .png, .svg or .pdf, unlike {path}.")
    if os.path.lexists(path) and not _is_our_plot(path):
        raise InputError(f"{path} exists, and is not an earlier plot. Choose another name.")
    if not any(run.lines for run in runs):
        raise InputError("No run has logged anything yet, so there is nothing to plot.")
    extras.require("matplotlib", "Plotting")
    from matplotlib import rc_context

    with rc_context(_STYLE), warnings.catch_warnings(), storage.staged(path) as aside:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {_MAKER_KEYS[suffix]: _MAKER}
        _figure(runs, against).savefig(aside, format=suffix[1:], dpi=150, metadata=metadata)


def _is_our_plot(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and _MAKER.encode() in path.read_bytes()


def _panels(runs: Sequence[History]) -> dict[str, str]:
    """Return the titles, by tag, of the training loss and the best shared validation metric."""
    tasks = {run.settings.task.kind for run in runs}
    if all("bits_per_byte" in task_spec(task).metrics for task in tasks):
        # Bits per byte compare runs with different tokenizers, which a loss per token cannot.
        return {
            "train/loss": "Training loss (nats per token)",
            "valid/bits_per_byte": "Validation (bits per byte)",
        }
    names = {run.settings.train.best_by for run in runs}
    name = names.pop() if len(names) == len(tasks) == 1 else "loss"
    return {"train/loss": "Training loss", f"valid/{name}": f"Validation ({name})"}


def _figure(runs: Sequence[History], against: str) -> Any:
    from matplotlib.figure import Figure

    label, unit = against.capitalize(), 1
    if against == "time":
        longest = max(x for run in runs for x in [0, *run.curve("step", against)[0]])
        name = next((n for n, size in _TIME_UNITS.items() if longest > 3 * size), "seconds")
        label, unit = f"Time spent on updates ({name})", _TIME_UNITS[name]
    columns = max(1, min(len(runs), 110 // (10 + max(len(run.name) for run in runs))))
    figure = Figure(figsize=(10, 3.8 + 0.25 * len(runs) / columns), layout="constrained")
    for axes, (tag, title) in zip(
        figure.subplots(1, 2, sharex=True), _panels(runs).items(), strict=True
    ):
        curves = [run.curve(tag, against) for run in runs]
        for number, (xs, ys) in enumerate(curves):
            style = {"color": f"C{number % 10}", "linestyle": _LINE_STYLES[number // 10 % 4]}
            dots = "o" if len(xs) < 25 else ""
            axes.plot([x / unit for x in xs], ys, marker=dots, markersize=4, **style)
        _skip_first_fall(axes, [ys for _, ys in curves if ys])
        axes.set(title=title, xlabel=label)
        axes.xaxis.set_major_formatter(lambda x, _: human(x))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(left=0)
    names = [printable(run.name) for run in runs]
    figure.legend(axes.lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _skip_first_fall(axes: Any, curves: list[list[float]]) -> None:
    """Crop the steep start of the curves, which would flatten the part in which runs differ."""
    later = [y for ys in curves for y in ys[len(ys) // 20 :]]
    if later and (margin := (max(later) - min(later)) / 20):
        axes.set_ylim(min(map(min, curves)) - margin, max(later) + margin)
