"""A stream's scheduling of many tables, on a simulated clock."""

from collections import Counter
from unittest import mock

from eqdv.tables.catalogs.sql import SqlTable
from eqdv.tables.files.storage import Storage
from eqdv.transforms.scheduler.discovery import ListTables
from eqdv.transforms.scheduler.tasks import Convert, Poll
from support.fleet import ROWS, with_backlog
from support.jvm import iceberg
from support.simulation import HOUR, Simulation


def failures(reports):
    return [(report.table, report.error.code) for report in reports if report.error]


def test_an_idle_table_is_polled_less_often_than_one_that_waits_for_a_trigger(warehouse):
    warehouse.create("db.idle", {"id": "long"})
    with_backlog(warehouse, "db.waiting", {"eqdv.after-commits": 99})
    job = Simulation(warehouse, "db.*", poll_interval=5)
    job.run_for(600)
    before = job.polls.copy()
    job.run_for(600)
    assert job.polls - before == {"db.waiting": 120, "db.idle": 10}


def test_a_table_that_is_named_alone_is_polled_at_every_interval_and_gets_all_the_memory(warehouse):
    with_backlog(warehouse, "db.t")
    job = Simulation(warehouse, "db.t", poll_interval=5, settings={"memory_limit": 1 << 30})
    job.run_for(600)
    assert (job.polls["db.t"], [settings.memory_limit for _, settings in job.runner.cycles]) == (121, [1 << 30])


def test_the_pipelines_of_idle_tables_are_evicted_to_fit_the_memory_limit(warehouse):
    for name in "abcd":
        with_backlog(warehouse, f"db.{name}")
    # Idle tables get an eighth of the limit, which here is room for two pipelines.
    job = Simulation(warehouse, "db.*", settings={"memory_limit": 56 << 20})
    assert job.outcomes(60) == ["committed"] * 4
    assert (len(job.runner.stages), len(job.runner.forgotten)) == (2, 2)


def test_an_idle_table_costs_one_catalog_request_a_poll_and_none_to_storage(warehouse):
    for name in "ab":
        with_backlog(warehouse, f"db.{name}")
    requests, read_pointer = Counter(), SqlTable.read_pointer

    def counted(table):
        requests[f"db.{table.identifier[-1]}"] += 1
        return read_pointer(table)

    job = Simulation(warehouse, "db.*", settings={"compact": True, "expire": True, "tag": "clean"})
    job.run_for(30)
    before = job.polls.copy()
    with mock.patch.object(SqlTable, "read_pointer", counted), mock.patch.object(Storage, "read") as read:
        assert job.run_for(60) == []
    assert (requests, read.call_count) == (job.polls - before, 0)
    assert requests["db.a"] >= 5


def test_the_stream_stalls_only_when_every_table_is_stuck_and_a_stop_leaves_them_behind(warehouse):
    first, _ = with_backlog(warehouse, "db.a"), with_backlog(warehouse, "db.b")
    with_backlog(warehouse, "db.left_out", {"eqdv.enabled": "false"})
    job = Simulation(warehouse, "db.*")
    job.executor.holds = lambda task: task.subject.name == "db.b"
    assert (failures(job.run_for(700)), job.stalled_seconds) == ([("db.b", "timeout")], 0)
    job.executor.holds = lambda task: isinstance(task, Convert)
    first.upsert(["id"], [(2, "b")])
    assert failures(job.run_for(700)) == [("db.a", "timeout")]
    assert job.stalled_seconds > 600
    job.stop.set()
    assert not job.scheduler.run()


def test_a_listing_that_hangs_fails_and_is_made_again(warehouse):
    table, job = with_backlog(warehouse, "db.t"), Simulation(warehouse, "db.*")
    job.executor.holds = lambda task: isinstance(task, ListTables) and not job.executor.held
    assert failures(job.run_for(700)) == [("db.*", "timeout")]
    assert (table.rows(), table.equality_deletes(), job.drops) == (ROWS, [], ["db.*"])


def test_polls_that_hang_give_up_their_turns(warehouse):
    for number in range(9):
        warehouse.create(f"db.t{number}", {"id": "long"})
    job = Simulation(warehouse, "db.*")
    job.executor.holds = lambda task: isinstance(task, Poll) and task.subject.name != "db.t8"
    job.run_for(0)
    assert (len(job.executor.held), job.polls) == (8, {})
    job.run_for(2)
    assert job.polls == {"db.t8": 1}


def test_large_tables_take_turns_with_a_share_of_the_memory_and_small_ones_do_not_wait(warehouse):
    # With this limit, a cycle of more than 512 rows is large.
    limit, large = 1 << 20, [with_backlog(warehouse, f"db.large{number}") for number in range(3)]
    small = with_backlog(warehouse, "db.small")
    for table in large:
        table.append([(key, "") for key in range(10, 600)])
    job = Simulation(warehouse, "db.*", settings={"memory_limit": limit}, stuck_after=HOUR)
    job.executor.holds = lambda task: isinstance(task, Convert) and "large" in task.subject.name
    job.run_for(60)
    small.upsert(["id"], [(2, "b")])
    job.run_for(60)
    assert (len(job.of("db.small")), len(job.executor.held)) == (2, 2)
    job.executor.release()
    job.run_for(0)
    assert [len(job.of(table.name)) for table in large] == [1, 1, 1]
    assert {settings.memory_limit for _, settings in job.runner.cycles} == {limit // 4}


def test_a_table_that_is_replaced_starts_afresh(warehouse):
    with_backlog(warehouse, "db.t")
    job = Simulation(warehouse, "db.*")
    assert job.outcomes(0) == ["committed"]
    warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse("db.t"), False)
    table = with_backlog(warehouse, "db.t")
    assert (job.outcomes(60), job.drops, job.runner.forgotten) == (["committed"], ["db.t"], ["db.t"])
    assert (table.rows(), table.equality_deletes()) == (ROWS, [])
