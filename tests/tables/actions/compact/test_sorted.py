"""A sorted compaction: the order that it writes and claims, the files that it picks, and writers beside it."""

from datetime import date
from decimal import Decimal
from functools import partial
from random import Random
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eqdv.pipeline as api
from eqdv.tables.actions.compact.commit import commit_groups
from eqdv.tables.actions.compact.policy import CompactionPolicy
from eqdv.tables.actions.compact.rewrite import Destination, rewrite_group
from eqdv.tables.actions.compact.run import Compaction
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.files.rewrite import permutation
from eqdv.tables.files.sort import external
from support.compaction import SCHEMA, compact, compact_and_compare, opened, outputs_on_disk, rewrite_all, seen
from support.foreign import add_file, numbered, parquet_bytes
from support.misstated import bounds, restate
from support.oracle import local_path
from support.product import eqdv
from support.sorting import check_claims, set_sort_order, stored_rows
from support.stages import Stages


def shuffled(warehouse, files=5, rows=20, order=("id",), version=3, **options):
    table = warehouse.create("db.t", SCHEMA, version=version, **options)
    if order:
        set_sort_order(table, *order)
    keys = Random(0).sample(range(files * rows), files * rows)
    for file in range(files):
        table.append([(key, f"v{key % 7}") for key in keys[file::files]])
    return table


def verify(table):
    return api.verify(table.name, catalog=table.warehouse.name, catalog_properties=table.warehouse.properties)


def add_ids(table, ids):
    """A file that Arrow writes, which is quicker than Java for many rows."""
    known, ids = bounds(int(min(ids)), int(max(ids))), pa.array(ids, pa.int64())
    path = add_file(table, parquet_bytes(numbered(id=ids, v=ids.cast(pa.string()))), "parquet", len(ids))
    restate(table, path, **known)


def rows_opened(table, key):
    """The rows of the row groups whose bounds do not rule the key out."""
    footers = [pq.read_metadata(local_path(entry.path)) for entry in table.data_files()]
    groups = [footer.row_group(number) for footer in footers for number in range(footer.num_row_groups)]
    return sum(g.num_rows for g in groups if g.column(0).statistics.min <= key <= g.column(0).statistics.max)


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_the_tables_order_is_written_and_claimed_and_late_deletes_follow(warehouse, version):
    table = shuffled(warehouse, rows=60, order=("truncate[1](v)", "v desc", "id"), version=version)
    first, second, *_ = table.data_files()
    table.delete_positions({first: [0, 7], second: range(60)})

    def delete_more():
        table.delete_positions({first: [1, 59], table.data_files()[4]: range(0, 60, 2)})
        table.delete(["id"], range(0, 300, 9))

    report = compact_and_compare(table, meanwhile=delete_more, target_file_size=600, rewrite_all=True)
    assert (report.rows_dropped, report.rows_remapped, report.data_files_written > 1) == (62, 32, True)
    assert (check_claims(table), verify(table).outcome) == ({1}, "verified")


def test_rows_and_deletes_survive_a_spill(warehouse):
    table = shuffled(warehouse, rows=400)
    ours = opened(table)
    (group,) = Compaction().plan(ours, ours.load()).groups
    with mock.patch.object(external.tempfile, "TemporaryFile", wraps=external.tempfile.TemporaryFile) as spill:
        rewritten = rewrite_group(ours, group, partial(Destination.load, ours), memory=400_000, verify=True)
    table.delete_positions({file: range(0, 400, 3) for file in table.data_files()})
    before = seen(table)
    assert commit_groups(ours, [rewritten], "main", verify=True).rows_remapped == 5 * 134
    assert (seen(table), check_claims(table), spill.called) == (before, {1}, True)


