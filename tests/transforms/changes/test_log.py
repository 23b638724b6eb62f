"""The changelog table: replaying what Java reads from it must give the rows that Java reads from its source."""

import datetime as dt
import os
import uuid
from decimal import Decimal
from unittest import mock

import pytest

from eqdv.pipeline import EqdvError, compact, expire, status, verify
from eqdv.pipeline.inspection import status as inspection
from eqdv.pipeline.metrics import PrometheusMetrics
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from support.changelog import SCHEMA, check_rebuilds, log_once, operations, record, started
from support.changes import read_events
from support.clocks import days_later
from support.jvm import iceberg
from support.killer import killing
from support.oracle import SqliteWarehouse
from support.product import convert, eqdv
from support.races import before_swap
from support.replies import REPLIES, misreported
from support.simulation import Simulation
from support.staging import command, promote, stage, staged_table

slow = pytest.mark.slow


def test_the_log_starts_at_the_head_and_rebuilds_the_source(warehouse, orders):
    convert(warehouse, orders, changelog="db.log")
    log, first_rows = warehouse.load("db.log"), orders.rows()
    assert (record(log)["start-snapshot-id"], log.rows()) == (orders.snapshot().id, [])
    orders.upsert(["id"], [(2, "shipped"), (7, "placed")])
    orders.delete(["id"], [3, 99])
    assert status(orders.pyiceberg(), changelog="db.log").changelog.lag_seconds > 0

    report = convert(warehouse, orders, changelog="db.log")
    assert (report.events_logged, report.changelog_lag_seconds, orders.equality_deletes()) == (4, 0, [])
    check_rebuilds(orders, first_rows)
    assert [snapshot["summary"]["operation"] for snapshot in log.metadata()["snapshots"]] == ["append"]
    assert log.metadata()["format-version"] == 2
    assert "db.log: up to date" in eqdv(warehouse, "status", "db.orders", "--changelog", "db.log").stdout
    before = warehouse.files()
    assert convert(warehouse, orders, changelog="db.log").outcome == "nothing-to-do"
    assert warehouse.files() == before


@pytest.mark.parametrize("limit", [{"older_than": 0}, pytest.param({"max_metadata_size": "4KB"}, marks=slow)])
def test_any_expiry_keeps_what_is_not_logged(warehouse, limit):
    table, first_rows = started(warehouse)
    for value in "bcde":
        table.upsert(["id"], [(1, value)])
    convert(warehouse, table)
    assert expire(table.pyiceberg(), **limit).snapshots_expired == 0
    assert "the changelog db.log" in str(expire(table.pyiceberg(), older_than=0).held)
    assert log_once(table).events_logged == 8
    assert expire(table.pyiceberg(), **limit).snapshots_expired > 0
    table.delete(["id"], [2])
    assert log_once(table).events_logged == 1
    check_rebuilds(table, first_rows)


@slow
def test_a_log_of_an_empty_table_has_its_first_commit_and_any_type(warehouse):
    schema = {"id": "long", "a b": "uuid", "price": "decimal(9,2)", "day": "date", "at": {"x y": "int"}}
    table = warehouse.create("db.t", schema)
    log_once(table)
    table.append([(n, uuid.UUID(int=n), Decimal("1.50"), dt.date(2024, 1, n), {"x y": n}) for n in (1, 2)])
    table.delete(["id"], [1])
    assert log_once(table).events_logged == 3
    log = warehouse.load("db.log")
    assert [event[:-5] for event in log.rows() if event[0] == 2] == table.rows()


@slow
def test_required_fields_lists_maps_and_defaults_come_through(warehouse):
    types = iceberg("types.Types")
    labels = types.MapType.ofRequired(100, 101, types.StringType.get(), types.LongType.get())
    schema = {"id": "long not null", "at": {"x": "int not null"}, "items": [{"a b": "int not null"}], "labels": labels}
    table = warehouse.create("db.t", schema, version=3)
    log_once(table)
    table.append([(1, {"x": 1}, [{"a b": 1}, None], {"k": 1}), (2, None, None, None)])
    assert log_once(table).events_logged == 2
    default = iceberg("expressions.Literal").of("new")
    table.java.updateSchema().addRequiredColumn("state", types.StringType.get(), default).commit()
    assert log_once(table).error is None
    assert [event[:-5] for event in warehouse.load("db.log").rows()] == table.rows()


