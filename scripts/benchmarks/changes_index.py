"""What the change feed reads for a commit of ten upserts on 50M rows, with an index and without.

The keys are scattered, so no statistic rules out a file or a row group. The figures are counts of the reads on storage.
"""

import io
import tempfile
from collections import defaultdict
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import NAME
from eqdv.pipeline import build_index
from eqdv.tables.files.storage import TAIL_BYTES
from eqdv.tables.files.stores.local import LocalStore
from support.changes import brief
from support.foreign import add_file, numbered, parquet_bytes
from support.oracle import SqliteWarehouse, local_path
from support.product import convert

_ROWS, _ROWS_PER_FILE, _ROWS_PER_GROUP, _UPSERTS = 50_000_000, 2_000_000, 125_000, 10
# It shares no factor with the number of rows, so each row gets a key of its own.
_SCATTER = 30_901_699


def ten_upserts(root, _options):
    with tempfile.TemporaryDirectory(dir=root) as name, SqliteWarehouse(root / name) as warehouse:
        table, index = (
            warehouse.create(NAME, {"id": "long", "n": "long"}, version=3),
            {"index_location": f"{name}/index"},
        )
        paths = [local_path(_add_rows(table, first)) for first in range(0, _ROWS, _ROWS_PER_FILE)]
        build_index(table.pyiceberg(), key="id", **index)
        start, rows = table.snapshot().id, np.random.default_rng(0).choice(_ROWS, _UPSERTS, replace=False).tolist()
        table.upsert(["id"], [(_key(row), -1) for row in rows])
        expected = {(kind, _key(row), n) for row in rows for kind, n in (("UPDATE_BEFORE", row), ("UPDATE_AFTER", -1))}
        hit = {(paths[row // _ROWS_PER_FILE], row % _ROWS_PER_FILE // _ROWS_PER_GROUP) for row in rows}

        def read(**options):
            reads = defaultdict(list)
            with mock.patch.object(LocalStore, "open", lambda _, path, __: _recording(local_path(path), reads)):
                if set(brief(table, from_=start, **options)) != expected:
                    raise AssertionError("the feed does not have one update for each upsert")
            groups = {(path, group) for path in paths for group in _row_groups_in(path, reads[path])}
            if options and groups != hit:
                raise AssertionError(f"the feed read {len(groups)} row groups, and the upserts hit {len(hit)}")
            return {
                "row_groups": len(groups),
                "data_mb": sum(len(span) for path in paths for span in reads[path]) / 1e6,
                "index_mb": sum(len(span) for path in reads if path.suffix == ".eqix" for span in reads[path]) / 1e6,
            }

        size = {"row_groups": _ROWS // _ROWS_PER_GROUP, "data_mb": sum(path.stat().st_size for path in paths) / 1e6}
        figures = {"table": size, "row_groups_hit": len(hit), "without_index": read(), "with_index": read(**index)}
        convert(warehouse, table, **index)
        return figures | {"with_index_after_conversion": read(**index)}


def _key(row):
    return row * _SCATTER % _ROWS


def _add_rows(table, first):
    rows = np.arange(first, first + _ROWS_PER_FILE)
    data = parquet_bytes(numbered(id=_key(rows), n=rows), row_group_size=_ROWS_PER_GROUP, use_dictionary=False)
    return add_file(table, data, "parquet", len(rows))


def _recording(path, reads):
    """Opens a file, and notes in `reads` each range of bytes that is read."""

    class Recording(io.FileIO):
        def read(self, size=-1):
            start, data = self.tell(), super().read(size)
            reads[path].append(range(start, start + len(data)))
            return data

    return pa.PythonFile(Recording(path), "r")


def _row_groups_in(path, spans):
    """The row groups that some reads touch. A read of the file's end, which has the footer, does not count."""
    footer, tail = pq.read_metadata(path), path.stat().st_size - TAIL_BYTES
    starts = [footer.row_group(group).column(0).data_page_offset for group in range(footer.num_row_groups)]
    ends = [(span.start, span.stop - 1) for span in spans if span and span.start < tail]
    groups = (np.searchsorted(starts, pair, "right") - 1 for pair in ends)
    return {group for first, last in groups for group in range(first, last + 1)}
