"""Build the wheel, install it in a fresh environment, and run `smoke.py` there.

    python scripts/check_install.py [--lowest]

It needs only the standard library. The environment is temporary, and takes several gigabytes.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The other extras are for working on lmp, and promise no versions.
USER_EXTRAS = ("gguf", "hf", "plot", "prepare")


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def at_lower_bound(requirement: str) -> str:
    if not (parts := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,[^;]*)?(;.*)?", requirement)):
        sys.exit(f'In pyproject.toml, "{requirement}" must begin as in "name>=1.2".')
    return f"{parts[1]}=={parts[2]}{parts[4] or ''}"


def check(python: Path, *requirements: str | Path) -> None:
    # Few of the installed modules are ever imported, so compiling all would waste minutes.
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
    run(python, ROOT / "scripts/smoke.py")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that lmp works as a user installs it.")
    parser.add_argument(
        "--lowest", action="store_true", help="use the lower bounds, not the newest releases"
    )
    lowest = parser.parse_args().lowest
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for name in USER_EXTRAS for line in project["optional-dependencies"][name]]
    # Read for either check, so that CI refuses a dependency without a lower bound.
    lowest_core = [at_lower_bound(line) for line in project["dependencies"]]
    lowest_extras = [at_lower_bound(line) for line in extras]

    with tempfile.TemporaryDirectory(prefix="lmp-install-") as folder:
        python = Path(folder, "bin/python")
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        if lowest:
            check(python, wheel, *lowest_core)
            # transformers needs more than some of our bounds, and pip upgrades only what it must.
            check(python, f"{wheel}[{','.join(USER_EXTRAS)}]", *lowest_extras)
        else:
            check(python, wheel)


if __name__ == "__main__":
    main()
