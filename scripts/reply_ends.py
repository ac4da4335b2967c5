"""Count how many replies a model ends by itself, with the default sampling.

    python -m scripts.reply_ends MODEL CONVERSATIONS.jsonl.gz [--last] [--max-tokens K]

The model replies in place of each turn of the assistant, given the true turns before it.
"""

import gzip
import json
from statistics import median

import click

import lmp
from lmp.data.chat_template import Message
from lmp.experiment.stored import as_task


@click.command(help=__doc__)
@click.argument("source")
@click.argument("path", type=click.Path(exists=True))
@click.option("--last", is_flag=True, help="Give only the last reply of each conversation.")
@click.option("--max-tokens", default=512)
def main(source: str, path: str, last: bool, max_tokens: int) -> None:
    prompts = []
    with gzip.open(path) as lines:
        for line in lines:
            turns = tuple(Message(**turn) for turn in json.loads(line)["messages"])
            own = [turns[:n] for n, turn in enumerate(turns) if turn.role == "assistant"]
            prompts += own[-1:] if last else own
    prompts.sort(key=lambda turns: sum(len(turn.content) for turn in turns))
    model = lmp.load(source)
    # This is what lmp.chat does, but in batches.
    model = model._with(as_task(model._stored, "chat"))
    lengths = [len(r["ids"]) for r in model._call("generate", prompts, (), max_tokens=max_tokens)]
    ended = sum(length < max_tokens for length in lengths)
    print(f"{ended:,} of {len(lengths):,} replies end within {max_tokens} tokens.")
    print(f"The median has {median(lengths):g} tokens, and {lengths.count(0)} are empty.")


if __name__ == "__main__":
    main()
