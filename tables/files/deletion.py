"""Decides whether a file may be deleted, and deletes it. Expiry, orphan removal and every clean-up use this.

A file may go on one of three grounds.

1. This run wrote it, under a name that no other file has, and no commit refers to it: `discard`.
2. It belongs to one of eqdv's caches, and lies inside that cache's folder: `delete_cached`.
3. A table no longer needs it: `decide`, and then `delete`. A table's owner controls every path in its metadata, so
   being named there proves nothing. The file must lie inside the table's location or write paths, outside every other
   table's location, and be needed by no other table. `tables/neighbours.py` finds out what other tables there are.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from eqdv.tables.common import progress
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import plural
from eqdv.tables.files.locations import write_folders
from eqdv.tables.files.spelling import canonical_folder, folder_of, is_inside, resolved_folder
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.metadata import Metadata

OUTSIDE = "outside the table's location and write paths"
DISABLED = "protected by s3.delete-enabled=false"

_BATCH = 256


class OtherTable(NamedTuple):
    """Another catalog entry, as far as it bears on a deletion."""

    name: str
    location: str
    # Its write paths. Unlike a location, tables may share them.
    folders: Sequence[str] = ()
    # Whether it may need files that lie outside its own folders, as a mirror or an importer does.
    borrows_files: bool = False
    # Picks the files that it needs from some paths. That reads its manifests, so it is called only where it matters.
    needed_among: Callable[[Collection[str]], Collection[str]] = lambda paths: paths


class Decision(NamedTuple):
    deletable: Sequence[str]
    # For each file that must stay, the reason.
    left: Mapping[str, str]


class Deleted(NamedTuple):
    paths: set[str]
    # For each file that was left on purpose, the reason.
    left: Mapping[str, str]
    error: EqdvError | None


def decide(
    metadata: Metadata,
    paths: Sequence[str],
    others: Sequence[OtherTable],
    owners_in_storage: Callable[[Sequence[str]], Mapping[str, str]],
) -> Decision:
    """Sorts files that a table no longer needs into those that may be deleted and those that must stay.

    `others` come from catalogs. `owners_in_storage` finds the tables that they lack: given some folders, it describes
    another table's location for each folder that lies in one.
    """
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[folder_of(path)].append(path)
    own_folders = tuple(filter(None, map(resolved_folder, write_folders(metadata))))
    objections = {
        folder: OUTSIDE for folder in by_folder if not (resolved_folder(folder) or "").startswith(own_folders)
    }
    candidates = {folder: canonical_folder(folder) for folder in by_folder if folder not in objections}

    def candidates_within(folders: Iterable[str]) -> list[str]:
        prefixes = tuple(map(canonical_folder, folders))
        return [folder for folder, canonical in candidates.items() if canonical.startswith(prefixes)]

    def exclude(owners: Mapping[str, str]) -> None:
        for folder, owner in owners.items():
            objections[folder] = f"in the location of {owner}"
            del candidates[folder]

    for other in others:
        exclude(dict.fromkeys(candidates_within([other.location]), other.name))
    exclude(owners_in_storage(list(candidates)))
    left = {path: reason for folder, reason in objections.items() for path in by_folder[folder]}
    for other in others:
        folders = candidates if other.borrows_files else candidates_within(other.folders)
        if shared := [path for folder in folders for path in by_folder[folder]]:
            left |= dict.fromkeys(other.needed_among(shared), f"possibly needed by {other.name}")
    return Decision([path for path in paths if path not in left], left)


def delete(storage: Storage, decision: Decision, remedy: str = "Another run") -> Deleted:
    """Deletes what `decide` allowed, roughly in order. It goes on past a file that fails, and stops once all do.

    `remedy` begins the sentence that says what will remove the files that are left after a failure.
    """

    def attempt(path: str) -> EqdvError | bool:
        """True if the file was deleted, and False if the storage settings forbid that."""
        try:
            return storage.delete(path)
        except EqdvError as error:
            return error

    paths, left = decision.deletable, dict(decision.left)
    deleted, unsettled, failure = set[str](), len(paths), None
    starts = range(0, len(paths), _BATCH)
    for start in progress.tracked(starts, "Batches of files deleted", len(starts)):
        batch, before = paths[start : start + _BATCH], unsettled
        for path, result in zip(batch, storage.each(attempt, batch, batch[0]), strict=True):
            if isinstance(result, EqdvError) and result.code != Code.FILE_MISSING:
                failure = failure or result
                continue
            unsettled -= 1
            if result is True:
                deleted.add(path)
            elif result is False:
                left[path] = DISABLED
        if unsettled == before:
            break
    if failure:
        failure = EqdvError(failure.code, f"{failure} {remedy} removes the {plural(unsettled, 'unused file')} left.")
    return Deleted(deleted, left, failure)


def discard(storage: Storage, paths: Iterable[str]) -> None:
    """Deletes files that this run wrote and nothing refers to. A leftover file is harmless, so it never raises."""

    def attempt(path: str) -> None:
        with suppress(Exception):
            storage.delete(path)

    if unused := list(paths):
        with suppress(Exception):  # No thread can start while the interpreter shuts down.
            list(storage.each(attempt, unused, unused[0]))


def delete_trial_file(storage: Storage, path: str) -> None:
    """Like `discard`, for a file that is written to test eqdv's rights. So a refusal is raised."""
    try:
        storage.delete(path)
    except EqdvError as error:
        if error.code != Code.FILE_MISSING:
            raise


def delete_cached(storage: Storage, folder: str, path: str) -> None:
    """Deletes a file of one of eqdv's caches, unless its path leads out of the cache's folder."""
    if not is_inside(path, folder):
        raise EqdvError(Code.CONFIGURATION, f"eqdv does not delete {path}, because that path may lead out of {folder}.")
    storage.delete(path)
