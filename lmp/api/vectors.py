"""Turn texts into vectors."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lmp.api.arguments import Place, public
from lmp.api.models import Model, load
from lmp.errors import InputError
from lmp.terminal import log

_AT_ONCE = 4096


def in_blocks(model: Model | Place, texts: Iterable[str], role: str | None) -> Iterator[Any]:
    """Yield the vectors of a few thousand texts at a time."""
    from lmp.tasks.embed import KIND
    from lmp.tasks.embed.task import EmbedTask

    if role not in (None, "query", "document"):
        raise InputError(f'The role of a text is "query" or "document", not "{role}".')
    model = (model if isinstance(model, Model) else load(model))._as_task(KIND)
    task = EmbedTask(model._stored.settings, model._stored.tokenizer, None, model._network)
    remaining, cut = iter(texts), 0
    while block := [*islice(remaining, _AT_ONCE)]:
        if others := [text for text in block if not isinstance(text, str)]:
            raise InputError(f"Only texts have vectors, and {others[0]!r:.40} is none.")
        vectors, more = task.embed(block, role)
        cut += more
        yield vectors
    if cut:
        log.info(f"{cut:,} texts exceed {task.context} tokens, so only their start is read.")


@public
def embed(model: Model | Place, texts: Any, *, role: str | None = None) -> Any:
    """Return an array with a vector for each of `texts`, which may be any iterable of strings.

    The `role`, "query" or "document", chooses the prompt of a model that has such.
    """
    import numpy as np

    model = model if isinstance(model, Model) else load(model)
    empty = np.zeros((0, model._stored.settings.model.width), np.float32)
    blocks = in_blocks(model, [texts] if isinstance(texts, str) else texts, role)
    return np.concatenate([empty, *blocks])
