"""Train, score and generate with a translation model."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmp.data.tokenizers.base import Tokenizer
from lmp.distributed.strategy import Batch
from lmp.kernels.plain import IGNORED, within
from lmp.models.base import Translator
from lmp.seeding import derive_seed
from lmp.settings import Settings
from lmp.tasks.base import ExampleTask, LayeredObjective, Sums, share, total
from lmp.tasks.counts import tied_table
from lmp.tasks.translate import TranslateSettings
from lmp.tasks.translate.data import Pair, PairSets, PairText
from lmp.tasks.translate.decoding import as_line, pad, translate
from lmp.terminal import log

_SAMPLES = 8
_FILLER: Pair = np.empty(0, int), np.empty(0, int)


class NextTargetToken(LayeredObjective):
    """`embed` is the whole encoder and `finish` the whole decoder, so a pipeline cuts there."""

    model: Translator

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return ()

    def parameters_by_layer(self) -> list[Sequence[Tensor]]:
        return self.model.halves()

    def embed(self, batch: Batch) -> Tensor:
        return self.model.encode(batch["source"], batch["lengths"])

    def finish(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Label smoothing adds α × (the target's logit − the mean logit) to the cross-entropy.

        The head is linear, so that term needs no logits but those two.
        """
        model, targets = self.model, batch["targets"]
        hidden = model.decode(hidden, batch["lengths"], batch["inputs"])
        head, real = model.output_weight, targets != IGNORED
        rows = F.embedding(targets * real, head) - head[: model.vocab_size].mean(0)
        smoothing = ((hidden * rows).sum(-1) * real).sum()
        sums = {"cross_entropy": model.loss(hidden, targets), "smoothing": smoothing}
        return sums | model.extra_loss_sums(hidden, targets)