@pytest.mark.parametrize("target", [pytest.param(None, marks=pytest.mark.slow), 600], ids=["packed", "split"])
def test_a_streams_index_finds_rows_after_a_sort_and_reads_each_new_file_once(warehouse, target):
    table = shuffled(warehouse)
    job = Stages(table)
    table.delete(["id"], range(0, 100, 7))
    job.convert()

    def delete_more():
        table.delete_positions({table.data_files()[1]: [1, 2]})

    written = rewrite_all(table, target_file_size=target, meanwhile=delete_more).data_files_written
    assert (written > 1) == bool(target)
    # Each cycle compares Java's rows before and after it, and fails if the index missed a file.
    for step, files_read in ((5, written), (3, 0)):
        table.delete(["id"], range(0, 100, step))
        assert job.convert().data_files_read == files_read


def test_another_order_is_claimed_only_if_the_table_declares_it(warehouse):
    table = shuffled(warehouse, files=2, rows=10)
    table.set_properties({"eqdv.sort-by": "ID desc"})
    for sort_by, claimed, ids in [(None, 0, range(19, -1, -1)), ("id ASC NULLS FIRST", 1, range(20))]:
        rewrite_all(table, sort_by=sort_by)
        assert ([row[0] for row in stored_rows(table).popitem()[1]], check_claims(table)) == (list(ids), {claimed})
    table.append([(-1, "first")])
    rewrite_all(table, sort_by="none")
    assert (stored_rows(table).popitem()[1][-1], check_claims(table)) == ((-1, "first"), {0})


def test_text_that_is_not_utf8_is_kept_and_no_order_is_claimed(warehouse):
    table = shuffled(warehouse, files=1, order=("v",))
    text = pa.array([b"\xff", b"\xf0\x9f\x98\x80"]).view(pa.string())
    add_file(table, parquet_bytes(numbered(id=[100, 101], v=text)), "parquet", 2)
    rewrite_all(table)
    (entry,) = table.data_files()
    stored = pq.read_table(local_path(entry.path))["v"].cast(pa.binary()).to_pylist()
    assert (entry.java.sortOrderId(), b"\xff" in stored) == (0, True)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("double", [1e9 * y for y in range(16)]),
        ("string", [None, *(f"https://example.com/{'ab'[y % 2]}/customers/{y:012d}" for y in range(15))]),
        pytest.param("decimal(38,0)", [Decimal(10**25 * y) for y in range(16)], marks=pytest.mark.slow),
    ],
)
def test_a_z_order_weighs_columns_of_any_range_alike(warehouse, kind, values):
    table = warehouse.create("db.t", {"small": "int", "large": kind}, version=3)
    points = Random(0).sample([(x, y) for x in range(16) for y in values], 256)
    table.append(points[:128])
    table.append(points[128:])
    rewrite_all(table, sort_by="zorder(small, large)")
    (rows,) = stored_rows(table).values()
    for start in range(0, 256, 16):
        assert [len(set(column)) for column in zip(*rows[start : start + 16], strict=True)] == [4, 4]
    assert (check_claims(table), compact(table, sort_by="zorder(small, large)").outcome) == ({0}, "nothing-to-do")


@pytest.mark.parametrize(
    ("sort_by", "problem"),
    [
        ("idd", "no column 'idd' \\(did you mean id\\?\\)"),
        ("day(v)", "cannot be sorted by day of the string column v"),
        ("id,", "is not a sort order"),
        ("", "is not a sort order"),
        ("id upwards", "is not a sort order"),
        ("bucket(id)", "takes a number above zero"),
        ("lower(v)", "is not a transform"),
        ("zorder(id, v) desc", "takes no direction"),
    ],
)
def test_a_wrong_order_is_refused(warehouse, sort_by, problem):
    warehouse.create("db.t", SCHEMA)
    with pytest.raises(EqdvError, match=problem):
        api.compact("db.t", catalog=warehouse.name, catalog_properties=warehouse.properties, sort_by=sort_by)


@pytest.mark.parametrize("fault", ["row map", "order"])
def test_verification_catches_a_planted_fault(warehouse, fault):
    table, add = shuffled(warehouse), permutation.PermutationWriter.add
    planted = {
        "row map": (permutation.PermutationWriter, "add", lambda self, sources: add(self, [s[::-1] for s in sources])),
        "order": (external, "sort_indices", lambda keys, _: np.arange(len(keys[0]))),
    }[fault]
    with mock.patch.object(*planted):
        assert (compact(table).error.code, outputs_on_disk(table)) == ("verify-failed", set())
        assert compact(table, verify=False).commits == 1
    with pytest.raises(EqdvError, match="changed" if fault == "row map" else "not in the sort order"):
        verify(table)


