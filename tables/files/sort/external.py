"""Sort any number of rows in bounded memory.

Rows are gathered until the memory is full, sorted, and spilled to a temporary file as a run of small blocks. The merge
reads the blocks of all runs in the order of their first keys. A row that sorts before the first key of the next unread
block is then in its final place, so at most one block of each run is carried over from one step to the next. A step
holds half a run of rows, counting those that were carried over, so its memory does not depend on the number of runs.

The spill file has no name, so it is gone when the process ends, even if that is killed.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.common.memory import release_freed_memory
from eqdv.tables.files.sort.ordering import sort_indices
from eqdv.tables.spec.sort_orders import SortField

KeysOf = Callable[[pa.RecordBatch], list[pa.Array]]

# The most runs that are merged at once. One block of each fills at most half of a merge step.
_MOST_RUNS = 32
_BLOCKS_PER_RUN = 4 * _MOST_RUNS
# Sorted rows are handed on in about this many batches for each run's worth.
_BATCHES_PER_RUN = 16
# More batches than this in a run are too small to be spilled one by one.
_MOST_BATCHES_UNJOINED = 64
# Sorting takes this much for each row, beside the row itself.
_BYTES_PER_INDEX = 24
_SPILL_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


@contextmanager
def temporary_disk() -> Iterator[None]:
    """Explains a failure to use a temporary file, which would otherwise be blamed on the table's storage."""
    try:
        yield
    except OSError as error:
        problem = f"A sort could not use its temporary file ({cause(error)})."
        raise EqdvError(Code.STORAGE, f"{problem} Set TMPDIR to a folder with room, or use --sort-by none.") from error


class _Block(NamedTuple):
    """Consecutive rows of a run, in the spill file."""

    offset: int
    length: int
    decoded_bytes: int


class _Run(NamedTuple):
    blocks: list[_Block]
    # For each key column, its value in the first row of each block.
    first_keys: list[pa.Array]


class ExternalSort(ExitStack):
    """Takes batches in any order, and gives their rows back sorted, in about twice `run_bytes` of memory."""

    def __init__(self, keys_of: KeysOf, fields: Sequence[SortField], run_bytes: int) -> None:
        super().__init__()
        self._keys_of, self._fields, self._run_bytes = keys_of, fields, run_bytes
        self._gathered: list[pa.RecordBatch] = []
        self._gathered_bytes = 0
        self._runs: list[_Run] = []
        self.rows = 0

    @cached_property
    def _spill_file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(prefix="eqdv-sort-"))

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self._gathered.append(batch)
            self._gathered_bytes += _decoded_bytes(batch)
            self.rows += len(batch)
        if self._gathered_bytes >= self._run_bytes:
            self._runs.append(self._spill(self._sort_gathered()))

    def sorted_batches(self) -> Iterator[pa.RecordBatch]:
        """All the rows that were added, in batches of which none is empty."""
        if not self._runs:
            return self._sort_gathered()
        if self._gathered:
            self._runs.append(self._spill(self._sort_gathered()))
        # The merge allocates other sizes than the runs did, so the allocators would hold on to both.
        pa.default_memory_pool().release_unused()
        release_freed_memory()
        while (excess := len(self._runs) - _MOST_RUNS) > 0:
            count = min(excess + 1, _MOST_RUNS)
            self._runs = [*self._runs[count:], self._spill(self._merge(self._runs[:count]))]
        return self._merge(self._runs)

    def _sort_gathered(self) -> Iterator[pa.RecordBatch]:
        batches, self._gathered, self._gathered_bytes = self._gathered, [], 0
        if not batches:
            return
        indices = sort_indices(_concatenate(list(map(self._keys_of, batches))), self._fields)
        # Rows that are in order already, as those of a sorted file are, need not be copied.
        if (indices[1:] > indices[:-1]).all() and len(batches) <= _MOST_BATCHES_UNJOINED:
            yield from batches
        else:
            rows = pa.concat_batches(batches)
            batches.clear()
            yield from self._take(rows, indices)

    def _take(self, rows: pa.RecordBatch, indices: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        """The rows at the indices, a few at a time, so that they are never all in memory twice."""
        step = max(1, self._run_bytes // _BATCHES_PER_RUN * len(rows) // max(rows.nbytes, len(rows)))
        for start in range(0, len(indices), step):
            yield rows.take(indices[start : start + step])

    def _spill(self, batches: Iterator[pa.RecordBatch]) -> _Run:
        blocks: list[_Block] = []
        first_keys = []
        for batch in batches:
            pieces = list(_split(batch, max(1, self._run_bytes // _BLOCKS_PER_RUN)))
            blocks += map(self._write, pieces)
            first_keys.append(self._keys_of(batch.take(np.cumsum([0, *map(len, pieces[:-1])]))))
        return _Run(blocks, _concatenate(first_keys))

    def _write(self, rows: pa.RecordBatch) -> _Block:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=_SPILL_OPTIONS) as writer:
            writer.write_batch(rows)
        with temporary_disk():
            offset = self._spill_file.seek(0, 2)
            length = self._spill_file.write(sink.getvalue())
            self._spill_file.flush()
        return _Block(offset, length, _decoded_bytes(rows))

    def _read(self, block: _Block) -> pa.RecordBatch:
        with temporary_disk():
            self._spill_file.seek(block.offset)
            return pa.ipc.open_stream(self._spill_file.read(block.length), options=_READ_OPTIONS).read_next_batch()

    def _merge(self, runs: Sequence[_Run]) -> Iterator[pa.RecordBatch]:
        blocks = [block for run in runs for block in run.blocks]
        first_keys = _concatenate([run.first_keys for run in runs])
        order = sort_indices(first_keys, self._fields).tolist()
        loaded, loaded_bytes = [], 0
        for current, following in zip(order, [*order[1:], None], strict=True):
            loaded.append(self._read(blocks[current]))
            loaded_bytes += blocks[current].decoded_bytes
            if following is not None and loaded_bytes < self._run_bytes // 2:
                continue
            rows, loaded, loaded_bytes = pa.concat_batches(loaded), [], 0
            keys = self._keys_of(rows)
            if following is not None:
                # The next block's first key is sorted with the rows. It comes last among its equals.
                keys = _concatenate([keys, [key.slice(following, 1) for key in first_keys]])
            indices = sort_indices(keys, self._fields)
            final = len(rows) if following is None else int(indices.argmax())
            yield from self._take(rows, indices[:final])
            loaded += self._take(rows, indices[final + 1 :])
            # Rows that are larger than a block may leave more behind. A step still reads enough to be worth its sort.
            loaded_bytes = min(sum(map(_decoded_bytes, loaded)), self._run_bytes // 4)
            del rows, keys, indices


def _decoded_bytes(rows: pa.RecordBatch) -> int:
    """The memory that the rows take while they are sorted."""
    return int(rows.nbytes) + _BYTES_PER_INDEX * len(rows)


def _split(batch: pa.RecordBatch, most_bytes: int) -> Iterator[pa.RecordBatch]:
    """Divides a batch until each piece is small enough or a single row. Rows may differ widely in size."""
    if len(batch) == 1 or (size := batch.nbytes) <= most_bytes:
        yield batch
        return
    rows = -(-len(batch) // (size // most_bytes + 1))
    for start in range(0, len(batch), rows):
        yield from _split(batch.slice(start, rows), most_bytes)


def _concatenate(parts: Sequence[Sequence[pa.Array]]) -> list[pa.Array]:
    return [pa.concat_arrays(column) for column in zip(*parts, strict=True)]
