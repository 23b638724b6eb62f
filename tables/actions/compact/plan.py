"""Plan a compaction, from metadata.

An output takes the highest data sequence number of its inputs. That is sound if no live equality delete applies to
some of them and not to others, so files on two sides of such a delete go in different groups.
"""

import uuid
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from eqdv.tables.actions.compact.clustering import arrange, in_clustered_order
from eqdv.tables.actions.compact.packing import Candidate, pack
from eqdv.tables.actions.compact.policy import Thresholds
from eqdv.tables.actions.compact.sorted_runs import plan_sorted
from eqdv.tables.actions.compact.staged import StagedFiles, read_staged
from eqdv.tables.actions.compact.unsupported import describe_unsupported, known_unsupported
from eqdv.tables.actions.compact.where import partition_filter
from eqdv.tables.commands import branch_flags, command
from eqdv.tables.commits.snapshots import mergeable
from eqdv.tables.common.text import plural
from eqdv.tables.files.rewrite.copy import Arrangement
from eqdv.tables.files.rewrite.reader import FORMATS, Input
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.live import LiveFiles
from eqdv.tables.spec.entries import GLOBAL_SCOPE, ContentFile, Entry, Scope
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.partition_paths import partition_path
from eqdv.tables.table import Table

# A step's groups are committed together.
_STEP_BYTES, _STEP_GROUPS = 16 << 30, 2048
# Opening a file costs a scan about as much as reading this many bytes. Iceberg's planner assumes the same.
_OPEN_FILE_BYTES = 4 << 20


class Group(NamedTuple):
    """Data files of one spec and partition that become new files together, or not at all."""

    # Unique among all plans. The summary of the snapshot that commits the group names it.
    id: str
    branch: str
    # The table's last sequence number at planning.
    planned_at: int
    inputs: tuple[Input, ...]
    position_deletes: tuple[ContentFile, ...]
    # The fields that waiting equality deletes use, which must be kept even if they have been dropped.
    keys: tuple[int, ...]
    # The partition, spelled as its folder is.
    folder: str
    target_file_size: int
    # Estimates from the manifests, whose counts may be wrong.
    dead_rows: int
    live_bytes: int
    arrangement: Arrangement

    @property
    def files(self) -> list[ContentFile]:
        return [source.file for source in self.inputs]

    @property
    def scope(self) -> Scope:
        return self.inputs[0].file.scope

    @property
    def sequence_number(self) -> int:
        return max(file.sequence_number for file in self.files)

    @property
    def expected_files(self) -> int:
        return max(self.live_bytes > 0, round(self.live_bytes / self.target_file_size))


class DataFileTotals(NamedTuple):
    """Totals over a branch's live data files, as their manifests state them."""

    data_files: int = 0
    data_bytes: int = 0
    small_files: int = 0
    rows: int = 0
    dead_rows: int = 0


@dataclass(frozen=True)
class Plan:
    health: DataFileTotals
    # A sentence for each reason why files that are worth rewriting are left alone.
    notes: list[str]
    manifests_to_merge: int
    # The files of each group, and the function that makes a Group of them. Asking whether work is due makes none.
    members: Sequence[list[Candidate]] = ()
    make_group: Callable[[list[Candidate]], Group] | None = None

    @cached_property
    def groups(self) -> list[Group]:
        return list(map(self.make_group, self.members)) if self.make_group else []

    @property
    def is_due(self) -> bool:
        return bool(self.members or self.manifests_to_merge)

    def steps(self) -> Iterator[list[Group]]:
        step: list[Group] = []
        live_bytes = 0
        for group in self.groups:
            step.append(group)
            live_bytes += group.live_bytes
            if len(step) >= _STEP_GROUPS or live_bytes >= _STEP_BYTES:
                yield step
                step, live_bytes = [], 0
        if step or (self.manifests_to_merge and not self.groups):
            yield step


