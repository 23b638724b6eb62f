from unittest import mock

import pytest

from eqdv.tables.actions.convert.converter import Converter
from eqdv.tables.catalogs.metastore import MetastoreTable
from support.product import convert
from support.staging import (
    KEY,
    MARKER,
    STAGING,
    appended_since,
    assert_promotes_nothing,
    before_the_swap,
    between_plan_and_commit,
    history,
    new_table,
    promote,
    stage,
    staged_table,
)

both_versions = pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])


@both_versions
def test_the_whole_backlog_lands_in_one_commit_with_each_keys_last_row(warehouse, version):
    table = staged_table(warehouse, version=version)
    base = table.snapshot()
    stage(table, (1, "b"), (4, "b"))
    table.delete(KEY, [2, 4], **STAGING)
    stage(table, (1, "c"), (2, "c"))
    # A key written twice in one checkpoint: Flink deletes the first row by position.
    change = table.change("staging")
    change.delete(KEY, [3])
    change.delete_positions({change.add([(3, "d"), (3, "e")])[0]: [0]})
    last = change.commit()

    report = promote(table, verify=True)

    assert table.rows() == table.rows("staging") == [(1, "c"), (2, "c"), (3, "e")]
    head = table.snapshot()
    assert (head.parent, head.operation, head.summary[MARKER]) == (base.id, "overwrite", str(last.id))
    assert {delete.format for delete in table.position_deletes()} == {"puffin" if version == 3 else "parquet"}
    assert (report.commits, report.data_files_promoted, report.rows_deleted) == (1, 3, 6)
    assert table.snapshot("staging") == last
    assert_promotes_nothing(table)


def test_old_rows_keep_their_lineage_and_promoted_rows_get_their_own(warehouse):
    table = staged_table(warehouse)
    before = table.lineage()
    stage(table, (1, "b"), (4, "b"))
    stage(table, (5, "b"))
    promote(table)
    number = table.snapshot().sequence_number
    table.append([(6, "c")])

    rows = table.lineage()
    assert rows[1:3] == before[1:]
    assert [row[3] for row in rows if row[1] == "b"] == [number] * 3
    row_ids = [row[2] for row in rows] + [before[0][2]]
    assert None not in row_ids
    assert len(set(row_ids)) == len(row_ids)


@both_versions
def test_commits_of_inserts_alone_or_positions_alone_are_promoted(warehouse, version):
    table = staged_table(warehouse, version=version)
    (first,) = table.data_files()
    table.append([(4, "b")], **STAGING)
    promote(table)
    assert (table.rows(), table.snapshot().operation) == (table.rows("staging"), "append")

    # The target's vector and the staged one each know of a row that the other does not.
    table.delete(KEY, [1], **STAGING)
    promote(table)
    table.delete_positions({first: [1]}, **STAGING)
    promote(table)
    assert (table.rows(), table.snapshot().operation) == ([(3, "a"), (4, "b")], "delete")


def test_a_branch_that_shares_no_snapshot_with_the_target_is_promoted_from_its_beginning(warehouse):
    table = new_table(warehouse, ())
    stage(table, (1, "a"), (2, "a"))
    stage(table, (1, "b"))
    promote(table)
    assert table.rows() == [(1, "b"), (2, "a")]


def test_another_target_leaves_main_alone(warehouse):
    table = staged_table(warehouse)
    table.create_branch("serving")
    main = table.snapshot()
    stage(table, (1, "b"))
    promote(table, target_branch="serving")
    assert (table.rows("serving"), table.snapshot()) == (table.rows("staging"), main)


@both_versions
def test_a_staged_delete_hits_target_rows_that_have_a_later_sequence_number(warehouse, version):
    table = staged_table(warehouse, version=version)
    stage(table, (1, "b"), (7, "b"))
    table.append([(7, "appended"), (8, "appended")])
    table.compact()
    promote(table)
    assert table.rows() == [(1, "b"), (2, "a"), (3, "a"), (7, "b"), (8, "appended")]


@pytest.mark.parametrize("moment", [between_plan_and_commit, before_the_swap])
def test_the_target_may_be_appended_to_and_compacted_during_a_promotion(warehouse, moment):
    table = staged_table(warehouse)
    stage(table, (1, "b"), (7, "b"))

    def meddle():
        table.compact()
        table.append([(7, "appended"), (8, "appended")])
        stage(table, (2, "later"))

    with moment(meddle):
        promote(table, late=2)
    assert table.rows() == [(1, "b"), (2, "a"), (3, "a"), (7, "b"), (8, "appended")]
    promote(table)
    assert table.rows() == [(1, "b"), (2, "later"), (3, "a"), (7, "b"), (8, "appended")]


def test_compacting_or_converting_the_staging_branch_has_no_effect(warehouse):
    table = staged_table(warehouse)
    stage(table, (1, "b"))
    table.compact("staging")
    stage(table, (1, "c"), (2, "c"))
    convert(warehouse, table, target_branch="staging")
    table.delete(KEY, [3], **STAGING)
    assert promote(table).data_files_promoted == 2
    assert table.rows() == table.rows("staging") == [(1, "c"), (2, "c")]


