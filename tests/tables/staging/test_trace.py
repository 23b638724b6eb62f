"""Promotion goes on wherever there is proof that nothing is missing, and stops wherever there is none."""

import pytest

from support.erasing import delete_old_metadata, expire_with_pyiceberg
from support.foreign import edit_avro, edit_metadata, ids
from support.product import eqdv
from support.staging import (
    STAGING,
    assert_promotes_nothing,
    command,
    expire,
    follow,
    forget_target,
    new_table,
    obstacle,
    promote,
    promote_as_flink,
    stage,
    staged_table,
)

either = pytest.mark.parametrize("erased", [False, True], ids=["old metadata kept", "old metadata deleted"])


def initialised(warehouse, **options):
    table = new_table(warehouse, **options)
    command(table, "init")
    return table


def fast_forward(table, branch, to):
    table.java.manageSnapshots().fastForwardBranch(branch, to).commit()


def rolled_back(table):
    point = table.snapshot()
    table.append([(4, "b")], **STAGING)
    promote(table)
    table.rollback(point)
    return point.id


def target_fast_forwarded(table):
    staged = table.append([(4, "b")], **STAGING)
    fast_forward(table, "main", "staging")
    return staged.id


def staging_fast_forwarded(table):
    own = table.append([(4, "own")])
    fast_forward(table, "staging", "main")
    return own.id


def rolled_forward(table):
    rolled_back(table)
    (promotion,) = (s for s in table.snapshots() if s.summary.get("eqdv.action") == "promote")
    promote(table, after_commits=5)
    table.rollback(promotion)
    return table.snapshot("staging").id


def promoted_by_flink(table):
    stage(table, (1, "b"))
    promote(table)
    staged = table.append([(4, "b")], **STAGING)
    promote_as_flink(table, staged)
    return staged.id


@either
@pytest.mark.parametrize(
    "move", [rolled_back, target_fast_forwarded, staging_fast_forwarded, rolled_forward, promoted_by_flink]
)
def test_a_move_that_no_run_saw_loses_and_repeats_nothing(warehouse, move, erased):
    table = initialised(warehouse)
    held = move(table)
    table.append([(5, "own")])
    forget_target(table, keep_staged=10)
    if erased:
        delete_old_metadata(table)
        follow(table, obstacle(table, "staging-gap"), "staging skip", ID=held)
    promote(table)
    assert ids(table) == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("move", "trigger"), [(rolled_back, ["--after-commits", 5]), (target_fast_forwarded, [])])
def test_a_run_with_a_pattern_records_what_any_run_would(warehouse, move, trigger):
    table = initialised(warehouse)
    move(table)
    assert eqdv(warehouse, "convert", "db.*", "--staging-branch", "staging", *trigger).status == 0
    recorded = table.metadata()["properties"]["eqdv.promoted.staging.to.main"]
    assert f'"target-snapshot-id": {table.snapshot().id}' in recorded
    table.append([(5, "own")])
    forget_target(table, keep_staged=10)
    promote(table)
    assert ids(table) == [1, 2, 3, 4, 5]


@either
@pytest.mark.parametrize("version", [2, 3])
def test_a_staged_snapshot_that_pyiceberg_expired_is_a_gap(warehouse, version, erased):
    table = staged_table(warehouse, version=version)
    lost = table.append([(10, "b")], **STAGING)
    table.append([(11, "b")], **STAGING)
    expire_with_pyiceberg(table)
    if erased:
        delete_old_metadata(table)
    assert f"Snapshot {lost.id} of the branch staging expired" in obstacle(table, "staging-gap")


@either
@pytest.mark.parametrize("own_commits", [1, 3])
def test_promotion_goes_on_after_pyiceberg_has_expired_what_was_promoted(warehouse, own_commits, erased):
    table = initialised(warehouse, version=2)
    table.append([(4, "b")], **STAGING)
    promote(table)
    table.append([(5, "b")], **STAGING)
    for _ in range(own_commits):
        table.append([(6, "own")])
    expire_with_pyiceberg(table)
    if erased:
        delete_old_metadata(table)
    table.append([(7, "b")], **STAGING)
    assert promote(table).data_files_promoted == 2
    assert ids(table) == [1, 2, 3, 4, 5, *[6] * own_commits, 7]


@pytest.mark.parametrize("has_gap", [False, True])
def test_manifests_prove_a_parent_that_no_header_names(warehouse, has_gap):
    table = initialised(warehouse, version=2)
    for key in range(4, 5 + has_gap):
        table.append([(key, "b")], **STAGING)
    edit_avro(table.snapshot("staging").java.manifestListLocation())  # This drops the header.
    edit_metadata(table, lambda document: document["snapshots"][-1].pop("parent-snapshot-id"))
    expire_with_pyiceberg(table)
    delete_old_metadata(table)
    if has_gap:
        assert "Snapshot" in obstacle(table, "staging-gap")
    else:
        promote(table)
        assert ids(table) == [1, 2, 3, 4]


def test_expired_snapshots_that_changed_no_row_are_no_gap(warehouse):
    table = initialised(warehouse)
    stage(table, (1, "b"))
    promote(table)
    command(table, "trim")
    table.append([], **STAGING)
    stage(table, (2, "c"))
    expire(table, keep_staged=1)
    promote(table)
    assert table.rows() == [(1, "b"), (2, "c"), (3, "a")]
    assert eqdv(warehouse, "verify", table.name).status == 0


def test_history_is_traced_through_more_versions_than_one_log_names(warehouse):
    table = initialised(warehouse, properties={"write.metadata.previous-versions-max": 3})
    rolled_back(table)
    for _ in range(4):
        table.append([(5, "own")])
        forget_target(table, keep_staged=10)
    promote(table)
    assert ids(table) == [1, 2, 3, 4, 5, 5, 5, 5]


def test_a_run_after_a_compaction_renews_the_record_before_its_proof_is_gone(warehouse):
    table = initialised(warehouse)
    stage(table, (1, "b"))
    promote(table)
    table.compact()
    assert_promotes_nothing(table)
    table.append([])
    table.append([])
    expire(table, keep_staged=1)
    delete_old_metadata(table)
    stage(table, (2, "c"))
    promote(table)
    assert table.rows() == [(1, "b"), (2, "c"), (3, "a")]


@either
def test_a_branch_made_anew_behind_a_renewed_record_does_not_repeat_the_targets_commits(warehouse, erased):
    table = initialised(warehouse)
    table.append([(4, "own")])
    own = table.append([(5, "own")])
    table.compact()
    between = table.append([])
    table.append([])
    assert_promotes_nothing(table)
    table.java.manageSnapshots().replaceBranch("staging", own.id).commit()
    table.append([(6, "b")], **STAGING)
    if erased:
        table.java.expireSnapshots().expireSnapshotId(between.id).commit()
        delete_old_metadata(table)
        follow(table, obstacle(table, "staging-gap"), "staging skip", ID=own.id)
    promote(table)
    assert ids(table) == [1, 2, 3, 4, 5, 6]
