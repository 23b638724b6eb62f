"""What one shard does in a cycle, for an index that is kept from cycle to cycle. `kept.py` has the planner's part.

A shard's entries lie in segment files. Its Beam state holds only the list of those segments, and a log of the changes
to the table's data files. So a checkpoint is small, and a cycle stores only what has changed. A worker keeps both
decoded in memory for as long as the shard stays on that worker.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from eqdv.index.build import Builder
from eqdv.index.join import Keyed, Pairs
from eqdv.index.pairing import Pairing
from eqdv.index.rows import in_batches, ordinals_of
from eqdv.index.segment import SegmentRef
from eqdv.index.shard import Join, Rules
from eqdv.index.shard_index import ShardIndex
from eqdv.tables.common.memory import IndexMemory
from eqdv.tables.files.positions import Positions, merge, to_bitmap
from eqdv.tables.spec.statistics import Stated
from eqdv.tables.table import Table
from eqdv.transforms.keys.rows import source_file
from eqdv.transforms.keys.stored import DataFile, dead_reader
from eqdv.transforms.protocol.findings import FILES_PER_MESSAGE, Findings
from eqdv.transforms.protocol.messages import Cycle, IndexUpdate, ShardKey, StatedFile, ToWriter
from eqdv.transforms.protocol.state import Bag, read_document, write_document
from eqdv.transforms.strategies.work import ShardWork

# The cycle's number, since a bag keeps no order; the data files that changed; and the paths that were removed.
LogRecord = tuple[int, Sequence[StatedFile], Sequence[str]]


@dataclass
class _Shard:
    """A shard's state, decoded."""

    shard_index: ShardIndex
    files: dict[str, DataFile] = field(default_factory=dict)
    # For each data file, the statistics that its manifest entry states for the key columns.
    stated: dict[str, tuple[Stated, ...]] = field(default_factory=dict)
    digest: int = 0
    # A random id of the stored state that this copy matches. A cycle's number is not enough, since it may run twice.
    token: str = ""
    # How many files the log mentions.
    logged: int = 0

    def change(self, changed: Iterable[StatedFile], removed: Iterable[str]) -> None:
        for data_file, stated in changed:
            self._forget(data_file.file.path)
            self.files[data_file.file.path], self.stated[data_file.file.path] = data_file, stated
            self.digest ^= data_file.digest
        for path in removed:
            self._forget(path)

    def _forget(self, path: str) -> None:
        if path in self.files:
            self.digest ^= self.files.pop(path).digest
            del self.stated[path]


@dataclass
class ShardCache:
    """What a worker process keeps of one shard between elements."""

    shard: _Shard | None = None
    # Waits for the cycle that is running on a thread, and returns its messages.
    collect: "Callable[[IndexState], Iterator[tuple[ShardKey, ToWriter]]] | None" = None


class ShardThreads:
    """The threads of one table's shards. Each table has its own, so that a hang holds up no other table."""

    _pool: ThreadPoolExecutor | None = None

    def pool(self, threads: int) -> ThreadPoolExecutor:
        self._pool = self._pool or ThreadPoolExecutor(threads, "eqdv")
        return self._pool


class IndexState(NamedTuple):
    """One shard's index: its two Beam states, and the worker's decoded copy of them."""

    # A JSON document that lists the segments, and names the cycle that wrote it.
    directory: Bag[bytes]
    log: Bag[LogRecord | None]
    cache: ShardCache

    def clear(self) -> None:
        self.cache.shard = None
        self.directory.clear()
        self.log.clear()


def resolve_kept(
    table: Table, state: IndexState, work: ShardWork, pool: Executor | None
) -> Callable[[IndexState], Findings]:
    """Start a shard's part of a cycle, on the `pool` if there is one, and return the function that finishes it.

    Beam state may be used only on the DoFn's thread, so only this call and that function touch it.
    """
    update = work.update
    if (shard := _restore(table, state, update)) is not None:
        shard.change(update.changed, update.removed)
    # If the state is lost or out of step, the committer resolves every file. Its snapshot's summary says so, and the
    # planner then begins a new generation.
    if shard is None or shard.digest != update.digest:
        state.clear()
        return lambda _: Findings(missed=None)

    begun = pool.submit(_advance, table, shard, work) if pool else None

    def end(state: IndexState) -> Findings:
        findings = begun.result() if begun else _advance(table, shard, work)
        _store(state, shard, work.barrier.sender.cycle, update)
        return findings

    return end


