"""The mirror follows its source, and neither can harm the other."""

import json
import os
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

from eqdv import pipeline
from eqdv.pipeline import EqdvError
from eqdv.tables.catalogs.sql import SqlTable
from eqdv.tables.table import TableRef
from support import erasing, expiry, staging
from support.clocks import Jumping
from support.fleet import samples
from support.oracle import SqliteWarehouse, iceberg, local_path
from support.product import convert, eqdv
from support.publishing import HOLD, MIRROR, TAG, assert_shows, busy_cycle, migrate, mirrored, source_of, write
from support.races import SCHEMA, before_swap, changed_table
from support.stages import Stages


@contextmanager
def mirror_is_down(meanwhile=lambda: None):
    swap = SqlTable.swap

    def swapping(entry, *arguments):
        if entry.identifier[-1] == "clean":
            meanwhile()
            raise entry.failure(ConnectionError("no route"))
        return swap(entry, *arguments)

    with mock.patch.object(SqlTable, "swap", swapping):
        yield


def read_at(location):
    """As a query does that loaded the mirror then."""
    from pyiceberg.table import StaticTable

    return sorted(tuple(row.values()) for row in StaticTable.from_metadata(location).scan().to_arrow().to_pylist())


def test_it_has_the_tags_snapshot_and_no_file_but_its_metadata(warehouse):
    table = changed_table(warehouse)
    for _ in range(2):
        lineage = table.lineage()
        shown = busy_cycle(table, tag=TAG, mirror=MIRROR)
        mirror = warehouse.load(MIRROR)
        assert_shows(mirror, *shown)
        assert (mirror.snapshot().id, mirror.lineage()) == (table.snapshot(TAG).id, lineage)
    assert {path.suffix for path in local_path(mirror.java.location()).rglob("*.*")} == {".json"}
    assert mirror.metadata()["next-row-id"] == table.metadata()["next-row-id"]
    assert mirror.metadata()["table-uuid"] != table.metadata()["table-uuid"]


@pytest.mark.slow
def test_it_follows_appends_compactions_and_rollbacks_and_is_otherwise_left_alone(warehouse):
    table, mirror = mirrored(warehouse)
    first = table.snapshot()
    for change in (lambda: table.append([(50, "a")]), table.compact, lambda: table.rollback(first)):
        change()
        assert convert(warehouse, table).actions == ("convert", "publish")
        assert_shows(mirror, table.snapshot(), table.rows())
    files = warehouse.files()
    convert(warehouse, table)
    write(table)
    files |= warehouse.files()
    convert(warehouse, table, dry_run=True)
    assert warehouse.files() == files
    # The writer's, a conversion with its prelude, empty ones, and the mirror's.
    assert len(table.snapshots()) == 7 + 2 + 3 + 4


def test_it_follows_the_schema_the_partitioning_and_the_version(warehouse):
    table = warehouse.create("db.t", {"gone": "int", **SCHEMA}, version=2, properties={"eqdv.mirror": MIRROR})
    table.append([(0, 1, "a")])
    table.drop_column("gone")
    convert(warehouse, table)
    mirror = warehouse.load(MIRROR)
    assert mirror.rows() == [(1, "a")]
    table.add_column("price", "decimal(9,2)")
    table.partition_by(["bucket[2](id)"])
    table.upsert(["id"], [(2, "b", None)])
    table.partition_by([])
    table.rename_column("v", "name")
    table.upgrade()
    table.set_properties({"schema.name-mapping.default": "[]"})
    convert(warehouse, table)
    ours, theirs = mirror.metadata(), table.metadata()
    assert mirror.java.schema().sameSchema(table.java.schema())
    for key in ("partition-specs", "default-spec-id", "format-version", "last-column-id", "last-partition-id"):
        assert ours[key] == theirs[key]
    assert (mirror.lineage(), ours["properties"]["schema.name-mapping.default"]) == (table.lineage(), "[]")


@pytest.mark.slow
def test_it_takes_no_schema_that_its_rows_never_had(warehouse):
    table, mirror = mirrored(warehouse)
    rows = table.rows()
    migrate(table)
    table.partition_by(["truncate[9](v)"])
    for is_created_anew in (False, True):
        report = convert(warehouse, table, after_commits=5)
        assert (report.commits, report.snapshot_id) == (is_created_anew, None)
        assert mirror.rows() == rows
        warehouse.pyiceberg().drop_table(MIRROR)
    convert(warehouse, table)
    table.add_column("price", "int")
    convert(warehouse, table)
    assert (mirror.rows(), mirror.java.spec()) == (table.rows(), table.java.spec())


