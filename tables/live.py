"""The files that are live in one snapshot, and the spec's rules on which deletes apply to which.

Manifests never change, so two snapshots differ only in the blocks of entries that they do not share. The lookups by
path are therefore carried over from one snapshot to the next, and updated for those blocks alone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.spec.blocks import Block, Entries
from eqdv.tables.spec.entries import GLOBAL_SCOPE, Content, ContentFile, Entry, Scope
from eqdv.tables.spec.manifests import ManifestList
from eqdv.tables.spec.metadata import Json

T = TypeVar("T")


class Manifest(NamedTuple):
    # Its record in the manifest list.
    manifest_file: Json
    entries: Entries


class FileChanges(NamedTuple):
    """The data files and position deletes that differ between two snapshots."""

    # Data files. One whose manifest was rewritten is in both.
    added_data: list[Entry]
    removed_paths: set[str]
    # Position deletes.
    added: list[ContentFile]
    removed: list[ContentFile]

    @classmethod
    def between(cls, before: Sequence[Block], after: Sequence[Block]) -> "FileChanges":
        old, new = _blocks_only_in(before, after), _blocks_only_in(after, before)
        old_data, new_data = (
            [entry for block in blocks for entry in block.live if entry.file.content == Content.DATA]
            for blocks in (old, new)
        )
        old_deletes, new_deletes = ([d for block in blocks for d in block.position_deletes] for blocks in (old, new))
        return cls(
            new_data,
            {entry.file.path for entry in old_data},
            added=_only_in(new_deletes, old_deletes),
            removed=_only_in(old_deletes, new_deletes),
        )

    @property
    def data_paths(self) -> set[str]:
        return self.removed_paths.union(entry.file.path for entry in self.added_data)


def _blocks_only_in(blocks: Sequence[Block], others: Sequence[Block]) -> list[Block]:
    by_key = {block.files_key: block for block in blocks}
    keys = _only_in([block.files_key for block in blocks], [block.files_key for block in others])
    return [by_key[key] for key in keys]


def _only_in(items: Sequence[T], others: Sequence[T]) -> list[T]:
    """The items that `others` lacks. An item that is there twice counts twice."""
    return list((Counter(items) - Counter(others)).elements()) if items and others else list(items)


@dataclass(frozen=True)
class ByPath:
    """The live entries of some blocks, by the data file that they are about."""

    blocks: Sequence[Block] = ()
    # The oldest entry of each path, and the further ones.
    data: dict[str, Entry] = field(default_factory=dict)
    repeats: list[Entry] = field(default_factory=list)
    # Position deletes by the one data file that their entries name. Under None are those that may name several.
    naming: dict[str | None, tuple[ContentFile, ...]] = field(default_factory=dict)
    # Paths in `naming` that are not in `data`.
    dangling: Set[str] = frozenset()

    def moved_to(self, blocks: Sequence[Block]) -> "ByPath":
        difference = FileChanges.between(self.blocks, blocks)
        data, repeats = self._data_after(difference, blocks)
        naming, named = self._naming_after(difference)
        doubtful = (path for path in chain(self.dangling, difference.data_paths, named) if path is not None)
        return ByPath(blocks, data, repeats, naming, {path for path in doubtful if path in naming and path not in data})

    def _data_after(self, difference: FileChanges, blocks: Sequence[Block]) -> tuple[dict[str, Entry], list[Entry]]:
        if not (difference.data_paths or self.repeats):
            return self.data, []
        data, added = self.data.copy(), Counter(entry.file.path for entry in difference.added_data)
        repeated = {entry.file.path for entry in self.repeats}
        for path in difference.removed_paths - repeated:
            del data[path]
        repeated |= {path for path, count in added.items() if count > 1 or path in data}
        for path in repeated:
            data.pop(path, None)
        data |= {entry.file.path: entry for entry in difference.added_data if entry.file.path not in repeated}
        # In the order of the manifests, so that the result does not depend on the snapshot that it came from.
        repeats = []
        for entry in _entries_at(blocks, repeated):
            if entry.file.content == Content.DATA and (other := data.setdefault(entry.file.path, entry)) is not entry:
                data[entry.file.path], repeat = sorted((other, entry), key=_seniority)
                repeats.append(repeat)
        return data, repeats

    def _naming_after(
        self, difference: FileChanges
    ) -> tuple[dict[str | None, tuple[ContentFile, ...]], Set[str | None]]:
        """The new value of `naming`, and the keys that changed."""
        changes: dict[str | None, tuple[list[ContentFile], list[ContentFile]]] = defaultdict(lambda: ([], []))
        for side, deletes in enumerate((difference.added, difference.removed)):
            for delete in deletes:
                changes[delete.referenced_data_file][side].append(delete)
        naming = self.naming.copy() if changes else self.naming
        for path, (added, removed) in changes.items():
            if remaining := (*_only_in(naming.pop(path, ()), removed), *added):
                naming[path] = remaining
        return naming, changes.keys()


def _entries_at(blocks: Iterable[Block], paths: Set[str]) -> Iterator[Entry]:
    for block in blocks if paths else ():
        if not block.paths.isdisjoint(paths):
            yield from (entry for entry in block.live if entry.file.path in paths)


@dataclass(eq=False)
class LiveFiles:
    """The live files of one snapshot. Callers must not change the results, which other snapshots share."""

    manifest_list: ManifestList = field(default_factory=ManifestList)
    manifests: list[Manifest] = field(default_factory=list)
    # The lookups of any other snapshot, to start from. The more blocks the two share, the less work is left.
    near: ByPath = field(default_factory=ByPath)

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for manifest in self.manifests for block in manifest.entries.blocks]

    @cached_property
    def current_manifests(self) -> list[Manifest]:
        """The manifests with a live entry. The others only record what an earlier snapshot removed."""
        return [manifest for manifest in self.manifests if any(block.live for block in manifest.entries.blocks)]

    @cached_property
    def by_path(self) -> ByPath:
        self.near = self.near.moved_to(self.blocks)
        return self.near

    @property
    def data(self) -> dict[str, Entry]:
        """The oldest entry of each path."""
        return self.by_path.data

    @property
    def repeats(self) -> list[Entry]:
        """Further entries for paths in `data`."""
        return self.by_path.repeats

    @cached_property
    def equality_deletes(self) -> list[ContentFile]:
        return [delete for block in self.blocks for delete in block.equality_deletes]

    @cached_property
    def position_deletes(self) -> list[ContentFile]:
        """Deletion vectors and position delete files."""
        return [delete for block in self.blocks for delete in block.position_deletes]

    @cached_property
    def position_delete_files(self) -> list[ContentFile]:
        return [delete for block in self.blocks for delete in block.position_delete_files]

    def naming(self, path: str | None) -> tuple[ContentFile, ...]:
        """The position deletes whose entries name this data file. For None, those that may name several."""
        return self.by_path.naming.get(path, ())

    def files(self) -> list[ContentFile]:
        data = [entry.file for entry in (*self.data.values(), *self.repeats)]
        return [*data, *self.equality_deletes, *self.position_deletes]

    def files_at(self, paths: Set[str]) -> list[ContentFile]:
        """The data and delete files at these paths, once for each entry."""
        return [entry.file for entry in _entries_at(self.blocks, paths)]

    def each_of(self, files: Sequence[ContentFile]) -> list[ContentFile]:
        """These files, once for each live entry that has their id. A file may be listed twice."""
        ids = {file.id for file in files}
        return [file for file in self.files_at({file.path for file in files}) if file.id in ids]

    def blocks_with(self, files: Sequence[ContentFile], entries: Set[Entry]) -> set[Block]:
        ids, paths = {file.id for file in files}, {file.path for file in (*files, *(e.file for e in entries))}
        return {
            block
            for block in self.blocks
            if not block.paths.isdisjoint(paths)
            and any(e.file.id in ids or e in entries for e in block.live if e.file.path in paths)
        }


def _seniority(entry: Entry) -> tuple[int, int, str]:
    """A sort key for entries of one path, oldest first, that does not depend on the order of the manifests."""
    return entry.file.sequence_number, entry.file.snapshot_id, repr(entry.file.scope)


def layers(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries in groups that have each path once, for work that goes by path."""
    seen: Counter[str] = Counter()
    groups = defaultdict(list)
    for entry in entries:
        groups[seen[entry.file.path]].append(entry)
        seen[entry.file.path] += 1
    return list(groups.values())


