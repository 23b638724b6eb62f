"""What eqdv did to a table, from its snapshots' summaries and the log of expiries."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from eqdv.tables.actions.convert.converter import OLDEST_CHANGE, ROWS_DELETED
from eqdv.tables.actions.expire.log import logged_expiries
from eqdv.tables.actions.publish.sources import Source, is_published
from eqdv.tables.common.records import Record, TableRecord
from eqdv.tables.common.text import moment_of
from eqdv.tables.history import BEGINNING
from eqdv.tables.properties import ACTION, PRELUDE
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.table import Table

# Each counter of an event, and its key in a snapshot's summary.
_FIGURES = {
    "equality_delete_files_removed": "removed-equality-delete-files",
    "rows_deleted": ROWS_DELETED,
    "data_files_added": "added-data-files",
    "data_files_removed": "deleted-data-files",
    "rows_added": "added-records",
    "rows_removed": "deleted-records",
    "delete_files_removed": "removed-delete-files",
    "bytes_added": "added-files-size",
}


@dataclass(frozen=True, kw_only=True)
class HistoryEvent(Record):
    committed_at: datetime
    # `convert`, `promote`, `compact`, `expire` or `publish`; or `init`, `trim` or `skip`, of a staging branch.
    action: str
    snapshot_id: int | None = None
    # None if no branch is known to hold the snapshot, as after a rollback.
    branch: str | None = None
    # The age, at the commit, of the oldest change that it took; or of the snapshot that it published.
    lag_seconds: float | None = None
    equality_delete_files_removed: int = 0
    # `rows_deleted` counts position deletes. The rows added and removed are those of whole data files, including their
    # deleted rows.
    rows_deleted: int = 0
    data_files_added: int = 0
    data_files_removed: int = 0
    rows_added: int = 0
    rows_removed: int = 0
    delete_files_removed: int = 0
    bytes_added: int = 0
    snapshots_expired: int = 0
    # For a clean snapshot, the snapshot whose rows it has.
    source_snapshot_id: int | None = None


@dataclass(frozen=True, kw_only=True)
class HistoryReport(TableRecord):
    """The `outcome` is `shown`."""

    since: datetime | None
    # Earlier actions may be missing, since their snapshots have expired. None if the list is whole.
    known_since: datetime | None
    # The number of events before the limit was applied.
    event_count: int
    # The newest events up to the limit, oldest first.
    events: tuple[HistoryEvent, ...]


def history(table: Table, since: datetime | None, limit: int | None) -> HistoryReport:
    metadata = table.load()
    target = Settings().branches_for(metadata).target
    others = [name for name, ref in sorted(metadata.refs.items()) if ref["type"] == "branch" and name != target]
    actions, branches, known_since = dict[int, Snapshot](), dict[int, str](), None
    traced = set[int]()
    for branch in [target] * (target in metadata.refs) + others:
        # The lineage continues through expired snapshots, as far as a few earlier metadata files describe them.
        lineage = table.history(metadata).short_lineage(metadata.head(branch))
        for snapshot in lineage:
            if branches.setdefault(snapshot.id, branch) != branch or (
                since and moment_of(snapshot.timestamp_ms) < since
            ):
                break
            traced.add(snapshot.id)
            if _is_action(snapshot):
                actions[snapshot.id] = snapshot
        else:
            if branch == target and lineage.parent_of(oldest := lineage.oldest_traced) != BEGINNING:
                known_since = moment_of(oldest.timestamp_ms)
    rest = (header for header in metadata.snapshots.headers() if header.id not in traced)
    recent = [header.id for header in rest if not since or moment_of(header.timestamp_ms) >= since]
    found = chain(actions.values(), map(Snapshot.of, metadata.snapshots.records_of(recent)))
    ours = sorted(filter(_is_action, found), key=lambda snapshot: snapshot.sequence_number)
    events = [*(_event(snapshot, branches.get(snapshot.id)) for snapshot in ours), *_expiries(metadata)]
    events = sorted(
        (event for event in events if not since or event.committed_at >= since), key=lambda event: event.committed_at
    )
    return HistoryReport(
        table=table.name,
        outcome="shown",
        since=since,
        known_since=known_since,
        event_count=len(events),
        events=tuple(events[-limit:] if limit else events),
    )


def _is_action(snapshot: Snapshot) -> bool:
    """Whether a snapshot is one of eqdv's actions. The empty snapshots that come with one are not."""
    return snapshot.summary.get(ACTION) not in (None, "guard", "marks", PRELUDE)


def _event(snapshot: Snapshot, branch: str | None) -> HistoryEvent:
    def number(key: str) -> int:
        text = str(snapshot.summary.get(key))
        return int(text) if text.isdecimal() else 0

    source = Source.of(snapshot) if is_published(snapshot) else None
    oldest_ms = source.timestamp_ms if source else number(OLDEST_CHANGE)
    return HistoryEvent(
        committed_at=moment_of(snapshot.timestamp_ms),
        action=snapshot.summary[ACTION],
        snapshot_id=snapshot.id,
        branch=branch,
        lag_seconds=max(0, snapshot.timestamp_ms - oldest_ms) / 1000 if oldest_ms else None,
        source_snapshot_id=source.id if source else None,
        **{name: number(key) for name, key in _FIGURES.items()},
    )


def _expiries(metadata: Metadata) -> Iterator[HistoryEvent]:
    for timestamp_ms, snapshots in logged_expiries(metadata):
        yield HistoryEvent(committed_at=moment_of(timestamp_ms), action="expire", snapshots_expired=snapshots)
