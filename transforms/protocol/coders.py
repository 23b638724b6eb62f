"""Beam coders for every PCollection between the stages, and for their state. Importing this module registers them."""

import json
from decimal import Decimal
from typing import Any

import numpy as np
import zstandard
from apache_beam import coders
from numpy.typing import NDArray
from pyroaring import BitMap64

from eqdv.index.join import SourceFile
from eqdv.index.merge import Move
from eqdv.index.pairing import Pairing, Side
from eqdv.index.rows import IndexEntries
from eqdv.index.segment import FileVersion, SegmentRef
from eqdv.index.store import Identity
from eqdv.tables.actions.compact.plan import Group
from eqdv.tables.actions.compact.rewrite import Abandoned, Premises, Rewritten
from eqdv.tables.actions.convert.ahead import WriteOrder, Written
from eqdv.tables.actions.convert.plan import CommitOptions, Conversion
from eqdv.tables.actions.deletes.descriptor import Descriptor
from eqdv.tables.common.errors import Code
from eqdv.tables.files.passes import Budget
from eqdv.tables.files.rewrite.copy import Arrangement
from eqdv.tables.files.rewrite.maps import Span
from eqdv.tables.files.rewrite.reader import Input
from eqdv.tables.files.rewrite.writer import Output
from eqdv.tables.settings import Settings
from eqdv.tables.spec.columns import Column, Step
from eqdv.tables.spec.entries import Content, ContentFile, Entry, Layout, Status, pack
from eqdv.tables.spec.metadata import Snapshot
from eqdv.tables.spec.sort_orders import SortField, SortOrder
from eqdv.tables.spec.statistics import Stated
from eqdv.tables.staging.obstacles import Branches
from eqdv.tables.staging.promotion import Promotion
from eqdv.transforms.keys.pruning import Targets
from eqdv.transforms.keys.rows import KeySet
from eqdv.transforms.keys.stored import DataFile, StoredIndex
from eqdv.transforms.protocol import inbox, messages
from eqdv.transforms.protocol.encoding import Encoding, TypeCodec, collection, enumeration, record, scalar
from eqdv.transforms.protocol.findings import Findings
from eqdv.transforms.protocol.state import VERSION_BYTE, SpilledMessage, SpillRelease
from eqdv.transforms.report import Report

_PLAIN, _COMPRESSED = b"p", b"z"
_WORTH_COMPRESSING_BYTES = 1024


class ReportCoder(coders.Coder):
    """Encodes a report as its JSON, whose fields are stable from version to version."""

    def encode(self, value: Report) -> bytes:
        return json.dumps(value.to_json()).encode()

    def decode(self, encoded: bytes) -> Report:
        return Report.from_json(json.loads(encoded))


def _split_array(array: NDArray[Any]) -> tuple[bytes, str]:
    """Only for one-dimensional arrays of numbers."""
    return array.tobytes(), array.dtype.str


def _split_entry(entry: Entry) -> tuple[Any, ...]:
    """An entry's last field is marshalled, which only the same version of Python can read. So it is unpacked."""
    return *entry[:-1], entry.encoded_record()


def _build_entry(*fields: Any) -> Entry:
    return Entry._make([*fields[:-1], pack(fields[-1])])


