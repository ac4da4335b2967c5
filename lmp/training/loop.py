"""The one training loop."""

import math
import time
from collections.abc import Callable

from lmp import terminal
from lmp.config import kinds
from lmp.config.schema import Settings, chosen
from lmp.errors import Interrupted
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.experiment.metrics import MetricsLogger
from lmp.terminal import log
from lmp.training import state
from lmp.training.mlperf import Events
from lmp.training.monitor import Monitor
from lmp.training.report import target_reached
from lmp.training.signals import stop_requests
from lmp.training.trainer import Trainer


def train(
    trainer: Trainer, experiment: Experiment, events: Events, after_step: Callable[[], None]
) -> None:
    """Go on from where `trainer` stands until the run is finished or a signal stops it."""
    settings, progress, strategy = trainer.settings.train, trainer.progress, trainer.strategy
    steps, first = chosen(settings.steps), progress.step + 1
    # Only the leader keeps records.
    records = (
        MetricsLogger(experiment.path, progress.step, progress.record_sizes)
        if strategy.is_main
        else None
    )
    if records and not progress.record_sizes:
        records.settings(progress.step, trainer.settings)
        events.start()
    began = time.monotonic() - progress.seconds
    monitor = Monitor(trainer)

    def due(every: int | None) -> bool:
        return progress.step % chosen(every) == 0 or progress.step == steps

    with stop_requests() as stop, terminal.progress("Training", steps, progress.step) as report:
        while not progress.finished:
            monitor.note(trainer.update())
            after_step()
            events.stepped()
            step, signal = progress.step, strategy.all_reduce_max(stop.signal)
            logging, scoring = due(settings.log_every), due(settings.eval_every)
            saving = due(settings.save_every) or bool(signal)
            if pausing := logging or scoring or saving or step == first:
                monitor.settle()
                metrics = monitor.take_metrics() if logging else {}
                if scoring:
                    metrics |= _validate(trainer, records, events)
                if records and metrics:
                    records.scalars(step, metrics)
                progress.finished = _stops_early(trainer.settings, progress) or step == steps
            events.go_on(scoring, success=target_reached(trainer.settings, progress) is not False)
            if saving or progress.finished or progress.best_step == step:
                progress.seconds = time.monotonic() - began
                progress.record_sizes = records.sizes() if records else {}
                state.save(trainer, experiment.checkpoints)
            if pausing:
                monitor.resume()
            report(step, f"step {step:,}/{steps:,}, {monitor}")
            if signal and not progress.finished:
                raise Interrupted(
                    f"Stopped and saved at step {step:,} of {steps:,}. "
                    f"To go on: {strategy.layout.how_to_resume(experiment.name)}",
                    signal,
                )


def _validate(trainer: Trainer, records: MetricsLogger | None, events: Events) -> dict[str, float]:
    events.scoring()
    progress, scores = trainer.progress, trainer.evaluate()
    if not math.isfinite(loss := scores["loss"]):
        raise state.diverged(progress.step, "the validation loss")
    name = chosen(trainer.settings.train.best_by)
    progress.scores, score = scores, scores[name]
    progress.stale_evaluations += 1
    # The loss settles ties, such as a BLEU that is still 0.
    if progress.best_score is None or (
        (kinds.shortfall(name, score, progress.best_score), loss) < (0, progress.best_loss)
    ):
        progress.best_step, progress.best_loss, progress.best_score = progress.step, loss, score
        progress.stale_evaluations = 0
    events.scored(score)
    other = "" if name == "loss" else f", {name} {score:.4f}"
    log.info(f"Step {progress.step:,}: validation loss {loss:.4f}{other}")
    if records and (sample := trainer.sample()) is not None:
        records.text(progress.step, "sample", sample)
    if trainer.average:
        scores = scores | {f"average/{k}": v for k, v in trainer.evaluate_average().items()}
        progress.scores = scores
    return {f"valid/{key}": value for key, value in scores.items()}


def _stops_early(settings: Settings, progress: TrainState) -> bool:
    if target_reached(settings, progress):
        log.info(f"The target of {settings.train.target:g} is reached.")
        return True
    if settings.train.patience and progress.stale_evaluations >= settings.train.patience:
        log.info(f"Stopping early: no better score since step {progress.best_step:,}.")
        return True
    return False
