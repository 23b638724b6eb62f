"""Peak memory of the commands that `memory` leaves out, each in a process of its own. The target is 1,024 MiB."""

import shutil

import numpy as np

from benchmarks.memory import AS_JAVA, documents, text_keys
from benchmarks.metadata import MetadataTable
from benchmarks.processes import measure
from benchmarks.workloads import NAME, uuid_keys
from support.foreign import add_file, numbered, parquet_bytes
from support.oracle import SqliteWarehouse
from support.product import EQDV

# The commands without this flag size their work by the machine's memory, which can only raise their peak.
_LIMIT = ["--memory-limit", "1GiB"]


def _huge_row_group(warehouse, folder):
    text_keys(warehouse, np.arange(12_000_000))
    return [
        ["index", "--build", "--index-location", folder / "index", *_LIMIT],
        ["peek", f"id={uuid_keys(np.arange(1))[0]}"],
        ["convert", "--verify", *_LIMIT],
        ["verify"],
    ]


def _large_values(warehouse, folder):
    table = warehouse.create(NAME, {"id": "long", "v": "string"}, version=3)
    rows = numbered(id=np.arange(1100), v=documents(1100, 1_000_000))
    add_file(table, parquet_bytes(rows, **AS_JAVA), "parquet", len(rows))
    return [["peek", "id=1099"], ["compact", "--rewrite-all", "--verify", *_LIMIT], ["verify"]]


def _long_history(warehouse, folder):
    table = MetadataTable(warehouse, NAME, columns=1)
    table.append(1)
    table.upsert()
    table.upsert()
    table.lengthen_history(100_000)
    return [["convert", *_LIMIT], ["status"], ["history"], ["peek", "id=1"], ["verify"]]


def commands(root, options):
    results = {}
    for build in (_huge_row_group, _large_values, _long_history):
        name = build.__name__.strip("_").replace("_", "-")
        shutil.rmtree(folder := root / f"commands-{name}", ignore_errors=True)
        with SqliteWarehouse(folder) as warehouse:
            results[name] = {
                f"{command}_mib": measure([EQDV, command, NAME, *words, "--json"], warehouse.env).peak_bytes / 2**20
                for command, *words in build(warehouse, folder)
            }
        shutil.rmtree(folder)
    return results
