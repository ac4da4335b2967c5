"""`lmp eval`."""

from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_facts, show_json, show_table


@click.command("eval")
@options.model_source
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@options.checkpoint
@click.option("--text", metavar="STRING", help="Score this string.")
@click.option("--stride", type=int, metavar="S", help="Tokens between windows. Default: context.")
@click.option("--carry", is_flag=True, help="Carry a recurrent state through each document.")
@click.option(
    "--benchmark",
    type=click.Choice(["lambada", "blimp", "piqa", "multiple-choice"]),
    help="Report zero-shot accuracy on DATA.",
)
@options.beam_search
@options.assignments
@options.device
@options.as_json
def evaluate(
    name: str,
    data: tuple[str, ...],
    checkpoint: str | None,
    assignments: tuple[str, ...],
    device: str,
    as_json: bool,
    **scoring: Any,
) -> None:
    """Score a model on DATA, or on its validation text.

    NAME is a run, the folder of a Hugging Face model, or hf:ORG/MODEL.
    """
    from lmp import api
    from lmp.config import layers

    settings = layers.from_assignments(assignments)
    model = api.load(name, checkpoint=checkpoint, device=device)
    result = api.score(model, data, settings=settings, **scoring)
    if as_json:
        return show_json(result)
    if groups := result.pop("groups", None):
        rows = [
            [
                group,
                f"{own['examples']:,}",
                f"{own['accuracy']:.4f}",
                f"{own['standard_error']:.4f}",
            ]
            for group, own in groups.items()
        ]
        show_table([["group", "examples", "accuracy", "standard_error"], *rows], text_columns=1)
        show("")
    return show_facts(result)
