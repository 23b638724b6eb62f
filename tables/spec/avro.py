"""Avro container files. fastavro codes the records; the framing is here, where its lengths can be bounded.

Logical types are left undecoded, so dates stay integers and decimals stay bytes: nothing is lost on the
way back into a manifest, and a value outside Python's calendar is no error.
"""

import bz2
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, TypeVar

import fastavro
import pyarrow as pa
import zstandard

from eqdv.tables.common.errors import Code, EqdvError, cause, corrupt
from eqdv.tables.spec import limits
from eqdv.tables.spec.metadata import Json

T = TypeVar("T")

# The codec that eqdv writes.
CODEC = "deflate"

_REMEDY = "Compact the table, or rewrite its manifests, with an engine that can read it."
_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_RECORDS_PER_BLOCK = 500
# Avro's libraries end a block after each record, or else after at least this many records or bytes.
_FULL_RECORDS, _FULL_BYTES = 100, 16_000
# Snappy's longest copy makes 64 bytes of 3.
_SNAPPY_RATIO = 22
_SIZED_PRIMITIVES = {"boolean", "int", "long", "float", "double", "bytes", "string"}
_HEADER = fastavro.parse_schema({"type": "map", "values": "bytes"})


class _UnboundedSchema(ValueError):
    """A valid schema under which a few bytes can decode to any amount of memory."""


class StoredBlock(NamedTuple):
    """A block as it lies in a file. It means the same in any file of the same schema and codec."""

    records: int
    data: bytes


