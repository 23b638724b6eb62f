"""Write the manifests and manifest list of a new snapshot."""

import secrets
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.commits.packing import Packing, Piece, block_to_copy, has_position_deletes, merges_manifests
from eqdv.tables.commits.summary import summarize, trimmed
from eqdv.tables.files.locations import metadata_location
from eqdv.tables.live import LiveFiles, Manifest
from eqdv.tables.spec import manifests
from eqdv.tables.spec.blocks import Block
from eqdv.tables.spec.entries import ContentFile, Entry, FileId, Status
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot

# Small manifests are merged, once there are more than this many of a kind.
_MOST_SMALL = 16
# What decides a listed manifest's entries.
_IDENTITY = ("manifest_path", "sequence_number", "first_row_id")


class Operation(StrEnum):
    APPEND = "append"
    DELETE = "delete"
    OVERWRITE = "overwrite"
    REPLACE = "replace"


@dataclass(frozen=True)
class NewSnapshot:
    """A change to a parent snapshot, in finished files."""

    id: int
    # The branch that moves to it, if any.
    branch: str | None
    parent: Snapshot | None
    operation: Operation
    # Beside the counts and totals, which follow from the files.
    summary: Mapping[str, str]
    added: Sequence[Entry] = ()
    removed: Sequence[ContentFile] = ()
    # Newer manifests are not merged, so that a busy writer does not spoil the work of the last attempt.
    merge_up_to: int = -1
    # Live entries that move to a copy of their file, with its path.
    copies: Mapping[Entry, str] = field(default_factory=dict)
    # Is given the snapshot once its files are written, and may raise.
    check: Callable[[Json], None] | None = None
    # An empty snapshot that the same commit puts between `parent` and this one. The added entries carry its id.
    prelude_id: int | None = None


class DraftSnapshot(NamedTuple):
    json: Json
    # The new and old files that it refers to directly, and those that it adds.
    paths: set[str]
    manifest_list: manifests.ManifestList


def new_snapshot_id() -> int:
    return secrets.randbits(63) or 1


def write_snapshot(
    drafts: Drafts, metadata: Metadata, live: LiveFiles, change: NewSnapshot, previous: DraftSnapshot | None
) -> DraftSnapshot:
    """`live` is its parent's files, and `previous` the snapshot that the same commit adds before it."""
    counts = summarize(live.blocks, [entry.file for entry in change.added], live.each_of(change.removed))
    summary = {"operation": str(change.operation), **counts, **change.summary}
    parent_id = change.prelude_id or (change.parent.id if change.parent else None)
    snapshot = start_snapshot(metadata, change.id, parent_id, summary, previous)
    written, kept = write_manifests(drafts, metadata, live, change)
    if change.prelude_id and previous:
        # After an upgrade to version 3, the prelude is the snapshot that has assigned the row ids.
        in_prelude = {listed["manifest_path"]: listed for listed in previous.manifest_list.manifest_files}
        kept = [in_prelude[listed["manifest_path"]] for listed in kept]
    draft = finish_snapshot(
        drafts, metadata, snapshot, live.manifest_list._replace(manifest_files=kept), written, previous
    )
    if change.check:
        change.check(draft.json)
    return draft._replace(paths=draft.paths.union((e.file.path for e in change.added), change.copies.values()))


def start_snapshot(
    metadata: Metadata, snapshot_id: int, parent_id: int | None, summary: Json, previous: DraftSnapshot | None
) -> Json:
    assert metadata.format_version > 1, "Java cannot load a version 1 table that has a sequence number"
    last = previous.json if previous else None
    return {
        "sequence-number": last["sequence-number"] + 1 if last else metadata.next_sequence_number,
        "snapshot-id": snapshot_id,
        **({} if parent_id is None else {"parent-snapshot-id": parent_id}),
        # This is the earliest time that the snapshot may have. The transaction raises it to the time of the commit.
        "timestamp-ms": last["timestamp-ms"] if last else metadata.json["last-updated-ms"],
        "summary": trimmed(summary),
        # This and the manifests are named as Java names them: SeaweedFS refuses other names.
        "manifest-list": metadata_location(metadata, f"snap-{snapshot_id}-1-{uuid.uuid4()}.avro"),
        "schema-id": metadata.schema.get("schema-id", 0),
    }


def finish_snapshot(
    drafts: Drafts,
    metadata: Metadata,
    snapshot: Json,
    kept: manifests.ManifestList,
    written: Sequence[Json],
    previous: DraftSnapshot | None,
) -> DraftSnapshot:
    """Give out its row ids, and write its manifest list."""
    listed = [*(_at_sequence_number(new, snapshot["sequence-number"]) for new in written), *kept.manifest_files]
    if metadata.format_version >= 3:
        last = previous.json if previous else None
        first_row_id = last["first-row-id"] + last["added-rows"] if last else metadata.json.get("next-row-id", 0)
        listed, next_row_id = _assign_row_ids(listed, first_row_id)
        snapshot = snapshot | {"first-row-id": first_row_id, "added-rows": next_row_id - first_row_id}
    manifest_list, path = kept._replace(manifest_files=listed), snapshot["manifest-list"]
    drafts.write(path, manifests.encode_manifest_list(manifest_list, snapshot, metadata.format_version))
    return DraftSnapshot(snapshot, {path, *(manifest["manifest_path"] for manifest in listed)}, manifest_list)


