"""Read pairs of a chosen and a rejected reply to one prompt, and tokenize them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmp.data.cache import Metadata, cached
from lmp.data.chat_template import DEFAULT, ChatTemplate, Conversation, Tokens, in_batches
from lmp.data.dataset import MEASURED_EXAMPLES, Dataset, quoted, set_names
from lmp.data.holdout import hold_out, key_of, without_copies
from lmp.data.order import picked
from lmp.data.readers.columns import called
from lmp.data.readers.table import BadRow, Table, folded
from lmp.data.tokenizers.base import Tokenizer
from lmp.errors import InputError
from lmp.settings import Draft, Settings
from lmp.tasks.chat import reading
from lmp.tasks.chat.data import Conversations, template_source
from lmp.tasks.chat.replies import Replies
from lmp.tasks.chat.sequences import Placed, Sequences
from lmp.tasks.context import remedy
from lmp.tasks.preference import PreferenceSettings, reference
from lmp.tasks.preference.reference import Pair
from lmp.tasks.spec import model_spec

_CHOSEN = ("chosen", "chosen_response", "response_j", "preferred")
_REJECTED = ("rejected", "rejected_response", "response_k", "dispreferred")
_HELD_OUT_SHARE = 0.1
_VERSION = 1
_REMARKS = {
    "cut": "Cut short a reply of {}, to fit the context",
    "dropped": "Dropped {} whose replies do not differ within the context",
    "refused": "Dropped {} that the model's chat template does not take",
}


def _pairs(table: Table) -> Iterator[Placed]:
    """Yield each pair as one conversation: the prompt, the chosen reply and the rejected one."""
    layout = reading.Layout(table, _CHOSEN)
    if len(found := called(layout.columns.first, _REJECTED)) != 1:
        raise InputError(f'{table.name} needs a column "chosen" and a column "rejected".')
    rejected = folded(found[0].name)
    chosen = next((folded(own.name) for own in called(layout.columns.first, _CHOSEN)), "chosen")
    table.stats.fields += {found[0].name} - {*table.stats.fields}
    for number, cells in reading.rows(table):
        try:
            if layout.first == "chosen":
                sides = [layout.turns(cells | {"chosen": cells.get(rejected)}, None)]
                sides.insert(0, layout.turns(cells, None))
            else:
                sides = [layout.turns(cells, name) for name in (layout.reply or chosen, rejected)]
            (*prompt, better), (*same, worse) = (reading.checked(own, table.stats) for own in sides)
            if prompt != same:
                raise BadRow("has a chosen and a rejected reply to different prompts")
        except BadRow as problem:
            table.reject(number, problem)
            continue
        if better._replace(content=better.content.strip()) == worse._replace(
            content=worse.content.strip()
        ):
            table.stats.skipped["pair without a difference"] += 1
        else:
            context = (turn._replace(learned=turn.role != "assistant") for turn in prompt)
            yield table.place(number), (*context, better, worse)


class Pairs(Conversations):
    noun = "pair"
    read = staticmethod(_pairs)

    def keys(self) -> np.ndarray:
        """Pairs with one prompt are never on both sides."""
        return np.array([key_of(*(turn.content for turn in talk[:-2])) for _, talk in self])

    def encoded(
        self, tokenizer: Tokenizer, settings: Settings
    ) -> tuple[dict[int, Pair], list[str]]:
        """Return the pairs that fit by their numbers, and remarks on the others."""
        source, context = template_source(settings), settings.model.context

        def write(folder: Path) -> Metadata:
            return _write(self, ChatTemplate(source, tokenizer), context, folder)

        key = self.facts["text_sha256"], tokenizer.fingerprint, source, context, _VERSION
        folder, facts = cached("pairs", key, write)
        advice = f" {remedy(facts['longest'], settings)}" * (facts["longest"] > context)
        remarks = [f"{self.label}: {line}{advice}" for line in facts["remarks"]]
        if not facts["pairs"]:
            raise InputError("\n".join([f"No pair is left of {self.label}.", *remarks]))
        own = Sequences.open(folder)
        starts = range(0, len(own.rows), 2)
        found = {int(own.conversations[n]): Pair(own.window(n), own.window(n + 1)) for n in starts}
        return found, remarks


def _sides(pairs: Iterable[Conversation], template: ChatTemplate) -> Iterator[list[Tokens]]:
    """Yield the tokens of both sides of each pair, or of neither if the template refuses one."""
    replies = Replies(template)
    for batch in in_batches(pairs, lambda pair: pair):
        laid_out = replies.exact([(*pair[:-2], reply) for pair in batch for reply in pair[-2:]])
        for both in zip(laid_out[::2], laid_out[1::2], strict=True):
            found = [own.sequences[-1] for own in both if not isinstance(own, InputError)]
            yield found if len(found) == 2 else []


def _write(pairs: Pairs, template: ChatTemplate, context: int, folder: Path) -> Metadata:
    """Write `Sequences` in which each rejected reply follows its chosen one."""
    rows, start, longest, counts, first = [], 0, 0, Counter[str](), dict[str, str]()
    each = zip(pairs, _sides((talk for _, talk in pairs), template), strict=True)
    with (folder / "ids.bin").open("wb") as ids, (folder / "in_reply.bin").open("wb") as in_reply:
        for number, ((place, _), sides) in enumerate(each):
            length = max((len(side.ids) - 1 for side in sides), default=0)
            kept = [Tokens(side.ids[: context + 1], side.in_reply[: context + 1]) for side in sides]
            differ = bool(kept) and not np.array_equal(kept[0].ids, kept[1].ids)
            if not differ or length > context:
                counts[kind := "cut" if differ else "dropped" if kept else "refused"] += 1
                first.setdefault(kind, place)
                longest = max(longest, length)
            for side in kept if differ else ():
                ids.write(side.ids.astype("<u4").data)
                in_reply.write(side.in_reply.data)
                rows.append((start, len(side.ids) - 1, number))
                start += len(side.ids)
    np.save(folder / "rows.npy", np.array(rows, np.int64))
    shares = {kind: f"{n:,} of {pairs.facts['documents']:,} pairs" for kind, n in counts.items()}
    lines = [f"{_REMARKS[k].format(n)}; the first is {first[k]}." for k, n in shares.items()]
    return {"pairs": len(rows) // 2, "longest": longest, "remarks": lines}


@dataclass(frozen=True)
class PairData:
    train: list[Pair]
    valid: dict[str, list[Pair]]
    remarks: list[str]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([[pair.tokens] for pair in self.train])

    @property
    def train_tokens(self) -> int:
        return sum(pair.tokens for pair in self.train)

    @property
    def valid_tokens(self) -> int:
        return sum(pair.tokens for pairs in self.valid.values() for pair in pairs)


class PairDataset(Dataset):
    settings: Settings[PreferenceSettings, Any]
    kept_for_scoring = ("field", "pair_field")

    def __init__(self, settings: Settings, scoring: bool = False) -> None:
        super().__init__(settings)
        data, train = settings.data, self.sources.train
        unlimited = data if scoring else data.model_copy(update={"max_documents": None})
        self._train = [Pairs(train, data)] if train else []
        self._valid = [Pairs([source], unlimited) for source in self.sources.valid]
        self.train, self.valid = [*self._train], [*self._valid]

    def example(self) -> str:
        _, (*_, prompt, chosen, rejected) = next(iter((self._train + self._valid)[0]))
        texts = (quoted(turn.content) for turn in (prompt, chosen, rejected))
        return "{} → {}, and not {}".format(*texts)

    def fill_settings(self, draft: Draft[Any, Any], parent: Settings | None) -> None:
        if parent is None:
            raise InputError("--task preference improves a model that replies. Give --init-from.")
        if draft.train.init_from and not draft.train.branch_from:
            draft.task.reference, draft.task.reference_sha256 = draft.train.init_from, None
        draft.model.fill(chat_template=DEFAULT)
        keeps_optimizer = draft.train.keep_optimizer and not draft.lora.rank
        if draft.lora.rank == 0 or not model_spec(draft).takes_adapters or keeps_optimizer:
            draft.task.fill(reference_sha256=reference.fingerprint(draft.task.reference))

    def example_lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        wanted = set(picked(self._train[0].stats.documents, MEASURED_EXAMPLES).tolist())
        pairs = (talk for number, (_, talk) in enumerate(self._train[0]) if number in wanted)
        sides = _sides(pairs, ChatTemplate(template_source(self.settings), tokenizer))
        return np.array([max(len(side.ids) - 1 for side in both) for both in sides if both])

    def tokenize(self, tokenizer: Tokenizer) -> PairData:
        if not self.settings.task.reference:
            raise InputError("Only a run of --task preference has a reference to compare with.")
        encoded = [own.encoded(tokenizer, self.settings) for own in self._train + self._valid]
        remarks = [line for _, lines in encoded for line in lines]
        train, valid = [], [[*pairs.values()] for pairs, _ in encoded[len(self._train) :]]
        for source in self._train:
            train, keep_apart = [*encoded[0][0].values()], self.settings.data.keep_apart
            keys = source.keys()[[*encoded[0][0]]]
            if not valid:
                division = hold_out(keys, None, _HELD_OUT_SHARE, source.label, "prompt")
                valid = [[train[number] for number in division.valid]]
            elif keep_apart:
                division = without_copies(keys, [own.keys() for own in self._valid], source.label)
            else:
                break
            train, remarks = (
                [train[number] for number in division.train],
                remarks + division.remarks,
            )
        if self.settings.task.reference_sha256:
            train, *valid = reference.with_log_probs([train, *valid], self.settings)
        names = set_names(self.valid or self.train)
        return PairData(train, dict(zip(names, valid, strict=True)), remarks)
