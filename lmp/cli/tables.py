"""Print a comparison of runs for a terminal, a spreadsheet, Markdown or LaTeX.

Names and settings are the user's own text, so each format escapes what it would act on.
"""

import csv
import io
import json
import re
import shutil
import sys
from os.path import commonprefix
from typing import Any

from lmp.cli.output import show, show_table
from lmp.terminal import duration, human, log, printable

FORMATS = ("table", "csv", "markdown", "latex")
Summary = dict[str, Any]
Columns = dict[str, list[str]]

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, the line break before it would take these as its options.
    "[": "{[}",
    "*": "{*}",
}


def show_comparison(rows: list[Summary], format: str, named: bool = True) -> None:
    """Print rows of runs or of groups. Unless they are `named`, their settings identify them."""
    if format == "csv":
        from lmp.experiment.comparison import flat

        return show(_csv([[*flat(rows[0])], *([*flat(row).values()] for row in rows)]), end="")
    if any(row.get("sampled") for row in rows):
        log.info("A score with ~ covers only a sample of the validation text, and may be far off.")
    if any(row["seen_by"] for row in rows):
        log.info("A run that is scored on seen text starts from one that was trained on that text.")
    elif _validation_texts(rows):
        log.info("The runs have different validation texts. Only scores on the same one compare.")
    grouped = "mean" in rows[0]
    names = {"runs" if grouped else "run": [row["name"] for row in rows]} if named else {}
    keys = rows[0]["settings"]
    settings = {key: _abbreviated([row["settings"][key] for row in rows]) for key in keys}
    below = format == "table" and named  # A terminal has no room for them beside the scores.
    states = {} if grouped else {"state": [row["state"] for row in rows]}
    text = names | ({} if below else settings) | states | _validation_texts(rows)
    columns = text | (_group_figures(rows) if grouped else _run_figures(rows))
    table = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    if format != "table":
        return show({"markdown": _markdown, "latex": _latex}[format](table, len(text)))
    show_table(table, len(text))
    return _show_settings([row["name"] for row in rows], settings) if below and keys else None


def show_measures(runs: list[Summary], format: str) -> None:
    """Print a row for each checkpoint that was measured, with one score of each test."""
    rows: dict[tuple[str, str], dict[str, str]] = {}
    legend = {}
    for run in runs:
        for own in run["measures"]:
            step = "average" if own["is_average"] else str(own["step"])
            value = own["scores"][own["score"]]
            rows.setdefault((run["name"], step), {})[own["column"]] = f"{value:.4f}"
            legend[own["column"]] = f"{own['column']}: {own['score']}; {own['about']}."
    if not rows:
        return log.info("No scores are kept yet. lmp eval RUN DATA keeps them.")
    table = [["run", "step", *legend]]
    table += [[*key, *(own.get(name, "-") for name in legend)] for key, own in rows.items()]
    if format == "table":
        show_table(table, 1)
    else:
        show({"markdown": _markdown, "latex": _latex, "csv": _csv}[format](table, 1).rstrip("\n"))
    return log.info("\n".join(legend.values()))


def _validation_texts(rows: list[Summary]) -> Columns:
    """Number the validation texts, if there are several."""
    texts = list(dict.fromkeys(row["validation"] for row in rows))
    numbers = [f"text {texts.index(row['validation']) + 1}" for row in rows]
    marks = [", seen" * bool(row["seen_by"]) for row in rows]
    cells = [number + mark for number, mark in zip(numbers, marks, strict=True)]
    return {"scored on": cells} if len(texts) > 1 or any(marks) else {}


def _cell(value: Any, form: Any) -> str:
    return "-" if value is None else form(value)


def _run_figures(runs: list[Summary]) -> Columns:
    def column(key: str, form: Any) -> list[str]:
        return [_cell(run[key], form) for run in runs]

    def score_column(key: str) -> list[str]:
        return [_cell(run[key], ("~" * run["sampled"] + "{:.4f}").format) for run in runs]

    columns = {
        "steps": [f"{r['step']:,}" + f"/{r['steps']:,}" * (r["step"] != r["steps"]) for r in runs],
        "parameters": column("parameters", human),
        "tokens": column("tokens", human),
        "time": column("seconds", duration),
        "size": column("bytes", lambda size: human(size, "B")),
        "best loss": score_column("best_loss"),
        "bits/byte": score_column("best_bits_per_byte"),
        "at step": column("best_step", "{:,}".format),
    }
    if any(run["best_by"] != "loss" for run in runs):
        scores = zip(runs, score_column("best_score"), strict=True)
        columns["best score"] = [
            own if own == "-" else f"{r['best_by']} {own}" for r, own in scores
        ]
    return columns


def _group_figures(groups: list[Summary]) -> Columns:
    def spread(group: Summary, prefix: str = "") -> str:
        mean, std = group[f"{prefix}mean"], group[f"{prefix}std"]
        return _cell(mean, "{:.4f}".format) + ("" if std is None else f" ± {std:.4f}")

    def seeds(group: Summary) -> str:
        done, count, diverged = group["finished"], len(group["runs"]), group["diverged"]
        return f"{done}" + f"/{count}" * (done < count) + f" ({diverged} diverged)" * bool(diverged)

    columns = {
        "seeds": [*map(seeds, groups)],
        "parameters": [_cell(group["parameters"], human) for group in groups],
        "tokens": [_cell(group["tokens"], human) for group in groups],
    }
    for name in dict.fromkeys(group["best_by"] for group in groups):
        columns[name] = [spread(group) if group["best_by"] == name else "-" for group in groups]
    if "bits_per_byte" not in columns and any(group["bits_per_byte_mean"] for group in groups):
        columns["bits/byte"] = [spread(group, "bits_per_byte_") for group in groups]
    return columns


def _show_settings(names: list[str], settings: Columns) -> None:
    """Print the runs' settings, one column per run, split into tables that fit the terminal."""
    rows = [["setting", *names], *([key, *values] for key, values in settings.items())]
    first, *widths = (2 + max(map(len, column)) for column in zip(*rows, strict=True))
    room = shutil.get_terminal_size().columns - first if sys.stdout.isatty() else sum(widths)
    count = max(1, room // max(widths)) if sum(widths) > room else len(names)
    for start in range(1, len(names) + 1, count):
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


def _csv(table: list[list[Any]], text_columns: int = 0) -> str:
    """Write every value in full. A quote before a text keeps a spreadsheet from computing it."""

    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return json.dumps(value, ensure_ascii=False)
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value

    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(map(cell, row) for row in table)
    return out.getvalue()


def _one_line(text: str) -> str:
    return printable(re.sub("[\t\n]", " ", text))


def _markdown(table: list[list[str]], text_columns: int) -> str:
    # An underscore inside a word means nothing, and GitHub makes links of addresses.
    markup = re.compile(r"[\\`*\[\]<>|&~$:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")
    head, *body = ([markup.sub(r"\\\g<0>", _one_line(cell)) for cell in row] for row in table)
    rule = ["---" if number < text_columns else "---:" for number in range(len(head))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def _latex(table: list[list[str]], text_columns: int) -> str:
    def escaped(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", _one_line(cell).translate(str.maketrans(_LATEX)))

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    alignment = "l" * text_columns + "r" * (len(table[0]) - text_columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}"])
