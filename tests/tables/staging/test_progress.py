"""Where a promotion starts, after expiry, rollback, a new branch, or Flink's converter."""

import pytest

from support.foreign import edit_metadata
from support.product import convert
from support.staging import (
    KEY,
    MARKER,
    STAGING,
    assert_promotes_nothing,
    command,
    expire,
    forget_target,
    new_table,
    promote,
    promote_as_flink,
    stage,
    staged_table,
)


def remake_branch(table):
    table.java.manageSnapshots().removeBranch("staging").commit()
    table.create_branch("staging")


def test_progress_outlives_the_snapshots_of_both_branches(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "b")], **STAGING)
    promote(table)
    stage(table, (1, "c"))
    forget_target(table, keep_staged=1)
    promote(table)
    assert table.rows() == table.rows("staging")


@pytest.mark.parametrize("earlier", ["none", "reachable", "expired"])
def test_what_a_rollback_of_the_target_undid_is_promoted_again(warehouse, earlier):
    table = staged_table(warehouse)
    if earlier != "none":
        table.append([(4, "b")], **STAGING)
        promote(table)
    if earlier == "expired":
        forget_target(table, keep_staged=10)
    point = table.snapshot()
    for key in (5, 6):
        table.append([(key, "c")], **STAGING)
        promote(table)
    table.rollback(point)
    table.append([])
    assert promote(table).data_files_promoted == 2
    assert table.rows() == table.rows("staging")


@pytest.mark.parametrize("expired", [False, True])
def test_a_branch_made_anew_starts_where_it_left_the_target(warehouse, expired):
    table = staged_table(warehouse)
    stage(table, (1, "b"))
    promote(table)
    remake_branch(table)
    if expired:
        forget_target(table, keep_staged=10)
    stage(table, (2, "c"))
    assert promote(table).data_files_promoted == 1
    assert table.rows() == table.rows("staging")


def test_a_target_that_was_moved_to_the_staging_head_has_nothing_to_promote(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "b")], **STAGING)
    promote(table)
    table.append([(5, "b")], **STAGING)
    table.rollback("staging")
    assert_promotes_nothing(table)


def test_a_fast_forward_of_the_target_is_remembered_after_its_history_has_expired(warehouse):
    table = new_table(warehouse)
    command(table, "init")
    table.append([(4, "b")], **STAGING)
    table.java.manageSnapshots().fastForwardBranch("main", "staging").commit()
    promote(table)
    table.append([])
    settled = table.metadata_location
    assert (promote(table).outcome, table.metadata_location) == ("nothing-to-do", settled)
    forget_target(table, keep_staged=10)
    assert_promotes_nothing(table)
    assert table.rows() == table.rows("staging")


@pytest.mark.parametrize(
    "look", [lambda table: promote(table, after_commits=5), lambda table: command(table, "trim")], ids=["wait", "trim"]
)
def test_a_rollback_is_remembered_by_a_run_that_promotes_nothing(warehouse, look):
    table = new_table(warehouse)
    command(table, "init")
    point = table.snapshot()
    table.append([(4, "b")], **STAGING)
    promote(table)
    table.rollback(point)
    look(table)
    table.append([(5, "own")])
    forget_target(table, keep_staged=10)
    promote(table)
    assert [key for key, _ in table.rows()] == [1, 2, 3, 4, 5]


def test_a_rollback_past_a_fast_forward_and_a_promotion_is_undone_in_full(warehouse):
    table = new_table(warehouse)
    table.append([])
    command(table, "init")
    expire(table, keep_staged=1)
    point = table.snapshot()
    table.append([(4, "b")], **STAGING)
    table.java.manageSnapshots().fastForwardBranch("main", "staging").commit()
    table.append([(5, "b")], **STAGING)
    promote(table)
    table.rollback(point)
    assert promote(table).data_files_promoted == 2
    assert table.rows() == table.rows("staging")


def test_two_staging_branches_keep_their_own_progress(warehouse):
    table = staged_table(warehouse)
    table.create_branch("other")
    for key in (4, 6):
        table.append([(key, "staging")], **STAGING)
        table.append([(key + 1, "other")], branch="other")
        promote(table)
        convert(warehouse, table, staging_branch="other")
    assert [key for key, _ in table.rows()] == [1, 2, 3, 4, 5, 6, 7]


def test_flinks_progress_is_honoured_and_outlives_its_snapshot(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "b")], **STAGING)
    promote(table)
    promote_as_flink(table, table.append([(5, "b")], **STAGING))
    assert_promotes_nothing(table)
    forget_target(table, keep_staged=10)
    table.append([(6, "b")], **STAGING)
    promote(table)
    assert table.rows() == table.rows("staging")


def test_flinks_marker_for_a_conversion_in_place_is_not_progress(warehouse):
    table = new_table(warehouse)
    deleted = table.delete(KEY, [9])
    table.append([])
    table.create_branch("staging")
    (delete,) = table.equality_deletes()
    table.java.newRowDelta().removeDeletes(delete.java).set(MARKER, str(deleted.id)).commit()
    stage(table, (1, "b"))
    expire(table, keep_staged=1)
    promote(table)
    assert table.rows() == table.rows("staging")


def test_an_empty_staged_snapshot_is_passed_only_when_it_could_soon_expire(warehouse):
    table = staged_table(warehouse)
    empty = table.append([], **STAGING)
    assert_promotes_nothing(table)
    table.java.manageSnapshots().setMaxSnapshotAgeMs("staging", 1).commit()
    promote(table)
    assert table.snapshot().summary[MARKER] == str(empty.id)


@pytest.mark.parametrize(
    ("made_by", "target"), [("init", "main"), ("java", "main"), pytest.param("init", "serving", marks=pytest.mark.slow)]
)
def test_what_a_rollback_past_the_fork_undid_stays_gone(warehouse, made_by, target):
    table = new_table(warehouse)
    table.create_branch("serving")
    point = table.snapshot()
    table.append([(4, "bad")], branch=target)
    if made_by == "init":
        command(table, "init", "--target-branch", target)
    else:
        table.create_branch("staging")
    stage(table, (1, "b"))
    for _ in range(2):
        table.rollback(point, target)
        promote(table, target_branch=target)
        assert table.rows(target) == [(1, "b"), (2, "a"), (3, "a")]
        # Only eqdv's record shows the fork once expiry has cut the snapshot log.
        edit_metadata(table, lambda document: document.update({"snapshot-log": []}))
    command(table, "trim", "--target-branch", target)
    assert table.rows("staging") == table.rows(target)
