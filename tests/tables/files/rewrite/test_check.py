"""Verification stops a new file whose footer or manifest entry would mislead a reader. Each fault is planted."""

import math
import struct
from uuid import UUID

import pytest

from eqdv.tables.files.rewrite import writer
from eqdv.tables.files.rewrite.metrics import MetricsCollector
from eqdv.tables.files.rewrite.properties import ParquetProperties
from eqdv.tables.files.rewrite.schema import RowSchema
from support.compaction import compact, outputs_on_disk
from support.oracle import SqliteWarehouse
from support.product import eqdv

SCHEMA = {
    "_ROW_ID": "long",
    "u": "uuid",
    "f": "double",
    "z": "float",
    "s": "string",
    "l": ["double"],
    "d": "decimal(9,2)",
}
ROWS = [
    (i, UUID(digit * 32), f, -0.0, s, [1.0], -1) for i, digit, f, s in [(1, "1", 0.5, "b"), (2, "a", math.nan, None)]
]


def with_options(**options):
    def plant(monkeypatch):
        right = ParquetProperties.options
        monkeypatch.setattr(ParquetProperties, "options", lambda *arguments: right(*arguments) | options)

    return plant


def with_metric(name, field_id, value):
    def plant(monkeypatch):
        right = MetricsCollector.describe
        wrong = {name: [{"key": field_id, "value": value}]}
        monkeypatch.setattr(MetricsCollector, "describe", lambda *arguments: right(*arguments) | wrong)

    return plant


def with_footer(amend):
    return lambda monkeypatch: monkeypatch.setattr(writer, "amend_footer", amend)


def with_low_maximum(tail, *arguments, amend=writer.amend_footer):
    return amend(tail, *arguments).replace(b"\x01b", b"\x01a")


def with_bloom_filter_for_zero(tail, fields, hazards, amend=writer.amend_footer):
    return amend(tail, fields, [{(index, hazard) for index, hazard in hazards[0] if index != 3}])


def with_plain_names(monkeypatch):
    def of(*arguments, right=RowSchema.of):
        schema = right(*arguments)
        return schema._replace(columns=tuple(field._replace(name_suffix="") for field in schema.columns))

    monkeypatch.setattr(RowSchema, "of", of)


FAULTS = {
    "footer bounds of UUIDs": (with_options(write_statistics=True), "column u has bounds"),
    "a dictionary of UUIDs": (with_options(use_dictionary=["u"]), "column u has a dictionary"),
    "LZ4_RAW": (with_options(compression="lz4", compression_level=None), "has the codec LZ4"),
    "footer bounds without NaN": (with_footer(lambda tail, *_: tail), "column f has bounds"),
    "a low maximum in the footer": (with_footer(with_low_maximum), "column s has bounds"),
    "a bloom filter with -0.0": (with_footer(with_bloom_filter_for_zero), "column z has a bloom filter"),
    "a name twice": (with_plain_names, "two columns named _row_id"),
    "manifest bounds of UUIDs": (with_metric("lower_bounds", 2, b"\x11" * 16), "bounds for the column u"),
    "manifest bounds without NaN": (with_metric("upper_bounds", 3, struct.pack("<d", 0.5)), "bounds for the column f"),
    "an upper bound of -0.0": (with_metric("upper_bounds", 4, struct.pack("<f", -0.0)), "bounds for the column z"),
    "a lower bound of 0.0": (with_metric("lower_bounds", 4, struct.pack("<f", 0.0)), "bounds for the column z"),
    "a high lower bound": (with_metric("lower_bounds", 1, struct.pack("<q", 2)), "bounds for the column _ROW_ID_1"),
    "a low upper bound": (with_metric("upper_bounds", 5, b"a"), "bounds for the column s"),
    "a decimal bound": (with_metric("lower_bounds", 7, b"\x9d"), "bounds for the column d"),
    "a null count": (with_metric("null_value_counts", 5, 0), "null_value_counts for the column s"),
    "a NaN count": (with_metric("nan_value_counts", 3, 0), "nan_value_counts for the column f"),
    "a value count": (with_metric("value_counts", 5, 1), "value_counts for the column s"),
}


def odd_table(warehouse):
    table = warehouse.create(
        "db.t", SCHEMA, version=3, properties={"write.parquet.bloom-filter-enabled.column.z": True}
    )
    table.append(ROWS)
    table.set_properties({"write.parquet.bloom-filter-max-bytes": 256})
    return table


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One table serves all the faults, since none of them is committed."""
    with SqliteWarehouse(tmp_path_factory.mktemp("faults")) as warehouse:
        yield odd_table(warehouse)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_not_committed(shared, monkeypatch, fault):
    plant, expected = FAULTS[fault]
    plant(monkeypatch)
    head = shared.snapshot()
    report = compact(shared, rewrite_all=True, verify=True)
    assert report.error.code == "verify-failed"
    assert expected in report.error.message
    assert (shared.snapshot(), outputs_on_disk(shared)) == (head, set())


@pytest.mark.parametrize("fault", ["footer bounds without NaN", "a low upper bound"])
def test_the_verify_command_finds_a_committed_fault_and_its_remedy_works(warehouse, monkeypatch, fault):
    table, (plant, expected) = odd_table(warehouse), FAULTS[fault]
    with monkeypatch.context() as patch:
        plant(patch)
        assert compact(table, rewrite_all=True, verify=False).outcome == "committed"
    report = eqdv(warehouse, "verify", "db.t", "--json").json
    (difference,) = report["differences"]
    assert (report["outcome"], difference["kind"]) == ("failed", "file-misleading")
    assert expected in difference["problem"]
    assert "eqdv compact --rewrite-all" in report["error"]["message"]
    assert compact(table, rewrite_all=True).outcome == "committed"
    assert eqdv(warehouse, "verify", "db.t", "--json").json["outcome"] == "verified"


def test_nested_uuids_that_are_all_null_are_verified(warehouse):
    table = warehouse.create("db.t", {"id": "long", "l": ["uuid"], "s": {"u": "uuid"}})
    table.append([(1, None, None)])
    assert compact(table, rewrite_all=True, verify=True).outcome == "committed"
