"""The change feed beside Beam's change-data source for Java, by the CPU time of a whole process.

Beam runs on its direct runner with two threads and without that runner's checks. Its events must equal eqdv's.
"""

import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from benchmarks.cpu import process_tree_cpu
from benchmarks.processes import measure
from benchmarks.workloads import NAME, bench
from support.engines.beam_iceberg import beam_change_data
from support.product import EQDV

# Beam is stopped after this much CPU time, or this much time on the clock. The ratio is then a lower bound.
_MOST_CPU_SECONDS, _MOST_SECONDS = 240, 900


def beside_beam(root, options, name):
    with bench(root, name) as table, table.borrowed(), tempfile.TemporaryDirectory(dir=root) as folder:
        # Beam's source needs identifier fields.
        update = table.table.java.updateSchema().allowIncompatibleChanges()
        update.requireColumn("id").setIdentifierFields("id").commit()
        start, first = table.table.snapshots()[-1 - table.workload.commits :][:2]
        output = Path(folder, "changes.parquet")
        command = [EQDV, "changes", NAME, "--from", start.id, "--output", output, "--json"]
        ours = median(measure(command, table.warehouse.env).cpu_seconds for _ in range(options.repeats))
        theirs, their_events = _read_with_beam(table, first, Path(folder))
        events = pq.read_table(
            output, columns=["_commit_snapshot_sequence_number", "_change_type", *table.table.columns]
        )
    figures = {"events": len(events), "eqdv_cpu_seconds": ours, "beam_cpu_seconds": theirs}
    if their_events is None:
        return figures | {"beam_over_eqdv_at_least": theirs / ours}
    if Counter(map(tuple, their_events)) != Counter(zip(*events.to_pydict().values(), strict=True)):
        raise AssertionError("Beam's source and eqdv disagree on the events")
    return figures | {"beam_over_eqdv": theirs / ours}


def _read_with_beam(table, first, folder):
    """Beam's CPU time, and its events, or None if it was stopped."""
    with beam_change_data(folder, table.warehouse.pyiceberg(), for_speed=True) as beam:
        beam.begin_read(table.table, first)
        for _ in range(_MOST_SECONDS):
            with suppress(TimeoutError):
                events = beam.result(timeout=1)
                return process_tree_cpu(beam.pid), events
            if process_tree_cpu(beam.pid) > _MOST_CPU_SECONDS:
                break
        return process_tree_cpu(beam.pid), None
