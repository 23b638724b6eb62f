"""Choose the groups that keep a partition sorted, by how its files overlap.

As in a log-structured merge tree, the files form runs, and no two files of a run overlap. A lookup opens one file of
each run. The largest run joins a merge by the rule by which small files are packed: only if the others together are
about as large. So a few upserts never cause a rewrite of it. The small runs above it are merged more readily, since
each costs a lookup as much as a large one, and is cheap to rewrite. Within a run, only neighbours are packed, so that
it stays a run.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from eqdv.tables.actions.compact import packing
from eqdv.tables.actions.compact.key_ranges import UNKNOWN, ScaledRange, connected, key_ranges, split_into_runs
from eqdv.tables.actions.compact.packing import Candidate
from eqdv.tables.actions.compact.policy import Thresholds
from eqdv.tables.common.digests import digest
from eqdv.tables.spec.columns import key_columns
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.sort_orders import UNSORTED, SortOrder
from eqdv.tables.spec.statistics import Statistics

# A group is sorted on one worker, and spills to its disk. `max_bytes` replaces this limit.
_MOST_GROUP_BYTES = 4 << 30
# With fewer rows than this, a lookup reads too little for a sort, or a merge of runs, to pay.
_ROWS_WORTH_SORTING, _ROWS_WORTH_MERGING = 1 << 16, 1 << 18
# A small run above the largest joins a merge unless it is more than this many times the smaller runs together.
# A higher ratio saves a lookup few more runs, and rewrites many more bytes.
_SMALL_RUN_RATIO = 2

_range_of = attrgetter("key_range")


def order_mark(order: SortOrder) -> str:
    """The part of a new file's name that records its order. A manifest can only name one that the table declares."""
    return f"by{digest([order.is_z_order, *map(list, order.fields)]) & 0xFFFFFFFF:08x}-"


@dataclass(frozen=True, eq=False)
class _FileSet:
    """Files that are planned as one: a single file, a run, or the inputs of a merge that has been decided."""

    files: Sequence[Candidate]
    key_range: ScaledRange
    # The common start of the names of files that one earlier rewrite sorted in this order. Empty for other files.
    rewrite: str = ""
    must_be_sorted: bool = False

    @classmethod
    def of(cls, parts: Sequence["_FileSet"]) -> "_FileSet":
        files = [file for part in parts for file in part.files]
        key_range = ScaledRange.around([part.key_range for part in parts])
        return cls(files, key_range, parts[0].rewrite, any(part.must_be_sorted for part in parts))

    @cached_property
    def live_bytes(self) -> int:
        return sum(file.live_bytes for file in self.files)

    def is_small(self, thresholds: Thresholds) -> bool:
        return sum(file.entry.file.size for file in self.files) < thresholds.min_file_size

    def is_due(self, thresholds: Thresholds) -> bool:
        due = sum(file.entry.file.size for file in self.files if file.is_due(thresholds))
        return self.must_be_sorted or 0 < sum(file.entry.file.size for file in self.files) <= 2 * due


def plan_sorted(
    metadata: Metadata, files: Sequence[Candidate], order: SortOrder, thresholds: Thresholds
) -> list[list[Candidate]]:
    """Form the groups, from files of one partition that may be merged."""
    if len(files) == 1 and files[0].live_rows < _ROWS_WORTH_SORTING:
        return packing.pack(files, thresholds)
    sets = _with_lone_files_due(_file_sets(metadata, files, order), order)
    merges = list(_merges(sets, thresholds))
    merged = {member for merge in merges for member in merge}
    sets = [member for member in sets if member not in merged]
    sets += [replace(_FileSet.of(merge), must_be_sorted=True) for merge in merges]
    groups = [list(_FileSet.of(group).files) for run in _runs(sets) for group in _pack_neighbours(run, thresholds)]
    planned = {file.entry.file.path for group in groups for file in group}
    return groups + [[file] for file in files if file.entry.file.path not in planned and file.is_due(thresholds)]


def leading_ranges(metadata: Metadata, files: Sequence[Candidate], order: SortOrder) -> list[ScaledRange]:
    """Each file's range of the first sort field that varies within the partition."""
    entries = [file.entry for file in files]
    constant = {(field.get("source-id"), field["transform"]) for field in metadata.specs[entries[0].file.scope[0]]}
    for field in order.fields:
        if (field.source_id, field.transform) in constant:
            continue
        if field.transform.startswith("bucket"):
            break
        ranges = key_ranges(Statistics(metadata, key_columns(metadata, [field.source_id])), entries)
        if set(ranges) != {ScaledRange(0, 0)}:
            return ranges
    else:
        return [ScaledRange(0, 0)] * len(files)
    return [UNKNOWN] * len(files)


