"""One index shard's segments, and which of them holds the entries of each live data file.

The segments are sorted runs that are merged by size, as in an LSM tree.

Invariant: a file is either `missing`, or the last segment that covers it has an entry for each of its live rows
in this shard. That segment may have entries of dead rows too, and deleting a dead row again changes nothing. So
nothing is ever retracted, and a commit that fails loses nothing. Whoever says that a file has changed must also
say, by `revoke`, if a dead row of it has come back to life.

The smallest segments are merged once they weigh FAN_IN times the largest of them. So a row is rewritten once
for each factor of FAN_IN by which the shard outgrows a cycle, and about FAN_IN - 1 segments wait at each size.
A segment joins a merge too once GARBAGE of it is dead, which keeps a shard under 1 / (1 - GARBAGE) times its
live rows, at a cost of (1 - GARBAGE) / GARBAGE rewritten rows for each that dies.
"""

import sys
import threading
import weakref
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap64

from eqdv.index.directory import ReadDead, assign, discard
from eqdv.index.keys import U64
from eqdv.index.merge import Move, PositionSets, Target, merged, readdress
from eqdv.index.rows import IndexEntries, in_batches, ordinals_of
from eqdv.index.segment import (
    CHUNK_BYTES,
    Covered,
    FileVersion,
    Folder,
    Segment,
    SegmentRef,
    UnusableSegment,
    write_segment,
)
from eqdv.index.store import SEGMENT, may_succeed, new_name

FAN_IN = 4
GARBAGE = 1 / 3
# Weights are counted in rows. These are the weight of a file's line in a footer, and a segment's least weight.
_FILE_WEIGHT, _LEAST_WEIGHT = 4, 256
# A merge takes one data file for so many bytes of its step. The files then need about as much memory as the rows.
_STEP_BYTES_PER_FILE, _LEAST_MERGED_FILES = 256, 4096


class SegmentCache:
    """The segments whose rows are in memory. Shards that share a cache share its limit."""

    def __init__(self) -> None:
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lock = threading.Lock()

    def admit(self, segment: Segment, limit_bytes: int) -> bool:
        """Whether the segment may keep its rows in memory."""
        with self._lock:
            if segment not in self._segments:
                used = sum(other.decoded_bytes for other in self._segments)
                if used + segment.decoded_bytes <= limit_bytes:
                    self._segments.add(segment)
            return segment in self._segments

    def evict(self, segment: Segment) -> None:
        with self._lock:
            segment.chunks = None
            self._segments.discard(segment)


# The memory limit is the process's, so by default the shards of all its jobs share one cache.
_PROCESS_CACHE = SegmentCache()


class Hits(NamedTuple):
    """Entries whose addresses count files by their place in `paths`."""

    rows: IndexEntries
    paths: Sequence[str]


@dataclass
class _Usage:
    """How much of a segment is still in use."""

    # About how much of each owned file's weight is live, by ordinal; and the sum of those.
    weights: "array[float]"
    live: float = 0.0
    # The ordinals of the files that the segment answers for.
    owned: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, segment: Segment) -> "_Usage":
        return cls(array("d", [0.0]) * len(segment.covered))


