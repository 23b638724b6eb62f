"""The changelog, compaction, publishing and expiry. Every way to run eqdv drives them through `maintain_table`."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from eqdv.tables import properties
from eqdv.tables.actions.changelog.log import Changelog, LogState, changelog_of
from eqdv.tables.actions.changelog.retention import advance_readers, drop_old_rows
from eqdv.tables.actions.commit_budget import COMPACTIONS
from eqdv.tables.actions.compact.report import Compacted
from eqdv.tables.actions.compact.run import compact_table, run_step
from eqdv.tables.actions.convert.poll import publish_head
from eqdv.tables.actions.expire.action import expire
from eqdv.tables.actions.expire.plan import plan_expiry
from eqdv.tables.actions.expire.policy import ExpirySettings, owns_its_files
from eqdv.tables.actions.expire.report import Expired
from eqdv.tables.actions.maintenance import Maintenance
from eqdv.tables.actions.publish.placement import ANYWHERE
from eqdv.tables.catalogs.size_limits import catalog_limit
from eqdv.tables.common.commit_count import CommitCount, counting_commits
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.records import counters
from eqdv.tables.pause import paused_until
from eqdv.tables.settings import Settings
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.table import Table, TableRef
from eqdv.transforms.changes.log import catch_up
from eqdv.transforms.keys.erasure import erase_expired_keys
from eqdv.transforms.report import Action, Outcome, Report, publication_report
from eqdv.transforms.scheduler.events import Listener, ignore
from eqdv.transforms.scheduler.executor import OpenTables, Subject, Task, TaskContext, TaskLost
from eqdv.transforms.scheduler.runner import CycleRunner


async def maintain_table(
    subject: Subject,
    on_report: Callable[[Report], None],
    *,
    may_log: bool = False,
    may_compact: bool = True,
    may_expire: bool = True,
    beside_cycles: bool = False,
    is_unchanged: bool = False,
    looks_for_alerts: bool = True,
) -> float:
    """Run what is turned on and due, and return the seconds that it took. One step's failure stops no other.

    The tag and the mirror follow a compaction at once. Expiry goes last, since it frees what those have replaced.
    If the table `is_unchanged` since nothing was due, time alone can have made an expiry due, but no compaction.
    """
    seconds = 0.0

    async def run(task: MaintenanceTask) -> Report:
        nonlocal seconds
        try:
            report = await task
        except TaskLost as error:
            if error.has_timed_out:
                raise
            report = task.failure(error, error.seconds)
        seconds += report.seconds
        if (
            report.actions
            or report.warnings
            or report.history_held is not None
            or report.changelog_lag_seconds is not None
        ):
            on_report(report)
        return report

    if may_log:
        await run(LogChanges(subject, beside_cycles))
    if may_compact and not is_unchanged:
        compacted = await run(Compact(subject, beside_cycles))
        if compacted.commits:
            await run(Publish(subject, beside_cycles))
    if may_expire:
        await run(Expire(subject, beside_cycles, trusts_last_poll=is_unchanged, looks_for_alerts=looks_for_alerts))
    return seconds


def maintain(ref: TableRef, settings: Settings) -> list[Report]:
    """Run `maintain_table` on this thread, for a batch pipeline that has run its cycle without a scheduler."""
    context = TaskContext(OpenTables(_NoCycles()), ignore, threading.Event())
    reports: list[Report] = []
    table, may_log = context.open(ref), False
    with suppress(EqdvError):  # The other steps report the same error.
        may_log = bool(settings.for_table(table.loaded_within(math.inf)).changelog)
    routine = maintain_table(Subject(table.name, ref, settings), reports.append, may_log=may_log)
    with suppress(StopIteration):
        task = routine.send(None)
        while True:
            task = routine.send(task.run(context))
    return reports


class _NoCycles(CycleRunner):
    def run_cycle(self, name: str, ref: TableRef, settings: Settings, emit: Listener) -> Report:
        raise TypeError("Maintenance runs no cycle.")


@dataclass(frozen=True)
class MaintenanceTask(Task[Report]):
    """If nothing was due, the task's report has no `actions`. It has the time taken, and perhaps warnings.

    Each task decides from fresh metadata whether it is due, since the task before it may have taken hours.
    """

    beside_cycles: bool

    may_commit = True

    def run(self, context: TaskContext) -> Report:
        clock = self.subject.ref.clock
        started, count = clock.monotonic(), CommitCount(self.subject.name)
        try:
            table = context.open_to_commit(self.subject, separate=self.beside_cycles)
            with counting_commits(table.name) as count:
                report = self._run(context, table)
        except Exception as error:
            report = self.failure(error)
        report = (report or self._nothing_due()).having_committed(count, self.action)
        return replace(report, seconds=clock.monotonic() - started)

    @abstractmethod
    def _run(self, context: TaskContext, table: Table) -> Report | None: ...

    def _keep_min_gap(self, table: Table, metadata: Metadata) -> None:
        table.pacer.min_gap = self.subject.settings.for_table(metadata).min_gap or 0.0

    def _nothing_due(self, *warnings: str) -> Report:
        return Report(table=self.subject.name, actions=(), outcome=Outcome.NOTHING_TO_DO, warnings=warnings)

    def _report(self, outcome: str, done: object, figures: type, **fields: Any) -> Report:
        counts = {name: getattr(done, name) for name in counters(figures)}
        return Report(table=self.subject.name, actions=(self.action,), outcome=Outcome(outcome), **counts, **fields)


class LogChanges(MaintenanceTask):
    """Appends the table's new commits to its changelog, and then maintains the log by the log's own properties."""

    action = Action.CHANGELOG

    def _run(self, context: TaskContext, table: Table) -> Report | None:
        given, metadata = self.subject.settings, table.load()
        settings = given.for_table(metadata)
        if not settings.changelog or settings.dry_run or paused_until(metadata, table.clock.now()):
            return None
        changelog = changelog_of(table, settings.changelog, settings.target)
        state = changelog.open(ANYWHERE if given.changelog else given.allow_mirrors_in)
        report = self._nothing_due()
        if paused_until(state.log, table.clock.now()):
            reason = f"The changelog {changelog.name} is paused."
            report = replace(report, actions=(self.action,), outcome=Outcome.PAUSED, warnings=(reason,))
        else:
            # Old rows must go even from a log that cannot go on, so a failure of the first step stops no other.
            for step in (self._append(context, changelog, state), self._maintain_log(context, changelog, state)):
                report = report.then(step)
        lag = changelog.status(changelog.load(), table.clock.time()).lag_seconds
        return replace(report, changelog_lag_seconds=lag)

    def _append(self, context: TaskContext, changelog: Changelog, state: LogState) -> Report:
        report = self._nothing_due()
        try:
            for events in catch_up(changelog, state, self.subject.settings, context.stop):
                # A commit without events has only moved the position past the table's maintenance.
                report = report.then(self._committed(events)) if events else report
        except EqdvError as error:
            return report.then(self.failure(error))
        return report

    def _maintain_log(self, context: TaskContext, changelog: Changelog, state: LogState) -> Report:
        log, warnings = changelog.table, list[str]()
        context.turn_to(log)
        log.pacer.stop = context.stop
        try:
            advance_readers(log, drop_old_rows(log, state.source))
            metadata, job = log.load(), self.subject.settings.for_table(state.source)
            # A catalog that limits the size of the source's metadata file limits the log's too.
            size = properties.read(metadata, "max_metadata_size", job.max_metadata_size)
            wanted = Maintenance.of(Settings(memory_limit=job.memory_limit, max_metadata_size=size), metadata)
            if COMPACTIONS.commits_to_wait_for(log.pacer.history(metadata), log.clock.time()):
                wanted = wanted._replace(compaction=None)
            compaction, expiry = wanted.due(log, metadata)
            error = compact_table(log, compaction, partial(run_step, stop=context.stop)).error if compaction else None
            if expiry:
                expired = expire(log, expiry)
                warnings, error = list(expired.warnings), error or expired.error
            if error:
                raise error
        except EqdvError as failure:
            return self.failure(
                EqdvError(failure.code, f"The changelog {changelog.name} was not maintained. {failure}")
            )
        return self._nothing_due(*(f"In the changelog {changelog.name}: {warning}" for warning in warnings))

    def _committed(self, events: int) -> Report:
        name, actions = self.subject.name, (self.action,)
        return Report(table=name, actions=actions, outcome=Outcome.COMMITTED, commits=1, events_logged=events)


class Compact(MaintenanceTask):
    action = Action.COMPACT

    def _run(self, context: TaskContext, table: Table) -> Report | None:
        metadata = table.load()
        wanted = Maintenance.of(self.subject.settings, metadata)._replace(expiry=None)
        if not (compaction := wanted.due(table, metadata).compaction):
            return None
        self._keep_min_gap(table, metadata)
        done = context.runner.compact(self.subject.ref, table, compaction, context.stop)
        return self._report(
            done.outcome,
            done,
            Compacted,
            snapshot_id=done.snapshot_id,
            commits=done.commits,
            conflicts=done.conflicts,
            warnings=done.notes if done.groups_abandoned else (),
            error=done.error,
        )


class Publish(MaintenanceTask):
    """Brings the mirror up to the clean snapshot of a compaction. That is part of the compaction's commit."""

    action = Action.COMPACT
    starts_after_stop = True

    def _run(self, context: TaskContext, table: Table) -> Report | None:
        count = publish_head(table, self.subject.settings)
        return publication_report(self.subject.name, count) if count and count.to_table else None


