"""Spark's reads, streams, row changes and maintenance beside eqdv. All share one Spark, and one catalog."""

import os
import time
from itertools import count

import pytest

from support.engines.histories import HISTORIES, History, converted, unconverted
from support.engines.spark import SparkError
from support.oracle import local_path
from support.product import convert, convert_and_compare, eqdv
from support.publishing import TAG
from support.races import SCHEMA

pytestmark = pytest.mark.engines
_names = (f"t{number}" for number in count())


@pytest.fixture
def warehouse(shared_warehouse):
    return shared_warehouse


def read(sql, source):
    return sorted(tuple(row.values()) for row in sql(f"SELECT * FROM {source}"))


def call(sql, procedure, table, *arguments):
    return sql(f"CALL system.{procedure}({', '.join([f'table => {table.name!r}', *arguments])})")


def appended_since(sql, table, snapshot):
    view = next(_names)
    options = f"path '{table.name}', `start-snapshot-id` '{snapshot.id}'"
    sql(f"CREATE TEMPORARY VIEW {view} USING iceberg OPTIONS ({options})")
    return read(sql, view)


def changes_since(sql, table, snapshot):
    view = next(_names)
    options = f"options => map('start-snapshot-id', '{snapshot.id}')"
    call(sql, "create_changelog_view", table, f"changelog_view => '{view}'", options)
    return sorted(tuple(row.values()) for row in sql(f"SELECT _change_type, id, region, v FROM {view}"))


@pytest.mark.parametrize("version", [2, 3])
def test_spark_applies_equality_deletes(warehouse, sql, version):
    history = unconverted(warehouse, version)
    assert read(sql, history.table.name) == history.rows


@pytest.mark.parametrize("kind", HISTORIES)
def test_spark_reads_a_converted_table(warehouse, sql, kind):
    history = converted(warehouse, kind)
    assert read(sql, history.table.name) == history.rows


@pytest.mark.parametrize(("version", "branch"), [(2, "main"), (3, "main"), (3, "staging")])
def test_the_rows_survive_sparks_maintenance(warehouse, sql, version, branch):
    history = History(warehouse, f"db.{next(_names)}", version, branch)
    table = history.table
    history.change()
    history.convert()
    first_deletes = {local_path(entry.path) for entry in table.position_deletes()}
    history.change()
    history.convert()
    replaced = first_deletes - {local_path(entry.path) for entry in table.position_deletes()}

    call(sql, "expire_snapshots", table, "older_than => TIMESTAMP '2100-01-01 00:00:00'", "retain_last => 1")
    assert replaced
    assert not any(path.exists() for path in replaced)
    assert table.rows() == history.rows

    folder = local_path(table.java.location())
    orphan = folder / "data" / "orphan.parquet"
    orphan.write_bytes(b"left by a failed writer")
    long_ago = time.time() - 10 * 86400
    for path in folder.rglob("*"):
        os.utime(path, (long_ago, long_ago))
    removed = call(sql, "remove_orphan_files", table)
    assert [row["orphan_file_location"].rpartition("/")[2] for row in removed] == [orphan.name]
    assert table.rows() == history.rows

    (result,) = call(sql, "rewrite_data_files", table, "options => map('rewrite-all', 'true')")
    assert result["rewritten_data_files_count"] > result["added_data_files_count"] > 0
    assert sum(entry.record_count for entry in table.data_files()) == len(history.rows)

    history.change()
    history.convert()
    assert read(sql, table.name) == table.rows() == history.rows


@pytest.mark.parametrize("version", [2, 3])
def test_an_incremental_read_passes_over_a_conversion_in_place(warehouse, sql, version):
    history = History(warehouse, f"db.{next(_names)}", version)
    table = history.table
    history.change()
    start = table.snapshot()
    history.convert()
    assert table.snapshot().operation == "delete"
    table.append([(1000, "east", 1)])
    assert appended_since(sql, table, start) == [(1000, "east", 1)]


def test_an_incremental_read_sees_the_staged_appends_and_no_upsert(warehouse, sql):
    history = History(warehouse, f"db.{next(_names)}", 3, "staging")
    table, start = history.table, history.table.snapshot()
    table.append([(1000, "east", 1)], branch="staging")
    convert(warehouse, table, staging_branch="staging")
    assert table.snapshot().operation == "append"
    assert appended_since(sql, table, start) == [(1000, "east", 1)]
    assert changes_since(sql, table, start) == [("INSERT", 1000, "east", 1)]

    # This is what it would see if the writer committed to main.
    table.append([(1002, "east", 2)], branch="staging")
    table.upsert(["id", "region"], [(0, "east", 3)], branch="staging")
    history.convert()
    assert table.snapshot().operation == "overwrite"
    assert appended_since(sql, table, start) == [(1000, "east", 1), (1002, "east", 2)]


