"""Divides a commit's changed rows into parts that fit in memory, and that give the same events if compared one by one.

Rows that may cancel or pair have the same key, so the rows are split by a hash of the key. That is not enough when
there is no key, or when one key has too many rows. Then the equal rows are first cancelled, split by a hash of the
whole row, and the remaining rows are handed out a batch at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from eqdv.index import keys
from eqdv.transforms.changes.buffer import RowBuffer, Sides
from eqdv.transforms.changes.difference import ColumnPath, fingerprints, without_equal_rows

# Rows that do not fit are split into this many parts, and a part that still does not fit is split again.
_FAN_OUT = 32


class Part(NamedTuple):
    """Rows to compare. The first `removed` of them were removed, and the others added."""

    rows: pa.RecordBatch
    removed: int


def in_parts(sides: Sides, schema: pa.Schema, key: Sequence[ColumnPath], max_bytes: int) -> Iterator[Part]:
    """A key's deletes come before its updates and inserts. Without a key, all deletes come before all inserts."""
    for some in _split(sides, schema, partial(fingerprints, columns=key), max_bytes) if key else [sides]:
        if not _is_too_large(some, max_bytes):
            yield from _side_by_side(some, max_bytes)
            continue
        with closing(RowBuffer(schema, memory=0)) as buffer:
            remaining = _cancel_equal_rows(some, schema, buffer, max_bytes)
            yield from _side_by_side(remaining, max_bytes) if key else _removed_first(remaining, max_bytes)


def _is_too_large(sides: Sides, max_bytes: int) -> bool:
    """Whether the rows must be split. Rows of only one side have nothing to be compared with."""
    return sides.size > max_bytes and sides.removed_count > 0 and sides.added_count > 0


def _split(
    sides: Sides, schema: pa.Schema, hash_of: Callable[[pa.RecordBatch], keys.U64], max_bytes: int, depth: int = 0
) -> Iterator[Sides]:
    """Splits the rows until each part is small enough, or has rows of only one hash."""
    if not _is_too_large(sides, max_bytes):
        yield sides
        return
    with closing(RowBuffer(schema, memory=0)) as buffer:
        # A part's lowest and highest hash in each batch, until two differ.
        seen: list[set[int]] = [set() for _ in range(_FAN_OUT)]
        for is_insert, batches in ((False, sides.removed), (True, sides.added)):
            for batch in _gathered(batches, max_bytes):
                hashes, row_bytes = hash_of(batch), batch.nbytes // len(batch) + 1
                numbers = keys.shard_of(keys.xxh64(hashes) + np.uint64(depth), _FAN_OUT)
                for number in np.unique(numbers).tolist():
                    chosen = np.flatnonzero(numbers == number)
                    buffer.add(number, is_insert, batch.take(chosen), len(chosen) * row_bytes)
                    if len(seen[number]) < 2:
                        seen[number] |= {int(hashes[chosen].min()), int(hashes[chosen].max())}
        for number, its_hashes in enumerate(seen):
            part = buffer.take(number)
            yield from _split(part, schema, hash_of, max_bytes, depth + 1) if len(its_hashes) > 1 else [part]


def _cancel_equal_rows(sides: Sides, schema: pa.Schema, buffer: RowBuffer, max_bytes: int) -> Sides:
    """The rows that are not on both sides, which are kept in `buffer`."""
    whole_row = partial(fingerprints, columns=[(index,) for index in range(len(schema))])
    for some in _split(sides, schema, whole_row, max_bytes):
        for rows, removed in _side_by_side(some, max_bytes):
            for is_insert, indices in zip((False, True), without_equal_rows(rows, removed), strict=True):
                if len(remaining := rows.take(indices)):
                    buffer.add(0, is_insert, remaining, remaining.nbytes)
    return buffer.take(0)


def _side_by_side(sides: Sides, max_bytes: int) -> Iterator[Part]:
    """One part if the rows fit. Otherwise the surplus of removed rows, then as many removed as added, then the rest.

    So rows that are all equal, or that all have one key, still find their partners.
    """
    if sides.size <= max_bytes:
        if batches := [*sides.removed, *sides.added]:
            yield Part(pa.concat_batches(batches), sides.removed_count)
        return
    surplus, added = sides.removed_count - sides.added_count, _gathered(sides.added, max_bytes // 2)
    new = None
    for old in _gathered(sides.removed, max_bytes // 2):
        if (count := min(surplus, len(old))) > 0:
            yield Part(old[:count], count)
            old, surplus = old[count:], surplus - count
        while len(old):
            new = new or next(added)
            count = min(len(old), len(new))
            yield Part(pa.concat_batches([old[:count], new[:count]]), count)
            old, new = old[count:], new[count:]
    yield from (Part(rows, 0) for rows in chain([new] if new else [], added))


def _removed_first(sides: Sides, max_bytes: int) -> Iterator[Part]:
    yield from (Part(rows, len(rows)) for rows in _gathered(sides.removed, max_bytes))
    yield from (Part(rows, 0) for rows in _gathered(sides.added, max_bytes))


def _gathered(batches: Iterable[pa.RecordBatch], max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Joins small batches, because repeated splits would leave only a few rows in each."""
    gathered, size = list[pa.RecordBatch](), 0
    for batch in batches:
        if (size := size + batch.nbytes) > max_bytes and gathered:
            yield pa.concat_batches(gathered)
            gathered, size = [], batch.nbytes
        gathered.append(batch)
    if gathered:
        yield pa.concat_batches(gathered)
