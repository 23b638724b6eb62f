"""The streaming job on Beam's local runner: from a user's pipeline, and from the command line."""

import json
import re
import select
import signal
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner

from eqdv.pipeline import ConvertEqualityDeletes, EqdvError, stream
from eqdv.pipeline.executors.local import ResidentPipelines
from eqdv.pipeline.graph import scheduled_cycles
from eqdv.tables.common.errors import Code
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.job import Job
from eqdv.transforms.scheduler.events import Reported, ignore
from eqdv.transforms.scheduler.options import RunOptions
from support.product import eqdv, start_eqdv
from support.streams import eventually


def ref_of(table):
    return TableRef(table.name, table.warehouse.name, table.warehouse.properties)


class Writer:
    """Writes at first and after each report, and sets `stop` after `cycles` reports."""

    def __init__(self, table, cycles, stop, branch="main"):
        self._table, self._cycles, self._stop, self._branch = table, cycles, stop, branch
        self.reports, self.same_rows = [], []
        self._write()

    def _write(self):
        step = len(self.reports)
        self._table.upsert(["id"], [(i, f"step {step}") for i in range(step, 200, 10)], branch=self._branch)
        self._expected = self._table.rows(self._branch)

    def on_report(self, report):
        self.reports.append(report)
        self.same_rows.append(self._table.rows() == self._expected and not self._table.equality_deletes())
        if len(self.reports) == self._cycles:
            self._stop.set()
        else:
            self._write()


@pytest.mark.parametrize("staging", [None, "staging"])
def test_the_job_keeps_its_index_from_cycle_to_cycle(warehouse, table, staging):
    if staging:
        table.create_branch(staging)
    writer = Writer(table, 4, done := threading.Event(), staging or "main")
    options = {"staging_branch": staging, "poll_interval": 0, "max_failures": 1, "on_report": writer.on_report}
    with stream(table.name, catalog=warehouse.pyiceberg(), **options) as job:
        eventually(lambda: done.is_set() or not job.is_running)
    assert not job.summary().may_run_on
    assert writer.same_rows == [True] * 4
    cycles = [(r.rows_deleted, r.data_files_read, r.data_files_resolved_late) for r in writer.reports]
    assert cycles == [(20, 3, 0), (20, 1, 0), (20, 1, 0), (20, 1, 0)]


def test_a_stage_that_raises_fails_one_cycle_and_the_next_gets_a_new_pipeline(table, monkeypatch):
    pipelines, ref = ResidentPipelines(RunOptions(streaming=True)), ref_of(table)
    table.delete(["id"], [1])
    with monkeypatch.context() as patch:
        patch.setattr("eqdv.transforms.commit.commit_cycle", lambda *_: 1 / 0)
        with pytest.raises(EqdvError, match="A stage failed"):
            pipelines.run_cycle(table.name, ref, Settings(), ignore)
    report = pipelines.run_cycle(table.name, ref, Settings(), ignore)
    assert (report.outcome, report.rows_deleted, report.data_files_resolved_late) == ("committed", 1, 0)
    pipelines.close()


def test_beams_metrics_add_up_the_cycles(table):
    job, pipeline = Job(ref := ref_of(table)), beam.Pipeline(fn_runner.FnApiRunner())
    writer = Writer(table, 3, job.stop)
    job.subscribe(lambda event: isinstance(event, Reported) and writer.on_report(event.report))
    scheduled_cycles(pipeline, job, [ref], Settings(), RunOptions(streaming=True, poll_interval=0))
    found = pipeline.run().metrics().query(MetricsFilter().with_namespace("eqdv"))
    metrics = {metric.key.metric.name: metric.result for kind in found.values() for metric in kind}
    counters = ("commits", "rows_deleted", "equality_delete_files_removed", "failures", "data_files_resolved_late")
    assert [metrics[name] for name in counters] == [3, 60, 3, 0, 0]
    assert metrics["cycle_milliseconds"].count == 3
    assert metrics["index_bytes"].value > 0
    assert metrics["backlog_rows"].value == 20


class Enough(Exception):
    pass


# Beam pickles a pipeline's functions, so they find the test through their module.
user = SimpleNamespace()


class OnReport(beam.DoFn):
    def start_bundle(self):
        user.bundles += 1

    def process(self, report):
        user.on_report(report)


def users_stream(warehouse, monkeypatch, tables, on_report, **options):
    monkeypatch.setattr(user, "on_report", on_report, raising=False)
    monkeypatch.setattr(user, "bundles", 0, raising=False)
    # The DirectRunner picks its in-process engine for this option, and so does not download Prism.
    pipeline = beam.Pipeline(options=PipelineOptions(["--allow_unsafe_triggers"]))
    for table in tables:
        convert = ConvertEqualityDeletes(
            table.name, catalog=warehouse.pyiceberg(), streaming=True, poll_interval=0, **options
        )
        _ = pipeline | table.name >> convert | f"Use {table.name}" >> beam.ParDo(OnReport())
    return pipeline


