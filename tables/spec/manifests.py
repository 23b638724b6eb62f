"""Manifests and manifest lists, to and from bytes."""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from eqdv.tables.common.errors import EqdvError, cause, corrupt
from eqdv.tables.common.spool import SpooledBytes
from eqdv.tables.spec import avro, limits, manifest_schemas, partitions
from eqdv.tables.spec.blocks import LEADING_FIELDS, AddedBlock, Block, Portable
from eqdv.tables.spec.columns import field_paths
from eqdv.tables.spec.entries import (
    FILE_PATH_FIELD_ID,
    GLOBAL_SCOPE,
    Content,
    ContentFile,
    Entry,
    Status,
    column_statistics,
    pack_to_keep,
    statistic,
)
from eqdv.tables.spec.metadata import Json, Metadata, encrypted
from eqdv.tables.spec.metric_maps import decode_maps, split_schema
from eqdv.tables.spec.repeated_records import RepeatedRecords

# The `content` of a manifest.
DATA, DELETES = 0, 1
# The fields in which a manifest list counts the files and the rows of each status.
COUNT_FIELDS = {s: (f"{s.name.lower()}_files_count", f"{s.name.lower()}_rows_count") for s in Status}
_LISTED_NUMBERS = ("manifest_length", "partition_spec_id", "sequence_number")
_VERSION_1_DEFAULTS = {"content": DATA, "sequence_number": 0, "min_sequence_number": 0}
# These are several times as fast as calling the enums.
_STATUSES, _CONTENTS = {int(status): status for status in Status}, {int(content): content for content in Content}
# What valid Avro of another shape raises.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)

_path_of, _partition_summaries = itemgetter("manifest_path"), methodcaller("get", "partitions")

_Packer = Callable[[Json], bytes | SpooledBytes]


class ManifestList(NamedTuple):
    manifest_files: Sequence[Json] = ()
    unknown_fields: str = "[]"
    unknown_summary_fields: str = "[]"

    def paths(self) -> tuple[str, ...]:
        """The manifests' paths. They are interned, since many lists name the same manifest."""
        return tuple(map(sys.intern, map(_path_of, self.manifest_files)))


def decode_manifest_list(data: bytes, path: str) -> ManifestList:
    """Other lists may have the same record objects, so callers must not change them."""
    container = avro.Container(data, path)
    try:
        schema, unknown_fields, in_summaries = manifest_schemas.adopt_manifest_list_schema(container.schema)
        records, summaries = list[Json](), 0
        for batch in container.metadata_batches(schema, _repeated_records.decode):
            records += batch
            summaries += sum(map(len, filter(None, map(_partition_summaries, batch))))
            limits.check_limit(path, "partition summaries", summaries, limits.PARTITION_SUMMARIES)
    except _MALFORMED as error:
        raise corrupt(path, f"it is not a manifest list ({cause(error)})") from error
    return ManifestList(records, unknown_fields, in_summaries)


def _complete_and_check(record: Json) -> None:
    record |= {name: value for name, value in _VERSION_1_DEFAULTS.items() if record.get(name) is None}
    if record.get("key_metadata"):
        raise encrypted(record["manifest_path"])
    if record["content"] not in (DATA, DELETES) or not record["manifest_path"]:
        raise ValueError("a record describes no manifest")
    if not all(isinstance(record[name], int) for name in _LISTED_NUMBERS):
        raise ValueError("a record lacks its length, spec or sequence number")


_repeated_records = RepeatedRecords(_complete_and_check)


def distinct(manifest_list: ManifestList) -> ManifestList:
    """The list with each manifest once. Like Java, this goes by the first record of one that is listed twice."""
    if len(set(manifest_list.paths())) == len(manifest_list.manifest_files):
        return manifest_list
    first: dict[tuple[int, str], Json] = {}
    for listed in manifest_list.manifest_files:
        first.setdefault((listed["content"], listed["manifest_path"]), listed)
    return manifest_list._replace(manifest_files=list(first.values()))


def is_scanned(manifest_file: Json) -> bool:
    """Whether Java's scan opens a manifest. It skips one whose counts show no live file, whatever that holds."""
    counts = (manifest_file.get(name) for name in ("added_files_count", "existing_files_count"))
    return any(count is None or count > 0 for count in counts)


def opened(manifest_file: Json) -> Json:
    """A record under which its manifest's live entries are read, whatever its counts say."""
    return manifest_file if is_scanned(manifest_file) else manifest_file | {"added_files_count": None}