class Container:
    """An Avro file, in memory or as a seekable stream."""

    def __init__(self, data: bytes | BinaryIO, path: str) -> None:
        self._path, self._stream = path, io.BytesIO(data) if isinstance(data, bytes) else data
        head = self._stream.read(limits.AVRO_HEADER_BYTES)
        if not head.startswith(_MAGIC):
            raise corrupt(path, "it is not an Avro file")
        start = io.BytesIO(head)
        try:
            start.seek(len(_MAGIC))
            header: Any = fastavro.schemaless_reader(start, _HEADER)
            self.header: dict[str, bytes] = header
            self.schema: str = header["avro.schema"].decode()
            self.codec: str = header.get("avro.codec", b"null").decode()
            limits.check_limit(path, "bytes of Avro schema", len(self.schema), limits.AVRO_SCHEMA_BYTES)
            _array_of(self.schema)
        except EqdvError:
            raise
        except _UnboundedSchema as error:
            message = f"The file {path} has an Avro schema that eqdv cannot read: {error}. {_REMEDY}"
            raise EqdvError(Code.UNSUPPORTED, message) from error
        except Exception as error:
            too_long = start.tell() >= limits.AVRO_HEADER_BYTES
            reason = f"it is longer than {limits.AVRO_HEADER_BYTES:,} bytes" if too_long else cause(error)
            raise corrupt(path, f"its Avro header cannot be read ({reason})") from error
        self._stream.seek(start.tell())
        self._sync = self._stream.read(_SYNC_BYTES)
        if len(self._sync) < _SYNC_BYTES:
            raise corrupt(path, "its Avro header is cut short")
        self._first_block, self._size = self._stream.tell(), self._stream.seek(0, io.SEEK_END)

    def blocks(self) -> Iterator[list[Json]]:
        """The records, a block at a time."""
        for count, block in self.inflated_blocks():
            yield from self.decode(count, block, len(block))

    def inflated_blocks(self) -> Iterator[tuple[int, bytes]]:
        """The blocks that are not empty, each with its number of records."""
        with self._explaining():
            yield from ((count, block) for count, block in self._plain_blocks() if block)

    def decode(self, count: int, block: bytes, most_bytes: int) -> Iterator[list[Json]]:
        """An inflated block's records, those of about `most_bytes` at a time.

        Java reads text that is not UTF-8, so here that keeps its bytes.
        """
        with self._explaining():
            if len(block) <= most_bytes:
                yield _decode_block(count, block, self.schema, "surrogateescape")
                return
            stream, parsed = io.BytesIO(block), _parsed(self.schema)
            while count:
                records: list[Any] = []
                end = stream.tell() + most_bytes
                while len(records) < count and stream.tell() < end:
                    records.append(fastavro.schemaless_reader(stream, parsed, handle_unicode_errors="surrogateescape"))
                count -= len(records)
                yield records
            if stream.read(1):
                raise ValueError("a block holds more records than it claims")

    def stored_blocks(self) -> list[StoredBlock]:
        """The blocks of a manifest, as they are stored."""
        with self._explaining():
            blocks = list(self._stored_blocks())
        limits.check_limit(self._path, "records", sum(block.records for block in blocks), limits.MANIFEST_RECORDS)
        return blocks

    def metadata_records(self, schema: str, only: Iterable[StoredBlock] | None = None) -> Iterator[Json]:
        """The records of a manifest or a list, whose limits are tighter. `schema` may give the fields other names."""
        return chain.from_iterable(self.metadata_batches(schema, decode_batches, only))

    def metadata_records_by(self, read: Callable[[io.BytesIO], Json], schema: str) -> Iterator[Json]:
        """Like `metadata_records`, for a caller that has a faster way to read the next record from a stream."""
        return self.metadata_batches(schema, lambda count, block, _: _decode_singly(count, block, read))

    def metadata_batches(
        self, schema: str, decode: Callable[[int, bytes, str], Iterable[T]], only: Iterable[StoredBlock] | None = None
    ) -> Iterator[T]:
        """What `decode` makes of each inflated block of a manifest or a list. It is called like `decode_batches`."""
        with self._explaining():
            for count, block in self._metadata_blocks(schema, only):
                yield from decode(count, block, schema)

    def _metadata_blocks(self, schema: str, only: Iterable[StoredBlock] | None = None) -> list[tuple[int, bytes]]:
        """Inflating is cheap and decoding is not, so the totals are checked before any record is decoded."""
        _check_density(schema)
        most = min(max(limits.MANIFEST_BYTES, limits.MANIFEST_GROWTH * self._size), limits.AVRO_BLOCK_BYTES)
        blocks, records, size = [], 0, 0
        for count, block in self._plain_blocks(only):
            records, size = records + count, size + len(block)
            limits.check_limit(self._path, "records", records, limits.MANIFEST_RECORDS)
            limits.check_limit(self._path, "bytes once inflated", size, most)
            blocks.append((count, block))
        return blocks

    def ends_unfilled(self) -> bool:
        """Whether the file's last block is one that a writer would end only on closing the file."""
        with self._explaining():
            blocks = [(n, n >= _FULL_RECORDS or len(block) >= _FULL_BYTES) for n, block in self._plain_blocks()]
        unfilled = [index for index, (_, is_full) in enumerate(blocks) if not is_full]
        return unfilled == [len(blocks) - 1] and sum(count for count, _ in blocks) > 1

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except EqdvError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # The stream has failed, and the file may be sound.
                raise
            raise corrupt(self._path, f"its Avro records cannot be read ({cause(error)})") from error

    def _stored_blocks(self) -> Iterator[StoredBlock]:
        self._stream.seek(self._first_block)
        while self._stream.tell() < self._size:
            count, size = self._long(), self._long()
            limits.check_limit(self._path, "bytes in one block", size, limits.AVRO_BLOCK_BYTES)
            block = self._stream.read(size)
            if self._stream.read(_SYNC_BYTES) != self._sync:
                raise ValueError("a block is cut short")
            yield StoredBlock(count, block)

    def _plain_blocks(self, only: Iterable[StoredBlock] | None = None) -> Iterator[tuple[int, bytes]]:
        for count, stored in self._stored_blocks() if only is None else only:
            block = self._decompress(stored)
            limits.check_limit(self._path, "bytes in one block", len(block), limits.AVRO_BLOCK_BYTES)
            limits.check_limit(self._path, "records in one block", count, len(block))
            yield count, block

    def _long(self) -> int:
        value: Any = fastavro.schemaless_reader(self._stream, "long")
        return int(value)

    def _decompress(self, block: bytes) -> bytes:
        most = limits.AVRO_BLOCK_BYTES + 1
        match self.codec:
            case "null":
                return block
            case "deflate":
                return zlib.decompressobj(wbits=-15).decompress(block, most)
            case "bzip2":
                return bz2.BZ2Decompressor().decompress(block, most)
            case "xz":
                return lzma.LZMADecompressor(memlimit=most).decompress(block, most)
            case "zstandard":
                reader, plain = zstandard.ZstdDecompressor().stream_reader(block), bytearray()
                while len(plain) < most and (piece := reader.read(limits.MIB)):
                    plain += piece
                return bytes(plain)
            case "snappy":
                return self._unsnap(block)
        raise EqdvError(
            Code.UNSUPPORTED,
            f"The file {self._path} uses the Avro codec {self.codec}. {_REMEDY}",
        )

    def _unsnap(self, block: bytes) -> bytes:
        # Avro appends the plain bytes' CRC.
        size = snappy_length(block)
        limits.check_limit(self._path, "bytes in one block", size, limits.AVRO_BLOCK_BYTES)
        limits.check_limit(self._path, "bytes in one block", size, _SNAPPY_RATIO * len(block))
        plain: bytes = pa.decompress(block[:-4], size, "snappy", asbytes=True)
        if zlib.crc32(plain) != int.from_bytes(block[-4:], "big"):
            raise ValueError("a block's checksum is wrong")
        return plain