@slow
def test_a_backlog_takes_several_appends(warehouse):
    table, first_rows = started(warehouse)
    for n in range(260):
        table.append([(n + 10, "b")])
    report = log_once(table)
    assert (report.commits, report.events_logged) == (2, 260)
    check_rebuilds(table, first_rows)


@slow
def test_the_log_follows_the_schema(warehouse):
    table = warehouse.create("db.t", {"id": "int", "v": "string", "gone": "string"}, version=3)
    log_once(table)
    table.append([(1, "a", "x"), (2, "a", "y")])
    log_once(table)
    table.rename_column("v", "w")
    table.drop_column("gone")
    table.promote_column("id", "long")
    table.add_column("gone", "int")
    table.upsert(["id"], [(1, "b", 5), (2**40, "c", 6)])
    assert log_once(table).events_logged == 3
    log = check_rebuilds(table, [])
    assert [field["name"] for field in log.metadata()["schemas"][-1]["fields"]][:3] == ["id", "w", "gone"]
    assert log.metadata()["format-version"] == 2
    table.add_column("at", "timestamp_ns")
    table.delete(["id"], [2])
    assert log_once(table).events_logged == 1
    assert check_rebuilds(table, []).metadata()["format-version"] == 3


@slow
@pytest.mark.parametrize("is_new", [False, True])
def test_two_jobs_log_each_commit_once(warehouse, is_new):
    table = warehouse.create("db.t", SCHEMA)
    if not is_new:
        log_once(table)
        table.append([(1, "a")])
    with before_swap(lambda: log_once(table)) as others:
        report = log_once(table)
    assert (report.error, others[0].error, report.events_logged) == (None, None, 0)
    log = check_rebuilds(table, [])
    assert len([path for path in warehouse.files() if "/log/data/" in str(path)]) == len(log.data_files())


@slow
def test_a_kill_at_any_step_loses_and_repeats_nothing(warehouse):
    def prepared(name, is_new):
        table = warehouse.create(f"db.{name}", SCHEMA, properties={"eqdv.changelog": f"db.{name}_log"})
        if not is_new:
            log_once(table, f"db.{name}_log")
            table.append([(1, "a"), (2, "a")])
            table.upsert(["id"], [(1, "b")])
        return table

    with killing(warehouse, "changelog") as run:
        for is_new in (True, False):
            steps, code = run(prepared(f"whole{is_new:d}", is_new), 0)
            assert (steps > 5, code) == (True, 0)
            for step in range(1, steps + 1):
                table = prepared(f"t{is_new:d}_{step}", is_new)
                assert run(table, step) == [-9]
                assert log_once(table, f"{table.name}_log").error is None
                table.append([(3, "c")])
                log_once(table, f"{table.name}_log")
                assert len(check_rebuilds(table, [], f"{table.name}_log").rows()) == (1 if is_new else 5)


@slow
@pytest.mark.parametrize("loss", ["rollback", "expiry", "rollback of the log"])
def test_lost_history_stops_the_log_and_not_the_conversion(warehouse, loss):
    table, _ = started(warehouse)
    start, log = table.snapshot().id, warehouse.load("db.log")
    for value in "bc":
        table.upsert(["id"], [(1, value)])
        log_once(table)
    if loss == "rollback":
        table.rollback(start)
    elif loss == "rollback of the log":
        log.rollback(log.snapshot().parent)
    table.upsert(["id"], [(2, "d")])
    if loss == "expiry":
        table.expire()
    before = log.rows()
    with pytest.raises(EqdvError, match="To start again, drop the changelog"):
        convert(warehouse, table, changelog="db.log")
    assert (table.equality_deletes(), log.rows()) == ([], before)
    with pytest.raises(EqdvError, match="To start again"):
        status(table.pyiceberg(), changelog="db.log")


@slow
def test_only_this_entrys_own_log_is_appended_to(warehouse):
    table, _ = started(warehouse)
    other, twin = warehouse.create("db.other", SCHEMA), warehouse.register("db.twin", table.metadata_location)
    before = warehouse.files()
    assert "did not create it" in str(log_once(table, "db.other").error)
    assert "did not create it" in str(log_once(table, "db.t").error)
    assert "another UUID" in str(log_once(other).error)
    assert "second registration" in str(log_once(twin).error)
    assert "is a changelog itself" in str(log_once(warehouse.load("db.log"), "db.log2").error)
    assert "another table's folder" in str(log_once(table, "db.`t/data`").error)
    assert warehouse.files() == before


