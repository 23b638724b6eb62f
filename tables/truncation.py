"""Detect a manifest or manifest list that was truncated between two blocks, and so is still valid Avro.

A writer may get any one of its counts wrong. So a file is rejected only if it falls short of every recorded count.
"""

from collections.abc import Callable, Iterable, Sequence

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.live import Manifest
from eqdv.tables.spec.entries import ContentFile, Status
from eqdv.tables.spec.manifests import DATA, DELETES
from eqdv.tables.spec.metadata import Json, Snapshot

# For data and for deletes: the summary keys of the total, added and removed files, and those of the total rows.
_FILES = {
    DATA: ("total-data-files", "added-data-files", "deleted-data-files"),
    DELETES: ("total-delete-files", "added-delete-files", "removed-delete-files"),
}
_ROWS = {DATA: ("total-records",), DELETES: ("total-position-deletes", "total-equality-deletes")}


def manifest_shortfall(listed: Json, measured: Json) -> str | None:
    """How a manifest falls short of its record in the manifest list, or None if its length or a count matches."""
    if measured["manifest_length"] == listed["manifest_length"]:
        return None
    files, rows = (_count(listed, what) for what in ("files", "rows"))
    found_files, found_rows = (_count(measured, what) or 0 for what in ("files", "rows"))
    if files is not None and files > found_files and rows != found_rows:
        return f"it holds {found_files} entries, and the manifest list says {files}"
    # Tools that move tables leave lengths stale, so a length counts only where version 1 gave no counts.
    if files is None and measured["manifest_length"] < listed["manifest_length"]:
        return f"it has {measured['manifest_length']:,} bytes, and the manifest list says {listed['manifest_length']:,}"
    return None


def _count(manifest_file: Json, what: str) -> int | None:
    counts = [manifest_file.get(f"{status.name.lower()}_{what}_count") for status in Status]
    return None if None in counts else sum(filter(None, counts))


def summary_matches(snapshot: Snapshot, content: int, manifests: Iterable[Manifest]) -> bool:
    """Whether the summary's total of files matches the manifests, whose records must have their measured counts."""
    return _number(snapshot, _FILES[content][0]) == _live_count((m.manifest_file for m in manifests), content)


def check_list(
    snapshot: Snapshot,
    listed: Sequence[Json],
    read: Callable[[], list[Manifest]],
    read_parent: Callable[[], list[Manifest] | None],
    ends_unfilled: Callable[[], bool],
) -> None:
    """Refuse a manifest list with fewer files than both the totals and the changes in its snapshot's summary."""
    for content, (total, added, removed) in _FILES.items():
        expected = _number(snapshot, total) or 0
        if _live_count(listed, content) >= expected:
            continue
        files = _live(read(), content)
        rows = [_number(snapshot, key) for key in _ROWS[content]]
        if len(files) >= expected or (None not in rows and sum(filter(None, rows)) == _rows(files)):
            continue
        # Writers carry totals forward, mistakes included.
        if (parent := read_parent()) is not None:
            change = (_number(snapshot, added) or 0) - (_number(snapshot, removed) or 0)
            if len(files) >= len(_live(parent, content)) + change:
                continue
        elif ends_unfilled():
            continue
        raise EqdvError(
            Code.FILE_CORRUPT,
            f"The file {snapshot.manifest_list} seems cut short: it accounts for {expected - len(files):,} fewer files "
            f"than the summary of snapshot {snapshot.id}. Restore it from a backup, and run again. If you know that it "
            "is whole and the summary is wrong, run again after the table's next commit.",
        )


def _number(snapshot: Snapshot, key: str) -> int | None:
    text = str(snapshot.summary.get(key))
    return int(text) if text.isdecimal() else None


def _live_count(listed: Iterable[Json], content: int) -> int:
    count = 0
    for manifest_file in listed:
        if manifest_file["content"] == content:
            count += (manifest_file.get("added_files_count") or 0) + (manifest_file.get("existing_files_count") or 0)
    return count


def _live(manifests: Iterable[Manifest], content: int) -> list[ContentFile]:
    return [
        entry.file
        for manifest_file, entries in manifests
        if manifest_file["content"] == content
        for entry in entries
        if entry.status != Status.DELETED
    ]


def _rows(files: Iterable[ContentFile]) -> int:
    return sum(file.record_count for file in files)
