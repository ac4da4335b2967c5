"""Scoring a task's validation sets, in training and after it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lmp.tasks.base import Sums, Task


def score(
    task: Task,
    evaluate: Callable[[Sequence[Any], Any], Sums],
    written: Mapping[str, Sums],
    each_set: bool,
) -> dict[str, Any]:
    """Of all the sets together, and with `each_set` of each one too if there are several."""
    sums = {
        name: {**evaluate(examples, task.collate), **written.get(name, {})}
        for name, examples in task.validation().items()
    }
    scores = task.scores(sums)
    for name in sums if each_set and len(sums) > 1 else ():
        scores |= {f"{name}/{key}": value for key, value in task.scores({name: sums[name]}).items()}
    return scores
