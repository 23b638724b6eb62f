"""Adds up what a stream has done, and stops it once a table has failed too often."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.transforms.report import Action, Outcome, Report
from eqdv.transforms.scheduler.events import Event, Listener, Polled, Reported, TableDropped


@dataclass(frozen=True, kw_only=True)
class StreamSummary:
    # The tables that the stream has now.
    tables: tuple[str, ...] = ()
    commits: int = 0
    rows_deleted: int = 0
    # The tables and patterns that are failing now, each with its last error.
    failures: Mapping[str, EqdvError] = field(default_factory=dict)
    # The stream has ended, and left work that may yet commit: a cluster's job, or a request that hangs.
    may_run_on: bool = False


@dataclass
class _Failures:
    """The errors of one table that no later success has cleared."""

    conversion: EqdvError | None = None
    # By the actions that the failed report covered.
    maintenance: dict[tuple[Action, ...], EqdvError | None] = field(default_factory=dict)

    @property
    def first(self) -> EqdvError | None:
        return next(filter(None, (self.conversion, *self.maintenance.values())), None)


class Tally:
    """A listener that passes events on to `listener`, one at a time. If that raises, the stream is stopped too."""

    def __init__(
        self,
        listener: Listener,
        stop: threading.Event,
        *,
        max_failures: int | None = None,
        patterns: Collection[str] = (),
    ) -> None:
        # Why the stream was stopped, unless the caller stopped it.
        self.error: Exception | None = None
        self._listener, self._stop, self._max_failures, self._patterns = listener, stop, max_failures, patterns
        # `_counting` is never held while the listener runs, which may wait for a thread that asks for a summary.
        self._delivering, self._counting = threading.RLock(), threading.Lock()
        self._failures: dict[str, _Failures] = {}
        self._failures_in_a_row = Counter[str]()
        self._commits = self._rows_deleted = 0

    def __call__(self, event: Event) -> None:
        with self._delivering:
            with self._counting:
                if isinstance(event, Reported):
                    self._count_report(event.report)
                elif isinstance(event, Polled):
                    self._count_poll(event.report)
                elif isinstance(event, TableDropped):
                    del self._failures_in_a_row[event.table]
                    if self._failures.pop(event.table, None) is None:
                        return  # The listener has never heard of this table.
            try:
                self._listener(event)
            except Exception as error:
                self.end_with(error)

    def end_with(self, error: Exception) -> None:
        self.error = self.error or error
        self._stop.set()

    def summary(self) -> StreamSummary:
        with self._counting:
            errors = {name: table.first for name, table in sorted(self._failures.items())}
            return StreamSummary(
                tables=tuple(name for name in errors if name not in self._patterns),
                commits=self._commits,
                rows_deleted=self._rows_deleted,
                failures={name: error for name, error in errors.items() if error},
            )

    def _count_poll(self, report: Report) -> None:
        failures = self._failures.setdefault(report.table, _Failures())
        # While work is due, the stream may only be waiting to try a failed cycle again.
        if not report.leaves_work_due:
            failures.conversion = None
            del self._failures_in_a_row[report.table]

    def _count_report(self, report: Report) -> None:
        failures = self._failures.setdefault(report.table, _Failures())
        self._commits += report.commits
        self._rows_deleted += report.rows_deleted if report.outcome == Outcome.COMMITTED else 0
        if Action.CONVERT not in report.actions:
            failures.maintenance[report.actions] = report.error
            return
        failures.conversion = report.error
        if report.error is None:
            del self._failures_in_a_row[report.table]
        elif report.error.code != Code.CONFLICT:  # After a conflict, a stream simply plans again.
            self._failures_in_a_row[report.table] += 1
            if self._failures_in_a_row[report.table] == self._max_failures:
                self.end_with(report.error)
