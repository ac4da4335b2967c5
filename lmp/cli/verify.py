"""`lmp verify`."""

import click

from lmp.cli import completion, options
from lmp.cli.output import show, show_json
from lmp.errors import RunError
from lmp.terminal import printable


@click.command()
@click.argument("name", shell_complete=completion.run_names)
@click.argument("data", nargs=-1, type=click.Path(readable=False))
@click.option("--valid", multiple=True, metavar="DATA", help="The validation text, if it moved.")
@click.option("--all", "whole", is_flag=True, help="Replay the whole run, not only its last part.")
@options.as_json
def verify(
    name: str, data: tuple[str, ...], valid: tuple[str, ...], whole: bool, as_json: bool
) -> None:
    """Check a run's files, and that training repeats bit for bit.

    It replays the steps between the two newest checkpoints, and changes nothing. Give DATA if
    the training text has moved.
    """
    from lmp.api import verifying

    checks = []
    for check in verifying.verify(name, data, valid, whole):
        checks.append(check)
        if not as_json:
            label = f"{'ok' if check['passed'] else 'FAILED':<8}{check['check']:<13}"
            show(printable(label + check["detail"].replace("\n", "\n" + " " * len(label))))
    failed = dict.fromkeys(check["check"] for check in checks if not check["passed"])
    if as_json:
        show_json({"name": name, "passed": not failed, "checks": checks})
    if failed:
        raise RunError(f'"{name}" could not be verified. Failed: {", ".join(failed)}.')
