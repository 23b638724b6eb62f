"""Start a staging branch, release what it has promoted, and pass over what it cannot."""

from enum import StrEnum
from functools import partial
from typing import NamedTuple

from eqdv.tables.actions.cleanup_guard import with_guard
from eqdv.tables.actions.refs import require_refs, without_refs
from eqdv.tables.actions.sink_marks import with_marks
from eqdv.tables.commands import command
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction, update_metadata
from eqdv.tables.common.errors import Code, EqdvError, Inapplicable
from eqdv.tables.common.text import plural
from eqdv.tables.history import BEGINNING, Answer, History, ancestors, newest_ancestor
from eqdv.tables.sinks import marks_to_carry
from eqdv.tables.spec.entries import Content
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.spec.updates import NEVER_AGES, assert_ref, set_ref
from eqdv.tables.staging import progress
from eqdv.tables.staging.obstacles import Branches
from eqdv.tables.staging.progress import ACTION, Fork, Progress
from eqdv.tables.staging.promotion import marks_for_target, staged_commits
from eqdv.tables.staging.queue import read_queue
from eqdv.tables.staging.release import Release, plan_release
from eqdv.tables.staging.roles import check_new_name, doubt_about_role
from eqdv.tables.staging.trace import Trace, pending_snapshots, trace_staging
from eqdv.tables.table import Table

_DAY_MS = 86_400_000
# A branch's own retention outranks the age that an expiry job is given.
_KEEP_SNAPSHOTS_MS = 7 * _DAY_MS


class Start(StrEnum):
    CREATED = "created"
    MOVED = "moved"
    # The branch was at the target's head, or has unpromoted work.
    LEFT = "left"


class Started(NamedTuple):
    outcome: Start
    metadata: Metadata
    # Staged snapshots with changes that the target lacks.
    unpromoted: int


class Trimmed(NamedTuple):
    snapshot_id: int | None
    data_files: int = 0
    delete_files: int = 0
    # Why the branch still keeps files that it should release, and what to do.
    warning: str | None = None


class Skipped(NamedTuple):
    # None if nothing was committed.
    snapshot_id: int | None
    # Whether progress had yet to reach the given snapshot.
    needed: bool
    snapshots: list[Snapshot]
    # The newest of the expired snapshots that are passed over unseen.
    expired_through: int | None = None


def init(table: Table, branches: Branches, keep_seconds: float | None = None, *, is_confirmed: bool = False) -> Started:
    """Put the staging branch at the target's head, unless that would drop unpromoted work."""
    staging, target = branches
    metadata = table.load()
    if not (existed := staging in metadata.refs):
        check_new_name(metadata, staging)
        require_refs(table, metadata, "a staging branch")
    snapshot_id = new_snapshot_id()

    def start(metadata: Metadata) -> Commit | None:
        if not _starts_with_snapshot(table, metadata, branches):
            return None
        if staging in metadata.refs and not is_confirmed and branches not in progress.recorded_branches(metadata):
            _check_role(metadata, branches, f"move {staging} to the head of {target}")
        number = metadata.next_sequence_number
        summary = {ACTION: "init", **progress.progress_summary(staging, snapshot_id, number)}
        reached = Progress(snapshot_id, number, snapshot_id, number)
        moves = [
            set_ref(metadata, staging, snapshot_id, _retention(metadata, staging, keep_seconds)),
            *progress.progress_updates(branches, reached, Fork(snapshot_id, number)),
        ]
        snapshot = NewSnapshot(snapshot_id, target, metadata.head(target), Operation.APPEND, summary)
        return with_marks(metadata, Commit([snapshot], moves), _marks_of_both(metadata, branches))

    has_moved = Transaction(table, snapshot_id).run(start).is_committed
    metadata = update_metadata(table, partial(_missing_updates, table, branches, keep_seconds))
    if staging not in table.load().refs:
        raise without_refs("a staging branch")
    outcome = Start.CREATED if not existed else Start.MOVED if has_moved else Start.LEFT
    return Started(outcome, metadata, _unpromoted(table, metadata, branches))


