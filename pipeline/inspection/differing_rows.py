"""For a failed `verify`: a few of the rows that differ, with their values.

Values are read as `peek` reads them, so lists, maps and variants are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.index.keys import comparable, fingerprint
from eqdv.pipeline.inspection.conditions import readable_columns
from eqdv.pipeline.inspection.literals import to_json
from eqdv.pipeline.inspection.peek import Cells
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.records import Record
from eqdv.tables.files.positions import to_numpy
from eqdv.tables.files.projection import Batch
from eqdv.tables.files.reader import scan_columns
from eqdv.tables.spec.columns import Column
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table

MOST_ROWS = 20
LOST, GAINED, RELABELLED = "lost", "gained", "relabelled"

# For each data file, some positions in it.
Positions = Sequence[tuple[ContentFile, BitMap64]]


@dataclass(frozen=True, kw_only=True)
class DifferingRow(Record):
    # `lost` if readers saw the row only before the commit, `gained` if only after it, or `relabelled` if its partition,
    # sequence number or row id changed.
    change: str
    data_file: str
    position: int
    # None if the data file can no longer be read.
    values: Cells | None


class ChangedPositions(NamedTuple):
    change: str
    file: ContentFile
    positions: BitMap64


def read_differing_rows(table: Table, metadata: Metadata, changed: Sequence[ChangedPositions]) -> list[DifferingRow]:
    """The first rows of each kind of change, so that many lost rows do not hide the gained ones."""
    columns, _ = readable_columns(metadata)
    kinds, rows = dict.fromkeys(each.change for each in changed), list[DifferingRow]()
    for kind in kinds:
        room = MOST_ROWS // len(kinds)
        for change, file, positions in changed:
            if change == kind and (first := list(positions[:room]) if room else []):
                room -= len(first)
                values = _read_values(table, file, columns, first)
                rows += (
                    DifferingRow(change=kind, data_file=file.path, position=p, values=values.get(p)) for p in first
                )
    return rows


def _read_values(
    table: Table, file: ContentFile, columns: Sequence[Column], positions: Sequence[int]
) -> Mapping[int, Cells]:
    found: dict[int, Cells] = {}

    def keep(batch: Batch) -> None:
        for position in positions:
            if 0 <= (index := position - batch.first_position) < batch.rows:
                cells = zip(columns, batch.columns, strict=True)
                found[position] = {column.name: to_json(array[index].as_py(), column) for column, array in cells}

    if columns:
        with suppress(EqdvError):  # The verdict matters more than its examples.
            scan_columns(table.storage, file, columns, keep)
    return found


def unmatched_rows(table: Table, metadata: Metadata, before: Positions, after: Positions) -> list[ChangedPositions]:
    """The live rows on each side of a rewrite that have no equal on the other. This takes 8 bytes for each row."""
    columns, _ = readable_columns(metadata)
    try:
        old, new = ([_hash_rows(table, *rows, columns) for rows in side] for side in (before, after))
    except EqdvError:
        return []
    return [*_surplus(LOST, before, old, new), *_surplus(GAINED, after, new, old)]


def _hash_rows(table: Table, file: ContentFile, live: BitMap64, columns: Sequence[Column]) -> NDArray[np.uint64]:
    """A hash of each live row, in the order of their positions."""
    hashes = np.zeros(live.max() + 1 if live else 0, np.uint64)

    def add(batch: Batch) -> None:
        part = hashes[batch.first_position : batch.first_position + batch.rows]
        part[:] = fingerprint(list(map(comparable, batch.columns)))[: len(part)]

    if columns and live:
        scan_columns(table.storage, file, columns, add)
    return hashes[to_numpy(live)]


def _surplus(
    change: str, side: Positions, hashes: Sequence[NDArray[np.uint64]], others: Sequence[NDArray[np.uint64]]
) -> Iterator[ChangedPositions]:
    """The rows of one side that outnumber their equals on the other. Among equal rows, the last ones are named."""
    ours, theirs = (np.concatenate([np.empty(0, np.uint64), *parts]) for parts in (hashes, others))
    theirs.sort()
    order = np.argsort(ours, kind="stable")
    ordered = ours[order]
    earlier_equals = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    is_surplus = np.empty(len(ours), bool)
    is_surplus[order] = earlier_equals >= np.searchsorted(theirs, ordered, "right") - np.searchsorted(theirs, ordered)
    start = 0
    for file, live in side:
        positions = to_numpy(live)[is_surplus[start : start + len(live)]]
        start += len(live)
        if len(positions):
            yield ChangedPositions(change, file, BitMap64(positions[:MOST_ROWS].tolist()))
