"""Manifests and files that are listed twice. Java reads such a manifest once, and such a data file twice."""

import tracemalloc

import numpy as np
import pytest

from eqdv.tables.actions.convert import repeats
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.spec import manifests
from support.compaction import compact
from support.foreign import add_file, converts_to, edit_avro, ids, manifest_list, numbered, parquet_bytes, read_avro
from support.oracle import iceberg, local_path
from support.product import convert, eqdv
from support.races import after_plan, before_swap
from support.stages import Stages

both_versions = pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])


def create(warehouse, version=3, rows=(1, 2)):
    table = warehouse.create("db.t", {"id": "long"}, version=version)
    table.append(rows)
    return table


def replay(table, file):
    table.java.newFastAppend().appendFile(file.java).commit()


def holds(warehouse, table, expected):
    """Converted, verified, and the same after Java's expiry."""
    report = converts_to(warehouse, table, expected)
    found = eqdv(warehouse, "verify", table.name, "--json").json
    assert (found["outcome"], found["live_rows_before"], found["live_rows_after"]) == ("verified", *[len(expected)] * 2)
    totals = [int(table.snapshot().summary[f"total-{kind}-files"]) for kind in ("data", "delete")]
    assert totals == [len(table.data_files()), len(table.delete_files())]
    table.append([])
    table.expire()
    assert ids(table) == expected
    return report


def with_a_manifest_twice(warehouse, appends):
    table = warehouse.create("db.t", {"id": "long"}, version=2)
    loaded = table.java
    output = loaded.io().newOutputFile(f"{loaded.location()}/metadata/twice.avro")
    writer = iceberg("ManifestFiles").write(2, loaded.spec(), output, None)
    iceberg("ManifestWriter").add(writer, table.change().add([0, 1, 2])[0].java)
    writer.close()
    loaded.newFastAppend().appendManifest(writer.toManifestFile()).appendManifest(writer.toManifestFile()).commit()
    for row in range(10, 10 + appends):
        replay(table, table.change().add([row])[0])
    # A merging commit would double the rows itself.
    table.set_properties({"commit.manifest-merge.enabled": False})
    table.delete(["id"], [1])
    table.set_properties({"commit.manifest-merge.enabled": None})
    assert sum(m["manifest_path"].endswith("twice.avro") for m in read_avro(manifest_list(table))) == 2
    return table


def test_a_manifest_listed_twice_is_merged_once_and_a_doubling_is_found(warehouse, monkeypatch):
    table = with_a_manifest_twice(warehouse, 17)
    start, files = table.snapshot(), warehouse.files()
    monkeypatch.setattr(manifests, "distinct", lambda listed: listed)
    run = eqdv(warehouse, "convert", table.name, "--verify", "--json")
    assert (run.json["error"]["code"], "would add an entry" in run.stderr) == ("verify-failed", True)
    assert warehouse.files() == files

    convert(warehouse, table)
    assert ids(table)[:4] == [0, 0, 2, 2]
    found = eqdv(warehouse, "verify", table.name, "--json").json
    assert [(d["kind"], d["rows"]) for d in found["differences"]] == [("file-added", 2)]

    monkeypatch.undo()
    table.rollback(start)
    holds(warehouse, table, [0, 2, *range(10, 27)])


@both_versions
def test_entries_that_lose_the_same_rows_share_their_position_deletes(warehouse, version):
    table = create(warehouse, version)
    table.append([7, 8])
    replay(table, table.data_files()[1])
    table.delete(["id"], [1, 8])
    assert eqdv(warehouse, "peek", table.name, "id=8", "--json").json["version_count"] == 2
    assert holds(warehouse, table, [2, 7, 7]).rows_deleted == 3
    assert len({file.path for file in table.data_files()}) == 2


def with_a_delete_between(warehouse, version=3):
    table = create(warehouse, version, [1, 2, 3])
    (file,) = table.data_files()
    table.delete(["id"], [1])
    replay(table, file)
    table.delete(["id"], [2])
    return table


