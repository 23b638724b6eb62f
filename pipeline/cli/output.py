"""All that the commands print goes through here, so that a table's text cannot act on the terminal."""

import argparse
import json
import logging
import os
import re
import stat
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

from eqdv.pipeline.cli import layout
from eqdv.tables.common import progress
from eqdv.tables.common.clock import SYSTEM_CLOCK, Clock
from eqdv.tables.common.errors import Code, EqdvError, redact
from eqdv.tables.common.text import format_moment, plural

if TYPE_CHECKING:
    from rich.progress import Progress

DONE, FAILED, USAGE, UNKNOWN, LAGGING = range(5)

# Control characters other than the newline, and Unicode characters that reorder or break text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass
class _State:
    """What the process's output remembers from one line to the next."""

    # The last error of each stream that has lost a line.
    write_failures: dict[TextIO, OSError] = field(default_factory=dict)
    # The clock for a resident job's timestamps.
    clock: Clock | None = None
    bars: "Progress | None" = None


_state = _State()


@contextmanager
def with_timestamps(clock: Clock = SYSTEM_CLOCK) -> Iterator[None]:
    """Until the block ends, each line starts with the time, and each JSON object has it as `time`."""
    _state.clock = clock
    try:
        yield
    finally:
        _state.clock = None


def _timestamp() -> str | None:
    return format_moment(clock.now().replace(microsecond=0)) if (clock := _state.clock) else None


def _stamped(text: str) -> str:
    return f"{stamp} {text}" if (stamp := _timestamp()) else text


def printable(text: str) -> str:
    """Escape a name or a value for the terminal, including its newlines, so that it stays on one line."""
    return _escape(text).replace("\n", "\\n")


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _terminal_width(stream: TextIO) -> int | None:
    """None for a file or a pipe, whose lines stay whole so that they can be searched."""
    with suppress(OSError, ValueError):
        if stream.isatty():
            return os.get_terminal_size(stream.fileno()).columns or None
    return None


def _write(stream: TextIO, text: str, *, may_wrap: bool = True) -> None:
    encoding = stream.encoding or "utf-8"
    text = _escape(text).encode(encoding, "backslashreplace").decode(encoding)
    if may_wrap and (width := _terminal_width(stream)):
        text = "\n".join(part for line in text.split("\n") for part in layout.wrap(line, width))
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:  # A full log disk must not end the work on the tables.
        _state.write_failures[stream] = error


def finish(status: int) -> int:
    """The exit status of a command that has ended. One whose output was partly lost has not succeeded."""
    if error := _state.write_failures.get(sys.stdout):
        warn(f"eqdv: Some of the output could not be written: {error.strerror}.")
    while _state.write_failures:
        # Python would try to write the stream's buffer once more, and exit with a status of its own.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), _state.write_failures.popitem()[0].fileno())
    return status or (FAILED if error else DONE)


class WarningHandler(logging.Handler):
    """Prints log records as the command's own warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(f"eqdv: {printable(record.getMessage())}")


def say(text: str = "") -> None:
    _write(sys.stdout, _stamped(text))


def warn(text: str) -> None:
    _write(sys.stderr, _stamped(text))


def is_redirected_to_file() -> bool:
    with suppress(OSError, ValueError):
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    return False


def confirm(question: str) -> bool:
    """Asks on stderr, so that stdout holds only the result. The progress bars make way meanwhile."""
    if bars := _state.bars:
        bars.stop()
    warn(f"{question} [y/N]")
    answer = sys.stdin.readline().strip().lower()
    if bars:
        bars.start()
    return answer in ("y", "yes")


def columns(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, expendable: Sequence[str] = (), indent: int = 0
) -> Iterator[str]:
    """A table for stdout, as `layout.table` makes it. The caller will put `indent` spaces before each line."""
    width = _terminal_width(sys.stdout)
    return layout.table(headings, [list(map(printable, row)) for row in rows], width and width - indent, expendable)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal until the block ends, and below it one for each `progress.phase` of the work.

    Yields a function that moves the first bar. It takes the amount done, and the total.
    """
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label, count = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[count]}", markup=False)
    parts = (label, BarColumn(), TaskProgressColumn(), count, TimeElapsedColumn())
    bars = Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False)

    @contextmanager
    def show_phase(label: str, total: int | None) -> Iterator[progress.Advance]:
        task, done = bars.add_task(f"  {label}", total=total, count=""), 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            bars.update(task, completed=done, count=f"{done:,}")

        try:
            yield advance
        finally:
            bars.remove_task(task)

    _state.bars = bars
    try:
        with bars, progress.displayed_by(show_phase):
            first = bars.add_task(printable(description), total=None, count="")
            yield lambda done, total: bars.update(first, completed=done, total=total)
    finally:
        _state.bars = None


def size(count: int) -> str:
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("", 0)) if count >= pair[1])
    return f"{count / scale:,.1f} {unit}" if unit else plural(count, "byte")


def say_json(fields: Mapping[str, Any], stream: TextIO | None = None) -> None:
    stamped = {"time": stamp, **fields} if (stamp := _timestamp()) else fields
    _write(stream or sys.stdout, json.dumps(stamped), may_wrap=False)


def say_failure(error: EqdvError, table: str | None) -> None:
    say_json({"table": table, "outcome": "failed", "error": error.to_json()})


def exit_status(error: EqdvError | None) -> int:
    if error is None:
        return DONE
    return {Code.USAGE: USAGE, Code.COMMIT_UNKNOWN: UNKNOWN}.get(error.code, FAILED)


def warn_of(error: EqdvError, *, verbose: bool, about: str = "") -> None:
    if verbose:
        _write(sys.stderr, redact("".join(traceback.format_exception(error))).rstrip(), may_wrap=False)
    warn(f"eqdv: {printable(about + error.message)}")


def fail(error: EqdvError, args: argparse.Namespace, table: str | None) -> int:
    if getattr(args, "json", False):
        say_failure(error, table)
    warn_of(error, verbose=args.verbose)
    return exit_status(error)
