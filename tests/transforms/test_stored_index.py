"""Runs share an index in files, which is only a cache: whatever befalls it costs time, and never a row."""

import errno
import gc
import queue
import shutil
import struct
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from eqdv.index import directory
from eqdv.index.build import Builder
from eqdv.pipeline import stream
from eqdv.tables.common.memory import IndexMemory
from eqdv.tables.files.stores.local import LocalStore
from eqdv.transforms.keys.building import BUILD_BYTES_PER_FILE
from eqdv.transforms.protocol.messages import IndexCommand
from eqdv.transforms.strategies import kept
from support.compaction import compact
from support.engines.process import wait_until
from support.misstated import restate
from support.oracle import local_path
from support.product import eqdv
from support.stages import Stages


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "index"


def segments(folder):
    return sorted(folder.glob("*/*/*.eqix"))


def scheduled(table, folder, *, late=0, shards=2, rows_of="main", **settings):
    """A run that knows nothing but the folder."""
    job = Stages(table, interval=None, shards=shards, index_location=str(folder), **settings)
    return job.convert(late=late, rows_of=rows_of)


def upsert(table, keys, **options):
    return table.upsert(["id"], [(key, "new") for key in keys], **options)


def every_key(table):
    table.delete(["id"], range(200))


def test_scheduled_runs_and_streams_read_only_what_none_of_them_has(table, folder):
    upsert(table, [0, 100])
    assert scheduled(table, folder).data_files_read == 3
    for key in range(1, 4):
        upsert(table, [0, key])
        assert Stages(table, shards=2, index_location=str(folder)).convert().data_files_read == 1
        upsert(table, [0, 100 + key])
        assert scheduled(table, folder).data_files_read == 1


def test_a_position_delete_file_for_many_data_files_does_not_make_the_index_look_dead(warehouse, folder):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, version=2)
    change = table.change()
    files = [change.add([(key, "old") for key in range(first, first + 100)])[0] for first in range(0, 2000, 100)]
    change.commit()
    upsert(table, [50])
    scheduled(table, folder, shards=1)
    assert len(segments(folder)) == 1

    table.delete_positions({file: range(3) for file in files}, shared_file=True)
    upsert(table, [0, 150])

    assert scheduled(table, folder, shards=1).rows_deleted == 1
    # The upsert's rows get a segment. Rewriting the first would make a third.
    assert len(segments(folder)) == 2


def test_a_promoted_file_is_not_read_again_by_the_next_run(table, folder):
    table.create_branch("staging")
    for files_read in (3, 1):
        upsert(table, [1, 101], branch="staging")
        assert scheduled(table, folder, staging_branch="staging", rows_of="staging").data_files_read == files_read


def test_two_runs_at_once_need_no_lock(table, folder):
    upsert(table, [0, 100])
    expected, jobs = table.rows(), [Stages(table, shards=2, index_location=str(folder), seed=seed) for seed in (1, 2)]
    for job in jobs:
        job.poll()
    assert [report.error and report.error.code for job in jobs for report in job.deliver()] == [None, "conflict"]
    assert table.rows() == expected
    for key, job in enumerate(jobs * 2):
        upsert(table, [0, key + 1])
        job.convert()
    every_key(table)
    assert scheduled(table, folder).data_files_read == 0


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut": rewrite(lambda data: data[: len(data) // 2]),
    "flipped in a block": rewrite(lambda data: data[:20] + bytes([data[20] ^ 4]) + data[21:]),
    "flipped in the footer": rewrite(lambda data: data[:-40] + bytes([data[-40] ^ 4]) + data[-39:]),
    "of a newer version": rewrite(lambda data: data[:-8] + struct.pack("<I", 2) + data[-4:]),
    "of another shard": lambda path: shutil.copy(
        next(p for p in segments(path.parents[2]) if p.parent != path.parent), path
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["batch", "stream"])
def test_a_damaged_segment_costs_one_cycle_its_speed(table, folder, streaming):
    job = Stages(table, shards=2, index_location=str(folder))

    def run():
        job.restart_index_worker()
        return job.convert(late=None) if streaming else scheduled(table, folder, late=None)

    upsert(table, range(200))
    run()
    for what, damage in DAMAGE.items():
        # Those that have been merged away would stand in, and each be found damaged in its turn.
        with mock.patch.object(directory, "GRACE_SECONDS", -1):
            eqdv(table.warehouse, "index", table.name, "--build", "--shards", 2, "--index-location", folder)
        for path in list(segments(folder)[-1].parent.iterdir()):
            damage(path)
        upsert(table, range(200))
        report = run()
        assert report.rows_deleted == 200, what
        assert report.data_files_resolved_late or report.data_files_read > 1, what
        upsert(table, range(200))
        assert run().data_files_resolved_late == 0, what


