"""The change feed as a Beam source."""

import datetime as dt
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from eqdv.pipeline import EqdvError, ReadChanges
from eqdv.pipeline.api.changes import feed_request
from eqdv.tables.common.errors import Code
from eqdv.tables.table import Table, TableRef
from support.changes import open_feed
from support.foreign import edit_metadata

# Beam pickles a DoFn, so the test reaches it through this module.
user = SimpleNamespace()


def test_a_batch_has_the_events_of_the_function(warehouse, orders):
    start = orders.snapshots()[0].id
    expected = open_feed(orders, from_=start).reader.read_all().to_pylist()
    assert len(expected) == 7
    with beam.Pipeline(FnApiRunner()) as pipeline:
        events = pipeline | ReadChanges(orders.name, catalog=warehouse.pyiceberg(), from_=start)
        assert_that(events, equal_to(expected))


def test_large_commits_are_shared_out_and_give_each_event_once(warehouse):
    table = warehouse.create("db.t", {"id": "long", "v": "string"}, partition_by=["id"], version=3)
    start = table.append([(0, "old")]).id
    table.append([(key, "old") for key in range(1, 4)])
    table.upsert(["id"], [(key, "new") for key in range(3)])
    table.upsert(["id"], [(key, "newer") for key in range(3)])

    def overstate(metadata):
        for snapshot in metadata["snapshots"]:
            snapshot["summary"] |= {"added-files-size": str(2**30), "total-files-size": str(2**30)}
        metadata["snapshots"][-1]["summary"]["operation"] = "append"  # It is not one, so only one share reads it.

    edit_metadata(table, overstate)
    opened = TableRef(table.name, warehouse.name, warehouse.properties).open()
    metadata = opened.load()
    for from_, busy_tasks in ((start, 5), (None, 2)):
        whole, _ = feed_request(from_, *[None] * 7).plan(opened, metadata)
        batches = [task.open(opened, metadata).batches(task.commits) for task in whole.split()]
        events = [[event for batch in some for event in batch.to_pylist()] for some in batches]
        assert sum(map(bool, events)) >= busy_tasks
        expected = open_feed(table, from_=from_).reader.read_all().to_pylist()
        assert sorted((event for some in events for event in some), key=repr) == sorted(expected, key=repr)


def test_values_that_python_cannot_hold_have_their_json_form(warehouse):
    table = warehouse.create("db.t", {"until": "timestamp", "exact": "timestamp_ns"}, version=3)
    table.append([(dt.datetime(2024, 3, 1), 1), (253402300800 * 10**6, 1000), (None, None)])
    expected = [
        (dt.datetime(2024, 3, 1), "1970-01-01T00:00:00.000000001"),
        ("10000-01-01T00:00:00", "1970-01-01T00:00:00.000001"),
        (None, None),
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        events = pipeline | ReadChanges(table.name, catalog=warehouse.pyiceberg())
        assert_that(events | beam.Map(lambda event: (event["until"], event["exact"])), equal_to(expected))


def test_a_stream_refuses_checkpoints_that_would_hold_its_events_back():
    flags = ["--runner=FlinkRunner", "--checkpointing_interval=1000"]
    with pytest.raises(EqdvError, match="--finish_bundle_before_checkpointing"):
        _ = beam.Pipeline(options=PipelineOptions(flags)) | ReadChanges("db.t", streaming=True)


def test_a_stream_outlasts_an_outage_of_the_catalog(warehouse, table, monkeypatch):
    load, outages = Table.load, []

    def load_unless_down(opened):
        if outages:
            raise outages.pop()
        return load(opened)

    def on_event(event):
        if event["id"] == 2:
            raise RuntimeError("The second commit has arrived.")
        table.delete(["id"], [2])
        outages.append(EqdvError(Code.CATALOG, "The catalog is down."))

    start = table.snapshot().id
    table.delete(["id"], [1])
    monkeypatch.setattr(Table, "load", load_unless_down)
    monkeypatch.setattr(user, "on_event", on_event, raising=False)
    pipeline = beam.Pipeline(FnApiRunner())
    source = ReadChanges(table.name, catalog=warehouse.pyiceberg(), from_=start, streaming=True, poll_interval=0)
    _ = pipeline | source | beam.ParDo(OnEvent())
    with pytest.raises(Exception, match="second commit has arrived"):
        pipeline.run()
    assert not outages


def test_a_stream_resumes_from_each_checkpoint_and_fails_after_a_rollback(warehouse, monkeypatch):
    table, seen = warehouse.create("db.t", {"id": "long", "v": "string"}, version=3), []
    first = table.append([(1, "0")]).id

    def on_event(event):
        seen.append((event["_change_type"], event["v"]))
        if event["_change_type"] != "UPDATE_BEFORE" and int(event["v"]) < 2:
            table.upsert(["id"], [(1, str(int(event["v"]) + 1))])
        elif event["v"] == "2":
            table.rollback(first)

    monkeypatch.setattr(user, "on_event", on_event, raising=False)
    pipeline = beam.Pipeline(FnApiRunner())
    source = ReadChanges(table.name, catalog=warehouse.pyiceberg(), streaming=True, poll_interval=0)
    _ = pipeline | source | beam.ParDo(OnEvent())
    with pytest.raises(Exception, match="rolled back"):
        pipeline.run()
    updates = [("UPDATE_BEFORE", "0"), ("UPDATE_AFTER", "1"), ("UPDATE_BEFORE", "1"), ("UPDATE_AFTER", "2")]
    assert seen == [("INSERT", "0"), *updates]


class OnEvent(beam.DoFn):
    def process(self, event):
        user.on_event(event)
