"""From the rows that a commit removed and added to its events: equal rows cancel, and equal keys become updates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eqdv.index import keys

CHANGE_TYPES = pa.array(["INSERT", "DELETE", "UPDATE_BEFORE", "UPDATE_AFTER"])
INSERT, DELETE, UPDATE_BEFORE, UPDATE_AFTER = range(4)

# A key column, as its index in the row, followed by its index in each struct that holds it.
ColumnPath = tuple[int, ...]
Indices = NDArray[np.intp]
# Gives each row of some comparable columns a 64-bit number, which is the same for equal rows.
_Numbering = Callable[[Sequence[pa.Array]], NDArray[Any]]


def events_of(rows: pa.RecordBatch, removed: int, key: Sequence[ColumnPath]) -> tuple[Indices, NDArray[np.int8]]:
    """The rows that are events, in order, and the change type of each.

    The first `removed` rows were removed, and the others added. Deletes come first, then each update's two rows, and
    then the inserts. So a reader that applies the events by key never deletes a row that it has just been given.
    """
    old, new = without_equal_rows(rows, removed)
    before = after = old[:0]
    if len(old) and len(new) and key:
        before, after, old, new = _pair(_equal_rows(_columns_at(rows, key, _equal_rows)), old, new)
    updates = np.column_stack([before, after]).ravel()
    types = [np.full(len(old), DELETE), np.tile([UPDATE_BEFORE, UPDATE_AFTER], len(before)), np.full(len(new), INSERT)]
    return np.concatenate([old, updates, new]), np.concatenate(types).astype(np.int8)


def without_equal_rows(rows: pa.RecordBatch, removed: int) -> tuple[Indices, Indices]:
    """The removed rows and the added rows that remain once each pair of equal rows has cancelled."""
    old, new = np.arange(removed), np.arange(removed, len(rows))
    if not (len(old) and len(new)):
        return old, new
    row_ids = _equal_rows([part for column in rows.columns for part in _comparable(column, _equal_rows)])
    return _pair(row_ids, old, new)[2:]


def fingerprints(rows: pa.RecordBatch, columns: Sequence[ColumnPath]) -> keys.U64:
    """A hash of some columns of each row. Equal values have the same hash in any batch."""
    return keys.fingerprint(_columns_at(rows, columns, keys.fingerprint))


def _columns_at(rows: pa.RecordBatch, paths: Sequence[ColumnPath], numbering: _Numbering) -> list[pa.Array]:
    columns = (pc.struct_field(rows.column(first), rest) if rest else rows.column(first) for first, *rest in paths)
    return [part for column in columns for part in _comparable(column, numbering)]


def _pair(ids: Indices, left: Indices, right: Indices) -> tuple[Indices, Indices, Indices, Indices]:
    """Pairs rows of `left` with rows of `right` that have the same id. Returns the pairs, and each side's rest."""
    paired, unpaired, id_count = [], [], int(ids.max()) + 1
    for side, other in ((left, right), (right, left)):
        order = np.argsort(ids.take(side), kind="stable")
        sorted_ids = ids.take(side.take(order))
        occurrence = np.arange(len(side)) - sorted_ids.searchsorted(sorted_ids)
        has_partner = order[occurrence < np.bincount(ids.take(other), minlength=id_count).take(sorted_ids)]
        paired.append(side.take(has_partner))
        unpaired.append(np.delete(side, has_partner))
    return paired[0], paired[1], unpaired[0], unpaired[1]


def _equal_rows(columns: Sequence[pa.Array]) -> Indices:
    """A number for each row, which two rows share only if all their values are equal. NULL equals NULL."""
    count, names = len(columns[0]), [str(n) for n in range(len(columns))]
    table = pa.table([*columns, np.arange(count)], [*names, "row"])
    groups = table.group_by(names, use_threads=False).aggregate([("row", "list")])["row_list"].combine_chunks()
    ids = np.empty(count, np.intp)
    ids[groups.flatten().to_numpy()] = groups.value_parent_indices().to_numpy()
    return ids


def _comparable(array: pa.Array, numbering: _Numbering) -> list[pa.Array]:
    """Integer and binary columns that are equal in two rows where this column's values are.

    `numbering` stands in for the elements of lists and maps. If it tells all unequal ones apart, so does the result.
    """
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _comparable(array.storage, numbering)
    if pa.types.is_struct(kind):
        return [part for child in (array.is_null(), *array.flatten()) for part in _comparable(child, numbering)]
    if pa.types.is_nested(kind):
        return [array.is_null().cast(pa.int64()), _list_as_binary(array, numbering)]
    if pa.types.is_floating(kind):
        return [keys.comparable(array.cast(pa.float64()))]
    if pa.types.is_temporal(kind):
        return [array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())]
    if pa.types.is_decimal(kind):
        return [array.view(pa.binary(kind.byte_width)).cast(pa.large_binary())]
    return [array.cast(pa.int64() if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else pa.large_binary())]


def _list_as_binary(array: pa.Array, numbering: _Numbering) -> pa.Array:
    """Numbers the elements of a list or the entries of a map, and gives each row's numbers as one binary value."""
    offsets = array.offsets.to_numpy().astype(np.int64)
    elements = array.values[offsets[0] : offsets[-1]]
    ids = numbering(_comparable(elements, numbering)) if len(elements) else np.empty(0, np.intp)
    if pa.types.is_map(array.type):
        # A map has no order, and an engine that copies a row may write its entries in another.
        ids = ids.take(np.lexsort((ids, np.repeat(np.arange(len(array)), np.diff(offsets)))))
    buffers = [None, pa.py_buffer((offsets - offsets[0]) * ids.itemsize), pa.py_buffer(ids)]
    return pa.Array.from_buffers(pa.large_binary(), len(array), buffers)
