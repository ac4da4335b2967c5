"""Loading an export with transformers, to see that it computes what we do."""

from pathlib import Path

import torch

from lmp import extras
from lmp.errors import RunError
from lmp.interop.stored import StoredModel
from lmp.terminal import log

_TEXTS = (
    "It was the best of times, wasn't it? In 1859... (Yes!)",
    "\ttabs\t\n\n\r\n   and   runs of spaces  ",
    "ﬁ Ａ e\u0301 é ΟΔΟΣ İ 🎉 👩\u200d🔬 ᚠᛇᚻ 中文，文本。 Привет, мир",
    "▁ a▁b <unk> <s> </s> <pad> [MASK] <0x41>",
)
_MOST_POSITIONS = 512
# Of the largest logit, since rounding grows with the values.
_TOLERANCE = 1e-4


@torch.no_grad()
def check(stored: StoredModel, folder: Path) -> float | None:
    """The largest difference between the two sets of logits; None without transformers."""
    if remedy := extras.missing("transformers"):
        log.info(f"The export was not checked, which needs transformers. {remedy}")
        return None
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    theirs, ours = AutoTokenizer.from_pretrained(folder), stored.tokenizer
    for text in _TEXTS:
        if theirs.encode(text, verbose=False) != ours.encode_prompt(text):
            raise _mismatch(f"gives other ids for {text!r}")

    length = min(_MOST_POSITIONS, stored.settings.model.context or 1)
    ids = torch.tensor([(ours.encode_prompt("".join(_TEXTS)) * length)[:length]])
    network = stored.build(torch.device("cpu"))
    expected = network.logits(network(ids))
    del network  # or two models would be in memory at once
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        found = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    finally:
        if bars:
            logging.enable_progress_bar()
    difference = float((found - expected).abs().max())
    if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise _mismatch(f"gives logits that differ by {difference:.2g}")
    return difference


def _mismatch(what: str) -> RunError:
    from transformers import __version__

    return RunError(
        f"From this export transformers {__version__} {what}, so nothing was written. "
        "Upgrade transformers and lmp; if that does not help, please report it."
    )
