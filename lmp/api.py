"""These are the public functions that `lmp` exports. Each imports torch only when it needs it."""

import copy
import inspect
import os
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from lmp import kernels
from lmp.config.catalog import TIME, as_when_stored, draft, is_complete
from lmp.config.overrides import flatten, from_file, from_recipe, merge, normalise
from lmp.data import tokens
from lmp.data.dataset import TextDataset
from lmp.data.tokenizers import load_tokenizer, save_tokenizer, train_tokenizer
from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.layout import Method, is_main_process
from lmp.errors import InputError
from lmp.experiment.folder import Experiment, default_name
from lmp.hardware import host
from lmp.settings import without_none
from lmp.tasks.spec import task_spec
from lmp.terminal import parse_time
from lmp.training import Request

if TYPE_CHECKING:
    from lmp.distributed.job import Job
    from lmp.experiment.stored import StoredModel

Place = str | os.PathLike[str]
Data = Place | Sequence[Place]

_SEARCH = ("beam", "length_penalty", "coverage_penalty")
_SHOWN_CHARACTERS = 300
_MOST_SAMPLES = 1_000_000
_PROMPTS_AT_ONCE = 256
_FOR_TRAINING = (
    *("tokenizer.source", "tokenizer.separate", "data.valid", "data.weights"),
    *("data.pair_field", "data.label_field"),
)


def tokenize(
    data: Data, *, name: str, settings: Mapping[str, Any] | None = None, show: int = 0
) -> dict[str, Any]:
    """Train the tokenizer `name` on `data`, and return what `lmp tokenize --json` prints.

    `settings` holds dotted keys of the `data` and `tokenizer` sections. With `show`, the result
    also has the start of that many documents, split into tokens.
    """
    given = normalise(merge({"data.train": _sources(data)}, flatten(settings or {})))
    for key in given:
        if key in _FOR_TRAINING or not key.startswith(("data.", "tokenizer.")):
            raise InputError(f"{key} has no effect on a tokenizer. Give it to lmp train instead.")
    chosen = draft(given)
    experiment = Experiment(name)
    if not chosen.data.train:
        raise InputError("There is no text to tokenize. Give DATA: a file, a folder or a glob.")
    with experiment.locked():
        dataset = TextDataset(chosen)
        dataset.report(given)
        (corpus,) = dataset.train
        tokenizer = train_tokenizer([corpus], chosen.tokenizer)
        taken = experiment.tokenizer.exists()
        if taken and load_tokenizer(experiment.tokenizer).fingerprint != tokenizer.fingerprint:
            raise InputError(f"{experiment.path} holds another tokenizer. Choose another --name.")
        stream = tokens.tokenize(corpus, tokenizer)
        if not taken:
            save_tokenizer(tokenizer, experiment.tokenizer)
    stats = corpus.stats
    result = {
        "documents": stats.documents,
        "bytes": stats.bytes,
        "tokens": stream.tokens,
        "vocab_size": tokenizer.vocab_size,
        "text_sha256": stats.text_sha256,
    }
    if show:
        # More is read than is shown, since a word that is cut short has other tokens.
        documents = corpus.first_documents(show, 2 * _SHOWN_CHARACTERS)
        result["shown"] = [_shown_tokens(tokenizer, document) for document in documents]
    return result


