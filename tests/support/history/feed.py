"""Reads the change feed and keeps a changelog after each step, and compares both with the model."""

import json
from collections import Counter
from itertools import takewhile

from eqdv.tables.common.errors import Code
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.maintenance import maintain
from support.changes import ADDS, read_events
from support.history.script import Step
from support.history.world import MAIN
from support.jvm import iceberg

LOG = "db.log"


def with_feed(steps):
    for step in steps:
        yield step
        yield Step(replay_feed, step.seed)


def with_changelog(steps):
    """The log's commit meets the catalog's reply that the step before it met."""
    for step in steps:
        yield step
        yield Step(write_changelog, step.seed, fate=step.fate)


def replay_feed(world, _):
    """From the oldest snapshot to which main's history is whole."""
    kept = list(takewhile(lambda version: version.id in world.kept, world.head(MAIN).lineage()))
    if len(kept) < 2:
        return
    events = read_events(world.table, from_=kept[-1].id)
    _check_events(events, kept[:-1])
    world.counts["events"] += len(events)


def write_changelog(world, _):
    network, wrong_replies = world.network, world.counts["wrong replies"]
    with network.connected():
        ref = TableRef(world.table.name, network.name, network.properties)
        errors = [report.error for report in maintain(ref, Settings(changelog=LOG)) if report.error]
    network.deliver_late_commits()
    world.tell(f"eqdv writes the changelog: {errors or 'done'}")
    excuses = {Code.SNAPSHOT_NOT_FOUND} if world.past or not world.setup.has_refs else set()
    assert world.counts["wrong replies"] > wrong_replies or {error.code for error in errors} <= excuses, errors
    codes = {error.code for error in errors}
    world.is_log_lost = True if Code.SNAPSHOT_NOT_FOUND in codes else None if codes else False
    warehouse = world.table.warehouse
    if errors and not warehouse.java.tableExists(iceberg("catalog.TableIdentifier").parse(LOG)):
        return
    log = warehouse.load(LOG)
    record = json.loads(log.metadata()["properties"]["eqdv.changelog-of"])
    logged = world.versions[record["logged-snapshot-id"]]
    assert errors or logged is world.head(MAIN), "eqdv reports success, and the changelog is behind"
    events = [(row[2], row[4], row[:2]) for row in log.rows()]
    # A rollback may have discarded the log's first snapshot, if that changed no row.
    start = world.versions[record["start-snapshot-id"]]
    _check_events(events, list(takewhile(lambda version: not start.descends_from(version), logged.lineage())))
    world.counts["events"] += len(events)


def _check_events(events, versions):
    """Each version's events must be exactly its difference from its parent, and there must be no others."""
    expected = Counter()
    for version in versions:
        expected.update((True, version.id, row) for row in version.rows - version.parent.rows)
        expected.update((False, version.id, row) for row in version.parent.rows - version.rows)
    assert Counter((kind in ADDS, commit, row) for kind, commit, row in events) == expected
