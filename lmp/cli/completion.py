"""What the shell offers for a half-typed word. It must answer at once, so it reads no run."""

import click
from click.shell_completion import CompletionItem

from lmp.storage import experiments_root


def run_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _holding("manifest.json", begun)


def tokenizer_names(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    return _holding("tokenizer", begun)


def sources(
    ctx: click.Context, param: click.Parameter, begun: str
) -> list[str] | list[CompletionItem]:
    if "/" in begun or begun.startswith((".", "~")):
        return [CompletionItem(begun, type="dir")]
    return run_names(ctx, param, begun)


def checkpoints(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    # While an option waits for its value, click may leave the arguments before it unassigned.
    name = ctx.params.get("name") or next(iter(ctx.args), "")
    kept = sorted((experiments_root() / name / "checkpoints").glob("step-*"))
    steps = [path.name.removeprefix("step-").lstrip("0") for path in kept]
    words = ("last", "best", "average", *filter(str.isdecimal, steps))
    return [word for word in words if word.startswith(begun)]


def recipes(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from lmp.config.layers import recipe_names

    return [name for name in recipe_names() if name.startswith(begun)]


def settings(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from lmp.config.layers import KEYS

    return [key for key in KEYS if key.startswith(begun)]


def _holding(entry: str, begun: str) -> list[str]:
    names = (path.parent.name for path in experiments_root().glob(f"[!.]*/{entry}"))
    # Bash puts a suggestion on the command line unquoted, so only harmless names are offered.
    return sorted(name for name in names if name.startswith(begun) and _is_plain(name))


def _is_plain(name: str) -> bool:
    return all(character.isalnum() or character in "._-+=@%" for character in name)
