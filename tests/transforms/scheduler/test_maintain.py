"""`--compact` and `--expire`, in each way to run eqdv."""

import threading
from unittest import mock

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from eqdv.pipeline import ConvertEqualityDeletes
from eqdv.tables.actions.compact import run as compaction
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.events import Polled, Reported
from eqdv.transforms.scheduler.maintenance import Compact
from support.clocks import DAY, Jumping
from support.compaction import outputs_on_disk
from support.expiry import upsert_as_flink
from support.fleet import samples
from support.oracle import local_path
from support.product import convert, eqdv
from support.simulation import HOUR, Simulation
from support.streams import run_stream, streaming

EAGER = {"eqdv.expire-older-than": "0s", "eqdv.expire-after-snapshots": 2}


@pytest.fixture
def untidy(warehouse):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, version=3, properties=EAGER)
    for key in range(6):
        table.append([(10 * key + i, "old") for i in range(5)])
    table.upsert(["id"], [(1, "new")])
    return table


def sizes(table):
    return len(table.data_files()), len(table.snapshots())


def test_both_are_off_by_default_and_status_says_what_to_run(warehouse, untidy):
    report = convert(warehouse, untidy)
    assert (sizes(untidy), report.actions, "bytes_written" in report.to_json()) == ((7, 9), ("convert",), False)
    found = eqdv(warehouse, "status", untidy.name, "--json").json
    assert (found["files"]["small_files"], found["files"]["dead_rows"], found["snapshots"]["count"]) == (7, 1, 9)
    assert found["advice"] == [f"eqdv {name} db.t --catalog {warehouse.name}" for name in ("compact", "expire")]
    assert "eqdv compact db.t" in eqdv(warehouse, "status", untidy.name).stdout
    for command in found["advice"]:
        assert eqdv(warehouse, *command.split()[1:]).status == 0
    assert eqdv(warehouse, "status", untidy.name, "--json").json["advice"] == []


def test_one_run_converts_compacts_and_expires(warehouse, untidy, tmp_path):
    rows, words = untidy.rows(), ["convert", untidy.name, "--compact", "--expire", "--verify"]
    location = untidy.metadata_location
    assert "Would compact" in eqdv(warehouse, *words, "--dry-run").stdout
    assert untidy.metadata_location == location

    report = eqdv(warehouse, *words, "--json", "--metrics-file", tmp_path / "metrics").json
    assert (report["outcome"], report["actions"]) == ("committed", ["convert", "compact", "expire"])
    assert [report[name] for name in ("rows_deleted", "data_files_compacted", "snapshots_expired")] == [1, 7, 9]
    assert (untidy.rows(), sizes(untidy)) == (rows, (1, 1))
    metrics = samples((tmp_path / "metrics").read_text(), untidy.name)
    assert (metrics["eqdv_data_files_compacted_total"], metrics["eqdv_snapshots_expired_total"]) == (7, 9)
    assert eqdv(warehouse, *words, "--json").json["outcome"] == "nothing-to-do"


@pytest.mark.slow
def test_properties_turn_them_on_and_a_flag_or_a_pause_wins(warehouse, untidy):
    untidy.set_properties({"eqdv.compact": "true", "eqdv.expire": "true"})
    assert convert(warehouse, untidy, compact=False, expire="false").actions == ("convert",)
    eqdv(warehouse, "pause", untidy.name, "--for", "1h")
    assert (convert(warehouse, untidy).outcome, sizes(untidy)) == ("paused", (7, 9))
    eqdv(warehouse, "resume", untidy.name)
    assert eqdv(warehouse, "convert", "db.*", "--no-expire", "--json").json["actions"] == ["convert", "compact"]
    assert sizes(untidy) == (1, 10)


def test_a_failed_compaction_keeps_the_conversion_in_the_report(warehouse, untidy):
    untidy.set_properties({"eqdv.min-input-files": "many"})
    run = eqdv(warehouse, "convert", untidy.name, "--compact", "--expire", "--json")
    assert (run.status, run.json["error"]["code"], run.json["rows_deleted"]) == (1, "configuration", 1)
    assert sizes(untidy) == (7, 1)


