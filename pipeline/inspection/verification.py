"""Check a committed conversion or compaction: a reader must find the same rows after it as before.

Data files never change, so two snapshots show the same rows if they leave the same positions of the same
files live. Before a promotion, "the rows" are the target's with the staged changes laid over them.
Where a compaction replaced files, their whole rows are compared.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import chain, takewhile
from typing import NamedTuple

import pyarrow as pa
import xxhash
from pyroaring import BitMap64

from eqdv.pipeline.inspection.conditions import readable_columns
from eqdv.pipeline.inspection.differing_rows import (
    GAINED,
    LOST,
    RELABELLED,
    ChangedPositions,
    DifferingRow,
    read_differing_rows,
    unmatched_rows,
)
from eqdv.pipeline.inspection.promotions import is_promotion, promoted_commits
from eqdv.tables.actions.compact.verify import Side, compare_rewritten, find_misstatements, is_compaction
from eqdv.tables.actions.convert.audit import scan
from eqdv.tables.actions.convert.join import join_deletes
from eqdv.tables.actions.convert.repeats import staged_on_copies
from eqdv.tables.actions.convert.steps import budget_of
from eqdv.tables.actions.publish.sources import PUBLISH, Source, is_published
from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, EqdvError, Inapplicable
from eqdv.tables.common.records import OPTIONAL, Record, TableRecord
from eqdv.tables.common.text import did_you_mean, format_moment, moment_of, plural
from eqdv.tables.files.reader import count_rows
from eqdv.tables.history import BEGINNING, ancestors
from eqdv.tables.live import LiveFiles, layers
from eqdv.tables.properties import ACTION, PRELUDE
from eqdv.tables.spec.entries import Content, ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.staging.progress import is_conversion, may_change_rows
from eqdv.tables.table import Table

_MOST_DIFFERENCES = _MOST_DISCARDED_COMMITS = 100
_HASHED_BYTES = 8 << 20
# The actions whose snapshots on the target branch should change no file.
_EMPTY_ACTIONS = (PUBLISH, PRELUDE, "skip")
_EFFECTS = {
    "rows-lost": "loses {rows} of {data_file}, the first at position {first_position}",
    "rows-revived": "brings back {rows} of {data_file}, the first at position {first_position}",
    "rows-changed": "rewrites other rows into {data_file}: {problem}",
    "file-misleading": "adds {data_file}, whose rows some readers may miss: {problem}",
    "file-lost": "loses the data file {data_file}, with {rows}",
    "file-added": "adds the data file {data_file}, with {rows}",
    "file-changed": "changes the partition, sequence number or row ids of {data_file}, with {rows}",
}


class _VisibleRows(NamedTuple):
    """The positions of one manifest entry's file that a reader sees."""

    entry: Entry
    live: BitMap64


_Pair = tuple[_VisibleRows | None, _VisibleRows | None]


@dataclass(frozen=True, kw_only=True)
class RowDifference(Record):
    kind: str
    data_file: str
    rows: int
    first_position: int | None = None
    problem: str | None = field(default=None, metadata=OPTIONAL)

    def __str__(self) -> str:
        """The difference as a clause, for use in a sentence."""
        return _EFFECTS[self.kind].format(**vars(self) | {"rows": plural(self.rows, "row")})


@dataclass(frozen=True, kw_only=True)
class DiscardedCommit(Record):
    snapshot_id: int
    committed_at: datetime
    # Iceberg's operation, or `promote` for a promotion, which carried the writer's staged commits.
    operation: str


@dataclass(frozen=True, kw_only=True)
class Rollback(Record):
    """What it would cost to set the branch back to the snapshot before a wrong commit."""

    snapshot_id: int
    # The commits after that snapshot that change rows on purpose. The first hundred are listed, oldest first.
    discarded_count: int
    discarded: tuple[DiscardedCommit, ...]


@dataclass(frozen=True, kw_only=True)
class VerifyReport(TableRecord):
    """The `outcome` is `verified` or `failed`."""

    snapshot_id: int
    committed_at: datetime
    parent_snapshot_id: int | None
    staged_snapshot_ids: tuple[int, ...]
    data_files: int
    live_rows_before: int
    live_rows_after: int
    difference_count: int
    # The first hundred differences.
    differences: tuple[RowDifference, ...]
    # Up to twenty of the rows that differ, and the Iceberg types of their columns.
    differing_rows: tuple[DifferingRow, ...] = ()
    types: Mapping[str, str] = field(default_factory=dict)
    # Present if a commit of eqdv's has changed rows, and the branch still has that commit.
    rollback: Rollback | None = field(default=None, metadata=OPTIONAL)
    error: EqdvError | None = field(default=None, metadata=OPTIONAL)


