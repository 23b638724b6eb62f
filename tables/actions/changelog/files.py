"""Writes a changelog's events to Parquet files, with the writer and the metrics that compaction uses."""

import json
import uuid
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from eqdv.tables.actions.changelog.retention import DAY_SECONDS
from eqdv.tables.actions.changelog.shape import DAY_FIELD
from eqdv.tables.common.text import parse_size
from eqdv.tables.files.deletion import discard
from eqdv.tables.files.locations import location_provider
from eqdv.tables.files.rewrite.schema import RowSchema
from eqdv.tables.files.rewrite.writer import Output, OutputFormat, OutputSizes, OutputWriter, RollingWriter
from eqdv.tables.spec.entries import Content, ContentFile, Entry, Layout, Status, pack
from eqdv.tables.spec.limits import MIB
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.partition_paths import partition_path
from eqdv.tables.table import Table

_DAY_TYPE = ["null", {"type": "int", "logicalType": "date"}]
_PARTITION = [{"name": DAY_FIELD["name"], "type": _DAY_TYPE, "default": None, "field-id": DAY_FIELD["field-id"]}]
_LAYOUT = Layout(json.dumps({"type": "record", "name": "r102", "fields": _PARTITION}, sort_keys=True))


def write_events(table: Table, log: Metadata, events: Iterable[pa.RecordBatch], memory: int) -> list[Entry]:
    """Writes batches of the change feed, which have the log's columns except the last. A failure leaves no file."""
    schema, now_ms = RowSchema.of(log)._replace(has_lineage=False), table.clock.now_ms()
    day, name, arrow = now_ms // 1000 // DAY_SECONDS, uuid.uuid4(), schema.arrow
    locations, folder, written = location_provider(log), partition_path(log, (0, (day,))), list[str]()

    def new_path() -> str:
        written.append(locations.new_data_location(f"{name}-{len(written):05d}.parquet", folder))
        return written[-1]

    sizes = OutputSizes(log.setting("write.target-file-size-bytes", parse_size, 512 * MIB), 0, None)
    files = RollingWriter(table.storage, OutputFormat(log, schema), new_path, None, sizes)
    try:
        with OutputWriter(files, memory) as writer:
            for batch in filter(len, events):
                columns = [*batch.columns, pa.array(np.full(len(batch), now_ms * 1000))]
                typed = [column.view(field.type) for column, field in zip(columns, arrow, strict=True)]
                writer.add(pa.RecordBatch.from_arrays(typed, schema=arrow), None)
            return [_entry(output, day) for output in writer.finish()]
    except BaseException:  # No commit can name these files yet.
        discard(table.storage, written)
        raise


def _entry(output: Output, day: int) -> Entry:
    record = {
        "content": int(Content.DATA),
        "file_path": output.path,
        "file_format": "PARQUET",
        "partition": {DAY_FIELD["name"]: day},
        "record_count": output.rows,
        "file_size_in_bytes": output.size,
        "sort_order_id": output.sort_order_id,
        **output.details,
    }
    file = ContentFile(output.path, Content.DATA, "parquet", (0, (day,)), output.rows, output.size, 0, 0)
    return Entry(file, Status.ADDED, 0, None, _LAYOUT, pack({"data_file": record}))
