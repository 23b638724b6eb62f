"""Write rows to Parquet files of a target size.

The caller's thread reads, filters and measures one row group while a second encodes the one before, so memory
holds two row groups whatever the files' sizes.
"""

import io
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from eqdv.tables.files.rewrite import maps
from eqdv.tables.files.rewrite.footer import HazardFinder, Hazards, amend_footer
from eqdv.tables.files.rewrite.maps import RowMap
from eqdv.tables.files.rewrite.metrics import Measures, MetricsCollector
from eqdv.tables.files.rewrite.properties import ParquetProperties
from eqdv.tables.files.rewrite.schema import RowSchema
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
# Arrow writes each page and each page header by itself, and every write that reaches Python needs the GIL.
_WRITE_BUFFER_BYTES = MIB // 4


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


class OutputFormat:
    """How a table's new files are written. Working this out takes long beside writing a small file, so it is shared."""

    def __init__(self, metadata: Metadata, schema: RowSchema) -> None:
        self.schema = schema
        self.properties = ParquetProperties(metadata, schema)
        self.metrics = MetricsCollector(metadata, schema, self.properties.with_statistics)
        self.hazards = HazardFinder(schema.fields)
        self.key_values = {"iceberg.schema": json.dumps(metadata.schema)}


class _RowGroup(NamedTuple):
    """Rows that are ready to be written, and what has been found out about them."""

    table: pa.Table
    measures: Measures
    hazards: Hazards
    # Where the rows came from, for the row map.
    sources: Sequence[Any]


