"""Choose the default learning rates, from the weights that a run starts with.

Random weights take `from_scratch`, an earlier run's `continued`, and a published model's
`for_published`. An encoder with a new head takes `for_fine_tuning`, and LoRA `for_adapters`.
"""

import math
from typing import NamedTuple

from lmp.models.spec import ModelSpec
from lmp.settings import Draft, OptimSettings

# Trained weights would not survive the learning rate that suits random ones.
_CONTINUED_SHARE = 0.25
_ROLES = ("embedding", "head", "vector")


class Rates(NamedTuple):
    """Beside Muon, which trains the matrices, the other three are Adam's."""

    matrix: float
    embedding: float
    head: float
    vector: float

    def settings(self) -> dict[str, float]:
        """Return the settings of the table `optim`, which give the others as multiples."""
        scales = {f"{role}_lr_scale": getattr(self, role) / self.matrix for role in _ROLES}
        return {name: rounded(value) for name, value in {"lr": self.matrix, **scales}.items()}


def from_scratch(draft: Draft, model: ModelSpec, epochs: float) -> Rates:
    width = draft.model.width
    if draft.optim.kind != "muon":
        rate = 0.3 if draft.optim.kind == "sgd" else min(3e-3, 0.5 / width)
        return Rates(rate, rate, rate, rate)
    if its_own := model.muon_rates(width):
        rates = Rates(*its_own)
    else:
        narrowness = math.sqrt(min(1, 256 / width))
        matrix = 0.03 if width <= 128 else 0.02
        rates = Rates(matrix, 0.2 * narrowness, 0.008 * narrowness, 0.008 * narrowness)
    if draft.optim.sparse_tables:
        embedding, head = (0.04, 0.01) if epochs > 1.5 else (0.02, 0.02)
        return rates._replace(embedding=embedding, head=head * math.sqrt(min(1, 64 / width)))
    return rates


def continued(earlier: OptimSettings) -> dict[str, float]:
    """Return the settings for weights that the same optimizer has trained."""
    scales = {f"{role}_lr_scale": getattr(earlier, f"{role}_lr_scale") for role in _ROLES}
    return {"lr": _CONTINUED_SHARE * earlier.lr, **scales}


def for_published(optimizer: str, width: int) -> Rates:
    """Return gentle rates for trained weights, whose own rates are unknown or another rule's."""
    adam = min(3e-4, 0.06 / width)  # This is 1.5e-5 at a width of 4,096, which is usual there.
    matrix = adam * {"muon": 5, "sgd": 20}.get(optimizer, 1)
    rest = adam if optimizer == "muon" else matrix
    return Rates(matrix, rest, rest, rest)


def for_adapters(draft: Draft, share: float) -> Rates:
    """Adapters start at zero, so they take a high rate, and a higher one the shorter the run is."""
    shortness = min(1, 50 / draft.train.steps) ** 0.25
    rate = 2e-3 * share * shortness * min(1.5, math.sqrt(576 / draft.model.width))
    rate *= 20 if draft.optim.kind == "sgd" else 1
    return Rates(rate, rate, rate, rate)


def share_for_repeats(times: float) -> float:
    """Adapters learn a repeated text by heart. Past three times, more move them no further."""
    return 1 / (times * min(times, 3)) if times > 1 else 1


def for_fine_tuning(draft: Draft) -> Rates:
    """These suit random weights too, since pretraining's are too high for a small labelled set."""
    # The narrower a model is, the larger its weights are, and the more it has left to learn.
    narrowness = 768 / draft.model.width
    wanted = min(1e-3, 5e-5 * narrowness**1.5)
    # At a higher learning rate, pretrained layers can collapse to one answer for every text.
    capped = min(3e-4, wanted) if draft.train.init_from else wanted
    over_adam = 100 if draft.optim.kind == "sgd" else 1
    return Rates(
        matrix=capped * (10 if draft.optim.kind == "muon" else over_adam),
        # A small model learns much of its task in the embeddings, whose rows are seldom used.
        embedding=wanted * over_adam * min(10, max(1, narrowness)),
        # A short run would end before the new head had moved.
        head=wanted * over_adam * 10,
        vector=capped * over_adam,
    )


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