def snappy_length(block: bytes) -> int:
    """A Snappy block starts with its decompressed length, as a varint."""
    size = 0
    for i, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << (7 * i)
        if byte < 0x80:
            break
    return size


def _decode_block(count: int, block: bytes, schema: str, unicode_errors: str = "strict") -> list[Json]:
    # Framed as an array, a whole block decodes in one call.
    framed = io.BytesIO(_encode_long(count) + block + b"\0")
    decoded: Any = fastavro.schemaless_reader(framed, _array_of(schema), handle_unicode_errors=unicode_errors)
    if len(decoded) != count or framed.read(1):
        raise ValueError(f"a block does not hold the {count:,} records that it claims")
    return list(decoded)


def decode_batches(count: int, block: bytes, schema: str) -> Iterator[list[Json]]:
    """The records of an inflated block of a manifest or a list, in batches that are small in memory."""
    if len(block) > limits.MANIFEST_RECORD_BYTES:
        yield from ([record] for record in _decode_singly(count, block, _record_reader(schema)))
    elif block:
        yield _decode_block(count, block, schema)


def whole_records(data: bytes, schema: str) -> list[Json] | None:
    """The records in a part of a block, or None if its bytes are not those of some whole records."""
    stream, read, records = io.BytesIO(data), _record_reader(schema), []
    try:
        while stream.tell() < len(data):
            records.append(read(stream))
    except Exception:  # fastavro has no error type of its own for bytes that do not fit the schema.
        return None
    return records


def _record_reader(schema: str) -> Callable[[io.BytesIO], Any]:
    parsed = _parsed(schema)
    return lambda stream: fastavro.schemaless_reader(stream, parsed)


def _decode_singly(count: int, block: bytes, read: Callable[[io.BytesIO], T]) -> Iterator[T]:
    """Decode a few records at a time, since a record takes a hundred times its bytes in memory."""
    most = limits.MANIFEST_RECORD_BYTES
    start, window = 0, io.BytesIO(block[:most])
    for _ in range(count):
        if window.tell() > most // 8:
            start += window.tell()
            window = io.BytesIO(block[start : start + most])
        try:
            record = read(window)
        except (EOFError, IndexError) as error:
            raise ValueError(f"a record is cut short, or longer than the limit of about {most:,} bytes") from error
        yield record
    if start + window.tell() != len(block):
        raise ValueError(f"a block does not hold the {count:,} records that it claims")


def encode_container(schema: str, records: Sequence[Json], header: dict[str, str]) -> bytes:
    starts = range(0, len(records), _RECORDS_PER_BLOCK)
    return join_blocks(schema, (encode_block(schema, records[i : i + _RECORDS_PER_BLOCK]) for i in starts), header)


def encode_block(schema: str, records: Sequence[Json]) -> StoredBlock:
    framed = io.BytesIO()
    fastavro.schemaless_writer(framed, _array_of(schema), records)
    return compress_block(len(records), framed.getbuffer()[len(_encode_long(len(records))) : -1])


def compress_block(records: int, plain: memoryview) -> StoredBlock:
    return StoredBlock(records, zlib.compress(plain, level=3, wbits=-15))


def join_blocks(schema: str, blocks: Iterable[StoredBlock], header: dict[str, str]) -> bytes:
    out, sync = io.BytesIO(), os.urandom(_SYNC_BYTES)
    out.write(_MAGIC)
    entries = {"avro.schema": schema, "avro.codec": CODEC, **header}
    fastavro.schemaless_writer(out, _HEADER, {key: value.encode() for key, value in entries.items()})
    out.write(sync)
    for count, data in blocks:
        out.write(_encode_long(count) + _encode_long(len(data)) + data + sync)
    return out.getvalue()


