"""Which commits a change feed covers. Where history cannot prove that none is missing, the feed fails."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import NamedTuple

from eqdv.tables.actions.publish.sources import Source
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import format_moment
from eqdv.tables.history import BEGINNING, History, ancestor_headers, ancestors, listed_path, lists_all_since
from eqdv.tables.spec.metadata import MAIN, Metadata, Snapshot
from eqdv.tables.staging.progress import keeps_rows

# A snapshot id, or a moment, which stands for the branch's head at that time.
Point = int | datetime

_EPOCH = datetime.fromtimestamp(0, UTC)
_START_AGAIN = (
    "To start again, discard what you built from the feed and read it without --from: "
    "the table's rows then come first, as inserts."
)


class FeedCommit(NamedTuple):
    """One commit that may have changed rows."""

    # Its place among the feed's commits, from 0.
    ordinal: int
    # None if all the snapshot's rows count as inserts.
    parent: Snapshot | None
    snapshot: Snapshot


class CommitRange(NamedTuple):
    # Oldest first.
    commits: list[FeedCommit]
    # The snapshot to resume from. None if the branch has no snapshot yet.
    end: Snapshot | None


def commit_range(history: History, branch: str, start: Point | None, end: Point | None) -> CommitRange:
    """The commits after `start`, up to and including `end` or the head. Maintenance commits are left out.

    Without a `start`, there is one commit, which inserts all the rows of `end`.
    """
    last = 0 if end is None else _place_of(history, branch, end, "--to")
    first = last if start is None else _place_of(history, branch, start, "--from")
    # A history may be long and a stream asks at every poll, so only as much of it is decoded as the range needs.
    lineage = list(islice(ancestors(history.metadata, history.metadata.head(branch)), first + 1))
    newest = lineage[last] if last < len(lineage) else None
    if start is None:
        return CommitRange([FeedCommit(0, None, newest)] if newest else [], newest)
    if first < last:
        raise EqdvError(Code.USAGE, "--from is later than --to. The feed runs from the older to the newer.")
    parents = [*lineage[1:], None]
    places = [place for place in reversed(range(last, first)) if not keeps_rows(lineage[place])]
    return CommitRange([FeedCommit(n, parents[place], lineage[place]) for n, place in enumerate(places)], newest)


def _place_of(history: History, branch: str, point: Point, flag: str) -> int:
    """How many commits a point lies before the branch's head. The empty table lies one before the first commit."""
    metadata, head = history.metadata, history.metadata.head(branch)
    snapshot_id = _head_at(metadata, branch, point) if isinstance(point, datetime) else point
    source_id = _source_id(metadata, snapshot_id)
    for place, header in enumerate(ancestor_headers(metadata, head.id if head else None)):
        if header.id in (snapshot_id, source_id):
            return place
    moment = format_moment(point) if isinstance(point, datetime) else None
    named = f"{snapshot_id}, the head at {moment}," if moment else snapshot_id
    if snapshot_id == BEGINNING:
        if _reaches_the_beginning(history, lineage := listed_path(metadata, branch)[0]):
            return len(lineage)
        problem = (
            f"The history of {branch} no longer goes back to {moment or 'the first commit'}: "
            "it has expired, or the table was replaced."
        )
    elif source_id in metadata.snapshots:
        problem = f"Snapshot {named} is not in the history of {branch}: it was rolled back, or is on another branch."
    elif moment or source_id != snapshot_id:
        problem = f"Snapshot {named} stands for a snapshot of {branch} that has expired."
    else:
        problem = f"The table has no snapshot {point}: it has expired, or the id is wrong."
    remedy = _START_AGAIN if flag == "--from" else "Give --to a later snapshot or time, or leave it out."
    raise EqdvError(Code.SNAPSHOT_NOT_FOUND, f"{problem} {remedy}")


def _head_at(metadata: Metadata, branch: str, moment: datetime) -> int:
    """The id of the branch's head at a moment, or BEGINNING if no head that early is known.

    A snapshot's own time may be long before a fast-forward brought it to the branch, and says nothing of a rollback.
    So the snapshot log decides, as in time travel. Only main has one, and expiry shortens it.
    """
    limit_ms = (moment - _EPOCH) // timedelta(milliseconds=1)
    if branch == MAIN and len(metadata.snapshot_log):
        for entry in reversed(metadata.snapshot_log):
            if entry["timestamp-ms"] <= limit_ms:
                return int(entry["snapshot-id"])
        if lists_all_since(metadata, 0):
            return BEGINNING
    headers = ancestor_headers(metadata, metadata.ref_id(branch))
    return next((header.id for header in headers if header.timestamp_ms <= limit_ms), BEGINNING)


def _source_id(metadata: Metadata, snapshot_id: int) -> int:
    """A reader may have started from the tag, whose clean snapshot stands for one of the branch's."""
    snapshot = metadata.snapshot(snapshot_id)
    return Source.of(snapshot).id if snapshot else snapshot_id


def _reaches_the_beginning(history: History, lineage: list[int]) -> bool:
    """Whether no rows came before these snapshots. A replaced table's first snapshot has no parent either."""
    if (oldest := history.metadata.snapshot(lineage[-1]) if lineage else None) is None:
        return history.metadata.last_sequence_number == 0 and not history.metadata.snapshots
    return oldest.sequence_number <= 1 and history.parent_id(oldest) == BEGINNING