def plan_compaction(
    table: Table,
    metadata: Metadata,
    thresholds: Thresholds,
    branch: str,
    staging: str | None = None,
    only: Set[str] | None = None,
) -> Plan:
    """Group the data files that are worth rewriting: among all, or among `only` these paths.

    Planning opens no data file, so it is also the way to ask whether compaction is due.
    """
    live = table.live(metadata, metadata.head(branch))
    applying = table.position_deletes(live, (entry.file for entry in live.data.values()))
    files = [Candidate(entry, table.count_dead_rows(path, applying[path])) for path, entry in live.data.items()]
    files.sort(key=lambda file: file.entry.file.sequence_number)
    health = DataFileTotals(
        data_files=len(files),
        data_bytes=sum(file.entry.file.size for file in files),
        small_files=sum(file.is_small(thresholds) for file in files),
        rows=sum(file.entry.file.record_count for file in files),
        dead_rows=sum(file.dead_rows for file in files),
    )
    merging = len(mergeable(metadata, live, metadata.last_sequence_number)) if metadata.format_version > 1 else 0
    files = [file for file in files if only is None or file.entry.file.path in only]
    if thresholds.where:
        is_wanted = partition_filter(metadata, thresholds.where)
        files = [file for file in files if is_wanted(file.entry.file.scope)]
    # Nothing more is read unless some files would be worth rewriting if no obstacle applied.
    ideal, unlimited = _packed(metadata, files, (), thresholds), thresholds._replace(max_bytes=None)
    if not (ideal or (thresholds.max_bytes and _packed(metadata, files, (), unlimited))):
        return Plan(health, [], merging)
    if obstacle := _obstacle(metadata):
        return Plan(health, [f"No file is compacted, since {obstacle}."], merging)

    staged = read_staged(table, metadata, branch, staging)
    held, unsupported = dict(_held(live, staged)), known_unsupported(table, metadata)
    excluded = held.keys() | unsupported.keys()
    available = [file for file in files if file.entry.file.path not in excluded]
    packed = (
        _packed(metadata, available, live.equality_deletes, thresholds) if excluded or live.equality_deletes else ideal
    )
    left = _paths(ideal) - _paths(packed)
    convert = command(metadata, "convert", *branch_flags(metadata, branch, staging))
    waiting = f"equality deletes lie between their commits. Run `{convert}` first" if live.equality_deletes else None
    reasons = Counter(held.get(path, waiting) for path in left - unsupported.keys())
    notes = sorted(f"Left {plural(count, 'file')} alone: {reason}." for reason, count in reasons.items() if reason)
    notes += describe_unsupported({path: unsupported[path] for path in sorted(left & unsupported.keys())})
    notes += filter(None, [thresholds.order_note])
    if thresholds.max_bytes:
        affordable = _best_within(packed, thresholds.max_bytes, thresholds.target_file_size)
        # The budget also limits the size of a group, so some files are in none because of it.
        wanted = packed + _packed(metadata, available, live.equality_deletes, unlimited)
        if postponed := len(_paths(wanted) - _paths(affordable)):
            notes.append(f"Left {plural(postponed, 'file')} alone: --max-bytes has no room for them.")
        packed = affordable

    keys = tuple(sorted({i for d in (*live.equality_deletes, *staged.equality_deletes) for i in d.equality_ids}))

    def make_group(unordered: list[Candidate]) -> Group:
        members, arrangement = arrange(metadata, unordered, thresholds.order)
        return Group(
            id=uuid.uuid4().hex[:16],
            branch=branch,
            planned_at=metadata.last_sequence_number,
            inputs=tuple(input_of(file.entry) for file in members),
            position_deletes=tuple(dict.fromkeys(d for file in members for d in applying[file.entry.file.path])),
            keys=keys,
            folder=partition_path(metadata, members[0].entry.file.scope),
            target_file_size=thresholds.target_file_size,
            dead_rows=sum(file.dead_rows for file in members),
            live_bytes=sum(file.live_bytes for file in members),
            arrangement=arrangement,
        )

    return Plan(health, notes, merging, packed, make_group)


def input_of(entry: Entry) -> Input:
    return Input(entry.file, entry.data_file().get("first_row_id"))


def _packed(
    metadata: Metadata, files: Iterable[Candidate], deletes: Iterable[ContentFile], thresholds: Thresholds
) -> list[list[Candidate]]:
    numbers = defaultdict(list)
    for delete in deletes:
        numbers[delete.scope].append(delete.sequence_number)
    in_scope = cache(lambda scope: sorted(numbers[scope] + numbers[GLOBAL_SCOPE]))
    alike = defaultdict(list)
    for file in files:
        data = file.entry.file
        alike[data.scope, bisect_right(in_scope(data.scope), data.sequence_number)].append(file)
    return [group for mergeable_files in alike.values() for group in _groups(metadata, mergeable_files, thresholds)]


def _groups(metadata: Metadata, files: Sequence[Candidate], thresholds: Thresholds) -> list[list[Candidate]]:
    """The groups among files of one partition, on one side of every equality delete."""
    if thresholds.order:
        return plan_sorted(metadata, files, thresholds.order, thresholds)
    if len(groups := pack(files, thresholds)) < 2:
        return groups
    # Each group should cover a range of its own, and the files of one commit may be listed in any order.
    wanted = [file for file in files if file.is_small(thresholds) or file.is_due(thresholds)]
    return pack(in_clustered_order(metadata, wanted), thresholds)


def _best_within(groups: Sequence[list[Candidate]], max_bytes: int, target_file_size: int) -> list[list[Candidate]]:
    """The groups that fit the budget, in the order of what they save a scan for each byte that they rewrite."""

    def cost(group: Sequence[Candidate]) -> int:
        return sum(file.live_bytes for file in group)

    def gain(group: Sequence[Candidate]) -> float:
        fewer_files = len(group) - max(1, round(cost(group) / target_file_size))
        dead_bytes = sum(file.entry.file.size for file in group) - cost(group)
        return (fewer_files * _OPEN_FILE_BYTES + dead_bytes) / max(cost(group), 1)

    chosen = []
    for group in sorted(groups, key=gain, reverse=True):
        if cost(group) <= max_bytes:
            chosen.append(group)
            max_bytes -= cost(group)
    return chosen


def _paths(groups: Iterable[Sequence[Candidate]]) -> set[str]:
    return {file.entry.file.path for group in groups for file in group}


def _obstacle(metadata: Metadata) -> str | None:
    if metadata.format_version == 1:
        return f"the table has format version 1. Run `{command(metadata, 'upgrade')}` first"
    if (written := metadata.properties.get("write.format.default", "parquet").lower()) != "parquet":
        return f"the table writes {written}, and eqdv writes only Parquet"
    return RowSchema.of(metadata).obstacle


def _held(live: LiveFiles, staged: StagedFiles) -> Iterator[tuple[str, str]]:
    """The data files that must stay as they are, each with the reason."""
    for path, entry in live.data.items():
        if entry.file.format not in FORMATS:
            yield path, f"eqdv cannot read the format {entry.file.format}"
        elif staged.holds(entry.file):
            yield path, "staged commits that wait may need them. Promote those first"
    for repeat in live.repeats:
        yield repeat.file.path, "the table lists them twice"
