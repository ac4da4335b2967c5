"""Define `lmp doctor`."""

import os
import tempfile
from pathlib import Path

import click

from lmp.cli import options
from lmp.cli.output import show, show_json
from lmp.errors import RunError
from lmp.terminal import printable


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Check that training works on this machine.

    In about a minute, it trains every task on made-up data, on the device that lmp would choose.
    It leaves no files. Paste its report into a bug report.
    """
    import torch

    from lmp.hardware import devices
    from lmp.tools.doctor import examine

    device, checks = torch.device(devices.choose_device("auto")), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["LMP_CACHE_DIR"] = folder
        for check in examine(device, Path(folder)):
            checks.append(check)
            if not as_json:
                verdict = "ok" if check["ok"] else "FAILED"
                show(printable(f"{verdict:<8}{check['name']}: {check['detail']}"))
    if as_json:
        show_json({"device": str(device), "checks": checks})
    if failed := [check["name"] for check in checks if not check["ok"]]:
        raise RunError(f"These checks failed: {', '.join(failed)}.")
