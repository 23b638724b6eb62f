"""Copy data files' live rows, in the order in which they are stored, into Parquet files of a target size."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pyroaring import BitMap64

from eqdv.tables.files.positions import Positions, to_numpy
from eqdv.tables.files.rewrite.maps import SpanWriter, dead_between
from eqdv.tables.files.rewrite.reader import Input, Rows, scan_rows
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.rewrite.writer import (
    Output,
    OutputFormat,
    OutputSizes,
    OutputWriter,
    RollingWriter,
    RowMapWriter,
)
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.sort_orders import SortOrder


class Arrangement(NamedTuple):
    """How a group's rows are laid out in its new files."""

    # None keeps the order of the inputs.
    order: SortOrder | None = None
    # The most rows in a row group, unless the table sets their size itself.
    row_group_rows: int | None = None
    # The first of the inputs whose keys are scattered. It starts a row group, to keep the one before it narrow.
    first_scattered: str | None = None


class Copy(NamedTuple):
    """A request to copy the live rows of some data files into new ones."""

    storage: Storage
    format: OutputFormat
    inputs: Sequence[Input]
    # For each input, the positions to leave out.
    dead: Mapping[str, BitMap64]
    # Gives the path of the next new file. After a failure, the caller deletes the paths that it gave out.
    new_path: Callable[[], str]
    target_file_size: int
    # The bytes of memory that the copy may use.
    memory: int
    arrangement: Arrangement

    @property
    def schema(self) -> RowSchema:
        return self.format.schema

    def open_writer(self, new_map: Callable[[], RowMapWriter], expected_rows: int, memory: int) -> OutputWriter:
        """A writer of the new files, which holds their row groups within `memory`."""
        sizes = OutputSizes(self.target_file_size, expected_rows, self.arrangement.row_group_rows)
        files = RollingWriter(self.storage, self.format, self.new_path, new_map, sizes)
        return OutputWriter(files, memory)


class Copied(NamedTuple):
    """The result of a `Copy`."""

    outputs: list[Output]
    # For each input, the rows that were left out.
    dropped: Positions
    # Whether some input was read through the table's name mapping.
    uses_mapping: bool
    # The rows that each input holds, whatever its manifest says.
    lengths: dict[str, int]


def copy_rows(copy: Copy) -> Copied:
    """Writes the inputs' live rows in their order."""
    dead = copy.dead
    expected = sum(source.file.record_count - len(dead[source.file.path]) for source in copy.inputs)
    lengths = {source.file.path: 0 for source in copy.inputs}
    current = "", to_numpy(BitMap64())

    def write(rows: Rows) -> None:
        nonlocal current
        if current[0] != rows.path:
            current = rows.path, to_numpy(dead[rows.path])
            if rows.path == copy.arrangement.first_scattered:
                writer.end_row_group()
        lengths[rows.path] = rows.stop
        width = max(1, rows.batch.nbytes // len(rows.batch))
        while len(rows.batch):
            piece = rows._replace(batch=rows.batch.slice(0, writer.room(width)))
            rows = Rows(rows.path, piece.stop, rows.batch.slice(len(piece.batch)))
            if len(alive := piece.without(current[1])):
                writer.add(alive, (piece.path, piece.start, piece.stop))

    with copy.open_writer(lambda: SpanWriter(dead), expected, copy.memory) as writer:
        uses_mapping = scan_rows(copy.storage, copy.inputs, copy.schema, write, copy.memory)
        outputs = writer.finish()
    dropped = {path: dead_between(dead[path], 0, length) for path, length in lengths.items()}
    return Copied(outputs, dropped, uses_mapping, lengths)
