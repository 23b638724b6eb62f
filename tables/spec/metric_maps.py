"""The column metrics of a manifest entry, such as `lower_bounds`, left in their Avro encoding until they are needed.

On a wide table these maps are nearly all of a manifest, and eqdv looks only at the key columns. So a record is read in
three parts: fastavro decodes the fields before and after the maps, and a regular expression steps over the maps, some
twenty times faster than decoding them. In the record that results, such a map's value is `bytes`, and not a list.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import fastavro
from fastavro.schema import SchemaParseException, UnknownType

from eqdv.tables.spec import avro
from eqdv.tables.spec.metadata import Json

# Each map is an optional array of pairs: a field id, and a value of this type.
VALUE_TYPES = {
    "column_sizes": "long",
    "value_counts": "long",
    "null_value_counts": "long",
    "nan_value_counts": "long",
    "lower_bounds": "bytes",
    "upper_bounds": "bytes",
}

# The branches of an optional map's union.
_NULL, _PRESENT = b"\0", b"\2"
# The count of the empty block that ends an array.
_END = b"\0"
_VARINT = rb"[\x80-\xff]{0,9}+[\x00-\x7f]"
# A length that fits one byte, and then so many bytes. The usual lengths come first.
_SHORT_BYTES = b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (2 * n, n) for n in dict.fromkeys([8, 4, 16, *range(64)]))


def look_up(encoded: bytes, name: str, field_id: int) -> int | bytes | None:
    """One column's value in the encoded map of this name."""
    value_type = VALUE_TYPES[name]
    for count, at, _ in _blocks(encoded, 0, value_type):
        for _ in range(count):
            key, value, at = _read_pair(encoded, at, value_type)
            if key == field_id:
                return value
    return None


def decode_maps(data_file: Json) -> None:
    """Replaces each encoded map by its list of pairs."""
    for name, value_type in VALUE_TYPES.items():
        if isinstance(encoded := data_file.get(name), bytes):
            data_file[name] = fastavro.schemaless_reader(io.BytesIO(encoded), _map_schema(value_type))


class SplitSchema(NamedTuple):
    """A manifest's schema, cut where the maps lie. Avro puts nothing between fields, so each part stands alone."""

    before: Any
    maps: tuple[str, ...]
    after: Any

    def reader(self) -> Callable[[io.BytesIO], Json]:
        """A function that reads the next record of one manifest, with its maps still encoded."""
        maps = [_MapReader(name) for name in self.maps]

        def read(stream: io.BytesIO) -> Json:
            record: Any = fastavro.schemaless_reader(stream, self.before)
            data, at, data_file = stream.getvalue(), stream.tell(), record["data_file"]
            for reader in maps:
                # A map is often the same as in the record before, as the counts of NULLs and NaNs are.
                at = at + len(reader.last) if data.startswith(reader.last, at) else reader.read(data, at)
                data_file[reader.name] = reader.encoded
            stream.seek(at)
            rest: Any = fastavro.schemaless_reader(stream, self.after)
            data_file.update(rest.pop("data_file"))
            record.update(rest)
            return record  # type: ignore[no-any-return]

        return read

    def write(self, stream: io.BytesIO, record: Json) -> None:
        fastavro.schemaless_writer(stream, self.before, record)
        for name in self.maps:
            stated = record["data_file"].get(name)
            stream.write(_NULL if stated is None else _PRESENT)
            if isinstance(stated, bytes):
                stream.write(stated)
            elif stated is not None:
                fastavro.schemaless_writer(stream, _map_schema(VALUE_TYPES[name]), stated)
        fastavro.schemaless_writer(stream, self.after, record)


class _MapReader:
    """Steps over one optional map in each record of a manifest."""

    def __init__(self, name: str) -> None:
        self.name = name
        # The bytes of the last record's field, and of the map in it. The map is None if the field is null.
        self.last = _NULL
        self.encoded: bytes | None = None
        # The bytes before the pairs of an earlier map, which hold their number, and the pattern of so many pairs.
        self._start = b""
        self._pairs: re.Pattern[bytes] | None = None

    def read(self, data: bytes, at: int) -> int:
        """Reads the field that begins at this offset, and returns the offset after it."""
        pairs = self._pairs and data.startswith(self._start, at) and self._pairs.match(data, at + len(self._start))
        if pairs and data.startswith(_END, end := pairs.end()):
            start, end = at + 1, end + 1
        else:
            start, end = self._find_map(data, at)
        self.last, self.encoded = data[at:end], data[start:end] or None
        return end

    def _find_map(self, data: bytes, at: int) -> tuple[int, int]:
        value_type = VALUE_TYPES[self.name]
        branch, start = _read_long(data, at)
        if branch not in (0, 1):
            raise ValueError(f"{self.name} is neither null nor a map")
        if not branch:
            return start, start
        (count, first_pair, end), *others = _blocks(data, start, value_type)
        if others:
            self._start, self._pairs = data[at:first_pair], _pairs_pattern(count, value_type)
        return start, others[-1][2] if others else end


