"""Fit the context to the examples of a task, and say what to do about those that do not fit."""

import math

import numpy as np

from lmp.settings import Draft
from lmp.tasks.spec import model_spec

_FITTING_SHARE = 0.99
_STEP = 64


def fitting_context(lengths: np.ndarray, draft: Draft, published: int | None = None) -> int:
    """Return the draft's context, raised until nearly all of the `lengths` fit, if it may be.

    A `published` decoder states the longest context that it was trained for.
    """
    needed = np.quantile(lengths, _FITTING_SHARE, method="higher") if len(lengths) else 0
    if needed <= draft.model.context:
        return draft.model.context
    limits = model_spec(draft).longest_context(draft.model), published, draft.train.batch_tokens
    return max(draft.model.context, min(_rounded_up(needed), *filter(None, limits)))


def remedy(needed: int, settings: Draft) -> str:
    """Say how to keep more of an example that has `needed` tokens."""
    positions = getattr(settings.model, "positions", None)
    if positions == settings.model.context:
        return (
            f"The model has only {positions:,} positions. To keep more, divide the texts, or start "
            "from an encoder with more model.positions."
        )
    context = min(_rounded_up(needed), positions or math.inf)
    options = f"--set model.context={context}"
    if (settings.train.batch_tokens or math.inf) < context:
        options += f" --set train.batch_tokens={context}"
    return f"To keep more, train with {options}."


def _rounded_up(length: float) -> int:
    return _STEP * math.ceil(length / _STEP)
