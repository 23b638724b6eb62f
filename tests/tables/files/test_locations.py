"""New files go where Java's location provider would put them."""

import math
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest

from eqdv.tables.common.errors import EqdvError
from eqdv.tables.files.locations import location_provider, metadata_location, write_folders
from eqdv.tables.spec.metadata import Metadata
from support.compaction import compact, outputs_on_disk, rewrite_all, small_files
from support.jvm import iceberg, java_map
from support.oracle import local_path
from support.product import convert, eqdv

HASHED = {"write.object-storage.enabled": "true"}
FLAT = {"write.object-storage.partitioned-paths": "false"}
OUTSIDE = {"write.data.path": "s3://shared/data//"}


def metadata_of(location, properties):
    return Metadata({"format-version": 2, "location": location, "properties": properties, "schemas": [{}]}, "test")


@pytest.mark.parametrize("location", ["s3://b/wh/db.db/t/", "s3://b/t", "file:/wh/db/t", "/wh/db/t", "hdfs://n:1/db/t"])
def test_a_data_file_gets_the_location_that_java_gives_it(location):
    inside = {"write.data.path": f"{location}/inside"}
    off = {"write.object-storage.enabled": "yes"}
    for properties in (
        {},
        OUTSIDE,
        off,
        HASHED,
        HASHED | FLAT,
        HASHED | inside,
        HASHED | OUTSIDE,
        HASHED | OUTSIDE | FLAT,
    ):
        theirs = iceberg("LocationProviders").locationsFor(location, java_map(properties))
        ours = location_provider(metadata_of(location, properties))
        for name in ("a.parquet", "é.puffin", "00000-1.parquet"):
            assert ours.new_data_location(name) == theirs.newDataLocation(name), properties


def assert_placed_as_by_java(table):
    java = table.java
    for entry in table.data_files():
        name = entry.path.rpartition("/")[2]
        name = name[9:] if java.properties().get("write.object-storage.partitioned-paths") == "false" else name
        assert entry.path == java.locationProvider().newDataLocation(java.spec(), entry.java.partition(), name)


@pytest.mark.parametrize("layout", ["outside", "flat"])
def test_a_compaction_writes_hashed_paths_that_verify(warehouse, layout):
    table = warehouse.create("db.t", {"id": "long", "p": "string"}, ["p"], version=3)
    table.append([(i, "a b") for i in range(2000)])
    table.set_properties(HASHED | (FLAT if layout == "flat" else {"write.data.path": f"{warehouse.root}/shared"}))
    assert rewrite_all(table, target_file_size=3000).data_files_written > 1
    assert_placed_as_by_java(table)
    assert eqdv(warehouse, "verify", "db.t").status == 0


def test_partition_folders_are_spelled_as_by_java(warehouse):
    moment = datetime(2024, 2, 29, 1, 2, 0)
    early = datetime(1969, 12, 31, 23, 59, 59, 120000)
    columns = {
        "boolean": [True, False, None],
        "long": [-1, 0, None],
        "float": [0.1, 1e10, -math.inf],
        "double": [-0.0, 1.5e-7, math.nan],
        "decimal(9,2)": [Decimal("-1.50"), Decimal("0.00"), None],
        "date": [date(1, 1, 1), date(2024, 2, 29), None],
        "time": [time(10, 0), time(1, 2, 3, 120000), time(0, 0, 0, 10)],
        "timestamp": [moment, early, None],
        "timestamptz": [moment.replace(tzinfo=UTC), early.replace(tzinfo=UTC), None],
        "string": ["../a b/*~é", "", "%41"],
        "uuid": [UUID(int=7), UUID(int=2**127), None],
        "binary": [b"\xff\xfe", b"", None],
    }
    schema = {f"c {i}": kind for i, kind in enumerate(columns)} | dict.fromkeys("ymdh", "timestamp")
    transforms = ["year(y)", "month(m)", "day(d)", "hour(h)", "bucket[4](c 1)", "truncate[2](c 9)"]
    table = warehouse.create("db.t", schema, [*list(schema)[: len(columns)], *transforms])
    table.append(list(zip(*columns.values(), *[[moment, early, None]] * 4, strict=True)))
    assert rewrite_all(table).data_files_written == 3
    assert_placed_as_by_java(table)


def test_relative_paths_are_joined_to_the_tables_location(warehouse, monkeypatch, tmp_path):
    (elsewhere := tmp_path / "working").mkdir()
    monkeypatch.chdir(elsewhere)
    table = small_files(warehouse)
    table.set_properties({"write.data.path": "files/", "write.metadata.path": "./meta"})
    before = warehouse.files()
    rewrite_all(table)
    location = local_path(table.java.location())
    assert {path.parent for path in warehouse.files() - before} == {location / "files", location / "meta"}
    assert not list(elsewhere.rglob("*.parquet"))


@pytest.mark.parametrize("key", ["write.data.path", "write.metadata.path"])
@pytest.mark.parametrize("path", ["../other", "s3://b/t/../other", ".", "/data", "file:data", "file://data"])
def test_a_path_of_unclear_meaning_is_refused(key, path):
    with pytest.raises(EqdvError, match=f"{key} is .* Set it to a full location"):
        write_folders(metadata_of("s3://b/t", {key: path}))


def test_the_write_folders_and_metadata_files_need_no_provider():
    metadata = metadata_of("s3://b/t/", OUTSIDE | {"write.location-provider.impl": "com.example.Provider"})
    assert write_folders(metadata) == ["s3://b/t", "s3://shared/data", "s3://b/t/metadata"]
    assert metadata_location(metadata, "m.avro") == "s3://b/t/metadata/m.avro"


@pytest.mark.parametrize("key", ["write.location-provider.impl", "write.py-location-provider.impl"])
def test_a_custom_provider_is_refused_and_never_loaded(warehouse, key, tmp_path, monkeypatch):
    table = small_files(warehouse)
    table.delete(["id"], [1])
    (tmp_path / "planted.py").write_text("raise SystemExit('The provider was imported.')")
    monkeypatch.syspath_prepend(tmp_path)
    table.set_properties({key: "planted.Provider"})
    head = table.snapshot()
    report = compact(table, rewrite_all=True)
    assert key in " ".join(report.notes)
    with pytest.raises(EqdvError, match=key):
        convert(warehouse, table)
    assert (table.snapshot(), outputs_on_disk(table)) == (head, set())
