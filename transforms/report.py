"""What a run or a cycle did. Importing this does not import Beam."""

from dataclasses import Field, dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any

from eqdv.tables.actions.compact.report import Compacted
from eqdv.tables.actions.convert.backlog import Backlog
from eqdv.tables.actions.convert.plan import Converted
from eqdv.tables.actions.convert.poll import BacklogCheck
from eqdv.tables.actions.expire.report import Expired
from eqdv.tables.common.commit_count import CommitCount
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.records import OPTIONAL, Record, counter, counters
from eqdv.tables.common.text import format_moment
from eqdv.tables.spec.metadata_size import metadata_bytes
from eqdv.tables.table import Table


class Outcome(StrEnum):
    COMMITTED = "committed"
    NOTHING_TO_DO = "nothing-to-do"
    DRY_RUN = "dry-run"
    PAUSED = "paused"
    FAILED = "failed"


class Action(StrEnum):
    CONVERT = "convert"
    COMPACT = "compact"
    EXPIRE = "expire"
    CHANGELOG = "changelog"
    # Commits outside a conversion that bring the tag, the mirror or the record of a promotion up to date.
    PUBLISH = "publish"


@dataclass(frozen=True, kw_only=True)
class Report(Converted, Compacted, Expired, Record):
    """Each action's figures are declared beside that action. Those here belong to any."""

    table: str
    outcome: Outcome
    actions: tuple[Action, ...] = (Action.CONVERT,)
    # The last snapshot that eqdv committed, if it committed any.
    snapshot_id: int | None = None
    commits: int = counter("Commits made.")
    conflicts: int = counter("Swaps that another writer won, and plans that had to be dropped.")
    data_files_read: int = counter()
    data_files_skipped: int = counter()
    bytes_read: int = counter()
    seconds: float = counter()
    # The backlog when the plan was made: its deleted keys, and the age of its oldest change.
    backlog_rows: int = 0
    lag_seconds: float = 0.0
    # The age of the oldest change that each lacked then. None where there is no tag, or no mirror.
    tag_lag_seconds: float | None = field(default=None, metadata=OPTIONAL)
    mirror_lag_seconds: float | None = field(default=None, metadata=OPTIONAL)
    # The same for the changelog, after its turn.
    changelog_lag_seconds: float | None = field(default=None, metadata=OPTIONAL)
    events_logged: int = counter()
    index_bytes: int = 0
    # True if the branch's conversion waits for the commit budget. A commit then only moved the tag and the mirror.
    is_deferred: bool | None = field(default=None, metadata=OPTIONAL)
    # Why work is left, where it is.
    reason: str | None = None
    warnings: tuple[str, ...] = ()
    # The metadata file's size and its number of snapshots, when the table was polled.
    metadata_bytes: int | None = field(default=None, metadata=OPTIONAL)
    snapshots: int | None = field(default=None, metadata=OPTIONAL)
    # The lower of `--max-metadata-size` and the catalog's limit. It is known only together with `history_held`.
    metadata_limit_bytes: int | None = field(default=None, metadata=OPTIONAL)
    # Whatever keeps history growing, with the snapshots that it holds. None unless an expiry has looked.
    history_held: dict[str, int] | None = field(default=None, metadata=OPTIONAL)
    error: EqdvError | None = field(default=None, metadata=OPTIONAL)

    @property
    def leaves_work_due(self) -> bool:
        """For a poll's report: a cycle is under way or about to begin, or the job waits to try again."""
        return bool(self.lag_seconds) and self.reason is None

    @property
    def has_run_cycle(self) -> bool:
        """Whether the report covers a conversion that went through, and not only a poll or maintenance."""
        is_through = self.outcome in (Outcome.COMMITTED, Outcome.DRY_RUN)
        work = (
            self.equality_delete_files_removed,
            self.delete_files_written,
            self.data_files_promoted,
            self.bytes_read,
        )
        return is_through and (self.actions == (Action.CONVERT,) or any(work))

    def with_holds_of(self, other: "Report | None") -> "Report":
        """This report, with what another has found out about the table's history, if it has looked."""
        if other is None or other.history_held is None:
            return self
        return replace(self, history_held=other.history_held, metadata_limit_bytes=other.metadata_limit_bytes)

    def having_committed(self, count: CommitCount, action: Action) -> "Report":
        """This report, with any commits of its work that it does not yet tell of."""
        if count.commits <= self.commits:
            return self
        return replace(
            self,
            actions=self.actions or (action,),
            outcome=Outcome.COMMITTED if self.outcome == Outcome.NOTHING_TO_DO else self.outcome,
            commits=count.commits,
            snapshot_id=self.snapshot_id or count.snapshot_id,
        )

    def then(self, step: "Report") -> "Report":
        """The report of a run, after one more of its steps."""
        did_nothing = step.outcome in (Outcome.NOTHING_TO_DO, Outcome.PAUSED)
        latest = step
        # Only a conversion knows the backlog. One action's failure is not undone by the next one's success.
        if Action.CONVERT not in step.actions:
            stays_paused = self.outcome == Outcome.PAUSED and step.actions == (Action.PUBLISH,)
            outcome = self.outcome if did_nothing or self.error or stays_paused else step.outcome
            latest = replace(
                self, outcome=outcome, error=self.error or step.error, warnings=self.warnings + step.warnings
            )
            if step.changelog_lag_seconds is not None:
                latest = replace(latest, changelog_lag_seconds=step.changelog_lag_seconds)
        elif self.commits and did_nothing:
            latest = replace(step, outcome=Outcome.COMMITTED)
        return replace(
            latest.with_holds_of(step),
            actions=tuple(dict.fromkeys(self.actions + step.actions)),
            snapshot_id=step.snapshot_id or self.snapshot_id,
            backlog_rows=max(self.backlog_rows, step.backlog_rows),
            lag_seconds=max(self.lag_seconds, step.lag_seconds),
            **{name: getattr(self, name) + getattr(step, name) for name in counters(self)},
        )

    def _is_in_json(self, declared: Field[Any]) -> bool:
        """The counters of the other actions are left out of a report that does not cover that action."""
        if declared.name == "events_logged":
            return Action.CHANGELOG in self.actions
        for action, figures in ((Action.COMPACT, Compacted), (Action.EXPIRE, Expired)):
            if declared.name in counters(figures):
                return action in self.actions
        return super()._is_in_json(declared)


