"""Which settings may change once a run has started, and how to show those that may not."""

import json
from collections.abc import Container

from lmp.config.layers import Layer

# These decide when things are written, never what is computed.
BOOKKEEPING = {"train.log_every", "train.save_every", "train.keep"}
# These leave the batches alone but change rounding, so the run is no longer bit-exact.
EXECUTION = {
    "train.device",
    "train.precision",
    "train.compile",
    "train.kernels",
    "train.recompute",
    "train.micro_batch_size",
}
# These may name another place, as long as the same text is found there.
LOCATIONS = {"data.train", "data.valid"}


def fixed(settings: Layer) -> Layer:
    """The settings that define a run."""
    free = BOOKKEEPING | EXECUTION | LOCATIONS
    if not settings["train.patience"] and settings["train.target"] is None:
        free |= {"train.eval_every"}
    return {key: value for key, value in settings.items() if key not in free}


def differences(old: Layer, new: Layer, keys: Container[str] | None = None) -> list[str]:
    """A line for each of `keys` (default: all) that `new` gives another value than `old`."""
    return [
        f"  {key}: {_show(old.get(key))} -> {_show(value)}"
        for key, value in new.items()
        if (keys is None or key in keys) and value != old.get(key)
    ]


def _show(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
