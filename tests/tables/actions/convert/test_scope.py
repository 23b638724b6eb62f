"""Which rows a delete reaches: key sets, partitions, transforms and specs; and which files need no reading."""

import math
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from eqdv.tables.spec.avro import Container, encode_container
from eqdv.tables.spec.manifests import decode_blocks, decode_manifest
from eqdv.tables.spec.metadata import Metadata
from support.foreign import (
    FORMATS,
    add_file,
    converts_to,
    data_file_fields,
    edit_avro,
    edit_metadata,
    manifest_list,
    manifests,
    numbered,
    parquet_bytes,
    read_avro,
)
from support.jvm import iceberg
from support.keys import KEYS
from support.oracle import local_path
from support.oracle.changes import load_positions
from support.product import convert, convert_and_compare


def test_several_key_sets_and_global_deletes_in_one_table(warehouse):
    t = warehouse.create("db.t", {"id": "int", "a": "long", "b": "string", "p": "string"}, ["p"], version=3)
    t.append([(i, i % 4, "xyz"[i % 3], ["east", None][i // 12]) for i in range(24)])
    everywhere = t.unpartitioned_spec_id()
    change = t.change()
    change.delete(["a"], [0], spec_id=everywhere)
    change.delete(["a"], [1], partition=(None,))
    change.delete(["b", "p"], [("x", "east")])
    change.delete(["a", "b"], [(2, "y")], spec_id=everywhere)
    change.commit()
    converts_to(warehouse, t, [1, 2, 5, 7, 11, 14, 15, 18, 19, 23])


TRANSFORMS = {
    "bucket[3](n)": ("n", "long", range(6)),
    "truncate[10](m)": ("m", "int", [-11, -1, 0, 9]),
    "truncate[2](s)": ("s", "string", ["", "\u00e9\u00e9a", "\u00e9\u00e9b", "zz"]),
    "truncate[1](b)": ("b", "binary", [b"", b"\x7f", b"\x80a"]),
    "truncate[100](x)": ("x", "decimal(9,2)", [Decimal("-1.29"), Decimal("0.00"), Decimal("1.28")]),
    "year(y)": ("y", "date", [date(1969, 1, 1), date(2024, 1, 1)]),
    "month(o)": ("o", "timestamp_ns", [-1, 0, 10**18]),
    "day(d)": ("d", "timestamp", [datetime(1969, 12, 31, 23), datetime(2024, 1, 1)]),
    "hour(h)": ("h", "timestamptz", [-1, 0, 3_600_000_000]),
    "void(v)": ("v", "int", [1, 2]),
}


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_every_transform_scopes_its_deletes(warehouse, version):
    chosen = {t: c for t, c in TRANSFORMS.items() if version == 3 or c[1] != "timestamp_ns"}
    t = warehouse.create("db.t", {"id": "int"} | {c[0]: c[1] for c in chosen.values()}, chosen, version=version)
    usual = {name: next(iter(values)) for name, _, values in chosen.values()}
    rows = [usual | {name: value} for name, _, values in chosen.values() for value in [*values, None]]
    t.append([row | {"id": i} for row in rows for i in (0, 1)])
    t.delete(["id"], [row | {"id": 0} for row in random.Random(1).sample(rows, 12)])
    assert 0 < convert_and_compare(warehouse, t, verify=True).rows_deleted < len(rows)


def test_a_spec_of_void_fields_alone_is_global(warehouse):
    t = warehouse.create("db.t", {"id": "int", "p": "string"}, ["p"], version=1)
    t.append([(0, "x"), (1, "y")])
    t.partition_by([])
    t.upgrade(2)
    assert [str(field.transform()) for field in t.java.spec().fields()] == ["void"]
    t.delete(["id"], [0])
    converts_to(warehouse, t, [1])


def test_equal_values_in_different_specs_are_different_partitions(warehouse):
    t = warehouse.create("db.t", {"id": "int", "p": "int", "q": "int"}, ["p"], version=3)
    t.append([(0, 1, 1)])
    t.partition_by(["q"])
    t.append([(0, 1, 1), (1, 1, 1)])
    t.delete(["id"], [0], partition=(1,))
    converts_to(warehouse, t, [0, 1])


def test_a_partition_stays_the_same_when_its_column_is_promoted(warehouse):
    t = warehouse.create("db.t", {"id": "int", "n": "int", "f": "float", "d": "decimal(4,1)"}, "nfd", version=3)
    partition = (-1, 0.5, Decimal("-1.5"))
    t.append([(0, *partition), (1, *partition)])
    for name, type_ in (("n", "long"), ("f", "double"), ("d", "decimal(30,1)")):
        t.promote_column(name, type_)
    t.append([(0, *partition), (2, *partition)])
    t.delete(["id"], [0], partition=partition)
    converts_to(warehouse, t, [1, 2])


def test_a_partition_column_that_was_dropped_still_scopes_its_deletes(warehouse):
    t = warehouse.create("db.t", {"id": "int", "p": "string"}, ["p"], version=3)
    t.append([(0, "x"), (1, "x"), (0, "y")])
    t.delete(["id"], [0], partition=("x",))
    t.partition_by([])
    t.drop_column("p")
    converts_to(warehouse, t, [0, 1], java_agrees=False)


def test_an_unknown_transform_scopes_its_deletes_and_is_kept(warehouse):
    t = warehouse.create("db.t", {"id": "int", "p": "string"}, ["truncate[1](p)"], version=3)
    t.append([(0, "xa"), (1, "xb"), (0, "y")])
    t.delete(["id"], [0], partition=("x",))
    edit_metadata(t, lambda document: document["partition-specs"][0]["fields"][0].update(transform="zorder[7]"))
    specs = t.metadata()["partition-specs"]
    converts_to(warehouse, t, [0, 1])
    assert t.metadata()["partition-specs"] == specs


def selecting(name, type_, value):
    """The Java predicate for one value of an identity partition."""
    expressions = iceberg("expressions.Expressions")
    if value is None:
        return expressions.isNull(name)
    if type_ in ("float", "double") and math.isnan(value):
        return expressions.isNaN(name)
    if type_.endswith("_ns"):
        return expressions.predicate(iceberg("expressions.Expression").Operation.EQ, name, expressions.nanos(value))
    return expressions.equal(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("type_", KEYS)
def test_filtered_java_scans_see_our_deletes_in_partitions_of_every_type(warehouse, type_):
    filtered_scans_see_our_deletes(warehouse, type_)


@pytest.mark.parametrize("type_", ["double", "fixed[3]"])
def test_filtered_java_scans_see_our_deletes(warehouse, type_):
    filtered_scans_see_our_deletes(warehouse, type_)


def filtered_scans_see_our_deletes(warehouse, type_):
    """Java skips a delete manifest by its partition summary, so a wrong bound would bring rows back."""
    t = warehouse.create("db.t", {"id": "int", "k": type_}, ["k"], version=3)
    t.append([(0, value) for value in [*KEYS[type_], None]], format="avro")
    t.delete(["id"], [0], spec_id=t.unpartitioned_spec_id())
    convert(warehouse, t)
    loaded = t.java
    for file in t.data_files():
        scan = loaded.newScan().filter(selecting("k", type_, file.java.partition().get(0)))
        (task,) = [task for task in scan.planFiles() if task.file().location() == file.path]
        assert load_positions(loaded, task.deletes(), file.path) == [0], file.partition


def test_a_fixed_partition_value_is_read_as_java_writes_it_and_as_avro_defines_it(warehouse):
    t = warehouse.create("db.t", {"id": "int", "k": "fixed[2]"}, ["k"], version=3)
    # The first byte of one is what Java puts before a value of this length.
    keys = [b"\4a", b"bc"]
    t.append([(0, key) for key in keys])
    (listed,) = [manifest for manifest in read_avro(manifest_list(t)) if manifest["content"] == 0]
    metadata = Metadata(t.metadata(), "")
    by_java = local_path(listed["manifest_path"]).read_bytes()
    entries = [entry for block in decode_blocks(by_java, listed, metadata, {}) for entry in block.entries]
    by_avro = encode_container(Container(by_java, "").schema, [entry.record() for entry in entries], {})
    assert [entry.file.scope for entry in entries] == [(0, (key,)) for key in keys]
    assert [entry.file for entry in decode_manifest(by_avro, listed, metadata)] == [entry.file for entry in entries]


@pytest.mark.parametrize("format", FORMATS)
def test_files_outside_the_keys_bounds_are_not_read(warehouse, format):
    t = warehouse.create("db.t", {"id": "int", "k": "long"}, version=3)
    change = t.change()
    for i, keys in enumerate([(0, 9), (10, 19), (20, None), (30, 39), (None, None)]):
        change.add([(2 * i + j, key) for j, key in enumerate(keys)], format=format)
    change.commit()
    t.delete(["k"], [9, 30, None])
    # Avro files have no bounds.
    assert converts_to(warehouse, t, [0, 2, 3, 4, 7]).data_files_skipped == (format != "avro")


@pytest.mark.parametrize("metrics", [pytest.param("none", marks=pytest.mark.slow), "counts", "truncate(2)"])
def test_truncated_and_missing_bounds_prune_no_match(warehouse, metrics):
    properties = {"write.metadata.metrics.default": metrics}
    t = warehouse.create("db.t", {"id": "int", "s": "string", "b": "binary"}, version=3, properties=properties)
    top = "\U0010ffff"
    keys = [("abc", b"abc"), ("a" + top * 2, b"a\xff\xff"), (top * 3, b"\xff" * 3), ("\ud7ff" * 3, b"\x7f" * 3)]
    change = t.change()
    for text, data in keys:
        change.add([(0, text, None), (1, text + "z", None)])
        change.add([(0, None, data), (1, None, data + b"z")], format="orc")
    change.commit()
    t.delete(["s"], [text for text, _ in keys])
    t.delete(["b"], [data for _, data in keys])
    converts_to(warehouse, t, [1] * 8)


def test_an_upper_bound_that_was_cut_and_not_raised_hides_the_delete_as_it_does_from_java(warehouse):
    t = warehouse.create("db.t", {"id": "int", "k": "string"}, version=3)
    t.append([(0, "abc"), (1, "abd")])
    t.delete(["k"], ["abd"])

    def cut(entry):
        entry["data_file"]["upper_bounds"] = [{"key": 2, "value": b"ab"}]

    edit_avro(manifests(t, 0)[0], cut)
    assert convert_and_compare(warehouse, t).rows_deleted == 0


def test_a_manifest_without_statistics_fields_prunes_nothing(warehouse):
    t = warehouse.create("db.t", {"id": "int"}, version=3)
    t.append([0, 1])
    t.delete(["id"], [1])

    def required_only(schema):
        data_file_fields(schema)[:] = [f for f in data_file_fields(schema) if "default" not in f]

    edit_avro(manifests(t, 0)[0], schema=required_only)
    converts_to(warehouse, t, [0])


@pytest.mark.parametrize("type_", ["long", "string", "timestamp"])
def test_row_groups_outside_the_keys_are_not_fetched(warehouse, type_):
    numbers = sorted(random.Random(2).sample(range(10**14, 10**15), 40_000))
    keys = [*(map(str, numbers) if type_ == "string" else numbers), None]
    arrow = {"long": pa.int64(), "string": pa.string(), "timestamp": pa.timestamp("us")}[type_]
    data = parquet_bytes(numbered(k=pa.array(keys, arrow)), row_group_size=1000, compression="none")
    t = warehouse.create("db.t", {"k": type_}, version=3)
    add_file(t, data, "parquet", len(keys))
    t.delete(["k"], [keys[20_999], keys[21_000], None])
    assert convert(warehouse, t, verify=True).bytes_read < len(data) / 3
    assert list(t.deleted_positions().values()) == [[20_999, 21_000, 40_000]]
