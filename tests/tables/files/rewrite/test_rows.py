"""A rewrite keeps every value of every type, from files of any format and age. Java is the judge."""

import json
import math
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.compaction import compact, compact_and_compare, outputs_on_disk, rewrite_all, small_files
from support.foreign import FORMATS, add_file, beyond_java, evolve_schema, numbered, parquet_bytes
from support.misstated import restate
from support.oracle import iceberg, local_path
from support.product import convert

MOMENT = datetime(2024, 2, 29, 1, 2, 3, 456789)
PRIMITIVES = {
    "boolean": [True, False],
    "int": [-(2**31), 2**31 - 1],
    "long": [-(2**63), 2**63 - 1],
    "float": [-0.0, math.nan],
    "double": [math.inf, 0.0],
    "decimal(9,2)": [Decimal("-9999999.99"), Decimal("1.28")],
    "decimal(18,0)": [Decimal(-128), Decimal(10**18 - 1)],
    "decimal(38,10)": [Decimal("-" + "9" * 28 + "." + "9" * 10), Decimal("0.0000000001")],
    "date": [date(1969, 12, 31), date(9999, 1, 1)],
    "time": [time(0), time(23, 59, 59, 999999)],
    "timestamp": [MOMENT, datetime(1900, 1, 1)],
    "timestamptz": [MOMENT.replace(tzinfo=UTC), datetime(1970, 1, 1, tzinfo=UTC)],
    "timestamp_ns": [1, 1_700_000_000_123_456_789],
    "timestamptz_ns": [1_700_000_000_123_456_789, 0],
    "string": ["", "\N{GRINNING FACE}" * 15 + "\ud7ff" + "tail"],
    "uuid": [UUID(int=7), UUID(int=7)],
    "fixed[3]": [b"\x00\x01\x02", b"\xff\xff\xff"],
    "binary": [b"a" * 20, b"b" + b"\xff" * 20],
}
METRICS = ("valueCounts", "nullValueCounts", "nanValueCounts", "lowerBounds", "upperBounds")


def every_type(warehouse, name="db.t", **options):
    table = warehouse.create(name, {f"c{i}": kind for i, kind in enumerate(PRIMITIVES)}, version=3, **options)
    return table, [*zip(*PRIMITIVES.values(), strict=True), (None,) * len(PRIMITIVES)]


def metrics(entry, ids):
    def plain(value):
        return bytes(iceberg("util.ByteBuffers").toByteArray(value)) if hasattr(value, "remaining") else int(value)

    found = {name: dict(getattr(entry.java, name)() or {}) for name in METRICS}
    own = {name: {int(i): plain(value) for i, value in found[name].items() if i in ids} for name in METRICS}
    return own | {"sizes": {int(i) for i in dict(entry.java.columnSizes() or {}) if i in ids}}


def footer(entry):
    return pq.read_metadata(local_path(entry.path))


@pytest.mark.parametrize("format", FORMATS)
def test_every_primitive_type(warehouse, format):
    table, rows = every_type(warehouse)
    table.append(rows, format=format)
    table.append(rows[:1], format=format)
    rewrite_all(table)
    assert [entry.format for entry in table.data_files()] == ["parquet"]


@pytest.mark.parametrize(
    "properties",
    [
        {},
        {"default": "full"},
        {"default": "counts", "column.c14": "truncate(2)", "column.c1": "none", "column.c2": "nonsense"},
        {"max-inferred-column-defaults": "3", "column.c17": "truncate(1)"},
    ],
)
def test_the_metrics_and_the_parquet_types_are_javas(warehouse, properties):
    table, rows = every_type(warehouse, properties={f"write.metadata.metrics.{k}": v for k, v in properties.items()})
    table.append(rows)
    (theirs,) = table.data_files()
    rewrite_all(table)
    (ours,) = table.data_files()
    ids = range(1, len(PRIMITIVES) + 1)
    expected = metrics(theirs, ids)
    # The float column holds a NaN. Java states bounds for it and for UUIDs, and some readers go wrong by them.
    for name in ("lowerBounds", "upperBounds"):
        expected[name] = {
            i: bound for i, bound in expected[name].items() if [*PRIMITIVES][i - 1] not in ("float", "uuid")
        }
    assert metrics(ours, ids) == expected
    for old, new in zip(footer(theirs).schema, footer(ours).schema, strict=False):
        assert (new.path, new.physical_type, str(new.logical_type)) == (
            old.path,
            old.physical_type,
            str(old.logical_type),
        )


