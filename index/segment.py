"""A segment: one immutable file of a shard's entries, sorted by fingerprint.

    blocks | fences | what was left out | footer | trailer

Its facts, "file F has key K at position P", stay true for ever, so any number of runs may share it. Every byte
is under a checksum, and each checksum is under the one that follows it.
"""

import json
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
import zstandard
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.index import blocks
from eqdv.index.blocks import FENCE, BlockLayout, Fences
from eqdv.index.keys import U64, matches
from eqdv.index.rows import IndexEntries, ordinals_of
from eqdv.index.store import VERSION, Identity, SegmentStore

_MAGIC = b"EQIX"
# The footer's length and checksum, the version, and the magic.
_TRAILER = struct.Struct("<QQI4s")
_TAIL_BYTES = 16 << 10
# Rows are coded this much at a time: enough to hide Python's share, and little enough for the CPU's cache.
CHUNK_BYTES = 4 << 20
_REQUEST_BYTES = 8 << 20


class UnusableSegment(Exception):
    """A segment cannot be read. `is_damaged` means that a retry cannot help, and `is_missing` that it is gone."""

    def __init__(self, path: str, reason: object, *, is_damaged: bool) -> None:
        super().__init__(f"The index segment {path} is not usable: {reason}")
        self.path, self.is_damaged = path, is_damaged
        self.is_missing = isinstance(reason, FileNotFoundError)


class FileVersion(NamedTuple):
    """A data file, as some snapshot has it."""

    path: str
    # A digest of whatever else decides the file's entries, such as its size and partition.
    stamp: int
    # A digest of its position deletes, and about how many of its rows they delete.
    deletes: int = 0
    dead_rows: int = 0


class Covered(NamedTuple):
    """A data file that a segment covers: the segment has all of the shard's rows that were live in that version."""

    file: FileVersion
    # All positions are below this.
    extent: int
    rows: int = 0
    left_out_bytes: int = 0


class CoveredFiles:
    """The data files that a segment covers, by ordinal.

    Every shard lists every data file of its table, so the fields are held as columns, in a sixth of the memory.
    """

    def __init__(self, records: Sequence[Sequence[Any]]) -> None:
        """Each record has the fields of a `FileVersion`, and then the other fields of a `Covered`."""
        paths, stamps, deletes, dead_rows, *counts = zip(*records, strict=True) if records else [()] * 7
        self.paths: Sequence[str] = paths
        self._versions = array("Q", stamps), array("Q", deletes), dead_rows
        self.extents, self.rows, self.left_out_bytes = (array("q", column) for column in counts)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, ordinal: int) -> Covered:
        stamps, deletes, dead_rows = self._versions
        file = FileVersion(self.paths[ordinal], stamps[ordinal], deletes[ordinal], dead_rows[ordinal])
        return Covered(file, self.extents[ordinal], self.rows[ordinal], self.left_out_bytes[ordinal])

    def __iter__(self) -> Iterator[Covered]:
        files = map(FileVersion, self.paths, *self._versions)
        return map(Covered, files, self.extents, self.rows, self.left_out_bytes)

    def share_paths(self, files: Mapping[str, FileVersion]) -> None:
        """Frees the paths that were read from the footer, by using the equal strings of `files` in their place."""
        self.paths = [files[path].path if path in files else path for path in self.paths]


class SegmentSection(NamedTuple):
    start: int
    stop: int
    checksum: int


@dataclass(frozen=True)
class Folder:
    """Where one shard's segments lie."""

    store: SegmentStore
    location: str
    identity: Identity

    @property
    def path(self) -> str:
        return self.identity.folder(self.location)


class SegmentRef(NamedTuple):
    name: str
    size: int


