"""Write rows to Parquet files of a target size.

The caller's thread reads, filters and measures one row group while a second encodes the one before, so memory
holds two row groups whatever the files' sizes.
"""

import io
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from eqdv.tables.files.rewrite import maps
from eqdv.tables.files.rewrite.footer import Hazards, amend_footer, find_hazards
from eqdv.tables.files.rewrite.maps import RowMap
from eqdv.tables.files.rewrite.metrics import Measure, MetricsCollector
from eqdv.tables.files.rewrite.properties import ParquetProperties
from eqdv.tables.files.rewrite.schema import Field, RowSchema
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.limits import MIB
from eqdv.tables.spec.metadata import Json, Metadata
from eqdv.tables.spec.sort_orders import UNSORTED

# The most memory that one copy has use for: two decoded row groups, and as much again for batches and buffers.
COPY_BYTES, _ROW_GROUPS_HELD = 512 * MIB, 4
_ROW_GROUP_ROWS = 1 << 20
# A file may pass the target by this factor rather than leave a small one behind. Spark's maximum is 1.8.
_MAX_SIZE_FACTOR = 1.4
# Each batch costs several calls for each column, so smaller ones than this are joined.
_SMALL_BATCH_BYTES = MIB
# Iceberg's planner counts each listed split as at least this large, if its file has a deletion vector. Row groups that
# are kept small for lookups would so multiply a scan's tasks. Without split offsets, it splits the file by size.
_LEAST_SPLIT_BYTES = 8 * MIB


class Output(NamedTuple):
    """A data file that a compaction has written."""

    path: str
    rows: int
    size: int
    # The metrics and split offsets of its manifest entry.
    details: Json
    # Empty for a sorted file, whose row map is too large to pass around.
    spans: RowMap
    sort_order_id: int = UNSORTED


class OutputSizes(NamedTuple):
    """What decides where row groups and files end."""

    target_file_size: int
    expected_rows: int
    row_group_rows: int | None


class RowMapWriter(Protocol):
    """Collects the row map of one new file, from the sources that were given to `OutputWriter.add`."""

    version: int

    def add(self, sources: Sequence[Any]) -> None: ...
    def write_to(self, stream: Any) -> RowMap: ...
    def close(self) -> None: ...


@dataclass
class _Contents:
    """What a row group or a file holds: its rows and their metrics."""

    rows: int = 0
    measures: dict[Field, Measure] = field(default_factory=dict)

    def add(self, other: "_Contents") -> None:
        self.rows += other.rows
        for column, measured in other.measures.items():
            self.measures[column] = measured.merge(self.measures[column]) if column in self.measures else measured


