"""Reads the rows that commits changed. A data file is read once, and only in the row groups that have such a row."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from eqdv.tables.files.positions import to_numpy
from eqdv.tables.files.rewrite import reader
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.storage import Storage
from eqdv.transforms.changes.positions import RowSelection

# Positions take far more memory as arrays than as bitmaps, so they are unpacked for this many rows at a time.
_SPAN_ROWS = 1 << 20


class SelectedRows(NamedTuple):
    """The rows of one batch of a file that belong to one selection."""

    selection: RowSelection
    batch: pa.RecordBatch
    size: int
    # The position at which the file's batch starts.
    start: int


def read_selected(
    storage: Storage,
    files: Sequence[Sequence[RowSelection]],
    schema: RowSchema,
    memory: int,
    visit: Callable[[SelectedRows], object],
) -> None:
    """Hands each selection its rows, a batch at a time. `files` has the selections of each data file in turn."""
    by_path: dict[str, Sequence[RowSelection]] = {}
    span: _Span | None = None

    def divide(rows: reader.Rows) -> None:
        nonlocal span
        if span is None or span.path != rows.path or rows.stop > span.stop:
            span = _Span(by_path[rows.path], rows.start, max(rows.stop, rows.start + _SPAN_ROWS))
        for selected in span.select(rows):
            visit(selected)

    # One scan takes many files, so that it can fetch the small ones ahead. Its rows name their file only by path.
    for by_path in _with_distinct_paths(files):
        span = None
        reader.scan_rows(storage, list(map(_input_for, by_path.values())), schema, divide, memory)


def _with_distinct_paths(files: Sequence[Sequence[RowSelection]]) -> Iterator[dict[str, Sequence[RowSelection]]]:
    """The files in groups. A path that the table lists twice begins a new group."""
    group: dict[str, Sequence[RowSelection]] = {}
    for selections in files:
        if selections[0].file.path in group:
            yield group
            group = {}
        group[selections[0].file.path] = selections
    if group:
        yield group


def _input_for(selections: Sequence[RowSelection]) -> reader.Input:
    needs_all = any(selection.is_inverted for selection in selections)
    wanted = None if needs_all else BitMap64.union(*(selection.positions for selection in selections))
    return reader.Input(selections[0].file, wanted=wanted)


class _Span:
    """The selections' positions among some consecutive rows of their file."""

    def __init__(self, selections: Sequence[RowSelection], start: int, stop: int) -> None:
        self.path, self.stop = selections[0].file.path, stop
        within = BitMap64(range(start, stop))
        self._inverted = [(s, to_numpy(s.positions & within)) for s in selections if s.is_inverted]
        self._listed = [selection for selection in selections if not selection.is_inverted]
        # The positions of all the listed selections in file order, each with the index of its selection.
        listed = [to_numpy(selection.positions & within) for selection in self._listed]
        positions = np.concatenate([np.empty(0, np.int64), *listed])
        order = np.argsort(positions, kind="stable")
        self._positions = positions.take(order)
        self._owners = np.repeat(np.arange(len(listed)), list(map(len, listed))).take(order)

    def select(self, rows: reader.Rows) -> Iterator[SelectedRows]:
        for selection, excluded in self._inverted:
            if len(batch := rows.without(excluded)):
                yield SelectedRows(selection, batch, batch.nbytes, rows.start)
        first, last = self._positions.searchsorted((rows.start, rows.stop))
        if first == last:
            return
        by_owner = first + np.argsort(self._owners[first:last], kind="stable")
        taken = rows.batch.take(self._positions.take(by_owner) - rows.start)
        row_bytes = taken.nbytes // len(taken) + 1
        groups = np.unique(self._owners.take(by_owner), return_index=True, return_counts=True)
        for owner, offset, count in zip(*(part.tolist() for part in groups), strict=True):
            yield SelectedRows(self._listed[owner], taken.slice(offset, count), count * row_bytes, rows.start)
