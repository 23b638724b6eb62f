"""The routines of `stream`: one for each pattern, which lists it again and again, and one for each table."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from eqdv.tables.common.errors import Code
from eqdv.tables.patterns import Member
from eqdv.transforms.report import Action, Outcome, Report
from eqdv.transforms.scheduler.admission import MemoryBudget, cached_bytes, share_of_memory
from eqdv.transforms.scheduler.discovery import Discovery, enabled_by_default
from eqdv.transforms.scheduler.events import Polled, Reported, TableDropped
from eqdv.transforms.scheduler.executor import Subject
from eqdv.transforms.scheduler.maintenance import EraseKeys, Expire, MaintenanceTask, maintain_table
from eqdv.transforms.scheduler.pacing import StreamWaits, longest_poll_interval
from eqdv.transforms.scheduler.routines import Routine, Run, SleepUntil, Spawn
from eqdv.transforms.scheduler.tasks import Convert, DueCycle, Forget, Poll, PollResult, TableVersion
from eqdv.transforms.scheduler.watchdog import RunningTask

# A writer may expire snapshots after each commit, and each erasure lists the index and reads its footers.
_ERASURE_INTERVAL_SECONDS = 3600.0
# An urgent expiry that fails, or can free nothing, is tried again after this long.
_URGENT_EXPIRY_RETRY_SECONDS = 60.0
# A changelog's position waits this long for an append to take it past the table's maintenance, and then moves alone.
_LOG_POSITION_WAIT_SECONDS = 60.0


class Streaming:
    """Keeps a routine running for each table that is named or listed."""

    def __init__(self, run: Run) -> None:
        self.admission = MemoryBudget(run.settings.memory_limit)
        self._run = (
            run if run.has_one_table else replace(run, settings=share_of_memory(run.settings, MemoryBudget.PARTS))
        )
        self._discovery = Discovery(run.wanted, run.settings)
        # Both are by the table's name in reports.
        self._listed: dict[str, Member] = {}
        self._tables: dict[str, _StreamedTable] = {}

    async def run(self) -> None:
        for name, error in self._discovery.fleet().errors.items():
            self._run.emit(Reported(Report(table=name, outcome=Outcome.FAILED, error=error)))
        await self._start_new_tables()
        for pattern in self._discovery.patterns:
            await Spawn(self._keep_listing(pattern))

    def stalled_seconds(self, running: Collection[RunningTask]) -> float:
        """One stuck table is that table's failure. The stream has stalled only once all its tables have."""
        converting = (task for task in running if not isinstance(task.task, MaintenanceTask))
        stalled = {task.task.subject.name: task.stalled_seconds for task in converting}
        taken = (table for table in self._tables.values() if not table.is_left_out)
        return min((stalled.get(table.subject.name, 0.0) for table in taken), default=0.0)

    async def _keep_listing(self, pattern: str) -> None:
        run, has_failed = self._run, False
        while True:
            if error := await self._discovery.refresh(pattern):
                run.emit(Reported(Report(table=pattern, outcome=Outcome.FAILED, error=error)))
            elif has_failed:
                run.emit(TableDropped(pattern))
            has_failed = error is not None
            await self._start_new_tables()
            await SleepUntil(run.clock.monotonic() + longest_poll_interval(run.options.poll_interval))

    async def _start_new_tables(self) -> None:
        # With one run id, the tables share a connection to each catalog, and what expiry knows of their neighbours.
        in_this_run = partial(replace, run_id=self._run.wanted[0].run_id)
        members = self._discovery.fleet().members
        companions = tuple(map(in_this_run, members[0].ref.companions if members else ()))
        self._listed = {m.label: replace(m, ref=in_this_run(m.ref, companions=companions)) for m in members}
        for name, member in self._listed.items():
            if name in self._tables:
                self._tables[name].subject = replace(self._tables[name].subject, ref=member.ref)
            else:
                await Spawn(self._keep_streaming(member))

    async def _keep_streaming(self, member: Member) -> None:
        """A table that is replaced or left out starts afresh. So does a named one that is gone, until it is back."""
        name = member.label

        def is_unlisted() -> bool:
            return name not in self._listed and self._discovery.has_every_listing()

        while True:
            table = self._tables[name] = _StreamedTable(self._run, member, is_unlisted, self._evict_idle_tables)
            is_gone = await table.run()
            self._run.emit(TableDropped(table.subject.name))
            await Forget(table.subject, is_dropped=True)
            if is_gone and not member.is_named:
                del self._tables[name]
                return

    async def _evict_idle_tables(self) -> None:
        """Where memory is short, free the tables that have been idle longest, but never the last that changed."""
        excess = sum(table.cached_bytes for table in self._tables.values()) - self.admission.most_cached_bytes
        for table in sorted(self._tables.values(), key=lambda table: table.changed_at)[:-1] if excess > 0 else ():
            if excess > 0 and table.cached_bytes and not table.is_converting:
                excess -= table.cached_bytes
                await Spawn(table.evict())


