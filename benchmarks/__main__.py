"""Measure lmp beside its peers, in one run. The machine must be otherwise idle.

PARTS are rates, plays, novels, clock and saving; by default, all.
A peer without a checkout is left out.
"""

import tempfile
from pathlib import Path

import click

from benchmarks import quality, rates
from benchmarks.processes import python
from benchmarks.setting import Setting

PARTS = {
    "rates": rates.measure,
    "plays": quality.plays,
    "novels": quality.novels,
    "clock": quality.clock,
    "saving": quality.saving,
}
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--corpora", type=FOLDER, required=True, help="See docs/performance.md.")
@click.option("--nanogpt", type=FOLDER, help="A checkout of nanoGPT.")
@click.option("--nanochat", type=FOLDER, help="A checkout of nanochat.")
def main(
    parts: tuple[str, ...], corpora: Path, nanogpt: Path | None, nanochat: Path | None
) -> None:
    machine = python("-m", "benchmarks.probes", "machine").result
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    with tempfile.TemporaryDirectory() as work:
        setting = Setting(corpora, Path(work), nanogpt, nanochat, machine["precision"] == "bf16")
        for part in parts or PARTS:
            PARTS[part](setting)


if __name__ == "__main__":
    main()
