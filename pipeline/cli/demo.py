"""`eqdv demo`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import output
from eqdv.tables.common.errors import Code, EqdvError, cause

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog

    from eqdv.pipeline.demo import Checkpoint
    from eqdv.transforms.report import Action, Report

_PATTERN, _TAG = "shop.*", "clean"
# The default retention of five days would leave the demo nothing to expire.
_RETENTION = {"expire-older-than": "0s", "expire-after-snapshots": "3"}
_PATIENCE_SECONDS = 120


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="run the stream on a small change-data table",
        description="Make a small change-data table in a temporary folder, and run the stream on it.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "--verbose", "-v", action="store_true", default=argparse.SUPPRESS, help="show logs and tracebacks"
    )


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import demo
    from eqdv.transforms.keys.private_folder import temporary_folder

    with temporary_folder("eqdv-demo-") as folder, demo.new_catalog(Path(folder)) as catalog:
        _narrate(catalog)
    return output.DONE


def _narrate(catalog: "Catalog") -> None:
    from eqdv.pipeline import config, demo, stream, upgrade
    from eqdv.transforms.report import Action

    output.say(f"1. Make the table {demo.TABLE} in a temporary SQLite catalog, as Flink or Debezium would.\n")
    table = demo.make_table(catalog)
    _show_rows([*(("insert", *row) for row in demo.FIRST_ROWS), *_changes(*demo.CHECKPOINTS)])

    output.say("\n2. The upserts and the delete are stored as equality deletes. Read the table with PyIceberg.\n")
    _show_read(catalog, "main")

    output.say("\n3. Allow deletion vectors, keep no history, and start the one command to leave running.\n")
    output.say(f"   $ eqdv upgrade {demo.TABLE} --yes")
    upgrade(demo.TABLE, catalog=catalog)
    output.say(f"   $ eqdv config {demo.TABLE} " + " ".join(f"{key}={value}" for key, value in _RETENTION.items()))
    config(demo.TABLE, _RETENTION, catalog=catalog)
    output.say(f"   $ eqdv stream '{_PATTERN}' --compact --expire --tag {_TAG}")
    reports: SimpleQueue[Report] = SimpleQueue()
    with stream(
        _PATTERN, catalog=catalog, compact=True, expire=True, tag=_TAG, poll_interval=0.1, on_report=reports.put
    ):
        _show_reports(reports, Action.CONVERT, Action.COMPACT, Action.EXPIRE)
        output.say("\n4. The writer goes on, and the job follows.\n")
        _show_rows(_changes(demo.WHILE_RUNNING))
        demo.commit(table, demo.WHILE_RUNNING)
        _show_reports(reports, Action.CONVERT)

    output.say("\n5. Stop the job, and read the table with PyIceberg again.\n")
    _show_read(catalog, "main")

    output.say(f"\n6. The next write leaves an equality delete on main. The tag {_TAG!r} never has one: read that.\n")
    _show_rows(_changes(demo.AFTER_STOPPING))
    before_the_write = table.load().ref_id("main")
    demo.commit(table, demo.AFTER_STOPPING)
    output.say("")
    _show_read(catalog, _TAG)

    output.say("\n7. An equality delete holds only a key. The change feed says which rows that write changed.\n")
    _show_feed(catalog, before_the_write)


def _show_feed(catalog: "Catalog", start: int | None) -> None:
    from eqdv.pipeline import changes, demo

    output.say(f"   $ eqdv changes {demo.TABLE} --from {start}")
    events = changes(demo.TABLE, catalog=catalog, from_=start).reader.read_all().select(["_change_type", *demo.COLUMNS])
    _show_rows([events.column_names, *(list(event.values()) for event in events.to_pylist())])


def _show_reports(reports: "SimpleQueue[Report]", *awaited: "Action") -> None:
    """Print reports until each of the awaited actions has changed the table."""
    from eqdv.pipeline.cli.reports import describe

    left = set(awaited)
    while left:
        try:
            report = reports.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            raise EqdvError(Code.TIMEOUT, "The demo's job has stopped reporting. Run it with --verbose.") from None
        if report.error:
            raise report.error
        if report.rows_deleted or report.data_files_compacted or report.snapshots_expired:
            output.say("   " + "\n     ".join(describe(report)))
            left -= set(report.actions)


def _show_read(catalog: "Catalog", ref: str) -> None:
    from eqdv.pipeline import demo

    try:
        _show_rows([demo.COLUMNS, *demo.read_with_pyiceberg(catalog, ref)])
    except (ValueError, NotImplementedError) as refusal:
        output.say(f"   {type(refusal).__name__}: {cause(refusal)}")


def _changes(*checkpoints: "Checkpoint") -> list[tuple[object, ...]]:
    return [
        change
        for upserts, deletes in checkpoints
        for change in (*(("upsert", *row) for row in upserts), *(("delete", key, "", "") for key in deletes))
    ]


def _show_rows(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(value)) for value in column) for column in zip(*rows, strict=True)]
    for row in rows:
        output.say("   " + "  ".join(str(v).ljust(width) for v, width in zip(row, widths, strict=True)).rstrip())
