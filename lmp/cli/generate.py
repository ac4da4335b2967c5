"""`lmp generate`."""

import codecs
import re
from typing import Any, BinaryIO

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.errors import InputError


@click.command(context_settings={"show_default": True})
@options.model_source
@click.argument("prompt", required=False)
@options.checkpoint
@click.option("--input", "file", type=click.File("rb"), help="One prompt on each line; - is stdin.")
@click.option(
    "--max-tokens",
    type=click.IntRange(0),
    metavar="K",
    help="Default: 200; for a translation, by its source.",
)
@click.option("--temperature", type=float, metavar="T", help="0 is greedy. Default: 0.8.")
@click.option("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Draw from this much mass.")
@options.beam_search
@click.option("--stop", multiple=True, metavar="STRING", help="End before this text; repeatable.")
@click.option("--samples", type=click.IntRange(1), default=1, metavar="K", help="For each prompt.")
@click.option("--seed", type=int, default=0, metavar="S", help="Another seed gives other texts.")
@options.device
@options.as_json
def generate(
    name: str,
    prompt: str | None,
    checkpoint: str | None,
    file: BinaryIO | None,
    device: str,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Have a model continue PROMPT, translate it, fill its [MASK] or label it.

    NAME is a run, the folder of a Hugging Face model, or hf:ORG/MODEL.
    """
    from lmp import api

    if file and prompt is not None:
        raise InputError("Give either PROMPT or --input, not both.")
    prompts = _lines(file) if file else [prompt or ""]
    model = api.load(name, checkpoint=checkpoint, device=device)
    continues = model._task == "causal"
    if not (continues or file or prompt is not None):
        raise InputError("This model needs a PROMPT, or --input FILE.")
    if as_json:
        show_json(api.generate(model, prompts, **sampling))
    elif not continues:
        results = api.generate(model, prompts, **sampling)
        show("\n".join(" ".join(result["text"].splitlines()) for result in results))
    elif len(prompts) * sampling["samples"] == 1:
        unshown = prompts.copy()  # the prompt waits, so that notices and errors come before it

        def stream(_: int, chunk: str) -> None:
            show((unshown.pop() if unshown else "") + chunk, end="")

        api.generate(model, prompts, on_text=stream, **sampling)
        stream(0, "\n")
    else:
        results = api.generate(model, prompts, **sampling)
        show("\n---\n".join(result["prompt"] + result["text"] for result in results))


def _lines(file: BinaryIO) -> list[str]:
    raw = file.read()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file.name} is not UTF-8 at byte {error.start}. Save it so.") from None
    if not text:
        raise InputError(f"{file.name} holds no prompt. Give one on each line.")
    return re.split("\r?\n", re.sub(r"\r?\n\Z", "", text))
