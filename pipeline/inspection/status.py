"""A table's backlog and health, from metadata alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from eqdv.pipeline.inspection.followers import CHANGELOG, MIRROR, TAG, Followers, find_followers
from eqdv.pipeline.inspection.maintenance import MaintenanceStatus, forecast_expiry, maintenance_status
from eqdv.pipeline.inspection.status_report import Committed, KeySetBacklog, PublishedStatus, Staging, StatusReport
from eqdv.tables.actions.convert.poll import check_backlog
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.text import moment_of
from eqdv.tables.history import newest_ancestor
from eqdv.tables.pause import QUIET_WINDOW
from eqdv.tables.properties import property_warnings
from eqdv.tables.settings import Settings
from eqdv.tables.spec import values
from eqdv.tables.spec.columns import key_columns
from eqdv.tables.spec.entries import Content, ContentFile
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.staging.progress import keeps_rows
from eqdv.tables.staging.promotion import Promotion, check_positions, data_after
from eqdv.tables.staging.queue import Queue, known_queues, read_queue
from eqdv.tables.table import Table


def status(table: Table, settings: Settings, max_lag: float | None = None, now: float | None = None) -> StatusReport:
    now = table.clock.time() if now is None else now
    polled = check_backlog(table, settings, now)
    target, metadata = polled.backlog, polled.backlog.metadata
    # A mistyped flag is the caller's error. A property that names no branch is the table's state.
    obstacle = target.queue.obstacle if target.queue and settings.staging_branch else None
    if obstacle and not obstacle.code.startswith("staging-"):
        raise obstacle
    queue = target.queue or _worst(table, metadata)
    queue = queue and _checked(table, metadata, queue)
    staged_deletes = [delete for commit in (queue and queue.commits) or () for delete in commit.equality_deletes]
    deletes = target.equality_deletes
    positions = (
        table.live(metadata, target.head, deletes_only=True).position_deletes if metadata.format_version > 1 else []
    )
    vectors = [delete for delete in positions if delete.is_vector]
    position_files = [delete for delete in positions if not delete.is_vector]
    oldest = round(max(0.0, now - target.oldest_delete.seconds), 3) if target.oldest_delete else None
    staging = _staging(metadata, queue, now) if queue else None
    followers = find_followers(table, metadata, settings, target.published, max_lag, now)
    lag = max(oldest or 0.0, staging.lag_seconds if staging else 0.0, followers.lag_seconds)
    # A blocked promotion will not catch up by itself, and an unknown age may be of any size, so both count as lagging.
    is_unknown = target.age_is_lower_bound or (queue is not None and queue.obstacle is not None)
    is_lagging = max_lag is not None and (lag > max_lag or is_unknown)
    fault, figures = polled.fault or target.published.error or followers.error, MaintenanceStatus()
    try:
        figures = maintenance_status(table, metadata, target.branch, queue.branches if queue else None, now)
    except EqdvError as error:  # The report must still show the lag.
        fault = fault or error
    kinds = set(_kinds(metadata.schema))
    states = {"failed": fault, "lagging": is_lagging, "stale": followers.is_any_stale, "growing": figures.is_growing}
    return StatusReport(
        table=table.name,
        outcome=next((state for state, holds in states.items() if holds), "ok"),
        format_version=metadata.format_version,
        branch=target.branch,
        snapshot_id=target.head.id if target.head else None,
        lag_seconds=lag,
        max_lag_seconds=max_lag,
        equality_delete_files=len(deletes),
        equality_delete_rows=_rows(deletes),
        equality_delete_bytes=sum(delete.size for delete in deletes),
        oldest_delete_age_seconds=oldest,
        oldest_delete_age_is_lower_bound=target.age_is_lower_bound,
        key_sets=_key_sets(metadata, deletes + staged_deletes),
        deletion_vectors=len(vectors),
        deletion_vector_rows=_rows(vectors),
        position_delete_files=len(position_files),
        position_delete_rows=_rows(position_files),
        last_conversion=_committed(target.last_conversion, now),
        last_compaction=_committed(newest_ancestor(metadata, target.head, _is_compaction), now),
        reader_needs=(
            f"format-v{metadata.format_version}",
            *(["equality-deletes"] if deletes else []),
            *(["position-deletes"] if position_files else []),
            *(["deletion-vectors"] if vectors else []),
            *(f"{kind}-type" for kind in values.VERSION_3_TYPES if kind in kinds),
        ),
        paused_until=polled.paused_until,
        quiet_window=metadata.properties.get(QUIET_WINDOW),
        waiting_because=polled.waiting_because,
        staging=staging,
        tag=_published(followers, TAG),
        mirror=_published(followers, MIRROR),
        changelog=_published(followers, CHANGELOG),
        **figures._asdict(),
        warnings=(*property_warnings(metadata), *followers.warnings, *figures.warnings),
        error=fault,
    )


def _published(followers: Followers, kind: str) -> PublishedStatus | None:
    return PublishedStatus(**shown._asdict()) if (shown := followers.shown(kind)) else None


def _worst(table: Table, metadata: Metadata) -> Queue | None:
    """The staging branch in the worst state, among those that no flag names.

    This searches further back in history than a poll does.
    """
    queue = min(known_queues(table, metadata), key=lambda queue: (queue.obstacle is None, queue.since), default=None)
    return read_queue(table, metadata, queue.branches) if queue and queue.changes else queue


def _checked(table: Table, metadata: Metadata, queue: Queue) -> Queue:
    """The queue, with the obstacle that a promotion would meet, as far as the manifests show one."""
    if queue.commits is None or not queue.changes:
        return queue
    branches = queue.branches
    try:
        promotion = Promotion.of(metadata, branches, queue.trace.pending.after, queue.commits)
        data = data_after(metadata, table.live(metadata, metadata.head(branches.target)), promotion)
        check_positions(metadata, promotion, data)
    except EqdvError as error:
        if not error.code.startswith("staging-"):
            raise
        return queue._replace(trace=queue.trace._replace(obstacle=error))
    return queue


def _staging(metadata: Metadata, queue: Queue, now: float) -> Staging:
    branch, waiting, obstacle = queue.branches.staging, queue.trace.pending.snapshots, queue.obstacle
    added = [entry.file for commit in queue.commits or () for entry in commit.added]
    data, equality, position = (
        [file for file in added if file.content == content]
        for content in (Content.DATA, Content.EQUALITY_DELETES, Content.POSITION_DELETES)
    )
    counts = {
        "data_files": len(data),
        "data_rows": _rows(data),
        "equality_delete_files": len(equality),
        "equality_delete_rows": _rows(equality),
        "position_delete_files": len(position),
    }
    return Staging(
        branch=branch,
        snapshots=len(waiting),
        **(dict.fromkeys(counts) if obstacle and queue.commits is None else counts),
        lag_seconds=round(max(0.0, now - queue.since), 3),
        **forecast_expiry(metadata, branch, waiting, now)._asdict(),
        obstacle=obstacle,
    )


def _committed(snapshot: Snapshot | None, now: float) -> Committed | None:
    if snapshot is None:
        return None
    age = round(max(0.0, now - snapshot.timestamp_ms / 1000), 3)
    return Committed(snapshot_id=snapshot.id, committed_at=moment_of(snapshot.timestamp_ms), age_seconds=age)


def _rows(files: Sequence[ContentFile]) -> int:
    return sum(file.record_count for file in files)


def _is_compaction(snapshot: Snapshot) -> bool:
    """Whether a snapshot rewrote data files. Rewrites of manifests or of delete files are `replace` operations too."""
    summary = snapshot.summary
    is_rewrite = summary.get("operation") == "replace" and keeps_rows(snapshot)
    return is_rewrite and summary.get("deleted-data-files", "0") != "0"


def _key_sets(metadata: Metadata, deletes: Sequence[ContentFile]) -> tuple[KeySetBacklog, ...]:
    groups = defaultdict(list)
    for delete in deletes:
        groups[delete.equality_ids].append(delete)
    return tuple(
        KeySetBacklog(
            columns=tuple(_name(metadata, i) for i in ids), field_ids=ids, files=len(group), rows=_rows(group)
        )
        for ids, group in sorted(groups.items())
    )


def _name(metadata: Metadata, field_id: int) -> str:
    try:
        return key_columns(metadata, [field_id])[0].name
    except EqdvError:
        return f"field {field_id}"


def _kinds(iceberg_type: Any) -> Iterator[str]:
    if isinstance(iceberg_type, str):
        yield values.kind_of(iceberg_type)
        return
    children = [iceberg_type[key] for key in ("element", "key", "value") if key in iceberg_type]
    for child in [*children, *(field["type"] for field in iceberg_type.get("fields", ()))]:
        yield from _kinds(child)
