"""`verify --since`: checks eqdv's commits to a branch since some time, and the branch's clean snapshots."""

from dataclasses import dataclass, field
from datetime import datetime

from eqdv.pipeline.inspection.promotions import is_promotion
from eqdv.pipeline.inspection.verification import VerifyReport, snapshot_before, verify_snapshot
from eqdv.tables.actions.publish.sources import PUBLISH, PublishedFor, is_published
from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, EqdvError, Inapplicable
from eqdv.tables.common.records import OPTIONAL, Record, TableRecord
from eqdv.tables.common.text import format_moment, moment_of, plural
from eqdv.tables.history import BEGINNING, ancestors
from eqdv.tables.properties import ACTION, PRELUDE, RETENTION
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.table import Table


@dataclass(frozen=True, kw_only=True)
class CheckedCommit(Record):
    snapshot_id: int
    committed_at: datetime
    # As in `history`.
    action: str
    # `verified`, `failed`, or `skipped` if what the check needs has expired or cannot be read.
    outcome: str
    # Why it failed or was skipped.
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class RangeVerifyReport(TableRecord):
    """The `outcome` is `verified` or `failed`."""

    since: datetime
    # Commits from `since` until this time may have expired unchecked. None if the branch's history reaches back so far.
    known_since: datetime | None
    # Oldest first.
    commits: tuple[CheckedCommit, ...]
    # The full report of each commit that changed rows, oldest first.
    failures: tuple[VerifyReport, ...]
    error: EqdvError | None = field(default=None, metadata=OPTIONAL)


def verify_since(table: Table, branch: str, since: datetime) -> RangeVerifyReport:
    """One commit's failure stops no other check. Raises EqdvError if there is nothing that could be checked."""
    metadata = table.load()
    lineage = list(ancestors(metadata, metadata.head(branch)))
    chosen = _commits_of_eqdv(metadata, branch, lineage, since)
    commits, failures, unreadable, row_counts = [], [], [], dict[str, int]()
    has_compared_rows = False
    for snapshot in progress.tracked(chosen, "Commits checked", len(chosen)):
        outcome, reason = "verified", None
        try:
            if not _lists_same_manifests(table, metadata, snapshot):
                report = verify_snapshot(table, metadata, branch, snapshot, row_counts)
                has_compared_rows = True
                if report.error:
                    failures.append(report)
                    outcome, reason = "failed", report.error.message
        except EqdvError as error:
            outcome, reason = "skipped", error.message
            if not (isinstance(error, Inapplicable) or _has_expired_meanwhile(table, metadata, snapshot, error)):
                unreadable.append(EqdvError(error.code, f"Snapshot {snapshot.id} could not be verified. {error}"))
        when, action = moment_of(snapshot.timestamp_ms), snapshot.summary[ACTION]
        commits.append(
            CheckedCommit(snapshot_id=snapshot.id, committed_at=when, action=action, outcome=outcome, reason=reason)
        )
    # A publication that only repeats its source's manifests must not make up for conversions that cannot be checked.
    skipped = [commit for commit in commits if commit.outcome == "skipped" and commit.action != PUBLISH]
    is_all_skipped = all(commit.outcome == "skipped" for commit in commits)
    if not unreadable and (is_all_skipped or (skipped and not has_compared_rows)):
        problem = f"The branch {branch} has no commit by eqdv since {format_moment(since)} that can be verified."
        reasons = (str(commit.reason) for commit in (skipped or commits)[-1:])
        raise Inapplicable(Code.SNAPSHOT_NOT_FOUND, " ".join([problem, *reasons]))
    oldest = moment_of(lineage[-1].timestamp_ms) if lineage else since
    is_cut = oldest > since and table.history(metadata).parent_id(lineage[-1]) != BEGINNING
    failure = _failure(failures) or next(iter(unreadable), None)
    return RangeVerifyReport(
        table=table.name,
        outcome="failed" if failure else "verified",
        since=since,
        known_since=oldest if is_cut else None,
        commits=tuple(commits),
        failures=tuple(failures),
        error=failure,
    )


def _commits_of_eqdv(metadata: Metadata, branch: str, lineage: list[Snapshot], since: datetime) -> list[Snapshot]:
    """A prelude is left out, since its conversion is compared with the snapshot before it.

    So is the removal of a changelog's old rows, which is meant to change rows.
    """

    def is_clean_snapshot_of_branch(snapshot: Snapshot) -> bool:
        return is_published(snapshot) and (PublishedFor.of(snapshot) or PublishedFor(branch)).branch == branch

    on_branch = (snapshot for snapshot in lineage if snapshot.summary.get(ACTION) not in (None, PRELUDE, RETENTION))
    clean = filter(is_clean_snapshot_of_branch, map(Snapshot.of, metadata.snapshots.values()))
    recent = {each.id: each for each in (*on_branch, *clean) if moment_of(each.timestamp_ms) >= since}
    return sorted(recent.values(), key=lambda snapshot: snapshot.sequence_number)


def _lists_same_manifests(table: Table, metadata: Metadata, snapshot: Snapshot) -> bool:
    """Most publications do. Their rows are then the same, and no data file need be read."""
    if is_promotion(snapshot) or (before := snapshot_before(table, metadata, snapshot)) is None:
        return False
    old, new = (table.read_manifest_list(each).manifest_files for each in (before, snapshot))
    return old == new


def _has_expired_meanwhile(table: Table, metadata: Metadata, snapshot: Snapshot, error: EqdvError) -> bool:
    """Whether a file is missing because an expiry has run beside this check."""
    if not error.may_be_missing:
        return False
    needed = {each.id for each in (snapshot, snapshot_before(table, metadata, snapshot)) if each}
    return not needed <= table.load().snapshots.keys()


def _failure(failures: list[VerifyReport]) -> EqdvError | None:
    if len(failures) < 2:
        return failures[0].error if failures else None
    count = plural(len(failures), "commit")
    return EqdvError(Code.VERIFY_FAILED, f"{count} failed, and this is the first. {failures[0].error}")
