"""What BERT and ELECTRA share: rows cut from documents, with some of their tokens hidden."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.config.schema import Settings, chosen
from lmp.data import rows
from lmp.data.datasets.text import Streams
from lmp.data.masking import Masking
from lmp.data.order import Order
from lmp.data.rows import Row
from lmp.data.segments import Segments
from lmp.data.tokenizers import Tokenizer
from lmp.data.words import Words
from lmp.errors import InputError
from lmp.inference import filling, metrics
from lmp.models.base import IGNORED
from lmp.models.encoder import MaskedModel
from lmp.seeding import derive_seed
from lmp.tasks.base import Task, as_batch
from lmp.tasks.objective import Batch
from lmp.terminal import log

_COUNTED_TOKENS = 2**20


def guess_sums(logits: Tensor, batch: Batch, scoring: bool) -> dict[str, Tensor]:
    """The loss at every chosen position, and the hits at those that show [MASK]."""
    targets = batch["targets"]
    sums = {"mlm_loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")}
    if scoring:
        sums["hits"] = ((logits.argmax(-1) == targets) & batch["masked"]).sum()
    return sums


class Instance:
    """One row. It is made when it is first needed, by a generator that serves it alone."""

    def __init__(
        self, task: "MaskedTask", segments: Segments, number: int, seed: int, training: bool
    ) -> None:
        self._task, self._segments, self._number = task, segments, number
        self.seed, self._training = seed, training

    @cached_property
    def _made(self) -> tuple[Row, int | None]:
        task, draw = self._task, np.random.default_rng(self.seed)
        short = chosen(task.settings.task.short_ratio) if self._training else 0.0
        first, second, label = self._segments.cut(self._number, draw, short, shift=self._training)
        row = rows.frame(task.tokenizer, first, second)
        task.masking.apply(row, draw)
        return row, label

    @property
    def row(self) -> Row:
        return self._made[0]

    @property
    def pair_label(self) -> int | None:
        return self._made[1]


class MaskedTask(Task[Instance]):
    data: Streams
    shares: ClassVar[tuple[float, float]]
    """Of the chosen tokens, those that become [MASK], and those that become random ones."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, data: Streams, backbone: Any
    ) -> None:
        super().__init__(settings, tokenizer, data, backbone)
        task, self._words = settings.task, Words(tokenizer)
        choice = chosen(task.mask_ratio), chosen(task.max_predictions), chosen(task.whole_words)
        self.masking = Masking(
            self._words, rows.special_tokens_of(tokenizer).mask, *choice, *self.shares
        )
        self._train = [Segments(s, self._words, self.context, task.pairs) for s in data.train]
        self._order = Order([*map(len, self._train)], settings.data.weights, settings.train.seed)

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The head's bias starts as the log-frequencies of the tokens.

        Otherwise the layers learn those first, and lose sight of their input while they do.
        """
        if name != self.module.backbone.guess_bias:
            return super().initial_value(name, shape)
        spread = [
            stream.ids[:: 1 + len(stream.ids) // _COUNTED_TOKENS] for stream in self.data.train
        ]
        logs = np.log1p(np.bincount(np.concatenate(spread), minlength=shape[0]))
        return torch.from_numpy(logs - logs.mean()).float()

    def examples(self, step: int) -> list[Instance]:
        size = chosen(self.settings.train.batch_size)
        return [self._instance(position) for position in range(step * size, (step + 1) * size)]

    def _instance(self, position: int) -> Instance:
        source, epoch, number = self._order[position]
        seed = derive_seed(self.settings.train.seed, "instance", source, epoch, number)
        return Instance(self, self._train[source], number, seed, training=True)

    def counts(self, examples: Sequence[Instance]) -> dict[str, int]:
        return {"mlm_loss": sum(len(example.row.positions) for example in examples)}

    def tokens(self, examples: Sequence[Instance]) -> int:
        return sum(len(example.row.ids) for example in examples)

    def collate(self, examples: Sequence[Instance | None]) -> Batch:
        found = [example.row if example else None for example in examples]
        room = self.room(rows.longest(found))
        positions = np.zeros((len(found), self.masking.count(room)), np.int64)
        targets = np.full_like(positions, IGNORED)
        for number, row in enumerate(found):
            if row is not None:
                positions[number, : len(row.positions)] = row.positions
                targets[number, : len(row.positions)] = row.targets
        packed = rows.pack(found, room)
        masked = np.take_along_axis(packed["inputs"], positions, 1) == self.masking.mask_id
        return as_batch(packed | {"positions": positions, "targets": targets, "masked": masked})

    def validation(self) -> dict[str, list[Instance]]:
        return self._validation

    @cached_property
    def _validation(self) -> dict[str, list[Instance]]:
        """The same for every seed, so that runs can be compared."""
        most, sets = math.ceil(chosen(self.settings.train.eval_tokens) / self.context), {}
        for name, stream in self.data.valid.items():
            segments = Segments(stream, self._words, self.context, self.settings.task.pairs)
            if not len(segments):
                raise InputError(f'The tokenizer makes nothing of "{name}". Give other text.')
            taken = min(len(segments), most or len(segments))
            numbers = (number * len(segments) // taken for number in range(taken))
            sets[name] = [
                Instance(self, segments, number, derive_seed(0, "valid", number), training=False)
                for number in numbers
            ]
        return sets

    def scored(self, names: Iterable[str]) -> list[Instance]:
        return [example for name in names for example in self._validation[name]]

    def guess_scores(
        self, examples: Sequence[Instance], loss: float, hits: int
    ) -> dict[str, float]:
        """The baseline is the accuracy of always guessing the token that is hidden most often."""
        hidden = Counter[int]()
        for row in (example.row for example in examples):
            hidden.update(np.asarray(row.targets)[row.ids[row.positions] == self.masking.mask_id])
        if not hidden:
            log.warning("No token of the validation text is hidden, so its scores mean nothing.")
        return {
            "mlm_loss": metrics.share(loss, self.counts(examples)["mlm_loss"]),
            "mlm_accuracy": metrics.share(hits, hidden.total()),
            "mlm_baseline": metrics.share(max(hidden.values(), default=0), hidden.total()),
        }

    def sample(self, model: MaskedModel | None) -> str | None:
        """A validation row, with [guess|truth] at each chosen position."""
        if model is None or not (examples := self.scored(self._validation)):
            return None
        row, pieces = examples[len(examples) // 2].row, self.tokenizer.token_bytes
        shown = [pieces[token] for token in row.ids]
        (guesses,) = filling.guesses(model, self.tokenizer, [row], 1)
        for position, truth, ((guess, _),) in zip(row.positions, row.targets, guesses, strict=True):
            shown[position] = b"[%b|%b]" % (pieces[guess], pieces[int(truth)])
        return b"".join(shown).decode(errors="replace")
