"""LoRA beside PEFT: tokens per second, peak memory, and the loss that the same time gives."""

import gzip
import json
import os
import shutil
import sysconfig
from pathlib import Path
from statistics import harmonic_mean

from benchmarks.processes import Finished, Lmp, python
from benchmarks.rates import KEEP_BUFFERS
from benchmarks.setting import (
    LORA_CONTEXT,
    LORA_RANK,
    LORA_SEQUENCES,
    LORA_STEPS,
    WARM_STEPS,
    Setting,
    documents,
    row,
)

MODEL = "HuggingFaceTB/SmolLM2-135M"
SECONDS = int(os.environ.get("LORA_SECONDS", "600"))
_PEFT_RATES = (3e-4, 1e-3, 3e-3)
_CHAPTER_CHARACTERS, _SCORED_BYTES = 3000, 80_000
_SHORT = {"lora.rank": LORA_RANK, "model.context": LORA_CONTEXT, "train.log_every": 1}
_SHORT |= {"train.eval_tokens": LORA_CONTEXT, "train.eval_at_start": "false"}


def _peft(setting: Setting, mode: str, model: str | Path, *more: object) -> Finished:
    precision = "bf16" if setting.native_bf16 else "fp32"
    return python("-m", "benchmarks.peers.peft", mode, model, precision, *more, env=KEEP_BUFFERS)


def rates(setting: Setting) -> None:
    print(f"LoRA of rank {LORA_RANK} on {MODEL}, at a context of {LORA_CONTEXT}")
    lmp = Lmp(setting.work)
    flags = [f"--init-from=hf:{MODEL}", *(f"--set={key}={value}" for key, value in _SHORT.items())]
    batch = f"--set=train.batch_size={LORA_SEQUENCES}"
    ours = lmp.train(setting.plays("valid"), *flags, batch, f"--steps={LORA_STEPS}")
    speed, theirs = max(lmp.metric("train/tokens_per_second")), _peft(setting, "rate", MODEL)
    row("lmp", f"{speed:,.0f} tokens/s", peak_bytes=ours.peak_bytes)
    ratios = (
        f"lmp {speed / theirs.result:.2f}×",
        f"{ours.peak_bytes / theirs.peak_bytes:.2f} of its",
    )
    row("PEFT, compiled", f"{theirs.result:,.0f} tokens/s", *ratios, peak_bytes=theirs.peak_bytes)

    lmp.forget()
    talks, steps = setting.corpora / "oasst" / "train.jsonl.gz", LORA_STEPS + WARM_STEPS
    lmp.train(talks, "--task=chat", *flags, "--set=train.batch_tokens=1024", f"--steps={steps}")
    speed = harmonic_mean(lmp.metric("train/tokens_per_second")[WARM_STEPS:])
    # The export has the chat template, which the base model lacks.
    lmp("export", "run", "--format=hf", "--dtype=bf16", "--out", export := lmp.folder / "hf")
    shutil.copy(talks, copy := setting.work / talks.name)
    peer = _peft(setting, "chat", export, copy).result
    row("lmp, chat", f"{speed:,.0f} tokens/s")
    row("TRL with PEFT", f"{peer:,.0f} tokens/s", f"lmp {speed / peer:.2f}×")


def memory(setting: Setting) -> None:
    print("One step of LoRA on random weights, at a context of 1,024")
    for shape in ("llama-3.2-1b", "llama-3-8b"):
        step = python("-m", "benchmarks.probes", "lora_step", shape, setting.plays("valid"))
        row(shape, step.result, peak_bytes=step.peak_bytes)


def quality(setting: Setting) -> None:
    """PEFT's start is free, and it gets the best of three learning rates."""
    oasst = [setting.corpora / "oasst" / f"{part}.jsonl.gz" for part in ("train", "valid")]
    for task, (train, valid) in {"chat": oasst, "causal": _python_source(setting)}.items():
        print(f"{SECONDS} seconds of --task {task}")
        _against_peft(setting, task, train, _first_rows(setting, valid))


def _against_peft(setting: Setting, task: str, train: Path, valid: Path) -> None:
    lmp = Lmp(setting.work)

    def loss(model: Path) -> str:
        scoring = "eval", model, valid, f"--task={task}", "--context=1024", "--json"
        return f"loss {lmp(*scoring).result['loss']:.4f}"

    given = "--valid", valid, f"--task={task}", f"--init-from=hf:{MODEL}", f"--time={SECONDS}s"
    run = lmp.train(train, *given)
    lmp("export", "run", "--format=hf", "--out", export := lmp.folder / "hf")
    cost = f"{run.result['steps']} steps", f"{run.seconds:.1f} s"
    row("lmp", loss(export), _on_novels(setting, export), *cost)
    (start := lmp.folder / "base").mkdir()
    _copy_base(export, start)
    row("Before", loss(start))
    for rate in _PEFT_RATES:
        shutil.copytree(start, out := lmp.folder / "peft", dirs_exist_ok=True)
        steps = _peft(setting, "train", start, train, SECONDS, rate, out).result
        row(f"PEFT at {rate}", loss(out), f"{steps} steps")


def novels(setting: Setting) -> None:
    print(f"{SECONDS} seconds on the novels")
    row("Before", _on_novels(setting, f"hf:{MODEL}"))
    lmp, data = Lmp(setting.work), (setting.novels("train"), "--valid", setting.novels("valid"))
    run = lmp.train(*data, f"--init-from=hf:{MODEL}", f"--time={SECONDS}s")
    row("lmp", _on_novels(setting, lmp.folder / "run"), f"{run.seconds:.1f} s")


def _on_novels(setting: Setting, model: str | Path) -> str:
    """Score the start of every eighth chapter of the validation novels."""
    chapters = documents(setting.novels("valid"))[::8]
    rows = (json.dumps({"text": chapter[:_CHAPTER_CHARACTERS]}) for chapter in chapters)
    (path := setting.work / "chapters.jsonl").write_text("\n".join(rows) + "\n")
    scores = Lmp(setting.work)("eval", model, path, "--task=causal", "--context=1024", "--json")
    return f"{scores.result['bits_per_byte']:.4f} bits per byte on the novels"


def _copy_base(export: Path, folder: Path) -> None:
    """Put the published weights beside the export's tokenizer and chat template."""
    from huggingface_hub import hf_hub_download

    for path in export.glob("*.json"):
        shutil.copy(path, folder)
    shutil.copyfile(hf_hub_download(MODEL, "model.safetensors"), folder / "model.safetensors")


def _python_source(setting: Setting) -> list[Path]:
    """Take the modules of the installed packages pydantic and rich, with every tenth held out."""
    root = Path(sysconfig.get_path("purelib"))
    texts = [
        path.read_text()
        for name in ("pydantic", "rich")
        for path in sorted((root / name).rglob("*.py"))
    ]
    texts = [text for text in texts if text.strip()]
    parts = {"train": [x for n, x in enumerate(texts) if n % 10], "valid": texts[::10]}
    for part, own in parts.items():
        rows = (json.dumps({"text": text[: 4000 if part == "valid" else None]}) for text in own)
        (setting.work / f"python-{part}.jsonl").write_text("\n".join(rows) + "\n")
    return [setting.work / f"python-{part}.jsonl" for part in parts]


def _first_rows(setting: Setting, path: Path) -> Path:
    """Keep about 20,000 tokens, since each model is scored on all of them."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    end = data.rindex(b"\n", 0, _SCORED_BYTES) + 1
    (short := setting.work / "valid.jsonl").write_bytes(data[:end])
    return short
