"""A shard index and the join against a plain model. Steps are tiny, so that a merge takes many."""

import gc
import math
import random

import numpy as np
import pyarrow as pa
import pytest
from pyroaring import BitMap64

from eqdv.index import keys
from eqdv.index.build import Builder
from eqdv.index.directory import ABANDONED_SECONDS, GRACE_SECONDS, Directory, abandoned, list_folders
from eqdv.index.join import Keyed, Pairs, SourceFile
from eqdv.index.merge import Move
from eqdv.index.pairing import Pairing
from eqdv.index.rows import IndexEntries, address, ordinals_of, positions_of
from eqdv.index.segment import CHUNK_BYTES, FileVersion
from eqdv.index.shard import Rules, resolve
from eqdv.index.shard_index import FAN_IN, SegmentCache, ShardIndex
from support.segments import build, new_folder

STEP_BYTES = 20_000


def long_keys(values):
    column = [pa.array(values, pa.int64())]
    return keys.fingerprint(column), keys.key_values(column)


def colliding_keys(values):
    """Some twenty keys share each fingerprint, and the fingerprints span all 64 bits."""
    column = [pa.array([None if value is None else b"%d" % value for value in values], pa.large_binary())]
    return keys.xxh64(np.array([(value or 0) % 16 for value in values], np.uint64)), keys.key_values(column)


def keyed(encode, contents):
    """`contents` gives each file's keys, by position."""
    fingerprints, key_values = encode([key for values in contents.values() for key in values])
    addresses = [address(n, at) for n, values in enumerate(contents.values()) for at in range(len(values))]
    return Keyed(IndexEntries(fingerprints, np.array(addresses, np.uint64), key_values), list(contents))


class Model:
    """Files, their keys and their dead rows; and a shard index that is told of each change."""

    def __init__(self, encode=long_keys):
        self.encode, self.shard_index = encode, ShardIndex(new_folder())
        self.sources, self.keys, self.dead = {}, {}, {}

    def version(self, path):
        return FileVersion(
            path, 1, hash(tuple(self.dead[path])) % 2**64 if self.dead[path] else 0, len(self.dead[path])
        )

    def read_dead(self, paths):
        return {path: BitMap64(self.dead[path]) for path in paths}

    def add(self, source, values, dead=()):
        self.sources[source.path], self.keys[source.path], self.dead[source.path] = source, values, BitMap64(dead)
        self.shard_index.update([self.version(source.path)])

    def read_missing(self):
        for path in sorted(self.shard_index.missing):
            rows = keyed(self.encode, {path: self.keys[path]}).rows
            with Builder([self.shard_index.folder], [self.version(path)], [self.dead[path]], 1 << 30) as builder:
                builder.add(rows.take(np.delete(np.arange(len(rows)), list(self.dead[path]))))
                self.shard_index.open([segment.ref for segment in builder.finish()])

    def kill(self, places):
        for path, at in places:
            self.dead[path].add(at)
        self.shard_index.update(map(self.version, {path for path, _ in places}))

    def remove(self, paths):
        self.shard_index.remove(paths)
        for path in paths:
            del self.sources[path]

    def maintain(self):
        self.shard_index.maintain(self.read_dead, STEP_BYTES)
        self.shard_index.clean_up(grace=0)

    def found(self, deletes, is_global=True, cache_bytes=0):
        wanted = keyed(self.encode, deletes)
        hits = self.shard_index.probe(np.unique(wanted.rows.fingerprints), cache_bytes)
        entries = [Keyed(rows, [self.sources[path] for path in paths]) for rows, paths in hits]
        every_pair = Pairs(Pairing([]), dict.fromkeys(wanted.files, 0))
        found = resolve(entries, [wanted], Rules(list(self.sources.values()), is_global, every_pair))
        return [(path, int(at)) for path, positions in found.items() for at in positions]

    def directory(self, now=0):
        folder = self.shard_index.folder
        versions = {path: self.version(path) for path in self.sources}
        return Directory.of(folder, sorted(folder.store.list(folder.path)), versions, self.read_dead, now)

    @property
    def size(self):
        return sum(map(len, self.shard_index.folder.store.files.values()))