class AffectedFiles:
    """Which data files some equality deletes apply to: strictly older ones, in their partition or everywhere."""

    def __init__(self, deletes: Iterable[ContentFile]) -> None:
        self._newest: dict[Scope, int] = {}
        for delete in deletes:
            self._newest[delete.scope] = max(delete.sequence_number, self._newest.get(delete.scope, 0))

    def __contains__(self, data: ContentFile) -> bool:
        return data.sequence_number < max(self._newest.get(GLOBAL_SCOPE, 0), self._newest.get(data.scope, 0))


def applicable(data: ContentFile, naming: Sequence[ContentFile]) -> tuple[ContentFile, ...]:
    """Of the position deletes that name a data file, those that a reader applies. A vector hides the others."""
    vectors = [delete for delete in naming if delete.is_vector]
    if len(vectors) > 1:
        raise inconsistent(f"has {len(vectors)} deletion vectors for {data.path}")
    if vectors and vectors[0].sequence_number < data.sequence_number:
        raise inconsistent(f"has a deletion vector, {vectors[0].path}, that is older than its data file")
    applying = vectors or [delete for delete in naming if delete.sequence_number >= data.sequence_number]
    for delete in applying:
        # Some engines would apply it, some would not, and some would fail.
        if delete.scope != data.scope:
            raise inconsistent(f"has {delete.path} in another partition than its data file {data.path}")
    return tuple(sorted(applying, key=lambda delete: (delete.path, delete.sequence_number)))


def inconsistent(problem: str) -> EqdvError:
    return EqdvError(
        Code.FILE_CORRUPT,
        f"The table's snapshot {problem}, so engines disagree on its rows. Report this to the makers of the tool that "
        "committed it. A rollback undoes that commit, but also every later one, which would have to be written again.",
    )
