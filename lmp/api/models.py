"""Load a trained model, and score it, generate with it or export it."""

import copy
import inspect
import shlex
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.api.arguments import Data, Place, checked_ids, model_source, public, sources, strings
from lmp.api.tokenizers import Tokenizer
from lmp.config.overrides import flatten, normalise
from lmp.errors import InputError
from lmp.experiment import project
from lmp.settings import without_none
from lmp.tasks.spec import replying_task, task_spec
from lmp.terminal import human, log

if TYPE_CHECKING:
    from torch import nn

    from lmp.experiment.stored import StoredModel

_SEARCH = ("beam", "length_penalty", "coverage_penalty")
_MOST_SAMPLES = 1_000_000
_PROMPTS_AT_ONCE = 256


class Model:
    """This holds a trained model and its tokenizer. Get one from `load`."""

    def __init__(self, stored: "StoredModel", device: str) -> None:
        import torch

        from lmp.hardware import devices

        devices.follow_quota()
        self._stored, own_device = stored, torch.device(devices.choose_device(device))
        self._network: Any = stored.build(own_device)
        self._has_chatted = False
        self._source: tuple[str, str | None] = stored.source, None

    def __repr__(self) -> str:
        settings, stored = self._stored.settings, self._stored
        model, count = settings.model, human(self._network.parameter_count())
        return (
            f"<lmp.Model {stored.name!r} at step {self.step:,}: {settings.task.kind} {model.kind}, "
            f"{count} parameters, layers {model.layers}, width {model.width}, context "
            f"{model.context}, {stored.tokenizer.vocab_size:,} tokens, on {self._network.device}>"
        )

    @property
    def tokenizer(self) -> Tokenizer:
        """Return the model's tokenizer."""
        return Tokenizer._around(self._stored.tokenizer)

    @property
    def module(self) -> "nn.Module":
        """Return the torch module, in eval mode and without gradients.

        From then on the model runs on plain torch, so that hooks and edits take effect.
        """
        self._network.use_kernels(False)
        return getattr(self._network, "module", self._network)

    @property
    def step(self) -> int:
        """Return the number of training steps behind these weights, or 0 for an imported model."""
        return self._stored.step

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`."""
        return self.tokenizer.decode(ids)

    @public
    def logits(self, text: str | Sequence[int]) -> Any:
        """Return a causal model's logits for the token after each position, as [time, vocabulary].

        A string is read as a prompt, after the start token. A list of ids is read as it is.
        """
        import torch

        from lmp.models.base import LanguageModel

        network, tokenizer = self._network, self._stored.tokenizer
        if not isinstance(network, LanguageModel):
            raise InputError("Only a causal model has logits for the next token. Use generate.")
        ids = tokenizer.encode_prompt(text) if isinstance(text, str) else text
        if not 0 < len(ids) <= network.context:
            raise InputError(f"The model reads 1 to {network.context} tokens, not {len(ids):,}.")
        batch = torch.tensor([checked_ids(ids, tokenizer.vocab_size)], device=network.device)
        return network.logits(network(batch))[0]

    def _with(self, stored: "StoredModel") -> "Model":
        """Return the same network with other settings."""
        model = copy.copy(self)
        model._stored = stored
        return model

    def _as_task(self, kind: str) -> "Model":
        """Return the same weights under the head of another task."""
        from lmp.experiment.stored import as_task

        if kind == self._stored.settings.task.kind:
            return self
        return Model(as_task(self._stored, kind), str(self._network.device))

    def _call(self, method: str, argument: Any, ignorable: Container[str], **options: Any) -> Any:
        """Call a method of the model's task, and reject options that it does not take.

        Options in `ignorable` are dropped instead. A beam search option overrides the task's
        setting of the same name, if there is one.
        """
        from lmp.tasks.base import no_effect

        settings, tokenizer = copy.deepcopy(self._stored.settings), self._stored.tokenizer
        task = task_spec(settings.task.kind).task(settings, tokenizer, None, self._network)
        taken, given = inspect.signature(getattr(task, method)).parameters, without_none(options)
        search = normalise({f"task.{name}": given.get(name) for name in _SEARCH})
        for name in (name for name in given if name not in taken and name not in ignorable):
            if f"task.{name}" not in search.keys() & settings.select().keys():
                raise no_effect(name, settings)
            setattr(settings.task, name, search[f"task.{name}"])
        return getattr(task, method)(argument, **{k: v for k, v in given.items() if k in taken})


@public
def load(source: Place, *, checkpoint: str | int | None = None, device: str = "auto") -> Model:
    """Open a run by its name or path, the folder of a Hugging Face model, or "hf:ORG/MODEL".

    A run's `checkpoint` is "best", "last", "average" or a step. By default it is the best, or the
    last of an unfinished run that is still improving.
    """
    device = normalise({"train.device": device})["train.device"]
    spelled, choice = model_source(source, checkpoint)
    with project.cache_for(project.run_in(spelled)):
        kernels.start_build("fp32")

        from lmp.interop.published import open_stored

        model = Model(stored := open_stored(spelled, choice), device)
    if stored.experiment is None:
        model._source = spelled, choice
    return model


def _loaded(model: Model | Place) -> Model:
    return model if isinstance(model, Model) else load(model)


@public
def score(
    model: Model | Place,
    data: Data = (),
    *,
    text: str | None = None,
    task: str | None = None,
    context: int | None = None,
    stride: int | None = None,
    carry: bool = False,
    benchmark: str | None = None,
    harness: str | Sequence[str] | None = None,
    show: int | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    coverage_penalty: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score `data`, `text` or else the run's validation data, as `lmp eval --json` does.

    A causal model reads windows of `context` tokens. They begin every `stride` tokens, and by
    default do not overlap; with `carry`, a recurrent model reads each document in one go. With
    `task="chat"` any causal Transformer is scored on the replies in conversations, and with
    `task="causal"` on running text. With a `benchmark` ("lambada", "blimp",
    "piqa", "multiple-choice" or "answers"), `data` holds its questions, and `show` answers that
    were wrong are returned too. `harness` names tasks of lm-evaluation-harness. `beam` and the
    penalties replace those that a translation model has stored. `settings` holds dotted keys of the
    `data` section, which say how to read `data`. A run keeps the scores.
    """
    from lmp.experiment.scoring import for_prompting, for_scoring, keep_scores, scored_data
    from lmp.tasks import embed
    from lmp.tasks.base import EvalRequest, no_effect

    model, shown = _loaded(model), {}
    if task == embed.KIND:  # Any encoder gives vectors.
        model, task = model._as_task(task), None
    spec = task_spec(model._stored.settings.task.kind)
    is_causal = spec.continues_prompts or spec.replies
    if is_causal and (harness is not None or benchmark == "answers"):
        if context is not None:
            raise InputError("--context has no effect with --benchmark or --harness.")
        model = model._with(for_prompting(model._stored, task))
    elif is_causal and not (benchmark or carry):
        model = model._with(for_scoring(model._stored, task, context, stride))
        shown = {"context": model._stored.settings.model.context}
    elif benchmark or carry:
        if task or context is not None:
            raise InputError("--task and --context have no effect with --benchmark or --carry.")
    elif task or context is not None:
        raise no_effect("task" if task else "context", model._stored.settings)
    specs, given = sources(data), normalise(flatten(settings or {}))
    request = EvalRequest(specs, given, partial(scored_data, model._stored, specs, given))
    search = dict(zip(_SEARCH, (beam, length_penalty, coverage_penalty), strict=True))
    windows = {"text": text, "stride": stride, "carry": carry or None, "benchmark": benchmark}
    names = [name.strip() for own in strings(harness or ()) for name in own.split(",")]
    tests = {"harness": None if harness is None else names, "show": show}
    experiment = model._stored.experiment
    with project.cache_for(experiment.path if experiment else None):
        scores = model._call("score", request, (), **search, **windows, **tests)
    result = {"step": model.step, **scores, **shown}
    if specs or names:
        method = {"task": task, "stride": stride, "carry": carry or None, **search, **given}
        keep_scores(model._stored, result, specs, without_none(method))
    return result


@public
def generate(
    model: Model | Place,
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
    on_result: Callable[[dict[str, Any]], None] | None = None,
) -> list[dict[str, Any]]:
    """Answer each prompt as the model's task does, and return what `lmp generate --json` prints.

    A causal model continues it `samples` times, by sampling or with a `beam`, and a chat model
    replies to it likewise. A translation model translates it, BERT and ELECTRA fill its masks, and
    a fine-tuned encoder labels it.
    `on_text(index, chunk)` is called as each result grows; its chunks join to the result's text.
    `on_result(result)` is called for each result in order, soon after it is finished.
    """
    texts, stops = strings(prompts), strings(stop)
    _check_sampling(max_tokens, temperature, top_k, top_p, stops, samples)
    if samples > 1 and samples * len(texts) > _MOST_SAMPLES:
        raise InputError(
            f"That is {samples * len(texts):,} samples, and the limit is {_MOST_SAMPLES:,}. "
            "Ask for fewer at a time, each time with another seed."
        )
    model = _loaded(model)
    search = dict(zip(_SEARCH, (beam, length_penalty, coverage_penalty), strict=True))
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    ends = {"max_tokens": max_tokens, "stop": stops or None}
    # A task that does not sample is greedy anyway, and gives one result for any seed.
    ignorable = {"seed", "on_text", *([] if temperature else ["temperature"])}
    others = {"samples": samples if samples > 1 else None, "on_text": on_text}
    options = {**search, **sampling, **ends, **others}
    if (spec := task_spec(model._stored.settings.task.kind)).continues_prompts or spec.replies:
        return model._call("generate", texts, ignorable, on_result=on_result, **options)
    results: list[dict[str, Any]] = []
    size = _PROMPTS_AT_ONCE if on_result else len(texts) + 1
    for start in range(0, len(texts) or 1, size):
        for result in model._call("generate", texts[start : start + size], ignorable, **options):
            if on_text:
                on_text(len(results), result["text"])
            if on_result:
                on_result(result)
            results.append(result)
    return results


@public
def chat(
    model: Model | Place,
    messages: Sequence[Mapping[str, str]],
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    beam: int | None = None,
    length_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    on_text: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Return the "text" and the "ids" of the assistant's next reply, as `lmp chat` gives it.

    Each of `messages` has a "role" ("system", "user" or "assistant") and a "content", and the last
    is the user's. `on_text(chunk)` is called as the reply grows. The rest is as for `generate`.
    """
    from lmp.data.chat_template import Message
    from lmp.experiment.stored import as_task

    turns = tuple(Message(own.get("role", ""), own.get("content", "")) for own in messages)
    roles, stops = [turn.role for turn in turns], strings(stop)
    if roles[-1:] != ["user"] or {*roles} - {"system", "user", "assistant"}:
        raise InputError(
            'Each message needs the "role" system, user or assistant, and the last must be user.'
        )
    if not all("content" in own for own in messages):
        raise InputError('Each message needs a "content".')
    _check_sampling(max_tokens, temperature, top_k, top_p, stops)
    model = _loaded(model)
    stored = as_task(model._stored, replying_task())
    if not dict(stored.settings.model)["chat_template"]:
        stops.append("\nUser:")
        if not model._has_chatted:
            log.warning(
                f"{stored.name} is a base model, and has not learned to reply. Expect it to ignore "
                "what you ask, to ramble, and not to stop. To teach it: lmp train CONVERSATIONS "
                f"--task chat --init-from {shlex.quote(model._source[0])}"
            )
    model._has_chatted = True
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options = {"beam": beam, "length_penalty": length_penalty, "max_tokens": max_tokens}
    listener = (lambda _, chunk: on_text(chunk)) if on_text else None
    [result] = model._with(stored)._call(
        "generate", [turns], (), **sampling, **options, stop=stops, on_text=listener
    )
    return {"text": result["text"], "ids": result["ids"]}


def _check_sampling(
    max_tokens: int | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    stops: list[str],
    samples: int = 1,
) -> None:
    if temperature == 0 and ((top_k or 1) > 1 or top_p not in (None, 1)):
        raise InputError("top-k and top-p have no effect at temperature 0. Leave them out.")
    if (max_tokens or 0) < 0 or samples < 1 or "" in stops or (top_k or 1) < 1:
        raise InputError(
            "max_tokens must be 0 or more, samples and top-k at least 1, and no stop empty."
        )


@public
def export(
    source: Model | Place,
    out: Place | None = None,
    *,
    format: str,
    checkpoint: str | int | None = None,
    dtype: str = "f32",
    push: str | None = None,
    public: bool = False,
) -> dict[str, Any]:
    """Write a model as "hf", "gguf", "ollama" or "peft", and return what `lmp export --json` does.

    `source` and `checkpoint` are as for `load`. Of a `Model`, the stored weights are written.
    `out` must not exist yet. `dtype` may also be "bf16" for "hf", and "f16", "q8_0" or "q4_0" for
    GGUF. `push` uploads an "hf" export to the Hub as "ORG/NAME", privately unless `public`.
    """
    from lmp.interop import export

    if isinstance(source, Model) and checkpoint is not None:
        raise InputError("A loaded model has its checkpoint already. Leave out --checkpoint.")
    found = source._source if isinstance(source, Model) else model_source(source, checkpoint)
    target, run = None if out is None else Path(out), project.run_in(found[0])
    with project.entered(run) if run else project.cache_for(None):
        return export.export(*found, target, format, dtype, push, public)