class _StreamedTable:
    """Polls one table, converts it when that is due, and has it maintained beside the cycles."""

    def __init__(
        self, run: Run, member: Member, is_unlisted: Callable[[], bool], make_room: Callable[[], Routine[None]]
    ) -> None:
        self._run, self._clock, self._is_unlisted, self._make_room = run, run.clock, is_unlisted, make_room
        self._enabled_by_default = enabled_by_default(member, opted_in=run.options.opted_in)
        self._waits = StreamWaits(run.options.poll_interval)
        self.subject = Subject(member.label, member.ref, replace(run.settings, is_resident=True))
        # A table is left out while its properties say that this run is not to work on it.
        self.is_left_out = self.is_converting = False
        self.changed_at = 0.0
        # About how much memory the table's eviction would free.
        self.cached_bytes = 0
        # The last poll's report, and the version of the last poll that could load the table.
        self._report: Report | None = None
        self._version: TableVersion | None = None
        self._indexed_through: int | None = None
        # If the last cycle took only a part of its backlog, the sequence number at which that backlog ends.
        # The rest waits for no trigger, and follows as soon as `--min-gap` allows.
        self._unfinished_through: int | None = None
        self._is_maintaining = self._is_logging = self._is_dropped = False
        # The changelog has waits of its own, so that its failures and those of a compaction do not delay each other.
        self._log_waits = StreamWaits(run.options.poll_interval)
        self._logged_version: TableVersion | None = None
        # The newest snapshot that may have events, as of the last poll and as of the changelog's last turn.
        self._last_change_id: int | None = None
        self._logged_change_id: int | None = None
        self._next_log_position_at = -math.inf
        # No maintenance was due at this version. The flag says whether compaction was considered.
        self._maintained: tuple[TableVersion | None, bool] | None = None
        # How many of the table's snapshots had expired when keys were last erased from its index, or at the first poll.
        self._erased_through: int | None = None
        self._next_erasure_at = self._next_urgent_expiry_at = -math.inf
        # The last report that looked at what holds history. Each poll's report repeats it.
        self._holds_report: Report | None = None
        # Polls do not load the changelog. They report its last known lag, or the age of a change seen since its turn.
        self._unlogged_since: float | None = None

    async def run(self) -> bool:
        """Returns once the table must be dropped: True if it is gone, and False if it was replaced or left out."""
        while True:
            started = self._clock.monotonic()
            # A table with an index is polled before the many that are idle or new.
            subject = replace(self.subject, priority=int(self._indexed_through is None))
            if self._unfinished_through is not None:
                subject = replace(subject, settings=replace(subject.settings, after_age=0.0))
            poll = await Poll(subject, self._enabled_by_default, self._indexed_through, self._run.has_one_table)
            if self._is_gone(poll) or self._must_start_afresh(poll):
                self._is_dropped = True
                return poll.version is None
            self._take_in(poll)
            if poll.report is None:  # The table is left out.
                await SleepUntil(self._clock.monotonic() + longest_poll_interval(self._run.options.poll_interval))
            elif poll.error:
                await SleepUntil(self._clock.monotonic() + self._waits.wait_after_failed_poll())
            else:
                await self._work(poll, poll.report)
                is_idle = not (poll.has_backlog or self._run.has_one_table)
                wait = self._waits.wait_after_poll(started - self.changed_at if is_idle else 0)
                await SleepUntil(started if poll.due and self._unfinished_through is not None else started + wait)

    async def evict(self) -> None:
        self.cached_bytes, self._indexed_through = 0, None
        await Forget(self.subject, is_dropped=False)

    def _is_gone(self, poll: PollResult) -> bool:
        if poll.error is None or poll.version is not None:
            return False
        # A catalog may also refuse access to a table that does not exist, so the listing counts too.
        return (poll.error.code == Code.TABLE_NOT_FOUND and self._version is not None) or self._is_unlisted()

    def _must_start_afresh(self, poll: PollResult) -> bool:
        is_replaced = bool(poll.version and self._version and poll.version.uuid != self._version.uuid)
        return is_replaced or (poll.report is None and self._report is not None)

    def _take_in(self, poll: PollResult) -> None:
        if poll.version and poll.version != self._version:
            self._version, self.changed_at = poll.version, self._clock.monotonic()
            if self._erased_through is None:
                self._erased_through = poll.version.expired_snapshots
        was_paused = self._report is not None and self._report.outcome == Outcome.PAUSED
        self._report, self.is_left_out = poll.report, poll.report is None
        if report := poll.report:
            self.subject = replace(self.subject, name=report.table)
            if poll.has_changelog:
                if poll.last_change_id != self._last_change_id and self._unlogged_since is None:
                    self._unlogged_since = self._clock.monotonic()
                self._last_change_id = poll.last_change_id
                lag = 0.0 if self._unlogged_since is None else self._clock.monotonic() - self._unlogged_since
                report = replace(report, changelog_lag_seconds=lag)
            if poll.publication:
                self._run.emit(Reported(poll.publication))
            is_news = report.error is not None or (report.outcome == Outcome.PAUSED and not was_paused)
            self._run.emit(Reported(report) if is_news else Polled(report.with_holds_of(self._holds_report)))

    async def _work(self, poll: PollResult, report: Report) -> None:
        cached_before = self.cached_bytes
        self.cached_bytes = max(cached_before, cached_bytes(poll.delete_files, has_pipeline=False))
        if poll.is_expiry_urgent and self._is_maintaining and self._clock.monotonic() >= self._next_urgent_expiry_at:
            await self._expire_urgently()
        if poll.may_log and not self._is_logging:
            await Spawn(self._log(poll))
        if (poll.may_compact or poll.may_expire or self._is_erasure_due(poll)) and not self._is_maintaining:
            await Spawn(self._maintain(poll))
        unfinished_through, self._unfinished_through = self._unfinished_through, None
        if poll.due is None:
            self._unfinished_through = unfinished_through if poll.has_backlog else None
            self._waits.nothing_due()
        elif poll.due.oldest_sequence_number > (unfinished_through or math.inf):
            # The unfinished backlog is done. What has arrived since was due only because this poll waived the triggers.
            self._waits.nothing_due()
        elif self._waits.may_convert(poll.due.oldest_backlog_digest, self._clock.monotonic()):
            self.cached_bytes = cached_bytes(poll.data_files + poll.delete_files, has_pipeline=True)
            await self._convert(poll.due, report, unfinished_through)
        if poll.due or self.cached_bytes > cached_before:
            await self._make_room()

    async def _convert(self, due: DueCycle, polled: Report, unfinished_through: int | None) -> None:
        self.is_converting = True
        report = await Convert(self.subject, polled, due.rows, due.only_publishes)
        self.is_converting = False
        self._waits.cycle_ended(due.oldest_backlog_digest, self._clock.monotonic())
        if report.error is None and self._version:
            self._indexed_through = self._version.sequence_number
            # The report of a commit gives a reason only if the cycle has left a part of its backlog.
            if report.outcome == Outcome.COMMITTED and report.reason is not None:
                self._unfinished_through = unfinished_through or self._version.sequence_number
        # The next poll finds out whether a table that has vanished is a failure.
        if report.error is None or report.error.code != Code.TABLE_NOT_FOUND:
            self._run.emit(Reported(report))

    def _is_erasure_due(self, poll: PollResult) -> bool:
        """Whether another tool has expired snapshots, whose keys the index may still hold."""
        if poll.version is None or self._erased_through is None or self._clock.monotonic() < self._next_erasure_at:
            return False
        return poll.version.expired_snapshots > self._erased_through

    async def _expire_urgently(self) -> None:
        """Expires between two cycles, because the table's maintenance is busy, queued, or waiting after a failure."""
        report = await Expire(self.subject, beside_cycles=False, trusts_last_poll=True, looks_for_alerts=False)
        if report.outcome != Outcome.COMMITTED:
            self._next_urgent_expiry_at = self._clock.monotonic() + _URGENT_EXPIRY_RETRY_SECONDS
        self._take_in_maintenance(report)

    def _take_in_maintenance(self, report: Report) -> None:
        if self._erased_through is not None:  # eqdv's own expiry erases the keys itself.
            self._erased_through += report.snapshots_expired
        if (lag := report.changelog_lag_seconds) is not None:
            self._unlogged_since = self._clock.monotonic() - lag if lag else None
        if report.history_held is not None:
            self._holds_report = report
        if not self._is_dropped and (report.actions or report.warnings):
            self._run.emit(Reported(replace(report, actions=report.actions or (Action.EXPIRE,))))

    async def _log(self, poll: PollResult) -> None:
        """New events give the changelog a turn at once. An unchanged table gives it one at times, for its retention."""
        now, has_events = self._clock.monotonic(), poll.last_change_id != self._logged_change_id
        is_position_due = poll.version != self._logged_version and now >= self._next_log_position_at
        if not (self._log_waits.takes_turn_for_alerts(now) or has_events or is_position_due):
            return
        self._is_logging, reports = True, list[Report]()
        await maintain_table(
            self.subject, reports.append, may_log=True, may_compact=False, may_expire=False, beside_cycles=True
        )
        for report in reports:
            self._take_in_maintenance(report)
        outcomes = [report.outcome for report in reports if report.actions]
        self._logged_version, self._logged_change_id = None if outcomes else poll.version, poll.last_change_id
        has_succeeded = all(outcome == Outcome.COMMITTED for outcome in outcomes)
        self._next_log_position_at = now + _LOG_POSITION_WAIT_SECONDS * has_succeeded
        await SleepUntil(self._clock.monotonic() + self._log_waits.wait_after_maintenance(outcomes, 0.0))
        self._is_logging = False

    async def _maintain(self, poll: PollResult) -> None:
        outcomes: list[Outcome] = []

        def on_report(report: Report) -> None:
            if report.actions:
                outcomes.append(report.outcome)
            self._take_in_maintenance(report)

        self._is_maintaining = True
        if poll.version and self._is_erasure_due(poll):
            self._erased_through = poll.version.expired_snapshots
            self._next_erasure_at = self._clock.monotonic() + _ERASURE_INTERVAL_SECONDS
            if (erased := await EraseKeys(self.subject, beside_cycles=True)).warnings or erased.error:
                on_report(erased)
        seconds = await maintain_table(
            self.subject,
            on_report,
            may_compact=poll.may_compact,
            may_expire=poll.may_expire,
            beside_cycles=True,
            is_unchanged=(poll.version, poll.may_compact) == self._maintained,
            looks_for_alerts=self._waits.takes_turn_for_alerts(self._clock.monotonic()),
        )
        self._maintained = None if outcomes else (poll.version, poll.may_compact)
        await SleepUntil(self._clock.monotonic() + self._waits.wait_after_maintenance(outcomes, seconds))
        self._is_maintaining = False
