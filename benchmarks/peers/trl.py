"""TRL's SFTTrainer, on an export of lmp's chat model. Prints its loss and its tokens per second.

python -m benchmarks.peers.trl FOLDER TRAIN.jsonl VALID.jsonl fp32|bf16
"""

import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.setting import BATCH_SIZE, CHAT_STEPS, WARM_STEPS


class TimedTrainer(SFTTrainer):
    marks: list[tuple[float, int]]
    """Each step has the time at which it began, and its tokens without padding."""

    def training_step(self, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        self.marks.append((time.perf_counter(), int(inputs["attention_mask"].sum())))
        return super().training_step(model, inputs, *rest, **named)


def trainer_for(folder: str, data: str, **options: Any) -> TimedTrainer:
    """Like lmp, it recomputes nothing, and puts conversations of like length in a batch."""
    settings = SFTConfig(
        output_dir=f"{folder}-trl",
        use_cpu=True,
        assistant_only_loss=True,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=CHAT_STEPS + 1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return TimedTrainer(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        settings,
        train_dataset=Dataset.from_list([*map(json.loads, Path(data).read_bytes().splitlines())]),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )


@torch.no_grad()
def loss(folder: str, data: str) -> float:
    """Return the fp32 loss of all the conversations, as one batch."""
    trainer = trainer_for(folder, data, bf16=False)
    batch = trainer.data_collator(list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model, batch).item()


def rates(folder: str, data: str, precision: str) -> dict[str, float]:
    """Try the options that may make it faster. In bf16, each new shape costs torch some time."""
    ways: dict[str, dict[str, Any]] = {"chunked loss": {"loss_type": "chunked_nll"}}
    ways["chunked, padded to 32"] = {"loss_type": "chunked_nll", "pad_to_multiple_of": 32}
    ways["plain loss, padded to 32"] = {"loss_type": "nll", "pad_to_multiple_of": 32}
    if precision == "bf16":
        ways["chunked, in fp32"] = {"loss_type": "chunked_nll", "bf16": False}
    usual = {"bf16": precision == "bf16"}
    return {way: rate(trainer_for(folder, data, **usual | own)) for way, own in ways.items()}


def rate(trainer: TimedTrainer) -> float:
    trainer.marks = []
    trainer.train()
    times, tokens = zip(*trainer.marks[WARM_STEPS:], strict=True)
    return sum(tokens[:-1]) / (times[-1] - times[0])


if __name__ == "__main__":
    folder, train, valid, precision = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        result = {"loss": loss(folder, valid), "rates": rates(folder, train, precision)}
    print(json.dumps(result))