@slow
def test_a_property_needs_permission_for_another_namespace_and_makes_no_log_of_a_log(warehouse):
    warehouse.create("logs.first", SCHEMA)
    table = warehouse.create("db.t", SCHEMA, properties={"eqdv.changelog": "logs.t"})
    with pytest.raises(EqdvError, match="add --allow-mirrors-in"):
        convert(warehouse, table)
    convert(warehouse, table, allow_mirrors_in="logs", dry_run=True)
    assert "eqdv.logged-to.logs.t" not in table.metadata()["properties"]
    convert(warehouse, table, allow_mirrors_in="logs")
    log = warehouse.load("logs.t")
    log.set_properties({"eqdv.changelog": "logs.again", "eqdv.enabled": "true"})
    before = warehouse.files()
    assert convert(warehouse, log).outcome == "nothing-to-do"
    assert warehouse.files() == before


@slow
def test_the_position_survives_the_logs_compaction_retention_and_expiry(warehouse):
    table, first_rows = started(warehouse)
    for value in "bcdef":
        table.upsert(["id"], [(1, value)])
        assert log_once(table).error is None
    log = check_rebuilds(table, first_rows)
    assert (len(log.data_files()), len(log.rows())) == (1, 10)
    assert operations(log)[-2:] == ["append", "compact"]
    last_append = log.snapshot().parent
    log.set_properties({"eqdv.expire-after-snapshots": 1})
    # Spark's reader waits at the last append. It gets a newer one, and the whole retention in which to move on.
    assert (log_once(table, clock=days_later(6)).error, len(log.rows())) == (None, 10)
    assert (log.snapshots()[0].id, operations(log)) == (last_append, ["append", "compact", "append"])
    assert (log_once(table, clock=days_later(9)).error, log.rows()) == (None, [])
    assert {snapshot.operation for snapshot in log.snapshots()} == {"append", "replace"}
    retention = log.snapshots()[operations(log).index("retention")]
    assert [kind for kind, *_ in read_events(log, from_=retention.parent, columns="id")] == ["DELETE"] * 10
    assert log_once(table, clock=days_later(15)).error is None
    assert not [path for path in warehouse.files() if "/log/data/" in str(path)]
    table.delete(["id"], [2])
    assert log_once(table, clock=days_later(15)).events_logged == 1


@slow
def test_a_stream_logs_beside_its_cycles(warehouse):
    table, first_rows = started(warehouse)
    stream = Simulation(warehouse, "db.t", settings={"changelog": "db.log"})
    for value in "bcd":
        table.upsert(["id"], [(1, value)])
        assert sum(report.events_logged for report in stream.run_for(30)) == 2
        assert (table.equality_deletes(), stream.last_poll.changelog_lag_seconds) == ([], 0)
    # Each append takes the position past the conversion before it. Only a quiet table gets a commit just for that.
    assert len(warehouse.load("db.log").metadata()["metadata-log"]) == 3
    stream.run_for(60)
    assert record(check_rebuilds(table, first_rows))["logged-snapshot-id"] == table.snapshot().id
    assert [report.error for report in stream.reports if report.error] == []


@slow
def test_a_stream_goes_on_beside_a_log_that_cannot_and_its_metrics_show_the_lag(warehouse, tmp_path):
    table, _ = started(warehouse)
    table.upsert(["id"], [(1, "b")])
    table.expire()
    stream = Simulation(warehouse, "db.t", settings={"changelog": "db.log", "compact": True})
    assert any("To start again" in str(report.error) for report in stream.run_for(600))
    for value in "cdefg":
        table.upsert(["id"], [(1, value)])
    assert any(report.data_files_compacted for report in stream.run_for(20))
    assert table.equality_deletes() == []
    metrics = PrometheusMetrics(file=str(tmp_path / "metrics"))
    metrics.record(stream.last_poll, is_poll=True)
    metrics.write()
    (line,) = (line for line in (tmp_path / "metrics").read_text().splitlines() if line.startswith("eqdv_changelog"))
    # The time of day stands still in a simulation, so only the time since the log's last turn counts.
    last_turn = max(elapsed for elapsed, outcome in stream.timeline if outcome == "failed")
    assert float(line.split()[-1]) == pytest.approx(stream.clock.elapsed - last_turn, abs=30)
    assert stream.clock.elapsed - last_turn > 60


def drop(warehouse, name):
    warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse(name), True)


