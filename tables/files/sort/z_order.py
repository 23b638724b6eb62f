"""Keys along a Z-order curve, on which rows that are close in every column lie close together.

Interleaving the values' own bits would let the column with the widest range decide the whole order, and would give no
weight to text whose first bytes are all the same. So each value is first replaced by its rank among the quantiles of a
sample, which gives every column the same weight.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from eqdv.tables.files.sort.keys import SortKeys
from eqdv.tables.files.sort.ordering import ASCENDING, sort_indices

_SAMPLE_ROWS = 1 << 16
_MOST_RANK_BITS = 12
# Only this many bytes of a text or binary value count, which limits the size of the sample.
_MOST_KEY_BYTES = 128


class ZOrderSample:
    """An even sample of any number of rows: whenever it grows too large, every second row is dropped."""

    def __init__(self, keys: SortKeys) -> None:
        self._keys = keys
        # For each column, the sampled values in parts.
        self._columns: list[list[pa.Array]] = [[] for _ in keys.fields]
        self._stride, self._rows_seen, self._rows_kept = 1, 0, 0

    def add(self, batch: pa.RecordBatch) -> None:
        picked = np.arange(-self._rows_seen % self._stride, len(batch), self._stride)
        self._rows_seen += len(batch)
        if len(picked):
            for parts, key in zip(self._columns, self._keys(batch), strict=True):
                parts.append(_shortened(key.take(picked)))
            self._rows_kept += len(picked)
        while self._rows_kept > 2 * _SAMPLE_ROWS:
            kept = np.arange(0, self._rows_kept, 2)
            self._columns = [[pa.concat_arrays(parts).take(kept)] for parts in self._columns]
            self._stride, self._rows_kept = 2 * self._stride, len(kept)

    def quantiles(self) -> list[pa.Array]:
        """For each column, the values that divide the sample into a power of two of equal parts. Nulls come first."""
        if not self._rows_kept:
            return [pa.nulls(0)] * len(self._columns)
        shares = 1 << min(_MOST_RANK_BITS, 63 // len(self._columns))
        places = (np.arange(1, shares) * self._rows_kept - 1) // shares
        samples = map(pa.concat_arrays, self._columns)
        return [sample.take(sort_indices([sample], ASCENDING)[places]) for sample in samples]


class ZOrderKeys:
    """Computes each row's place on the curve, as a single key."""

    def __init__(self, keys: SortKeys, quantiles: Sequence[pa.Array]) -> None:
        self._keys, self._quantiles = keys, quantiles
        columns, ranks = len(quantiles), np.arange(len(quantiles[0]) + 1)
        # By rank: its bits, moved apart to leave room for those of the other columns.
        self._spread = np.zeros_like(ranks)
        for bit in range(len(quantiles[0]).bit_length()):
            self._spread |= (ranks >> bit & 1) << bit * columns

    def __call__(self, batch: pa.RecordBatch) -> list[pa.Array]:
        places = np.zeros(len(batch), np.int64)
        for quantiles, key in zip(self._quantiles, self._keys(batch), strict=True):
            places = places << 1 | self._spread[_ranks(quantiles, _shortened(key))]
        return [pa.array(places)]


def _shortened(key: pa.Array) -> pa.Array:
    if pa.types.is_binary(key.type) or pa.types.is_fixed_size_binary(key.type):
        return pc.binary_slice(key.cast(pa.binary()), 0, _MOST_KEY_BYTES)
    return key


def _ranks(quantiles: pa.Array, key: pa.Array) -> NDArray[np.int64]:
    """For each value, the number of quantiles that are below it."""
    # The sort is stable, so a quantile comes after the values that equal it.
    indices = sort_indices([pa.concat_arrays([key, quantiles])], ASCENDING)
    ranks = np.empty_like(indices)
    ranks[indices] = np.cumsum(indices >= len(key))
    return ranks[: len(key)]
