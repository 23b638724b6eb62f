"""`eqdv stream` for whoever is on call: its signs of life, its health check, and how it ends."""

import errno
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from unittest import mock

import pytest

from eqdv.pipeline import StreamSummary
from eqdv.pipeline.cli import liveness, output
from eqdv.pipeline.cli import stream as command
from eqdv.pipeline.metrics import HEALTH_PATH
from eqdv.tables.common.errors import Code, EqdvError
from support.fleet import ROWS, free_port, hanging, running, samples, scrape, with_backlog
from support.jvm import iceberg
from support.product import eqdv
from support.streams import eventually, held_up


def health(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}{HEALTH_PATH}", timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


@pytest.fixture
def in_process(warehouse, monkeypatch):
    """Runs the command on a thread for the length of a block. Yields the lines of its stderr so far."""
    stops, lines = [], []

    @contextmanager
    def without_signals(stop, has_begun):
        stops.append(stop)
        yield

    monkeypatch.setattr(command, "stopping_job_on_signal", without_signals)
    monkeypatch.setattr(output, "warn", lines.append)
    monkeypatch.setattr(liveness, "SHORTEST_WRITE_SECONDS", 0.02)

    @contextmanager
    def run(*words):
        with ThreadPoolExecutor(1) as pool:
            ended = pool.submit(eqdv, warehouse, "stream", *words, "--poll-interval", "20ms")
            try:
                yield lines
            finally:
                eventually(lambda: stops or ended.done())
                stops[0].set()
            assert ended.result().status == 0

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["db.t", "db.*"])
def test_the_health_check_fails_while_the_job_is_stuck_and_not_while_it_idles_or_fails(warehouse, in_process, name):
    table, port = with_backlog(warehouse, "db.t", {"eqdv.after-commits": 2}), free_port()

    def stays_healthy():
        eventually(lambda: health(port) == (200, "ok\n"))
        time.sleep(0.7)
        return health(port)[0] == 200

    with in_process(name, "--metrics-port", port, "--stuck-after", "0.5s"):
        eventually(stays_healthy)
        with held_up(table.equality_deletes()[0].path):
            table.set_properties({"eqdv.after-commits": None})
            eventually(lambda: health(port)[0] == 503)
            assert "got nowhere" in health(port)[1]
            assert "\neqdv_healthy 0.0\n" in scrape(port)
        eventually(lambda: not table.equality_deletes())
        table.set_properties({"eqdv.after-commits": "many"})
        eventually(lambda: samples(scrape(port), "db.t")["eqdv_failing"])
        eventually(stays_healthy)
    assert table.rows() == ROWS


def test_a_launcher_is_unhealthy_once_all_its_tables_have_lost_their_workers():
    lost, other = EqdvError(Code.RUNNER, "Silence."), EqdvError(Code.STORAGE, "Down.")
    cases = [((), {}), (("a", "b"), {"a": lost}), (("a",), {"a": other}), (("a",), {"a": lost}), ((), {"db.*": lost})]
    found = [
        command.why_workers_are_lost(StreamSummary(tables=tables, failures=failures)) for tables, failures in cases
    ]
    assert found == [None, None, None, "Silence.", "Silence."]


