"""One local stream over many tables."""

import gc
import os
import tempfile
import threading
import weakref
from contextlib import ExitStack
from unittest import mock

import pytest

from eqdv.pipeline import EqdvError, stream
from eqdv.pipeline.executors.local import ResidentPipelines
from eqdv.tables.pause import PAUSED_UNTIL
from eqdv.tables.table import TableRef
from eqdv.transforms import plan
from eqdv.transforms.scheduler.admission import MemoryBudget
from support.fleet import ROWS, with_backlog
from support.jvm import iceberg
from support.oracle import SqliteWarehouse
from support.streams import eventually, held_up, streaming


def drop(table):
    assert table.warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse(table.name), False)


def assert_converted(*tables):
    assert [(table.rows(), table.equality_deletes()) for table in tables] == [(ROWS, [])] * len(tables)


def test_it_converts_each_table_once_keeps_their_indexes_and_picks_up_new_ones(warehouse):
    first, named, other = (with_backlog(warehouse, name) for name in ("cdc.a", "db.named", "db.other"))
    with streaming(warehouse, "cdc.*", "db.named", "default.cdc.a", "new.*") as seen:
        assert seen.nth(1, "new.*", "failed").error.code == "table-not-found"
        assert [seen.nth(1, table.name).data_files_read for table in (first, named)] == [2, 2]
        late = with_backlog(warehouse, "new.late")
        first.upsert(["id"], [(2, "b")])
        assert (seen.nth(2, "cdc.a").data_files_read, seen.nth(1, "new.late").rows_deleted) == (1, 1)
    assert_converted(first, named, late)
    assert other.equality_deletes()
    assert not any(report.data_files_resolved_late or report.conflicts for report in seen.reports)
    summary = seen.stream.wait()
    assert (summary.tables, summary.commits, summary.failures) == (("cdc.a", "db.named", "new.late"), 4, {})


