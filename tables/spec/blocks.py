"""A manifest's entries, in blocks that snapshots share. Whatever is derived from a block is computed once."""

import io
import zlib
from collections.abc import Iterable, MutableMapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import fastavro

from eqdv.tables.spec.avro import StoredBlock, compress_block
from eqdv.tables.spec.entries import Content, ContentFile, Entry, Status
from eqdv.tables.spec.metadata import Json

# The fields with which every entry begins in eqdv's manifest schema.
LEADING_FIELDS = ("status", "snapshot_id", "sequence_number", "file_sequence_number")
_LEADING_TYPES: tuple[Any, ...] = ("int", *[["null", "long"]] * 3)


class Portable(NamedTuple):
    """The bytes of an Avro block whose entries inherit nothing, and so fit any manifest of that schema and spec."""

    schema: str
    spec_id: int
    stored: StoredBlock


class Block:
    """Some consecutive entries of a manifest, which never change. Blocks compare by identity."""

    def __init__(self, entries: Sequence[Entry], portable: Portable | None = None) -> None:
        self.entries = entries
        self.portable = portable
        # Blocks with the same key list the same files, and differ at most in the entries' status.
        self.files_key = object()

    @property
    def as_existing(self) -> "Block | None":
        """The block that a rewritten manifest can copy in place of this one, or None if the entries must be encoded."""
        return self if self.portable else None

    @cached_property
    def live(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.status != Status.DELETED]

    @cached_property
    def paths(self) -> frozenset[str]:
        """The paths of the live entries."""
        return frozenset(entry.file.path for entry in self.live)

    @cached_property
    def equality_deletes(self) -> list[ContentFile]:
        return [entry.file for entry in self.live if entry.file.content == Content.EQUALITY_DELETES]

    @cached_property
    def position_deletes(self) -> list[ContentFile]:
        """Deletion vectors and position delete files."""
        return [entry.file for entry in self.live if entry.file.content == Content.POSITION_DELETES]

    @cached_property
    def position_delete_files(self) -> list[ContentFile]:
        return [delete for delete in self.position_deletes if not delete.is_vector]


class AddedBlock(Block):
    """A block in eqdv's schema whose entries one snapshot added. They state its id, and inherit both sequence numbers.

    A later manifest lists these entries as existing, with their numbers. That changes only the leading fields, which
    are the same bytes in every record. To replace those bytes is far faster than to encode the records and decode them
    again, which would make the cycles after a large commit slow.
    """

    def __init__(self, entries: Sequence[Entry], encoded: Portable, known: MutableMapping[Portable, Block]) -> None:
        """`encoded` has the block's bytes. The block of existing entries will be added to `known`."""
        super().__init__(entries)
        self._encoded, self._known = encoded, known

    @cached_property
    def as_existing(self) -> Block | None:
        file, (records, data) = self.entries[0].file, self._encoded.stored
        added = _encode_leading_fields(Status.ADDED, file.snapshot_id, None, None)
        existing = _encode_leading_fields(Status.EXISTING, file.snapshot_id, file.sequence_number, file.sequence_number)
        plain = zlib.decompress(data, wbits=-15)
        if plain.count(added) != records:  # The same bytes also occur inside a record.
            return None
        portable = self._encoded._replace(stored=compress_block(records, memoryview(plain.replace(added, existing))))
        block = Block([Entry(entry.file, Status.EXISTING, *entry[2:]) for entry in self.entries], portable)
        block.files_key = self.files_key
        return self._known.setdefault(portable, block)


def _encode_leading_fields(*values: int | None) -> bytes:
    out = io.BytesIO()
    for avro_type, value in zip(_LEADING_TYPES, values, strict=True):
        fastavro.schemaless_writer(out, avro_type, value)
    return out.getvalue()


class Entries(list[Entry]):
    """All entries of one manifest. `measured` has its true length and counts, under a manifest list's names."""

    def __init__(self, blocks: Iterable[Block], measured: Json) -> None:
        self.measured = measured
        self.blocks = list(blocks)
        super().__init__(chain.from_iterable(block.entries for block in self.blocks))
