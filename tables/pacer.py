"""The pacer, which every commit to a table asks how long to wait, so that the table's writer gets through.

By default a Java writer makes five attempts at a commit, with waits of 0.1, 0.2, 0.4 and 0.8 seconds between them. Any
other commit spoils the attempt that is under way. So eqdv may make four commits in a row. Before a fifth, it stays
quiet for long enough that the writer's last attempt fits in. A writer that has lost four attempts within some time
needs about as long again, and one whose attempt takes five seconds needs eleven.
"""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from eqdv.tables.common.clock import Clock
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.sharing import InUse
from eqdv.tables.properties import ACTION, MIRROR_OF, PRELUDE
from eqdv.tables.spec.metadata import Metadata, Snapshot

_COMMITS_IN_A_ROW = 4
# A writer cannot lose four attempts in less time than its first three waits.
_SHORTEST_HARMFUL_SECONDS = 0.7
# The writer's last wait is this much longer than its first three together, with its jitter.
_MARGIN_SECONDS = 0.25
_LONGEST_QUIET_SECONDS = 12.0
# A table that nobody else has written to for this long has no writer to protect.
_IDLE_TABLE_SECONDS = 3600.0
# A long wait is cut into parts, so that it shows signs of life and notices a stop.
_PART_SECONDS = 1.0
_REMEMBERED_COMMITS = 64
# The commit budget counts no further back than this.
_HISTORY_LENGTH = 256
# The actions of snapshots that only ever share a commit with another snapshot, as clean snapshots do too.
_COMPANIONS, _CLEAN_SNAPSHOT_KEY = (PRELUDE, "marks", "guard"), "eqdv.source-sequence-number"
# The label of all those snapshots.
_COMPANION = "companion"

_log = logging.getLogger(__name__)


class PastCommit(NamedTuple):
    # The table's last sequence number after the commit.
    sequence_number: int
    # Seconds since the epoch.
    time: float
    snapshot_id: int | None = None
    # The snapshot's `eqdv.action`, if eqdv made it.
    action: str | None = None


class CommitHistory(NamedTuple):
    """The commits that a table's snapshots tell of, on all branches, oldest first.

    Only the last few hundred of each action, and of the other writers, are here.
    """

    by_eqdv: Sequence[PastCommit]
    by_others: Sequence[PastCommit]

    @classmethod
    def of(cls, metadata: Metadata) -> "CommitHistory":
        actions, by_action = metadata.labelled(_action_of), defaultdict(list)
        for header in metadata.snapshots.headers():
            by_action[actions.get(header.id)].append((header.sequence_number, header.timestamp_ms, header.id))
        by_action.pop(_COMPANION, None)
        last = {
            action: [PastCommit(number, ms / 1000, key, action) for number, ms, key in sorted(rows)[-_HISTORY_LENGTH:]]
            for action, rows in by_action.items()
        }
        by_others = last.pop(None, [])
        return cls(sorted(chain.from_iterable(last.values())), by_others)


def _action_of(snapshot: Snapshot) -> str:
    action = str(snapshot.summary.get(ACTION) or "")
    return _COMPANION if action in _COMPANIONS or _CLEAN_SNAPSHOT_KEY in snapshot.summary else action


def quiet_seconds(times: Sequence[float], now: float) -> float:
    """How much longer to stay quiet, after commits at these times with nobody else's between them."""
    in_a_row, later = list[float](), now
    for time in sorted(times, reverse=True):
        if later - time >= _LONGEST_QUIET_SECONDS:
            break
        in_a_row.append(later := time)
    if len(in_a_row) < _COMMITS_IN_A_ROW or (lasted := in_a_row[0] - in_a_row[-1]) < _SHORTEST_HARMFUL_SECONDS:
        return 0.0
    return _rest_of(min(lasted + _MARGIN_SECONDS, _LONGEST_QUIET_SECONDS), since=in_a_row[0], now=now)


def _rest_of(seconds: float, *, since: float, now: float) -> float:
    """What is left of a wait. Another machine's clock may have put its start in the future."""
    return min(max(since + seconds - now, 0.0), seconds)


# This process's last commits, by table UUID. An expiry leaves no snapshot, and some catalogs show only one.
_remembered = InUse[str, deque[PastCommit]]()