def _advance(table: Table, shard: _Shard, work: ShardWork) -> Findings:
    """Bring the segments up to date with the table, and look up the deleted keys."""
    shard_index, update, deletes = shard.shard_index, work.update, work.deletes or []
    memory = IndexMemory.within(update.settings.memory_limit)
    memory = memory._replace(build=memory.build // work.barrier.threads, merge=memory.merge // work.barrier.threads)
    dead = dead_reader(table, shard.files)
    shard_index.update(data_file.version for data_file, _ in update.changed)
    shard_index.adopt(update.adopted)
    shard_index.follow(update.moves, dead, memory.merge)
    shard_index.remove(update.removed)
    shard_index.revoke(update.unread)
    shard_index.open(work.segments)
    _write_sent(table, shard, work, memory)
    shard_index.maintain(dead, memory.merge)
    # The cache is divided among all that send to the writers, except the planner.
    cache_bytes = memory.cache // (work.barrier.sender.senders - 1) if update.settings.is_resident else 0
    positions = _deleted_positions(shard, deletes, update, cache_bytes, memory)
    shard_index.clean_up(update.settings.grace)
    faults, shard_index.faults = shard_index.faults, []
    return Findings(
        positions,
        missed=None if work.deletes is None else sorted(shard_index.missing),
        index_bytes=sum(segment.ref.size for segment in shard_index.segments),
        warning=next(iter(faults), None),
    )


def _write_sent(table: Table, shard: _Shard, work: ShardWork, memory: IndexMemory) -> None:
    """Write the entries that came as commands to a new segment."""
    dead = dead_reader(table, shard.files)(work.paths)
    if not dead:
        return
    ordinals = {path: ordinal for ordinal, path in enumerate(dead)}
    versions = [shard.files[path].version for path in dead]
    with (
        shard.shard_index.surviving(),
        Builder([shard.shard_index.folder], versions, list(dead.values()), memory.build) as builder,
    ):
        for rows, files in work.adds:
            builder.add(rows.renumbered(np.array([ordinals[f.path] for f in files]).take(ordinals_of(rows.addresses))))
        shard.shard_index.insert(builder.finish())


def _deleted_positions(
    shard: _Shard, deletes: Sequence[Keyed], update: IndexUpdate, cache_bytes: int, memory: IndexMemory
) -> Positions:
    """Joins the deletes with the entries that have a deleted key's fingerprint, as many at a time as a merge takes."""
    wanted = np.sort(np.concatenate([np.empty(0, np.uint64), *(batch.rows.fingerprints for batch in deletes)]))
    wanted = np.delete(wanted, np.flatnonzero(wanted[1:] == wanted[:-1]))
    hits = shard.shard_index.probe(wanted, cache_bytes, memory.cache) if len(wanted) else ()
    positions: Positions = {}
    _, is_global = update.index.key_set_id
    join = None
    for some in in_batches(hits, lambda part: part.rows.nbytes, memory.merge):
        entries = [Keyed(rows, [source_file(shard.files[path].file) for path in paths]) for rows, paths in some]
        files = [file for batch in entries for file in batch.files]
        pairing = Pairing.of([shard.stated[file.path] for file in files], list(update.deletes.values()))
        rules = Rules(files, is_global, Pairs(pairing, dict(zip(update.deletes, count()))))
        join = join or Join(deletes, is_global)
        merge(positions, {path: to_bitmap(rows) for path, rows in join.resolve(entries, rules).items()})
    return positions


def _restore(table: Table, state: IndexState, update: IndexUpdate) -> _Shard | None:
    """The shard as the previous cycle left it, or None if the state is from any other cycle.

    The decoded copy leaves the cache until `_store`, so that a failure cannot leave a half-updated one there.
    """
    shard, state.cache.shard = state.cache.shard, None
    folder = update.index.folder(table.storage, update.shard)
    if update.previous is None:
        return _Shard(ShardIndex(folder))
    stored = read_document(state.directory)
    # A cycle's snapshot id is random, so it identifies the cycle.
    if stored is None or stored["cycle"] != update.previous.snapshot_id:
        return None
    if shard is not None and shard.token == stored["token"]:
        return shard
    shard = _Shard(ShardIndex(folder, retired=stored["retired"]), logged=stored["logged"])
    for _, changed, removed in sorted(filter(None, state.log.read()), key=lambda record: record[0]):
        shard.change(changed, removed)
    if shard.digest != stored["digest"]:
        return None
    shard.shard_index.update(data_file.version for data_file in shard.files.values())
    shard.shard_index.adopt(list(map(SegmentRef._make, stored["segments"])))
    shard.shard_index.revoke(stored["missing"])
    return shard


def _store(state: IndexState, shard: _Shard, cycle: Cycle, update: IndexUpdate) -> None:
    """Append the changes to the log, or rewrite the log once it is three times as long as the list of files."""
    changed, removed = update.changed, update.removed
    if update.previous is None:
        state.log.clear()
    elif shard.logged + len(changed) + len(removed) > 3 * len(shard.files):
        state.log.clear()
        changed = [(data_file, shard.stated[path]) for path, data_file in shard.files.items()]
        removed, shard.logged = [], 0
    for start in range(0, max(len(changed), len(removed)), FILES_PER_MESSAGE):
        part = slice(start, start + FILES_PER_MESSAGE)
        state.log.add((cycle.number, changed[part], removed[part]))
    shard.logged += len(changed) + len(removed)
    shard.token = secrets.token_hex(8)
    directory = {
        "cycle": cycle.snapshot_id,
        "token": shard.token,
        "digest": shard.digest,
        "logged": shard.logged,
        "segments": [segment.ref for segment in shard.shard_index.segments],
        "missing": sorted(shard.shard_index.missing),
        "retired": shard.shard_index.retired,
    }
    write_document(state.directory, directory)
    state.cache.shard = shard if update.settings.is_resident else None
