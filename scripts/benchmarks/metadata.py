"""Tables whose metadata is large: many snapshots, or many files of many columns. Times are CPU, without start-up."""

import json
import os
import random
import re
import shutil
import struct
import time
import uuid
from collections import Counter
from functools import cached_property
from itertools import cycle
from statistics import median

import jpype
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.cpu import process_tree_cpu
from benchmarks.processes import resident_mib
from eqdv import pipeline
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction
from eqdv.tables.table import TableRef
from support.oracle import SqliteWarehouse, iceberg, local_path
from support.product import start_eqdv

_ID = pa.schema([pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})])
# Some file systems allow no more hard links to one file.
_LINKS_PER_FILE = 30_000
_FOUR_DAYS_MS = 4 * 86_400_000
_SINK_SUMMARY = {
    "flink.job-id": "7f3c" * 8,
    "flink.operator-id": "90be" * 8,
    "flink.max-committed-checkpoint-id": "%(checkpoint)d",
}


class MetadataTable:
    """A table whose files hold only the key column, and whose manifests state metrics for every column."""

    def __init__(self, warehouse, name, columns, properties=None):
        schema = {"id": "long"} | {f"c{i}": "string" if i % 3 == 0 else "long" for i in range(1, columns)}
        self.table = warehouse.create(name, schema, version=3, properties=properties)
        self.options = {"catalog": warehouse.name, "catalog_properties": warehouse.properties}
        self._folder = local_path(f"{self.java.location()}/data")
        self._folder.mkdir(parents=True, exist_ok=True)
        chance = random.Random(1)
        self._metrics = [_metrics(chance, schema) for _ in range(32 if columns > 1 else 1)]

    @cached_property
    def java(self):
        return self.table.warehouse.java.loadTable(iceberg("catalog.TableIdentifier").parse(self.table.name))

    def append(self, count):
        """Commits so many files. They are links to a file whose one row has the key 0, which is never deleted."""
        append, builder = self.java.newFastAppend(), iceberg("DataFiles").builder(self.java.spec())
        for path, metrics in zip(self._links(count), cycle(self._metrics)):
            builder.withPath(f"file://{path}").withFileSizeInBytes(path.stat().st_size)
            append.appendFile(builder.withMetrics(metrics).build())
        append.commit()

    def append_copies(self, count):
        """Commits so many more files with the first files' metrics. eqdv writes them, since Java would take minutes."""
        table = TableRef(self.table.name, self.options["catalog"], self.options["catalog_properties"]).open()
        metadata = table.load()
        head = metadata.head("main")
        originals = cycle(table.live(metadata, head).data.values())
        added = [entry.at(f"file://{path}") for path, entry in zip(self._links(count), originals, strict=False)]
        snapshot = NewSnapshot(new_snapshot_id(), "main", head, Operation.APPEND, {}, added)
        Transaction(table, snapshot.id).run(lambda _: Commit([snapshot]))
        self.java.refresh()

    def _links(self, count):
        for place in range(count):
            if place % _LINKS_PER_FILE == 0:
                yield (original := self._write([0]))
            else:
                os.link(original, path := self._folder / f"{uuid.uuid4()}.parquet")
                yield path

    def upsert(self):
        """Replaces the row with the key 1, or adds it."""
        data = iceberg("DataFiles").builder(self.java.spec())
        deletes = iceberg("FileMetadata").deleteFileBuilder(self.java.spec()).ofEqualityDeletes(1)
        self.java.newRowDelta().addRows(self._file(data)).addDeletes(self._file(deletes)).commit()

    def lengthen_history(self, count):
        """Gives the first snapshot so many ancestors over the last four days, as copies of itself."""
        path = local_path(self.table.metadata_location)
        document = json.loads(path.read_bytes())
        first, chance = document["snapshots"][0], random.Random(self.table.name)
        ids = [chance.getrandbits(63) for _ in range(count + 1)]
        times = [first["timestamp-ms"] - _FOUR_DAYS_MS * (count - place) // count for place in range(count)]
        # A record's text is filled in from a template, which is several times faster than encoding each.
        varying = {"snapshot-id": "<id>", "parent-snapshot-id": "<parent>", "timestamp-ms": "<time>"}
        counts = {"added-files-size": "%(added)d", "total-files-size": "%(total)d"}
        record = first | varying | {"sequence-number": 0, "summary": first["summary"] | counts | _SINK_SUMMARY}
        record["manifest-list"] = f"{document['location']}/metadata/snap-%(id)d-1-%(uuid)036x.avro"
        template = re.sub(r'"<(\w+)>"', r"%(\1)d", json.dumps(record))
        older = [
            template
            % {
                "id": ids[place + 1],
                "parent": ids[place],
                "time": times[place],
                "added": chance.getrandbits(23),
                "total": chance.getrandbits(23),
                "uuid": chance.getrandbits(128),
                "checkpoint": place,
            }
            for place in range(count)
        ]
        older[0] = older[0].replace(f', "parent-snapshot-id": {ids[0]}', "")
        logged = [f'{{"timestamp-ms": {at}, "snapshot-id": {id_}}}' for at, id_ in zip(times, ids[1:], strict=True)]
        first["parent-snapshot-id"] = ids[-1]
        text = json.dumps(document)
        for name, items in (("snapshot-log", logged), ("snapshots", older)):
            text = text.replace(f'"{name}": [', f'"{name}": [{", ".join(items)}, ', 1)
        path.write_text(text)
        del self.java  # Java would not read the same metadata file again.

    def _file(self, builder):
        path = self._write([1])
        return builder.withPath(f"file://{path}").withFileSizeInBytes(path.stat().st_size).withRecordCount(1).build()

    def _write(self, keys):
        path = self._folder / f"{uuid.uuid4()}.parquet"
        pq.write_table(pa.table([keys], schema=_ID), path, use_dictionary=False, store_schema=False)
        return path


def _metrics(chance, schema):
    def bound(name):
        is_text = schema[name] == "string"
        data = chance.randbytes(8).hex().encode() if is_text else struct.pack("<q", chance.randrange(10**9))
        return jpype.JClass("java.nio.ByteBuffer").wrap(bytes(8) if name == "id" else data)

    def by_column(value_of):
        values = jpype.JClass("java.util.HashMap")()
        for field_id, name in enumerate(schema, 1):
            values.put(jpype.JInt(field_id), value_of(name))
        return values

    sizes = by_column(lambda _: jpype.JLong(chance.randrange(10**6)))
    values, nulls = (by_column(lambda _, count=count: jpype.JLong(count)) for count in (1, 0))
    one_row = jpype.JClass("java.lang.Long")(1)
    return iceberg("Metrics")(one_row, sizes, values, nulls, None, by_column(bound), by_column(bound))


def _warehouse(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return SqliteWarehouse(folder)


def _cpu_seconds(work, *arguments):
    """Java's time is that of this thread alone, which leaves out its compiler. It must be given no other threads."""
    clock = time.thread_time if work.__name__.startswith("_java") else time.process_time
    started = clock()
    work(*arguments)
    return clock() - started


def _compared(rounds):
    """Each round has eqdv's seconds and Java's. The first only warms both up."""
    ours, theirs = (median(seconds) for seconds in zip(*rounds[1:], strict=True))
    return {"eqdv_seconds": ours, "java_seconds": theirs, "eqdv_over_java": ours / theirs}


def _this_thread():
    return jpype.JClass(
        "org.apache.iceberg.relocated.com.google.common.util.concurrent.MoreExecutors"
    ).newDirectExecutorService()


def _java_expire(table):
    table.java.refresh()
    table.java.expireSnapshots().expireOlderThan(int(time.time() * 1000)).planWith(_this_thread()).commit()


def _java_plan(table):
    table.java.refresh()
    with table.java.newScan().planWith(_this_thread()).planFiles() as tasks:
        jpype.JClass("org.apache.iceberg.relocated.com.google.common.collect.Iterables").size(tasks)


def _expire(table, commits):
    report = pipeline.expire(table.table.name, older_than="0s", **table.options)
    if (report.snapshots_expired, report.error) != (commits - 1, None):
        raise AssertionError(f"not a whole expiry: {report}")


def _beside_javas_expiry(folder, options, columns, commits, files):
    rounds = []
    with _warehouse(folder) as warehouse:
        for turn in range(1 + options.repeats):
            ours, theirs = (MetadataTable(warehouse, f"{side}{turn}.t", columns) for side in ("ours", "theirs"))
            for _ in range(commits):
                ours.append(files)
                theirs.append(files)
            rounds.append((_cpu_seconds(_expire, ours, commits), _cpu_seconds(_java_expire, theirs)))
    return _compared(rounds)


def expire_wide(root, options):
    """`expire` on 2,000 files of 100 columns, from 20 commits."""
    return _beside_javas_expiry(root / "expire-wide", options, columns=100, commits=20, files=100)


def expire_many(root, options):
    """`expire` of 500 snapshots. Nothing merges their manifests, so the lists grow to 500 records."""
    return _beside_javas_expiry(root / "expire-many", options, columns=5, commits=501, files=1)


def status_wide(root, options):
    """`status` on 2,000 files of 100 columns, beside Java's planning of a scan."""

    def status(table):
        if pipeline.status(table.table.name, **table.options).files.data_files != 2000:
            raise AssertionError("status missed some files")

    with _warehouse(root / "status-wide") as warehouse:
        table = MetadataTable(warehouse, "db.t", columns=100)
        for _ in range(20):
            table.append(100)
        turns = range(1 + 3 * options.repeats)
        return _compared([(_cpu_seconds(status, table), _cpu_seconds(_java_plan, table)) for _ in turns])


class _Job:
    """`eqdv stream`, which converts at once after each commit."""

    def __init__(self, warehouse, *words):
        self._process = start_eqdv(warehouse, "stream", *words, "--json", "--max-failures", "1", stderr=None)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.terminate()
        self._process.communicate()

    def await_commits(self, **counts):
        """Waits until each of these actions has reported so many more commits."""
        waiting = Counter(counts)
        while +waiting:
            report = json.loads(self._process.stdout.readline())
            if report["outcome"] == "failed":
                raise AssertionError(f"a step failed: {report}")
            waiting.subtract(report["actions"] if report["outcome"] == "committed" else ())

    def cpu_seconds_once_idle(self):
        """The polls and the maintenance that follow a cycle are part of its cost."""
        before, now = -1.0, process_tree_cpu(self._process.pid)
        while now - before > 0.02:
            time.sleep(1.0)
            before, now = now, process_tree_cpu(self._process.pid)
        return now

    def peak_mib(self):
        return resident_mib(self._process.pid, "VmHWM")


def _with_history(warehouse, name, snapshots):
    keeps_few_versions = {
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": 2,
    }
    table = MetadataTable(warehouse, name, columns=1, properties=keeps_few_versions)
    table.append(1)
    table.lengthen_history(snapshots)
    return table


def _java_commit(table):
    table.upsert()


def long_history(root, options):
    """A cycle of `stream --compact --expire` on 100,000 snapshots, beside the Java commit that it follows."""
    rounds = []
    with _warehouse(root / "long-history") as warehouse:
        table = _with_history(warehouse, "db.t", 100_000)
        with _Job(warehouse, "db.t", "--compact", "--expire", "--poll-interval", "500ms") as job:
            before = 0.0
            for _ in range(1 + options.repeats):
                javas = _cpu_seconds(_java_commit, table)
                job.await_commits(convert=1)
                now = job.cpu_seconds_once_idle()
                rounds.append((now - before, javas))
                before = now
            return _compared(rounds) | {"peak_mib": job.peak_mib()}


def long_histories_memory(root, options):
    """50 tables of 25,000 snapshots under a limit of 1 GiB. All have a backlog when the job starts."""
    with _warehouse(root / "long-histories") as warehouse:
        tables = [MetadataTable(warehouse, f"db.t{number}", columns=1) for number in range(50)]
        for table in tables:
            table.append(1)
            table.upsert()
            table.upsert()
            table.lengthen_history(25_000)
        with _Job(warehouse, "db.*", "--compact", "--expire", "--memory-limit", "1GiB") as job:
            job.await_commits(convert=len(tables), compact=len(tables))
            return {"cpu_seconds": job.cpu_seconds_once_idle(), "peak_mib": job.peak_mib()}


def wide_table_memory(root, options):
    """200,000 files of 100 columns under a limit of 1 GiB. Compaction plans, but finds no file small."""
    with _warehouse(root / "wide-table") as warehouse:
        retention = {"eqdv.expire-older-than": "0s", "eqdv.expire-after-snapshots": 1, "eqdv.target-file-size": 250}
        table = MetadataTable(warehouse, "db.t", columns=100, properties=retention)
        table.append(100)
        table.append_copies(199_900)
        table.upsert()
        with _Job(warehouse, "db.t", "--compact", "--expire", "--memory-limit", "1GiB") as job:
            job.await_commits(convert=1, expire=1)
            job.cpu_seconds_once_idle()
            table.upsert()
            job.await_commits(convert=1, expire=1)
            return {"cpu_seconds": job.cpu_seconds_once_idle(), "peak_mib": job.peak_mib()}
