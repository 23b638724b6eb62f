"""Reading a change feed, and replaying it against the rows that Java reads."""

from collections import Counter

from eqdv.pipeline import changes
from support.oracle.values import Float

METADATA_COLUMNS = ["_change_type", "_change_ordinal", "_commit_snapshot_id", "_commit_snapshot_sequence_number"]
ADDS = ("INSERT", "UPDATE_AFTER")


def open_feed(table, **options):
    warehouse = table.warehouse
    return changes(table.name, catalog=warehouse.name, catalog_properties=warehouse.properties, **options)


def read_events(table, **options):
    """Each event as its change type, its commit's snapshot id, and its row."""
    events = open_feed(table, **options).reader.read_all()
    rows = zip(*(column.to_pylist() for column in events.drop_columns(METADATA_COLUMNS).columns), strict=True)
    rows = [tuple(Float(value) if isinstance(value, float) else value for value in row) for row in rows]
    return list(zip(events["_change_type"].to_pylist(), events["_commit_snapshot_id"].to_pylist(), rows, strict=True))


def brief(table, **options):
    return [(change_type, *row) for change_type, _, row in read_events(table, **options)]


def check_replay(table, start, **options):
    """Each commit after `start` must have exactly the difference between its rows and its parent's as its events."""
    branch = options.get("target_branch", "main")
    events, by_id = read_events(table, from_=start, **options), {s.id: s for s in table.snapshots()}
    lineage, snapshot = [], table.snapshot(branch)
    while snapshot and snapshot.id != start:
        lineage.insert(0, snapshot.id)
        snapshot = by_id.get(snapshot.parent)
    assert [commit for _, commit, _ in events] == sorted((commit for _, commit, _ in events), key=lineage.index)
    before = Counter(table.rows(start) if start else ())
    for snapshot_id in lineage:
        after = Counter(table.rows(snapshot_id))
        added = Counter(row for kind, commit, row in events if commit == snapshot_id and kind in ADDS)
        removed = Counter(row for kind, commit, row in events if commit == snapshot_id and kind not in ADDS)
        assert (added, removed) == (after - before, before - after), by_id[snapshot_id]
        before = after
    return events