def test_verification_catches_a_delete_that_was_moved_wrongly(warehouse):
    table, to_bitmap = shuffled(warehouse), permutation.to_bitmap
    with mock.patch.object(permutation, "to_bitmap", lambda positions: to_bitmap(positions ^ 1)):
        report = compact(table, meanwhile=lambda: table.delete_positions({table.data_files()[0]: [0]}))
    assert (report.error.code, len(table.data_files())) == ("verify-failed", 5)


@pytest.mark.slow
def test_upserts_are_merged_with_each_other_and_the_run_below_is_left_alone(warehouse):
    table = shuffled(warehouse, files=0)
    # Each file overlaps the next a little, as with late events.
    for start in range(0, 4000, 1000):
        add_ids(table, range(start, start + 1020))
    base, sizes = {entry.path for entry in table.data_files()}, {"target_file_size": 15_000, "min_file_size": 2000}
    assert compact(table, **sizes).outcome == "nothing-to-do"
    for key in range(5):
        table.append([(3900 - key, "new"), (key, "new")])
    assert compact_and_compare(table, **sizes).data_files_compacted == 5
    assert base < {entry.path for entry in table.data_files()}
    assert compact(table, **sizes).outcome == "nothing-to-do"

    add_ids(table, range(4000, 8000))
    add_ids(table, range(7999, -1, -1))
    assert compact_and_compare(table, **sizes).data_files_compacted == 7
    assert (check_claims(table), compact(table, **sizes).outcome) == ({1}, "nothing-to-do")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "merged"), [(1500, 5), (3500, 0)])
def test_a_small_run_joins_a_merge_of_runs_that_are_half_its_size(warehouse, rows, merged):
    table, random = shuffled(warehouse, files=0), Random(0)
    for count in (20_000, rows, 200, 200, 200, 200):
        add_ids(table, random.sample(range(10**9), count))
    assert compact(table, verify=False).data_files_compacted == merged
    assert compact(table).outcome == "nothing-to-do"


@pytest.mark.slow
def test_a_large_unsorted_file_is_sorted_by_itself_once(warehouse):
    table = shuffled(warehouse, files=0)
    add_ids(table, np.arange(70_000) * 7919 % 70_000)
    assert compact(table, verify=False).data_files_written == 1
    assert (rows_opened(table, 5) <= 4096, compact(table).outcome) == (True, "nothing-to-do")


