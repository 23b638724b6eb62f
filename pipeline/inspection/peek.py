"""What happened to a key: each version of its row in the branch's data files, and what removed it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from eqdv.pipeline.indexing import TableIndex
from eqdv.pipeline.inspection.conditions import Condition, matching, parse_conditions, readable_columns
from eqdv.pipeline.inspection.literals import to_json
from eqdv.pipeline.inspection.removals import Removals, Version
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.records import Record, TableRecord
from eqdv.tables.common.text import moment_of
from eqdv.tables.files.projection import Batch, arrow_type
from eqdv.tables.files.ranges import KeyRange, may_match
from eqdv.tables.files.reader import is_cheap_to_probe, probe, scan_columns
from eqdv.tables.settings import Settings
from eqdv.tables.spec.columns import Column
from eqdv.tables.spec.entries import ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.staging.progress import is_conversion
from eqdv.tables.table import Table

# A row's values, by column name. Dates, times, decimals, UUIDs and bytes are text, in a form that `peek` accepts.
Cells = Mapping[str, bool | int | float | str | None]


@dataclass(frozen=True, kw_only=True)
class Delete(Record):
    # `equality-delete`, `position-delete` or `deletion-vector`.
    kind: str
    file: str
    snapshot_id: int
    # None once that snapshot has expired.
    committed_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class RowVersion(Record):
    values: Cells
    data_file: str
    position: int
    sequence_number: int
    snapshot_id: int
    committed_at: datetime | None
    live: bool
    # The deletes that hide this version now; and the delete that first hid it, which a conversion may since have
    # replaced.
    removed_by: tuple[Delete, ...]
    first_removed_by: Delete | None


@dataclass(frozen=True, kw_only=True)
class PeekReport(TableRecord):
    """The `outcome` is `found` or `not-found`."""

    branch: str
    snapshot_id: int | None
    key: Cells
    types: Mapping[str, str]
    columns_not_shown: tuple[str, ...]
    data_files_read: int
    data_files_skipped: int
    # The number of versions before the limit was applied.
    version_count: int
    # The newest versions up to the limit, oldest first.
    versions: tuple[RowVersion, ...]


class _AnyValue(KeyRange):
    """The range of a column that is only displayed, and must not rule a row group out."""

    def overlaps(self, lower: Any, upper: Any) -> bool:
        return True


_ANY_VALUE = _AnyValue(pa.nulls(0), pa.nulls(0), has_null=True)


def peek(
    table: Table,
    settings: Settings,
    wanted: Sequence[str] | Mapping[str, object],
    limit: int,
    *,
    live_only: bool = False,
) -> PeekReport:
    metadata = table.load()
    branch = settings.for_table(metadata).target
    head = metadata.head(branch)
    conditions = parse_conditions(wanted, metadata)
    keys = [condition.column for condition in conditions]
    ranges = [KeyRange.of(pa.array([value], arrow_type(column))) for column, value in conditions]
    live = table.live(metadata, head)
    absent = set()
    with suppress(EqdvError):  # The table may have no index, or the user no right to read it.
        absent = TableIndex(table, metadata, settings).files_without(dict(conditions), live_only=live_only)
    possible = [entry for path, entry in live.data.items() if path not in absent]
    entries = _may_hold(table, [*possible, *live.repeats], keys, ranges)
    # The sort is stable. One promotion's files share a sequence number, and their manifest lists them in the order in
    # which they were staged.
    entries.sort(key=lambda entry: entry.file.sequence_number)
    files = [entry.file for entry in entries]
    matched = list(table.storage.each_file(lambda file: _find(table, file, conditions, ranges), files))
    if live_only:
        hit = [file for file, positions in zip(files, matched, strict=True) if len(positions)]
        dead = table.dead_positions(table.position_deletes(live, hit))
        matched = [
            matches[[at not in dead[f.path] for at in matches.tolist()]]
            for f, matches in zip(files, matched, strict=True)
        ]

    shown, room = [], limit
    for entry, positions in zip(reversed(entries), reversed(matched), strict=True):
        if room and len(positions):
            shown.append((entry, positions[-room:].tolist()))
            room -= len(shown[-1][1])
    columns, unreadable = readable_columns(metadata)
    rows = _MatchingRowReader(table, conditions, ranges)
    versions = [Version(entry, position) for entry, positions in reversed(shown) for position in positions]
    cells = [row for entry, positions in reversed(shown) for row in rows.read(entry.file, positions, columns)]
    removals = Removals(table, metadata, branch, versions, rows.read)
    return PeekReport(
        table=table.name,
        outcome="found" if versions else "not-found",
        branch=branch,
        snapshot_id=head.id if head else None,
        key={column.name: to_json(value, column) for column, value in conditions},
        types={column.name: column.type for column in columns},
        columns_not_shown=tuple(unreadable),
        data_files_read=len(files),
        data_files_skipped=len(live.data) + len(live.repeats) - len(files),
        version_count=sum(map(len, matched)),
        versions=tuple(
            _describe(metadata, version, dict(zip(columns, row, strict=True)), removals)
            for version, row in zip(versions, cells, strict=True)
        ),
    )


def _may_hold(
    table: Table, entries: Sequence[Entry], keys: Sequence[Column], ranges: Sequence[KeyRange]
) -> list[Entry]:
    """The entries whose files may hold a matching row.

    A manifest's bounds may be wrong, so a file's own statistics must rule it out too.
    """
    doubted = [entry.file for entry in entries if is_cheap_to_probe(entry.file) and not may_match(entry, keys, ranges)]
    answers = table.storage.each_file(lambda file: probe(table.storage, file, keys, ranges)[0], doubted)
    ruled_out = {file for file, may_hold in zip(doubted, answers, strict=True) if not may_hold}
    return [entry for entry in entries if entry.file not in ruled_out]


def _find(table: Table, file: ContentFile, conditions: Sequence[Condition], ranges: Sequence[KeyRange]) -> Any:
    columns, wanted = zip(*conditions, strict=True)
    positions = [np.empty(0, np.intp)]

    def match(batch: Batch) -> None:
        positions.append(batch.first_position + matching(batch.columns, wanted))

    scan_columns(table.storage, file, columns, match, ranges)
    return np.sort(np.concatenate(positions))


class _MatchingRowReader:
    """Reads other columns of rows that meet the conditions, from the row groups that may hold them."""

    def __init__(self, table: Table, conditions: Sequence[Condition], ranges: Sequence[KeyRange]) -> None:
        self._storage = table.storage
        self._ranges = {condition.column: keys for condition, keys in zip(conditions, ranges, strict=True)}

    def read(self, file: ContentFile, positions: Sequence[int], columns: Sequence[Column]) -> list[tuple[Any, ...]]:
        fetched = list(dict.fromkeys([*columns, *self._ranges]))
        ranges = [self._ranges.get(column, _ANY_VALUE) for column in fetched]
        rows: dict[int, tuple[Any, ...]] = {}

        def keep(batch: Batch) -> None:
            for position in positions:
                if 0 <= (index := position - batch.first_position) < batch.rows:
                    rows[position] = tuple(array[index].as_py() for array in batch.columns[: len(columns)])

        scan_columns(self._storage, file, fetched, keep, ranges)
        return [row for _, row in sorted(rows.items())]


def _describe(metadata: Metadata, version: Version, row: dict[Column, Any], removals: Removals) -> RowVersion:
    deletes = removals.now(version)
    first = removals.first(version) if deletes else None
    return RowVersion(
        values={column.name: to_json(value, column) for column, value in row.items()},
        data_file=version.file.path,
        position=version.position,
        sequence_number=version.file.sequence_number,
        snapshot_id=version.file.snapshot_id,
        committed_at=_committed_at(metadata, version.file),
        live=not deletes,
        removed_by=tuple(_delete(metadata, delete) for delete in deletes),
        first_removed_by=_delete(metadata, first) if first else None,
    )


def _delete(metadata: Metadata, delete: ContentFile) -> Delete:
    kind = "equality-delete" if delete.equality_ids else "deletion-vector" if delete.is_vector else "position-delete"
    # A conversion's delete files have its sequence number, but the id of its prelude.
    numbered = (
        header.id for header in metadata.snapshots.headers() if header.sequence_number == delete.sequence_number
    )
    if not delete.equality_ids and (conversion := metadata.first_labelled(is_conversion, numbered)):
        delete = delete._replace(snapshot_id=conversion.id)
    committed_at = _committed_at(metadata, delete)
    return Delete(kind=kind, file=delete.path, snapshot_id=delete.snapshot_id, committed_at=committed_at)


def _committed_at(metadata: Metadata, file: ContentFile) -> datetime | None:
    snapshot = metadata.snapshot(file.snapshot_id)
    return moment_of(snapshot.timestamp_ms) if snapshot else None
