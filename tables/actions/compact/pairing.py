"""Check that a rewrite does not change what a waiting equality delete hits.

Java's scan skips a delete for a data file if their stated statistics share no key. A rewrite states new ones, so a
delete may meet an output and not the input that a row came from, or the reverse. That is harmless while statistics
are true, since a pair that is skipped then has no key in common. Only the files themselves can show it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from eqdv.tables.actions.compact.conflicts import RowMoves
from eqdv.tables.actions.compact.rewrite import Rewritten
from eqdv.tables.actions.convert.join import join_deletes, may_share_a_value
from eqdv.tables.actions.convert.steps import budget_of
from eqdv.tables.files.positions import Positions
from eqdv.tables.files.projection import Batch
from eqdv.tables.files.reader import scan_columns
from eqdv.tables.files.rewrite.metrics import Measure, measure
from eqdv.tables.spec.columns import Column, key_columns
from eqdv.tables.spec.entries import ContentFile, Entry
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.statistics import Statistics
from eqdv.tables.table import Table


class PairingCheck:
    """The check for one commit. It remembers the deletes that have passed, so that a retry reads only new ones."""

    def __init__(self, table: Table, moves: RowMoves, memory_limit: int | None) -> None:
        self._table, self._moves = table, moves
        self._budget = budget_of(memory_limit=memory_limit)
        self._measures: dict[tuple[str, tuple[Column, ...]], list[Measure]] = {}
        self._cleared: set[tuple[str, ContentFile]] = set()

    def is_unchanged(
        self,
        metadata: Metadata,
        rewritten: Rewritten,
        inputs: Sequence[Entry],
        outputs: Sequence[Entry],
        deletes: Sequence[ContentFile],
        dead: Positions,
    ) -> bool:
        """`deletes` are newer than all the inputs, and in their scope. `dead` are the inputs' dead positions."""
        by_key = defaultdict(list)
        for delete in deletes:
            if (rewritten.group.id, delete) not in self._cleared:
                by_key[delete.equality_ids].append(delete)
        for field_ids, unchecked in by_key.items():
            columns = key_columns(metadata, field_ids)
            suspects = list(self._suspects(metadata, columns, rewritten, inputs, outputs, unchecked))
            if suspects:
                before = join_deletes(self._table, metadata, inputs, suspects, self._budget)
                after = join_deletes(self._table, metadata, outputs, suspects, self._budget)
                hit, already_dead = self._moves.remap(rewritten, before), self._moves.remap(rewritten, dead)
                if any((hit[path] ^ after[path]) - already_dead[path] for path in hit):
                    return False
            self._cleared.update((rewritten.group.id, delete) for delete in unchecked)
        return True

    def _suspects(
        self,
        metadata: Metadata,
        columns: tuple[Column, ...],
        rewritten: Rewritten,
        inputs: Sequence[Entry],
        outputs: Sequence[Entry],
        deletes: Sequence[ContentFile],
    ) -> Iterator[ContentFile]:
        """The deletes that statistics pair with only one of an input and its output, though their keys may overlap."""
        statistics = Statistics(metadata, columns)
        files = {entry.file.path: entry.file for entry in (*inputs, *outputs)}
        stated = {entry.file.path: statistics.of_data(entry) for entry in (*inputs, *outputs)}
        # A sorted output has no spans, and may hold rows of every input.
        sources = {
            output.path: [span.path for span in output.spans] or rewritten.lengths for output in rewritten.outputs
        }
        moves = [(old, new) for new, paths in sources.items() for old in paths]
        for delete in deletes:
            of_delete = statistics.of_delete(delete)
            meets = {path: all(map(may_share_a_value, of_data, of_delete)) for path, of_data in stated.items()}
            skipped = {new if meets[old] else old for old, new in moves if meets[old] != meets[new]}
            if any(
                all(map(_overlap, self._measured(files[p], columns), self._measured(delete, columns))) for p in skipped
            ):
                yield delete

    def _measured(self, file: ContentFile, columns: tuple[Column, ...]) -> list[Measure]:
        if (file.path, columns) not in self._measures:
            totals = [Measure()] * len(columns)

            def add(batch: Batch) -> None:
                totals[:] = map(Measure.merge, totals, map(measure, batch.columns))

            scan_columns(self._table.storage, file, columns, add, memory=self._budget.memory)
            self._measures[file.path, columns] = totals
        return self._measures[file.path, columns]


def _overlap(one: Measure, other: Measure) -> bool:
    if (one.nulls and other.nulls) or (one.nans and other.nans):
        return True
    return None not in (one.lower, other.lower) and one.lower <= other.upper and other.lower <= one.upper
