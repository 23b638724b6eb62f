"""Files in a table's folders that none of its metadata names.

Nothing but the folder says that they were ever this table's. So a file is spared if any needed file has its name,
and any sign of another table in the folder stops the search.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from eqdv.tables.actions.expire.deferred import DeferredSnapshots, deferrals
from eqdv.tables.actions.expire.guards import (
    hides_history,
    on_newest,
    require_cleanable,
    require_successor,
    require_whole_history,
)
from eqdv.tables.actions.expire.policy import ORPHAN_AGE_SECONDS, ExpirySettings
from eqdv.tables.actions.expire.strays import examine_strays, shared_folder
from eqdv.tables.actions.expire.uncommitted import checkpointed_files, is_flink_manifest, writers_cut_off
from eqdv.tables.actions.refs import require_refs
from eqdv.tables.catalog_entries import FLINK_MANIFESTS
from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files import deletion
from eqdv.tables.files.locations import write_folders
from eqdv.tables.files.spelling import canonical_name, folder_of, is_within
from eqdv.tables.files.storage import Listed
from eqdv.tables.files.table_folders import OTHER_FORMATS
from eqdv.tables.neighbours import ORPHANS_BUDGET, Neighbours
from eqdv.tables.reachable import NeededFiles
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.metadata_log import is_metadata_file
from eqdv.tables.table import Table
from eqdv.tables.value_types import check_orphan_age

# A listed file takes about 600 bytes until it is known to be needed.
LISTED_AT_ONCE = 100_000


def folders_left_alone(metadata: Metadata) -> list[str]:
    """Where files lie that no snapshot names. A feature that keeps such files adds its folder here."""
    return list(filter(None, [metadata.properties.get(FLINK_MANIFESTS)]))


class Orphans(NamedTuple):
    metadata: Metadata
    files: list[Listed]
    # For each old file that nothing names but that must stay, the reason.
    left: Mapping[str, str]
    searched: list[str]
    # The table writes there too, but other tables may, so they are searched only when they are named.
    unsearched: list[str]
    warnings: Sequence[str]
    needed: NeededFiles


def find_orphans(
    table: Table,
    older_than: float = ORPHAN_AGE_SECONDS,
    locations: Sequence[str] = (),
    *,
    dry_run: bool = False,
    now: float | None = None,
) -> Orphans:
    """Lists the orphans in the table's location, and in those of its write paths that `locations` names."""
    check_orphan_age(older_than)
    before = table.load()
    _require_nothing_hidden(table, before, may_write=not dry_run)
    now_ms = int(now * 1000) if now else table.clock.now_ms() if dry_run else table.checked_now_ms(before)
    searched, unsearched = _folders(before, locations)
    neighbours = _unshared(table, before, searched)
    # Listed first, so that whatever is committed meanwhile counts as needed.
    needed = NeededFiles(canonical_name)
    listed = _listed_suspects(table, before, searched, needed)

    def unneeded(metadata: Metadata) -> tuple[Metadata, set[str]]:
        require_successor(before, metadata)
        return metadata, _unneeded(table, metadata, needed, listed)

    metadata, unnamed = on_newest(table, unneeded)
    cut_off = now_ms / 1000 - older_than
    old = {file.path: file for file in listed if file.path in unnamed and file.modified_at < cut_off}
    strays = examine_strays(table, metadata, listed, old)
    old = {path: file for path, file in old.items() if path not in strays.pinnable or path in strays.forks}
    left = _of_stopped_writers(table, metadata, listed, old, now_ms)
    for version, paths in strays.forks.items():
        left |= dict.fromkeys(sorted(paths), f"named by {version}, which another catalog may have as its table")
    decision = neighbours.decide(sorted(old.keys() - left.keys()))
    files = [old[path] for path in decision.deletable]
    return Orphans(metadata, files, {**left, **decision.left}, searched, unsearched, neighbours.warnings, needed)


def remove_orphans(table: Table, orphans: Orphans) -> deletion.Deleted:
    """A confirmation takes time, in which a writer may import an old file. So each file is checked again."""

    def still_deletable(metadata: Metadata) -> deletion.Decision:
        require_successor(orphans.metadata, metadata)
        paths = _unneeded(table, metadata, orphans.needed, orphans.files)
        return _unshared(table, metadata, orphans.searched).decide(sorted(paths))

    return deletion.delete(table.storage, on_newest(table, still_deletable))


