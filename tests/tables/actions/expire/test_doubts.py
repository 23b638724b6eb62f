"""Expiry and orphan removal when the catalog, another table or a branch is not what it seems."""

import json
import shutil
from unittest import mock

import pytest

from eqdv.tables.actions.expire import orphans
from eqdv.tables.actions.expire.action import expire as run_expiry
from eqdv.tables.actions.expire.orphans import find_orphans
from eqdv.tables.actions.expire.policy import ExpirySettings
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.pause import PAUSED_UNTIL
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.staging.obstacles import Branches
from eqdv.tables.staging.progress import recorded_branches
from support.erasing import delete_old_metadata
from support.expiry import expire, in_days, make_old, opened, stored_files, unregister
from support.oracle import local_path
from support.product import eqdv
from support.races import before_swap
from support.staging import command, flink_checkpoint, new_table, promote, stage

ALL = ExpirySettings(older_than=0)


def expire_and_then_see(ours, stale):
    """As through a cache or a replica, which answers the first look after the commit."""
    swap, load, answers = MetastoreTable.swap, MetastoreTable.load, []

    def swapping(*arguments):
        swap(*arguments)
        answers.append(stale)

    with (
        mock.patch.object(MetastoreTable, "swap", swapping),
        mock.patch.object(MetastoreTable, "load", lambda self: answers.pop() if answers else load(self)),
    ):
        return run_expiry(ours, ALL, in_days(0))


@pytest.mark.parametrize("version", [1, 2])
def test_a_version_from_before_a_snapshot_does_not_show_that_it_expired(warehouse, version):
    table = new_table(warehouse, version=version)
    stale = (ours := opened(table)).load()
    table.append([(4, "a")])
    table.append([(5, "a")])
    before = stored_files(table)

    expired = expire_and_then_see(ours, stale)

    assert stored_files(table) == before
    assert expired.error.code == Code.CONFLICT
    assert len(table.rows()) == 5


def test_files_that_a_stale_read_leaves_behind_are_reported(warehouse):
    table = new_table(warehouse)
    table.append([(4, "a")])
    (warning,) = expire_and_then_see(ours := opened(table), ours.load()).warnings
    assert "--orphans" in warning


def test_orphans_are_not_judged_by_an_older_version_than_was_seen(warehouse):
    table = new_table(warehouse)
    stale = (ours := opened(table)).load()
    table.append([(4, "a")])
    make_old(warehouse.files())
    with (
        mock.patch.object(MetastoreTable, "load", side_effect=[ours.load(), stale]),
        pytest.raises(EqdvError, match="older version"),
    ):
        find_orphans(ours)


def test_a_catalog_that_hides_only_some_snapshots_is_refused(warehouse):
    table = new_table(warehouse)
    table.append([(4, "a")])
    table.compact()
    before, document = warehouse.files(), table.metadata()
    document["snapshots"] = document["snapshots"][1:]
    with (
        mock.patch.object(MetastoreTable, "keeps_refs", return_value=None),
        mock.patch.object(MetastoreTable, "load", return_value=Metadata(document, table.metadata_location)),
        pytest.raises(EqdvError, match="only the newest snapshots"),
    ):
        expire(table, dry_run=True)
    assert warehouse.files() == before


def test_a_pause_that_begins_during_the_reading_is_kept(warehouse):
    table = new_table(warehouse)
    table.append([(4, "a")])
    with before_swap(lambda: table.set_properties({PAUSED_UNTIL: "2999-01-01T00:00:00Z"})):
        assert expire(table).outcome == "paused"
    assert len(table.snapshots()) == 2


@pytest.mark.parametrize("listed_at_once", [orphans.LISTED_AT_ONCE, 1])
def test_another_table_is_seen_though_its_metadata_files_have_our_names(warehouse, monkeypatch, listed_at_once):
    """Hadoop tables all have a v1.metadata.json. A long listing drops the other files whose names are needed."""
    monkeypatch.setattr(orphans, "LISTED_AT_ONCE", listed_at_once)
    table, other = new_table(warehouse), new_table(warehouse, name="db.other")
    inner = local_path(table.java.location()) / "inner"
    shutil.copytree(local_path(other.java.location()) / "data", inner / "data")
    (inner / local_path(table.metadata_location).name).write_text(json.dumps(other.metadata()))
    make_old(warehouse.files())
    with pytest.raises(EqdvError, match="another table"):
        find_orphans(opened(table))


