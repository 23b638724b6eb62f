"""Read columns of an Avro file. Avro stores rows, so the whole file is fetched, some blocks at a time."""

import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa

from eqdv.tables.common.batching import batches_within
from eqdv.tables.common.memory import check_fits
from eqdv.tables.files import allowed
from eqdv.tables.files.avro_columns import ColumnDecoder
from eqdv.tables.files.batches import batch_bytes, split
from eqdv.tables.files.projection import Batch, KeyProjection, Scanned
from eqdv.tables.files.stored import FileSchema, StoredField, has_ids, is_variant_layout, marks_hybrid_calendar
from eqdv.tables.spec import avro, limits
from eqdv.tables.spec.columns import Column
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.metadata import Json

# A byte of a block may become this many in an Arrow array, and this many as Python objects.
_GROWTH_IN_ARROW, _GROWTH_IN_PYTHON = 8, 64
# fastavro decodes fewer bytes than this in a small part of the time that it takes to import Polars.
_LEAST_BYTES_FOR_POLARS = 1 << 16
# The logical types that Avro's Java library knows. It ignores any other, such as Hive's `varchar`.
_LOGICAL_TYPES = {
    *("decimal", "big-decimal", "uuid", "date", "duration", "time-millis", "time-micros"),
    *(f"{prefix}timestamp-{unit}" for prefix in ("", "local-") for unit in ("millis", "micros", "nanos")),
}
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.large_binary(),
    "bytes": pa.large_binary(),
    "fixed": pa.large_binary(),
    "fixed uuid": pa.large_binary(),
    "int date": pa.date32(),
    "long time-micros": pa.time64("us"),
    "long timestamp-millis": pa.timestamp("ms"),
    "long timestamp-micros": pa.timestamp("us"),
    "long timestamp-nanos": pa.timestamp("ns"),
}


class AvroFile:
    """An open Avro data or delete file."""

    def __init__(self, source: pa.NativeFile, file: ContentFile) -> None:
        self.size: int = source.size()
        data = source.read() if self.size <= limits.AVRO_HEADER_BYTES else io.BufferedReader(source, 8 * limits.MIB)
        self._container = avro.Container(data, file.path)
        self._record = json.loads(self._container.schema)
        fields = _field("", None, self._record, avro.named_types(self._record)).children
        self.schema = FileSchema(file, fields, has_ids(fields), marks_hybrid_calendar(self._container.header))

    def batches(
        self, paths: Sequence[Sequence[StoredField]], most_rows: int, memory: int
    ) -> Iterator[tuple[list[pa.Array], int]]:
        """The last field of each path, in batches that are decoded within `memory`, each with its number of rows."""
        file, total, most_bytes = self.schema.file, 0, batch_bytes(memory)
        for columns, rows in self._decode(paths, most_bytes, memory):
            total += rows
            yield from split(columns, rows, most_rows, most_bytes)
        # A file that is cut between two blocks is still valid Avro. Either figure alone may be a writer's mistake.
        if total < file.record_count and self.size < file.size:
            raise ValueError(
                f"it is cut short: it holds {total:,} rows in {self.size:,} bytes, "
                f"and its manifest says {file.record_count:,} in {file.size:,}"
            )

    def _decode(
        self, paths: Sequence[Sequence[StoredField]], most_bytes: int, memory: int
    ) -> Iterator[tuple[list[pa.Array], int]]:
        places = [self.schema.fields.index(path[0]) for path in paths]
        for_arrow, for_python = most_bytes // _GROWTH_IN_ARROW, most_bytes // _GROWTH_IN_PYTHON
        decoder = cache(partial(ColumnDecoder.of, self._record, places))
        for blocks in _gathered(self._container.inflated_blocks(), for_arrow):
            size = sum(len(block) for _, block in blocks)
            # A block is held as it is stored, and twice while it is inflated.
            check_fits(f"Decoding a block of {self.schema.file.path}", 3 * size, memory)
            is_worthwhile = _LEAST_BYTES_FOR_POLARS <= size <= most_bytes
            if is_worthwhile and (fast := decoder()) and (arrays := fast.decode(blocks)) is not None:
                typed = [_typed(array, path[0]) for array, path in zip(arrays, paths, strict=True)]
                yield typed, sum(count for count, _ in blocks)
                continue
            for few in _gathered(blocks, for_python):
                decoded = (records for block in few for records in self._container.decode(*block, for_python))
                for records in decoded if len(few) == 1 else [list(chain.from_iterable(decoded))]:
                    yield [fetch_field(records, path) for path in paths], len(records)


