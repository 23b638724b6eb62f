"""Runs beside writers, compactors and each other, and over many cycles."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

from eqdv.tables.actions.convert.converter import Converter
from eqdv.tables.catalogs.sql import SqlTable
from eqdv.tables.common.errors import EqdvError
from support.oracle import iceberg
from support.product import convert, convert_and_compare, eqdv
from support.publishing import source_of
from support.races import SCHEMA, after_plan, before_swap, changed_table, referenced_files

versions = pytest.mark.parametrize("version", [2, 3])


def upserter(table):
    serial = itertools.count()
    return lambda: table.upsert(["id"], [(3, f"v{next(serial)}")])


@versions
def test_of_two_runs_that_swap_at_once_one_commits(warehouse, version):
    table, move = changed_table(warehouse, version=version), SqlTable.move_pointer
    rows, both = table.rows(), threading.Barrier(2, timeout=120)

    def together(*arguments):
        both.wait()
        move(*arguments)

    with mock.patch.object(SqlTable, "move_pointer", together), ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: convert(warehouse, table), range(2)))
    assert sorted(report.outcome for report in reports) == ["committed", "nothing-to-do"]
    assert table.rows() == rows
    assert {f"file://{path}" for path in warehouse.files()} == referenced_files(table)


def test_a_plan_that_is_delivered_twice_commits_once(warehouse):
    table, commit = changed_table(warehouse), Converter.commit

    def twice(converter):
        first = commit(converter)
        assert not commit(converter).is_committed
        return first

    head = table.snapshot()
    with mock.patch.object(Converter, "commit", twice):
        convert_and_compare(warehouse, table)
    assert table.snapshot(table.snapshot().parent).parent == head.id  # The conversion and its prelude.


def test_a_run_that_always_loses_stops_at_the_table_s_timeout(warehouse):
    table = changed_table(warehouse, properties={"commit.retry.total-timeout-ms": 300})
    with before_swap(upserter(table), times=10_000), pytest.raises(EqdvError) as raised:
        convert(warehouse, table)
    assert (raised.value.code, raised.value.retryable) == ("timeout", True)
    assert {f"file://{path}" for path in warehouse.files()} == referenced_files(table)


def test_a_plain_run_leaves_what_arrives_and_tags_nothing_unclean(warehouse):
    table = changed_table(warehouse)
    with after_plan(upserter(table), times=10):
        report = convert(warehouse, table, tag="clean")
    assert (report.commits, report.equality_delete_files_remaining) == (1, 1)
    assert not table.equality_deletes("clean")


def test_until_clean_repeats_and_tags_the_clean_head(warehouse):
    table = changed_table(warehouse)
    with after_plan(upserter(table), times=2):
        report = convert(warehouse, table, until_clean=True, tag="clean")
    assert (report.commits, report.equality_delete_files_remaining, report.reason) == (3, 0, None)
    assert source_of(table.snapshot("clean")) == table.snapshot().id == report.snapshot_id
    assert not table.equality_deletes("clean")


def test_until_clean_says_that_the_writer_is_faster(warehouse):
    table = changed_table(warehouse)
    with after_plan(upserter(table), times=100):
        run = eqdv(warehouse, "convert", table.name, "--until-clean", "--json")
    assert (run.json["outcome"], run.json["equality_delete_files_remaining"]) == ("committed", 1)
    assert "writer is faster" in run.json["reason"]


def test_a_tag_follows_a_head_that_is_clean_already_and_keeps_its_retention(warehouse):
    table = warehouse.create("db.t", SCHEMA)
    table.append([(1, "a")])
    convert(warehouse, table, tag="clean")
    table.java.manageSnapshots().setMaxRefAgeMs("clean", 10**9).commit()
    head, before = table.append([(2, "b")]), table.snapshot("clean")
    convert(warehouse, table, tag="clean", dry_run=True)
    assert table.snapshot("clean") == before
    assert convert(warehouse, table, tag="clean").actions == ("convert", "publish")
    tagged = table.snapshot("clean")
    assert (source_of(tagged), table.snapshot().parent) == (table.snapshot().id, head.id)
    assert table.metadata()["refs"]["clean"] == {"snapshot-id": tagged.id, "type": "tag", "max-ref-age-ms": 10**9}
    with pytest.raises(EqdvError, match="is a branch"):
        convert(warehouse, table, tag="main")


@pytest.mark.slow
@versions
def test_every_run_commits_beside_a_fast_writer_and_a_compactor(warehouse, version):
    table, stop = warehouse.create("db.t", SCHEMA, version=version), threading.Event()
    model, seeded, written = dict.fromkeys(range(200), "first"), random.Random(version), threading.Semaphore(0)
    table.append(model.items())
    convert(warehouse, changed_table(warehouse, "db.warm_up"))

    def write():
        """With Iceberg's default retries, so a commit that loses five times fails the test."""
        for serial in itertools.takewhile(lambda _: not stop.wait(0.07), itertools.count()):
            rows = dict.fromkeys(seeded.sample(range(220), 4), f"v{serial}")
            table.upsert(["id"], rows.items())
            model.update(rows)
            written.release()

    def compact():
        seen = dict(model)
        while not stop.wait(0.7):
            # Only after a write, or on a loaded machine the compactor alone could use up the writer's retries.
            if seen == (seen := model.copy()):
                continue
            with suppress(iceberg("exceptions.ValidationException"), iceberg("exceptions.CommitFailedException")):
                table.compact()

    with ThreadPoolExecutor(2) as pool:
        others, outcomes = [pool.submit(write), pool.submit(compact)], []
        try:
            for _ in range(8):
                while written.acquire(blocking=False):
                    pass
                assert written.acquire(timeout=120)
                outcomes.append(convert(warehouse, table, late=None).outcome)
        finally:
            stop.set()
            for other in others:
                other.result()
    assert outcomes == ["committed"] * 8
    convert_and_compare(warehouse, table)
    assert table.rows() == sorted(model.items())


@pytest.mark.slow
def test_metadata_stays_bounded_and_lineage_whole_over_many_cycles(warehouse):
    # Java never merges here, and each cycle gives another file a vector.
    table = warehouse.create("db.t", SCHEMA, version=3, properties={"commit.manifest.min-count-to-merge": 10**6})
    table.append([(0, "old"), (-1, "kept")])
    counts = []
    for cycle in range(1, 41):
        change = table.change()
        change.delete(["id"], [cycle - 1])
        change.add([(cycle, "old"), (-1 - cycle, "kept")])
        change.commit()
        lineage = table.lineage() if cycle % 8 == 0 or 16 < cycle < 20 else None
        convert(warehouse, table)
        assert lineage is None or table.lineage() == lineage
        counts.append(len(table.snapshot().java.allManifests(table.java.io())))
    assert max(counts[20:]) <= max(counts[:20]) + 2
    assert table.rows() == [*((key, "kept") for key in range(-41, 0)), (40, "old")]
