"""Define `lmp train` and `lmp train-ddp`."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.distributed.layout import STRATEGIES, Method, Rank, is_main_process
from lmp.errors import InputError, RunError
from lmp.models import DECODERS, ENCODER_DECODERS
from lmp.storage import experiments_root
from lmp.tasks import TASKS
from lmp.terminal import duration, human, log, printable
from lmp.training import TRACKERS

_POSITIVE = click.IntRange(1, 2**16)


def _choices(names: Iterable[str]) -> str:
    first, *others, last = names
    return f"{first} (default), {', '.join(others)} or {last}."


@click.command()
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option(
    "--name",
    metavar="N",
    shell_complete=options.run_names,
    help="The run to start or resume. Default: named after its data.",
)
@click.option("--valid", multiple=True, metavar="DATA", help="Validation text. Default: held out.")
@click.option("--time", metavar="10m", help="Size the model and the run for this much time.")
@options.flag("--steps", "train.steps", metavar="N", help="Train for this many steps.")
@options.flag(
    "--epochs", "train.epochs", type=float, metavar="N", help="Train for this many epochs."
)
@options.flag("--tokens", "train.tokens", metavar="2B", help="Train on this many tokens.")
@click.option(
    "--recipe",
    metavar="R",
    shell_complete=options.recipes,
    help="Built-in settings, such as char-quick or bert-laptop.",
)
@click.option("--config", type=click.Path(readable=False), metavar="FILE", help="TOML settings.")
@options.assignments
@options.flag("--task", "task.kind", metavar="T", help=_choices(TASKS))
@options.flag(
    "--model",
    "model.kind",
    metavar="M",
    help=_choices(DECODERS | ENCODER_DECODERS),
)
@options.flag(
    "--tokenizer",
    "tokenizer.source",
    metavar="N",
    shell_complete=options.tokenizer_names,
    help="Use the tokenizer of that name.",
)
@options.flag(
    "--init-from",
    "train.init_from",
    metavar="SOURCE",
    shell_complete=options.sources,
    help="Start from the weights of N[:CHECKPOINT], a Hugging Face folder or hf:ORG/MODEL.",
)
@options.flag(
    "--branch-from",
    "train.branch_from",
    metavar="N[:C]",
    shell_complete=options.run_names,
    help="Like --init-from, with the run's optimizer state and data position.",
)
@options.flag(
    "--seed", "train.seed", type=int, metavar="S", help="Seed for the weights and the data order."
)
@click.option("--dry-run", is_flag=True, help="Print the settings and the cost, and stop.")
@click.option(
    "--assume",
    multiple=True,
    metavar="KEY=VALUE...",
    help="With --dry-run, plan for other hardware or text: gpu=h100 gpus=8 corpus=100G.",
)
@click.option("--profile", type=click.Path(), metavar="FILE", help="Trace a few steps to FILE.")
@click.option("--replace", is_flag=True, help="Delete what has that name, and start again.")
@click.option("--tracker", type=click.Choice(TRACKERS), help="Also send the metrics there.")
@options.plugin
@options.as_json
def train(**arguments: Any) -> None:
    """Train a model on DATA, or resume a run.

    DATA is a file, a folder, a glob, hf:NAME[:CONFIG[:SPLIT]] or builtin:python. For translate it
    is two aligned files or a table, for classify a table, for tag CoNLL and for span SQuAD's JSON.
    The same command again, or --name alone, resumes from the newest checkpoint.
    """
    from lmp import api

    _run_training(api.train, **arguments)


def pop_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the setting flags and --set out of `arguments`, and return them merged."""
    from lmp.config import overrides

    flags = options.pop_flags(arguments)
    overrides.merge(flags | {"--time": arguments["time"]})  # rejects conflicting budgets
    return overrides.merge(flags, overrides.from_assignments(arguments.pop("assignments")))


def _run_training(function: Callable[..., Any], as_json: bool, **arguments: Any) -> None:
    from lmp.config import overrides

    settings = pop_settings(arguments)
    arguments["data"], arguments["assume"] = _assumptions(arguments["data"], arguments["assume"])
    result = function(settings=settings, **arguments)
    if result is None or not is_main_process():
        return
    if as_json:
        show_json(result)
    elif arguments["dry_run"]:
        show(_cost(result))
        show(overrides.as_toml(result["settings"]), end="")
    else:
        show(printable(_final_summary(result)))
    if result["finished"] and result["target_reached"] is False:
        train = result["settings"]["train"]
        raise RunError(
            f"The run missed its target: the best {train['best_by']} was "
            f"{result['best_score']:.4f}, not {train['target']:g}. A larger budget may reach it."
        )


