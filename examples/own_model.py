"""A model of your own: gated convolutions over the last few tokens.

lmp train my_texts/ --plugin examples/own_model.py --model example --set model.kernel_size=5
"""

import torch.nn.functional as F
from torch import Tensor, nn

from lmp import plugin


class Settings(plugin.ModelSettings):
    """lmp chooses `layers`, `width`, `context` and `dropout`, unless they are given."""

    kernel_size: int = 4
    """Each convolution reads this many tokens."""


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width, self.history = settings.width, settings.kernel_size - 1
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv1d(width, width, settings.kernel_size, groups=width)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        # Padding only on the left keeps each position from seeing the tokens after it.
        mixed = self.convolution(F.pad(self.norm(hidden).mT, (self.history, 0))).mT
        return hidden + self.dropout(self.down(F.glu(self.up(mixed))))


class GatedConvolutions(nn.Module):
    """This maps ids to hidden states, so lmp adds the head. It could also return logits."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, settings.width)
        self.blocks = nn.Sequential(*(Block(settings) for _ in range(settings.layers)))
        self.norm = nn.LayerNorm(settings.width)

    def forward(self, ids: Tensor) -> Tensor:  # from [batch, time] to [batch, time, width]
        return self.norm(self.blocks(self.embedding(ids)))


@plugin.register("example")
class Spec(plugin.ModelSpec):
    network, settings = GatedConvolutions, Settings
