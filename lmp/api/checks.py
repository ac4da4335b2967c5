"""Check a model, a task or an optimizer before it is trusted with a real run."""

from collections.abc import Mapping
from typing import Any

from lmp.api.arguments import Data, public, sources
from lmp.config.overrides import flatten, merge, normalise


@public
def check(data: Data = (), *, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """Check that a tiny run overfits, resumes exactly, and is the same in micro-batches and on ddp.

    `settings` says what to check, as in `{"model.kind": "mine"}`. Without `data`, a little of
    Python's source is used. Each check gives its "name", "ok" and "detail". The last one starts two
    processes, so a script must call this under `if __name__ == "__main__":`.
    """
    from lmp.tools import checks

    given = merge({"data.train": sources(data) or None}, flatten(settings or {}))
    return list(checks.run(normalise(given)))
