"""Polling a table: whether a conversion is due, and what to record or publish if it is not.

Every way to run eqdv asks here.
"""

import shlex
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from eqdv.tables.actions.commit_budget import CONVERSIONS
from eqdv.tables.actions.convert.backlog import Backlog
from eqdv.tables.actions.convert.plan import CommitOptions
from eqdv.tables.actions.convert.steps import budget_of
from eqdv.tables.actions.convert.triggers import Triggers
from eqdv.tables.actions.publish.lag import lags_of, shows_discarded_rows
from eqdv.tables.actions.publish.placement import ANYWHERE
from eqdv.tables.actions.publish.publisher import Publisher
from eqdv.tables.actions.refs import require_refs
from eqdv.tables.commands import command
from eqdv.tables.commits.transaction import update_metadata
from eqdv.tables.common.commit_count import CommitCount, counting_commits
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import format_duration, plural
from eqdv.tables.files.passes import Budget
from eqdv.tables.history import Answer
from eqdv.tables.pause import paused_until
from eqdv.tables.properties import property_warnings
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import MAIN, Json, Metadata
from eqdv.tables.staging.advice import catalog_warnings
from eqdv.tables.staging.obstacles import Branches
from eqdv.tables.staging.queue import Queue, blocked_queue, known_queues, read_queue
from eqdv.tables.staging.roles import check_not_swapped
from eqdv.tables.staging.trace import trace_staging
from eqdv.tables.table import Table


@dataclass(frozen=True)
class BacklogCheck:
    backlog: Backlog
    # How to convert it, with the table's properties taken into account.
    options: CommitOptions
    budget: Budget
    # A wrong setting, or a failure to publish. The backlog is still known.
    fault: EqdvError | None = None
    paused_until: datetime | None = None
    # Why a backlog is not due.
    waiting_because: str | None = None
    # Whether the tag or the mirror has rows that a rollback or a replacement has discarded. Nothing may delay the
    # conversion then, and a run must not succeed until a poll finds otherwise.
    is_published_wrongly: bool = False
    # Whether eqdv's last commit is more recent than `--min-gap`, so that no work may begin.
    is_within_min_gap: bool = False
    # Whether the branch's conversion waits for the commit budget. A cycle that only publishes may be due all the same.
    is_deferred: bool = False
    # What the poll itself committed.
    committed: CommitCount | None = None

    @property
    def error(self) -> EqdvError | None:
        """The error that fails a run, if there is one."""
        return self.fault or (self.backlog.queue.obstacle if self.backlog.queue else None)

    @property
    def is_paused(self) -> bool:
        return self.paused_until is not None and not self.options.dry_run

    @property
    def is_due(self) -> bool:
        return not (self.error or self.is_paused or self.waiting_because or self.backlog.is_empty)


def poll(table: Table, settings: Settings, metadata: Metadata | None = None) -> BacklogCheck:
    """Inspects the table. If no conversion is due, records the promotion's progress and publishes the head."""
    with counting_commits(table.name) as count:
        check = _poll(table, settings, metadata)
    return replace(check, committed=count) if count.commits else check


def _poll(table: Table, settings: Settings, metadata: Metadata | None) -> BacklogCheck:
    check = check_backlog(table, settings, metadata=metadata)
    metadata, options = check.backlog.metadata, check.options
    table.pacer.min_gap = options.min_gap
    if check.error or options.dry_run:
        return check
    if check.is_paused and check.is_published_wrongly:
        message = (
            f"The branch {check.backlog.branch} was rolled back or replaced, or expiry has erased the proof that it "
            "was not. If it was, the tag or the mirror shows the discarded rows for as long as the table is paused. "
            "Run again when the pause has ended."
        )
        return replace(check, fault=EqdvError(Code.CONFLICT, message))
    if check.is_within_min_gap:
        return check
    if not check.is_due and _records(table, check, metadata):
        update_metadata(table, partial(_records, table, check))
    publishes = (options.tag or options.mirror) and not check.is_paused
    return _published(table, check, settings.is_resident) if publishes else check


