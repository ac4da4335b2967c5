"""Check `lmp prepare` on real text, under kills, and on a cluster.

    python -m scripts.check_prepare PART... --corpora FOLDER

docs/prepare.md describes the PARTS, and docs/performance.md the corpora.
"""

import gzip
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import psutil

from lmp.storage import file_sha256

LMP = [sys.executable, "-m", "lmp"]
KILLS = 20


def lmp(*arguments: object) -> Any:
    done = subprocess.run([*LMP, *map(str, arguments), "--json"], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return json.loads(done.stdout)


def rows(*paths: Path) -> list[dict[str, str]]:
    return [json.loads(row) for p in paths for row in gzip.decompress(p.read_bytes()).splitlines()]


def kept(out: Path) -> list[dict[str, str]]:
    return rows(*out.glob("text/*.jsonl.gz"))


def write_rows(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def checksums(folder: Path) -> dict[Path, str]:
    return {p.relative_to(folder): file_sha256(p) for p in folder.rglob("*") if p.is_file()}


def require(holds: bool, finding: str) -> None:
    if not holds:
        raise click.ClickException(finding)
    print(finding, flush=True)


def extraction(corpora: Path, work: Path) -> None:
    def ngrams(text: str) -> Counter[tuple[str, ...]]:
        words = re.findall(r"\w+", text)
        return Counter(tuple(words[at : at + 4]) for at in range(len(words) - 3))

    lmp("prepare", corpora / "articles/html", "--out", work / "out")
    found, scores = {Path(row["source"]).name: row["text"] for row in kept(work / "out")}, []
    for gold in rows(corpora / "articles/gold.jsonl.gz"):
        ours, theirs = ngrams(found.get(gold["file"], "")), ngrams(gold["text"])
        scores.append(2 * (ours & theirs).total() / (ours.total() + theirs.total()))
    mean = sum(scores) / len(scores)
    require(mean >= 0.92, f"The mean F1 of word 4-grams on {len(scores)} pages is {mean:.3f}.")


def model(corpora: Path, work: Path) -> None:
    """Train one model for the same steps on raw and on prepared pages, and score other pages."""
    gold, pages = rows(corpora / "articles/gold.jsonl.gz"), work / "pages"
    pages.mkdir()
    for row in (row for number, row in enumerate(gold) if number % 5):
        (pages / row["file"]).write_bytes((corpora / "articles/html" / row["file"]).read_bytes())
    unseen = write_rows(work / "unseen.jsonl", [row["text"] for row in gold[::5]])
    settings = ["tokenizer.vocab_size=1024"]
    lmp("prepare", pages, "--out", work / "prepared", "--set", *settings)
    settings += ["model.layers=2", "model.width=128", "model.context=128", "train.batch_size=16"]
    scores = {}
    for name in ("pages", "prepared"):
        lmp("train", work / name, "--name", name, "--steps=300", *(f"--set={s}" for s in settings))
        scores[name] = lmp("eval", name, unseen)["bits_per_byte"]
    finding = "Bits per byte: {prepared:.2f} from the prepared pages, and {pages:.2f} from HTML."
    require(scores["prepared"] < scores["pages"], finding.format(**scores))


def copies(corpora: Path, work: Path) -> None:
    texts, draw = [r["text"] for r in rows(corpora / "eltec-eng/train.jsonl.gz")], random.Random(0)
    vocabulary = sorted({*texts[0].split()})

    def changed(text: str) -> str:
        words = text.split(" ")
        for place in draw.sample(range(len(words)), max(1, round(len(words) / 100))):
            words[place] = draw.choice(vocabulary)
        return " ".join(words)

    files = {
        "a": texts,
        "exact": draw.sample(texts, 300),
        "near": [*map(changed, draw.sample(texts, 1000))],
    }
    paths = [write_rows(work / f"{name}.jsonl", own) for name, own in files.items()]
    lmp("prepare", *paths, "--out", work / "out", "--set=tokenizer.kind=char")
    left = Counter(Path(row["source"]).stem for row in kept(work / "out"))
    require(
        left["a"] == len(texts) and not left["exact"] and left["near"] <= 50,
        f"Kept {left['a']:,} of {len(texts):,} chapters, {left['exact']} of 300 exact copies, and "
        f"{left['near']} of 1,000 with 1% of their words changed.",
    )


def keeping(corpora: Path, work: Path) -> None:
    sources = {
        "novels": [corpora / "eltec-eng/train.jsonl.gz"],
        "poems": [corpora / "multilingual/zh.txt", "--set=data.document=paragraph"],
        "python": ["builtin:python"],
    }
    for name, data in sources.items():
        options = "--out", work / name, "--set=tokenizer.kind=char"
        whole = lmp("prepare", *data, *options, "--clean=none")
        for level in ("light", "web"):
            left = lmp("prepare", *data, *options, "--clean", level)
            shares = [left[key] / whole[key] for key in ("documents", "bytes")]
            finding = "{} keeps {:.1%} of the documents and {:.1%} of the bytes: {}, {}"
            is_fine = level == "web" or min(shares) >= 0.99
            require(is_fine, finding.format(level, *shares, name, left["dropped"]))


def mixed_job(corpora: Path, work: Path) -> tuple[list[str], dict[Path, str], float]:
    """Return the arguments of a job with several formats, its right result, and its seconds."""
    data = "articles", "eltec-eng/valid.jsonl.gz", "wikitext-2", "multi30k", "multilingual"
    arguments, began = ["prepare", *(str(corpora / name) for name in data)], time.monotonic()
    lmp(*arguments, "--out", work / "whole", "--workers=1")
    return arguments, checksums(work / "whole"), time.monotonic() - began


def kills(corpora: Path, work: Path) -> None:
    """Kill the main process, one other, or all. A job that finishes is compared and begun anew."""
    (arguments, expected, seconds), draw = mixed_job(corpora, work), random.Random(0)
    killed = finished = 0
    while True:
        out = work / f"killed-{finished}"
        command = [*LMP, *arguments, "--out", str(out), "--workers", str(draw.randint(1, 3))]
        job = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            job.wait(draw.uniform(0.05, 0.5) * seconds if killed < KILLS else None)
        except psutil.TimeoutExpired:
            family = [job, *job.children(recursive=True)]
            for victim in draw.choice([family, [job], [draw.choice(family)]]):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            killed += 1
            job.wait()
        else:
            if job.returncode:
                raise click.ClickException(f"{' '.join(command)} failed.")
        if job.returncode == 0:
            finished += 1
            require(checksums(out) == expected, f"Job {finished} is compared after {killed} kills.")
            if killed == KILLS:
                return print("Every job ended in the same bytes as the unbroken one.")


def ray(corpora: Path, work: Path) -> None:
    """Start two nodes. Nothing of theirs may reach a network, so there must be none."""
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        raise click.ClickException("Run this in a network namespace, as docs/prepare.md shows.")
    arguments, expected, _ = mixed_job(corpora, work)
    # Without this file, Ray asks for cloud metadata even when its usage statistics are off.
    (work / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": str(work), "RAY_TMPDIR": str(work), "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this means loopback.
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        os.environ["RAY_ADDRESS"] = cluster.address
        lmp(*arguments, "--out", work / "out", "--executor=ray")
    finally:
        cluster.shutdown()
    require(checksums(work / "out") == expected, "Two Ray nodes are compared with one worker.")
    print("They wrote the same bytes.")


def slurm(corpora: Path, work: Path) -> None:
    """Use the Slurm cluster that is there. Its nodes must share TMPDIR."""
    arguments, expected, _ = mixed_job(corpora, work)
    lmp(*arguments, "--out", work / "slurm", "--executor=slurm", "--workers=2")
    require(checksums(work / "slurm") == expected, "Two Slurm tasks are compared with one worker.")
    print("They wrote the same bytes.")


PARTS = {part.__name__: part for part in (extraction, model, copies, keeping, kills, ray, slurm)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, required=True, type=click.Choice(list(PARTS)))
@click.option("--corpora", required=True, type=click.Path(exists=True, resolve_path=True))
def main(parts: tuple[str, ...], corpora: str) -> None:
    for part in parts:
        with tempfile.TemporaryDirectory() as work:
            os.environ |= {"LMP_EXP_DIR": f"{work}/exp", "LMP_CACHE_DIR": f"{work}/cache"}
            PARTS[part](Path(corpora), Path(work))


if __name__ == "__main__":
    main()
