"""Iceberg's own Flink jobs: the upsert sink, SQL queries and ConvertEqualityDeletes, embedded or on a cluster."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from support.engines import cache
from support.engines.catalog import jdbc_properties
from support.engines.network import private_network
from support.engines.process import EngineProcess, java, peak_memory

PROJECT = "iceberg-flink"
_NOT_IN_FLINK = ["iceberg-", "hadoop-", "commons-logging", "sqlite-", "flink-metrics-dropwizard", "metrics-core"]
LOOPBACK_ONLY = dict.fromkeys(
    ["rest.address", "rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"], "127.0.0.1"
)


@dataclass(frozen=True)
class Upserts:
    """Steps 0 to `count - 1`. Each upserts a pseudo-random key below `keys`, with the step in every
    other column. Columns may be long, int or string."""

    count: int
    keys: int
    key: str = "id"

    def rows(self, schema):
        """The rows that all the steps leave in an empty table of this PyIceberg schema, in key order."""
        last_steps = {self._key_of(step): step for step in range(self.count)}
        casts = {field.name: str if str(field.field_type) == "string" else int for field in schema.fields}
        return [
            {name: cast(key if name == self.key else step) for name, cast in casts.items()}
            for key, step in sorted(last_steps.items())
        ]

    def _key_of(self, step):
        # The same arithmetic as in UpsertSink.java.
        mixed = step * 0x9E3779B97F4A7C15 % 2**64
        return ((mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15 % 2**64 >> 32) % self.keys


@contextlib.contextmanager
def upsert_sink(
    folder,
    catalog,
    table,
    upserts,
    *,
    branch="main",
    per_second=200,
    checkpoint_seconds=1,
    parallelism=2,
    fail_at=None,
    savepoint=None,
):
    """Writes `upserts` in the background, with one commit per checkpoint.

    At step `fail_at`, or as soon after as it has a checkpoint, the job fails once and restores it. To resume
    a `savepoint` on another branch, create that branch at the old one's head first: the sink looks there
    for its last commit.
    """
    folder = Path(folder).resolve()
    config = {
        "execution.checkpointing.interval": f"{round(checkpoint_seconds * 1000)}ms",
        "execution.checkpointing.dir": (folder / "checkpoints").as_uri(),
        # No spare attempts: any failure but the planned one must fail the test.
        "restart-strategy.type": "fixed-delay",
        "restart-strategy.fixed-delay.attempts": 0 if fail_at is None else 1,
        "restart-strategy.fixed-delay.delay": "200ms",
    }
    if savepoint:
        config["execution.state-recovery.path"] = savepoint
    arguments = {
        "branch": branch,
        "key": upserts.key,
        "keys": upserts.keys,
        "count": upserts.count,
        "per-second": per_second,
        "parallelism": parallelism,
        "fail-at": -1 if fail_at is None else fail_at,
    }
    # Short runs on few cores gain nothing from the optimising compiler.
    command = _java("UpsertSink", folder, "1g", ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"])
    command += _arguments(catalog, table, config, arguments)
    with EngineProcess(command, folder / "upsert-sink.log") as process:
        yield UpsertSink(process, folder)


class UpsertSink:
    def __init__(self, process, folder):
        self._process = process
        self._folder = folder
        self._events = {}

    def wait(self, timeout=300):
        """Waits for the last commit. Returns the first step of each attempt, such as [0, 400]."""
        return self._event("finished", timeout)["first_steps"]

    def wait_until(self, condition, timeout=120):
        """Polls `condition`, but fails at once if the job does."""
        return self._process.wait_until(condition, timeout)

    def stop_with_savepoint(self, timeout=120):
        """Stops a job that has committed at least once, and returns the savepoint's path."""
        self._process.send((self._folder / "savepoints").as_uri())
        path = self._event("savepoint", timeout)["path"]
        self.wait(timeout)
        return path

    def _event(self, name, timeout):
        while name not in self._events:
            message = self._process.receive(timeout)
            self._events[message["event"]] = message
        return self._events[name]


@contextlib.contextmanager
def _queries(folder, catalog, mode):
    folder = Path(folder).resolve()
    planner = "org.apache.iceberg.flink.source.enumerator.ContinuousSplitPlannerImpl"
    flags = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Dorg.slf4j.simpleLogger.log.{planner}=info"]
    command = _java("Queries", folder, "1g", flags) + _arguments(catalog, "", {"execution.runtime-mode": mode}, {})
    with private_network() as network, EngineProcess(network.command(*command), folder / "queries.log") as process:
        yield process


@contextlib.contextmanager
def flink_sql(folder, catalog):
    """Gives a function that runs a batch query of one line, and returns its rows with every value as text."""
    with _queries(folder, catalog, "batch") as process:

        def sql(query):
            process.send(query)
            return [tuple(row) for row in process.receive(300)["rows"]]

        yield sql