def compact(model, draw, name):
    """Some files of one partition become two, with one of them split. Rows die while that goes on."""
    scope = draw.choice(list(model.sources.values()))[2:]
    inputs = [source for source in model.sources.values() if source[2:] == scope][:3]
    cut = draw.randint(0, len(model.keys[inputs[0].path]))
    ranges = [
        [(inputs[0].path, 0, cut)],
        [(s.path, 0 if i else cut, len(model.keys[s.path])) for i, s in enumerate(inputs)],
    ]
    dropped = {s.path: BitMap64(at for at in model.dead[s.path] if draw.random() < 0.8) for s in inputs}
    outputs = {}
    for path, spans in zip((f"{name}-a", f"{name}-b"), ranges, strict=True):
        rows, outputs[path] = [], []
        for old, start, stop in spans:
            outputs[path].append(Move(old, start, stop, len(rows), dropped[old] & BitMap64(range(start, stop))))
            rows += [(old, at) for at in range(start, stop) if at not in dropped[old]]
        dead = [new for new, (old, at) in enumerate(rows) if at in model.dead[old]]
        model.add(SourceFile(path, max(s[1] for s in inputs), *scope), [model.keys[old][at] for old, at in rows], dead)
    model.shard_index.follow(outputs, model.read_dead, STEP_BYTES)
    model.remove([source.path for source in inputs])
    assert not model.shard_index.missing


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("encode", [long_keys, colliding_keys])
def test_a_shard_index_finds_what_a_plain_model_does(encode, seed):
    draw, model = random.Random(seed), Model(encode)
    is_global, found_in_all, left_out = seed == 0, 0, 0

    def some_keys(most):
        return [draw.choice([None, *range(-150, 150)]) for _ in range(draw.randint(1, most))]

    def source(path, number):
        return SourceFile(path, number, draw.randrange(2), (draw.choice(["a", None]),))

    for cycle in range(1, 40):
        model.remove([path for path in model.sources if draw.random() < 0.03])
        if model.sources and draw.random() < 0.2:
            compact(model, draw, cycle)
        for n in range(draw.randrange(3)):
            model.add(source(f"{cycle}-{n}", draw.randint(1, cycle)), some_keys(draw.choice([5, 40, 700])))
        revived = [path for path in model.sources if model.dead[path] and draw.random() < 0.05]
        for path in revived:
            model.dead[path].remove(draw.choice(list(model.dead[path])))
        model.shard_index.update(map(model.version, revived))
        if draw.random() < 0.3:  # Another run, which has only the listing.
            directory, model.shard_index = model.directory(), ShardIndex(model.shard_index.folder)
            model.shard_index.update(map(model.version, model.sources))
            model.shard_index.adopt([segment.ref for segment in directory.segments])
            assert directory.covered >= {path for path in model.sources if not path.startswith(f"{cycle}-")} - {
                *revived
            }
            revived = model.sources.keys() - directory.covered
        model.shard_index.revoke(revived)
        model.read_missing()
        model.maintain()

        deletes = {source(f"delete-{n}", draw.randint(1, cycle + 1)): some_keys(40) for n in range(3)}
        found = model.found(deletes, is_global, cache_bytes=draw.choice([0, 5000, 1 << 30]))
        matching = {
            (path, at)
            for delete, gone in ((delete, set(own)) for delete, own in deletes.items())
            for path, file in model.sources.items()
            if file.sequence_number < delete.sequence_number and (is_global or file[2:] == delete[2:])
            for at, key in enumerate(model.keys[path])
            if key in gone
        }
        live = {(path, at) for path, at in matching if at not in model.dead[path]}
        assert live <= set(found) <= matching
        assert len(found) == len(set(found))
        assert (model.shard_index.missing, model.shard_index.faults) == (set(), [])
        found_in_all, left_out = found_in_all + len(live), left_out + len(matching) - len(found)
        model.kill(live if draw.random() < 0.8 else ())
    assert min(found_in_all, left_out) > 100