def test_it_and_the_tag_have_the_schema_of_the_planned_head(warehouse):
    table, mirror = mirrored(warehouse)
    write(table)
    planned, rows = busy_cycle(table, lambda: migrate(table), tag=TAG)
    assert_shows(mirror, planned, rows)
    assert table.snapshot(TAG).java.schemaId() == planned.java.schemaId() != table.snapshot().java.schemaId()


def test_one_that_takes_the_name_of_another_branchs_starts_from_its_own(warehouse):
    table = changed_table(warehouse)
    table.upsert(["id"], [(1, "audited")], branch="audit")
    convert(warehouse, table, mirror=MIRROR)
    warehouse.pyiceberg().drop_table(MIRROR)
    convert(warehouse, table, mirror=MIRROR, target_branch="audit", after_commits=50)
    assert not warehouse.pyiceberg().table_exists(MIRROR)
    convert(warehouse, table, mirror=MIRROR, target_branch="audit")
    assert warehouse.load(MIRROR).rows() == table.rows("audit")


def test_it_may_be_in_another_catalog(warehouse, tmp_path):
    table = changed_table(warehouse)
    with SqliteWarehouse(tmp_path / "lake", name="lake") as lake, mock.patch.dict(os.environ, lake.env):
        lake.pyiceberg().create_namespace("db")
        shown = busy_cycle(table, mirror="lake.db.t")
        assert_shows(lake.load("db.t"), *shown)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("db.t", "eqdv did not create it"),
        ("db.other", "eqdv did not create it"),
        ("nowhere.clean", "no namespace nowhere"),
        ("clean", "has no namespace"),
        ("inner.clean", "overlaps its source's folder"),
    ],
)
def test_a_wrong_name_changes_nothing(warehouse, name, words):
    table = changed_table(warehouse)
    warehouse.create("db.other", SCHEMA)
    warehouse.pyiceberg().create_namespace("inner", {"location": f"{table.java.location()}/inner"})
    files = warehouse.files()
    with pytest.raises(EqdvError, match=words):
        convert(warehouse, table, mirror=name)
    assert warehouse.files() == files


@pytest.mark.slow
def test_another_tables_mirror_is_refused_and_another_branch_has_none(warehouse):
    table, mirror = mirrored(warehouse)
    shown = mirror.snapshot()
    with pytest.raises(EqdvError, match=r"mirrors the branch main of db\.t"):
        convert(warehouse, changed_table(warehouse, "db.other"), mirror=MIRROR)
    table.upsert(["id"], [(1, "audited")], branch="audit")
    assert convert(warehouse, table, target_branch="audit").commits == 1
    assert mirror.snapshot() == shown
    assert eqdv(warehouse, "convert", "db.*", "--mirror", MIRROR).status == 2


INTRUSIONS = {
    "its snapshots": lambda mirror: mirror.append([(99, "theirs")]),
    "its schema": lambda mirror: mirror.add_column("theirs", "int"),
    "its partitioning": lambda mirror: mirror.partition_by(["v"]),
    "its branches or tags": lambda mirror: mirror.create_tag("theirs"),
    "gc.enabled": lambda mirror: mirror.set_properties({"gc.enabled": True}),
}


@pytest.mark.slow
def test_it_stops_at_anyone_elses_change_until_it_is_dropped(warehouse):
    table, mirror = mirrored(warehouse)
    for what, intrude in INTRUSIONS.items():
        intrude(mirror)
        location = mirror.metadata_location
        table.append([(50, what)])
        with pytest.raises(EqdvError, match=f"someone else has changed {what}"):
            convert(warehouse, table)
        assert mirror.metadata_location == location
        warehouse.pyiceberg().drop_table(MIRROR)
        convert(warehouse, table)
        assert mirror.rows() == table.rows()


def test_nothing_acts_on_it_and_no_purge_deletes_a_file(warehouse):
    table, mirror = mirrored(warehouse)
    files = warehouse.files()
    for words in (["convert"], ["compact", "--rewrite-all"], ["expire", "--orphans", "--yes"], ["upgrade", "--yes"]):
        run = eqdv(warehouse, words[0], MIRROR, *words[1:])
        assert (run.status, "is a mirror" in run.stderr) == (2, True)
    assert [line["table"] for line in eqdv(warehouse, "status", "db.*", "--json").json_lines] == ["db.t"]
    with pytest.raises(iceberg("exceptions.ValidationException"), match="GC is disabled"):
        mirror.expire()
    assert warehouse.files() == files
    for purge in (warehouse.pyiceberg().purge_table, lambda name: warehouse.java.dropTable(identifier(name), True)):
        files = warehouse.files()
        with pytest.raises(Exception, match="never-purge"):
            purge(MIRROR)
        assert warehouse.files() == files
        convert(warehouse, table)


