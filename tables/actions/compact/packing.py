"""Choose, among files that may be merged, the groups that are worth rewriting.

A file joins a group only if the others together are at least as large. So each rewrite at least doubles the file
that a row is in, and a row is copied at most log2(target size / its first file's size) times. The rewrite that fills a
file is a row's last, so there the others need only be half as large.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from eqdv.tables.actions.compact.policy import Thresholds
from eqdv.tables.spec.entries import Entry


def target_mark(target_file_size: int) -> str:
    """The part of a new file's name that records the target size it was written for."""
    return f"-for{target_file_size}-"


def file_name(path: str) -> str:
    """A file's name, without the hash that the object store layout may put before it."""
    return re.sub(r"^[01]{8}-(?=[0-9a-f]{8}-)", "", path.rpartition("/")[2])


class Packable(Protocol):
    """A data file, or several that are rewritten all together or not at all."""

    @property
    def live_bytes(self) -> int: ...
    def is_due(self, thresholds: Thresholds) -> bool: ...


P = TypeVar("P", bound=Packable)


class Candidate(NamedTuple):
    """A live data file that compaction may rewrite."""

    entry: Entry
    dead_rows: int

    @property
    def dead_share(self) -> float:
        return self.dead_rows / max(self.entry.file.record_count, self.dead_rows, 1)

    @property
    def live_rows(self) -> int:
        return max(self.entry.file.record_count - self.dead_rows, 0)

    @property
    def live_bytes(self) -> int:
        return round(self.entry.file.size * (1 - self.dead_share)) if self.dead_rows else self.entry.file.size

    def is_small(self, thresholds: Thresholds) -> bool:
        return self.entry.file.size < thresholds.min_file_size

    def is_due(self, thresholds: Thresholds) -> bool:
        """Whether the file is worth rewriting even alone."""
        file = self.entry.file
        is_large = file.size > thresholds.max_file_size and file.record_count > 1
        # Writing it again for the same target would give the same file, for ever.
        is_large = is_large and target_mark(thresholds.target_file_size) not in file.path
        return thresholds.rewrite_all or is_large or self.dead_share >= thresholds.delete_ratio


def pack(files: Sequence[Candidate], thresholds: Thresholds) -> list[list[Candidate]]:
    """Form the groups. Neighbouring files stay together and in order, which keeps the new files' bounds narrow."""
    wanted = [file for file in files if file.is_small(thresholds) or file.is_due(thresholds)]
    tiers = (without_oversized(files, thresholds) for files in bins(wanted, thresholds))
    return [group for group in tiers if is_worth_rewriting(group, thresholds)]


def bins(files: Sequence[P], thresholds: Thresholds) -> Iterator[list[P]]:
    current: list[P] = []
    size = 0
    for file in files:
        is_full = size >= thresholds.min_file_size and size + file.live_bytes > thresholds.target_file_size
        if current and (is_full or size + file.live_bytes > (thresholds.max_bytes or math.inf)):
            yield current
            current, size = [], 0
        current.append(file)
        size += file.live_bytes
    yield current


def without_oversized(files: Sequence[P], thresholds: Thresholds, ratio: int = 1) -> list[P]:
    """Leaves out each file that is over `ratio` times the others together, unless it needs a rewrite anyway.

    Where the files fill a new one, the ratio is two.
    """
    total, oversized = sum(file.live_bytes for file in files), set()
    for place, file in sorted(enumerate(files), key=lambda pair: -pair[1].live_bytes):
        others = (total - file.live_bytes) * (2 if total >= thresholds.min_file_size else ratio)
        if file.live_bytes > others and not file.is_due(thresholds):
            oversized.add(place)
            total -= file.live_bytes
    return [file for place, file in enumerate(files) if place not in oversized]


def is_worth_rewriting(group: Sequence[Packable], thresholds: Thresholds) -> bool:
    is_full = sum(file.live_bytes for file in group) >= thresholds.min_file_size
    is_enough = len(group) > 1 and (len(group) >= thresholds.min_input_files or is_full)
    return is_enough or any(file.is_due(thresholds) for file in group)
