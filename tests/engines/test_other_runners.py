"""The manual's commands on Prism and on Spark's runner."""

import sys

import pytest

from support.engines.beam_runners import Prism, prism
from support.engines.beam_spark import beam_spark
from support.engines.feed import FeedReader, expected_events
from support.engines.network import private_network
from support.engines.streams import Stream, Writer, convert_on

pytestmark = pytest.mark.engines

USERS_PIPELINE = """
import json, logging, pathlib, time
import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.transforms.periodicsequence import PeriodicImpulse
from eqdv.pipeline import ConvertEqualityDeletes

def sink(folder):
    "Has a result at once, and is done only when the test has committed in its place."
    yield "result"
    pathlib.Path(folder, "writing").touch()
    while not pathlib.Path(folder, "committed").exists():
        time.sleep(0.05)

logging.basicConfig(level=logging.INFO, force=True)
with beam.Pipeline(options=PipelineOptions()) as pipeline:
    reports = {}
    reports | beam.Map(lambda report: print(json.dumps(report.to_json()), flush=True))
"""


def users_pipeline(runner, reports):
    """On Beam's default runner, which is told where Prism is, and so downloads nothing."""
    return runner.start(sys.executable, "-c", USERS_PIPELINE.format(reports), f"--prism_location={prism()}")


@pytest.fixture
def writer(warehouse):
    return Writer(warehouse)


@pytest.fixture
def on_prism(tmp_path, warehouse):
    with private_network() as network:
        runner = Prism(tmp_path / "prism", network)
        runner.use(warehouse)
        yield runner


def test_a_batch_run_on_prism(on_prism, writer):
    convert_on(on_prism, writer)


def test_a_stream_on_prism_plans_each_cycle_once(on_prism, writer):
    with on_prism.launch("stream", "db.t", "--poll-interval=50ms", "--shards=4") as launcher:
        job = Stream(launcher, writer, upserts=50)
        assert [job.cycle()["data_files_read"] for _ in range(3)] == [9, 1, 1]
        assert launcher.stop() == 0
    assert [report["outcome"] for report in launcher.reports] == ["committed"] * 3
    writer.check_rows()


def test_a_users_stream_on_beams_direct_runner_is_one_on_prism(on_prism, writer):
    polling = 'pipeline | ConvertEqualityDeletes("db.t", streaming=True, poll_interval=0.05)'
    with users_pipeline(on_prism, polling) as launcher:
        job = Stream(launcher, writer, upserts=50)
        assert [job.cycle()["data_files_read"] for _ in range(2)] == [9, 1]
        assert "Running pipeline with PrismRunner" in launcher.log.read_text()
    assert [report["outcome"] for report in launcher.reports] == ["committed"] * 2
    writer.check_rows()


def test_a_users_batch_on_prism_converts_after_its_sink(on_prism, writer, tmp_path):
    after_sink = f'pipeline | beam.Create(["{tmp_path}"]) | beam.FlatMap(sink) | ConvertEqualityDeletes("db.t")'
    with users_pipeline(on_prism, after_sink) as launcher:
        launcher.wait_until((tmp_path / "writing").exists)
        writer.upsert(50)
        (tmp_path / "committed").touch()
        assert launcher.exit_status(120) == 0
        assert "Running pipeline with PrismRunner" in launcher.log.read_text()
        assert "alling back" not in launcher.log.read_text()
    assert [(report["rows_deleted"], report["data_files_resolved_late"]) for report in launcher.reports] == [(50, 0)]
    writer.check_rows()


def test_a_users_stream_on_prism_converts_for_each_window_with_one_index(on_prism, writer):
    windows = "PeriodicImpulse(fire_interval=0.5) | beam.WindowInto(beam.window.FixedWindows(3))"
    with users_pipeline(on_prism, f'pipeline | {windows} | ConvertEqualityDeletes("db.t")') as launcher:
        assert launcher.report()["outcome"] == "nothing-to-do"
        job = Stream(launcher, writer, upserts=50)
        assert [job.cycle()["data_files_read"] for _ in range(2)] == [9, 1]
    writer.check_rows()


def test_a_batch_of_changes_on_beams_default_runner(on_prism, writer, tmp_path):
    start = writer.table.snapshot().id
    writer.upsert(50)
    writer.upsert(50)
    reader = FeedReader(tmp_path / "events", from_=start)
    with on_prism.start(sys.executable, "-c", reader.program, f"--prism_location={prism()}") as launcher:
        assert launcher.exit_status(120) == 0, launcher.log.read_text()
    assert reader.events() == expected_events(writer.table, from_=start)
    assert reader.events().total() == 200
    assert "Running pipeline with PrismRunner" in launcher.log.read_text()
    assert "alling back" not in launcher.log.read_text()


def test_a_stream_of_changes_on_beams_default_runner(on_prism, writer, tmp_path):
    table, reader = writer.table, FeedReader(tmp_path / "events", streaming=True, poll_interval=0.05)
    start, first_rows = table.snapshot().id, expected_events(table)
    with on_prism.start(sys.executable, "-c", reader.program, f"--prism_location={prism()}") as launcher:
        for upserts in range(4):
            launcher.wait_until(lambda count=8000 + 100 * upserts: reader.events().total() >= count)
            writer.upsert(50)
        launcher.wait_until(lambda: reader.events().total() >= 8400)
        assert reader.events() == first_rows + expected_events(table, from_=start)
        table.rollback(start)
        assert launcher.exit_status(120) == 1
    assert "was rolled back" in launcher.log.read_text()
    assert "Running pipeline with PrismRunner" in launcher.log.read_text()
    assert "alling back" not in launcher.log.read_text()


def test_spark_runs_a_batch_and_refuses_a_stream(tmp_path, warehouse, writer):
    with beam_spark(tmp_path / "spark") as spark:
        spark.use(warehouse)
        with spark.launch("stream", "db.t") as launcher:
            assert "cannot stream on SparkRunner" in launcher.report()["error"]["message"]
            assert launcher.exit_status(60) == 2
        convert_on(spark, writer)