@pytest.mark.slow
def test_upserts_of_ten_times_the_table_keep_work_segments_and_size_bounded():
    size, batch, draw, model = 20_000, 2000, np.random.default_rng(7), Model()
    values = draw.integers(1 << 62, size=size)
    model.add(SourceFile("0", 0, 0, ()), values)
    model.read_missing()
    fresh, cycles = model.size, 10 * size // batch
    for cycle in range(1, cycles + 1):
        file, chosen = SourceFile(str(cycle), cycle, 0, ()), draw.choice(values, batch, replace=False)
        model.add(file, chosen)
        model.read_missing()
        model.maintain()
        live = [(path, at) for path, at in model.found({file: chosen}) if at not in model.dead[path]]
        assert len(live) == batch
        model.kill(live)
        assert len(model.shard_index.segments) <= FAN_IN * (1 + math.log(size / batch, FAN_IN))
        assert model.size <= 2 * fresh
    assert model.shard_index.folder.store.bytes_written <= 6 * 10 * fresh


def two_segments():
    model = Model()
    for path in "ab":
        model.add(SourceFile(path, 1, 0, ()), range(500))
        model.read_missing()
    return model


def test_dropping_files_frees_their_segments_after_the_grace():
    model = two_segments()
    model.remove(["a"])
    model.shard_index.maintain(model.read_dead, STEP_BYTES)
    model.shard_index.clean_up(GRACE_SECONDS)
    assert (len(model.shard_index.segments), len(model.shard_index.folder.store.files)) == (1, 2)
    model.shard_index.clean_up(0)
    assert list(model.shard_index.folder.store.files) == [segment.path for segment in model.shard_index.segments]


@pytest.mark.parametrize(("files_each", "after"), [(10, [60]), (1000, [1000, 1000, 4000]), (1100, [1100] * 6)])
def test_a_merge_takes_no_more_data_files_than_fit_in_memory(files_each, after):
    shard_index = ShardIndex(new_folder())
    for number in range(6):
        files = [FileVersion(f"{number}-{place}", 1) for place in range(files_each)]
        shard_index.update(files)
        shard_index.insert(Builder([shard_index.folder], files, [BitMap64()] * files_each, STEP_BYTES).finish())
    shard_index.maintain(lambda paths: {}, STEP_BYTES)
    assert (sorted(len(segment.covered) for segment in shard_index.segments), shard_index.missing) == (after, set())


def test_a_merge_that_cannot_be_written_changes_nothing():
    model = two_segments()
    before, model.shard_index.folder.store.is_full = model.shard_index.segments, True
    model.shard_index.merge(before, model.read_dead, STEP_BYTES)
    assert (model.shard_index.segments, model.shard_index.missing, len(model.shard_index.faults)) == (before, set(), 1)


def test_an_older_segment_never_stands_in_for_a_newer_one_that_is_lost():
    folder, file = new_folder(), FileVersion("a", 1)
    lacking, whole = build(folder, {file: [1, 2]}, dead={"a": [0]}), build(folder, {file: [1, 2]})
    folder.store.delete(whole.path)
    shard_index = ShardIndex(folder)
    shard_index.update([file])
    shard_index.adopt([lacking.ref, whole.ref])
    assert shard_index.missing == {"a"}


