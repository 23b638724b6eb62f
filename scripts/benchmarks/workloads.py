"""The benchmark's tables. Arrow writes their files, and Iceberg's Java library commits them."""

import contextlib
import pickle
import shutil
import sqlite3
import uuid
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from eqdv.index.keys import xxh64
from support.oracle import SqliteWarehouse, iceberg, java, local_path

NAME, STAGING = "db.t", "staging"
_NOTES = pa.array([f"note {i} about an order" for i in range(1000)])
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Workload:
    rows: int
    commits: int
    upserts: int
    strings: bool = False
    rows_per_file: int = 500_000
    partitions: int = 0
    # The share of the keys, from the newest down, that upserts choose among.
    recent: float = 1.0
    version: int = 3
    # The branch that the commits go to.
    branch: str = "main"
    # Whether every other commit appends new keys, and deletes nothing.
    alternates: bool = False


WORKLOADS = {
    "backlog": Workload(10_000_000, 20, 25_000),
    "backlog-small": Workload(500_000, 20, 1250, rows_per_file=25_000),
    "strings": Workload(10_000_000, 20, 25_000, strings=True),
    "many": Workload(10_000_000, 1000, 500),
    "large": Workload(100_000_000, 20, 250_000),
    "recent": Workload(10_000_000, 20, 25_000, recent=0.05),
    "wide-1k": Workload(1_000_000, 2, 25_000, rows_per_file=1000, partitions=100),
    "wide-10k": Workload(10_000_000, 2, 250_000, rows_per_file=1000, partitions=1000),
    "huge": Workload(50_000_000, 100, 500_000),
    "staged": Workload(2_000_000, 300, 500, branch=STAGING),
    "staged-alternating": Workload(2_000_000, 40, 500, branch=STAGING, alternates=True),
    **{f"partitions-{n}": Workload(n * 300, 0, 0, rows_per_file=100, partitions=n) for n in (600, 2400, 10_000)},
    "base-20k": Workload(20_000, 0, 0, rows_per_file=20_000),
    "base-2m": Workload(2_000_000, 0, 0),
    "base-5m": Workload(5_000_000, 0, 0),
    "base-50m": Workload(50_000_000, 0, 0),
    "base-500m": Workload(500_000_000, 0, 0, rows_per_file=2_000_000),
    "uuid-1m": Workload(1_000_000, 0, 0, strings=True, rows_per_file=250_000),
    "uuid-5m": Workload(5_000_000, 0, 0, strings=True),
    "uuid-10m": Workload(10_000_000, 0, 0, strings=True),
    "uuid-100m": Workload(100_000_000, 0, 0, strings=True, rows_per_file=1_000_000),
}