def test_a_segment_of_another_table_that_covers_the_same_path_is_not_used(warehouse, table, folder):
    table.delete(["id"], [0])
    scheduled(table, folder)
    other = warehouse.create("db.other", {"id": "long", "v": "string"}, version=3)
    other.append([(i, "other") for i in range(199, -1, -1)])
    other.delete(["id"], [0])
    theirs = set(segments(folder))
    scheduled(other, folder)
    for ours, foreign in zip(sorted(set(segments(folder)) - theirs), sorted(theirs), strict=True):
        shutil.copy(foreign, ours)
    every_key(other)
    assert scheduled(other, folder).data_files_read == 1


def test_a_stale_index_is_merely_incomplete(table, folder):
    upsert(table, [0])
    scheduled(table, folder)
    upsert(table, range(50))
    Stages(table, interval=None).convert()
    table.compact()
    table.append([(1, "again")])
    every_key(table)
    assert scheduled(table, folder).data_files_read == 2


def test_a_rollback_has_only_the_files_read_again_whose_left_out_rows_it_revives(table, folder):
    start = table.snapshot()
    table.delete_positions({table.data_files()[0]: [1, 2]})
    table.delete(["id"], [150])
    assert scheduled(table, folder).data_files_read == 2
    table.rollback(start)
    every_key(table)
    report = scheduled(table, folder)
    assert (report.rows_deleted, report.data_files_read) == (200, 1)


def test_a_path_that_is_removed_and_added_again_with_other_rows_is_read_again(warehouse, folder):
    table = warehouse.create("db.t", {"id": "long"}, version=3)
    table.append([(1,), (2,)])
    table.append([(2,), (1,)])
    table.delete(["id"], [9])
    scheduled(table, folder)
    first, second = table.data_files()
    assert first.java.fileSizeInBytes() == second.java.fileSizeInBytes()
    table.java.newDelete().deleteFile(first.path).commit()
    shutil.copy(local_path(second.path), local_path(first.path))
    for checksum in local_path(first.path).parent.glob(".*.crc"):
        checksum.unlink()
    table.java.newAppend().appendFile(first.java).commit()
    table.delete(["id"], [1])
    assert scheduled(table, folder).data_files_read == 1


def test_another_key_type_or_shard_count_has_an_index_of_its_own(warehouse, folder):
    table = warehouse.create("db.t", {"id": "float", "v": "string"}, version=3)
    table.append([(i / 4, "old") for i in range(20)])
    for key, (shards, files_read) in enumerate([(2, 1), (3, 1), (2, 0), (2, 1), (2, 0)]):
        if key == 3:
            table.promote_column("id", "double")
        table.delete(["id"], [key / 4])
        report = scheduled(table, folder, shards=shards)
        assert (report.rows_deleted, report.data_files_read) == (1, files_read)


