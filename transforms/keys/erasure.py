"""Erases from a table's index every key that has left the table's files. Whoever runs expiry calls this afterwards.

A segment may stay only if each data file that it covers is still in a snapshot that the table retains. Few snapshots
are asked: the branch's head, and those that were the head when the segment was written and shortly before. If a file
is in another one only, the segment is rewritten sooner than it had to be, which costs time and nothing else.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from eqdv.index.directory import GRACE_SECONDS
from eqdv.index.erasure import erase_from
from eqdv.index.segment import FileVersion, Folder, Segment, SegmentRef, UnusableSegment, identity_of
from eqdv.index.store import SEGMENT, Stored
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.memory import IndexMemory
from eqdv.tables.files.locations import metadata_location
from eqdv.tables.history import ancestor_headers
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.spec.snapshot_records import SnapshotHeader
from eqdv.tables.table import Table
from eqdv.transforms.keys.private_folder import label_of, private_folders_labelled
from eqdv.transforms.keys.stored import DataFile, Listing, require_unshared


def erase_expired_keys(table: Table, settings: Settings) -> list[str]:
    """Visits every place where the table may have an index. It returns warnings for what it could not erase.

    Those places are the location in `settings`, the one in the table's properties, the table's metadata folder, and
    the temporary folders of this machine's streams. Indexes of every key, branch and shard count are included.
    """
    if settings.dry_run:
        return []
    try:
        metadata = table.load()
        named = [settings.index_location, Settings().location_for(metadata).index_location]
        default = metadata_location(metadata, "").removesuffix("/")
    except EqdvError as error:  # The expiry before this has succeeded, and must still be reported.
        return [f"The index may still hold keys that the table no longer has. {error}"]
    warnings = []
    private = private_folders_labelled(label_of(table, metadata))
    for location in filter(None, dict.fromkeys([*named, default, *private])):
        try:
            listing = Listing.of(table.storage, location, metadata)
        except OSError as error:
            # A job that may not list the metadata folder cannot have kept an index there.
            warnings += [_warning(location, error)] if location in named else []
            continue
        if not listing.folders:
            continue
        try:
            if location not in (settings.index_location, *private):
                require_unshared(table, metadata, location)
            _erase_at(table, location, listing, settings)
        except (EqdvError, OSError, UnusableSegment) as error:
            warnings.append(_warning(location, error))
    return warnings


def _warning(location: str, error: Exception) -> str:
    return f"The index at {location} may still hold keys that the table no longer has. {error}"


def _erase_at(table: Table, location: str, listing: Listing, settings: Settings) -> None:
    if not table.storage.may_delete(f"{location}/"):
        raise OSError("The setting s3.delete-enabled is false, so give the index a location on other storage.")
    # The metadata is loaded after the listing, so that it has every data file that a listed segment covers.
    metadata = table.load()
    retained = _RetainedFiles(table, metadata, settings.branches_for(metadata).target)
    step_bytes = IndexMemory.within(settings.memory_limit).merge
    failures: list[Exception] = []
    for path, files in listing.folders.items():
        try:
            _erase_in_folder(listing, location, path, files, retained, step_bytes)
        except (OSError, UnusableSegment) as error:  # One folder's failure must not keep keys in the others.
            failures.append(error)
    if failures:
        raise failures[0]


def _erase_in_folder(
    listing: Listing, location: str, path: str, files: Sequence[Stored], retained: "_RetainedFiles", step_bytes: int
) -> None:
    store, folder = listing.store, None
    written_at: dict[Segment, float] = {}
    for stored in files:
        try:
            if stored.path.endswith(SEGMENT):
                folder = folder or Folder(store, location, identity_of(store, stored.path, stored.size))
                if folder.path == path:
                    ref = SegmentRef(stored.path.removeprefix(path), stored.size)
                    written_at[Segment.open(folder, ref)] = stored.modified_at
                    continue
                folder = None
        except UnusableSegment as error:
            if error.is_missing:  # A merge has replaced it since the listing.
                continue
            if not error.is_damaged:
                raise
        # Nothing shows which keys a scratch file or a damaged segment holds. A young one may still be in use.
        if stored.modified_at < min(retained.complete_since(), store.now() - GRACE_SECONDS):
            store.delete(stored.path)
    if folder is None:
        return
    branch = folder.identity.branch
    outdated = [segment for segment, time in written_at.items() if not retained.has_all_of(segment, branch, time)]
    if outdated:
        covered = [covered.file for segment in written_at for covered in segment.covered]
        # A stream may be about to move the entries of a compaction's inputs, so files that were just removed stay.
        kept = {file.path: file for file in retained.among(covered, branch, store.now())}
        erase_from(outdated, list(written_at), kept, step_bytes)


class _RetainedFiles:
    """Answers whether a data file is in one of the snapshots that a table retains."""

    def __init__(self, table: Table, metadata: Metadata, target: str) -> None:
        self._table, self._metadata, self._target = table, metadata, target
        self._ancestors: dict[str, list[SnapshotHeader]] = {}
        self._answers: dict[int, dict[tuple[str, int], bool]] = defaultdict(dict)

    def complete_since(self) -> float:
        """The time since which the target branch has all of its snapshots."""
        ancestors = self._retained_ancestors(self._target)
        return ancestors[0].timestamp_ms / 1000 if ancestors else math.inf

    def has_all_of(self, segment: Segment, branch: str, written_at: float) -> bool:
        files = [covered.file for covered in segment.covered]
        return len(self.among(files, branch, written_at)) == len(files)

    def among(self, files: Sequence[FileVersion], branch: str, time: float) -> list[FileVersion]:
        """Those of the files that the branch has now, or had at that time or a grace period before it."""
        retained_files: list[FileVersion] = []
        for snapshot in self._heads(branch, time):
            if not files:
                break
            answers = self._answer(snapshot, files)
            retained_files += [file for file in files if answers[file.path, file.stamp]]
            files = [file for file in files if not answers[file.path, file.stamp]]
        return retained_files

    def _answer(self, snapshot: Snapshot, files: Sequence[FileVersion]) -> dict[tuple[str, int], bool]:
        """Each shard asks about the same files, so the answers are kept. The snapshots' files would be too large."""
        answers = self._answers[snapshot.id]
        if unknown := [file for file in files if (file.path, file.stamp) not in answers]:
            data = self._table.live(self._metadata, snapshot).data
            for path, stamp, *_ in unknown:
                answers[path, stamp] = path in data and DataFile.of(data[path].file, ()).version.stamp == stamp
        return answers

    def _heads(self, branch: str, time: float) -> Iterator[Snapshot]:
        if ancestors := self._retained_ancestors(branch):
            yield Snapshot.of(self._metadata.snapshots[ancestors[-1].id])
            for moment in (time, time - GRACE_SECONDS):
                place = bisect_right(ancestors, moment * 1000, key=lambda snapshot: snapshot.timestamp_ms)
                yield Snapshot.of(self._metadata.snapshots[ancestors[max(place - 1, 0)].id])

    def _retained_ancestors(self, branch: str) -> list[SnapshotHeader]:
        """The branch's snapshots since the last one that expired, oldest first."""
        if branch not in self._ancestors:
            self._ancestors[branch] = list(ancestor_headers(self._metadata, self._metadata.ref_id(branch)))[::-1]
        return self._ancestors[branch]
