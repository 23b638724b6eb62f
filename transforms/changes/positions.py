"""Which rows each commit adds and removes, as positions in data files. Only key columns are read for this.

Commits are taken in windows, so that one pass over the data files serves many of them. Within a window, a row that an
equality delete has removed stays removed, and newer commits have newer deletes. So the oldest delete of a row names the
commit that removed it. A commit that breaks this rule, by dropping a delete of any kind, gets a window to itself, in
which the deletes of the parent and of the snapshot are resolved separately.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from pyroaring import BitMap64

from eqdv.tables.live import AffectedFiles, LiveFiles, layers
from eqdv.tables.spec.entries import ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table
from eqdv.transforms.changes.commits import FeedCommit
from eqdv.transforms.changes.hits import HitFinder

# A window holds the list of data files for each of its commits. This bounds their sum.
_MAX_WINDOW_FILES = 1_000_000
_MAX_WINDOW_COMMITS = 1_000

DeletedRows = Mapping[ContentFile, BitMap64]


class RowSelection(NamedTuple):
    """Rows of one data file that a commit adds or removes."""

    commit: FeedCommit
    is_insert: bool
    file: ContentFile
    positions: BitMap64
    # Whether the selection is every row except `positions`. A manifest's row count may be wrong, so none is assumed.
    is_inverted: bool = False


class _Transition:
    """One commit, with the live files before and after it."""

    def __init__(self, table: Table, metadata: Metadata, commit: FeedCommit, file_share: tuple[int, int]) -> None:
        self.commit = commit
        self.before, self.after = table.live(metadata, commit.parent), table.live(metadata, commit.snapshot)
        self.changed_paths = table.changed_paths(self.before, self.after)
        if commit.parent is None:
            self.changed_paths = set(sorted(self.changed_paths)[file_share[0] :: file_share[1]])
        old, new = set(self.before.equality_deletes), set(self.after.equality_deletes)
        self.added_deletes, self.removed_deletes = new - old, old - new

    @cached_property
    def is_regular(self) -> bool:
        """Whether the commit's equality deletes are newer than all before, and it drops none that still applies.

        `_walk` clears this if the commit turns out to take back a position delete.
        """
        newest = max((delete.sequence_number for delete in self.before.equality_deletes), default=-1)
        if any(delete.sequence_number <= newest for delete in self.added_deletes):
            return False
        affected = AffectedFiles(self.removed_deletes)
        return not (self.removed_deletes and any(entry.file in affected for entry in _entries(self.after)))

    @property
    def stored_bytes(self) -> int:
        """The size of the data files that the commit adds or removes."""
        paths = (path for path in self.changed_paths if (path in self.before.data) != (path in self.after.data))
        return sum((self.after.data.get(path) or self.before.data[path]).file.size for path in paths)


class _Window:
    """Consecutive commits whose equality deletes are resolved together."""

    def __init__(self, table: Table, first: _Transition) -> None:
        self._table = table
        self.transitions: list[_Transition] = []
        self.stored_bytes = 0
        self.deletes = set(first.before.equality_deletes)
        # Every data file of the window, with the live files of the first snapshot that has it.
        self.files = {entry.file: (entry, first.before) for entry in _entries(first.before)}
        self._add(first, self._new_files(first.after, first.changed_paths))

    def try_to_add(self, transition: _Transition, max_bytes: int) -> bool:
        count, last = len(self.transitions), self.transitions[-1]
        is_full = count >= _MAX_WINDOW_COMMITS or count * len(last.after.data) > _MAX_WINDOW_FILES
        if is_full or self.stored_bytes + transition.stored_bytes > max_bytes:
            return False
        if not (last.is_regular and transition.is_regular and self.deletes >= set(transition.before.equality_deletes)):
            return False
        newest = max((delete.sequence_number for delete in self.deletes), default=-1)
        if any(delete.sequence_number <= newest for delete in transition.added_deletes):
            return False
        # Maintenance commits may lie between the two.
        new_files = self._new_files(transition.after, transition.changed_paths)
        new_files |= self._new_files(transition.before, self._table.changed_paths(last.after, transition.before))
        # A delete that is gone by now must not be applied to a file that arrived after it had gone.
        gone = AffectedFiles(self.deletes.difference(transition.after.equality_deletes))
        if any(file in gone for file in new_files):
            return False
        self._add(transition, new_files)
        return True

    def _new_files(self, live: LiveFiles, paths: set[str]) -> dict[ContentFile, tuple[Entry, LiveFiles]]:
        return {entry.file: (entry, live) for entry in _entries(live, paths) if entry.file not in self.files}

    def _add(self, transition: _Transition, new_files: Mapping[ContentFile, tuple[Entry, LiveFiles]]) -> None:
        self.transitions.append(transition)
        self.stored_bytes += transition.stored_bytes
        self.deletes |= transition.added_deletes
        self.files.update(new_files)

    def entries_to_resolve(self) -> list[Entry]:
        """The data files whose rows may change in this window."""
        changed = {path for transition in self.transitions for path in transition.changed_paths}
        affected = AffectedFiles(d for t in self.transitions for d in t.added_deletes | t.removed_deletes)
        return [entry for file, (entry, _) in self.files.items() if file.path in changed or file in affected]

    def first_position_deletes(self, files: Sequence[ContentFile]) -> dict[str, tuple[ContentFile, ...]]:
        """The position deletes that each data file has when the window first sees it."""
        by_snapshot = defaultdict(list)
        for file in files:
            by_snapshot[self.files[file][1]].append(file)
        deletes = (self._table.position_deletes(live, its_files) for live, its_files in by_snapshot.items())
        return {path: applying for some in deletes for path, applying in some.items()}


class WindowChanges(NamedTuple):
    selections: list[RowSelection]
    # For each commit's ordinal, the sets of field ids that its new equality deletes match on.
    key_sets: dict[int, set[tuple[int, ...]]]


def changed_positions(
    table: Table,
    metadata: Metadata,
    commits: Iterable[FeedCommit],
    finder: HitFinder,
    max_bytes: int,
    file_share: tuple[int, int],
) -> Iterator[WindowChanges]:
    """The rows that the commits change, a window at a time.

    A window adds and removes data files of at most `max_bytes`, unless it is a single commit. `file_share` is
    (n, count): of a commit without a parent, only the nth of `count` shares of the data files is taken.
    """
    transitions = (_Transition(table, metadata, commit, file_share) for commit in commits)
    return _changes_of(table, transitions, finder, max_bytes)


def _changes_of(
    table: Table, transitions: Iterable[_Transition], finder: HitFinder, max_bytes: int
) -> Iterator[WindowChanges]:
    for window in _windows(table, transitions, max_bytes):
        if not window.transitions[0].is_regular:
            selections = _compare_snapshots(table, window, finder)
        else:
            selections = _walk(table, window, finder)
            if not all(transition.is_regular for transition in window.transitions):
                yield from _changes_of(table, window.transitions, finder, max_bytes)
                continue
        key_sets = {
            transition.commit.ordinal: {delete.equality_ids for delete in transition.added_deletes}
            for transition in window.transitions
        }
        yield WindowChanges(selections, key_sets)


def _windows(table: Table, transitions: Iterable[_Transition], max_bytes: int) -> Iterator[_Window]:
    window = None
    for transition in transitions:
        if window and window.try_to_add(transition, max_bytes):
            continue
        if window:
            yield window
        window = _Window(table, transition)
    if window:
        yield window


class _DataFiles(NamedTuple):
    """Some data files of one snapshot."""

    # A file that is listed twice has its rows twice.
    counts: Counter[ContentFile]
    deleted_by_position: DeletedRows

    @classmethod
    def at(cls, table: Table, live: LiveFiles, paths: set[str]) -> "_DataFiles":
        entries, deleted = _entries(live, paths), dict[ContentFile, BitMap64]()
        for layer in layers(entries):
            by_path = table.dead_positions(table.position_deletes(live, (entry.file for entry in layer)))
            deleted |= {entry.file: by_path[entry.file.path] for entry in layer}
        return cls(Counter(entry.file for entry in entries), deleted)

    def deleted(self, file: ContentFile, by_equality: DeletedRows) -> BitMap64:
        return self.deleted_by_position[file] | by_equality.get(file, BitMap64())


def _compare_snapshots(table: Table, window: _Window, finder: HitFinder) -> list[RowSelection]:
    """Resolves the deletes before and after a window's only commit. The index lacks rows that may be live again."""
    (transition,), entries = window.transitions, window.entries_to_resolve()
    hit_before, hit_after = (
        _union(finder.find(live.equality_deletes, [e for e in entries if e.file.path in live.data]).values())
        for live in (transition.before, transition.after)
    )
    paths = transition.changed_paths.union(file.path for file in (*hit_before, *hit_after))
    old, new = (_DataFiles.at(table, live, paths) for live in (transition.before, transition.after))
    return list(_select(transition.commit, old, new, hit_before, hit_after))


