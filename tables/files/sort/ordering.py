"""Find the order of rows whose keys are in memory.

NumPy sorts plain integers several times as fast as Arrow sorts indices. So the leading bits of each row's first key are
packed into one integer with the row's index, and NumPy sorts those. Arrow then sorts only the rows that tie.
"""

import os
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eqdv.tables.spec.sort_orders import SortField

# The order of a single key, such as a place on a Z-order curve or a row's origin. Nulls come first.
ASCENDING = (SortField(source_id=0),)

_SIGN_BIT = np.uint64(1 << 63)
# By the number of bytes that a value has, up to eight: the bits of its prefix that they fill.
_PREFIX_MASKS = np.array([(1 << 64) - (1 << 64 - 8 * length) for length in range(9)], np.uint64)


def sort_indices(keys: Sequence[pa.Array], fields: Sequence[SortField]) -> NDArray[np.int64]:
    """The indices that sort the rows, by each field's direction and null order. Equal rows keep their order."""
    first, field = keys[0], fields[0]
    if len(first) < 2 or first.null_count == len(first):
        return _sort_with_arrow(keys, fields)
    packed = _prefixes(first, _shared_bytes(first))
    if field.is_descending:
        np.invert(packed, out=packed)
    if first.null_count:
        is_null = first.is_null().to_numpy(zero_copy_only=False)
        packed[is_null] = packed[~is_null].min() if field.has_nulls_first else packed[~is_null].max()
    packed -= packed.min()
    index_bits = (len(packed) - 1).bit_length()
    lost_bits = max(0, int(packed.max()).bit_length() + index_bits - 64)
    packed >>= lost_bits
    packed <<= index_bits
    packed |= np.arange(len(packed), dtype=np.uint64)
    if (packed[1:] < packed[:-1]).any():
        packed.sort()
    indices = (packed & (1 << index_bits) - 1).view(np.int64)
    if len(keys) == 1 and pa.types.is_integer(first.type) and not (lost_bits or first.null_count):
        return indices

    packed >>= index_bits
    ties_with_next = np.append(packed[1:] == packed[:-1], False)
    places = np.flatnonzero(ties_with_next | np.roll(ties_with_next, 1))
    if len(places):
        # The prefixes agree with the keys, so one sort of all tied rows puts each back among those it tied with.
        tied = indices[places]
        indices[places] = tied[_sort_with_arrow([key.take(tied) for key in keys], fields)]
    return indices


def is_sorted(keys: Sequence[pa.Array], fields: Sequence[SortField]) -> bool:
    """Whether the rows are in order, by Arrow alone. Its sort is stable, so it moves no row of a sorted batch."""
    return bool((np.diff(_sort_with_arrow(keys, fields)) == 1).all())


def _sort_with_arrow(keys: Sequence[pa.Array], fields: Sequence[SortField]) -> NDArray[np.int64]:
    names = list(map(str, range(len(keys))))
    sort_keys = [
        (name, "descending" if field.is_descending else "ascending", "at_start" if field.has_nulls_first else "at_end")
        for name, field in zip(names, fields, strict=True)
    ]
    indices: NDArray[np.uint64] = pc.sort_indices(pa.record_batch(list(keys), names), sort_keys).to_numpy()
    return indices.view(np.int64)


def _prefixes(key: pa.Array, skipped_bytes: int) -> NDArray[np.uint64]:
    """A number for each key, such that a smaller key never has a larger number. A null's number means nothing."""
    if pa.types.is_integer(key.type):
        integers: NDArray[np.int64] = (key.fill_null(0) if key.null_count else key).to_numpy().astype(np.int64)
        return integers.view(np.uint64) ^ _SIGN_BIT
    if pa.types.is_decimal(key.type):
        low, high = np.frombuffer(key.buffers()[1], np.int64, 2 * len(key), 16 * key.offset).reshape(-1, 2).T
        clipped = np.where(high == low >> 63, low, high >> 63 ^ np.iinfo(np.int64).max)
        return clipped.view(np.uint64) ^ _SIGN_BIT
    heads = pc.binary_slice(key.cast(pa.binary()), skipped_bytes, skipped_bytes + 8)
    offsets = np.frombuffer(heads.buffers()[1], np.int32, len(heads) + 1)
    padded = heads.buffers()[2].to_pybytes() + bytes(8)
    at_every_byte = np.ndarray(len(padded) - 7, ">u8", padded, strides=(1,))
    words: NDArray[np.uint64] = at_every_byte[offsets[:-1]] & _PREFIX_MASKS[np.diff(offsets)]
    return words


def _shared_bytes(key: pa.Array) -> int:
    """The number of bytes with which every key begins. They say nothing about the order."""
    if pa.types.is_integer(key.type) or pa.types.is_decimal(key.type):
        return 0
    return len(os.path.commonprefix(list(pc.min_max(key).as_py().values())))  # noqa: RUF071 (These are not paths.)
