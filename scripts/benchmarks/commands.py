"""Commands on a long history and on many tables, each beside the least that it must do. Times are CPU."""

import gc
import shutil
import time
from functools import partial

from benchmarks.cpu import eqdv_cpu
from benchmarks.metadata import MetadataTable
from eqdv import pipeline
from support.oracle import SqliteWarehouse

_SNAPSHOTS, _TABLES = 25_000, 240


def _new_warehouse(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return SqliteWarehouse(folder)


def _least_seconds(call, repeats):
    def seconds():
        gc.collect()  # The last call's table must not serve this one.
        started = time.process_time()
        call()
        return time.process_time() - started

    return min(seconds() for _ in range(1 + repeats))


def on_a_long_history(root, options):
    """The Python API on 25,000 snapshots, beside `config`, which only loads the table."""
    with _new_warehouse(root / "commands-history") as warehouse:
        table = MetadataTable(warehouse, "db.t", columns=1)
        table.append(1)
        table.upsert()
        table.upsert()
        table.lengthen_history(_SNAPSHOTS)
        pipeline.convert("db.t", **table.options)
        functions = {
            "config": pipeline.config,
            "status": pipeline.status,
            "history": pipeline.history,
            "history_of_an_hour": partial(pipeline.history, since="1h"),
            "peek": partial(pipeline.peek, where={"id": 1}),
        }
        seconds = {
            name: _least_seconds(partial(function, "db.t", **table.options), options.repeats)
            for name, function in functions.items()
        }
    return {"cpu_seconds": seconds, "over_config": {name: took / seconds["config"] for name, took in seconds.items()}}


def on_many_tables(root, options):
    """`status` and `expire` for a pattern of 240 small tables, without start-up."""
    with _new_warehouse(root / "commands-tables") as warehouse:
        for number in range(_TABLES):
            table = MetadataTable(warehouse, f"db.t{number}", columns=1)
            table.append(1)
            table.append(1)
        status = eqdv_cpu(warehouse, "status", "db.*")
        expire = eqdv_cpu(warehouse, "expire", "db.*", "--older-than", "0s")
    if [report["snapshots_expired"] for report in expire["reports"]] != [1] * _TABLES:
        raise AssertionError("not every table was expired")
    runs = {"status": status, "expire": expire}
    return {"ms_for_each_table": {name: 1000 * run["cpu_seconds"] / _TABLES for name, run in runs.items()}}