# The counters that are metrics too, with their descriptions.
METRICS = {name: description for name, description in counters(Report).items() if description}


def backlog_report(table: Table, backlog: Backlog) -> Report:
    """The report of a run that leaves the backlog as it is."""
    tag, mirror, _ = backlog.published
    return Report(
        table=table.name,
        outcome=Outcome.NOTHING_TO_DO,
        equality_delete_files_remaining=len(backlog.all_deletes),
        backlog_rows=backlog.delete_rows,
        lag_seconds=backlog.lag(table.clock.time()),
        tag_lag_seconds=tag.lag_seconds if tag else None,
        mirror_lag_seconds=mirror.lag_seconds if mirror else None,
        warnings=backlog.warnings,
        metadata_bytes=metadata_bytes(backlog.metadata),
        snapshots=len(backlog.metadata.snapshots),
    )


def poll_report(table: Table, found: BacklogCheck, started: float) -> Report:
    """The report of a run that ends with its poll."""
    report = replace(backlog_report(table, found.backlog), seconds=table.clock.time() - started)
    if found.error:
        return replace(report, outcome=Outcome.FAILED, error=found.error)
    if found.paused_until and found.is_paused:
        return replace(report, outcome=Outcome.PAUSED, reason=paused_reason(found.paused_until))
    if found.backlog.is_empty and report.lag_seconds:
        return replace(report, reason="Only a staging branch has work, and this run does not promote it.")
    return replace(report, reason=found.waiting_because, is_deferred=found.is_deferred or None)


def publication_report(table: str, count: CommitCount) -> Report:
    """The report of what a poll has committed."""
    return Report(table=table, actions=(), outcome=Outcome.NOTHING_TO_DO).having_committed(count, Action.PUBLISH)


def with_publication(report: Report, found: BacklogCheck) -> Report:
    """A poll's report, with what the poll has committed."""
    return report.then(publication_report(report.table, found.committed)) if found.committed else report


def paused_reason(until: datetime) -> str:
    return f"The table is paused until {format_moment(until)}."
