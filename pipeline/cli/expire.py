"""`eqdv expire`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from eqdv.pipeline.cli import arguments, many, output
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import format_moment, plural, some_of

if TYPE_CHECKING:
    from eqdv.tables.actions.expire.report import ExpiryReport, Orphan


def register(commands: Any) -> None:
    summary = "remove old snapshots, and delete the files that only they need"
    many.add_command(commands, "expire", summary, run)


def run(args: argparse.Namespace) -> int:
    from eqdv.pipeline import expire

    if not args.orphans and (args.orphans_in or args.orphans_older_than):
        raise EqdvError(Code.USAGE, "--orphans-in and --orphans-older-than say which orphans go. Add --orphans.")
    if args.orphans and not (args.yes or args.dry_run or (sys.stdin and sys.stdin.isatty())):
        raise EqdvError(
            Code.USAGE,
            "Deleting orphans needs a confirmation, and there is no terminal to ask on. "
            "List them with --dry-run, and then add --yes.",
        )
    given = arguments.keywords(args, without=["yes"])
    work = partial(expire, confirm=None if args.yes else _confirm, **given)
    return many.run(args, work, partial(_describe, args), activity="Expiring")


def _confirm(table: str, orphans: Sequence["Orphan"]) -> bool:
    listing = "".join(f"  {output.printable(line)}\n" for line in _listing(orphans))
    return output.confirm(f"{listing}Delete {_amount(orphans)} from {output.printable(table)}? It cannot be undone.")


def _describe(args: argparse.Namespace, report: "ExpiryReport") -> Iterator[str]:
    from eqdv.tables.actions.expire.released import KINDS

    if report.outcome == "paused":
        yield "paused."
        return
    expired, deleted, removed = (
        ("would expire", "Would delete", "Would remove") if args.dry_run else ("expired", "Deleted", "Removed")
    )
    if count := report.snapshots_expired:
        yield f"{expired} {plural(count, 'snapshot')}, which leaves {report.snapshots_kept:,}."
    else:
        yield "no snapshot is old enough to expire."
    if report.refs_removed:
        yield f"{removed} for their age: {some_of(report.refs_removed)}."
    if report.staged_files_trimmed:
        yield f"Trimmed {plural(report.staged_files_trimmed, 'promoted file')} from the staging branch."
    if files := [plural(n, kind.replace("_", " ")[:-1]) for kind in KINDS if (n := getattr(report, f"{kind}_deleted"))]:
        yield f"{deleted} {', '.join(files)} ({output.size(report.bytes_deleted)})."
    yield from map(str, report.left)
    yield from (f"Keeps {plural(kept, 'older snapshot')} for {reason}." for reason, kept in report.held.items())
    if report.orphans:
        yield from _listing(report.orphans) if args.yes or args.dry_run else ()
        yield f"Found {_amount(report.orphans)}. {deleted} {'them' if args.dry_run else f'{report.orphans_deleted:,}'}."
    elif report.orphans is not None:
        yield "Found no orphan."


def _listing(orphans: Sequence["Orphan"]) -> Iterator[str]:
    return (f"{format_moment(orphan.modified)}  {output.size(orphan.bytes):>9}  {orphan.path}" for orphan in orphans)


def _amount(orphans: Sequence["Orphan"]) -> str:
    return f"{plural(len(orphans), 'orphan')} ({output.size(sum(orphan.bytes for orphan in orphans))})"
