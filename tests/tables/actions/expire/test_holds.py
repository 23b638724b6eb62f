"""What expiry keeps for promotion, and for streaming writers."""

from unittest import mock

import pytest

from eqdv.tables.actions.cleanup_guard import GUARD_TAG
from eqdv.tables.actions.expire.plan import is_expiry_due
from eqdv.tables.actions.expire.policy import ExpirySettings
from eqdv.tables.common.errors import EqdvError
from support.erasing import delete_old_metadata
from support.expiry import assert_tidy, expire, in_days, opened, upsert_a_key_twice, upsert_as_flink
from support.jvm import java
from support.oracle import iceberg, local_path
from support.product import convert, eqdv
from support.staging import (
    command,
    flink_checkpoint,
    follow,
    kafka_offsets,
    new_table,
    obstacle,
    promote,
    promote_as_flink,
    stage,
    staged_table,
)

OFFSETS = "kafka.connect.offsets.control.group"


def flink(job, checkpoint):
    return {"flink.job-id": job, "flink.operator-id": "op", "flink.max-committed-checkpoint-id": checkpoint}


def forget(table, **options):
    """Leaves nothing but what expiry chose to keep or record."""
    table.compact()
    table.append([])
    expired = expire(table, days_later=30, **options)
    delete_old_metadata(table)
    return expired


def test_waiting_snapshots_stay_and_promoted_files_go(warehouse):
    table = new_table(warehouse, properties={"history.expire.max-ref-age-ms": 1})
    command(table, "init")
    promoted = stage(table, (1, "b"))
    old_files = {local_path(entry.path) for entry in (*table.data_files(promoted), *table.delete_files(promoted))}
    promote(table)
    waiting = [stage(table, (2, "c")), stage(table, (4, "c"))]

    expired = forget(table)

    assert expired.staged_files_trimmed == 3
    assert expired.held == {"the promotion of staging to main": 2}
    assert {s.id for s in waiting} <= {s.id for s in table.snapshots()}
    promote(table)
    assert table.rows() == [(1, "b"), (2, "c"), (3, "a"), (4, "c")]
    forget(table)
    assert not old_files & warehouse.files()
    assert_tidy(table)
    stage(table, (3, "d"))
    promote(table)
    assert table.rows() == [(1, "b"), (2, "c"), (3, "d"), (4, "c")]


@pytest.mark.parametrize("unseen", ["fast-forward", "rollback", "flink"])
@pytest.mark.slow
def test_progress_that_no_run_has_seen_is_recorded(warehouse, unseen):
    table = new_table(warehouse)
    start = table.snapshot()
    command(table, "init")
    staged = table.append([(4, "a")], branch="staging")
    if unseen == "fast-forward":
        table.rollback(staged)
    elif unseen == "flink":
        promote_as_flink(table, staged)
    else:
        promote(table)
        table.rollback(start)
    table.append([(5, "a")], branch="staging")
    forget(table)
    forget(table)

    promote(table)
    assert [row[0] for row in table.rows()] == [1, 2, 3, 4, 5]


def test_after_an_expiry_the_target_can_be_fast_forwarded_to_the_staging_branch(warehouse):
    table = new_table(warehouse)
    command(table, "init")
    table.append([(4, "b")], branch="staging")
    expire(table, older_than=None)
    table.java.manageSnapshots().fastForwardBranch("main", "staging").commit()
    assert table.rows() == [(1, "a"), (2, "a"), (3, "a"), (4, "b")]


def test_a_tag_guards_promoted_files_until_the_staged_snapshots_have_expired(warehouse):
    """With a second ref, Java before 1.10 deletes only unreachable files. `tests/engines` runs that version."""
    table = staged_table(warehouse, properties={"history.expire.max-ref-age-ms": 1})
    stage(table, (1, "b"))
    promote(table)
    table.java.manageSnapshots().removeBranch("staging").commit()
    expire(table, older_than=None)
    assert table.metadata()["refs"].keys() == {"main", GUARD_TAG}
    assert not table.data_files(GUARD_TAG)
    assert table.snapshot(GUARD_TAG).java.timestampMillis() < table.snapshot().java.timestampMillis()

    expire(table)
    assert expire(table).refs_removed == [GUARD_TAG]
    assert (table.rows(), len(table.snapshots())) == ([(1, "b"), (2, "a"), (3, "a")], 1)
    assert_tidy(table)


def test_the_record_is_renewed_with_nothing_to_trim(warehouse):
    table = new_table(warehouse, rows=())
    command(table, "init")
    table.append([(1, "a")])
    stage(table, (2, "a"))
    assert forget(table).staged_files_trimmed == 0
    promote(table)
    assert table.rows() == [(1, "a"), (2, "a")]


@pytest.mark.parametrize("how", ["by its name", "by a property", "by an argument"])
@pytest.mark.slow
def test_a_branch_that_was_never_promoted_is_guarded(warehouse, how):
    name = "staging" if how == "by its name" else "ingest"
    table = new_table(warehouse, properties={"eqdv.staging-branch": name} if how == "by a property" else {})
    table.create_branch(name)
    for key in (1, 4):
        table.upsert(["id"], [(key, "b")], branch=name)
    staged_rows = table.rows(name)

    for _ in range(2):
        forget(table, staging_branch=name if how == "by an argument" else None)

    assert table.rows(name) == staged_rows
    convert(warehouse, table, staging_branch=name)
    assert table.rows() == staged_rows


