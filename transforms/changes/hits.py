"""Which rows some equality deletes remove, and which delete removed each first.

The data files are chosen, pruned, filtered and read by the code that a conversion uses. Those that a stored index
covers are not read at all.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from pyroaring import BitMap64

from eqdv.index import keys
from eqdv.index.directory import assign
from eqdv.index.oldest import OldestDeletes
from eqdv.index.rows import IndexEntries, ordinals_of, positions_of
from eqdv.index.segment import UnusableSegment
from eqdv.tables.files.passes import Budget, KeyBatch, in_passes
from eqdv.tables.files.positions import to_bitmap
from eqdv.tables.live import layers
from eqdv.tables.spec.entries import ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table
from eqdv.transforms.keys.pruning import Targets, prune
from eqdv.transforms.keys.rows import DeletedKeys, by_key_set, scan_rows
from eqdv.transforms.keys.stored import DataFile, Listing, StoredIndex, covered_by_all

# By a delete's sequence number, and then by data file. A row is under its oldest delete, and may be under later ones.
Hits = dict[int, dict[ContentFile, BitMap64]]
# The position deletes that each data file has before the commits in question.
PositionDeletes = Callable[[Sequence[ContentFile]], dict[str, tuple[ContentFile, ...]]]


class HitFinder:
    def __init__(self, table: Table, metadata: Metadata, budget: Budget, index_location: str | None) -> None:
        self._table = table
        self._metadata = metadata
        self._budget = budget
        self._index_location = index_location
        self._lock = threading.Lock()

    def find(
        self, deletes: Sequence[ContentFile], data: Sequence[Entry], position_deletes: PositionDeletes | None = None
    ) -> Hits:
        """With `position_deletes` the index may answer, and then the rows that those delete may be left out."""
        hits: Hits = defaultdict(dict)
        for key_set_id, files in by_key_set(dict.fromkeys(deletes)).items():
            for layer in layers(data):
                if (targets := Targets.of(self._metadata, key_set_id, files, layer)).data:
                    one_pass = partial(self._one_pass, targets, position_deletes, hits)
                    in_passes(self._table.storage, files, targets.key_set.columns, self._budget, one_pass)
        return hits

    def _one_pass(
        self, targets: Targets, position_deletes: PositionDeletes | None, hits: Hits, pieces: list[KeyBatch]
    ) -> None:
        storage, files = self._table.storage, [entry.file for entry in targets.data]
        deleted = DeletedKeys.of(targets.key_set, targets.deletes, pieces)
        oldest, ordinals = OldestDeletes(deleted.batches[0], targets.rules()), {f.path: n for n, f in enumerate(files)}

        def join(entries: IndexEntries) -> None:
            for number, ordinal, rows in _grouped(*oldest.hits(entries)):
                with self._lock:
                    hits[number][files[ordinal]] = rows | hits[number].get(files[ordinal], BitMap64())

        covered: set[str] = set()
        if position_deletes and self._index_location:
            # The index is only a cache. If it fails halfway, the files are read, and a hit found twice does no harm.
            with suppress(OSError, UnusableSegment):
                covered = self._probe_index(self._index_location, targets, position_deletes(files), oldest, join)
        if len(covered) == len(files):
            return
        scan_filter = deleted.scan_filter()
        unread, _ = prune(
            storage, targets.only([n for path, n in ordinals.items() if path not in covered]), scan_filter
        )

        def read(file: ContentFile) -> int:
            return scan_rows(storage, targets.key_set, file, ordinals[file.path], scan_filter, join, memory=memory)

        memory = self._budget.memory
        list(storage.each_file(read, [entry.file for entry in unread.data], memory))

    def _probe_index(
        self,
        location: str,
        targets: Targets,
        position_deletes: dict[str, tuple[ContentFile, ...]],
        oldest: OldestDeletes,
        join: Callable[[IndexEntries], None],
    ) -> set[str]:
        """Joins the index's entries for the deleted keys, and returns the data files that the index covers."""
        listing = Listing.of(self._table.storage, location, self._metadata)
        usable = (
            index
            for index in listing.indexes(location)
            if index == StoredIndex.of(location, self._metadata, index.identity.branch, targets.key_set, index.shards)
        )
        if (index := next(usable, None)) is None:
            return set()
        files = {entry.file.path: DataFile.of(entry.file, position_deletes[entry.file.path]) for entry in targets.data}
        directories = listing.directories(self._table, index, files)
        covered, ordinals = covered_by_all(directories), {path: n for n, path in enumerate(files)}
        wanted = oldest.fingerprints
        shards = keys.shard_of(wanted, index.shards)
        for shard, directory in enumerate(directories):
            for segment, paths in assign(directory.segments, {path: files[path].version for path in covered}).items():
                renumbering = np.full(len(segment.covered), -1)
                renumbering[list(paths.values())] = [ordinals[path] for path in paths]
                for entries in segment.probe(wanted[shards == shard]) if paths else ():
                    new_ordinals = renumbering.take(ordinals_of(entries.addresses))
                    kept = np.flatnonzero(new_ordinals >= 0)
                    join(entries.take(kept).renumbered(new_ordinals.take(kept)))
        return covered


def _grouped(addresses: keys.U64, numbers: np.ndarray) -> Iterator[tuple[int, int, BitMap64]]:
    """The positions for each pair of a delete's sequence number and a data file's ordinal."""
    order = np.lexsort((addresses, numbers))
    addresses, numbers = addresses.take(order), numbers.take(order)
    ordinals = ordinals_of(addresses)
    starts = np.flatnonzero(np.diff(ordinals, prepend=-1) | np.diff(numbers, prepend=-1))
    groups = np.split(positions_of(addresses), starts[1:])
    for number, ordinal, positions in zip(numbers[starts].tolist(), ordinals[starts].tolist(), groups, strict=False):
        yield number, ordinal, to_bitmap(positions)
