"""Manifest lists share the records that they repeat. Each list must still read as fastavro reads it."""

import io
import random

import fastavro
import pytest

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.spec import avro, manifests
from eqdv.tables.spec.manifest_schemas import manifest_list_schema

SCHEMA = manifest_list_schema("[]", "[]", 2)
FOLDER = "s3://bucket/t/metadata/"


def listed(name, bound=b"a", **fields):
    numbers = ("manifest_length", "partition_spec_id", "content", "sequence_number", "min_sequence_number")
    return {
        "manifest_path": name if "/" in name else FOLDER + name,
        **dict.fromkeys((*numbers, "added_snapshot_id"), 0),
        **manifests.count_entries([]),
        "partitions": [{"contains_null": False, "lower_bound": bound}],
        **fields,
    }


def encoded(record):
    stream = io.BytesIO()
    fastavro.schemaless_writer(stream, avro.parse_schema(SCHEMA), record)
    return stream.getvalue()


def decoded(data):
    return manifests.decode_manifest_list(data, "list").manifest_files


def test_lists_that_overlap_are_read_as_fastavro_reads_them():
    chance = random.Random(1)
    usual = [listed(f"{number:03}-m0.avro") for number in range(20)]
    pool = [
        *usual,
        listed("000-m0.avro", sequence_number=7),
        listed("a-longer-name-m10.avro"),
        listed("s3://elsewhere/m0.avro"),
        listed("without-a-suffix"),
        # These bounds look like the start of a record, and like a whole one.
        listed("100-m0.avro", bound=encoded(usual[0])[:40]),
        listed("101-m0.avro", bound=encoded(usual[1])),
    ]
    for _ in range(200):
        data = avro.encode_container(SCHEMA, chance.choices(pool, k=chance.randrange(8)), {})
        assert decoded(data) == list(fastavro.reader(io.BytesIO(data)))


def test_a_list_shares_the_records_of_its_parent():
    old, new = listed("old-m0.avro"), listed("new-m0.avro")
    parent, child = (decoded(avro.encode_container(SCHEMA, records, {})) for records in ([old], [new, old]))
    assert child[1] is parent[0]


@pytest.mark.parametrize("claimed", [1, 3])
def test_a_block_of_known_records_must_still_have_as_many_as_it_claims(claimed):
    records = [listed("one-m0.avro"), listed("two-m0.avro")]
    assert len(decoded(avro.encode_container(SCHEMA, records, {}))) == 2
    block = avro.encode_block(SCHEMA, records)._replace(records=claimed)
    with pytest.raises(EqdvError) as raised:
        decoded(avro.join_blocks(SCHEMA, [block], {}))
    assert raised.value.code == Code.FILE_CORRUPT


def test_a_wrong_record_is_refused_each_time():
    data = avro.encode_container(SCHEMA, [listed("odd-m0.avro", content=5)], {})
    for _ in range(2):
        with pytest.raises(EqdvError, match="a record describes no manifest"):
            decoded(data)
