"""The row map: where each row of a rewritten file came from.

A sorted file has version 2, which `permutation.py` describes. Any other file holds some ranges of its inputs, in order,
less the rows that were dead. So a row's new position is its range's offset, plus its distance from the range's start,
less the dropped rows before it.

The map lies inside the file that it describes, after the last row group. It therefore needs no history, lasts
exactly as long as that file, and cannot become an orphan file. Readers never fetch it: the footer holds only its place.

Version 1 is an Arrow IPC stream of `_SCHEMA`, in one Zstandard frame with a checksum. `dropped` is a 64-bit
Roaring bitmap in the portable format. The footer's `eqdv.compaction-map` is `VERSION:OFFSET:LENGTH`.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.tables.common.errors import cause, corrupt
from eqdv.tables.files.positions import to_bitmap, to_numpy
from eqdv.tables.files.reader import explained
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec import limits
from eqdv.tables.spec.entries import ContentFile

# The end of the name of a file that has a row map, so that its manifest entry shows this without opening the file.
SUFFIX = "-compacted.parquet"
FOOTER_KEY = "eqdv.compaction-map"
VERSION = 1

_SCHEMA = pa.schema({"path": pa.string(), "start": pa.int64(), "stop": pa.int64(), "dropped": pa.large_binary()})
_ROW_TYPE = pa.struct(_SCHEMA)


class Span(NamedTuple):
    """The positions from `start` up to `stop` of an input, of which `dropped` were not copied."""

    path: str
    start: int
    stop: int
    dropped: BitMap64

    @property
    def rows(self) -> int:
        return self.stop - self.start - len(self.dropped)

    def move(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each position's index among the span's copied rows, or -1 if that row was not copied."""
        dropped = np.append(to_numpy(self.dropped), self.stop)
        before = np.searchsorted(dropped[:-1], positions)
        is_copied = (self.start <= positions) & (positions < self.stop) & (dropped[before] != positions)
        return np.where(is_copied, positions - self.start - before, -1)


RowMap = Sequence[Span]


def offsets(spans: RowMap) -> list[int]:
    """The position in the new file at which each span begins."""
    return [0, *accumulate(span.rows for span in spans)][:-1]


def remap(spans: RowMap, positions: Mapping[str, BitMap64]) -> BitMap64:
    """The positions in the new file of the given rows of the inputs. Rows that were not copied to it are left out."""
    remapped = BitMap64()
    for span, offset in zip(spans, offsets(spans), strict=True):
        if old_positions := positions.get(span.path):
            moved = span.move(to_numpy(old_positions))
            remapped |= to_bitmap(offset + moved[moved >= 0])
    return remapped


def encode_map(spans: RowMap) -> bytes:
    rows = [(path, start, stop, dropped.serialize()) for path, start, stop, dropped in spans]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, _SCHEMA) as writer:
        writer.write_batch(pa.RecordBatch.from_struct_array(pa.array(rows, _ROW_TYPE)))
    return zstandard.ZstdCompressor(write_checksum=True).compress(sink.getvalue())


def decode_map(data: bytes, path: str) -> RowMap:
    try:
        limits.check_limit(path, "bytes in its row map", zstandard.frame_content_size(data), limits.VECTOR_BYTES)
        rows = pa.ipc.open_stream(zstandard.decompress(data)).read_all().to_pylist()
        return [Span(**row | {"dropped": BitMap64.deserialize(row["dropped"])}) for row in rows]
    except (zstandard.ZstdError, LookupError, TypeError, ValueError) as error:
        raise corrupt(path, f"its row map cannot be read ({cause(error)})") from error


class SpanWriter:
    """Collects the ranges of positions that one new file's rows come from."""

    version = VERSION

    def __init__(self, dead: Mapping[str, BitMap64]) -> None:
        self._dead = dead
        self._ranges: dict[str, tuple[int, int]] = {}

    def add(self, sources: Sequence[tuple[str, int, int]]) -> None:
        for path, start, stop in sources:
            self._ranges[path] = self._ranges.get(path, (start, stop))[0], stop

    def write_to(self, stream: Any) -> RowMap:
        spans = [Span(path, *ends, dead_between(self._dead[path], *ends)) for path, ends in self._ranges.items()]
        stream.write(encode_map(spans))
        return spans

    def close(self) -> None:
        self._ranges.clear()


def dead_between(dead: BitMap64, start: int, stop: int) -> BitMap64:
    return dead & BitMap64(range(start, stop)) if dead else BitMap64()


class StoredMap(NamedTuple):
    data: bytes
    # The number of rows in the file that holds the map.
    file_rows: int


def read_map_bytes(storage: Storage, file: ContentFile, version: int) -> StoredMap | None:
    """A data file's encoded row map, or None if it has none of this version."""

    def read(opened: pa.NativeFile) -> StoredMap | None:
        with explained(file):
            footer = pq.read_metadata(opened)
            stored_version, _, place = (footer.metadata or {}).get(FOOTER_KEY.encode(), b"").decode().partition(":")
            if stored_version != str(version):
                return None
            offset, length = map(int, place.split(":"))
            limits.check_limit(file.path, "bytes in its row map", length, limits.VECTOR_BYTES)
            return StoredMap(opened.read_at(length, offset), footer.num_rows)

    return storage.with_file(file.path, read, file.size) if file.path.endswith(SUFFIX) else None


def read_map(storage: Storage, file: ContentFile) -> RowMap | None:
    """A data file's row map, or None if it has none of version 1. The caller must then read its rows."""
    if (stored := read_map_bytes(storage, file, VERSION)) is None:
        return None
    spans = decode_map(stored.data, file.path)
    if sum(span.rows for span in spans) != stored.file_rows:
        raise corrupt(file.path, "its row map does not cover its rows")
    return spans
