"""Define the commands that use a trained model: `lmp eval`, `lmp generate` and `lmp export`."""

import codecs
import re
from itertools import chain, repeat
from textwrap import indent
from typing import Any, BinaryIO

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_key_values, show_table, spelled
from lmp.errors import InputError
from lmp.terminal import human, printable


@click.command("eval")
@options.model_source
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@options.checkpoint
@click.option("--text", metavar="STRING", help="Score this string.")
@click.option("--task", metavar="T", help="Score a decoder as chat or causal, an encoder as embed.")
@click.option("--context", type=int, metavar="N", help="Window length. Default: the run's own.")
@click.option("--stride", type=int, metavar="S", help="Sliding-window stride. Default: context.")
@click.option("--carry", is_flag=True, help="Carry a recurrent state through each document.")
@click.option(
    "--benchmark",
    type=click.Choice(["lambada", "blimp", "piqa", "multiple-choice", "answers"]),
    help="Report zero-shot accuracy on DATA.",
)
@click.option("--show", type=click.IntRange(1), metavar="K", help="Show K wrong answers.")
@click.option("--harness", metavar="TASK,...", help="Run tasks of lm-evaluation-harness.")
@options.beam_search
@options.coverage_penalty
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
    if sets := result.pop("sets", None):
        keys = [key for key, value in next(iter(sets.values())).items() if type(value) is not str]
        table = [[name, *(spelled(own[key]) for key in keys)] for name, own in sets.items()]
        show_table([["set", *keys], *table], text_columns=1)
        show("")
    for missed in result.pop("missed", ()):
        show(printable("".join(f"{key.capitalize()}: {text}\n" for key, text in missed.items())))
    if tasks := result.pop("tasks", None):
        table = [[task, *map(spelled, own)] for task in tasks for own in tasks[task].items()]
        show_table([["task", "score", "value"], *table], text_columns=2)
        show("")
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
@click.option(
    "--input", "file", type=click.File("rb"), help="Prompts, in lines or a table; - is stdin."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(0),
    metavar="K",
    help="Most tokens to generate. Default: 200, or 512 for a reply; a translation's varies.",
)
@options.sampling
@options.coverage_penalty
@click.option("--samples", type=click.IntRange(1), default=1, metavar="K", help="Texts per prompt.")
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
    """Have a model continue PROMPT, reply to it, translate it, fill its [MASK] or label it.

    NAME is a run, the folder of a Hugging Face model, or hf:ORG/MODEL.
    """
    from lmp import api
    from lmp.tasks.spec import task_spec

    if file and prompt is not None:
        raise InputError("Give either PROMPT or --input, not both.")
    prompts = _prompts_in(file) if file else [prompt or ""]
    model = api.load(name, checkpoint=checkpoint, device=device)
    spec = task_spec(model._stored.settings.task.kind)
    continues = spec.continues_prompts
    if not (continues or file or prompt is not None):
        raise InputError("This model needs a PROMPT, or --input FILE.")
    if as_json:
        show_json(api.generate(model, prompts, **sampling))
    elif not (continues or spec.replies):
        api.generate(model, prompts, on_result=_show_answer, **sampling)
    elif len(prompts) * sampling["samples"] == 1:
        unshown = prompts * continues  # printed with the first chunk, after any notice or error

        def stream(_: int, chunk: str) -> None:
            show((unshown.pop() if unshown else "") + chunk, end="")

        api.generate(model, prompts, on_text=stream, **sampling)
        stream(0, "\n")
    else:
        rules = chain([""], repeat("---\n"))

        def show_text(result: dict[str, Any]) -> None:
            show(next(rules) + result["prompt"] * continues + result["text"])

        api.generate(model, prompts, on_result=show_text, **sampling)


def _show_answer(result: dict[str, Any]) -> None:
    show(" ".join(result["text"].splitlines()))


def _prompts_in(file: Any) -> list[str]:
    """A table or a compressed file is read as DATA is. In plain text, a blank line counts too."""
    from lmp.data.corpus import Corpus
    from lmp.data.readers.listing import TABLES, format_of, is_compressed
    from lmp.settings import DataSettings

    name = str(getattr(file, "name", ""))
    if format_of(name) in TABLES.keys() - {"tsv"} or is_compressed(name):
        return [*Corpus([name], DataSettings(document="line")).documents()]
    return _lines(file)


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
    type=click.Choice(["hf", "gguf", "ollama", "peft"]),
    required=True,
    help="A folder for transformers, a file for llama.cpp, a folder for Ollama, or adapters.",
)
@click.option("--out", type=click.Path(readable=False), help="Must not exist yet.")
@click.option("--push", metavar="ORG/NAME", help="Upload the hf export to the Hub, privately.")
@click.option("--public", is_flag=True, help="Let everyone see what --push uploads.")
@options.checkpoint
@click.option(
    "--dtype",
    type=click.Choice(["f32", "bf16", "f16", "q8_0", "q4_0"]),
    default="f32",
    help="bf16 is for hf and peft, the rest for gguf and ollama. Default: f32.",
)
@options.plugin
@options.as_json
def export(name: str, kind: str, out: str | None, as_json: bool, **how: Any) -> None:
    """Write a model in a format that other tools load."""
    from lmp import api

    result = api.export(name, out, format=kind, **how)
    if as_json:
        return show_json(result)
    path = " and ".join(filter(None, (result["path"], result.get("url"))))
    lines = [f"Wrote {result['source']} to {path} ({human(result['bytes'], 'B')})."]
    if (difference := result["logit_difference"]) is not None:
        logits = f"logits within {difference:.1e}" if difference else "the same logits"
        lines.append(f"transformers gives the same ids, and {logits}.")
    lines += [
        "Next, in Python:" if kind in ("hf", "peft") else "Next:",
        indent(result["usage"], "  "),
    ]
    return show(printable("\n".join(lines)))
