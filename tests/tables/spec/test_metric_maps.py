"""Column metrics stay encoded in a manifest entry. Every way to read them must agree with fastavro."""

import io
import json
import random
import tempfile
import tracemalloc

import fastavro

from eqdv.tables.common.errors import EqdvError
from eqdv.tables.spec import avro, manifests
from eqdv.tables.spec.blocks import Block
from eqdv.tables.spec.entries import Layout, Status, statistic
from eqdv.tables.spec.manifest_schemas import manifest_schema
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.metric_maps import VALUE_TYPES
from eqdv.tables.table import TableRef

METADATA = Metadata({"format-version": 2, "location": "t", "schema": {"fields": []}, "partition-spec": []}, "m")
LISTED = {"manifest_path": "f", "partition_spec_id": 0, "content": 0, "sequence_number": 1, "added_snapshot_id": 1}
UNKNOWN = json.dumps([{"name": "new", "type": ["null", "string"], "default": None, "field-id": 999}])
SCHEMA = manifest_schema(Layout('{"type": "record", "name": "r102", "fields": []}', UNKNOWN, UNKNOWN), 2)


def entry_record(chance, columns):
    def pairs(value_type):
        lengths = chance.choice([[4, 8], [0, 10, 63], [8, 64, 300]])
        return [
            {
                "key": key,
                "value": chance.randbytes(chance.choice(lengths))
                if value_type == "bytes"
                else chance.choice([0, -1, 300, 2**63 - 1, -(2**63)]),
            }
            for key in chance.sample([*range(columns), 2**31 - 1], columns)
        ]

    data_file = {
        "content": 0,
        "file_path": f"t/{chance.random()}.parquet",
        "file_format": "PARQUET",
        "partition": {},
        "record_count": 1,
        "file_size_in_bytes": 1,
        **{name: pairs(kind) if chance.random() < 0.9 else None for name, kind in VALUE_TYPES.items()},
        "split_offsets": [4],
        "new": "in the file",
    }
    numbers = {"snapshot_id": 1, "sequence_number": 1, "file_sequence_number": 1}
    return {"status": 0, **numbers, "data_file": data_file, "new": "in the entry"}


def by_fastavro(data):
    return list(fastavro.reader(io.BytesIO(data)))


def kept_entries(data):
    return [entry for block in manifests.decode_blocks(data, LISTED, METADATA, {}) for entry in block.entries]


def test_entries_are_read_looked_up_and_rewritten_as_fastavro_would():
    chance = random.Random(1)
    data = avro.encode_container(SCHEMA, [entry_record(chance, chance.choice([0, 1, 5, 70])) for _ in range(60)], {})
    expected, entries = by_fastavro(data), kept_entries(data)
    assert [entry.record() for entry in entries] == expected
    assert entries == kept_entries(data)
    for entry, record in zip(entries, expected, strict=True):
        for name in VALUE_TYPES:
            stated = {pair["key"]: pair["value"] for pair in record["data_file"][name] or ()}
            for key in (0, 4, 69, 70, 2**31 - 1):
                assert statistic(entry.data_file(), name, key) == stated.get(key)
    assert by_fastavro(manifests.encode_manifest([Block(entries)], 2, METADATA)) == expected


def test_a_map_in_several_blocks_with_their_sizes_is_read():
    record = entry_record(random.Random(1), 0)
    record["data_file"]["value_counts"] = [{"key": 1, "value": 2}, {"key": 3, "value": 4}]
    plain = io.BytesIO()
    fastavro.schemaless_writer(plain, json.loads(SCHEMA), record)
    one_block, two_blocks = bytes([4, 2, 4, 6, 8, 0]), bytes([1, 4, 2, 4, 2, 6, 8, 0])
    assert plain.getvalue().count(one_block) == 1
    block = avro.compress_block(1, memoryview(plain.getvalue().replace(one_block, two_blocks)))
    data = avro.join_blocks(SCHEMA, [block], {})
    (entry,) = kept_entries(data)
    assert ([entry.record()], statistic(entry.data_file(), "value_counts", 3)) == (by_fastavro(data), 4)


def test_a_map_that_begins_like_the_last_one_is_read_to_its_own_end():
    record = entry_record(random.Random(1), 0)
    record["data_file"]["value_counts"] = [{"key": 1, "value": 2}]
    plain = io.BytesIO()
    fastavro.schemaless_writer(plain, json.loads(SCHEMA), record)
    one_pair = bytes([2, 2, 2, 4, 0])
    assert plain.getvalue().count(one_pair) == 1
    other_value, second_block, null = bytes([2, 2, 2, 6, 0]), bytes([2, 2, 2, 4, 2, 6, 8, 0]), bytes([0])
    maps = [one_pair, one_pair, second_block, second_block, one_pair, other_value, null, null, one_pair]
    records = b"".join(plain.getvalue().replace(one_pair, encoded) for encoded in maps)
    data = avro.join_blocks(SCHEMA, [avro.compress_block(len(maps), memoryview(records))], {})
    assert [entry.record() for entry in kept_entries(data)] == by_fastavro(data)


def test_damaged_metrics_are_refused_or_read_as_fastavro_reads_them():
    chance, plain, refusals = random.Random(2), io.BytesIO(), 0
    fastavro.schemaless_writer(plain, json.loads(SCHEMA), entry_record(chance, 6))
    for _ in range(300):
        damaged = bytearray(plain.getvalue())
        damaged[chance.randrange(50, len(damaged) - 40)] = chance.randrange(256)
        data = avro.join_blocks(SCHEMA, [avro.compress_block(1, memoryview(damaged))], {})
        try:
            (entry,) = kept_entries(data)
        except EqdvError:
            refusals += 1
        else:
            assert (entry.status, [entry.record()]) == (Status.EXISTING, by_fastavro(data))
    assert 30 < refusals < 270


def test_the_entries_of_a_wide_table_take_little_memory_and_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    chance = random.Random(3)
    data = avro.encode_container(SCHEMA, [entry_record(chance, 100)] * 200, {})
    kept_entries(data)  # The schema is parsed only once.
    tracemalloc.start()
    try:
        entries = kept_entries(data)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert (held / len(entries) < 1000, list(tmp_path.iterdir())) == (True, [])


def test_wide_entries_are_read_when_the_temporary_folder_is_full(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.pwrite", full)
    data = avro.encode_container(SCHEMA, [entry_record(random.Random(4), 100)], {})
    assert [entry.record() for entry in kept_entries(data)] == by_fastavro(data)


def test_the_tables_of_one_ref_hold_one_copy_of_each_entry(warehouse):
    table = warehouse.create("db.t", {"id": "long"})
    table.append([{"id": 1}])
    ref = TableRef(table.name, warehouse.name, warehouse.properties)
    cycles, maintenance = ref.open(), ref.open_apart()
    metadata = cycles.load()
    (first,), (second,) = (ours.live(metadata, metadata.head("main")).data.values() for ours in (cycles, maintenance))
    assert first is second
