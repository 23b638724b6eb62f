"""Arrange a group's rows in its new files, so that a filter reads no more of them than it did of the old ones.

Readers skip whole row groups by their bounds. Files that do not overlap in some column, as with ascending keys and
times, are therefore copied in that column's order, into row groups no larger than their own.
"""

import math
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter

from eqdv.tables.actions.compact.key_ranges import ScaledRange, key_ranges, split_into_runs
from eqdv.tables.actions.compact.packing import Candidate, file_name
from eqdv.tables.files.rewrite.copy import Arrangement
from eqdv.tables.spec import values
from eqdv.tables.spec.columns import field_paths, key_columns
from eqdv.tables.spec.entries import Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.sort_orders import SortOrder
from eqdv.tables.spec.statistics import Statistics

# Smaller row groups would make footers large and scans slow. Up to a point, the floor rises with the group's rows.
_LEAST_ROWS, _HIGHEST_FLOOR_ROWS, _ROW_GROUPS_AT_THE_FLOOR = 1 << 14, 1 << 16, 256
# A sorted group has about this many row groups, unless they would then be too large for a lookup.
_SORTED_ROW_GROUPS, _MOST_SORTED_ROWS = 32, 1 << 17
# A lookup reads a row group of every sorted run, so those of the small runs should add little to that of the largest.
_LEAST_SORTED_ROWS = 1 << 12
_MOST_COLUMNS_TRIED = 16


def row_group_mark(arrangement: Arrangement) -> str:
    """The part of a new file's name that records the rows in its row groups. Its manifest entry may not list those."""
    return f"rows{arrangement.row_group_rows}-" if arrangement.row_group_rows else ""


def in_clustered_order(metadata: Metadata, files: Sequence[Candidate]) -> list[Candidate]:
    """The files that lie side by side in some column, in its order, and then the others as they were."""
    return _followed_by_others(_largest_run(metadata, files), files)


def arrange(
    metadata: Metadata, files: Sequence[Candidate], order: SortOrder | None
) -> tuple[list[Candidate], Arrangement]:
    """The order in which to read a group's files, and how to write their rows."""
    rows = _live_rows(files)
    least_rows = _LEAST_SORTED_ROWS if order else _LEAST_ROWS
    if rows <= least_rows:
        return list(files), Arrangement(order)
    run = _largest_run(metadata, files)
    row_group_rows = _typical_row_group(files, run)
    if order:
        row_group_rows = min(row_group_rows or rows, math.ceil(rows / _SORTED_ROW_GROUPS), _MOST_SORTED_ROWS)
    floor = min(max(rows // _ROW_GROUPS_AT_THE_FLOOR, least_rows), _HIGHEST_FLOOR_ROWS)
    arranged = _followed_by_others(run, files)
    first_other = arranged[len(run)].entry.file.path if 0 < len(run) < len(files) and not order else None
    return arranged, Arrangement(order, row_group_rows and max(row_group_rows, floor), first_other)


def _live_rows(files: Sequence[Candidate]) -> int:
    return sum(file.live_rows for file in files)


def _followed_by_others(run: Sequence[Candidate], files: Sequence[Candidate]) -> list[Candidate]:
    paths = {file.entry.file.path for file in run}
    return [*run, *(file for file in files if file.entry.file.path not in paths)]


def _largest_run(metadata: Metadata, files: Sequence[Candidate]) -> list[Candidate]:
    """Several files that do not overlap in one column and hold most of the rows, in that column's order, or none."""
    best: list[Candidate] = []
    rows = _live_rows(files)
    if len(files) < 2 or rows <= _LEAST_ROWS:
        return best
    largest_first = sorted(files, key=lambda file: -file.live_rows)
    for field_id, _ in zip(_columns_to_try(metadata), range(_MOST_COLUMNS_TRIED), strict=False):
        statistics = Statistics(metadata, key_columns(metadata, [field_id]))
        ranges = key_ranges(statistics, [file.entry for file in largest_first])
        # Files that all hold one and the same value are not clustered by it, so here they count as overlapping.
        widened = (ScaledRange(lower, math.nextafter(upper, math.inf)) for lower, upper in (r.core for r in ranges))
        run = [file for _, file in split_into_runs(zip(widened, largest_first, strict=True), itemgetter(0))[0]]
        if len(run) > 1 and _live_rows(run) > max(_live_rows(best), rows // 2):
            best = run
        if len(best) == len(files):
            break
    return best


def _columns_to_try(metadata: Metadata) -> Iterator[int]:
    """The identifier fields first, since lookups use those."""
    types = {path[-1]["id"]: path[-1]["type"] for path in field_paths(metadata.schema)}
    for field_id in dict.fromkeys([*(metadata.schema.get("identifier-field-ids") or ()), *types]):
        if isinstance(name := types.get(field_id), str) and values.kind_of(name) in values.PRIMITIVES - {"unknown"}:
            yield field_id


def _typical_row_group(files: Sequence[Candidate], run: Sequence[Candidate]) -> int | None:
    """The rows in the row group of the median row, or None if readers could skip the row groups of too few rows."""
    in_run, sizes = {file.entry.file.path for file in run}, []
    for file in files:
        size = _row_group_rows(file.entry)
        if size < file.entry.file.record_count or file.entry.file.path in in_run:
            sizes.append((size, file.live_rows))
    remaining = _live_rows(files) / 2
    for size, rows in sorted(sizes):
        if (remaining := remaining - rows) <= 0:
            return size
    return None


def _row_group_rows(entry: Entry) -> int:
    """The rows in one of a file's row groups, by its split offsets, or else by its name."""
    if offsets := entry.data_file().get("split_offsets"):
        return math.ceil(entry.file.record_count / len(offsets))
    marked = re.search(r"-for\d+-rows(\d{1,9})-", file_name(entry.file.path))
    return min(int(marked[1]), entry.file.record_count) if marked else entry.file.record_count
