"""Show log messages and progress bars in a terminal or a notebook, with users' text escaped."""

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging import INFO, Handler, LogRecord, NullHandler, getLogger

from lmp.errors import InputError

log = getLogger("lmp")

# This matches control characters other than tab and newline, bidirectional overrides, and the
# undecodable bytes of file names.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10
_REFRESH_SECONDS = 0.25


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
            # A notebook paints all of standard error red.
            stream = sys.stdout if isinstance(self, _CellNotices) and not prefix else sys.stderr
            print(prefix + printable(record.getMessage()), file=stream, flush=True)


class _CellNotices(Notices):
    """This handler prints log messages below a notebook's cell."""


def in_command() -> bool:
    """Say whether this code runs for one of the commands, and not for a call from Python."""
    return any(type(handler) is Notices for handler in log.handlers)


@contextmanager
def notices_in_notebook() -> Iterator[None]:
    """Under a Jupyter kernel, show notices and progress as the commands do."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel") or log.handlers:
        yield
        return
    level, propagate = log.level, log.propagate
    log.addHandler(handler := _CellNotices())
    log.setLevel(level or INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def copied_to(handler: Handler) -> Iterator[None]:
    """Give `handler` every notice, while the other handlers get only what they would have."""
    level, wanted = log.level, log.getEffectiveLevel()

    def copy(record: LogRecord) -> bool:
        handler.handle(record)
        return record.levelno >= wanted

    log.addFilter(copy)
    log.setLevel(min(wanted, INFO))
    try:
        yield
    finally:
        log.removeFilter(copy)
        log.setLevel(level)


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


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Leave out the messages that have been shown already."""
    seen = set[str]()

    def is_new(record: LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    for handler in (handlers := [own for own in log.handlers if isinstance(own, Notices)]):
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


def erase_bar() -> None:
    """Erase the progress bar of a killed process, and show the cursor again."""
    if shows_notices() and sys.stderr.isatty():
        with suppress(OSError):
            print("\r\x1b[2K\x1b[?25h", end="", file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: float, done: float = 0) -> Iterator[Callable[[float, str], None]]:
    """Yield `report(done, detail)`, which updates a bar on a terminal, or logs periodic lines."""
    if any(isinstance(handler, _CellNotices) for handler in log.handlers):
        with _cell_bar(title, total, done) as report:
            yield report
    elif shows_notices() and sys.stderr.isatty():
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


@contextmanager
def _cell_bar(title: str, total: float, start: float) -> Iterator[Callable[[float, str], None]]:
    """Show a bar that stays in the notebook. Work that ends at once gets none."""
    with warnings.catch_warnings(action="ignore"):  # Without ipywidgets, the bar is text.
        from tqdm.auto import tqdm

    layout = "{desc} {bar} {remaining} left{postfix}"
    options = {"bar_format": layout, "delay": _REFRESH_SECONDS, "file": sys.stdout}
    with tqdm(desc=printable(title), total=total, initial=start, **options) as bar:

        def report(done: float, detail: str) -> None:
            bar.set_postfix_str(printable(detail), refresh=False)
            bar.update(done - bar.n)

        yield report


def _plain_lines(title: str, total: float, start: float) -> Callable[[float, str], None]:
    began = shown = time.monotonic()

    def report(done: float, detail: str) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= _PLAIN_LINE_SECONDS and done > start:
            shown = now
            left = (now - began) * max(0, total - done) / (done - start)
            log.info(f"{title}: {detail}, {duration(left)} left")

    return report