def encode_manifest_list(manifest_list: ManifestList, snapshot: Json, format_version: int) -> bytes:
    names = ["snapshot-id", "parent-snapshot-id", "sequence-number"] + ["first-row-id"] * (format_version >= 3)
    header = {name: json.dumps(snapshot.get(name)) for name in names} | {"format-version": str(format_version)}
    schema = manifest_schemas.manifest_list_schema(
        manifest_list.unknown_fields, manifest_list.unknown_summary_fields, format_version
    )
    return avro.encode_container(schema, manifest_list.manifest_files, header)


def decode_manifest(data: bytes, manifest_file: Json, metadata: Metadata) -> list[Entry]:
    """A manifest's entries without their Avro records, for a caller that needs only each one's file and status."""
    blocks = decode_blocks(data, manifest_file, metadata, {}, lambda _: b"")
    return [entry for block in blocks for entry in block.entries]


def decode_blocks(
    data: bytes,
    manifest_file: Json,
    metadata: Metadata,
    known: MutableMapping[Portable, Block],
    packer: _Packer = pack_to_keep,
) -> list[Block]:
    """Decode a manifest. A block whose bytes are in `known` is reused, and new ones that can be shared are added."""
    path = manifest_file["manifest_path"]
    try:
        blocks = list(_blocks(avro.Container(data, path), manifest_file, metadata, known, packer))
    except _MALFORMED as error:
        raise corrupt(path, f"it is not a manifest of this table ({cause(error)})") from error
    if is_scanned(manifest_file):
        return blocks
    return [Block([entry for block in blocks for entry in block.entries if entry.status == Status.DELETED])]


def _blocks(
    container: avro.Container,
    manifest_file: Json,
    metadata: Metadata,
    known: MutableMapping[Portable, Block],
    packer: _Packer,
) -> Iterator[Block]:
    spec_id = manifest_file["partition_spec_id"]
    spec = metadata.specs[spec_id]
    adopted = manifest_schemas.adopt_manifest_schema(container.schema, tuple((f["name"], f["field-id"]) for f in spec))
    schema = manifest_schemas.manifest_schema(adopted.layout, metadata.format_version)
    # In a data manifest, a row id may depend on the entries before; in another schema, a partition may.
    stands_alone = manifest_file["content"] == DELETES and manifest_file.get("first_row_id") is None
    if not stands_alone or (container.schema, container.codec) != (schema, avro.CODEC):
        records = _records(container, adopted, leaves_maps=manifest_file["content"] == DATA)
        yield Block(list(_entries(records, adopted, manifest_file, metadata, packer)))
        return
    wanted = [Portable(schema, spec_id, stored) for stored in container.stored_blocks()]
    cached = [(portable, known.get(portable)) for portable in wanted]
    records = container.metadata_records(adopted.schema, [portable.stored for portable, block in cached if not block])
    new = {}
    for portable, block in cached:
        if block is None:
            decoded = list(islice(records, portable.stored.records))
            is_portable = bool(decoded) and all(map(_inherits_nothing, decoded))
            is_added = _are_added_alike(decoded)
            entries = list(_entries(decoded, adopted, manifest_file, metadata, packer))
            block = (
                AddedBlock(entries, portable, known) if is_added else Block(entries, portable if is_portable else None)
            )
            if is_portable:
                new[portable] = block
        yield block
    next(records, None)  # This checks the end of the last block. Only then may the blocks be reused.
    known.update(new)


def _inherits_nothing(record: Json) -> bool:
    inherited = (record[name] for name in ("snapshot_id", "sequence_number", "file_sequence_number"))
    return record["status"] == Status.EXISTING and None not in inherited


def _are_added_alike(records: Sequence[Json]) -> bool:
    """Whether the records suit an `AddedBlock`."""
    match list(set(map(itemgetter(*LEADING_FIELDS), records))):
        case [(Status.ADDED, int(), None, None)]:
            return True
    return False