class Bench:
    """A table, and a model of it: the commit that last wrote each key, or -1 if the key is deleted."""

    def __init__(self, warehouse, workload, table=None, versions=None, name=NAME):
        self.warehouse, self.workload = warehouse, workload
        self.table = table or warehouse.create(
            name,
            {
                "id": "string" if workload.strings else "long",
                "n": "long",
                "version": "long",
                "part": "int",
                "note": "string",
            },
            partition_by=["part"] if workload.partitions else [],
            version=workload.version,
            properties={"write.metadata.delete-after-commit.enabled": "true"},
        )
        self.versions = np.zeros(workload.rows, np.int16) if versions is None else versions
        self._random = np.random.default_rng(int(self.versions.max()))
        self._java = self.table.java

    def fill(self):
        append, step = self._java.newAppend(), self.workload.rows_per_file
        for start in range(0, self.workload.rows, step):
            for data, _ in self._write(np.arange(start, start + step), 0):
                append.appendFile(data)
        append.commit()
        if self.workload.branch != "main":
            self.table.create_branch(self.workload.branch)
        for number in range(self.workload.commits):
            write = self.append if self.workload.alternates and number % 2 else self.upsert
            write(self.workload.upserts, self.workload.branch)
        return self

    def append(self, count, branch="main"):
        keys = len(self.versions) + np.arange(count)
        self.versions = np.pad(self.versions, (0, count))
        self._java.refresh()
        append = self._java.newAppend().toBranch(branch)
        for data, _ in self._write(keys, 0):
            append.appendFile(data)
        append.commit()

    def upsert(self, count, branch="main"):
        rows, version = self.workload.rows, int(self.versions.max()) + 1
        among = int(rows * self.workload.recent)
        keys = rows - among + self._random.choice(among, count, replace=False)
        self.versions[keys] = version
        self._java.refresh()
        delta = self._java.newRowDelta().toBranch(branch)
        for data, deletes in self._write(keys, version):
            delta.addRows(data).addDeletes(deletes)
        delta.commit()

    def reload(self):
        """Makes the writer read the metadata file again, although the catalog's pointer has not moved."""
        self._java = self.table.java

    @property
    def metadata_location(self):
        """As of the writer's last commit."""
        return str(self._java.operations().current().metadataFileLocation())

    @property
    def sequence_number(self):
        """Of the head, just after the last upsert."""
        return int(self._java.currentSnapshot().sequenceNumber())

    def _write(self, keys, version):
        partitions = self.workload.partitions
        parts = keys * partitions // self.workload.rows
        order = np.argsort(parts, kind="stable")
        for numbers in np.split(keys[order], np.flatnonzero(np.diff(parts[order])) + 1):
            part = int(numbers[0]) * partitions // self.workload.rows
            columns = {
                "id": uuid_keys(numbers) if self.workload.strings else pa.array(numbers),
                "n": pa.array(numbers),
                "version": pa.array(np.full(len(numbers), version)),
                "part": pa.array(np.full(len(numbers), part, np.int32)),
                "note": _NOTES.take(self._random.integers(0, len(_NOTES), len(numbers))),
            }
            spec, deletes = self._java.spec(), None
            if version:
                builder = iceberg("FileMetadata").deleteFileBuilder(spec).ofEqualityDeletes(1)
                deletes = self._file(builder, {"id": columns["id"]}, part)
            yield self._file(iceberg("DataFiles").builder(spec), columns, part), deletes

    def _file(self, builder, columns, part):
        fields = [
            pa.field(name, array.type, metadata={"PARQUET:field_id": str(field_id)})
            for field_id, (name, array) in enumerate(columns.items(), 1)
        ]
        sink = pa.BufferOutputStream()
        table = pa.table(list(columns.values()), schema=pa.schema(fields))
        # Java too gives up on a dictionary for a column of distinct values.
        pq.write_table(table, sink, compression="zstd", use_dictionary=["version", "part", "note"], store_schema=False)
        data, location = sink.getvalue().to_pybytes(), f"{self._java.location()}/data/{uuid.uuid4()}.parquet"
        with self._java.io().newOutputFile(location).create() as stream:
            stream.write(data)
        in_memory = iceberg("inmemory.InMemoryInputFile")(data)
        metrics = iceberg("parquet.ParquetUtil").fileMetrics(in_memory, iceberg("MetricsConfig").getDefault())
        builder = builder.withPath(location).withFileSizeInBytes(len(data)).withMetrics(metrics)
        if self.workload.partitions:
            partition = iceberg("PartitionData")(self._java.spec().partitionType())
            partition.set(0, java("java.lang.Integer")(part))
            builder = builder.withPartition(partition)
        return builder.build()

    def check_rows(self, name=NAME):
        """Compare a scan with the model. PyIceberg refuses equality deletes, so this shows too that none is left."""
        scan = self.warehouse.pyiceberg().load_table(name).scan(selected_fields=("n", "version"))
        seen, count = np.full(len(self.versions), -1, np.int16), 0
        for batch in scan.to_arrow_batch_reader():
            seen[batch["n"].to_numpy()] = batch["version"].to_numpy()
            count += len(batch)
        if count != np.count_nonzero(self.versions >= 0) or not np.array_equal(seen, self.versions):
            raise AssertionError("the table's rows differ from the model's")

    def local_files(self, entries):
        return [(str(local_path(entry.path)), entry.sequence_number) for entry in entries]

    @contextlib.contextmanager
    def borrowed(self):
        """A contender's own copy. No file ever changes, so removing the new ones restores the table."""
        files, versions = self.warehouse.files(), self.versions.copy()
        metadata = {path: path.read_bytes() for path in files if path.name.endswith(".metadata.json")}
        location = self.table.metadata_location
        try:
            yield lambda: sum(path.stat().st_size for path in self.warehouse.files() - files)
        finally:
            with contextlib.closing(sqlite3.connect(self.warehouse.database)) as database, database:
                database.execute("UPDATE iceberg_tables SET metadata_location = ?", (location,))
            for path in self.warehouse.files() - files:
                path.unlink()
            for path, data in metadata.items():
                path.write_bytes(data)
            self.versions, self._java = versions, self.table.java


@contextlib.contextmanager
def bench(root, name):
    """The named table under `root`, built unless an earlier run left it there."""
    workload, folder = WORKLOADS[name], root / name
    model = folder / "model.pickle"
    if not model.exists():
        shutil.rmtree(folder, ignore_errors=True)
    with SqliteWarehouse(folder) as warehouse:
        if model.exists():
            yield Bench(warehouse, workload, warehouse.load(NAME), pickle.loads(model.read_bytes()))
        else:
            built = Bench(warehouse, workload).fill()
            model.write_bytes(pickle.dumps(built.versions))
            yield built


def uuid_keys(numbers):
    """Random-looking UUIDs, as text."""
    high = xxh64(numbers.astype(np.uint64))
    octets = np.stack([high, xxh64(high)], axis=1).view(np.uint8)
    digits = _HEX[np.stack([octets >> 4, octets & 15], axis=2).reshape(-1, 32)]
    text = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    offsets = np.arange(len(numbers) + 1, dtype=np.int32) * 36
    return pa.StringArray.from_buffers(len(numbers), pa.py_buffer(offsets), pa.py_buffer(text))