def test_a_users_batch_pipeline_does_both(warehouse, untidy):
    options = {"catalog": warehouse.name, "catalog_properties": warehouse.properties, "compact": True, "expire": True}
    with beam.Pipeline(FnApiRunner()) as pipeline:
        reports = pipeline | ConvertEqualityDeletes(untidy.name, **options)
        assert_that(reports | beam.Map(lambda report: report.data_files_compacted), equal_to([7]))
    assert sizes(untidy) == (1, 1)


@pytest.mark.parametrize("way", ["convert", "stream", "transform"])
def test_the_tag_moves_onto_the_compacted_files(warehouse, untidy, way):
    rows, settings = untidy.rows(), {"compact": True, "tag": "clean"}
    if way == "convert":
        convert(warehouse, untidy, **settings)
    elif way == "stream":
        convert(warehouse, untidy, tag="clean")
        # No further poll is due, so the move is the compaction's own.
        assert Simulation(warehouse, untidy.name, settings=settings).outcomes(0) == ["committed"]
    else:
        with beam.Pipeline(FnApiRunner()) as pipeline:
            _ = pipeline | ConvertEqualityDeletes(untidy.name, catalog=warehouse.pyiceberg(), **settings)
    (compacted,) = untidy.data_files()
    assert ([file.path for file in untidy.data_files("clean")], untidy.rows("clean")) == ([compacted.path], rows)


def test_a_stop_commits_the_groups_that_were_begun_and_begins_no_other(warehouse):
    table = warehouse.create("db.t", {"id": "long"}, partition_by=["id"], properties={"eqdv.min-input-files": 2})
    for _ in range(2):
        table.append([(key,) for key in range(12)])
    rows, rewrite = table.rows(), compaction.rewrite_group
    job = Simulation(warehouse, table.name, settings={"compact": True, "expire": True, "tag": "clean"})

    def stop_and_rewrite(*arguments, **options):
        job.stop.set()
        return rewrite(*arguments, **options)

    with mock.patch.object(compaction, "rewrite_group", stop_and_rewrite):
        assert job.scheduler.run()
    publication, report = job.reports
    assert publication.actions == ("publish",)
    assert (0 < report.groups_committed < 12, table.rows()) == (True, rows)
    assert len(outputs_on_disk(table)) == report.groups_committed
    assert len(table.data_files("clean")) == len(table.data_files())


def test_a_compaction_that_fails_is_tried_ever_less_often_and_stops_no_expiry(warehouse, untidy):
    convert(warehouse, untidy)
    untidy.set_properties({"eqdv.min-input-files": "many"})
    job = Simulation(warehouse, untidy.name, settings={"compact": True, "expire": True}, poll_interval=5)
    job.run_for(200)
    assert [moment for moment, outcome in job.timeline if outcome == "failed"] == [0, 5, 15, 35, 75, 155]
    assert sizes(untidy) == (7, 1)


def test_time_alone_makes_an_idle_streams_expiry_due(warehouse, untidy):
    untidy.set_properties({"eqdv.expire-older-than": None})
    wall = Jumping()
    job = Simulation(warehouse, "db.*", settings={"expire": True}, poll_interval=HOUR, wall=wall)
    for _ in range(4):
        job.run_for(DAY)
        wall.advance(DAY)
    assert sizes(untidy) == (7, 9)
    wall.advance(2 * DAY)
    assert [report.snapshots_expired for report in job.run_for(DAY)] == [8]


@pytest.mark.parametrize("name", ["db.t", "db.*"])
def test_maintenance_that_hangs_is_reported_and_left_behind(warehouse, untidy, name):
    convert(warehouse, untidy)
    job = Simulation(warehouse, name, settings={"compact": True}, poll_interval=60)
    job.executor.holds = lambda task: isinstance(task, Compact)
    (report,) = job.run_for(HOUR)
    assert (report.error.code, report.actions, job.stalled_seconds) == ("timeout", ("compact",), 0)
    job.stop.set()
    assert not job.scheduler.run()


