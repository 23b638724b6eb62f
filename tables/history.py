"""Every question about a table's past, answered with yes, no or unknown.

Other tools erase history. PyIceberg's expiry sets a child's parent to null, and Nessie shows one snapshot and
never a parent. So a missing parent proves nothing, and no other module reads one. The evidence, cheapest first:

1. The current metadata.
2. A manifest list's header, where writers record the real parent.
3. Earlier metadata files, which still describe the snapshots that have expired since.
4. The live files. Each names the snapshot that added it, which is therefore an ancestor.
"""

from collections.abc import Callable, Collection, Iterator
from enum import Enum
from itertools import islice
from typing import NamedTuple, NoReturn

from eqdv.tables.archive import Archive, Reads
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.live import LiveFiles
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.spec.snapshot_records import SnapshotHeader

# The id that stands for the parent of a table's first snapshot.
BEGINNING = 0

_PARENT = "parent-snapshot-id"
# How many earlier metadata files one question may open.
_READS_FOR_A_LINEAGE, _READS_FOR_A_SHORT_LINEAGE = 200, 8


class Answer(Enum):
    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"

    def __bool__(self) -> NoReturn:
        raise TypeError("Compare the answer, and say what happens when it is unknown.")


class Moment(NamedTuple):
    """When something was committed, in seconds since the epoch."""

    seconds: float
    # True if this is only an upper bound.
    is_latest_possible: bool = False


def ancestors(metadata: Metadata, snapshot: Snapshot | None) -> Iterator[Snapshot]:
    """A snapshot and the ancestors that the metadata shows, newest first. The last need not be the first commit."""
    if snapshot is not None:
        yield snapshot
        older = islice(ancestor_headers(metadata, snapshot.id), 1, None)
        yield from (Snapshot.of(metadata.snapshots[header.id]) for header in older)


def ancestor_headers(metadata: Metadata, snapshot_id: int | None) -> Iterator[SnapshotHeader]:
    """The headers of `ancestors`, which are many times faster to get. There are none if the snapshot is not listed."""
    find, seen = metadata.snapshots.header_finder(), set[int]()
    while (header := find(snapshot_id)) and header.id not in seen:  # Damaged metadata may hold a loop.
        seen.add(header.id)
        yield header
        snapshot_id = header.parent_id


def newest_ancestor(metadata: Metadata, head: Snapshot | None, test: Callable[[Snapshot], bool]) -> Snapshot | None:
    """The first of `ancestors` that passes a test. The test must be a module-level function, as for `labelled`."""
    return metadata.first_labelled(
        test, (header.id for header in ancestor_headers(metadata, head.id if head else None))
    )


def listed_path(metadata: Metadata, branch: str) -> tuple[list[int], bool]:
    """The ids of a branch's ancestors, newest first, and whether the oldest names a parent that has expired."""
    head = metadata.head(branch)
    path = [header.id for header in ancestor_headers(metadata, head.id if head else None)]
    return path, bool(path) and metadata.snapshots.header(path[-1]).parent_id not in (None, -1, BEGINNING)


def has_dropped(metadata: Metadata, branch: str, snapshot_id: int, sequence_number: int) -> Answer:
    """Whether a branch has been rolled back past a snapshot, as far as the metadata shows."""
    if branch not in metadata.refs:
        return Answer.YES
    holds = Lineage(metadata, metadata.head(branch)).holds(snapshot_id, sequence_number)
    return {Answer.YES: Answer.NO, Answer.NO: Answer.YES}.get(holds, Answer.UNKNOWN)


def committed_to_main(metadata: Metadata) -> set[int]:
    """The snapshots that are known to have been committed to main, and not to another branch that main was moved to.

    The snapshot log gives such a snapshot its own timestamp, and any other the time of the move. Expiry shortens it.
    """
    find = metadata.snapshots.header_finder()
    log = ((find(entry["snapshot-id"]), entry["timestamp-ms"]) for entry in metadata.snapshot_log)
    return {header.id for header, time_ms in log if header and header.timestamp_ms == time_ms}


