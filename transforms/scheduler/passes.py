"""The routines of `convert`. A pass polls every table, and then takes those with work, the oldest backlog first."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from uuid import uuid4

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.patterns import Member
from eqdv.tables.table import TableRef
from eqdv.transforms.report import Outcome, Report
from eqdv.transforms.scheduler.admission import JobSlots, share_of_memory
from eqdv.transforms.scheduler.discovery import Discovery, enabled_by_default
from eqdv.transforms.scheduler.events import PassEnded, Polled, Reported, TableLeftOut
from eqdv.transforms.scheduler.executor import Subject, TaskLost
from eqdv.transforms.scheduler.maintenance import maintain_table
from eqdv.transforms.scheduler.routines import Gather, Run, SleepUntil
from eqdv.transforms.scheduler.tasks import Convert, DueCycle, HasSnapshot, Poll, PollResult
from eqdv.transforms.scheduler.watchdog import RunningTask

# A table's run gives up after other writers have spoiled this many plans.
_MOST_DROPPED_PLANS = 10
# `until_clean` gives up after this many cycles on deletes that arrived during the run.
_MOST_EXTRA_CYCLES = 10
_WRITER_IS_FASTER = "The writer is faster: every head had new equality deletes. Use a staging branch."
_PUBLISHED_WRONGLY = "The tag or the mirror still shows rows that a rollback or a replacement discarded. Run again."


class Passes:
    """Makes one pass over the tables, or one in each period of `every`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.admission = JobSlots(run.options.jobs)

    async def run(self) -> None:
        wanted, every = self._run.wanted, self._run.options.every
        while True:
            started = self._run.clock.monotonic()
            await self._make_pass(wanted)
            if every is None:
                return
            await SleepUntil(started + every)
            # New refs share no connection, cache or time limit with the pass before.
            wanted = [replace(ref, run_id=uuid4().hex) for ref in wanted]

    def stalled_seconds(self, running: Collection[RunningTask]) -> float:
        """A pass waits for its slowest table, so it has stalled once all its running tasks have."""
        return min((task.stalled_seconds for task in running), default=0.0)

    async def _make_pass(self, wanted: Sequence[TableRef]) -> None:
        run = self._run
        discovery = Discovery(wanted, run.settings)
        await Gather([discovery.refresh(pattern) for pattern in discovery.patterns])
        fleet = discovery.fleet()
        for pattern, error in fleet.errors.items():
            run.emit(Reported(Report(table=pattern, outcome=Outcome.FAILED, error=error)))

        tables = [_TableInPass(run, member) for member in fleet.members]
        has_work = await Gather([table.poll() for table in tables])
        due = [table for table, wants_turn in zip(tables, has_work, strict=True) if wants_turn]
        due.sort(key=lambda table: table.oldest_change_at)
        side_by_side = min(run.options.jobs, len(due))
        await Gather([table.work(priority, side_by_side) for priority, table in enumerate(due)])
        run.emit(PassEnded())


