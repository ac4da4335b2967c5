"""How likely a model finds each of many endings."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lmp.data.tokenizers import Tokenizer
from lmp.inference import windows
from lmp.inference.scoring import BATCH_TOKENS
from lmp.inference.windows import Window
from lmp.models import head
from lmp.models.base import IGNORED
from lmp.models.network import LanguageModel
from lmp.terminal import progress


class Ending(NamedTuple):
    """A text whose last `length` ids are to be scored."""

    ids: np.ndarray
    length: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, context: str, ending: str) -> "Ending":
        """Cut as lm-evaluation-harness does: white space at the seam goes with the ending."""
        if not (kept := context.rstrip()):
            before, after = [tokenizer.start_id], tokenizer.encode(context + ending)
        else:
            before, whole = map(tokenizer.encode_prompt, (kept, context + ending))
            # One token may span the seam and leave the ending none of its own.
            before = before if len(before) < len(whole) else whole[:-1]
            after = whole[len(before) :]
        return cls(np.array(before + after), len(after))

    def windows(self, context: int) -> Iterator[Window]:
        """One that drops the oldest tokens if it must; several if the ending itself is too long."""
        hop = context if self.length <= context else max(1, context // 2)
        last = len(self.ids) - 1
        for done in range(0, self.length, hop):
            end = last - done
            yield Window(self.ids, max(0, end - context), end, min(hop, self.length - done))


@torch.no_grad()
def likelihoods(model: LanguageModel, endings: Sequence[Ending]) -> tuple[np.ndarray, np.ndarray]:
    """The log-probability of each ending, and whether greedy decoding would have written it."""
    context, device = model.context, model.device
    rows = [(w, owner) for owner, ending in enumerate(endings) for w in ending.windows(context)]
    rows.sort(key=lambda row: row[0].start - row[0].end)  # like lengths need little padding
    totals, misses = np.zeros(len(endings)), np.zeros(len(endings), int)
    done, chunk = 0, head.chunk_rows(model.output_table)
    with progress("Scoring", len(rows)) as report:
        while done < len(rows):
            length = rows[done][0].end - rows[done][0].start
            batch = rows[done : done + max(1, BATCH_TOKENS // length)]
            inputs, targets = windows.pack([window for window, _ in batch], length)
            scored = targets != IGNORED
            owners = np.array([owner for _, owner in batch])[scored.nonzero()[0]]
            hidden = model(torch.from_numpy(inputs).to(device))[torch.from_numpy(scored)]
            for start in range(0, len(owners), chunk):
                part = slice(start, start + chunk)
                wanted = torch.from_numpy(targets[scored][part]).to(device)
                logits = model.logits(hidden[part])
                found = logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0]
                np.add.at(totals, owners[part], found.cpu().numpy())
                np.add.at(misses, owners[part], (logits.argmax(-1) != wanted).cpu().numpy())
            done += len(batch)
            report(done, f"{done / len(rows):.0%}")
    return totals, misses == 0
