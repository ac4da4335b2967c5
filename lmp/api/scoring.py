"""`lmp.score`."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np

from lmp.api.arguments import Data, sources
from lmp.api.models import Model
from lmp.config import kinds, layers
from lmp.config.layers import Layer
from lmp.config.schema import Settings, chosen
from lmp.data.datasets import open_dataset
from lmp.errors import InputError
from lmp.terminal import log, progress

# Text is cut into documents, and tables are read, as they were for training.
_KEPT_READING = {"document"}
_KEPT_COLUMNS = {"field", "pair_field", "label_field"}


def score(
    model: Model,
    data: Data = (),
    *,
    text: str | None = None,
    stride: int | None = None,
    carry: bool = False,
    benchmark: str | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    coverage_penalty: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score `data`, `text` or else the run's validation data, as `lmp eval --json` does.

    For a causal model, windows begin every `stride` tokens, and by default do not overlap; with
    `carry`, a recurrent one reads each document in one go. With a `benchmark` ("lambada", "blimp",
    "piqa" or "multiple-choice"), `data` holds its questions. `beam` and the penalties replace those
    that a translation model has stored. `settings` holds dotted keys of the `data` section, which
    say how to read `data`.
    """
    specs, given = sources(data), layers.flatten(settings or {})
    search = {"beam": beam, "length_penalty": length_penalty, "coverage_penalty": coverage_penalty}
    if model._task != "translate":
        model._refuse(**search)
    if model._task != "causal" or model._stored.settings.model.kind == "transformer":
        model._refuse(carry=carry or None)
    if model._task != "causal":
        model._refuse(text=text, stride=stride, benchmark=benchmark)
        scores = _task_scores(model, model._settings(**search), specs, given)
    elif benchmark is None:
        scores = _causal_scores(model, specs, given, text, stride, carry)
    elif text is not None or stride is not None or carry:
        raise InputError(
            "A benchmark takes its questions as DATA, and no --text, --stride or --carry."
        )
    else:
        scores = {"benchmark": benchmark, **_benchmark(model, benchmark, specs, given)}
    return {"step": model.step, **scores}


def _causal_scores(
    model: Model, specs: list[str], given: Layer, text: str | None, stride: int | None, carry: bool
) -> dict[str, float]:
    from lmp.inference import scoring, windows
    from lmp.tasks.causal import unscored_id

    network, tokenizer = model._network, model._stored.tokenizer
    context, unscored = network.context, unscored_id(tokenizer)
    if stride is not None and carry:
        raise InputError("With --carry there are no windows. Leave out --stride.")
    if stride is not None and not 1 <= stride <= context:
        raise InputError(f"The stride must be from 1 to the context ({context}), not {stride}.")
    if text is None:
        streams = _prepared(model, model._settings(), specs, given).valid.values()
        texts = [(stream.ids, stream.bytes) for stream in streams]
    elif specs:
        raise InputError("Give either DATA or --text, not both.")
    elif ids := tokenizer.encode(text):
        texts = [(np.array([tokenizer.start_id, *ids]), len(text.encode()))]
    else:
        raise InputError("The text is empty, so there is nothing to score.")
    parts = [
        scoring.carried_loss(network, ids, unscored)
        if carry
        else scoring.total_loss(network, ids, stride or context, unscored)
        for ids, _ in texts
    ]
    loss, count = map(sum, zip(*parts, strict=True))
    return windows.scores(loss, count, sum(size for _, size in texts))


def _task_scores(
    model: Model, settings: Settings, specs: list[str], given: Layer
) -> dict[str, Any]:
    from lmp.distributed.strategy import Strategy
    from lmp.inference.scoring import BATCH_TOKENS
    from lmp.tasks import TASKS, scoring

    data = _prepared(model, settings, specs, given)
    for remark in data.remarks if specs else ():
        log.warning(remark)
    train = settings.train
    train.device, train.precision = str(model._device), "fp32"
    train.compile, train.eval_tokens = False, 0
    train.micro_batch_size = max(1, BATCH_TOKENS // chosen(settings.model.context))
    task = resolve_name(TASKS[model._task])(settings, model._stored.tokenizer, data, model._network)
    strategy = Strategy()
    strategy.prepare(task.module.eval(), train)

    def evaluate(examples: Sequence[Any], collate: Any) -> dict[str, Any]:
        done = 0
        with progress("Scoring", len(examples)) as report:

            def collate_and_report(rows: Sequence[Any]) -> Any:
                nonlocal done
                report(done := done + len(rows), f"{done / len(examples):.0%}")
                return collate(rows)

            return strategy.evaluate(examples, collate_and_report)

    written = task.write(model._network) if task.writes else {}
    return scoring.score(task, evaluate, written, each_set=False)


def _benchmark(model: Model, kind: str, specs: list[str], given: Layer) -> dict[str, Any]:
    from lmp.inference import benchmarks
    from lmp.inference.questions import read_questions

    reading = layers.validate(given).data
    if others := given.keys() - {"data.encoding", "data.max_documents"}:
        raise InputError(
            f"{min(others)} has no effect on a benchmark. Only data.encoding and "
            "data.max_documents have."
        )
    questions = read_questions(kind, specs, reading.encoding)[: reading.max_documents]
    return benchmarks.run(model._network, model._stored.tokenizer, kind, questions)


def _prepared(model: Model, settings: Settings, specs: list[str], given: Layer) -> Any:
    """The data to score, as the validation part of a data set."""
    stored, data = model._stored, settings.data
    layers.validate(given)
    if others := given.keys() - layers.section(given, "data") - {"task.scheme"}:
        can = "--beam and its penalties" if "task.beam" in others else "data settings only"
        raise InputError(f"{min(others)} cannot be set for scoring. Give {can}.")
    if specs:
        kinds.with_defaults(given | {"task.kind": model._task})  # refuses what the task cannot use
        kept = _KEPT_READING if model._task in kinds.RUNNING_TEXT else _KEPT_COLUMNS
        reading = layers.flatten(data.model_dump(include=kept), "data.") | given
        settings.data = layers.validate(reading | {"data.train": [], "data.valid": specs}).data
        settings.task.scheme = layers.validate(given).task.scheme or settings.task.scheme
        dataset = open_dataset(settings, scoring=True)
        for line in dataset.describe() if model._task not in kinds.RUNNING_TEXT else ():
            log.info(f"Read {line}")
        return dataset.tokenize(stored.tokenizer)
    if given or stored.experiment is None:
        raise InputError(f"Give the DATA to score{', or --text' * (model._task == 'causal')}.")
    # Given validation data is scored even when the training data is gone.
    part = "valid" if data.valid else "train"
    if data.valid:
        settings.data = data.model_copy(update={"train": [], "weights": []})
    try:
        dataset = open_dataset(settings)
        if dataset.fingerprints()[part] != stored.experiment.manifest().data.get(part):
            raise InputError(f"{getattr(data, part)[0]} has changed since the run began.")
    except InputError as error:
        raise InputError(f"{error} Give the DATA to score instead.") from error
    return dataset.tokenize(stored.tokenizer)