@contextlib.contextmanager
def flink_stream(folder, catalog, query):
    """Runs a streaming query of one line in the background."""
    with _queries(folder, catalog, "streaming") as process:
        process.send(query)
        yield StreamingQuery(process)


class StreamingQuery:
    def __init__(self, process):
        self._process = process
        self._rows = []

    def wait_for_snapshot(self, snapshot_id):
        """Waits until the query's Iceberg source has planned everything up to this snapshot."""
        self._process.wait_until(lambda: f"already enumerated: {snapshot_id}" in self._process.log.read_text())

    def rows(self, count, timeout=120):
        """The query's first `count` rows, with every value as text."""
        while len(self._rows) < count:
            self._rows.append(tuple(self._process.receive(timeout)["row"]))
        return self._rows[:count]


@dataclass(frozen=True)
class Conversion:
    seconds: float  # wall time; for a converter's first, from the start of its JVM
    cycles: list  # seconds for each snapshot converted; the very first also builds the index
    peak_memory: int  # bytes


@contextlib.contextmanager
def flink_converter(
    folder, catalog, table, key, *, staging_branch="main", target_branch="main", parallelism=2, heap="8g"
):
    """Keeps Iceberg's converter running on a v3 table. `key` lists the equality columns.

    It gets its fastest setup: the index on the heap, no checkpoints, and quickly flushed buffers.
    """
    folder = Path(folder).resolve()
    config = {
        "restart-strategy.type": "none",
        "execution.buffer-timeout.interval": "5ms",
        # A long garbage collection is not a lost task manager.
        "heartbeat.timeout": "30min",
    }
    arguments = {
        "key": ",".join(key),
        "staging-branch": staging_branch,
        "target-branch": target_branch,
        "parallelism": parallelism,
    }
    command = _java("Converter", folder, heap, ["-XX:+UseParallelGC", "-XX:+ExitOnOutOfMemoryError"])
    command += _arguments(catalog, table, config, arguments)
    started = time.perf_counter()
    with EngineProcess(command, folder / "converter.log") as process:
        yield FlinkConverter(process, started)


class FlinkConverter:
    def __init__(self, process, started):
        self._process = process
        self._started = started

    def convert(self, timeout=3600):
        """Converts the whole backlog. Call it again after more commits to time warm cycles."""
        started, self._started = self._started or time.perf_counter(), None
        self._process.send("convert")
        cycles = self._process.receive(timeout)["cycles"]
        return Conversion(time.perf_counter() - started, cycles, peak_memory(self._process.pid))


@contextlib.contextmanager
def cluster_converter(flink, catalog, table, key, staging_branch):
    """Iceberg's converter on a cluster, with checkpoints as often as eqdv's.

    It has no build for Flink 2.0, so this is the one for 2.1.
    """
    (locks := flink.folder / "locks").mkdir()
    (locks / "cycle.log").touch()
    programs = cache.class_path(PROJECT).partition(os.pathsep)[0]
    jars = [jar for pattern in _NOT_IN_FLINK for jar in cache.jars(PROJECT).glob(f"{pattern}*.jar")]
    options = ["-Dexecution.checkpointing.interval=10s", "-Dexecution.checkpointing.timeout=1h"]
    options += [word for jar in jars for word in ("--classpath", jar.as_uri())]
    arguments = {"key": ",".join(key), "staging-branch": staging_branch, "parallelism": 2, "locks": locks}
    arguments = _arguments(catalog, table, {}, arguments)
    with flink.client("run", *options, "--class", "ClusterConverter", programs, *arguments) as client:
        yield ClusterConverter(client, locks / "cycle.log")


@dataclass(frozen=True)
class ClusterConverter:
    client: EngineProcess
    log: Path

    def seconds_of(self, snapshot):
        """The length of the cycle that committed it."""

        def found():
            cycles = (map(int, line.split()) for line in self.log.read_text().splitlines())
            return [(end - start) / 1000 for start, end in cycles if start <= snapshot.java.timestampMillis() <= end]

        return self.client.wait_until(found)[0]


def _java(main, folder, heap, flags):
    folder.mkdir(parents=True, exist_ok=True)
    flags = [*flags, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return java(PROJECT, main, folder=folder, heap=heap, flags=flags)


def _arguments(catalog, table, config, arguments):
    arguments = {
        "table": table,
        **{f"catalog.{name}": value for name, value in jdbc_properties(catalog).items()},
        **{f"flink.{name}": value for name, value in (LOOPBACK_ONLY | config).items()},
        **arguments,
    }
    return [f"{name}={value}" for name, value in arguments.items()]