def test_an_idle_job_says_that_it_lives_and_keeps_its_metrics_file_fresh(warehouse, in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(liveness, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(liveness, "LINE_SECONDS", 0.1)
    file, tables = tmp_path / "metrics", [warehouse.create(f"db.{name}", {"id": "long"}) for name in "ab"]

    def beat():
        (line,) = [line for line in file.read_text().splitlines() if line.startswith("eqdv_heartbeat")]
        return float(line.split()[1])

    with in_process("db.*", "--metrics-file", file) as lines:
        eventually(lambda: lines.count("eqdv: Watching 2 tables, after 0 commits.") >= 2)
        now = time.time()
        eventually(lambda: beat() > now)
        assert samples(file.read_text(), "db.b")["eqdv_failing"] == 0
        warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse(tables[1].name), False)
        eventually(lambda: "eqdv: db.b: Forgotten, since it is gone, replaced or left out." in lines)
        eventually(lambda: not samples(file.read_text(), "db.b"))
    assert lines[-1] == "eqdv: Stopped with 1 table, after 0 commits."


def test_the_heartbeat_outlives_a_log_that_cannot_be_written(monkeypatch):
    monkeypatch.setattr(liveness, "SHORTEST_WRITE_SECONDS", 0.01)
    monkeypatch.setattr(liveness, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(output, "warn", warn := mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with liveness.Liveness(600).showing(lambda: "Alive.", write := mock.Mock(), 0):
        eventually(lambda: warn.called and write.call_count > 3)


_SLOW_TO_JUDGE_ITS_HEALTH = """
import sys, time
from eqdv.pipeline.cli import liveness, main
liveness.SHORTEST_WRITE_SECONDS = 0
liveness.Liveness.why_stuck = lambda _: time.sleep(0.05)
main.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_poll_and_a_heartbeat_that_both_write_the_metrics_file_do_not_block_each_other(warehouse, tmp_path):
    table = with_backlog(warehouse, "db.t")
    words = ["stream", "db.t", "--poll-interval", "10ms", "--metrics-file", tmp_path / "metrics"]
    with subprocess.Popen(
        [sys.executable, "-c", _SLOW_TO_JUDGE_ITS_HEALTH, *words], env=os.environ | warehouse.env
    ) as job:
        try:
            for _ in range(10):
                table.upsert(["id"], [(1, "new")])
                eventually(lambda: not table.equality_deletes())
        finally:
            job.kill()
    assert table.rows() == ROWS


def test_max_failures_ends_a_stream_of_many_with_the_errors_status(warehouse, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with_backlog(warehouse, "db.a", {"eqdv.after-commits": "many"})
    run = eqdv(warehouse, "stream", "db.*", "--poll-interval", "10ms", "--max-failures", 2, "--json")
    assert (run.status, [line["table"] for line in run.json_lines]) == (1, ["db.a"] * 2)
    times = [line["time"] for line in run.json_lines] + [line.split()[0] for line in run.stderr.splitlines()]
    assert all(abs(datetime.fromisoformat(moment).timestamp() - time.time()) < 600 for moment in times)
    assert run.stderr.split(" ", 1)[1].startswith("eqdv: db.a: ")
    assert run.stderr.endswith("Failing: db.a (configuration).\n")


@pytest.mark.slow
def test_sigterm_ends_a_stream_of_many_whose_storage_hangs_and_names_the_failure(warehouse):
    good, hung = with_backlog(warehouse, "db.good"), with_backlog(warehouse, "db.hung")
    words = ["stream", "db.*", "--poll-interval", "50ms", "--stuck-after", "3s"]
    with hanging(hung.data_files()[0].path), running(warehouse, *words) as run:
        eventually(
            lambda: (
                {("db.good", "committed"), ("db.hung", "failed")} <= {(r["table"], r["outcome"]) for r in run.reports}
            )
        )
        run.process.terminate()
        assert run.wait() == 0
        assert "Failing: db.hung (timeout)." in run.process.stderr.read()
    assert [(table.rows(), len(table.equality_deletes())) for table in (good, hung)] == [(ROWS, 0), (ROWS, 1)]


@pytest.mark.slow
def test_convert_every_is_healthy_between_rounds_and_not_while_its_worker_hangs(warehouse):
    table, port = with_backlog(warehouse, "db.t", {"eqdv.after-commits": 2}), free_port()
    with running(warehouse, "convert", "db.*", "--every", "4s", "--stuck-after", "1s", "--metrics-port", port) as run:
        run.next_report(outcome="nothing-to-do")
        time.sleep(1.5)
        assert health(port) == (200, "ok\n")
        with hanging(table.equality_deletes()[0].path):
            table.set_properties({"eqdv.after-commits": None})
            eventually(lambda: [time.sleep(1) or health(port)[0] for _ in range(2)] == [503, 503])
