"""A table's `write.parquet.*` properties, as options of Arrow's writer.

Where a property would give a file that some engine cannot read, the nearest thing that every engine reads is written.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from eqdv.tables.common.text import parse_boolean, parse_count
from eqdv.tables.files.codecs import data_codec
from eqdv.tables.files.rewrite.schema import ROW_ID, RowSchema, column_arrays, dotted, parquet_columns
from eqdv.tables.spec.limits import MIB
from eqdv.tables.spec.metadata import Metadata

T = TypeVar("T")

_PREFIX = "write.parquet."
_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 16 * MIB
# Parquet stores a decimal of up to this many digits as an integer, and a longer one as bytes of a fixed length.
_INTEGER_DECIMAL_DIGITS = 18


class _BloomFilter(NamedTuple):
    distinct_values: int
    false_positive_rate: float
    is_in_list: bool

    def options(self, row_group_rows: int | None) -> dict[str, float]:
        """Each row group has a filter of its own, which need not have room for more values than the row group."""
        most = row_group_rows if row_group_rows and not self.is_in_list else self.distinct_values
        return {"ndv": max(1, min(self.distinct_values, most)), "fpp": self.false_positive_rate}


class ParquetProperties:
    """The writer's options. All properties are read at once, so that a wrong one fails before any work is done."""

    def __init__(self, metadata: Metadata, schema: RowSchema) -> None:
        def setting(name: str, parse: Callable[[str], T], default: T) -> T:
            return metadata.setting(_PREFIX + name, parse, default)

        def by_column(name: str, parse: Callable[[str], T], default: T) -> dict[str, T]:
            return {path: setting(f"{name}.column.{dotted(fields)}", parse, default) for path, fields in columns}

        columns = parquet_columns(schema.fields)
        self._fields = schema.fields
        self.row_group_bytes = setting("row-group-size-bytes", parse_count, 128 * MIB)
        self.sets_row_group_bytes = f"{_PREFIX}row-group-size-bytes" in metadata.properties
        self._paths = [path for path, _ in columns]
        self._allows_dictionary = by_column("dict-encoding-enabled", parse_boolean, True)
        codec = data_codec(metadata)
        # Arrow's default for gzip is the slowest level.
        level = setting("compression-level", int, 6 if codec == "gzip" else None) if codec in ("zstd", "gzip") else None
        most_bits = 8 * setting("bloom-filter-max-bytes", parse_count, MIB)
        rates, distinct = by_column("bloom-filter-fpp", _parse_rate, 0.01), by_column("bloom-filter-ndv", int, 0)
        # Arrow writes no bloom filter for a boolean. DuckDB does not find unprintable bytes in one, and skips the rows.
        no_filter = {path for path, fields in columns if fields[-1].kind in ("boolean", "binary", "fixed", "variant")}
        has_filter = by_column("bloom-filter-enabled", parse_boolean, False)
        self._bloom_filters = {
            path: _BloomFilter(
                _values_in_filter(distinct[path], rates[path], most_bits),
                rates[path],
                is_in_list=any(field.type in ("list", "map") for field in fields),
            )
            for path, fields in columns
            if has_filter[path] and path not in no_filter
        }
        # Java orders UUIDs as two signed numbers, and Parquet and SQL as bytes, so no bounds are safe for all.
        uuids = {path for path, fields in columns if fields[-1].type == "uuid"}
        has_statistics = by_column("stats-enabled", parse_boolean, True)
        # The paths of the columns whose chunks have statistics in the footer.
        self.with_statistics = [path for path, on in has_statistics.items() if on and path not in uuids]
        self._options = {
            "compression": codec,
            "compression_level": level,
            "data_page_size": setting("page-size-bytes", parse_count, MIB),
            "max_rows_per_page": setting("page-row-limit", parse_count, 20_000),
            # Every engine reads version 1 pages, whatever `write.parquet.page-version` asks for.
            "data_page_version": "1.0",
            "dictionary_pagesize_limit": setting("dict-size-bytes", parse_count, 2 * MIB),
            "write_statistics": self.with_statistics,
            "store_decimal_as_integer": True,
            "store_schema": False,
            "write_page_index": True,
            "write_page_checksum": True,
        }

    def options(self, first_row_group: pa.Table, row_group_rows: int | None) -> dict[str, Any]:
        """The options for one file. `row_group_rows` is the most rows that its row groups have, if that is known."""
        filters = {path: bloom.options(row_group_rows) for path, bloom in self._bloom_filters.items()}
        return self._options | self._encodings(_sample(first_row_group)) | {"bloom_filter_options": filters}

    def _encodings(self, sample: pa.RecordBatch) -> dict[str, Any]:
        """Java gives up a column's dictionary if its first page shows no gain. Arrow has to be told beforehand."""
        with_dictionary, with_deltas = [], []
        for path, (field, array) in zip(self._paths, column_arrays(self._fields, sample.columns), strict=True):
            # Row ids mostly count up, so their deltas take next to no room or time. No other column may have
            # them: Spark's vectorized reader fails on deltas before Iceberg 1.10, but until then it ignores this one.
            if field == ROW_ID and not array.null_count:
                with_deltas.append(path)
            elif self._allows_dictionary[path] and not _has_fixed_length_bytes(array.type) and _repeats(array):
                with_dictionary.append(path)
        return {"use_dictionary": with_dictionary, "column_encoding": dict.fromkeys(with_deltas, "DELTA_BINARY_PACKED")}


def _values_in_filter(distinct: int, rate: float, most_bits: int) -> int:
    """The `distinct` values that the table expects, if it states that, but no more than fill the largest filter."""
    fitting = int(-most_bits * math.log(1 - rate ** (1 / 8)) / 8)
    return min(distinct or fitting, fitting)


def _sample(row_group: pa.Table) -> pa.RecordBatch:
    """About the first page of each column."""
    sample = row_group.slice(0, _SAMPLE_ROWS)
    while sample.get_total_buffer_size() > _SAMPLE_BYTES and sample.nbytes > _SAMPLE_BYTES and len(sample) > 1:
        sample = sample.slice(0, len(sample) // 2)
    batches = sample.to_batches()
    return pa.concat_batches(batches) if len(batches) > 1 else batches[0]


def _has_fixed_length_bytes(arrow_type: pa.DataType) -> bool:
    """Java gives such a column no dictionary, and Spark cannot read one of UUIDs with Iceberg before 1.10."""
    if pa.types.is_decimal(arrow_type):
        return bool(arrow_type.precision > _INTEGER_DECIMAL_DIGITS)
    return bool(pa.types.is_fixed_size_binary(arrow_type))


def _repeats(array: pa.Array) -> bool:
    distinct = array.unique()
    return bool(len(distinct) - distinct.null_count <= 0.75 * (len(array) - array.null_count))


def _parse_rate(text: str) -> float:
    if not 0 < float(text) < 1:
        raise ValueError(f"{text!r} is not between 0 and 1")
    return float(text)
