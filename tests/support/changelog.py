"""Writes a changelog, and checks with Java that its events rebuild the source."""

import json
from collections import Counter

from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.maintenance import maintain
from support.changes import ADDS

SCHEMA = {"id": "long", "v": "string"}


def record(log):
    return json.loads(log.metadata()["properties"]["eqdv.changelog-of"])


def operations(log):
    return [snapshot.summary.get("eqdv.action", snapshot.operation) for snapshot in log.snapshots()]


def log_once(table, name="db.log", clock=None, **settings):
    """Runs only the scheduler's maintenance, and returns the changelog's report."""
    ref = TableRef(table.name, table.warehouse.name, table.warehouse.properties, **{"clock": clock} if clock else {})
    report, *_ = maintain(ref, Settings(changelog=name, **settings))
    return report


def replayed(first_rows, events):
    """The rows that a log's events leave. Each event is a tuple of the log's columns, and they may be in any order."""
    rows = Counter(first_rows)
    for event in sorted(events, key=lambda event: (event[-2], event[-5] in ADDS)):
        rows[event[:-5]] += 1 if event[-5] in ADDS else -1
        assert rows[event[:-5]] >= 0, event
    return +rows


def check_rebuilds(table, first_rows, name="db.log"):
    log = table.warehouse.load(name)
    assert replayed(first_rows, log.rows()) == Counter(table.rows())
    return log


def started(warehouse, name="db.t", log="db.log", version=2):
    """A table of two rows with a new log, and those rows."""
    table = warehouse.create(name, SCHEMA, version=version)
    table.append([(1, "a"), (2, "a")])
    assert log_once(table, log).error is None
    return table, table.rows()