# Checkpoints hold these tags. Never give a tag to another type, and never fill a gap: those tags were once in use.
_ENCODING = Encoding(
    {
        # Python and its libraries. MessagePack's own integers end at 64 bits.
        0: collection(tuple),
        1: collection(set),
        2: collection(frozenset),
        3: TypeCodec(range, lambda numbers: (numbers.start, numbers.stop, numbers.step), range),
        4: scalar(int, str, int),
        5: scalar(Decimal, str, Decimal),
        6: TypeCodec(np.ndarray, _split_array, np.frombuffer),
        7: scalar(BitMap64, BitMap64.serialize, BitMap64.deserialize),
        # Tables
        16: enumeration(Content),
        17: enumeration(Status),
        18: record(ContentFile),
        19: record(Layout),
        20: TypeCodec(Entry, _split_entry, _build_entry),
        21: record(Snapshot),
        22: record(Step),
        23: record(Column),
        25: record(Budget),
        26: record(Branches),
        27: record(Promotion),
        28: record(Conversion),
        29: record(CommitOptions),
        30: record(Descriptor),
        31: record(WriteOrder),
        32: record(Written),
        # Compaction
        36: record(Input),
        37: record(Group),
        38: record(Span),
        39: record(Output),
        40: record(Premises),
        41: record(Rewritten),
        42: record(Abandoned),
        43: scalar(Code, str, Code),
        44: record(Arrangement),
        45: record(SortOrder),
        46: record(SortField),
        # The index and its keys
        48: scalar(IndexEntries, IndexEntries.to_bytes, IndexEntries.from_bytes),
        49: record(SourceFile),
        51: record(Side),
        52: record(Pairing),
        54: record(KeySet),
        56: record(Targets),
        58: record(Stated),
        59: record(Identity),
        60: record(StoredIndex),
        61: record(SegmentRef),
        62: record(FileVersion),
        63: record(DataFile),
        64: record(Move),
        65: record(messages.IndexSettings),
        66: record(messages.IndexBuild),
        67: record(messages.IndexUpdate),
        # Messages
        80: record(messages.Generation),
        81: record(messages.Cycle),
        82: enumeration(messages.CommandType),
        83: record(messages.IndexCommand),
        84: record(messages.ReadTask),
        85: record(messages.ReadSummary),
        86: record(messages.Barrier),
        87: record(messages.CommitTask),
        91: record(messages.Message),
        92: record(messages.ToCommitter),
        93: record(messages.ToShard),
        94: scalar(Report, ReportCoder().encode, ReportCoder().decode),
        95: record(inbox.Arrivals),
        96: record(inbox.InboxState),
        97: record(messages.Sender),
        98: record(messages.DeleteTask),
        99: record(messages.JoinTask),
        100: record(messages.WriteTask),
        101: record(messages.ToWriter),
        102: record(Findings),
        103: record(messages.SpillPolicy),
        104: record(SpilledMessage),
        105: record(SpillRelease),
        106: record(messages.CycleLost),
        107: record(messages.Collect),
        108: record(messages.Trigger),
        109: record(messages.DropState),
        110: scalar(Settings, vars, lambda fields: Settings(**fields)),
    }
)


class StateCoder(coders.Coder):
    """Encodes any value whose types have tags. A value that another version wrote is decoded as None."""

    def encode(self, value: Any) -> bytes:
        data = _ENCODING.encode(value)
        # Lists of paths compress well. A message needs no compression here: where checkpoints may hold it,
        # SpillingBag has compressed it already, and stores it as bytes.
        if len(data) < _WORTH_COMPRESSING_BYTES or isinstance(value, bytes | messages.Message):
            return VERSION_BYTE + _PLAIN + data
        return VERSION_BYTE + _COMPRESSED + zstandard.compress(data, level=1)

    def decode(self, encoded: bytes) -> Any:
        if encoded[:1] != VERSION_BYTE:
            return None
        data = memoryview(encoded)[2:]
        return _ENCODING.decode(zstandard.decompress(data) if encoded[1:2] == _COMPRESSED else data)


class EnvelopeCoder(coders.Coder):
    """Encodes an envelope, a class whose only field is `content`. One that another version wrote arrives empty."""

    def __init__(self, envelope: type) -> None:
        self._envelope = envelope

    @classmethod
    def from_type_hint(cls, typehint: type, registry: object) -> "EnvelopeCoder":
        return cls(typehint)

    def to_type_hint(self) -> type:
        return self._envelope

    def encode(self, value: Any) -> bytes:
        return VERSION_BYTE + _ENCODING.encode(value.content)

    def decode(self, encoded: bytes) -> Any:
        return self._envelope(_ENCODING.decode(memoryview(encoded)[1:]) if encoded[:1] == VERSION_BYTE else None)

    def estimate_size(self, value: Any) -> int:
        """Beam samples the sizes of elements for its metrics, and by default encodes whole batches to learn them."""
        match value.content:
            case (_, messages.ToShard() as inner):
                return self.estimate_size(inner)
            case messages.Message(body=messages.IndexCommand(rows=IndexEntries() as rows)):
                return rows.nbytes
        return 1024


for _envelope in (
    messages.ToPlanner,
    messages.ToReader,
    messages.ToShard,
    messages.ToWriter,
    messages.ToCommitter,
    messages.Broadcast,
):
    coders.registry.register_coder(_envelope, EnvelopeCoder)
coders.registry.register_coder(Report, ReportCoder)
