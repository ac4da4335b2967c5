"""`lmp eval`."""

import click

from lmp.cli import options
from lmp.cli.output import show_facts, show_json


@click.command("eval")
@options.run_name
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@options.checkpoint
@click.option("--text", metavar="STRING", help="Score this string.")
@click.option("--stride", type=int, metavar="S", help="Tokens between windows. Default: context.")
@options.assignments
@options.device
@options.as_json
def evaluate(
    name: str,
    data: tuple[str, ...],
    checkpoint: str | None,
    text: str | None,
    stride: int | None,
    assignments: tuple[str, ...],
    device: str,
    as_json: bool,
) -> None:
    """Score a model on DATA, or on its validation text."""
    from lmp import api
    from lmp.config import layers

    settings = layers.from_assignments(assignments)
    model = api.load(name, checkpoint=checkpoint, device=device)
    result = api.score(model, data, text=text, stride=stride, settings=settings)
    (show_json if as_json else show_facts)(result)
