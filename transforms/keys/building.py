"""Builds index segments from data files, in steps that each fit in memory and survive a kill of the run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from eqdv.index.build import Builder
from eqdv.index.rows import IndexEntries
from eqdv.index.segment import Folder, SegmentRef, UnusableSegment
from eqdv.tables.common.batching import batches_within
from eqdv.tables.common.errors import EqdvError
from eqdv.tables.common.memory import IndexMemory, working_memory
from eqdv.tables.common.sharing import InUse
from eqdv.tables.files.positions import Positions
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec import values
from eqdv.tables.spec.entries import ContentFile
from eqdv.tables.table import Table
from eqdv.transforms.keys.rows import KeySet, scan_rows
from eqdv.transforms.keys.stored import DataFile

_USUAL_STRING_BYTES = 48
# What a step holds for each data file, however few its rows: its arrays, its dead rows, and its lines in the footers.
BUILD_BYTES_PER_FILE = 4096
# A step uses all of its table's memory budget, so a worker runs one step of a table at a time.
_build_locks = InUse[Table, threading.Lock]()


@dataclass
class Built:
    # By shard: the segments that were written, or else the entries themselves.
    segments: list[list[SegmentRef]]
    unwritten: list[list[IndexEntries]] | None = None
    bytes_read: int = 0
    # The failures that left some data files unindexed.
    errors: list[Exception] = field(default_factory=list)


def build(
    table: Table,
    folders: Sequence[Folder],
    key_set: KeySet,
    files: Sequence[DataFile],
    memory_limit: int | None,
    on_read: Callable[[int], None],
    unwritten_bytes: int = -1,
) -> Built:
    """Indexes the data files. Entries that take no more than `unwritten_bytes` in all are returned and not written."""
    memory, for_reading = IndexMemory.within(memory_limit).build, working_memory(memory_limit)
    built, steps = Built([[] for _ in folders]), list(_steps(files, key_set, memory))
    for step in steps:
        try:
            dead = table.dead_positions({data_file.file.path: data_file.deletes for data_file in step})
            builder = Builder(folders, [data_file.version for data_file in step], list(dead.values()), memory)
            with _build_locks.get(table, threading.Lock), builder:
                built.bytes_read += _read(
                    table.storage, key_set, [data_file.file for data_file in step], dead, builder, on_read, for_reading
                )
                if len(steps) == 1 and builder.added_bytes <= min(unwritten_bytes, memory):
                    built.unwritten = builder.pending
                else:
                    for refs, segment in zip(built.segments, builder.finish(), strict=True):
                        refs.append(segment.ref)
        except EqdvError as error:
            built.errors.append(error)
        except (OSError, UnusableSegment) as error:
            built.errors.append(error)
            break
    return built


def _read(
    storage: Storage,
    key_set: KeySet,
    files: Sequence[ContentFile],
    dead: Positions,
    builder: Builder,
    on_read: Callable[[int], None],
    memory: int,
) -> int:
    ordinals = {file.path: ordinal for ordinal, file in enumerate(files)}

    def read(file: ContentFile) -> int:
        return scan_rows(storage, key_set, file, ordinals[file.path], None, builder.add, dead[file.path], memory)

    bytes_read = 0
    for file, size in zip(files, storage.each_file(read, files, memory), strict=True):
        bytes_read += size
        on_read(max(file.record_count, 0))
    return bytes_read


def _steps(files: Sequence[DataFile], key_set: KeySet, memory: int) -> Iterator[list[DataFile]]:
    """Groups the files into steps by their manifests' row counts. A step that turns out larger spills to disk."""
    widths = [_USUAL_STRING_BYTES if column.kind in values.BYTES else 8 for column in key_set.columns]
    row_bytes = 16 + sum(widths)

    def bytes_held(data_file: DataFile) -> int:
        return BUILD_BYTES_PER_FILE + row_bytes * max(data_file.file.record_count - data_file.version.dead_rows, 0)

    return batches_within(files, bytes_held, memory)