def _marks_of_both(metadata: Metadata, branches: Branches) -> list[dict[str, str]]:
    """The sinks' marks for a branch that starts again. A sink may have committed last on either branch."""
    staged = list(ancestors(metadata, metadata.head(branches.staging))) if branches.staging in metadata.refs else []
    on_target = list(ancestors(metadata, metadata.head(branches.target)))
    # A trim only repeats marks, so they count as older than any other.
    both = (s._replace(sequence_number=-1) if s.summary.get(ACTION) == "trim" else s for s in (*staged, *on_target))
    return marks_to_carry(both, on_target)


def _starts_with_snapshot(table: Table, metadata: Metadata, branches: Branches) -> bool:
    """Whether `init` must commit a snapshot. Flink's converter trusts the newest progress that a summary records."""
    head = metadata.head(branches.target)
    if branches.staging in metadata.refs:
        return metadata.head(branches.staging) != head and not _unpromoted(table, metadata, branches)
    return head is None or newest_ancestor(metadata, head, _has_marker) is not None


def _has_marker(snapshot: Snapshot) -> bool:
    return progress.MARKER in snapshot.summary


def _unpromoted(table: Table, metadata: Metadata, branches: Branches) -> int:
    waiting = pending_snapshots(table.history(metadata), branches)
    commits = staged_commits(table, metadata, branches, waiting, metadata.head(branches.target))
    return sum(bool(commit.added) for commit in commits)


def _missing_updates(table: Table, branches: Branches, keep_seconds: float | None, metadata: Metadata) -> list[Json]:
    """The updates for what the branch still lacks: its ref, its retention, or a record of progress."""
    staging, target = branches
    head, ref = metadata.head(target), metadata.refs.get(staging)
    retention = _retention(metadata, staging, keep_seconds)
    if ref is None:
        start = progress.progress_at(metadata, head.id if head else BEGINNING).as_of(head)
        return [
            set_ref(metadata, staging, start.staging_snapshot_id, retention),
            *progress.progress_updates(branches, start, Fork(start.staging_snapshot_id, start.staging_sequence_number)),
        ]
    updates = [] if retention.items() <= ref.items() else [set_ref(metadata, staging, ref["snapshot-id"], retention)]
    trace = trace_staging(table.history(metadata), branches)
    if trace.obstacle:
        raise trace.obstacle
    is_stale = trace.is_stale or progress.stored_progress(metadata, branches) is None
    return updates + trace._replace(is_stale=is_stale).catch_up(branches)


def _check_role(metadata: Metadata, branches: Branches, effect: str) -> None:
    if doubt := doubt_about_role(metadata, branches):
        raise EqdvError(
            Code.USAGE, f"This would {effect}, and {doubt}. Check the branches' names. If you mean it, add --yes."
        )


def _retention(metadata: Metadata, staging: str, keep_seconds: float | None) -> Json:
    ref = metadata.refs.get(staging, {})
    default = max(_KEEP_SNAPSHOTS_MS, metadata.setting("history.expire.max-snapshot-age-ms", int, 0))
    keep = ref.get("max-snapshot-age-ms") or default if keep_seconds is None else max(1, round(keep_seconds * 1000))
    return {"max-snapshot-age-ms": keep, "max-ref-age-ms": ref.get("max-ref-age-ms") or NEVER_AGES["max-ref-age-ms"]}


