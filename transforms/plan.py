"""The first stage, keyed by table: turn a trigger into the tasks of one cycle, or into a report that none is due.

The planner's state is Beam state, so a runner restores it together with the shards'. A plan that is replayed, or made
twice, finds its delete files gone and commits nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.transforms.userstate import BagStateSpec

from eqdv.tables.actions.convert.poll import poll
from eqdv.tables.common.errors import as_eqdv_error
from eqdv.transforms.job import Job, Stage
from eqdv.transforms.planning.cycle import Parallelism, PlannedCycle, plan_cycle
from eqdv.transforms.planning.state import PlannerState
from eqdv.transforms.protocol.messages import (
    Broadcast,
    DropState,
    Generation,
    IndexCommand,
    ToCommitter,
    ToPlanner,
    ToReader,
    ToShard,
    Trigger,
)
from eqdv.transforms.protocol.state import Bag, read_document, write_document
from eqdv.transforms.report import Outcome, Report, poll_report, with_publication
from eqdv.transforms.stage_events import CycleEnded, CyclePlanned
from eqdv.transforms.strategies.choice import strategy_for
from eqdv.transforms.strategies.kept import PlannerCache

# The tag of the output that becomes the side input of the readers and the shards.
CLEARS = "clears"


class PlanCycles(Stage):
    STATE = BagStateSpec("planner", beam.coders.BytesCoder())

    def __init__(self, job: Job, parallelism: Parallelism, *, streaming: bool, local: bool, broadcasts: bool) -> None:
        """`local` says that all stages share one disk. With `broadcasts`, CLEAR_INDEX is sent as a side input."""
        super().__init__(job)
        self._parallelism = parallelism
        self._streaming = streaming
        self._local = local
        self._broadcasts = broadcasts

    def process(
        self,
        element: tuple[str, ToPlanner],
        stored: Any = beam.DoFn.StateParam(STATE),  # noqa: B008
    ) -> Iterator[ToReader]:
        key, content = element[0], element[1].content
        document = read_document(stored)
        state = PlannerState.from_json(document) if document else PlannerState(Generation(key, 0))
        if isinstance(content, DropState):
            # Each shard keeps only the number of its generation, by which it recognises a late message.
            clear = IndexCommand.clear_before_reindex(None, Generation(key, state.generation.number + 1))
            yield from _to_shards(clear, range(state.state_keys))
            stored.clear()
            if content.closes_table:
                self._job.close(key)
        elif content is not None:  # It is None if another version of eqdv encoded the element.
            if document is None and self._broadcasts:
                # A stage waits for its side input, so the side input needs a value before the first element.
                yield _broadcast(IndexCommand.clear_before_reindex(None, state.generation))
            yield from self._on_trigger(key, content, state, stored)

    def _on_trigger(self, key: str, trigger: Trigger, state: PlannerState, stored: Bag[bytes]) -> Iterator[ToReader]:
        planned = self._plan(key, trigger, state)
        if isinstance(planned, Report):
            self._job.emit(CycleEnded(key, trigger.id, planned))
            yield ToReader.for_committer(key, ToCommitter(planned))
        elif (
            trigger.max_rows is not None
            and planned.rows_to_read + planned.commit.report.backlog_rows > trigger.max_rows
        ):
            # Nothing is stored or sent. The source triggers the table again, in the lane for large cycles.
            self._job.emit(CycleEnded(key, trigger.id, planned.commit.report, is_too_large=True))
        else:
            yield from self._clears(planned, state)
            write_document(stored, planned.state.to_json())
            self._job.emit(CyclePlanned(key, planned.rows_to_read))
            yield from planned.elements

    def _plan(self, key: str, trigger: Trigger, state: PlannerState) -> PlannedCycle | Report:
        """The cycle that is due, or a report of why there is none."""
        job, settings, started = self._job, trigger.settings, self._job.clock.time()
        report = Report(table=job.ref(key).name, outcome=Outcome.FAILED)
        try:
            table = job.open(key)
            age = trigger.max_metadata_age
            polled = poll(table, settings, None if age is None else table.loaded_within(age))
            report = poll_report(table, polled, started)
            if not polled.is_due:
                return with_publication(report, polled)
            cache, metadata = job.cache(key, PlannerCache), polled.backlog.metadata
            strategy = strategy_for(table, metadata, settings, cache, streaming=self._streaming, local=self._local)
            return plan_cycle(table, polled, strategy, self._parallelism, state, started, trigger.id)
        except Exception as error:
            seconds = job.clock.time() - started
            return replace(report, outcome=Outcome.FAILED, error=as_eqdv_error(error), seconds=seconds)

    def _clears(self, planned: PlannedCycle, before: PlannerState) -> Iterator[ToReader]:
        """Send CLEAR_INDEX to every shard, if the cycle begins a generation."""
        if (clear := planned.clear) is None:
            return
        if self._broadcasts:
            yield _broadcast(clear)
        # A side input is seen only together with an element. So shards that fall out of use get a keyed clear.
        shards_in_use = planned.state.state_keys
        first = shards_in_use if self._broadcasts else 0
        yield from _to_shards(clear, range(first, max(shards_in_use, before.state_keys)))


def _to_shards(clear: IndexCommand, shards: range) -> Iterator[ToReader]:
    return (ToReader(((clear.generation.table, shard), ToShard(clear))) for shard in shards)


def _broadcast(clear: IndexCommand) -> Any:
    return beam.pvalue.TaggedOutput(CLEARS, Broadcast(clear))
