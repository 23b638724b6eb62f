"""Peak memory on tables of awkward shapes, each under `--memory-limit 1GiB` in a process of its own."""

import json
import shutil
import threading
import time
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.processes import measure, resident_mib
from benchmarks.workloads import NAME, uuid_keys
from support.foreign import add_file, avro_bytes, numbered, orc_bytes, parquet_bytes
from support.oracle import SqliteWarehouse
from support.product import EQDV, start_eqdv

_LIMIT = ["--memory-limit", "1GiB", "--json"]
_COMPACT, _CONVERT, _STREAM = ["compact", NAME, "--rewrite-all"], ["convert", NAME], ["stream", NAME]
_LONGEST_CYCLE_SECONDS = 600
# Like Java, Arrow then looks at a page's size after every hundred values.
AS_JAVA = {"compression": "zstd", "write_batch_size": 100, "store_schema": False}


def documents(count, size):
    """Distinct texts that compress well, as documents do."""
    return pa.array((f"{number:010d}" * (size // 10) for number in range(count)), pa.string())


def _five_files(warehouse, values, format="parquet", **options):
    table = warehouse.create(NAME, {"id": "long", "v": "string"}, version=3)
    rows = numbered(id=np.arange(len(values)), v=values)
    data = parquet_bytes(rows, **AS_JAVA | options) if format == "parquet" else orc_bytes(rows, compression="zstd")
    for _ in range(5):
        add_file(table, data, format, len(rows))


def _nulls_then_documents(warehouse):
    _five_files(warehouse, pa.concat_arrays([pa.nulls(1024, pa.string()), documents(12_000, 100_000)]))


def _large_values(warehouse):
    _five_files(warehouse, documents(1100, 1_000_000))


def _one_page(warehouse):
    """No reader can divide a page, so this one is refused."""
    _five_files(warehouse, documents(1100, 1_000_000), write_batch_size=1024)


def _expanding_dictionary(warehouse):
    indices = np.repeat(np.int32([0, 1]), [100_000, 4000])
    _five_files(warehouse, pa.DictionaryArray.from_arrays(indices, ["short", "x" * 100_000]))


def _orc_documents(warehouse):
    _five_files(warehouse, documents(1500, 100_000), "orc")


def _wide_rows(warehouse):
    rows, names = 150_000, [f"c{number}" for number in range(1000)]
    table = warehouse.create(NAME, dict.fromkeys(names, "long"), version=3)
    data = parquet_bytes(numbered(**dict.fromkeys(names, np.arange(rows) % 100)), **AS_JAVA)
    add_file(table, data, "parquet", rows)


def _delete(table, keys):
    add_file(table, parquet_bytes(numbered(id=keys)), "parquet", len(keys), equality_ids=[1])


def text_keys(warehouse, numbers):
    table, keys = warehouse.create(NAME, {"id": "string"}, version=3), uuid_keys(numbers)
    add_file(table, parquet_bytes(numbered(id=keys), row_group_size=len(keys), **AS_JAVA), "parquet", len(keys))
    _delete(table, keys[:1])


def _wide_avro(warehouse):
    names = [f"c{number}" for number in range(300)]
    table = warehouse.create(NAME, dict.fromkeys(names, "long"), version=3)
    fields = [{"name": name, "type": ["null", "long"], "field-id": n} for n, name in enumerate(names, 1)]
    first = avro_bytes(fields, [], codec="deflate", sync_marker=b"s" * 16)
    some = avro_bytes(
        fields, (dict.fromkeys(names, 1000 + n) for n in range(1000)), codec="deflate", sync_marker=b"s" * 16
    )
    add_file(table, first + some[len(first) :] * 150, "avro", 150_000)
    _delete(table, [1000])


SHAPES = {
    "nulls-then-documents": (_nulls_then_documents, _COMPACT),
    "large-values": (_large_values, _COMPACT),
    "one-page": (_one_page, _COMPACT),
    "expanding-dictionary": (_expanding_dictionary, _COMPACT),
    "orc-documents": (_orc_documents, _COMPACT),
    "wide-rows": (_wide_rows, _COMPACT),
    "hot-key": (partial(text_keys, numbers=np.zeros(5_000_000, np.int64)), _STREAM),
    "wide-avro": (_wide_avro, _CONVERT),
    "huge-row-group": (lambda warehouse: text_keys(warehouse, np.arange(12_000_000)), _CONVERT),
}


def _first_cycle(warehouse, words):
    """A stream's first report, and its peak memory until then."""
    with start_eqdv(warehouse, *words, stderr=None) as stream:
        timer = threading.Timer(_LONGEST_CYCLE_SECONDS, stream.kill)
        timer.start()
        try:
            return json.loads(stream.stdout.readline()), resident_mib(stream.pid, "VmHWM")
        finally:
            timer.cancel()
            stream.terminate()


def _run(warehouse, words, is_refused):
    started = time.perf_counter()
    if words == _STREAM:
        report, peak = _first_cycle(warehouse, [*words, *_LIMIT])
    else:
        run = measure(["sh", "-c", '"$@" || true', "sh", EQDV, *words, *_LIMIT], warehouse.env)
        report, peak = run.result, run.peak_bytes / 2**20
    outcome = report["error"]["code"] if report.get("error") else report["outcome"]
    if outcome != ("memory-limit" if is_refused else "committed"):
        raise AssertionError(report)
    return {"peak_mib": peak, "seconds": time.perf_counter() - started}


def shapes(root, options):
    """`--shape` chooses among them. The target for each is 1,024 MiB."""
    results = {}
    for name in options.shape or SHAPES:
        build, words = SHAPES[name]
        shutil.rmtree(folder := root / f"memory-{name}", ignore_errors=True)
        with SqliteWarehouse(folder) as warehouse:
            build(warehouse)
            results[name] = _run(warehouse, words, is_refused=build is _one_page)
        shutil.rmtree(folder)
    return results