def test_a_dropped_table_takes_its_pipeline_memory_and_index_along_and_may_come_back(warehouse, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    warehouse.create("db.stays", {"id": "long"})
    table, opened, open_table = with_backlog(warehouse, "db.goes"), weakref.WeakSet(), TableRef.open
    monkeypatch.setattr(TableRef, "open", lambda ref: opened.add(found := open_table(ref)) or found)
    threads = set(threading.enumerate())
    with streaming(warehouse, "db.*") as seen:
        seen.nth(1, "db.goes")
        (pipeline,) = [thread for thread in set(threading.enumerate()) - threads if thread.name == "eqdv-pipeline"]
        assert list(tmp_path.glob("eqdv-index-*/*/*"))
        drop(table)
        eventually(lambda: gc.collect() is not None and [found.name for found in opened] == ["db.stays"])
        # The table's Beam state was that pipeline's.
        eventually(lambda: not pipeline.is_alive())
        eventually(lambda: not list(tmp_path.glob("eqdv-index-*/*/*")))
        assert (seen.drops, seen.stream.summary().tables) == (["db.goes"], ("db.stays",))

        table = with_backlog(warehouse, "db.goes")
        assert seen.nth(2, "db.goes").data_files_resolved_late == 0
    assert_converted(table)
    assert not seen.of("db.goes", "failed")


def test_a_table_that_is_dropped_between_its_poll_and_its_plan_is_no_failure(warehouse, monkeypatch):
    warehouse.create("db.stays", {"id": "long"})
    doomed, run_cycle = [with_backlog(warehouse, "db.goes")], ResidentPipelines.run_cycle

    def drop_and_run(*arguments):
        while doomed:
            drop(doomed.pop())
        return run_cycle(*arguments)

    monkeypatch.setattr(ResidentPipelines, "run_cycle", drop_and_run)
    with streaming(warehouse, "db.*") as seen:
        eventually(lambda: seen.drops == ["db.goes"])
    assert seen.reports == []


def test_a_named_table_that_is_missing_fails_until_it_is_there(warehouse):
    with_backlog(warehouse, "db.a")
    with streaming(warehouse, "db.a", "db.b") as seen:
        assert seen.nth(1, "db.b", "failed").error.code == "table-not-found"
        seen.nth(1, "db.a")
        assert list(seen.stream.summary().failures) == ["db.b"]
        table = with_backlog(warehouse, "db.b")
        seen.nth(1, "db.b")
        assert seen.stream.summary().failures == {}
        drop(table)
        eventually(lambda: list(seen.stream.summary().failures) == ["db.b"])


def test_tables_that_fail_or_hang_hold_no_other_up_and_recover(warehouse):
    good, broken, in_poll, in_cycle = (with_backlog(warehouse, f"db.{n}") for n in ("good", "broken", "poll", "cycle"))
    broken.set_properties({"eqdv.after-commits": "many"})
    hanging = {in_poll.metadata_location, *(file.path for file in in_cycle.data_files())}
    with ExitStack() as stack:
        with held_up(*hanging) as asked:
            seen = stack.enter_context(streaming(warehouse, "db.*", stuck_after=0.5))
            eventually(lambda: in_poll.metadata_location in asked and len(asked) > 1)
            for number in (1, 2):
                seen.nth(number, "db.good")
                good.upsert(["id"], [(2, "b")])
            assert [seen.nth(1, table.name, "failed").error.code for table in (in_poll, in_cycle)] == ["timeout"] * 2
            eventually(lambda: "configuration" in [report.error.code for report in seen.of("db.broken", "failed")])
        broken.set_properties({"eqdv.after-commits": None})
        eventually(lambda: not any(table.equality_deletes() for table in (good, broken, in_poll, in_cycle)))
        eventually(lambda: not seen.stream.summary().failures)
    assert_converted(good, broken, in_poll, in_cycle)


def test_a_stage_that_raises_fails_only_its_table(warehouse, monkeypatch):
    tables, write, faults = [with_backlog(warehouse, f"db.{name}") for name in "ab"], plan.write_document, []

    def fail_once(bag, document):
        if "db.a" in str(document) and not faults:
            faults.append(document)
            raise ZeroDivisionError("planted")
        write(bag, document)

    monkeypatch.setattr(plan, "write_document", fail_once)
    with streaming(warehouse, "db.*") as seen:
        assert "planted" in seen.nth(1, "db.a", "failed").error.message
        assert [seen.nth(1, table.name).data_files_resolved_late for table in tables] == [0, 0]
    assert_converted(*tables)
    assert not seen.of("db.b", "failed")


def test_properties_leave_tables_out_pause_them_and_have_a_poll_move_their_tag(warehouse):
    enabled = {"eqdv.enabled": "true"}
    silent, named = with_backlog(warehouse, "db.silent"), with_backlog(warehouse, "db.named", {"eqdv.enabled": "no"})
    paused = with_backlog(warehouse, "db.paused", enabled | {PAUSED_UNTIL: "2999-01-01T00:00:00Z"})
    clean = warehouse.create("db.clean", {"id": "long"}, properties=enabled)
    clean.append([(1,)])
    with streaming(warehouse, "db.*", "db.named", opted_in=True, settings={"tag": "clean"}) as seen:
        seen.nth(1, "db.named")
        seen.await_polls("db.paused", 2)
        seen.await_polls("db.clean", 1)
        assert seen.stream.summary().tables == ("db.clean", "db.named", "db.paused")
        assert clean.rows("clean") == [(1,)]
        paused.set_properties({"eqdv.enabled": "false"})
        eventually(lambda: seen.drops == ["db.paused"])
        assert silent.equality_deletes()
        silent.set_properties(enabled)
        seen.nth(1, "db.silent")
    assert len(seen.of("db.paused", "paused")) == 1
    assert_converted(silent, named)


@pytest.mark.slow
def test_each_table_is_compacted_and_expired(warehouse):
    eager = {"eqdv.expire-older-than": "0s", "eqdv.expire-after-snapshots": 2}
    tables = [with_backlog(warehouse, f"db.{name}", eager) for name in "abc"]
    with streaming(warehouse, "db.*", settings={"compact": True, "expire": True}) as seen:
        eventually(lambda: not any(table.delete_files() for table in tables))
        eventually(lambda: len({report.table for report in seen.reports if report.snapshots_expired}) == 3)
    assert_converted(*tables)
    done = {(report.table, *report.actions) for report in seen.reports if report.outcome == "committed"}
    assert done == {(table.name, action) for table in tables for action in ("convert", "compact", "expire")}


def test_where_memory_is_short_an_idle_table_is_forgotten_and_its_index_serves_again(warehouse, monkeypatch):
    forgotten, forget = [], ResidentPipelines.forget
    monkeypatch.setattr(MemoryBudget, "most_cached_bytes", 0)
    monkeypatch.setattr(ResidentPipelines, "forget", lambda *given: forget(*given) or forgotten.append(given[1].name))
    first = with_backlog(warehouse, "db.a")
    with streaming(warehouse, "db.*") as seen:
        seen.nth(1, "db.a")
        second = with_backlog(warehouse, "db.b")
        seen.nth(1, "db.b")
        eventually(lambda: "db.a" in forgotten)
        first.upsert(["id"], [(2, "b")])
        report = seen.nth(2, "db.a")
    assert (report.data_files_read, report.data_files_resolved_late) == (1, 0)
    assert_converted(first, second)


def test_tables_of_several_catalogs_are_named_with_them(warehouse, tmp_path):
    with SqliteWarehouse(tmp_path / "prod", name="prod") as prod:
        tables, reports = [with_backlog(own, "db.t") for own in (warehouse, prod)], []
        environment = mock.patch.dict(os.environ, warehouse.env | prod.env)
        with environment, stream(["db.t", "prod.db.*"], poll_interval="20ms", on_report=reports.append):
            eventually(lambda: len(reports) == 2)
        assert sorted(report.table for report in reports) == ["default.db.t", "prod.db.t"]
        assert_converted(*tables)


def test_max_failures_counts_each_table_by_itself(warehouse):
    for name in "ab":
        with_backlog(warehouse, f"db.{name}", {"eqdv.after-commits": "many"})
    with pytest.raises(EqdvError, match="after-commits"), streaming(warehouse, "db.*", max_failures=3) as seen:
        seen.stream.wait()
    assert max(len(seen.of(f"db.{name}", "failed")) for name in "ab") == 3


@pytest.mark.slow
def test_beside_live_writers_every_table_ends_with_its_writers_rows(warehouse):
    eager = {"eqdv.expire-older-than": "3s", "eqdv.expire-after-snapshots": 5, "commit.retry.num-retries": 50}
    tables = [with_backlog(warehouse, f"db.t{number}", eager) for number in range(6)]
    models = [dict(ROWS) for _ in tables]

    def write(table, model):
        for step in range(15):
            rows = [(key, f"step {step}") for key in range(step % 4, 40, 3)]
            table.upsert(["id"], rows)
            model.update(rows)

    writers = [threading.Thread(target=write, args=pair) for pair in zip(tables, models, strict=True)]
    with streaming(warehouse, "db.*", settings={"compact": True, "expire": True, "verify": True}) as seen:
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        eventually(lambda: not any(table.equality_deletes() for table in tables))
    assert [table.rows() for table in tables] == [sorted(model.items()) for model in models]
    assert {model[2] for model in models} == {"step 14"}
    assert [report.error for report in seen.reports if report.error and report.error.code != "conflict"] == []
