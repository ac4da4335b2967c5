"""Run every command once, as a user of the installed package would.

    ENVIRONMENT/bin/python scripts/smoke.py

It works in an empty temporary folder, and uses only what is public. It looks for what an
installation can break, such as a missing file or a changed dependency, and not for quality.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import chdir, suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow.parquet
from huggingface_hub import hf_hub_download

import lmp
from lmp.data.readers.compression import zstd

PUBLISHED = "HuggingFaceTB/SmolLM2-135M"
MOCK_HUB = Path(__file__).parents[1] / "tests/data/mock_hub.py"
PYTHON_SOURCE = "builtin:python --set data.max_bytes=200000"
BRIEF = "--steps 4 --set train.batch_size=4 --set train.eval_tokens=256"
TINY = f"{BRIEF} --set model.layers=2 --set model.width=64 --set model.context=64"
# Short lines of English, from the language reference that comes with Python.
LINES = sorted({*re.findall(r"^[A-Z][a-z]+(?: [a-z]+){5}", "\n".join(topics.values()), re.M)})

commands_run: set[str] = set()


def run(line: str, status: int = 0, says: str = "", **variables: str) -> str:
    """Run a program of this environment, check its exit status and words, and return its output."""
    program, *arguments = shlex.split(line)
    began = time.monotonic()
    done = subprocess.run(
        [Path(sysconfig.get_path("scripts"), program), *arguments],
        env=os.environ | variables,
        input="Hello\n",
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(f"{time.monotonic() - began:5.1f} s  {line}", flush=True)
    output = done.stdout + done.stderr
    if done.returncode != status or says not in output or "Traceback" in output:
        wanted = f"status {status}" + (f' and "{says}"' if says else "")
        sys.exit(f"{output}\nThis ended with status {done.returncode}. Wanted: {wanted}.")
    if program == "lmp":
        commands_run.add(arguments[0])
    return done.stdout


def write(name: str, lines: list[str]) -> Path:
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def causal() -> None:
    run("lmp prepare builtin:python --out corpus --set tokenizer.kind=char", says="documents")
    run(f"lmp tokenize {PYTHON_SOURCE} --name subwords --vocab-size 400")
    # A run falls back to plain torch if the kernels do not build, which would hide a lost header.
    how = "with kernels" if sys.platform == "linux" and shutil.which("c++") else ""
    cpu = "--set train.device=cpu"
    run(f"lmp train {PYTHON_SOURCE} --name causal --tokenizer subwords {TINY} {cpu}", says=how)
    run("lmp eval causal")
    run("lmp generate causal 'def read(' --max-tokens 8")
    run("lmp verify causal")
    run(f"lmp train-ddp {PYTHON_SOURCE} --name ddp --nproc 2 --recipe char-quick {TINY}")
    run("lmp runs", says="ddp")
    run(f"lmp sweep {PYTHON_SOURCE} --name grid --tokenizer subwords --seeds 2 {TINY}", says="±")
    run("lmp doctor", says="tokens per second")
    run("lmp settings optim.lr", says="learning rate")
    checked = "transformers gives the same ids" if find_spec("transformers") else 'extra "hf"'
    run("lmp export causal --format hf --out causal-hf", says=checked)
    run("lmp generate ./causal-hf 'def read(' --max-tokens 8")


def chat() -> None:
    write("talks.jsonl", [json.dumps({"prompt": line[:9], "completion": line}) for line in LINES])
    run(f"lmp train talks.jsonl --name talk --task chat --init-from causal {BRIEF}")
    run("lmp chat talk --max-tokens 8")
    write("quiz.csv", ["question,answer", "What is two and two?,4", "And one more?,5"])
    run("lmp eval talk quiz.csv --benchmark answers")
    run("lmp runs talk --scores", says="answers")
    pairs = [{"prompt": line[:20], "chosen": line, "rejected": "No."} for line in LINES]
    write("pairs.jsonl", [*map(json.dumps, pairs)])
    run(f"lmp train pairs.jsonl --name polite --task preference --init-from talk {BRIEF}")


def encoders() -> None:
    run(f"lmp train {PYTHON_SOURCE} --name electra --task electra {TINY}")
    run(f"lmp train {PYTHON_SOURCE} --name bert --task bert {TINY}")
    run("lmp export bert --format hf --out bert-hf")

    # Make the export into an early published BERT, whose tokenizer is only a vocab.txt.
    for path in Path("bert-hf").glob("*token*"):
        path.unlink()
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
    write("bert-hf/vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])
    run("lmp generate ./bert-hf 'A [MASK] line'")

    labels = [str(" the " in line) for line in LINES]
    pyarrow.parquet.write_table(pyarrow.table({"text": LINES, "label": labels}), "texts.parquet")
    run(f"lmp train texts.parquet --name classify --task classify --init-from electra {BRIEF}")

    tagged = [line.replace(" ", " O\n").replace(" O", " B-FIRST", 1) + " O\n" for line in LINES]
    write("words.conll", tagged)
    run(f"lmp train words.conll --name tag --task tag --init-from bert {BRIEF}")

    asked = [{"context": line, "question": "First?", "answers": line.split()[0]} for line in LINES]
    write("questions.jsonl", [json.dumps(row) for row in asked])
    run(f"lmp train questions.jsonl --name span --task span --init-from ./bert-hf {BRIEF}")
    run(f"lmp train texts.parquet --name embed --task embed --init-from bert {BRIEF}")
    run("lmp embed embed 'A line' --out vectors.npy")


def translation() -> None:
    write("pairs.en", LINES)
    write("pairs.ne", [" ".join(reversed(line.split())) for line in LINES])
    run(f"lmp train pairs.en pairs.ne --name translate --task translate {TINY}")
    run("lmp eval translate --json", says="bleu")


def sources() -> None:
    records = write("lines.jsonl", [json.dumps({"text": line}) for line in LINES])
    Path("lines.jsonl.zst").write_bytes(zstd.compress(records.read_bytes()))
    run(f"lmp train lines.jsonl.zst --name lstm --model lstm {TINY}")

    hub = runpy.run_path(str(MOCK_HUB))["MockHub"]()
    hub.repositories["org/lines"] = {"train.jsonl": records.read_bytes()}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    run(
        "lmp tokenize hf:org/lines --name streamed --kind unigram --vocab-size 400",
        HF_ENDPOINT=hub.url,
        HF_HOME=str(Path("hf-home").resolve()),
        HF_HUB_OFFLINE="0",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
    )


def extras() -> None:
    for package, extra, line, made in (
        ("gguf", "gguf", "lmp export causal --format gguf --dtype q8_0 --out", "causal.gguf"),
        ("matplotlib", "plot", "lmp runs causal ddp --plot", "runs.png"),
    ):
        if find_spec(package):
            run(f"{line} {made}")
            assert Path(made).stat().st_size
        else:
            run(f"{line} {made}", status=2, says=f'extra "{extra}"')
    write("pages/page.html", ["<html><body><article>", *(f"<p>{line}.</p>" for line in LINES)])
    says = "1 document" if find_spec("trafilatura") else "'.[prepare]'"
    run("lmp prepare pages --out from-pages", 0 if find_spec("trafilatura") else 2, says)


def cleaning() -> None:
    assert json.loads(run("lmp clean --dry-run --json"))["bytes"] > 0
    run("lmp clean", says="Freed")
    run("lmp eval exp/causal")
    run("lmp train --branch-from causal --steps 8 --name longer", status=2, says="was cleaned")


def advice() -> None:
    """Other packages' commands, which our messages tell the user to run."""
    run("hf auth login --help", HF_HUB_OFFLINE="1")
    run("tensorboard --inspect --logdir exp/causal", says="train/loss")


