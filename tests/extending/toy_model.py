"""A whole model in one file, made of ordinary torch layers, with buffers and a loss term."""

import torch
from torch import nn

from lmp.models.base import LanguageModel
from lmp.models.spec import ModelSpec
from lmp.settings import AtLeastZero, ModelSettings


class MixerSettings(ModelSettings):
    penalty: AtLeastZero = 0.01
    """The mean square of the last hidden state is added to the loss with this weight."""
    drift: AtLeastZero = 0.0
    """Each block subtracts this multiple of the running mean of its inputs."""


class Block(nn.Module):
    """Each token is mixed with the mean of those up to it."""

    def __init__(self, width, drift):
        super().__init__()
        self.drift, self.norm = drift, nn.LayerNorm(width)
        self.mix = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("counts", torch.arange(1.0, 999)[:, None], persistent=False)

    def forward(self, hidden):
        x = self.norm(hidden) - self.drift * self.running_mean
        if self.training:
            self.running_mean = self.running_mean.lerp(hidden.detach().mean((0, 1)), 0.1)
            self.calls += 1
        return hidden + self.mix(torch.cat((x, x.cumsum(1) / self.counts[: x.shape[1]]), -1))


class Mixer(LanguageModel):
    def __init__(self, settings, vocab_size):
        super().__init__(settings, vocab_size)
        model = settings.model
        self.loss_weights = {"penalty": model.penalty}
        self.embedding = nn.Embedding(vocab_size, model.width)
        self.blocks = nn.ModuleList(Block(model.width, model.drift) for _ in range(model.layers))
        self.norm = nn.LayerNorm(model.width)
        self.head = nn.Linear(model.width, vocab_size, bias=False)

    def embed(self, ids):
        return self.embedding(ids)

    def finish(self, hidden):
        return self.norm(hidden)

    def extra_losses(self, hidden):
        return {"penalty": hidden.square().mean(-1)}


class MixerSpec(ModelSpec):
    settings, network = MixerSettings, Mixer