@dataclass
class ShardIndex:
    folder: Folder
    cache: SegmentCache = field(default=_PROCESS_CACHE, kw_only=True)
    files: dict[str, FileVersion] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    # Segments that are of no more use, by name, and since when.
    retired: dict[str, float] = field(default_factory=dict)
    # Failures that the shard has recovered from, which the cycle's report shows as warnings.
    faults: list[str] = field(default_factory=list)
    # Oldest first.
    _usage: dict[Segment, _Usage] = field(default_factory=dict)
    _owners: dict[str, Segment] = field(default_factory=dict)

    @property
    def segments(self) -> list[Segment]:
        return list(self._usage)

    def update(self, files: Iterable[FileVersion]) -> None:
        for file in files:
            before, self.files[file.path] = self.files.get(file.path), file
            if before is None or before.stamp != file.stamp:
                self.revoke([file.path])
            elif owner := self._owners.get(file.path):
                self._own(owner, file.path, self._usage[owner].owned[file.path])

    def revoke(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._disown(path)
            self.missing.add(path)

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._disown(path)
            self.missing.discard(path)
            self.files.pop(path, None)

    def adopt(self, refs: Sequence[SegmentRef]) -> None:
        """Opens a shard's segments, oldest first. If one is lost, the older ones may be outdated, and are skipped."""
        opened = list(self.folder.store.each(self._open, refs))
        last_lost = max((place for place, segment in enumerate(opened) if segment is None), default=-1)
        self.insert(list(filter(None, opened[last_lost + 1 :])))

    def open(self, refs: Sequence[SegmentRef]) -> None:
        """Adds segments that have just been written."""
        self.insert(list(filter(None, self.folder.store.each(self._open, refs))))

    def insert(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            segment.covered.share_paths(self.files)
        for segment, ordinals in assign(segments, self.files).items():
            self._usage[segment] = _Usage.of(segment)
            for path, ordinal in ordinals.items():
                self._own(segment, path, ordinal)
        self.missing = set(self.missing)  # A set never shrinks, and this one may have held every path.

    def follow(self, outputs: Mapping[str, Sequence[Move]], dead: ReadDead, step_bytes: int) -> None:
        """Moves the entries of a compaction's inputs to its outputs. Call this before `remove` drops the inputs."""
        for together in _sharing_no_input(outputs):
            known = {path: moves for path, moves in together.items() if all(m.path in self._owners for m in moves)}
            if known:
                before = self.segments
                with self.surviving():
                    self._rewrite(known, dead(known), step_bytes)
                if any(segment not in self._usage for segment in before):  # A successor may have the entries.
                    self.follow({path: known[path] for path in known.keys() & self.missing}, dead, step_bytes)

    def maintain(self, dead: ReadDead, step_bytes: int) -> None:
        """Make the merge that is due, if one is."""
        self._retire_idle()
        smallest = self._smallest_to_merge(max(step_bytes // _STEP_BYTES_PER_FILE, _LEAST_MERGED_FILES))
        others = (segment for segment in sorted(self._usage, key=self._weight) if segment not in smallest)
        wasteful = [s for s in others if self._usage[s].live < (1 - GARBAGE) * _full_weight(s)]
        for due in [smallest, *([segment] for segment in wasteful)]:
            if due:
                self.merge(due, dead, step_bytes)

    def _smallest_to_merge(self, most_files: int) -> list[Segment]:
        """A merge holds a list of its files, so a segment of many files is merged with no other."""
        files = {segment: len(usage.owned) for segment, usage in self._usage.items()}
        by_weight = sorted((segment for segment in files if FAN_IN * files[segment] <= most_files), key=self._weight)
        fitting = bisect_right(list(accumulate(files[segment] for segment in by_weight)), most_files)
        weights = list(map(self._weight, by_weight[:fitting]))
        count = max((i + 1 for i, total in enumerate(accumulate(weights)) if total >= FAN_IN * weights[i]), default=0)
        return by_weight[:count]

    def merge(self, segments: Collection[Segment], dead: ReadDead, step_bytes: int) -> None:
        owned = {path: s.covered[ordinal] for s in segments for path, ordinal in self._usage[s].owned.items()}
        changed = [path for path, covered in owned.items() if covered.file != self.files[path]]
        with self.surviving():
            self._rewrite({path: [Move(path)] for path in owned}, dead(changed), step_bytes)
        self._retire_idle()

    def probe(self, wanted: U64, cache_bytes: int = 0, process_bytes: int = sys.maxsize) -> Iterator[Hits]:
        """The entries that have one of these sorted fingerprints. One key may have millions, so they come in parts.

        The smallest segments stay in memory, up to `cache_bytes`, and while all shards' are within `process_bytes`.
        """
        for segment in self._smallest_first():
            with self.surviving():
                if segment.decoded_bytes <= cache_bytes and self.cache.admit(segment, process_bytes):
                    segment.hold()
                    cache_bytes -= segment.decoded_bytes
                else:
                    self.cache.evict(segment)
                for parts in in_batches(segment.probe(wanted), lambda rows: rows.nbytes, CHUNK_BYTES):
                    if len((hits := self._hits(segment, IndexEntries.concat(parts))).rows):
                        yield hits
                if segment.chunks is None and segment.fences is not None:
                    cache_bytes -= segment.fences.nbytes
                    segment.fences = segment.fences if cache_bytes >= 0 else None

    def _smallest_first(self) -> Iterator[Segment]:
        """Yields every segment, including any that takes the place of another while the caller is reading."""
        seen: set[Segment] = set()
        while unseen := [segment for segment in self._usage if segment not in seen]:
            seen.update(unseen)
            yield from sorted(unseen, key=lambda segment: segment.decoded_bytes)

    def clean_up(self, grace: float) -> None:
        expired = [name for name, since in self.retired.items() if self.folder.store.now() - since >= grace]
        discard(self.folder.store, [self.folder.path + name for name in expired])
        for name in expired:
            del self.retired[name]

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """Abandons the block if a segment fails. One that cannot be written changes nothing.

        One that cannot be read leaves its files missing, unless erasure has left a successor that covers them.
        """
        try:
            yield
        except OSError as error:
            self.faults.append(f"The index could not be written: {error}")
        except UnusableSegment as error:
            successor = self._successor(error)
            for segment in [segment for segment in self._usage if segment.path == error.path]:
                self._replace(segment, successor)

    def _successor(self, error: UnusableSegment) -> Segment | None:
        """The segment that erasure wrote in place of one that is gone. If there is none, the error is a fault."""
        if error.is_missing:
            original, known = error.path.removeprefix(self.folder.path), {segment.path for segment in self._usage}
            with suppress(OSError, UnusableSegment):
                for stored in self.folder.store.list(self.folder.path):
                    name = stored.path.removeprefix(self.folder.path)
                    if may_succeed(name, original) and stored.path not in known:
                        return Segment.open(self.folder, SegmentRef(name, stored.size))
        self._note(error)
        return None

    def _replace(self, lost: Segment, successor: Segment | None) -> None:
        """The successor answers for the files that it covers in exactly the same version. The others are missing."""
        versions = {lost.covered[ordinal].file for ordinal in self._usage[lost].owned.values()}
        self.revoke(list(self._usage[lost].owned))
        if successor is None:
            del self._usage[lost]
            return
        self._usage = {successor if segment is lost else segment: usage for segment, usage in self._usage.items()}
        self._usage[successor] = _Usage.of(successor)
        for ordinal, covered in enumerate(successor.covered):
            if covered.file in versions:
                self._own(successor, covered.file.path, ordinal)

    def _rewrite(self, outputs: Mapping[str, Sequence[Move]], dead: Mapping[str, BitMap64], step_bytes: int) -> None:
        """Write one segment that covers `outputs`. Those in `dead` lose their dead rows."""
        places = {m.path: self._place(m.path) for moves in outputs.values() for m in moves}
        ordinals = defaultdict(list)
        for segment, ordinal in places.values():
            ordinals[segment].append(ordinal)
        before = {segment: segment.left_out(wanted) for segment, wanted in ordinals.items()}

        covered: list[Covered] = []
        left_out, dropping = [], []
        targets: dict[Segment, dict[int, Target]] = defaultdict(dict)
        for path, moves in outputs.items():
            sources = [(move, *places[move.path]) for move in moves]
            absent = BitMap64().union(*(move.apply(before[segment][at]) for move, segment, at in sources))
            if path in dead and absent.issubset(dead[path]):
                file, absent = self.files[path], dead[path]
            elif path not in dead and path in places:
                file = places[path][0].covered[places[path][1]].file
            else:
                self.revoke([path])
                continue
            for move, segment, at in sources:
                targets[segment][at] = Target(len(covered), move)
            ends = (m.offset + min(m.stop, segment.covered.extents[at]) - m.start for m, segment, at in sources)
            covered.append(Covered(file, max([0, *ends])))
            left_out.append(absent)
            dropping.append(dead.get(path))

        sets = PositionSets(dropping, [entry.extent for entry in covered])
        rows = merged(
            {segment: readdress(segment, by_ordinal, sets) for segment, by_ordinal in targets.items()}, step_bytes
        )
        name = new_name(SEGMENT, after=(segment.ref.name for segment in self._usage))
        self.insert([write_segment(self.folder, name, covered, left_out, rows)])

    def _hits(self, segment: Segment, rows: IndexEntries) -> Hits:
        ordinals, owned = np.unique(ordinals_of(rows.addresses)).tolist(), self._usage[segment].owned
        paths = {ordinal: path for ordinal in ordinals if (path := segment.covered.paths[ordinal]) in owned}
        known = np.array(list(paths), np.int64)
        rows = rows.take(np.flatnonzero(np.isin(ordinals_of(rows.addresses), known)))
        return Hits(rows.renumbered(known.searchsorted(ordinals_of(rows.addresses))), list(paths.values()))

    def _open(self, ref: SegmentRef) -> Segment | None:
        try:
            return Segment.open(self.folder, ref)
        except UnusableSegment as error:
            self._note(error)
            return None

    def _note(self, error: UnusableSegment) -> None:
        self.faults.append(str(error))
        # A damaged segment is deleted, because its footer may be intact and every listing would choose it again.
        if error.is_damaged:
            discard(self.folder.store, [error.path])

    def _place(self, path: str) -> tuple[Segment, int]:
        owner = self._owners[path]
        return owner, self._usage[owner].owned[path]

    def _own(self, segment: Segment, path: str, ordinal: int) -> None:
        self._disown(path)
        covered, usage = segment.covered[ordinal], self._usage[segment]
        # Counts in manifests may be wrong, which only makes a merge early or late. A merge resets `died` to zero.
        died = self.files[path].dead_rows - covered.file.dead_rows
        share = min(max(died / max(covered.extent - covered.file.dead_rows, 1), 0), 1)
        usage.owned[path], usage.weights[ordinal] = ordinal, _FILE_WEIGHT + covered.rows * (1 - share)
        usage.live += usage.weights[ordinal]
        self._owners[path] = segment
        self.missing.discard(path)

    def _disown(self, path: str) -> None:
        if owner := self._owners.pop(path, None):
            usage = self._usage[owner]
            usage.live -= usage.weights[usage.owned.pop(path)]

    def _retire_idle(self) -> None:
        for segment in [segment for segment, usage in self._usage.items() if not usage.owned]:
            del self._usage[segment]
            self.retired[segment.ref.name] = self.folder.store.now()

    def _weight(self, segment: Segment) -> int:
        return max(round(self._usage[segment].live), _LEAST_WEIGHT)


def _full_weight(segment: Segment) -> int:
    return segment.rows + _FILE_WEIGHT * len(segment.covered)


def _sharing_no_input(outputs: Mapping[str, Sequence[Move]]) -> list[dict[str, Sequence[Move]]]:
    """Groups outputs so that no two in a group share an input, since one rewrite moves a file to only one output."""
    passes: list[dict[str, Sequence[Move]]] = []
    used: dict[str, set[int]] = defaultdict(set)
    for path, moves in outputs.items():
        busy = set().union(*(used[move.path] for move in moves))
        number = min(set(range(len(passes) + 1)) - busy)
        passes += [{}] * (number == len(passes))
        passes[number][path] = moves
        for move in moves:
            used[move.path].add(number)
    return passes