@pytest.mark.parametrize("sent_bytes", [0, 1 << 20], ids=["readers write", "shards write"])
def test_a_full_disk_costs_time_and_gets_a_warning(table, folder, monkeypatch, sent_bytes):
    monkeypatch.setattr(kept, "SENT_BYTES", sent_bytes)
    job, create = Stages(table, index_location=str(folder)), LocalStore.create

    def full(store, path):
        if path.startswith(str(folder)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(store, path)

    upsert(table, [0, 100])
    with mock.patch.object(LocalStore, "create", full):
        (warning,) = job.convert(late=2).warnings
    assert "No space left on device" in warning
    upsert(table, [0, 101])
    assert job.convert().warnings == ()


def test_a_location_that_is_a_file_fails_no_run(table, folder):
    folder.touch()
    upsert(table, [0])
    assert str(folder) in scheduled(table, folder, late=2).warnings[0]


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(IndexMemory, "within", lambda _: IndexMemory(build=1000, merge=1000, cache=0))
    monkeypatch.setattr(kept, "SENT_BYTES", 0)


def test_a_first_build_that_is_killed_resumes(table, folder, small_steps):
    upsert(table, [0, 100])
    finish, steps = Builder.finish, iter([True])

    def killed_after_one(builder):
        if not next(steps, False):
            raise KeyboardInterrupt
        return finish(builder)

    with mock.patch.object(Builder, "finish", killed_after_one), pytest.raises(KeyboardInterrupt):
        scheduled(table, folder)
    assert scheduled(table, folder).data_files_read == 2


@pytest.mark.parametrize("count", [0, -5, 1 << 40])
def test_wrong_record_counts_change_only_the_steps(table, folder, small_steps, count):
    restate(table, {file.path: {"record_count": count} for file in table.data_files()})
    every_key(table)
    assert scheduled(table, folder).rows_deleted == 200
    assert not list(folder.rglob("*-part"))


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_stream_follows_our_compaction_without_reading_its_output(warehouse, folder, version):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, ["bucket[2](id)"], version)
    job = Stages(table, index_location=str(folder))
    for start in range(0, 200, 40):
        upsert(table, range(max(start - 15, 0), start + 40))
        job.convert()
    generation = job.generation
    compact(table)
    assert [file.path.endswith("-compacted.parquet") for file in table.data_files()] == [True, True]
    table.delete(["id"], range(0, 200, 3))
    report = job.convert()
    assert (report.rows_deleted, report.data_files_read, job.generation) == (67, 0, generation)
    table.delete(["id"], range(1, 200, 3))
    assert scheduled(table, folder, shards=3).data_files_read == 0


def test_a_dry_run_writes_no_index_and_a_local_stream_uses_a_private_folder(table, folder, tmp_path, monkeypatch):
    upsert(table, [0])
    (report,) = Stages(table, interval=None, dry_run=True, index_location=str(folder)).run()
    assert (report.rows_deleted, folder.exists()) == (1, False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    reports, catalog = queue.SimpleQueue(), table.warehouse.pyiceberg()
    with stream(table.name, catalog=catalog, shards=3, on_report=reports.put) as running:
        assert reports.get(timeout=120).rows_deleted == 1
        (temporary,) = filter(Path.is_dir, tmp_path.glob("eqdv-index-*/*"))
        assert (temporary.stat().st_mode & 0o777, len(segments(temporary))) == (0o700, 3)
    del running

    def is_removed():
        gc.collect()
        return not temporary.parent.exists()

    wait_until(is_removed, timeout=30)  # The stream's threads let go of the table as they end.


@pytest.mark.parametrize(("files_that_fit", "is_sent"), [(100, True), (1, False)])
def test_readers_write_the_entries_of_more_files_than_a_shard_can_hold(
    table, folder, monkeypatch, files_that_fit, is_sent
):
    memory = IndexMemory(build=files_that_fit * BUILD_BYTES_PER_FILE, merge=1 << 20, cache=0)
    monkeypatch.setattr(IndexMemory, "within", lambda _: memory)
    upsert(table, [0, 100])
    with mock.patch.object(IndexCommand, "add_data_row", wraps=IndexCommand.add_data_row) as add_data_row:
        assert Stages(table, index_location=str(folder)).convert().rows_deleted == 2
    assert add_data_row.called == is_sent