def _entries(
    records: Iterable[Json],
    adopted: manifest_schemas.ManifestSchema,
    manifest_file: Json,
    metadata: Metadata,
    packer: _Packer,
) -> Iterator[Entry]:
    spec_id = manifest_file["partition_spec_id"]
    spec = metadata.specs[spec_id]
    layout = adopted.layout
    fields = partitions.partition_fields(layout.partition, spec)
    identities = [(i, f["source-id"]) for i, f in enumerate(spec) if f["transform"] == "identity"]
    unpartitioned = partitions.is_unpartitioned(spec)
    next_row_id = manifest_file.get("first_row_id")
    holds_data = manifest_file["content"] == DATA
    last_partition: Json = {}
    # Entries with equal values share one object.
    shared: dict[tuple[Any, ...], Any] = {}

    for record in records:
        status, data_file = _STATUSES[record["status"]], record["data_file"]
        data_file["content"] = data_file.get("content") or 0
        content = _CONTENTS[data_file["content"]]
        # Java reads into one object, and a null leaves the partition in it as it was.
        last_partition = data_file["partition"] = data_file.get("partition") or last_partition
        for name, value_type in adopted.loose_collections.items():
            data_file[name] = _tightened(data_file[name], bytes if value_type == "bytes" else int)
        if (content == Content.DATA) != holds_data:
            raise ValueError("it mixes data and delete files")
        if data_file.get("key_metadata"):
            raise encrypted(data_file["file_path"])
        _inherit(record, status, manifest_file)
        if next_row_id is not None and data_file.get("first_row_id") is None and status != Status.DELETED:
            data_file["first_row_id"] = next_row_id
            next_row_id += data_file["record_count"]
        partition = partitions.partition_tuple(fields, last_partition) if fields else ()
        is_equality = content == Content.EQUALITY_DELETES
        equality_ids = tuple(sorted(set(data_file.get("equality_ids") or ()))) if is_equality else ()
        if partition not in shared:
            shared[partition] = (spec_id, partition), tuple((source_id, partition[i]) for i, source_id in identities)
        scope, identity = shared[partition]
        file = ContentFile(
            path=data_file["file_path"],
            content=content,
            format=sys.intern(data_file["file_format"].lower()),
            scope=GLOBAL_SCOPE if is_equality and unpartitioned else scope,
            record_count=data_file["record_count"],
            size=data_file["file_size_in_bytes"],
            sequence_number=record["sequence_number"],
            snapshot_id=record["snapshot_id"],
            equality_ids=equality_ids,
            referenced_data_file=_referenced(data_file) if content == Content.POSITION_DELETES else None,
            content_offset=data_file.get("content_offset"),
            content_size=data_file.get("content_size_in_bytes"),
            identity=identity,
            key_statistics=tuple(column_statistics(data_file, i) for i in equality_ids) if is_equality else (),
        )
        if is_equality and not file.equality_ids:
            raise ValueError(f"the equality delete {file.path} names no key")
        if file.is_vector and None in (file.referenced_data_file, file.content_offset, file.content_size):
            raise ValueError(f"the deletion vector in {file.path} has no data file, offset or size")
        yield Entry(file, status, spec_id, record.get("file_sequence_number"), layout, packer(record))


def _records(
    container: avro.Container, adopted: manifest_schemas.ManifestSchema, *, leaves_maps: bool
) -> Iterator[Json]:
    """With `leaves_maps`, the column metrics stay encoded where they can. Delete files have few, and need them."""

    def read_as(schema: str) -> Iterator[Json]:
        split = split_schema(schema) if leaves_maps else None
        return container.metadata_records_by(split.reader(), schema) if split else container.metadata_records(schema)

    if adopted.fixed_sizes:
        # Nothing in the file says whether Java wrote it. If it did not, these lengths come out wrong.
        with suppress(EqdvError):
            records = list(read_as(adopted.schema_as_java_writes))
            tuples = filter(None, (record["data_file"]["partition"] for record in records))
            if all(t[name] is None or len(t[name]) == n for t in tuples for name, n in adopted.fixed_sizes.items()):
                return iter(records)
    return read_as(adopted.schema)


def _tightened(collection: Any, value_type: type) -> list[Any] | None:
    """A map or list without the items that say nothing to Java, and that our schema cannot hold."""
    if not isinstance(collection, list):
        return None
    return [
        item
        for item in collection
        if isinstance(item, int)
        or (isinstance(item, dict) and isinstance(item["key"], int) and isinstance(item["value"], value_type))
    ]


