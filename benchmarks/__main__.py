"""Measure lmp beside its peers, in one run. The machine must be otherwise idle.

docs/performance.md describes the PARTS. By default all run. A peer that is not given is left out.
"""

import tempfile
from pathlib import Path

import click

from benchmarks import (
    chat,
    deadline,
    earlier,
    embedding,
    encoders,
    lora,
    measuring,
    quality,
    rates,
    stashing,
    translation,
)
from benchmarks.processes import python
from benchmarks.setting import Setting

PARTS = {
    "rates": rates.measure,
    "plays": quality.plays,
    "best-plays": quality.best_plays,
    "novels": quality.novels,
    "novels-hour": quality.novels_for_an_hour,
    "deadline": deadline.deadlines,
    "sharing": deadline.sharing,
    "large": deadline.large,
    "first-step": earlier.first_step,
    "earlier-rates": earlier.rates,
    "saving": quality.saving,
    "bert": encoders.measure,
    "chat": chat.measure,
    "lora": lora.rates,
    "lora-memory": lora.memory,
    "lora-quality": lora.quality,
    "lora-novels": lora.novels,
    "embed": embedding.rates,
    "embed-quality": embedding.quality,
    "embed-documents": embedding.documents,
    "stashing": stashing.measure,
    "dpo": measuring.preferences,
    "harness": measuring.harness,
    "translation": translation.measure,
}
FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--corpora", type=FOLDER, required=True, help="See docs/performance.md.")
@click.option("--nanogpt", type=FOLDER, help="A checkout of nanoGPT.")
@click.option("--nanochat", type=FOLDER, help="A checkout of nanochat.")
@click.option("--joey", type=FOLDER, help="A virtual environment with Joey NMT.")
@click.option("--earlier", type=FOLDER, help="A checkout of an earlier lmp.")
def main(parts: tuple[str, ...], corpora: Path, **peers: Path | None) -> None:
    machine = python("-m", "benchmarks.probes", "machine").result
    print(", ".join(f"{key} {value}" for key, value in machine.items()), flush=True)
    with tempfile.TemporaryDirectory() as work:
        setting = Setting(corpora, Path(work), **peers, native_bf16=machine["precision"] == "bf16")
        for part in parts or PARTS:
            PARTS[part](setting)


if __name__ == "__main__":
    main()