def identifier(name):
    return iceberg("catalog.TableIdentifier").parse(name)


def expire_all(table):
    assert eqdv(table.warehouse, "expire", table.name, "--older-than", "0s", "--retain-last", 1).status == 0


@pytest.mark.parametrize("expire", [expire_all, lambda table: table.expire(), erasing.expire_with_pyiceberg])
@pytest.mark.slow
def test_running_queries_outlive_any_expiry_with_two_refs(warehouse, expire):
    table, mirror = mirrored(warehouse, version=2)
    queries = {mirror.metadata_location: mirror.rows()}
    for _ in range(4):
        write(table)
        table.compact()
        convert(warehouse, table)
        queries[mirror.metadata_location] = mirror.rows()
    expire(table)
    assert {location: read_at(location) for location in queries} == queries
    assert table.metadata()["refs"].keys() == {"main", HOLD, f"{HOLD}-previous"}


@pytest.mark.slow
def test_the_grace_counts_from_when_a_snapshot_was_left_and_then_its_files_go(warehouse):
    table, mirror = mirrored(warehouse, **{"eqdv.mirror-grace": "1h"})
    old = [mirror.snapshot().id]

    def publish(hours):
        ref = TableRef(table.name, warehouse.name, warehouse.properties, clock=Jumping().advance(3600 * hours))
        pipeline.convert(ref)
        assert expiry.run_expiry(ref.open(), expiry.ExpirySettings(older_than=0)).error is None
        return [snapshot.id in old for snapshot in table.snapshots()].count(True)

    for serial in range(3):
        table.append([(50 + serial, "a")])
        table.compact()
        assert publish(0) == len(old)
        old.append(mirror.snapshot().id)
    write(table)
    assert publish(0.9) == 4
    old.append(mirror.snapshot().id)
    assert publish(1.8) == 5
    assert publish(2) == 1
    assert (table.metadata()["refs"].keys(), len(mirror.snapshots())) == ({"main", HOLD}, 2)
    assert mirror.rows() == table.rows()


def test_a_mirror_that_is_behind_stays_readable_and_catches_up(warehouse):
    table, mirror = mirrored(warehouse, version=2, **{"eqdv.mirror-grace": "0s"})
    rows = mirror.rows()
    with mirror_is_down():
        for _ in range(3):
            table.compact()
            write(table)
            with suppress(EqdvError):
                convert(warehouse, table, tag=TAG)
            assert source_of(table.snapshot(TAG)) == table.snapshot().id
        with pytest.raises(EqdvError, match="no route"):
            convert(warehouse, table)
    erasing.expire_with_pyiceberg(table)
    expiry.make_old(warehouse.files())
    assert eqdv(warehouse, "expire", table.name, "--orphans", "--yes", "--json").json["orphans_deleted"]
    assert mirror.rows() == rows != table.rows()
    convert(warehouse, table)
    assert mirror.rows() == table.rows()


@pytest.mark.slow
def test_a_catalog_that_fails_more_slowly_than_the_writer_commits_does_not_stop_the_conversion(warehouse):
    table, _ = mirrored(warehouse, **{"commit.retry.total-timeout-ms": 20_000})
    write(table)
    with mirror_is_down(), suppress(EqdvError):
        convert(warehouse, table)
    old = write(table)
    with mirror_is_down(lambda: write(table)), pytest.raises(EqdvError, match="no route"):
        convert(warehouse, table)
    assert min(delete.sequence_number for delete in table.equality_deletes()) > old.sequence_number


def test_a_slower_run_does_not_take_it_back(warehouse):
    table, mirror = mirrored(warehouse)
    write(table)
    with mirror_is_down(), suppress(EqdvError):
        convert(warehouse, table)
    with before_swap(lambda: (table.append([(50, "a")]), convert(warehouse, table))):
        convert(warehouse, table)
    assert_shows(mirror, table.snapshot(), table.rows())


