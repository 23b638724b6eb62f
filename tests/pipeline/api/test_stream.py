"""`eqdv.pipeline.stream`, as a caller holds it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eqdv.pipeline import EqdvError, StreamSummary, stream
from support.fleet import ROWS, with_backlog


def test_it_takes_a_pyiceberg_table_and_a_report_can_stop_it(warehouse):
    table = with_backlog(warehouse, "db.t", {"eqdv.after-commits": 2})
    with stream(table.pyiceberg(), poll_interval="10ms", on_report=lambda _: running.stop()) as running:
        assert (running.wait("50ms").commits, running.is_running) == (0, True)
        table.upsert(["id"], [(2, "b")])
        assert running.wait(120) == StreamSummary(tables=("db.t",), commits=1, rows_deleted=2)
        assert not running.is_running
    assert (table.rows(), table.equality_deletes()) == (ROWS, [])


def test_its_summary_does_not_wait_for_the_callback(warehouse):
    table, called, asked = with_backlog(warehouse, "db.t"), threading.Event(), threading.Event()

    def on_report(_):
        called.set()
        asked.wait()

    with stream(table.pyiceberg(), on_report=on_report) as running, ThreadPoolExecutor(1) as pool:
        try:
            assert called.wait(120)
            assert pool.submit(running.summary).result(20).commits == 1
        finally:
            asked.set()


@pytest.mark.parametrize("name", ["db.t", "db.*"])
def test_what_the_callback_raises_ends_the_stream_and_reaches_the_caller(warehouse, name):
    table = with_backlog(warehouse, "db.t")
    running = stream(name, catalog=warehouse.pyiceberg(), on_report=lambda report: 1 / report.conflicts)
    with pytest.raises(ZeroDivisionError):
        running.wait(120)
    assert (table.rows(), table.equality_deletes()) == (ROWS, [])


def test_a_stream_whose_thread_is_ended_does_not_pass_for_stopped(warehouse, monkeypatch):
    monkeypatch.setattr("eqdv.transforms.scheduler.loop.Scheduler.run", lambda *_: sys.exit())
    running = stream(with_backlog(warehouse, "db.t").pyiceberg())
    with pytest.raises(EqdvError, match="job failed"):
        running.wait(120)


@pytest.mark.parametrize(
    ("tables", "arguments", "code", "words"),
    [
        ([], {}, "usage", "no table"),
        ("db.*", {"on_report": []}, "usage", "on_report"),
        ("db.*", {"poll_interval": "soon"}, "usage", "poll_interval"),
        ("db.*", {"stuck_after": 0}, "usage", "stuck_after"),
        ("db.*", {"compcat": True}, "usage", "compact"),
        ("db.*", {"mirror": "db.m"}, "usage", "a template with"),
        ("db.*", {"through_snapshot": 1}, "usage", "through_snapshot"),
        ("db.*", {"beam_options": ["--direct_num_workers=2"]}, "usage", "one worker"),
        (
            "db.*",
            {"beam_options": "--runner=PortableRunner --job_endpoint=127.0.0.1:1 --environment_config=image"},
            "usage",
            "--temp_location",
        ),
        ("db.*", {"catalog": "typo", "catalog_properties": {}}, "configuration", "typo"),
        ("db.typo", {}, "table-not-found", "db.typo"),
    ],
)
def test_a_mistake_is_raised_at_once(warehouse, tables, arguments, code, words):
    warehouse.create("db.t", {"id": "long"})
    with pytest.raises(EqdvError, match=words) as raised:
        stream(tables, **{"catalog": warehouse.name, "catalog_properties": warehouse.properties} | arguments)
    assert raised.value.code == code


_PROGRAM = """
from eqdv.pipeline import Stream, stream
with stream("db.*", poll_interval=0.05) as running:
    while not ((summary := running.wait(0.05)).commits and summary.failures):
        pass
stream("db.*")
"""


@pytest.mark.slow
def test_it_prints_nothing_and_lets_its_program_end(warehouse):
    with_backlog(warehouse, "db.good")
    broken = with_backlog(warehouse, "db.broken")
    broken.java.io().deleteFile(broken.data_files()[0].path)
    command = [sys.executable, "-c", _PROGRAM]
    done = subprocess.run(command, env=os.environ | warehouse.env, capture_output=True, timeout=180, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
