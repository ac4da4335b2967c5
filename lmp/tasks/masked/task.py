"""BERT and ELECTRA share these batches of masked sequences and the scores of predicting them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data import encoder_inputs
from lmp.data.dataset import Streams
from lmp.data.encoder_inputs import EncoderInput, special_tokens_of
from lmp.data.order import Order
from lmp.data.tokens import TokenStream
from lmp.data.words import Words
from lmp.distributed.strategy import Batch
from lmp.errors import InputError
from lmp.kernels.plain import IGNORED
from lmp.models.encoder.heads import MaskedModel
from lmp.models.encoder.initializers import TOKEN_STD
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tasks.base import Task, as_batch, share
from lmp.tasks.counts import Text, tied_table
from lmp.tasks.masked import MaskedSettings
from lmp.tasks.masked.data import Masking, Segments
from lmp.tasks.masked.filling import fill_masks, top_tokens


def mlm_sums(logits: Tensor, batch: Batch, scoring: bool) -> dict[str, Tensor]:
    """Sum the loss at every chosen position and, if `scoring`, the right predictions at [MASK]."""
    targets = batch["targets"]
    sums = {"mlm_loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")}
    if scoring:
        sums["hits"] = ((logits.argmax(-1) == targets) & batch["masked"]).sum()
    return sums


@dataclass
class Instance:
    """This is one masked sequence. It is built on first use, with a random generator of its own."""

    task: "MaskedTask"
    segments: Segments
    number: int
    seed: int
    training: bool

    @cached_property
    def _made(self) -> tuple[EncoderInput, int | None]:
        task, draw = self.task, np.random.default_rng(self.seed)
        short = task.settings.task.short_ratio if self.training else 0.0
        first, second, label = self.segments.cut(self.number, draw, short, shift=self.training)
        sequence = encoder_inputs.frame(task.tokenizer, first, second)
        task.masking.apply(sequence, draw)
        return sequence, label

    @property
    def sequence(self) -> EncoderInput:
        return self._made[0]

    @property
    def pair_label(self) -> int | None:
        return self._made[1]


class MaskedTask(Task[Instance]):
    settings: Settings[MaskedSettings, Any]
    data: Streams
    shares: ClassVar[tuple[float, float]]
    """These fractions of the chosen tokens become [MASK] and become random tokens."""

    @cached_property
    def words(self) -> Words:
        return Words(self.tokenizer)

    @cached_property
    def masking(self) -> Masking:
        task, mask = self.settings.task, special_tokens_of(self.tokenizer).mask
        choice = task.mask_ratio, task.max_predictions, task.whole_words
        return Masking(self.words, mask, *choice, *self.shares)

    def _segments(self, stream: TokenStream) -> Segments:
        return Segments(stream, self.words, self.context, self.settings.task.pair_task())

    @cached_property
    def _train(self) -> list[Segments]:
        return [self._segments(stream) for stream in self.data.train]

    @cached_property
    def _order(self) -> Order:
        return Order([*map(len, self._train)], self.settings.data.weights, self.settings.train.seed)

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        text = Text.of(self.data, self.settings, self.tokenizer.vocab_size)
        if name == self.model.mlm_bias:
            # Otherwise the layers learn the frequencies first, and to ignore their input meanwhile.
            logs = np.log1p(np.pad(text.counts(), (0, shape[0] - text.vocab_size)))
            return torch.from_numpy(logs - logs.mean()).float()
        value = super().initial_value(name, shape)
        if name == "embeddings.tokens" and self.settings.train.start_from_counts:
            table = tied_table(text, shape[1], derive_seed(self.settings.train.seed, "counts"))
            # The text says nothing of [MASK] and its like, so they keep their random values.
            control = list(self.tokenizer.control_ids)
            table[control] = value[control] / TOKEN_STD
            value[: len(table)] = TOKEN_STD * table
        return value

    def examples(self, step: int) -> list[Instance]:
        return [self._instance(position) for position in self.positions(step)]

    def _instance(self, position: int) -> Instance:
        source, epoch, number = self._order[position]
        seed = derive_seed(self.settings.train.seed, "instance", source, epoch, number)
        return Instance(self, self._train[source], number, seed, training=True)

    def counts(self, examples: Sequence[Instance]) -> dict[str, int]:
        return {"mlm_loss": sum(len(example.sequence.positions) for example in examples)}

    def tokens(self, examples: Sequence[Instance]) -> int:
        return sum(len(example.sequence.ids) for example in examples)

    def collate(self, examples: Sequence[Instance | None]) -> Batch:
        found = [example.sequence if example else None for example in examples]
        room = self.padded_length(encoder_inputs.longest(found))
        positions = np.zeros((len(found), self.masking.count(room)), np.int64)
        targets = np.full_like(positions, IGNORED)
        for number, sequence in enumerate(found):
            if sequence is not None:
                positions[number, : len(sequence.positions)] = sequence.positions
                targets[number, : len(sequence.positions)] = sequence.targets
        packed = encoder_inputs.pack(found, room)
        masked = np.take_along_axis(packed["inputs"], positions, 1) == self.masking.mask_id
        return as_batch(packed | {"positions": positions, "targets": targets, "masked": masked})

    @cached_property
    def validation(self) -> dict[str, list[Instance]]:
        """The sequences and their masks are the same for every seed, so runs are comparable."""
        most, sets = math.ceil(self.settings.train.eval_tokens / self.context), {}
        for name, stream in self.data.valid.items():
            segments = self._segments(stream)
            if not len(segments):
                raise InputError(f'The tokenizer finds no tokens in "{name}". Give other text.')
            taken = min(len(segments), most or len(segments))
            numbers = (number * len(segments) // taken for number in range(taken))
            sets[name] = [
                Instance(self, segments, number, derive_seed(0, "valid", number), training=False)
                for number in numbers
            ]
            if not any(len(instance.sequence.positions) for instance in sets[name]):
                raise InputError(
                    f'No word of "{name}" is short enough to be masked, so it cannot be scored. '
                    "Give more text, or train with --set task.whole_words=false."
                )
        return sets

    def scored(self, names: Iterable[str]) -> list[Instance]:
        return [example for name in names for example in self.validation[name]]

    def mlm_scores(self, examples: Sequence[Instance], loss: float, hits: int) -> dict[str, float]:
        """Return the MLM scores. The baseline always predicts the most often masked token."""
        masked = Counter[int]()
        for one in (example.sequence for example in examples):
            masked.update(np.asarray(one.targets)[one.ids[one.positions] == self.masking.mask_id])
        return {
            "mlm_loss": share(loss, self.counts(examples)["mlm_loss"]),
            "mlm_accuracy": share(hits, masked.total()),
            "mlm_baseline": share(max(masked.values(), default=0), masked.total()),
        }

    def sample(self, model: MaskedModel | None) -> str | None:
        """Return a validation sequence, with [prediction|truth] at each chosen position."""
        if model is None or not (examples := self.scored(self.validation)):
            return None
        sequence, spelled = examples[len(examples) // 2].sequence, self.tokenizer.token_bytes
        shown = [spelled[token] for token in sequence.ids]
        (predictions,) = top_tokens(model, self.tokenizer, [sequence], 1)
        for number, ((predicted, _),) in enumerate(predictions):
            truth = int(sequence.targets[number])
            shown[sequence.positions[number]] = b"[%b|%b]" % (spelled[predicted], spelled[truth])
        return b"".join(shown).decode(errors="replace")

    def generate(self, prompts: list[str], *, top_k: int = 0) -> list[dict[str, Any]]:
        return fill_masks(self.model, self.tokenizer, prompts, top_k or 5)