@pytest.mark.parametrize("has_footer_bounds", [True, False])
def test_bounds_span_row_groups_of_short_long_and_missing_text(warehouse, has_footer_bounds):
    """The footer has no bounds for a row group whose least or greatest value is long."""
    properties = {"write.parquet.row-group-size-bytes": 1, "write.parquet.stats-enabled.column.a": has_footer_bounds}
    table = warehouse.create("db.t", {"a": "string", "s": {"b": "binary"}}, version=3)
    rows = [("m", (b"m",)), (None, None), ("z" * 5000, (b"a" * 5000,)), ("c" * 1024, (b"x" * 1024,)), ("n", (None,))]
    table.append(rows, format="avro")
    table.set_properties(properties)
    rewrite_all(table)
    (entry,) = table.data_files()
    assert footer(entry).num_row_groups == len(rows)
    found = metrics(entry, [1, 3])
    assert found["lowerBounds"] == {1: b"c" * 16, 3: b"a" * 16}
    assert found["upperBounds"] == {1: b"z" * 15 + b"{", 3: b"x" * 15 + b"y"}
    assert found["nullValueCounts"] == {1: 1, 3: 2}


def test_the_metrics_are_the_same_without_statistics_in_the_footer(warehouse):
    table, rows = every_type(warehouse)
    table.append(rows)
    rewrite_all(table)
    ids = range(1, len(PRIMITIVES) + 1)
    from_footer = metrics(table.data_files()[0], ids)
    table.set_properties({f"write.parquet.stats-enabled.column.{name}": False for name in table.columns})
    rewrite_all(table)
    assert metrics(table.data_files()[0], ids) == from_footer


def test_only_row_ids_are_delta_encoded(warehouse):
    """Before Iceberg 1.10, Spark's vectorized reader would fail on any other column with that encoding."""
    table = small_files(warehouse, files=2)
    rewrite_all(table)
    row_group = footer(table.data_files()[0]).row_group(0)
    chunks = map(row_group.column, range(row_group.num_columns))
    assert [chunk.path_in_schema for chunk in chunks if "DELTA_BINARY_PACKED" in chunk.encodings] == ["_row_id"]


@pytest.mark.parametrize("format", FORMATS)
def test_nested_types_through_evolution(warehouse, format):
    types = iceberg("types.Types")
    schema = {
        "id": "int not null",
        "a b": {"n": "int not null", "u": "uuid not null", "s": "string not null", "in": {"f": "float"}},
        "l": [{"x": "int", "gone": "string"}],
        "ll": [["long"]],
        "m": types.MapType.ofOptional(
            101, 102, types.StringType.get(), types.ListType.ofRequired(103, types.DateType.get())
        ),
        "k": types.MapType.ofRequired(104, 105, types.IntegerType.get(), types.BinaryType.get()),
    }
    table = warehouse.create("db.t", schema, version=3)
    rows = [
        (0, (0, UUID(int=0), "dead", None), [(0, "x")], [[0]], {"z": None}, {0: b"0"}),
        (
            1,
            (1, UUID(int=1), "s", (1.5,)),
            [(1, "a"), None, (None, "b")],
            [[1, None], None, []],
            {"a": [1], "b": []},
            {1: b""},
        ),
        (2, None, None, None, None, None),
        (3, (3, UUID(int=3), "", None), [], [], {}, {}),
    ]
    table.append(rows, format=format)
    table.delete_positions({table.data_files()[0]: [0]})
    table.promote_column("a b.n", "long")
    table.promote_column("a b.in.f", "double")
    table.promote_column("l.element.x", "long")
    table.rename_column("l.element.x", "y")
    table.drop_column("l.element.gone")
    table.add_column("l.element.gone", "int")
    table.add_column("a b.new", ["string"])
    table.add_column("top", {"t": "long"})
    table.java.updateSchema().moveFirst("k").commit()
    rewrite_all(table)
    assert len(table.rows()) == 3