def python_names() -> None:
    for name in lmp.__all__:
        getattr(lmp, name)
    assert lmp.load("causal").encode("def read(") == lmp.load("./causal-hf").encode("def read(")


def published() -> None:
    # Fetched here first, so that no error of ours can pass for a failed download.
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(PUBLISHED, name)
    except OSError as error:
        print(f"SKIPPED: {PUBLISHED} could not be downloaded: {error}")
        return
    prompt = "'Monday, Tuesday, Wednesday,' --temperature 0 --max-tokens 4"
    run(f"lmp generate hf:{PUBLISHED} {prompt}", says="Thursday")


def every_command_was_run() -> None:
    listed = re.findall(r"^  (\S+)", run("lmp --help").split("\nCommands:\n")[1], re.M)
    if missed := sorted(set(listed) - commands_run):
        sys.exit(f"lmp has commands that {__file__} does not run: {', '.join(missed)}.")


def print_versions() -> None:
    print("Python", sys.version.split()[0])
    for name in sorted({re.split(r"[^\w.-]", line)[0] for line in metadata.requires("lmp") or ()}):
        with suppress(metadata.PackageNotFoundError):
            print(name, metadata.version(name))


def main() -> None:
    if not Path(lmp.__file__).is_relative_to(sys.prefix):
        sys.exit(f"lmp comes from {lmp.__file__}. Install its wheel in this environment instead.")
    print_versions()
    # The user's runs stay untouched, and each command is spared from compiling torch again.
    for name in ("LMP_EXP_DIR", "LMP_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="lmp-smoke-") as folder, chdir(folder):
        causal()
        chat()
        encoders()
        translation()
        sources()
        extras()
        cleaning()
        advice()
        python_names()
        published()
        every_command_was_run()
    print("The installation works.")


if __name__ == "__main__":
    main()