@slow
@pytest.mark.parametrize(("of_the_log", "rows_left"), [({}, 2), ({"eqdv.changelog-retention": "10d"}, 0)])
def test_the_retention_is_the_logs_property_or_else_the_sources(warehouse, of_the_log, rows_left):
    table, _ = started(warehouse)
    table.set_properties({"eqdv.changelog-retention": "30d"})
    table.delete(["id"], [1])
    log_once(table)
    log = warehouse.load("db.log")
    log.partition_by(["day(_logged_at)", "bucket[2](id)"])
    log.append([(9, "x", "INSERT", 0, 0, 0, dt.datetime.now(dt.UTC))])
    log.set_properties(of_the_log)
    assert (log_once(table, clock=days_later(20)).error, len(log.rows())) == (None, rows_left)


@slow
def test_old_rows_leave_with_their_deletes_and_count_as_a_change_of_rows(warehouse):
    table, _ = started(warehouse)
    table.delete(["id"], [1, 2])
    log_once(table)
    log = warehouse.load("db.log")
    log.upgrade()
    log.delete_positions({log.data_files()[0].path: [0]})
    log.set_properties({"eqdv.expire": "false", "eqdv.compact": "false"})
    convert(warehouse, log, tag="clean")
    assert (log_once(table, clock=days_later(9)).error, log.rows(), log.delete_files()) == (None, [], [])
    shown = inspection.status(TableRef(log.name, warehouse.name, warehouse.properties).open(), Settings(), now=2e9)
    assert (len(log.rows("clean")), shown.tag.lag_seconds > 0, shown.last_compaction) == (1, True, None)
    checked = verify(log.pyiceberg(), since="1h").commits
    assert {(commit.action, commit.outcome) for commit in checked} == {("publish", "verified")}


@slow
@pytest.mark.parametrize("by_java", [True, False])
def test_a_compaction_beside_the_retention_brings_no_old_row_back(warehouse, by_java):
    table, _ = started(warehouse)
    for key in (1, 2):
        table.delete(["id"], [key])
        log_once(table)
    log = warehouse.load("db.log")
    if by_java:
        planned = log.plan_compaction()
        log_once(table, clock=days_later(9))
        with pytest.raises(iceberg("exceptions.ValidationException")):
            planned.commit()
    else:
        with before_swap(lambda: log_once(table, clock=days_later(9))):
            assert compact(log.pyiceberg(), rewrite_all=True).groups_abandoned == 1
    assert log.rows() == []
    table.append([(3, "c")])
    assert log_once(table, clock=days_later(9)).events_logged == 1
    assert [event[:3] for event in log.rows()] == [(3, "c", "INSERT")]


@slow
def test_status_finds_a_log_whose_namespace_starts_with_the_catalogs_name(warehouse):
    table = warehouse.create(f"{warehouse.name}.db.t", SCHEMA)
    convert(warehouse, table, changelog="{namespace}.{table}_log")
    table.append([(1, "a")])
    assert status(table.pyiceberg()).changelog.lag_seconds > 0


@slow
def test_a_rollback_of_a_trim_that_had_events_stops_the_log(warehouse):
    table = staged_table(warehouse)
    stage(table, (1, "b"))
    promote(table)
    table.append([(9, "only on main")])
    untrimmed = table.snapshot("staging").id
    log_once(table, target_branch="staging")
    command(table, "trim")
    assert log_once(table, target_branch="staging").events_logged > 0
    table.rollback(untrimmed, "staging")
    assert "To start again" in str(log_once(table, target_branch="staging").error)


@slow
def test_a_log_that_is_no_longer_partitioned_by_day_is_refused(warehouse):
    table, _ = started(warehouse)
    warehouse.load("db.log").partition_by([])
    assert "Partition it by day(_logged_at) again" in str(log_once(table).error)
    warehouse.load("db.log").partition_by(["day(_logged_at)"])
    assert log_once(table).error is None


@slow
def test_a_table_that_takes_the_logs_name_during_a_turn_is_left_alone(warehouse):
    table, _ = started(warehouse)
    table.delete(["id"], [1])

    def take_the_name():
        warehouse.java.renameTable(*map(iceberg("catalog.TableIdentifier").parse, ("db.log", "db.old")))
        # Its partition values look like days long past.
        warehouse.create("db.log", {"n": "int"}, partition_by=["n"]).append([(1,)])

    with before_swap(take_the_name):
        report = log_once(table)
    foreign = warehouse.load("db.log")
    assert (foreign.rows(), len(foreign.snapshots()), report.outcome) == ([(1,)], 1, "failed")


