"""Run lm-evaluation-harness on transformers, in fp32: MODEL TASK,..."""

import json
import sys

import lm_eval
from lm_eval.tasks import TaskManager

sys.stdout = sys.stderr  # The harness prints notices.
model, tasks = sys.argv[1:]
found = lm_eval.simple_evaluate(
    "hf",
    {"pretrained": model, "dtype": "float32"},
    tasks.split(","),
    batch_size=16,
    device="cpu",
    task_manager=TaskManager(include_defaults=False),
    apply_chat_template=True,
    log_samples=False,
    bootstrap_iters=1000,
)
print(json.dumps(found["results"]), file=sys.__stdout__)