@dataclass(eq=False)
class Segment:
    folder: Folder
    ref: SegmentRef
    layout: BlockLayout
    # An entry's address names its data file by the file's position in this list, which is called its ordinal.
    covered: CoveredFiles
    highest: int
    string_bytes: int
    fences_at: SegmentSection
    left_out_at: SegmentSection
    # These two are kept in memory once they have been read.
    fences: Fences | None = field(default=None, repr=False)
    chunks: list[IndexEntries] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.path = self.folder.path + self.ref.name
        self.rows = sum(self.covered.rows)

    @classmethod
    def open(cls, folder: Folder, ref: SegmentRef) -> "Segment":
        path = folder.path + ref.name
        with _reading(path):
            footer = _footer(folder.store, path, ref.size)
            if Identity(**footer["identity"]) != folder.identity:
                raise ValueError("it belongs to another index")
            return cls(
                folder,
                ref,
                BlockLayout(*footer["layout"].values()),
                CoveredFiles(footer["files"]),
                footer["highest"],
                footer["string_bytes"],
                SegmentSection(*footer["fences"]),
                SegmentSection(*footer["left_out"]),
            )

    @property
    def row_bytes(self) -> int:
        """The bytes that one decoded entry takes in memory, apart from its strings."""
        return self.layout.planes + 4 * len(self.layout.value_types) * bool(self.string_bytes)

    @property
    def decoded_bytes(self) -> int:
        return self.rows * self.row_bytes + self.string_bytes

    def left_out(self, ordinals: Iterable[int]) -> dict[int, BitMap64]:
        """For each of these files, positions that may have no entry."""
        bitmaps = {ordinal: BitMap64() for ordinal in ordinals}
        if stored := [ordinal for ordinal in bitmaps if self.covered.left_out_bytes[ordinal]]:
            data, starts = self._section(self.left_out_at), np.cumsum([0, *self.covered.left_out_bytes])
            bitmaps |= {i: BitMap64.deserialize(data[starts[i] : starts[i + 1]]) for i in stored}
        return bitmaps

    def read_fences(self) -> Fences:
        if self.fences is None:
            self.fences = np.frombuffer(self._section(self.fences_at) if self.rows else b"", FENCE)
        return self.fences

    def sizes(self) -> NDArray[np.int64]:
        """The bytes that each block takes in memory once it is decoded."""
        return self.read_fences()["inflated"].astype(np.int64) + self.layout.block_rows * self.row_bytes

    def offsets(self) -> NDArray[np.int64]:
        fences = self.read_fences()
        return np.concatenate([[0], np.cumsum(fences["planes"].astype(np.int64) + fences["strings"])])

    def hold(self) -> None:
        """Keep all rows in memory, until `chunks` is dropped."""
        if self.chunks is None:
            offsets, batches = self.offsets(), _batches(np.arange(len(self.read_fences())), self.sizes())
            self.chunks = list(self.folder.store.compute(lambda batch: self.read_blocks(batch, offsets), batches))

    def probe(self, wanted: U64) -> Iterator[IndexEntries]:
        """The entries that have one of these fingerprints, which are sorted and distinct, a chunk at a time."""
        if self.chunks is not None:
            return (_matching(chunk, wanted) for chunk in self.chunks)
        wanted = wanted[: wanted.searchsorted(np.uint64(self.highest), "right")]
        if not self.rows or not len(wanted):
            return iter(())
        # A block may hold anything from its first fingerprint to the next block's, both included.
        firsts = np.ascontiguousarray(self.read_fences()["first"])
        ends = np.append(wanted.searchsorted(firsts[1:], "right"), len(wanted))
        batches, offsets = _batches(np.flatnonzero(wanted.searchsorted(firsts) < ends), self.sizes()), self.offsets()
        return self.folder.store.compute(lambda batch: _matching(self.read_blocks(batch, offsets), wanted), batches)

    def read_blocks(self, numbers: NDArray[np.intp], offsets: NDArray[np.int64]) -> IndexEntries:
        """Decodes the given blocks. Nearby blocks share a request, so a dense probe becomes a scan."""
        store, fences = self.folder.store, self.read_fences()
        starts, stops = offsets[numbers], offsets[numbers + 1]
        is_first = np.ones(len(numbers), bool)
        is_first[1:] = (starts[1:] - stops[:-1] > store.gap_bytes) | (np.diff(starts // _REQUEST_BYTES) > 0)
        firsts, span_of = np.flatnonzero(is_first), is_first.cumsum() - 1
        spans = list(map(range, starts[firsts].tolist(), np.maximum.reduceat(stops, firsts).tolist()))
        bases = starts[firsts][span_of]
        padding = -self.rows % self.layout.block_rows if numbers[-1] == len(fences) - 1 else 0
        with _reading(self.path):
            data = [memoryview(piece) for piece in store.read(self.path, spans)]
            places = zip(span_of.tolist(), (starts - bases).tolist(), (stops - bases).tolist(), strict=True)
            return blocks.decode([data[i][a:b] for i, a, b in places], fences[numbers], self.layout, padding)

    def _section(self, section: SegmentSection) -> bytes:
        with _reading(self.path):
            return _inflated(self.folder.store.read(self.path, [range(*section[:2])])[0], section.checksum)


def identity_of(store: SegmentStore, path: str, size: int) -> Identity:
    with _reading(path):
        return Identity(**_footer(store, path, size)["identity"])


def _footer(store: SegmentStore, path: str, size: int) -> Any:
    (tail,) = store.read(path, [range(max(0, size - _TAIL_BYTES), size)])
    length, checksum, version, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
    if (magic, version) != (_MAGIC, VERSION) or length > size - _TRAILER.size:
        raise ValueError(f"it does not end as version {VERSION} does")
    if length + _TRAILER.size > len(tail):
        (tail,) = store.read(path, [range(size - _TRAILER.size - length, size)])
    return json.loads(_inflated(tail[-_TRAILER.size - length : -_TRAILER.size], checksum))


def write_segment(
    folder: Folder, name: str, covered: Sequence[Covered], left_out: Sequence[BitMap64], ordered: Iterable[IndexEntries]
) -> Segment:
    """Writes a segment from sorted entries, which it streams. Raises OSError, and then leaves no file."""
    layout, fences, counts = BlockLayout(1, 0, []), [np.empty(0, FENCE)], np.zeros(len(covered), np.int64)
    size = highest = 0
    with folder.store.create(folder.path + name) as file:

        def put(data: bytes) -> SegmentSection:
            nonlocal size
            file.write(data)
            size += len(data)
            return SegmentSection(size - len(data), size, xxhash.xxh64_intdigest(data))

        for layout, chunks in _whole_blocks(ordered, max((entry.extent for entry in covered), default=0)):
            for data, chunk_fences in folder.store.compute(partial(blocks.encode, layout=layout), chunks):
                file.write(data)
                size += len(data)
                fences.append(chunk_fences)
            for chunk in chunks:
                counts += np.bincount(ordinals_of(chunk.addresses), minlength=len(covered))
                highest = int(chunk.fingerprints[-1])

        all_fences, bitmaps = np.concatenate(fences), list(map(_serialized, left_out))
        records = [
            (*entry.file, entry.extent, rows, len(bitmap))
            for entry, rows, bitmap in zip(covered, counts.tolist(), bitmaps, strict=True)
        ]
        sections = put(_deflated(all_fences.tobytes())), put(_deflated(b"".join(bitmaps)))
        string_bytes = int(all_fences["inflated"].sum())
        footer = {
            "identity": folder.identity._asdict(),
            "layout": layout._asdict(),
            "files": records,
            "highest": highest,
            "string_bytes": string_bytes,
            "fences": sections[0],
            "left_out": sections[1],
        }
        start, stop, checksum = put(_deflated(json.dumps(footer, separators=(",", ":")).encode()))
        put(_TRAILER.pack(stop - start, checksum, VERSION, _MAGIC))
    files = CoveredFiles(records)
    return Segment(folder, SegmentRef(name, size), layout, files, highest, string_bytes, *sections, all_fences)


def _whole_blocks(ordered: Iterable[IndexEntries], extent: int) -> Iterator[tuple[BlockLayout, list[IndexEntries]]]:
    """The rows in chunks, of which only the very last ends within a block."""
    layout: BlockLayout | None = None
    rest: list[IndexEntries] = []
    for rows in filter(len, ordered):
        layout = layout or BlockLayout.of(rows, extent)
        size = layout.block_rows
        start = min(len(rows), -sum(len(part) for part in rest) % size)
        stop = len(rows) - (len(rows) - start) % size
        step = max(1, CHUNK_BYTES * len(rows) // rows.nbytes // size) * size
        chunks = [rows.slice(at, min(at + step, stop)) for at in range(start, stop, step)]
        rest += [rows.take(np.arange(start))] if start else []
        if sum(len(part) for part in rest) == size:
            chunks, rest = [IndexEntries.concat(rest), *chunks], []
        rest += [rows.take(np.arange(stop, len(rows)))] if stop < len(rows) else []
        yield layout, chunks
    if layout and rest:
        yield layout, [IndexEntries.concat(rest)]


def _batches(numbers: NDArray[np.intp], sizes: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    cuts = np.flatnonzero(np.diff(sizes[numbers].cumsum() // CHUNK_BYTES)) + 1
    return np.split(numbers, cuts) if len(numbers) else []


def _matching(ordered: IndexEntries, wanted: U64) -> IndexEntries:
    prints = ordered.fingerprints
    wanted = wanted[wanted.searchsorted(prints[0]) : wanted.searchsorted(prints[-1], "right")]
    return ordered.take(matches(prints, wanted)[0])


def _serialized(positions: BitMap64) -> bytes:
    if not positions:
        return b""
    compact = BitMap64(positions)
    compact.run_optimize()
    return compact.serialize()


def _deflated(data: bytes) -> bytes:
    return zstandard.compress(data, 1)


def _inflated(data: bytes, checksum: int) -> bytes:
    if xxhash.xxh64_intdigest(data) != checksum:
        raise ValueError("it fails its checksum")
    return zstandard.decompress(data)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnusableSegment(path, error, is_damaged=False) from error
    except (LookupError, OverflowError, TypeError, ValueError, struct.error, zstandard.ZstdError) as error:
        raise UnusableSegment(path, error, is_damaged=True) from error
