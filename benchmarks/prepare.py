"""Time and memory to prepare a corpus from a cold cache, against bare sentencepiece encoding.

    python -m benchmarks.prepare CORPUS [--megabytes 60 --megabytes 600] [--vocab-size V]

lmp encodes each distinct word once, so copies of one text would flatter it. CORPUS is therefore
repeated with every word that occurs only once in it spelled differently in each copy. New words
then keep coming as fast as they do at the end of CORPUS, whereas in real text they slow down.

"whole" is all that `lmp train` does first: reading, learning a BPE tokenizer, tokenizing, and
checking the held-out text. "tokenize" is its third step, from the file to the cache. "bare" is
sentencepiece encoding lines that are already in memory, with the same model and cores.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple, TypeVar

import click
import psutil
import sentencepiece

import lmp
from lmp.config.catalog import draft
from lmp.data.corpus import Corpus
from lmp.data.tokenizers import train_tokenizer
from lmp.hardware.host import cores, processor
from lmp.settings import DataSettings, TokenizerSettings
from lmp.tasks.spec import open_dataset

MEGABYTE = 10**6
BARE_BYTES = 20 * MEGABYTE
LAYOUTS = {"documents": "many.jsonl", "one file": "one.txt"}
ROW = "{:>6} {:>10} {:>8} {:>8} {:>10} {:>14} {:>10} {:>11} {:>14}"

Result = TypeVar("Result")


class Preparation(NamedTuple):
    size: int
    seconds: float
    tokenize_seconds: float
    peak_bytes: int
    model: bytes


def endless(passages: list[str]) -> Iterator[str]:
    """The passages, and then copies in which the rarest words are new ones."""
    counts = Counter(word for passage in passages for word in passage.split(" "))
    rare = [word for word, times in counts.items() if times == 1 and word]
    yield from passages
    for copy in count(1):
        mark = "".join(ascii_lowercase[int(digit)] for digit in str(copy))
        respelled = {word: word[0] + mark + word[1:] for word in rare}
        for passage in passages:
            yield " ".join([respelled.get(word, word) for word in passage.split(" ")])


def write_texts(spec: str, size: int, folder: Path) -> None:
    """The same `size` bytes of text as many short documents and as one file."""
    os.environ["LMP_CACHE_DIR"] = str(folder / "source-cache")
    corpus = Corpus([spec], DataSettings(max_bytes=size))
    passages = [text for text, _ in corpus.passages("Reading")]
    many_path, one_path = (folder / name for name in LAYOUTS.values())
    with many_path.open("wb") as many, one_path.open("wb") as one:
        for text in endless(passages):
            many.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")
            one.write(text.encode())
            if one.tell() >= size:
                return


def prepare(path: Path, vocab_size: int | None) -> Preparation:
    os.environ["LMP_CACHE_DIR"] = f"{path}-cache"
    start = time.perf_counter()
    dataset = open_dataset(draft({"data.train": [str(path)]}))
    tokenizer = train_tokenizer(dataset.train, TokenizerSettings(vocab_size=vocab_size))
    learned = time.perf_counter()
    dataset.tokenize(tokenizer)
    tokenized = time.perf_counter()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    size = dataset.train[0].stats.bytes
    return Preparation(size, seconds, tokenized - learned, peak, tokenizer.model)


def bare_rate(path: Path, model: bytes) -> float:
    """Bytes per second, on the start of the text."""
    with path.open("rb") as file:
        lines = file.readlines(BARE_BYTES)
    encoder = sentencepiece.SentencePieceProcessor(model_proto=model)
    texts = [line.decode() for line in lines]
    start = time.perf_counter()
    for first in range(0, len(texts), 10_000):
        encoder.encode(texts[first : first + 10_000], num_threads=cores())
    return sum(map(len, lines)) / (time.perf_counter() - start)


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Everything large runs apart, since a process inherits its parent's peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def short_run(path: Path, dry_run: bool) -> tuple[float, int]:
    """Of the same model at any size: its seconds, and the most bytes that are not mapped files."""
    os.environ |= {"LMP_CACHE_DIR": f"{path}-cache", "LMP_EXP_DIR": f"{path}-exp"}
    settings = {"tokenizer.vocab_size": 4096, "train.tokens": 10**5}
    start, own = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lmp.train, path, settings=settings, dry_run=dry_run)
        while not wait([run], timeout=0.05).done:
            memory = psutil.Process().memory_info()
            own = max(own, memory.rss - getattr(memory, "shared", 0))
        run.result()
    return time.perf_counter() - start, own


def row(layout: str, run: Preparation, bare: float) -> str:
    whole, tokenize = run.size / run.seconds, run.size / run.tokenize_seconds
    return ROW.format(
        round(run.size / MEGABYTE),
        layout,
        f"{run.seconds:.1f}",
        round(run.peak_bytes / MEGABYTE),
        *(f"{rate / MEGABYTE:.1f}" for rate in (whole, tokenize, bare)),
        *(f"{rate / bare:.0%}" for rate in (whole, tokenize)),
    )


@click.command(help=__doc__)
@click.argument("corpus")
@click.option("--megabytes", type=click.IntRange(1), multiple=True, default=(60, 600))
@click.option("--vocab-size", type=int, help="By default it follows the size, as in lmp train.")
def main(corpus: str, megabytes: tuple[int, ...], vocab_size: int | None) -> None:
    print(f"{processor()}, {cores()} cores, sentencepiece {sentencepiece.__version__}")
    rates = ("whole MB/s", "tokenize MB/s", "bare MB/s", "whole/bare", "tokenize/bare")
    print(ROW.format("MB", "layout", "seconds", "peak MB", *rates))
    for size in megabytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            in_fresh_process(write_texts, corpus, size * MEGABYTE, folder)
            for layout, filename in LAYOUTS.items():
                run = in_fresh_process(prepare, folder / filename, vocab_size)
                bare = in_fresh_process(bare_rate, folder / LAYOUTS["one file"], run.model)
                print(row(layout, run, bare), flush=True)
            in_fresh_process(short_run, folder / LAYOUTS["one file"], True)
            seconds, own = in_fresh_process(short_run, folder / LAYOUTS["one file"], False)
            print(f"{size:>6} a short run from the cache: {seconds:.1f} s, {own / MEGABYTE:.0f} MB")


if __name__ == "__main__":
    main()