def test_maintenance_that_cannot_begin_is_reported(warehouse, untidy):
    refusing = mock.patch.object(TableRef, "open_apart", side_effect=EqdvError(Code.CATALOG, "No more connections."))
    with refusing, streaming(warehouse, "db.t", settings={"compact": True}) as seen:
        report = seen.nth(1, "db.t", "failed")
    assert (report.error.message, "compact" in report.actions) == ("No more connections.", True)


def test_an_expiry_that_is_switched_off_during_the_compaction_does_not_run(warehouse, untidy):
    convert(warehouse, untidy)
    untidy.set_properties({"eqdv.compact": "true", "eqdv.expire": "true"})
    snapshots, rewrite = len(untidy.snapshots()), compaction.rewrite_group

    def switch_off_and_rewrite(*arguments, **options):
        untidy.set_properties({"eqdv.expire": "false"})
        return rewrite(*arguments, **options)

    with mock.patch.object(compaction, "rewrite_group", switch_off_and_rewrite):
        convert(warehouse, untidy)
    assert sizes(untidy) == (1, snapshots + 1)


def test_a_stream_converts_while_its_compaction_runs(warehouse, untidy):
    convert(warehouse, untidy)
    is_rewriting, may_finish, reports = threading.Event(), threading.Event(), []
    rewrite, stop, written = compaction.rewrite_group, threading.Event(), []

    def slow(*arguments, **options):
        is_rewriting.set()
        assert may_finish.wait(120)
        return rewrite(*arguments, **options)

    def write_and_listen(event):
        if isinstance(event, Polled) and is_rewriting.is_set() and not written:
            written.append(untidy.delete(["id"], [2, 52]))
        elif isinstance(event, Reported):
            reports.append(event.report)
            may_finish.set()
            if event.report.error or event.report.actions == ("expire",):
                stop.set()

    rows = [row for row in untidy.rows() if row[0] not in (2, 52)]
    ref = TableRef(untidy.name, warehouse.name, warehouse.properties)
    with mock.patch.object(compaction, "rewrite_group", slow):
        run_stream(ref, Settings(compact=True, expire=True), write_and_listen, stop, poll_interval=0.02)
    assert [(*report.actions, report.outcome) for report in reports[:3]] == [
        (action, "committed") for action in ("convert", "compact", "expire")
    ]
    assert (reports[1].rows_remapped, untidy.rows(), len(untidy.data_files())) == (2, rows, 1)


def test_a_job_warns_of_history_that_is_held_although_no_expiry_is_due(warehouse):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, version=3, properties=EAGER)
    upsert_as_flink(table)
    upsert_as_flink(table)
    (alert,) = convert(warehouse, table, expire=True).warnings
    assert "the Flink job" in alert
    job = Simulation(warehouse, "db.*", settings={"expire": True}, poll_interval=300)
    assert [(report.actions, report.warnings) for report in job.run_for(1.5 * HOUR)] == [(("expire",), (alert,))] * 2


def test_a_stream_keeps_to_the_size_limit_while_its_compaction_hangs(warehouse, untidy):
    convert(warehouse, untidy)
    untidy.set_properties({"eqdv.expire-older-than": None})
    job = Simulation(warehouse, untidy.name, settings={"compact": True, "max_metadata_size": 30_000})
    job.executor.holds = lambda task: isinstance(task, Compact)
    assert job.run_for(10) == []
    for key in range(4):
        untidy.append([(100 + key, "new")], summary={"padding": "x" * 4000})

    (report,) = job.run_for(10)

    assert (report.actions, report.snapshots_expired > 0, len(job.executor.held)) == (("expire",), True, 1)
    assert local_path(untidy.metadata_location).stat().st_size < 20_000
