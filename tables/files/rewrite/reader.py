"""Read every column of some data files, in order, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.memory import working_memory
from eqdv.tables.files.avro import AvroFile
from eqdv.tables.files.batches import batch_bytes
from eqdv.tables.files.orc import OrcFile
from eqdv.tables.files.parquet import ParquetFile
from eqdv.tables.files.reader import explained
from eqdv.tables.files.rewrite.evolution import Evolution
from eqdv.tables.files.rewrite.schema import RowSchema, leaves
from eqdv.tables.files.storage import Storage, of_other_files
from eqdv.tables.files.stored import FileSchema, UnsupportedFile
from eqdv.tables.spec import limits
from eqdv.tables.spec.entries import ContentFile

FORMATS = ("parquet", "orc", "avro")
# Files up to this size are fetched whole, ahead of their turn: on an object store they cost little but latency.
_SMALL_BYTES = limits.MIB
_MOST_ROWS = 1 << 17

_Begin = Callable[[FileSchema], Evolution]
# Batches in the table's schema, each after the position of its first row.
_Columns = Iterator[tuple[int, list[pa.Array]]]


class Input(NamedTuple):
    file: ContentFile
    first_row_id: int | None = None
    # The positions that the caller needs, if not all. Batches and Parquet row groups that hold none are left out.
    wanted: BitMap64 | None = None

    def wants_any(self, start: int, stop: int) -> bool:
        return self.wanted is None or self.wanted.range_cardinality(start, stop) > 0


class Rows(NamedTuple):
    """Consecutive rows of a file, the dead ones too."""

    path: str
    start: int
    batch: pa.RecordBatch

    @property
    def stop(self) -> int:
        return self.start + len(self.batch)

    def without(self, dead: NDArray[np.int64]) -> pa.RecordBatch:
        """`dead` holds positions in the file, in order."""
        first, last = np.searchsorted(dead, (self.start, self.stop))
        if first == last:
            return self.batch
        alive = np.ones(len(self.batch), bool)
        alive[dead[first:last] - self.start] = False
        return self.batch.filter(alive)


def scan_rows(
    storage: Storage,
    inputs: Sequence[Input],
    schema: RowSchema,
    visit: Callable[[Rows], object],
    memory: int | None = None,
) -> bool:
    """Call `visit` on each batch of each file. Returns whether the rows depend on the table's name mapping.

    A batch takes about `batch_bytes(memory)` at most, unless it is a single row. A file that cannot be decoded within
    `memory` is refused.
    """
    memory = memory or working_memory(None)

    def fetch_if_small(file: ContentFile) -> pa.Buffer | None:
        def whole(source: pa.NativeFile) -> pa.Buffer | None:
            return source.read_buffer() if source.size() <= _SMALL_BYTES else None

        return storage.with_file(file.path, whole, file.size) if file.size <= _SMALL_BYTES else None

    files, target, uses_mapping = [source.file for source in inputs], schema.arrow, False
    for source, fetched in zip(
        inputs, storage.each(fetch_if_small, files, files[0].path if files else ""), strict=True
    ):
        scan = _Scan(source, schema, target, of_other_files()(visit) if fetched is None else visit, memory)
        if fetched is None:
            storage.with_file(source.file.path, scan.run, source.file.size)
        else:
            scan.run(pa.BufferReader(fetched))
        uses_mapping |= scan.uses_mapping
    return uses_mapping


def find_unsupported(storage: Storage, inputs: Sequence[Input], schema: RowSchema) -> dict[str, str]:
    """Read the files through, and return the reason for each that the allow-list refuses, by path."""

    def reason_for(file: ContentFile) -> str | None:
        try:
            scan_rows(storage, [Input(file)], schema, lambda _: None)
        except UnsupportedFile as error:
            return error.reason
        except EqdvError as error:
            # A file that is damaged or missing fails the next rewrite, which reports it.
            if error.code == Code.UNSUPPORTED:
                return error.message.replace(f"The file {file.path}", "each").rstrip(".")
        return None

    files = [source.file for source in inputs]
    reasons = storage.each(reason_for, files, files[0].path, sum(file.size for file in files))
    return {file.path: reason for file, reason in zip(files, reasons, strict=True) if reason}


class _Scan:
    """One file's read."""

    def __init__(
        self, source: Input, schema: RowSchema, target: pa.Schema, visit: Callable[[Rows], object], memory: int
    ) -> None:
        self._source, self._schema, self._target, self._visit, self._memory = source, schema, target, visit, memory
        self._visited, self.uses_mapping = 0, False

    def run(self, opened: pa.NativeFile) -> None:
        """Visit the rows. Storage calls this again after renewing its credentials, so visited rows are skipped."""
        for rows in self._rows(opened):
            if rows.stop > self._visited:
                start = max(self._visited, rows.start)
                self._visit(Rows(rows.path, start, rows.batch.slice(start - rows.start)))
                self._visited = rows.stop

    def _begin(self, stored: FileSchema) -> Evolution:
        self.uses_mapping = not stored.has_ids
        return Evolution(self._schema, self._target, stored)

    def _rows(self, opened: pa.NativeFile) -> Iterator[Rows]:
        source, file = self._source, self._source.file
        with explained(file):
            for start, columns in _READERS[file.format](opened, source, self._schema, self._begin, self._memory):
                stop = start + len(columns[0])
                if source.wants_any(start, stop):
                    if self._schema.has_lineage:
                        columns[-2:] = _lineage(source, start, *columns[-2:])
                    yield Rows(file.path, start, pa.RecordBatch.from_arrays(columns, schema=self._target))
                if not source.wants_any(stop, limits.ROWS_PER_FILE):
                    return


