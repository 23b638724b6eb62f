"""Derives a changelog's schema and first metadata file from its source's.

The log's field ids are the source's plus a constant, which leaves room for the metadata columns. So a rename, a drop or
a promotion means the same in both tables. The log is partitioned by the day on which its rows were logged, so that
compaction never mixes days, and old rows can be dropped as whole files.
"""

import uuid
from collections.abc import Iterator
from typing import Any

from eqdv.tables.actions.changelog.record import ChangelogRecord
from eqdv.tables.actions.publish.following import find_schema_id
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.properties import CHANGELOG_OF, key_of
from eqdv.tables.spec import updates, values
from eqdv.tables.spec.metadata import Json, Metadata

_ID_OFFSET = 16
_ID_KEYS = ("id", "element-id", "key-id", "value-id")
_TYPE_KEYS = ("type", "element", "key", "value", "fields")
_METADATA_FIELDS = [
    {"id": 1, "name": "_change_type", "required": True, "type": "string"},
    {"id": 2, "name": "_change_ordinal", "required": True, "type": "int"},
    {"id": 3, "name": "_commit_snapshot_id", "required": True, "type": "long"},
    {"id": 4, "name": "_commit_snapshot_sequence_number", "required": True, "type": "long"},
    {"id": 5, "name": "_logged_at", "required": True, "type": "timestamptz"},
]
DAY_FIELD: Json = {"source-id": 5, "field-id": 1000, "name": "_logged_at_day", "transform": "day"}
_PROPERTIES = {
    # The source's job maintains the log. This property keeps the patterns of an earlier release from taking it too.
    key_of("enabled"): "false",
    key_of("compact"): "true",
    key_of("expire"): "true",
    "write.metadata.delete-after-commit.enabled": "true",
    "commit.retry.total-timeout-ms": "60000",
}


def log_schema(source: Metadata) -> Json:
    """The source's columns, all optional and none an identifier, followed by the metadata columns."""
    reserved = {field["name"] for field in (*_METADATA_FIELDS, DAY_FIELD)}
    for field in source.schema["fields"]:
        if field["name"].lower() in reserved:
            message = f"The table has a column {field['name']}, which a changelog needs for itself. Rename the column."
            raise EqdvError(Code.UNSUPPORTED, message)
    if obstacle := RowSchema.of(source)._replace(has_lineage=False).obstacle:
        message = f"A changelog cannot hold this table's rows, since {obstacle}. Use `eqdv changes --columns` instead."
        raise EqdvError(Code.UNSUPPORTED, message)
    return {"type": "struct", "fields": [*_renumbered(source.schema["fields"]), *_METADATA_FIELDS]}


def first_document(source: Metadata, location: str, record: ChangelogRecord, now_ms: int) -> Json:
    """The metadata file to register. A catalog would renumber the fields of a table that it created."""
    schema = log_schema(source)
    version = _format_version(schema)
    return {
        "format-version": version,
        "table-uuid": str(uuid.uuid4()),
        "location": location,
        "last-sequence-number": 0,
        "last-updated-ms": now_ms,
        "last-column-id": source.json["last-column-id"] + _ID_OFFSET,
        "schemas": [schema | {"schema-id": 0}],
        "current-schema-id": 0,
        "partition-specs": [{"spec-id": 0, "fields": [DAY_FIELD]}],
        "default-spec-id": 0,
        "last-partition-id": DAY_FIELD["field-id"],
        "sort-orders": [{"order-id": 0, "fields": []}],
        "default-sort-order-id": 0,
        "properties": _PROPERTIES | {CHANGELOG_OF: record.text},
        **({"next-row-id": 0} if version >= 3 else {}),
    }


def next_schema_step(log: Metadata, source: Metadata) -> list[Json]:
    """The next commit towards the source's schema. A REST catalog chooses a schema's id, so that takes several."""
    schema = log_schema(source)
    if log.format_version < (version := _format_version(schema)):
        return [updates.upgrade_format_version(version)]
    if (schema_id := find_schema_id(log, schema)) is None:
        numbered = schema | {"schema-id": 1 + max(known["schema-id"] for known in log.schemas)}
        last_column_id = max(log.json["last-column-id"], source.json["last-column-id"] + _ID_OFFSET)
        return [updates.add_schema(numbered, last_column_id)]
    return (
        [] if schema_id == log.schema["schema-id"] else [updates.set_current_schema(schema_id), updates.assert_shape()]
    )


def _renumbered(part: Any) -> Any:
    """A type, a field or a list of fields, as the log has it."""
    if isinstance(part, list):
        return list(map(_renumbered, part))
    if not isinstance(part, dict):
        return part
    copy = {key: _renumbered(value) if key in _TYPE_KEYS else value for key, value in part.items()}
    copy.pop("write-default", None)
    ids = {key: part[key] + _ID_OFFSET for key in _ID_KEYS if key in part}
    return copy | ids | ({"required": False} if "required" in part else {})


def _format_version(schema: Json) -> int:
    """Version 2, unless a type needs version 3, or earlier events must read as a new column's default."""
    for part in _parts(schema):
        if isinstance(part, str) and values.kind_of(part) in values.VERSION_3_TYPES:
            return 3
        if isinstance(part, dict) and part.get("initial-default") is not None:
            return 3
    return 2


def _parts(part: Any) -> Iterator[Any]:
    """Every type and field within a type."""
    yield part
    inner = [part[key] for key in _TYPE_KEYS if key in part] if isinstance(part, dict) else part
    for child in inner if isinstance(inner, list) else ():
        yield from _parts(child)
