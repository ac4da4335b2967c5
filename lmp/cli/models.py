"""Define the commands that use a trained model: `lmp eval`, `lmp generate` and `lmp export`."""

import codecs
import re
from itertools import chain, repeat
from textwrap import indent
from typing import Any, BinaryIO

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_key_values, show_table
from lmp.errors import InputError
from lmp.terminal import human, printable


@click.command("eval")
@options.model_source
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@options.checkpoint
@click.option("--text", metavar="STRING", help="Score this string.")
@click.option("--stride", type=int, metavar="S", help="Sliding-window stride. Default: context.")
@click.option("--carry", is_flag=True, help="Carry a recurrent state through each document.")
@click.option(
    "--benchmark",
    type=click.Choice(["lambada", "blimp", "piqa", "multiple-choice"]),
    help="Report zero-shot accuracy on DATA.",
)
@options.beam_search
@options.assignments
@options.device
@options.plugin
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
    from lmp.config import overrides

    settings = overrides.from_assignments(assignments)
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
    return show_key_values(result)


@click.command(context_settings={"show_default": True})
@options.model_source
@click.argument("prompt", required=False)
@options.checkpoint
@click.option("--input", "file", type=click.File("rb"), help="One prompt on each line; - is stdin.")
@click.option(
    "--max-tokens",
    type=click.IntRange(0),
    metavar="K",
    help="Most tokens to generate. Default: 200; a translation's depends on its source.",
)
@click.option("--temperature", type=float, metavar="T", help="0 is greedy. Default: 0.8.")
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Nucleus sampling: keep probability P.")
@options.beam_search
@click.option("--stop", multiple=True, metavar="STRING", help="End before this text; repeatable.")
@click.option("--samples", type=click.IntRange(1), default=1, metavar="K", help="Texts per prompt.")
@click.option("--seed", type=int, default=0, metavar="S", help="Random seed for sampling.")
@options.device
@options.plugin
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
    from lmp.tasks.spec import task_spec

    if file and prompt is not None:
        raise InputError("Give either PROMPT or --input, not both.")
    prompts = _lines(file) if file else [prompt or ""]
    model = api.load(name, checkpoint=checkpoint, device=device)
    continues = task_spec(model._stored.settings.task.kind).continues_prompts
    if not (continues or file or prompt is not None):
        raise InputError("This model needs a PROMPT, or --input FILE.")
    if as_json:
        show_json(api.generate(model, prompts, **sampling))
    elif not continues:
        api.generate(model, prompts, on_result=_show_answer, **sampling)
    elif len(prompts) * sampling["samples"] == 1:
        unshown = prompts.copy()  # printed with the first chunk, after any notice or error

        def stream(_: int, chunk: str) -> None:
            show((unshown.pop() if unshown else "") + chunk, end="")

        api.generate(model, prompts, on_text=stream, **sampling)
        stream(0, "\n")
    else:
        rules = chain([""], repeat("---\n"))

        def show_text(result: dict[str, Any]) -> None:
            show(next(rules) + result["prompt"] + result["text"])

        api.generate(model, prompts, on_result=show_text, **sampling)


def _show_answer(result: dict[str, Any]) -> None:
    show(" ".join(result["text"].splitlines()))


def _lines(file: BinaryIO) -> list[str]:
    raw = file.read()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{file.name} is not UTF-8 at byte {error.start}. Convert it.") from None
    if not text:
        raise InputError(f"{file.name} holds no prompt. Give one on each line.")
    return re.split("\r?\n", re.sub(r"\r?\n\Z", "", text))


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
@options.plugin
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
