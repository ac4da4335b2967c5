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
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.setting import CONTEXT, ROWS, STEPS, WARM_STEPS


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def rate(folder: str, ids: str, precision: str, mode: str) -> float:
    rows = torch.tensor(json.loads(Path(ids).read_text())).split(CONTEXT)[:-1]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.use_cache = False
    settings = TrainingArguments(
        output_dir=f"{folder}-trainer",
        use_cpu=True,
        bf16=precision == "bf16",
        torch_compile=mode == "compiled",
        optim="adamw_torch_fused",
        per_device_train_batch_size=ROWS,
        max_steps=STEPS,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    examples, stopwatch = [{"input_ids": row, "labels": row} for row in rows], Stopwatch()
    Trainer(model, settings, train_dataset=examples, callbacks=[stopwatch]).train()
    seconds = [end - start for start, end in pairwise(stopwatch.times[WARM_STEPS - 1 :])]
    return ROWS * CONTEXT / min(seconds)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = rate(*sys.argv[1:])
    print(json.dumps(result))
