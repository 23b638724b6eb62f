"""Lets a long loop say how far it is. Unless the calling thread has set a display, that does nothing.

The command line sets one on a terminal. Work that other threads or processes start is not shown.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Takes the amount of work that has been done since its last call.
Advance = Callable[[int], None]
# Shows one phase of the work for the length of a block. It takes a label, and the total amount if that is known.
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("progress", default=None)


@contextmanager
def displayed_by(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def phase(label: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """A phase of the work, which may lie within another. The label says what is counted, as in "Files deleted"."""
    display = _display.get()
    return display(label, total) if display else nullcontext(lambda amount: None)


def tracked(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """The same items, each of which counts as done when the next is asked for."""
    return _tracked(items, label, total) if _display.get() else iter(items)


def _tracked(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    with phase(label, total) as advance:
        for item in items:
            yield item
            advance(1)
