"""`lmp export`."""

from textwrap import indent

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.terminal import human, printable


@click.command()
@options.model_source
@click.option(
    "--format",
    "kind",
    type=click.Choice(["hf", "gguf"]),
    required=True,
    help="A folder for transformers, or a file for llama.cpp.",
)
@click.option("--out", type=click.Path(readable=False), required=True, help="Must not exist yet.")
@options.checkpoint
@click.option(
    "--dtype",
    type=click.Choice(["f32", "f16", "q8_0"]),
    default="f32",
    help="How GGUF stores the matrices. Default: f32.",
)
@options.as_json
def export(
    name: str, kind: str, out: str, checkpoint: str | None, dtype: str, as_json: bool
) -> None:
    """Write a model in a format that other tools load."""
    from lmp import api

    result = api.export(name, out, format=kind, checkpoint=checkpoint, dtype=dtype)
    if as_json:
        return show_json(result)
    path = result["path"]
    lines = [f"Wrote {result['source']} to {path} ({human(result['bytes'], 'B')})."]
    if (difference := result["logit_difference"]) is not None:
        logits = f"logits within {difference:.1e}" if difference else "the same logits"
        lines.append(f"transformers gives the same ids, and {logits}.")
    lines += ["Next, in Python:" if kind == "hf" else "Next:", indent(result["usage"], "  ")]
    return show(printable("\n".join(lines)))
