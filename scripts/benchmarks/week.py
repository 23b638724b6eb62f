"""A simulated week of change data under `eqdv stream --compact --expire`, beside a freshly written table."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.days import Days
from benchmarks.workloads import NAME, Bench, Workload
from support.engines import duck
from support.engines.spark import spark
from support.oracle import SqliteWarehouse, local_path
from support.simulation import DAY

WORKLOAD = Workload(2_000_000, 0, 0, strings=True)
_COMMITS, _UPSERTS = 1000, 200
_SCAN = "SELECT count(*) AS count, sum(version) AS versions, max(id) AS id, max(note) AS note FROM {}"
_SCANS = 9


def play_week(table):
    days = Days(table, gap=7 * DAY / _COMMITS, upserts=_UPSERTS)
    days.play_until(_COMMITS)
    return days


def week(root, options):
    with tempfile.TemporaryDirectory(dir=root) as folder:
        folder = Path(folder)
        with SqliteWarehouse(folder / "aged") as aged, SqliteWarehouse(folder / "fresh") as fresh:
            table, new = Bench(aged, WORKLOAD).fill(), Bench(fresh, WORKLOAD).fill()
            days = play_week(table)
            history, files = days.snapshot_figures(), days.file_figures()
            days.finish()
            rewritten, written = (files[f"mb_written_by_{author}"]["parquet"] for author in ("eqdv", "writer"))
            stored = sum(path.stat().st_size for path in aged.files())
            scans = {"duckdb": _duckdb_scans(table, new), "spark": _spark_scans(folder, table, new)}
            return {
                "data_files": len(table.table.data_files()),
                "snapshots": history,
                **files,
                "stored_mb": stored / 1e6,
                "stored_over_live": stored / sum(file.size for file in new.table.data_files()),
                "bytes_rewritten_per_byte_written": rewritten / written,
                **{
                    f"{engine}_scan": {"aged_seconds": old, "fresh_seconds": young, "aged_over_fresh": old / young}
                    for engine, (old, young) in scans.items()
                },
            }


def _duckdb_scans(*tables):
    """The best of several, taken in turns."""
    program = (
        duck.CONNECT
        + f"""
import time
best = [1e9] * len(sys.argv[1:])
for _ in range({_SCANS}):
    for place, location in enumerate(sys.argv[1:]):
        started = time.perf_counter()
        db.execute({_SCAN.format("iceberg_scan(?)")!r}, [location]).fetchall()
        best[place] = min(best[place], time.perf_counter() - started)
print(json.dumps(best))
"""
    )
    locations = [local_path(table.table.metadata_location) for table in tables]
    done = subprocess.run([duck.interpreter(), "-I", "-c", program, *locations], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _spark_scans(folder, aged, fresh):
    aged.warehouse.register(f"{NAME}_fresh", fresh.table.metadata_location)
    with spark(folder / "spark", aged.warehouse.pyiceberg(), memory="4g") as session:
        rounds = [[session.sql(_SCAN.format(name)) for name in (NAME, f"{NAME}_fresh")] for _ in range(_SCANS)]
    if rounds[0][0].rows[0]["versions"] != int(aged.versions.sum()):
        raise AssertionError("Spark's rows differ from the model's")
    return [min(result.seconds for result in results) for results in zip(*rounds, strict=True)]
