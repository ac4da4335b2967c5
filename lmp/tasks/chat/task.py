"""Train and score a causal model on the assistant's replies, and have it reply."""

from collections.abc import Mapping, Sequence
from datetime import date
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from lmp.data.chat_template import ChatTemplate, Conversation, Message
from lmp.decoding import generation
from lmp.decoding.generation import Continuation, Sampler
from lmp.distributed.strategy import Batch
from lmp.kernels.plain import IGNORED
from lmp.models.base import LanguageModel
from lmp.seeding import derive_seed
from lmp.tasks.base import EvalRequest, ExampleTask, Sums, as_batch
from lmp.tasks.causal import scoring
from lmp.tasks.causal.scoring import Window
from lmp.tasks.causal.task import CausalTask, NextToken
from lmp.tasks.chat.data import template_source
from lmp.tasks.chat.sequences import MOST_CHARACTERS_PER_TOKEN, Sequences, endings
from lmp.terminal import log

_SAMPLE_TOKENS = 32


class NextReplyToken(NextToken):
    ragged = True

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Run the head only where there is a target. In a small model it is most of the work.

        That shape depends on the data, which would split a compiled graph, or make a GPU wait.
        """
        if torch.compiler.is_compiling() or not hidden.is_cpu:
            return super().finish(hidden, batch)
        scored = batch["targets"] != IGNORED
        scored[0, 0] = True  # A batch of fillers must not become empty.
        return super().finish(hidden[scored][None], {"targets": batch["targets"][scored][None]})


class ChatTask(CausalTask, ExampleTask[Window]):
    """Each sequence is one conversation, or a part of one, and so never sees another."""

    data: Any
    objective_class = NextReplyToken
    max_tokens = 512

    def examples(self, step: int) -> list[Window]:
        train, numbers = self.data.train, self.batches[step].tolist()
        return [train.window(n) if n < len(train.rows) else self._text_at(step, n) for n in numbers]

    def _text_at(self, step: int, number: int) -> Window:
        text, length = self.data.text, int(self.data.lengths[number, 0])
        draw = derive_seed(self.settings.train.seed, "text", step, number)
        start = draw % (text.tokens - length + 1)
        return Window(text.ids, start, start + length, length)

    def counts(self, examples: Sequence[Window]) -> dict[str, int]:
        count = sum(int((window.targets() != self._unscored).sum()) for window in examples)
        return dict.fromkeys(("loss", *self.loss_weights()), count)

    def collate(self, examples: Sequence[Window | None]) -> Batch:
        longest = max(window.end - window.start if window else 1 for window in examples)
        inputs, targets = scoring.pack(examples, self.padded_length(longest), self._unscored)
        return as_batch({"inputs": inputs, "targets": targets})

    def _validation_windows(self, part: Any) -> list[Window]:
        if not isinstance(part, Sequences):
            return super()._validation_windows(part)
        numbers = self.scored_numbers(len(part.rows), part.tokens)
        return [part.window(n) for n in numbers[part.lengths[numbers].argsort(kind="stable")]]

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, float]:
        """Plain text has scores of its own, but is no part of the joint scores of the replies."""
        replies = {name: own for name, own in sums.items() if name in self._conversation_sets}
        return super().scores(replies or sums)

    @property
    def _conversation_sets(self) -> list[str]:
        return [name for name, own in self.data.valid.items() if isinstance(own, Sequences)]

    def score(  # type: ignore[override]
        self,
        request: EvalRequest,
        *,
        text: str | None = None,
        benchmark: str | None = None,
        harness: Sequence[str] | None = None,
        show: int | None = None,
    ) -> dict[str, Any]:
        if text is None and benchmark is None and harness is None and show is None:
            return ExampleTask.score(self, request)
        return super().score(request, text=text, benchmark=benchmark, harness=harness, show=show)

    def _answer(self, questions: list[str]) -> list[str]:
        return [own["text"].strip() for own in self.generate(questions, temperature=0)]

    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(template_source(self.settings), self.tokenizer)

    def sample(self, model: LanguageModel | None) -> str | None:
        """Reply to the first prompt of a validation conversation."""
        if model is None or not self._conversation_sets:
            return None
        part = self.data.valid[self._conversation_sets[0]]
        start, end, *_ = part.window(0)[1:]
        prompt = part.ids[start : start + part.in_reply[start : end + 1].argmax()].tolist()
        tokenizer = self.chat_template().tokenizer
        reply = Continuation(tokenizer, prompt, _SAMPLE_TOKENS, (), self.settings.train.seed)
        generation.extend(model, tokenizer, [reply], Sampler(temperature=0.8))
        return tokenizer.decode(prompt) + reply.text

    def _inputs(self, prompts: list[str | Conversation], max_tokens: int) -> list[list[int]]:
        """Lay out each conversation, without as many of its oldest exchanges as do not fit.

        A prompt that is a text is one turn of the user.
        """
        template = ChatTemplate(template_source(self.settings), self.tokenizer, date.today())
        self.tokenizer, context = template.tokenizer, self.model.max_seq_len
        room = context - min(max_tokens, context // 4)
        wholes = [(Message("user", own),) if isinstance(own, str) else own for own in prompts]
        choices = [_possible_endings(whole, room) for whole in wholes]
        texts, results, forgets = iter(template.texts(chain(*choices), prompting=True)), [], False
        for whole, own in zip(wholes, choices, strict=True):
            for ending, text in zip(own, [*islice(texts, len(own))], strict=True):
                if len(ids := template.encode([text])[0].ids) <= room or ending is own[-1]:
                    results.append(ids.tolist())
                    forgets |= ending != whole
                    break
        if any(len(ids) > context for ids in results):
            log.info(f"The prompt exceeds the context of {context:,} tokens; only its end is read.")
        elif forgets:
            log.info(f"The oldest turns no longer fit the context of {context:,} tokens.")
        return results


def _possible_endings(conversation: Conversation, room: int) -> list[Conversation]:
    """Return the `endings` that may fit in `room` tokens, and in any case the shortest."""
    *longer, shortest = endings(conversation)
    most = MOST_CHARACTERS_PER_TOKEN * room
    return [own for own in longer if sum(len(turn.content) for turn in own) <= most] + [shortest]
