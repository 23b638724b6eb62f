"""The tasks of conversion: poll a table, run a cycle, and free what the stages hold."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from eqdv.tables import properties
from eqdv.tables.actions.changelog.record import may_have_events
from eqdv.tables.actions.commit_budget import COMPACTIONS
from eqdv.tables.actions.convert.poll import BacklogCheck, poll
from eqdv.tables.actions.expire.log import logged_expiries
from eqdv.tables.actions.expire.size_limit import is_cut_urgent
from eqdv.tables.actions.maintenance import Maintenance
from eqdv.tables.common.digests import digest
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.history import newest_ancestor
from eqdv.tables.pacer import PastCommit
from eqdv.tables.settings import is_enabled
from eqdv.tables.spec.metadata import Json, Metadata
from eqdv.tables.table import Table
from eqdv.transforms.report import Outcome, Report, poll_report, publication_report
from eqdv.transforms.scheduler.executor import Task, TaskContext
from eqdv.transforms.scheduler.runner import CycleRunner


class TableVersion(NamedTuple):
    """Tells one state of a table from the next. A REST catalog need not give a location."""

    uuid: str | None
    location: str
    updated_ms: int | None
    sequence_number: int
    # Each snapshot takes one sequence number, so this grows by one for each snapshot that anyone expires.
    expired_snapshots: int

    @classmethod
    def of(cls, metadata: Metadata) -> "TableVersion":
        sequence_number = metadata.last_sequence_number
        expired = sequence_number - len(metadata.snapshots)
        return cls(metadata.uuid, metadata.location, metadata.json.get("last-updated-ms"), sequence_number, expired)


class DueCycle(NamedTuple):
    """What a poll knows of the cycle that is due."""

    # While this stays the same from poll to poll, no cycle has landed.
    oldest_backlog_digest: int
    oldest_sequence_number: int
    head_snapshot_id: int | None
    # About how many rows the cycle reads or deletes.
    rows: int
    # The conversion waits for the commit budget, and the cycle is for the tag and the mirror.
    only_publishes: bool = False


@dataclass(frozen=True)
class PollResult:
    # None for a table that its properties leave out.
    report: Report | None
    # None if the table could not be loaded.
    version: TableVersion | None = None
    due: DueCycle | None = None
    # A backlog that is not due waits for a trigger or for the end of a pause, which time alone may bring about.
    has_backlog: bool = False
    # Whether each is turned on, and waits neither for a pause, nor for `--min-gap`, nor for the commit budget.
    may_compact: bool = False
    may_expire: bool = False
    may_log: bool = False
    has_changelog: bool = False
    # For a table with a changelog, the branch's newest snapshot that may have events.
    last_change_id: int | None = None
    # Whether the metadata file is so near its size limit that expiry must not wait for a compaction.
    is_expiry_urgent: bool = False
    # Whether the tag or the mirror shows rows that a rollback or a replacement has discarded.
    is_published_wrongly: bool = False
    data_files: int = 0
    delete_files: int = 0
    # The report of what the poll itself has committed, if anything.
    publication: Report | None = None

    @property
    def error(self) -> EqdvError | None:
        return self.report.error if self.report else None


@dataclass(frozen=True)
class Poll(Task[PollResult]):
    """Asks whether a cycle is due, and moves the tag and the mirror if none is. An idle table costs one request."""

    # None takes the table whatever its property `eqdv.enabled` says.
    enabled_by_default: bool | None = None
    # The sequence number up to which the table's index has its rows, if it has any.
    indexed_through: int | None = None
    # Whether the report names the table as its catalog does, and not as the subject does.
    resolves_name: bool = False

    def run(self, context: TaskContext) -> PollResult:
        clock, name, version = self.subject.ref.clock, self.subject.name, None
        started = clock.time()
        try:
            table = context.open_to_commit(self.subject)
            started = clock.time()  # Connecting to the catalog is start-up, and no part of a cycle's time.
            name = table.name if self.resolves_name else name
            metadata = self._load(table)
            version = TableVersion.of(metadata)
            if self._is_left_out(metadata):
                return PollResult(None, version)
            for expiry in logged_expiries(metadata)[-1:]:  # `--min-gap` also counts from another process's expiry.
                table.pacer.remember(metadata, PastCommit(-1, expiry.timestamp_ms / 1000))
            found = poll(table, self.subject.settings, metadata)
            report = replace(poll_report(table, found, started), table=name)
            return self._result(table, found, report, version)
        except Exception as error:
            return PollResult(replace(self.failure(error, clock.time() - started), table=name), version)

    def _load(self, table: Table) -> Metadata:
        try:
            return table.load()
        except EqdvError as error:
            # A table that eqdv refuses to load, such as a mirror, can still be left out.
            if error.code in (Code.UNSUPPORTED, Code.USAGE) and self.enabled_by_default is not None:
                metadata = table.catalog_table.load()
                if self._is_left_out(metadata):
                    return metadata
            raise

    def _is_left_out(self, metadata: Metadata) -> bool:
        return self.enabled_by_default is not None and not is_enabled(metadata, default=self.enabled_by_default)

    def _result(self, table: Table, found: BacklogCheck, report: Report, version: TableVersion) -> PollResult:
        metadata = found.backlog.metadata
        may_maintain = not (found.error or found.paused_until or found.is_within_min_gap)
        maintenance = Maintenance.of(self.subject.settings, metadata) if may_maintain else Maintenance()
        has_changelog = not found.error and bool(self.subject.settings.for_table(metadata).changelog)
        last_change = newest_ancestor(metadata, found.backlog.head, may_have_events) if has_changelog else None
        return PollResult(
            report,
            version,
            self._due_cycle(found) if found.is_due else None,
            has_backlog=not found.backlog.is_empty,
            may_compact=maintenance.compaction is not None and self._has_budget_to_compact(table, metadata),
            may_expire=maintenance.expiry is not None,
            may_log=may_maintain and has_changelog,
            has_changelog=has_changelog,
            last_change_id=last_change.id if last_change else None,
            is_expiry_urgent=is_cut_urgent(
                metadata, maintenance.expiry.max_metadata_size if maintenance.expiry else None
            ),
            is_published_wrongly=found.is_published_wrongly and not found.options.dry_run,
            data_files=_largest_total(metadata, "total-data-files"),
            delete_files=_largest_total(metadata, "total-delete-files"),
            publication=publication_report(report.table, found.committed) if found.committed else None,
        )

    def _has_budget_to_compact(self, table: Table, metadata: Metadata) -> bool:
        """A table whose properties say when to compact is not held to the commit budget."""
        is_chosen = any(properties.key_of(name) in metadata.properties for name in ("min_input_files", "delete_ratio"))
        if is_chosen or not self.subject.settings.is_resident:
            return True
        return not COMPACTIONS.commits_to_wait_for(table.pacer.history(metadata), table.clock.time())

    def _due_cycle(self, check: BacklogCheck) -> DueCycle:
        backlog, only_publishes = check.backlog, check.options.only_publishes
        # A cycle that only publishes leaves the backlog as it is, and moves the tag and the mirror.
        shown = [ref.snapshot_id for ref in (backlog.published.tag, backlog.published.mirror) if ref]
        oldest = [*backlog.equality_deletes[:1], *backlog.leftover_position_files[:1]]
        return DueCycle(
            digest(([file.path for file in oldest], backlog.staged_after, shown if only_publishes else None)),
            backlog.oldest_sequence_number or 0,
            backlog.head.id if backlog.head else None,
            backlog.delete_rows + _rows_added(backlog.metadata, self.indexed_through),
            only_publishes,
        )


@dataclass(frozen=True)
class Convert(Task[Report]):
    """Runs one cycle through the Beam stages."""

    # The report of the poll that found the cycle due.
    polled: Report
    rows: int
    only_publishes: bool = False

    may_commit = True

    def prepare(self, runner: CycleRunner) -> None:
        runner.prepare()

    def run(self, context: TaskContext) -> Report:
        name, ref = self.subject.name, self.subject.ref
        try:
            context.open_to_commit(self.subject)
            settings = replace(self.subject.settings.without_triggers(), only_publishes=self.only_publishes)
            report = context.runner.run_cycle(name, ref, settings, context.emit)
        except Exception as error:
            report = self.failure(error)
        if report.error and not (report.lag_seconds or report.commits):
            # The cycle failed before it saw the backlog, which is there all the same.
            failed = replace(self.polled, outcome=Outcome.FAILED, error=report.error, reason=None)
            return replace(failed, seconds=report.seconds, conflicts=report.conflicts)
        return replace(report, table=name)


@dataclass(frozen=True)
class HasSnapshot(Task[bool]):
    """Whether a snapshot is still in the table. True if that cannot be found out."""

    snapshot_id: int

    def run(self, context: TaskContext) -> bool:
        try:
            return context.open(self.subject.ref).load().snapshot(self.snapshot_id) is not None
        except EqdvError:
            return True


@dataclass(frozen=True)
class Forget(Task[None]):
    """Frees the stages' state and the table's caches. Unless the table `is_dropped`, its index will serve again."""

    is_dropped: bool

    def run(self, context: TaskContext) -> None:
        context.tables.forget(self.subject.ref, close=self.is_dropped)


def _rows_added(metadata: Metadata, after: int | None) -> int:
    """About how many rows an index must read, if it has those up to that sequence number."""
    if after is None:
        return _largest_total(metadata, "total-records")
    return sum(_summary_count(snapshot, "added-records") for snapshot in metadata.snapshots.newer_than(after))


def _largest_total(metadata: Metadata, key: str) -> int:
    heads = (metadata.snapshots.get(ref["snapshot-id"], {}) for ref in metadata.refs.values())
    return max((_summary_count(head, key) for head in heads), default=0)


def _summary_count(snapshot: Json, key: str) -> int:
    """A summary is only a hint, and may hold anything."""
    text = str(summary.get(key)) if isinstance(summary := snapshot.get("summary"), dict) else ""
    return int(text) if text.isdecimal() and len(text) < 20 else 0
