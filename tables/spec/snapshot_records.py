"""A table's snapshots by id. The numbers that most questions about history need are at hand without any decoding."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping
from itertools import accumulate, chain, compress, zip_longest
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from eqdv.tables.spec.paged_arrays import Page, PagedArray

T = TypeVar("T")

_NO_PARENT = -(1 << 63)


class SnapshotHeader(msgspec.Struct, gc=False):
    """A snapshot's place in history."""

    id: int = msgspec.field(name="snapshot-id")
    timestamp_ms: int = msgspec.field(name="timestamp-ms")
    sequence_number: int = msgspec.field(name="sequence-number", default=0)
    # None proves nothing, since other tools erase it. Ask the module `history` about parents.
    parent_id: int | None = msgspec.field(name="parent-snapshot-id", default=None)


_decode_headers = msgspec.json.Decoder(list[SnapshotHeader]).decode


class _HeaderColumns(NamedTuple):
    """The headers of one page's snapshots."""

    ids: "array[int]"
    timestamps_ms: "array[int]"
    sequence_numbers: "array[int]"
    parent_ids: "array[int]"

    def header(self, index: int) -> SnapshotHeader:
        parent_id = None if self.parent_ids[index] == _NO_PARENT else self.parent_ids[index]
        return SnapshotHeader(self.ids[index], self.timestamps_ms[index], self.sequence_numbers[index], parent_id)

    def headers(self) -> Iterator[SnapshotHeader]:
        parent_ids = [None if parent_id == _NO_PARENT else parent_id for parent_id in self.parent_ids]
        return map(SnapshotHeader, self.ids, self.timestamps_ms, self.sequence_numbers, parent_ids)


def _columns_of(page: Page) -> _HeaderColumns:
    try:
        headers = _decode_headers(page.text())
    except ValueError:
        headers = msgspec.convert(page.items(), list[SnapshotHeader])
    return _HeaderColumns(
        array("q", [header.id for header in headers]),
        array("q", [header.timestamp_ms for header in headers]),
        array("q", [header.sequence_number for header in headers]),
        array("q", [_NO_PARENT if header.parent_id is None else header.parent_id for header in headers]),
    )


def lists_any(ids: Collection[int]) -> Callable[[Page], bool]:
    """A test of whether a page of snapshots has one of these."""
    return lambda page: any(snapshot_id in ids for snapshot_id in page.derived(_columns_of).ids)


