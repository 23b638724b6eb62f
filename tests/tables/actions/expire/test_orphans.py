"""Orphan removal."""

import json
import shutil
from unittest import mock

import pytest

from eqdv.tables.actions.expire import orphans
from eqdv.tables.actions.expire.orphans import find_orphans, remove_orphans
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.spec.metadata import Metadata
from support.expiry import add_statistics, make_old, opened, unregister
from support.oracle import iceberg, local_path
from support.races import SCHEMA, changed_table
from support.staging import new_table


def home(table):
    return local_path(table.java.location())


def plant(folder, *names):
    paths = {folder / name for name in names}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x")
    return paths


def sweep(table, **options):
    """The files that went."""
    make_old(before := table.warehouse.files())
    remove_orphans(ours := opened(table), find_orphans(ours, **options))
    return before - table.warehouse.files()


@pytest.mark.parametrize("listed_at_once", [orphans.LISTED_AT_ONCE, 7])
def test_only_old_files_that_nothing_names_go(warehouse, monkeypatch, listed_at_once):
    monkeypatch.setattr(orphans, "LISTED_AT_ONCE", listed_at_once)
    table = changed_table(warehouse, properties={"write.metadata.previous-versions-max": 6})
    first_version = min(home(table).glob("metadata/*.json"))
    table.create_branch("side")
    table.append([(50, "rolled back")], branch="side")
    table.rollback(table.snapshot(), "side")
    add_statistics(table, table.snapshot(), "kept")
    unlogged = sorted(home(table).glob("metadata/*.json"))[:-7]
    # The others list a snapshot that the table still has.
    forgotten = {path for path in unlogged if not json.loads(path.read_bytes())["snapshots"]}
    assert len(forgotten) < len(unlogged)
    uncommitted = {local_path(entry.path) for entry in table.change().add([(60, "never committed")])}
    planted = plant(home(table), "metadata/lost-m0.avro", "data/a=b%2F/line\nbreak.parquet", "stray.txt")
    plant(home(table), "metadata/version-hint.text", "_index/a/segment", "data/.x.crc", "data/_SUCCESS")
    plant(home(table).parent, "t2/data/beside.parquet")
    make_old(before := warehouse.files())
    make_old(plant(home(table), "data/young.parquet"), days=2.9)

    found = find_orphans(ours := opened(table))
    assert before < warehouse.files()
    deleted, _, error = remove_orphans(ours, found)

    assert first_version in forgotten
    assert before - warehouse.files() == planted | uncommitted | forgotten == set(map(local_path, deleted))
    assert error is None
    assert (home(table) / "data/young.parquet").exists()


def test_odd_partition_names_and_other_spellings_are_no_orphans(warehouse, tmp_path):
    table = warehouse.create("db.t", SCHEMA, partition_by=["v"])
    table.append([(1, "a b"), (2, "a/b%20+"), (3, "é:#?")])
    (entry,) = table.change().add([(4, "linked")])
    (tmp_path / "link").symlink_to(local_path(entry.path).parent)
    linked = iceberg("DataFiles").builder(table.java.spec()).copy(entry.java)
    table.java.newAppend().appendFile(
        linked.withPath(f"file:{tmp_path}/link/{local_path(entry.path).name}").build()
    ).commit()
    assert sweep(table) == set()
    assert len(table.rows()) == 4


def test_a_file_that_is_committed_during_the_confirmation_stays(warehouse):
    table = new_table(warehouse)
    change = table.change()
    change.add([(4, "late")])
    make_old(warehouse.files())
    found = find_orphans(ours := opened(table))
    assert len(found.files) == 1
    change.commit()
    assert remove_orphans(ours, found).paths == set()
    assert len(table.rows()) == 4


def test_folders_outside_the_location_are_searched_only_when_named(warehouse):
    data, metadata = warehouse.root / "elsewhere/data", warehouse.root / "elsewhere/metadata"
    table = new_table(warehouse, properties={"write.data.path": f"file://{data}", "write.metadata.path": metadata})
    in_data, in_metadata = plant(data, "other.parquet"), plant(metadata, "other.avro")

    assert find_orphans(opened(table)).unsearched == [f"file://{data}", str(metadata)]
    assert sweep(table) == set()
    with pytest.raises(EqdvError, match="does not write to"):
        sweep(table, locations=[str(warehouse.root)])
    assert sweep(table, locations=[f"{data}/"]) == in_data
    assert sweep(table, locations=[str(metadata)]) == in_metadata
    assert len(table.rows()) == 3


def nested_table(table):
    other = new_table(table.warehouse, name="db.other")
    shutil.copytree(home(other), home(table) / "inner")


def same_location(table):
    identifier = iceberg("catalog.TableIdentifier").parse("db.other")
    table.warehouse.java.buildTable(identifier, table.java.schema()).withLocation(table.java.location()).create()


def registered_elsewhere(table):
    moved = table.warehouse.register("db.moved", table.metadata_location)
    moved.append([(4, "a")])
    moved.append([(5, "a")])
    unregister(moved)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (nested_table, "another table"),
        (same_location, "another table"),
        (registered_elsewhere, "another catalog entry"),
        (lambda table: plant(home(table), "_delta_log/0.json"), "Delta"),
        (lambda table: plant(home(table), "metadata/9.metadata.json"), "not valid JSON"),
        (lambda table: next(home(table).glob("metadata/snap-*")).unlink(), "is missing"),
        (lambda table: next(home(table).glob("metadata/*-m0.avro")).write_text("x"), "damaged"),
        (lambda table: table.set_properties({"gc.enabled": False}), "gc.enabled"),
    ],
)
def test_any_doubt_stops_it(warehouse, spoil, message):
    table = new_table(warehouse)
    plant(home(table), "data/orphan.parquet")
    spoil(table)
    before = warehouse.files()
    with pytest.raises(EqdvError, match=message):
        sweep(table)
    assert warehouse.files() == before


def test_a_catalog_that_drops_a_trial_tag_hides_history(warehouse):
    table = new_table(warehouse)
    (orphan,) = plant(home(table), "data/of-an-earlier-version.parquet")
    with (
        mock.patch.object(MetastoreTable, "keeps_refs", return_value=None),
        mock.patch.object(MetastoreTable, "swap"),
        pytest.raises(EqdvError, match="only the newest snapshot"),
    ):
        sweep(table)
    assert orphan.exists()


@pytest.mark.parametrize("hides", ["its log too", "only in its reply"])
def test_a_catalog_that_keeps_tags_may_still_hide_history(warehouse, hides):
    table = changed_table(warehouse)
    table.compact()
    before, document = warehouse.files(), table.metadata()
    document["snapshots"] = document["snapshots"][-1:]
    if hides == "its log too":
        document["metadata-log"] = []
        local_path(table.metadata_location).write_text(json.dumps(document))
    with (
        mock.patch.object(MetastoreTable, "keeps_refs", return_value=None),
        mock.patch.object(MetastoreTable, "load", return_value=Metadata(document, table.metadata_location)),
        mock.patch.object(orphans, "require_refs"),
        pytest.raises(EqdvError, match="only the newest snapshot"),
    ):
        sweep(table)
    assert warehouse.files() == before