def listed_parents(metadata: Metadata) -> dict[int, int]:
    """The id of each snapshot's parent, where the metadata states one."""
    return {header.id: header.parent_id for header in metadata.snapshots.headers() if header.parent_id}


def cut_off_by(metadata: Metadata, expiring: Collection[int]) -> list[int]:
    """The snapshots that stay, and would then name a parent that the metadata lacks."""
    kept = {header.id: header.parent_id for header in metadata.snapshots.headers() if header.id not in expiring}
    return [key for key, parent_id in kept.items() if parent_id is not None and parent_id not in kept]


def lists_all_since(metadata: Metadata, sequence_number: int) -> bool:
    """Whether no later snapshot has expired, on any branch. Then what they do not show has never been committed."""
    numbers = set(metadata.snapshots.sequence_numbers())
    return sum(number > sequence_number for number in numbers) == metadata.last_sequence_number - sequence_number


class Lineage:
    """A snapshot and its ancestors, newest first, traced only as far as the questions need.

    With an archive the lineage goes on through expired snapshots, whose files may be gone, and opens at most `reads`
    earlier metadata files to do so.
    """

    def __init__(
        self, metadata: Metadata, head: Snapshot | None, archive: Archive | None = None, reads: int = 0
    ) -> None:
        self._metadata = metadata
        self._archive = archive
        self._reads = Reads(reads)
        # Summaries are decoded when they are asked for, since those of a long history would take too much memory.
        self._headers: list[SnapshotHeader] = []
        self._expired: dict[int, Json] = {}
        self._places: dict[int, int] = {}
        self._oldest = metadata.snapshots[head.id] if head else None
        self._has_ended = head is None
        if head:
            self._append(head)

    def __iter__(self) -> Iterator[Snapshot]:
        index = 0
        while index < len(self._headers) or self._extend():
            yield self._snapshot(self._headers[index].id)
            index += 1

    @property
    def traced(self) -> Iterator[Snapshot]:
        """The snapshots that the questions so far have reached, newest first."""
        return islice(self, len(self._headers))

    @property
    def oldest_traced(self) -> Snapshot:
        return self._snapshot(self._headers[-1].id)

    def parent_of(self, snapshot: Snapshot) -> int | None:
        """The id of a traced snapshot's parent, BEGINNING if it has none, or None if that is unknown."""
        place = self._places[snapshot.id] + 1
        return self._headers[place].id if place < len(self._headers) else self._next_id()

    def holds(self, snapshot_id: int, sequence_number: int) -> Answer:
        """Whether a snapshot is in the lineage. The search ends below its sequence number, unless that is zero."""
        while snapshot_id not in self._places:
            if self._headers and self._headers[-1].sequence_number <= sequence_number > 0:
                return Answer.NO
            if (next_id := self._next_id()) == snapshot_id:
                break
            if not self._extend():
                return Answer.NO if next_id == BEGINNING else Answer.UNKNOWN
        return Answer.YES

    def _snapshot(self, snapshot_id: int) -> Snapshot:
        return Snapshot.of(self._expired.get(snapshot_id) or self._metadata.snapshots[snapshot_id])

    def _append(self, snapshot: Snapshot) -> None:
        self._places[snapshot.id] = len(self._headers)
        self._headers.append(SnapshotHeader(snapshot.id, snapshot.timestamp_ms, snapshot.sequence_number))

    def _next_id(self) -> int | None:
        if self._oldest is None:
            return BEGINNING
        if (parent := self._oldest.get(_PARENT)) not in (None, -1):
            return int(parent)
        return self._erased_parent(self._archive, self._oldest) if self._archive else None

    def _erased_parent(self, archive: Archive, record: Json) -> int | None:
        origin = archive.origin(record)
        if (named := origin.header.get(_PARENT, "")).isdecimal():
            return int(named)
        if origin.is_alone and (named or record.get("sequence-number", 0) <= 1):
            return BEGINNING
        if earlier := archive.with_key(self._metadata, record, _PARENT, self._reads):
            return int(earlier[_PARENT])
        # The newest ancestor that its manifests name, if no number in between could belong to a lost snapshot.
        number, snapshot_id = origin.newest_adder
        numbers = set(self._metadata.snapshots.sequence_numbers())
        return snapshot_id if number and numbers.issuperset(range(number + 1, record["sequence-number"])) else None

    def _extend(self) -> bool:
        parent_id = None if self._has_ended else self._next_id()
        record = self._metadata.snapshots.get(parent_id or BEGINNING)
        if parent_id and record is None and self._archive:
            record = self._archive.expired(self._metadata, parent_id, self._headers[-1].sequence_number, self._reads)
            self._expired |= {parent_id: record} if record else {}
        if record is None or parent_id in self._places:  # Damaged metadata may hold a loop.
            self._has_ended = True
            return False
        self._oldest = record
        self._append(Snapshot.of(record))
        return True


