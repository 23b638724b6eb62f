"""The fields of a rewritten file, and their Arrow types."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa
from pyiceberg.schema import make_compatible_name

from eqdv.tables.spec import values
from eqdv.tables.spec.columns import NAME_MAPPING, Column, Step, field_paths, parse_mapping
from eqdv.tables.spec.metadata import Json, Metadata

FIELD_ID = b"PARQUET:field_id"

_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "string": pa.string(),
    "uuid": pa.uuid(),
    "binary": pa.binary(),
    # A variant that is not shredded. Its two parts have no field ids.
    "variant": pa.struct([pa.field("metadata", pa.binary(), False), pa.field("value", pa.binary(), False)]),
}
_NESTED = ("struct", "list", "map")
_sanitized = lru_cache(maxsize=1 << 14)(make_compatible_name)


class Field(NamedTuple):
    """A field of the table's schema, at any depth. A list has one child, and a map has two."""

    id: int
    name: str
    # A primitive type's name, `struct`, `list` or `map`.
    type: str
    is_required: bool = False
    children: tuple["Field", ...] = ()
    # The initial default, as JSON.
    default: Any = None
    # Added to its name in a file, where a sibling would have the same one. Readers find columns by id.
    name_suffix: str = ""

    def __hash__(self) -> int:
        """A struct's default is a dictionary, which has no hash."""
        return self.id

    @property
    def name_in_file(self) -> str:
        return _sanitized(self.name) + self.name_suffix

    @property
    def kind(self) -> str:
        return values.kind_of(self.type)

    @property
    def is_nested(self) -> bool:
        return self.type in _NESTED

    @property
    def column(self) -> Column:
        return Column(self.name, self.type, (Step(self.id),))


ROW_ID = Field(2147483540, "_row_id", "long")
LAST_UPDATED = Field(2147483539, "_last_updated_sequence_number", "long")


class RowSchema(NamedTuple):
    """The schema that a compaction reads rows into, and writes them with."""

    columns: tuple[Field, ...]
    # Whether files also store the row lineage columns of format version 3.
    has_lineage: bool
    # The table's name mapping, which is empty if it has none, and the highest field id that it has ever given out.
    name_mapping: Sequence[Json]
    last_column_id: int

    @classmethod
    def of(cls, metadata: Metadata, keys: Iterable[int] = ()) -> "RowSchema":
        """The table's current schema, plus any dropped fields whose ids are in `keys`, as equality deletes need."""
        mapping: list[Json] = metadata.setting(NAME_MAPPING, parse_mapping, [])
        columns = _fields(metadata.schema)
        newest_first = sorted(metadata.schemas, key=lambda schema: -schema.get("schema-id", 0))
        for key in sorted(keys):
            paths = (path for schema in newest_first for path in field_paths(schema) if path[-1]["id"] == key)
            if (path := next(paths, None)) and path[-1]["type"] != "unknown":
                columns = _with_dropped(columns, path)
        has_lineage = metadata.format_version >= 3
        columns = _with_distinct_names(columns, (ROW_ID, LAST_UPDATED) if has_lineage else ())
        return cls(columns, has_lineage, mapping, metadata.json["last-column-id"])

    @property
    def fields(self) -> tuple[Field, ...]:
        return (*self.columns, ROW_ID, LAST_UPDATED) if self.has_lineage else self.columns

    @property
    def arrow(self) -> pa.Schema:
        return _arrow_schema(self.fields)

    @property
    def field_ids(self) -> frozenset[int]:
        return frozenset(path[-1].id for path in walk(self.columns))

    def narrowed_to(self, field_ids: Container[int]) -> "RowSchema":
        """The top-level columns that are or hold these fields, without row lineage."""
        columns = tuple(dict.fromkeys(path[0] for path in walk(self.columns) if path[-1].id in field_ids))
        return self._replace(columns=columns, has_lineage=False)

    @property
    def obstacle(self) -> str | None:
        """Why eqdv cannot write rows of this schema as the spec demands, as a clause, or None if it can."""
        for path in walk(self.columns):
            field, name = path[-1], dotted(path)
            if field.type == "struct" and not field.children:
                return f"the struct {name} has no field that Parquet can store"
            # A struct's empty default only says that its members take their own defaults.
            has_default = field.default is not None and (field.type, field.default) != ("struct", {})
            if has_default and (field.is_nested or field.type == "variant"):
                return f"the {field.type} {name} has a default value"
            if not field.is_nested and field.kind not in {*_ARROW_TYPES, "decimal", "fixed"}:
                return f"eqdv cannot write the {field.kind} column {name}"
        return None if self.columns else "the schema has no field that Parquet can store"


