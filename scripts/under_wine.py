"""Run the README's commands on Windows' Python, under Wine.

    python scripts/under_wine.py FOLDER

It needs wine, clang, lld, micromamba and uv. It installs Python and lmp's dependencies for Windows
into FOLDER, and reuses them the next time.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.11"  # A later one asks Windows for its version in a way that Wine 8 lacks.
TINY = "--steps 8 --set model.layers=1 --set train.batch_size=4 --set train.eval_tokens=256"


def install(python: Path) -> None:
    def call(*words: object) -> None:
        subprocess.run([*map(str, words)], check=True)

    if not (python / "python.exe").exists():
        wanted = "--platform=win-64", "--channel=conda-forge", f"python={PYTHON}", "vc14_runtime"
        call("micromamba", "create", "--yes", "--quiet", "--prefix", python, *wanted)
    # Wheels that are built with Rust want this function, which Wine 8 has under an older name.
    empty, library = python / "empty.obj", python / "bcryptprimitives.dll"
    call("clang", "--target=x86_64-pc-windows-msvc", "-c", "-xc", os.devnull, "-o", empty)
    forwarded = "/export:ProcessPrng=advapi32.SystemFunction036"
    call("lld-link", "/dll", "/noentry", forwarded, f"/out:{library}", empty)
    windows = "--python-platform=x86_64-pc-windows-msvc", f"--python-version={PYTHON}"
    place = f"--target={python / 'Lib/site-packages'}", f"--constraint={ROOT / 'constraints.txt'}"
    call("uv", "pip", "install", "--quiet", "--reinstall-package=lmp", *windows, *place, ROOT)


class Windows:
    def __init__(self, folder: Path, work: Path) -> None:
        self.python, self.work, self.failed = folder / "python/python.exe", work, False
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        self.variables |= {"WINEPREFIX": str(folder / "prefix"), "WINEDEBUG": "-all"}
        self.variables |= {"WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe="}
        self.variables |= {"WINEPATH": str(folder / "python/Library/bin")}
        self.variables |= {"KMP_AFFINITY": "disabled"}  # Wine cannot describe the processor.
        subprocess.run(["winecfg", "/v", "win10"], env=self.variables, check=True)

    def lmp(self, line: str, status: int = 0, says: str = "") -> str:
        """Run a command with its output redirected, and report how it went."""
        command = ["wine", self.python, "-m", "lmp", *shlex.split(line)]
        options = {"cwd": self.work, "env": self.variables, "input": b"Hello\r\n"}
        done = subprocess.run(command, capture_output=True, **options)
        result, notices = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        ok = done.returncode == status and says in result + notices and "Traceback" not in notices
        print(f"{'ok' if ok else 'FAILED':<8}lmp {line}", flush=True)
        if not ok:
            print(
                f"Status {done.returncode}, and wanted {status} with {says!r}:\n{result}{notices}"
            )
        self.failed |= not ok
        return result

    def write(self, name: str, text: str) -> None:
        (path := self.work / name).parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\r\n")


def try_commands(windows: Windows) -> None:
    for number, text in enumerate(topics.values()):
        windows.write(f"{'val' if number < 3 else 'my_texts'}/{number}.txt", text)
    lines = sorted({line.strip() for line in "".join(topics.values()).splitlines()} - {""})[-400:]
    rows = [json.dumps({"text": line, "label": str(" the " in line)}) for line in lines]
    windows.write("reviews.jsonl", "\n".join(rows))
    windows.write("train.de", "\n".join(" ".join(line.split()[::-1]) for line in lines))
    windows.write("train.en", "\n".join(lines))
    rows = [json.dumps({"prompt": line[:20], "completion": line}) for line in lines]
    windows.write("talks.jsonl", "\n".join(rows))

    lmp = windows.lmp
    lmp('train my_texts/ --valid "val/*.txt" --name first --time 20s', says="3 documents")
    lmp("eval first", says="bits_per_byte")
    lmp("generate first Кот --max-tokens 5", says="Кот")
    lmp("export first --format hf --out first-hf")
    lmp("verify first", says="bit for bit")
    lmp("runs", says="first")
    lmp("train-ddp --nproc 2 my_texts/ --name big", status=2, says="Use lmp train")
    lmp(f"train my_texts/ --task bert --name encoder {TINY}")
    lmp("train reviews.jsonl --task classify --init-from encoder --name mood --steps 4")
    lmp(f"train train.de train.en --task translate --name de-en {TINY}")
    lmp("train talks.jsonl --task chat --init-from first --name talk --steps 4")
    lmp("chat talk")
    lmp("prepare my_texts/ --out corpus")
    lmp(f"sweep corpus --name rates --vary optim.lr=0.01,0.02 {TINY}")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    install((folder := Path(sys.argv[1]).resolve()) / "python")
    with tempfile.TemporaryDirectory() as work:
        try_commands(windows := Windows(folder, Path(work)))
    sys.exit(windows.failed)


if __name__ == "__main__":
    main()
