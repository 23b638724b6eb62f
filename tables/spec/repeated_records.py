"""Decodes the records of manifest lists once, although each list repeats nearly all of its parent's, byte for byte.

A record begins with its manifest's path, and so most records begin with the same bytes: the path's length and the
metadata folder. A block is cut before each occurrence of those bytes, and each piece is looked up. The cuts are only a
guess. They are right if every piece decodes to whole records, and otherwise the block is decoded in one piece.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from eqdv.tables.spec import avro, limits
from eqdv.tables.spec.metadata import Json

# Decoded, the known records take about eight times these bytes.
_MOST_BYTES = 2 * limits.MIB
_PATH_END, _LONGEST_PATH = b".avro", 2000


class RepeatedRecords:
    """The records of recent manifest lists. `complete` is called once with each new record, and may change it."""

    def __init__(self, complete: Callable[[Json], None]) -> None:
        self._complete = complete
        # For each schema and prefix, the records that the prefix and a piece decode to.
        self._known: dict[tuple[str, bytes], dict[bytes, Sequence[Json]]] = {}
        self._bytes = 0

    def decode(self, count: int, block: bytes, schema: str) -> Iterable[list[Json]]:
        """Like `avro.decode_batches`. Other callers may get the same records, so nobody may change them."""
        first_path = block[: max(block.find(_PATH_END, 0, _LONGEST_PATH), 0)]
        prefix = first_path[: first_path.rfind(b"/") + 1]
        if prefix and len(block) <= limits.MANIFEST_RECORD_BYTES:
            records = self._decode_pieces(prefix, block.split(prefix)[1:], schema)
            if records is not None and len(records) == count:
                return [records]
        return map(self._completed, avro.decode_batches(count, block, schema))

    def _decode_pieces(self, prefix: bytes, pieces: Sequence[bytes], schema: str) -> list[Json] | None:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {}, 0
        known, new = self._known.get((schema, prefix), {}), {}
        for piece in set(pieces).difference(known):
            if (records := avro.whole_records(prefix + piece, schema)) is None:
                return None
            new[piece] = records
        known |= {piece: self._completed(records) for piece, records in new.items()}
        self._known[schema, prefix] = known
        self._bytes += sum(len(prefix) + len(piece) for piece in new)
        return list(chain.from_iterable(map(known.__getitem__, pieces)))

    def _completed(self, records: list[Json]) -> list[Json]:
        for record in records:
            self._complete(record)
        return records