class History:
    """The past of one version of a table, from all the evidence. Its answers may cost requests."""

    def __init__(
        self,
        metadata: Metadata,
        archive: Archive,
        live: Callable[[Snapshot | None], LiveFiles],
        reads: int = _READS_FOR_A_LINEAGE,
    ) -> None:
        self.metadata = metadata
        self.live = live
        self._archive = archive
        self._reads = reads

    def without_old_metadata(self) -> "History":
        """A history that opens no earlier metadata file, for a question that every poll asks."""
        return History(self.metadata, self._archive, self.live, reads=0)

    def lineage(self, head: Snapshot | None) -> Lineage:
        return Lineage(self.metadata, head, self._archive, self._reads)

    def short_lineage(self, head: Snapshot | None) -> Lineage:
        """A lineage that opens only a few earlier metadata files."""
        return Lineage(self.metadata, head, self._archive, min(self._reads, _READS_FOR_A_SHORT_LINEAGE))

    def parent_id(self, snapshot: Snapshot) -> int | None:
        """The id of a snapshot's parent, even an expired one. BEGINNING if it has none, and None if that is unknown."""
        return self.lineage(snapshot).parent_of(snapshot)

    def adders(self, snapshot: Snapshot | None) -> dict[int, int]:
        """The ids and sequence numbers of the ancestors that a snapshot's manifests and files name."""
        adders: dict[int, int] = {}
        for manifest_file, entries in self.live(snapshot).manifests:
            adders |= {entry.file.snapshot_id: entry.file_sequence_number or 0 for entry in entries}
            adders[manifest_file["added_snapshot_id"]] = manifest_file["sequence_number"]
        return adders

    def has_landed(self, attempt: Snapshot, branch: str) -> Answer:
        """Whether a snapshot that we sent for a branch has been committed so far.

        A table gives each sequence number out once. So only another snapshot with that number proves that ours
        did not get it. That ours is not among the branch's ancestors does not: it may have been rolled back.
        """
        metadata, number = self.metadata, attempt.sequence_number
        if attempt.id in metadata.snapshots:
            return Answer.YES
        if metadata.last_sequence_number < number:
            return Answer.NO
        if number in metadata.snapshots.sequence_numbers():
            return Answer.NO
        head = metadata.head(branch) if branch in metadata.refs else None
        lineage = self.short_lineage(head)
        if lineage.holds(attempt.id, number) is Answer.YES:
            return Answer.YES
        adders = self.adders(head)
        if attempt.id in adders:
            return Answer.YES
        taken = {*adders.values(), *(snapshot.sequence_number for snapshot in lineage.traced)}
        return Answer.NO if number in taken else Answer.UNKNOWN

    def committed(self, file: ContentFile, head: Snapshot) -> Moment:
        """When a live file was committed."""
        if adder := self.metadata.snapshot(file.snapshot_id):
            return Moment(adder.timestamp_ms / 1000)
        latest = head.timestamp_ms / 1000
        try:
            for snapshot in self.short_lineage(head):
                if snapshot.sequence_number < file.sequence_number:
                    break
                latest = snapshot.timestamp_ms / 1000
                if snapshot.id == file.snapshot_id:
                    return Moment(latest)
            written = self._archive.modified_at(file.path)
        except EqdvError:
            written = None
        # A file is written before its commit. One that seems younger has been copied since.
        return Moment(written) if written is not None and written <= latest else Moment(latest, True)