def _inherit(record: Json, status: Status, manifest_file: Json) -> None:
    if record.get("snapshot_id") is None:
        record["snapshot_id"] = manifest_file["added_snapshot_id"]
    inherited = manifest_file["sequence_number"]
    if status == Status.ADDED or inherited == 0:
        for name in ("sequence_number", "file_sequence_number"):
            if record.get(name) is None:
                record[name] = inherited
    elif record.get("sequence_number") is None:
        if status == Status.EXISTING:
            raise ValueError("an existing entry has no sequence number")
        record["sequence_number"] = inherited


def _referenced(data_file: Json) -> str | None:
    """The one data file that a position delete names, where its entry tells."""
    if path := data_file.get("referenced_data_file"):
        return str(path)
    lower = statistic(data_file, "lower_bounds", FILE_PATH_FIELD_ID)
    same = lower is not None and lower == statistic(data_file, "upper_bounds", FILE_PATH_FIELD_ID)
    return lower.decode() if same else None


def encode_manifest(blocks: Sequence[Block], snapshot_id: int, metadata: Metadata) -> bytes:
    """A manifest of entries that share a spec, a layout and a kind of content, each with its own status."""
    first = blocks[0].entries[0]
    spec = metadata.specs[first.spec_id]
    schema = schema_with_sources(metadata, spec)
    header = {
        "schema": json.dumps(schema),
        "schema-id": str(schema.get("schema-id", 0)),
        "partition-spec": json.dumps(spec),
        "partition-spec-id": str(first.spec_id),
        "format-version": str(metadata.format_version),
        "content": "data" if first.file.content == Content.DATA else "deletes",
    }
    avro_schema = manifest_schemas.manifest_schema(first.layout, metadata.format_version)

    def stored(block: Block) -> avro.StoredBlock:
        if block.portable and block.portable.schema == avro_schema:
            return block.portable.stored
        records = [_record_to_write(entry, snapshot_id) for entry in block.entries]
        return (_encode_data_block if first.file.content == Content.DATA else avro.encode_block)(avro_schema, records)

    return avro.join_blocks(avro_schema, map(stored, blocks), header)


def _encode_data_block(schema: str, records: Sequence[Json]) -> avro.StoredBlock:
    """Column metrics that are still encoded are copied as they are."""
    if (split := split_schema(schema)) is None:
        for record in records:
            decode_maps(record["data_file"])
        return avro.encode_block(schema, records)
    plain = io.BytesIO()
    for record in records:
        split.write(plain, record)
    return avro.compress_block(len(records), plain.getbuffer())


def _record_to_write(entry: Entry, snapshot_id: int) -> Json:
    record: Json = entry.encoded_record() | {"status": int(entry.status)}
    if entry.status != Status.EXISTING:
        record["snapshot_id"] = snapshot_id
    if entry.status == Status.ADDED:
        # Left to be inherited, so that the manifest can be reused after a commit conflict.
        record["file_sequence_number"] = record["data_file"]["first_row_id"] = None
        record["sequence_number"] = entry.file.sequence_number if entry.keeps_sequence_number else None
    return record


def describe_manifest(entries: Sequence[Entry], metadata: Metadata) -> Json:
    """The fields of a manifest list record that follow from the manifest's entries."""
    first = entries[0]
    fields = partitions.partition_fields(first.layout.partition, metadata.specs[first.spec_id])
    one_per_partition = {entry.file.scope: entry for entry in entries}.values()
    records = [entry.data_file()["partition"] for entry in one_per_partition]
    stated = [e.file.sequence_number for e in entries if e.status == Status.EXISTING or e.keeps_sequence_number]
    return {
        "partition_spec_id": first.spec_id,
        "content": DATA if first.file.content == Content.DATA else DELETES,
        "min_sequence_number": min(stated, default=None),
        "partitions": partitions.summarize(fields, records),
        **count_entries(entries),
    }


def count_entries(entries: Sequence[Entry]) -> Json:
    counts = dict.fromkeys(chain.from_iterable(COUNT_FIELDS.values()), 0)
    for entry in entries:
        files, rows = COUNT_FIELDS[entry.status]
        counts[files] += 1
        counts[rows] += entry.file.record_count
    return counts


def schema_with_sources(metadata: Metadata, spec: Sequence[Json]) -> Json:
    """The newest schema that the spec binds to. An old spec's source column may have been dropped."""
    sources = {i for field in spec for i in field.get("source-ids") or [field["source-id"]]}
    for schema in (metadata.schema, *reversed(metadata.schemas)):
        if sources <= {path[-1]["id"] for path in field_paths(schema)}:
            return schema
    return metadata.schema
