"""After a compaction, a filter finds every row that it found before and no wrong one, in Spark and DuckDB.

EQDV_SEEDS chooses the tables, as for the readers in `tests/tables/files/rewrite/test_filters.py`.
"""

import math
from uuid import UUID

import numpy as np
import pytest

from support.compaction import compact, rewrite_all
from support.engines import duck, spark
from support.filters.compare import check_seed
from support.filters.predicates import Filter
from support.filters.readers import DuckDB, Spark
from support.filters.tables import Leaf
from support.foreign import add_file, numbered, parquet_bytes
from support.oracle import SqliteWarehouse
from support.seeds import chosen_seeds

pytestmark = pytest.mark.engines

SPARKS = {"Spark with Iceberg 1.12": spark.PROJECT, "Spark with Iceberg 1.9": spark.OLD_PROJECT}
# For tables this small, generating code costs more than it saves.
SPARK_CONFIG = {"spark.sql.codegen.wholeStage": "false", "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}


@pytest.fixture(scope="module", params=["DuckDB", *SPARKS])
def engine(request, tmp_path_factory):
    """A reader, and the warehouse that it reads."""
    folder = tmp_path_factory.mktemp("filters")
    with SqliteWarehouse(folder) as warehouse:
        if request.param == "DuckDB":
            with duck.session(folder) as sql:
                yield DuckDB(sql), warehouse
        else:
            options = {"cores": 1, "memory": "1g", "config": SPARK_CONFIG, "project": SPARKS[request.param]}
            with spark.spark(folder / "spark", warehouse.pyiceberg(), **options) as session:
                yield Spark(request.param, session), warehouse


@pytest.mark.parametrize("seed", chosen_seeds(usually="0:2"))
def test_no_reader_loses_or_gains_a_row(engine, seed):
    reader, warehouse = engine
    counts = check_seed(warehouse, seed, [reader], filters=12)
    # Each engine refuses some of the tables with odd names or variants.
    assert counts[reader.name, "filters"] or seed % 3 == 2 or seed % 8 == 7


def test_repeated_uuids_nans_and_negative_zeros_are_found(engine):
    reader, warehouse = engine
    properties = {"write.parquet.bloom-filter-enabled.column.z": True, "write.parquet.page-version": "v2"}
    table = warehouse.create("db.odd", {"id": "int", "u": "uuid", "f": "double", "z": "double", "b": "boolean"})
    high, low = UUID("a" * 32), UUID("1" * 32)
    table.append([(i, high, 0.5 if i else math.nan, -0.0, i < 2) for i in range(8)], format="avro")
    table.set_properties(properties)
    rewrite_all(table)

    def found(name, type_name, operator, literal=None):
        return sorted(reader.ids(reader.open(table), Filter(Leaf((name,), type_name), operator, literal)))

    everything = list(range(8))
    assert found("u", "uuid", "=", high) == found("u", "uuid", ">", low) == everything
    assert found("f", "double", "nan") == found("f", "double", "!=", 0.5) == found("f", "double", ">", 1.0) == [0]
    assert found("z", "double", "=", 0.0) == found("z", "double", ">=", 0.0) == everything
    assert found("b", "boolean", "=", True) == [0, 1]


def test_unprintable_bytes_are_found_although_the_table_asks_for_bloom_filters(engine):
    reader, warehouse = engine
    types, value = {"b": "binary", "f": "fixed[3]"}, b"\x80\x00\x00"
    table = warehouse.create("db.bytes", {"id": "int", **types})
    table.append([(i, value, value) for i in range(8)])
    table.set_properties({f"write.parquet.bloom-filter-enabled.column.{name}": True for name in types})
    rewrite_all(table)
    for name, type_name in types.items():
        assert sorted(reader.ids(reader.open(table), Filter(Leaf((name,), type_name), "=", value))) == list(range(8))


@pytest.mark.parametrize("sort_by", ["none", "v DESC"])
def test_row_ids_are_read_from_their_deltas(engine, sort_by):
    """There are several pages, with gaps where rows were deleted. After a sort, the ids also jump back."""
    reader, warehouse = engine
    table = warehouse.create(f"db.ids_{sort_by[0]}", {"id": "long", "v": "long"}, version=3)
    ids = np.arange(45_000)
    add_file(table, parquet_bytes(numbered(id=ids, v=ids * 7919 % 1009)), "parquet", len(ids))
    table.delete_positions({table.data_files()[0]: range(100, 30_000, 7)})
    assert compact(table, rewrite_all=True, sort_by=sort_by).outcome == "committed"
    live = sorted(set(ids.tolist()) - set(range(100, 30_000, 7)))
    assert sorted(reader.select(f"SELECT id FROM {reader.open(table)}")) == live
    if reader.name == "Spark with Iceberg 1.9":
        # Its vectorized reader never decodes the column, and gives each row the first id of its file.
        assert len(reader.select(f"SELECT DISTINCT _row_id FROM {reader.open(table)}")) == 1
        table.set_properties({"read.parquet.vectorization.enabled": False})
    assert sorted(reader.select(f"SELECT id FROM {reader.open(table)} WHERE _row_id - id = 0")) == live
