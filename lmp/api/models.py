"""Load a trained model, and score it, generate with it or export it."""

import copy
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.api.arguments import Data, Place, checked_ids, model_source, public, sources, strings
from lmp.api.tokenizers import Tokenizer
from lmp.config.overrides import flatten, normalise
from lmp.errors import InputError
from lmp.hardware import host
from lmp.settings import without_none
from lmp.tasks.spec import task_spec
from lmp.terminal import human

if TYPE_CHECKING:
    from torch import Tensor, nn

    from lmp.experiment.stored import StoredModel

_SEARCH = ("beam", "length_penalty", "coverage_penalty")
_MOST_SAMPLES = 1_000_000
_PROMPTS_AT_ONCE = 256


class Model:
    """This holds a trained model and its tokenizer. Get one from `load`."""

    def __init__(self, stored: "StoredModel", device: str) -> None:
        import torch

        from lmp.hardware import devices

        self._stored, own_device = stored, torch.device(devices.choose_device(device))
        self._network: Any = stored.build(own_device)
        self._network.use_kernels(own_device.type == "cpu" and kernels.available())
        self._source: tuple[str, str | None] = stored.source, None
        host.keep_freed_memory()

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
    def logits(self, text: str | Sequence[int]) -> "Tensor":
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
    """Open a run by its name, the folder of a Hugging Face model, or "hf:ORG/MODEL".

    A run's `checkpoint` is "last" (the default), "best", "average" or a step.
    """
    device = normalise({"train.device": device})["train.device"]
    kernels.start_build()

    from lmp.experiment.stored import open_stored

    model = Model(stored := open_stored(*model_source(source, checkpoint)), device)
    if stored.experiment is None:
        model._source = model_source(source, checkpoint)
    return model


def _loaded(model: Model | Place) -> Model:
    return model if isinstance(model, Model) else load(model)


@public
def score(
    model: Model | Place,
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
    from lmp.experiment.stored import scored_data
    from lmp.tasks.base import EvalRequest

    model = _loaded(model)
    specs, given = sources(data), normalise(flatten(settings or {}))
    request = EvalRequest(specs, given, partial(scored_data, model._stored, specs, given))
    search = dict(zip(_SEARCH, (beam, length_penalty, coverage_penalty), strict=True))
    windows = {"text": text, "stride": stride, "carry": carry or None, "benchmark": benchmark}
    return {"step": model.step, **model._call("score", request, (), **search, **windows)}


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

    A causal model continues it `samples` times, by sampling or with a `beam`. A translation model
    translates it, BERT and ELECTRA fill its masks, and a fine-tuned encoder labels it.
    `on_text(index, chunk)` is called as each result grows; its chunks join to the result's text.
    `on_result(result)` is called for each result in order, soon after it is finished.
    """
    texts, stops = strings(prompts), strings(stop)
    if (max_tokens or 0) < 0 or samples < 1 or "" in stops or (top_k or 1) < 1:
        raise InputError(
            "max_tokens must be 0 or more, samples and top-k at least 1, and no stop empty."
        )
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
    if task_spec(model._stored.settings.task.kind).continues_prompts:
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
def export(
    source: Model | Place,
    out: Place,
    *,
    format: str,
    checkpoint: str | int | None = None,
    dtype: str = "f32",
) -> dict[str, Any]:
    """Write a model as an "hf" folder or a "gguf" file, and return what `lmp export --json` prints.

    `source` and `checkpoint` are as for `load`. Of a `Model`, the stored weights are written.
    `out` must not exist yet. A GGUF file's `dtype` may also be "f16" or "q8_0".
    """
    from lmp.experiment import export

    if isinstance(source, Model) and checkpoint is not None:
        raise InputError("A loaded model has its checkpoint already. Leave out --checkpoint.")
    found = source._source if isinstance(source, Model) else model_source(source, checkpoint)
    return export.export(*found, Path(out), format, dtype)