class _TableInPass:
    """One table's part of a pass. It ends with one report, which adds up all the steps."""

    def __init__(self, run: Run, member: Member) -> None:
        self._run, self._member = run, member
        is_resident = run.options.every is not None and not run.options.until_clean
        self._subject = Subject(member.label, member.ref, replace(run.settings, is_resident=is_resident))
        self._total = Report(table=member.label, outcome=Outcome.NOTHING_TO_DO)
        self._poll = PollResult(None)
        # The reports of what the polls have committed. They are added last, since `_total` tells of the cycles.
        self._publications: list[Report] = []
        # A time, since the ages that polls find at different times would not compare.
        self.oldest_change_at = 0.0

    async def poll(self) -> bool:
        """Returns whether the table has work. If it has none, its part is over."""
        run = self._run
        enabled = enabled_by_default(self._member, opted_in=run.options.opted_in)
        task = Poll(self._subject, enabled, resolves_name=run.has_one_table)
        try:
            poll = await self._take_poll(task)
        except TaskLost as error:
            self._poll = poll = PollResult(task.failure(error, error.seconds))
        if poll.report is None:
            run.emit(TableLeftOut(self._member.label))
        elif poll.due or poll.may_compact or poll.may_expire or poll.may_log or poll.is_published_wrongly:
            self._subject = replace(self._subject, name=poll.report.table)
            self.oldest_change_at = run.clock.time() - poll.report.lag_seconds
            if poll.due and run.options.every is not None:
                run.emit(Polled(poll.report))
            return True
        else:
            self._report(poll.report)
        return False

    async def _take_poll(self, task: Poll) -> PollResult:
        self._poll = await task
        self._publications += filter(None, [self._poll.publication])
        return self._poll

    def _report(self, report: Report) -> None:
        last = report.snapshot_id
        for publication in self._publications:
            report = report.then(publication)
        self._run.emit(Reported(replace(report, snapshot_id=last or report.snapshot_id)))

    async def work(self, priority: int, side_by_side: int) -> None:
        settings = share_of_memory(self._subject.settings, side_by_side)
        self._subject = replace(self._subject, settings=settings, priority=priority)
        may_log = self._poll.may_log  # A poll between two cycles may fall within `--min-gap`.
        try:
            await self._convert()
            if self._total.error is None:
                poll = self._poll
                await maintain_table(
                    self._subject, self._add, may_log=may_log, may_compact=poll.may_compact, may_expire=poll.may_expire
                )
        except TaskLost as error:
            # Until a cycle has committed, the poll's report is what describes the backlog.
            known = self._total if self._total.commits else self._total.then(self._poll.report or self._total)
            seconds = known.seconds + error.seconds
            self._total = replace(known, outcome=Outcome.FAILED, error=error, reason=None, seconds=seconds)
        self._report(self._total)

    def _add(self, step: Report) -> None:
        self._total = self._total.then(step)

    async def _convert(self) -> None:
        """Run cycles until the backlog that the first poll saw is gone. A large one takes several."""
        dropped_plans = extra_cycles = 0
        first_sequence_number = self._poll.version.sequence_number if self._poll.version else 0
        while (polled := self._poll.report) and (due := self._poll.due):
            must_end_clean = self._run.options.until_clean or self._poll.is_published_wrongly
            # What arrives during the run is left for the next one, or a busy writer would keep the run going.
            if self._total.commits and due.oldest_sequence_number > first_sequence_number:
                extra_cycles += 1
                if not must_end_clean or extra_cycles > _MOST_EXTRA_CYCLES:
                    polled = replace(polled, reason=_WRITER_IS_FASTER if must_end_clean else None)
                    break

            cycle = await Convert(self._subject, polled, due.rows, due.only_publishes)
            cycle = replace(cycle, seconds=cycle.seconds + polled.seconds)
            if await self._was_overtaken(due, cycle) and (dropped_plans := dropped_plans + 1) < _MOST_DROPPED_PLANS:
                self._add(replace(cycle, outcome=Outcome.NOTHING_TO_DO, error=None))
            else:
                self._add(cycle)
                has_more = cycle.reason is not None or (must_end_clean and cycle.equality_delete_files_remaining)
                if cycle.outcome != Outcome.COMMITTED or not (has_more or self._poll.is_published_wrongly):
                    return
            # Once a trigger has fired, the rest of the backlog waits for no other.
            await self._take_poll(Poll(replace(self._subject, settings=self._subject.settings.without_triggers())))
        if polled and self._poll.is_published_wrongly and not polled.error:
            polled = replace(polled, outcome=Outcome.FAILED, error=EqdvError(Code.CONFLICT, _PUBLISHED_WRONGLY))
        if polled:
            self._add(polled)

    async def _was_overtaken(self, due: DueCycle, cycle: Report) -> bool:
        """Whether a cycle came to nothing because of other writers, so that a new plan may succeed."""
        if cycle.error is None or cycle.commits:
            return cycle.outcome == Outcome.NOTHING_TO_DO and cycle.reason is not None
        if cycle.error.may_be_missing and due.head_snapshot_id is not None:
            # A snapshot's files go when it expires.
            return not await HasSnapshot(self._subject, due.head_snapshot_id)
        return cycle.error.code == Code.CONFLICT
