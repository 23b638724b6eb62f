"""Run the chosen benchmarks, and print their figures. Each ratio compares two contenders in the same run."""

import argparse
import contextlib
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import (
    batch,
    changes,
    commands,
    compaction,
    cycles,
    file_formats,
    fleet,
    flink,
    freshness,
    index,
    memory,
    memory_commands,
    metadata,
    s3,
    sorting,
    stages,
    streaming,
)
from benchmarks.changes_beam import beside_beam
from benchmarks.changes_index import ten_upserts
from benchmarks.chart import chart
from benchmarks.days import PUBLISHED, snapshot_bytes, under_a_limit
from benchmarks.neighbour import beside_a_backlog, beside_a_compaction, idle_poll
from benchmarks.promotion import promotion
from benchmarks.released import beside_the_release, fleet_beside_the_release
from benchmarks.shared_deletes import shared_deletes
from benchmarks.small_partitions import small_partitions
from benchmarks.small_tables import small_tables
from benchmarks.text_keys import text_keys
from benchmarks.week import week

JOINS = ("backlog", "strings", "many", "large")
BENCHMARKS = {
    **{name: partial(batch.beside_the_join, name=name) for name in JOINS},
    "spark": partial(batch.beside_spark, name="backlog"),
    "flink": batch.beside_flink,
    "skipping": batch.skipping,
    "nothing-to-do": batch.nothing_to_do,
    "scaling": batch.scaling,
    "capped": batch.under_a_cap,
    "serial": stages.serial_share,
    "state": stages.state,
    "s3": s3.on_s3,
    "released": beside_the_release,
    "released-fleet": fleet_beside_the_release,
    "changes": changes.beside_the_floor,
    "changes-beam": partial(beside_beam, name="backlog"),
    "changes-beam-small": partial(beside_beam, name="backlog-small"),
    "changes-index": ten_upserts,
    "week": week,
    "writer-backlog": beside_a_backlog,
    "writer-compaction": beside_a_compaction,
    "idle-poll": idle_poll,
    "snapshots": snapshot_bytes,
    "snapshots-published": partial(snapshot_bytes, **PUBLISHED),
    "metadata-limit": under_a_limit,
    "stream": streaming.cycles,
    "stream-flink": streaming.beside_flink,
    "stream-memory": streaming.memory,
    "stream-files": cycles.many_files,
    "stream-shared-deletes": shared_deletes,
    "promotion": partial(promotion, name="staged"),
    "promotion-alternating": partial(promotion, name="staged-alternating"),
    "small-tables": small_tables,
    "text-keys": text_keys,
    "stream-early": cycles.early_cycles,
    "stream-rewriting": cycles.rewriting,
    "cluster-batch": flink.batch,
    "cluster-stream": flink.stream,
    "cluster-converter": flink.beside_the_converter,
    "fleet": fleet.two_hundred,
    "clean-reads": freshness.behind_a_writer,
    "index": index.uuids,
    "index-churn": index.churn,
    "index-s3": index.on_s3,
    "expire-wide": metadata.expire_wide,
    "expire-many": metadata.expire_many,
    "status-wide": metadata.status_wide,
    "commands-history": commands.on_a_long_history,
    "commands-tables": commands.on_many_tables,
    "long-history": metadata.long_history,
    "memory-histories": metadata.long_histories_memory,
    "memory-wide": metadata.wide_table_memory,
    "compact": compaction.full_rewrite,
    "compact-spark": compaction.beside_spark,
    "compact-scaling": compaction.scaling,
    "compact-partitions": partial(small_partitions, names=["partitions-600", "partitions-2400"]),
    "compact-live": compaction.beside_a_writer,
    "compact-polars": file_formats.beside_polars,
    "avro": file_formats.avro,
    "memory": memory.shapes,
    "memory-commands": memory_commands.commands,
    "sort": sorting.full_sort,
    "sort-lookups": sorting.lookups,
    "sort-week": sorting.week,
    "sort-spark": sorting.beside_spark,
    "sort-scaling": sorting.scaling,
    "sort-live": partial(compaction.beside_a_writer, sort_by="note, id"),
}
ON_REQUEST = {f"spark-{name}": partial(batch.beside_spark, name=name) for name in JOINS[1:]}
ON_REQUEST["fleet-huge"] = partial(fleet.two_hundred, with_huge=True)
ON_REQUEST |= {f"mishaps-{branch}": partial(flink.mishaps, branch=branch) for branch in ("main", "staging")}
ON_REQUEST["compact-partitions-10k"] = partial(small_partitions, names=["partitions-10000"])
ON_REQUEST["index-500m"] = index.half_a_billion


def show(name, figures):
    print(f"\n{name}")
    for key, value in figures.items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        text = "  ".join(
            f"{part} {number:,.{3 if isinstance(number, float) else 0}f}".strip() for part, number in parts
        )
        print(f"  {key}: {text}", flush=True)


def main():
    known = BENCHMARKS | ON_REQUEST
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(known)} (default: all but spark-*, mishaps-*, fleet-huge, *-10k and index-500m)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument("--folder", type=Path, help="keep the tables here, and reuse them (about 12 GB)")
    parser.add_argument("--shape", action="append", choices=memory.SHAPES, help="for memory (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw an SVG; needs backlog, spark and flink")
    options = parser.parse_args()
    names = options.names or list(BENCHMARKS)
    if unknown := set(names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if options.chart and not {"backlog", "spark", "flink"} <= set(names):
        parser.error("--chart needs backlog, spark and flink")

    results = {}
    with contextlib.nullcontext(options.folder) if options.folder else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            results[name] = known[name](Path(folder).resolve(), options)
            show(name, results[name])
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))
    if options.chart:
        options.chart.write_text(chart(results))


main()
