"""The manual's command on an unmodified Flink with two task managers. `scripts/flink` runs these."""

import os
import sys

import numpy as np
import pyarrow as pa
import pytest

from support.engines.beam_flink import MASTER, beam_flink
from support.engines.beam_runners import manual_options
from support.engines.feed import FeedReader, expected_events
from support.engines.sorting import sort_on
from support.engines.streams import Stream, Writer, convert_on, outlive_mishaps
from support.fleet import hanging
from support.foreign import add_file, edit_metadata, numbered, parquet_bytes
from support.oracle import iceberg

pytestmark = pytest.mark.engines

CYCLES = int(os.environ.get("EQDV_FLINK_CYCLES", "4"))

# A user's stream with a cycle for each window. A shard that has an index is never shown a newer generation, except by
# the side input: in place of such a message it gets an outdated CLEAR_INDEX, which by itself changes nothing.
ONLY_THE_BROADCAST_CLEARS = """
import json
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.periodicsequence import PeriodicImpulse
from eqdv.pipeline import ConvertEqualityDeletes
from eqdv.transforms import cycles
from eqdv.transforms.index import IndexKeys
from eqdv.transforms.protocol.messages import Generation, IndexCommand, Message, ToShard

State = beam.DoFn.StateParam

class Probe(IndexKeys):
    def process(self, element, broadcasts, inbox=State(IndexKeys.INBOX), messages=State(IndexKeys.MESSAGES),
                directory=State(IndexKeys.DIRECTORY), log=State(IndexKeys.LOG)):
        key, content, states = element[0], element[1].content, (inbox, messages, directory, log)
        if not (list(directory.read()) and isinstance(content, Message | IndexCommand)):
            yield from IndexKeys.process(self, element, broadcasts, *states)
        elif isinstance(content, Message) and content.cycle.generation.number <= inbox.read().generation:
            yield from IndexKeys.process(self, element, broadcasts, *states)
        else:
            outdated = ToShard(IndexCommand.clear_before_reindex(None, Generation(key[0], 0)))
            assert list(log.read()) and not list(IndexKeys.process(self, (key, outdated), broadcasts, *states))
            if not list(directory.read()) and not list(log.read()):
                open("{evicted}", "w").close()

cycles.IndexKeys = Probe
with beam.Pipeline(options=PipelineOptions(streaming=True)) as pipeline:
    windows = pipeline | PeriodicImpulse(fire_interval=1) | beam.WindowInto(beam.window.FixedWindows(4))
    windows | ConvertEqualityDeletes("db.t", shards=1)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with beam_flink(tmp_path_factory.mktemp("flink")) as flink:
        yield flink


@pytest.fixture
def flink(cluster, warehouse):
    cluster.use(warehouse)
    yield cluster
    cluster.cancel_jobs()


def test_a_stream_outlives_killed_task_managers_and_a_rescale(flink, warehouse):
    writer = Writer(warehouse)
    # The first eight files are large enough to stay.
    writer.table.set_properties({"eqdv.target-file-size": "12KB", "eqdv.min-file-size": "4KB"})
    figures = outlive_mishaps(
        flink, writer, "--shards=4", upserts=50, cycles=CYCLES, beam=["--checkpointing_interval=2000"]
    )
    print(figures)
    assert figures["largest_checkpoint_bytes"] < 1_000_000
    assert figures["restarts_told"] > 0


def test_one_job_keeps_tables_that_come_go_and_are_rolled_back(flink, warehouse, tmp_path):
    """Without checkpoints, CLEAR_INDEX is a side input."""
    beam = [MASTER, f"--temp_location={tmp_path / 'events'}", "--checkpointing_interval=-1"]
    with flink.launch("stream", "db.*", "--poll-interval=200ms", "--shards=2", beam=beam) as launcher:
        kept, gone = (Stream(launcher, Writer(warehouse, name), upserts=50) for name in ("db.kept", "db.gone"))
        assert [job.cycle()["data_files_read"] for job in (kept, gone)] == [9, 9]
        warehouse.java.dropTable(iceberg("catalog.TableIdentifier").parse("db.gone"), False)
        new = Stream(launcher, Writer(warehouse, "db.new"), upserts=50)
        assert new.cycle()["data_files_read"] == 9

        kept.table.rollback(kept.table.snapshot().parent)
        launcher.wait_until(lambda: not kept.table.equality_deletes())
        # The new generation finds the segments of the old one, which left out no row that is now live.
        assert kept.report()["data_files_read"] == 0
        assert [job.cycle()["data_files_read"] for job in (kept, new)] == [1, 1]
        assert (flink.restarts(), launcher.stop(), flink.job()["state"]) == (0, 0, "CANCELED")
    assert {report["outcome"] for report in launcher.reports} == {"committed"}
    assert "Stopped with 2 tables" in launcher.log.read_text()
    assert not list((tmp_path / "events").rglob("*.json.z"))
    for job in (kept, new):
        job.writer.check_rows()


def test_a_large_cycle_that_hangs_holds_no_other_table_up(flink, warehouse, tmp_path):
    small, large, rows = Writer(warehouse, "db.small"), warehouse.create("db.large", {"id": "long"}), 9_000_000
    file = add_file(large, parquet_bytes(numbered(id=pa.array(np.arange(rows)))), "parquet", rows)
    beam = [MASTER, f"--temp_location={tmp_path / 'events'}"]
    with flink.launch("stream", "db.*", "--poll-interval=200ms", "--shards=2", beam=beam) as launcher:
        job = Stream(launcher, small, upserts=50)
        job.cycle()
        with hanging(file) as release:
            large.delete(["id"], [7])
            assert [job.cycle()["data_files_read"] for _ in range(8)] == [1] * 8
        assert release(), "Nothing was waiting for the file."
        for key in (7, 8, 9):
            launcher.wait_until(lambda: not large.equality_deletes())
            report = launcher.report_of(large.snapshot().id)
            assert report["rows_deleted"] == 1
            large.delete(["id"], [key + 1])
        assert report["data_files_read"] == 0
        assert (flink.restarts(), launcher.stop()) == (0, 0)
    small.check_rows()


def test_a_broadcast_clear_evicts_a_shards_state(flink, warehouse, tmp_path):
    writer, evicted = Writer(warehouse), tmp_path / "evicted"
    writer.upsert(50)
    options = [*manual_options(flink.heading), "--checkpointing_interval=-1", "--max_bundle_time_mills=20"]
    with flink.start(sys.executable, "-c", ONLY_THE_BROADCAST_CLEARS.format(evicted=evicted), *options) as launcher:
        launcher.wait_until(lambda: not writer.table.equality_deletes(), timeout=300)
        assert not evicted.exists()
        # A delete by other columns needs another index, and so begins a generation.
        # The first may yet be converted without the index, by the retry of a window that overlapped another.
        for _ in range(3):
            writer.table.delete(["v"], ["matches no row"])
            launcher.wait_until(lambda: not writer.table.equality_deletes())
        assert evicted.exists()
        assert flink.restarts() == 0, flink.failures()
    writer.check_rows()


def test_a_batch_run_commits_and_its_report_reaches_the_launcher(flink, warehouse):
    convert_on(flink, Writer(warehouse))
    assert flink.job()["state"] == "FINISHED"


def test_a_stream_of_changes_resumes_from_a_checkpoint_and_from_a_savepoint(flink, warehouse, tmp_path):
    """A job that had lost its position would start again with the table's rows, as inserts."""
    writer = Writer(warehouse, rows=80)
    table, first_rows = writer.table, expected_events(writer.table)
    options = [*manual_options(flink.heading), "--streaming", "--checkpointing_interval=1000"]
    options += ["--finish_bundle_before_checkpointing"]

    def upsert():
        start = table.snapshot().id
        writer.upsert(5)
        return expected_events(table, from_=start)

    def receive(events):
        launcher.wait_until(lambda: reader.events().keys() >= events.keys(), timeout=300)
        return events

    reader = FeedReader(tmp_path / "first", streaming=True, poll_interval=0.2)
    with flink.start(sys.executable, "-c", reader.program, *options) as launcher:
        checkpointed = receive(first_rows) + receive(upsert()) + receive(upsert())
        assert reader.workers() == 2
        flink.await_checkpoint()
        in_flight = upsert()
        # The source runs on one of the two, and Flink restarts the whole job for either.
        flink.kill_task_manager()
        missed = upsert() + upsert()
        launcher.wait_until(flink.restarts)
        later = receive(in_flight + missed) + receive(upsert())
        savepoint = flink.stop_with_savepoint()
    events = reader.events()
    assert events.keys() == (checkpointed + later).keys()
    assert {events[event] for event in checkpointed} == {1}

    missed, reader = upsert() + upsert(), FeedReader(tmp_path / "second", streaming=True, poll_interval=0.2)
    with flink.start(sys.executable, "-c", reader.program, *options, f"--savepoint_path={savepoint}") as launcher:
        assert receive(missed) + receive(upsert()) == reader.events()
        assert (flink.restored_from(), flink.restarts()) == (savepoint, 0)


def test_a_batch_of_changes_is_spread_over_the_workers(flink, warehouse, tmp_path):
    writer = Writer(warehouse, rows=80)
    for _ in range(4):
        writer.upsert(5)

    def overstate(metadata):
        """Each commit is then a task, and so is each of the first one's eight files."""
        for snapshot in metadata["snapshots"]:
            snapshot["summary"] |= {"added-files-size": str(2**30), "total-files-size": str(2**30)}

    edit_metadata(writer.table, overstate)
    reader = FeedReader(tmp_path / "events", from_="2001-01-01")
    with flink.start(sys.executable, "-c", reader.program, *manual_options(flink.heading)) as launcher:
        assert launcher.exit_status(300) == 0, launcher.log.read_text()
    assert reader.events() == expected_events(writer.table, from_="2001-01-01")
    assert (reader.events().total(), reader.workers()) == (120, 2)


def test_a_sorted_compaction_runs_on_the_workers(flink, warehouse):
    sort_on(flink, warehouse)
    assert flink.job()["state"] == "FINISHED"
