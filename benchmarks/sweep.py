"""Train the sizing rule's choice and its neighbours for the same time, and compare their scores.

    python -m benchmarks.sweep CORPUS [--valid DATA] --time 30s --time 2m [--try SETTINGS]...

A neighbour halves or doubles one choice, or takes the next size of model. --try gives your own
instead, such as --try "model.layers=3 optim.lr=0.02". The rule is right where no neighbour beats
it. Every text is tokenized before its clock starts.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import click

import lmp
from lmp.config import overrides
from lmp.config.catalog import draft
from lmp.errors import InputError, LmpError
from lmp.settings import Overrides
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import sizing_for
from lmp.terminal import parse_time

SIZE = ("model.layers", "model.width")
HELD = (*SIZE, "tokenizer.vocab_size", "model.context", "train.batch_size")
SCALED = (*HELD[2:], "train.candidates", "model.ffn_width", "model.dropout", "optim.weight_decay")
SCALED += ("optim.lr", "optim.embedding_lr_scale", "optim.head_lr_scale")
NUMBERS = count()


def neighbours(choice: Overrides) -> Iterator[Overrides]:
    ladder = sizing_for(draft({}), DataStats(1, 1, choice["tokenizer.vocab_size"])).ladder()
    rung = ladder.index(tuple(choice[key] for key in SIZE))
    for other in ladder[max(0, rung - 1) : rung] + ladder[rung + 1 : rung + 2]:
        yield dict(zip(SIZE, other, strict=True))
    for key in filter(choice.get, SCALED):
        for factor in (0.5, 2):
            change = {key: type(choice[key])(choice[key] * factor)}
            if key == "model.context":  # The batch keeps its number of tokens.
                change["train.batch_size"] = max(1, int(choice["train.batch_size"] / factor))
            yield change


def trial(label: str, settings: Overrides, **arguments: Any) -> Overrides:
    """Print how one run does, and return its settings."""
    name = f"trial-{next(NUMBERS)}"
    lmp.train(name=name, settings=settings, dry_run=True, **arguments)
    result = lmp.train(name=name, settings=settings, **arguments)
    bits = lmp.score(lmp.load(name))["bits_per_byte"]
    print(f"  {bits:.4f} bits per byte, {result['step']:,} steps: {label}", flush=True)
    return overrides.flatten(result["settings"])


def spelled(settings: Overrides) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def own_trial(text: str) -> Overrides:
    change = overrides.from_assignments(text.split())
    for key in change:
        if overrides.rules_of(key).group == "budget":
            raise InputError(f"--try cannot set {key}, since every trial gets the same --time.")
    draft(change)  # This refuses a value that the setting does not allow.
    return change


def compare(tries: Sequence[Overrides], **arguments: Any) -> None:
    """Run the rule's choice, and then each of `tries` or, without any, each neighbour."""
    choice = trial("the rule", {}, **arguments)
    print(f"    {spelled({key: choice[key] for key in SIZE + SCALED})}")
    held = {key: choice[key] for key in HELD}
    for change in tries or neighbours(choice):
        try:
            trial(spelled(change), overrides.merge(held, change), **arguments)
        except LmpError as error:
            print(f"  Failed: {spelled(change)}: {error}", flush=True)


@click.command(help=__doc__)
@click.argument("corpus")
@click.option("--valid", multiple=True, metavar="DATA")
@click.option("--time", "times", multiple=True, required=True, metavar="30s")
@click.option("--try", "tries", multiple=True, metavar="SETTINGS")
def main(corpus: str, valid: Sequence[str], times: Sequence[str], tries: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as work:
        os.environ["LMP_EXP_DIR"] = work
        try:
            changes = [*map(own_trial, tries)]
            for time in times:
                parse_time(time)
            for time in times:
                print(f"{corpus} for {time}")
                compare(changes, data=corpus, valid=valid, time=time)
        except LmpError as error:
            raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
