"""Counts the commits that a piece of work makes, so that its report cannot say that there was nothing to do.

Many commits are side effects, deep below whoever writes the report: a tag moves, a mirror catches up, a record is
renewed. So each commit is noted where it lands, for the innermost `counting_commits` block of the same thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class CommitCount:
    # The name of the table that the work is on.
    table: str
    to_table: int = 0
    # The commits to its mirror and its changelog, including those that create them.
    to_others: int = 0
    # The snapshot that the last commit to the table itself added, if any added one.
    snapshot_id: int | None = None

    @property
    def commits(self) -> int:
        """The figure for a report. However many commits a mirror takes to follow, they count once, and only alone."""
        return self.to_table or min(self.to_others, 1)


_current: ContextVar[CommitCount | None] = ContextVar("commit_count", default=None)


@contextmanager
def counting_commits(table: str) -> Iterator[CommitCount]:
    token = _current.set(count := CommitCount(table))
    try:
        yield count
    finally:
        _current.reset(token)


def note_commit(table: str, snapshot_id: int | None = None) -> None:
    if (count := _current.get()) is None:
        return
    if table == count.table:
        count.to_table += 1
        count.snapshot_id = snapshot_id or count.snapshot_id
    else:
        count.to_others += 1
