"""transformers' Trainer, on an export of lmp's model. Prints its tokens per second.

python -m benchmarks.peers.trainer FOLDER IDS.json fp32|bf16 eager|compiled
"""

import json
import sys
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BertForPreTraining,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.setting import (
    BATCH_SIZE,
    CONTEXT,
    MASKED_BATCH_SIZE,
    MASKED_CONTEXT,
    STEPS,
    WARM_STEPS,
)


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def causal(folder: str, ids: torch.Tensor) -> tuple[int, dict[str, Any]]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.use_cache = False
    examples = [{"input_ids": row, "labels": row} for row in ids.split(CONTEXT)[:-1]]
    return BATCH_SIZE, {"model": model, "train_dataset": examples}


def bert(folder: str, ids: torch.Tensor) -> tuple[int, dict[str, Any]]:
    """Without dropout, as lmp is run. Sequences are full and ready, so only the masks take time."""
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = BertForPreTraining.from_pretrained(folder, dtype=torch.float32, **dropouts)
    rows = ids.split(MASKED_CONTEXT)[:-1]
    examples = [{"input_ids": row, "next_sentence_label": n % 2} for n, row in enumerate(rows)]
    collator = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(folder))
    return MASKED_BATCH_SIZE, {"model": model, "train_dataset": examples, "data_collator": collator}


def rate(folder: str, ids: str, precision: str, mode: str) -> float:
    task = bert if AutoConfig.from_pretrained(folder).model_type == "bert" else causal
    rows, parts = task(folder, torch.tensor(json.loads(Path(ids).read_text())))
    settings = TrainingArguments(
        output_dir=f"{folder}-trainer",
        use_cpu=True,
        bf16=precision == "bf16",
        torch_compile=mode == "compiled",
        optim="adamw_torch_fused",
        per_device_train_batch_size=rows,
        max_steps=STEPS,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    Trainer(args=settings, callbacks=[stopwatch], **parts).train()
    seconds = [end - start for start, end in pairwise(stopwatch.times[WARM_STEPS - 1 :])]
    return rows * len(parts["train_dataset"][0]["input_ids"]) / min(seconds)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = rate(*sys.argv[1:])
    print(json.dumps(result))
