"""The public surface of whichever `lmp` is imported, described in JSON's terms."""

import inspect
import json
from typing import Literal, get_args, get_origin

import click
from click.testing import CliRunner

import lmp
from lmp.cli import lmp as group


def commands():
    """Describe the arguments and flags of `lmp` itself and of each command."""
    context = click.Context(group, **group.context_settings)
    found = {
        f"lmp {name}": group.get_command(context, name) for name in group.list_commands(context)
    }
    return {name: _command(own, context) for name, own in ({"lmp": group} | found).items()}


def _command(command, context):
    parameters = command.get_params(click.Context(command, context))
    return {
        "arguments": [_parameter(own) for own in parameters if isinstance(own, click.Argument)],
        "flags": {
            name: _parameter(own)
            for own in parameters
            if isinstance(own, click.Option)
            for name in own.opts + own.secondary_opts
        },
    }


def _parameter(parameter):
    facts = parameter.to_info_dict()
    default, choices = facts["default"], facts["type"].get("choices")
    return {
        "values": 0 if facts.get("is_flag") else facts["nargs"],
        "multiple": facts["multiple"],
        "required": facts["required"],
        "default": None if default is False or default == () else default,
        "choices": choices and list(choices),
    }


def recipes():
    """List the recipes as the shell's completion does."""
    context = click.Context(group)
    (flag,) = (own for own in group.get_command(context, "train").params if "--recipe" in own.opts)
    return [item.value for item in flag.shell_complete(context, "")]


def python():
    """Describe each public function, and each public member of a public class."""
    found = {}
    for name in lmp.__all__:
        found[name] = _member(value := getattr(lmp, name))
        for member in dir(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                found[f"{name}.{member}"] = _member(getattr(value, member))
    return found


def _member(value):
    """Return the parameters of a function, and None for anything else."""
    if not inspect.isfunction(value):
        return None
    return {
        name: {
            "kind": own.kind.name,
            "default": None if own.default is own.empty else repr(own.default),
        }
        for name, own in inspect.signature(value).parameters.items()
    }


def settings():
    """Map each setting's key to its choices, which are empty if its value is free."""
    if "lmp settings" in commands():
        listed = json.loads(CliRunner().invoke(group, ["settings", "--json"]).stdout)
        return {own["key"]: own["choices"] or [] for own in listed}

    # The release 9857f72 has no such command. This is the only look inside a release.
    from lmp.config.schema import Settings

    return {
        f"{section}.{key}": _choices(field.annotation)
        for section, table in Settings.model_fields.items()
        for key, field in table.annotation.model_fields.items()
    }


def dotted(sections):
    """Flatten the settings in a result of `lmp train --json`."""
    return {f"{name}.{key}": value for name, own in sections.items() for key, value in own.items()}


def _choices(annotation):
    if annotation is bool:
        return [True, False]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
