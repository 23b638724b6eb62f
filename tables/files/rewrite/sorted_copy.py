"""Copy data files' live rows into Parquet files of a target size, sorted."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from eqdv.tables.files.positions import to_numpy
from eqdv.tables.files.rewrite.copy import Copied, Copy
from eqdv.tables.files.rewrite.maps import dead_between
from eqdv.tables.files.rewrite.permutation import Origins, PermutationWriter, origins_of
from eqdv.tables.files.rewrite.reader import Input, Rows, scan_rows
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.rewrite.writer import COPY_BYTES
from eqdv.tables.files.sort.external import ExternalSort, KeysOf
from eqdv.tables.files.sort.keys import SortKeys
from eqdv.tables.files.sort.ordering import ASCENDING
from eqdv.tables.files.sort.z_order import ZOrderKeys, ZOrderSample
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.sort_orders import UNSORTED, SortOrder

# The sort holds about two runs, beside the reader's batches or the writer's row groups.
_RUNS_IN_MEMORY = 8


def run_bytes(memory: int) -> int:
    """The size of the runs of a sort that has this much memory."""
    return min(memory, COPY_BYTES) // _RUNS_IN_MEMORY


def sort_rows(copy: Copy) -> Copied:
    """Like `copy_rows`, but in the arrangement's order. Each row's origin goes through the sort as a last column."""
    storage, schema, inputs, dead, memory = copy.storage, copy.schema, copy.inputs, copy.dead, copy.memory
    order = copy.arrangement.order
    assert order
    keys = SortKeys(schema.arrow, order.fields)
    keys_of: KeysOf = _z_order_keys(storage, schema, inputs, order, memory) if order.is_z_order else keys
    lengths = {source.file.path: 0 for source in inputs}
    with ExternalSort(keys_of, ASCENDING if order.is_z_order else order.fields, run_bytes(memory)) as sort:
        with_origins = LiveRowsWithOrigins(list(lengths), dead)

        def gather(rows: Rows) -> None:
            lengths[rows.path] = rows.stop
            sort.add(with_origins(rows))

        uses_mapping = scan_rows(storage, inputs, schema, gather, memory)
        # The sort has half of the memory.
        with copy.open_writer(lambda: PermutationWriter(lengths), sort.rows, min(memory, COPY_BYTES) // 2) as writer:
            for batch in sort.sorted_batches():
                width = max(1, batch.nbytes // len(batch))
                while len(batch):
                    piece = batch.slice(0, writer.room(width))
                    batch = batch.slice(len(piece))
                    writer.add(piece.remove_column(piece.num_columns - 1), piece.columns[-1].to_numpy())
            outputs = writer.finish()
    claimed = UNSORTED if keys.has_invalid_text else order.id
    dropped = {path: dead_between(dead[path], 0, length) for path, length in lengths.items()}
    return Copied([output._replace(sort_order_id=claimed) for output in outputs], dropped, uses_mapping, lengths)


class LiveRowsWithOrigins:
    """Leaves the dead rows out of each batch of a scan, and appends a column of the others' origins."""

    def __init__(self, paths: Sequence[str], dead: Mapping[str, BitMap64]) -> None:
        self._indices, self._dead = {path: index for index, path in enumerate(paths)}, dead
        self._current = "", to_numpy(BitMap64())

    def __call__(self, rows: Rows) -> pa.RecordBatch:
        return self.with_origins(rows, origins_of(self._indices[rows.path], np.arange(rows.start, rows.stop)))

    def with_origins(self, rows: Rows, origins: Origins) -> pa.RecordBatch:
        if self._current[0] != rows.path:
            self._current = rows.path, to_numpy(self._dead.get(rows.path, BitMap64()))
        return rows._replace(batch=rows.batch.append_column("origin", pa.array(origins))).without(self._current[1])


def _z_order_keys(
    storage: Storage, schema: RowSchema, inputs: Sequence[Input], order: SortOrder, memory: int
) -> ZOrderKeys:
    """Fit the curve to the group's rows. This reads the order's columns, and no others."""
    narrow = schema.narrowed_to({field.source_id for field in order.fields})
    sample = ZOrderSample(SortKeys(narrow.arrow, order.fields))
    scan_rows(storage, inputs, narrow, lambda rows: sample.add(rows.batch), memory)
    return ZOrderKeys(SortKeys(schema.arrow, order.fields), sample.quantiles())
