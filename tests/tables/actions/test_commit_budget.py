"""A resident job converts and compacts less often as its snapshots add up, and keeps the tag and the mirror fresh."""

import pytest

from eqdv.tables.actions.commit_budget import COMPACTIONS, CONVERSIONS
from eqdv.tables.common.clock import Clock
from eqdv.tables.pacer import CommitHistory, PastCommit
from support.oracle.table import Table
from support.product import convert_and_compare
from support.simulation import Simulation


def played(budget, times):
    """The history of an action that runs after each of the writer's commits, if the budget allows."""
    history = CommitHistory([], [])
    for number, time in enumerate(times):
        history.by_others.append(PastCommit(2 * number, time, 1))
        if not budget.commits_to_wait_for(history, time + 1):
            history.by_eqdv.append(PastCommit(2 * number + 1, time + 1, 1, budget.action))
    return history


def test_the_first_fifty_conversions_are_made_at_once_and_later_ones_less_often():
    after = [commit.sequence_number // 2 + 1 for commit in played(CONVERSIONS, range(0, 36_000, 60)).by_eqdv]
    assert after[:60] == [*range(1, 51), 52, 56, 62, 70, 80, 92, 106, 122, 138, 154]
    assert (len(after), len(played(COMPACTIONS, range(0, 36_000, 60)).by_eqdv)) == (87, 31)


@pytest.mark.parametrize("outage", [0, 86_400])
def test_the_wait_ends_after_two_of_the_writers_usual_gaps(outage):
    history = played(CONVERSIONS, [60 * number + outage * (number > 195) for number in range(200)])
    last = history.by_others[-1].time
    assert [bool(CONVERSIONS.commits_to_wait_for(history, last + later)) for later in (119, 120)] == [True, False]


class AtLastCommit(Clock):
    """It stands still at the writer's last commit, so that the writer never seems to have stopped."""

    now_seconds = 0.0

    def time(self):
        return self.now_seconds


@pytest.fixture
def spent(table):
    """The table, with the snapshots of so many conversions and compactions that the next must wait for long."""
    java = table.java
    for action, count in (("convert", 51), ("compact", 17)):
        for _ in range(count):
            java.newFastAppend().set("eqdv.action", action).commit()
    return table


def writing(table, *, settings=None, **options):
    """A function that upserts one key, and returns the reports of the job's next turn."""
    wall = AtLastCommit()
    job = Simulation(table.warehouse, table.name, settings=settings, wall=wall, **options)

    def upsert(key, *, silent_seconds=0):
        table.upsert(["id"], [(key, "new")])
        wall.now_seconds = table.java.currentSnapshot().timestampMillis() / 1000 + silent_seconds
        return [report for report in job.run_for(5) if report.commits or report.error]

    return upsert


@pytest.mark.parametrize("options", [{}, pytest.param({"streaming": False, "every": 5}, marks=pytest.mark.slow)])
def test_the_tag_and_the_mirror_follow_each_commit_while_the_conversion_waits(spent, options):
    upsert = writing(spent, settings={"tag": "clean", "mirror": "db.m", "verify": True}, **options)
    mirror, waiting = Table(spent.warehouse, "db.m"), []
    for key in (1, 101, 1, 2):
        (report,) = upsert(key)
        assert (report.outcome, report.error, report.data_files_resolved_late) == ("committed", None, 0)
        assert spent.lineage("clean") == spent.lineage()
        assert mirror.rows() == spent.rows()
        assert (spent.equality_deletes("clean"), mirror.equality_deletes()) == ([], [])
        assert report.actions == (("convert", "publish") if report.is_deferred else ("convert",))
        waiting.append((len(spent.equality_deletes()), report.is_deferred))
    assert waiting == [(1, True), (2, True), (3, True), (0, None)]
    assert spent.rows() == [(key, "new" if key in (1, 2, 101) else f"v{key}") for key in range(200)]


def test_what_waits_for_the_budget_and_what_does_not(spent):
    upsert = writing(spent, settings={"compact": True})
    assert [upsert(key) for key in (1, 2, 3)] == [[], [], []]
    assert convert_and_compare(spent.warehouse, spent).commits == 1

    spent.set_properties({"eqdv.after-commits": 1})
    assert [report.actions for report in upsert(4)] == [("convert",)]
    spent.set_properties({"eqdv.after-commits": None})
    assert upsert(5) == []
    assert {report.actions for report in upsert(6, silent_seconds=9)} == {("convert",), ("compact",)}
    assert spent.equality_deletes() == []
