"""Reword a message's advice, which names the commands' flags, for someone who calls from Python."""

import json
import re

from lmp.config.overrides import parse_value

_SETTINGS = {
    "task": "task.kind",
    "model": "model.kind",
    "steps": "train.steps",
    "init-from": "train.init_from",
    "branch-from": "train.branch_from",
}
_ARGUMENTS = (
    "name|valid|time|recipe|config|profile|tracker|replace|checkpoint|text|stride|carry|benchmark|"
    "beam|length-penalty|coverage-penalty|max-tokens|temperature|top-k|top-p|stop|samples|seed|"
    "format|dtype|out"
)
_FUNCTIONS = {"train": "train", "tokenize": "tokenize", "eval": "score", "generate": "generate"}
_WORD = r"[^\s,;]*[^\s,;.:)]"
# What is in double quotes is the user's own text, and stays as it is.
_ADVICE = re.compile(
    rf"""(?P<quoted>"[^"\n]*")|(?<![^\s(])(?:
        --set\ (?:'(?P<spaced>[^']+=[^']*)'|(?P<assignment>\S+={_WORD}))
      | lmp\ train\ --name\ (?P<resumed>'[^']*'|{_WORD})
      | --(?P<chooser>task|model|format|dtype)\ (?P<choice>{_WORD})
      | --(?P<flag>set|plugin\ FILE|{"|".join(_SETTINGS)}|{_ARGUMENTS})(?![\w-]|\.\w)
      | lmp\ (?P<command>{"|".join(_FUNCTIONS)})(?![\w-])
      | DATA\b
    )""",
    re.VERBOSE,
)


def in_python_terms(message: str) -> str:
    return _ADVICE.sub(_reworded, message)


def _reworded(match: re.Match[str]) -> str:
    if assignment := match["spaced"] or match["assignment"]:
        key, _, text = assignment.partition("=")
        value = parse_value(text)
        return f'settings={{"{key}": {json.dumps(value) if isinstance(value, str) else value}}}'
    if name := match["resumed"]:
        return "lmp.train(name={})".format(json.dumps(name.strip("'"), ensure_ascii=False))
    if flag := match["chooser"]:
        return f'{_SETTINGS.get(flag, flag)}="{match["choice"]}"'
    if flag := match["flag"]:
        special = _SETTINGS | {"set": "settings=", "plugin FILE": "lmp.plugin.load(FILE)"}
        return special.get(flag) or f"`{flag.replace('-', '_')}`"
    if command := match["command"]:
        return f"lmp.{_FUNCTIONS[command]}"
    return match["quoted"] or "`data`"