def field_types(record: Json, named: dict[str, Json] | None = None) -> list[Json]:
    """A record's field types, without their null branches and with named types looked up."""
    named = named_types(record) if named is None else named
    types = []
    for field in record["fields"]:
        branches = field["type"] if isinstance(field["type"], list) else [field["type"]]
        kind = next((branch for branch in branches if branch != "null"), "null")
        types.append(kind if isinstance(kind, dict) else named.get(kind.split(".")[-1], {"type": kind}))
    return types


def named_types(schema: Any) -> dict[str, Json]:
    if isinstance(schema, list):
        return {name: definition for item in schema for name, definition in named_types(item).items()}
    if not isinstance(schema, dict):
        return {}
    is_named = schema.get("type") in ("record", "fixed", "enum")
    inner = named_types([schema.get(key) for key in ("type", "fields", "items", "values")])
    return {schema["name"].split(".")[-1]: schema, **inner} if is_named else inner


def _bare(schema: str) -> Any:
    return json.loads(schema, object_hook=lambda d: {k: v for k, v in d.items() if k != "logicalType"})


@lru_cache(maxsize=256)
def _array_of(schema: str) -> Any:
    parsed: Any = fastavro.parse_schema({"type": "array", "items": _bare(schema)}, _ignore_default_error=True)
    _weigh(parsed, {})
    return parsed


def parse_schema(schema: str) -> Any:
    """A schema for fastavro, without its logical types."""
    return fastavro.parse_schema(_bare(schema), _ignore_default_error=True)


_parsed = lru_cache(maxsize=16)(parse_schema)


@lru_cache(maxsize=256)
def _check_density(schema: str) -> None:
    """Refuse a schema whose values mostly take no bytes, so that a limit on bytes is one on memory too."""
    named: dict[str, int] = {}

    def surplus(part: Any) -> int:
        """By how many the objects that a value decodes to can exceed two for each of its bytes."""
        if isinstance(part, str):
            return 1 if part == "null" else named.get(part, -1)
        if isinstance(part, list):
            return max(map(surplus, part), default=0) - 2
        match part["type"]:
            case "record" | "error":
                named[part["name"]] = 1 + sum(surplus(field["type"]) for field in part["fields"])
                return named[part["name"]]
            case "fixed":
                named[part["name"]] = -1 if part["size"] else 1
                return named[part["name"]]
            case "array" | "map":
                if surplus(part.get("items") or part["values"]) > 0:
                    raise ValueError("most of its fields take no bytes")
                return -1
            case other:
                return surplus(other)

    surplus(_array_of(schema))


def _weigh(schema: Any, named: dict[str, tuple[bool, int]]) -> tuple[bool, int]:
    """Whether a value takes any bytes, and how many parts it has.

    Refuses the schemas under which a few bytes decode to any amount of memory or stack.
    """
    if isinstance(schema, list):
        return True, max((_weigh(branch, named)[1] for branch in schema), default=1)
    if isinstance(schema, str):
        if schema == "null" or schema in _SIZED_PRIMITIVES:
            return schema != "null", 1
        if schema not in named:
            raise _UnboundedSchema(f"the record {schema} contains itself")
        return named[schema]
    match schema["type"]:
        case "record" | "error":
            fields = [_weigh(field["type"], named) for field in schema["fields"]]
            weight = any(sized for sized, _ in fields), 1 + sum(parts for _, parts in fields)
            if weight[1] > limits.AVRO_FIELDS:
                raise ValueError(f"a record has more than {limits.AVRO_FIELDS:,} fields")
        case "fixed":
            weight = schema["size"] > 0, 1
        case "enum":
            weight = True, 1
        case "array" | "map":
            sized, parts = _weigh(schema["items" if schema["type"] == "array" else "values"], named)
            if not sized and schema["type"] == "array":
                raise _UnboundedSchema("its records or list items take no bytes, so nothing bounds their number")
            return True, parts
        case other:
            return _weigh(other, named)
    named[schema["name"]] = weight
    return weight


def _encode_long(value: int) -> bytes:
    out = io.BytesIO()
    fastavro.schemaless_writer(out, "long", value)
    return out.getvalue()