def _walk(table: Table, window: _Window, finder: HitFinder) -> list[RowSelection]:
    """Applies each commit's equality deletes in turn. The result is void if a commit turns out not to be regular."""
    deletes = sorted(window.deletes, key=lambda delete: (delete.path, delete.sequence_number))
    hits = finder.find(deletes, window.entries_to_resolve(), window.first_position_deletes)
    earlier = {delete.sequence_number for delete in window.transitions[0].before.equality_deletes}
    hit_before = _union(hits.get(number, {}) for number in earlier)
    selections: list[RowSelection] = []
    for transition in window.transitions:
        numbers = {delete.sequence_number for delete in transition.added_deletes}
        newly = _union(hits.get(number, {}) for number in numbers)
        hit_after = hit_before | {file: rows | hit_before.get(file, BitMap64()) for file, rows in newly.items()}
        paths = transition.changed_paths.union(file.path for file in newly)
        old, new = (_DataFiles.at(table, live, paths) for live in (transition.before, transition.after))
        # The position may stand for an equality delete that was converted, and that then no longer removes the row.
        if any(old.deleted_by_position[file] - new.deleted_by_position[file] for file in old.counts & new.counts):
            transition.is_regular = False
        selections += _select(transition.commit, old, new, hit_before, hit_after)
        hit_before = hit_after
    return selections


