"""Plot the curves of several runs in one figure."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmp import extras, ownership, storage
from lmp.errors import InputError
from lmp.experiment.comparison import group_name
from lmp.experiment.history import History
from lmp.terminal import human, printable

_MAKER = "lmp runs --plot"
_MAKER_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}
# These match only as matplotlib writes them. A paper that includes a plot has its metadata too, and
# so has a plot that was edited or annotated.
_SIGNATURES = {
    ".png": rb"\x89PNG.{,64}tEXtSoftware\0%b",
    ".svg": rb"<\?xml[^>]*>\s<!DOCTYPE svg.{,2000}?<dc:title>%b</dc:title>",
    ".pdf": rb"%%PDF-1.4\n%%\xac\xdc \xab\xba(?!.*%%%%EOF.*%%%%EOF).*/Creator \(%b\)",
}
_TIME_UNITS = {"hours": 3600, "minutes": 60, "seconds": 1}
_LINE_STYLES = ("-", "--", ":", "-.")
# Names are drawn as they are, even with dollar signs or under a user's matplotlibrc.
_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}

Group = Sequence[History]


def draw(groups: Sequence[Group], path: Path, against: str, log_axes: str) -> None:
    """Draw each group as a line for its mean, in a band of one standard deviation."""
    suffix = path.suffix.lower()
    if suffix not in _MAKER_KEYS:
        raise InputError(f"The name of a plot must end in .png, .svg or .pdf, unlike {path}.")
    ownership.refuse_foreign(path, _SIGNATURES[suffix] % _MAKER.encode(), "plot")
    if not any(run.lines for group in groups for run in group):
        raise InputError("No run has logged anything yet, so there is nothing to plot.")
    extras.require("matplotlib", "Plotting")
    from matplotlib import rc_context

    with rc_context(_STYLE), warnings.catch_warnings(), storage.staged(path) as aside:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {_MAKER_KEYS[suffix]: _MAKER}
        figure = _figure(groups, against, log_axes)
        figure.savefig(aside, format=suffix[1:], dpi=150, metadata=metadata)


def _panels(runs: Sequence[History]) -> dict[str, str]:
    """Return the titles, by tag, of the training loss and the best shared validation metric."""
    is_sampled = any(run.settings["train.eval_tokens"] for run in runs)
    validation = "Validation on a sample" if is_sampled else "Validation"
    scored = [run.state.scores for run in runs if run.state.scores]
    if scored and all("bits_per_byte" in scores for scores in scored):
        # Bits per byte compare runs with different tokenizers, which a loss per token cannot.
        return {
            "train/loss": "Training loss (nats per token)",
            "valid/bits_per_byte": f"{validation} (bits per byte)",
        }
    kinds = {(run.settings["task.kind"], run.settings["train.best_by"]) for run in runs}
    name = kinds.pop()[1] if len(kinds) == 1 else "loss"
    return {"train/loss": "Training loss", f"valid/{name}": f"{validation} ({name})"}


def _figure(groups: Sequence[Group], against: str, log_axes: str) -> Any:
    from matplotlib.figure import Figure

    runs, label, unit = [run for group in groups for run in group], against.capitalize(), 1
    if against == "time":
        longest = max(x for run in runs for x in [0, *run.curve("step", against)[0]])
        name = next((n for n, size in _TIME_UNITS.items() if longest > 3 * size), "seconds")
        label, unit = f"Time spent on updates ({name})", _TIME_UNITS[name]
    wild, names = _blown_up(runs), [_label(group) for group in groups]
    columns = max(1, min(len(groups), 110 // (10 + max(map(len, names)))))
    figure = Figure(figsize=(10, 3.8 + 0.25 * len(groups) / columns), layout="constrained")
    for axes, (tag, title) in zip(
        figure.subplots(1, 2, sharex=True), _panels(runs).items(), strict=True
    ):
        tame = []
        for number, group in enumerate(groups):
            drawn = [run for run in group if run.status != "diverged"] or group
            xs, ys, spread = band = _band(drawn, tag, against)
            color, dots = f"C{number % 10}", "o" if len(xs) < 25 else ""
            style = _LINE_STYLES[number // 10 % 4]
            axes.plot(xs / unit, ys, marker=dots, markersize=4, color=color, linestyle=style)
            if len(drawn) > 1:
                axes.fill_between(xs / unit, ys - spread, ys + spread, color=color, alpha=0.2, lw=0)
            if len(ys) and not any(run.name in wild for run in drawn):
                tame.append(band)
        axes.set(title=title, xlabel=label)
        _scale(axes, tame, log_axes)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if "x" not in log_axes:
        axes.set_xlim(left=0)
    figure.legend(axes.lines, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _label(group: Group) -> str:
    diverged = sum(run.status == "diverged" for run in group)
    count = f"{diverged} of {len(group)} " * (len(group) > 1)
    return printable(group_name(group)) + f" ({count}diverged)" * bool(diverged)


class _Band(NamedTuple):
    xs: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def _band(runs: Group, tag: str, against: str) -> _Band:
    """Average the runs' curves, as far as all of them have come."""
    curves = [np.array(run.curve(tag, against), float) for run in runs]
    curves = [curve for curve in curves if curve.size] or [np.empty((2, 0))]
    length = min(curve.shape[1] for curve in curves)
    xs, ys = np.stack([curve[:, :length] for curve in curves], 1)
    return _Band(xs.mean(0), ys.mean(0), ys.std(0, ddof=min(1, len(ys) - 1)))


def _later(values: Any) -> Any:
    """Leave out the steep start of a curve, which would flatten the part in which runs differ."""
    return values[len(values) // 20 :]


def _blown_up(runs: Sequence[History]) -> set[str]:
    """Return the runs that diverged, or whose loss rose far above where it or the others began."""
    losses = {run.name: run.curve("train/loss", "steps")[1] for run in runs}
    firsts = sorted(own[0] for own in losses.values() if own) or [0.0]
    usual = firsts[(len(firsts) - 1) // 2]
    risen = {
        n for n, own in losses.items() if own and max(_later(own)) > min(1.5 * own[0], 3 * usual)
    }
    return risen | {run.name for run in runs if run.status == "diverged"}


def _scale(axes: Any, bands: list[_Band], log_axes: str) -> None:
    """Choose the scales, and fit the vertical axis to `bands`."""
    from matplotlib.ticker import LogFormatter

    axes.set(**{f"{axis}scale": "log" for axis in log_axes})
    axes.xaxis.set_major_formatter(lambda x, _: human(x))
    # The usual labels of a logarithmic axis are formulas, and formulas are turned off.
    for axis in log_axes:
        getattr(axes, f"{axis}axis").set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.5)))
    if "y" in log_axes:
        axes.yaxis.set_major_formatter(LogFormatter())
    if not bands:
        return
    # A logarithmic horizontal axis is there to show the start.
    high = max((b.mean + b.std if "x" in log_axes else _later(b.mean + b.std)).max() for b in bands)
    low = min((band.mean - band.std).min() for band in bands)
    if high > low and "y" not in log_axes:
        axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
    elif high > low > 0:
        axes.set_ylim(low / (high / low) ** 0.05, high * (high / low) ** 0.05)
