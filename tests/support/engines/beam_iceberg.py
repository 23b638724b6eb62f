"""Beam's change-data sink and source for Iceberg, on Beam's Java direct runner."""

import contextlib
import json
from typing import NamedTuple

from support.engines.catalog import jdbc_properties
from support.engines.network import private_network
from support.engines.process import EngineProcess, java

PROJECT = "beam-iceberg"


class Change(NamedTuple):
    sequence_number: int
    kind: str
    id: int
    v: str


@contextlib.contextmanager
def beam_change_data(folder, catalog, *, for_speed=False):
    """One JVM for all the pipelines of the block. `for_speed` suits a long read, and the default many short ones."""
    flags = ["-XX:+UseParallelGC"] if for_speed else ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    # The source's tasks wait for others in the same pool, so it hangs unless the pool has more threads than commits.
    flags += ["-Diceberg.worker.num-threads=64", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    command = java(PROJECT, "ChangeData", folder=folder, heap="4g" if for_speed else "1g", flags=flags)
    command += ["--enforceImmutability=false", "--enforceEncodability=false"] if for_speed else []
    with private_network() as network, EngineProcess(network.command(*command), folder / "beam.log") as process:
        yield BeamChangeData(process, {"type": "jdbc", **jdbc_properties(catalog)})


class BeamChangeData:
    """The tables of `write` and `read` have the key `id` and the string column `v`."""

    def __init__(self, process, catalog_properties):
        self.pid = process.pid
        self._process = process
        self._catalog_properties = catalog_properties

    def write(self, table, sink, *, upserts=(), deletes=()):
        """Runs a batch load, which commits nothing if the sink finds that it has committed before."""
        changes = [*(("UPDATE_AFTER", *row) for row in upserts), *(("DELETE", key, None) for key in deletes)]
        self._send(table, sink=sink, changes=changes)
        self.result()

    def read(self, table, first):
        """The changes of main from the snapshot `first` on, in the order of their commits."""
        self.begin_read(table, first)
        return sorted(Change(*change) for change in self.result())

    def begin_read(self, table, first):
        self._send(table, first=first.id, last=table.snapshot().id)

    def result(self, timeout=180):
        """The changes that a pipeline has read: each a sequence number, a change type, and the row's values."""
        return self._process.receive(timeout)["changes"]

    def _send(self, table, **request):
        self._process.send(json.dumps({"catalog": self._catalog_properties, "table": table.name, **request}))


def applied_by_key(changes):
    """The rows that a consumer has after it has applied these changes to an empty table."""
    rows = {}
    for change in sorted(changes, key=lambda change: (change.sequence_number, _adds_a_row(change))):
        if _adds_a_row(change):
            rows[change.id] = change.v
        else:
            rows.pop(change.id, None)
    return sorted(rows.items())


def _adds_a_row(change):
    return change.kind in ("INSERT", "UPDATE_AFTER")
