"""Sorted compaction: what a lookup opens, a week of upserts, and a full sort beside DuckDB's and Spark's."""

import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pyarrow.parquet as pq

import eqdv.pipeline as api
from benchmarks.processes import convert, measure
from benchmarks.week import WORKLOAD, play_week
from benchmarks.workloads import NAME, Bench, Workload, bench
from support.engines import duck
from support.engines.spark import spark
from support.oracle import SqliteWarehouse, local_path
from support.product import EQDV
from support.sorting import set_sort_order

_SORT = [EQDV, "compact", NAME, "--rewrite-all", "--sort-by", "id", "--memory-limit", "1GiB", "--json"]
# DuckDB applies no deletes, and writes no row lineage, no metrics and no commit.
_DUCKDB_COPY = """
import duckdb, sys
output, *inputs = sys.argv[1:]
db = duckdb.connect(config={"memory_limit": "700MB", "temp_directory": output + ".spill"})
db.execute("SET enable_progress_bar = false")
db.sql("FROM read_parquet(?) ORDER BY id", params=[inputs]).write_parquet(output, compression="zstd")
print("{}")
"""
_QUERIES = {
    "lookup": "SELECT sum(version) AS versions FROM {table} WHERE id = '{key}'",
    "range": "SELECT sum(version) AS versions FROM {table} WHERE id >= '{key}' AND id < '{prefix}g'",
}
_KEYS, _TURNS = 9, 3


@contextmanager
def _new_table(root, workload):
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as folder, SqliteWarehouse(Path(folder)) as warehouse:
        yield Bench(warehouse, workload).fill()


def _run(action, table, **options):
    return action(NAME, catalog=table.warehouse.name, catalog_properties=table.warehouse.properties, **options)


def _upsert_and_compact(table, upserts):
    table.upsert(upserts)
    _run(api.convert, table)
    _run(api.compact, table)


def _rows_opened(table):
    """The rows, dead ones too, of the row groups whose bounds hold a key, on average over the keys."""
    keys, rows = np.linspace(0, table.workload.rows - 1, 1000), 0
    for entry in table.table.data_files():
        footer = pq.read_metadata(local_path(entry.path))
        for group in map(footer.row_group, range(footer.num_row_groups)):
            bounds = group.column(0).statistics
            rows += group.num_rows * ((bounds.min <= keys) & (keys <= bounds.max)).mean()
    return float(rows)


def lookups(root, options):
    """4M ascending keys in 32 files: one run without and one with a sort order, and then 30 upserts of 5% each."""
    with _new_table(root, Workload(4_000_000, 0, 0, rows_per_file=125_000)) as table:
        fresh = _rows_opened(table)
        with table.borrowed():
            _run(api.compact, table)
            unsorted = _rows_opened(table) / fresh
        set_sort_order(table.table, "id")
        _run(api.compact, table)
        after_one_run, churned, second_runs = _rows_opened(table) / fresh, [], 0
        for _ in range(30):
            _upsert_and_compact(table, 200_000)
            churned.append(_rows_opened(table) / fresh)
            second_runs += _run(api.compact, table, dry_run=True).groups_planned
        table.check_rows()
    return {
        "rows_opened_over_fresh": {"unsorted": unsorted, "sorted": after_one_run},
        "during_the_upserts": {"mean": fmean(churned), "worst": max(churned), "last": churned[-1]},
        "groups_for_a_second_run": second_runs,
    }


def _mb_rewritten_in_a_week(table):
    days = play_week(table)
    days.finish()
    return days.file_figures()["mb_written_by_eqdv"]["parquet"]


def week(root, options):
    """An unsorted table and a sorted one go through the `week` case. A third is sorted afresh, and gets no upserts.

    DuckDB parses the whole metadata file for each query, so the week's snapshots cost it time whatever the data files
    are. To show that part, the aged table is also compared with itself after a full sort, which keeps its snapshots.
    """
    new_table = partial(_new_table, root, WORKLOAD)
    with new_table() as unsorted, new_table() as aged, new_table() as fresh:
        for table in (aged, fresh):
            set_sort_order(table.table, "id")
        _run(api.compact, fresh, rewrite_all=True)
        unsorted_mb, sorted_mb = map(_mb_rewritten_in_a_week, (unsorted, aged))
        ids = pq.read_table(local_path(fresh.table.data_files()[0].path), columns=["id"])["id"]
        keys = ids.take(np.linspace(1000, len(ids) - 1000, _KEYS, dtype=int)).to_pylist()
        folder = aged.warehouse.root.parent
        aged.warehouse.register(f"{NAME}_fresh", fresh.table.metadata_location)
        with spark(folder / "spark", aged.warehouse.pyiceberg(), memory="2g") as session:
            in_spark = _aged_over_fresh(session.sql, [NAME, f"{NAME}_fresh"], keys)
        return {
            "data_files": len(aged.table.data_files()),
            "mb_rewritten": {"unsorted": unsorted_mb, "sorted": sorted_mb},
            "bytes_rewritten_over_unsorted": sorted_mb / unsorted_mb,
            "spark_aged_over_fresh": in_spark,
            **_in_duckdb(folder, aged, fresh, keys),
        }


