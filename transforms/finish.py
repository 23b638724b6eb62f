"""The step after the commit in a user's pipeline where no scheduler runs: retry, maintain, and fail if need be."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec

from eqdv.tables.actions.convert.poll import poll
from eqdv.tables.common.errors import Code, as_eqdv_error
from eqdv.tables.settings import Settings
from eqdv.transforms.commit import commit_cycle
from eqdv.transforms.job import Job
from eqdv.transforms.metrics import publish_report
from eqdv.transforms.planning.cycle import LOCAL, plan_cycle
from eqdv.transforms.planning.state import PlannerState
from eqdv.transforms.protocol.findings import Findings
from eqdv.transforms.protocol.messages import Generation
from eqdv.transforms.report import Outcome, Report, poll_report, with_publication
from eqdv.transforms.scheduler.maintenance import maintain
from eqdv.transforms.strategies.choice import FilteredJoin

_MOST_NEW_PLANS = 3


class FinishCycle(beam.DoFn):
    """Takes each cycle's report, keyed by table, and emits it with the compaction and the expiry added.

    It fails the pipeline after `max_failures` failed cycles in a row, unless that is None.
    """

    FAILURES = ReadModifyWriteStateSpec("failures", beam.coders.VarIntCoder())

    def __init__(self, job: Job, settings: Settings, max_failures: int | None, *, streaming: bool) -> None:
        self._job = job
        self._settings = settings
        self._max_failures = max_failures
        self._streaming = streaming

    def process(
        self,
        element: tuple[str, Report],
        failures: Any = beam.DoFn.StateParam(FAILURES),  # noqa: B008
    ) -> Iterator[Report]:
        key, report = element
        # The cycles of two windows may overlap, so that the first removes delete files that the second has planned on.
        # No later trigger may come, and the graph has no edge back to the planner. So this worker converts the rest.
        for _ in range(_MOST_NEW_PLANS):
            if report.error and report.error.code == Code.CONFLICT and not report.commits:
                report = self._convert_here(key)
        if report.error is None:
            for step in maintain(self._job.ref(key), self._settings):
                report = report.then(step)
        publish_report(report)
        if not self._streaming:
            self._job.close(key)
        count = (failures.read() or 0) + 1 if report.error else 0
        failures.write(count)
        if report.error and self._max_failures is not None and count >= self._max_failures:
            raise report.error
        yield report

    def _convert_here(self, key: str) -> Report:
        """Plan a cycle, and have the commit resolve all its files, without the other stages."""
        job, started = self._job, self._job.clock.time()
        try:
            table = job.open(key)
            polled = poll(table, self._settings.without_triggers())
            if not polled.is_due:
                return with_publication(poll_report(table, polled, started), polled)
            planned = plan_cycle(table, polled, FilteredJoin(), LOCAL, PlannerState(Generation(key, 0)), started, 0)
        except Exception as error:
            return Report(table=job.ref(key).name, outcome=Outcome.FAILED, error=as_eqdv_error(error))
        return commit_cycle(lambda: table, planned.commit, Findings(missed=None), job)
