"""The independent check behind `--verify`: a plain join that shares no logic with the index or the pruning."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap64

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import plural
from eqdv.tables.files.passes import Budget, Gatherer, KeyBatch, in_passes
from eqdv.tables.files.positions import Positions, to_bitmap
from eqdv.tables.files.projection import Batch
from eqdv.tables.files.reader import count_rows, scan_columns
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.columns import Column, key_columns
from eqdv.tables.spec.entries import GLOBAL_SCOPE, ContentFile, Entry, Scope
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.statistics import Stated, Statistics
from eqdv.tables.table import Table


def join_deletes(
    table: Table,
    metadata: Metadata,
    entries: Sequence[Entry],
    deletes: Iterable[ContentFile],
    budget: Budget,
) -> Positions:
    """The rows of each data file that equality deletes remove. Every older row in a delete's scope is read."""
    groups: dict[tuple[tuple[int, ...], Scope], list[ContentFile]] = defaultdict(list)
    for delete in sorted(deletes, key=lambda delete: delete.sequence_number):
        groups[delete.equality_ids, delete.scope].append(delete)
    by_scope: dict[Scope, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_scope[entry.file.scope].append(entry)
        by_scope[GLOBAL_SCOPE].append(entry)

    dead: Positions = {entry.file.path: BitMap64() for entry in entries}
    for (field_ids, scope), group in groups.items():
        if older := [entry for entry in by_scope[scope] if entry.file.sequence_number < group[-1].sequence_number]:
            columns = key_columns(metadata, field_ids)
            join = _Join(table.storage, columns, Statistics(metadata, columns), older, group, dead, budget.memory)
            in_passes(table.storage, group, columns, budget, join.run)
    return dead


class _Join:
    """Joins some data files with the delete files of one key set and scope, oldest first, and adds to `dead`."""

    def __init__(
        self,
        storage: Storage,
        columns: Sequence[Column],
        statistics: Statistics,
        data: Sequence[Entry],
        deletes: Sequence[ContentFile],
        dead: Positions,
        memory: int,
    ) -> None:
        self._memory = memory
        self._storage, self._columns, self._deletes, self._dead = storage, columns, deletes, dead
        self._data = [entry.file for entry in data]
        self._data_stated = [statistics.of_data(entry) for entry in data]
        self._deletes_stated = [statistics.of_delete(delete) for delete in deletes]

    def run(self, pieces: list[KeyBatch]) -> None:
        deleted = pa.concat_tables(_keys(batch, delete=np.full(batch.rows, place, np.int32)) for place, batch in pieces)
        gathered = Gatherer[pa.Table](partial(self._join, deleted, _newest(deleted)))
        places = {file: place for place, file in enumerate(self._data)}

        def keep(place: int, batch: Batch) -> None:
            positions = np.arange(batch.first_position, batch.first_position + batch.rows)
            rows = _keys(batch, file=np.full(batch.rows, place, np.int32), position=positions)
            gathered.add(rows, rows.nbytes)

        def read(file: ContentFile) -> object:
            return scan_columns(self._storage, file, self._columns, partial(keep, places[file]), memory=self._memory)

        list(self._storage.each_file(read, self._data, self._memory))
        gathered.flush()

    def _join(self, deleted: pa.Table, newest: pa.Table, parts: list[pa.Table]) -> None:
        keys = _key_names(deleted)
        joined = pa.concat_tables(parts).join(newest, keys, join_type="inner")
        by_file = joined.group_by("file").aggregate([("position", "list"), ("delete_max", "list")])
        for file, positions, deletes in zip(
            *(by_file[n] for n in ("file", "position_list", "delete_max_list")), strict=True
        ):
            place, positions, deletes = file.as_py(), positions.values.to_numpy(), deletes.values.to_numpy()
            data, named = self._data[place], np.unique(deletes).tolist()
            newer = [d for d in named if self._deletes[d].sequence_number > data.sequence_number]
            if all(self._applies(place, delete) for delete in newer):
                self._dead[data.path] |= to_bitmap(positions[np.isin(deletes, newer)])
                continue
            # The column statistics rule out the newest delete of some key. An older delete of it may still apply.
            applying = pa.array([d for d in range(len(self._deletes)) if self._applies(place, d)], pa.int32())
            of_file = joined.filter(pc.equal(joined["file"], place))
            hit = of_file.join(deleted.filter(pc.is_in(deleted["delete"], applying)), keys, join_type="left semi")
            self._dead[data.path] |= to_bitmap(hit["position"].to_numpy())

    def _applies(self, data: int, delete: int) -> bool:
        is_newer = self._deletes[delete].sequence_number > self._data[data].sequence_number
        return is_newer and all(map(may_share_a_value, self._data_stated[data], self._deletes_stated[delete]))


def may_share_a_value(data: Stated, delete: Stated) -> bool:
    """Whether one column's statistics allow a match. If any does not, Java's scan never pairs the two files."""
    if not data.has_no_null and not delete.has_no_null:
        return True
    if (data.is_all_null and delete.has_no_null) or (delete.is_all_null and data.has_no_null):
        return False
    return data.lower is None or delete.lower is None or bool(data.lower <= delete.upper and delete.lower <= data.upper)


def _keys(batch: Batch, **others: object) -> pa.Table:
    for i, array in enumerate(batch.columns):
        others[f"key{i}_is_null"], others[f"key{i}"] = array.is_null(), _joinable(array)
    return pa.table(others)


def _key_names(rows: pa.Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith("key")]


def _newest(deleted: pa.Table) -> pa.Table:
    return deleted.group_by(_key_names(deleted)).aggregate([("delete", "max")])


def _joinable(array: pa.Array) -> pa.Array:
    """A key column that Arrow's join compares as Iceberg does: NULL matches NULL, and 0.0 differs from -0.0."""
    if pa.types.is_floating(array.type):
        array = array.cast(pa.string())  # The shortest text that reads back the same: "-0" and "nan" too.
    if pa.types.is_large_binary(array.type) or pa.types.is_string(array.type):
        return array.cast(pa.binary()).fill_null(b"")
    return array.fill_null(pa.scalar(0, array.type))


def check_same(data: ContentFile, expected: BitMap64, actual: BitMap64, storage: Storage) -> None:
    """Fail unless two sets of dead positions leave the same rows of a data file."""
    for wrong, effect in ((actual - expected, "lose"), (expected - actual, "bring back")):
        # Readers ignore a position past the end of the file.
        if wrong and (wrong := wrong & BitMap64(range(count_rows(storage, data)))):
            raise EqdvError(
                Code.VERIFY_FAILED,
                f"Verification failed: the conversion would {effect} {plural(len(wrong), 'row')} of {data.path}, "
                f"the first at position {wrong.min()}. It was not committed. Report this.",
            )
