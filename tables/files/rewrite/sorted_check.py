"""Check a sorted rewrite: its rows, its row maps and the order that its files claim."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from eqdv.tables.files.rewrite.digest import RowHasher
from eqdv.tables.files.rewrite.permutation import read_permutation
from eqdv.tables.files.rewrite.reader import Input, Rows, scan_rows
from eqdv.tables.files.rewrite.schema import Field, RowSchema
from eqdv.tables.files.rewrite.sorted_copy import LiveRowsWithOrigins, run_bytes
from eqdv.tables.files.sort.external import ExternalSort
from eqdv.tables.files.sort.keys import SortKeys
from eqdv.tables.files.sort.ordering import ASCENDING, is_sorted
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.sort_orders import SortOrder

_ORIGIN = Field(-1, "the row map", "long")


def compare_sorted(
    storage: Storage,
    schema: RowSchema,
    inputs: Sequence[Input],
    outputs: Sequence[Input],
    dead: Mapping[str, BitMap64],
    memory: int,
) -> str | None:
    """How the live rows of the outputs differ from those of the inputs, as a clause, or None if they do not.

    The outputs' rows are sorted back by the origins that their row maps state, and compared with the inputs' in order.
    The origins are compared too, so a row map that would move a delete to another row does not pass.
    """
    paths = [source.file.path for source in inputs]
    live, fields = LiveRowsWithOrigins(paths, dead), (*schema.fields, _ORIGIN)
    before, after = RowHasher(fields), RowHasher(fields)
    scan_rows(storage, inputs, schema, lambda rows: before.add(live(rows)), memory)
    # The origins that have been read from the current output's map, and not yet given to a row.
    unused = np.empty(0, np.int64)
    with ExternalSort(lambda batch: batch.columns[-1:], ASCENDING, run_bytes(memory)) as sort:

        def gather(rows: Rows) -> None:
            nonlocal unused
            while len(unused) < len(rows.batch):
                unused = np.concatenate([unused, next(origins)])
            sort.add(live.with_origins(rows, unused[: len(rows.batch)]))
            unused = unused[len(rows.batch) :]

        for output in outputs:
            permutation = read_permutation(storage, output.file)
            if permutation is None or list(permutation.lengths) != paths:
                return "a new file's row map does not name the files that it replaces"
            origins = permutation.origins()
            scan_rows(storage, [output], schema, gather, memory)
        for batch in sort.sorted_batches():
            after.add(batch)
    return before.digest().difference(after.digest())


def is_in_order(storage: Storage, schema: RowSchema, file: ContentFile, order: SortOrder, memory: int) -> bool:
    narrow = schema.narrowed_to({field.source_id for field in order.fields})
    keys_of, verdicts = SortKeys(narrow.arrow, order.fields), set()
    last_row: list[pa.RecordBatch] = []

    def check(rows: Rows) -> None:
        verdicts.add(is_sorted(keys_of(pa.concat_batches([*last_row, rows.batch])), order.fields))
        last_row[:] = [rows.batch.slice(len(rows.batch) - 1)]

    scan_rows(storage, [Input(file)], narrow, check, memory)
    return all(verdicts)
