"""The columns of a change feed: the table's, followed by the metadata columns that Spark and Beam use."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.rewrite.schema import Field, RowSchema, arrow_field
from eqdv.tables.spec.metadata import Metadata
from eqdv.transforms.changes.commits import FeedCommit
from eqdv.transforms.changes.difference import CHANGE_TYPES, ColumnPath

METADATA_COLUMNS = (
    pa.field("_change_type", pa.string(), nullable=False),
    pa.field("_change_ordinal", pa.int32(), nullable=False),
    pa.field("_commit_snapshot_id", pa.int64(), nullable=False),
    pa.field("_commit_snapshot_sequence_number", pa.int64(), nullable=False),
)


class EventSchema:
    """The schema of the events, with all the table's columns or with the top-level ones that have `column_ids`."""

    def __init__(self, metadata: Metadata, column_ids: Sequence[int] = ()) -> None:
        stored = RowSchema.of(metadata)
        self._table = stored._replace(columns=tuple(map(_as_optional, stored.columns)), has_lineage=False)
        by_id = {column.id: column for column in self._table.columns}
        self.columns = tuple(by_id[column_id] for column_id in column_ids or by_id if column_id in by_id)
        self.to_read(())  # This refuses the columns that eqdv cannot read.
        for name in {column.name for column in self.columns} & {field.name for field in METADATA_COLUMNS}:
            message = f"The table has a column {name}, which the feed needs for itself. Choose others with --columns."
            raise EqdvError(Code.UNSUPPORTED, message)
        self.arrow = pa.schema([*map(_named_as_in_table, self.columns), *METADATA_COLUMNS])

    def to_read(self, key_ids: Iterable[int]) -> RowSchema:
        """The columns to read: those of the events, and then any others that hold one of these key fields."""
        holders = {path[0] for key_id in key_ids if (path := _path_to(self._table.columns, key_id))}
        extra = [column for n, column in enumerate(self._table.columns) if n in holders and column not in self.columns]
        schema = self._table._replace(columns=(*self.columns, *extra))
        if obstacle := schema.obstacle:
            message = f"The change feed cannot carry this table's rows, since {obstacle}. Choose others with --columns."
            raise EqdvError(Code.UNSUPPORTED, message)
        return schema

    def events(self, rows: pa.RecordBatch, change_types: NDArray[np.int8], commit: FeedCommit) -> pa.RecordBatch:
        """Adds the metadata columns to rows that were read with the schema from `to_read`."""
        fields, snapshot = list(self.arrow)[: len(self.columns)], commit.snapshot
        columns = [
            column if column.type == field.type else column.view(field.type)
            for column, field in zip(rows.columns, fields, strict=False)
        ]
        constants = (np.int32(commit.ordinal), np.int64(snapshot.id), np.int64(snapshot.sequence_number))
        columns += [CHANGE_TYPES.take(change_types), *(pa.array(np.full(len(rows), value)) for value in constants)]
        return pa.RecordBatch.from_arrays(columns, schema=self.arrow)


def key_paths(schema: RowSchema, key_ids: Iterable[int]) -> list[ColumnPath]:
    """Where the key's fields are in a row. There is no key if the table has dropped one of them."""
    paths = [_path_to(schema.columns, key_id) for key_id in key_ids]
    return paths if all(paths) else []


def _as_optional(field: Field) -> Field:
    """A field that is required today may be null in a row that was deleted before it became required."""
    children = tuple(map(_as_optional, field.children))
    if field.type != "struct":  # The element of a list, and the key and value of a map, cannot become required.
        children = tuple(
            new._replace(is_required=old.is_required) for old, new in zip(field.children, children, strict=True)
        )
    return field._replace(is_required=False, children=children)


def _path_to(fields: Sequence[Field], field_id: int) -> ColumnPath:
    for n, field in enumerate(fields):
        if field.id == field_id:
            return (n,)
        if field.type == "struct" and (inner := _path_to(field.children, field_id)):
            return (n, *inner)
    return ()


def _named_as_in_table(field: Field) -> pa.Field:
    """A data file's names are sanitised for Avro. Events have the table's own."""
    stored, children = arrow_field(field).with_name(field.name), list(map(_named_as_in_table, field.children))
    nested = {"struct": lambda: pa.struct(children), "list": lambda: pa.list_(*children)}
    nested["map"] = lambda: pa.map_(*children)
    return stored.with_type(nested[field.type]()) if field.is_nested else stored
