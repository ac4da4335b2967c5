"""The one training loop."""

import math
import time
from collections.abc import Callable

from lmp import terminal
from lmp.config.schema import chosen
from lmp.errors import Interrupted
from lmp.experiment.checkpoints import Progress
from lmp.experiment.folder import Experiment
from lmp.experiment.records import Records
from lmp.terminal import log
from lmp.training import state
from lmp.training.monitor import Monitor
from lmp.training.signals import stop_requests
from lmp.training.trainer import Trainer


def train(trainer: Trainer, experiment: Experiment, after_step: Callable[[], None]) -> None:
    """Go on from where `trainer` stands until the run is finished or a signal stops it."""
    settings, progress, strategy = trainer.settings.train, trainer.progress, trainer.strategy
    steps, first = chosen(settings.steps), progress.step + 1
    # Only the leader keeps records.
    records = (
        Records(experiment.path, progress.step, progress.record_sizes) if strategy.leads else None
    )
    if records and not progress.record_sizes:
        records.settings(progress.step, trainer.settings)
    began = time.monotonic() - progress.seconds
    monitor = Monitor(trainer)

    def due(every: int | None) -> bool:
        return progress.step % chosen(every) == 0 or progress.step == steps

    with stop_requests() as stop, terminal.progress("Training", steps, progress.step) as report:
        while not progress.finished:
            monitor.note(trainer.update())
            after_step()
            step, signal = progress.step, strategy.largest(stop.signal)
            logging, scoring = due(settings.log_every), due(settings.eval_every)
            saving = due(settings.save_every) or bool(signal)
            if logging or scoring or saving or step == first:
                monitor.settle()
                metrics = monitor.take_metrics() if logging else {}
                if scoring:
                    metrics |= _validate(trainer, records)
                if records and metrics:
                    records.scalars(step, metrics)
                progress.finished = step == steps or _out_of_patience(progress, settings.patience)
                if saving or progress.finished or progress.best_step == step:
                    progress.seconds = time.monotonic() - began
                    progress.record_sizes = records.sizes() if records else {}
                    state.save(trainer, experiment.checkpoints)
                monitor.resume()
            report(step, f"step {step:,}/{steps:,}, {monitor}")
            if signal and not progress.finished:
                raise Interrupted(
                    f"Stopped and saved at step {step:,} of {steps:,}. "
                    f"To go on: {strategy.layout.how_to_resume(experiment.name)}",
                    signal,
                )


def _validate(trainer: Trainer, records: Records | None) -> dict[str, float]:
    progress, scores = trainer.progress, trainer.evaluate()
    if not math.isfinite(loss := scores["loss"]):
        raise state.diverged(progress.step, "the validation loss")
    progress.scores = scores
    progress.stale_evaluations += 1
    if progress.best_loss is None or loss < progress.best_loss:
        progress.best_step, progress.best_loss, progress.stale_evaluations = progress.step, loss, 0
    log.info(f"Step {progress.step:,}: validation loss {loss:.4f}")
    if records and trainer.strategy.holds_whole_model:
        records.text(progress.step, "sample", trainer.sample())
    return {f"valid/{key}": value for key, value in scores.items()}


def _out_of_patience(progress: Progress, patience: int | None) -> bool:
    if patience and progress.stale_evaluations >= patience:
        log.info(f"Stopping early: no better score since step {progress.best_step:,}.")
        return True
    return False
