"""Spark and Flink stream the changelog, while Flink's sink upserts and eqdv converts, compacts and expires."""

import re
from collections import Counter
from pathlib import Path

import pytest

from support.changelog import SCHEMA, log_once, operations, record, replayed
from support.clocks import days_later
from support.engines.iceberg_flink import Upserts, flink_stream, upsert_sink
from support.engines.process import wait_until
from support.fleet import running

pytestmark = pytest.mark.engines
UPSERTS = Upserts(count=1500, keys=300)
LOG = "shop.orders_log"
(FLINK_QUERY,) = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/changes.md").read_text(), re.DOTALL)
PROPERTIES = {
    "eqdv.expire-after-snapshots": 5,
    "history.expire.max-snapshot-age-ms": 2000,
    "commit.retry.num-retries": 30,
}


def test_streaming_readers_rebuild_the_source_and_outlive_the_logs_retention(shared_warehouse, spark_session, tmp_path):
    """The log and Spark's reader have their default settings, and Flink runs the manual's query."""
    warehouse, catalog = shared_warehouse, shared_warehouse.pyiceberg()
    table = warehouse.create("shop.orders", SCHEMA, properties=PROPERTIES)
    table.append([(key, "first") for key in range(UPSERTS.keys // 2, UPSERTS.keys + 10)])
    assert log_once(table, LOG).error is None
    log = warehouse.load(LOG)
    first_rows = table.rows(record(log)["start-snapshot-id"])

    with (
        flink_stream(tmp_path / "reader", catalog, FLINK_QUERY.replace("\n", " ")) as flink,
        spark_session.stream(log.name, {}) as read_with_spark,
    ):

        def check_readers():
            flink.wait_for_snapshot(log.snapshot().id)
            events = read_with_spark()
            assert replayed(first_rows, events) == Counter(table.rows())
            as_text = Counter(tuple(map(str, event[:-1])) for event in events)
            assert Counter(event[:-1] for event in flink.rows(len(events))) == as_text

        flags = ["--changelog", log.name, "--compact", "--expire", "--poll-interval", "500ms"]
        with running(warehouse, "stream", table.name, *flags) as stream:
            with upsert_sink(tmp_path / "sink", catalog, table.name, UPSERTS, per_second=50) as sink:
                sink.wait()
            wait_until(lambda: record(log)["logged-snapshot-id"] == table.snapshot().id)
            stream.process.terminate()
            assert stream.wait() == 0
        assert [report for report in stream.reports if "error" in report] == []
        for work in ("equality_delete_files_removed", "data_files_compacted", "snapshots_expired"):
            assert any(report.get(work) for report in stream.reports), work
        assert "compact" in operations(log)
        check_readers()

        # The source is quiet for so long that every row, and every snapshot that has brought one, leaves the log.
        for days in (6, 9, 15):
            assert log_once(table, LOG, clock=days_later(days)).error is None
            check_readers()
        assert (log.rows(), operations(log)) == ([], ["append"])
        table.delete(["id"], [UPSERTS.keys])
        assert log_once(table, LOG, clock=days_later(15)).events_logged == 1
        check_readers()