def publish_head(table: Table, settings: Settings) -> CommitCount | None:
    """Moves the tag and the mirror after a compaction that no poll will follow. Returns what it has committed."""
    resolved = settings.for_table(table.load())
    if not (resolved.tag or resolved.mirror):
        return None
    if (check := poll(table, settings)).fault:
        raise check.fault
    return check.committed


def _published(table: Table, check: BacklogCheck, is_resident: bool) -> BacklogCheck:
    """Publishes a head that has no equality deletes, and updates a mirror that a crash has left behind.

    If the conversion waits for the commit budget, and the tag or the mirror is behind, a cycle is due for them alone.
    """
    backlog, options, tag, mirror = check.backlog, check.options, check.options.tag, check.options.mirror
    metadata, publisher = backlog.metadata, Publisher(table, backlog.branch, tag, mirror, options.allow_mirrors_in)
    if (tag and tag not in metadata.refs) or (mirror and metadata.refs.keys() <= {MAIN}):
        require_refs(table, metadata, "--tag" if tag else "--mirror")
    if not backlog.equality_deletes and not check.is_due:
        metadata = publisher.publish_head(metadata)
    elif check.is_deferred and publisher.is_head_due(metadata):
        check = replace(check, waiting_because=None, options=options._replace(only_publishes=True))
    error = backlog.published.error or publisher.update_mirror(metadata)
    # A failed poll would make a resident job back off, and its conversions must go on.
    may_warn = check.is_due or check.is_deferred or (is_resident and error is publisher.refusal)
    if error and (not error.retryable or not may_warn):
        return replace(check, fault=error)
    warnings = (
        *backlog.warnings,
        *catalog_warnings(metadata),
        *([str(error) if error is publisher.refusal else f"The mirror is behind. {error}"] if error else []),
    )
    lags = backlog.published if error else lags_of(table, metadata, backlog.branch, tag, mirror, table.clock.time())
    is_wrong = check.is_published_wrongly
    if is_wrong and not error:
        is_discarded = shows_discarded_rows(table, metadata, backlog.branch, tag, mirror, reads_old_metadata=False)
        is_wrong = is_discarded is Answer.YES
    return replace(check, backlog=replace(backlog, published=lags, warnings=warnings), is_published_wrongly=is_wrong)


def check_backlog(
    table: Table, settings: Settings, now: float | None = None, metadata: Metadata | None = None
) -> BacklogCheck:
    """Finds the backlog and whether it is due. Loads the metadata unless it is given, and writes nothing."""
    metadata = metadata or table.load()
    now = table.clock.time() if now is None else now
    fault = until = None
    try:
        resolved = settings.for_table(metadata)
        until = paused_until(metadata, datetime.fromtimestamp(now, UTC))
    except EqdvError as error:
        fault, resolved = error, settings.branches_for(metadata)
    backlog = _backlog(table, metadata, resolved)
    is_discarded = Answer.NO
    if not fault and (resolved.tag or resolved.mirror):
        lags = lags_of(table, metadata, resolved.target, resolved.tag, resolved.mirror, now)
        backlog, fault = replace(backlog, published=lags), None if lags.error and lags.error.retryable else lags.error
        mirror = None if lags.error else resolved.mirror
        # In doubt, a conversion is cheaper than a search through earlier metadata files. A pause allows none.
        is_discarded = shows_discarded_rows(
            table, metadata, resolved.target, resolved.tag, mirror, reads_old_metadata=until is not None
        )
    min_gap = (resolved.min_gap or 0.0) if is_discarded is Answer.NO else 0.0
    allow_mirrors_in = ANYWHERE if settings.mirror else settings.allow_mirrors_in
    check = BacklogCheck(
        backlog,
        CommitOptions(
            resolved.dry_run,
            resolved.verify,
            resolved.tag,
            resolved.mirror,
            allow_mirrors_in,
            min_gap,
            settings.only_publishes,
        ),
        budget_of(resolved.max_delete_rows, resolved.memory_limit),
        fault,
        until,
        is_published_wrongly=is_discarded is Answer.YES or (is_discarded is Answer.UNKNOWN and until is not None),
    )
    is_urgent = is_discarded is not Answer.NO and backlog.equality_deletes
    return check if fault or is_urgent or settings.is_triggered else _with_reason_to_wait(table, check, resolved, now)


