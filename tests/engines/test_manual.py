"""Each engine reads the tag and the mirror with the very example that the manual gives for it."""

import re
from types import SimpleNamespace
from unittest import mock

import polars
import pytest

from support.engines import cache, duck
from support.engines.histories import History
from support.engines.iceberg_flink import flink_sql
from support.product import convert

pytestmark = pytest.mark.engines


def example(engine):
    section = (cache.ROOT / "docs" / "engines.md").read_text().split(f"\n### In {engine}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def queries(engine):
    return [line.removesuffix(";") for line in example(engine).splitlines()]


@pytest.fixture(scope="module", params=[2, 3])
def shop(request, shared_warehouse):
    """The manual's table. The writer has gone on since the publication, so main has other rows than the tag."""
    history = History(shared_warehouse, "shop.orders", request.param)
    history.change()
    convert(shared_warehouse, history.table, tag="clean", mirror="shop.orders_clean")
    published = history.rows
    history.change()
    assert history.rows != published
    catalog = shared_warehouse.pyiceberg()
    yield SimpleNamespace(catalog=catalog, published=published)
    catalog.drop_table("shop.orders_clean")
    catalog.drop_table("shop.orders")


@pytest.fixture(scope="module")
def flink(shared_warehouse, tmp_path_factory):
    with flink_sql(tmp_path_factory.mktemp("flink"), shared_warehouse.pyiceberg()) as sql:
        yield sql


@pytest.mark.parametrize("engine", ["PyIceberg", "Polars"])
def test_python_libraries(shop, engine):
    variables = {}
    with mock.patch("pyiceberg.catalog.load_catalog", return_value=shop.catalog):
        exec(example(engine), variables)
    assert [sorted(polars.DataFrame(variables[name]).rows()) for name in ("tag", "mirror")] == [shop.published] * 2


def test_duckdb(shop, tmp_path):
    orders = shop.catalog.load_table("shop.orders")
    values = {
        "ORDERS_METADATA_LOCATION": orders.metadata_location,
        "MIRROR_METADATA_LOCATION": shop.catalog.load_table("shop.orders_clean").metadata_location,
        "SNAPSHOT_ID": str(orders.snapshot_by_name("clean").snapshot_id),
    }
    filled_in = [re.sub("|".join(values), lambda name: values[name[0]], query) for query in queries("DuckDB")]
    with duck.session(tmp_path) as sql:
        assert [sorted(map(tuple, sql(query))) for query in filled_in] == [shop.published] * 2


def test_spark(shop, sql):
    results = [sorted(tuple(row.values()) for row in sql(query)) for query in queries("Spark")]
    assert results == [shop.published] * 2


def test_flink(shop, flink):
    as_text = sorted(tuple(map(str, row)) for row in shop.published)
    assert [sorted(flink(query)) for query in queries("Flink")] == [as_text] * 2
