"""A data file's column metrics, by the table's metrics modes.

Arrow's writer finds the bounds of every column chunk, so those of integers, times, and short text and binary values
are taken from the footer. Everything else is measured on the rows themselves.
"""

import math
import re
import struct
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from eqdv.tables.files.rewrite.schema import Field, RowSchema, dotted, leaves, parquet_columns, walk
from eqdv.tables.spec import values
from eqdv.tables.spec.metadata import Json, Metadata

_PREFIX = "write.metadata.metrics."
# A metrics mode is held as the length to which bounds are truncated: `none`, `counts`, `truncate(16)` and `full`.
_NONE, _COUNTS, _DEFAULT, _FULL = -1, 0, 16, sys.maxsize
_SURROGATES = range(0xD800, 0xE000)
_VARIABLE_LENGTH = ("string", "binary")
# The types whose bounds in a footer are exact, and have the form that Iceberg's have.
_BOUNDED_IN_FOOTER = frozenset(
    ("int", "long", "date", "time", "timestamp", "timestamptz", "timestamp_ns", "timestamptz_ns", *_VARIABLE_LENGTH)
)
# Arrow leaves a bound of over 4 KiB out of the footer.
_SHORT_VALUE_BYTES = 1024


class Measure(NamedTuple):
    """The counts and bounds of one column. The bounds leave out nulls and NaNs."""

    nulls: int = 0
    nans: int = 0
    lower: Any = None
    upper: Any = None

    def merge(self, other: "Measure") -> "Measure":
        bounds = [bound for bound in (*self[2:], *other[2:]) if bound is not None]
        lower, upper = (pick(bounds, key=_order, default=None) for pick in (min, max))
        return Measure(self.nulls + other.nulls, self.nans + other.nans, lower, upper)


# The measures of one row group or one file.
Measures = Mapping[Field, Measure]


def _order(bound: Any) -> Any:
    """A sort key that puts -0.0 before 0.0, as Iceberg does."""
    return (bound, math.copysign(1, bound)) if isinstance(bound, float) else bound


def measure(column: pa.Array | pa.ChunkedArray) -> Measure:
    if pa.types.is_floating(column.type):
        return _measure_floats(column)
    least, most = pc.min_max(column).values()
    return Measure(column.null_count, 0, _bound(least), _bound(most))


def _bound(scalar: pa.Scalar) -> Any:
    """Times are plain numbers, and text is bytes, since it may not be valid UTF-8."""
    if not scalar.is_valid:
        return None
    if pa.types.is_temporal(scalar.type):
        return scalar.value
    return scalar.as_buffer().to_pybytes() if pa.types.is_string(scalar.type) else scalar.as_py()


def _measure_floats(column: pa.Array | pa.ChunkedArray) -> Measure:
    present = (column.drop_null() if column.null_count else column).to_numpy()
    is_nan = np.isnan(present)
    numbers = present[~is_nan] if is_nan.any() else present
    if not len(numbers):
        return Measure(column.null_count, len(present))
    lower, upper = float(numbers.min()), float(numbers.max())
    # Iceberg puts -0.0 before 0.0, and NumPy takes whichever comes first.
    if lower == 0:
        lower = -0.0 if np.signbit(numbers).any() else 0.0
    if upper == 0:
        upper = -0.0 if np.signbit(numbers).all() else 0.0
    return Measure(column.null_count, len(present) - len(numbers), lower, upper)


