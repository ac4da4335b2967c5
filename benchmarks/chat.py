"""Chat tuning against TRL's SFTTrainer at one shape: the loss of a batch, and tokens per second."""

import gzip
import json
from pathlib import Path
from statistics import harmonic_mean

from benchmarks.processes import Lmp, python
from benchmarks.rates import KEEP_BUFFERS
from benchmarks.setting import (
    BATCH_SIZE,
    CHAT_STEPS,
    CONTEXT,
    HEADS,
    LAYERS,
    VOCAB_SIZE,
    WARM_STEPS,
    WIDTH,
    Setting,
    row,
)

_SETTINGS = {"model.layers": LAYERS, "model.width": WIDTH, "model.heads": HEADS}
_SETTINGS |= {"model.context": CONTEXT, "tokenizer.vocab_size": VOCAB_SIZE}
_SETTINGS |= {"train.batch_size": BATCH_SIZE, "train.steps": CHAT_STEPS, "train.log_every": 1}
# Both tools get the openings of the conversations, so that neither has to split or cut one.
_CHARACTERS = 600


def measure(setting: Setting) -> None:
    print(f"Tuning {LAYERS} layers of width {WIDTH}, in batches of {BATCH_SIZE} conversations")
    lmp, precision = Lmp(setting.work), "bf16" if setting.native_bf16 else "fp32"
    train, valid = _openings(setting, "train", None), _openings(setting, "valid", BATCH_SIZE)
    flags = [f"--set={key}={value}" for key, value in _SETTINGS.items()]
    flags += [f"--set=train.precision={precision}", "--set=train.device=cpu"]
    speeds = {}
    for kind in ("adamw", "muon"):  # TRL uses AdamW.
        lmp.forget()
        run = lmp.train(train, "--valid", valid, "--task=chat", *flags, f"--set=optim.kind={kind}")
        # Batches differ in size, so this is the mean rate and not that of the fastest step.
        speeds[kind] = harmonic_mean(lmp.metric("train/tokens_per_second")[WARM_STEPS:])
        row(f"lmp, {precision}, {kind}", f"{speeds[kind]:,.0f} tokens/s", peak_bytes=run.peak_bytes)

    lmp("export", "run", "--format", "hf", "--out", export := lmp.folder / "hf")
    peer = python("-m", "benchmarks.peers.trl", export, train, valid, precision, env=KEEP_BUFFERS)
    for way, rate in peer.result["rates"].items():
        ratios = (f"lmp with {kind} {speed / rate:.2f}×" for kind, speed in speeds.items())
        row(f"TRL, {way}", f"{rate:,.0f} tokens/s", *ratios)
    ours, theirs = lmp.score()["loss"], peer.result["loss"]
    row("Loss of one batch", f"lmp {ours:.6f}", f"TRL {theirs:.6f}", f"{ours - theirs:+.1e}")


def _openings(setting: Setting, part: str, count: int | None) -> Path:
    lines = []
    with gzip.open(setting.corpora / "topical-chat" / f"{part}.jsonl.gz") as file:
        for messages in (json.loads(line)["messages"] for line in file):
            while sum(len(turn["content"]) + 10 for turn in messages) > _CHARACTERS:
                messages = messages[: (len(messages) - 1) // 2 * 2]
            lines += [json.dumps({"messages": messages}) + "\n"] if messages else []
    (path := setting.work / f"chat-{part}.jsonl").write_text("".join(lines[:count]))
    return path