def write_manifests(
    drafts: Drafts, metadata: Metadata, live: LiveFiles, change: NewSnapshot
) -> tuple[list[Json], list[Json]]:
    """The manifest list records of the manifests that a change writes, and of those that it keeps."""
    removed, paths = {file.id for file in change.removed}, {file.path for file in change.removed}
    touched = live.blocks_with(change.removed, change.copies.keys())
    # A merged manifest would get other row ids than the prelude assigns to its files.
    may_merge = not (change.prelude_id and _lacks_row_ids(metadata, live))
    rewritten, kept = split_manifests(live, touched, mergeable(metadata, live, change.merge_up_to if may_merge else -1))
    # Java's expiry deletes the path of a deleted entry, even if a live entry has it too.
    still_live = frozenset(file.path for file in live.files_at(paths) if file.id not in removed)

    def carry(manifest: Manifest) -> Iterator[Piece]:
        return carry_over(manifest, touched, removed, change.copies, unrecorded=still_live)

    def write(sources: Iterable[tuple[Manifest | None, Iterable[Piece]]], entry_id: int | None = None) -> list[Json]:
        packing = Packing.of(metadata, live, change.added)
        return write_blocks(drafts, metadata, change.id, list(packing.manifests(sources)), entry_id)

    # Two sets, so that a writer who merges our sources does not cost us the manifests of our own files.
    added_key = ("added", change.id, change.prelude_id, tuple(entry.file.id for entry in change.added))
    sources = tuple(tuple(m.manifest_file.get(name) for name in _IDENTITY) for m in rewritten)
    carried_key = ("carried", change.id, sources, frozenset(removed), still_live, frozenset(change.copies.items()))
    added = (entry._replace(status=Status.ADDED) for entry in change.added)
    return [
        *drafts.once(added_key, partial(write, [(None, added)], change.prelude_id)),
        *drafts.once(carried_key, partial(write, [(manifest, carry(manifest)) for manifest in rewritten])),
    ], kept


def split_manifests(live: LiveFiles, touched: Set[Block], also: Set[str]) -> tuple[list[Manifest], list[Json]]:
    """Those to rewrite, which `also` names by path, and the records of the others."""
    rewritten, kept = [], []
    for manifest in live.current_manifests:
        if manifest.manifest_file["manifest_path"] in also or not touched.isdisjoint(manifest.entries.blocks):
            rewritten.append(manifest)
        else:
            kept.append(manifest.manifest_file)
    return rewritten, kept


def mergeable(metadata: Metadata, live: LiveFiles, up_to: int) -> set[str]:
    """The paths of the small manifests that a commit merges."""
    if not merges_manifests(metadata):
        return set()
    packing, kinds = Packing.of(metadata, live), defaultdict(list)
    for manifest in live.current_manifests:
        listed = manifest.manifest_file
        if packing.is_small(manifest) and listed["sequence_number"] <= up_to:
            kind = listed["content"], has_position_deletes(manifest), listed["partition_spec_id"]
            kinds[*kind, manifest.entries[0].layout].append(listed["manifest_path"])
    return {path for paths in kinds.values() if len(paths) > _MOST_SMALL for path in paths}


def carry_over(
    manifest: Manifest, touched: Set[Block], removed: Set[FileId], copies: Mapping[Entry, str], unrecorded: Set[str]
) -> Iterator[Piece]:
    """What a rewritten manifest passes on. A removed file whose path is `unrecorded` leaves no deleted entry."""
    for block in manifest.entries.blocks:
        if block not in touched and (copy := block_to_copy(block)):
            yield copy
            continue
        for entry in block.live:
            if entry.file.id not in removed:
                moved = entry.at(copies[entry]) if copies and entry in copies else entry
                yield moved._replace(status=Status.EXISTING)
            elif entry.file.path not in unrecorded:
                yield entry._replace(status=Status.DELETED)


def write_blocks(
    drafts: Drafts, metadata: Metadata, snapshot_id: int, contents: Sequence[list[Block]], entry_id: int | None = None
) -> list[Json]:
    """Writes a manifest for each list of blocks. Added and deleted entries get `entry_id`, or else `snapshot_id`."""

    def write(blocks: list[Block]) -> Json:
        path = metadata_location(metadata, f"{uuid.uuid4()}-m0.avro")
        data = manifests.encode_manifest(blocks, entry_id or snapshot_id, metadata)
        drafts.write(path, data)
        described = manifests.describe_manifest([entry for block in blocks for entry in block.entries], metadata)
        return {"manifest_path": path, "manifest_length": len(data), "added_snapshot_id": snapshot_id, **described}

    return drafts.each(write, contents, metadata_location(metadata, "m0.avro"))


def _at_sequence_number(manifest_file: Json, number: int) -> Json:
    oldest = manifest_file["min_sequence_number"]
    return manifest_file | {"sequence_number": number, "min_sequence_number": number if oldest is None else oldest}


def _lacks_row_ids(metadata: Metadata, live: LiveFiles) -> bool:
    return metadata.format_version >= 3 and any(_is_unnumbered(m.manifest_file) for m in live.current_manifests)


def _is_unnumbered(manifest_file: Json) -> bool:
    return bool(manifest_file["content"] == manifests.DATA and manifest_file.get("first_row_id") is None)


def _assign_row_ids(manifest_files: list[Json], next_row_id: int) -> tuple[list[Json], int]:
    assigned = []
    for listed in manifest_files:
        if _is_unnumbered(listed):
            listed = listed | {"first_row_id": next_row_id}
            next_row_id += listed["added_rows_count"] + listed["existing_rows_count"]
        assigned.append(listed)
    return assigned, next_row_id
