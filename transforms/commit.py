"""The last stage, keyed by table: gather the writers' files, and commit them.

The plan fixes the id of the new snapshot. So a cycle that is replayed after its commit finds that snapshot in the
table, and does nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from eqdv.tables.actions.convert.converter import Converter
from eqdv.tables.actions.convert.coverage import Resolved
from eqdv.tables.common.commit_count import counting_commits
from eqdv.tables.common.errors import Code, EqdvError, as_eqdv_error
from eqdv.tables.table import Table
from eqdv.transforms.job import Job, Stage
from eqdv.transforms.keys.resolver import Resolver
from eqdv.transforms.protocol.coders import StateCoder
from eqdv.transforms.protocol.findings import Findings
from eqdv.transforms.protocol.inbox import Inbox
from eqdv.transforms.protocol.messages import CommitTask, CommitterBody, CycleLost, Message, ToCommitter
from eqdv.transforms.protocol.spill import SpillingBag
from eqdv.transforms.report import Action, Outcome, Report, paused_reason
from eqdv.transforms.stage_events import CycleEnded


def commit_cycle(open_table: Callable[[], Table], plan: CommitTask, found: Findings, job: Job) -> Report:
    """Resolve the files that the findings do not cover, and commit. A failure is returned as a report too."""
    report = replace(
        plan.report,
        data_files_read=plan.report.data_files_read + found.files_read,
        data_files_skipped=plan.report.data_files_skipped - found.files_read,
        bytes_read=found.bytes_read,
        index_bytes=found.index_bytes,
        warnings=(*plan.report.warnings, *filter(None, [found.warning])),
    )
    try:
        table = open_table()
        with counting_commits(table.name) as count:
            report = _commit(table, plan, found, report, job.submitted_at)
        if not report.commits:  # A mirror may have caught up, although the conversion came to nothing.
            report = report.having_committed(count, Action.PUBLISH)
    except Exception as error:
        failure = as_eqdv_error(error)
        report = replace(
            report, outcome=Outcome.FAILED, error=failure, reason=None, conflicts=int(failure.code == Code.CONFLICT)
        )
    return replace(report, seconds=job.clock.time() - plan.started)


def _commit(table: Table, plan: CommitTask, found: Findings, report: Report, running_since: float) -> Report:
    conversion, late = plan.conversion, Resolver(table.storage, plan.budget)
    missed = None if found.missed is None else set(found.missed)
    resolved = Resolved(table, conversion, found.positions, missed, late, found.written, running_since)
    result = Converter(
        table, conversion, resolved, plan.options, plan.budget, owns_written=plan.is_delivered_once
    ).commit()
    remaining = result.counts.equality_delete_files_remaining
    if result.paused_until:
        return replace(report, outcome=Outcome.PAUSED, reason=paused_reason(result.paused_until))
    if not result.is_committed and not plan.options.dry_run:
        return replace(report, equality_delete_files_remaining=remaining, reason="Another commit did this work first.")
    return replace(
        replace(report, **vars(result.counts)),
        outcome=Outcome.COMMITTED if result.is_committed else Outcome.DRY_RUN,
        snapshot_id=conversion.snapshot_id if result.is_committed else None,
        commits=int(result.is_committed),
        conflicts=result.lost_swaps,
        error=result.mirror_error,
        warnings=(*report.warnings, *filter(None, [result.warning])),
        actions=(*report.actions, Action.PUBLISH) if result.has_only_published else report.actions,
        is_deferred=result.has_only_published or None,
        equality_delete_files_remaining=remaining + plan.delete_files_left_staged,
        data_files_read=report.data_files_read + len(late.paths_read.difference(missed or ())),
        bytes_read=report.bytes_read + late.bytes_read,
    )


def _lost(table: str) -> Report:
    message = "A part of the cycle's work was lost from the job's state or the index's folder. It will be done again."
    return Report(table=table, outcome=Outcome.FAILED, error=EqdvError(Code.STORAGE, message))


class CommitPositions(Stage):
    """Emits one report for each trigger. A cycle that a later one overtakes is dropped, and has no report."""

    INBOX = ReadModifyWriteStateSpec("inbox", StateCoder())
    MESSAGES = BagStateSpec("messages", StateCoder())

    def process(
        self,
        element: tuple[str, ToCommitter],
        state: Any = beam.DoFn.StateParam(INBOX),  # noqa: B008
        messages: Any = beam.DoFn.StateParam(MESSAGES),  # noqa: B008
    ) -> Iterator[Report]:
        table, content, job = element[0], element[1].content, self._job
        if isinstance(content, Report):
            yield content
        elif content is not None:
            spilling = SpillingBag(messages, partial(job.open, table), ("commit", 0), job.clock)
            inbox = Inbox[CommitterBody](state, spilling, in_order=False)
            lost = [content] if isinstance(content, CycleLost) and inbox.abandon(content.cycle) else []
            for ready in inbox.accept(content) if isinstance(content, Message) else lost:
                if isinstance(ready, CycleLost):
                    cycle, report = ready.cycle, _lost(job.ref(table).name)
                else:
                    cycle, report = ready[0].cycle, self._commit(table, ready)
                job.emit(CycleEnded(table, cycle.trigger_id, report))
                yield report

    def _commit(self, table: str, messages: Sequence[Message[CommitterBody]]) -> Report:
        plan = next(message.body for message in messages if isinstance(message.body, CommitTask))
        found = Findings.of([message.body for message in messages if isinstance(message.body, Findings)])
        return commit_cycle(partial(self._job.open, table), plan, found, self._job)
