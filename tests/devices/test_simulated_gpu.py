"""`--time` against a simulated H100, whose clock moves only by the work that it is given."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

from lmp.config.catalog import draft
from lmp.distributed.layout import Layout
from lmp.distributed.strategy import Strategy
from lmp.hardware import devices
from lmp.planning import Request, speed, time_budget
from lmp.planning.autoconfig import resolve, scored_tokens
from lmp.planning.memory import stored_values
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import model_spec, outline, sizing_for
from lmp.training import checkpoint

TEN_GB = DataStats(2_500_000_000, 1_000_000, 32768)


class H100:
    """It computes 420 × w / (w + 200) TFLOP/s at width w, and half of that without compiling."""

    def __init__(self, monkeypatch, gpus):
        self.now, self.gpus, self.compiled, self.products = 0.0, gpus, [], 0
        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now)
        for module in (devices, speed, time_budget):
            monkeypatch.setattr(module, "time", clock)
        for name, value in {"is_present": True, "can_compile": True, "memory": 80e9}.items():
            monkeypatch.setattr(devices, name, lambda _, value=value: value)
        monkeypatch.setattr(devices, "synchronize", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(checkpoint, "initialise", lambda *arguments: None)
        ones = torch.ones
        on_gpu = lambda *size, device=None, **options: (self, self) if device else ones(*size)  # noqa: E731
        monkeypatch.setattr(torch, "ones", on_gpu)

    def __matmul__(self, other):
        self.now += 2 * 4096**3 / 700e12 if self.products else 0.15
        self.products += 1

    def step_seconds(self, settings, stats):
        model, train = settings.model, settings.train
        rate = 420e12 * model.width / (model.width + 200) / (1 if train.compile else 2)
        sequences = train.batch_size / self.gpus
        flops = sequences * model.context * outline(settings, stats.vocab_size).flops_per_token()
        return max(
            flops / rate, 4e-4 * model.layers * math.ceil(sequences / train.micro_batch_size)
        )

    def trainer(self, settings, stats):
        seconds, model, train = self.step_seconds(settings, stats), settings.model, settings.train
        graph = model.model_dump(), train.micro_batch_size, train.candidates

        def update():
            if train.compile and graph not in self.compiled:
                self.compiled.append(graph)
                self.now += 45
            self.now += seconds

        return SimpleNamespace(settings=settings, update=update, loader=SimpleNamespace(close=int))

    def train(self, seconds, stats, given=None):
        """Plan a run that keeps its steps, as a sweep's does, and move the clock to its end."""
        given, strategy = draft(given or {}), Strategy()
        strategy.layout, strategy.device = Layout("ddp", self.gpus, self.gpus), None
        budget = time_budget.TimeBudget(
            given, seconds, Request("", {}, 0.0, is_for_sweep=True), strategy
        )
        filled = budget.fill(given, stats, 0, lambda settings: self.trainer(settings, stats))
        settings = resolve(filled, stats, strategy.layout)
        train, step = settings.train, self.step_seconds(settings, stats)
        self.trainer(settings, stats).update()
        scoring = (
            scored_tokens(settings, stats) / (train.batch_size * settings.model.context) * step
        )
        saving = 4 * stored_values(settings, stats.vocab_size) / 5e9
        self.now += (train.steps - 1) * step + train.steps // train.save_every * saving
        self.now += train.steps // train.eval_every * (scoring + saving + 0.3)
        return settings


def intended_size(seconds, stats, gpus):
    """The rule's model for the most tokens that this model gets through in the time."""
    for power in range(400, 100, -1):
        sized = copy.deepcopy(draft({}))
        sizing_for(sized, stats).fill_model(tokens := 2 ** (power / 10))
        sized.model.fill(dropout=0.0)
        rate = gpus * 420e12 * sized.model.width / (sized.model.width + 200)
        if tokens * outline(sized, stats.vocab_size).flops_per_token() <= rate * seconds:
            return sized.model.layers, sized.model.width
    raise AssertionError


@pytest.mark.parametrize(("seconds", "gpus"), [(600, 1), (3600, 1), (8 * 3600, 1), (600, 8)])
def test_the_size_is_the_rules_and_the_run_ends_on_time(monkeypatch, seconds, gpus):
    gpu = H100(monkeypatch, gpus)
    settings = gpu.train(seconds, TEN_GB)
    ladder, model = [*model_spec(settings).ladder], settings.model
    wanted = intended_size(seconds, TEN_GB, gpus)
    assert abs(ladder.index((model.layers, model.width)) - ladder.index(wanted)) <= 1
    assert gpu.now == pytest.approx(seconds, rel=0.1)
    assert len(gpu.compiled) == 1


def test_the_first_product_does_not_count(monkeypatch):
    H100(monkeypatch, 1)
    assert devices.matmul_rate(torch.device("cuda"), "bf16", 4096, 0.1) == pytest.approx(700e12)


def test_a_small_text_ends_the_run_early(monkeypatch):
    gpu, stats = H100(monkeypatch, 1), DataStats(25_000_000, 100_000, 32768)
    settings = gpu.train(8 * 3600, stats)
    tokens = settings.train.steps * settings.train.batch_size * settings.model.context
    assert tokens / stats.train_tokens == pytest.approx(100, rel=0.01)
    assert gpu.now < 4 * 3600


def test_many_gpus_get_a_batch_that_fills_them(monkeypatch):
    settings = H100(monkeypatch, 8).train(120, DataStats(5_000_000, 100_000, 8192))
    assert settings.train.batch_size * settings.model.context >= 8 * 2**14
