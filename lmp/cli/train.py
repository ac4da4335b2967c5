"""`lmp train`."""

import shlex
from collections.abc import Callable
from typing import Any

import click

from lmp.cli import completion, options
from lmp.cli.output import show, show_json
from lmp.distributed.layout import is_main_process
from lmp.errors import RunError
from lmp.terminal import duration, human, printable

_FLAGS = {
    "task": "task.kind",
    "model": "model.kind",
    "tokenizer": "tokenizer.source",
    "init_from": "train.init_from",
    "branch_from": "train.branch_from",
    "seed": "train.seed",
    "steps": "train.steps",
    "epochs": "train.epochs",
    "tokens": "train.tokens",
}

# For each task: the scores to show beside the loss, and a prompt to try.
_CLOSING = {
    "causal": ((), '"Your prompt"'),
    "bert": (("mlm_accuracy", "mlm_baseline", "nsp_accuracy"), '"The [MASK] was open."'),
    "electra": (("rtd_auc", "mlm_accuracy", "mlm_baseline"), '"The [MASK] was open."'),
    "classify": (("accuracy", "macro_f1", "mcc"), '"Your text"'),
    "tag": (("f1", "precision", "recall"), '"Your words"'),
    "span": (("exact_match", "f1"), "$'Your question\\tYour passage'"),
    "translate": (("bleu", "chrf", "average/bleu"), "--input source.txt"),
}


@click.command()
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option(
    "--name",
    metavar="N",
    shell_complete=completion.run_names,
    help="The run to start or resume. Default: after its data.",
)
@click.option("--valid", multiple=True, metavar="DATA", help="Validation text. Default: held out.")
@click.option("--time", metavar="10m", help="Choose the best model for this much time.")
@click.option("--steps", metavar="N", help="Train for this many updates.")
@click.option("--epochs", type=float, metavar="N", help="Train for this many passes.")
@click.option("--tokens", metavar="2B", help="Train on this many tokens.")
@click.option(
    "--recipe",
    metavar="R",
    shell_complete=completion.recipes,
    help="Shipped settings, such as char-quick or bert-laptop.",
)
@click.option("--config", type=click.Path(readable=False), metavar="FILE", help="TOML settings.")
@options.assignments
@click.option(
    "--task", metavar="T", help="causal (default), bert, electra, classify, tag, span or translate."
)
@click.option(
    "--model",
    metavar="M",
    help="transformer (default), elman, gru, lstm, lstm-1997, lstm-2000, lstm-2002 or gnmt.",
)
@click.option(
    "--tokenizer",
    metavar="N",
    shell_complete=completion.tokenizer_names,
    help="Use the tokenizer of that name.",
)
@click.option(
    "--init-from",
    metavar="SOURCE",
    shell_complete=completion.sources,
    help="Start from the weights of N[:CHECKPOINT], a Hugging Face folder or hf:ORG/MODEL.",
)
@click.option(
    "--branch-from",
    metavar="N[:C]",
    shell_complete=completion.run_names,
    help="Also keep its optimizer and data position.",
)
@click.option("--seed", type=int, metavar="S", help="Decides the first weights and the order.")
@click.option("--dry-run", is_flag=True, help="Print the settings and the budget, and stop.")
@click.option("--profile", type=click.Path(), metavar="FILE", help="Write a trace of a few steps.")
@options.as_json
def train(**arguments: Any) -> None:
    """Train a model on DATA, or resume a run.

    DATA is a file, a folder, a glob, hf:NAME[:CONFIG[:SPLIT]] or builtin:python. For translate it
    is two aligned files or a table, for classify a table, for tag CoNLL and for span SQuAD's JSON.
    The same command again, or --name alone, goes on from the newest checkpoint.
    """
    from lmp import api

    run_training(api.train, **arguments)


def run_training(
    function: Callable[..., Any], assignments: tuple[str, ...], as_json: bool, **arguments: Any
) -> None:
    from lmp.config import layers

    flags = {key: arguments.pop(flag) for flag, key in _FLAGS.items()}
    layers.merge(flags | {layers.TIME: arguments["time"]})  # refuses two budgets
    settings = layers.merge(flags, layers.from_assignments(assignments))
    result = function(settings=settings, **arguments)
    if result is None or not is_main_process():
        return
    if as_json:
        show_json(result)
    elif arguments["dry_run"]:
        show(f"# {result['parameters']:,} parameters, {result['token_budget']:,} tokens")
        show(layers.as_toml(layers.validate(layers.flatten(result["settings"]))), end="")
    else:
        show(printable(_closing(result)))
    if result["finished"] and result["target_reached"] is False:
        train = result["settings"]["train"]
        raise RunError(
            f"The run missed its target: the best {train['best_by']} was "
            f"{result['best_score']:.4f}, not {train['target']:g}. A larger budget may reach it."
        )


def _closing(result: dict[str, Any]) -> str:
    name, scores = shlex.quote(result["name"]), result["scores"]
    best, which, settings = "", "", result["settings"]
    keys, prompt = _CLOSING[settings["task"]["kind"]]
    if settings["task"].get("paired"):
        prompt = "$'One text\\tAnother'"
    wanted = dict.fromkeys(("loss", settings["train"]["best_by"], *keys))
    shown = [f"{key} {scores[key]:.4f}" for key in wanted if key in scores]
    if "bits_per_byte" in scores.keys() - wanted:
        shown.append(f"{scores['bits_per_byte']:.4f} bits per byte")
    unit = "examples" if "examples" in scores else "tokens"
    if result["best_step"] != result["step"]:
        best = (
            f" The best {settings['train']['best_by']} was {result['best_score']:.4f}, "
            f"at step {result['best_step']:,}."
        )
        which = " --checkpoint best"
    return (
        f"Trained {result['path']}: {result['step']:,} steps, {human(result['tokens'])} tokens, "
        f"{duration(result['seconds'])}.\n"
        f"Validation {', '.join(shown)}, on {human(scores[unit])} {unit}.{best}\n"
        "Next:\n"
        f"  lmp generate {name} {prompt}{which}\n"
        f"  lmp eval {name}{which}\n"
        f"  tensorboard --logdir {shlex.quote(result['path'])}"
    )
