"""The planner's half of a kept index, which lies in files and has the keys of every data file.

A generation begins by listing the index's folder, and adopts the segments that any earlier run has left there. Each
later cycle sends the shards only the data files that have changed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from eqdv.index.directory import Directory
from eqdv.tables.common.memory import IndexMemory
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.statistics import Statistics
from eqdv.tables.table import Table
from eqdv.transforms.keys.building import BUILD_BYTES_PER_FILE
from eqdv.transforms.keys.rows import KeySetId, source_file
from eqdv.transforms.keys.store import IndexStore
from eqdv.transforms.keys.stored import DataFile, Listing, StoredIndex, covered_by_all, require_unshared
from eqdv.transforms.planning.cycle import BacklogStep
from eqdv.transforms.planning.scans import KeySetDeletes, KeySetScan
from eqdv.transforms.planning.state import PlannerState
from eqdv.transforms.protocol.messages import Cycle, IndexBuild, IndexSettings, IndexUpdate
from eqdv.transforms.strategies.changes import DataFileChanges, KnownFiles

# A cycle sends up to this many bytes of index entries as commands. More would swell a checkpoint, so then the readers
# write the segments themselves.
SENT_BYTES = 16 << 20


@dataclass
class PlannerCache:
    """What the planner's process remembers of a table between cycles. Without it, a new generation begins."""

    files: KnownFiles | None = None


@dataclass(frozen=True)
class KeptIndex:
    location: str
    settings: IndexSettings
    cache: PlannerCache
    # False if the table's properties chose the location, and not whoever started the job.
    is_trusted: bool = True

    def continues(
        self, table: Table, state: PlannerState, step: BacklogStep, shards: int, needed: Collection[KeySetId]
    ) -> bool:
        known = self.cache.files
        is_known = known is not None and (known.location, known.cycle) == (self.location, state.cycle)
        return is_known and state.can_continue(step.metadata, step.branch, shards, needed)

    def scans(
        self, table: Table, step: BacklogStep, cycle: Cycle, deletes: Sequence[KeySetDeletes]
    ) -> list[KeySetScan]:
        known = self.cache.files if cycle.number and self.cache.files else KnownFiles(self.location)
        changes = known.changes(table, step, cycle, [part.key_set for part in deletes])
        indexes = [
            StoredIndex.of(self.location, step.metadata, step.branch, part.key_set, len(part.shards))
            for part in deletes
        ]
        by_index = (
            [None] * len(indexes) if cycle.number else self._stored_segments(table, step, indexes, changes.changed)
        )
        scans = [
            self._scan(step, known.cycle, changes, *parts) for parts in zip(deletes, indexes, by_index, strict=True)
        ]
        known.advance(step, cycle, changes)
        self.cache.files = known
        return scans

    def _stored_segments(
        self, table: Table, step: BacklogStep, indexes: Sequence[StoredIndex], files: Mapping[str, DataFile]
    ) -> Sequence[Sequence[Directory]]:
        """The usable segments of each index and shard. Files that no run can use any more are deleted."""
        if not self.is_trusted:
            require_unshared(table, step.metadata, self.location)
        try:
            listing = Listing.of(table.storage, self.location, step.metadata)
        except OSError:  # The reader that tries to write there will report the cause.
            listing = Listing(IndexStore(table.storage, self.location), {})
        by_index = [listing.directories(table, index, files) for index in indexes]
        folders = [folder for index in indexes for folder in index.folders(table.storage)]
        listing.clean_up(folders, [directory for shards in by_index for directory in shards])
        return by_index

    def _scan(
        self,
        step: BacklogStep,
        previous: Cycle | None,
        changes: DataFileChanges,
        deletes: KeySetDeletes,
        index: StoredIndex,
        directories: Sequence[Directory] | None,
    ) -> KeySetScan:
        covered = covered_by_all(directories) if directories else set()
        unread = [path for path in changes.unread if path not in covered]
        statistics = Statistics(step.metadata, deletes.key_set.columns)
        changed = [(file, statistics.of_data(step.data[path])) for path, file in changes.changed.items()]
        stated = {source_file(file): statistics.of_delete(file) for file in deletes.files}
        updates = [
            IndexUpdate(
                index,
                shard,
                self.settings,
                previous,
                [segment.ref for segment in directories[shard].segments] if directories else [],
                changed,
                changes.removed,
                unread,
                changes.moves,
                changes.digest,
                stated,
            )
            for shard in range(len(deletes.shards))
        ]
        reading = partial(self._build, index, changes.changed, len(unread))
        return KeySetScan(deletes, updates, [changes.changed[path].file for path in unread], reading)

    def _build(
        self, index: StoredIndex, known: Mapping[str, DataFile], unread: int, files: Sequence[ContentFile]
    ) -> IndexBuild:
        # A shard writes all that it is sent as one segment, so those files must fit in one step of a build.
        fits = unread * BUILD_BYTES_PER_FILE <= IndexMemory.within(self.settings.memory_limit).build
        sent_bytes = SENT_BYTES * len(files) // unread if fits else -1
        return IndexBuild(index, [known[file.path] for file in files], self.settings.memory_limit, sent_bytes)
