"""Tokens per second at one shape: training against every peer, and generating."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers import nanogpt
from benchmarks.peers.nanochat import Nanochat
from benchmarks.processes import Finished, Lmp, python
from benchmarks.setting import (
    BATCH_SIZE,
    CONTEXT,
    HEADS,
    LAYERS,
    STEPS,
    VOCAB_SIZE,
    WARM_STEPS,
    WIDTH,
    Setting,
    row,
)

_SETTINGS = {"model.layers": LAYERS, "model.width": WIDTH, "model.heads": HEADS}
_SETTINGS |= {
    "model.context": CONTEXT,
    "train.batch_size": BATCH_SIZE,
    "tokenizer.vocab_size": VOCAB_SIZE,
}
_SETTINGS |= {"train.steps": STEPS, "train.log_every": 1, "train.eval_tokens": BATCH_SIZE * CONTEXT}
_SETTINGS |= {"train.candidates": 0}
# lmp makes glibc keep its large buffers, so Trainer is tried that way too.
KEEP_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TRIM_THRESHOLD_": 2**30}


def measure(setting: Setting) -> None:
    print(f"Throughput of {LAYERS} layers of width {WIDTH}, in batches of {BATCH_SIZE} × {CONTEXT}")
    precisions = ["fp32", "bf16"] if setting.native_bf16 else ["fp32"]
    speeds = {}
    for precision in precisions:
        lmp, speeds[precision] = _train_lmp(setting, precision)
    speed, export, ids = speeds[precisions[-1]], lmp.folder / "hf", lmp.folder / "ids.json"
    lmp("export", "run", "--format", "hf", "--out", export)
    python("-m", "benchmarks.probes", "encode", setting.novels("valid"), ids, env=lmp.env)

    def compare(peer: str, run: Finished, rate: float, ours: float = speed) -> None:
        row(peer, f"{rate:,.0f} tokens/s", f"lmp {ours / rate:.2f}×", peak_bytes=run.peak_bytes)

    for name, run in trainer_runs(export, ids, precisions[-1]):
        compare(name, run, run.result)
    if setting.nanogpt:
        data = setting.work / "nanogpt-rate", json.loads(ids.read_text()), VOCAB_SIZE
        compare(
            "nanoGPT, against lmp in fp32", *nanogpt.rate(setting.nanogpt, *data), speeds["fp32"]
        )
    if setting.nanochat:
        compare("nanochat", *Nanochat(setting.nanochat, setting).rate(LAYERS))
    _generate(lmp, export)


def trainer_runs(export: Path, ids: Path, precision: str) -> Iterator[tuple[str, Finished]]:
    for mode, allocator in (("eager", {}), ("eager", KEEP_BUFFERS), ("compiled", KEEP_BUFFERS)):
        run = python("-m", "benchmarks.peers.trainer", export, ids, precision, mode, env=allocator)
        yield f"Trainer, {mode}{', buffers kept' if allocator else ''}", run


def _train_lmp(setting: Setting, precision: str) -> tuple[Lmp, float]:
    lmp = Lmp(setting.work)
    flags = [f"--set={key}={value}" for key, value in _SETTINGS.items()]
    flags += [f"--set=train.precision={precision}", "--set=train.device=cpu"]
    run = lmp.train(setting.novels("train"), "--valid", setting.novels("valid"), *flags)
    speed, flops = (
        max(lmp.metric(f"train/{what}_per_second")[WARM_STEPS:]) for what in ("tokens", "flops")
    )
    best = python("-m", "benchmarks.probes", "matmul", precision).result
    row(f"Matrix multiply, {precision}", f"{best / 1e9:,.0f} GFLOP/s")
    figures = f"{speed:,.0f} tokens/s", f"{flops / 1e9:,.0f} GFLOP/s", f"{flops / best:.0%} of that"
    row(f"lmp, {precision}", *figures, peak_bytes=run.peak_bytes)
    return lmp, speed


def _generate(lmp: Lmp, export: Path) -> None:
    for batch_size, rates in python(
        "-m", "benchmarks.decoding", "run", export, env=lmp.env
    ).result.items():
        figures = [f"{name} {rate:,.0f} tokens/s" for name, rate in rates.items()]
        row(
            f"Generating, batch {batch_size}",
            *figures,
            f"{rates['lmp'] / rates['transformers']:.1f}×",
        )