def test_a_users_pipeline_gets_a_report_a_cycle_in_few_bundles(warehouse, table, monkeypatch):
    """Beam's in-process engine keeps memory for every bundle, so a bundle for each poll would be a leak."""
    reports = []

    def write_or_stop(report):
        reports.append((report.outcome, report.rows_deleted, report.data_files_resolved_late))
        if len(reports) == 12:
            raise Enough("enough")
        table.delete(["id"], [len(reports)])

    table.delete(["id"], [0])
    with pytest.raises(Exception, match="enough"):
        users_stream(warehouse, monkeypatch, [table], write_or_stop).run()
    assert reports == [("committed", 1, 0)] * 12
    assert [row[0] for row in table.rows()] == list(range(12, 200))
    assert user.bundles < 12


def test_two_streams_in_a_users_pipeline_take_turns(warehouse, table, orders, monkeypatch):
    converted = set()

    def stop_after_both(report):
        converted.add(report.table)
        if len(converted) == 2:
            raise Enough("enough")

    table.delete(["id"], [0])
    with pytest.raises(Exception, match="enough"):
        users_stream(warehouse, monkeypatch, [table, orders], stop_after_both).run()
    assert table.equality_deletes() == orders.equality_deletes() == []


def test_max_failures_ends_a_users_pipeline(warehouse, table, monkeypatch):
    reports = []
    table.delete(["id"], [1])
    table.java.io().deleteFile(missing := table.data_files()[0].path)
    with pytest.raises(Exception, match=missing.rpartition("/")[2]):
        users_stream(warehouse, monkeypatch, [table], reports.append, max_failures=2).run()
    assert [report.error.code for report in reports] == [Code.FILE_MISSING] * 2


def test_a_users_local_pipeline_with_several_workers_is_refused():
    pipeline = beam.Pipeline(fn_runner.FnApiRunner(), PipelineOptions(["--direct_num_workers=2"]))
    with pytest.raises(EqdvError, match="one worker"):
        _ = pipeline | ConvertEqualityDeletes("db.t", streaming=True)


@pytest.mark.parametrize(
    ("name", "staging", "code"),
    [("db.typo", None, Code.TABLE_NOT_FOUND), ("db.t", "typo", Code.BRANCH_NOT_FOUND)],
)
def test_a_mistyped_name_fails_before_the_job_starts(warehouse, table, name, staging, code):
    with pytest.raises(EqdvError) as raised:
        stream(name, catalog=warehouse.pyiceberg(), staging_branch=staging)
    assert raised.value.code == code


def test_max_failures_ends_the_command_with_a_json_object_for_each(warehouse, table, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    table.delete(["id"], [1])
    table.java.io().deleteFile(table.data_files()[0].path)
    run = eqdv(warehouse, "stream", table.name, "--poll-interval", "0s", "--max-failures", 3, "--json")
    assert run.status == 1
    assert [(line["outcome"], line["error"]["code"]) for line in run.json_lines] == [("failed", "file-missing")] * 3
    assert "Stopped after 3 failed cycles" in run.stderr


@contextmanager
def command(table, *words):
    with start_eqdv(table.warehouse, "stream", table.name, "--poll-interval", "0.05s", *words) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process):
    assert select.select([process.stdout], [], [], 240)[0]
    return process.stdout.readline()


@pytest.mark.slow
def test_after_kill_9_the_command_starts_again_prints_a_line_a_cycle_and_ends_cleanly_on_sigterm(
    table, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    table.upsert(["id"], [(1, "new")])
    with command(table, "--json") as process:
        report = json.loads(next_line(process))
        assert (report["snapshot_id"], report["data_files_resolved_late"]) == (table.snapshot().id, 0)
        written = table.upsert(["id"], [(i, "newer") for i in range(100)])
        assert any(path.is_dir() for path in temporary.iterdir())
        process.kill()
    eventually(lambda: not any(path.is_dir() for path in temporary.iterdir()))

    # Whether or not that upsert was converted, this leaves work.
    table.delete(["id"], [-1])
    with command(table) as process:
        line = next_line(process)
        assert f"committed snapshot {table.snapshot().id}" in line
        assert table.rows() == table.rows(written)
        table.delete(["id"], [2])
        assert "Read the keys of 0 data files" in next_line(process)
        process.send_signal(signal.SIGTERM)
        stdout, stderr = process.communicate(timeout=240)
    # The kill may have come during a task, which the next run then names.
    unexpected = [
        line for line in stderr.splitlines() if not re.search("Watching 1 table|The last run was killed", line)
    ]
    assert (process.returncode, stdout, unexpected) == (0, "", [])
    assert (len(table.rows()), table.equality_deletes()) == (199, [])
    assert not list(temporary.iterdir())
