"""The backlog: the equality deletes and staged commits that wait for conversion. It is read from metadata alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from eqdv.tables.actions.publish.lag import Lags
from eqdv.tables.common.clock import SYSTEM_CLOCK, Clock
from eqdv.tables.history import BEGINNING, Moment, newest_ancestor
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.spec.metadata import Metadata, Snapshot
from eqdv.tables.staging.progress import is_conversion
from eqdv.tables.staging.promotion import StagedCommit
from eqdv.tables.staging.queue import Queue

# A staged snapshot that adds nothing is recorded as promoted at this age, or at half the branch's retention if that is
# less. If it expired unrecorded, the gap would look like lost data.
_EMPTY_STAGED_SECONDS = 3600


@dataclass(frozen=True)
class Backlog:
    metadata: Metadata
    branch: str
    head: Snapshot | None
    # Those on the target branch, oldest first.
    equality_deletes: list[ContentFile]
    # Position delete files from before an upgrade to version 3.
    leftover_position_files: list[ContentFile]
    oldest_delete: Moment | None = None
    # What waits on the staging branch that this run promotes. If it promotes none, `unattended` has what waits on the
    # staging branches that the table records.
    queue: Queue | None = None
    unattended: Sequence[Queue] = ()
    warnings: tuple[str, ...] = ()
    published: Lags = Lags()  # noqa: RUF009
    clock: Clock = SYSTEM_CLOCK

    @property
    def staged(self) -> list[StagedCommit]:
        return (self.queue and self.queue.commits) or []

    @property
    def staged_after(self) -> int:
        return self.queue.trace.pending.after if self.queue else BEGINNING

    @cached_property
    def all_deletes(self) -> list[ContentFile]:
        return self.equality_deletes + [delete for commit in self.staged for delete in commit.equality_deletes]

    @property
    def delete_rows(self) -> int:
        return sum(delete.record_count for delete in self.all_deletes)

    @property
    def commits(self) -> int:
        return len({delete.snapshot_id for delete in self.equality_deletes}) + len(self.staged)

    @property
    def is_empty(self) -> bool:
        ref = self.metadata.refs.get(self.queue.branches.staging, {}) if self.queue else {}
        kept_ms = ref.get("max-snapshot-age-ms") or math.inf
        due = self.clock.time() - min(_EMPTY_STAGED_SECONDS, kept_ms / 2000)
        staged = any(commit.added or commit.snapshot.timestamp_ms / 1000 < due for commit in self.staged)
        return not (self.equality_deletes or self.leftover_position_files or staged)

    @property
    def oldest_sequence_number(self) -> int | None:
        numbers = [delete.sequence_number for delete in self.equality_deletes[:1]]
        return min(numbers + [c.snapshot.sequence_number for c in self.staged if c.added], default=None)

    def age(self, now: float) -> float:
        """Seconds since the oldest change that this run would convert."""
        deleted = self.oldest_delete.seconds if self.oldest_delete else now
        return max(0.0, now - min(deleted, self.queue.since if self.queue else now))

    def lag(self, now: float) -> float:
        """Seconds since the oldest change that waits, on any staging branch too."""
        return max([self.age(now), *(now - queue.since for queue in self.unattended)])

    @property
    def age_is_lower_bound(self) -> bool:
        return self.oldest_delete is not None and self.oldest_delete.is_latest_possible

    @property
    def last_conversion(self) -> Snapshot | None:
        """The branch's newest conversion, or None if there was none or it has expired."""
        return newest_ancestor(self.metadata, self.head, is_conversion)
