"""Choose between training all of a parent's weights, and LoRA on 16-bit or 4-bit frozen ones."""

import copy
from collections.abc import Iterator

from lmp import extras
from lmp.distributed.layout import Layout
from lmp.errors import InputError
from lmp.experiment.stored import StoredModel
from lmp.hardware import devices
from lmp.models.lora import adaptable
from lmp.planning.autoconfig import resolve
from lmp.planning.memory import TooLarge
from lmp.settings import Draft, Overrides
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import model_spec, outline, task_spec
from lmp.terminal import human, log

_RANK = 16
# A smaller model has too little to keep, and adapters of the usual rank are much of its size.
_FEWEST_PARAMETERS = 5e7
# Adapters learn as much from each token as all the weights do until they are full, which takes at
# least this many tokens for each of the model's parameters (Schulman et al., 2025).
_FILLING_TOKENS = 0.1


def chosen(
    draft: Draft, given: Overrides, parent: StoredModel | None, stats: DataStats, layout: Layout
) -> Draft:
    """Return the first way to train that fits in memory. `given` has the user's own settings."""
    if parent is None or draft.train.branch_from:
        if draft.lora.rank and parent is None:
            raise InputError("lora.rank needs a model to adapt. Give --init-from, or leave it out.")
        return draft
    ways = [*_ways(draft, given, parent, stats, layout)]
    way = next((way for way in ways[:-1] if _fits(way, stats, layout)), ways[-1])
    if way.lora.rank:
        model = outline(way, stats.vocab_size)
        trained, whole = model.parameter_count(only_trained=True), model.frozen_bytes()
        why = ""
        if draft.lora.rank is None:
            why = " It learns more in the time." if ways[0].lora.rank else " All would not fit."
            why = " Turned off, it gives the reference." if _has_reference(draft) else why
            why += " To train all the weights, --set lora.rank=0." * bool(ways[0].lora.rank)
        log.info(
            f"LoRA of rank {way.lora.rank} trains {human(trained)} parameters, beside "
            f"{human(whole, 'B')} of frozen ones in {way.lora.base_bits} bits.{why}"
        )
    return way


def _ways(
    draft: Draft, given: Overrides, parent: StoredModel, stats: DataStats, layout: Layout
) -> Iterator[Draft]:
    lora = draft.lora
    is_possible = model_spec(draft).takes_adapters and not draft.train.keep_optimizer
    if is_possible and lora.rank is None and not lora.base_bits:
        is_possible = bool(adaptable(outline(draft, stats.vocab_size)))
    if lora.rank == 0 or (lora.rank is None and not is_possible):
        yield draft
        return
    if not model_spec(draft).takes_adapters:
        raise InputError(f"--model {draft.model.kind} cannot take adapters. Leave out lora.rank.")
    is_asked_for = lora.rank or lora.alpha or lora.base_bits or _has_reference(draft)
    if not (is_asked_for or _learns_more(draft, given, stats, layout)):
        yield draft
    usable = [16] if extras.missing("bitsandbytes") else [16, 4]
    for bits in [lora.base_bits] if lora.base_bits else usable:
        for recompute in [draft.train.recompute] if "train.recompute" in given else [False, True]:
            way = _with_adapters(draft, given, parent, bits)
            way.train.recompute = recompute
            yield way


def _has_reference(draft: Draft) -> bool:
    return task_spec(draft.task.kind).has_reference


def _learns_more(draft: Draft, given: Overrides, stats: DataStats, layout: Layout) -> bool:
    """Say whether LoRA's cheaper steps win. The user's own rates are meant for all the weights."""
    if any(key.startswith("optim.") for key in given):
        return False
    if task_spec(draft.task.kind).architecture != "decoder":
        return False
    parameters = outline(draft, stats.vocab_size).parameter_count()
    is_slow = not layout.gpu and devices.choose_device(draft.train.device) == "cpu"
    tokens = draft.train.tokens or stats.train_tokens
    return parameters >= _FEWEST_PARAMETERS and (is_slow or tokens < _FILLING_TOKENS * parameters)


def _with_adapters(draft: Draft, given: Overrides, parent: StoredModel, bits: int) -> Draft:
    result = copy.deepcopy(draft)
    lora = result.lora
    lora.fill(rank=_RANK, base_bits=bits)
    lora.fill(alpha=2.0 * lora.rank)
    before = parent.settings.lora
    shape = lora.rank, lora.alpha, lora.base_bits
    if shape == (before.rank, before.alpha, before.base_bits) and not _has_reference(draft):
        lora.base, lora.rounded = before.base, before.rounded
    else:
        lora.base, lora.rounded = parent.source, lora.base_bits == 4 or not parent.is_bf16
    if not draft.train.keep_optimizer:
        # What was chosen for all the weights gives way to the sizing rule's rates for adapters.
        usual = {"kind": "adamw", "sparse_tables": False, "lr": None}
        usual |= dict.fromkeys(("embedding_lr_scale", "head_lr_scale", "vector_lr_scale"))
        for name, value in usual.items():
            setattr(result.optim, name, given.get(f"optim.{name}", value))
    if "train.candidates" not in given and result.train.candidates:
        result.train.candidates = 0
    return result


def _fits(draft: Draft, stats: DataStats, layout: Layout) -> bool:
    try:
        resolve(draft, stats, layout)
    except TooLarge:
        return False
    return True
