"""The changelog on each kind of catalog."""

import time

import pytest

from support.changelog import check_rebuilds, log_once, operations, started
from support.clocks import days_later
from support.jvm import iceberg
from support.product import convert, eqdv
from support.races import before_swap
from support.services.warehouses import only


def start(warehouse, version=2):
    log_name = f"{warehouse.namespace}.t_log"
    return *started(warehouse, f"{warehouse.namespace}.t", log_name, version), log_name


def listed_columns(warehouse, name):
    catalog, (database, table) = warehouse.pyiceberg(), name.split(".")
    if warehouse.properties["type"] == "glue":
        entry = catalog.glue.get_table(DatabaseName=database, Name=table)["Table"]
        return [column["Name"] for column in entry["StorageDescriptor"]["Columns"]]
    with catalog._client as client:
        return [column.name for column in client.get_table(database, table).sd.cols]


@only("rest", "postgres", "glue", "hive")
def test_a_changelog_s_life(service_warehouse):
    warehouse = service_warehouse
    table, first_rows, name = start(warehouse, version=3)
    table.set_properties({"eqdv.changelog": "{namespace}.{table}_log"})
    for value in "bc":
        table.upsert(["id"], [(1, value)])
    assert eqdv(warehouse, "expire", table.name, "--older-than", "0s").status == 0
    assert convert(warehouse, table).events_logged == 4

    table.delete(["id"], [2])
    with before_swap(lambda: log_once(table, name)) as others:
        report = log_once(table, name)
    assert (report.error, report.events_logged, others[0].events_logged) == (None, 0, 1)
    check_rebuilds(table, first_rows, name)

    table.rename_column("v", "w")
    # A default value takes the log to format version 3.
    text, default = iceberg("types.Types").StringType.get(), iceberg("expressions.Literal").of("new")
    table.java.updateSchema().addRequiredColumn("state", text, default).commit()
    for value in "def":
        table.upsert(["id"], [(1, value, "old")])
        assert log_once(table, name).error is None
    log = check_rebuilds(table, [(*row, "new") for row in first_rows], name)
    assert (log.metadata()["format-version"], operations(log)[-1]) == (3, "compact")
    if warehouse.properties["type"] in ("glue", "hive"):
        assert listed_columns(warehouse, name)[:3] == ["id", "w", "state"]
    assert eqdv(warehouse, "status", f"{warehouse.namespace}.*").status == 0


# A REST server dates its metadata by its own clock, which a test cannot move.
@only("postgres", "glue", "hive")
def test_old_rows_and_their_files_go(service_warehouse):
    table, _, name = start(service_warehouse)
    table.delete(["id"], [1])
    for days in (0, 9, 15):
        clock = days_later(days)
        time.sleep(1)  # S3 dates files in whole seconds, and the next one must not seem older than the jump.
        assert log_once(table, name, clock).error is None
    log = service_warehouse.load(name)
    assert (log.rows(), [path for path in service_warehouse.table_files(log) if path.endswith(".parquet")]) == ([], [])


@only("rest")
def test_a_rest_server_takes_the_removal_of_old_rows(service_warehouse):
    table, _, name = start(service_warehouse)
    table.delete(["id"], [1])
    assert log_once(table, name, days_later(-9)).events_logged == 1
    assert log_once(table, name).error is None
    log = service_warehouse.load(name)
    assert (log.rows(), "retention" in operations(log)) == ([], True)


@only("rest")
@pytest.mark.parametrize("fault", ["drop_request", "drop_reply", "late"])
def test_an_append_that_gets_no_reply_is_logged_once(service_warehouse, catalog_proxy, fault):
    table, first_rows, name = start(service_warehouse)
    table.upsert(["id"], [(1, "b")])
    delayed = []
    if fault == "late":
        catalog_proxy.intercept(delayed.append)
    else:
        getattr(catalog_proxy, fault)()
    log_once(table, name)
    table.delete(["id"], [2])
    assert log_once(table, name).error is None
    assert [catalog_proxy.forward(request).status for request in delayed] == [409] * (fault == "late")
    assert log_once(table, name).error is None
    assert len(check_rebuilds(table, first_rows, name).rows()) == 3