def test_an_output_is_not_covered_if_a_row_that_its_input_left_out_is_live_in_it():
    model = Model()
    model.add(SourceFile("in", 1, 0, ()), range(10), dead=[2, 5])
    model.read_missing()
    for path, dead in (("revived", [3]), ("dead", [4])):
        model.add(SourceFile(path, 1, 0, ()), None, dead)
        model.shard_index.follow({path: [Move("in", 0, 10, 0, BitMap64([2]))]}, model.read_dead, STEP_BYTES)
    assert model.shard_index.missing == {"revived"}
    model.remove(["in"])
    ((rows, paths),) = model.shard_index.probe(np.array([1, 2, 5, 9], np.uint64))
    assert (paths, list(ordinals_of(rows.addresses)), list(positions_of(rows.addresses))) == (["dead"], [0, 0], [1, 8])


def test_a_listing_expires_only_what_has_been_of_no_use_for_the_grace():
    model = two_segments()
    folder, store, inputs = model.shard_index.folder, model.shard_index.folder.store, model.shard_index.segments
    model.shard_index.merge(inputs, model.read_dead, STEP_BYTES)
    (output,), cut = model.shard_index.segments, folder.path + "0" * 16 + "-" + "0" * 16 + ".eqix"
    store.files[cut] = b"cut"
    store.times = dict.fromkeys(store.files, 0) | {output.path: 5000}
    assert model.directory(GRACE_SECONDS - 1).expired == []
    assert model.directory(5000 + GRACE_SECONDS - 1).expired == [cut]
    late = model.directory(5000 + GRACE_SECONDS + 1)
    assert (sorted(late.expired), late.covered) == ([cut, *(segment.path for segment in inputs)], {"a", "b"})

    folders = list_folders(store, folder.path.rsplit("/", 2)[0] + "/")
    assert abandoned(folders, [folder.path], 2 * ABANDONED_SECONDS) == abandoned(folders, [], ABANDONED_SECONDS) == []
    assert abandoned(folders, [], 2 * ABANDONED_SECONDS) == sorted(store.files)


@pytest.mark.parametrize("encode", [long_keys, colliding_keys])
def test_rows_survive_routing_splitting_and_encoding(encode):
    rows = keyed(encode, {SourceFile("data", 1, 0, ()): [None, *range(999)]}).rows

    def listed(rows):
        return list(
            zip(rows.addresses.tolist(), rows.fingerprints.tolist(), rows.key_values[0].to_pylist(), strict=True)
        )

    pieces = [(n, piece) for n, part in enumerate(rows.by_shard(5)) for piece in part.split(500)]
    assert all(piece.nbytes <= 500 and set(keys.shard_of(piece.fingerprints, 5)) == {n} for n, piece in pieces)
    assert sorted(row for _, piece in pieces for row in listed(IndexEntries.from_bytes(piece.to_bytes()))) == listed(
        rows
    )


def test_the_entries_of_a_hot_key_come_in_parts_of_bounded_size():
    model, rows = Model(), 1_000_000
    model.add(SourceFile("hot", 1, 0, ()), np.full(rows, 7))
    model.read_missing()
    parts = [hits.rows for hits in model.shard_index.probe(long_keys([7])[0])]
    assert sum(map(len, parts)) == rows
    assert max(part.nbytes for part in parts) <= 2 * CHUNK_BYTES < sum(part.nbytes for part in parts)


def test_the_shard_indexes_of_a_process_share_one_cache():
    shard_indexes, wanted = [two_segments().shard_index for _ in range(2)], np.sort(long_keys([7])[0])
    assert shard_indexes[0].cache is shard_indexes[1].cache
    shard_indexes[0].cache = shard_indexes[1].cache = SegmentCache()
    room = 3 * shard_indexes[0].segments[0].decoded_bytes

    def held_after_a_probe(shard_index):
        assert [len(hits.rows) for hits in shard_index.probe(wanted, 1 << 30, room)] == [1, 1]
        return sum(segment.chunks is not None for segment in shard_index.segments)

    assert list(map(held_after_a_probe, shard_indexes * 2)) == [2, 1, 2, 1]
    del shard_indexes[0]
    gc.collect()
    assert held_after_a_probe(shard_indexes[0]) == 2
