"""`eqdv status`."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.tables.common.text import format_duration, format_moment, plural

if TYPE_CHECKING:
    from eqdv.pipeline.fleet import TableResult
    from eqdv.pipeline.inspection.status_report import Committed, PublishedStatus, Staging, StatusReport

_TABLES_AT_ONCE = 4
# States in the order of the rows, the worst first. A pause is deliberate, so a paused table ranks by its lag alone.
_RANKS = {"FAILED": 0, "BLOCKED": 1, "LAGGING": 2, "STALE": 3, "GROWING": 4}
_HEADINGS = ("TABLE", "STATE", ">LAG", ">KEYS", ">SMALL FILES", ">DEAD", ">SNAPSHOTS", ">CONVERTED", "NOTE")
# A narrow terminal goes without these columns.
_EXPENDABLE = (">SNAPSHOTS", ">SMALL FILES", ">DEAD", ">KEYS", ">CONVERTED")
_RETENTION = {
    "branch": "by the branch's retention",
    "table": "by the table's retention, or sooner by an expiry job's own cut-off",
    "branch-age": "with the whole branch, unless the writer commits again",
}


def register(commands: Any) -> None:
    many.add_command(commands, "status", "show tables' backlogs, from metadata alone", run)


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import status
    from eqdv.pipeline.fleet import LEFT_OUT, run_on_each
    from eqdv.tables.patterns import gather

    given = arguments.keywords(args, without=["long", "catalog"])
    fleet, summary = gather(args.tables, args.catalog), many.Summary()
    is_many = len(fleet.members) + len(fleet.errors) > 1
    table_results = run_on_each(fleet, partial(status, **given), at_once=_TABLES_AT_ONCE)
    as_rows = is_many and not (args.json or args.long)
    if is_many and not args.json:
        ranked = sorted(table_results, key=_rank)
        if as_rows and (rows := [_row(result) for result in ranked if result.outcome != LEFT_OUT]):
            output.say("\n".join(output.columns(_HEADINGS, rows, expendable=_EXPENDABLE)))
        table_results = iter(ranked)
    for result in table_results:
        many.show(args, result, None if as_rows else _describe, name_table=is_many)
        if as_rows and result.report and (staging := result.report.staging) and staging.obstacle:
            output.warn_of(staging.obstacle, verbose=False, about=f"{result.table}: ")
        summary.add(result.table, result.outcome, result.error)
    summary.say()
    return summary.status


def _state(result: "TableResult[StatusReport]") -> str:
    if result.error or not result.report:
        return "FAILED"
    if result.report.staging and result.report.staging.obstacle:
        return "BLOCKED"
    if result.outcome != "ok":
        return result.outcome.upper()
    return "paused" if result.report.paused_until else "ok"


def _rank(result: "TableResult[StatusReport]") -> tuple[int, float, int, str]:
    lag, due = (result.report.lag_seconds, len(result.report.advice)) if result.report else (float("inf"), 0)
    return _RANKS.get(_state(result), len(_RANKS)), -lag, -due, result.table


def _row(result: "TableResult[StatusReport]") -> Sequence[str]:
    if (status := result.report) is None:
        return result.table, _state(result), *["-"] * (len(_HEADINGS) - 3), result.error.code if result.error else ""
    staging, files, snapshots, converted = status.staging, status.files, status.snapshots, status.last_conversion
    followers = {"tag": status.tag, "mirror": status.mirror, "changelog": status.changelog}
    is_behind = status.outcome in ("lagging", "stale")
    notes = (
        status.error and status.error.code,
        staging and staging.obstacle and staging.obstacle.code,
        staging and staging.snapshots and f"{staging.snapshots:,} to promote",
        *(f"{kind} behind" for kind, shown in followers.items() if shown and shown.lag_seconds and is_behind),
        status.paused_until and f"paused until {format_moment(status.paused_until)}",
        files and files.is_compaction_due and "compaction due",
        snapshots and snapshots.is_expiry_due and "expiry due",
    )
    return (
        result.table,
        _state(result),
        ">" * status.oldest_delete_age_is_lower_bound + format_duration(status.lag_seconds),
        f"{status.equality_delete_rows + ((staging and staging.equality_delete_rows) or 0):,}",
        f"{files.small_files:,}" if files else "-",
        f"{files.dead_rows / max(files.rows, 1):.0%}" if files else "-",
        f"{snapshots.count:,}" if snapshots else "-",
        f"{format_duration(converted.age_seconds)} ago" if converted else "-",
        ", ".join(str(note) for note in notes if note),
    )


def _describe(status: "StatusReport") -> Iterator[str]:
    head = f"at snapshot {status.snapshot_id}" if status.snapshot_id else "with no snapshot"
    yield f"format v{status.format_version}, branch {status.branch} {head}"
    yield from (f"{label:<18}{text}" for label, text in _facts(status))


def _facts(status: "StatusReport") -> Iterator[tuple[str, str]]:
    backlog = _files(status.equality_delete_files, status.equality_delete_rows)
    if (age := status.oldest_delete_age_seconds) is not None:
        backlog += f"; the oldest is {'at least ' * status.oldest_delete_age_is_lower_bound}{format_duration(age)} old"
    yield "Equality deletes", backlog
    for i, keys in enumerate(status.key_sets):
        yield "" if i else "Key sets", f"({', '.join(keys.columns)}): {_files(keys.files, keys.rows)}"
    yield "Deletion vectors", _files(status.deletion_vectors, status.deletion_vector_rows, "vector")
    yield "Position deletes", _files(status.position_delete_files, status.position_delete_rows)
    if files := status.files:
        dead = f"{files.dead_rows:,} of {plural(files.rows, 'row')} dead"
        yield "Data files", f"{files.data_files:,}, of which {files.small_files:,} small; {dead}"
        if files.files_per_lookup:
            pays = "; a compaction would pay" * (files.is_compaction_due and files.files_per_lookup > 1)
            yield "Files per lookup", f"{files.files_per_lookup:,.1f} on average{pays}"
    if snapshots := status.snapshots:
        yield "Snapshots", f"{snapshots.count:,}, of which {snapshots.expirable:,} could expire"
    if status.metadata_file:
        yield "Metadata file", status.metadata_file.description
    yield "Last conversion", _ago(status.last_conversion)
    yield "Last compaction", _ago(status.last_compaction)
    yield "A reader needs", ", ".join(need.replace("-", " ") for need in status.reader_needs)
    if status.staging:
        yield from _staging_facts(status.staging)
    yield from ((label, _published(ref)) for label, ref in (("Tag", status.tag), ("Mirror", status.mirror)) if ref)
    if log := status.changelog:
        behind = f"{format_duration(log.lag_seconds)} behind" if log.lag_seconds else "up to date"
        yield "Changelog", f"{log.name}: {'not created yet' if log.source_snapshot_id is None else behind}"
    if status.paused_until:
        yield "Paused", f"until {format_moment(status.paused_until)}"
    if status.quiet_window:
        yield "Quiet window", f"{status.quiet_window.strip()}, every day"
    if status.waiting_because:
        yield "Waiting", status.waiting_because
    for i, command in enumerate(status.advice):
        yield "" if i else "Run", command
    if status.max_lag_seconds is not None:
        yield "Lag", _lag(status, status.max_lag_seconds)


def _lag(status: "StatusReport", limit: float) -> str:
    verdict, stuck = "OVER" if status.lag_seconds > limit else "within", ""
    if verdict == "within" and status.staging and status.staging.obstacle:
        stuck = ", but promotion is BLOCKED"
    elif verdict == "within" and status.oldest_delete_age_is_lower_bound:
        stuck = ", but the true age is UNKNOWN"
    return f"{format_duration(status.lag_seconds)}, {verdict} the limit of {format_duration(limit)}{stuck}"


def _published(shown: "PublishedStatus") -> str:
    if shown.snapshot_id is None:
        return f"{shown.name}: no snapshot yet"
    behind = f"{format_duration(shown.lag_seconds)} behind" if shown.lag_seconds else "up to date"
    return f"{shown.name}: the rows of snapshot {shown.source_snapshot_id}, {behind}"


def _staging_facts(staging: "Staging") -> Iterator[tuple[str, str]]:
    waiting = f"{plural(staging.snapshots, 'snapshot')} to promote" if staging.snapshots else "nothing to promote"
    lag = f"; the oldest change is {format_duration(staging.lag_seconds)} old" if staging.lag_seconds else ""
    is_known = staging.snapshots or not staging.obstacle
    yield "Staging branch", staging.branch + (f": {waiting}{lag}" if is_known else "")
    if staging.snapshots and staging.data_files is not None:
        yield "Staged data", _files(staging.data_files, staging.data_rows)
        keys, positions = staging.equality_delete_files, staging.position_delete_files
        deletes = [_files(keys, staging.equality_delete_rows, "equality delete file")] if keys else []
        deletes += [f"{plural(positions, 'file')} of positions"] if positions else []
        yield "Staged deletes", ", and ".join(deletes) or "none"
    if (left := staging.expires_in_seconds) is not None:
        commits = staging.expires_after_commits
        when = [f"in {format_duration(left)}"] if left else []
        when += [f"after {plural(commits, 'more commit')}"] if commits else []
        yield "Could expire", f"{' and '.join(when) or 'NOW'}, {_RETENTION[str(staging.retention)]}"
    elif staging.snapshots:
        yield "Could expire", "never"
    if staging.obstacle:
        yield "BLOCKED", staging.obstacle.message


def _files(count: int, rows: int | None, noun: str = "file") -> str:
    return f"{plural(count, noun)} with {plural(rows or 0, 'row')}" if count else "none"


def _ago(event: "Committed | None") -> str:
    if event is None:
        return "none in the history that is kept"
    return f"{format_duration(event.age_seconds)} ago (snapshot {event.snapshot_id})"
