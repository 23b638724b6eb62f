"""The stages of `ReadChanges`: plan the change feed's tasks, once or at every poll, and read each on any worker."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from apache_beam.io.watermark_estimators import WalltimeWatermarkEstimator
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Duration, Timestamp

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.table import TableRef
from eqdv.transforms.changes.request import FeedRequest, FeedTask

_POSITION_VERSION = 1

_log = logging.getLogger(__name__)


class _OnTable(beam.DoFn):
    """Each copy of the DoFn opens the table for itself, since a table's caches serve one thread."""

    def __init__(self, ref: TableRef) -> None:
        self._ref = ref

    def setup(self) -> None:
        self._table = self._ref.open_apart()


class PlanChanges(_OnTable):
    """Emits the tasks of a request. Apply it to an impulse."""

    def __init__(self, ref: TableRef, request: FeedRequest) -> None:
        super().__init__(ref)
        self._request = request

    def process(self, _: bytes) -> Iterator[FeedTask]:
        task, _snapshot_id = self._request.plan(self._table, self._table.load())
        yield from task.split()


class FeedPosition(NamedTuple):
    """The restriction of `PollChanges`, and all that the source keeps in a runner's checkpoints."""

    # The last snapshot whose tasks have been emitted. None until there is one.
    snapshot_id: int | None = None
    has_polled: bool = False
    # Whether a checkpoint has handed everything after it to another bundle.
    is_closed: bool = False


class _PositionCoder(beam.coders.Coder):
    """Stores a position as versioned JSON, so that a savepoint outlives an upgrade of eqdv."""

    def encode(self, value: FeedPosition) -> bytes:
        return json.dumps({"version": _POSITION_VERSION, **value._asdict()}).encode()

    def decode(self, encoded: bytes) -> FeedPosition:
        fields = json.loads(encoded)
        if fields.pop("version") != _POSITION_VERSION:
            raise EqdvError(Code.UNSUPPORTED, "A newer release of eqdv wrote this checkpoint. Use that release.")
        return FeedPosition(**fields)

    def is_deterministic(self) -> bool:
        return True


class _PositionTracker(RestrictionTracker):
    def __init__(self, position: FeedPosition) -> None:
        self._position = position

    def current_restriction(self) -> FeedPosition:
        return self._position

    def try_claim(self, snapshot_id: int | None) -> bool:
        if not self._position.is_closed:
            self._position = FeedPosition(snapshot_id, has_polled=True)
        return not self._position.is_closed

    def try_split(self, fraction_of_remainder: float) -> tuple[FeedPosition, FeedPosition] | None:
        """Splits only to checkpoint, since commits that have yet to be made cannot be shared out."""
        if fraction_of_remainder or self._position.is_closed:
            return None
        residual, self._position = self._position, self._position._replace(is_closed=True)
        return self._position, residual

    def check_done(self) -> bool:
        return self._position.is_closed

    def current_progress(self) -> RestrictionProgress:
        return RestrictionProgress(completed=0, remaining=1)

    def is_bounded(self) -> bool:
        return False


class _Positions(beam.RestrictionProvider):
    def initial_restriction(self, element: object) -> FeedPosition:
        return FeedPosition()

    def create_tracker(self, restriction: FeedPosition) -> _PositionTracker:
        return _PositionTracker(restriction)

    def restriction_coder(self) -> _PositionCoder:
        return _PositionCoder()

    def restriction_size(self, element: object, restriction: FeedPosition) -> int:
        return 1

    def truncate(self, element: object, restriction: FeedPosition) -> None:
        """Draining the job ends the source."""


class PollChanges(_OnTable):
    """An unbounded splittable DoFn that emits the tasks for the commits since its last poll. Apply it to an impulse.

    The request is not the element, which a runner would store. So a restored job reads what its new code asks for.
    """

    def __init__(self, ref: TableRef, request: FeedRequest, poll_interval: float, *, local: bool) -> None:
        super().__init__(ref)
        self._request = request
        self._poll_interval = poll_interval
        self._local = local

    @beam.DoFn.unbounded_per_element()  # type: ignore[untyped-decorator]
    def process(
        self,
        _: bytes,
        tracker: Any = beam.DoFn.RestrictionParam(_Positions()),  # noqa: B008
        _watermark: Any = beam.DoFn.WatermarkEstimatorParam(WalltimeWatermarkEstimator.default_provider()),  # noqa: B008
    ) -> Iterator[Any]:
        position = tracker.current_restriction()
        # Beam's in-process engine resumes at once, whatever delay it is asked for. The wait comes before the poll,
        # because Prism passes a bundle's output on only when the bundle ends.
        if self._local and position.has_polled:
            self._ref.clock.sleep(self._poll_interval)
        tasks, snapshot_id = self._poll(position)
        if not tracker.try_claim(snapshot_id):
            return
        yield from (TimestampedValue(task, Timestamp.now()) for task in tasks)
        tracker.defer_remainder(Duration(0 if self._local else self._poll_interval))

    def _poll(self, position: FeedPosition) -> tuple[list[FeedTask], int | None]:
        """The new tasks, and the snapshot that they end with. Once a poll has succeeded, an outage only delays them."""
        request = self._request if position.snapshot_id is None else replace(self._request, start=position.snapshot_id)
        try:
            task, snapshot_id = request.plan(self._table, self._table.load())
        except EqdvError as error:
            if not (error.retryable and position.has_polled):
                raise
            _log.warning("The changes of %s cannot be polled, and will be polled again: %s", self._table.name, error)
            return [], position.snapshot_id
        return list(task.split()), snapshot_id


class ReadEvents(_OnTable):
    def process(self, task: FeedTask) -> Iterator[pa.RecordBatch]:
        yield from task.open(self._table, self._table.load()).batches(task.commits)
