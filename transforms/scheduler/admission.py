"""Which tasks may run at the same time, and how tables share one memory limit."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from eqdv.tables.common.memory import LARGE_CYCLES_AT_ONCE, MAINTENANCE_AT_ONCE, StreamMemory, task_limit
from eqdv.tables.settings import Settings
from eqdv.transforms.scheduler.discovery import ListTables
from eqdv.transforms.scheduler.executor import Task
from eqdv.transforms.scheduler.maintenance import MaintenanceTask
from eqdv.transforms.scheduler.tasks import Convert, Poll
from eqdv.transforms.scheduler.watchdog import RunningTask

_POLLS_AT_ONCE = _SMALL_CYCLES_AT_ONCE = 8
# The memory for a row that is read or deleted, while it is sorted; and for a file's entry, in all stages together.
_ROW_BYTES, _FILE_BYTES = 128, 4096
# The memory of a table's pipeline, with its threads, before it has read anything.
_PIPELINE_BYTES = 3 << 20
# A task that has stalled this long, or has run this long, mostly waits for I/O. Another may start beside it.
_STALLED_SECONDS, _LONG_SECONDS = 1.0, 10.0


def share_of_memory(settings: Settings, parts: int) -> Settings:
    """The settings for one of so many tasks that run side by side."""
    if parts <= 1:
        return settings
    return replace(settings, memory_limit=task_limit(settings.memory_limit, parts))


def cached_bytes(files: int, *, has_pipeline: bool) -> int:
    """About how much memory the eviction of a stream's table would free, if it has read the entries of these files."""
    return files * _FILE_BYTES + (_PIPELINE_BYTES if has_pipeline else 0)


@dataclass(frozen=True)
class JobSlots:
    """Admission for passes: so many tasks at a time, of any kind."""

    jobs: int

    def admits(self, task: Task[Any], running: Collection[RunningTask]) -> bool:
        return len(running) < self.jobs


class MemoryBudget:
    """Admission for a stream, by the shares that `tables/common/memory.py` decides."""

    PARTS = LARGE_CYCLES_AT_ONCE + MAINTENANCE_AT_ONCE

    def __init__(self, memory_limit: int | None) -> None:
        self._memory = StreamMemory.within(memory_limit)
        self._rows_of_small_cycles = self._memory.small_cycles // _ROW_BYTES

    @property
    def most_cached_bytes(self) -> int:
        """How much all tables together may keep in memory between their cycles, as `cached_bytes` estimates it."""
        return self._memory.idle_tables

    def admits(self, task: Task[Any], running: Collection[RunningTask]) -> bool:
        if isinstance(task, ListTables):
            return True
        if _is_beside_cycles(task):
            busy = [
                other.task.subject.name for other in running if _is_beside_cycles(other.task) and not other.is_stuck
            ]
            # A table's changelog and its maintenance share a Table, so they take turns.
            return task.subject.name not in busy and len(busy) < MAINTENANCE_AT_ONCE
        # A table's polls, cycles and evictions share its caches, so they take turns.
        name = task.subject.name
        if any(other.task.subject.name == name and not _is_beside_cycles(other.task) for other in running):
            return False
        of_its_kind = [other for other in running if type(other.task) is type(task) and not other.is_stuck]
        if isinstance(task, Convert):
            return self._admits_cycle(task.rows, of_its_kind)
        return not isinstance(task, Poll) or _count_busy(of_its_kind) < _POLLS_AT_ONCE

    def _admits_cycle(self, rows: int, cycles: Collection[RunningTask]) -> bool:
        """A small cycle never waits for a large one."""
        largest_small = self._rows_of_small_cycles // 2
        sizes = {cycle: cycle.task.rows for cycle in cycles if isinstance(cycle.task, Convert)}
        small = {cycle: size for cycle, size in sizes.items() if size <= largest_small}
        if rows > largest_small:
            return len(cycles) - len(small) < LARGE_CYCLES_AT_ONCE
        return _count_busy(small) < _SMALL_CYCLES_AT_ONCE and rows + sum(small.values()) <= self._rows_of_small_cycles


def _is_beside_cycles(task: Task[Any]) -> bool:
    return isinstance(task, MaintenanceTask) and task.beside_cycles


def _count_busy(tasks: Collection[RunningTask]) -> int:
    return sum(task.stalled_seconds <= _STALLED_SECONDS and task.running_seconds <= _LONG_SECONDS for task in tasks)
