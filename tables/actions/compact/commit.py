"""Commit rewritten groups, whatever has happened to the table since they were planned.

Rows that have died in the inputs meanwhile become deletes on the outputs. So neither a writer nor a conversion
wastes a rewrite. A group that conflicts with the table's head is abandoned, and the others are committed.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from pyroaring import BitMap64

from eqdv.tables.actions.compact import conflicts, leftovers
from eqdv.tables.actions.compact.conflicts import Head
from eqdv.tables.actions.compact.pairing import PairingCheck
from eqdv.tables.actions.compact.report import CompactionReport
from eqdv.tables.actions.compact.rewrite import Abandoned, Rewritten
from eqdv.tables.actions.compact.staged import read_staged
from eqdv.tables.actions.convert.repeats import diverging, separate
from eqdv.tables.actions.deletes.merging import Merged, Rewrite, merge_positions
from eqdv.tables.actions.deletes.writing import write_deletes
from eqdv.tables.actions.publish.publisher import Clean, Destinations, Publisher
from eqdv.tables.commands import branch_flags, command
from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, mergeable, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.deletion import discard
from eqdv.tables.files.positions import Positions, read_positions
from eqdv.tables.pause import paused_until
from eqdv.tables.spec.entries import ContentFile, Entry, Layout
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.staging.progress import ACTION
from eqdv.tables.table import Table

COMPACT = "compact"


def commit_groups(
    table: Table,
    results: Sequence[Rewritten | Abandoned],
    branch: str,
    staging: str | None = None,
    *,
    verify: bool = False,
    may_repeat: bool = False,
    destinations: Destinations | None = None,
    memory_limit: int | None = None,
) -> CompactionReport:
    """Commit one snapshot for all the groups that have no conflict. Small manifests are merged, even with no group.

    If the call `may_repeat`, no output is deleted: another delivery, later or beside this one, may commit it.
    """
    publisher = Publisher(table, branch, *destinations) if destinations else None
    return _Committer(table, results, branch, staging, verify, may_repeat, publisher, memory_limit).commit()


class _Committer:
    def __init__(
        self,
        table: Table,
        results: Sequence[Rewritten | Abandoned],
        branch: str,
        staging: str | None,
        verify: bool,
        may_repeat: bool,
        publisher: Publisher | None,
        memory_limit: int | None,
    ) -> None:
        self._table, self._branch, self._staging, self._verify = table, branch, staging, verify
        self._may_repeat, self._publisher = may_repeat, publisher
        # A group that was rewritten twice counts once, or its rows would double.
        self._rewritten = list({r.group.id: r for r in results if isinstance(r, Rewritten)}.values())
        self._failed = [result for result in results if isinstance(result, Abandoned)]
        self._moves = conflicts.RowMoves(table.storage)
        self._pairing = PairingCheck(table, self._moves, memory_limit)
        self._snapshot_id = new_snapshot_id()
        # By group: why it conflicted with the last head, and the metadata on which it was last sent to the catalog.
        self._reasons: dict[str, str] = {}
        self._sent: dict[str, Metadata] = {}
        # Each commit attempt's report, by the ids of the groups that it held. The newest is last.
        self._reports: dict[str, CompactionReport] = {}
        self._paused_until: datetime | None = None
        self._entries: dict[tuple[str, Layout], Sequence[Entry]] = {}

    def commit(self) -> CompactionReport:
        report = CompactionReport(self._table.name)
        try:
            report = self._run_transaction()
        except EqdvError as error:
            report = replace(report, error=error)
        if report.groups_committed < len(self._rewritten) and not self._may_repeat:
            self._discard_leftovers()
        unfit = [Abandoned(r.group, self._reasons[r.group.id]) for r in self._rewritten if r.group.id in self._reasons]
        abandoned = self._failed + unfit
        reasons = (result.reason for result in abandoned if not result.unsupported)
        errors = (EqdvError(a.code, a.reason) for a in abandoned if a.code not in (None, Code.UNSUPPORTED))
        return replace(
            report,
            groups_abandoned=len(abandoned),
            notes=tuple(dict.fromkeys(f"A group was abandoned. {reason}" for reason in reasons)),
            unsupported_files=dict(pair for result in abandoned for pair in result.unsupported),
            error=report.error or next(errors, None),
        )

    def _run_transaction(self) -> CompactionReport:
        transaction = Transaction(self._table, self._snapshot_id)
        landed = transaction.run(partial(self._prepare, transaction.drafts))
        if not landed.is_committed:
            return CompactionReport(self._table.name, conflicts=landed.lost_swaps, paused_until=self._paused_until)
        # An earlier attempt may be the one that landed.
        snapshot = landed.metadata.snapshot(self._snapshot_id)
        report = self._reports[
            snapshot.summary.get(leftovers.GROUPS, "") if snapshot else next(reversed(self._reports))
        ]
        return replace(report, commits=1, snapshot_id=self._snapshot_id, conflicts=landed.lost_swaps)

    def _prepare(self, drafts: Drafts, metadata: Metadata) -> Commit | None:
        self._paused_until = paused_until(metadata, self._table.clock.now())
        if self._paused_until:
            return None
        live = self._table.live(metadata, metadata.head(self._branch))
        head = Head(metadata, live, read_staged(self._table, metadata, self._branch, self._staging))
        fitting, dead = self._check_conflicts(head)
        if not (fitting or (not self._rewritten and mergeable(metadata, live, self._merge_up_to(metadata)))):
            return None
        snapshot = self._snapshot(drafts, head, fitting, dead)
        self._sent |= {result.group.id: metadata for result in fitting}
        if self._publisher is None or live.equality_deletes:
            return Commit([snapshot])
        clean = Clean.added(metadata, snapshot, self._table.clock.now_ms())
        return self._publisher.publishing(metadata, Commit([snapshot]), clean)

    def _merge_up_to(self, metadata: Metadata) -> int:
        return max((result.group.planned_at for result in self._rewritten), default=metadata.last_sequence_number)

    def _check_conflicts(self, head: Head) -> tuple[list[Rewritten], Positions]:
        """The groups that have no conflict with this head, and their inputs' dead positions."""
        self._reasons = {
            result.group.id: why for result in self._rewritten if (why := conflicts.conflict(result, head))
        }
        present = [result for result in self._rewritten if result.group.id not in self._reasons]
        if undone := self._rolled_back(present, head.metadata):
            self._reasons |= dict.fromkeys(undone, "It was committed before, and rolled back.")
            present = [result for result in present if result.group.id not in undone]
        files = (file for result in present for file in result.group.files)
        dead = self._table.dead_positions(self._table.position_deletes(head.live, files))
        self._reasons |= {
            result.group.id: why for result in present if (why := self._change_of_rows(result, head, dead))
        }
        return [result for result in present if result.group.id not in self._reasons], dead

    def _rolled_back(self, present: Sequence[Rewritten], metadata: Metadata) -> set[str]:
        sent = [result for result in present if self._may_repeat or result.group.id in self._sent]
        return leftovers.rolled_back(self._table.storage, sent, metadata) if sent else set()

    def _snapshot(self, drafts: Drafts, head: Head, fitting: Sequence[Rewritten], dead: Positions) -> NewSnapshot:
        table, (metadata, live, _) = self._table, head
        inputs = {file.path: live.data[file.path].file for result in fitting for file in result.group.files}
        outputs = {entry.file.path: entry for result in fitting for entry in self._output_entries(result, head)}
        late: Positions = {}
        for result in fitting:
            late |= conflicts.late_deletes(result, dead, self._moves)
        data = {path: entry for path, entry in live.data.items() if path not in inputs} | outputs
        merged = merge_positions(table, metadata.format_version, live, data, late, frozenset())
        self._check_repeats(head, merged)
        applying = table.position_deletes(live, inputs.values())
        obsolete = self._obsolete([delete for deletes in applying.values() for delete in deletes], data)
        removed = list({delete.id: delete for delete in (*merged.removed, *obsolete)}.values())
        written = {path: self._write(drafts, metadata, rewrite) for path, rewrite in merged.rewrites.items()}
        for result in fitting if self._verify else ():
            self._check_deletes(result, dead, written)

        groups, merge_up_to = " ".join(result.group.id for result in fitting), self._merge_up_to(metadata)
        self._reports.pop(groups, None)
        self._reports[groups] = CompactionReport(
            table.name,
            groups_committed=len(fitting),
            data_files_compacted=len(inputs),
            data_files_written=len(outputs),
            delete_files_dropped=len(removed),
            manifests_merged=len(mergeable(metadata, live, merge_up_to)),
            bytes_compacted=sum(file.size for file in inputs.values()),
            bytes_written=sum(entry.file.size for entry in outputs.values()),
            rows_dropped=sum(len(dropped) for result in fitting for dropped in result.dropped.values()),
            rows_remapped=sum(map(len, late.values())),
        )
        return NewSnapshot(
            self._snapshot_id,
            self._branch,
            metadata.head(self._branch),
            Operation.REPLACE,
            {ACTION: COMPACT, leftovers.GROUPS: groups},
            added=[*outputs.values(), *written.values()],
            removed=[*inputs.values(), *removed],
            merge_up_to=merge_up_to,
        )

    def _check_repeats(self, head: Head, merged: Merged) -> None:
        """Refuse to add a position delete to a file that is listed twice, if its entries keep different rows."""
        repeats = diverging(self._table, head.live, (), {}, lambda _: {})
        if copies := separate(merged, repeats, lambda entry: entry.file.path).copies:
            convert = command(head.metadata, "convert", *branch_flags(head.metadata, self._branch, self._staging))
            problem = f"The table lists {min(copies.values())} twice, and its position deletes have to be rewritten."
            raise EqdvError(Code.UNSUPPORTED, f"{problem} Run `{convert}` first, or compact with another engine.")

    def _change_of_rows(self, result: Rewritten, head: Head, dead: Positions) -> str | None:
        """Why committing the group would change which rows are live, judged by the contents of the delete files."""
        if conflicts.is_revived(result, dead):
            return "A row that it left out is live again."
        inputs = [head.live.data[file.path] for file in result.group.files]
        outputs = self._output_entries(result, head)
        if not self._pairing.is_unchanged(head.metadata, result, inputs, outputs, head.deletes_of(result), dead):
            convert = command(head.metadata, "convert", *branch_flags(head.metadata, self._branch, self._staging))
            return f"With true statistics, a waiting equality delete would hit other rows. Run `{convert}` first."
        return None

    def _output_entries(self, result: Rewritten, head: Head) -> Sequence[Entry]:
        """The entries are encoded once for all attempts, since a slow attempt loses to a busy writer."""
        first = head.live.data[result.group.inputs[0].file.path]
        if (key := (result.group.id, first.layout)) not in self._entries:
            self._entries[key] = conflicts.output_entries(result, head.live.data)
        return self._entries[key]

    def _obsolete(self, deletes: Sequence[ContentFile], data: dict[str, Entry]) -> list[ContentFile]:
        """Of the inputs' position deletes, those that name no other live file."""
        named = self._table.positions(deletes)
        return [delete for delete, paths in zip(deletes, named, strict=True) if data.keys().isdisjoint(paths)]

    def _write(self, drafts: Drafts, metadata: Metadata, rewrite: Rewrite) -> Entry:
        key = rewrite.data.file, rewrite.absorbed, rewrite.positions.serialize()
        return drafts.once(key, partial(write_deletes, drafts, metadata, rewrite))

    def _check_deletes(self, result: Rewritten, dead: Positions, written: dict[str, Entry]) -> None:
        """Read each output's deletes back, and compare them with an independent mapping of the inputs' deletes."""
        stored = {output.path: BitMap64() for output in result.outputs}
        for path in stored.keys() & written.keys():
            stored[path] = read_positions(self._table.storage, written[path].file).get(path, BitMap64())
        if not self._moves.are_late_deletes(result, dead, stored):
            raise EqdvError(
                Code.VERIFY_FAILED,
                f"Verification failed: the deletes for {' and '.join(stored)} are not those of the files that it "
                "replaces. It was not committed. Report this.",
            )

    def _discard_leftovers(self) -> None:
        with suppress(EqdvError):
            metadata = self._table.load()
            never_committed = leftovers.never_committed(self._rewritten, metadata)
            for result in self._rewritten:
                if result.group.id in never_committed and not self._may_yet_land(result, metadata):
                    discard(self._table.storage, (output.path for output in result.outputs))

    def _may_yet_land(self, result: Rewritten, metadata: Metadata) -> bool:
        """Whether the catalog could still apply a commit request for this group, as no other has superseded it."""
        if (base := self._sent.get(result.group.id)) is None:
            return False
        if metadata.uuid != base.uuid:  # After a rename, another table may have the name, and ours lives on.
            return True
        has_moved = metadata.ref_id(self._branch) != base.ref_id(self._branch)
        return not (has_moved and metadata.last_sequence_number > base.last_sequence_number)
