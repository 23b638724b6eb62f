"""Reads the rows that some commits changed, and emits their events in commit order.

Each data file is read once for a whole window of commits, and only in the row groups that hold a changed row.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from eqdv.tables.actions.convert.steps import budget_of
from eqdv.tables.common.errors import as_eqdv_error
from eqdv.tables.common.threads import in_background
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.limits import MIB
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table
from eqdv.transforms.changes.buffer import RowBuffer, Sides
from eqdv.transforms.changes.commits import FeedCommit
from eqdv.transforms.changes.difference import DELETE, INSERT, events_of
from eqdv.transforms.changes.hits import HitFinder
from eqdv.transforms.changes.parts import in_parts
from eqdv.transforms.changes.positions import RowSelection, WindowChanges, changed_positions
from eqdv.transforms.changes.rows import SelectedRows, read_selected
from eqdv.transforms.changes.schema import EventSchema, key_paths

Emit = Callable[[pa.RecordBatch], None]

_EVENT_BATCH_BYTES = 8 * MIB
# Comparing a commit's rows takes this many times their size, so a larger commit is compared in parts.
_COPIES_WHILE_COMPARING = 8
# A thread that reads a data file holds about this many times the file's size, up to a few batches and their pages.
_DECODED_TO_STORED, _MOST_BYTES_PER_READ = 8, 48 * MIB


@dataclass(frozen=True, kw_only=True)
class FeedSettings:
    # Field ids. By default there are all columns, and the key is the identifier fields or a commit's equality fields.
    column_ids: tuple[int, ...] = ()
    key_ids: tuple[int, ...] = ()
    # Whether the events of all the commits are collapsed into those of one.
    net: bool = False
    # For a single commit that is expected only to add rows: which of how many shares of its data files to read.
    file_share: tuple[int, int] = (0, 1)
    index_location: str | None = None
    memory_limit: int | None = None


class ChangeFeed:
    """The events of a table's commits, in the schema of `metadata`."""

    def __init__(self, table: Table, metadata: Metadata, settings: FeedSettings) -> None:
        self.schema = EventSchema(metadata, settings.column_ids)
        self._table = table
        self._metadata = metadata
        self._file_share = settings.file_share
        self._is_net = settings.net
        self._key_ids = settings.key_ids or tuple(metadata.schema.get("identifier-field-ids") or ())
        # The deleted keys are released before the rows are read, so both can use the same share of memory.
        budget = budget_of(memory_limit=settings.memory_limit)
        self._memory = budget.memory
        self._finder = HitFinder(table, metadata, budget, settings.index_location)
        self._buffer_bytes, self._part_bytes = budget.memory // 4, budget.memory // 2 // _COPIES_WHILE_COMPARING

    def batches(self, commits: Sequence[FeedCommit]) -> Generator[pa.RecordBatch, None, None]:
        """The commits' events. A batch never holds events of two commits."""
        return _pulled(partial(self._read, commits))

    def _read(self, commits: Sequence[FeedCommit], emit: Emit) -> None:
        windows = changed_positions(
            self._table, self._metadata, commits, self._finder, self._buffer_bytes // 2, self._file_share
        )
        for window in [_collapsed(list(windows), commits[-1])] if self._is_net and commits else windows:
            self._read_window(window, emit)

    def _read_window(self, window: WindowChanges, emit: Emit) -> None:
        commits = {selection.commit.ordinal: selection.commit for selection in window.selections}
        files = _by_file(window.selections)
        # Of a commit without a parent, the window has only the files of this share.
        share, shares = self._file_share if any(commit.parent for commit in commits.values()) else (0, 1)
        if len({(selection.commit.ordinal, selection.is_insert) for selection in window.selections}) == 1:
            self._emit_as_read(files[share::shares], emit)
        elif share == 0:  # Rows that must be compared cannot be shared out by file.
            key_ids = {ordinal: self._key_of(window.key_sets[ordinal]) for ordinal in commits}
            schema = self.schema.to_read(set(chain(*key_ids.values())))
            with closing(RowBuffer(schema.arrow, self._buffer_bytes)) as buffer:
                self._fill(buffer, files, schema)
                for ordinal, commit in sorted(commits.items()):
                    self._emit_commit(buffer.take(ordinal), commit, schema, key_ids[ordinal], emit)

    def _key_of(self, key_sets: set[tuple[int, ...]]) -> tuple[int, ...]:
        return self._key_ids or (next(iter(key_sets)) if len(key_sets) == 1 else ())

    def _emit_as_read(self, files: Sequence[Sequence[RowSelection]], emit: Emit) -> None:
        """Emits rows that one commit only adds, or only removes. They need neither a comparison nor a buffer."""

        def emit_rows(rows: SelectedRows) -> None:
            change_types = np.full(len(rows.batch), INSERT if rows.selection.is_insert else DELETE, np.int8)
            emit(self.schema.events(rows.batch, change_types, rows.selection.commit))

        read_selected(self._table.storage, files, self.schema.to_read(()), self._memory, emit_rows)

    def _fill(self, buffer: RowBuffer, files: Sequence[Sequence[RowSelection]], schema: RowSchema) -> None:
        """Puts each commit's rows into the bucket of its ordinal, in the order of the files."""

        def keep(number: int, rows: SelectedRows) -> None:
            commit, is_insert, *_ = rows.selection
            buffer.add(commit.ordinal, is_insert, rows.batch, rows.size, (number, rows.start))

        def read(number: int) -> None:
            read_selected(storage, [files[number]], schema, self._memory, partial(keep, number))

        storage, data_files = self._table.storage, [selections[0].file for selections in files]
        size = sum(min(_DECODED_TO_STORED * file.size, _MOST_BYTES_PER_READ) for file in data_files)
        list(storage.each(read, range(len(files)), data_files[0].path if files else "", size, self._memory))

    def _emit_commit(
        self, sides: Sides, commit: FeedCommit, schema: RowSchema, key_ids: tuple[int, ...], emit: Emit
    ) -> None:
        # A key column that only another commit of the window needs must not keep two rows from cancelling.
        needed = self.schema.to_read(key_ids)
        places = [schema.columns.index(column) for column in needed.columns]
        removed, added = ((rows.select(places) for rows in side) for side in (sides.removed, sides.added))
        sides, key = sides._replace(removed=removed, added=added), key_paths(needed, key_ids)
        for rows, removed_count in in_parts(sides, needed.arrow, key, self._part_bytes):
            indices, change_types = events_of(rows, removed_count, key)
            # An even number, so that an update's two rows are seldom in different batches.
            step = 2 * (_EVENT_BATCH_BYTES * len(rows) // (2 * rows.nbytes + 1) + 1)
            for start in range(0, len(indices), step):
                some = slice(start, start + step)
                emit(self.schema.events(rows.take(indices[some]), change_types[some], commit))


def _by_file(selections: Sequence[RowSelection]) -> list[list[RowSelection]]:
    by_file: dict[ContentFile, list[RowSelection]] = defaultdict(list)
    for selection in selections:
        by_file[selection.file].append(selection)
    return list(by_file.values())


def _collapsed(windows: Sequence[WindowChanges], last: FeedCommit) -> WindowChanges:
    """All the changes as those of the last commit. A row that came and went is on both sides, and so cancels."""
    commit = last._replace(ordinal=0)
    selections = [selection._replace(commit=commit) for window in windows for selection in window.selections]
    return WindowChanges(
        selections, {0: {ids for window in windows for some in window.key_sets.values() for ids in some}}
    )


class _ReaderClosed(BaseException):
    """Ends the reading thread when nobody wants more events."""


def _pulled(read: Callable[[Emit], None]) -> Generator[pa.RecordBatch, None, None]:
    """Runs a function that pushes batches on a thread of its own, which stays at most two batches ahead."""
    batches, is_closed = queue.Queue[pa.RecordBatch | None](maxsize=2), threading.Event()

    def put(batch: pa.RecordBatch | None) -> None:
        while not is_closed.is_set():
            with suppress(queue.Full):
                return batches.put(batch, timeout=0.1)
        raise _ReaderClosed

    def run() -> None:
        try:
            read(put)
        except Exception as error:
            raise as_eqdv_error(error) from error.__cause__
        finally:
            put(None)

    reading = in_background("changes", run)
    try:
        while (batch := batches.get()) is not None:
            yield batch
        reading.result()
    finally:
        is_closed.set()