def test_a_struct_whose_fields_were_all_replaced(warehouse):
    table = warehouse.create("db.t", {"id": "int", "s": {"old": "int"}}, version=3)
    table.append([(1, (1,)), (2, None)])
    table.add_column("s.new", "int")
    table.drop_column("s.old")
    rewrite_all(table)


def test_defaults_unknown_columns_and_dates_that_became_timestamps(warehouse):
    table = warehouse.create("db.t", {"id": "int", "d": "date", "s": {"a": "int"}}, version=3)
    table.append([(1, date(1969, 1, 2), (1,)), (2, None, None)])

    def evolve(fields):
        def added(field_id, name, kind, default=None):
            return {"id": field_id, "name": name, "type": kind, "required": False, "initial-default": default}

        fields[1]["type"] = "timestamp"
        fields[2]["type"]["fields"].append(added(50, "b", "decimal(5, 1)", "-1.5"))
        fields += [added(51, "text", "string", "é"), added(52, "u", "uuid", str(UUID(int=9)))]
        fields.append({"id": 53, "name": "later", "type": "unknown", "required": False})

    evolve_schema(table, evolve)
    assert compact(table, rewrite_all=True).outcome == "committed"
    assert table.rows() == [
        (1, datetime(1969, 1, 2), (1, Decimal("-1.5")), "é", UUID(int=9), None),
        (2, None, None, "é", UUID(int=9), None),
    ]
    assert "later" not in footer(table.data_files()[0]).schema.names


def test_a_struct_whose_default_is_that_of_its_fields_is_rewritten_and_verified(warehouse):
    table = warehouse.create("db.t", {"id": "int"}, version=3)
    table.append([0])
    inner = {"id": 51, "name": "k", "type": "long", "required": False, "initial-default": 7}
    added = {"id": 50, "name": "s", "required": False, "type": {"type": "struct", "fields": [inner]}}
    evolve_schema(table, lambda fields: fields.append(added))
    with beyond_java(table, '"name": "s",', '"name": "s", "initial-default": {},'):
        assert compact(table, rewrite_all=True, verify=True).outcome == "committed"
    assert table.rows() == [(0, (7,))]


def test_imported_files_by_name_mapping_and_partition_value(warehouse):
    table = warehouse.create("db.t", {"id": "long", "p": "string", "s": {"a": "long"}}, partition_by=["p"], version=2)
    add_file(table, parquet_bytes(pa.table({"S": [{"A": 5}, None], "ident": [1, 2]})), "parquet", 2, partition=("x",))
    report = compact(table, rewrite_all=True)
    assert (report.outcome, report.groups_abandoned) == ("nothing-to-do", 1)
    assert "there are no field ids" in report.notes[0]

    struct = {"field-id": 3, "names": ["S"], "fields": [{"field-id": 4, "names": ["A"]}]}
    table.set_properties({"schema.name-mapping.default": json.dumps([{"field-id": 1, "names": ["ident"]}, struct])})
    assert compact(table, rewrite_all=True).outcome == "committed"
    assert table.rows() == [(1, "x", (5,)), (2, "x", None)]
    assert pq.ParquetFile(local_path(table.data_files()[0].path)).read()["p"].to_pylist() == ["x", "x"]


def test_a_dropped_column_stays_while_a_delete_uses_it(warehouse):
    table = small_files(warehouse)
    table.delete(["v"], ["v3"])
    table.drop_column("v")
    table.add_column("v", "string")
    assert compact(table).outcome == "committed"
    convert(warehouse, table, verify=True)
    assert table.rows() == [(i, None) for i in range(20) if i != 3]
    rewrite_all(table)
    assert footer(table.data_files()[0]).schema.names == ["id", "v", "_row_id", "_last_updated_sequence_number"]


