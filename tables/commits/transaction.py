"""One atomic change to a table: try it on the newest metadata until a swap lands, and never guess an outcome.

An action says what the change is, given the metadata. The transaction writes the manifests, swaps, retries and
cleans up, and knows nothing of why the change is made. Before each swap, it waits for the table's pacer.

    transaction = Transaction(table, snapshot_id)
    landed = transaction.run(lambda metadata: Commit([NewSnapshot(...)], [set_properties(...)]))
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from eqdv.tables.catalogs.base import CommitConflict, CommitRefused, CommitStateUnknown
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.commits.attempts import Attempt, Attempts
from eqdv.tables.commits.drafts import Drafts
from eqdv.tables.commits.restatements import Restatement, write_restated_manifests, write_restatement
from eqdv.tables.commits.snapshots import DraftSnapshot, NewSnapshot, write_manifests, write_snapshot
from eqdv.tables.common.backoff import backoff_seconds
from eqdv.tables.common.commit_count import note_commit
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import format_duration
from eqdv.tables.neighbours import delete_unlogged_versions
from eqdv.tables.pacer import PastCommit
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.spec.updates import add_snapshot, apply_updates, set_ref
from eqdv.tables.table import Table

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.01, 0.25
_MOST_UNKNOWN_OUTCOMES = 3
_LOOKUP_WAITS_SECONDS = (0.1, 0.4, 1.5)
# The waits after a conflict that left the table unchanged. The load may be stale, or the other commit still under way.
_UNCHANGED_WAITS_SECONDS = (0.0, 0.4, 1.5)
# Unity's reply to a commit with several snapshots has these words.
_SEVERAL_SNAPSHOTS_REFUSED = "multiple snapshots in a single update"
# For how long commits then have one snapshot. Without those words the cause is a guess, and may have passed.
_STATED_LIMIT_SECONDS, _GUESSED_LIMIT_SECONDS = 3600.0, 60.0
# If preparing took longer than this, the head has probably moved, and reading it again is cheaper than a swap.
_STALE_SECONDS = 0.1


class Commit(NamedTuple):
    # These snapshots take the table's next sequence numbers, in order. The first must be on a branch.
    snapshots: Sequence[NewSnapshot] = ()
    # Ref moves, properties and the like, from `spec.updates`. They are applied after the snapshots.
    updates: Sequence[Json] = ()
    # This snapshot takes the sequence number after theirs, so `snapshots` must not be empty.
    restatement: Restatement | None = None
    # Snapshots that add no file, and take the last numbers. Only `updates` put them on a ref.
    empty_snapshots: Sequence[Restatement] = ()

    @property
    def restatements(self) -> list[Restatement]:
        return list(filter(None, (self.restatement, *self.empty_snapshots)))


class Landed(NamedTuple):
    # The table as of the commit, or as it was last seen.
    metadata: Metadata
    # False if there was nothing to commit, or if another process had committed the same snapshot.
    is_committed: bool
    lost_swaps: int


class _ReportedConflict(NamedTuple):
    attempt: Attempt
    server_says: str
    snapshots: int


class Transaction:
    """One commit, with its retries. Call `run` once.

    `snapshot_id` is the id of the first snapshot that the commit adds, if any. If the catalog's reply is lost, the
    transaction looks for that id in the table. A commit that `is_urgent` does not wait for the pacer.
    """

    def __init__(self, table: Table, snapshot_id: int | None = None, *, is_urgent: bool = False) -> None:
        # The files written or adopted through `drafts` are deleted at the end, unless the commit needs them.
        self.drafts = Drafts(table.storage)
        self._table = table
        self._clock = table.clock
        self._snapshot_id = snapshot_id
        self._attempts = Attempts(swaps_pointer=isinstance(table.catalog_table, MetastoreTable))
        self._started = self._clock.monotonic()
        self._retries = 0
        self._is_urgent = is_urgent
        # The commit of eqdv's that the last wait was for.
        self._waited_after: PastCommit | None = None
        # The last attempt, if a server called it a conflict, and how many of those in a row changed nothing.
        self._conflict: _ReportedConflict | None = None
        self._conflicts_without_change = 0

    def run(self, prepare: Callable[[Metadata], Commit | None]) -> Landed:
        """`prepare` is called for each attempt. It returns None once there is nothing to commit, and may raise."""
        try:
            metadata = self._attempt_until_settled(prepare)
        except BaseException as error:
            self._finish(error)
            raise
        self._finish(None)
        if self._attempts.landed_by_us:
            note_commit(self._table.name, self._snapshot_id)
        return Landed(metadata, self._attempts.landed_by_us, self._retries)

    def _attempt_until_settled(self, prepare: Callable[[Metadata], Commit | None]) -> Metadata:
        attempts, is_rehearsed = self._attempts, False
        refused: tuple[Attempt, EqdvError] | None = None
        while True:
            metadata, loaded = self._look(), self._clock.monotonic()
            if attempts.has_landed:
                return metadata
            refused = refused or self._refusal_behind_conflict(metadata)
            # Without a snapshot, only the action can tell whether the table has its change.
            if refused and (refused[0].first_snapshot or prepare(metadata) is not None):
                attempts.confirm_refusal(refused[0], metadata)
                raise refused[1]
            if refused or (commit := prepare(metadata)) is None:
                attempts.drop_moot_doubts()
                return metadata
            if len(attempts.doubts) >= _MOST_UNKNOWN_OUTCOMES:
                return metadata
            self._check_deadline(metadata)
            if self._wait_for_turn(metadata):
                continue
            for snapshot in commit.snapshots:
                write_manifests(self.drafts, metadata, self._table.live(metadata, snapshot.parent), snapshot)
            if commit.restatement:
                write_restated_manifests(self.drafts, metadata, commit.restatement)
            # An attempt is skipped at most once in a row, or a faster writer could prevent every attempt.
            is_slow = bool(commit.snapshots) and self._clock.monotonic() - loaded > _STALE_SECONDS
            if is_rehearsed := not is_rehearsed and is_slow and self._has_moved(metadata):
                continue
            attempt, updates = self._write(metadata, commit)
            if refusal := self._swap(attempt, updates):
                refused = attempt, refusal
            elif attempts.has_landed:
                document = apply_updates(metadata, updates, self._clock.now_ms())
                committed = Metadata(document, metadata.location, metadata.full_name)
                snapshot_id = self._snapshot_id if commit.snapshots else None
                past = PastCommit(committed.last_sequence_number, self._clock.time(), snapshot_id)
                self._table.pacer.remember(metadata, past)
                return committed

    def _wait_for_turn(self, metadata: Metadata) -> bool:
        """Returns whether it has waited. It waits once for each earlier commit, whatever the clocks say afterwards."""
        pacer, began = self._table.pacer, self._clock.monotonic()
        last = pacer.last_commit(metadata)
        if self._is_urgent or last == self._waited_after or not pacer.wait_for_turn(metadata):
            return False
        self._waited_after = last
        self._started += self._clock.monotonic() - began  # The wait does not count against the commit's timeout.
        return True

    def _refusal_behind_conflict(self, metadata: Metadata) -> tuple[Attempt, EqdvError] | None:
        """The refusal, once a server keeps reporting conflicts on a table that does not change.

        Unity answers so to a commit with several snapshots. The action then gets a chance to make do with one. Unity's
        words are believed at once, since beside a busy writer the table never stays unchanged for long.
        """
        conflict, self._conflict, pacer = self._conflict, None, self._table.pacer
        if conflict is None:
            return None
        is_stated = _SEVERAL_SNAPSHOTS_REFUSED in conflict.server_says
        if not is_stated and not self._has_conflicted_without_change(conflict, metadata):
            return None
        refusal = EqdvError(
            Code.CATALOG,
            f"The catalog {self._table.catalog_table.catalog.name} refuses the commit, though no other commit came "
            f"first: {conflict.server_says}. Check the catalog's log and limits, and run again.",
        )
        if conflict.snapshots > 1 and pacer.one_snapshot_refusal is None:
            pacer.keep_to_one_snapshot(refusal, _STATED_LIMIT_SECONDS if is_stated else _GUESSED_LIMIT_SECONDS)
            return None
        if conflict.snapshots == 1:  # The number of snapshots was not the cause.
            pacer.keep_to_one_snapshot(refusal, seconds=0.0)
        return conflict.attempt, refusal

    def _has_conflicted_without_change(self, conflict: _ReportedConflict, metadata: Metadata) -> bool:
        """Whether too many conflicts in a row have left the table unchanged. Until then, it waits after each."""
        if conflict.attempt.base.json != metadata.json:
            self._conflicts_without_change = 0
            return False
        self._conflicts_without_change += 1
        if self._conflicts_without_change > len(_UNCHANGED_WAITS_SECONDS):
            return True
        self._clock.sleep(_UNCHANGED_WAITS_SECONDS[self._conflicts_without_change - 1])
        return False

    def _look(self) -> Metadata:
        metadata = _load(self._table) if self._snapshot_id or self._retries else self._table.load()
        if ours := metadata.snapshot(self._snapshot_id):
            self._attempts.snapshot_found(ours)
        else:
            self._attempts.settle(self._table.history(metadata))
        if self._attempts.is_untraceable:
            self.drafts.forget()  # If an attempt landed and was rolled back, expiry may have deleted its files.
        return metadata

    def _has_moved(self, metadata: Metadata) -> bool:
        try:
            return self._table.load().json != metadata.json
        except EqdvError:  # This load only saves a doomed attempt, so its failure does not matter.
            return False

    def _write(self, metadata: Metadata, commit: Commit) -> tuple[Attempt, list[Json]]:
        """Writes the manifest lists, and returns the attempt with its updates."""
        # Any commit by another writer from the load until the swap spoils the attempt, so the lists are written side
        # by side. A snapshot's check must be able to read its list, though.
        is_checked = any(new.check for new in commit.snapshots)
        with nullcontext() if is_checked else self.drafts.writing_together():
            on_branches, beside = self._draft_snapshots(metadata, commit)
        attempt, updates = Attempt(metadata, None, set()), []
        for draft in (*on_branches, *beside):
            # The time is read after the manifest lists are written, because the check of the clock uses one of them.
            draft.json["timestamp-ms"] = max(draft.json["timestamp-ms"], self._table.checked_now_ms(metadata))
            attempt.paths |= draft.paths
        preludes = {new.prelude_id for new in commit.snapshots}
        for new, draft in zip(commit.snapshots, on_branches, strict=True):
            attempt.first_snapshot = attempt.first_snapshot or (Snapshot.of(draft.json), str(new.branch))
            updates.append(add_snapshot(draft.json))
            if new.branch and new.id not in preludes:
                updates.append(set_ref(metadata, new.branch, new.id))
        for restatement, draft in zip(commit.restatements, beside, strict=True):
            if restatement.parent_id is None:
                # Some engines read as of a time by choosing among all snapshots, so this must not be the newest.
                draft.json["timestamp-ms"] = on_branches[-1].json["timestamp-ms"] - 1
            updates.append(add_snapshot(draft.json))
        return attempt, [*updates, *commit.updates]

    def _draft_snapshots(self, metadata: Metadata, commit: Commit) -> tuple[list[DraftSnapshot], list[DraftSnapshot]]:
        """The commit's new snapshots, and then its restatements. Each takes the sequence number after the last."""
        drafted: list[DraftSnapshot] = []
        for new in commit.snapshots:
            live = self._table.live(metadata, new.parent)
            drafted.append(write_snapshot(self.drafts, metadata, live, new, drafted[-1] if drafted else None))
        count = len(drafted)
        for restatement in commit.restatements:
            drafted.append(write_restatement(self.drafts, metadata, restatement, drafted[count - 1], drafted[-1]))
        return drafted[:count], drafted[count:]

    def _swap(self, attempt: Attempt, updates: Sequence[Json]) -> EqdvError | None:
        """Sends one attempt to the catalog. Returns the catalog's refusal if a retry would not help."""
        self._attempts.begin(attempt)
        try:
            self._table.catalog_table.swap(attempt.base, updates)
        except (CommitConflict, CommitRefused, CommitStateUnknown) as failure:
            self._attempts.failed(attempt, failure)
            self.drafts.adopt(failure.files)
            if isinstance(failure, CommitRefused):
                return failure.error
            if isinstance(failure, CommitConflict):
                self._table.pacer.on_conflict()
                if failure.server_says:
                    snapshots = sum(update["action"] == "add-snapshot" for update in updates)
                    self._conflict = _ReportedConflict(attempt, failure.server_says, snapshots)
            # The wait is short, because a longer one only leaves more commits to rebase on.
            wait = backoff_seconds(self._retries, first=_FIRST_WAIT_SECONDS, longest=_LONGEST_WAIT_SECONDS, jitter=1.0)
            self._clock.sleep(wait)
            self._retries += 1
        except EqdvError:
            self._attempts.withdraw(attempt)
            raise
        else:
            self._attempts.succeeded(attempt)
            delete_unlogged_versions(self._table, attempt.base)
        return None

    def _check_deadline(self, metadata: Metadata) -> None:
        timeout = metadata.commit_timeout
        if self._retries and self._clock.monotonic() - self._started > timeout:
            raise EqdvError(
                Code.TIMEOUT,
                f"Other writers won every commit, or the catalog stayed busy, for {format_duration(timeout)}. "
                "Run again, or raise the table property commit.retry.total-timeout-ms.",
            )

    def _finish(self, error: BaseException | None) -> None:
        if doubts := self._attempts.doubts:
            what = f"snapshot {self._snapshot_id}" if self._snapshot_id else "the change"
            raise EqdvError(
                Code.COMMIT_UNKNOWN,
                f"The catalog did not say whether {what} was committed: {doubts[-1]}. The table is sound either way, "
                "and every file was kept. Run again when the catalog answers.",
            ) from error
        self.drafts.discard(self._attempts.paths)


def update_metadata(table: Table, plan: Callable[[Metadata], Sequence[Json]], *, is_urgent: bool = False) -> Metadata:
    """Commit updates that add no snapshot. `plan` returns none once the metadata is as it should be."""
    transaction = Transaction(table, is_urgent=is_urgent)
    return transaction.run(lambda metadata: Commit((), updates) if (updates := plan(metadata)) else None).metadata


def _load(table: Table) -> Metadata:
    """Loads the metadata with retries, so that a brief outage neither wastes a run nor leaves an outcome unknown."""
    for wait in _LOOKUP_WAITS_SECONDS:
        try:
            return table.load()
        except EqdvError as error:
            if not error.retryable:
                raise
            table.clock.sleep(wait)
    return table.load()
