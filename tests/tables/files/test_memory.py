"""Batches are sized in decoded bytes, whatever a file's layout, and a file that cannot be decoded so is refused."""

import re

import numpy as np
import pyarrow as pa
import pytest
from pyroaring import BitMap64

from eqdv.tables.actions.compact.policy import CompactionPolicy
from eqdv.tables.actions.compact.run import Compaction, compact_table
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.batches import batch_bytes
from eqdv.tables.files.parquet import ParquetFile
from eqdv.tables.files.rewrite.reader import Input, scan_rows
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.stores.ranged import FetchedRange, open_ranged
from eqdv.tables.spec.entries import Content, ContentFile
from support.compaction import opened as open_table
from support.fleet import with_backlog
from support.foreign import add_file, avro_bytes, field, orc_bytes, parquet_bytes
from support.simulation import Simulation

MIB = 1 << 20
MEMORY = 4 * MIB
BATCH = batch_bytes(MEMORY)


def parquet(values, **options):
    rows = pa.table([values], pa.schema([field("v", values.type, 1)]))
    return parquet_bytes(rows, **{"compression": "zstd", "write_batch_size": 8, "data_page_size": 1 << 16} | options)


def documents(count, size):
    random = np.random.default_rng(1)
    return [random.bytes(50).hex() * (size // 100) for _ in range(count)]


def read_all(table, wanted=None):
    """The batches of a rewrite, and the most that Arrow held at once beside the batches that were kept."""
    opened = open_table(table)
    metadata = opened.load()
    inputs = [Input(entry.file, wanted=wanted) for entry in opened.live(metadata, metadata.head("main")).data.values()]
    batches, held, before = [], [], pa.total_allocated_bytes()

    def visit(rows):
        held.append(pa.total_allocated_bytes() - before)
        batches.append((rows.batch.nbytes, rows.batch.column(0).to_pylist()))

    scan_rows(opened.storage, inputs, RowSchema.of(metadata), visit, MEMORY)
    return max(size for size, _ in batches), [value for _, values in batches for value in values], max(held)


_NUMBERS = pa.list_(field("element", pa.int64(), 2))
SHAPES = {
    "nulls, then documents": lambda: (pa.array([None] * 30_000 + documents(800, 20_000)), {"use_dictionary": False}),
    "a file that is too large to fetch whole": lambda: (
        pa.array([None] * 30_000 + documents(800, 20_000)),
        {"compression": "none"},
    ),
    "documents, until a dictionary is full": lambda: (pa.array([None] * 1024 + documents(800, 20_000)), {}),
    "a dictionary that expands": lambda: (pa.array(["a"] * 3000 + ["b" * 20_000] * 800), {}),
    "pages of version 2": lambda: (pa.array(["a"] * 3000 + ["b" * 20_000] * 800), {"data_page_version": "2.0"}),
    "shared prefixes": lambda: (
        pa.array(["b" * 20_000 + str(n) for n in range(800)]),
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "empty lists, then long ones": lambda: (
        pa.array([[]] * 40_000 + [[7] * 2000] * 500, _NUMBERS),
        {"write_page_index": True, "use_dictionary": False},
    ),
    "long lists without an offset index": lambda: (pa.array([[7] * 2000] * 500, _NUMBERS), {}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_parquet_file_is_decoded_a_batch_of_bytes_at_a_time(warehouse, shape):
    values, options = SHAPES[shape]()
    table = warehouse.create("db.t", {"v": ["long"] if pa.types.is_list(values.type) else "string"})
    add_file(table, parquet(values, **options), "parquet", len(values))
    largest, read, held = read_all(table)
    assert read == values.to_pylist()
    assert largest <= BATCH
    assert held <= MEMORY < values.nbytes


def test_a_remote_file_is_fetched_once_although_its_page_headers_are_read_first():
    values = [None] * 30_000 + documents(400, 20_000)
    data, fetched = parquet(pa.array(values), compression="none"), []

    def fetch(span):
        fetched.append(len(span))
        return FetchedRange(span.start, pa.py_buffer(data[span.start : span.stop]), len(data))

    file = ContentFile("s3://bucket/f", Content.DATA, "parquet", (0, ()), len(values), len(data), 1, 1)
    with open_ranged(fetch, range(len(data) - 65_536, len(data))) as source:
        batches = [array for (array,), _ in ParquetFile(source, file).batches(0, [[0]], 1 << 20, MEMORY)]
    assert pa.chunked_array(batches).to_pylist() == values
    assert max(array.nbytes for array in batches) <= BATCH
    assert max(fetched) <= MEMORY / 2
    assert sum(fetched) <= len(data) + 65_536


def test_only_the_row_groups_with_wanted_rows_are_read(warehouse):
    table = warehouse.create("db.t", {"v": "long"})
    add_file(table, parquet(pa.array(range(50)), row_group_size=10), "parquet", 50)
    assert read_all(table, BitMap64([10, 39]))[1] == [*range(10, 20), *range(30, 40)]


@pytest.mark.parametrize("block_bytes", [16_000, 1 << 30])
@pytest.mark.parametrize("kind", ["string", ["string"]])
def test_an_avro_file_is_decoded_a_batch_of_bytes_at_a_time(warehouse, block_bytes, kind):
    texts = [None] * 2000 + documents(300, 20_000)
    values = texts if kind == "string" else [text and [text] for text in texts]
    stored = "string" if kind == "string" else {"type": "array", "items": "string", "element-id": 2}
    fields = [{"name": "v", "type": ["null", stored], "field-id": 1}]
    table = warehouse.create("db.t", {"v": kind})
    data = avro_bytes(fields, ({"v": value} for value in values), codec="deflate", sync_interval=block_bytes)
    add_file(table, data, "avro", len(values))
    largest, read, held = read_all(table)
    assert read == values
    assert largest <= BATCH
    assert held <= MEMORY


def test_an_orc_stripe_is_divided_into_batches_or_refused(warehouse):
    def table_of(name, values):
        table = warehouse.create(name, {"v": "string"})
        rows = pa.table([values], pa.schema([field("v", pa.string(), 1)]))
        add_file(table, orc_bytes(rows, compression="zstd", stripe_size=1 << 30), "orc", len(values))
        return table

    values = [None] * 2000 + documents(100, 20_000)
    largest, read, _ = read_all(table_of("db.fits", values))
    assert read == values
    assert largest <= BATCH
    with pytest.raises(EqdvError, match=r"a stripe of .* needs 39 MiB") as refused:
        read_all(table_of("db.large", documents(1000, 20_000)))
    assert refused.value.code == Code.MEMORY


def test_a_page_that_cannot_fit_fails_its_group_alone_and_says_what_it_needs(warehouse):
    table = warehouse.create("db.t", {"v": "string"})
    one_page = parquet(pa.array(documents(40, MIB)), use_dictionary=False, data_page_size=1 << 30)
    add_file(table, one_page, "parquet", 40)
    opened, policy = open_table(table), CompactionPolicy(rewrite_all=True)

    refused = compact_table(opened, Compaction(policy=policy, memory_limit=64 * MIB))
    assert (refused.error.code, refused.commits) == (Code.MEMORY, 0)
    assert "db.t" in refused.error.message
    assert "needs 45 MiB of memory at once, and its share of the limit is 32 MiB" in refused.error.message
    assert compact_table(opened, Compaction(policy=policy, memory_limit=96 * MIB)).groups_committed == 1


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_conversion_that_cannot_fit_fails_alone_and_names_its_table_and_size(warehouse, streaming):
    large = warehouse.create("db.large", {"v": "string"})
    keys = documents(40, MIB)
    add_file(large, parquet(pa.array(keys), use_dictionary=False, data_page_size=1 << 30), "parquet", 40)
    add_file(large, parquet(pa.array([keys[0][:100]])), "parquet", 1, equality_ids=[1])
    with_backlog(warehouse, "db.small")

    job = Simulation(warehouse, "db.*", settings={"memory_limit": 64 * MIB}, streaming=streaming)
    reports = {report.table: report for report in job.run_for(1)}
    assert (reports["db.small"].outcome, reports["db.large"].error.code) == ("committed", Code.MEMORY)
    assert re.search(r"/db/large/.* needs 4\d MiB of memory", reports["db.large"].error.message)