@slow
def test_a_recreated_source_needs_a_new_log(warehouse):
    table, _ = started(warehouse)
    table.delete(["id"], [1])
    log_once(table)
    drop(warehouse, "db.t")
    table = warehouse.create("db.t", SCHEMA)
    assert "belongs to an earlier table named db.t" in str(log_once(table).error)
    assert len(warehouse.load("db.log").rows()) == 1
    drop(warehouse, "db.log")
    assert log_once(table).error is None
    table.append([(5, "e")])
    log_once(table)
    check_rebuilds(table, [])


@slow
def test_a_rollback_of_a_conversion_does_not_stop_the_log(warehouse):
    table, first_rows = started(warehouse)
    table.upsert(["id"], [(1, "b")])
    written = table.snapshot().id
    convert(warehouse, table, changelog="db.log")
    assert record(warehouse.load("db.log"))["logged-snapshot-id"] == table.snapshot().id != written
    table.rollback(written)
    table.upsert(["id"], [(2, "c")])
    expire(table.pyiceberg(), older_than=0)
    assert log_once(table).events_logged == 2
    check_rebuilds(table, first_rows)


@slow
@pytest.mark.parametrize("loss", ["rollback", "first commit"])
def test_a_log_that_cannot_go_on_holds_no_snapshot(warehouse, loss):
    table = warehouse.create("db.t", SCHEMA)
    log_once(table)
    for value in "ab":
        table.append([(1, value)])
    if loss == "rollback":
        log_once(table)
        table.rollback(table.snapshot().parent)
    else:
        table.expire()
    for value in "cd":
        table.append([(2, value)])
    assert "To start again" in str(log_once(table).error)
    expire(table.pyiceberg(), older_than=0)
    assert len(table.snapshots()) == 1


@slow
def test_an_expiry_that_does_not_know_the_logs_catalog_keeps_everything(warehouse, tmp_path):
    with SqliteWarehouse(tmp_path / "lake", name="lake") as lake:
        lake.pyiceberg().create_namespace("db")
        with mock.patch.dict(os.environ, lake.env):
            table, _ = started(warehouse, log="lake.db.log")
        for value in "bc":
            table.upsert(["id"], [(1, value)])
        run = eqdv(warehouse, "expire", "db.t", "--older-than", "0s")
        assert (len(table.snapshots()), "No catalog named lake" in run.stderr) == (3, True), run
        assert "--unset eqdv.logged-to.lake.db.log --force" in " ".join(run.stderr.split())
        with mock.patch.dict(os.environ, lake.env):
            assert log_once(table, "lake.db.log").events_logged == 4
            assert expire(table.pyiceberg(), older_than=0).snapshots_expired == 2


@slow
def test_the_jobs_limit_on_the_metadata_file_applies_to_the_log(warehouse):
    table, first_rows = started(warehouse)
    for n in range(12):
        table.append([(n + 10, "b")])
        assert log_once(table, max_metadata_size=12_000).error is None
    assert len(check_rebuilds(table, first_rows).snapshots()) < 12


@slow
@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("lands", [True, False])
def test_a_wrong_reply_to_an_append_loses_and_repeats_nothing(warehouse, reply, lands):
    table, first_rows = started(warehouse)
    table.upsert(["id"], [(1, "b")])
    with misreported(reply, lambda: table.delete(["id"], [2]), lands=lands):
        log_once(table)
    assert log_once(table).error is None
    assert len(check_rebuilds(table, first_rows).rows()) == 3


@slow
@pytest.mark.parametrize("column", ["_change_type", "_Logged_At"])
def test_the_log_waits_while_a_column_has_the_name_of_a_metadata_column(warehouse, column):
    table, _ = started(warehouse)
    table.add_column(column, "string")
    table.upsert(["id"], [(1, "b", "x")])
    assert f"has a column {column}, which a changelog needs" in str(log_once(table).error)
    table.rename_column(column, "kind")
    assert log_once(table).events_logged == 2
    check_rebuilds(table, [(1, "a", None), (2, "a", None)])


@slow
def test_no_log_is_created_for_rows_that_it_cannot_hold(warehouse):
    table = warehouse.create("db.t", {"id": "long", "nothing": iceberg("types.Types").StructType.of([])})
    before = warehouse.files()
    assert "A changelog cannot hold this table's rows" in str(log_once(table).error)
    assert warehouse.files() == before
