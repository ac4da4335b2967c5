"""`lmp.generate`."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lmp.api.arguments import strings
from lmp.api.models import Model
from lmp.config import kinds
from lmp.data.labelled import KINDS
from lmp.errors import InputError
from lmp.inference.continuation import Continuation
from lmp.seeding import derive_seed
from lmp.terminal import log

Results = list[dict[str, Any]]

_GENERATION_ROWS = 32
_MAX_TOKENS, _TEMPERATURE, _CANDIDATES = 200, 0.8, 5


def generate(
    model: Model,
    prompts: str | Sequence[str] = "",
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    coverage_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    samples: int = 1,
    seed: int = 0,
    on_text: Callable[[int, str], None] | None = None,
) -> Results:
    """Answer each prompt as the model's task does, and return what `lmp generate --json` prints.

    A causal model continues it `samples` times, by sampling or with a `beam`. A translation model
    translates it, BERT and ELECTRA fill its masks, and a fine-tuned encoder labels it.
    `on_text(index, chunk)` is called as each result grows; its chunks join to the result's text.
    """
    texts, stops = strings(prompts), strings(stop)
    if (max_tokens or 0) < 0 or samples < 1 or "" in stops or (top_k or 1) < 1:
        raise InputError(
            "max_tokens must be 0 or more, samples and top-k at least 1, and no stop empty."
        )
    search = {"beam": beam, "length_penalty": length_penalty, "coverage_penalty": coverage_penalty}
    # A temperature of 0 asks for no more than what these models do anyway.
    sampling = {"temperature": temperature or None, "top_p": top_p, "samples": samples - 1 or None}
    if model._task == "causal":
        model._refuse(coverage_penalty=coverage_penalty)
        if beam is not None and any(value is not None for value in (top_k, *sampling.values())):
            raise InputError("--beam searches, and draws no samples. Leave out one of the two.")
        texts = [prompt for prompt in texts for _ in range(samples)]
        rows = _continuations(model, texts, max_tokens, stops, seed, on_text)
        _continue(model, rows, temperature, top_k, top_p, search)
        results: Results = [{"text": row.text, "ids": row.ids} for row in rows]
    else:
        model._refuse(**sampling, stop=stops or None)
        results = _answer(model, texts, max_tokens, top_k, search)
        for index, result in enumerate(results if on_text else ()):
            on_text(index, result["text"])  # type: ignore[misc]
    return [{"prompt": prompt, **result} for prompt, result in zip(texts, results, strict=True)]


def _continuations(
    model: Model,
    prompts: list[str],
    max_tokens: int | None,
    stops: list[str],
    seed: int,
    on_text: Callable[[int, str], None] | None,
) -> list[Continuation]:
    tokenizer, reach = model._stored.tokenizer, model._network.reach
    room, rows, seen = _MAX_TOKENS if max_tokens is None else max_tokens, [], Counter[str]()
    for index, prompt in enumerate(prompts):
        # Seeded by the prompt and not by its place, a text is the same in any batch.
        row_seed = derive_seed(seed, "sample", prompt, seen[prompt])
        seen[prompt] += 1
        listener = partial(on_text, index) if on_text else None
        rows.append(Continuation(tokenizer, prompt, room, stops, row_seed, listener))
    if any(len(row.history) + room - 1 > reach for row in rows):
        log.info(f"The text may outgrow the context of {reach} tokens; the window then slides.")
    return rows


def _continue(
    model: Model,
    rows: list[Continuation],
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    search: dict[str, Any],
) -> None:
    from lmp.inference import generation
    from lmp.inference.beam import Beam
    from lmp.inference.sampling import Sampler

    task, step = model._settings(**search).task, _GENERATION_ROWS
    write: Callable[[Any, Any, Any], None]
    if task.beam:
        penalty = 1.0 if task.length_penalty is None else task.length_penalty
        write = partial(generation.search, beam=Beam(task.beam, penalty))
        step = max(1, step // task.beam)
    elif task.length_penalty is not None:
        raise InputError("--length-penalty is for beam search. Give --beam too.")
    else:
        temperature = _TEMPERATURE if temperature is None else temperature
        sampler = Sampler(temperature, top_k, 1.0 if top_p is None else top_p)
        write = partial(generation.extend, sampler=sampler)
    for start in range(0, len(rows), step):
        write(model._network, model._stored.tokenizer, rows[start : start + step])


def _answer(
    model: Model,
    prompts: list[str],
    max_tokens: int | None,
    top_k: int | None,
    search: dict[str, Any],
) -> Results:
    """One result for each prompt, with nothing left to chance."""
    from lmp.inference import filling

    if model._task == "translate":
        model._refuse(top_k=top_k)
        return _translate(model, prompts, max_tokens, search)
    model._refuse(max_tokens=max_tokens, **search)
    if model._task in kinds.FINE_TUNING:
        model._refuse(top_k=top_k)
        return _label(model, prompts)
    return filling.fill(model._network, model._stored.tokenizer, prompts, top_k or _CANDIDATES)


def _translate(
    model: Model, prompts: list[str], max_tokens: int | None, search: dict[str, Any]
) -> Results:
    from lmp.inference import translating

    network, tokenizer = model._network, model._stored.tokenizer
    sources = [tokenizer.source_side.encode(p.strip()) if max_tokens != 0 else [] for p in prompts]
    task = model._settings(**search).task
    found = translating.translate(network, tokenizer, sources, task, max_tokens)
    if long := sum(len(parts) > 1 for parts in found):
        log.info(f"{long:,} of the texts are longer than those trained on, so they went in parts.")
    return [
        {"text": translating.as_line(tokenizer, parts), "ids": [i for ids in parts for i in ids]}
        for parts in found
    ]


def _label(model: Model, prompts: list[str]) -> Results:
    from lmp.inference import labelling

    settings, tokenizer = model._stored.settings, model._stored.tokenizer
    items = [KINDS[model._task].from_prompt(prompt) for prompt in prompts]
    for item in (item for item in items if any(item.texts())):
        item.check(settings.task)
    groups = [item.rows(tokenizer, settings) for item in items]
    rows = [row for group in groups for row in group]
    if cut := sum(row.cut for row in rows):
        log.info(f"{cut:,} of the texts are too long for the model, which reads only their start.")
    logits, read = iter(labelling.logits_of(model._network, rows)), labelling.READERS[model._task]
    return [
        read(item, [(row, next(logits)) for row in group], settings.task)
        for item, group in zip(items, groups, strict=True)
    ]
