"""`eqdv history`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import many, output
from eqdv.tables.common.text import format_duration, format_moment, plural

if TYPE_CHECKING:
    from eqdv.pipeline.inspection.events import HistoryEvent, HistoryReport

_SHOWN = 20


def register(commands: Any) -> None:
    many.add_command(commands, "history", "list what eqdv did to tables", run)


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import history

    limit = args.limit or (None if args.since else _SHOWN)
    # The text is limited only after its publications are folded away.
    work = partial(history, since=args.since, limit=limit if args.json else None, catalog=args.catalog)
    return many.run(args, work, partial(_describe, limit=limit, lists_publications=args.all))


def _describe(report: "HistoryReport", limit: int | None, lists_publications: bool) -> Iterator[str]:
    """A tag or a mirror moves after nearly every commit of the writer, which would bury all else."""
    events = [event for event in report.events if lists_publications or event.action != "publish"]
    shown = events[-limit:] if limit else events
    folded = [] if lists_publications else [event for event in report.events if event.action == "publish"]
    # A publication is a clean snapshot, which may have come with an empty one.
    publications = [event for event in folded if event.source_snapshot_id] or folded
    since = f" since {format_moment(report.since)}" if report.since else ""
    cut = f"; the newest {len(shown):,} follow (see --limit)" * (len(events) > len(shown))
    besides = ", besides publications" * bool(publications)
    yield f"{plural(len(events), 'action') if events else 'no action'} by eqdv{since}{besides}{cut}."
    if shown:
        headings = ("WHEN", "ACTION", "BRANCH", "SNAPSHOT", ">BEHIND", "WHAT")
        yield from output.columns(headings, map(_row, shown), expendable=(">BEHIND", "SNAPSHOT"), indent=2)
    if publications:
        last = format_moment(publications[-1].committed_at)
        yield f"{plural(len(publications), 'publication')}, the last at {last} (see --all)."
    if report.known_since and not cut:
        yield f"What came before {format_moment(report.known_since)} has expired."


def _row(event: "HistoryEvent") -> tuple[str, ...]:
    behind = "-" if event.lag_seconds is None else format_duration(event.lag_seconds)
    where = event.branch or "-", str(event.snapshot_id or "-")
    return format_moment(event.committed_at), event.action, *where, behind, _what(event)


def _what(event: "HistoryEvent") -> str:
    deleted, removed = plural(event.rows_deleted, "row"), plural(event.data_files_removed, "data file")
    match event.action:
        case "convert":
            return f"replaced {plural(event.equality_delete_files_removed, 'equality delete file')}; deleted {deleted}"
        case "promote":
            added = f"{plural(event.data_files_added, 'data file')} with {plural(event.rows_added, 'row')}"
            return f"added {added}; deleted {deleted}"
        case "compact" if event.data_files_removed:
            dropped = plural(event.rows_removed - event.rows_added, "dead row")
            return f"rewrote {removed} as {event.data_files_added:,} ({output.size(event.bytes_added)}), less {dropped}"
        case "compact":
            return "tidied manifests"
        case "expire":
            return f"removed {plural(event.snapshots_expired, 'snapshot')}"
        case "trim":
            return f"released {removed} and {plural(event.delete_files_removed, 'delete file')}"
        case "publish" if event.source_snapshot_id:
            return f"the rows of snapshot {event.source_snapshot_id}, without equality deletes"
        case "publish":
            return "an empty snapshot, so that concurrent writers retry"
    return {"init": "started a staging branch", "skip": "passed over staged snapshots"}.get(event.action, "")
