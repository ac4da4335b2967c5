"""PEFT's LoRA at its best: bf16 weights where the CPU has them, and each block compiled.

python -m benchmarks.peers.peft rate MODEL PRECISION
python -m benchmarks.peers.peft chat MODEL PRECISION CONVERSATIONS
python -m benchmarks.peers.peft train MODEL PRECISION DATA SECONDS RATE OUT
"""

import gzip
import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import cycle
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.setting import LORA_CONTEXT, LORA_RANK, LORA_SEQUENCES, LORA_STEPS, WARM_STEPS

ADAPTERS = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")


def base(name: str, precision: str) -> Any:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False)


class Tuning:
    def __init__(self, name: str, precision: str, compiled: bool) -> None:
        self.model, self._precision = get_peft_model(base(name, precision), ADAPTERS), precision
        for block in self.model.base_model.model.model.layers if compiled else ():
            block.compile()
        self._trained = [value for value in self.model.parameters() if value.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, weight_decay=0, fused=True)
        self.model.train()

    def step(self, ids: torch.Tensor, labels: torch.Tensor, lr: float) -> float:
        began = time.perf_counter()
        with torch.autocast("cpu", enabled=self._precision == "bf16"):
            self.model(input_ids=ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return time.perf_counter() - began


def rate(name: str, precision: str) -> float:
    tuning, ids = Tuning(name, precision, True), torch.randint(9999, (LORA_SEQUENCES, LORA_CONTEXT))
    return ids.numel() / min(tuning.step(ids, ids, 1e-4) for _ in range(LORA_STEPS))


def chat(name: str, precision: str, data: str) -> float:
    """Return the mean tokens per second of TRL's trainer, on conversations of like length."""
    from trl import SFTConfig

    from benchmarks.peers.trl import TimedTrainer

    settings = SFTConfig(
        output_dir=f"{data}-trl",
        use_cpu=True,
        bf16=precision == "bf16",
        assistant_only_loss=True,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        per_device_train_batch_size=4,
        pad_to_multiple_of=32,
        max_length=LORA_CONTEXT,
        max_steps=LORA_STEPS + WARM_STEPS + 1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([{"messages": row["messages"]} for row in _rows(data)])
    tokenizer = AutoTokenizer.from_pretrained(name)
    given = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": ADAPTERS}
    trainer = TimedTrainer(base(name, precision), settings, **given)
    trainer.marks = []
    trainer.train()
    times, tokens = zip(*trainer.marks[WARM_STEPS:], strict=True)
    return sum(tokens[:-1]) / (times[-1] - times[0])


def train(name: str, precision: str, data: str, seconds: str, lr: str, out: str) -> int:
    """Train for this long, not counting the start, with a rate that falls to zero by the clock."""
    tokenizer, rows = AutoTokenizer.from_pretrained(name), _rows(data)
    is_chat = "messages" in rows[0]
    tuning, spent, steps = Tuning(name, precision, compiled=not is_chat), 0.0, 0
    batches = cycle((_conversations if is_chat else _windows)(rows, tokenizer))
    tuning.step(*next(batches), 0.0)
    while spent < float(seconds):
        spent += tuning.step(*next(batches), float(lr) * (1 - spent / float(seconds)))
        steps += 1
    tuning.model.float().merge_and_unload().save_pretrained(out)
    return steps


def _rows(data: str) -> list[dict[str, Any]]:
    with (gzip.open if data.endswith(".gz") else open)(data, "rb") as lines:
        rows = [json.loads(line) for line in lines]
    return random.Random(0).sample(rows, len(rows))


def _windows(rows: list[Any], tokenizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    ids = [x for row in rows for x in (*tokenizer.encode(row["text"]), tokenizer.eos_token_id)]
    windows = torch.tensor(ids[: len(ids) // LORA_CONTEXT * LORA_CONTEXT]).view(-1, LORA_CONTEXT)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return ((batch, batch) for batch in windows[order].split(LORA_SEQUENCES))


def _conversations(rows: list[Any], tokenizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Put conversations of like length in a batch, with the loss on the replies."""
    options = {"return_assistant_tokens_mask": True, "return_dict": True}
    encoded = [tokenizer.apply_chat_template(row["messages"], **options) for row in rows]
    encoded.sort(key=lambda one: len(one["input_ids"]))
    groups = [encoded[at : at + 3] for at in range(0, len(encoded), 3)]
    for group in random.Random(0).sample(groups, len(groups)):
        ids, scored = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(one[key]) for one in group], True)
            for key in ("input_ids", "assistant_masks")
        )
        ids, scored = ids[:, : 2 * LORA_CONTEXT], scored[:, : 2 * LORA_CONTEXT]
        if scored.any():
            yield ids, ids.masked_fill(scored == 0, -100)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = {"rate": rate, "chat": chat, "train": train}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
    print(json.dumps(result))
