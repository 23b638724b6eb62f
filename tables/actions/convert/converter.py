"""Commit a conversion, whatever has happened to the table since it was planned."""

from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from eqdv.tables.actions.convert.audit import Audit
from eqdv.tables.actions.convert.clean import CleanBase, awaits_row_ids
from eqdv.tables.actions.convert.coverage import Resolved
from eqdv.tables.actions.convert.plan import CommitOptions, Conversion, Converted
from eqdv.tables.actions.convert.promote import promote
from eqdv.tables.actions.convert.repeats import write_copies
from eqdv.tables.actions.convert.replacement import replacement_on
from eqdv.tables.actions.convert.shape import beam_source_warning, operation_of, with_prelude
from eqdv.tables.actions.deletes.writing import write_rewrites
from eqdv.tables.actions.publish.publisher import Clean, Publisher
from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.commits.snapshots import NewSnapshot, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.files.passes import Budget
from eqdv.tables.live import LiveFiles
from eqdv.tables.pause import paused_until
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.staging.progress import ACTION, may_change_rows
from eqdv.tables.table import Table

# A summary key that tells a streaming planner to rebuild its index. The planner learns of commits only from the table.
INDEX_INCOMPLETE = "eqdv.index-incomplete"
# Summary keys that `eqdv history` shows.
ROWS_DELETED, OLDEST_CHANGE = "eqdv.rows-deleted", "eqdv.oldest-change-ms"


class ConversionResult(NamedTuple):
    counts: Converted
    is_committed: bool
    lost_swaps: int
    # The end of the pause that prevented the commit, if one did.
    paused_until: datetime | None
    # Why the mirror has not followed the commit.
    mirror_error: EqdvError | None
    # Whether the commit only moved the tag and the mirror.
    has_only_published: bool
    warning: str | None


class Converter:
    """Commits one plan's positions. `budget` bounds the memory of `options.verify`.

    Without `owns_written`, a runner may hand the same delete files to another committer, so none of them is deleted.
    """

    def __init__(
        self,
        table: Table,
        plan: Conversion,
        resolved: Resolved,
        options: CommitOptions,
        budget: Budget,
        *,
        owns_written: bool,
    ) -> None:
        self._to_inherit = [deletes.file.path for deletes in resolved.written if owns_written]
        self._table = table
        self._plan = plan
        self._resolved = resolved
        self._options = options
        self._audit = Audit(table, budget, plan.deletes) if options.verify else None
        self._publisher = Publisher(table, plan.branch, options.tag, options.mirror, options.allow_mirrors_in)
        self._clean_base = CleanBase(table, plan, resolved, self._audit)
        self._prelude_id = new_snapshot_id()
        self._counts = Converted()
        self._paused_until: datetime | None = None
        self._has_only_published = False
        self._warning: str | None = None

    def commit(self) -> ConversionResult:
        self._table.pacer.min_gap = self._options.min_gap
        transaction = Transaction(self._table, self._plan.snapshot_id)
        landed = transaction.run(partial(self._prepare, transaction.drafts))
        mirror_error = self._publisher.update_mirror(landed.metadata) if landed.is_committed else None
        return ConversionResult(
            self._counts,
            landed.is_committed,
            landed.lost_swaps,
            self._paused_until,
            mirror_error,
            self._has_only_published,
            self._warning,
        )

    def _prepare(self, drafts: Drafts, metadata: Metadata) -> Commit | None:
        table, plan, options = self._table, self._plan, self._options
        # The workers' files may be cleaned up only from here on, when the table is known not to have this commit.
        drafts.inherit(self._to_inherit)
        self._to_inherit = []
        self._paused_until = None if options.dry_run else paused_until(metadata, self._table.clock.now())
        if self._paused_until:
            return None
        head = metadata.head(plan.branch)
        live = self._resolved.account_for(metadata, head)
        self._has_only_published = False
        may_defer = options.only_publishes and not (plan.promotion or awaits_row_ids(metadata, live))
        if may_defer and (clean := self._clean_base.on(drafts, metadata, live)):
            return self._publication(metadata, live, clean)
        data, staged, merged, removals, self._counts = replacement_on(
            table, drafts, metadata, live, plan, self._resolved
        )
        if not (removals or merged.removed or plan.promotion):
            return None

        written = {}
        if not options.dry_run:
            write_copies(drafts, merged.copies)
            written = write_rewrites(table, drafts, metadata, merged.rewrites, self._resolved.late)
        if self._audit:
            self._audit.check_rows(metadata, live, data, staged, merged, written)
        if options.dry_run:
            return None

        # A promotion does delete rows, so readers of changes must see its delete files.
        has_prelude = written and not plan.promotion and table.pacer.one_snapshot_refusal is None
        self._warning = beam_source_warning(metadata, plan) if written and not has_prelude else None
        snapshot = NewSnapshot(
            plan.snapshot_id,
            plan.branch,
            head,
            operation_of(metadata, plan),
            self._summary(metadata),
            added=list(written.values()),
            removed=[*removals, *merged.removed],
            merge_up_to=plan.base.sequence_number if plan.base else -1,
            copies=merged.copies,
            prelude_id=self._prelude_id if has_prelude else None,
        )
        commit = promote(metadata, plan.promotion, snapshot) if plan.promotion else Commit([snapshot])
        (snapshot,) = commit.snapshots
        if self._audit:
            snapshot = replace(snapshot, check=partial(self._audit.check_entries, metadata, snapshot))
        commit, clean = commit._replace(snapshots=with_prelude(snapshot)), None
        if not self._counts.equality_delete_files_remaining:
            clean = Clean.added(metadata, snapshot, table.clock.now_ms())
        elif self._publisher.is_on:
            clean = self._clean_base.on(drafts, metadata, live)
        return self._publisher.publishing(metadata, commit, clean) if clean else commit

    def _publication(self, metadata: Metadata, live: LiveFiles, clean: Clean) -> Commit | None:
        """The commit that moves the tag and the mirror, and leaves the branch's files as they are."""
        self._has_only_published = True
        self._counts = Converted(equality_delete_files_remaining=len(live.equality_deletes))
        empty = self._publisher.empty_snapshot(self._plan.snapshot_id, metadata.head(self._plan.branch))
        if self._resolved.is_index_incomplete:
            empty = replace(empty, summary={**empty.summary, INDEX_INCOMPLETE: "true"})
        commit = self._publisher.publishing(metadata, Commit([empty]), clean)
        return commit if commit.restatement else None

    def _summary(self, metadata: Metadata) -> dict[str, str]:
        summary = {ACTION: "convert", ROWS_DELETED: str(self._counts.rows_deleted)}
        if changes := self._change_times(metadata):
            summary[OLDEST_CHANGE] = str(min(changes))
        return summary | {INDEX_INCOMPLETE: "true"} if self._resolved.is_index_incomplete else summary

    def _change_times(self, metadata: Metadata) -> list[int]:
        """When the oldest delete and the staged changes were committed. Empty if history no longer tells."""
        plan = self._plan
        staged = plan.promotion.snapshots if plan.promotion else ()
        times = [snapshot.timestamp_ms for snapshot in staged if may_change_rows(snapshot)]
        if not plan.removals or (head := metadata.head(plan.branch)) is None:
            return times
        oldest = min(plan.removals, key=lambda delete: delete.sequence_number)
        seconds, is_latest_possible = self._table.history(metadata).committed(oldest, head)
        return [] if is_latest_possible else [*times, round(1000 * seconds)]