def _listed_suspects(table: Table, before: Metadata, folders: Sequence[str], needed: NeededFiles) -> list[Listed]:
    """Lists the folders. Most files of a large table are needed, and those are dropped as the listing goes on.

    Metadata files and Flink's manifests always stay in the list, since they may show that other files must be kept.
    """

    def unneeded(metadata: Metadata) -> set[str]:
        require_successor(before, metadata)
        return _unneeded(table, metadata, needed, batch)

    suspects: list[Listed] = []
    listing = (file for folder in folders for file in _list(table, before, folder))
    while len(batch := list(islice(listing, LISTED_AT_ONCE))) == LISTED_AT_ONCE:
        unnamed = on_newest(table, unneeded)
        suspects += (f for f in batch if f.path in unnamed or is_metadata_file(f.path) or is_flink_manifest(f.path))
    return suspects + batch


def _unneeded(table: Table, metadata: Metadata, needed: NeededFiles, files: Iterable[Listed]) -> set[str]:
    """The paths of those files that no snapshot needs. One that expired early counts until its deferral ends."""
    deferred = DeferredSnapshots(table, needed)
    restored = deferred.restored(metadata)
    kept = deferred.without_lost(metadata, restored, restored.snapshots)
    records = {canonical_name(deferral.file) for deferral in deferrals(metadata)}
    return needed.unneeded(table, restored, kept, (f.path for f in files if canonical_name(f.path) not in records))


def _require_nothing_hidden(table: Table, metadata: Metadata, *, may_write: bool) -> None:
    require_cleanable(table, metadata)
    require_whole_history(table, metadata)
    try:
        require_refs(table, metadata, "orphan removal", may_write=may_write)
    except EqdvError as error:
        raise hides_history() if error.code == Code.UNSUPPORTED else error from None


def _unshared(table: Table, metadata: Metadata, folders: Sequence[str]) -> Neighbours:
    """The table's neighbours. Raises if one writes into the folders, since its uncommitted files look like orphans."""
    neighbours = Neighbours(table, metadata, ORPHANS_BUDGET)
    for folder in folders:
        if other := neighbours.sharing(folder):
            remedy = f"If {other} is no longer used, drop it without a purge."
            raise shared_folder(f"{folder} is shared with another table, the catalog entry {other}", remedy)
    return neighbours


def _of_stopped_writers(
    table: Table, metadata: Metadata, listed: Sequence[Listed], old: Mapping[str, Listed], now_ms: int
) -> dict[str, str]:
    """Those of the old files that a streaming writer may yet commit, each with the reason."""
    policy, elsewhere = ExpirySettings().policy(metadata), metadata.properties.get(FLINK_MANIFESTS)
    manifests = [*listed, *(table.storage.list(elsewhere) if elsewhere and old else ())]
    checkpointed = set(map(canonical_name, checkpointed_files(table.storage, metadata, manifests, policy, now_ms)))
    cut_off = writers_cut_off(metadata, policy, now_ms)
    paths = (path for path, file in old.items() if file.modified_at >= cut_off or canonical_name(path) in checkpointed)
    return dict.fromkeys(sorted(paths), "possibly awaiting a commit by a streaming writer")


def _folders(metadata: Metadata, named: Sequence[str]) -> tuple[list[str], list[str]]:
    """The folders to search, and the table's others. None lies within another."""
    written = write_folders(metadata)
    chosen = written[:1]
    for folder in named:
        # As the table spells it, since spellings that count as one may be different folders.
        same = [other for other in written if is_within(folder, other) and is_within(other, folder)]
        if not same:
            folders = ", ".join(_outermost(written))
            raise EqdvError(Code.USAGE, f"The table does not write to {folder}. Its folders are: {folders}.")
        chosen.append(same[0])
    searched = _outermost(chosen)
    unsearched = (folder for folder in _outermost(written) if not any(is_within(folder, other) for other in searched))
    return searched, list(unsearched)


def _outermost(folders: Iterable[str]) -> list[str]:
    found: list[str] = []
    for folder in folders:
        if not any(is_within(folder, other) for other in found):
            found = [*(other for other in found if not is_within(other, folder)), folder]
    return found


def _list(table: Table, metadata: Metadata, folder: str) -> Iterator[Listed]:
    spared = folders_left_alone(metadata)
    for file in progress.tracked(table.storage.list(folder), "Files listed"):
        parts = file.path.removeprefix(folder).strip("/").split("/")
        for log in OTHER_FORMATS.keys() & parts:
            raise shared_folder(f"The file {file.path} belongs to a {OTHER_FORMATS[log]} table")
        is_hidden = any(part.startswith(("_", ".")) for part in parts) or parts[-1] == "version-hint.text"
        if not is_hidden and not any(is_within(folder_of(file.path), other) for other in spared):
            yield file
