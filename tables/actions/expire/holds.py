"""The snapshots that promotion, changelogs and streaming writers still need, however old they are.

A feature that needs snapshots kept adds its hold to `all_holds`.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from eqdv.tables import properties
from eqdv.tables.actions.changelog.record import ChangelogRecord, announced_logs
from eqdv.tables.actions.changelog.retention import reader_positions
from eqdv.tables.actions.expire.policy import ExpirySettings, Policy
from eqdv.tables.actions.expire.retention import aged_refs
from eqdv.tables.actions.expire.upsert_sinks import sink_that_may_write_vectors
from eqdv.tables.actions.publish.hold import PREFIX
from eqdv.tables.catalogs.base import NoSuchTable
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.commands import command, flag
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.history import ancestor_headers, listed_path
from eqdv.tables.settings import Settings
from eqdv.tables.sinks import marks_in
from eqdv.tables.spec.metadata import MAIN, Json, Metadata, Snapshot
from eqdv.tables.staging import duplicates, progress
from eqdv.tables.staging.obstacles import Branches
from eqdv.tables.staging.roles import DEFAULT_STAGING, check_not_swapped, doubt_about_role
from eqdv.tables.staging.trace import trace_staging
from eqdv.tables.table import Table


class RetentionHold(NamedTuple):
    # Completes "Snapshots are kept for ...".
    reason: str
    snapshots: Collection[int]
    refs: Collection[str] = ()
    # The progress that the expiry's commit must record, so that promotion no longer needs the expired snapshots.
    updates: Sequence[Json] = ()
    # No snapshot that stays may name one that has expired.
    removes_parents: bool = False
    # For a hold that never ends by itself: what that costs, and what can be done.
    alert: str | None = None
    # Whether the updates are needed even if nothing expires, as when another tool has expired history.
    is_record_stale: bool = False


def all_holds(table: Table, metadata: Metadata, settings: ExpirySettings, now_ms: int) -> list[RetentionHold]:
    policy, holds = settings.policy(metadata), list(staging_holds(table, metadata, settings))
    aged = aged_refs(metadata, policy, now_ms).difference(*(hold.refs for hold in holds))
    living = metadata.refs.keys() - aged
    holds += writer_holds(metadata, living, policy, now_ms)
    holds += _vector_writer_holds(table, metadata, living, policy, now_ms)
    holds += _changelog_holds(table, metadata)
    if properties.CHANGELOG_OF in metadata.properties:
        positions = reader_positions(metadata, now_ms - policy.max_snapshot_age_ms)
        holds.append(RetentionHold("the changelog's streaming readers, which wait at its last append", positions))
    return holds


def _changelog_holds(table: Table, metadata: Metadata) -> Iterator[RetentionHold]:
    """The last snapshot that each changelog has logged, and the branch's later ones. This loads each log."""
    for log in announced_logs(metadata):
        reason = f"the changelog {log.name}, until it has logged them or is dropped"
        try:
            record = ChangelogRecord.of(log.entry(table.catalog_table).load())
        except NoSuchTable:
            continue
        except EqdvError as error:
            unset = command(metadata, "config", *flag("--unset", log.key), "--force")
            alert = (
                f"No snapshot can expire while the changelog {log.name} cannot be loaded. {error} "
                f"If it is no longer wanted, run `{unset}`."
            )
            yield RetentionHold(reason, _since(metadata, 0), alert=alert)
            continue
        # A log that has lost its place gains nothing from a hold, which would then never end.
        if record and record.table_uuid == metadata.uuid and (resume_id := record.resume_id(metadata)) is not None:
            since = _since(metadata, metadata.snapshots.header(resume_id).sequence_number if resume_id else 0)
            # After a rollback, the logged snapshot's ancestors show where the log goes on.
            heads = metadata.ref_id(record.branch), record.logged_snapshot_id
            paths = {header.id for head in heads for header in ancestor_headers(metadata, head)}
            yield RetentionHold(reason, paths & since)


def _branches(metadata: Metadata, refs: Collection[str]) -> list[str]:
    """The branches that may have a writer. Those that eqdv keeps for mirrors have none."""
    return sorted(name for name in refs if metadata.refs[name]["type"] == "branch" and not name.startswith(PREFIX))


def writer_holds(metadata: Metadata, refs: Collection[str], policy: Policy, now_ms: int) -> Iterator[RetentionHold]:
    """The path from each branch's head to each sink's last commit. A sink that cannot find it commits it again."""
    writers = metadata.labelled(_writers)
    every_writer = frozenset[str]().union(*set(writers.values()))
    for name in _branches(metadata, refs):
        head, path, unseen = metadata.head(name), list[int](), every_writer
        for snapshot in ancestor_headers(metadata, head.id if head else None):
            if not unseen:
                break
            path.append(snapshot.id)
            for writer in sorted(unseen.intersection(writers.get(snapshot.id, ()))):
                unseen -= {writer}
                if now_ms - snapshot.timestamp_ms <= policy.writer_timeout_ms:
                    yield RetentionHold(f"{writer}, to find its last commit on {name}", tuple(path))