def _in_duckdb(folder, aged, fresh, keys):
    def current_scan(table):
        return f"iceberg_scan('{local_path(table.table.metadata_location)}')"

    aged_scan = current_scan(aged)
    _run(api.compact, aged, rewrite_all=True)
    with duck.session(folder) as sql:
        return {
            f"duckdb_aged_over_{name}": _aged_over_fresh(sql, [aged_scan, current_scan(table)], keys)
            for name, table in (("fresh", fresh), ("itself_sorted_afresh", aged))
        }


def _aged_over_fresh(sql, tables, keys):
    """For each kind of query, the median over the keys. A range holds up to a 256th of the rows."""

    def seconds(query, table, key):
        started = time.perf_counter()
        sql(query.format(table=table, key=key, prefix=key[:2]))
        return time.perf_counter() - started

    def ratio(query, key):
        turns = [[seconds(query, table, key) for table in tables] for _ in range(_TURNS)]
        aged, fresh = map(min, zip(*turns, strict=True))
        return aged / fresh

    return {name: median(ratio(query, key) for key in keys) for name, query in _QUERIES.items()}


def _figures(runs):
    return {
        "process_seconds": median(run.seconds for run in runs),
        "cpu_seconds": median(run.cpu_seconds for run in runs),
        "peak_mib": max(run.peak_bytes for run in runs) / 2**20,
    }


def _sort(table, *, checked):
    with table.borrowed():
        if table.workload.commits:
            convert(table)
        run = measure(_SORT, table.warehouse.env)
        if checked:
            table.check_rows()
    return run


def _duckdb_copy(table):
    with tempfile.TemporaryDirectory(dir=table.warehouse.root.parent) as folder:
        inputs = [local_path(entry.path) for entry in table.table.data_files()]
        return measure([sys.executable, "-c", _DUCKDB_COPY, Path(folder, "sorted.parquet"), *inputs])


def full_sort(root, options):
    """Of `backlog`, once it has vectors. The runs take turns."""
    with bench(root, "backlog") as table:
        turns = [(_sort(table, checked=turn == 0), _duckdb_copy(table)) for turn in range(options.repeats)]
    ours, copy = map(_figures, zip(*turns, strict=True))
    ratios = {key: ours[key] / copy[key] for key in ("process_seconds", "cpu_seconds")}
    return {"eqdv": ours, "duckdb": copy, "eqdv_over_duckdb": ratios}


def beside_spark(root, options):
    """One run each. Spark's time is that of the procedure alone, in a session that has started."""
    with bench(root, "backlog") as table:
        ours = _figures([_sort(table, checked=False)])
        with table.borrowed():
            convert(table)
            with spark(root / "spark", table.warehouse.pyiceberg(), memory="4g") as session:
                session.sql(f"SELECT count(*) FROM {NAME}.snapshots")
                how = "strategy => 'sort', sort_order => 'id', options => map('rewrite-all', 'true')"
                seconds = session.sql(f"CALL system.rewrite_data_files(table => '{NAME}', {how})").seconds
                theirs = {"seconds": seconds, "peak_mib": session.peak_memory() / 2**20}
    return {"eqdv": ours, "spark": theirs, "spark_over_process": seconds / ours["process_seconds"]}


def scaling(root, options):
    """Text keys in random order, so that every run of the sort overlaps every other. One run each."""
    results = {}
    for name, workload in (("2m", 2_000_000), ("20m", 20_000_000)):
        with _new_table(root, Workload(workload, 0, 0, strings=True)) as table:
            results[name] = _figures([_sort(table, checked=False)])
    small, big = results.values()
    return results | {"growth": {key: big[key] / small[key] for key in small}}
