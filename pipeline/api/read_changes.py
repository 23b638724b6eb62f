"""`ReadChanges`, the change feed as a Beam source."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os import PathLike
from typing import Any

import apache_beam as beam
import pyarrow as pa

from eqdv.pipeline.api.changes import SnapshotOrTime, feed_request
from eqdv.pipeline.inspection.json_lines import json_lines
from eqdv.pipeline.options import CatalogLike, Duration, Properties, TableLike, checked_value, table_ref
from eqdv.pipeline.runners.choice import check_runner, is_local
from eqdv.tables import value_types
from eqdv.tables.common.errors import Code, WrongArgument
from eqdv.transforms.read_changes import PlanChanges, PollChanges, ReadEvents

# Rows take many times the memory as dictionaries that they take in Arrow.
_ROWS_AT_ONCE = 4096


class ReadChanges(beam.PTransform):
    """Emits a table's change events, as dictionaries, or with `batched=True` as Arrow record batches.

    The arguments are those of `changes`. With `streaming=True` the table is polled every `poll_interval`, and the
    position is part of the runner's checkpoints. Events of different commits arrive in any order.

    In a dictionary, a value that no Python type can hold has the form that it has in JSON Lines.
    """

    def __init__(
        self,
        table: TableLike,
        *,
        from_: SnapshotOrTime | None = None,
        to: SnapshotOrTime | None = None,
        key: str | Iterable[str] = (),
        columns: str | Iterable[str] = (),
        net: bool = False,
        streaming: bool = False,
        poll_interval: Duration = 5.0,
        batched: bool = False,
        target_branch: str | None = None,
        index_location: str | PathLike[str] | None = None,
        memory_limit: int | str | None = None,
        catalog: CatalogLike = None,
        catalog_properties: Properties = None,
    ) -> None:
        super().__init__()
        self._ref = table_ref(table, catalog, catalog_properties)
        self._request = feed_request(from_, to, key, columns, net, target_branch, index_location, memory_limit)
        self._streaming = checked_value("streaming", streaming, value_types.SWITCH)
        self._batched = checked_value("batched", batched, value_types.SWITCH)
        self._poll_interval = checked_value("poll_interval", poll_interval)
        if self._streaming and to is not None:
            raise WrongArgument(Code.USAGE, "A stream has no end. Leave out either `to` or `streaming`.")

    def expand(self, begin: Any) -> Any:
        local = is_local(begin.pipeline.runner)
        plan: beam.DoFn = PlanChanges(self._ref, self._request)
        if self._streaming:
            check_runner(begin.pipeline, streaming=True)
            plan = PollChanges(self._ref, self._request, self._poll_interval, local=local)
        tasks = begin | "Start" >> beam.Impulse() | "Plan" >> beam.ParDo(plan)
        # Beam's in-process engine streams only while the whole graph fuses into one stage.
        if not (local and self._streaming):
            tasks |= "Spread" >> beam.Reshuffle()
        batches = tasks | "Read" >> beam.ParDo(ReadEvents(self._ref))
        return batches if self._batched else batches | "Rows" >> beam.FlatMap(_rows)


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        for values in zip(*map(_python_values, batch.slice(start, _ROWS_AT_ONCE).columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _python_values(column: pa.Array) -> list[Any]:
    """Python's `datetime` has neither nanoseconds nor the years beyond 9999, with which writers stand for infinity."""
    has_nanoseconds = _has_nanoseconds(column.type)
    if not has_nanoseconds:
        with suppress(OverflowError, ValueError):
            return list(column.to_pylist())
    if len(column) > 1 and not has_nanoseconds:
        return _python_values(column[: len(column) // 2]) + _python_values(column[len(column) // 2 :])
    return [json.loads(line)["value"] for line in json_lines(pa.record_batch([column], ["value"]))]


def _has_nanoseconds(kind: pa.DataType) -> bool:
    if pa.types.is_timestamp(kind):
        return bool(kind.unit == "ns")
    return any(_has_nanoseconds(kind.field(index).type) for index in range(kind.num_fields))