@both_versions
def test_an_entry_that_is_newer_than_a_delete_moves_to_a_copy(warehouse, version):
    table = with_a_delete_between(warehouse, version)
    lineage, files = version == 3 and table.lineage(), warehouse.files()
    assert convert(warehouse, table, dry_run=True, verify=True).rows_deleted == 3
    assert warehouse.files() == files
    with before_swap(lambda: table.append([])):
        assert holds(warehouse, table, [1, 3, 3]).rows_deleted == 3
    assert version == 2 or table.lineage() == lineage
    first, second = (local_path(file.path) for file in table.data_files())
    assert first != second
    assert first.read_bytes() == second.read_bytes()
    assert len(list(first.parent.glob("*.parquet"))) == (2 if version == 3 else 4)


@pytest.mark.slow
def test_a_copy_of_a_large_file_is_not_held_in_memory(warehouse):
    table, noise = warehouse.create("db.t", {"id": "long"}), np.random.default_rng(1).bytes(1 << 20)
    rows = numbered(id=np.arange(70), not_in_the_schema=[noise] * 70)
    add_file(table, parquet_bytes(rows, compression="none", use_dictionary=False, write_batch_size=1), "parquet", 70)
    table.delete(["id"], [1])
    replay(table, table.data_files()[0])
    job = Stages(table)
    tracemalloc.start()
    try:
        job.convert()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    first, second = (local_path(file.path) for file in table.data_files())
    assert (first != second, first.read_bytes() == second.read_bytes()) == (True, True)
    assert peak < first.stat().st_size * 2 // 3


def test_steps_that_take_one_delete_each_keep_every_entrys_rows(warehouse):
    table = with_a_delete_between(warehouse)
    replay(table, table.data_files()[0])
    table.delete(["id"], [3])
    assert convert(warehouse, table, max_delete_rows=1, verify=True).commits == 3
    assert ids(table) == [1, 1, 2]


def test_a_vector_that_hits_both_entries_is_refused_before_a_commit_and_found_after(warehouse, monkeypatch):
    table = with_a_delete_between(warehouse)
    monkeypatch.setattr(repeats, "separate", lambda merged, *_: merged)
    assert "would lose 1 row" in eqdv(warehouse, "convert", table.name, "--verify").stderr
    convert(warehouse, table)
    assert ids(table) == [3, 3]
    found = eqdv(warehouse, "verify", table.name, "--json").json
    assert [(d["kind"], d["rows"]) for d in found["differences"]] == [("rows-lost", 1)]


def test_a_compaction_that_was_planned_before_a_copy_cannot_commit(warehouse):
    table = with_a_delete_between(warehouse)
    compaction = table.plan_compaction()
    convert(warehouse, table)
    with pytest.raises(Exception, match="found new position delete"):
        compaction.commit()


def test_a_replay_between_the_plan_and_the_commit_keeps_its_rows(warehouse):
    table = create(warehouse)
    table.delete(["id"], [1])
    with after_plan(lambda: replay(table, table.data_files()[0])):
        convert(warehouse, table, verify=True)
    assert ids(table) == [1, 2, 2]


@both_versions
def test_a_position_delete_between_two_entries_stays_with_the_older(warehouse, version):
    table = create(warehouse, 2, [1, 2, 3])
    (file,) = table.data_files()
    table.delete_positions({file: [0]})
    replay(table, file)
    table.delete(["id"], [2])
    table.upgrade(version)
    holds(warehouse, table, [1, 3, 3])


def test_entries_in_two_partitions_get_position_deletes_of_their_own(warehouse):
    table = warehouse.create("db.t", {"id": "long", "p": "int"}, ["p"], version=3)
    table.append([(1, 0), (2, 0), (1, 1), (2, 1)])
    (listed,), path = read_avro(manifest_list(table)), table.data_files()[0].path
    size = local_path(path).stat().st_size
    edit_avro(listed["manifest_path"], lambda e: e["data_file"].update(file_path=path, file_size_in_bytes=size))
    table.delete(["id"], [1], partition=(0,))
    table.delete(["id"], [2], partition=(1,))
    rows = table.rows()
    holds(warehouse, table, [1, 2])
    assert table.rows() == rows


def test_expiry_spares_a_position_delete_file_whose_other_entry_is_live(warehouse):
    table = warehouse.create("db.t", {"id": "long"}, version=2)
    change = table.change()
    (file,) = change.add([1, 2, 3])
    (positions,) = change.delete_positions({file: [0]})
    # The first entry is older than the data file, so no conversion absorbs it.
    table.java.newRowDelta().addDeletes(positions.java).commit()
    change.commit()
    table.delete(["id"], [2])
    holds(warehouse, table, [3])