def verify(table: Table, branch: str, snapshot_id: int | None = None) -> VerifyReport:
    """Verify a snapshot. A failed check is a report with an error, and a check that cannot be made raises EqdvError."""
    metadata = table.load()
    return verify_snapshot(table, metadata, branch, _choose(metadata, branch, snapshot_id), {})


def verify_snapshot(
    table: Table, metadata: Metadata, branch: str, snapshot: Snapshot, counts: dict[str, int]
) -> VerifyReport:
    """`counts` collects the data files' row counts, so that several checks read each only once."""
    parent = snapshot_before(table, metadata, snapshot)
    staged = promoted_commits(table, metadata, snapshot, branch) if is_promotion(snapshot) else []
    added = [entry for commit in staged for entry in commit.added]
    # Raises if a manifest list is truncated.
    table.manifest_lists(metadata, [snapshot, parent] if parent else [snapshot])
    old, new = scan(table, metadata, parent), scan(table, metadata, snapshot)
    is_meant_to_keep_rows = _is_ours(snapshot) or snapshot.summary.get(ACTION) in _EMPTY_ACTIONS
    if not is_meant_to_keep_rows and old.data.keys() != new.data.keys():
        raise Inapplicable(
            Code.UNSUPPORTED,
            f"Snapshot {snapshot.id} is not a conversion: its operation is {snapshot.summary.get('operation')}, and "
            "it adds or removes data files. Name a conversion, or leave --snapshot out for the newest.",
        )
    sides = progress.tracked([(old, added), (new, [])], "Snapshots read", 2)
    before, after = [_rows(table, metadata, counts, *side) for side in sides]
    pairs, differences, changed = _pairs(table, before, after), list[RowDifference](), list[ChangedPositions]()
    if is_compaction(snapshot):
        pairs, differences, changed = _compare_rewritten(table, metadata, snapshot, pairs, counts)
    for difference, positions in (found for pair in pairs for found in _differences(*pair, old)):
        differences.append(difference)
        changed.append(positions)
    has_changed_rows = any(difference.kind != "file-misleading" for difference in differences)
    rollback = _rollback(metadata, branch, snapshot, parent) if has_changed_rows else None
    error = _failure(snapshot, parent, differences, rollback) if differences else None
    return VerifyReport(
        table=table.name,
        outcome="failed" if error else "verified",
        snapshot_id=snapshot.id,
        committed_at=moment_of(snapshot.timestamp_ms),
        parent_snapshot_id=parent.id if parent else None,
        staged_snapshot_ids=tuple(commit.snapshot.id for commit in staged),
        data_files=len(before),
        live_rows_before=sum(len(rows.live) for rows in before),
        live_rows_after=sum(len(rows.live) for rows in after),
        difference_count=len(differences),
        differences=tuple(differences[:_MOST_DIFFERENCES]),
        differing_rows=tuple(read_differing_rows(table, metadata, changed)) if changed else (),
        types={column.name: column.type for column in readable_columns(metadata)[0]} if changed else {},
        rollback=rollback,
        error=error,
    )


def _is_ours(snapshot: Snapshot) -> bool:
    return is_conversion(snapshot) or is_compaction(snapshot) or is_published(snapshot)


def _choose(metadata: Metadata, branch: str, snapshot_id: int | None) -> Snapshot:
    if snapshot_id is None:
        chosen = next(filter(_is_ours, ancestors(metadata, metadata.head(branch))), None)
        problem = f"The branch {branch} has no conversion by eqdv to verify: there was none, or it has expired."
    else:
        chosen = metadata.snapshot(snapshot_id)
        known = list(map(str, metadata.snapshots))
        # Tools that read JSON numbers as doubles change an id's last digits.
        hint = did_you_mean(str(snapshot_id), known, cutoff=0.75) or " Check the id."
        problem = f"The table has no snapshot {snapshot_id}: it has expired, or never was.{hint}"
    if chosen is None:
        raise Inapplicable(Code.SNAPSHOT_NOT_FOUND, problem)
    return chosen


def snapshot_before(table: Table, metadata: Metadata, snapshot: Snapshot) -> Snapshot | None:
    """The snapshot to compare with: the parent, or a clean snapshot's source.

    None only if it is certain that there was no parent.
    """
    parent_id = Source.of(snapshot).id if is_published(snapshot) else table.history(metadata).parent_id(snapshot)
    parent = metadata.snapshot(parent_id)
    if parent and parent.summary.get(ACTION) == PRELUDE:  # The same commit wrote it, so it proves less.
        return metadata.snapshot(table.history(metadata).parent_id(parent)) or parent
    if parent is None and parent_id != BEGINNING:
        which = "its parent" if parent_id is None else f"its parent, {parent_id},"
        raise Inapplicable(
            Code.SNAPSHOT_NOT_FOUND,
            f"Snapshot {snapshot.id} can no longer be verified: {which} has expired. "
            "Verify before snapshots expire, or convert with --verify.",
        )
    return parent


