"""The spec's column projection, for whole rows: a batch in its file's schema becomes one in the table's.

Every column of the file must be accounted for. It is either read, by the allow-list, or known to have been dropped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from eqdv.tables.files import allowed, projection
from eqdv.tables.files.rewrite.schema import Field, RowSchema
from eqdv.tables.files.stored import FileSchema, StoredField, is_variant_layout
from eqdv.tables.spec import values
from eqdv.tables.spec.metadata import Json

# The spec reserves the last 200 ids for metadata columns.
_FIRST_RESERVED_ID = 2**31 - 200


class _Match(NamedTuple):
    """Where a file stores one of the table's fields."""

    # The index among the stored field's siblings.
    place: int
    stored: StoredField
    dotted_name: str
    # By field id.
    children: dict[int, "_Match"]


class Evolution:
    """Converts the batches of one file to `schema`. It raises `UnsupportedFile` rather than guess or lose a value."""

    def __init__(self, schema: RowSchema, target: pa.Schema, stored: FileSchema) -> None:
        self._schema, self._target, self._stored = schema, target, stored
        self._identity = dict(stored.file.identity)
        mapping = [] if stored.has_ids else schema.name_mapping
        if projection.has_positional_names(stored):
            by_name = _by_name(mapping)
            if any(by_name.get(f.name, {}).get("field-id") != n for n, f in enumerate(stored.fields, start=1)):
                raise projection.out_of_position(stored)
        self._matches = self._match(schema.fields, stored.fields, mapping, "")
        # The places of the file's top-level columns that `apply` takes, in this order.
        self.wanted = sorted(match.place for match in self._matches.values())
        # The bytes of a row whose every value is null, a default or a partition value.
        self.filled_row_bytes = self._filled_bytes(schema.fields)

    def _filled_bytes(self, fields: Sequence[Field]) -> int:
        total = 0
        for field in fields:
            filler = self._identity.get(field.id, field.default)
            length = int(field.type[6:-1]) if field.type.startswith("fixed[") else 8
            total += (
                length + (len(filler) if isinstance(filler, str | bytes) else 0) + self._filled_bytes(field.children)
            )
        return max(total, 1)

    def _match(
        self, fields: Sequence[Field], siblings: Sequence[StoredField], mapping: Sequence[Json], prefix: str
    ) -> dict[int, _Match]:
        by_id, by_name, matches = {field.id: field for field in fields}, _by_name(mapping), {}
        for place, stored in enumerate(siblings):
            name, mapped = prefix + stored.name, by_name.get(stored.name, {})
            if (field_id := mapped.get("field-id", stored.field_id)) is None:
                refusal = projection.partly_identified if self._stored.has_ids else projection.unmapped
                raise refusal(self._stored, name)
            if field_id in matches:
                raise projection.ambiguous(self._stored, name)
            if (field := by_id.get(field_id)) is None:
                self._check_dropped(field_id, name)
            # A partition value comes before a column that only a name mapping finds.
            elif self._stored.has_ids or field_id not in self._identity:
                children = self._match_children(field, stored, mapped.get("fields") or [], name)
                matches[field_id] = _Match(place, stored, name, children)
        return matches

    def _match_children(self, field: Field, stored: StoredField, mapping: list[Json], name: str) -> dict[int, _Match]:
        if field.type == "variant" and stored.type == "struct" and self._stored.file.format == "parquet":
            # Older Parquet libraries have no annotation for a variant.
            is_plain = is_variant_layout(stored.children, "BYTE_ARRAY")
            stored = stored._replace(type="variant" if is_plain else "a shredded variant")
        allowed.check_type(self._stored, stored, name, field.type)
        if stored.type not in ("struct", "list", "map"):
            return {}
        children = self._match(field.children, stored.children, mapping, f"{name}.")
        in_order = [(child.id, place) for place, child in enumerate(field.children)]
        if stored.type != "struct" and [(field_id, match.place) for field_id, match in children.items()] != in_order:
            raise allowed.unsupported_column(self._stored, name, "has other field ids inside than the table's")
        return children

    def _check_dropped(self, field_id: int, name: str) -> None:
        """A column that is not read must be one that the table once had, or a metadata column."""
        if not (0 < field_id <= self._schema.last_column_id or field_id >= _FIRST_RESERVED_ID):
            problem = f"has the field id {field_id}, which the table never had"
            raise allowed.unsupported_column(self._stored, name, problem)
        if field_id in self._schema.field_ids:
            raise allowed.unsupported_column(self._stored, name, "has the id of a field elsewhere in the table")

    def apply(self, columns: Sequence[pa.Array], rows: int) -> list[pa.Array]:
        arrays = dict(zip(self.wanted, columns, strict=True))
        return self._members(self._schema.fields, self._target, self._matches, arrays, rows, None)

    def _members(
        self,
        fields: Sequence[Field],
        targets: Sequence[pa.Field],
        matches: dict[int, _Match],
        arrays: dict[int, pa.Array],
        rows: int,
        hidden: pa.Array | None,
    ) -> list[pa.Array]:
        """`arrays` are by place in the file. `hidden` marks the rows in which a struct around these fields is null."""
        members = []
        for field, target in zip(fields, targets, strict=True):
            if match := matches.get(field.id):
                array = arrays[match.place]
            elif field.id in self._identity:
                array = _repeat(values.from_partition(self._identity[field.id], field.type), field, target.type, rows)
            elif field.default is None:
                array = pa.nulls(rows, target.type)
            elif field.type == "struct":
                array = pa.repeat(pa.scalar({}, pa.struct([])), rows)
            else:
                array = _repeat(values.from_json(field.default, field.type), field, target.type, rows)
            members.append(self._convert(field, target.type, match, array, hidden))
        return members

    def _convert(
        self, field: Field, target: pa.DataType, match: _Match | None, array: pa.Array, hidden: pa.Array | None
    ) -> pa.Array:
        if pa.types.is_null(array.type):
            array, match = pa.nulls(len(array), target), None
        if not (field.is_required or field.is_nested or field.type == "variant"):
            return self._primitive(field, target, match, array) if match else array
        nulls = array.is_null() if array.null_count else None
        visible = nulls if nulls is None or hidden is None else pc.and_not(nulls, hidden)
        if field.is_required and visible is not None and visible.true_count:
            name = match.dotted_name if match else field.name
            raise allowed.unsupported_column(self._stored, name, "has a null, and the table requires a value")
        mask, children = None if field.is_required else nulls, match.children if match else {}
        if field.type == "variant":
            parts = [_without_nulls(array.field(part.name).cast(part.type)) for part in target]
            return pa.StructArray.from_arrays(parts, fields=list(target), mask=mask)
        if not field.is_nested:
            array = self._primitive(field, target, match, array) if match else array
            # Arrow's writer refuses a null in a required column, even where the struct around it is null.
            return array if nulls is None else _without_nulls(array)
        if field.type == "struct":
            if nulls is not None:
                hidden = nulls if hidden is None else pc.or_(hidden, nulls)
            arrays = {child.place: array.field(child.place) for child in children.values()}
            members = self._members(field.children, list(target), children, arrays, len(array), hidden)
            return pa.StructArray.from_arrays(members, fields=list(target), mask=mask)

        def convert_child(index: int, child_target: pa.DataType, items: pa.Array) -> pa.Array:
            child = field.children[index]
            return self._convert(child, child_target, children.get(child.id), items, None)

        offsets = array.offsets.to_numpy()
        items = array.values[offsets[0] : offsets[-1]]
        offsets = pa.array(offsets - offsets[0], pa.int32())
        if field.type == "list":
            return pa.ListArray.from_arrays(offsets, convert_child(0, target.value_type, items), target, mask=mask)
        keys = convert_child(0, target.key_type, items.field(0))
        mapped = convert_child(1, target.item_type, items.field(1))
        return pa.MapArray.from_arrays(offsets, keys, mapped, target, mask=mask)

    def _primitive(self, field: Field, target: pa.DataType, match: _Match, array: pa.Array) -> pa.Array:
        with projection.checking_values(self._stored, match.dotted_name):
            array = allowed.as_java_reads(array, self._stored, match.stored, field.kind, lossless=True)
            if array.type != target:
                array = _narrow(projection.normalize(array, field.column), target)
            if field.kind == "decimal":
                # A file may hold more digits than its own schema declares, and the writer would cut them off.
                array.validate(full=True)
            return array


def _by_name(mapping: Sequence[Json]) -> dict[str, Json]:
    return {name: mapped for mapped in mapping for name in mapped.get("names", ())}


def _repeat(value: values.Value, field: Field, target: pa.DataType, rows: int) -> pa.Array:
    one = _narrow(pa.array([value], projection.arrow_type(field.column)), target)
    return one.take(np.zeros(rows, np.int32))


def _narrow(array: pa.Array, target: pa.DataType) -> pa.Array:
    """From the form that `spec.values` describes to the one that is written."""
    if target == pa.uuid():
        return pa.ExtensionArray.from_storage(target, array.cast(target.storage_type))
    if target == pa.string():  # Text that is not UTF-8 stays as it is.
        return array.cast(pa.binary()).view(target)
    return array.cast(pa.int32()).view(target) if target == pa.date32() else array.cast(target)


def _without_nulls(array: pa.Array) -> pa.Array:
    """The same slots, all valid. A null's slot holds some value of its type."""
    return pa.Array.from_buffers(array.type, len(array), [None, *array.buffers()[1:]], 0, array.offset)
