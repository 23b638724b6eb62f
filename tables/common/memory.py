"""How much memory this process may use, and every share of that.

A task is given a limit of its own: the whole limit, or a part if other tasks run beside it. It plans for half of that.
The other half is for Python, Beam and Arrow, for table metadata, and for the batches that are being decoded.
"""

import ctypes
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import parse_size

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_IF_UNKNOWN_BYTES = 4 << 30
_MIB = 1 << 20
# Python, Beam and Arrow, with a table open and a batch of rows in hand.
_BASE_BYTES = 320 * _MIB
_LEAST_LIMIT_BYTES = 512 * _MIB
# The base has room for this much, so no share is too small for an ordinary file.
_ALWAYS_GRANTED_BYTES = 32 * _MIB
# The number of a parameter of glibc's `mallopt`, and its value.
_M_ARENA_MAX, _ARENAS = -8, 2

_MOST_FOR_DELETED_KEYS, _MOST_FOR_PARALLEL_READS = 2048 * _MIB, 1024 * _MIB

# A stream of many tables runs so many of these at a time, and divides the limit evenly among them.
LARGE_CYCLES_AT_ONCE = MAINTENANCE_AT_ONCE = 2


class StreamMemory(NamedTuple):
    """In bytes. Both come out of the half that the stream's large tasks do not plan for."""

    # All small cycles together.
    small_cycles: int
    # What has been read of the tables that are idle.
    idle_tables: int

    @classmethod
    def within(cls, memory_limit: int | None) -> "StreamMemory":
        eighth = task_limit(memory_limit, 8)
        return cls(small_cycles=eighth, idle_tables=eighth)


class IndexMemory(NamedTuple):
    """In bytes. Half of the limit is for a cycle's deleted keys, which take all of it only while they are joined."""

    # Entries that wait to be sorted into segments. Sorting takes about as much again.
    build: int
    # Entries in one step of a merge, which holds some five copies of them.
    merge: int
    # Segments that stay decoded from one cycle to the next.
    cache: int

    @classmethod
    def within(cls, memory_limit: int | None) -> "IndexMemory":
        limit = memory_limit or available_memory()
        build = min(max((limit - _BASE_BYTES) // 5, 16 * _MIB), 512 * _MIB)
        return cls(build, merge=min(build // 8, 16 * _MIB), cache=max(limit // 2 - _BASE_BYTES, 0))


def task_limit(memory_limit: int | None, tasks: int) -> int:
    """The limit of one of so many tasks that run side by side."""
    return (memory_limit or available_memory()) // tasks


def parallel_reads_memory(memory: int | None) -> int:
    """What a task that plans for `memory` may hold of the files that it reads side by side."""
    return min(_MOST_FOR_PARALLEL_READS, (memory or working_memory(None)) // 2)


def deleted_keys_memory(memory_limit: int | None) -> int:
    """What one step of a conversion may hold of deleted keys. A larger step would only delay the commit."""
    return min(_MOST_FOR_DELETED_KEYS, working_memory(memory_limit))


def working_memory(memory_limit: int | None) -> int:
    """What one cycle or compaction plans for: its deleted keys, or its row groups and whatever sorts them."""
    return (memory_limit or available_memory()) // 2


def check_fits(work: str, needed: int, memory: int) -> None:
    """Refuse work that cannot be divided, and that would take more than `memory`."""
    if needed > max(memory, _ALWAYS_GRANTED_BYTES):
        raise EqdvError(
            Code.MEMORY,
            f"{work} needs {-(-needed // _MIB):,} MiB of memory at once, and its share of the limit is "
            f"{memory // _MIB:,} MiB. Run with {math.ceil(10 * needed / max(memory, 1)) / 10:g} times the "
            "--memory-limit, or rewrite the file with another engine.",
        )


def release_freed_memory() -> None:
    """Have glibc give its free pages back to the system. Other C libraries do that unasked."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def share_allocator_arenas() -> None:
    """Have all threads allocate from two of glibc's arenas, for the rest of the process's life.

    By default there are eight for each core. Each keeps up to 64 MiB of freed memory at its end, where
    `release_freed_memory` does not reach, and a stream's many threads would use them all.
    """
    with suppress(AttributeError, OSError):
        if "MALLOC_ARENA_MAX" not in os.environ and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _ARENAS)


def parse_memory(text: str) -> int:
    if (size := parse_size(text)) < _LEAST_LIMIT_BYTES:
        raise ValueError(f"{text!r} is too little: eqdv needs {_LEAST_LIMIT_BYTES // _MIB}MiB at least")
    return size


def resident_memory() -> int:
    """What this process holds now, or zero if the system does not tell."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


@cache
def available_memory() -> int:
    """The machine's memory, or the container's."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for cgroup in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(cgroup).read_text()))
    return min(limits, default=_IF_UNKNOWN_BYTES)
