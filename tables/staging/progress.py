"""The records of how far a staging branch has been promoted.

A snapshot summary expires, and a table property survives a rollback. So one commit records progress in both,
and either counts only while the target still holds the snapshot at which it was recorded.
"""

import json
from typing import NamedTuple

from eqdv.tables.common.errors import corrupt
from eqdv.tables.history import BEGINNING, committed_to_main
from eqdv.tables.properties import ACTION as ACTION
from eqdv.tables.properties import PRELUDE, PROMOTED, RETENTION
from eqdv.tables.spec.metadata import MAIN, Json, Metadata, Snapshot
from eqdv.tables.spec.updates import assert_ref, set_properties
from eqdv.tables.staging.obstacles import Branches

# In a clean snapshot: the snapshot of the branch whose rows it has.
SOURCE_ID = "eqdv.source-snapshot-id"
# Iceberg's Flink converter reads and writes this key too.
MARKER = "equality-convert-staging-snapshot"
STAGING_BRANCH = "eqdv.staging-branch"
STAGED_SEQUENCE_NUMBER = "eqdv.staging-sequence-number"
PROMOTED_AFTER = "eqdv.staging-promoted-after"

_PROPERTY_VERSION = 1
# Optional: the newest staged snapshot that waited when the record was made, or zero.
_WAITING = "waiting-sequence-number"
# Optional: the `Fork`.
_FORK_ID, _FORK_NUMBER = "fork-snapshot-id", "fork-sequence-number"


class Fork(NamedTuple):
    """The target's snapshot that a staging branch was made from.

    That snapshot and its ancestors were never staged. So they are not promoted, even if the target is rolled back.
    """

    snapshot_id: int
    sequence_number: int


class Progress(NamedTuple):
    """The last staged snapshot that is on the target, and a snapshot of the target as of which that is so."""

    staging_snapshot_id: int
    # Zero if it is not known.
    staging_sequence_number: int
    target_snapshot_id: int
    target_sequence_number: int

    def as_of(self, target: Snapshot | None) -> "Progress":
        return Progress(*self[:2], *((target.id, target.sequence_number) if target else (BEGINNING, 0)))


def progress_summary(staging: str, snapshot_id: int, sequence_number: int) -> dict[str, str]:
    return {MARKER: str(snapshot_id), STAGING_BRANCH: staging, STAGED_SEQUENCE_NUMBER: str(sequence_number)}


def progress_updates(
    branches: Branches, progress: Progress, fork: Fork | None, waiting: int | None = None
) -> list[Json]:
    """The updates that record progress. They apply only while both heads are those that it was worked out from."""
    record = {"version": _PROPERTY_VERSION} | {name.replace("_", "-"): n for name, n in progress._asdict().items()}
    if waiting is not None:
        record[_WAITING] = waiting
    if fork:
        record |= {_FORK_ID: fork.snapshot_id, _FORK_NUMBER: fork.sequence_number}
    return [set_properties({progress_property(*branches): json.dumps(record)}), *map(assert_ref, branches)]


def progress_property(staging: str, target: str) -> str:
    return f"{PROMOTED}.{staging}.to.{target}"


def stored_progress(metadata: Metadata, branches: Branches) -> Progress | None:
    return metadata.setting(progress_property(*branches), _parse_property, None)


def newest_waiting_on_record(metadata: Metadata, branches: Branches) -> int | None:
    """The sequence number of the newest snapshot that waited when progress was recorded, if the record has it."""
    return metadata.setting(progress_property(*branches), lambda text: json.loads(text).get(_WAITING), None)


def recorded_fork(metadata: Metadata, branches: Branches) -> Fork | None:
    def parse(text: str) -> Fork | None:
        record = json.loads(text)
        return Fork(int(record[_FORK_ID]), int(record.get(_FORK_NUMBER, 0))) if _FORK_ID in record else None

    return metadata.setting(progress_property(*branches), parse, None)


def committed_to_target(metadata: Metadata, branches: Branches) -> set[int]:
    """The snapshots that are known to be the target's own commits. Iceberg keeps a log for main alone."""
    return committed_to_main(metadata) if branches.target == MAIN else set()


