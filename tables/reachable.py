"""Which files a table's snapshots need.

A file is needed if any kept snapshot has a live entry for its path. That covers a Puffin file with one live vector,
a file that is listed twice, and one that was promoted to another branch. No count, summary or order is trusted.
"""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice

from eqdv.tables import truncation
from eqdv.tables.common import progress
from eqdv.tables.files.spelling import canonical_path, with_link_targets
from eqdv.tables.spec import manifests
from eqdv.tables.spec.entries import ContentFile, Entry, Status
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.spec.metadata_log import logged_versions
from eqdv.tables.spec.updates import STATISTICS
from eqdv.tables.table import Table

_LISTS_AT_ONCE = 128


class NeededFiles:
    """Reads each manifest list and manifest of one table once, and remembers 8 bytes for each live entry.

    Those bytes are the hash of a path. If two hashes collide, a file is kept that could have gone. Every method that
    takes `kept`, the ids of some snapshots, raises unless all of their manifests can be read.
    """

    def __init__(self, spelling: Callable[[str], str] = canonical_path) -> None:
        self._spelling = spelling
        # For each manifest list, the paths of its manifests.
        self._lists: dict[str, tuple[str, ...]] = {}
        # For each manifest, the hashes of itself and its live files.
        self._manifests: dict[str, array[int]] = {}

    def unneeded(self, table: Table, metadata: Metadata, kept: Collection[int], paths: Iterable[str]) -> set[str]:
        """Those of the paths that neither the kept snapshots nor the metadata itself lead to."""
        hashes = {path: self.hash(path) for path in paths}
        left = set(hashes.values())
        for needed in self.hashes(table, metadata, kept):
            left.difference_update(needed)
        return {path for path, hashed in hashes.items() if hashed in left}

    def hashes(self, table: Table, metadata: Metadata, kept: Collection[int]) -> Iterator["array[int]"]:
        """The hashes of all needed files, in several arrays."""
        lists = self._read(table, metadata, kept)
        statistics = [
            record["statistics-path"]
            for record in statistics_files(metadata)
            if record["snapshot-id"] in kept or record["snapshot-id"] not in metadata.snapshots
        ]
        yield self._hashes([*lists, *logged_versions(metadata), *statistics])
        yield from (self._manifests[manifest] for manifest in self._manifests_in(lists))

    def manifests(self, table: Table, metadata: Metadata, kept: Collection[int]) -> set[str]:
        """The paths of the kept snapshots' manifests."""
        return self._manifests_in(self._read(table, metadata, kept))

    def keep_only(self, metadata: Metadata, kept: Collection[int] | None = None) -> None:
        """Forgets all but the `kept` snapshots, which by default are those that the table has."""
        records = metadata.snapshots.values() if kept is None else metadata.snapshots.records_of(kept)
        lists = {record.get("manifest-list") for record in records}
        self._lists = {path: listed for path, listed in self._lists.items() if path in lists}
        self._manifests = {manifest: self._manifests[manifest] for manifest in self._manifests_in(self._lists)}

    def hash(self, path: str) -> int:
        return hash(self._spelling(path))

    def _hashes(self, paths: Iterable[str]) -> "array[int]":
        return array("q", (self.hash(step) for path in paths for step in with_link_targets(path)))

    def _manifests_in(self, lists: Iterable[str]) -> set[str]:
        return set[str]().union(*(self._lists[path] for path in lists))

    def _read(self, table: Table, metadata: Metadata, kept: Collection[int]) -> list[str]:
        """Reads what is not yet known of the kept snapshots, and returns the paths of their manifest lists."""
        records, paths = metadata.snapshots.records_of(kept), list[str]()
        snapshots = progress.tracked(map(Snapshot.of, records), "Snapshots read", len(kept))
        while batch := list(islice(snapshots, _LISTS_AT_ONCE)):
            paths += (str(snapshot.manifest_list) for snapshot in batch)
            if new := [snapshot for snapshot in batch if snapshot.manifest_list not in self._lists]:
                # A Table caches all that it reads, so each batch gets a new one.
                self._read_batch(Table(table.catalog_table), metadata, new)
        return paths

    def _read_batch(self, table: Table, metadata: Metadata, snapshots: Sequence[Snapshot]) -> None:
        lists = table.manifest_lists(metadata, snapshots)
        listed_by = {
            manifest["manifest_path"]: (manifest, snapshot)
            for snapshot, listed in zip(snapshots, lists, strict=True)
            for manifest in listed.manifest_files
        }
        new = [path for path in listed_by if path not in self._manifests]

        def read(path: str) -> "array[int]":
            manifest, snapshot = listed_by[path]
            entries, length = read_entries(table, metadata, manifest)
            if truncation.manifest_shortfall(manifest, {"manifest_length": length, **manifests.count_entries(entries)}):
                table.live(metadata, snapshot)  # Raises if the manifest is truncated, and not merely miscounted.
            return self._hashes([path, *(file.path for file in live_files(entries))])

        self._manifests.update(zip(new, table.storage.each(read, new, metadata.table_location), strict=True))
        for snapshot, listed in zip(snapshots, lists, strict=True):
            self._lists[str(snapshot.manifest_list)] = listed.paths()


def read_entries(table: Table, metadata: Metadata, manifest: Json) -> tuple[list[Entry], int]:
    """A manifest's entries and its length. Java skips a manifest whose counts are zero, but other engines read it."""
    data = table.storage.read(manifest["manifest_path"])
    return manifests.decode_manifest(data, manifests.opened(manifest), metadata), len(data)


def live_files(entries: Iterable[Entry]) -> Iterator[ContentFile]:
    return (entry.file for entry in entries if entry.status != Status.DELETED)


def statistics_files(metadata: Metadata) -> Iterator[Json]:
    """The records of table and partition statistics."""
    return (record for key in STATISTICS for record in metadata.json.get(key) or [])
