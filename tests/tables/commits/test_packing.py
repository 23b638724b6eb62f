"""Position deletes lie in small manifests, of which a commit rewrites few, and encodes less."""

import random

import pytest

from eqdv.tables.spec import manifests
from support import foreign
from support.product import convert_and_compare
from support.stages import Stages

FILES = 48


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr("eqdv.tables.commits.packing._FEWEST_DELETES", 12)
    monkeypatch.setattr("eqdv.tables.commits.packing._DELETES_PER_BLOCK", 4)
    monkeypatch.setattr("eqdv.tables.commits.snapshots._MOST_SMALL", 3)


def table_with_deletes(warehouse, version):
    """Each file has 20 keys. The first key of each is deleted."""
    table = warehouse.create("db.t", {"id": "long"}, ["truncate[20](id)"], version)
    table.append([(i,) for i in range(20 * FILES)])
    table.delete(["id"], range(0, 20 * FILES, 20))
    return table


def live_counts(table):
    listed = table.snapshot().java.deleteManifests(table.java.io())
    return sorted(filter(None, (m.addedFilesCount() + m.existingFilesCount() for m in listed)))


@pytest.mark.slow
@pytest.mark.parametrize("version", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_replacing_one_vector_encodes_and_decodes_one_block_of_one_manifest(warehouse, monkeypatch, version):
    table = table_with_deletes(warehouse, version)
    job = Stages(table, verify=True)
    job.convert()
    assert live_counts(table) == [12] * 4
    first = sorted(entry.referenced_data_file for entry in table.position_deletes())[:12]
    parts = {entry.path: entry.partition[0] for entry in table.data_files()}
    encoded, decoded = [], []
    monkeypatch.setattr(manifests, "_record_to_write", noting(encoded, manifests._record_to_write))
    monkeypatch.setattr(manifests, "_inherit", noting(decoded, manifests._inherit))

    # The manifest's entries are added ones in the first turn, and existing ones in the second.
    for path in (first[0], first[-1]):
        encoded.clear(), decoded.clear()
        table.delete(["id"], [1 + parts[path]])
        job.convert()
        # The block's four entries, the new vector, and the equality delete, which is also read as the writer added it.
        assert (len(encoded), len(decoded)) == (6, 7)
    assert live_counts(table) == [1, 1, 10, 12, 12, 12]


@pytest.mark.parametrize("version", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_added_entries_that_are_copied_as_bytes_keep_their_snapshot_and_sequence_numbers(warehouse, version):
    table = warehouse.create("db.t", {"id": "long"}, ["truncate[2](id)"], version)
    table.append([(i,) for i in range(16)])
    table.delete(["id"], range(0, 16, 2))
    job = Stages(table)
    job.convert()
    before, added = set(table.position_deletes()), stored_entries(table)
    table.delete(["id"], [1])
    job.convert()
    kept, existing = before & set(table.position_deletes()), stored_entries(table)
    assert len(kept) == 7
    for file in kept:
        numbers = dict.fromkeys(("sequence_number", "file_sequence_number"), file.sequence_number)
        assert (added[file.path]["status"], existing[file.path]) == (1, added[file.path] | {"status": 0} | numbers)


def stored_entries(table):
    """The Avro records of the head's delete manifests, by their file's path."""
    records = (record for manifest in foreign.manifests(table, 1) for record in foreign.read_avro(manifest))
    return {record["data_file"]["file_path"]: record for record in records}


def noting(calls, function):
    return lambda *arguments: calls.append(1) or function(*arguments)


@pytest.mark.slow
def test_manifests_stay_few_and_right_through_cycles_an_upgrade_and_expiry(warehouse):
    table = table_with_deletes(warehouse, 2)
    job, draw = Stages(table), random.Random(1)
    for cycle in range(12):
        job.convert()
        assert len(live_counts(table)) <= FILES // 6 + 4
        assert sum(live_counts(table)) == int(table.snapshot().summary["total-delete-files"]) == FILES
        if cycle == 3:
            table.upgrade()
        table.expire()
        table.delete(["id"], draw.sample(range(20 * FILES), 4))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "counts"), [(8 << 20, [1, 12, 16, 19]), (1000, [1, 47])])
def test_a_large_manifest_is_split_unless_java_would_merge_the_parts(warehouse, target, counts):
    table = table_with_deletes(warehouse, 3)
    convert_and_compare(warehouse, table)
    table.set_properties({"commit.manifest.min-count-to-merge": 2})
    table.delete(["id"], [1])
    table.set_properties({"commit.manifest.target-size-bytes": target})
    assert live_counts(table) == [FILES + 1]
    convert_and_compare(warehouse, table)
    assert live_counts(table) == counts