def _rows(
    table: Table, metadata: Metadata, counts: dict[str, int], live: LiveFiles, staged: Sequence[Entry] = ()
) -> list[_VisibleRows]:
    """The rows that a reader sees.

    `counts` collects each file's row count from the file itself, since a manifest's count may be wrong.
    """
    # A staged file that the target already has counts once, since a promotion must not add it again.
    data = {entry.file.path: entry for entry in staged if entry.file.content == Content.DATA} | live.data
    equality = live.equality_deletes + [e.file for e in staged if e.file.content == Content.EQUALITY_DELETES]
    by_position = [e.file for e in staged if e.file.content == Content.POSITION_DELETES]
    staged_positions = [*table.positions(by_position), staged_on_copies(table, metadata, by_position, data)]
    uncounted = [entry.file for path, entry in data.items() if path not in counts]
    counted = table.storage.each_file(partial(count_rows, table.storage), uncounted)
    counted = progress.tracked(counted, "Data files counted", len(uncounted))
    counts.update(zip((file.path for file in uncounted), counted, strict=True))
    rows = []
    for layer in layers([*data.values(), *live.repeats]):
        dead = join_deletes(table, metadata, layer, equality, budget_of())
        committed = table.dead_positions(
            table.position_deletes(live, (e.file for e in layer if e.file.path in live.data))
        )
        for named in (committed, *staged_positions):
            for path in named.keys() & dead.keys():
                dead[path] |= named[path]
        for entry in layer:
            visible = BitMap64(range(counts[entry.file.path])) - dead.pop(entry.file.path)
            visible.run_optimize()  # Otherwise a few dead rows make every row of the table take a bit.
            rows.append(_VisibleRows(entry, visible))
    return rows


def _pairs(table: Table, before: list[_VisibleRows], after: list[_VisibleRows]) -> list[_Pair]:
    """Pair each entry before the commit with the entry that it became, in order of path.

    A file that is listed repeatedly has several entries, and one of them may have moved to a copy of the file.
    """

    def lineage(rows: _VisibleRows) -> Hashable:
        return rows.entry.file._replace(path="")

    def exactly(rows: _VisibleRows) -> Hashable:
        return rows.entry.file, _first_row_id(rows.entry)

    def contents(rows: _VisibleRows) -> Hashable:
        """Only a file with the same lineage as one on the other side can be its copy, so no other is read."""
        path = rows.entry.file.path
        return table.storage.with_file(path, _hash_of) if lineage(rows) in on_both_sides else path

    pairs: list[_Pair] = []

    def pair_by(key: Callable[[_VisibleRows], Hashable]) -> None:
        if not (before and after):
            return
        waiting = defaultdict(list)
        for rows in reversed(after):
            waiting[key(rows)].append(rows)
        paired = [(rows, same.pop() if (same := waiting[key(rows)]) else None) for rows in before]
        pairs.extend(pair for pair in paired if pair[1])
        before[:], after[:] = [old for old, new in paired if not new], list(chain(*waiting.values()))

    before, after = list(before), list(after)
    pair_by(exactly)
    pair_by(lambda rows: rows.entry.file)
    pair_by(lambda rows: rows.entry.file.path)
    on_both_sides = set(map(lineage, before)) & set(map(lineage, after))
    pair_by(lambda rows: (lineage(rows), _first_row_id(rows.entry), contents(rows)))
    pair_by(lambda rows: (lineage(rows), contents(rows)))
    pairs += [*((rows, None) for rows in before), *((None, rows) for rows in after)]
    return sorted(pairs, key=lambda pair: _path(*pair))


def _hash_of(file: pa.NativeFile) -> bytes:
    digest = xxhash.xxh128()
    for offset in range(0, file.size(), _HASHED_BYTES):
        digest.update(file.read_at(min(_HASHED_BYTES, file.size() - offset), offset))
    return digest.digest()


def _compare_rewritten(
    table: Table, metadata: Metadata, snapshot: Snapshot, pairs: list[_Pair], counts: dict[str, int]
) -> tuple[list[_Pair], list[RowDifference], list[ChangedPositions]]:
    """The pairs that no rewritten group accounts for, the groups whose rows changed, and the rows of the first one."""

    def live_rows(files: Side, paths: Iterable[str]) -> list[tuple[ContentFile, BitMap64]]:
        return [(files[path][0].file, BitMap64(range(counts[path])) - files[path][1]) for path in paths]

    def side(files: Iterable[_VisibleRows]) -> Side:
        return {e.file.path: (e, BitMap64(range(counts[e.file.path])) - live) for e, live in files}

    removed, added = (
        side(old for old, new in pairs if old and not new),
        side(new for old, new in pairs if new and not old),
    )
    compared, differences, changed = set[str](), [], list[ChangedPositions]()
    groups = compare_rewritten(table, metadata, snapshot, removed, added)
    for inputs, outputs, problem in progress.tracked(groups, "Groups compared"):
        compared.update(inputs, outputs)
        if problem:
            rows = sum(counts[path] for path in outputs)
            differences.append(RowDifference(kind="rows-changed", data_file=outputs[0], rows=rows, problem=problem))
            changed = changed or unmatched_rows(table, metadata, live_rows(removed, inputs), live_rows(added, outputs))
    for path, problem in find_misstatements(table, metadata, snapshot, added):
        differences.append(RowDifference(kind="file-misleading", data_file=path, rows=counts[path], problem=problem))
    return [pair for pair in pairs if all(pair) or _path(*pair) not in compared], differences, changed