def _select(
    commit: FeedCommit, old: _DataFiles, new: _DataFiles, hit_before: DeletedRows, hit_after: DeletedRows
) -> Iterator[RowSelection]:
    """One commit's changes to some data files, given the rows that equality deletes hit before and after it."""
    for file in (old.counts - new.counts).elements():
        yield RowSelection(commit, False, file, old.deleted(file, hit_before), is_inverted=True)
    for file in (new.counts - old.counts).elements():
        yield RowSelection(commit, True, file, new.deleted(file, hit_after), is_inverted=True)
    for file in (old.counts & new.counts).elements():
        deleted_before, deleted_after = old.deleted(file, hit_before), new.deleted(file, hit_after)
        if removed := deleted_after - deleted_before:
            yield RowSelection(commit, False, file, removed)
        if revived := deleted_before - deleted_after:
            yield RowSelection(commit, True, file, revived)


def _entries(live: LiveFiles, paths: set[str] | None = None) -> list[Entry]:
    """The entries of the data files at some paths, or of all, oldest first."""
    entries = list(live.data.values()) if paths is None else [live.data[path] for path in paths if path in live.data]
    entries += [entry for entry in live.repeats if paths is None or entry.file.path in paths]
    return sorted(entries, key=lambda entry: (entry.file.sequence_number, entry.file.path))


def _union(parts: Iterable[DeletedRows]) -> dict[ContentFile, BitMap64]:
    union: dict[ContentFile, BitMap64] = defaultdict(BitMap64)
    for part in parts:
        for file, rows in part.items():
            union[file] |= rows
    return dict(union)
