"""Train one epoch of DPO with TRL and PEFT: MODEL PAIRS bf16|fp32 BATCH precompute|online."""

import json
import sys
import tempfile

import datasets
import peft
import torch
import trl

sys.stdout = sys.stderr  # The trainer prints its figures.
model, path, precision, batch, reference = sys.argv[1:]
with open(path) as file:  # noqa: PTH123
    rows = [*map(json.loads, file)]
adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
with tempfile.TemporaryDirectory() as folder:
    config = trl.DPOConfig(
        folder,
        use_cpu=True,
        bf16=precision == "bf16",
        model_init_kwargs={"dtype": torch.bfloat16 if precision == "bf16" else torch.float32},
        gradient_checkpointing=False,
        precompute_ref_log_probs=reference == "precompute",
        per_device_train_batch_size=int(batch),
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(rows)
    result = trl.DPOTrainer(model, args=config, train_dataset=data, peft_config=adapters).train()
print(json.dumps(result.global_step), file=sys.__stdout__)
