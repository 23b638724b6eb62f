"""PyIceberg, DuckDB and Polars, before and after a conversion."""

import polars
import pytest

from support.compaction import compact_and_compare, small_files
from support.engines import duck
from support.engines.histories import HISTORIES, converted, unconverted
from support.oracle import SqliteWarehouse

pytestmark = pytest.mark.engines

READERS = {
    "pyiceberg": lambda table: [tuple(row.values()) for row in table.pyiceberg().scan().to_arrow().to_pylist()],
    "duckdb": lambda table: duck.read(table.metadata_location),
    "polars": lambda table: polars.scan_iceberg(table.pyiceberg()).collect().rows(),
    # Left to itself, Polars may hand a table to PyIceberg.
    "polars-native": lambda table: polars.scan_iceberg(table.pyiceberg(), reader_override="native").collect().rows(),
}


@pytest.fixture(scope="module", params=HISTORIES)
def after(request, tmp_path_factory):
    with SqliteWarehouse(tmp_path_factory.mktemp("after")) as warehouse:
        yield converted(warehouse, request.param)


@pytest.fixture(scope="module", params=[2, 3])
def before(request, tmp_path_factory):
    with SqliteWarehouse(tmp_path_factory.mktemp("before")) as warehouse:
        yield unconverted(warehouse, request.param)


@pytest.mark.parametrize("reader", READERS)
def test_a_converted_table_is_read_right(after, reader):
    assert sorted(READERS[reader](after.table)) == after.rows


@pytest.mark.parametrize("version", [2, 3])
def test_a_compacted_table_is_read_right(warehouse, version):
    table = small_files(warehouse, version=version)
    compact_and_compare(table, meanwhile=lambda: table.delete_positions({table.data_files()[1]: [2]}))
    assert {name: sorted(read(table)) for name, read in READERS.items()} == dict.fromkeys(READERS, table.rows())


def test_duckdb_applies_equality_deletes(before):
    assert sorted(READERS["duckdb"](before.table)) == before.rows


@pytest.mark.parametrize("reader", ["pyiceberg", "polars"])
def test_equality_deletes_are_refused(before, reader):
    with pytest.raises(Exception, match="equality deletes"):
        READERS[reader](before.table)
