"""Which entries share a manifest, and which share an Avro block.

To replace one vector, a commit must rewrite the manifest that lists it. So position deletes lie in many small
manifests, and those in small blocks: a block that has not changed is copied as bytes, and readers in this process
know it by those. New vectors, the likeliest to be replaced again, stay in the smallest manifests.

Iceberg's Java writer limits how many there can be. It merges a spec's delete manifests once there are 100, and
whenever they pass its target size together. Splitting them again would only start a tug of war.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from eqdv.tables.common.text import parse_boolean
from eqdv.tables.live import LiveFiles, Manifest
from eqdv.tables.spec.blocks import Block
from eqdv.tables.spec.entries import Content, Entry, Status
from eqdv.tables.spec.manifests import DELETES
from eqdv.tables.spec.metadata import Metadata

_ENTRIES_PER_MANIFEST, _ENTRIES_PER_BLOCK = 10_000, 500
_SMALL = 1000
# A manifest of position deletes shrinks to half its size before it is small, so there may be twice as many.
_DELETE_MANIFESTS = 40
_FEWEST_DELETES, _MOST_DELETES = 256, 5000
_DELETES_PER_BLOCK = 64
_JAVAS_TARGET_BYTES = 8 << 20

# An entry to encode, or a block to copy.
Piece = Entry | Block


def merges_manifests(metadata: Metadata) -> bool:
    return metadata.setting("commit.manifest-merge.enabled", parse_boolean, True)


class Packing(NamedTuple):
    # The position deletes in a new manifest: from this many to twice as many.
    deletes_per_manifest: int
    # Whether a manifest that has more is split as it is rewritten.
    splits: bool

    @classmethod
    def of(cls, metadata: Metadata, live: LiveFiles, added: Iterable[Entry] = ()) -> "Packing":
        count = sum(len(block.position_deletes) for block in live.blocks) + sum(map(_is_position_delete, added))
        size = sum(listed["manifest_length"] for listed, _ in live.manifests if listed["content"] == DELETES)
        target = metadata.setting("commit.manifest.target-size-bytes", int, _JAVAS_TARGET_BYTES)
        return cls(
            min(max(count // _DELETE_MANIFESTS, _FEWEST_DELETES), _MOST_DELETES),
            splits=size < target * 3 // 4 or not merges_manifests(metadata),
        )

    def is_small(self, manifest: Manifest) -> bool:
        return len(manifest.entries) < (self.deletes_per_manifest // 2 if has_position_deletes(manifest) else _SMALL)

    def manifests(self, sources: Iterable[tuple[Manifest | None, Iterable[Piece]]]) -> Iterator[list[Block]]:
        """The blocks of each manifest to write, given what comes from each old manifest, or from none."""
        groups: dict[tuple[Hashable, int | None], list[Piece]] = defaultdict(list)
        for place, (source, pieces) in enumerate(sources):
            # A large manifest keeps its own position deletes, and with them its narrow range of partitions.
            origin = place if source and not self.is_small(source) else None
            for piece in pieces:
                first = _entries_of(piece)[0]
                # Deleted entries go apart, so that the next snapshot can drop them without rewriting the others.
                content = first.file.content == Content.DATA if first.status == Status.DELETED else first.file.content
                kind = (content, first.spec_id, first.layout, first.status)
                groups[kind, origin if _is_position_delete(first) else None].append(piece)
        for (_, origin), pieces in groups.items():
            count = sum(len(_entries_of(piece)) for piece in pieces)
            if not _is_position_delete(_entries_of(pieces[0])[0]):
                yield from _split(_blocks(pieces, _ENTRIES_PER_BLOCK), count, -(-count // _ENTRIES_PER_MANIFEST))
            else:
                parts = count // self.deletes_per_manifest if self.splits or origin is None else 1
                yield from _split(_blocks(pieces, _DELETES_PER_BLOCK), count, parts)


def has_position_deletes(manifest: Manifest) -> bool:
    return any(block.position_deletes for block in manifest.entries.blocks)


def block_to_copy(block: Block) -> Block | None:
    """The block's entries as existing ones, if those are to be copied as bytes.

    A block that has shrunk is encoded again, together with any neighbour that is.
    """
    size = len(block.entries)
    is_sized = _DELETES_PER_BLOCK // 2 <= size <= _DELETES_PER_BLOCK
    return block.as_existing if is_sized and len(block.position_deletes) == size else None


def _is_position_delete(entry: Entry) -> bool:
    return entry.file.content == Content.POSITION_DELETES and entry.status != Status.DELETED


def _entries_of(piece: Piece) -> Sequence[Entry]:
    return piece.entries if isinstance(piece, Block) else (piece,)


def _blocks(pieces: Sequence[Piece], most: int) -> Iterator[Block]:
    for is_block, run in groupby(pieces, lambda piece: isinstance(piece, Block)):
        if is_block:
            yield from (piece for piece in run if isinstance(piece, Block))
            continue
        entries = [piece for piece in run if isinstance(piece, Entry)]
        count, parts = len(entries), -(-len(entries) // most)
        yield from (Block(entries[count * i // parts : count * (i + 1) // parts]) for i in range(parts))


def _split(blocks: Iterable[Block], count: int, parts: int) -> Iterable[list[Block]]:
    """Evenly, as far as whole blocks allow. `count` is the number of their entries."""
    by_part, before = defaultdict(list), 0
    for block in blocks:
        by_part[before * parts // count].append(block)
        before += len(block.entries)
    return by_part.values()
