"""Define `lmp settings`."""

import textwrap
from typing import Any

import click

from lmp.cli import options
from lmp.cli.output import show, show_json, show_table
from lmp.errors import InputError


@click.command()
@click.argument("key", default="", shell_complete=options.settings)
@options.plugin
@options.as_json
@click.pass_context
def settings(ctx: click.Context, key: str, as_json: bool) -> None:
    """List the settings, or explain some.

    KEY is a setting such as optim.lr, a section such as optim, or a flag without its dashes.
    """
    from lmp.config import catalog, reference

    commands = ctx.find_root().command.commands.values()  # type: ignore[attr-defined]
    params = (param for command in commands for param in command.params)
    flags = {p.key: p.opts[0] for p in params if isinstance(p, options.SettingFlag)}
    entries, wanted = reference.describe(flags), key.lower().lstrip("-")
    if wanted:
        entries = [entry for entry in entries if wanted in _names(entry)]
    if wanted == "time":
        raise InputError("--time is no setting. A run stores the settings that it led to.")
    if not entries:
        catalog.declaration(wanted)  # This raises an error that suggests the closest setting.
    if as_json:
        show_json(entries)
    elif wanted:
        show("\n\n".join(map(_explained, entries)))
    else:
        rows = [[entry["key"], entry["flag"] or "", entry["default"]] for entry in entries]
        show_table([["setting", "flag", "default"], *rows], text_columns=3)
        show("\nGive one with --set KEY=VALUE. lmp settings KEY explains it.")


def _names(entry: dict[str, Any]) -> list[str]:
    return [entry["key"], *entry["key"].split("."), (entry["flag"] or "").lstrip("-")]


def _explained(entry: dict[str, Any]) -> str:
    facts = {"Values": "allowed", "Default": "default", "Used by": "used_by", "Flag": "flag"}
    lines = [f"{entry['meaning']} {entry['on_resume']}"]
    lines += [f"{label}: {entry[name]}" for label, name in facts.items() if entry[name]]
    wrap = textwrap.TextWrapper(90, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([entry["key"], *map(wrap.fill, lines)])
