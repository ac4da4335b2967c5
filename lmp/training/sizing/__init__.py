"""The rules that turn a budget into a model, a batch and rates. They know no clock.

docs/performance.md says what their constants were fitted to, and `benchmarks/sweep.py` tests them.
"""

from lmp.config import kinds
from lmp.config.layers import Layer
from lmp.training.sizing.base import Facts, Rule
from lmp.training.sizing.causal import DecoderRule, RecurrentRule
from lmp.training.sizing.encoders import FineTuningRule, MaskedRule
from lmp.training.sizing.translation import GnmtRule, TranslatorRule

__all__ = ["Facts", "Rule", "rule_for"]

_RULES: dict[str, type[Rule]] = {
    "decoder": DecoderRule,
    "recurrent": RecurrentRule,
    "encoder": MaskedRule,
    "translator": TranslatorRule,
    "gnmt": GnmtRule,
}


def rule_for(layer: Layer, facts: Facts) -> Rule:
    task, model = kinds.named(layer)
    if task in kinds.FINE_TUNING:
        return FineTuningRule(facts)
    return _RULES[kinds.architecture(task, model)](facts)
