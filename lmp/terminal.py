"""Print log messages and progress bars on standard error, with control characters escaped."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging import Handler, LogRecord, NullHandler, getLogger

from lmp.errors import InputError

log = getLogger("lmp")

# This matches control characters other than tab and newline, bidirectional overrides, and the
# undecodable bytes of file names.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10


def printable(text: str) -> str:
    """Return `text` with the characters that a terminal would act on written as escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def human(number: float, unit: str = "") -> str:
    """Format 1234567 as 1.23M or, with the unit "B", as 1.23 MB."""
    for prefix in ("", "k", "M", "G" if unit else "B", "T"):
        if abs(number) < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}" if unit else f"{number:.3g}{prefix}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def parse_time(text: str, flag: str = "--time") -> float:
    """Return the seconds in a length such as 90s, 10m, 1.5h, 2d or 1h30m."""
    number = r"(\d+(?:\.\d+)?) *([smhd])(?:ec|in|ours?|ays?)? *"
    if re.fullmatch(f"(?:{number})+", text.lower()):
        units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        seconds = sum(float(n) * units[unit] for n, unit in re.findall(number, text.lower()))
        if 0 < seconds < 10**9:
            return seconds
    raise InputError(f'{flag} takes a length such as 90s, 10m, 1h30m or 2d, not "{text}".')


class Notices(Handler):
    """This handler prints log messages to the current `sys.stderr`."""

    def emit(self, record: LogRecord) -> None:
        prefix = "Warning: " if record.levelname == "WARNING" else ""
        with suppress(OSError):  # a closed terminal or pipe must not end a run
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def shows_notices() -> bool:
    return any(isinstance(handler, Notices) for handler in log.handlers)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide log messages and progress bars from the terminal. Log files are still written."""
    shown = [handler for handler in log.handlers if isinstance(handler, Notices)]
    # With no handler at all, Python would print the warnings itself.
    nowhere = NullHandler()
    log.handlers = [nowhere, *(handler for handler in log.handlers if handler not in shown)]
    try:
        yield
    finally:
        log.handlers = [*shown, *(handler for handler in log.handlers if handler is not nowhere)]


def erase_bar() -> None:
    """Erase the progress bar of a killed process, and show the cursor again."""
    if shows_notices() and sys.stderr.isatty():
        with suppress(OSError):
            print("\r\x1b[2K\x1b[?25h", end="", file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: float, done: float = 0) -> Iterator[Callable[[float, str], None]]:
    """Yield `report(done, detail)`, which updates a bar on a terminal, or logs periodic lines."""
    if not shows_notices():
        yield lambda done, detail: None
    elif sys.stderr.isatty():
        with _live_bar(title, total, done) as report:
            yield report
    else:
        yield _plain_lines(title, total, done)


@contextmanager
def _live_bar(title: str, total: float, done: float) -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(compact=True),
        TextColumn("left"),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=False),
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
        expand=True,
    ) as bar:
        task = bar.add_task(printable(title), total=total, completed=int(done), detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=printable(detail))


def _plain_lines(title: str, total: float, start: float) -> Callable[[float, str], None]:
    began = shown = time.monotonic()

    def report(done: float, detail: str) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= _PLAIN_LINE_SECONDS and done > start:
            shown = now
            left = (now - began) * max(0, total - done) / (done - start)
            log.info(f"{title}: {detail}, {duration(left)} left")

    return report
