"""`lmp.load`, and what can be done with its result."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lmp.api.arguments import Data, Place, model_source, sources, strings
from lmp.config import layers
from lmp.config.schema import DataSettings
from lmp.data import tokens
from lmp.data.corpus import Corpus
from lmp.data.dataset import Dataset
from lmp.errors import InputError
from lmp.inference.continuation import Continuation
from lmp.models import kernels
from lmp.seeding import derive_seed
from lmp.terminal import log

if TYPE_CHECKING:
    from lmp.interop.stored import StoredModel

_GENERATION_ROWS = 32


class Model:
    """A trained model with its tokenizer. Get one from `load`."""

    def __init__(self, stored: "StoredModel", device: str) -> None:
        import torch

        from lmp.hardware import devices, host

        self._stored = stored
        self._device = torch.device(devices.choose_device(device))
        self._network = stored.build(self._device)
        self._network.kernels = self._device.type == "cpu" and kernels.available()
        host.keep_freed_memory()

    @property
    def step(self) -> int:
        """How many updates these weights have had here; 0 for an imported model."""
        return self._stored.checkpoint.progress.step if self._stored.checkpoint else 0

    def encode(self, text: str) -> list[int]:
        return self._stored.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._stored.tokenizer.decode(ids)


def load(source: Place, *, checkpoint: str | int | None = None, device: str = "auto") -> Model:
    """Open a run by its name, the folder of a Hugging Face model, or "hf:ORG/MODEL".

    A run's `checkpoint` is "last" (the default), "best", "average" or a step.
    """
    device = layers.validate({"train.device": device}).train.device
    kernels.start_build()

    from lmp.interop.stored import open_stored

    choice = None if checkpoint is None else str(checkpoint)
    return Model(open_stored(model_source(source), choice), device)


def score(
    model: Model,
    data: Data = (),
    *,
    text: str | None = None,
    stride: int | None = None,
    benchmark: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score `data`, `text` or else the run's validation text, as `lmp eval --json` does.

    Windows begin every `stride` tokens, and by default do not overlap. With a `benchmark`
    ("lambada", "blimp", "piqa" or "multiple-choice"), `data` holds its questions. `settings` holds
    dotted keys of the `data` section, which say how to read `data`.
    """
    if benchmark is not None:
        if text is not None or stride is not None:
            raise InputError("A benchmark takes its questions as DATA, and no --text or --stride.")
        return _benchmark(model, benchmark, sources(data), layers.flatten(settings or {}))

    from lmp.inference import scoring, windows
    from lmp.tasks.causal import unscored_id

    context, tokenizer = model._network.shape.context, model._stored.tokenizer
    if stride is not None and not 1 <= stride <= context:
        raise InputError(f"The stride must be from 1 to the context ({context}), not {stride}.")
    if text is None:
        texts = [(s.ids, s.bytes) for s in _streams(model._stored, sources(data), settings or {})]
    elif sources(data):
        raise InputError("Give either DATA or --text, not both.")
    elif ids := tokenizer.encode(text):
        texts = [(np.array([tokenizer.start_id, *ids]), len(text.encode()))]
    else:
        raise InputError("The text is empty, so there is nothing to score.")
    parts = [
        scoring.total_loss(model._network, ids, stride or context, unscored_id(tokenizer))
        for ids, _ in texts
    ]
    loss, count = map(sum, zip(*parts, strict=True))
    return {"step": model.step, **windows.scores(loss, count, sum(size for _, size in texts))}


def _benchmark(model: Model, kind: str, specs: list[str], given: layers.Layer) -> dict[str, Any]:
    from lmp.inference import benchmarks
    from lmp.inference.questions import read_questions

    reading = layers.validate(given).data
    if others := given.keys() - {"data.encoding", "data.max_documents"}:
        raise InputError(
            f"{min(others)} has no effect on a benchmark. Only data.encoding and "
            "data.max_documents have."
        )
    questions = read_questions(kind, specs, reading.encoding)[: reading.max_documents]
    scores = benchmarks.run(model._network, model._stored.tokenizer, kind, questions)
    return {"step": model.step, "benchmark": kind, **scores}


def _streams(
    stored: "StoredModel", specs: list[str], settings: Mapping[str, Any]
) -> list[tokens.TokenStream]:
    given = layers.flatten(settings)
    reading = layers.validate(given).data
    if others := given.keys() - layers.section(given, "data"):
        raise InputError(f"{min(others)} has no effect on scoring. Only data settings have.")
    if specs:
        # Text is cut into documents as it was for training, but the files are the user's own.
        if "data.document" not in given:
            reading.document = stored.settings.data.document
        return [tokens.tokenize(Corpus(specs, reading), stored.tokenizer)]
    if given or stored.experiment is None:
        raise InputError("Give the DATA to score, or --text.")
    return _validation_streams(stored, stored.settings.data, stored.experiment.manifest().data)


def _validation_streams(
    stored: "StoredModel", data: DataSettings, fingerprints: Mapping[str, list[str]]
) -> list[tokens.TokenStream]:
    # Given validation text is scored even when the training text is gone.
    part = "valid" if data.valid else "train"
    with _adding_remedy("Give the DATA to score instead."):
        corpora = [Corpus([s], data, limited=False) for s in data.valid] or Dataset(data).train
        if [corpus.survey.text_sha256 for corpus in corpora] != fingerprints.get(part):
            raise InputError(f"{corpora[0].label} has changed since the run began.")
    if data.valid:
        return [tokens.tokenize(corpus, stored.tokenizer) for corpus in corpora]
    return [tokens.tokenize_holding_out(corpus, stored.tokenizer)[1] for corpus in corpora]


@contextmanager
def _adding_remedy(remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error


def generate(
    model: Model,
    prompts: str | Sequence[str] = "",
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    samples: int = 1,
    seed: int = 0,
    on_text: Callable[[int, str], None] | None = None,
) -> list[dict[str, Any]]:
    """Continue each prompt `samples` times, and return what `lmp generate --json` prints.

    `on_text(index, chunk)` is called as each result grows; its chunks join to the result's text.
    """
    from lmp.inference.generation import extend
    from lmp.inference.sampling import Sampler

    sampler, stops = Sampler(temperature, top_k, top_p), strings(stop)
    if max_tokens < 0 or samples < 1 or "" in stops:
        raise InputError("max_tokens must be 0 or more, samples 1 or more, and no stop empty.")
    tokenizer, context = model._stored.tokenizer, model._network.shape.context
    texts = [prompt for prompt in strings(prompts) for _ in range(samples)]
    rows, seen = [], Counter[str]()
    for index, prompt in enumerate(texts):
        # Seeded by the prompt and not by its place, a text is the same in any batch.
        row_seed = derive_seed(seed, "sample", prompt, seen[prompt])
        seen[prompt] += 1
        listener = partial(on_text, index) if on_text else None
        rows.append(Continuation(tokenizer, prompt, max_tokens, stops, row_seed, listener))
    if any(len(row.history) + max_tokens - 1 > context for row in rows):
        log.info(f"The text may outgrow the context of {context} tokens; the window then slides.")
    for start in range(0, len(rows), _GENERATION_ROWS):
        extend(model._network, tokenizer, rows[start : start + _GENERATION_ROWS], sampler)
    return [
        {"prompt": prompt, "text": row.text, "ids": row.ids}
        for prompt, row in zip(texts, rows, strict=True)
    ]
