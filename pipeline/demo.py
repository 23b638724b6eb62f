"""The demo's table: a few orders, changed as a change-data writer would change them.

No Python library writes equality deletes, so PyIceberg makes the table and eqdv's snapshot writer adds them.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField, StringType

from eqdv.pipeline.options import table_ref
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction
from eqdv.tables.files.locations import location_provider
from eqdv.tables.spec.entries import GLOBAL_SCOPE, Content, ContentFile, Entry, Status, pack
from eqdv.tables.spec.metadata import MAIN, Metadata
from eqdv.tables.table import Table

Row = tuple[int, str, str]


class Checkpoint(NamedTuple):
    upserts: Sequence[Row]
    deletes: Sequence[int] = ()


CATALOG, TABLE = "eqdv_demo", "shop.orders"
_KEY_ID = 1
_SCHEMA = Schema(
    NestedField(_KEY_ID, "id", LongType(), required=True),
    NestedField(2, "item", StringType()),
    NestedField(3, "status", StringType()),
    identifier_field_ids=[_KEY_ID],
)
COLUMNS = [field.name for field in _SCHEMA.fields]
FIRST_ROWS: list[Row] = [(1, "kettle", "placed"), (2, "lamp", "placed"), (3, "chair", "placed"), (4, "rug", "placed")]
CHECKPOINTS = [
    Checkpoint([(1, "kettle", "paid"), (2, "lamp", "paid")]),
    Checkpoint([(1, "kettle", "shipped"), (5, "clock", "placed")], deletes=[3]),
]
WHILE_RUNNING = Checkpoint([(4, "rug", "paid")])
AFTER_STOPPING = Checkpoint([(2, "lamp", "shipped"), (6, "desk", "placed")], deletes=[5])


@contextmanager
def new_catalog(folder: Path) -> Iterator[Catalog]:
    with SqlCatalog(CATALOG, uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}") as catalog:
        yield catalog


def make_table(catalog: Catalog) -> Table:
    catalog.create_namespace(Catalog.namespace_from(TABLE))
    catalog.create_table(TABLE, _SCHEMA).append(_arrow(FIRST_ROWS))
    table = table_ref(TABLE, catalog, None).open()
    for checkpoint in CHECKPOINTS:
        commit(table, checkpoint)
    return table


def read_with_pyiceberg(catalog: Catalog, ref: str) -> list[Row]:
    scan = catalog.load_table(TABLE).scan().use_ref(ref)
    return sorted(tuple(row.values()) for row in scan.to_arrow().to_pylist())


def _arrow(rows: Sequence[Row]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in rows], _SCHEMA.as_arrow())


def commit(table: Table, checkpoint: Checkpoint) -> None:
    """Commit upserts as a change-data writer does: an equality delete of each key and its new row, in one snapshot."""
    rows = _arrow(checkpoint.upserts)
    keys = pa.table([[*rows["id"].to_pylist(), *checkpoint.deletes]], schema=rows.select(["id"]).schema)
    metadata, snapshot_id = table.load(), new_snapshot_id()
    added = [_write(table, metadata, Content.DATA, rows), _write(table, metadata, Content.EQUALITY_DELETES, keys)]
    Transaction(table, snapshot_id).run(
        lambda now: Commit([NewSnapshot(snapshot_id, MAIN, now.head(MAIN), Operation.OVERWRITE, {}, added)])
    )


def _write(table: Table, metadata: Metadata, content: Content, rows: pa.Table) -> Entry:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink)
    data, path = bytes(sink.getvalue()), location_provider(metadata).new_data_location(f"{uuid.uuid4()}.parquet")
    table.storage.write(path, data)

    # The table is unpartitioned, so any entry shows the spec and layout of all.
    like = next(iter(table.live(metadata, metadata.head(MAIN)).data.values()))
    scope, key_ids = (like.file.scope, ()) if content == Content.DATA else (GLOBAL_SCOPE, (_KEY_ID,))
    record = {
        "content": int(content),
        "file_path": path,
        "file_format": "PARQUET",
        "partition": {},
        "record_count": len(rows),
        "file_size_in_bytes": len(data),
        "equality_ids": list(key_ids) or None,
    }
    file = ContentFile(
        path, content, "parquet", scope, len(rows), len(data), sequence_number=0, snapshot_id=0, equality_ids=key_ids
    )
    return like._replace(file=file, status=Status.ADDED, packed=pack({"data_file": record}))
