import socket
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from eqdv.pipeline.metrics import PrometheusMetrics
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.transforms.report import Action, Outcome, Report
from eqdv.transforms.scheduler.events import CommitConflicted, Polled, Reported
from support.clocks import Sleepless
from support.engines.process import wait_until
from support.fleet import free_port, running, samples, scrape, with_backlog
from support.product import eqdv
from support.races import before_swap
from support.simulation import Simulation


def test_a_batch_run_replaces_the_metrics_file(warehouse, tmp_path):
    with_backlog(warehouse, "cdc.a")
    file = tmp_path / "textfiles" / "eqdv.prom"
    file.parent.mkdir()
    file.write_text("old")
    with file.open() as reader:
        report = eqdv(warehouse, "convert", "cdc.a", "--metrics-file", file, "--json").json
        assert reader.read() == "old"
    found = samples(file.read_text(), "cdc.a")
    assert list(file.parent.iterdir()) == [file]
    assert found["eqdv_lag_seconds"] == pytest.approx(report["lag_seconds"], abs=0.001)
    assert found["eqdv_cycle_seconds_sum"] == pytest.approx(report["seconds"], abs=0.001)
    assert (found["eqdv_backlog_rows"], found["eqdv_backlog_files"], found["eqdv_rows_deleted_total"]) == (1, 0, 1)
    assert (found["eqdv_commits_total"], found["eqdv_conflicts_total"], found["eqdv_failures_total"]) == (1, 0, 0)


def test_a_dry_run_counts_no_deleted_rows(warehouse, tmp_path):
    with_backlog(warehouse, "cdc.a")
    file = tmp_path / "eqdv.prom"
    assert eqdv(warehouse, "convert", "cdc.a", "--dry-run", "--metrics-file", file, "--json").json["rows_deleted"] == 1
    assert samples(file.read_text(), "cdc.a")["eqdv_rows_deleted_total"] == 0


@pytest.mark.slow
def test_a_stream_serves_its_polls_and_cycles_on_loopback(warehouse, tmp_path):
    table, port, file = with_backlog(warehouse, "cdc.a"), free_port(), tmp_path / "eqdv.prom"
    flags = ["--after-commits", 2, "--poll-interval", "100ms", "--metrics-port", port, "--metrics-file", file]
    with running(warehouse, "stream", "cdc.a", *flags) as run:
        wait_until(file.exists)
        waiting = samples(scrape(port), "cdc.a")
        assert (waiting["eqdv_backlog_files"], waiting["eqdv_commits_total"]) == (1, 0)
        assert waiting["eqdv_lag_seconds"] > 0
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert [s[1] for s in sockets if s[3] == "0A" and s[1].endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]

        table.upsert(["id"], [(2, "new")])
        report = run.next_report(outcome="committed")
        wait_until(lambda: samples(scrape(port), "cdc.a")["eqdv_lag_seconds"] == 0)
        idle = samples(scrape(port), "cdc.a")
        assert (idle["eqdv_backlog_rows"], idle["eqdv_commits_total"], idle["eqdv_cycle_seconds_count"]) == (0, 1, 1)
        assert idle["eqdv_index_bytes"] == report["index_bytes"] > 0
        run.process.terminate()
        assert run.wait() == 0


def test_a_failure_leaves_the_backlog_unknown_and_stands_while_the_job_backs_off(tmp_path):
    file = tmp_path / "eqdv.prom"
    waiting = Report(table="t", outcome=Outcome.NOTHING_TO_DO, backlog_rows=7, lag_seconds=9.0)
    failed = Report(table="t", outcome=Outcome.FAILED, conflicts=2, error=EqdvError(Code.CATALOG, "Down."))
    with closing(PrometheusMetrics(file=str(file))) as metrics:

        def after(report, **options):
            metrics.record(report, **options)
            metrics.write()
            found = samples(file.read_text(), "t")
            return [
                found.get(f"eqdv_{name}") for name in ("backlog_rows", "failing", "failures_total", "conflicts_total")
            ]

        assert after(waiting) == [7, 0, 0, 0]
        assert after(failed) == [None, 1, 1, 2]
        assert after(waiting, is_poll=True) == [7, 1, 1, 2]
        assert after(Report(table="t", outcome=Outcome.NOTHING_TO_DO), is_poll=True) == [0, 0, 1, 2]