class Pacer:
    """Paces the commits to one table. A job that works on the table sets the public attributes."""

    def __init__(self, clock: Clock) -> None:
        # The user's `--min-gap`, in seconds. A stop cuts it short.
        self.min_gap = 0.0
        self.stop = threading.Event()
        # These are called for each second of a wait, and for each attempt that another commit has spoiled.
        self.on_wait: Callable[[], None] = lambda: None
        self.on_conflict: Callable[[], None] = lambda: None
        self._clock = clock
        self._recent = deque[PastCommit]()
        self._history: tuple[tuple[object, ...], CommitHistory] | None = None
        self._refusal: tuple[float, EqdvError] | None = None

    def history(self, metadata: Metadata) -> CommitHistory:
        version = metadata.uuid, metadata.last_sequence_number, len(metadata.snapshots), metadata.location
        if self._history is None or self._history[0] != version:
            self._history = version, CommitHistory.of(metadata)
        return self._history[1]

    def remember(self, metadata: Metadata, commit: PastCommit) -> None:
        """Notes a commit of eqdv's, which the table's snapshots may not show."""
        if commit not in (recent := self._recent_commits(metadata)):
            recent.append(commit)

    def last_commit(self, metadata: Metadata) -> PastCommit | None:
        return max(self._commits(metadata), key=lambda commit: commit.time, default=None)

    def rest_of_gap(self, metadata: Metadata, min_gap: float | None) -> float:
        """Seconds until `min_gap` has passed since eqdv's last commit."""
        if not min_gap or (last := self.last_commit(metadata)) is None:
            return 0.0
        return _rest_of(min_gap, since=last.time, now=self._clock.time())

    def wait_for_turn(self, metadata: Metadata) -> bool:
        """Waits until the next commit may be sent. Returns whether it has waited, which leaves `metadata` stale."""
        for_writer, for_gap = self._seconds_for_writer(metadata), self.rest_of_gap(metadata, self.min_gap)
        if for_writer or for_gap:
            _log.info("Waiting %.1f seconds before the next commit.", max(for_writer, for_gap))
        waited = 0.0
        while (left := max(for_writer, 0.0 if self.stop.is_set() else for_gap) - waited) > 0:
            self._clock.sleep(min(left, _PART_SECONDS))
            waited += _PART_SECONDS
            self.on_wait()
        return waited > 0

    @property
    def one_snapshot_refusal(self) -> EqdvError | None:
        """The catalog's refusal, if it has lately shown that it takes only one snapshot in a commit."""
        return self._refusal[1] if self._refusal and self._clock.monotonic() < self._refusal[0] else None

    def keep_to_one_snapshot(self, refusal: EqdvError, seconds: float) -> None:
        """After these seconds, a commit with several snapshots is tried again."""
        self._refusal = self._clock.monotonic() + seconds, refusal

    def _seconds_for_writer(self, metadata: Metadata) -> float:
        (by_eqdv, by_others), now = self.history(metadata), self._clock.time()
        # If the writer's snapshots have all expired, it has not committed since the oldest one that is left.
        written = [*by_eqdv[:1], *by_others[-1:]][-1:]
        if MIRROR_OF in metadata.properties or not written or now - written[0].time > _IDLE_TABLE_SECONDS:
            return 0.0
        since = by_others[-1].sequence_number if by_others else 0
        return quiet_seconds(
            [commit.time for commit in self._commits(metadata) if commit.sequence_number >= since], now
        )

    def _commits(self, metadata: Metadata) -> list[PastCommit]:
        """eqdv's last commits, from any process."""
        remembered = list(self._recent_commits(metadata))
        known = {commit.snapshot_id for commit in remembered}
        shown = self.history(metadata).by_eqdv[-_REMEMBERED_COMMITS:]
        return remembered + [commit for commit in shown if commit.snapshot_id not in known]

    def _recent_commits(self, metadata: Metadata) -> deque[PastCommit]:
        """The pacers of one table share this record, for as long as one of them holds it."""
        self._recent = _remembered.get(
            metadata.uuid or metadata.table_location, lambda: deque(maxlen=_REMEMBERED_COMMITS)
        )
        return self._recent
