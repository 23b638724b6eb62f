import os
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from eqdv.pipeline.executors.local import BatchPipelines
from eqdv.pipeline.executors.processes import ProcessExecutor
from eqdv.tables.actions.convert import steps
from eqdv.tables.actions.convert.poll import check_backlog
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.events import ignore
from eqdv.transforms.scheduler.executor import Subject, WorkerLost
from eqdv.transforms.scheduler.options import RunOptions
from eqdv.transforms.scheduler.tasks import Poll
from support.engines.process import wait_until
from support.fleet import ROWS, free_port, hanging, running, samples, scrape, with_backlog
from support.oracle import local_path
from support.product import eqdv, eqdv_process
from support.publishing import source_of


def outcomes(reports):
    return [(report["table"], report["outcome"]) for report in reports]


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"executors.processes" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_hung(process):
    """The id of the worker that is opening a `hanging` file."""

    def hung():
        for pid in workers_of(process):
            for waiting_in in Path(f"/proc/{pid}/task").glob("*/wchan"):
                try:
                    if waiting_in.read_text() in ("wait_for_partner", "fifo_open", "pipe_wait"):
                        return pid
                except (FileNotFoundError, ProcessLookupError):
                    continue
        return None

    return wait_until(hung)


@pytest.mark.slow
def test_the_oldest_backlog_goes_first_and_a_failure_stops_no_other(warehouse, tmp_path):
    tables = {name: with_backlog(warehouse, f"cdc.{name}") for name in ("m", "broken", "z", "a")}
    opted_out = with_backlog(warehouse, "cdc.out", {"eqdv.enabled": "false"})
    named = with_backlog(warehouse, "cdc.named", {"eqdv.enabled": "false"})
    with_backlog(warehouse, "cdc.mistyped", {"eqdv.enabled": "maybe"})
    warehouse.create("cdc.clean", {"id": "long"})
    local_path(tables.pop("broken").equality_deletes()[0].path).unlink()
    file = tmp_path / "eqdv.prom"

    run = eqdv(warehouse, "convert", "cdc.*", "cdc.named", "cdc.gone", "web.*", "--json", "--metrics-file", file)

    assert outcomes(run.json_lines) == [
        ("web.*", "failed"),
        ("cdc.clean", "nothing-to-do"),
        ("cdc.mistyped", "failed"),
        ("cdc.gone", "failed"),
        ("cdc.m", "committed"),
        ("cdc.broken", "failed"),
        ("cdc.z", "committed"),
        ("cdc.a", "committed"),
        ("cdc.named", "committed"),
    ]
    codes = [report["error"]["code"] for report in run.json_lines if "error" in report]
    assert codes == ["table-not-found", "configuration", "table-not-found", "file-missing"]
    assert run.status == 1
    assert "eqdv: cdc.broken: " in run.stderr
    assert "1 left out" in run.stderr
    for table in (*tables.values(), named):
        assert (table.rows(), table.equality_deletes()) == (ROWS, [])
    assert opted_out.equality_deletes()
    broken = samples(file.read_text(), "cdc.broken")
    assert (broken["eqdv_failures_total"], broken["eqdv_backlog_files"], broken["eqdv_backlog_rows"]) == (1, 1, 1)
    assert samples(file.read_text(), "cdc.z")["eqdv_commits_total"] == 1
    assert not samples(file.read_text(), "cdc.out")


@pytest.mark.slow
def test_opted_in_tables_are_taken_and_no_work_imports_no_beam(warehouse):
    with_backlog(warehouse, "cdc.in", {"eqdv.enabled": "true", "eqdv.after-commits": "5"})
    with_backlog(warehouse, "cdc.silent")
    clean = warehouse.create("cdc.clean", {"id": "long"}, properties={"eqdv.enabled": "true"})
    clean.append([(1,)])
    env = os.environ | warehouse.env | {"PYTHONPROFILEIMPORTTIME": "1"}

    run = eqdv_process(warehouse, "convert", "*.*", "--opted-in", "--tag", "clean", "--json", env=env)

    assert (run.status, outcomes(run.json_lines)) == (0, [("cdc.clean", "committed"), ("cdc.in", "nothing-to-do")])
    assert source_of(clean.snapshot("clean")) == clean.snapshot().id
    assert run.stderr.count(" eqdv.tables.actions.convert.backlog\n") == 2, "the parent and one worker"
    assert "apache_beam" not in run.stderr


@pytest.mark.slow
def test_a_crash_stops_no_other_table_and_may_have_committed(warehouse):
    first, second = with_backlog(warehouse, "cdc.first"), with_backlog(warehouse, "cdc.second")
    with hanging(first.equality_deletes()[0].path), running(warehouse, "convert", "cdc.*", "--jobs", 2) as run:
        # The second table ends while the first is under way.
        run.next_report(table="cdc.second", outcome="committed")
        os.kill(wait_until_hung(run.process), signal.SIGKILL)
        error = run.next_report(table="cdc.first")["error"]
        assert run.wait() == 3
    assert error["code"] == "commit-unknown"
    assert "Killed" in error["message"]
    assert "may have committed" in error["message"]
    assert (first.rows(), second.rows(), second.equality_deletes()) == (ROWS, ROWS, [])


