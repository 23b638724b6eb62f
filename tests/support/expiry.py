"""Expiry on a test's table, and what Java says that the table still needs."""

import os
import time

from eqdv.tables.actions.expire.action import expire as run_expiry
from eqdv.tables.actions.expire.policy import ExpirySettings
from eqdv.tables.table import TableRef
from support.oracle import iceberg, local_path

DAY_MS = 86_400_000


def ref_of(table, **fields):
    return TableRef(table.name, table.warehouse.name, table.warehouse.properties, **fields)


def opened(table):
    return ref_of(table).open()


def in_days(days):
    return int(time.time() * 1000) + int(days * DAY_MS) + 1


def expire(table, *, days_later=0, older_than=0, **settings):
    """By default, of all that may go."""
    expired = run_expiry(opened(table), ExpirySettings(older_than=older_than, **settings), in_days(days_later))
    assert expired.error is None
    return expired


def needed_locations(table):
    """Every file that a snapshot leads to, by Java's reading."""
    java, found = table.java, set()
    for snapshot in java.snapshots():
        found |= {snapshot.manifestListLocation(), *(m.path() for m in snapshot.allManifests(java.io()))}
        snapshot_id = int(snapshot.snapshotId())
        found |= {entry.path for entry in (*table.data_files(snapshot_id), *table.delete_files(snapshot_id))}
    return found | {file.path() for file in (*java.statisticsFiles(), *java.partitionStatisticsFiles())}


def needed_files(table):
    return {local_path(location) for location in needed_locations(table)}


def stored_files(table):
    """All but the metadata files."""
    return {path for path in table.warehouse.files() if not path.name.endswith(".metadata.json")}


def assert_tidy(table):
    assert stored_files(table) == needed_files(table)


def rows_of_snapshots(table):
    return {snapshot.id: table.rows(snapshot) for snapshot in table.snapshots()}


def make_old(paths, days=4):
    then = time.time() - days * 86_400
    for path in paths:
        os.utime(path, (then, then))


def unregister(table):
    """Takes a table out of the catalog and leaves its files, so that it is like an entry in another catalog."""
    table.warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse(table.name), False)


def add_statistics(table, snapshot, name):
    """Table and partition statistics, whose files nothing reads."""
    folder = table.metadata_location.rpartition("/")[0]
    paths = [f"{folder}/{name}.stats", f"{folder}/{name}-partitions.parquet"]
    for path in paths:
        output = table.java.io().newOutputFile(path).createOrOverwrite()
        output.write(b"stats")
        output.close()
    empty = iceberg("relocated.com.google.common.collect.ImmutableList").of()
    table.java.updateStatistics().setStatistics(
        iceberg("GenericStatisticsFile")(snapshot.id, paths[0], 5, 0, empty)
    ).commit()
    builder = iceberg("ImmutableGenericPartitionStatisticsFile").builder()
    partitions = builder.snapshotId(snapshot.id).path(paths[1]).fileSizeInBytes(5).build()
    table.java.updatePartitionStatistics().setPartitionStatistics(partitions).commit()
    return paths


def upsert_as_flink(table):
    upsert_a_key_twice(table, {"flink.job-id": "job", "flink.max-committed-checkpoint-id": "1"})


def upsert_a_key_twice(table, summary=None):
    """Commits what Iceberg's delta writer would. As in the upsert sinks, Java gets no snapshot to validate from."""
    change, delta = table.change(), table.java.newRowDelta()
    if not summary:
        change.delete(["id"], [9])
    (file,) = change.add([(9, "first"), (9, "second")])
    change.delete_positions({file: [0]})
    for entry in change.added:
        (delta.addRows if entry.content == "data" else delta.addDeletes)(entry.java)
    for key, value in (summary or {}).items():
        delta.set(key, value)
    delta.commit()
