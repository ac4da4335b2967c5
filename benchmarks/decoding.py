"""Greedy tokens per second of lmp and of transformers on the same weights, printed as JSON.

python -m benchmarks.decoding RUN EXPORTED_FOLDER
"""

import json
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

import lmp
from lmp.hardware import devices

PROMPT, TOKENS, REPEATS = "It was a dark and stormy night, and", 200, 3


def best_rate(generate: Callable[[], int]) -> float:
    rates = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        rates.append(generate() / (time.perf_counter() - began))
    return max(rates)


def compare(run: str, folder: str, batch_size: int) -> dict[str, float]:
    ours = lmp.load(run, device="cpu")

    def generate() -> int:
        results = lmp.generate(ours, PROMPT, samples=batch_size, max_tokens=TOKENS, temperature=0)
        return sum(len(result["ids"]) for result in results)

    rates = {"lmp": best_rate(generate), "transformers": 0.0}
    for precision in {"fp32", devices.choose_precision("auto", torch.device("cpu"))}:
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=devices.DTYPES[precision])
        ids = torch.tensor([[theirs.config.bos_token_id, *ours.encode(PROMPT)]] * batch_size)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        options |= {"max_new_tokens": TOKENS}
        rate = best_rate(
            lambda m=theirs, x=ids, o=options: m.generate(x, **o)[:, x.shape[1] :].numel()
        )
        rates["transformers"] = max(rates["transformers"], rate)
    return rates


if __name__ == "__main__":
    print(
        json.dumps(
            {batch_size: compare(sys.argv[1], sys.argv[2], batch_size) for batch_size in (1, 32)}
        )
    )