@pytest.mark.parametrize(("version", "branch"), [(2, "main"), (3, "main"), (3, "staging")])
def test_a_changelog_read_refuses_delete_files_before_and_after(warehouse, sql, version, branch):
    history = History(warehouse, f"db.{next(_names)}", version, branch)
    table, start = history.table, history.table.snapshot()
    history.change()
    if branch == "main":
        with pytest.raises(SparkError, match="not supported in changelog scans"):
            changes_since(sql, table, start)
    start = table.snapshot()
    history.convert()
    with pytest.raises(SparkError, match="not supported in changelog scans"):
        changes_since(sql, table, start)


@pytest.mark.parametrize(
    ("version", "branch", "operation"), [(2, "main", "overwrite"), (3, "main", "delete"), (3, "staging", "overwrite")]
)
def test_a_stream_that_skips_the_writers_operation_keeps_running(warehouse, spark_session, version, branch, operation):
    table = warehouse.create(f"db.{next(_names)}", SCHEMA, version=version, properties={"eqdv.min-input-files": 2})
    appended = [(key, "a") for key in range(4)]
    table.append(appended)
    if branch != "main":
        table.create_branch(branch)
    options = {"staging_branch": branch, "tag": TAG, "mirror": f"{table.name}_clean", "compact": True}

    with spark_session.stream(table.name, {f"streaming-skip-{operation}-snapshots": "true"}) as caught_up:
        for key in (1, 2):
            if operation == "overwrite":
                table.upsert(["id"], [(key, "b")], branch=branch)
            else:
                table.delete(["id"], [key], branch=branch)
            convert(warehouse, table, **options)
            appended.append((10 + key, "a"))
            table.append(appended[-1:], branch=branch)
            convert(warehouse, table, **options)
            assert caught_up() == appended

    actions = {snapshot.summary.get("eqdv.action") for snapshot in table.snapshots()}
    assert actions >= {"convert" if branch == "main" else "promote", "compact", "publish"}


STATEMENTS = {
    "merge": "MERGE INTO {} t USING (SELECT 2 AS id) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET v = 'merged'",
    "delete": "DELETE FROM {} WHERE id = 2",
}
ROWS_AFTER = {"merge": [(1, "b"), (2, "merged"), (3, "a")], "delete": [(1, "b"), (3, "a")]}


@pytest.fixture(scope="module")
def cached_catalog(shared_warehouse, spark_session):
    """Through this catalog, a statement is planned on the snapshot that Spark saw last, as if it had begun then."""
    return spark_session.add_catalog(shared_warehouse.pyiceberg(), cached=True)


def begin_statement(warehouse, sql, catalog, version, statement, mode):
    """Returns a table with an equality delete, and its name in a catalog that has cached it."""
    table = warehouse.create(
        f"db.{next(_names)}", SCHEMA, version=version, properties={f"write.{statement}.mode": mode}
    )
    table.append([(1, "a"), (2, "a"), (3, "a")])
    table.upsert(["id"], [(1, "b")])
    sql(f"DESCRIBE TABLE {catalog}.{table.name}")
    return table, f"{catalog}.{table.name}"


@pytest.mark.parametrize(
    ("version", "statement", "mode", "conflict"),
    [
        (2, "merge", "merge-on-read", "Found new conflicting delete files"),
        (3, "merge", "merge-on-read", "Found new conflicting delete files"),
        (3, "merge", "copy-on-write", "found new delete for replaced data file"),
        (2, "delete", "merge-on-read", None),
        (3, "delete", "merge-on-read", "Found concurrently added DV"),
        (2, "delete", "copy-on-write", "found new delete for replaced data file"),
    ],
)
def test_a_statement_that_a_conversion_overtakes_is_right_or_fails_and_can_be_repeated(
    warehouse, sql, cached_catalog, version, statement, mode, conflict
):
    table, name = begin_statement(warehouse, sql, cached_catalog, version, statement, mode)
    convert_and_compare(warehouse, table)
    if conflict:
        head = table.snapshot()
        with pytest.raises(SparkError, match=conflict):
            sql(STATEMENTS[statement].format(name))
        assert table.snapshot() == head
        sql(f"REFRESH TABLE {name}")
    sql(STATEMENTS[statement].format(name))
    assert table.rows() == ROWS_AFTER[statement]

    table.delete(["id"], [3])
    convert_and_compare(warehouse, table)
    assert read(sql, table.name) == ROWS_AFTER[statement][:-1]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_pause_lets_a_statement_through(warehouse, sql, cached_catalog, statement):
    table, name = begin_statement(warehouse, sql, cached_catalog, 3, statement, "merge-on-read")
    assert eqdv(warehouse, "pause", table.name, "--for", "10m").status == 0
    assert convert(warehouse, table).outcome == "paused"
    sql(STATEMENTS[statement].format(name))
    assert eqdv(warehouse, "resume", table.name).status == 0
    convert_and_compare(warehouse, table)
    assert read(sql, table.name) == ROWS_AFTER[statement]