@pytest.mark.parametrize("kind", ["geometry", ["geography"]])
def test_a_type_that_arrow_cannot_write_leaves_the_files_alone(warehouse, kind):
    table = small_files(warehouse)
    table.add_column("x", kind)
    report = compact(table, rewrite_all=True)
    assert report.outcome == "nothing-to-do"
    assert "cannot write the geo" in report.notes[0]


def test_a_table_that_writes_orc_is_left_alone(warehouse):
    report = compact(small_files(warehouse, properties={"write.format.default": "orc"}))
    assert report.outcome == "nothing-to-do"
    assert "the table writes orc" in report.notes[0]


def test_files_roll_at_the_target_and_follow_the_parquet_properties(warehouse):
    properties = {
        "write.parquet.compression-codec": "snappy",
        "write.parquet.row-group-size-bytes": "8000",
        "write.parquet.bloom-filter-enabled.column.id": "true",
        "write.parquet.bloom-filter-ndv.column.id": "100",
        "write.parquet.stats-enabled.column.v": "false",
    }
    table = small_files(warehouse, files=1, rows=3000, properties=properties)
    (large,) = table.data_files()
    table.delete_positions({large: range(0, 3000, 7)})
    late = lambda: table.delete_positions({large: range(1, 3000, 11)})  # noqa: E731
    report = compact_and_compare(table, target_file_size=9000, meanwhile=late)
    files = table.data_files()
    assert len(files) == report.data_files_written > 2
    assert len(table.deleted_positions()) == len(files)
    for entry in files:
        groups = [footer(entry).row_group(i) for i in range(footer(entry).num_row_groups)]
        assert entry.size == local_path(entry.path).stat().st_size
        assert list(entry.java.splitOffsets()) == [group.column(0).data_page_offset for group in groups]
        ids, texts = groups[0].column(0), groups[0].column(1)
        assert (ids.compression, bool(ids.bloom_filter_offset), texts.is_stats_set) == ("SNAPPY", True, False)
    assert max(footer(entry).num_row_groups for entry in files) > 1
    # Java splits by the offsets, and prunes by the metrics and the filters.
    wanted = iceberg("expressions.Expressions").equal("id", 2999)
    assert len(list(iceberg("data.IcebergGenerics").read(table.java).where(wanted).build())) == 1


def test_wrong_counts_and_sizes_lose_no_row(warehouse):
    table = small_files(warehouse, files=3, version=2)
    files = table.data_files()
    table.delete_positions({files[0]: [3, 99]})
    restate(table, {files[0].path: {"record_count": 1}, files[1].path: {"record_count": 50}})
    assert rewrite_all(table).rows_dropped == 1
    assert [entry.record_count for entry in table.data_files()] == [11]


def test_a_damaged_input_fails_its_group_and_leaves_no_file(warehouse):
    table = warehouse.create("db.t", {"id": "long not null"}, version=3)
    table.append([(i,) for i in range(500)])
    path = add_file(table, parquet_bytes(numbered(id=[1]))[:-9], "parquet", 1)
    head = table.snapshot()
    report = compact(table, rewrite_all=True, target_file_size=4000)
    assert (report.error.code, path in report.error.message) == ("file-corrupt", True)
    assert (table.snapshot(), outputs_on_disk(table)) == (head, set())


@pytest.mark.parametrize(("ids", "words"), [([1, None], "has a null"), (["a"], "is stored as BYTE_ARRAY STRING")])
def test_an_input_that_does_not_fit_the_schema_is_left_alone_and_leaves_no_file(warehouse, ids, words):
    table = warehouse.create("db.t", {"id": "long not null"}, version=3)
    table.append([(i,) for i in range(500)])
    path = add_file(table, parquet_bytes(numbered(id=ids)), "parquet", len(ids))
    report = compact(table, rewrite_all=True, target_file_size=4000)
    assert (report.error, words in report.unsupported_files[path]) == (None, True)
    assert {local_path(file.path) for file in table.data_files()} == outputs_on_disk(table) | {local_path(path)}