@pytest.mark.slow
def test_tables_that_hang_time_out_and_the_next_is_converted(warehouse):
    unread, stuck, last = (with_backlog(warehouse, f"cdc.{name}") for name in ("a", "b", "c"))
    with hanging(unread.metadata_location), hanging(stuck.equality_deletes()[0].path):
        run = eqdv(warehouse, "convert", "cdc.*", "--table-timeout", "12s", "--json")
    assert outcomes(run.json_lines) == [("cdc.a", "failed"), ("cdc.b", "failed"), ("cdc.c", "committed")]
    in_survey, in_conversion = (report["error"] for report in run.json_lines[:2])
    assert (in_survey["code"], in_conversion["code"], run.status) == ("timeout", "commit-unknown", 3)
    assert "Nothing was committed" in in_survey["message"]
    assert "--table-timeout of 12s. It may have committed" in in_conversion["message"]
    assert (last.rows(), last.equality_deletes()) == (ROWS, [])


@pytest.mark.slow
def test_a_timeout_bounds_one_table_too_and_no_worker_outlives_a_killed_run(warehouse):
    table = with_backlog(warehouse, "cdc.a")
    with hanging(table.metadata_location):
        run = eqdv(warehouse, "convert", "cdc.a", "--table-timeout", "100ms", "--json")
        assert (run.status, run.json["error"]["code"]) == (1, "timeout")
        with running(warehouse, "convert", "cdc.*") as killed:
            worker = wait_until_hung(killed.process)
        wait_until(lambda: not is_running(worker))


@pytest.mark.slow
def test_every_survives_failed_rounds_finds_new_tables_and_ends_on_sigterm(warehouse):
    port = free_port()
    with running(warehouse, "convert", "cdc.*", "--every", "300ms", "--metrics-port", port) as run:
        run.next_report(table="cdc.*", outcome="failed")
        first = with_backlog(warehouse, "cdc.first")
        run.next_report(table="cdc.first", outcome="committed")
        workers = workers_of(run.process)
        second = with_backlog(warehouse, "cdc.second")
        run.next_report(table="cdc.second", outcome="committed")
        assert workers_of(run.process) == workers
        assert samples(scrape(port), "cdc.first")["eqdv_commits_total"] == 1
        assert not samples(scrape(port), "cdc.*")

        first.set_properties({"eqdv.enabled": False})
        wait_until(lambda: not samples(scrape(port), "cdc.first"))
        run.process.terminate()
        assert run.wait() == 0
    assert not any(map(is_running, workers))
    for table in (first, second):
        assert (table.rows(), table.equality_deletes()) == (ROWS, [])


@pytest.mark.parametrize("thread", [min, max], ids=["main-thread", "another-thread"])
@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_the_table_under_way(warehouse, thread):
    table = with_backlog(warehouse, "cdc.a")
    words = ["convert", "cdc.*", "--every", "1m", "--metrics-port", free_port()]  # The server has a thread.
    with hanging(table.metadata_location), running(warehouse, *words) as run:
        worker = wait_until_hung(run.process)
        tasks = Path(f"/proc/{run.process.pid}/task").iterdir()
        receiver = thread(
            int(task.name) for task in tasks if "SigBlk:\t0000000000000000" in (task / "status").read_text()
        )
        # Two different signals, which the system cannot merge into one.
        os.kill(receiver, signal.SIGTERM)
        os.kill(receiver, signal.SIGINT)
        assert run.wait() == 130
        assert not is_running(worker)


def test_tables_side_by_side_share_the_memory(warehouse):
    table = with_backlog(warehouse, "cdc.a")
    table.delete(["id"], [(2,)])
    opened = TableRef(table.name, warehouse.name, warehouse.properties).open()

    def first_step(shares):
        found = check_backlog(opened, Settings(memory_limit=10_000 // shares))
        return len(steps.first_step(found.backlog, found.budget)[0])

    assert (first_step(1), first_step(100)) == (2, 1)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["cdc.*", "--every", "0"], "no time at all"),
        (["cdc.*", "--every", "5"], "has no unit"),
        (["cdc.*", "--jobs", "0"], "above zero"),
        (["cdc.*", "--through-snapshot", "1"], "one table"),
        (["cdc.a", "orders", "--every", "1m"], "no namespace"),
        (["cdc.a", "--metrics-port", "70000"], "not a port"),
        (["cdc.a", "--metrics-host", "127.0.0.1"], "Add --metrics-port"),
    ],
)
def test_a_wrong_command_line_is_a_usage_error(warehouse, words, problem):
    run = eqdv(warehouse, "convert", *words)
    assert run.status == 2
    assert problem in run.stderr


@pytest.mark.slow
def test_a_workers_heartbeats_show_its_progress_and_end_when_it_hangs(warehouse):
    table = with_backlog(warehouse, "cdc.a")
    subject = Subject(table.name, TableRef(table.name, warehouse.name, warehouse.properties), Settings())
    with (
        hanging(table.metadata()["snapshots"][-1]["manifest-list"]),
        closing(ProcessExecutor(BatchPipelines(RunOptions()), os.getpid)) as executor,
    ):
        execution = executor.submit(Poll(subject), ignore, threading.Event())
        # The first heartbeat says that the task has begun, and the second that it has read the metadata file.
        wait_until(lambda: (execution.progress() or 0) >= 2)
        wait_until(lambda: execution.progress() == (time.sleep(1) or execution.progress()))
        execution.kill()
        with pytest.raises(WorkerLost, match="Killed"):
            execution.future.result(60)