class MetricsCollector:
    """Measures the columns for which a table keeps metrics, and encodes the results for a manifest entry."""

    def __init__(self, metadata: Metadata, schema: RowSchema, with_statistics: Collection[str]) -> None:
        """`with_statistics` has the paths of the Parquet columns whose bounds are in the footer."""
        columns, with_statistics = parquet_columns(schema.fields), set(with_statistics)
        self._fields = schema.fields
        self._modes = _modes(metadata, schema)
        self._column_ids = [fields[-1].id for _, fields in columns]
        # The fields whose bounds can be taken from the footer, each with the index of its Parquet column.
        self._in_footer = {
            fields[-1]: index
            for index, (path, fields) in enumerate(columns)
            if fields[-1].kind in _BOUNDED_IN_FOOTER and path in with_statistics
        }

    def measure(self, row_group: pa.Table) -> Measures:
        """The measures of a row group, less the bounds that `describe` will find in the footer."""
        return {
            field: self._measure_column(field, column)
            for field, column in _outside_lists(self._fields, row_group.columns)
            if self._modes[field.id] != _NONE
        }

    def _measure_column(self, field: Field, column: pa.ChunkedArray) -> Measure:
        # Variants have no order. Java orders UUIDs as two signed numbers and SQL as bytes, so even with the bounds of
        # a single value, `>` could skip a file wrongly.
        if field.kind in ("variant", "uuid"):
            return Measure(column.null_count)
        if field in self._in_footer and not (field.kind in _VARIABLE_LENGTH and _has_long_value(column)):
            return Measure(column.null_count)
        return measure(column)

    def _measure_file(self, field: Field, row_groups: Sequence[pq.RowGroupMetaData], parts: list[Measure]) -> Measure:
        """Merges a field's measures, of which there is one for each row group."""
        total = reduce(Measure.merge, parts)
        for row_group, part in zip(row_groups, parts, strict=True):
            if field in self._in_footer and part.lower is None and part.nulls < row_group.num_rows:
                statistics = row_group.column(self._in_footer[field]).statistics
                if statistics is None or not statistics.has_min_max:
                    return total._replace(lower=None, upper=None)
                total = total.merge(Measure(lower=statistics.min_raw, upper=statistics.max_raw))
        return total

    def describe(self, row_groups: Sequence[pq.RowGroupMetaData], measured: Sequence[Measures]) -> Json:
        """The metrics fields of a manifest entry, from the file's footer and the measures of each row group."""
        rows, column_sizes = sum(row_group.num_rows for row_group in row_groups), Counter[int]()
        for row_group in row_groups:
            for index, field_id in enumerate(self._column_ids):
                column_sizes[field_id] += row_group.column(index).total_compressed_size
        measures = {f: self._measure_file(f, row_groups, [part[f] for part in measured]) for f in measured[0]}
        bounded = {f: m for f, m in measures.items() if self._modes[f.id] > _COUNTS and _has_bounds(f, m)}
        maps: dict[str, dict[int, Any]] = {
            "column_sizes": {i: size for i, size in column_sizes.items() if self._modes[i] != _NONE},
            # Java skips a file for `x > 0` if its counts show only NaNs, although NaN is above every number.
            "value_counts": {f.id: rows for f, m in measures.items() if m.nans < rows},
            "null_value_counts": {f.id: m.nulls for f, m in measures.items()},
            "nan_value_counts": {f.id: m.nans for f, m in measures.items() if f.kind in values.FLOATS},
            "lower_bounds": {f.id: _lower(f, m.lower, self._modes[f.id]) for f, m in bounded.items()},
            "upper_bounds": {f.id: _upper(f, m.upper, self._modes[f.id]) for f, m in bounded.items()},
        }
        return {
            name: [{"key": key, "value": value} for key, value in by_id.items() if value is not None]
            for name, by_id in maps.items()
        }


def _has_long_value(column: pa.ChunkedArray) -> bool:
    return (pc.max(pc.binary_length(column)).as_py() or 0) > _SHORT_VALUE_BYTES


def _outside_lists(
    fields: Sequence[Field], arrays: Sequence[pa.ChunkedArray]
) -> Iterator[tuple[Field, pa.ChunkedArray]]:
    """The primitive fields that are in no list or map, with their values. Java keeps metrics of no others."""
    for field, array in zip(fields, arrays, strict=True):
        if field.type == "struct":
            yield from _outside_lists(field.children, array.flatten())
        elif not field.is_nested:
            yield field, array


