"""Time and memory of `lmp prepare` at two sizes, with one worker and two, and against datatrove.

    python -m benchmarks.corpus NOVELS [--datatrove PYTHON] [--megabytes 200 2000]

The input is one JSON Lines file. Each document is 40 random sentences of NOVELS, so that none is a
duplicate, and the words that occur only once are respelled as it goes, so that new ones keep
coming. PYTHON is an interpreter that has datatrove[processing], orjson and tokenizers<1.
"""

import json
import os
import random
import re
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from string import ascii_lowercase

import click
import psutil

from benchmarks.processes import ROOT, Finished, Lmp, python
from benchmarks.setting import documents, row
from lmp.data.tokenizers import load_tokenizer
from lmp.hardware.host import processor
from lmp.interop.tokenizer_json import describe

MEGABYTE, SENTENCES = 10**6, 40
SMALL_MODEL = [f"--set=model.{setting}" for setting in ("layers=2", "width=128", "context=128")]


def sentences(novels: Path) -> list[bytes]:
    """Return the sentences as they stand in JSON, with a NUL inside each rare word."""
    text = " ".join(documents(novels))
    counts = Counter(words := text.split(" "))
    marked = (f"{w[:2]}\0{w[2:]}" if counts[w] == 1 and w.isalpha() else w for w in words)
    escaped = json.dumps(" ".join(marked), ensure_ascii=False)[1:-1].replace("\\u0000", "\0")
    return re.split(rb"(?<=[.!?] )", escaped.encode())


def write_text(pool: list[bytes], size: int, path: Path) -> None:
    draw, once = random.Random(0), sum(map(len, pool))
    with path.open("wb") as file:
        while file.tell() < size:
            mark = "".join(ascii_lowercase[int(digit)] for digit in str(file.tell() // once))
            text = b"".join(draw.choices(pool, k=SENTENCES)).replace(b"\0", mark.encode())
            file.write(b'{"text": "%s"}\n' % text)
        os.fsync(file.fileno())


def prepare(lmp: Lmp, *arguments: object) -> tuple[Finished, int]:
    """Return the run, and the most memory that any one of its processes had."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lmp, "prepare", *arguments, "--json")
        while not wait([run], timeout=0.2).done:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    peak = max(peak, child.memory_info().rss)
        return run.result(), peak


def against_datatrove(text: Path, prepared: Path, interpreter: str) -> None:
    """Tokenize a quarter of `text`. datatrove gives each worker whole files, so it is in two."""
    work, lines = text.parent, text.read_bytes().splitlines(keepends=True)
    (halves := work / "halves").mkdir()
    size = sum((halves / f"{n}.jsonl").write_bytes(b"".join(lines[n::8])) for n in (0, 1))
    vocabulary = work / "tokenizer.json"
    vocabulary.write_text(json.dumps(describe(load_tokenizer(prepared / "tokenizer"))))
    arguments = ROOT / "benchmarks/peers/trove.py", halves, vocabulary, work / "trove", 2
    theirs = python(*arguments, interpreter=interpreter).seconds
    options = "--clean=none", "--tokenizer", prepared, "--workers=2"
    ours = Lmp(work)("prepare", halves, "--out", work / "ours", *options).seconds
    figures = f"lmp {ours:.1f} s", f"datatrove {theirs:.1f} s", f"{theirs / ours:.1f} times as fast"
    row(f"tokenizing {size / MEGABYTE:.0f} MB, 2 workers", *figures)


def first_step(lmp: Lmp, corpus: Path) -> float:
    """Return the seconds that a run of one step takes, validation and saving included."""
    lmp.forget()
    options = "--steps=1", "--set=train.batch_size=8", "--set=train.eval_tokens=1024"
    return lmp.train(corpus, *SMALL_MODEL, *options).seconds


@click.command(help=__doc__)
@click.argument("novels", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--datatrove", metavar="PYTHON")
@click.option("--megabytes", type=int, nargs=2, default=(200, 2000))
def main(novels: Path, datatrove: str | None, megabytes: tuple[int, int]) -> None:
    began, pool = time.perf_counter(), sentences(novels)
    print(processor(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        work, seconds = Path(name), {}
        small, large = texts = [work / f"{size}.jsonl" for size in megabytes]
        for size, text in zip(megabytes, texts, strict=True):
            write_text(pool, size * MEGABYTE, text)
            for workers in (1, 2):
                shutil.rmtree(out := work / "prepared", ignore_errors=True)
                run, peak = prepare(Lmp(work), text, "--out", out, "--workers", workers)
                seconds[text, workers] = run.seconds
                figures = f"{run.seconds:.1f} s", f"{size / run.seconds:.1f} MB/s"
                kept = f"kept {run.result['bytes'] / MEGABYTE:.0f} MB"
                row(f"{size} MB, --workers {workers}", *figures, kept, peak_bytes=peak)
            row("two workers against one", f"{seconds[text, 1] / seconds[text, 2]:.2f} times")
        growth = f"{seconds[large, 2] / seconds[small, 2]:.1f} times the time"
        row(f"{megabytes[1] / megabytes[0]:.0f} times the text", growth)

        if datatrove:
            against_datatrove(small, out, datatrove)
        # With one tokenizer, both sizes train the same model.
        lmp, plain = Lmp(work), work / "plain"
        lmp("prepare", small, "--out", plain, "--clean=none", "--tokenizer", out)
        first_step(lmp, plain)  # This compiles the kernels.
        for size, corpus in zip(megabytes, (plain, out), strict=True):
            row(
                f"{size} MB, a run of one step",
                f"{min(first_step(lmp, corpus) for _ in 'ab'):.1f} s",
            )
    row("the whole benchmark", f"{time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
