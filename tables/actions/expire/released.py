"""Which files only expired snapshots lead to."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.reachable import NeededFiles, live_files, read_entries, statistics_files
from eqdv.tables.spec.entries import Content
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.table import Table

R = TypeVar("R")

KINDS = ("data_files", "delete_files", "statistics_files", "manifests", "manifest_lists", "metadata_files")

# If an expired snapshot's manifest fails in one of these ways, the only harm is that its files become orphans.
_LOST = (Code.FILE_MISSING, Code.FILE_CORRUPT, Code.ACCESS_DENIED, Code.UNSUPPORTED)


class File(NamedTuple):
    path: str
    # One of KINDS.
    kind: str
    # Zero if no metadata gives the size.
    size: int = 0


class ReleasedFiles:
    """Serves one expiry, and remembers what it read before the commit for use after it."""

    def __init__(self, table: Table, needed: NeededFiles, *, clean_only: bool = False) -> None:
        """With `clean_only`, a file is released only if eqdv wrote it for one of the expired clean snapshots."""
        self._clean_only = clean_only
        self._table = table
        self._needed = needed
        # By path. None stands for a file that could not be read.
        self._lists: dict[str, Sequence[str] | None] = {}
        self._manifests: dict[str, list[File] | None] = {}
        # For each manifest in those lists, one of its records.
        self._records: dict[str, Json] = {}

    def find(self, expired: Mapping[int, Metadata], metadata: Metadata, kept: Collection[int]) -> list[File]:
        """The files of the `expired` snapshots that the `kept` ones do not need, with data before metadata.

        Each expired snapshot's id comes with a version of the metadata that still lists it.
        """
        kept_manifests = self._needed.manifests(self._table, metadata, kept)
        by_version = defaultdict(set)
        for snapshot_id, version in expired.items():
            by_version[version].add(snapshot_id)
        files = [file for version, ids in by_version.items() for file in self._files_of(version, ids, kept_manifests)]
        unneeded = self._needed.unneeded(self._table, metadata, kept, (file.path for file in files))
        return list({file.path: file for file in files if file.path in unneeded}.values())

    @property
    def unread(self) -> list[str]:
        """Files of expired snapshots that are missing or damaged. What only they name is left as orphans."""
        return [path for path, found in (self._lists | self._manifests).items() if found is None]

    def _files_of(self, metadata: Metadata, ids: Collection[int], kept_manifests: Collection[str]) -> list[File]:
        expired = map(Snapshot.of, metadata.snapshots.records_of(ids))
        snapshots = {snapshot.manifest_list: snapshot for snapshot in expired if snapshot.manifest_list}
        # Many lists name the same manifest, and many manifests the same file. One copy of each saves memory.
        files: dict[str, File] = {}

        def read_list(path: str) -> Sequence[str]:
            manifest_list = self._table.read_manifest_list(snapshots[path])
            paths = manifest_list.paths()
            self._records.update(zip(paths, manifest_list.manifest_files, strict=True))
            return paths

        def read_manifest(path: str) -> list[File]:
            found = []
            for file in live_files(read_entries(self._table, metadata, released[path])[0]):
                if self._clean_only and (file.content != Content.POSITION_DELETES or file.snapshot_id not in ids):
                    continue
                kind = "data_files" if file.content == Content.DATA else "delete_files"
                found.append(files.setdefault(file.path, File(file.path, kind, file.size)))
            return found

        lists = self._read(self._lists, read_list, snapshots, metadata)
        listed = dict.fromkeys(chain.from_iterable(lists.values()))
        released = {path: self._records[path] for path in listed if path not in kept_manifests}
        if self._clean_only:
            released = {path: manifest for path, manifest in released.items() if manifest["added_snapshot_id"] in ids}
        contents = self._read(self._manifests, read_manifest, released, metadata)
        return [
            *dict.fromkeys(file for found in contents.values() for file in found),
            *(
                File(record["statistics-path"], "statistics_files", record.get("file-size-in-bytes", 0))
                for record in statistics_files(metadata)
                if record["snapshot-id"] in ids
            ),
            *(File(path, "manifests", released[path]["manifest_length"]) for path in contents),
            *(File(path, "manifest_lists") for path in lists),
        ]

    def _read(
        self, cache: dict[str, R | None], read: Callable[[str], R], paths: Collection[str], metadata: Metadata
    ) -> dict[str, R]:
        def attempt(path: str) -> R | None:
            try:
                return read(path)
            except EqdvError as error:
                if error.code not in _LOST:
                    raise
                return None

        new = [path for path in paths if path not in cache]
        cache.update(zip(new, self._table.storage.each(attempt, new, metadata.table_location), strict=True))
        return {path: found for path in paths if (found := cache[path]) is not None}