def _shown_tokens(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the first tokens as strings. Byte tokens that spell one character are joined."""
    shown, pending = list[str](), b""
    for token in tokenizer.encode(text):
        pending += tokenizer.token_bytes[token]
        if pending.decode(errors="ignore").encode() == pending:
            shown.append(pending.decode())
            pending = b""
            if sum(map(len, shown)) >= _SHOWN_CHARACTERS:
                break
    return shown


def train(
    data: Data = (),
    *,
    name: str | None = None,
    valid: Data = (),
    recipe: str | None = None,
    config: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    time: str | None = None,
    dry_run: bool = False,
    profile: Place | None = None,
) -> dict[str, Any]:
    """Start the run `name`, or resume it, and return what `lmp train --json` prints.

    `settings` holds dotted keys, as in `{"train.steps": 100}`, and wins over `config`, which wins
    over `recipe`. `time` is a length such as "10m". `profile` is a file for a trace of a few steps.
    A run that misses its `train.target` returns with "target_reached" false.
    Under torchrun, the processes that call it train together.
    """
    request = _request(data, name, valid, recipe, config, settings, time, dry_run, profile)
    _check_new_run(request, name)
    return _work(request, Method())


def train_in_parallel(job: "Job | None", method: Method, **arguments: Any) -> dict[str, Any] | None:
    """Run `train` in the processes of `job`, or of torchrun. Only node 0 returns a result."""
    request = _request(**arguments)
    if job is None or job.node_rank == 0:
        _check_new_run(request, arguments["name"])
    if job is None:
        return _work(request, method)

    from lmp.distributed.launch import launch

    if job.nnodes == 1:
        method.layout(job.nproc, job.nproc)  # rejects a bad layout before any process starts
    result = launch(job, partial(_work, request, method), "lmp.training.run")
    return None if job.node_rank else result


def _request(
    data: Data,
    name: str | None,
    valid: Data,
    recipe: str | None,
    config: Place | None,
    settings: Mapping[str, Any] | None,
    time: str | None,
    dry_run: bool,
    profile: Place | None,
) -> Request:
    began = monotonic()
    flags = {"data.train": _sources(data) or None, "data.valid": _sources(valid) or None}
    budget = {TIME: None if time is None else parse_time(time)}
    shipped = {} if recipe is None else from_recipe(recipe)
    own = {} if config is None else from_file(Path(config))
    given = normalise(merge(shipped, own, flags, budget, flatten(settings or {})))
    experiment = Experiment(default_name(given, recipe) if name is None else name)
    given = as_when_stored(given) if is_complete(own) else given
    trace = None if profile is None else Path(profile)
    if trace and trace.is_dir():
        raise InputError(f"{trace} is a folder. Give --profile a file, such as trace.json.")
    return Request(experiment.name, given, began, dry_run, trace)


def _check_new_run(request: Request, name: str | None) -> None:
    """Reject a bad request for a new run before torch is imported or anything is written."""
    given = request.given
    if not is_main_process() or Experiment(request.name).has_run() or "train.branch_from" in given:
        return
    if not given.get("data.train"):
        missing = f'There is no run "{name}" to resume, and' if name else "There is"
        raise InputError(f"{missing} no text to train on. Give DATA: a file, a folder or a glob.")
    if "train.init_from" not in given:
        draft(given)


def _work(request: Request, method: Method) -> dict[str, Any]:
    """Run the training in this process, as one rank of the job."""
    if request.given.get("train.kernels") is not False:
        kernels.start_build()  # The kernels compile on another core while torch is imported.

    from lmp.distributed.group import run_in_group
    from lmp.training.run import run

    return run_in_group(partial(run, request), method)


class Model:
    """This holds a trained model and its tokenizer. Get one from `load`."""

    def __init__(self, stored: "StoredModel", device: str) -> None:
        import torch

        from lmp.hardware import devices

        self._stored, own_device = stored, torch.device(devices.choose_device(device))
        self._network: Any = stored.build(own_device)
        self._network.use_kernels(own_device.type == "cpu" and kernels.available())
        host.keep_freed_memory()

    @property
    def step(self) -> int:
        """Return the number of training steps behind these weights, or 0 for an imported model."""
        return self._stored.step

    def encode(self, text: str) -> list[int]:
        return self._stored.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._stored.tokenizer.decode(ids)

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


def load(source: Place, *, checkpoint: str | int | None = None, device: str = "auto") -> Model:
    """Open a run by its name, the folder of a Hugging Face model, or "hf:ORG/MODEL".

    A run's `checkpoint` is "last" (the default), "best", "average" or a step.
    """
    device = normalise({"train.device": device})["train.device"]
    kernels.start_build()

    from lmp.experiment.stored import open_stored

    return Model(open_stored(*_model_source(source, checkpoint)), device)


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
    from lmp.experiment.stored import scored_data
    from lmp.tasks.base import EvalRequest

    specs, given = _sources(data), normalise(flatten(settings or {}))
    request = EvalRequest(specs, given, partial(scored_data, model._stored, specs, given))
    search = dict(zip(_SEARCH, (beam, length_penalty, coverage_penalty), strict=True))
    windows = {"text": text, "stride": stride, "carry": carry or None, "benchmark": benchmark}
    return {"step": model.step, **model._call("score", request, (), **search, **windows)}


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
    on_result: Callable[[dict[str, Any]], None] | None = None,
) -> list[dict[str, Any]]:
    """Answer each prompt as the model's task does, and return what `lmp generate --json` prints.

    A causal model continues it `samples` times, by sampling or with a `beam`. A translation model
    translates it, BERT and ELECTRA fill its masks, and a fine-tuned encoder labels it.
    `on_text(index, chunk)` is called as each result grows; its chunks join to the result's text.
    `on_result(result)` is called for each result in order, soon after it is finished.
    """
    texts, stops = _strings(prompts), _strings(stop)
    if (max_tokens or 0) < 0 or samples < 1 or "" in stops or (top_k or 1) < 1:
        raise InputError(
            "max_tokens must be 0 or more, samples and top-k at least 1, and no stop empty."
        )
    if samples > 1 and samples * len(texts) > _MOST_SAMPLES:
        raise InputError(
            f"That is {samples * len(texts):,} samples, and the limit is {_MOST_SAMPLES:,}. "
            "Ask for fewer at a time, each time with another seed."
        )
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


def export(
    source: Place,
    out: Place,
    *,
    format: str,
    checkpoint: str | int | None = None,
    dtype: str = "f32",
) -> dict[str, Any]:
    """Write a model as an "hf" folder or a "gguf" file, and return what `lmp export --json` prints.

    `source` and `checkpoint` are as for `load`. `out` must not exist yet. A GGUF file's `dtype`
    may also be "f16" or "q8_0".
    """
    from lmp.experiment import export

    return export.export(*_model_source(source, checkpoint), Path(out), format, dtype)


def _model_source(source: Place, checkpoint: str | int | None) -> tuple[str, str | None]:
    """Return both as strings. A path object always means a folder, never the name of a run."""
    spelled = source if isinstance(source, str) else str(Path(source).absolute())
    return spelled, None if checkpoint is None else str(checkpoint)


def _sources(data: Data) -> list[str]:
    return [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]


def _strings(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
