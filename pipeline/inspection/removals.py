"""Which deletes remove some rows now, and which one removed each first.

Conversions replace equality deletes, and every new vector absorbs the last. So the delete that hides a row
today is seldom the one that a writer made, which only the table's history can name.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from eqdv.pipeline.inspection.conditions import matching
from eqdv.pipeline.inspection.promotions import is_promotion, promoted_commits
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.files.projection import Batch
from eqdv.tables.files.reader import scan_columns
from eqdv.tables.history import ancestor_headers
from eqdv.tables.live import applicable
from eqdv.tables.spec.columns import Column, key_columns
from eqdv.tables.spec.entries import GLOBAL_SCOPE, Content, ContentFile, Entry, FileId
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.table import Table
from eqdv.transforms.keys.pruning import Targets
from eqdv.transforms.keys.rows import key_set_id

# A function that reads some columns of a data file's rows, at positions that are given in ascending order.
RowReader = Callable[[ContentFile, Sequence[int], Sequence[Column]], list[tuple[Any, ...]]]
# A data file's path, and a position in it.
_Place = tuple[str, int]


class Version(NamedTuple):
    entry: Entry
    position: int

    @property
    def file(self) -> ContentFile:
        return self.entry.file


class Removals:
    def __init__(
        self, table: Table, metadata: Metadata, branch: str, versions: Sequence[Version], read: RowReader
    ) -> None:
        self._table = table
        self._metadata = metadata
        self._branch = branch
        self._history = list(ancestor_headers(metadata, metadata.ref_id(branch)))
        self._read = read
        self._positions: dict[ContentFile, list[int]] = defaultdict(list)
        for version in versions:
            self._positions[version.file].append(version.position)
        self._keys: dict[tuple[int, ...], dict[_Place, tuple[Any, ...]]] = {}
        self._matches: dict[FileId, set[_Place]] = {}
        self._deletes: dict[int, list[ContentFile]] = {}

    def now(self, version: Version) -> list[ContentFile]:
        """The deletes that hide this version of the row now, oldest first."""
        return self._in(self._history[0].id, version)

    def first(self, version: Version) -> ContentFile:
        """For a deleted row, the oldest delete that the retained snapshots still show."""
        added = version.entry.file_sequence_number or version.file.sequence_number
        since = [header.id for header in takewhile(lambda header: header.sequence_number >= added, self._history)][::-1]
        # A binary search works, since along one line of history a deleted row stays deleted.
        snapshot_id = since[bisect_left(since, True, hi=len(since) - 1, key=lambda key: bool(self._in(key, version)))]
        snapshot = Snapshot.of(self._metadata.snapshots[snapshot_id])
        staged = self._staged(snapshot, version) if is_promotion(snapshot) else []
        return (staged or self._in(snapshot_id, version))[0]

    def _staged(self, promotion: Snapshot, version: Version) -> list[ContentFile]:
        with suppress(EqdvError):  # Staged snapshots may expire once they are promoted.
            commits = promoted_commits(self._table, self._metadata, promotion, self._branch)
            added = [entry for commit in commits for entry in commit.added]
            data = next((entry for entry in added if entry.file.path == version.file.path), version.entry)
            deletes = [entry.file for entry in added if entry.file.content != Content.DATA]
            equality = self._equality(deletes, data, version.position)
            # Staged vectors replace one another, so several may name one file.
            positions = self._naming(deletes, data.file, version.position)
            return sorted([*equality, *positions], key=_age)
        return []

    def _in(self, snapshot_id: int, version: Version) -> list[ContentFile]:
        if snapshot_id not in self._deletes:
            live = self._table.live(self._metadata, self._metadata.snapshot(snapshot_id), deletes_only=True)
            # The search visits dozens of snapshots, so only the deletes that may name a version's file are kept.
            paths = {None, *(file.path for file in self._positions)}
            near = (delete for delete in live.position_deletes if delete.referenced_data_file in paths)
            self._deletes[snapshot_id] = [*live.equality_deletes, *near]
        deletes, data = self._deletes[snapshot_id], version.file
        positions = self._naming(applicable(data, self._naming(deletes, data)), data, version.position)
        return sorted([*self._equality(deletes, version.entry, version.position), *positions], key=_age)

    def _naming(self, deletes: Iterable[ContentFile], data: ContentFile, row: int | None = None) -> list[ContentFile]:
        """The position deletes that name a data file, or one row of it."""
        near = [
            delete
            for delete in deletes
            if delete.content == Content.POSITION_DELETES
            and (delete.referenced_data_file or (data.path if delete.scope == data.scope else None)) == data.path
        ]
        named = zip(near, self._table.positions(near), strict=True)
        return [
            delete for delete, by_path in named if data.path in by_path and (row is None or row in by_path[data.path])
        ]

    def _equality(self, deletes: Iterable[ContentFile], entry: Entry, position: int) -> list[ContentFile]:
        data = entry.file
        applying = [
            delete
            for delete in deletes
            if delete.content == Content.EQUALITY_DELETES
            and delete.sequence_number > data.sequence_number
            and delete.scope in (GLOBAL_SCOPE, data.scope)
        ]
        unread = [delete for delete in applying if delete.id not in self._matches]
        for field_ids in {delete.equality_ids for delete in unread} - self._keys.keys():
            columns = key_columns(self._metadata, field_ids)
            self._keys[field_ids] = {
                (file.path, position): key
                for file, positions in self._positions.items()
                for position, key in zip(positions, self._read(file, positions, columns), strict=True)
            }
        for delete, places in zip(unread, self._table.storage.each_file(self._match, unread), strict=True):
            self._matches[delete.id] = places
        holding = [delete for delete in applying if (data.path, position) in self._matches[delete.id]]
        # Java's scan skips a delete whose statistics share no key with the data file's, even if they are wrong.
        return [delete for delete in holding if Targets.of(self._metadata, key_set_id(delete), [delete], [entry]).data]

    def _match(self, delete: ContentFile) -> set[_Place]:
        """The versions whose keys an equality delete holds, whether or not it applies to them."""
        keys = self._keys[delete.equality_ids]
        # Most versions share a key. Keys are compared by `repr`, which tells 0.0 from -0.0 and takes NaN to equal NaN.
        distinct = {repr(key): key for key in keys.values()}
        held: set[str] = set()

        def look(batch: Batch) -> None:
            held.update(
                [text for text, key in distinct.items() if text not in held and len(matching(batch.columns, key))]
            )

        scan_columns(self._table.storage, delete, key_columns(self._metadata, delete.equality_ids), look)
        return {place for place, key in keys.items() if repr(key) in held}


def _age(delete: ContentFile) -> tuple[int, str]:
    return delete.sequence_number, delete.path
