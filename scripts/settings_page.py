"""Write docs/settings.md from the settings' declarations: python -m scripts.settings_page."""

import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page from the declarations in the code. Edit those instead. -->

Give a setting as `--set optim.lr=0.01`, in a TOML file that `--config` names, or by its flag.
`lmp settings KEY` prints the same facts in a terminal. A setting that would have no effect on the
run [is refused](training.md#settings).

An *automatic* setting is chosen when a run starts, from the budget, the data or the hardware, and
is then stored in the run's `config.toml`. [Training](training.md) explains how. Whole numbers may
be written as `2k`, `1.5M` or `2B`.

A setting cannot change when a run is resumed, unless its meaning says that it may.
"""


def page(entries: list[dict[str, Any]]) -> str:
    lines = [INTRODUCTION]
    for section, own in groupby(entries, key=lambda entry: entry["key"].partition(".")[0]):
        lines += [f"## {section}", "", "| Setting | Meaning | Default | Values | Used by |"]
        lines += ["|---|---|---|---|---|", *map(_row, own), ""]
    return "\n".join(lines)


def _row(entry: dict[str, Any]) -> str:
    name = f"`{entry['key']}`" + (f", `{entry['flag']}`" if entry["flag"] else "")
    resume = entry["on_resume"] if "may" in entry["on_resume"] else ""
    meaning = f"{entry['meaning']} {resume}".strip()
    return f"| {name} | {meaning} | {entry['default']} | {entry['allowed']} | {entry['used_by']} |"


if __name__ == "__main__":
    described = subprocess.check_output([sys.executable, "-m", "lmp", "settings", "--json"])
    PAGE.write_bytes(page(json.loads(described)).encode())
