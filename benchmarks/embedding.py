"""--task embed beside sentence-transformers, on all-MiniLM-L6-v2."""

import csv
import gzip
import sys
import time
from pathlib import Path

from benchmarks.processes import Finished, Lmp, python
from benchmarks.rates import KEEP_BUFFERS
from benchmarks.setting import Setting, row

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_NEVER_TUNED = "hf:distilbert/distilbert-base-uncased"
_TIMED_PAIRS, _MOST_SECONDS = 1280, 100
_STS = ["sentence1", "sentence2", "score"]


def _rows(setting: Setting, name: str) -> list[list[str]]:
    with gzip.open(setting.corpora / f"{name}.csv.gz", "rt", newline="") as file:
        return [*csv.reader(file)]


def _saved(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def _peer(setting: Setting, mode: str, table: Path, *out: Path) -> Finished:
    arguments = mode, MODEL, table, "bf16" if setting.native_bf16 else "fp32", *out
    return python("-m", "benchmarks.peers.sentences", *arguments, env=KEEP_BUFFERS)


def rates(setting: Setting) -> None:
    print(f"{MODEL}: batches of 32 pairs of the STS benchmark, and encoding in fp32")
    found = _rows(setting, "stsb/train")
    pairs = [own[:2] for own in found[:: len(found) // _TIMED_PAIRS][:_TIMED_PAIRS]]
    table = _saved(setting.work / "pairs.csv", [["query", "positive"], *pairs])
    valid = _saved(setting.work / "valid.csv", [["query", "positive"], ["a", "b"], ["c", "d"]])
    given = "--task=embed", f"--init-from=hf:{MODEL}", "--epochs=1", "--set=train.batch_size=32"
    run = Lmp(setting.work).train(table, "--valid", valid, *given)
    speeds = {"Training, pairs": (len(pairs) / run.result["seconds"], "pairs")}
    speeds["Encoding, texts"] = python("-m", __name__, table).result, "encode"
    for name, (ours, mode) in speeds.items():
        theirs = _peer(setting, mode, table).result
        row(f"{name}/s", f"lmp {ours:.0f}", f"theirs {theirs:.0f}", f"{ours / theirs:.2f}×")


def quality(setting: Setting) -> None:
    """Each time is a whole process's. lmp gets four fifths of the peer's, up to a limit."""
    for name, mode, header in (("stsb", "stsb", [_STS]), ("banking77", "labels", [])):
        train, test = (
            _saved(setting.work / f"{name}-{part}.csv", header + _rows(setting, f"{name}/{part}"))
            for part in ("train", "test")
        )
        lmp, out = Lmp(setting.work), setting.work / f"{name}-model"
        theirs = _peer(setting, mode, train, out)
        seconds = min(_MOST_SECONDS, 0.8 * theirs.seconds)
        given = "--task=embed", f"--init-from=hf:{MODEL}", f"--time={seconds:.0f}s"
        ours = lmp.train(train, *given)
        lmp("export", "run", "--format=hf", "--out", export := lmp.folder / "hf")
        models = {"Before": (f"hf:{MODEL}", 0.0), "lmp": (export, ours.seconds)}
        for who, (model, seconds) in (models | {"theirs": (out, theirs.seconds)}).items():
            if name == "stsb":
                score = lmp("eval", model, test, "--json").result["spearman"]
            else:
                score = _nearest_accuracy(lmp, model, train, test)
            row(f"{name}, {who}", f"{score:.4f}", f"{seconds:.0f} s")


def documents(setting: Setting) -> None:
    """Both encoders learn from WikiText-2, and neither sees a question or a passage of XQuAD."""
    print("Ten minutes on plain documents: ndcg_at_10 on XQuAD")
    lmp, text = Lmp(setting.work), setting.corpora / "wikitext-2" / "train.txt.gz"
    questions = setting.corpora / "xquad" / "xquad.en.json"
    lmp("train", text, "--task=bert", "--name=pretrained", "--time=10m")
    for start in (_NEVER_TUNED, "pretrained"):
        lmp.forget()
        run = lmp.train(text, "--task=embed", f"--init-from={start}", "--time=10m")
        before, after = (
            lmp("eval", model, questions, "--task=embed", "--json").result
            for model in (start, "run")
        )
        scores = f"{before['ndcg_at_10']:.3f} before", f"{after['ndcg_at_10']:.3f} after"
        cost = f"{run.result['steps']} steps", f"{run.seconds:.0f} s"
        row(start, *scores, f"BM25 {after['bm25_ndcg_at_10']:.3f}", *cost)


def _nearest_accuracy(lmp: Lmp, model: str | Path, *tables: Path) -> float:
    import numpy as np

    vectors, labels = [], []
    for table in tables:
        lmp("embed", model, "--input", table, "--out", out := lmp.folder / "vectors.npy")
        vectors.append(np.load(out))
        out.unlink()
        with table.open(newline="") as file:
            labels.append(np.array([own["category"] for own in csv.DictReader(file)]))
    return float(np.mean(labels[0][(vectors[1] @ vectors[0].T).argmax(1)] == labels[1]))


def _encoding_rate(table: Path) -> float:
    import lmp

    with table.open(newline="") as file:
        texts = [own["query"] for own in csv.DictReader(file)]
    model, seconds = lmp.load(f"hf:{MODEL}"), []
    for _ in range(2):
        began = time.perf_counter()
        lmp.embed(model, texts)
        seconds.append(time.perf_counter() - began)
    return len(texts) / min(seconds)


if __name__ == "__main__":
    print(_encoding_rate(Path(sys.argv[1])))