def _with_reason_to_wait(table: Table, check: BacklogCheck, settings: Settings, now: float) -> BacklogCheck:
    """The check, with whatever holds the work back: `--min-gap`, then the triggers, or else the commit budget."""
    backlog, min_gap = check.backlog, check.options.min_gap
    if table.pacer.rest_of_gap(backlog.metadata, min_gap):
        reason = f"eqdv's last commit was less than {format_duration(min_gap)} ago."
        return replace(check, is_within_min_gap=True, waiting_because=None if backlog.is_empty else reason)
    if backlog.is_empty:
        return check
    triggers = Triggers(
        settings.after_commits, settings.after_delete_files, settings.after_delete_rows, settings.after_age
    )
    if triggers.is_any_set:
        return replace(check, waiting_because=triggers.reason_to_wait(backlog, now))
    if not settings.is_resident or backlog.queue or backlog.leftover_position_files:
        return check
    if commits := CONVERSIONS.commits_to_wait_for(table.pacer.history(backlog.metadata), now):
        reason = f"The commit budget waits for {plural(commits, 'more commit')} of the writer, or for it to stop."
        return replace(check, waiting_because=reason, is_deferred=True)
    return check


def _backlog(table: Table, metadata: Metadata, settings: Settings) -> Backlog:
    if settings.target not in (MAIN, *metadata.refs):
        require_refs(table, metadata, "--target-branch", may_write=False)
    head = metadata.head(settings.target)
    live = table.live(metadata, head if metadata.format_version > 1 else None, deletes_only=True)
    deletes = sorted(live.equality_deletes, key=lambda delete: (delete.sequence_number, delete.path))
    queue = _queue(table, metadata, settings)
    unattended = [] if queue else known_queues(table, metadata, reads_old_metadata=False)
    return Backlog(
        metadata,
        settings.target,
        head,
        deletes,
        live.position_delete_files if metadata.format_version >= 3 else [],
        oldest_delete=table.history(metadata).committed(deletes[0], head) if deletes and head else None,
        queue=queue,
        unattended=unattended,
        warnings=(*property_warnings(metadata), *filter(None, map(partial(_warning, metadata), unattended))),
        clock=table.clock,
    )


def _queue(table: Table, metadata: Metadata, settings: Settings) -> Queue | None:
    if not settings.staging:
        return None
    branches = Branches(settings.staging, settings.target)
    check_not_swapped(metadata, branches)
    try:
        if metadata.format_version == 1:
            upgrade = command(metadata, "upgrade")
            message = f"A version 1 table has no deletes to stage. Fast-forward the target to it, or run `{upgrade}`."
            raise EqdvError(Code.UNSUPPORTED, message)
        if branches.staging not in metadata.refs:
            require_refs(table, metadata, "a staging branch", may_write=False)
        metadata.head(branches.staging)
    except EqdvError as error:
        return blocked_queue(branches, error)
    return read_queue(table, metadata, branches, settings.through_snapshot)


def _warning(metadata: Metadata, queue: Queue) -> str | None:
    if not (queue.changes or queue.obstacle):
        return None
    return (
        f"Commits wait on the staging branch {queue.branches.staging}, and this run does not promote them. "
        f"To promote them, add {shlex.join(queue.branches.flags(metadata))}."
    )


def _records(table: Table, check: BacklogCheck, metadata: Metadata) -> list[Json]:
    """The updates that bring the promotion's progress record up to date."""
    if (queue := check.backlog.queue) is None:
        return []
    trace = (
        queue.trace if metadata is check.backlog.metadata else trace_staging(table.history(metadata), queue.branches)
    )
    return trace.catch_up(queue.branches)
