"""Define the options that several commands share, and their shell completions.

Completion must be fast, so it only lists folders and never opens a run.
"""

from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from lmp.storage import experiments_root


def run_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return _experiments_with("manifest.json", prefix)


def tokenizer_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return _experiments_with("tokenizer", prefix)


def sources(
    ctx: click.Context, param: click.Parameter, prefix: str
) -> list[str] | list[CompletionItem]:
    if "/" in prefix or prefix.startswith((".", "~")):
        return [CompletionItem(prefix, type="dir")]
    return run_names(ctx, param, prefix)


def checkpoints(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    # While an option waits for its value, click may leave the arguments before it unassigned.
    name = ctx.params.get("name") or next(iter(ctx.args), "")
    kept = sorted((experiments_root() / name / "checkpoints").glob("step-*"))
    steps = [path.name.removeprefix("step-").lstrip("0") for path in kept]
    words = ("last", "best", "average", *filter(str.isdecimal, steps))
    return [word for word in words if word.startswith(prefix)]


def recipes(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from lmp.config.overrides import recipe_names

    return [name for name in recipe_names() if name.startswith(prefix)]


def settings(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from lmp.config.catalog import all_keys

    return [key for key in all_keys() if key.startswith(prefix)]


def _experiments_with(entry: str, prefix: str) -> list[str]:
    names = (path.parent.name for path in experiments_root().glob(f"[!.]*/{entry}"))
    # Bash puts a suggestion on the command line unquoted, so only harmless names are offered.
    return sorted(name for name in names if name.startswith(prefix) and _is_plain(name))


def _is_plain(name: str) -> bool:
    return all(character.isalnum() or character in "._-+=@%" for character in name)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
assignments = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    shell_complete=settings,
    help="Override a setting; repeatable.",
)
checkpoint = click.option(
    "--checkpoint",
    metavar="C",
    shell_complete=checkpoints,
    help="best (default), last, average or a step.",
)
device = click.option(
    "--device", default="auto", metavar="D", help="auto (default), cpu, mps, cuda or cuda:N."
)


def _load_plugins(ctx: click.Context, param: click.Parameter, files: tuple[str, ...]) -> None:
    if not ctx.resilient_parsing:  # Completing a word must not run a plug-in.
        from lmp.config import plugins

        plugins.load(files)


plugin = click.option(
    "--plugin",
    type=click.Path(readable=False),
    multiple=True,
    metavar="FILE",
    expose_value=False,
    callback=_load_plugins,
    help="Run this Python file, which registers a model, task or optimizer; repeatable.",
)
model_source = click.argument("name", shell_complete=sources)


class SettingFlag(click.Option):
    """This flag is a shorthand for the setting `key`, and `lmp settings` lists it beside that."""

    def __init__(self, *names: Any, key: str, **options: Any) -> None:
        super().__init__(*names, **options)
        self.key = key


def flag(name: str, key: str, **options: Any) -> Callable[..., Any]:
    return click.option(name, cls=SettingFlag, key=key, **options)


def pop_flags(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the running command's setting flags out of `arguments`, and return them by key."""
    flags = click.get_current_context().command.params
    return {f.key: arguments.pop(str(f.name)) for f in flags if isinstance(f, SettingFlag)}


def sampling(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--seed", type=int, default=0, metavar="S", help="Random seed for sampling."),
        click.option(
            "--stop", multiple=True, metavar="STRING", help="End before this text; repeatable."
        ),
        beam_search,
        click.option(
            "--top-p", type=float, metavar="P", help="Nucleus sampling: keep probability P."
        ),
        click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens."),
        click.option("--temperature", type=float, metavar="T", help="0 is greedy. Default: 0.8."),
    ):
        command = option(command)
    return command


coverage_penalty = click.option(
    "--coverage-penalty",
    type=float,
    metavar="B",
    help="Penalise a translation that skips source tokens.",
)


def beam_search(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option(
            "--length-penalty", type=float, metavar="A", help="A higher value favours longer texts."
        ),
        click.option("--beam", type=int, metavar="B", help="Use beam search, with B hypotheses."),
    ):
        command = option(command)
    return command
