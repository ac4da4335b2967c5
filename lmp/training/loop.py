"""Run the training loop: update, then log, validate and save whenever those are due."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from types import FrameType

from lmp import terminal
from lmp.errors import Interrupted
from lmp.experiment.checkpoints import TrainState
from lmp.experiment.folder import Experiment
from lmp.experiment.metrics import MetricsLogger
from lmp.hardware import host
from lmp.hardware.contention import CoreSharing
from lmp.settings import Settings
from lmp.tasks.spec import best_metric
from lmp.terminal import log
from lmp.training import checkpoint
from lmp.training.deadline import Deadline
from lmp.training.listeners import Listener
from lmp.training.monitor import Monitor
from lmp.training.optim import decay_start
from lmp.training.trainer import Trainer


def train(
    trainer: Trainer,
    experiment: Experiment,
    listeners: Sequence[Listener],
    deadline: Deadline | None = None,
) -> None:
    """Train from the trainer's current step until the run is finished, or is asked to stop."""
    settings, state, strategy = trainer.settings.train, trainer.state, trainer.strategy
    first, shown_steps = state.step + 1, settings.steps
    # Only the main process logs metrics, and has listeners.
    logger = MetricsLogger(experiment.path, state) if strategy.is_main else None
    if logger and not state.record_sizes:
        logger.settings(state.step, trainer.settings)
        for listener in listeners:
            listener.started()
    began = time.monotonic() - state.seconds
    monitor = Monitor(trainer)
    branch_point = decay_start(trainer.settings)
    waits_for_saves = any(listener.reads_checkpoints for listener in listeners)

    def due(every: int) -> bool:
        return state.step % every == 0 or state.step == settings.steps

    def record(metrics: dict[str, float]) -> None:
        if logger and metrics:
            logger.scalars(state.step, metrics)
            for listener in listeners:
                listener.logged(state.step, metrics)

    def is_asked_to_stop() -> bool:
        return bool(strategy.all_reduce_max(sum(listener.wants_stop for listener in listeners)))

    stop = StopRequest()
    # This comes before the progress bar, whose time left would count it as part of the first step.
    if settings.eval_at_start and not state.step:
        with host.signals_handled_by(stop):
            _announce(trainer, scores := _evaluate(trainer))
        record({f"valid/{key}": value for key, value in scores.items()})
        monitor.resume()
    with (
        host.signals_handled_by(stop),
        terminal.progress("Training", shown_steps, state.step) as report,
        closing(trainer.loader),
        CoreSharing(),
        closing(checkpoint.Saver(trainer, experiment.checkpoints)) as saver,
    ):
        while not state.finished:
            monitor.note(trainer.update())
            for listener in listeners:
                listener.updated()
            saver.check()

            step, signal = state.step, strategy.all_reduce_max(stop.signal)
            logging, scoring = due(settings.log_every), due(settings.eval_every)
            saving = due(settings.save_every) or step == branch_point or bool(signal)
            if pausing := logging or scoring or saving or step == first:
                monitor.settle()
            if deadline:
                deadline.note_step()
            if pausing:
                metrics = monitor.take_metrics() if logging else {}
                record(metrics | (_validate(trainer, logger, listeners) if scoring else {}))
                state.finished = _stops_early(trainer.settings, state) or step == settings.steps
            for listener in listeners:
                listener.step_ended()

            stopping = pausing and is_asked_to_stop()
            if saving or stopping or state.finished or state.best_step == step:
                state.seconds = time.monotonic() - began
                state.seconds_left = deadline.seconds_left if deadline else None
                state.record_sizes = logger.sizes() if logger else {}
                saver.save(wait=state.finished or bool(signal) or waits_for_saves)
                for listener in listeners:
                    listener.saved(step)
                stopping = is_asked_to_stop()
            if pausing:
                monitor.resume()

            if deadline and not (state.finished or signal):
                if scoring:
                    deadline.note_validation()
                if deadline.plan_again():
                    branch_point = decay_start(trainer.settings)

            steps = settings.steps
            report(step * shown_steps // steps, f"step {step:,}/{steps:,}, {monitor}")
            if signal and not state.finished:
                raise Interrupted(
                    f"Stopped and saved at step {step:,} of {steps:,}. "
                    f"To go on: {strategy.layout.how_to_resume(experiment.name)}",
                    signal,
                )
            if stopping and not state.finished:
                log.info(f"A callback stopped the run, which is saved at step {step:,}.")
                return


def _validate(
    trainer: Trainer, logger: MetricsLogger | None, listeners: Sequence[Listener]
) -> dict[str, float]:
    for listener in listeners:
        listener.scoring()
    state, scores = trainer.state, _evaluate(trainer)
    if not math.isfinite(loss := scores["loss"]):
        raise checkpoint.diverged(state.step, "the validation loss")
    name = trainer.settings.train.best_by
    state.scores, score = scores, scores[name]
    state.stale_evaluations += 1
    # The loss breaks ties, such as a BLEU that is still 0.
    best, shortfall = state.best_score, best_metric(trainer.settings).shortfall
    if best is None or (shortfall(score, best), loss) < (0, state.best_loss):
        state.best_step, state.best_loss, state.best_score = state.step, loss, score
        state.stale_evaluations = 0
    _announce(trainer, scores)
    if logger and (sample := trainer.sample()) is not None:
        logger.text(state.step, "sample", sample)
    if trainer.average:
        scores = scores | {f"average/{k}": v for k, v in trainer.evaluate_average().items()}
        state.scores = scores
    return {f"valid/{key}": value for key, value in scores.items()}


def _evaluate(trainer: Trainer) -> dict[str, float]:
    """Return the validation scores, with a mark if they may cover only a sample of the text."""
    return trainer.evaluate() | ({"sampled": 1} if trainer.settings.train.eval_tokens else {})


def _announce(trainer: Trainer, scores: dict[str, float]) -> None:
    name = trainer.settings.train.best_by
    other = "" if name == "loss" else f", {name} {scores[name]:.4f}"
    sets = [f"{key[:-5]} {value:.4f}" for key, value in scores.items() if key.endswith("/loss")]
    each = f" ({', '.join(sets)})" if sets else ""
    sample = ", on a sample" if "sampled" in scores else ""
    step, loss = trainer.state.step, scores["loss"]
    log.info(f"Step {step:,}: validation loss {loss:.4f}{each}{other}{sample}")


def target_reached(settings: Settings, state: TrainState) -> bool | None:
    """Return whether the best score meets `train.target`, or None if there is no target."""
    metric, target, best = best_metric(settings), settings.train.target, state.best_score
    return None if target is None else best is not None and metric.shortfall(best, target) <= 0


def _stops_early(settings: Settings, state: TrainState) -> bool:
    if target_reached(settings, state):
        log.info(f"The target of {settings.train.target:g} is reached.")
        return True
    if settings.train.patience and state.stale_evaluations >= settings.train.patience:
        log.info(f"Stopping early: no better score since step {state.best_step:,}.")
        return True
    return False


class StopRequest:
    """This handler turns Ctrl-C, SIGTERM and SIGHUP into a request to stop after the step."""

    signal = 0

    def __call__(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = self.signal or number
