"""Loading an export with transformers, to see that it computes what we do."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmp import extras
from lmp.config import kinds
from lmp.data import rows
from lmp.errors import RunError
from lmp.interop import hf_encoders, hf_export
from lmp.interop.stored import StoredModel
from lmp.terminal import log

_TEXTS = (
    "It was the best of times, wasn't it? In 1859... (Yes!)",
    "\ttabs\t\n\n\r\n   and   runs of spaces  ",
    "ﬁ Ａ e\u0301 é ΟΔΟΣ İ 🎉 👩\u200d🔬 ᚠᛇᚻ 中文，文本。 Привет, мир",
    "▁ a▁b <0x41>",
)
_CONTROL_TEXT = "<unk> <s> </s> <pad> [MASK]"
_MOST_POSITIONS = 512
# Of the largest logit, since rounding grows with the values.
_TOLERANCE = 1e-4


def check(stored: StoredModel, folder: Path) -> float | None:
    """The largest difference between the two sets of logits; None without transformers."""
    if remedy := extras.missing("transformers"):
        log.info(f"The export was not checked, which needs transformers. {remedy}")
        return None
    return max(_check(model, place) for model, place in hf_export.models_in(stored, folder))


@torch.no_grad()
def _check(stored: StoredModel, folder: Path) -> float:
    import transformers
    from transformers.utils import logging

    is_encoder = stored.settings.task.kind in kinds.ENCODER_TASKS
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # Our model is gone before theirs is loaded, or both would be in memory at once.
    inputs, expected = (_encoder_logits if is_encoder else _causal_logits)(stored, tokenizer)
    name = hf_encoders.stock_class(stored.settings) if is_encoder else "AutoModelForCausalLM"
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        outputs = getattr(transformers, name).from_pretrained(folder)(**inputs)
    finally:
        if bars:
            logging.enable_progress_bar()
    found = torch.cat([value.flatten() for key, value in outputs.items() if "logits" in key])
    difference = float((found - expected.flatten()).abs().max())
    if not difference <= _TOLERANCE * max(1, float(expected.abs().max())):
        raise _mismatch(f"gives logits that differ by {difference:.2g}")
    return difference


def _causal_logits(stored: StoredModel, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
    ours = stored.tokenizer
    for text in (*_TEXTS, _CONTROL_TEXT):
        if theirs.encode(text, verbose=False) != ours.encode_prompt(text):
            raise _mismatch(f"gives other ids for {text!r}")
    length = min(_MOST_POSITIONS, stored.settings.model.context or 1)
    ids = torch.tensor([(ours.encode_prompt("".join(_TEXTS)) * length)[:length]])
    network: Any = stored.build(torch.device("cpu"))
    return {"input_ids": ids}, network.logits(network(ids))


def _encoder_logits(stored: StoredModel, theirs: Any) -> tuple[dict[str, Tensor], Tensor]:
    """All of its heads' logits in a row, in the order in which transformers gives them."""
    ours, task = stored.tokenizer, stored.settings.task
    for pair in pairwise(_TEXTS):
        row = rows.frame(ours, *map(ours.encode, pair))
        packed, encoded = rows.pack([row], len(row.ids)), theirs(*pair, verbose=False)
        if [encoded["input_ids"], encoded["token_type_ids"]] != [
            packed[key][0].tolist() for key in ("inputs", "segments")
        ]:
            raise _mismatch(f"gives other ids for {pair!r}")
    network: Any = stored.build(torch.device("cpu"))
    ids, segments = (
        torch.from_numpy(packed[key][:, : network.positions]) for key in ("inputs", "segments")
    )
    lengths = torch.tensor([ids.shape[1]])
    hidden = network(ids, segments, lengths)
    if task.kind == "bert":
        logits = [network.token_logits(hidden, torch.arange(ids.shape[1])[None])]
        logits += [network.pair_logits(hidden)] if task.pairs != "none" else []
    elif task.kind == "electra":
        logits = [network.detect(ids, segments, lengths)]
    else:
        found = network.logits(hidden, lengths)
        logits = found.unbind(-1) if task.kind == "span" else [found]
    return {"input_ids": ids, "token_type_ids": segments}, torch.cat([x.flatten() for x in logits])


def _mismatch(what: str) -> RunError:
    from transformers import __version__

    return RunError(
        f"From this export transformers {__version__} {what}, so nothing was written. "
        "Upgrade transformers and lmp; if that does not help, please report it."
    )
