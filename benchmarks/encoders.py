"""BERT's pretraining in tokens per second, against transformers' Trainer on the same model."""

from benchmarks.processes import Lmp, python
from benchmarks.rates import trainer_runs
from benchmarks.setting import (
    HEADS,
    LAYERS,
    MASKED_BATCH_SIZE,
    MASKED_CONTEXT,
    STEPS,
    WARM_STEPS,
    WIDTH,
    Setting,
    row,
)

_SETTINGS = {"model.layers": LAYERS, "model.width": WIDTH, "model.heads": HEADS}
_SETTINGS |= {
    "model.context": MASKED_CONTEXT,
    "train.batch_size": MASKED_BATCH_SIZE,
    "model.dropout": 0,
}
_SETTINGS |= {"train.steps": STEPS, "train.log_every": 1, "train.eval_tokens": MASKED_CONTEXT}
_SETTINGS |= {"task.kind": "bert", "task.short_ratio": 0, "train.device": "cpu"}


def measure(setting: Setting) -> None:
    """The vocabulary is what lmp chooses for the corpus. Trainer's optimizer is AdamW."""
    precision, lmp = "bf16" if setting.native_bf16 else "fp32", Lmp(setting.work)
    flags = [f"--set={k}={v}" for k, v in (_SETTINGS | {"train.precision": precision}).items()]
    speeds = {}
    for kind in ("muon", "adamw"):
        lmp.forget()
        texts = setting.novels("train"), "--valid", setting.novels("valid")
        run = lmp.train(*texts, *flags, f"--set=optim.kind={kind}")
        if not speeds:
            shape = (
                f"{LAYERS} layers, width {WIDTH}, {MASKED_BATCH_SIZE} sequences of {MASKED_CONTEXT}"
            )
            print(f"BERT at {shape}, {run.result['vocab_size']} tokens, {precision}")
        speeds[kind] = max(lmp.metric("train/tokens_per_second")[WARM_STEPS:])
        row(f"lmp, {kind}", f"{speeds[kind]:,.0f} tokens/s", peak_bytes=run.peak_bytes)
    export, ids = lmp.folder / "hf", lmp.folder / "ids.json"
    lmp("export", "run", "--format", "hf", "--out", export)
    python("-m", "benchmarks.probes", "encode", setting.novels("valid"), ids, env=lmp.env)
    for name, run in trainer_runs(export, ids, precision):
        ratios = [f"lmp with {kind} {speed / run.result:.2f}×" for kind, speed in speeds.items()]
        row(name, f"{run.result:,.0f} tokens/s", *ratios, peak_bytes=run.peak_bytes)
