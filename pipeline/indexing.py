"""Describes, builds, drops and searches a table's index, outside any cycle."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from eqdv.index import keys
from eqdv.index.directory import Directory
from eqdv.index.rows import ordinals_of
from eqdv.index.segment import UnusableSegment
from eqdv.index.shard_index import ShardIndex
from eqdv.tables.common.errors import Code, EqdvError, Inapplicable
from eqdv.tables.common.memory import IndexMemory
from eqdv.tables.common.records import OPTIONAL, Record, TableRecord
from eqdv.tables.files.projection import arrow_type
from eqdv.tables.settings import Settings
from eqdv.tables.spec import values
from eqdv.tables.spec.columns import Column
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.partitions import is_unpartitioned
from eqdv.tables.table import Table
from eqdv.transforms.keys.building import build
from eqdv.transforms.keys.rows import KeySet, KeySetId, key_set_id
from eqdv.transforms.keys.stored import (
    DataFile,
    Listing,
    StoredIndex,
    covered_by_all,
    data_files,
    dead_reader,
    require_unshared,
)


@dataclass(frozen=True, kw_only=True)
class KeyIndex(Record):
    # None if the table's key columns are no longer what it was built for.
    key: tuple[str, ...] | None
    field_ids: tuple[int, ...]
    # Whether the index is for deletes that apply in every partition.
    global_: bool
    branch: str
    shards: int
    # Whether the index is of this branch, and for the key columns as they are now. If not, the counts are zero.
    current: bool
    data_files_covered: int
    segments: int
    rows: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class IndexReport(TableRecord):
    """The `outcome` is `shown` or `built`."""

    # The files that a build read.
    data_files_read: int | None = field(default=None, metadata=OPTIONAL)
    location: str
    branch: str
    data_files: int
    bytes_stored: int
    indexes: tuple[KeyIndex, ...]


class ListedIndex(NamedTuple):
    stored: StoredIndex
    # None if the table's key columns are no longer what the index was built for.
    key_set: KeySet | None


class TableIndex:
    """The index files of one table at one location, beside the head of one branch."""

    def __init__(self, table: Table, metadata: Metadata, settings: Settings) -> None:
        self._table, self.name, self.metadata = table, table.name, metadata
        is_tables_choice = settings.index_location is None
        settings = settings.location_for(self.metadata)
        if not settings.index_location:
            raise Inapplicable(
                Code.USAGE, f"{table.name} has no eqdv.index-location. Set that property, or add --index-location."
            )
        self.location, self.branch = settings.index_location, settings.target
        if is_tables_choice:
            require_unshared(table, metadata, self.location)
        self._memory_limit = settings.memory_limit
        self._memory = IndexMemory.within(settings.memory_limit)
        self._listing = self._list()

    def describe(self) -> IndexReport:
        files = self._files()
        return IndexReport(
            table=self.name,
            outcome="shown",
            location=self.location,
            branch=self.branch,
            data_files=len(files),
            bytes_stored=sum(stored.size for folder in self._listing.folders.values() for stored in folder),
            indexes=tuple(self._describe(listed, files) for listed in self._listed_indexes()),
        )

    def build(self, key: Sequence[Column], shards: int, on_progress: Callable[[int, int], object]) -> int:
        """Bring the index up to the head, and return how many files that read."""
        files, paths_read = self._files(), set[str]()
        in_use: dict[StoredIndex, list[Directory]] = {}
        for key_set in self._key_sets(key):
            index = StoredIndex.of(self.location, self.metadata, self.branch, key_set, shards)
            folders, directories = index.folders(self._table.storage), self._directories(index, files)
            covered = covered_by_all(directories)
            unread = {path: data for path, data in files.items() if path not in covered}
            add_rows = _row_counter(sum(max(data.file.record_count, 0) for data in unread.values()), on_progress)
            built = build(self._table, folders, key_set, list(unread.values()), self._memory_limit, add_rows)
            for error in built.errors:
                raise error if isinstance(error, EqdvError) else EqdvError(Code.STORAGE, str(error))
            for folder, directory, written in zip(folders, directories, built.segments, strict=True):
                shard_index = ShardIndex(folder)
                shard_index.update(data.version for data in files.values())
                shard_index.insert(directory.segments)
                shard_index.open(written)
                shard_index.maintain(dead_reader(self._table, files), self._memory.merge)
                # A segment that this build both wrote and merged away can go at once, since no checkpoint names it.
                shard_index.retired = {ref.name: 0 for ref in written if ref.name in shard_index.retired}
                shard_index.clean_up(grace=0)
                for fault in shard_index.faults:
                    raise EqdvError(Code.STORAGE, f"{fault} Run again.")
            in_use[index] = directories
            paths_read.update(unread)
        folders = [folder for index in in_use for folder in index.folders(self._table.storage)]
        self._listing.clean_up(folders, [directory for used in in_use.values() for directory in used])
        self._listing = self._list()
        return len(paths_read)

    def drop(self, *, dry_run: bool) -> tuple[int, int]:
        """Delete the index files of every branch and key set, and return their number and their size in bytes."""
        store, doomed = self._listing.store, [stored for folder in self._listing.folders.values() for stored in folder]
        with _storage_errors():
            list(store.each(store.delete, [] if dry_run else [stored.path for stored in doomed]))
        return len(doomed), sum(stored.size for stored in doomed)

    def files_without(self, wanted: Mapping[Column, values.Value], *, live_only: bool) -> set[str]:
        """The data files that surely have no row with these values. With `live_only`, deleted rows do not count."""
        files, absent = self._files(), set[str]()
        for index, key_set in self._listed_indexes():
            if key_set and index.identity.branch == self.branch and wanted.keys() >= set(key_set.columns):
                key = [keys.comparable(pa.array([wanted[column]], arrow_type(column))) for column in key_set.columns]
                salts = {key_set.salt(scope) for scope in {key_set.scope_of(data.file) for data in files.values()}}
                prints = np.unique(keys.fingerprint(key) + np.array(list(salts), np.uint64))
                directories = self._directories(index, files)
                with suppress(UnusableSegment):
                    absent |= covered_by_all(directories) - _suspects(directories, prints, live_only=live_only)
        return absent

    def _list(self) -> Listing:
        with _storage_errors():
            return Listing.of(self._table.storage, self.location, self.metadata)

    def _files(self) -> dict[str, DataFile]:
        live = self._table.live(self.metadata, self.metadata.head(self.branch))
        return data_files(self._table, live, [entry.file for entry in live.data.values()], added_by={})

    def _directories(self, index: StoredIndex, files: Mapping[str, DataFile]) -> list[Directory]:
        return self._listing.directories(self._table, index, files)

    def _listed_indexes(self) -> list[ListedIndex]:
        indexes = self._listing.indexes(self.location)
        return [ListedIndex(index, self._current_key_set(index)) for index in indexes]

    def _current_key_set(self, index: StoredIndex) -> KeySet | None:
        with suppress(EqdvError):  # A key column is gone from every schema.
            key_set, identity = KeySet.of(self.metadata, index.key_set_id), index.identity
            if index == StoredIndex.of(self.location, self.metadata, identity.branch, key_set, identity.shards):
                return key_set
        return None

    def _describe(self, listed: ListedIndex, files: Mapping[str, DataFile]) -> KeyIndex:
        index, key_set = listed
        is_current = key_set is not None and index.identity.branch == self.branch
        directories = self._directories(index, files) if is_current else []
        segments = [segment for directory in directories for segment in directory.segments]
        return KeyIndex(
            key=tuple(column.name for column in key_set.columns) if key_set else None,
            field_ids=index.key_set_id[0],
            global_=index.key_set_id[1],
            branch=index.identity.branch,
            shards=index.identity.shards,
            current=is_current,
            data_files_covered=len(covered_by_all(directories)) if directories else 0,
            segments=len(segments),
            rows=sum(segment.rows for segment in segments),
            bytes=sum(segment.ref.size for segment in segments),
        )

    def _key_sets(self, key: Sequence[Column]) -> list[KeySet]:
        """The key sets to index.

        That is the named key, or else those of the waiting deletes and of the present index, or else the schema's
        identifier fields.
        """
        metadata = self.metadata
        is_global = is_unpartitioned(metadata.specs[metadata.json.get("default-spec-id", 0)])
        ids: set[KeySetId] = {(tuple(sorted({column.field_id for column in key})), is_global)} if key else set()
        if not ids:
            live = self._table.live(metadata, metadata.head(self.branch))
            ids = {key_set_id(delete) for delete in live.equality_deletes}
            ids |= {index.key_set_id for index, key_set in self._listed_indexes() if key_set}
        if not ids and (identifier := metadata.schema.get("identifier-field-ids")):
            ids = {(tuple(sorted(identifier)), is_global)}
        if not ids:
            raise EqdvError(Code.USAGE, "No equality delete or identifier field shows the table's key. Add --key.")
        return [KeySet.of(metadata, key_set_id) for key_set_id in sorted(ids)]


def _suspects(directories: Sequence[Directory], prints: keys.U64, *, live_only: bool) -> set[str]:
    """The data files for which the key's shard has its fingerprint, or may have left it out."""
    routes, suspects = keys.shard_of(prints, len(directories)), set[str]()
    for shard in np.unique(routes).tolist():
        for segment in directories[shard].segments:
            hits = (ordinals_of(rows.addresses).tolist() for rows in segment.probe(prints[routes == shard]))
            suspects.update(segment.covered[ordinal].file.path for ordinals in hits for ordinal in ordinals)
            suspects.update(
                covered.file.path for covered in segment.covered if covered.left_out_bytes and not live_only
            )
    return suspects


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error.__cause__ or error from None


def _row_counter(total: int, on_progress: Callable[[int, int], object]) -> Callable[[int], None]:
    """A function that takes the number of rows that were just read, and reports the sum so far."""
    done = 0

    def add_rows(rows: int) -> None:
        nonlocal done
        done += rows
        on_progress(done, total)

    on_progress(0, total)
    return add_rows
