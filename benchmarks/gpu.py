"""Tokens per second at GPT-2 small's shape: lmp beside transformers' compiled Qwen3.

    python -m benchmarks.gpu

Without a CUDA GPU, both run eagerly at a tiny shape, which only shows that this script works.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import Lmp
from benchmarks.setting import row

STEPS, WARM_STEPS = 8, 3
LLM_C = 460_000  # on an H100
ON_CPU = ["model.layers=1", "model.width=48", "model.ffn_width=64", "model.context=64"]
ON_CPU += ["train.batch_tokens=512", "tokenizer.vocab_size=1024", "data.max_bytes=1M"]


def lmp_rate(lmp: Lmp, *settings: str) -> tuple[float, dict[str, Any]]:
    settings += ("train.log_every=1", "train.candidates=0", "train.eval_tokens=1024")
    flags = [f"--set={setting}" for setting in settings]
    result = lmp.train("builtin:python", "--recipe=gpt2-124m", f"--steps={STEPS}", *flags).result
    rate = statistics.median(lmp.metric("train/tokens_per_second")[WARM_STEPS:])
    lmp.forget()
    return rate, result


def qwen3_rate(run: dict[str, Any]) -> float:
    """Train the same shape on random ids, in equal batches, with a plain loop and fused AdamW."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    shape, train = run["settings"]["model"], run["settings"]["train"]
    config = Qwen3Config(
        vocab_size=run["vocab_size"],
        hidden_size=shape["width"],
        intermediate_size=shape["ffn_width"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=shape["head_width"],
        tie_word_embeddings=True,
        use_cache=False,
    )
    device, sequences = torch.device(train["device"]), train["batch_size"]
    model = Qwen3ForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if train["compile"] else model
    # It keeps all its logits, so it gets a micro-batch that leaves room for them.
    room = torch.cuda.mem_get_info()[1] > 60e9 if device.type == "cuda" else True
    ids = torch.randint(run["vocab_size"], (sequences, shape["context"]), device=device)
    dtype = torch.float16 if train["precision"] == "fp16" else torch.bfloat16
    seconds = []
    for _ in range(STEPS):
        began = time.perf_counter()
        for micro_batch in ids.split(32 if room else 8):
            with torch.autocast(device.type, dtype, train["precision"] != "fp32"):
                loss = forward(input_ids=micro_batch, labels=micro_batch).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # This waits for the GPU.
        seconds.append(time.perf_counter() - began)
    return ids.numel() / statistics.median(seconds[WARM_STEPS:])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    own = ["train.compile=true"] if on_gpu else [*ON_CPU, "train.device=cpu"]
    with tempfile.TemporaryDirectory() as work:
        rate, run = lmp_rate(lmp := Lmp(Path(work)), *own)
        print(f"{run['parameters']:,} parameters; llm.c trains {LLM_C:,} tokens/s on an H100")
        row("lmp", f"{rate:,.0f} tokens/s")
        theirs = qwen3_rate(run)
        row("transformers' Qwen3", f"{theirs:,.0f} tokens/s", f"lmp {rate / theirs:.2f}×")
        if on_gpu:
            torch.cuda.empty_cache()
            rate, _ = lmp_rate(lmp, *own, "train.deterministic=false")
            row("lmp, train.deterministic=false", f"{rate:,.0f} tokens/s")


if __name__ == "__main__":
    main()
