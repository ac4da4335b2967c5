"""Time or run sentence-transformers: MODE MODEL TABLE bf16|fp32 [OUT].

`stsb` follows its training_stsbenchmark example, and `labels` its batch-hard triplet example.
"""

import csv
import json
import sys
import tempfile
import time
from pathlib import Path

import datasets
import sentence_transformers as library
from sentence_transformers.sentence_transformer import losses

sys.stdout = sys.stderr  # The trainer prints its figures.
mode, name, path, precision, *out = sys.argv[1:]
with Path(path).open(newline="") as file:
    rows = [*csv.DictReader(file)]
model = library.SentenceTransformer(name, device="cpu")


def train(data: list[dict], loss: object, **options: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        usual = {"use_cpu": True, "bf16": precision == "bf16", "disable_tqdm": True}
        usual |= {"save_strategy": "no", "report_to": [], "warmup_steps": 0.1}
        arguments = library.SentenceTransformerTrainingArguments(folder, **usual | options)
        rows = datasets.Dataset.from_list(data)
        trainer = library.SentenceTransformerTrainer(model, arguments, rows, loss=loss)
        return trainer.train().metrics["train_samples_per_second"]


if mode == "encode":
    texts, result = [row["query"] for row in rows], 0.0
    for size in (32, 128):
        began = time.perf_counter()
        model.encode(texts, batch_size=size)
        result = max(result, len(texts) / (time.perf_counter() - began))
elif mode == "pairs":
    loss = losses.MultipleNegativesRankingLoss(model)
    result = train(rows, loss, num_train_epochs=1, per_device_train_batch_size=32)
elif mode == "stsb":
    data = [row | {"score": float(row["score"]) / 5} for row in rows]
    loss = losses.CosineSimilarityLoss(model)
    result = train(data, loss, num_train_epochs=4, per_device_train_batch_size=16)
else:
    labels = sorted({row["category"] for row in rows})
    data = [{"text": row["text"], "label": labels.index(row["category"])} for row in rows]
    options = {"per_device_train_batch_size": 32, "batch_sampler": "group_by_label"}
    result = train(data, losses.BatchAllTripletLoss(model), num_train_epochs=1, **options)
for folder in out:
    model.save(folder)
print(json.dumps(result), file=sys.__stdout__)