@dataclass(frozen=True)
class Expire(MaintenanceTask):
    # Decide from the metadata that the last poll loaded, so that an idle table costs no further request.
    trusts_last_poll: bool
    # If no expiry is due, warn of whatever holds snapshots past their retention, which may be the reason.
    looks_for_alerts: bool

    action = Action.EXPIRE

    def _run(self, context: TaskContext, table: Table) -> Report | None:
        if self.trusts_last_poll:
            metadata = context.tables.open(self.subject.ref, separate=False).loaded_within(math.inf)
        else:
            metadata = table.load()
        wanted = Maintenance.of(self.subject.settings, metadata)._replace(compaction=None)
        if not (expiry := wanted.due(table, metadata).expiry):
            return self._alerts(table, metadata, wanted.expiry) if self.looks_for_alerts else None
        self._keep_min_gap(table, metadata)
        try:
            done = expire(table, expiry)
        except EqdvError as error:
            # The job was not asked to expire, so a catalog that rules it out must not fail the run.
            if not (expiry.clean_only and error.code == Code.UNSUPPORTED):
                raise
            return replace(self._nothing_due(f"Old clean snapshots stay. {error}"), actions=(self.action,))
        outcome = Outcome.FAILED if done.error else done.outcome
        report = self._report(outcome, done, Expired, warnings=(*done.warnings, *map(str, done.left)), error=done.error)
        if expiry.clean_only:
            return report
        return replace(
            report,
            warnings=(*report.warnings, *erase_expired_keys(table, self.subject.settings)),
            history_held=done.alerting_holds,
            metadata_limit_bytes=_size_limit(table, expiry),
        )

    def _alerts(self, table: Table, metadata: Metadata, expiry: ExpirySettings | None) -> Report | None:
        if expiry is None or expiry.clean_only or not owns_its_files(metadata):
            return None
        plan = plan_expiry(table, metadata, expiry, table.clock.now_ms())
        report = self._nothing_due(*plan.alerts)
        return replace(report, history_held=plan.alerting_holds, metadata_limit_bytes=_size_limit(table, expiry))


def _size_limit(table: Table, expiry: ExpirySettings) -> int | None:
    limit = catalog_limit(table.catalog_table)
    return min(filter(None, [expiry.max_metadata_size, limit.bytes if limit else None]), default=None)


class EraseKeys(MaintenanceTask):
    """Erases keys from the index after another tool has expired snapshots. It reports only what it could not erase."""

    action = Action.EXPIRE

    def _run(self, context: TaskContext, table: Table) -> Report:
        return self._nothing_due(*erase_expired_keys(table, self.subject.settings))
