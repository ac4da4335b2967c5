"""Estimate what a run costs in FLOPs, time, memory and disk."""

import math

from lmp.distributed.layout import Layout
from lmp.experiment.scores import curve_is_final
from lmp.planning import memory
from lmp.planning.autoconfig import save_seconds, scored_tokens, scoring_cost
from lmp.settings import Settings
from lmp.tasks.sizing import DataStats
from lmp.tasks.spec import outline, sizing_for
from lmp.training.checkpoint import saves_in_background

NOTHING = dict.fromkeys(("flops", "seconds_left", "peak_memory_bytes", "disk_bytes"), 0)
COMPILE_SECONDS = 45
# Python takes about this long to start before the clock does, and to exit.
_PROCESS_SECONDS = 0.6
# Python and torch take about this much memory before any tensor, and so does CUDA's context.
_PROCESS_BYTES = 350_000_000
_COPIED_BYTES_PER_SECOND = 3e9
_FINAL_SCORING_SHARE, _TIMED_SCORING_SHARE = 0.05, 0.01


def estimate(
    settings: Settings, stats: DataStats, layout: Layout, step_seconds: float, done: int
) -> dict[str, float]:
    """Return the cost of the steps after `done`. Memory is per process."""
    train, vocab_size = settings.train, stats.vocab_size
    shape, steps = sizing_for(settings, stats).batch_shape(), train.steps - done
    pauses = pause_seconds(settings, stats, layout, step_seconds) * steps / train.steps
    # Beside the newest checkpoints there are the best, the decay's start, and one being written.
    saves = train.steps // train.save_every + train.steps // train.eval_every + 2
    size = 4 * memory.stored_values(settings, vocab_size)
    copy = size * (train.device == "cpu" and saves_in_background(size, settings, layout))
    tensors = memory.peak_bytes(settings, vocab_size, layout, shape) + copy
    tokens = (stats.train_tokens + stats.valid_tokens) * (2 if vocab_size <= 2**16 else 4)
    model = outline(settings, vocab_size)
    return {
        "flops": steps * shape.tokens * model.flops_per_token(),
        "seconds_left": steps * step_seconds + pauses + COMPILE_SECONDS * (train.compile is True),
        "peak_memory_bytes": _PROCESS_BYTES + tensors,
        "disk_bytes": min(train.keep + 3, saves) * size + model.frozen_bytes() + tokens,
    }


def pause_seconds(
    settings: Settings, stats: DataStats, layout: Layout, step_seconds: float
) -> float:
    """Estimate the seconds of a run that are not spent on training steps."""
    train = settings.train
    scoring, saving = validation_seconds(settings, stats, layout, step_seconds)
    # After a validation come a sample and a checkpoint, which take about equally long.
    validations = math.ceil(train.steps / train.eval_every) * (scoring + 2 * saving)
    validations += train.eval_at_start * scoring + train.steps // train.save_every * saving
    return validations + closing_seconds(settings, stats, layout, step_seconds)


def validation_seconds(
    settings: Settings, stats: DataStats, layout: Layout, step_seconds: float
) -> tuple[float, float]:
    """Estimate how long one validation takes, and how long a checkpoint holds training up."""
    size = 4 * memory.stored_values(settings, stats.vocab_size)
    copied = saves_in_background(size, settings, layout)
    saving = size / _COPIED_BYTES_PER_SECOND if copied else save_seconds(settings, stats)
    token_seconds = step_seconds / sizing_for(settings, stats).batch_shape().tokens
    return scored_tokens(settings, stats) * scoring_cost(settings, stats) * token_seconds, saving


def closing_seconds(
    settings: Settings,
    stats: DataStats,
    layout: Layout,
    step_seconds: float,
    is_timed: bool = False,
) -> float:
    """Estimate the time from the last validation to the end of the process."""
    token_seconds = step_seconds / sizing_for(settings, stats).batch_shape().tokens
    scoring = final_scoring_tokens(settings, stats, layout, is_timed) * token_seconds
    return _PROCESS_SECONDS + scoring + save_seconds(settings, stats)


def final_scoring_tokens(
    settings: Settings, stats: DataStats, layout: Layout, is_timed: bool = False
) -> float:
    """Return what the run spends at its end on the whole validation text, in training tokens.

    That is 0 if training has scored it all, or if the run is too short to afford it.
    """
    train, parameters = settings.train, outline(settings, stats.vocab_size).parameter_count()
    if curve_is_final(train.eval_tokens, train.precision, parameters) or layout.shards > 1:
        return 0
    # One process scores, in fp32.
    slowdown = layout.processes * (1 if train.precision == "fp32" else 2)
    tokens = stats.valid_tokens * scoring_cost(settings, stats) * slowdown
    trained = train.steps * sizing_for(settings, stats).batch_shape().tokens
    share = _TIMED_SCORING_SHARE if is_timed else _FINAL_SCORING_SHARE
    return tokens if tokens <= share * trained else 0
