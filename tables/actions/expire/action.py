"""Expire snapshots: read, commit, look again, and only then delete.

The files to delete are those of snapshots that we set out to remove and that the table then no longer lists, less
all that it still leads to. So no reply from the catalog is believed, and a crash at any step leaves only orphans.
`files/deletion.py` has the last word on each file.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary, WeakSet

from eqdv.tables.actions.expire.clean import may_share_files_of
from eqdv.tables.actions.expire.deferred import Deferral, DeferredSnapshots, write_deferral
from eqdv.tables.actions.expire.guards import (
    on_newest,
    require_cleanable,
    require_successor,
    require_whole_history,
)
from eqdv.tables.actions.expire.holds import staging_branches
from eqdv.tables.actions.expire.log import Logged, log_expiry
from eqdv.tables.actions.expire.plan import ExpiryPlan, plan_expiry
from eqdv.tables.actions.expire.policy import ExpirySettings
from eqdv.tables.actions.expire.released import File, ReleasedFiles
from eqdv.tables.actions.expire.report import ExpiryReport
from eqdv.tables.actions.expire.schemas import DefinitionFinder, UnusedDefinitions
from eqdv.tables.actions.expire.upsert_sinks import wait_for_sink
from eqdv.tables.actions.expire.versions import superseded_versions, versions_between
from eqdv.tables.actions.staging_branch import Trimmed, trim
from eqdv.tables.commits.transaction import update_metadata
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import plural
from eqdv.tables.files import deletion
from eqdv.tables.neighbours import Neighbours
from eqdv.tables.pause import paused_until
from eqdv.tables.reachable import NeededFiles
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.staging.queue import read_queue
from eqdv.tables.staging.roles import doubt_about_role
from eqdv.tables.table import Table

# So that a job which expires again and again reads only what is new.
_known: "WeakKeyDictionary[Table, NeededFiles]" = WeakKeyDictionary()
# The tables whose catalog has refused to remove schemas or specs, as REST servers built before those updates do.
_keeps_definitions: "WeakSet[Table]" = WeakSet()


def expire(table: Table, settings: ExpirySettings, now_ms: int | None = None) -> ExpiryReport:
    """Expires what the settings allow. An error after the commit is in the report, and one before it is raised."""
    metadata = table.load()
    require_cleanable(table, metadata)
    settings.policy(metadata)  # A wrong property stops it before the first commit.
    if paused_until(metadata, table.clock.now()) and not settings.dry_run:
        return ExpiryReport(outcome="paused", snapshots_kept=len(metadata.snapshots))
    now_ms = now_ms or (table.clock.now_ms() if settings.dry_run else table.checked_now_ms(metadata))
    trims = [] if settings.dry_run or settings.clean_only else _trim_staging(table, metadata, settings)
    needed = _known.pop(table, None) or NeededFiles()
    expired = _Expiry(table, settings, needed, now_ms).run()
    _known[table] = needed
    trimmed = sum(done.data_files + done.delete_files for done in trims)
    return replace(
        expired,
        staged_files_trimmed=trimmed,
        outcome="committed" if trimmed else expired.outcome,
        warnings=[*(done.warning for done in trims if done.warning), *expired.warnings],
    )


def _trim_staging(table: Table, metadata: Metadata, settings: ExpirySettings) -> list[Trimmed]:
    """A staging branch's head would otherwise keep every file that it ever had."""
    certain = [branches for branches, is_certain in staging_branches(metadata, settings).items() if is_certain]
    return [
        trim(table, branches)
        for branches in certain
        if not doubt_about_role(metadata, branches) and not read_queue(table, metadata, branches).obstacle
    ]