def _assumptions(data: Sequence[str], given: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Read --assume. Click takes one word after it, and leaves the others among the DATA."""
    more = [word for word in data if given and re.match(r"\w+=", word) and not Path(word).exists()]
    pairs = [pair.partition("=") for word in (*given, *more) for pair in word.split(",")]
    return [word for word in data if word not in more], {key: value for key, _, value in pairs}


def _cost(result: dict[str, Any]) -> str:
    lines = [f"{result['parameters']:,} parameters, {result['token_budget']:,} tokens"]
    if assumed := result.get("assumed"):
        gpus = [f"{assumed['gpus']} × {assumed['gpu']}"] if "gpu" in assumed else []
        corpus = [f"{human(assumed['corpus'], 'B')} of text"] if "corpus" in assumed else []
        lines.append(f"This is an estimate for {' and '.join(gpus + corpus)}.")
    if not result["finished"]:
        lines.append(
            f"About {result['flops']:.2g} FLOPs, {duration(result['seconds_left'])}, "
            f"{human(result['peak_memory_bytes'], 'B')} of memory for each process, "
            f"{human(result['disk_bytes'], 'B')} of disk"
        )
    return "\n".join(f"# {line}" for line in lines)


def _final_summary(result: dict[str, Any]) -> str:
    from lmp.config import plugins
    from lmp.tasks.spec import task_spec

    is_here = Path(result["path"]).parent == experiments_root()
    name = shlex.quote(result["name" if is_here else "path"])
    scores, settings = result["best_scores"], result["settings"]
    spec = task_spec(settings["task"]["kind"])
    prompt = spec.example_prompt(spec.settings(**settings["task"]))
    use = f"chat {name}" if spec.replies else f"{spec.command} {name} {prompt}"
    if advice := spec.advice(scores):
        log.warning(advice)
    wanted = dict.fromkeys(("loss", settings["train"]["best_by"], *spec.summary))
    shown = [f"{key} {scores[key]:.4f}" for key in wanted if key in scores]
    if "bits_per_byte" in scores.keys() - wanted:
        shown.append(f"{scores['bits_per_byte']:.4f} bits per byte")
    unit = "examples" if "examples" in scores else "tokens"
    extent = f"{human(scores[unit])} {unit}"
    if result["sampled"]:
        extent = f"a sample of {extent}. lmp eval scores all the text"
    best = ""
    if result["best_step"] != result["step"]:
        best = f"The best checkpoint is at step {result['best_step']:,}, and commands use it.\n"
    plugin = "".join(f" --plugin {shlex.quote(file)}" for file in plugins.files())
    return (
        f"Trained {result['path']}: {result['step']:,} steps, {human(result['tokens'])} tokens, "
        f"{duration(result['seconds'])}.\n"
        f"{best}Validation {', '.join(shown)}, on {extent}.\n"
        "Next:\n"
        f"  lmp {use}{plugin}\n"
        f"  lmp eval {name}{plugin}\n"
        f"  tensorboard --logdir {shlex.quote(result['path'])}"
    )


@click.command("train-ddp")
@click.option("--nproc", type=_POSITIVE, metavar="P", help="Processes on this host: one per GPU.")
@click.option(
    "--strategy",
    type=click.Choice(list(STRATEGIES)),
    default="ddp",
    help="Replicate the model (default), shard it, or split it into pipeline stages.",
)
@click.option(
    "--stages", type=_POSITIVE, metavar="S", help="Pipeline stages. Default: one per process."
)
@click.option("--nnodes", type=_POSITIVE, metavar="K", help="How many hosts take part.")
@click.option("--node-rank", type=click.IntRange(0), metavar="R", help="This host's rank, from 0.")
@click.option("--rendezvous", metavar="HOST:PORT", help="Where host 0 waits for the others.")
@click.option("--timeout", metavar="60s", help="How long a host may be missing or silent.")
@click.option(
    "--restarts", type=click.IntRange(0), metavar="N", help="Most restarts after a crash."
)
def train_ddp(strategy: str, stages: int | None, **arguments: Any) -> None:
    """Train on several processes or hosts.

    It takes every option of train, and trains on the same batches. A stopped run can resume with
    any other strategy and number of processes. Under torchrun, leave out --nproc.
    """
    from lmp import api
    from lmp.distributed.job import Job

    method = Method(strategy, stages)
    given = {f: value for f in Job.__annotations__ if (value := arguments.pop(f)) is not None}
    if Rank.from_environment():
        if given:
            flags = " and ".join("--" + flag.replace("_", "-") for flag in given)
            raise InputError(f"torchrun has started the processes already. Leave out {flags}.")
        job = None
    elif "nproc" not in given:
        raise InputError("Say how many processes to start on this host, such as --nproc 2.")
    else:
        job = Job.parse(**given)
    _run_training(partial(api.train_in_parallel, job, method), **arguments)


train_ddp.params += train.params