def _file_sets(metadata: Metadata, files: Sequence[Candidate], order: SortOrder) -> list[_FileSet]:
    """A set for each file. The files of one sort are a run whatever their bounds say, so those may share a set."""
    ranges = [UNKNOWN] * len(files) if order.is_z_order else leading_ranges(metadata, files, order)
    mark, by_rewrite = order_mark(order), defaultdict(list)
    for file, key_range in zip(files, ranges, strict=True):
        rewrite, is_marked, _ = packing.file_name(file.entry.file.path).partition(mark)
        rewrite = rewrite if is_marked else ""
        by_rewrite[rewrite].append(_FileSet([file], key_range.core, rewrite))
    others = by_rewrite.pop("", [])
    return others + [_FileSet.of(part) for run in by_rewrite.values() for part in connected(run, _range_of)]


def _with_lone_files_due(sets: Sequence[_FileSet], order: SortOrder) -> list[_FileSet]:
    """A large unsorted file that is nearly all of its run is worth sorting by itself, since lookups read all of it."""
    due = set()
    for run in _runs(sets):
        largest = max(run, key=lambda member: member.live_bytes)
        file, is_lone = largest.files[0], largest.live_bytes > 0.9 * sum(member.live_bytes for member in run)
        if is_lone and not largest.rewrite and file.live_rows >= _ROWS_WORTH_SORTING:
            claimed = file.entry.data_file().get("sort_order_id")
            if order.id == UNSORTED or claimed != order.id:
                due.add(largest)
    return [replace(member, must_be_sorted=True) if member in due else member for member in sets]


def _runs(sets: Sequence[_FileSet]) -> list[list[_FileSet]]:
    return split_into_runs(sorted(sets, key=lambda member: -member.live_bytes), _range_of)


def _merges(sets: Sequence[_FileSet], thresholds: Thresholds, ratio: int = 1) -> Iterator[list[_FileSet]]:
    """The overlapping files that are worth merging. A run that is over `ratio` times the others is left out."""
    most_bytes = thresholds.max_bytes or _MOST_GROUP_BYTES
    for cluster in connected(sets, _range_of):
        if len(cluster) == 1:
            continue
        runs = {_FileSet.of(run): run for run in _runs(cluster)}
        tier = packing.without_oversized(list(runs), thresholds, ratio)
        rows = sum(file.live_rows for run in tier for file in run.files)
        if len(tier) < len(runs):
            largest = max((run for run in runs if run not in tier), key=lambda run: run.live_bytes)
            above = [member for run, members in runs.items() if run is not largest for member in members]
            yield from _merges(above, thresholds, _SMALL_RUN_RATIO)
        elif sum(run.live_bytes for run in tier) > most_bytes:
            for share in _shares(cluster, most_bytes):
                yield from _merges(share, thresholds)
        elif len(tier) > 1 and (rows >= _ROWS_WORTH_MERGING or packing.is_worth_rewriting(tier, thresholds)):
            yield cluster


def _shares(cluster: Sequence[_FileSet], most_bytes: int) -> Iterator[list[_FileSet]]:
    """Divide files that are too many for one group.

    What one rewrite has sorted is left out once it fills half a group. Otherwise its rows could be sorted for ever.
    """
    sorted_bytes = Counter[str]()
    for member in cluster:
        sorted_bytes[member.rewrite] += member.live_bytes if member.rewrite else 0
    share: list[_FileSet] = []
    size = 0
    for member in cluster:
        if 2 * sorted_bytes[member.rewrite] < most_bytes:
            if size + member.live_bytes > most_bytes:
                yield share
                share, size = [], 0
            share.append(member)
            size += member.live_bytes
    yield share


def _pack_neighbours(run: Sequence[_FileSet], thresholds: Thresholds) -> Iterator[list[_FileSet]]:
    """Pack a run's small and due files. A file that stays as it is divides those before it from those after it."""
    for is_wanted, neighbours in groupby(run, lambda member: member.is_small(thresholds) or member.is_due(thresholds)):
        for members in packing.bins(list(neighbours), thresholds) if is_wanted else ():
            kept = set(packing.without_oversized(members, thresholds))
            if len(kept) < len(members):
                for is_kept, fewer in groupby(members, kept.__contains__):
                    yield from _pack_neighbours(list(fewer), thresholds) if is_kept else ()
            elif packing.is_worth_rewriting(members, thresholds):
                yield members
