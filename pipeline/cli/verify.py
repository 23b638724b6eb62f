"""`eqdv verify`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many
from eqdv.pipeline.cli.peek import row_text
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import format_moment, plural

if TYPE_CHECKING:
    from eqdv.pipeline import RangeVerifyReport, VerifyReport

# Of each list, the text shows this many entries. The JSON has more.
_MOST_SHOWN = 10


def register(commands: Any) -> None:
    many.add_command(commands, "verify", "prove that eqdv's commits changed no row", run)


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import verify

    if args.since and args.snapshot is not None:
        raise EqdvError(Code.USAGE, "--since is not allowed with --snapshot. Choose one.")
    work: Any = partial(verify, **arguments.keywords(args))
    describe: Any = _describe_range if args.since else _describe
    nothing = EqdvError(Code.SNAPSHOT_NOT_FOUND, "Nothing was verified.")
    return many.run(args, work, describe, activity="Verifying", if_none_applies=nothing)


def _describe_range(report: "RangeVerifyReport") -> Iterator[str]:
    checked = [commit for commit in report.commits if commit.outcome != "skipped"]
    skipped = [commit for commit in report.commits if commit.outcome == "skipped"]
    verdict = f"{len(report.failures):,} CHANGED ROWS" if report.failures else "none changed a row"
    yield f"checked {plural(len(checked), 'snapshot')} since {format_moment(report.since)}, and {verdict}."
    if actions := Counter(commit.action for commit in checked):
        yield f"By action: {', '.join(f'{action} {count:,}' for action, count in actions.items())}."
    yield from (f"Skipped {commit.snapshot_id}. {commit.reason}" for commit in skipped[:_MOST_SHOWN])
    yield from _rest(len(skipped), "more skipped snapshot")
    if report.known_since:
        yield f"What came before {format_moment(report.known_since)} has expired, and cannot be checked."
    for failure in report.failures[:_MOST_SHOWN]:
        first, *others = _describe(failure)
        yield from ("", f"The {first}", *(f"  {line}" for line in others))
    yield from _rest(len(report.failures), "more failed snapshot")


def _describe(report: "VerifyReport") -> Iterator[str]:
    parent, staged, has_failed = report.parent_snapshot_id, report.staged_snapshot_ids, bool(report.differences)
    before = f"its parent, {parent}" if parent else "the empty branch"
    before += f", plus {plural(len(staged), 'staged snapshot')}" if staged else ""
    verdict = "CHANGED ROWS" if has_failed else "changed no row"
    after = f"and {report.live_rows_after:,} after" if has_failed else "and the same after"
    yield f"snapshot {report.snapshot_id} ({format_moment(report.committed_at)}) {verdict}."
    yield f"Compared with {before}."
    yield f"{plural(report.live_rows_before, 'live row')} in {plural(report.data_files, 'data file')} before, {after}."
    yield from (f"It {difference}." for difference in report.differences[:_MOST_SHOWN])
    yield from _rest(report.difference_count, "more difference")
    for (change, path), rows in groupby(report.differing_rows, lambda row: (row.change, row.data_file)):
        yield f"Rows {change}, by position in {path}:"
        for row in rows:
            yield f"  {row.position}: {row_text(row.values, report.types) if row.values else '(cannot be read)'}"
    if report.rollback and report.rollback.discarded:
        yield f"A rollback to snapshot {report.rollback.snapshot_id} would discard these commits of the writer:"
        for commit in report.rollback.discarded[:_MOST_SHOWN]:
            yield f"  {format_moment(commit.committed_at)}  {commit.snapshot_id}  {commit.operation}"
        yield from (f"  {line}" for line in _rest(report.rollback.discarded_count, "later commit"))


def _rest(count: int, noun: str) -> list[str]:
    return [f"And {plural(count - _MOST_SHOWN, noun)}."] if count > _MOST_SHOWN else []