class OutputWriter(ExitStack):
    """Gathers rows into row groups that fit in `memory`, and hands each to a thread that writes it to `files`."""

    def __init__(self, files: "RollingWriter", memory: int) -> None:
        super().__init__()
        self._files = files
        # A file ends after a row group, so it passes the target by less than one.
        room = min(max(1, files.target_size // 2), min(memory, COPY_BYTES) // _ROW_GROUPS_HELD)
        self._most_bytes = min(self._files.properties.row_group_bytes, room)
        self._most_rows = min(self._files.properties.row_group_rows or _ROW_GROUP_ROWS, _ROW_GROUP_ROWS)
        self.enter_context(self._files.opened)
        self._thread = self.enter_context(ThreadPoolExecutor(1, thread_name_prefix="eqdv-writer"))
        self._batches: list[pa.RecordBatch] = []
        # The newest batches, which have yet to be measured, and their size.
        self._small: list[pa.RecordBatch] = []
        self._small_bytes = 0
        self._sources: list[Any] = []
        self._contents, self._bytes = _Contents(), 0
        self._writing: Future[None] | None = None

    def room(self, width: int) -> int:
        """How many rows of this many bytes the current row group has room for."""
        return max(1, min((self._most_bytes - self._bytes) // width, self._most_rows - self._contents.rows))

    def add(self, batch: pa.RecordBatch, source: Any) -> None:
        """Add at least one row. `source` tells the row map where the rows came from."""
        size = batch.nbytes
        if self._small_bytes + size > _SMALL_BATCH_BYTES:
            self._join_and_measure()
        self._small.append(batch)
        self._sources.append(source)
        self._small_bytes += size
        self._bytes += size
        self._contents.rows += len(batch)
        if self._small_bytes > _SMALL_BATCH_BYTES:
            self._join_and_measure()
        # A nearly full row group is ended. With dead rows, filling the rest would take ever smaller slices.
        if max(self._bytes / self._most_bytes, self._contents.rows / self._most_rows) > 0.95:
            self.end_row_group()

    def _join_and_measure(self) -> None:
        if self._small:
            batch = pa.concat_batches(self._small) if len(self._small) > 1 else self._small[0]
            self._batches.append(batch)
            self._contents.add(_Contents(0, self._files.metrics.measure(batch)))
            self._small, self._small_bytes = [], 0

    def end_row_group(self) -> None:
        """Waits until the last row group is written, and then hands over the one that has been gathered."""
        if self._contents.rows:
            write = self._take_row_group()
            self._wait()
            self._writing = self._thread.submit(write)

    def _take_row_group(self) -> Callable[[], None]:
        """The call that writes the rows gathered so far."""
        self._join_and_measure()
        row_group = pa.Table.from_batches(self._batches)
        hazards = find_hazards(self._files.fields, row_group)
        write = partial(self._files.write, row_group, self._contents, hazards, self._sources)
        self._batches, self._sources, self._contents, self._bytes = [], [], _Contents(), 0
        return write

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def finish(self) -> list[Output]:
        """The last row group is written on this thread, so a copy that has only one starts no other."""
        write = self._take_row_group() if self._contents.rows else None
        self._wait()
        if write:
            write()
        self._files.close()
        return self._files.outputs


class _FooterHoldingStream(io.RawIOBase):
    """Passes Arrow's bytes on to a file, until it is told to hold back the end, which has the footer."""

    def __init__(self, file: io.RawIOBase) -> None:
        self.file = file
        self.held: bytearray | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int | None:
        if self.held is None:
            return self.file.write(data)
        self.held += data
        return len(data)


class RollingWriter:
    """Writes row groups, and starts a new file when one is full.

    Without `new_map`, the rows are new ones, and the files have no row map.
    """

    def __init__(
        self,
        storage: Storage,
        metadata: Metadata,
        schema: RowSchema,
        new_path: Callable[[], str],
        new_map: Callable[[], RowMapWriter] | None,
        sizes: OutputSizes,
    ) -> None:
        self._storage, self._table_schema, self._new_path, self._new_map = storage, metadata.schema, new_path, new_map
        self.target_size, self._rows_left = sizes.target_file_size, sizes.expected_rows
        self.properties = ParquetProperties(metadata, schema, sizes.row_group_rows)
        self.metrics = MetricsCollector(metadata, schema)
        self.fields = schema.fields
        self.opened = ExitStack()
        self.outputs: list[Output] = []
        self._contents = _Contents()
        # Those of each row group in the open file.
        self._hazards: list[Hazards] = []

    def write(self, group: pa.Table, contents: _Contents, hazards: Hazards, sources: Sequence[Any]) -> None:
        if not self._contents.rows:
            self._path, self._map = self._new_path(), self._new_map() if self._new_map else None
            if self._map:
                self.opened.callback(self._map.close)
            self._sink = _FooterHoldingStream(self.opened.enter_context(self._storage.create(self._path)))
            self._stream = pa.PythonFile(self._sink, "w")
            self._writer = pq.ParquetWriter(self._stream, group.schema, **self.properties.options(group))
            self.opened.callback(self._abandon)
        self._writer.write_table(group, len(group))
        self._contents.add(contents)
        if self._map:
            self._map.add(sources)
        self._hazards.append(hazards)
        self._rows_left -= len(group)
        size = self._stream.tell()
        # If the manifests undercount the rows, the remaining size is unknown, so assume another whole file.
        rest = size * self._rows_left / self._contents.rows if self._rows_left >= 0 else size
        if size >= self.target_size and size + rest > _MAX_SIZE_FACTOR * self.target_size:
            self.close()

    def _abandon(self) -> None:
        """Closes the writer after a failure. Otherwise Arrow would write a footer when it is garbage collected."""
        with suppress(Exception):
            self._writer.close()
        self._writer.is_open = False

    def close(self) -> None:
        contents, self._contents = self._contents, _Contents()
        if not contents.rows:
            return
        offset, key_values = self._stream.tell(), {"iceberg.schema": json.dumps(self._table_schema)}
        spans: RowMap = ()
        if self._map:
            spans = self._map.write_to(self._stream)
            key_values[maps.FOOTER_KEY] = f"{self._map.version}:{offset}:{self._stream.tell() - offset}"
        self._writer.add_key_value_metadata(key_values)
        self._sink.held = tail = bytearray()
        self._writer.close()
        self._sink.file.write(amend_footer(bytes(tail), self.fields, self._hazards))
        footer, size, self._hazards = self._writer.writer.metadata, self._sink.file.tell(), []
        self.opened.close()

        groups = map(footer.row_group, range(footer.num_row_groups))
        chunks = [[group.column(i) for i in range(footer.num_columns)] for group in groups]
        sizes = [sum(chunk.total_compressed_size for chunk in column) for column in zip(*chunks, strict=True)]
        starts = [first.dictionary_page_offset or first.data_page_offset for first, *_ in chunks]
        details = self.metrics.describe(contents.rows, contents.measures, sizes)
        if len(starts) == 1 or not self.properties.row_group_rows or size >= len(starts) * _LEAST_SPLIT_BYTES:
            details["split_offsets"] = starts
        self.outputs.append(Output(self._path, contents.rows, size, details, spans))