class SnapshotRecords(Mapping[int, dict[str, Any]]):
    """The JSON record of each snapshot, by id, in the metadata's order. Callers must not change a record.

    A lookup decodes the record, and one that is far from the last also inflates a page. So work that visits every
    snapshot should go in the metadata's order, or its reverse, and use the headers where they suffice.
    """

    def __init__(self, records: PagedArray) -> None:
        self._records = records
        self._columns = [page.derived(_columns_of) for page in records.pages]
        # A snapshot's place is its position in the metadata. These are the places at which the pages begin.
        self._page_starts = [0, *accumulate(page.length for page in records.pages)]
        # A stream holds this index for every table, and two sorted arrays take a sixth of a dict's memory.
        ids = np.frombuffer(b"".join(columns.ids for columns in self._columns), np.int64)
        places = ids.argsort()
        sorted_ids = ids[places]
        self._count = len(ids) - int(np.count_nonzero(sorted_ids[1:] == sorted_ids[:-1]))
        if self._count < len(ids):  # Of several records with one id, the last counts.
            places = ids.argsort(kind="stable")
        self._sorted_ids = array("q", sorted_ids.tobytes())
        self._places = array("i", places.astype(np.intc).tobytes())

    def _locate(self, snapshot_id: object) -> tuple[int, int] | None:
        """The number of a snapshot's page, and the snapshot's index in that page."""
        if not isinstance(snapshot_id, int):
            return None
        rank = bisect_right(self._sorted_ids, snapshot_id) - 1
        if rank < 0 or self._sorted_ids[rank] != snapshot_id:
            return None
        page_number = bisect_right(self._page_starts, place := self._places[rank]) - 1
        return page_number, place - self._page_starts[page_number]

    def __getitem__(self, snapshot_id: int) -> dict[str, Any]:
        if (found := self._locate(snapshot_id)) is None:
            raise KeyError(snapshot_id)
        record: dict[str, Any] = self._records.pages[found[0]].item(found[1])
        return record

    def __contains__(self, snapshot_id: object) -> bool:
        return self._locate(snapshot_id) is not None

    def __iter__(self) -> Iterator[int]:
        ids = chain.from_iterable(columns.ids for columns in self._columns)
        return ids if self._count == len(self._places) else iter(dict.fromkeys(ids))

    def __len__(self) -> int:
        return self._count

    def keys(self) -> KeysView[int]:
        """The ids, for set operations. Each call builds them anew, so use `in` to test a single id."""
        return dict.fromkeys(self).keys()

    def header(self, snapshot_id: int) -> SnapshotHeader:
        if (found := self._locate(snapshot_id)) is None:
            raise KeyError(snapshot_id)
        return self._columns[found[0]].header(found[1])

    def headers(self) -> Iterator[SnapshotHeader]:
        return chain.from_iterable(columns.headers() for columns in self._columns)

    def header_finder(self) -> Callable[[int | None], SnapshotHeader | None]:
        """A lookup for a walk through history. It is fastest if each snapshot is near the last in the metadata."""
        return self._finder(lambda number: self._columns[number].headers())

    def label_finder(self, label: Callable[[Page], tuple[T, ...]]) -> Callable[[int | None], T | None]:
        """Like `header_finder`, for `labels`. Only the pages that the walk reaches are labelled."""
        return self._finder(lambda number: self._records.pages[number].derived(label))

    def _finder(self, values_in: Callable[[int], Iterable[T]]) -> Callable[[int | None], T | None]:
        """`values_in` is given the number of a page, and has a value for each of its snapshots or for none."""
        nearby: dict[int | None, T | None] = {}

        def find(snapshot_id: int | None) -> T | None:
            nonlocal nearby
            if snapshot_id not in nearby and (found := self._locate(snapshot_id)):
                nearby = dict(zip_longest(self._columns[found[0]].ids, values_in(found[0])))
            return nearby.get(snapshot_id)

        return find

    def labels(self, label: Callable[[Page], tuple[T, ...]]) -> dict[int, T]:
        """The labels that are not empty or false, by snapshot id. `label` gives one for each snapshot of a page."""
        labelled: dict[int, T] = {}
        for page, columns in zip(self._records.pages, self._columns, strict=True):
            labels = page.derived(label)
            labelled.update(compress(zip(columns.ids, labels, strict=False), labels))
        return labelled

    def sequence_numbers(self) -> Iterator[int]:
        return chain.from_iterable(columns.sequence_numbers for columns in self._columns)

    def oldest_timestamp_ms(self) -> int | None:
        return min((min(columns.timestamps_ms) for columns in self._columns), default=None)

    def records_of(self, ids: Collection[int]) -> Iterator[dict[str, Any]]:
        """The records of these snapshots, in the metadata's order. Raises KeyError if one is not listed."""
        wanted = set(ids)
        listed = list(filter(wanted.__contains__, self))
        for missing in wanted.difference(listed):
            raise KeyError(missing)
        return map(self.__getitem__, listed)

    def newer_than(self, sequence_number: int) -> Iterator[dict[str, Any]]:
        """The records of the snapshots with a higher sequence number."""
        for page, columns in zip(self._records.pages, self._columns, strict=True):
            if max(columns.sequence_numbers) > sequence_number:
                numbers = enumerate(columns.sequence_numbers)
                yield from (page.item(index) for index, number in numbers if number > sequence_number)
