"""Finds a shard's usable segments from a listing of its folder. The index has no lock and no root file.

A data file's entries are taken from the newest segment that covers it. Two concurrent runs may each write a segment for
the same file. Both are correct, and the older one is cleaned up later.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pyroaring import BitMap64

from eqdv.index.segment import FileVersion, Folder, Segment, SegmentRef, UnusableSegment
from eqdv.index.store import SEGMENT, SegmentStore, Stored, is_index_file

# A checkpoint, or another run, may still name a segment that has been merged away.
GRACE_SECONDS = 15 * 60.0
# A folder that nobody has written to for this long is for a key, a branch or a shard count that no run uses any more.
ABANDONED_SECONDS = 7 * 24 * 3600.0

# The dead rows of some data files, by path. A file is left out if its deletes cannot be read.
ReadDead = Callable[[Collection[str]], Mapping[str, BitMap64]]


def list_folders(store: SegmentStore, table_folder: str) -> dict[str, list[Stored]]:
    """One table's index files by folder, oldest first."""
    folders = defaultdict(list)
    for stored in sorted(store.list(table_folder)):
        if is_index_file(stored.path, table_folder):
            folders[stored.path.rpartition("/")[0] + "/"].append(stored)
    return dict(folders)


def assign(segments: Sequence[Segment], files: Mapping[str, FileVersion]) -> dict[Segment, dict[str, int]]:
    """For each segment, the data files whose entries are taken from it, with their ordinals in that segment.

    `segments` are oldest first, and the last one that covers a file gets it.
    """
    assigned: dict[Segment, dict[str, int]] = {}
    taken: set[str] = set()
    for segment in reversed(segments):
        assigned[segment] = {
            file.path: ordinal
            for ordinal, (file, *_) in enumerate(segment.covered)
            if file.path in files and file.path not in taken and files[file.path].stamp == file.stamp
        }
        taken.update(assigned[segment])
    return dict(reversed(assigned.items()))


@dataclass(frozen=True)
class Directory:
    # Oldest first.
    segments: Sequence[Segment]
    # The data files whose live rows all have entries in these segments.
    covered: set[str]
    # Index files that have been unused for longer than the grace period, and may be deleted.
    expired: Sequence[str]

    @classmethod
    def of(
        cls, folder: Folder, listing: Sequence[Stored], files: Mapping[str, FileVersion], dead: ReadDead, now: float
    ) -> "Directory":
        # When each file became unused. A file that is still being written looks damaged, but is too young to delete.
        useless_since = {stored.path: stored.modified_at for stored in listing}

        def open_segment(stored: Stored) -> Segment | None:
            try:
                segment = Segment.open(folder, SegmentRef(stored.path.removeprefix(folder.path), stored.size))
            except UnusableSegment as error:
                if not error.is_damaged:
                    del useless_since[stored.path]
                return None
            segment.covered.share_paths(files)
            return segment

        opened = folder.store.each(open_segment, [stored for stored in listing if stored.path.endswith(SEGMENT)])
        assigned = assign([segment for segment in opened if segment], files)
        used = {segment: ordinals for segment, ordinals in assigned.items() if ordinals}
        # A data file's entries count as replaced when the next segment that covers it was written. The newest
        # segment's time would not do: with frequent merges it is always recent.
        replaced_at: dict[str, float] = {}
        for segment in reversed(assigned):
            written, paths = useless_since.pop(segment.path), segment.covered.paths
            if segment not in used:
                useless_since[segment.path] = max([written, *(replaced_at.get(path, written) for path in paths)])
            replaced_at |= dict.fromkeys(paths, written)
        covered = {path for segment, ordinals in used.items() for path in _still_whole(segment, ordinals, files, dead)}
        return cls(list(used), covered, [path for path, since in useless_since.items() if now - since > GRACE_SECONDS])


def abandoned(folders: Mapping[str, Sequence[Stored]], in_use: Collection[str], now: float) -> list[str]:
    return [
        stored.path
        for folder, listing in folders.items()
        if folder not in in_use and now - max(stored.modified_at for stored in listing) > ABANDONED_SECONDS
        for stored in listing
    ]


def discard(store: SegmentStore, paths: Iterable[str]) -> None:
    """Deletes index files, and ignores failures: a later listing finds whatever is left."""

    def delete(path: str) -> None:
        with suppress(OSError):
            store.delete(path)

    list(store.each(delete, list(paths)))


def _still_whole(
    segment: Segment, ordinals: Mapping[str, int], files: Mapping[str, FileVersion], dead: ReadDead
) -> set[str]:
    """The files for which the segment still has every live row. A rollback can revive a row that it left out."""
    doubted = {
        path: ordinal
        for path, ordinal in ordinals.items()
        if segment.covered.left_out_bytes[ordinal] and segment.covered[ordinal].file.deletes != files[path].deletes
    }
    whole = ordinals.keys() - doubted.keys()
    with suppress(UnusableSegment):
        left_out = segment.left_out(doubted.values())
        whole |= {path for path, now in dead(doubted).items() if left_out[doubted[path]].issubset(now)}
    return whole