@lru_cache(maxsize=256)
def split_schema(schema: str) -> SplitSchema | None:
    """None for a manifest that declares its maps in an unusual way. Its records must be decoded whole."""
    entry = json.loads(schema)
    place = [field["name"] for field in entry["fields"]].index("data_file")
    data_file = entry["fields"][place]["type"]
    fields = data_file.get("fields", []) if isinstance(data_file, dict) else []
    first = next((index for index, field in enumerate(fields) if _is_usual_map(field)), None)
    if first is None:
        return None
    maps = tuple(field["name"] for field in takewhile(_is_usual_map, fields[first:]))

    def holding(file_fields: list[Json]) -> Json:
        return {"name": "data_file", "type": data_file | {"fields": file_fields}}

    before = [*entry["fields"][:place], holding(fields[:first])]
    after = [holding(fields[first + len(maps) :]), *entry["fields"][place + 1 :]]
    try:
        head, tail = (avro.parse_schema(json.dumps(entry | {"fields": part})) for part in (before, after))
    except (SchemaParseException, UnknownType):  # A later field refers to a type that an earlier one defines.
        return None
    return SplitSchema(head, maps, tail)


def _is_usual_map(field: Json) -> bool:
    match field["type"]:
        case ["null", {"type": "array", "items": {"type": "record", "fields": [key, value]}}]:
            declared = [(part["name"], part["type"]) for part in (key, value)]
            return field["name"] in VALUE_TYPES and declared == [("key", "int"), ("value", VALUE_TYPES[field["name"]])]
    return False


@lru_cache
def _map_schema(value_type: str) -> Any:
    pair = [{"name": "key", "type": "int"}, {"name": "value", "type": value_type}]
    return fastavro.parse_schema({"type": "array", "items": {"type": "record", "name": "pair", "fields": pair}})


def _blocks(data: bytes, at: int, value_type: str) -> Iterator[tuple[int, int, int]]:
    """For each block of an Avro array, its number of pairs and where they start and end. The last block is empty."""
    count = 1
    while count:
        count, start = _read_long(data, at)
        if count < 0:  # The block's size follows.
            count, start = -count, _read_long(data, start)[1]
        at = _end_of_pairs(data, start, count, value_type) if count else start
        yield count, start, at


def _end_of_pairs(data: bytes, at: int, count: int, value_type: str) -> int:
    if count > len(data):
        raise EOFError
    if pairs := _pairs_pattern(count, value_type).match(data, at):
        return pairs.end()
    for _ in range(count):  # A bound is long, or the data is damaged.
        at = _read_pair(data, at, value_type)[2]
    return at


@lru_cache(maxsize=4096)
def _pairs_pattern(count: int, value_type: str) -> re.Pattern[bytes]:
    return re.compile(b"(?:%b%b){%d}+" % (_VARINT, _VARINT if value_type == "long" else _SHORT_BYTES, count), re.DOTALL)


def _read_pair(data: bytes, at: int, value_type: str) -> tuple[int, int | bytes, int]:
    """A key, its value, and the offset after them."""
    key, at = _read_long(data, at)
    number, at = _read_long(data, at)
    if value_type == "long":
        return key, number, at
    if not 0 <= number <= len(data) - at:
        raise EOFError
    return key, data[at : at + number], at + number


def _read_long(data: bytes, at: int) -> tuple[int, int]:
    """A zigzag varint, and the offset after it."""
    value, shift = data[at] & 0x7F, 0
    while data[at] > 0x7F:
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("a number is longer than 64 bits")
        value |= (data[at] & 0x7F) << shift
    return (value >> 1) ^ -(value & 1), at + 1
