"""A name for a run that was given none. The same request gets the same name, and so resumes."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from lmp import storage
from lmp.config import changes, layers
from lmp.config.layers import Layer
from lmp.terminal import duration, human

_SPELLED: dict[str, Callable[[Any], str]] = {
    "model.layers": "{}layers".format,
    "model.width": "{}wide".format,
    "optim.kind": str,
    "optim.lr": "lr{}".format,
    "train.steps": "{}steps".format,
    "train.epochs": "{:g}epochs".format,
    "train.tokens": lambda tokens: f"{human(tokens)}tokens",
    layers.TIME: duration,
    "train.seed": "seed{}".format,
}
_VAGUE = {"", "train", "data", "input", "text", "corpus"}


def default_name(given: Layer, recipe: str | None) -> str:
    """The data, the recipe and the main settings, with a digest if there are others."""
    from_recipe = layers.normalise(layers.from_recipe(recipe)) if recipe else {}
    free = changes.BOOKKEEPING | changes.EXECUTION | {"train.eval_every"}
    own = {k: v for k, v in given.items() if k not in free and v != from_recipe.get(k)}
    first, *more = own.pop("data.train", None) or [own.get("train.branch_from", "run")]
    words = [_stem(first), recipe, *(f(own.pop(key)) for key, f in _SPELLED.items() if key in own)]
    if own or more:
        words.append(storage.digest(own, more)[:4])
    return "-".join(filter(None, words))


def _stem(source: str) -> str:
    parts = (part.partition(".")[0] for part in PurePath(source.removeprefix("builtin:")).parts)
    stems = [re.sub(r"\W+", "-", part).strip("-") for part in parts]
    telling = [stem for stem in stems if stem.lower() not in _VAGUE] or stems or [""]
    return telling[-1][:40] or "run"