class _Expiry:
    def __init__(self, table: Table, settings: ExpirySettings, needed: NeededFiles, now_ms: int) -> None:
        self._table = table
        self._settings = settings
        self._needed = needed
        self._files = ReleasedFiles(table, needed, clean_only=settings.clean_only)
        self._deferred = DeferredSnapshots(table, needed)
        self._definitions = DefinitionFinder(table)
        self._now_ms = now_ms
        # Any attempt may be the one that landed. Each snapshot is kept with metadata that describes it.
        self._snapshots: dict[int, Metadata] = {}
        self._refs: set[str] = set()
        # The same for the snapshots of the deferrals that end, and those deferrals.
        self._ending_snapshots: dict[int, Metadata] = {}
        self._ending: set[Deferral] = set()
        # The deferral that this expiry begins, and its snapshots.
        self._deferral: Deferral | None = None
        self._early: frozenset[int] = frozenset()
        self._unused = UnusedDefinitions()
        # The snapshots whose files were last looked up. The next expiry reads only what those lack.
        self._read_snapshots: set[int] | None = None
        self._definitions_refused = table in _keeps_definitions
        self._is_paused = False

    def run(self) -> ExpiryReport:
        self._plan, restored, expired, files = on_newest(self._table, self._rehearse)
        first = self._plan.metadata
        if self._settings.dry_run or not self._plan.updates:
            result = self._result(first, self._plan.snapshots, self._plan.refs, self._plan.ending)
            return self._delete(result, restored, files, expired)
        # If the other tables cannot be checked just now, stop while the snapshots still lead to their files.
        Neighbours(self._table, first).decide([file.path for file in files])
        orphans = self._settings.orphans_command(first)
        committed = self._commit(first)
        if self._plan.removes_parents:
            wait_for_sink(self._table, committed)
        try:
            after, restored, expired, files = on_newest(self._table, self._released)
        except EqdvError as error:
            result = self._result(self._plan.metadata, self._plan.snapshots, self._plan.refs, self._plan.ending)
            return self._failed_after_commit(result, error)
        gone = self._snapshots.keys() - after.snapshots.keys()
        ended = [deferral for deferral in self._ending if deferral.key not in after.properties]
        result = self._result(after, gone, sorted(self._refs - after.refs.keys()), ended)
        if shown := self._snapshots.keys() - gone - committed.snapshots.keys():
            warning = (
                f"The catalog accepted the expiry of {plural(len(shown), 'snapshot')} that it still lists, so their "
                f"files stay. Once it no longer does, `{orphans}` removes them."
            )
            result = replace(result, warnings=[*result.warnings, warning])
        files += (File(deferral.file, "metadata_files") for deferral in ended)
        try:
            return self._delete(result, restored, files, expired)
        except EqdvError as error:
            return self._failed_after_commit(result, error)

    def _commit(self, first: Metadata) -> Metadata:
        if early := self._plan.size_cut.snapshots:
            limit = self._settings.policy(first).max_metadata_bytes or 0
            self._early, self._deferral = early, write_deferral(self._table, first, early, limit)
        try:
            return update_metadata(self._table, self._attempt)
        except EqdvError:
            if not any(self._unused):
                raise
        self._definitions_refused = True
        committed = update_metadata(self._table, self._attempt)
        _keeps_definitions.add(self._table)
        return committed

    def _failed_after_commit(self, result: ExpiryReport, error: EqdvError) -> ExpiryReport:
        orphans = self._settings.orphans_command(self._plan.metadata)
        advice = f"The expiry was committed, and no file was deleted. `{orphans}` finds them later."
        return replace(result, error=EqdvError(error.code, f"{error} {advice}"))

    def _rehearse(self, metadata: Metadata) -> tuple[ExpiryPlan, Metadata, list[Json], list[File]]:
        """Reads all before the commit, so that a damaged table keeps its history, which may be the remedy."""
        plan = plan_expiry(self._table, metadata, self._settings, self._now_ms)
        if not (plan.snapshots or plan.ending):
            return plan, metadata, [], []
        require_whole_history(self._table, metadata)
        restored = self._deferred.restored(metadata)
        ending = self._deferred.ids(plan.ending) - metadata.snapshots.keys()
        expired = dict.fromkeys(plan.aged | plan.spent | ending, restored)
        self._unused_definitions(plan)
        return plan, restored, *self._find_files(expired, metadata, restored)

    def _find_files(
        self, expired: Mapping[int, Metadata], metadata: Metadata, restored: Metadata
    ) -> tuple[list[Json], list[File]]:
        """The records of the expired snapshots, and the files that no other snapshot needs, deferred or not."""
        records = [version.snapshots[key] for key, version in expired.items()]
        kept = restored.snapshots.keys() - expired.keys()
        if self._settings.clean_only:
            kept &= may_share_files_of(restored, list(map(Snapshot.of, records)))
        self._read_snapshots = kept = self._deferred.without_lost(metadata, restored, kept)
        return records, self._files.find(expired, restored, kept)

    def _unused_definitions(self, plan: ExpiryPlan) -> UnusedDefinitions:
        if self._definitions_refused or not plan.aged:
            return UnusedDefinitions()
        records, expiring = self._deferred.restored(plan.metadata).snapshots, plan.aged | plan.spent
        try:
            return self._definitions.unused(
                plan.metadata, plan.aged, (records[k] for k in records if k not in expiring)
            )
        except EqdvError:  # A manifest list cannot be read, so every spec may be in use.
            return UnusedDefinitions()

    def _attempt(self, metadata: Metadata) -> list[Json]:
        """An attempt reads no manifest, so that it can land between the commits of a busy writer."""
        require_successor(self._plan.metadata, metadata)
        self._is_paused = paused_until(metadata, self._table.clock.now()) is not None
        if self._is_paused:
            return []
        # Only the snapshots in the deferral's file may expire early.
        plan = plan_expiry(self._table, metadata, self._settings, self._now_ms).cutting_only(self._early)
        if not (updates := plan.updates):
            return []
        self._plan, self._unused, now_ms = plan, self._unused_definitions(plan), self._table.clock.now_ms()
        self._snapshots |= dict.fromkeys(plan.snapshots - self._snapshots.keys(), metadata)
        self._refs.update(plan.refs)
        if plan.ending:
            self._ending.update(plan.ending)
            self._ending_snapshots |= dict.fromkeys(self._deferred.ids(plan.ending), self._deferred.restored(metadata))
        if self._deferral and plan.size_cut.snapshots:
            updates.append(self._deferral._replace(expired_at_ms=now_ms).update)
        # Removing clean snapshots alone is routine, and would push the expiries of history out of the log.
        if plan.aged or plan.size_cut.snapshots:
            updates.append(log_expiry(metadata, Logged(now_ms, len(plan.snapshots))))
        return [*updates, *self._unused.updates]

    def _released(self, after: Metadata) -> tuple[Metadata, Metadata, list[Json], list[File]]:
        base = self._plan.metadata
        require_successor(base, after)
        gone = self._snapshots.keys() - after.snapshots.keys()
        # A REST catalog cannot be asked to refuse a commit because of a new ref. Java's drops the ref instead.
        for version in versions_between(self._table.storage, base, after):
            for name in version.refs.keys() - base.refs.keys() - after.refs.keys():
                if version.ref_id(name) in gone:
                    raise EqdvError(
                        Code.CONFLICT,
                        f"{name} was made on snapshot {version.ref_id(name)} just as that expired, and is lost. "
                        f"To recover it, register the metadata file {version.location} as another table.",
                    )
        restored = self._deferred.restored(after)
        # If the catalog did not keep the deferral's property, running queries must still keep their files.
        undeferred = {key: version for key, version in self._snapshots.items() if key not in self._early}
        if lost := (gone & self._early) - restored.snapshots.keys():
            records = [self._snapshots[key].snapshots[key] for key in lost]
            document = restored.json | {"snapshots": [*restored.snapshots.values(), *records]}
            restored = Metadata(document, after.location, after.full_name)
        candidates = undeferred | self._ending_snapshots
        expired = {key: version for key, version in candidates.items() if key not in restored.snapshots}
        return after, restored, *self._find_files(expired, after, restored)

    def _result(
        self, metadata: Metadata, snapshots: Collection[int], refs: Sequence[str], ended: Sequence[Deferral]
    ) -> ExpiryReport:
        outcome = "dry-run" if self._settings.dry_run else "committed"
        unread, orphans = self._files.unread, self._settings.orphans_command(metadata)
        warning = f"{plural(len(unread), 'file')} of expired snapshots could not be read, such as"
        return ExpiryReport(
            outcome=outcome if snapshots or refs or ended else "paused" if self._is_paused else "nothing-to-do",
            snapshots_expired=len(snapshots),
            snapshots_kept=len(metadata.snapshots.keys() - snapshots),
            refs_removed=refs,
            held=self._plan.held,
            alerting_holds=self._plan.alerting_holds,
            warnings=[
                *self._plan.alerts,
                *(f"{warning} {path}. `{orphans}` removes what only they name." for path in unread[:1]),
            ],
        )

    def _delete(
        self, result: ExpiryReport, metadata: Metadata, files: Sequence[File], expired: Sequence[Json]
    ) -> ExpiryReport:
        """`expired` are the records of the snapshots that released the files."""
        if self._read_snapshots is not None:
            self._needed.keep_only(metadata, self._read_snapshots)
        if not (expired or files):
            return result
        if not self._settings.clean_only:
            policy = self._settings.policy(metadata)
            age_ms = min(policy.max_snapshot_age_ms, policy.grace_ms if policy.max_metadata_bytes else math.inf)
            versions = superseded_versions(self._table.storage, metadata, expired, self._now_ms - age_ms)
            files = [*files, *(File(path, "metadata_files") for path in versions)]
        neighbours = Neighbours(self._table, metadata)
        decision = neighbours.decide([file.path for file in files])
        if self._settings.dry_run:
            deleted = deletion.Deleted(set(decision.deletable), decision.left, None)
        else:
            deleted = deletion.delete(self._table.storage, decision, f"`{self._settings.orphans_command(metadata)}`")
        result = result.having_deleted([file for file in files if file.path in deleted.paths]).having_left(deleted.left)
        return replace(result, warnings=[*result.warnings, *neighbours.warnings], error=deleted.error)