def test_another_catalog_entry_is_seen_after_its_fork_has_left_the_log(warehouse):
    table = new_table(warehouse, properties={"write.metadata.previous-versions-max": 2})
    twin = warehouse.register("db.twin", table.metadata_location)
    for writer in (twin, twin, table, table, table, table):
        writer.append([(4, "a")])
    unregister(twin)
    make_old(warehouse.files())
    with pytest.raises(EqdvError, match="another catalog entry"):
        find_orphans(opened(table))


def test_a_forgotten_target_does_not_become_one(warehouse):
    """Nothing would ever promote to it, so every staged snapshot would be kept for ever."""
    table = new_table(warehouse)
    table.create_branch("prod")
    command(table, "init", "--target-branch", "prod")
    stage(table, (1, "b"))
    promote(table, target_branch="prod")
    table.append([(4, "a")])
    table.append([(5, "a")])

    expire(table, staging_branch="staging")

    assert recorded_branches(opened(table).load()) == [Branches("staging", "prod")]
    assert expire(table, days_later=30).snapshots_kept == len(["main", "prod", "staging", "guard tag"])


def test_a_sink_keeps_its_path_on_an_old_branch_that_promotion_keeps(warehouse):
    table = new_table(warehouse, properties={"history.expire.max-ref-age-ms": 1})
    table.create_branch("prod")
    command(table, "init", "--target-branch", "prod")
    markers = {"flink.job-id": "job", "flink.operator-id": "op", "flink.max-committed-checkpoint-id": 7}
    table.append([(4, "a")], summary=markers, branch="prod")
    table.append([(5, "a")], branch="prod")
    expire(table, days_later=1)
    assert flink_checkpoint(table, "prod", "job", "op") == 7


@pytest.mark.parametrize("is_tagged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_expiry_with_nothing_to_remove_renews_a_record_that_history_no_longer_leads_to(warehouse, is_tagged):
    table = new_table(warehouse)
    command(table, "init")
    table.append([(10, "staged")], branch="staging")
    promote(table)
    promoted = table.snapshot()
    command(table, "trim")
    table.append([(11, "a")])
    table.compact()
    compacted = table.snapshot()
    table.append([(12, "a")])
    table.append([(13, "a")])
    if is_tagged:
        table.create_tag("promoted", promoted)
    for snapshot in [compacted] if is_tagged else [promoted, compacted]:
        table.java.expireSnapshots().expireSnapshotId(snapshot.id).commit()
    stale = table.metadata_location

    assert run_expiry(opened(table), ExpirySettings()).snapshots_expired == 0
    renewed = table.metadata_location
    run_expiry(opened(table), ExpirySettings())
    assert table.metadata_location == renewed != stale

    delete_old_metadata(table)
    rows = table.rows()
    table.append([(14, "staged")], branch="staging")
    promote(table)
    assert table.rows() == [*rows, (14, "staged")]


def test_after_a_renewal_by_expiry_the_targets_own_commits_are_not_promoted(warehouse):
    table = new_table(warehouse, rows=())
    command(table, "init")
    table.append([(4, "own")])
    own = table.append([(5, "own")])
    table.compact()
    between = table.append([])
    table.append([])
    table.create_tag("old", own)
    table.java.manageSnapshots().setMinSnapshotsToKeep("main", 5).commit()
    table.java.newAppend().stageOnly().commit()
    assert expire(table).snapshots_expired == 1
    table.java.manageSnapshots().replaceBranch("staging", own.id).commit()
    table.append([(6, "b")], branch="staging")
    table.java.expireSnapshots().expireSnapshotId(between.id).commit()
    delete_old_metadata(table)

    run = eqdv(warehouse, "convert", table.name, "--staging-branch", "staging", "--json")

    assert table.rows() == [(4, "own"), (5, "own")]
    assert run.json["error"]["code"] == "staging-gap"
