"""Holds changed rows until they are compared, in memory up to a limit and in a temporary file beyond it."""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import pyarrow as pa

from eqdv.tables.common.errors import Code, EqdvError, cause

# What Arrow needs for each column of a batch, however few rows the batch has.
_COLUMN_OVERHEAD_BYTES = 256


class Sides(NamedTuple):
    """Some removed rows and some added rows. Each side can be read only once."""

    removed: Iterator[pa.RecordBatch]
    added: Iterator[pa.RecordBatch]
    removed_count: int
    added_count: int
    # The bytes of both sides.
    size: int


class _Spilled(NamedTuple):
    offset: int
    length: int


class _Stored(NamedTuple):
    order: tuple[int, ...]
    rows: int
    size: int
    batch: pa.RecordBatch | _Spilled


class RowBuffer:
    """Removed and added rows in numbered buckets. Threads may add to it.

    The temporary file has no name, so even a kill leaves nothing behind.
    """

    def __init__(self, schema: pa.Schema, memory: int) -> None:
        self._schema = schema
        self._memory_left = memory
        self._stored: dict[tuple[int, bool], list[_Stored]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def add(self, bucket: int, is_insert: bool, batch: pa.RecordBatch, size: int, order: tuple[int, ...] = ()) -> None:
        """`size` is the batch's bytes. A bucket gives its batches back by `order`, whichever thread came first."""
        with self._lock:
            self._memory_left -= size + _COLUMN_OVERHEAD_BYTES * batch.num_columns
            kept = batch if self._memory_left >= 0 else self._spill(batch)
            self._stored[bucket, is_insert].append(_Stored(order, len(batch), size, kept))

    def take(self, bucket: int) -> Sides:
        """Removes a bucket. Its rows must be read before the buffer is closed."""
        removed, added = (self._stored.pop((bucket, is_insert), []) for is_insert in (False, True))
        counts = [sum(stored.rows for stored in side) for side in (removed, added)]
        size = sum(stored.size for stored in removed + added)
        return Sides(self._batches(removed), self._batches(added), counts[0], counts[1], size)

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # On a full disk, closing tries the failed write once more.
                self._file.close()

    def _batches(self, side: Iterable[_Stored]) -> Iterator[pa.RecordBatch]:
        for *_, batch in sorted(side, key=lambda stored: stored.order):
            if isinstance(batch, _Spilled):
                assert self._file is not None
                self._file.seek(batch.offset)
                batch = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(batch.length)), self._schema)
            yield batch

    def _spill(self, batch: pa.RecordBatch) -> _Spilled:
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="eqdv-changes-")  # noqa: SIM115
            spilled = _Spilled(self._file.seek(0, os.SEEK_END), self._file.write(batch.serialize()))
            self._file.flush()
        except OSError as error:
            raise EqdvError(
                Code.STORAGE,
                f"The changed rows do not fit in memory, and a temporary file in {tempfile.gettempdir()} cannot be "
                f"written: {error.strerror or cause(error)}. Set TMPDIR to a folder with room.",
            ) from error
        return spilled