class TranslateTask(ExampleTask[Pair]):
    settings: Settings[TranslateSettings]
    data: PairSets
    objective_class, generates_for_scores = NextTargetToken, True

    def initial_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        value = super().initial_value(name, shape)
        if name == "embedding" and self.settings.train.start_from_counts:
            text = PairText(self.data.train, self.tokenizer.vocab_size)
            table = tied_table(text, shape[1], derive_seed(self.settings.train.seed, "counts"))
            value[: len(table)] = value[: len(table)].std() * table
        return value

    def loss_weights(self) -> Mapping[str, float]:
        return {"smoothing": self.settings.task.label_smoothing, **super().loss_weights()}

    def counts(self, examples: Sequence[Pair]) -> dict[str, int]:
        return dict.fromkeys(("cross_entropy", *self.loss_weights()), self.tokens(examples))

    def tokens(self, examples: Sequence[Pair]) -> int:
        return sum(len(target) + 1 for _, target in examples)

    def collate(self, examples: Sequence[Pair | None]) -> Batch:
        tokenizer, pairs = self.tokenizer, [pair or _FILLER for pair in examples]
        source, lengths = self._padded([pair[0] for pair in pairs], tokenizer.source_side)
        targets, target_lengths = self._padded([pair[1] for pair in pairs], tokenizer)
        inputs = F.pad(targets[:, :-1], (1, 0), value=tokenizer.start_id)
        target_lengths *= torch.tensor([pair is not None for pair in examples])
        targets = targets.where(within(target_lengths, targets.shape[1]), IGNORED)
        return {"source": source, "lengths": lengths, "inputs": inputs, "targets": targets}

    def _padded(self, texts: list[np.ndarray], side: Tokenizer) -> tuple[Tensor, Tensor]:
        return pad(texts, self.padded_length(1 + max(map(len, texts))), side.end_id)

    @cached_property
    def validation(self) -> dict[str, list[Pair]]:
        """No validation pair is dropped, but the loss covers only what fits the context."""
        room = self.context - 1
        return {
            name: [(s[:room], t[:room]) for s, t in map(self.data.valid[name].__getitem__, numbers)]
            for name, numbers in self._scored.items()
        }

    @cached_property
    def _scored(self) -> dict[str, list[int]]:
        """These are the indices of the pairs to score in each set, sorted by length."""
        sets = {}
        for name, pairs in self.data.valid.items():
            numbers = self.scored_numbers(len(pairs), int(pairs.lengths[:, 1].sum()))
            sets[name] = numbers[pairs.lengths[numbers].sum(1).argsort(kind="stable")].tolist()
        return sets

    def generate_for_scores(self, model: Translator) -> dict[str, Sums]:
        tokenizer, generated, self._samples = self.tokenizer, {}, {}
        for name, numbers in self._scored.items():
            pairs = self.data.valid[name]
            sources = [pairs[number][0] for number in numbers]
            found = translate(model, tokenizer, sources, self.settings.task)
            lines = [as_line(tokenizer, parts) for parts in found]
            wanted = [pairs.references[number] for number in numbers]
            generated[name] = {"translations": lines, "references": wanted}
            self._samples[name] = "\n\n".join(
                f"Source:      {tokenizer.source_side.decode(sources[i])}\n"
                f"Translation: {lines[i]}\nReference:   {wanted[i]}"
                for i in range(0, len(lines), math.ceil(len(lines) / _SAMPLES))
            )
        return dict(generated)

    def scores(self, sums: Mapping[str, Sums]) -> dict[str, Any]:
        """Return the translation scores, and the loss without label smoothing."""
        tokens = sum(self.tokens(self.validation[name]) for name in sums)
        loss, found = total(sums, "cross_entropy") / tokens, total(sums, "translations")
        how = self.settings.task.bleu_tokenizer, self.settings.task.bleu_lowercase
        scores, signature = translation_scores(found, total(sums, "references"), *how)
        counts = {"examples": len(found), "tokens": tokens, "signature": signature}
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), **scores, **counts}

    def sample(self, model: Translator | None) -> str | None:
        """Return some of the translations from the last call of `generate_for_scores`."""
        return "\n\n".join(self._samples.values())

    def generate(self, prompts: list[str], max_tokens: int | None = None) -> list[dict[str, Any]]:
        tokenizer, encode = self.tokenizer, self.tokenizer.source_side.encode
        sources = [encode(prompt.strip()) if max_tokens != 0 else [] for prompt in prompts]
        found = translate(self.model, tokenizer, sources, self.settings.task, max_tokens)
        if long := sum(len(parts) > 1 for parts in found):
            log.info(f"{long:,} texts exceed task.split_length, so they were translated in parts.")
        return [
            {"prompt": prompt, "text": as_line(tokenizer, parts), "ids": [*chain(*parts)]}
            for prompt, parts in zip(prompts, found, strict=True)
        ]


def translation_scores(
    found: Sequence[str],
    wanted: Sequence[str],
    tokenizer: str | None = None,
    lowercase: bool = False,
) -> tuple[dict[str, float], str]:
    """Return BLEU, chrF and the word error rate of detokenised text, and sacrebleu's signatures.

    The word error rate is a fraction.
    """
    from sacrebleu.metrics import BLEU, CHRF

    # `force` only silences a warning about text that looks tokenised.
    scorers = {
        "bleu": BLEU(lowercase, force=True, tokenize=tokenizer),
        "chrf": CHRF(lowercase=lowercase),
    }
    scores = {name: one.corpus_score(found, [wanted]).score for name, one in scorers.items()}
    if lowercase:
        found, wanted = ([line.lower() for line in lines] for lines in (found, wanted))
    pairs = [(line.split(), gold.split()) for line, gold in zip(found, wanted, strict=True)]
    errors = sum(edit_distance(*pair) for pair in pairs)
    signature = " ".join(f"{name}|{one.get_signature()}" for name, one in scorers.items())
    return scores | {"wer": share(errors, sum(len(gold) for _, gold in pairs))}, signature


def edit_distance(found: Sequence[str], wanted: Sequence[str]) -> int:
    columns, gold = np.arange(len(wanted) + 1), np.array(wanted, object)
    costs = columns
    for row, word in enumerate(found, 1):
        costs = np.append(row, np.minimum(costs[1:] + 1, costs[:-1] + (gold != word)))
        costs = np.minimum.accumulate(costs - columns) + columns  # insertions run along the row
    return int(costs[-1])