def known_fork(metadata: Metadata, branches: Branches, after: int) -> Fork | None:
    """The fork to record, when the snapshots that wait are those after the one with the id `after`."""
    if after in committed_to_target(metadata, branches):
        return Fork(*progress_at(metadata, after)[:2])
    return recorded_fork(metadata, branches)


def recorded_branches(metadata: Metadata) -> list[Branches]:
    """Each staging branch that `staging init` made or that has been promoted, and still exists, with its target."""
    names = sorted(name for name, ref in metadata.refs.items() if ref["type"] == "branch")
    keys = [key for key in metadata.properties if key.startswith(f"{PROMOTED}.")]
    pairs = (
        Branches(staging, key.removeprefix(prefix))
        for key in keys
        for staging in names
        if key.startswith(prefix := progress_property(staging, ""))
    )
    return [pair for pair in pairs if pair.target in (MAIN, *names)]


def _parse_property(text: str) -> Progress:
    try:
        record = json.loads(text)
        if record["version"] != _PROPERTY_VERSION:
            raise ValueError("a newer release of eqdv wrote it")
        return Progress(*(int(record[name.replace("_", "-")]) for name in Progress._fields))
    except (KeyError, TypeError) as error:
        raise ValueError("it is not a record of progress") from error


def marked_progress(metadata: Metadata, snapshot: Snapshot, staging: str) -> Progress | None:
    """The progress that a snapshot's summary records. Flink's converter names no branch, and no sequence number."""
    summary = snapshot.summary
    if MARKER not in summary or is_conversion_by_flink(snapshot) or summary.get(STAGING_BRANCH, staging) != staging:
        return None
    progress = progress_at(metadata, summary_number(metadata, snapshot, MARKER)).as_of(snapshot)
    if STAGED_SEQUENCE_NUMBER in summary:
        return progress._replace(staging_sequence_number=summary_number(metadata, snapshot, STAGED_SEQUENCE_NUMBER))
    return progress


def progress_at(metadata: Metadata, staged_id: int) -> Progress:
    staged = metadata.snapshot(staged_id)
    return Progress(staged_id, staged.sequence_number if staged else 0, BEGINNING, 0)


def summary_number(metadata: Metadata, snapshot: Snapshot, key: str) -> int:
    try:
        return int(snapshot.summary[key])
    except ValueError as error:
        raise corrupt(metadata.location, f"{key} in snapshot {snapshot.id} is not a number") from error


def is_conversion(snapshot: Snapshot) -> bool:
    return snapshot.summary.get(ACTION) in ("convert", "promote")


def is_conversion_by_flink(snapshot: Snapshot) -> bool:
    """Whether a snapshot is an in-place conversion by Flink's converter, whose marker says nothing of staging."""
    summary = snapshot.summary
    in_place = "removed-equality-delete-files" in summary and "added-data-files" not in summary
    return in_place and MARKER in summary and STAGING_BRANCH not in summary


def keeps_rows(snapshot: Snapshot) -> bool:
    """Whether a snapshot has its parent's rows by its kind: any tool's `replace`, or eqdv's conversion or prelude."""
    action = snapshot.summary.get(ACTION)
    return action in ("convert", PRELUDE) or (snapshot.summary.get("operation") == "replace" and action != RETENTION)


def is_empty_commit(snapshot: Snapshot) -> bool:
    """Whether a snapshot's summary says that it changes no file, as an idle writer's does."""
    summary = snapshot.summary
    counts = (count for key, count in summary.items() if key.startswith(("added-", "deleted-", "removed-")))
    return summary.get("changed-partition-count") == "0" and all(count == "0" for count in counts)


def is_maintenance(snapshot: Snapshot) -> bool:
    """Whether a snapshot is a compaction, a conversion or a trim, which leaves nothing to promote."""
    return keeps_rows(snapshot) or snapshot.summary.get(ACTION) == "trim" or is_conversion_by_flink(snapshot)


def may_change_rows(snapshot: Snapshot) -> bool:
    return not (is_empty_commit(snapshot) or is_maintenance(snapshot))
