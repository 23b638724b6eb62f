"""Merge segments in bounded memory, and give their entries new addresses on the way."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.index.keys import U64
from eqdv.index.rows import IndexEntries, ordinals_of, positions_of
from eqdv.index.segment import Segment


class Move(NamedTuple):
    """Where a compaction put a data file's rows.

    The rows from `start` to `stop`, except those in `dropped`, are in the output in the same order, from `offset` on.
    """

    path: str
    start: int = 0
    stop: int = 1 << 32
    offset: int = 0
    dropped: BitMap64 | None = None

    def apply(self, positions: BitMap64) -> BitMap64:
        if not positions or self == Move(self.path):
            return positions
        dropped = self.dropped or BitMap64()
        kept, gaps = (np.array(bitmap.to_array(), np.int64) for bitmap in (positions - dropped, dropped))
        kept, gaps = kept[(self.start <= kept) & (kept < self.stop)], gaps[self.start <= gaps]
        return BitMap64(array("Q", (kept - self.start - gaps.searchsorted(kept) + self.offset).tobytes()))


class Target(NamedTuple):
    """The ordinal of the file that some rows go to, and how."""

    ordinal: int
    move: Move


class PositionSets:
    """A set of positions for each ordinal, as one array of bits that NumPy can look in."""

    def __init__(self, sets: Sequence[BitMap64 | None], extents: Sequence[int]) -> None:
        self._first_words = np.zeros(len(sets), np.int64)
        # Files with no set share the first word, which is empty.
        self._masks = np.zeros(len(sets), np.int64)
        words, count = [np.zeros(1, np.uint64)], 1
        for ordinal, (bitmap, extent) in enumerate(zip(sets, extents, strict=True)):
            if bitmap:
                positions = np.frombuffer(bitmap.to_array(), np.uint64)
                bits = np.zeros(extent // 64 * 64 + 64, bool)
                bits[positions[positions < extent]] = True
                words.append(np.packbits(bits, bitorder="little").view("<u8"))
                self._first_words[ordinal], self._masks[ordinal] = count, -1
                count += len(words[-1])
        self._words = np.concatenate(words)
        self._before: NDArray[np.int64] | None = None

    def __bool__(self) -> bool:
        return len(self._words) > 1

    def contain(self, addresses: U64) -> NDArray[np.bool_]:
        is_member: NDArray[np.bool_] = (self._words.take(self._places(addresses)) >> (addresses & 63) & 1).astype(bool)
        return is_member

    def count_below(self, addresses: U64) -> NDArray[np.int64]:
        if self._before is None:
            self._before = np.concatenate([[0], np.bitwise_count(self._words).cumsum(dtype=np.int64)])
        places, firsts = self._places(addresses), self._first_words.take(ordinals_of(addresses))
        within = np.bitwise_count(self._words.take(places) & (np.uint64(1) << (addresses & 63)) - 1)
        counts: NDArray[np.int64] = self._before.take(places) - self._before.take(firsts) + within
        return counts

    def _places(self, addresses: U64) -> NDArray[np.int64]:
        ordinals = ordinals_of(addresses)
        return self._first_words.take(ordinals) + (
            positions_of(addresses).view(np.int64) >> 6 & self._masks.take(ordinals)
        )


def readdress(
    segment: Segment, targets: Mapping[int, Target], dead: PositionSets
) -> Callable[[IndexEntries], IndexEntries]:
    """Keeps the entries of the files that have a target, unless they are `dead` there."""
    # By ordinal. A file with no target has an empty range.
    shifts, starts, stops = np.zeros((3, len(segment.covered)), np.int64)
    sets: list[BitMap64 | None] = [None] * len(shifts)
    for at, (ordinal, (_, start, stop, offset, gaps)) in targets.items():
        before = gaps.range_cardinality(0, start) if gaps and start else 0
        shifts[at], starts[at], stops[at], sets[at] = (ordinal << 32) + offset - start + before, start, stop, gaps
    dropped = PositionSets(sets, segment.covered.extents)

    def move(rows: IndexEntries) -> IndexEntries:
        ordinals, positions = ordinals_of(rows.addresses), positions_of(rows.addresses).view(np.int64)
        addresses = shifts.take(ordinals) + positions
        keep = (starts.take(ordinals) <= positions) & (positions < stops.take(ordinals))
        if dropped:
            keep &= ~dropped.contain(rows.addresses)
            addresses -= dropped.count_below(rows.addresses)
        moved = IndexEntries(rows.fingerprints, addresses.view(np.uint64), rows.key_values)
        if dead:
            keep[keep] = ~dead.contain(moved.addresses[keep])
        return moved if keep.all() else moved.take(np.flatnonzero(keep))

    return move


def merged(inputs: Mapping[Segment, Callable[[IndexEntries], IndexEntries]], step_bytes: int) -> Iterator[IndexEntries]:
    """Yields the entries of all inputs in fingerprint order, about `step_bytes` at a time.

    Each input's function first filters its entries and changes their addresses. Blocks are read in the order of their
    first fingerprints. So an entry that sorts before the next unread block is in its final place, and at most one block
    of each input is carried over to the next step.
    """
    segments = [segment for segment in inputs if segment.rows]
    if not segments:
        return
    firsts = np.concatenate([segment.read_fences()["first"] for segment in segments])
    order = np.argsort(firsts, kind="stable")
    bases = np.cumsum([0, *(len(segment.read_fences()) for segment in segments)])
    sizes = np.concatenate([segment.sizes() for segment in segments]).take(order)
    stops = [*(np.flatnonzero(np.diff(sizes.cumsum() // step_bytes)) + 1).tolist(), len(order)]
    offsets = [segment.offsets() for segment in segments]

    def read(part: tuple[int, NDArray[np.intp]]) -> IndexEntries:
        place, numbers = part
        return inputs[segments[place]](segments[place].read_blocks(numbers, offsets[place]))

    carried: list[IndexEntries] = []
    for start, stop in zip([0, *stops], stops, strict=False):
        chosen = np.sort(order[start:stop])
        by_input = enumerate(np.split(chosen, chosen.searchsorted(bases[1:-1])))
        parts = [(place, numbers - bases[place]) for place, numbers in by_input if len(numbers)]
        rows = IndexEntries.concat([*carried, *segments[0].folder.store.compute(read, parts)]).sorted(
            merging=len(parts) < 8
        )
        final = int(rows.fingerprints.searchsorted(firsts[order[stop]], "right")) if stop < len(order) else len(rows)
        carried = [rows.take(np.arange(final, len(rows)))]
        yield rows.slice(0, final)