class OutputWriter(ExitStack):
    """Gathers rows into row groups that fit in `memory`, and hands each to a thread that writes it to `files`."""

    def __init__(self, files: "RollingWriter", memory: int) -> None:
        super().__init__()
        self._files = files
        # A file ends after a row group, so it passes the target by less than one.
        room = min(max(1, files.target_size // 2), min(memory, COPY_BYTES) // _ROW_GROUPS_HELD)
        self._most_bytes = min(files.format.properties.row_group_bytes, room)
        self._most_rows = min(files.row_group_rows or _ROW_GROUP_ROWS, _ROW_GROUP_ROWS)
        self.enter_context(self._files.opened)
        self._thread = self.enter_context(ThreadPoolExecutor(1, thread_name_prefix="eqdv-writer"))
        self._batches: list[pa.RecordBatch] = []
        # The newest batches, which have yet to be joined, and their size.
        self._small: list[pa.RecordBatch] = []
        self._small_bytes = 0
        self._sources: list[Any] = []
        self._rows = self._bytes = 0
        self._writing: Future[None] | None = None

    def room(self, width: int) -> int:
        """How many rows of this many bytes the current row group has room for."""
        return max(1, min((self._most_bytes - self._bytes) // width, self._most_rows - self._rows))

    def add(self, batch: pa.RecordBatch, source: Any) -> None:
        """Add at least one row. `source` tells the row map where the rows came from."""
        size = batch.nbytes
        if self._small_bytes + size > _SMALL_BATCH_BYTES:
            self._join_small_batches()
        self._small.append(batch)
        self._sources.append(source)
        self._small_bytes += size
        self._bytes += size
        self._rows += len(batch)
        # A nearly full row group is ended. With dead rows, filling the rest would take ever smaller slices.
        if max(self._bytes / self._most_bytes, self._rows / self._most_rows) > 0.95:
            self.end_row_group()

    def _join_small_batches(self) -> None:
        if self._small:
            self._batches.append(pa.concat_batches(self._small) if len(self._small) > 1 else self._small[0])
            self._small, self._small_bytes = [], 0

    def end_row_group(self) -> None:
        """Waits until the last row group is written, and then hands over the one that has been gathered."""
        if self._rows:
            row_group = self._take_row_group()
            self._wait()
            self._writing = self._thread.submit(self._files.write, row_group)

    def _take_row_group(self) -> _RowGroup:
        self._join_small_batches()
        table, sources, output_format = pa.Table.from_batches(self._batches), self._sources, self._files.format
        self._batches, self._sources, self._rows, self._bytes = [], [], 0, 0
        return _RowGroup(table, output_format.metrics.measure(table), output_format.hazards.find(table), sources)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def finish(self) -> list[Output]:
        """The last row group is written on this thread, so a copy that has only one starts no other."""
        row_group = self._take_row_group() if self._rows else None
        self._wait()
        if row_group:
            self._files.write(row_group)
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
        output_format: OutputFormat,
        new_path: Callable[[], str],
        new_map: Callable[[], RowMapWriter] | None,
        sizes: OutputSizes,
    ) -> None:
        self._storage, self.format, self._new_path, self._new_map = storage, output_format, new_path, new_map
        self.target_size, self._rows_left = sizes.target_file_size, sizes.expected_rows
        self.row_group_rows = None if output_format.properties.sets_row_group_bytes else sizes.row_group_rows
        self.opened = ExitStack()
        self.outputs: list[Output] = []
        # The rows in the open file, and the measures and hazards of each of its row groups.
        self._rows = 0
        self._measures: list[Measures] = []
        self._hazards: list[Hazards] = []

    def write(self, row_group: _RowGroup) -> None:
        table = row_group.table
        if not self._rows:
            self._open(table)
        self._writer.write_table(table, len(table))
        if self._map:
            self._map.add(row_group.sources)
        self._measures.append(row_group.measures)
        self._hazards.append(row_group.hazards)
        self._rows += len(table)
        self._rows_left -= len(table)
        size = self._stream.tell()
        # If the manifests undercount the rows, the remaining size is unknown, so assume another whole file.
        rest = size * self._rows_left / self._rows if self._rows_left >= 0 else size
        if size >= self.target_size and size + rest > _MAX_SIZE_FACTOR * self.target_size:
            self.close()

    def _open(self, first_row_group: pa.Table) -> None:
        self._path, self._map = self._new_path(), self._new_map() if self._new_map else None
        if self._map:
            self.opened.callback(self._map.close)
        self._sink = _FooterHoldingStream(self.opened.enter_context(self._storage.create(self._path)))
        self._stream = pa.BufferedOutputStream(pa.PythonFile(self._sink, "w"), _WRITE_BUFFER_BYTES)
        self.opened.callback(self._close_stream)
        options = self.format.properties.options(first_row_group, self.row_group_rows)
        self._writer = pq.ParquetWriter(self._stream, first_row_group.schema, **options)
        self.opened.callback(self._close_writer)

    def _close_writer(self) -> None:
        """After a failure, Arrow would otherwise write a footer when the writer is garbage collected."""
        with suppress(Exception):
            self._writer.close()
        self._writer.is_open = False

    def _close_stream(self) -> None:
        """Whatever is still buffered belongs to a file that has failed, and is dropped."""
        self._sink.held = bytearray()
        with suppress(Exception):
            self._stream.close()

    def close(self) -> None:
        """Finishes the open file, if there is one."""
        if not self._rows:
            return
        offset, key_values = self._stream.tell(), dict(self.format.key_values)
        spans: RowMap = ()
        if self._map:
            spans = self._map.write_to(self._stream)
            key_values[maps.FOOTER_KEY] = f"{self._map.version}:{offset}:{self._stream.tell() - offset}"
        self._writer.add_key_value_metadata(key_values)
        self._sink.held = tail = bytearray()
        self._writer.close()
        self._stream.flush()
        self._sink.file.write(amend_footer(bytes(tail), self.format.schema.fields, self._hazards))
        footer, size = self._writer.writer.metadata, self._sink.file.tell()
        self.opened.close()
        self.outputs.append(Output(self._path, self._rows, size, self._details(footer, size), spans))
        self._rows, self._measures, self._hazards = 0, [], []

    def _details(self, footer: pq.FileMetaData, size: int) -> Json:
        row_groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        details = self.format.metrics.describe(row_groups, self._measures)
        if len(row_groups) == 1 or not self.row_group_rows or size >= len(row_groups) * _LEAST_SPLIT_BYTES:
            first_chunks = (row_group.column(0) for row_group in row_groups)
            details["split_offsets"] = [
                chunk.dictionary_page_offset or chunk.data_page_offset for chunk in first_chunks
            ]
        return details
