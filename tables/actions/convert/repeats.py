"""Data files that are listed more than once, as a replayed commit leaves them. A reader returns each entry's rows.

A position delete names a path, and so hits every entry of it. That is right while they lose the same rows. An
entry that keeps others, say because it is newer than a delete, moves to a byte copy of the file.

The oldest entry keeps the path, and gets the new position delete. That makes a concurrent compaction of the path
fail its validation, which it must, since it would leave the copy live.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import xxhash
from pyroaring import BitMap64

from eqdv.tables.actions.deletes.merging import Merged, Rewrite, rewrites_of
from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.files.positions import Positions
from eqdv.tables.live import AffectedFiles, LiveFiles, layers
from eqdv.tables.spec.entries import ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.staging import obstacles
from eqdv.tables.staging.promotion import Promotion
from eqdv.tables.table import Table

# A copy's name ends in this, a digest of the original's path, and its format.
_COPY_OF = "-copy-of-"


def diverging(
    table: Table,
    live: LiveFiles,
    deletes: Sequence[ContentFile],
    staged: Positions,
    resolve: Callable[[Sequence[Entry]], Positions],
) -> dict[Entry, Rewrite]:
    """The deleted rows of each repeated entry whose deletes may differ from those of its path's oldest entry."""
    found: dict[Entry, Rewrite] = {}
    affected = AffectedFiles(deletes)
    for layer in layers(dict.fromkeys(live.repeats)):
        applying = table.position_deletes(live, (entry.file for entry in layer))
        oldest = table.position_deletes(live, (live.data[path].file for path in applying))
        unlike = [
            entry
            for entry in layer
            if applying[entry.file.path] != oldest[entry.file.path]
            or not _is_alike(live.data[entry.file.path], entry, deletes)
        ]
        reached = [entry for entry in unlike if entry.file in affected]
        resolved = resolve(reached) if reached else {}
        new = {path: resolved.get(path, BitMap64()) | staged.get(path, BitMap64()) for path in applying}
        found |= {rewrite.data: rewrite for rewrite in rewrites_of(table, live, unlike, new).values()}
    return found


def _is_alike(oldest: Entry, repeat: Entry, deletes: Sequence[ContentFile]) -> bool:
    def description(entry: Entry) -> Any:
        return entry.file.scope, entry.record()["data_file"] | {"first_row_id": None}

    low, high = oldest.file.sequence_number, repeat.file.sequence_number
    return description(oldest) == description(repeat) and not any(low < d.sequence_number <= high for d in deletes)


def separate(merged: Merged, repeats: Mapping[Entry, Rewrite], name_copy: Callable[[Entry], str]) -> Merged:
    """Moves a diverging entry to a copy of its file, where its path's position deletes would be wrong for it."""
    removed = {delete.id for delete in merged.removed}
    rewrites, copies = dict(merged.rewrites), {}
    for entry, rewrite in repeats.items():
        if shared := merged.rewrites.get(entry.file.path):
            suits = (shared.data.file.scope, shared.positions) == (entry.file.scope, rewrite.positions)
        else:
            suits = not rewrite.rows_deleted and not any(delete.id in removed for delete in rewrite.absorbed)
        if not suits:
            path = copies[entry] = name_copy(entry)
            if rewrite.positions:
                rewrites[path] = rewrite._replace(data=entry.at(path))
    return Merged(rewrites, merged.removed, copies)


def rows_deleted(live: LiveFiles, merged: Merged, repeats: Mapping[Entry, Rewrite]) -> int:
    """The newly deleted rows, counted once for each entry of a file, as a reader would."""
    oldest = [rewrite for path, rewrite in merged.rewrites.items() if path not in merged.copies.values()]
    others = [repeats.get(entry) or merged.rewrites.get(entry.file.path) for entry in live.repeats]
    return sum(rewrite.rows_deleted for rewrite in (*oldest, *others) if rewrite)


def write_copies(drafts: Drafts, copies: Mapping[Entry, str]) -> None:
    for entry, path in copies.items():
        drafts.once(("copy", path), partial(drafts.copy, entry.file.path, path))


def copy_suffix(original: ContentFile) -> str:
    return f"{_COPY_OF}{_digest(original.path)}.{original.format}"


def copies_beside_originals(data_paths: Collection[str]) -> set[str]:
    """The copies among these paths whose originals are among them too."""
    copies = [path for path in data_paths if _COPY_OF in path]
    names = [_COPY_OF + _digest(path) for path in data_paths] if copies else []
    return {path for path in copies if any(name in path for name in names)}


def staged_on_copies(
    table: Table, metadata: Metadata, staged: Sequence[ContentFile], data_paths: Iterable[str]
) -> Positions:
    """The rows of copies that staged position deletes remove: on their branch, the entry still has the old path."""
    found: Positions = {}
    copies = [path for path in data_paths if _COPY_OF in path] if staged else []
    for delete, named in zip(staged, table.positions(staged), strict=True) if copies else ():
        for original, positions in named.items():
            for path in (path for path in copies if _COPY_OF + _digest(original) in path):
                if path not in table.live(metadata, metadata.snapshot(delete.snapshot_id)).data:
                    found[path] = positions | found.get(path, BitMap64())
    return found


def check_repeats_remain(table: Table, metadata: Metadata, promotion: Promotion, target: LiveFiles) -> None:
    """Stops a promotion if another engine has compacted a copy whose rows a staged position delete names."""
    deletes = promotion.position_deletes
    named = {
        path: delete
        for delete, paths in zip(deletes[::-1], table.positions(deletes)[::-1], strict=True)
        for path in paths
        if path not in promotion.data
    }
    if not named:
        return
    oldest = min(named.values(), key=lambda delete: delete.sequence_number)
    branch = table.live(metadata, metadata.snapshot(oldest.snapshot_id))
    listed, held = (Counter(entry.file.path for entry in live.repeats) for live in (branch, target))
    for path in named.keys() & listed.keys():
        name = _COPY_OF + _digest(path)
        if held[path] + sum(name in copy and copy not in branch.data for copy in target.data) < listed[path]:
            adder = promotion.adder_of(named[path])
            raise obstacles.stray_position(metadata, promotion.branches, adder, f"a second entry of {path}")


def _digest(path: str) -> str:
    return xxhash.xxh64_hexdigest(path.encode(errors="surrogateescape"))