def test_status_and_metrics_show_how_far_each_is_behind(warehouse, tmp_path):
    table, _ = mirrored(warehouse, **{"eqdv.tag": TAG})
    shown = table.snapshot()
    table.compact()
    status = eqdv(warehouse, "status", table.name, "--max-lag", "0s", "--json").json
    assert (status["outcome"], status["tag"]["source_snapshot_id"], status["mirror"]["lag_seconds"]) == (
        "ok",
        shown.id,
        0,
    )
    appended = table.append([(50, "a")]).java.timestampMillis() / 1000
    with mock.patch("time.time", return_value=appended + 90):
        run = eqdv(warehouse, "status", table.name, "--max-lag", "1m", "--json")
        assert f"db.clean: the rows of snapshot {shown.id}, 1m30s behind" in eqdv(warehouse, "status", "db.t").stdout
    assert (run.status, run.json["tag"]["lag_seconds"], run.json["mirror"]["lag_seconds"]) == (4, 90, 90)
    assert (run.json["equality_delete_files"], run.json["mirror"]["source_snapshot_id"]) == (0, shown.id)
    write(table)
    for is_behind in (True, False):
        eqdv(warehouse, "convert", table.name, "--metrics-file", tmp_path / "m.prom")
        found = samples((tmp_path / "m.prom").read_text(), table.name)
        assert [found[f"eqdv_{kind}_lag_seconds"] > 0 for kind in ("tag", "mirror")] == [is_behind] * 2


@pytest.mark.slow
def test_a_newer_releases_mirror_is_left_alone(warehouse):
    table, mirror = mirrored(warehouse)
    record = json.loads(mirror.metadata()["properties"]["eqdv.mirror-of"])
    mirror.set_properties({"eqdv.mirror-of": json.dumps(record | {"version": 3})})
    with pytest.raises(EqdvError, match="a newer release"):
        convert(warehouse, table)


@pytest.mark.slow
def test_its_metadata_stays_bounded(warehouse):
    table, mirror = mirrored(warehouse)
    mirror.set_properties({"write.metadata.previous-versions-max": 5})
    for serial in range(14):
        table.append([(50 + serial, "a")])
        convert(warehouse, table)
    assert (len(mirror.snapshots()), source_of(mirror.snapshot())) == (11, table.snapshot().id)
    assert len(list(local_path(mirror.metadata_location).parent.iterdir())) == 6


def test_a_failure_of_the_mirror_is_reported_beside_the_commit(warehouse):
    table, _ = mirrored(warehouse)
    write(table)
    with mirror_is_down():
        run = eqdv(warehouse, "convert", table.name, "--json")
    assert (run.status, run.json["outcome"], run.json["error"]["code"]) == (1, "committed", "catalog-error")


@pytest.mark.slow
def test_a_head_from_before_an_upgrade_is_mirrored_with_the_row_ids_that_the_branch_keeps(warehouse):
    table = changed_table(warehouse, version=2)
    convert(warehouse, table)
    table.upgrade()
    convert(warehouse, table, mirror=MIRROR)
    table.append([])
    assert warehouse.load(MIRROR).lineage() == table.lineage()


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_stream_publishes_promotions_appends_and_compactions(warehouse, version):
    table = staging.staged_table(warehouse, version=version)
    stages = Stages(table, staging_branch="staging", tag=TAG, mirror=MIRROR)
    changes = [
        lambda: table.upsert(["id"], [(1, "staged")], branch="staging"),
        lambda: table.append([(50, "a")]),
        table.compact,
    ]
    for change in changes:
        change()
        assert not [report.error for report in stages.run() if report.error]
        assert_shows(table, table.snapshot(), table.rows(), TAG)
        assert_shows(warehouse.load(MIRROR), table.snapshot(), table.rows())
    assert (1, "staged") in table.rows()


@pytest.mark.slow
def test_a_flink_sinks_commit_does_not_hold_the_mirrors_old_snapshots(warehouse):
    table = changed_table(warehouse, properties={"eqdv.mirror": MIRROR, "eqdv.mirror-grace": "0s"})
    sink = {"flink.job-id": "job", "flink.max-committed-checkpoint-id": 1}
    table.append([(50, "a")], summary=sink)
    busy_cycle(table)
    convert(warehouse, table)
    table.append([], summary=sink)
    convert(warehouse, table)
    assert expiry.expire(table).snapshots_kept == 3  # The sink's, an empty one, and the mirror's.


def test_a_target_that_is_set_to_a_clean_snapshot_is_not_given_its_staged_rows_again(warehouse):
    table = staging.staged_table(warehouse)
    for key in (10, 11):
        staged = table.append([(key, "staged")], branch="staging")
        staging.promote(table, mirror=MIRROR)
    table.compact()
    staging.promote(table, mirror=MIRROR)
    rows = table.rows()
    table.rollback(table.snapshot(HOLD))
    staging.follow(table, staging.obstacle(table, "staging-gap"), "staging skip", ID=staged.id)
    staging.promote(table)
    assert table.rows() == rows