def _modes(metadata: Metadata, schema: RowSchema) -> dict[int, int]:
    """The metrics mode of each primitive field by its id, as Java's `MetricsConfig` chooses it."""
    properties, paths = metadata.properties, leaves(schema.fields)
    default, inferred = _parse_mode(properties.get(f"{_PREFIX}default"), _DEFAULT), set()
    most = metadata.setting(f"{_PREFIX}max-inferred-column-defaults", int, 100)
    counted = [path for path in walk(schema.columns) if path[-1].type not in ("list", "map")]
    if f"{_PREFIX}default" not in properties and 0 <= most < len(counted):
        default, inferred = _NONE, set(list(_shallow_first(schema.columns))[:most])
    orders = metadata.json.get("sort-orders") or ()
    order = next((o["fields"] for o in orders if o["order-id"] == metadata.json.get("default-sort-order-id")), ())
    sorted_by = {key.get("source-id") for key in order if not key["transform"].startswith(("bucket", "void"))}
    modes = {}
    for path in paths:
        field_id = path[-1].id
        mode = _DEFAULT if field_id in inferred or (field_id in sorted_by and default <= _COUNTS) else default
        column_mode = properties.get(f"{_PREFIX}column.{dotted(path)}")
        modes[field_id] = mode if column_mode is None else _parse_mode(column_mode, default)
    return modes


def _shallow_first(fields: Sequence[Field]) -> Iterator[int]:
    """Field ids, in the order in which Java picks the columns that get metrics when a table has too many."""
    yield from (field.id for field in fields if not field.is_nested)
    for field in fields:
        yield from _shallow_first(field.children)


def _parse_mode(text: str | None, fallback: int) -> int:
    """Parses a metrics mode. An unknown one gives the fallback, as it does in Java."""
    word = (text or "").lower()
    if length := re.fullmatch(r"truncate\((0*[1-9]\d*)\)", word):
        return int(length[1])
    return {"none": _NONE, "counts": _COUNTS, "full": _FULL}.get(word, fallback)


def _has_bounds(field: Field, measured: Measure) -> bool:
    """Whether there are bounds by which no reader would skip the file wrongly."""
    if measured.lower is None:
        return False
    if field.kind == "string":
        return all(bound.decode(errors="ignore").encode() == bound for bound in (measured.lower, measured.upper))
    if field.kind in values.FLOATS:
        # In SQL, NaN is above every number and -0.0 equals 0.0. Iceberg's bounds allow for neither.
        return not measured.nans and _order(measured.upper) != _order(-0.0)
    return True


def _lower(field: Field, bound: Any, length: int) -> bytes:
    if field.kind == "string":
        return bytes(bound.decode()[:length].encode())
    return bytes(bound[:length]) if field.kind == "binary" else _encode(field, bound)


def _upper(field: Field, bound: Any, length: int) -> bytes | None:
    """The encoded upper bound. A truncated one is incremented in the last place that allows it, or else is None."""
    if field.kind not in _VARIABLE_LENGTH:
        return _encode(field, bound)
    is_text = field.kind == "string"
    units = list(map(ord, bound.decode())) if is_text else list(bound)
    if len(units) <= length:
        return bytes(bound)
    del units[length:]
    while units and units[-1] == (sys.maxunicode if is_text else 0xFF):
        units.pop()
    if not units:
        return None
    units[-1] = _SURROGATES.stop if units[-1] + 1 in _SURROGATES else units[-1] + 1
    return "".join(map(chr, units)).encode() if is_text else bytes(units)


def _encode(field: Field, bound: Any) -> bytes:
    if isinstance(bound, bytes):
        return bound
    if field.kind == "decimal":
        numerator, denominator = bound.as_integer_ratio()
        unscaled: int = numerator * 10 ** values.scale_of(field.type) // denominator
        return values.decimal_bound(unscaled)
    formats = {"boolean": "<?", "int": "<i", "date": "<i", "float": "<f", "double": "<d"}
    return struct.pack(formats.get(field.kind, "<q"), bound)