def _gathered(blocks: Iterable[tuple[int, bytes]], most_bytes: int) -> Iterator[list[tuple[int, bytes]]]:
    """Runs of blocks. A run is larger than `most_bytes` only if it is one block."""
    return batches_within(blocks, lambda block: len(block[1]), most_bytes)


def read_avro(
    source: pa.NativeFile, file: ContentFile, columns: Sequence[Column], memory: int
) -> Generator[Batch, None, Scanned]:
    opened = AvroFile(source, file)
    keys = KeyProjection(columns, opened.schema)
    rows = yield from keys.apply(opened.batches(keys.paths, keys.most_rows, memory))
    return Scanned(rows, opened.size)


def _typed(array: pa.Array, field: StoredField) -> pa.Array:
    """A column from `ColumnDecoder`, in the type that `_to_array` gives it."""
    if field.type not in _ARROW_TYPES:
        return _to_array(array.to_pylist(), field)
    return (array.cast(pa.int32()) if field.type == "int date" else array).view(_ARROW_TYPES[field.type])


def fetch_field(records: list[Any], path: Sequence[StoredField]) -> pa.Array:
    """The values of the last field of a path through records. A map comes as a list of pairs."""
    for field in path:
        records = [None if record is None else record[field.name] for record in records]
    return _to_array(records, path[-1])


def _to_array(cells: list[Any], field: StoredField) -> pa.Array:
    if field.type not in allowed.LISTED["avro"]:  # It is always null, or the table has dropped it.
        return pa.nulls(len(cells))
    if field.type in ("struct", "variant"):
        members = [fetch_field(cells, [child]) for child in field.children]
        return pa.StructArray.from_arrays(members, [child.name for child in field.children], mask=_nulls(cells))
    if field.type in ("list", "map"):
        if field.type == "map":
            cells = [cell if cell is None else _pairs(cell) for cell in cells]
        item = field.children[0] if field.type == "list" else field._replace(type="struct")
        items = _to_array(list(chain.from_iterable(cell or () for cell in cells)), item)
        offsets = pa.array([0, *accumulate(len(cell or ()) for cell in cells)], pa.int32())
        return pa.ListArray.from_arrays(offsets, items, mask=_nulls(cells))
    if field.type.endswith("decimal"):
        unscaled = (None if cell is None else int.from_bytes(cell, "big", signed=True) for cell in cells)
        decimals = [None if number is None else Decimal(f"{number}e{-(field.scale or 0)}") for number in unscaled]
        return pa.array(decimals, pa.decimal128(38, field.scale))
    try:
        return pa.array(cells, _ARROW_TYPES[field.type])
    except UnicodeEncodeError:  # Text that is not UTF-8 stays as it is.
        return pa.array([cell and cell.encode(errors="surrogateescape") for cell in cells], pa.large_binary())


def _pairs(stored: Json | list[Json]) -> list[Json]:
    """Iceberg stores a map as an array of records, unless its keys are strings."""
    return [{"key": key, "value": value} for key, value in stored.items()] if isinstance(stored, dict) else stored


def _nulls(cells: Sequence[Any]) -> pa.Array:
    return pa.array([cell is None for cell in cells], pa.bool_())


def _field(name: str, field_id: int | str | None, avro_type: Any, named: dict[str, Json]) -> StoredField:
    field = StoredField(name, allowed.ALWAYS_NULL, None if field_id is None else int(field_id))
    branches = [branch for branch in (avro_type if isinstance(avro_type, list) else [avro_type]) if branch != "null"]
    if len(branches) != 1:
        return field._replace(type="a union") if branches else field
    (branch,) = branches
    described: Json = branch if isinstance(branch, dict) else named.get(branch.split(".")[-1], {"type": branch})
    kind, logical = described["type"], described.get("logicalType")
    if kind == "record":
        members = tuple(_field(m["name"], m.get("field-id"), m["type"], named) for m in described["fields"])
        is_variant = logical == "variant" and is_variant_layout(members, "bytes")
        return field._replace(type="variant" if is_variant else "struct", children=members)
    if kind == "map":
        key = _field("key", described.get("key-id"), "string", named)
        value = _field("value", described.get("value-id"), described["values"], named)
        return field._replace(type="map", children=(key, value))
    if kind == "array":
        element = _field("element", described.get("element-id"), described["items"], named)
        if logical == "map" and [child.name for child in element.children] == ["key", "value"]:
            return field._replace(type="map", children=element.children)
        return field._replace(type="list", children=(element,))
    stored_type = f"{kind} {logical}" if logical in _LOGICAL_TYPES else str(kind)
    return field._replace(type=stored_type, length=described.get("size"), scale=described.get("scale", 0))