def test_a_mistyped_staging_branch_stops_it(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "a")])
    with pytest.raises(EqdvError, match="Did you mean staging"):
        expire(table, staging_branch="stagign")
    assert len(table.snapshots()) == 2


def test_behind_an_obstacle_the_remedy_stays_possible(warehouse):
    table = new_table(warehouse)
    command(table, "init")
    start = table.snapshot()
    stage(table, (1, "b"))
    promote(table)
    waiting = stage(table, (2, "b"))
    table.rollback(start, "staging")
    stage(table, (9, "mistake"))
    obstacle(table, "staging-rewound")

    (reason,) = forget(table).held

    assert "has stopped" in reason
    table.rollback(waiting, "staging")
    promote(table)
    assert table.rows() == [(1, "b"), (2, "b"), (3, "a")]


@pytest.mark.slow
def test_a_job_does_not_expire_again_and_again_what_is_held(warehouse):
    table = new_table(warehouse, properties={"eqdv.expire-after-snapshots": 1})
    command(table, "init")
    for key in range(3):
        stage(table, (key, "b"))
    forget(table)
    ours = opened(table)
    assert not is_expiry_due(ours, ours.load(), ExpirySettings(older_than=0), in_days(30))


def test_each_sink_finds_its_last_commit_until_it_is_long_gone(warehouse):
    table = new_table(warehouse)
    table.append([(4, "a")], summary=flink("one", 1))
    table.append([(5, "a")], summary=flink("one", 2))
    table.append([(6, "a")], summary={OFFSETS: '{"0": 7}'})
    table.append([(7, "a")], summary=flink("two", 9))
    table.create_branch("other")
    table.append([(8, "a")], summary=flink("one", 3), branch="other")
    table.compact()

    assert expire(table, days_later=6).snapshots_expired == 2
    assert [flink_checkpoint(table, "main", job, "op") for job in ("one", "two")] == [2, 9]
    assert [flink_checkpoint(table, "other", job, "op") for job in ("one", "two")] == [3, 9]
    assert kafka_offsets(table, "main", OFFSETS) == {"0": 7}

    table.set_properties({"eqdv.expire-writer-timeout": "30d"})
    assert expire(table, days_later=8).snapshots_expired == 0
    table.set_properties({"eqdv.expire-writer-timeout": None})
    assert expire(table, days_later=8).snapshots_kept == 2
    assert_tidy(table)


def test_beside_flinks_sink_on_version_3_the_history_stays_and_eqdv_says_so(warehouse):
    table = new_table(warehouse, version=3)
    upsert_as_flink(table)
    upsert_as_flink(table)

    report = expire(table, days_later=6, older_than=None)

    (alert,) = report.warnings
    assert (report.snapshots_expired, "the Flink job job" in alert, "timeout" in alert) == (0, True, False)
    upsert_as_flink(table)
    table.set_properties({"eqdv.expire-older-than": "0s"})
    status = eqdv(warehouse, "status", table.name, "--json").json
    assert (status["outcome"], status["warnings"]) == ("growing", [alert])
    # Once the job is long gone, history expires, and a reader that asks for it gets Java's error.
    first = table.snapshots()[0].java.timestampMillis()
    assert expire(table, days_later=8).snapshots_kept == 1
    with pytest.raises(java("java.lang.IllegalStateException"), match="Cannot find snapshot older than"):
        iceberg("util.SnapshotUtil").oldestAncestorAfter(table.java, first)


def test_the_history_stays_for_a_sink_that_leaves_no_mark_once_it_has_written_a_vector(warehouse):
    table = new_table(warehouse, version=3)
    upsert_a_key_twice(table)
    table.upsert(["id"], [(1, "b")])

    report = expire(table, days_later=6, older_than=None)

    (alert,) = report.warnings
    assert (report.snapshots_expired, "the upsert sink" in alert) == (0, True)
    upsert_a_key_twice(table)
    assert expire(table, days_later=8).snapshots_kept == 1


def test_with_parents_erased_flinks_sink_can_commit_a_vector_and_after_javas_expiry_not(warehouse):
    table = new_table(warehouse, version=3)
    upsert_as_flink(table)
    upsert_as_flink(table)
    follow(table, expire(table).warnings[0], "config")
    table.expire()
    with pytest.raises(iceberg("exceptions.ValidationException"), match="Cannot determine history"):
        upsert_as_flink(table)
    table.upsert(["id"], [(1, "b")], summary={"flink.job-id": "job", "flink.max-committed-checkpoint-id": 3})
    files = warehouse.files()

    def commit_meanwhile(_):
        assert files <= warehouse.files(), "the sink may still be reading them"
        upsert_as_flink(table)

    with mock.patch("time.sleep", side_effect=commit_meanwhile) as sleep:
        assert expire(table).manifest_lists_deleted
    assert sleep.call_count == 1
