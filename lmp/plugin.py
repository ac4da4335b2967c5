"""Add a model, a task or an optimizer of your own. docs/plugins.md says what each class offers.

The names in `__all__` are stable, with the attributes and methods that the page lists.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from lmp.config import plugins
from lmp.errors import InputError
from lmp.models.base import Network
from lmp.models.spec import ModelSpec
from lmp.models.transformer import TransformerSettings, TransformerSpec
from lmp.models.transformer.cache import Span
from lmp.models.transformer.model import Attention, FeedForward, Transformer
from lmp.models.transformer.variant import variant
from lmp.models.wrapped import wrap
from lmp.settings import Draft, ModelSettings, TaskSettings
from lmp.tasks.spec import Metric, task_spec
from lmp.tasks.spec import TaskSpec as AnyTaskSpec
from lmp.tasks.text import TextTask as Task
from lmp.tasks.text import TextTaskSpec as TaskSpec
from lmp.training.optim import OwnOptimizer as Optimizer

__all__ = [
    "Attention",
    "FeedForward",
    "Metric",
    "ModelSettings",
    "ModelSpec",
    "Optimizer",
    "Span",
    "Task",
    "TaskSettings",
    "TaskSpec",
    "TransformerSettings",
    "TransformerSpec",
    "load",
    "register",
]

_Class = TypeVar("_Class", bound=type)


def register(name: str) -> Callable[[_Class], _Class]:
    """Return a decorator that makes a class a choice of `model.kind`, `task.kind` or `optim.kind`.

    The class extends `ModelSpec`, `TaskSpec` or `Optimizer`. An `nn.Module` needs no spec,
    be it a whole model, an `Attention` or a `FeedForward`.
    """
    if not isinstance(name, str):
        raise InputError('register takes a name, as in @register("mine").')
    # The plug-in is the module that registers, which may have imported the class from another.
    add = partial(plugins.add, sys._getframe(1).f_globals["__name__"])

    def decorate(own: _Class) -> _Class:
        bases = getattr(own, "__mro__", ())
        if nn.Module in bases:
            add("model", name, _ready(_spec_around(own)), [own])
        elif ModelSpec in bases:
            parts = [getattr(own, part, None) for part in ("attention", "feed_forward")]
            add("model", name, _ready(own), [own, _part(own, "network"), *filter(None, parts)])
        elif AnyTaskSpec in bases:
            add("task", name, own, [own, _part(own, "task")])
        elif Optimizer in bases:
            add("optim", name, own, [own])
        else:
            raise InputError(
                f'"{name}" must be a subclass of nn.Module, ModelSpec, TaskSpec or Optimizer.'
            )
        return own

    return decorate


def load(file: str | os.PathLike[str]) -> None:
    """Run a plug-in's file, as `--plugin` does. Importing it has the same effect."""
    plugins.load([file])


def _part(spec: type, attribute: str) -> type:
    if not isinstance(part := getattr(spec, attribute, None), type):
        raise InputError(f"{spec.__name__} must name its class, as in {attribute} = Mine.")
    return part


def _spec_around(module: type) -> type:
    if issubclass(module, Attention):
        return type(module.__name__, (TransformerSpec,), {"attention": module})
    if issubclass(module, FeedForward):
        return type(module.__name__, (TransformerSpec,), {"feed_forward": module})
    return type(module.__name__, (ModelSpec,), {"network": module})


def _ready(spec: Any) -> type:
    """Return a spec whose network is one of lmp's, around the user's module or with its parts."""
    if issubclass(spec, TransformerSpec) and spec.network is Transformer:
        network = variant(spec.attention, spec.feed_forward)
        return type(spec.__name__, (spec,), {"network": network, "format": None})
    if issubclass(_part(spec, "network"), Network):
        return spec

    class Wrapping(spec):
        network = wrap(spec.network)

        def set_defaults(self, draft: Draft) -> None:
            super().set_defaults(draft)
            # A sampled softmax needs the head, which may be inside the module.
            if "train.candidates" in task_spec(draft.task.kind).opt_in:
                draft.train.fill(candidates=0)

    return Wrapping
