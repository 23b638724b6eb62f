"""Removes a changelog's old rows, and decides which of its snapshots stay, without stopping a streaming reader.

At its default settings, Spark's streaming reader fails in two ways that a log's upkeep must avoid:

- It refuses a `delete` or `overwrite` snapshot. So old rows leave in a `replace`, which Spark and Flink pass over. The
  spec meant that operation for commits that change no row, but it has no other that means "no news for a stream".
- Its offset stays at the last `append`, whatever follows, and it fails once that snapshot has expired. So an append's
  age counts from the next append, and a quiet log gets an empty one, so that the files of old rows can still go.
"""

import math

from eqdv.tables import properties
from eqdv.tables.actions.changelog.shape import DAY_FIELD
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction
from eqdv.tables.history import ancestor_headers
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.metadata import MAIN, Metadata, Snapshot
from eqdv.tables.spec.snapshot_records import SnapshotHeader
from eqdv.tables.table import Table

DAY_SECONDS = 86_400
_DEFAULT_RETENTION_SECONDS = 7 * DAY_SECONDS
# A log is quiet once its last append is this old.
_QUIET_MS = DAY_SECONDS * 1000


def drop_old_rows(table: Table, source: Metadata) -> Metadata:
    """Removes the days that lie wholly before the retention, and returns the log as it then is.

    The retention is the log's property, or else its source's.
    """
    snapshot_id = new_snapshot_id()
    inherited = properties.read(source, "changelog_retention", _DEFAULT_RETENTION_SECONDS)

    def prepare(log: Metadata, now_ms: int) -> Commit | None:
        first_day = (now_ms / 1000 - properties.read(log, "changelog_retention", inherited)) // DAY_SECONDS
        head = log.head(MAIN)
        files = table.live(log, head).files()  # A user may have deleted rows, and those delete files go with their day.
        old = [file for file in files if (day := _day_of(log, file)) is not None and day < first_day]
        summary = {properties.ACTION: properties.RETENTION}
        return Commit([NewSnapshot(snapshot_id, MAIN, head, Operation.REPLACE, summary, (), old)]) if old else None

    if prepare(seen := table.load(), table.clock.now_ms()) is None:
        return seen
    return Transaction(table, snapshot_id).run(lambda log: prepare(log, table.checked_now_ms(log))).metadata


def advance_readers(table: Table, seen: Metadata) -> None:
    """Ends a quiet log with an empty append, if maintenance has followed its last one."""
    snapshot_id = new_snapshot_id()

    def prepare(log: Metadata) -> Commit | None:
        tail = _back_to_append(log)
        if len(tail) < 2 or table.clock.now_ms() - tail[-1].timestamp_ms < _QUIET_MS:
            return None
        return Commit([NewSnapshot(snapshot_id, MAIN, log.head(MAIN), Operation.APPEND, {})])

    if prepare(seen):
        Transaction(table, snapshot_id, is_urgent=True).run(prepare)


def reader_positions(log: Metadata, cut_off_ms: float) -> set[int]:
    """The snapshots that a reader needs, beyond the ordinary retention, if it is up to date or was at the cut-off."""
    now, then = _back_to_append(log), _back_to_append(log, cut_off_ms)
    return {header.id for path in (now, then) if len(path) > 1 for header in path}


def _back_to_append(log: Metadata, time_ms: float = math.inf) -> list[SnapshotHeader]:
    """Main's head as of a time, and its ancestors back to the nearest append. Empty if there is no such append."""
    appends, path = log.labelled(_is_append), []
    for header in ancestor_headers(log, log.ref_id(MAIN)):
        if header.timestamp_ms <= time_ms:
            path.append(header)
            if header.id in appends:
                return path
    return []


def _is_append(snapshot: Snapshot) -> bool:
    return snapshot.summary.get("operation") == Operation.APPEND


def _day_of(log: Metadata, file: ContentFile) -> int | None:
    """The day on which a file's rows were logged. Another tool may have rewritten them with another partition spec."""
    spec_id, values = file.scope
    days = (value for field, value in zip(log.specs[spec_id], values, strict=True) if field == DAY_FIELD)
    return next(days, None)
