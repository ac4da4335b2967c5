"""Train, score and generate with a causal model."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from lmp import extras
from lmp.data.chat_template import ChatTemplate
from lmp.data.dataset import Streams
from lmp.data.order import Order
from lmp.data.tokens import TokenStream
from lmp.decoding import generation
from lmp.decoding.beam import Beam
from lmp.decoding.generation import Continuation, Sampler
from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.kernels.plain import IGNORED, Sampled
from lmp.models.base import LanguageModel
from lmp.seeding import derive_seed
from lmp.settings import DataSettings
from lmp.tasks.base import (
    EvalRequest,
    LayeredObjective,
    Sums,
    Task,
    as_batch,
    each_set,
    no_effect,
    total,
)
from lmp.tasks.causal import answers, benchmarks, scoring
from lmp.tasks.causal.benchmark_files import read_questions
from lmp.tasks.causal.scoring import Window
from lmp.tasks.counts import Candidates, Text, bigram_tables
from lmp.terminal import log

_SAMPLE_TOKENS = 64
_GENERATED_AT_ONCE = 32
_COLUMNS = ("field", "pair_field", "label_field")


class NextToken(LayeredObjective):
    ragged = False

    def embed(self, batch: Batch) -> Tensor:
        return self.model.embed(batch["inputs"])

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        model, hidden, targets = self.model, self.model.finish(hidden), batch["targets"]
        sampled = Sampled(batch["candidates"], batch["offsets"]) if "candidates" in batch else None
        sums = {"loss": model.loss(hidden, targets, sampled), "tokens": (targets != IGNORED).sum()}
        return sums | model.extra_loss_sums(hidden, targets)


class CausalTask(Task[Window]):
    """This task cuts each stream into full windows that wrap around, at a new offset each epoch."""

    data: Streams
    model: LanguageModel
    objective_class = NextToken
    max_tokens = 200
    """A generated text has at most this many tokens by default."""

    @property
    def _unscored(self) -> int | None:
        """Return the start token, unless it is also the end token.

        A separate start token always follows the end token, so predicting it is not scored.
        """
        return None if self.tokenizer.start_id == self.tokenizer.end_id else self.tokenizer.start_id

    @cached_property
    def _order(self) -> Order:
        sizes = [math.ceil(stream.tokens / self.context) for stream in self.data.train]
        return Order(sizes, self.settings.data.weights, self.settings.train.seed)

    def examples(self, step: int) -> list[Window]:
        return [self._window(position) for position in self.positions(step)]

    def _window(self, position: int) -> Window:
        source, epoch, number = self._order[position]
        ring = self.data.train[source].ids[1:]
        offset = derive_seed(self.settings.train.seed, "offset", source, epoch)
        start = (offset + number * self.context) % len(ring)
        return Window(ring, start, start + self.context, self.context, position)

    def counts(self, examples: Sequence[Window]) -> dict[str, int]:
        return dict.fromkeys(("loss", *self.loss_weights()), self.tokens(examples))

    def tokens(self, examples: Sequence[Window]) -> int:
        return sum(window.scored for window in examples)

    def collate(self, examples: Sequence[Window | None]) -> Batch:
        inputs, targets = scoring.pack(examples, self.context, self._unscored)
        arrays = {"inputs": inputs, "targets": targets}
        if self.settings.train.candidates and self.objective.training:
            positions = [window.position if window else 0 for window in examples]
            arrays["candidates"] = drawn = self._candidates.draw(positions)
            arrays["offsets"] = self._candidates.offsets[np.hstack((drawn, targets.clip(0)))]
        return as_batch(arrays)

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.settings.train.start_from_counts and name in ("embedding", "head"):
            seed = derive_seed(self.settings.train.seed, "counts")
            table = bigram_tables(self._text, shape[1], seed)[name]
            return F.pad(table, (0, 0, 0, shape[0] - len(table)))
        return super().initial_value(name, shape)

    @cached_property
    def _candidates(self) -> Candidates:
        train = self.settings.train
        seed = derive_seed(train.seed, "candidates")
        return Candidates(self._text.counts(), train.candidates or 0, seed)

    @property
    def _text(self) -> Text:
        return Text.of(self.data, self.settings, self.model.vocab_size)

    @cached_property
    def validation(self) -> dict[str, list[Window]]:
        return {name: self._validation_windows(own) for name, own in self.data.valid.items()}

    def _validation_windows(self, stream: TokenStream) -> list[Window]:
        most = math.ceil(self.settings.train.eval_tokens / self.context)
        return list(scoring.covering(stream.ids, self.context, self.context, most))

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        loss, tokens = total(sums, "loss"), total(sums, "tokens")
        return scoring.scores(loss, round(tokens), sum(map(self._scored_bytes, sums)))

    def _scored_bytes(self, name: str) -> int:
        stream, scored = self.data.valid[name], self.validation[name]
        if isinstance(stream, TokenStream) and self.tokens(scored) == stream.tokens:
            return stream.bytes
        lengths = np.array([len(data) for data in self.tokenizer.token_bytes])
        return sum(int(lengths[window.targets()].sum()) for window in scored)

    def sample(self, model: LanguageModel | None) -> str | None:
        if model is None:
            return None
        sample = Continuation(self.tokenizer, "", _SAMPLE_TOKENS, (), self.settings.train.seed)
        generation.extend(model, self.tokenizer, [sample], Sampler(temperature=0.8))
        return sample.text

    def score(
        self,
        request: EvalRequest,
        *,
        text: str | None = None,
        stride: int | None = None,
        carry: bool = False,
        benchmark: str | None = None,
        harness: Sequence[str] | None = None,
        show: int | None = None,
    ) -> dict[str, Any]:
        model, tokenizer, context = self.model, self.tokenizer, self.context
        if carry and not model.carries_state:
            raise no_effect("carry", self.settings)
        if show is not None and benchmark != "answers":
            raise InputError("--show is for --benchmark answers.")
        if harness is not None:
            if request.sources or benchmark or text is not None or stride is not None or carry:
                raise InputError("--harness finds its own data, and takes no other way to score.")
            return self._harness(harness, request)
        if benchmark is not None:
            if text is not None or stride is not None or carry:
                raise InputError(
                    "A benchmark takes its questions as DATA, and no --text, --stride or --carry."
                )
            return {"benchmark": benchmark, **self._benchmark(benchmark, request, show or 0)}
        if stride is not None and carry:
            raise InputError("With --carry there are no windows. Leave out --stride.")
        if stride is not None and not 1 <= stride <= context:
            raise InputError(f"The stride must be from 1 to the context ({context}), not {stride}.")
        if text is None:
            texts = {name: (one.ids, one.bytes) for name, one in request.load().valid.items()}
        elif request.sources:
            raise InputError("Give either DATA or --text, not both.")
        elif ids := tokenizer.encode(text):
            texts = {"text": (np.array([tokenizer.start_id, *ids]), len(text.encode()))}
        else:
            raise InputError("The text is empty, so there is nothing to score.")
        windows = partial(scoring.total_loss, context=context, stride=stride or context)
        measure: Any = scoring.carried_loss if carry else windows
        sums = {
            name: (*measure(model, ids, unscored=self._unscored), size)
            for name, (ids, size) in texts.items()
        }
        joint = scoring.scores(*map(sum, zip(*sums.values(), strict=True)))
        return joint | each_set({name: scoring.scores(*each) for name, each in sums.items()})

    def _benchmark(self, kind: str, request: EvalRequest, show: int) -> dict[str, Any]:
        columns = {"answers": _COLUMNS[:2], "multiple-choice": _COLUMNS}.get(kind, ())
        data = _data_settings(request, ("encoding", "max_documents", *columns))
        questions = read_questions(kind, request.sources, data)[: data.max_documents]
        if kind != "answers":
            return benchmarks.run(self.model, self.tokenizer, kind, questions)
        is_chat = self.chat_template() is not None
        return answers.run(questions, self._answer, show) | {"chat_template": is_chat}

    def _answer(self, questions: list[str]) -> list[str]:
        prompts = [f"Question: {question}\nAnswer:" for question in questions]
        found = self.generate(prompts, temperature=0, stop=["\n\n", "\nQuestion:"])
        return [own["text"].strip() for own in found]

    def chat_template(self) -> ChatTemplate | None:
        """Return the template that the model is prompted with."""
        return None

    def _harness(self, names: Sequence[str], request: EvalRequest) -> dict[str, Any]:
        most = _data_settings(request, ["max_documents"]).max_documents
        extras.require("lm_eval", "--harness")
        from lmp.tasks.causal.harness import Harnessed, run

        return run(Harnessed(self.model, self.tokenizer, self.chat_template()), names, most)

    def generate(
        self,
        prompts: list[Any],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        stop: Sequence[str] = (),
        samples: int = 1,
        seed: int = 0,
        on_text: Callable[[int, str], None] | None = None,
        on_result: Callable[[dict[str, Any]], None] = lambda result: None,
    ) -> list[dict[str, Any]]:
        decode: Callable[[Any, Any, Any], None]
        if beam:
            if temperature or top_k or top_p is not None or samples > 1:
                raise InputError("--beam searches, and draws no samples. Leave out one of the two.")
            penalty = 1.0 if length_penalty is None else length_penalty
            decode = partial(generation.search, beam=Beam(beam, penalty))
        elif length_penalty is not None:
            raise InputError("--length-penalty is for beam search. Give --beam too.")
        else:
            temperature = 0.8 if temperature is None else temperature
            sampler = Sampler(temperature, top_k, 1.0 if top_p is None else top_p)
            decode = partial(generation.extend, sampler=sampler)

        max_tokens = self.max_tokens if max_tokens is None else max_tokens
        inputs = dict(zip(prompts, self._inputs(prompts, max_tokens), strict=True))
        prompts, texts, seen = [p for p in prompts for _ in range(samples)], [], Counter[str]()
        for index, prompt in enumerate(prompts):
            # The seed depends on the prompt and not its index, so a text is the same in any batch.
            own_seed = derive_seed(seed, "sample", prompt, seen[prompt])
            seen[prompt] += 1
            listener = partial(on_text, index) if on_text else None
            given = self.tokenizer, inputs[prompt], max_tokens, stop, own_seed, listener
            texts.append(Continuation(*given))
        size = max(1, _GENERATED_AT_ONCE // (beam or 1))
        results: list[dict[str, Any]] = []
        for start in range(0, len(texts), size):
            decode(self.model, self.tokenizer, batch := texts[start : start + size])
            for own in batch:
                results.append({"prompt": prompts[len(results)], "text": own.text, "ids": own.ids})
                on_result(results[-1])
        return results

    def _inputs(self, prompts: list[Any], max_tokens: int) -> Sequence[str | list[int]]:
        """Return what the model reads for each prompt, and give notice if it may not all fit."""
        most, encode = self.model.max_seq_len, self.tokenizer.encode_prompt
        if any(len(encode(prompt)) + max_tokens - 1 > most for prompt in prompts):
            log.info(f"The text may exceed the context of {most} tokens; the window then slides.")
        return prompts


def _data_settings(request: EvalRequest, usable: Sequence[str]) -> DataSettings:
    keys = [f"data.{name}" for name in usable]
    if others := request.overrides.keys() - keys:
        raise InputError(f"{min(others)} has no effect on a benchmark. It takes {', '.join(keys)}.")
    return DataSettings(**{k.removeprefix("data."): v for k, v in request.overrides.items()})