def trim(table: Table, branches: Branches, *, is_confirmed: bool = False) -> Trimmed:
    """Give the staging branch the target's files in place of those that were promoted, so that expiry can free them."""
    (staging, target), snapshot_id, release = branches, new_snapshot_id(), Release([], [], None)

    def prepare(metadata: Metadata) -> Commit | None:
        nonlocal release
        queue, head = read_queue(table, metadata, branches), metadata.head(staging)
        if queue.obstacle:
            raise queue.obstacle
        release = plan_release(table, metadata, queue)
        if release.blocked_by or not release.removed:
            return None
        if not is_confirmed:
            _check_role(metadata, branches, f"replace the files of the branch {staging} by those of {target}")
        summary = {
            ACTION: "trim",
            # Flink's converter passes over a staged snapshot with this record, and would promote its files otherwise.
            **progress.progress_summary(staging, snapshot_id, metadata.next_sequence_number),
            # Another tool's expiry may leave only this snapshot, so it repeats as many marks as it has room for.
            **marks_to_carry(ancestors(metadata, head))[-1],
        }
        # Not a replace: a compaction of the branch that is under way must look for new deletes in this snapshot.
        operation = Operation.OVERWRITE if release.added else Operation.DELETE
        snapshot = NewSnapshot(snapshot_id, staging, head, operation, summary, release.added, release.removed)
        return with_guard(metadata, Commit([snapshot], [*queue.trace.catch_up(branches), assert_ref(target)]))

    metadata, is_committed, _ = Transaction(table, snapshot_id).run(prepare)
    if not is_committed:
        return Trimmed(None, warning=_trim_is_due(metadata, branches, release) if release.blocked_by else None)
    data_files = sum(file.content == Content.DATA for file in release.removed)
    return Trimmed(snapshot_id, data_files, len(release.removed) - data_files)


def _trim_is_due(metadata: Metadata, branches: Branches, release: Release) -> str:
    convert, trim_again = (command(metadata, name, *branches.flags(metadata)) for name in ("convert", "staging trim"))
    return (
        f"The branch {branches.staging} keeps {plural(len(release.removed), 'file')} that {branches.target} does not "
        f"need, and cannot release them while {release.blocked_by}. Run `{convert}`, and then `{trim_again}`."
    )


def skip(table: Table, branches: Branches, through: int, *, dry_run: bool = False) -> Skipped:
    """Record the staged snapshots up to `through` as promoted, without promoting them."""
    snapshot_id, skipped = new_snapshot_id(), Skipped(None, False, [])

    def pass_over(metadata: Metadata) -> Commit | None:
        nonlocal skipped
        trace = trace_staging(table.history(metadata), branches)
        pending, after, obstacle = trace.pending, trace.pending.after, trace.obstacle
        if through not in pending.ids[obstacle is None :]:
            _check_passed(table.history(metadata), branches, through, trace)
            skipped = Skipped(None, False, [])
            return None
        is_gap = obstacle and obstacle.code == Code.STAGING_GAP and after != BEGINNING
        expired = after if is_gap and metadata.snapshot(after) is None else None
        skipped = Skipped(None, True, pending.through(through).snapshots, expired)
        if dry_run:
            return None
        number = progress.progress_at(metadata, through).staging_sequence_number
        summary = {
            ACTION: "skip",
            **progress.progress_summary(branches.staging, through, number),
            **({} if obstacle else {progress.PROMOTED_AFTER: str(after)}),
        }
        snapshot = NewSnapshot(snapshot_id, branches.target, metadata.head(branches.target), Operation.APPEND, summary)
        reached = Progress(through, number, snapshot_id, metadata.next_sequence_number)
        fork = progress.known_fork(metadata, branches, after)
        commit = Commit([snapshot], progress.progress_updates(branches, reached, fork))
        return with_marks(metadata, commit, marks_for_target(metadata, branches.target, skipped.snapshots))

    is_committed = Transaction(table, snapshot_id).run(pass_over).is_committed
    return skipped._replace(snapshot_id=snapshot_id) if is_committed else skipped


def _check_passed(history: History, branches: Branches, through: int, trace: Trace) -> None:
    """Raise unless promotion has passed `through`. Progress never moves back, or commits would be promoted twice."""
    pending, obstacle = trace.pending, trace.obstacle
    earlier = history.lineage(history.metadata.snapshot(pending.after))
    if obstacle or (through not in (pending.after, BEGINNING) and earlier.holds(through, 0) is not Answer.YES):
        raise Inapplicable(
            Code.SNAPSHOT_NOT_FOUND,
            f"Snapshot {through} is not among those that wait on the branch {branches.staging}. "
            f"Give --through {pending.after}, or a later snapshot of that branch.",
        )
