"""Attention of your own: a sliding window. The rest of the Transformer stays as it is.

lmp sweep my_texts/ --plugin examples/own_attention.py --name w --vary model.kind=transformer,window
"""

import torch.nn.functional as F
from torch import Tensor

from lmp import plugin


class Settings(plugin.TransformerSettings):
    window: int = 16
    """Each token attends to this many tokens, itself included."""


class SlidingWindow(plugin.Attention):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, span: plugin.Span) -> Tensor:
        mask = span.visible & (span.distances < self.settings.window)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@plugin.register("window")
class Spec(plugin.TransformerSpec):
    attention = SlidingWindow
    settings = Settings