@pytest.mark.slow
def test_more_overlap_than_a_group_may_hold_is_sorted_in_shares_and_then_left(warehouse):
    table = shuffled(warehouse, files=0)
    for file in range(6):
        add_ids(table, range(file, 12_000, 6))
    size = table.data_files()[0].size
    sizes = {"max_bytes": round(3.5 * size), "target_file_size": 2 * size, "min_file_size": size // 10}
    compacted = [compact(table, verify=False, min_input_files=2, **sizes).data_files_compacted for _ in range(5)]
    assert (compacted[0], compacted[-1], 1 in check_claims(table)) == (3, 0, True)


def test_status_counts_the_files_that_a_lookup_opens(warehouse):
    table = shuffled(warehouse, files=0)
    for _ in range(5):
        table.append([(0, "a"), (49, "b")])
        table.append([(50, "a"), (99, "b")])
    assert "5.0 on average; a compaction would pay" in eqdv(warehouse, "status", "db.t").stdout
    compact(table)
    assert eqdv(warehouse, "status", "db.t", "--json").json["files"]["files_per_lookup"] == 1


@pytest.mark.parametrize("order", ["bucket[4](id)", "truncate[1](v)"])
def test_sorted_files_whose_bounds_overlap_are_not_sorted_again(warehouse, order):
    table = shuffled(warehouse, rows=100, order=(order, "id"))
    assert compact_and_compare(table, target_file_size=3000).data_files_written > 1
    assert (check_claims(table), compact(table, target_file_size=3000).outcome) == ({1}, "nothing-to-do")


@pytest.mark.parametrize("order", [(), ("id",)], ids=["unsorted", "sorted"])
def test_a_lookup_reads_no_more_after_a_compaction(warehouse, order):
    table, rows = shuffled(warehouse, files=0, order=order), 20_000
    for file in (3, 0, 4, 2, 1):
        add_ids(table, np.arange(file * rows, (file + 1) * rows))
    add_ids(table, [-1, 5 * rows])
    assert compact(table, verify=False).data_files_written == 1
    assert max(rows_opened(table, key) for key in range(0, 5 * rows, 9_999)) <= rows + 2
    entry = max(table.data_files(), key=lambda entry: entry.record_count)
    assert pq.read_metadata(local_path(entry.path)).row_group(0).column(0).has_column_index
    # Java would count each listed row group as a split of 4 MB, and give Spark that many more tasks.
    assert len(list(table.java.newScan().option("read.split.target-size", str(16 << 20)).planTasks())) == 1
    assert entry.java.splitOffsets() is None

    compact(table, verify=False, rewrite_all=True)
    assert max(rows_opened(table, key) for key in range(0, 5 * rows, 9_999)) <= rows + 2

    table.set_properties({"write.parquet.row-group-size-bytes": 128 << 20})
    compact(table, verify=False, rewrite_all=True)
    assert rows_opened(table, 0) == 5 * rows + 2


@pytest.mark.parametrize("order", [(), pytest.param(("id",), marks=pytest.mark.slow)], ids=["unsorted", "sorted"])
def test_a_budget_that_is_too_small_for_any_group_is_named(warehouse, order):
    report = compact(shuffled(warehouse, order=order), max_bytes=100)
    assert (report.commits, report.notes) == (0, ("Left 5 files alone: --max-bytes has no room for them.",))


@pytest.mark.slow
def test_a_property_that_names_a_renamed_column_stops_compaction_and_no_conversion(warehouse):
    table = shuffled(warehouse, order=(), properties={"eqdv.sort-by": "v"})
    table.java.updateSchema().renameColumn("v", "value").commit()
    table.delete(["id"], [1])
    run = eqdv(warehouse, "convert", "db.t", "--compact")
    assert (run.status, "Correct --sort-by or eqdv.sort-by" in run.stderr) == (1, True)
    assert (table.equality_deletes(), len(table.data_files())) == ([], 5)


@pytest.mark.slow
def test_where_and_max_bytes_limit_a_run(warehouse):
    schema = {"id": "long", "at": "timestamp", "region": "string"}
    table = warehouse.create("db.t", schema, partition_by=["day(at)", "region"], version=3)
    days = [(date(2024, 3, day) - date(1970, 1, 1)).days * 86400 * 10**6 for day in (1, 2, 3)]
    for commit in range(7):
        table.append([(commit, at, "eu") for at in days[: 3 if commit < 5 else 1]] + [(commit, days[1], None)])

    def planned(**policy):
        ours = opened(table)
        return Compaction(policy=CompactionPolicy(**policy)).plan(ours, ours.load())

    where = "at >= '2024-03-02T12:00:00' and region = 'eu'"
    folders = sorted(group.folder for group in planned(where=where).groups)
    assert folders == ["at_day=2024-03-02/region=eu", "at_day=2024-03-03/region=eu"]
    assert [len(group.inputs) for group in planned(where="region is null").groups] == [7]
    with pytest.raises(EqdvError, match=r"not a filter on partition columns.*It may name at, region"):
        planned(where="id = 1")

    table.delete_positions({table.data_files()[0]: [0]})
    best = min(planned().groups, key=lambda group: -group.dead_rows)
    limited = planned(max_bytes=best.live_bytes + 3000)
    assert limited.groups[0].folder == best.folder
    assert sum(group.live_bytes for group in limited.groups) <= best.live_bytes + 3000
    assert "--max-bytes has no room" in limited.notes[0]
