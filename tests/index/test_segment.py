"""A segment gives back exactly what was put in, is small, and notices all damage."""

import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyroaring import BitMap64

from eqdv.index.build import Builder
from eqdv.index.merge import merged
from eqdv.index.rows import IndexEntries
from eqdv.index.segment import FileVersion, Segment, UnusableSegment
from support.segments import build, listed, new_folder, rows_of

FILE = FileVersion("a", 1)


def strings(values):
    return pa.array(values, pa.large_binary())


def columns_of(kind, draw, count):
    def some(make):
        return [None if draw.random() < 0.1 else make() for _ in range(count)]

    def text():
        return strings(some(lambda: draw.randbytes(draw.choice([0, 1, 3, 40]))))

    longs = some(lambda: draw.choice([-(1 << 63), (1 << 63) - 1, 7, draw.randrange(-500, 500), draw.getrandbits(63)]))
    decimals = pa.array(some(lambda: Decimal(draw.randrange(-(10**20), 10**20)) / 100), pa.decimal128(30, 2))
    empty = strings([b""] * count)
    return {"long": [longs], "text": [text()], "empty": [empty], "many": [text(), longs, decimals, text()]}[kind]


@pytest.mark.parametrize("memory", [1 << 30, 20_000], ids=["in memory", "spilled"])
@pytest.mark.parametrize("kind", ["long", "text", "empty", "many"])
def test_probes_scans_and_the_cache_all_give_back_what_was_put_in(kind, memory):
    draw, folder = random.Random(1), new_folder()
    parts = [rows_of(*columns_of(kind, draw, count), ordinal=i) for i, count in enumerate([1, 2048, 1500])]
    with Builder([folder], [FileVersion(path, 1) for path in "abc"], [BitMap64()] * 3, memory) as builder:
        for piece in (piece for part in parts for piece in part.split(7000)):
            builder.add(piece)
        (written,) = builder.finish()
    assert list(folder.store.files) == [written.path]

    segment, expected = Segment.open(folder, written.ref), listed(parts)
    scanned = list(merged({segment: lambda rows: rows}, 10_000))
    assert listed(scanned) == expected
    assert IndexEntries.concat(scanned).fingerprints.tolist() == [row[0] for row in expected]
    assert [own.rows for own in segment.covered] == [1, 2048, 1500]
    wanted = {0, 7, 12345, (1 << 64) - 1, *(row[0] for row in draw.sample(expected, 20))}
    for _ in range(2):
        found = segment.probe(np.array(sorted(wanted), np.uint64))
        assert listed(found) == [row for row in expected if row[0] in wanted]
        segment.hold()


def test_a_probe_reads_one_block_a_key_and_many_keys_make_a_scan():
    folder = new_folder()
    segment = build(folder, {FILE: np.arange(100_000)})
    list(segment.probe(np.array([5, 70_001], np.uint64)))
    assert len(folder.store.spans) == 2
    assert sum(map(len, folder.store.spans)) < segment.ref.size / 40
    folder.store.spans.clear()
    folder.store.gap_bytes = 1000
    assert len(listed(segment.probe(np.arange(5, 100_000, 2000, dtype=np.uint64)))) == 50
    assert len(folder.store.spans) == 1


@pytest.mark.parametrize(("kind", "most"), [("ascending", 1), ("shuffled", 4), ("random", 10), ("uuid", 32)])
def test_bytes_a_row(kind, most):
    count, draw = 100_000, np.random.default_rng(1)
    values = {
        "ascending": lambda: np.arange(count),
        "shuffled": lambda: draw.permutation(count) * 4,
        "random": lambda: draw.integers(-(1 << 63), 1 << 63, count),
        "uuid": lambda: strings(
            [
                str(uuid.UUID(bytes=own.tobytes(), version=4))
                for own in draw.integers(256, size=(count, 16), dtype=np.uint8)
            ]
        ),
    }[kind]()
    size = build(new_folder(), {FILE: values}).ref.size
    print(kind, size / count)
    assert size <= most * count


def read_all(folder, ref):
    segment = Segment.open(folder, ref)
    return listed(merged({segment: lambda rows: rows}, 1 << 20)), segment.left_out([0]), list(segment.covered)


def test_every_flipped_bit_and_every_cut_is_noticed():
    folder = new_folder()
    segment = build(folder, {FILE: strings([b"k%d" % (i % 9) for i in range(20)])}, dead={"a": [3, 4]})
    whole = folder.store.files[segment.path]
    assert read_all(folder, segment.ref)[1] == {0: BitMap64([3, 4])}
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
        for data, size in ((flipped, len(whole)), (whole[:at], len(whole)), (whole[:at], at)):
            folder.store.files[segment.path] = data
            with pytest.raises(UnusableSegment) as caught:
                read_all(folder, segment.ref._replace(size=size))
            assert caught.value.is_damaged


@pytest.mark.parametrize("other", [{"table_uuid": "t"}, {"branch": "b"}, {"key": "k"}, {"shard": 1}, {"shards": 2}])
def test_a_segment_of_another_index_is_refused(other):
    folder = new_folder()
    segment = build(new_folder(folder.store, **other), {FILE: [1]})
    assert not segment.path.startswith(folder.path)
    folder.store.files[folder.path + segment.ref.name] = folder.store.files[segment.path]
    with pytest.raises(UnusableSegment, match="another index"):
        Segment.open(folder, segment.ref)
