"""Read a release's files from the git history, and find what its user docs show."""

import io
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path
from zipfile import ZipFile

CHECKOUT = Path(__file__).parents[2]
# These pages are for those who work on lmp itself, and promise nothing.
_INTERNAL = {"architecture.md", "development.md", "kernels.md", "performance.md"}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_SHELL_VARIABLES = {"$SLURM_NNODES": "2", "$SLURM_NODEID": "0", "$FIRST": "node1"}


@cache
def archive(commit):
    """Return the files of a release. There are none where git cannot give them."""
    command = ["git", "-C", CHECKOUT, "archive", "--format=zip", "-0", commit]
    if not (CHECKOUT / ".git").exists():
        return None
    done = subprocess.run(command, capture_output=True)
    return None if done.returncode else ZipFile(io.BytesIO(done.stdout))


@cache
def pages(commit):
    files = archive(commit)
    return {
        Path(name).name: files.read(name).decode()
        for name in (files.namelist() if files else [])
        if re.fullmatch(r"README\.md|docs/.*\.md", name) and Path(name).name not in _INTERNAL
    }


def blocks(page, *languages):
    return [code for language, code in _BLOCK.findall(page) if language in languages]


@cache
def spans(commit):
    """Return all that the docs set as code within their sentences and tables."""
    prose = (_BLOCK.sub("", page) for page in pages(commit).values())
    return {span for text in prose for span in re.findall(r"`([^`\n]+)`", text)}


@cache
def words(commit):
    """Return the flags, keys and values that the docs show."""
    code = [block for page in pages(commit).values() for block in blocks(page, "sh", "python")]
    return set(re.findall(r"[\w./-]+", " ".join([*spans(commit), *code])))


def commands(commit):
    """Return the arguments of each whole `lmp` command in the docs."""
    scripts = [code for page in pages(commit).values() for code in blocks(page, "sh", "console")]
    lines = "\n".join(scripts).replace("\\\n", "").splitlines()
    # A sentence may show just a part of a command, or have capitals stand for its arguments.
    lines += sorted(
        span
        for span in spans(commit)
        if re.match(r"lmp .*--(name|out) ", span) and not re.search(r"\b[A-Z]+\b(?!/)", span)
    )
    found = (re.search(r"(?:^(?:\$ )?|\| |-m |exec )lmp (.*)", line) for line in lines)
    return [_arguments(match) for match in found if match]


def _arguments(match):
    line = match[1].removesuffix("'") if match[0].startswith("exec") else match[1]
    for variable, value in _SHELL_VARIABLES.items():
        line = line.replace(variable, value)
    line = re.sub(r"\$('[^']*')", lambda quoted: quoted[1].replace(r"\t", "\t"), line)
    return tuple(shlex.split(line.partition(" > ")[0], comments=True))