def test_a_stream_follows_a_file_and_its_copy(warehouse):
    table = with_a_delete_between(warehouse)
    table.append([7, 8])
    replay(table, table.data_files()[-1])
    stages = Stages(table, verify=True)
    stages.convert()
    for key, left in ((1, [3, 3, 7, 7, 8, 8]), (7, [3, 3, 8, 8]), (3, [8, 8])):
        table.delete(["id"], [key])
        stages.convert()
        assert ids(table) == left


@pytest.mark.parametrize("branch_has_copy", [False, True])
def test_a_staged_position_reaches_the_entries_that_it_reaches_on_its_branch(warehouse, branch_has_copy):
    table = with_a_delete_between(warehouse)
    start, file = table.snapshot(), table.data_files()[0]
    convert(warehouse, table)
    table.create_branch("staging", None if branch_has_copy else start)
    table.delete_positions({file: [2]}, branch="staging")
    convert(warehouse, table, staging_branch="staging", verify=True)
    assert ids(table) == ids(table, "staging") == ([1, 3] if branch_has_copy else [1])
    assert eqdv(warehouse, "verify", table.name, "--json").json["outcome"] == "verified"


def test_staged_manifests_that_are_listed_twice_and_miscounted_are_promoted_once(warehouse):
    table = create(warehouse)
    table.create_branch("staging")
    change = table.change("staging")
    change.delete_positions({table.data_files()[0]: [0]})
    change.upsert(["id"], [(2,), (3,)])
    location = str(change.commit().java.manifestListLocation())
    edit_avro(location, lambda listed: listed.update(existing_files_count=4))
    data = local_path(location).read_bytes()
    local_path(location).write_bytes(data + data[data.index(data[-16:]) + 16 :])
    convert(warehouse, table, staging_branch="staging", verify=True)
    assert ids(table) == ids(table, "staging") == [2, 3]


def test_a_promotion_deletes_from_every_entry_on_the_target(warehouse):
    table = with_a_delete_between(warehouse)
    table.create_branch("staging")
    table.upsert(["id"], [(3,)], branch="staging")
    convert(warehouse, table, staging_branch="staging", verify=True)
    assert ids(table) == ids(table, "staging") == [1, 3]
    assert eqdv(warehouse, "verify", table.name, "--json").json["outcome"] == "verified"


def test_a_compaction_makes_no_vector_that_would_hit_a_newer_entry_too(warehouse):
    table = create(warehouse, 2, [1, 2, 3])
    (file,) = table.data_files()
    table.delete_positions({file: [0]})
    replay(table, file)
    for key in range(10, 15):
        table.append([key])
    table.upgrade(3)
    expected = [1, 2, 2, 3, 3, *range(10, 15)]
    report = compact(table)
    assert (ids(table), report.error.code) == (expected, "unsupported")
    convert(warehouse, table, late=None)
    assert (compact(table).outcome, ids(table)) == ("committed", expected)


@pytest.mark.parametrize("is_staged_first", [False, True])
def test_a_copy_is_not_compacted_away_from_the_positions_that_are_staged_for_it(warehouse, is_staged_first):
    table = with_a_delete_between(warehouse)
    start, file = table.snapshot(), table.data_files()[0]
    convert(warehouse, table)
    table.create_branch("staging", start)
    (copy,) = [entry.path for entry in table.data_files() if entry.path != file.path]
    if is_staged_first:
        table.delete_positions({file: [2]}, branch="staging")
    compact(table, staging="staging", rewrite_all=True)
    assert copy in [entry.path for entry in table.data_files()]
    if is_staged_first:
        convert(warehouse, table, staging_branch="staging", verify=True)
        assert ids(table) == ids(table, "staging") == [1]


def test_a_promotion_stops_where_another_engine_has_compacted_a_copy(warehouse):
    table = with_a_delete_between(warehouse)
    start, file = table.snapshot(), table.data_files()[0]
    convert(warehouse, table)
    table.create_branch("staging", start)
    table.compact(files=[entry for entry in table.data_files() if entry.path != file.path])
    table.delete_positions({file: [2]}, branch="staging")
    before = table.snapshot().id
    with pytest.raises(EqdvError, match="a second entry of") as raised:
        convert(warehouse, table, staging_branch="staging")
    assert (raised.value.code, table.snapshot().id) == ("staging-position", before)
