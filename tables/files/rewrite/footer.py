"""Amend the footer of a Parquet file that Arrow has written, where Arrow's writer has no option that would do.

Arrow's options hold for a whole file, and are chosen before its rows are known. Whether a column chunk's statistics
are safe for every reader depends on the values in that chunk. So Arrow writes them all, and the unsafe ones are taken
out here. PyArrow also has no variant type, so a variant is written as a struct and gets its annotation here.

A file with nothing to amend keeps Arrow's footer.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc

from eqdv.tables.files.parquet_thrift import I8, ThriftStruct, decode_struct, encode_struct
from eqdv.tables.files.rewrite.schema import Field, column_arrays, leaves, parquet_columns
from eqdv.tables.spec.values import FLOATS


class Hazard(Enum):
    """A floating-point value that would make a reader skip its column chunk wrongly."""

    # Arrow leaves NaN out of the bounds, so readers skip the chunk for `!=`, `>` and "is NaN".
    NAN = auto()
    # SQL takes -0.0 for 0.0, but a bloom filter and Java's dictionary filter do not find one under the other.
    NEGATIVE_ZERO = auto()


# The hazards of one row group, each with the index of its Parquet column.
Hazards = set[tuple[int, Hazard]]

# Field ids in Parquet's `parquet.thrift`, each under the name of its struct.
_FILE_SCHEMA, _FILE_ROW_GROUPS = 2, 4
_ELEMENT_FIELD_ID, _ELEMENT_LOGICAL_TYPE = 9, 10
_LOGICAL_TYPE_VARIANT, _VARIANT_SPECIFICATION_VERSION = 16, 1
_ROW_GROUP_COLUMNS = 1
_CHUNK_METADATA, _CHUNK_COLUMN_INDEX = 3, (6, 7)
_METADATA_STATISTICS, _METADATA_ENCODING_STATS, _METADATA_BLOOM_FILTER = 12, 13, (14, 15)
_STATISTICS_BOUNDS = (1, 2, 5, 6, 7, 8)

_MAGIC = b"PAR1"


class HazardFinder:
    """Looks through the floating-point columns of row groups that have these fields."""

    def __init__(self, fields: Sequence[Field]) -> None:
        # The top-level fields that are or hold such a column, each with its place and its first Parquet column's.
        self._with_floats: list[tuple[Field, int, int]] = []
        first_index = 0
        for place, field in enumerate(fields):
            types = [path[-1].type for _, path in parquet_columns([field])]
            if not FLOATS.isdisjoint(types):
                self._with_floats.append((field, place, first_index))
            first_index += len(types)

    def find(self, row_group: pa.Table) -> Hazards:
        hazards: Hazards = set()
        for field, place, first_index in self._with_floats:
            column = row_group.column(place)
            # A wide table has many small chunks. Copying numbers costs less than a call for each chunk.
            for chunk in column.chunks if field.is_nested else [column.combine_chunks()]:
                for index, (leaf, array) in enumerate(column_arrays([field], [chunk]), first_index):
                    if leaf.type in FLOATS:
                        hazards.update((index, hazard) for hazard in _float_hazards(array))
        return hazards


def _float_hazards(array: pa.Array) -> Iterator[Hazard]:
    if pc.is_nan(array).true_count:
        yield Hazard.NAN
    bits = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    # Taken as an integer, -0.0 is the smallest there is.
    if pc.min(bits).as_py() == -(1 << array.type.bit_width - 1):
        yield Hazard.NEGATIVE_ZERO


def amend_footer(tail: bytes, fields: Sequence[Field], hazards: Sequence[Hazards]) -> bytes:
    """The end of a file with its footer amended. `hazards` has an item for each row group. No offset moves."""
    variant_ids = {path[-1].id for path in leaves(fields) if path[-1].type == "variant"}
    if not (variant_ids or any(hazards)):
        return tail
    start = len(tail) - 8 - int.from_bytes(tail[-8:-4], "little")
    footer = decode_struct(tail[start:-8])
    for element in footer[_FILE_SCHEMA]:
        if element.get(_ELEMENT_FIELD_ID) in variant_ids:
            element[_ELEMENT_LOGICAL_TYPE] = {_LOGICAL_TYPE_VARIANT: {_VARIANT_SPECIFICATION_VERSION: I8(1)}}
    for row_group, group_hazards in zip(footer[_FILE_ROW_GROUPS], hazards, strict=True):
        for index, hazard in group_hazards:
            _withhold(row_group[_ROW_GROUP_COLUMNS][index], hazard)
    encoded = encode_struct(footer)
    return tail[:start] + encoded + len(encoded).to_bytes(4, "little") + _MAGIC


def _withhold(chunk: ThriftStruct, hazard: Hazard) -> None:
    """Takes from a column chunk whatever a reader could wrongly skip it by. Its null count stays."""
    metadata = chunk[_CHUNK_METADATA]
    # Without the encoding statistics, Java cannot tell that the dictionary holds all the chunk's values.
    _remove(metadata, (_METADATA_ENCODING_STATS, *_METADATA_BLOOM_FILTER))
    if hazard is Hazard.NAN:
        _remove(chunk, _CHUNK_COLUMN_INDEX)
        if _METADATA_STATISTICS in metadata:
            _remove(metadata[_METADATA_STATISTICS], _STATISTICS_BOUNDS)


def _remove(struct: ThriftStruct, field_ids: Sequence[int]) -> None:
    for field_id in field_ids:
        struct.pop(field_id, None)
