"""DPO beside TRL, and --harness beside the harness itself. Each time is a whole process's."""

import gzip
import json
import os
from pathlib import Path

from benchmarks.processes import Lmp, python
from benchmarks.rates import KEEP_BUFFERS
from benchmarks.setting import Setting, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS, _BATCH = int(os.environ.get("DPO_PAIRS", "512")), 8
_QUESTIONS = int(os.environ.get("HARNESS_QUESTIONS", "200"))


def preferences(setting: Setting) -> None:
    print(f"One epoch of DPO with LoRA on {_PAIRS} pairs, from {MODEL}")
    path = setting.corpora / "preferences" / "politeness.json.gz"
    found = [
        x for x in json.loads(gzip.decompress(path.read_bytes())) if x["chosen"] != x["rejected"]
    ]
    rows = [
        {"prompt": [{"role": "user", "content": f"{own['instruction']}\n\n{own['input']}".strip()}]}
        | {side: [{"role": "assistant", "content": own[side]}] for side in ("chosen", "rejected")}
        for own in found
    ]
    train = _saved(setting.work / "pairs.jsonl", rows[:_PAIRS])
    valid = _saved(setting.work / "other-pairs.jsonl", rows[-_BATCH:])
    given = f"--init-from=hf:{MODEL}", "--epochs=1", f"--set=train.batch_size={_BATCH}"
    ours = Lmp(setting.work).train(train, "--valid", valid, "--task=preference", *given)
    row("lmp", f"{ours.seconds:.0f} s", peak_bytes=ours.peak_bytes)
    precision = "bf16" if setting.native_bf16 else "fp32"
    for reference in ("online", "precompute"):
        arguments = MODEL, train, precision, _BATCH, reference
        theirs = python("-m", "benchmarks.peers.dpo", *arguments, env=KEEP_BUFFERS)
        ratio = f"lmp {theirs.seconds / ours.seconds:.2f}×"
        row(f"TRL, {reference}", f"{theirs.seconds:.0f} s", ratio, peak_bytes=theirs.peak_bytes)


def harness(setting: Setting) -> None:
    print(f"The harness on {_QUESTIONS} questions each of LAMBADA and PIQA, and a tenth of GSM8K's")
    lmp, tasks = Lmp(setting.work), ",".join(map(str, _local_tasks(setting)))
    lmp("export", f"hf:{MODEL}", "--format=hf", "--out", export := setting.work / "model")
    ours = lmp("eval", export, "--harness", tasks, "--json")
    theirs = python("-m", "benchmarks.peers.harness", export, tasks, env=KEEP_BUFFERS)
    for name, scores in ours.result["tasks"].items():
        for key in (key for key in scores if f"{key},none" in theirs.result[name]):
            if "stderr" not in key:
                row(
                    f"{name} {key}",
                    f"{scores[key]:.4f}",
                    f"{theirs.result[name][f'{key},none']:.4f}",
                )
    row("lmp", f"{ours.seconds:.0f} s", peak_bytes=ours.peak_bytes)
    ratio = f"lmp {theirs.seconds / ours.seconds:.2f}×"
    row("On transformers", f"{theirs.seconds:.0f} s", ratio, peak_bytes=theirs.peak_bytes)


def _local_tasks(setting: Setting) -> list[Path]:
    def rows(name: str, count: int) -> list[dict[str, object]]:
        data = (path := setting.corpora / name).read_bytes()
        lines = (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
        return [*map(json.loads, lines[:count])]

    labels = rows("piqa/valid-labels.lst", _QUESTIONS)
    piqa = zip(rows("piqa/valid.jsonl", _QUESTIONS), labels, strict=True)
    data = {
        "lambada": rows("lambada/lambada_test.jsonl", _QUESTIONS),
        "piqa": [own | {"label": label} for own, label in piqa],
        "gsm8k": rows("gsm8k/test.jsonl.gz", _QUESTIONS // 10),
    }
    kinds = {
        "lambada": (
            "loglikelihood",
            "{{text.split(' ')[:-1]|join(' ')}}",
            " {{text.split(' ')[-1]}}",
        ),
        "piqa": ("multiple_choice", "Question: {{goal}}\nAnswer:", "label"),
        "gsm8k": ("generate_until", "Question: {{question}}\nAnswer:", "answer"),
    }
    more = {
        "piqa": {"doc_to_choice": "{{[sol1, sol2]}}"},
        "gsm8k": {
            "generation_kwargs": {"until": ["Question:"]},
            "metric_list": [{"metric": "chrf"}],
        },
    }
    paths = []
    for name, own in data.items():
        files = {"data_files": str(_saved(setting.work / f"{name}.jsonl", own))}
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "train",
        }
        asked = dict(zip(("output_type", "doc_to_text", "doc_to_target"), kinds[name], strict=True))
        paths.append(_saved(setting.work / f"{name}.yaml", [task | asked | more.get(name, {})]))
    return paths


def _saved(path: Path, rows: list) -> Path:
    path.write_text("".join(json.dumps(own) + "\n" for own in rows))
    return path