def _lineage(source: Input, position: int, row_ids: pa.Array, last_updated: pa.Array) -> tuple[pa.Array, pa.Array]:
    """What a reader sees: a stored value, or else the one that the row inherits from its file's entry."""
    rows = len(row_ids)
    if source.first_row_id is not None and row_ids.null_count:
        first = source.first_row_id + position
        row_ids = _or_inherited(row_ids, pa.arange(first, first + rows))
    if last_updated.null_count:
        inherited = pa.repeat(pa.scalar(source.file.sequence_number, pa.int64()), rows)
        last_updated = _or_inherited(last_updated, inherited)
    return row_ids, last_updated


def _or_inherited(stored: pa.Array, inherited: pa.Array) -> pa.Array:
    return inherited if stored.null_count == len(stored) else pc.coalesce(stored, inherited)


def _most_rows(evolution: Evolution, memory: int) -> int:
    """How many rows fit in a batch if the file has none of their columns, so that all are filled in."""
    return max(1, min(_MOST_ROWS, batch_bytes(memory) // evolution.filled_row_bytes))


def _evolved(evolution: Evolution, batches: Iterable[tuple[list[pa.Array], int]], position: int) -> _Columns:
    for columns, rows in batches:
        yield position, evolution.apply(columns, rows)
        position += rows


def _parquet(opened: pa.NativeFile, source: Input, schema: RowSchema, begin: _Begin, memory: int) -> _Columns:
    parquet = ParquetFile(opened, source.file)
    evolution = begin(parquet.schema)
    indices = [leaf for place in evolution.wanted for leaf in parquet.schema.fields[place].leaves]
    for group, (start, stop) in enumerate(pairwise([0, *accumulate(parquet.group_rows)])):
        if source.wants_any(start, stop):
            batches = parquet.batches(group, [indices] if indices else [], _most_rows(evolution, memory), memory)
            yield from _evolved(evolution, batches, start)


def _by_field(opened: OrcFile | AvroFile, begin: _Begin, memory: int) -> _Columns:
    evolution = begin(opened.schema)
    paths = [[opened.schema.fields[place]] for place in evolution.wanted]
    return _evolved(evolution, opened.batches(paths, _most_rows(evolution, memory), memory), 0)


def _orc(opened: pa.NativeFile, source: Input, schema: RowSchema, begin: _Begin, memory: int) -> _Columns:
    return _by_field(OrcFile(opened, source.file, (path[-1].kind for path in leaves(schema.columns))), begin, memory)


def _avro(opened: pa.NativeFile, source: Input, schema: RowSchema, begin: _Begin, memory: int) -> _Columns:
    return _by_field(AvroFile(opened, source.file), begin, memory)


_READERS = dict(zip(FORMATS, (_parquet, _orc, _avro), strict=True))