def walk(fields: Sequence[Field], parents: tuple[Field, ...] = ()) -> Iterator[tuple[Field, ...]]:
    """Every field, each preceded by those that hold it. The primitive ones come in the order of Parquet's columns."""
    for field in fields:
        yield (*parents, field)
        yield from walk(field.children, (*parents, field))


def leaves(fields: Sequence[Field]) -> list[tuple[Field, ...]]:
    return [path for path in walk(fields) if not path[-1].is_nested]


def dotted(path: Sequence[Field]) -> str:
    """A field's name in table properties."""
    return ".".join(field.name for field in path)


def parquet_columns(fields: Sequence[Field]) -> list[tuple[str, tuple[Field, ...]]]:
    """The path of each Parquet column, in order, with the fields that lead to it. A variant has two columns."""
    repeated = {"list": ".list", "map": ".key_value"}
    return [
        (".".join(field.name_in_file + repeated.get(field.type, "") for field in path) + part, path)
        for path in leaves(fields)
        for part in ((".metadata", ".value") if path[-1].type == "variant" else ("",))
    ]


def column_arrays(fields: Sequence[Field], arrays: Sequence[pa.Array]) -> Iterator[tuple[Field, pa.Array]]:
    """The values that each Parquet column gets from a batch, in the order of `parquet_columns`."""
    for field, array in zip(fields, arrays, strict=True):
        if field.type == "struct":
            yield from column_arrays(field.children, array.flatten())
        elif field.type in ("list", "map"):
            items = array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]
            yield from column_arrays(field.children, items.flatten() if field.type == "map" else [items])
        elif field.type == "variant":
            yield from ((field, part) for part in array.flatten())
        else:
            yield field, array.storage if isinstance(array, pa.ExtensionArray) else array


def _with_distinct_names(fields: Sequence[Field], reserved: Sequence[Field] = ()) -> tuple[Field, ...]:
    """Names clash if they are equal once sanitised, or differ only in case, which many engines ignore."""
    taken, distinct = {field.name for field in reserved}, {}
    # Readers that go by name expect a column whose name needs no sanitising to keep it.
    for field in sorted(fields, key=lambda field: field.name != field.name_in_file):
        renamed = field._replace(children=_with_distinct_names(field.children))
        while renamed.name_in_file.lower() in taken:
            renamed = renamed._replace(name_suffix=f"{renamed.name_suffix}_{field.id}")
        taken.add(renamed.name_in_file.lower())
        distinct[field.id] = renamed
    return tuple(distinct[field.id] for field in fields)


@lru_cache(maxsize=16)  # Each group of a compaction asks for the same one.
def _arrow_schema(fields: tuple[Field, ...]) -> pa.Schema:
    return pa.schema(map(arrow_field, fields))


def arrow_field(field: Field) -> pa.Field:
    metadata = {FIELD_ID: str(field.id)}
    return pa.field(field.name_in_file, _arrow_type(field), not field.is_required, metadata)


def _arrow_type(field: Field) -> pa.DataType:
    children = list(map(arrow_field, field.children))
    numbers = map(int, re.findall(r"\d+", field.type))
    match field.kind:
        case "struct":
            return pa.struct(children)
        case "list":
            return pa.list_(*children)
        case "map":
            return pa.map_(*children)
        case "decimal":
            return pa.decimal128(*numbers)
        case "fixed":
            return pa.binary(*numbers)
    return _ARROW_TYPES[field.kind]


def _fields(struct: Json) -> tuple[Field, ...]:
    # The spec keeps a field of the type `unknown` out of data files.
    return tuple(_field(field) for field in struct["fields"] if field["type"] != "unknown")


def _field(field: Json) -> Field:
    field_type = field["type"]

    def part(name: str) -> Field:
        is_required = name == "key" or field_type[f"{name}-required"]
        as_field = {"id": field_type[f"{name}-id"], "name": name, "type": field_type[name], "required": is_required}
        return _field(as_field)

    kind = field_type if isinstance(field_type, str) else field_type["type"]
    parts = {"list": ("element",), "map": ("key", "value")}.get(kind, ())
    children = _fields(field_type) if kind == "struct" else tuple(map(part, parts))
    default = field.get("initial-default")
    return Field(field["id"], field["name"], kind, bool(field.get("required")), children, default)


def _with_dropped(fields: tuple[Field, ...], path: Sequence[Json]) -> tuple[Field, ...]:
    """Adds back the field at the end of `path`, and any dropped structs that held it."""
    if not path:
        return fields
    if all(field.id != path[0]["id"] for field in fields):
        dropped = _field(path[0])
        # A newer field may have its name, and a newer file lacks its values.
        fields += (dropped._replace(name=f"_dropped_{dropped.id}", is_required=False, children=()),)
    return tuple(
        field._replace(children=_with_dropped(field.children, path[1:])) if field.id == path[0]["id"] else field
        for field in fields
    )