def _path(old: _VisibleRows | None, new: _VisibleRows | None) -> str:
    return next(rows.entry.file.path for rows in (old, new) if rows)


def _differences(
    old: _VisibleRows | None, new: _VisibleRows | None, parent: LiveFiles
) -> Iterator[tuple[RowDifference, ChangedPositions]]:
    file = next(rows.entry.file for rows in (old, new) if rows)
    path = file.path
    was, now = (rows.live if rows else BitMap64() for rows in (old, new))
    is_changed = old and new and _is_changed(old.entry, new.entry, is_promoted=path not in parent.data)
    for kind, change, rows in (
        ("rows-lost" if new else "file-lost", LOST, was - now),
        ("rows-revived" if old else "file-added", GAINED, now - was),
        ("file-changed", RELABELLED, was & now if is_changed else BitMap64()),
    ):
        if rows:
            difference = RowDifference(kind=kind, data_file=path, rows=len(rows), first_position=rows.min())
            yield difference, ChangedPositions(change, file, rows)


def _first_row_id(entry: Entry) -> int | None:
    first: int | None = entry.data_file().get("first_row_id")
    return first


def _is_changed(old: Entry, new: Entry, *, is_promoted: bool) -> bool:
    """Whether a manifest now gives a file's rows other values or another lineage."""
    if old.file.scope != new.file.scope:
        return True
    if is_promoted:  # A promotion gives the file new sequence numbers and row ids.
        return False
    # The first commit after an upgrade to version 3 gives older files their row ids.
    old_id, new_id = _first_row_id(old), _first_row_id(new)
    return old.file.sequence_number != new.file.sequence_number or old_id not in (None, new_id)


def _rollback(metadata: Metadata, branch: str, snapshot: Snapshot, parent: Snapshot | None) -> Rollback | None:
    lineage = list(ancestors(metadata, metadata.head(branch)))
    if parent is None or ACTION not in snapshot.summary or snapshot.id not in (each.id for each in lineage):
        return None
    undone = list(takewhile(lambda each: each.id != parent.id, lineage))[::-1]
    discarded = [
        DiscardedCommit(
            snapshot_id=each.id,
            committed_at=moment_of(each.timestamp_ms),
            operation="promote" if is_promotion(each) else str(each.summary.get("operation")),
        )
        for each in undone
        if is_promotion(each) or (ACTION not in each.summary and may_change_rows(each))
    ]
    listed = tuple(discarded[:_MOST_DISCARDED_COMMITS])
    return Rollback(snapshot_id=parent.id, discarded_count=len(discarded), discarded=listed)


def _cost_of(rollback: Rollback | None) -> str:
    if rollback is None:
        return ""
    if not rollback.discarded:
        return " As of now, a rollback to it would discard no commit of the writer."
    first = rollback.discarded[0]
    return (
        f" A rollback to it would discard {plural(rollback.discarded_count, 'commit')} of the writer, from snapshot "
        f"{first.snapshot_id} at {format_moment(first.committed_at)} on, which the writer would have to replay."
    )


def _failure(
    snapshot: Snapshot, parent: Snapshot | None, differences: Sequence[RowDifference], rollback: Rollback | None
) -> EqdvError:
    more = f" ({plural(len(differences), 'difference')} in all)" if len(differences) > 1 else ""
    remedy = "eqdv did not make it, so that may be intended."
    if all(difference.kind == "file-misleading" for difference in differences):
        remedy = "The rows are intact. Write the files again with `eqdv compact --rewrite-all`."
    elif is_published(snapshot):
        remedy = "It is a clean snapshot, so only readers of a tag or a mirror can have seen it. Report this."
    elif ACTION in snapshot.summary:
        keep = f" Tag snapshot {parent.id}, which has the right rows, so that it does not expire." if parent else ""
        remedy = f"Stop eqdv on this table, and report this.{keep}{_cost_of(rollback)}"
    return EqdvError(
        Code.VERIFY_FAILED, f"Verification failed: snapshot {snapshot.id} {differences[0]}{more}. {remedy}"
    )