def test_the_targets_own_equality_deletes_go_too_and_spare_the_staged_rows(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "staged")], **STAGING)
    stage(table, (1, "b"))
    table.delete(KEY, [2, 4])
    assert promote(table, verify=True).commits == 2
    assert table.rows() == [(1, "b"), (3, "a"), (4, "staged")]


def test_a_large_backlog_lands_in_steps_that_are_each_a_staged_snapshot(warehouse):
    table = staged_table(warehouse)
    staged = [stage(table, (1, value), (key, value)) for key, value in [(2, "b"), (3, "c"), (4, "d")]]
    assert promote(table, max_delete_rows=4).commits == 2
    second, first, _ = history(table)
    for landed, source in [(first, staged[1]), (second, staged[2])]:
        assert (table.rows(landed), landed.summary[MARKER]) == (table.rows(source), str(source.id))
        assert not table.equality_deletes(landed)


def test_a_dry_run_counts_what_the_real_one_does_and_writes_nothing(warehouse):
    table = staged_table(warehouse)
    stage(table, (1, "b"), (4, "b"))
    table.delete(KEY, [4], **STAGING)
    before = table.metadata_location, warehouse.files()
    dry = promote(table, dry_run=True)
    assert (table.metadata_location, warehouse.files()) == before
    real = promote(table)
    assert (dry.outcome, dry.rows_deleted, dry.data_files_promoted) == ("dry-run", real.rows_deleted, 1)
    assert real.rows_deleted == 2


@pytest.mark.parametrize("moment", [between_plan_and_commit, before_the_swap])
def test_two_runs_at_once_promote_once(warehouse, moment):
    table = staged_table(warehouse)
    table.append([(4, "b")], **STAGING)

    def rival():
        promote(table)
        table.compact()  # So that the file's name cannot give the repeat away.

    with moment(rival):
        report = promote(table)
    # Its only commit renews the record of the rival's promotion.
    assert (report.data_files_promoted, report.snapshot_id, report.actions[-1]) == (0, None, "publish")
    assert table.rows() == table.rows("staging")


def test_a_crash_after_the_swap_is_not_promoted_again(warehouse):
    table = staged_table(warehouse)
    stage(table, (1, "b"), (4, "b"))
    swap = MetastoreTable.swap

    def crash(*arguments):
        swap(*arguments)
        raise MemoryError

    with mock.patch.object(MetastoreTable, "swap", crash), pytest.raises(Exception, match="did not say whether"):
        promote(table)
    table.compact()
    assert_promotes_nothing(table)
    assert table.rows() == table.rows("staging")


def test_a_replayed_plan_is_not_promoted_again_even_after_its_snapshot_expired(warehouse):
    table = staged_table(warehouse)
    table.append([(4, "b")], **STAGING)
    with mock.patch.object(Converter, "commit", autospec=True, side_effect=Converter.commit) as commit:
        promote(table)
    (converter,) = commit.call_args.args
    assert not converter.commit().is_committed

    table.compact()
    table.append([])
    table.expire()
    with pytest.raises(Exception, match="promoted by another run"):
        converter.commit()
    assert table.rows() == table.rows("staging")


def test_appends_after_an_oversized_last_delete_are_promoted_too(warehouse):
    table = staged_table(warehouse)
    stage(table, (1, "b"), (2, "b"))
    table.append([(9, "z")], branch="staging")
    assert promote(table, max_delete_rows=1).commits == 2
    assert table.rows() == [(1, "b"), (2, "b"), (3, "a"), (9, "z")]


@both_versions
def test_an_incremental_reader_of_the_target_sees_every_staged_append(warehouse, version):
    table = staged_table(warehouse, version=version)
    start, appended = table.snapshot(), set()

    def append(row):
        change = table.change("staging")
        appended.update(entry.path for entry in change.add([row]))
        change.commit()

    table.delete(KEY, [3])
    append((4, "b"))
    append((5, "b"))
    table.delete(KEY, [4], **STAGING)
    stage(table, (1, "c"))
    append((4, "d"))

    promote(table, verify=True)

    assert appended_since(table, start) == appended
    assert [s.operation for s in history(table)][:4] == ["append", "overwrite", "append", "delete"]
    assert table.rows() == [(1, "c"), (2, "a"), (4, "d"), (5, "b")]


@pytest.mark.slow
def test_a_position_delete_that_needs_tidying_does_not_hide_a_staged_append(warehouse):
    table = new_table(warehouse, version=2)
    table.delete_positions({table.data_files()[0]: [0]})
    table.compact()
    table.create_branch("staging")
    start = table.snapshot()
    assert table.position_deletes()
    table.append([(4, "b")], **STAGING)
    promote(table)
    assert len(appended_since(table, start)) == 1
