"""Measuring a run as it goes: its speed, its losses, and that they stay finite."""

import time

import torch

from lmp.terminal import human
from lmp.training.state import diverged
from lmp.training.trainer import Trainer, Update


class Monitor:
    """Values wait on the device until something is due, so that most steps never stall it."""

    def __init__(self, trainer: Trainer) -> None:
        self._flops_per_token = trainer.backbone.flops_per_token()
        self._waiting: list[Update] = []
        self._tokens, self._seconds = 0, 0.0
        self._latest: dict[str, float] = {}
        self._speed = 0.0
        self.resume()

    def resume(self) -> None:
        """Start the clock again after work that is not training."""
        self._since = time.perf_counter()

    def note(self, update: Update) -> None:
        self._waiting.append(update)
        if update.grad_norm.is_cpu:  # nothing to wait for, and kept tensors fragment the heap
            self.settle()
            self.resume()

    def settle(self) -> None:
        """Wait for the noted updates, stop the clock, and raise if any of them diverged."""
        if not self._waiting:
            return
        values = [value for u in self._waiting for value in (u.loss, u.grad_norm)]
        pairs = torch.stack(values).view(-1, 2).cpu()
        self._seconds += time.perf_counter() - self._since
        self._tokens += sum(update.tokens for update in self._waiting)
        self._speed = self._tokens / self._seconds
        for index, kind in (~pairs.isfinite()).nonzero().tolist():
            raise diverged(self._waiting[index].step, ("the loss", "the gradient")[kind])
        last, (loss, grad_norm) = self._waiting[-1], pairs[-1].tolist()
        terms = {term: float(value) for term, value in last.losses.items()}
        self._latest = {
            **terms,
            **last.measures,
            "loss": loss,
            "lr": last.lr,
            "grad_norm": grad_norm,
        }
        self._waiting.clear()

    def take_metrics(self) -> dict[str, float]:
        """The last settled step's values, and the speed since this was last called."""
        self._tokens, self._seconds = 0, 0.0
        speeds = {
            "tokens_per_second": self._speed,
            "flops_per_second": self._speed * self._flops_per_token,
        }
        return {f"train/{key}": value for key, value in (self._latest | speeds).items()}

    def __str__(self) -> str:
        return f"loss {self._latest['loss']:.3f}, {human(self._speed)} tokens/s"
