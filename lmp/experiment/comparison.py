"""Summarise runs side by side, one by one or with the seeds of each configuration together."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

from lmp import storage
from lmp.config.catalog import all_keys
from lmp.errors import InputError
from lmp.experiment import contents, measures
from lmp.experiment.history import History

Summary = dict[str, Any]
# Runs that differ only in these are repeats of one configuration. Their text is compared itself.
_INCIDENTAL = {"train.seed", "data.train", "data.valid"}
_BITS = {
    "best_loss": "best_bits_per_byte",
    "best_score": "best_bits_per_byte",
    "mean": "bits_per_byte_mean",
}
_SCORES = {*_BITS, *_BITS.values()}
_PER_TOKEN = ("loss", "perplexity")


def compare(runs: Sequence[History], group: bool = False, sort: str | None = None) -> list[Summary]:
    """Return a row for each run or group, with the "settings" in which the rows differ."""
    groups = by_seed(runs) if group else [[run] for run in runs]
    settings = [own[0].settings for own in groups]
    known = dict.fromkeys([*all_keys(), *(key for own in settings for key in own)])
    keys = [key for key in known if any(own.get(key) != settings[0].get(key) for own in settings)]
    hidden = {"train.earlier_plans", *(["train.seed"] if group else [])}
    keys = [key for key in keys if key not in hidden]
    rows = [
        (group_summary(own) if group else _summary(own[0]))
        | {"settings": {key: own[0].settings.get(key) for key in keys}}
        for own in groups
    ]
    return _sorted(rows, sort) if sort and rows else rows


def measured(runs: Sequence[History]) -> list[Summary]:
    """Return each run's measures. Those on other data or by another method get another column."""
    columns: dict[str, str] = {}
    rows = []
    for run in runs:
        found = []
        for own in measures.read(run.folder):
            if own.basis not in columns:
                alike = sum(name.partition(" #")[0] == own.name for name in columns.values())
                columns[own.basis] = own.name + f" #{alike + 1}" * bool(alike)
            about = {"column": columns[own.basis], "score": own.headline, "about": own.describe()}
            found.append(about | own.model_dump())
        rows.append({"name": run.name, "measures": found})
    return rows


def by_seed(runs: Sequence[History]) -> list[list[History]]:
    """A run that repeats a seed goes in another group, since it would shrink the spread."""
    keys: dict[str, tuple[str, int]] = {}
    seen = Counter[tuple[str, int]]()
    for run in sorted(runs, key=lambda run: run.status != "finished"):
        settings = {key: value for key, value in run.settings.items() if key not in _INCIDENTAL}
        same = storage.digest(settings, run.inputs), run.settings["train.seed"]
        keys[run.name] = same[0], seen[same]
        seen[same] += 1
    groups: dict[tuple[str, int], list[History]] = {}
    for run in runs:
        groups.setdefault(keys[run.name], []).append(run)
    return list(groups.values())


def group_name(runs: Sequence[History]) -> str:
    """Return what the names share, such as "wide" for wide-seed0 and wide-seed1."""
    names = [run.name for run in runs]
    shared = commonprefix(names).rstrip("0123456789").removesuffix("seed").rstrip("-_")  # noqa: RUF071
    return shared if shared and len(names) > 1 else ", ".join(names)


def flat(row: Summary) -> Summary:
    """Give each setting a column of its own."""
    return {key: value for key, value in row.items() if key != "settings"} | row["settings"]


def _summary(run: History) -> Summary:
    step, tokens, seconds = run.position()
    best, best_by = run.best.values if run.best else {}, run.settings["train.best_by"]
    return {
        "name": run.name,
        "state": run.status,
        "parameters": run.parameters,
        "step": step,
        "steps": run.settings["train.steps"],
        "tokens": tokens,
        "seconds": seconds,
        "bytes": contents.size(run.folder),
        "best_step": run.best.step if run.best else None,
        "best_loss": best.get("loss"),
        "best_by": best_by,
        "best_score": best.get(best_by),
        "best_bits_per_byte": best.get("bits_per_byte"),
        "sampled": bool(run.best and run.best.sampled),
        **_basis(run),
    }


def group_summary(runs: Sequence[History]) -> Summary:
    """Average over the finished runs. If one has only a sample's score, there is no mean."""
    finished = [_summary(run) for run in runs if run.status == "finished"]
    scored = [] if any(row["sampled"] for row in finished) else finished
    mean, std = _spread(row["best_score"] for row in scored)
    bits, bits_std = _spread(row["best_bits_per_byte"] for row in scored)
    return {
        "name": group_name(runs),
        "runs": [run.name for run in runs],
        "finished": len(finished),
        "diverged": sum(run.status == "diverged" for run in runs),
        "parameters": next((run.parameters for run in runs if run.parameters), None),
        "tokens": _spread(row["tokens"] for row in finished)[0],
        "best_by": runs[0].settings["train.best_by"],
        "mean": mean,
        "std": std,
        "bits_per_byte_mean": bits,
        "bits_per_byte_std": bits_std,
        **_basis(runs[0]),
    }


def _basis(run: History) -> Summary:
    return {"validation": run.validation, "seen_by": run.seen_by, "tokenizer": run.tokenizer}


def _spread(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation, as far as there are values for them."""
    known = [value for value in values if value is not None]
    mean = statistics.mean(known) if known else None
    return mean, statistics.stdev(known) if len(known) > 1 else None


def _sorted(rows: list[Summary], sort: str) -> list[Summary]:
    """Sort by a column, downwards if a minus comes before its key. Rows without it go last.

    A score ranks a row only among those with the same validation text, and a sample's never does.
    A loss per token depends on the tokenizer, so bits per byte decide in its place.
    """
    key, columns = sort.removeprefix("-"), flat(rows[0])
    if key not in columns:
        raise InputError(
            f'The runs cannot be sorted by "{key}". Choose from: {", ".join(columns)}.'
        )

    def is_ranked(row: Summary) -> bool:
        return flat(row)[key] is not None and not (key in _SCORES and row.get("sampled"))

    ranked = [*filter(is_ranked, rows)]
    by, bases = key, ["validation"] * (key in _SCORES)
    if key in _BITS and (key == "best_loss" or any(r["best_by"] in _PER_TOKEN for r in ranked)):
        if all(row[_BITS[key]] is not None for row in ranked):
            by = _BITS[key]
        else:
            bases.append("tokenizer")
    ranked.sort(key=lambda row: flat(row)[by], reverse=key != sort)
    order = [[row[basis] for basis in bases] for row in rows]
    ranked.sort(key=lambda row: order.index([row[basis] for basis in bases]))
    return ranked + [row for row in rows if not is_ranked(row)]
