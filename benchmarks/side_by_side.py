"""Time a sweep against the same runs one after another. The machine must be otherwise idle.

python -m benchmarks.side_by_side CORPORA/tinyshakespeare/train.txt
"""

import tempfile
from pathlib import Path

import click

from benchmarks.processes import Lmp
from benchmarks.setting import row

# This model is too small to keep two cores busy.
MODEL = ("layers=2", "width=32", "context=32")
SETTINGS = ("tokenizer.kind=char", "train.batch_size=8", *(f"model.{own}" for own in MODEL))


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, resolve_path=True))
@click.option("--steps", default=4000, help="The length of each run.")
def main(text: str, steps: int) -> None:
    common = text, *(f"--set={own}" for own in SETTINGS)
    grid = f"--steps={steps}", "--vary=optim.lr=0.01,0.03", "--seeds=2", "--json"
    with tempfile.TemporaryDirectory() as work:
        lmp = Lmp(Path(work))
        lmp.train(*common, "--steps=2")  # This fills the cache, and builds the kernels.
        together = lmp("sweep", *common, "--name=together", *grid)
        names = [name for combination in together.result for name in combination["runs"]]
        serial = lmp("sweep", *common, "--name=serial", "--jobs=1", *grid).seconds
        commands = 0.0
        for name in names:
            lmp.forget()
            commands += lmp.train("--config", lmp.folder / name / "config.toml").seconds
    row(f"{len(names)} runs side by side", f"{together.seconds:.1f} s")
    for what, seconds in (("lmp train for each", commands), ("lmp sweep --jobs 1", serial)):
        row(
            what, f"{seconds:.1f} s", f"side by side takes {together.seconds / seconds:.2f} of that"
        )


if __name__ == "__main__":
    main()