def _vector_writer_holds(
    table: Table, metadata: Metadata, refs: Collection[str], policy: Policy, now_ms: int
) -> Iterator[RetentionHold]:
    """The whole history of each branch on which an upsert sink commits vectors. `upsert_sinks.py` says why."""
    if metadata.format_version < 3:
        return
    # The REST protocol has no update that changes a snapshot.
    can_erase = isinstance(table.catalog_table, MetastoreTable)
    if can_erase and properties.read(metadata, "expire_erase_parents", False):
        yield RetentionHold("an upsert sink", (), removes_parents=True)
        return
    for name in _branches(metadata, refs):
        path, has_expired = listed_path(metadata, name)
        sink = sink_that_may_write_vectors(metadata, path, now_ms - policy.writer_timeout_ms)
        # If history has expired already, keeping the rest does not help the sink.
        if sink and not has_expired:
            reason = f"{sink} on {name}, which cannot commit a deletion vector once history has expired"
            alert = _history_grows(metadata, sink, name, can_erase=can_erase)
            yield RetentionHold(reason, path, alert=alert)


def _history_grows(metadata: Metadata, sink: str, branch: str, *, can_erase: bool) -> str:
    alert = (
        f"No snapshot of {branch} can expire, so the table's metadata and files keep growing: {sink} "
        "would fail at its next deletion vector. On a version 2 table, it has no such limit."
    )
    if not can_erase:
        return alert
    erase = command(metadata, "config", f"{properties.key_of('expire_erase_parents')}=true")
    return (
        f"{alert} If no reader of this table starts from a point in time, run `{erase}`. "
        "After that, one that starts from an expired time skips the expired commits without an error."
    )


def _writers(snapshot: Snapshot) -> frozenset[str]:
    sinks = frozenset(mark.sink for mark in marks_in(snapshot))
    is_by_converter = progress.MARKER in snapshot.summary and progress.ACTION not in snapshot.summary
    return sinks | {"Flink's converter"} if is_by_converter else sinks


def staging_branches(metadata: Metadata, settings: ExpirySettings) -> dict[Branches, bool]:
    """Every pair that may be a staging branch and its target, and whether it certainly is."""
    if metadata.format_version == 1:
        return {}
    pairs = dict.fromkeys(progress.recorded_branches(metadata), True)
    given = Settings(staging_branch=settings.staging_branch, target_branch=settings.target_branch)
    for named in (Settings().branches_for(metadata), given := given.branches_for(metadata)):
        if named.staging in metadata.refs and named.staging is not None:
            check_not_swapped(metadata, pair := Branches(named.staging, named.target))
            # A record for a target that was left out by mistake would hold every staged snapshot for ever.
            has_other_target = any(other.staging == pair.staging for other in pairs)
            pairs.setdefault(pair, not has_other_target and doubt_about_role(metadata, pair) is None)
    if settings.staging_branch:
        metadata.head(settings.staging_branch)  # A mistyped name must not leave the real branch unguarded.
    is_branch = metadata.refs.get(DEFAULT_STAGING, {}).get("type") == "branch"
    if is_branch and not any(DEFAULT_STAGING in pair for pair in pairs) and given.target != DEFAULT_STAGING:
        pairs[Branches(DEFAULT_STAGING, given.target if given.target in metadata.refs else MAIN)] = False
    return pairs


def staging_holds(table: Table, metadata: Metadata, settings: ExpirySettings) -> Iterator[RetentionHold]:
    """The staged snapshots that wait, and proof of where they start: a record of it, or else the history itself."""
    history = table.history(metadata)
    for branches, is_certain in staging_branches(metadata, settings).items():
        staging, target = branches
        trace, is_named = trace_staging(history, branches), settings.staging_branch == staging
        waiting = {snapshot.id for snapshot in trace.pending.snapshots}
        reason = f"the promotion of {staging} to {target}"
        if trace.progress is None:
            if is_certain or is_named:
                # The remedy may be to move either branch back, even to a snapshot that no ref leads to now.
                stored = progress.stored_progress(metadata, branches)
                oldest = min(stored.staging_sequence_number, stored.target_sequence_number) if stored else 0
                waiting |= _since(metadata, oldest)
            status = command(metadata, "status", *branches.flags(metadata))
            yield RetentionHold(f"{reason}, which has stopped: see `{status}`", waiting, branches)
        elif is_certain:
            if waiting and len(metadata.specs) > 1:
                # Only their summaries show that no compaction has moved rows out of a staged delete's partition.
                waiting |= _since(metadata, trace.pending.snapshots[0].sequence_number)
            on_target = duplicates.snapshots_since(history, metadata.head(target), trace.pending.snapshots)
            if duplicates.other_adders(on_target, staging):
                # After a compaction, only these show whether the target has a waiting file already.
                waiting.update(snapshot.id for snapshot in on_target)
            is_recorded = trace.progress == progress.stored_progress(metadata, branches)
            record = [] if is_recorded else trace._replace(is_stale=True).catch_up(branches)
            yield RetentionHold(reason, waiting, branches, record, is_record_stale=trace.is_stale)
        elif is_named or any(map(progress.may_change_rows, trace.pending.snapshots)):
            # A record would make it a staging branch, which the next expiry would trim.
            proof = _since(metadata, trace.progress.staging_sequence_number)
            yield RetentionHold(
                f"{reason}, which nothing records: promote it, or drop {staging} if its rows are unwanted",
                waiting | proof,
                branches,
            )


def _since(metadata: Metadata, sequence_number: int) -> set[int]:
    return {header.id for header in metadata.snapshots.headers() if header.sequence_number >= sequence_number}