def test_while_a_table_cannot_be_polled_its_lags_grow_and_its_other_gauges_are_absent(tmp_path):
    file, clock = tmp_path / "eqdv.prom", Sleepless()
    lags = {"tag_lag_seconds": 0.0, "mirror_lag_seconds": 5.0, "changelog_lag_seconds": 0.0}
    idle = Report(table="t", outcome=Outcome.NOTHING_TO_DO, metadata_bytes=900, snapshots=3, **lags)
    failed = Report(table="t", outcome=Outcome.FAILED, error=EqdvError(Code.ACCESS_DENIED, "No."))
    names = ("lag_seconds", *lags, "backlog_rows", "backlog_files", "metadata_bytes", "snapshots", "paused")
    metrics = PrometheusMetrics(file=str(file), clock=clock)

    def a_minute_after(report):
        metrics.record(report, is_poll=report.error is None)
        clock.advance(60)
        metrics.write()
        return [samples(file.read_text(), "t").get(f"eqdv_{name}") for name in names]

    assert a_minute_after(idle) == [0, 0, 65, 0, 0, 0, 900, 3, 0]
    assert a_minute_after(failed) == [120, 120, 125, 120, *[None] * 5]
    assert a_minute_after(failed) == [180, 180, 185, 180, *[None] * 5]
    assert a_minute_after(idle) == [0, 0, 65, 0, 0, 0, 900, 3, 0]
    assert a_minute_after(replace(idle, mirror_lag_seconds=None))[2] is None


def test_one_actions_success_does_not_hide_the_failure_of_another(tmp_path):
    metrics = PrometheusMetrics(file=str(tmp_path / "metrics"))

    def is_failing_after(action, error=None):
        outcome = Outcome.FAILED if error else Outcome.COMMITTED
        metrics.record(Report(table="t", actions=(action,), outcome=outcome, error=error))
        metrics.write()
        return samples((tmp_path / "metrics").read_text(), "t")["eqdv_maintenance_failing"]

    assert is_failing_after(Action.COMPACT, EqdvError(Code.STORAGE, "Full."))
    assert is_failing_after(Action.CHANGELOG)
    assert is_failing_after(Action.EXPIRE)
    assert not is_failing_after(Action.COMPACT)


@pytest.mark.parametrize("command", ["convert", "stream"])
def test_metrics_that_cannot_be_published_fail_before_any_work(warehouse, tmp_path, command):
    table = with_backlog(warehouse, "cdc.a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, value in [
            ("--metrics-port", port),
            ("--metrics-file", tmp_path),
            ("--metrics-file", tmp_path / "a/b"),
        ]:
            run = eqdv(warehouse, command, "cdc.a", flag, value)
            assert run.status == 1
            assert flag in run.stderr
    assert table.equality_deletes()


def test_while_a_cycle_loses_every_race_its_conflicts_are_counted_and_the_lag_grows(table, tmp_path):
    file, clock = tmp_path / "eqdv.prom", Sleepless()
    table.delete(["id"], [1])

    def scraped():
        metrics.write()
        found = samples(file.read_text(), table.name)
        return found["eqdv_conflicts_total"], found["eqdv_lag_seconds"]

    def overtake():
        table.append([])
        clock.advance(3)
        return scraped()

    class Job(Simulation):
        def __call__(self, event):
            super().__call__(event)
            match event:
                case Polled(report) | Reported(report):
                    metrics.record(report, is_poll=isinstance(event, Polled))
                case CommitConflicted(name):
                    metrics.count_conflict(name)

    with closing(PrometheusMetrics(file=str(file), clock=clock)) as metrics:
        with before_swap(overtake, times=3) as seen:
            assert Job(table.warehouse, table.name).outcomes(5) == ["committed"]
        assert [conflicts for conflicts, _ in seen] == [0, 1, 2]
        assert all(lag >= least for (_, lag), least in zip(seen, (3, 6, 9), strict=True))
        assert scraped() == (3, 0)


def test_a_holder_of_history_is_named_until_a_later_look_finds_it_gone(tmp_path):
    metrics, idle = (
        PrometheusMetrics(file=str(tmp_path / "metrics")),
        {"table": "db.t", "outcome": Outcome.NOTHING_TO_DO},
    )

    def is_named_after(history_held):
        metrics.record(Report(**idle, history_held=history_held))
        metrics.write()
        return 'eqdv_snapshots_held{holder="a sink",table="db.t"} 30.0' in (tmp_path / "metrics").read_text()

    assert [is_named_after(held) for held in ({"a sink": 30}, None, {})] == [True, True, False]
