"""Expiry and orphan removal delete nothing that another table could need, whatever a table's owner writes."""

import json
import queue
import sqlite3
import uuid
from collections import Counter
from contextlib import closing
from unittest import mock

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from eqdv import pipeline
from eqdv.tables.catalogs.sql import SqlTable
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.storage import Storage
from support.clocks import days_later
from support.expiry import assert_tidy, expire, make_old, ref_of, unregister
from support.foreign import edit_metadata
from support.oracle import iceberg, local_path
from support.product import convert, eqdv
from support.staging import new_table

slow = pytest.mark.slow
ROWS = [(1, "a"), (2, "a"), (3, "a")]


@pytest.fixture
def no_search_by_location():
    """As with REST, Glue and Hive catalogs."""
    with mock.patch.object(SqlTable, "pointers_into", return_value={}):
        yield


def home(table):
    return local_path(table.java.location())


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def add_files(table, entries, spell=str):
    append = table.java.newAppend()
    for entry in entries:
        copy = iceberg("DataFiles").builder(table.java.spec()).copy(entry.java)
        append.appendFile(copy.withPath(spell(entry.path)).build())
    append.commit()


def add_and_drop(table, entries, spell=str):
    """The table's next expiry finds the files unused."""
    add_files(table, entries, spell)
    table.java.newDelete().deleteFromRowFilter(iceberg("expressions.Expressions").alwaysTrue()).commit()


def reasons(report):
    return {left.reason: left.files for left in report.left}


def test_imported_files_outside_the_table_stay_and_are_reported(warehouse):
    raw, table = new_table(warehouse, (), name="db.raw"), new_table(warehouse, ())
    for key in range(5):
        raw.append([(key, "raw")])
    add_files(table, raw.data_files())
    before = files_in(home(raw))

    assert convert(warehouse, table, compact=True, expire=True).data_files_compacted == 5
    report = pipeline.convert(ref_of(table, clock=days_later(6)), compact=True, expire=True)

    assert (report.snapshots_expired, report.data_files_deleted, report.files_left) == (1, 0, 5)
    assert any("outside the table's location" in warning for warning in report.warnings)
    assert files_in(home(raw)) == before
    assert raw.rows() == table.rows() == [(key, "raw") for key in range(5)]


@pytest.mark.parametrize("sign", ["a name mapping", pytest.param("none, but it is small", marks=slow)])
def test_files_that_a_neighbour_has_imported_stay_until_it_is_done_with_them(warehouse, sign):
    raw, table = new_table(warehouse, name="db.raw"), new_table(warehouse, ())
    (imported,) = raw.data_files()
    add_files(table, [imported])
    if sign == "a name mapping":
        mapping = [{"field-id": 1, "names": ["id"]}, {"field-id": 2, "names": ["v"]}]
        table.set_properties({"schema.name-mapping.default": json.dumps(mapping)})
        edit_metadata(table, lambda document: document["snapshots"][0]["summary"].update({"total-data-files": "99999"}))
    raw.append([(4, "a")])
    raw.compact()

    run = eqdv(warehouse, "expire", raw.name, "--older-than", "0s")

    assert f"Keeps 1 unused file that is possibly needed by db.t, such as {imported.path}." in run.stdout
    assert "Deleted 1 data file" in run.stdout
    make_old(warehouse.files())
    assert reasons(pipeline.expire(ref_of(raw), orphans=True)) == {"possibly needed by db.t": 1}
    assert table.rows() == ROWS
    unregister(table)
    pipeline.expire(ref_of(raw), orphans=True)
    assert not local_path(imported.path).exists()


@pytest.mark.parametrize(
    ("backup", "tables"),
    [
        ("db.backup", ["db.*"]),
        pytest.param("db.backup", ["db.t"], marks=slow),
        pytest.param("db.T", ["db.t"], marks=slow),
        ("old.backup", ["db.*", "old.*"]),
        pytest.param("old.backup", ["db.t", "old.backup"], marks=slow),
    ],
    ids=str,
)
def test_a_table_that_is_registered_twice_reads_under_both_names(warehouse, backup, tables, no_search_by_location):
    table = new_table(warehouse)
    table.append([(4, "a")])
    twin = warehouse.register(backup, table.metadata_location)
    table.compact()
    before = warehouse.files()

    run = eqdv(warehouse, "expire", *tables, "--older-than", "0s", "--json")

    assert run.status == 0
    report = next(line for line in run.json_lines if line["table"] == "db.t")
    assert [left["reason"] for left in report["left"]] == [f"in the location of {backup}"]
    assert before <= warehouse.files()
    assert table.rows() == twin.rows() == [*ROWS, (4, "a")]


@pytest.mark.parametrize("catalog", ["default", pytest.param("archive", marks=slow)])
def test_a_sql_catalog_finds_a_second_entry_wherever_it_is(warehouse, catalog):
    table = new_table(warehouse)
    table.append([(4, "a")])
    warehouse.register("old.backup", table.metadata_location)
    with closing(sqlite3.connect(warehouse.database)) as database, database:
        database.execute("UPDATE iceberg_tables SET catalog_name = ? WHERE table_name = 'backup'", [catalog])
    table.compact()
    before = warehouse.files()
    assert list(reasons(expire(table))) == [f"in the location of {'archive.' * (catalog == 'archive')}old.backup"]
    assert before <= warehouse.files()


def test_a_second_entry_finds_the_table_that_its_location_is_named_after(warehouse, no_search_by_location):
    table = new_table(warehouse)
    table.append([(4, "a")])
    twin = warehouse.register("sandbox.copy", table.metadata_location)
    twin.compact()
    assert list(reasons(expire(twin))) == ["in the location of db.t"]
    assert table.rows() == [*ROWS, (4, "a")]


@pytest.mark.parametrize("moved", ["renamed", "placed by its owner", "made where a dropped table was"])
@slow
def test_a_table_that_shares_nothing_is_tidied_wherever_it_lies(warehouse, moved):
    table = new_table(warehouse, (), name="db.t" if moved.startswith("made") else "db.before")
    if moved == "renamed":
        names = map(iceberg("catalog.TableIdentifier").parse, ["db.before", "db.t"])
        warehouse.java.renameTable(*names)
        table = warehouse.load("db.t")
    elif moved == "placed by its owner":
        table.java.updateLocation().setLocation(f"{warehouse.root}/team/anywhere").commit()
    else:
        unregister(table)
        table = new_table(warehouse, ())
    table.append(ROWS)
    table.append([(4, "a")])
    table.compact()
    assert expire(table).left == ()
    assert_tidy(table)


@pytest.mark.parametrize("archive", ["db.archive", pytest.param("cold.archive", marks=slow)])
def test_orphan_removal_refuses_a_location_that_another_table_writes_into(warehouse, archive):
    table = new_table(warehouse)
    other = new_table(warehouse, name=archive, properties={"write.data.path": f"{table.java.location()}/archive"})
    make_old(before := warehouse.files())

    run = eqdv(warehouse, "expire", "*.*", "--orphans", "--yes")

    assert run.status == 1
    assert f"shared with another table, the catalog entry {archive}" in run.stderr
    assert (warehouse.files(), other.rows()) == (before, ROWS)


def test_a_shared_data_path_stops_no_expiry_and_exposes_no_file(warehouse):
    shared = {"write.data.path": f"file://{warehouse.root}/shared", "write.object-storage.enabled": True}
    other = warehouse.create("db.other", {"key": "long", "text": "string"}, properties=shared)
    other.append(ROWS)
    table = new_table(warehouse, properties=shared)
    add_and_drop(table, other.data_files())

    report = expire(table)

    assert (report.data_files_deleted, reasons(report)) == (1, {"possibly needed by db.other": 1})
    assert other.rows() == ROWS


@pytest.mark.parametrize("job", ["convert", "stream"])
@slow
def test_a_job_looks_out_for_its_tables_in_other_namespaces(warehouse, job):
    shared = {"write.data.path": f"file://{warehouse.root}/shared"}
    other = warehouse.create("cold.other", {"key": "long", "text": "string"}, properties=shared)
    other.append(ROWS)
    eager = {"eqdv.expire-older-than": "0s", "eqdv.expire-after-snapshots": 1}
    add_and_drop(new_table(warehouse, properties=shared | eager), other.data_files())
    patterns, catalog = ["db.*", "cold.*"], {"catalog": warehouse.name, "catalog_properties": warehouse.properties}

    if job == "convert":
        report = pipeline.Tables(patterns, **catalog).convert(expire=True).reports["db.t"]
    else:
        reports = queue.SimpleQueue()
        with pipeline.stream(patterns, expire=True, poll_interval="0.1s", on_report=reports.put, **catalog):
            while not (report := reports.get(timeout=120)).snapshots_expired:
                assert report.error is None

    assert (report.data_files_deleted, report.files_left) == (1, 1)
    assert any("possibly needed by cold.other" in warning for warning in report.warnings)
    assert other.rows() == ROWS


@pytest.mark.parametrize("failure", ["Connection reset", "Permission denied"])
def test_a_pattern_of_the_run_that_cannot_be_listed(warehouse, failure):
    table, list_tables = new_table(warehouse), SqlCatalog.list_tables
    table.append([(4, "a")])

    def failing(catalog, namespace):
        if namespace == ("cold",):
            raise OSError(failure)
        return list_tables(catalog, namespace)

    with mock.patch.object(SqlCatalog, "list_tables", failing):
        run = eqdv(warehouse, "expire", "db.t", "cold.*", "--older-than", "0s")

    is_outage = failure == "Connection reset"
    assert ("cannot tell which files cold.* needs" if is_outage else "could not check whether cold.*") in run.stderr
    assert len(table.snapshots()) == (2 if is_outage else 1)


def by_its_path(table, victim):
    add_and_drop(table, victim.data_files())


def by_dots(table, victim):
    add_and_drop(table, victim.data_files(), lambda path: f"{home(table)}/../..{path.partition('warehouse')[2]}")


def by_a_linked_folder(table, victim):
    (home(table) / "link").symlink_to(home(victim) / "data")
    add_and_drop(table, victim.data_files(), lambda path: f"{home(table)}/link/{local_path(path).name}")


def by_a_linked_data_folder(table, victim):
    (home(table) / "data").symlink_to(home(victim) / "data")
    add_and_drop(table, victim.data_files(), lambda path: f"{home(table)}/data/{local_path(path).name}")


def by_the_data_path(table, victim):
    table.set_properties({"write.data.path": f"file:{home(victim)}/data"})
    by_its_path(table, victim)


def by_a_data_path_above_it(table, victim):
    table.set_properties({"write.data.path": table.warehouse.root})
    by_its_path(table, victim)


def by_the_metadata_path(table, victim):
    table.set_properties({"write.metadata.path": f"{home(victim)}/metadata"})
    manifest_list = str(victim.java.currentSnapshot().manifestListLocation())
    table.append([(9, "a")])
    table.append([(9, "b")])
    edit_metadata(table, lambda document: document["snapshots"][0].update({"manifest-list": manifest_list}))


def by_the_location(table, victim):
    by_its_path(table, victim)
    table.java.updateLocation().setLocation(victim.java.location()).commit()


def by_a_location_inside_it(table, victim):
    by_its_path(table, victim)
    table.set_properties({"write.metadata.path": f"{home(table)}/metadata"})
    table.java.updateLocation().setLocation(f"{victim.java.location()}/data").commit()


def by_its_uuid_and_data_path(table, victim):
    by_the_data_path(table, victim)
    edit_metadata(table, lambda document: document.update({"table-uuid": victim.metadata()["table-uuid"]}))


def by_statistics(table, victim):
    table.set_properties({"write.data.path": home(victim)})
    first = table.append([])
    table.append([])
    empty = iceberg("relocated.com.google.common.collect.ImmutableList").of()
    statistics = iceberg("GenericStatisticsFile")(first.id, victim.metadata_location, 5, 0, empty)
    table.java.updateStatistics().setStatistics(statistics).commit()


ATTACKS = [by_the_data_path, by_the_location, by_dots]
MORE_ATTACKS = [
    *(by_its_path, by_a_linked_folder, by_a_linked_data_folder, by_a_data_path_above_it, by_the_metadata_path),
    *(by_a_location_inside_it, by_its_uuid_and_data_path, by_statistics),
]


@pytest.mark.parametrize("attack", [*ATTACKS, *(pytest.param(attack, marks=slow) for attack in MORE_ATTACKS)])
@pytest.mark.parametrize("where", [pytest.param("in the namespace", marks=slow), "in another catalog"])
def test_an_owner_cannot_make_eqdv_delete_in_another_tables_location(warehouse, attack, where):
    # The first name starts like the attacker's.
    victim = new_table(warehouse, name="db.t2" if where == "in the namespace" else "finance.report")
    table, folder, current = new_table(warehouse, ()), home(victim), victim.metadata_location
    attack(table, victim)
    if where == "in another catalog":
        unregister(victim)
    make_old(before := files_in(folder))

    report = expire(table)
    eqdv(warehouse, "expire", table.name, "--orphans", "--yes")

    assert report.snapshots_expired
    assert report.files_left
    assert before <= files_in(folder)
    assert warehouse.register("db.again", current).rows() == ROWS


@slow
def test_nor_in_a_delta_lake_table(warehouse):
    lake = warehouse.root / "lake"
    (lake / "_delta_log").mkdir(parents=True)
    (lake / "_delta_log/0.json").write_text("{}")
    table = new_table(warehouse, properties={"write.data.path": lake})
    table.append([(4, "a")])
    table.compact()
    assert reasons(expire(table)) == {f"in the location of the Delta Lake table at {lake}/": 2}


@pytest.mark.parametrize("other", ["nobody", "a victim in the log", "a second entry"])
def test_a_commit_deletes_only_its_own_tables_old_metadata_files(warehouse, other):
    properties = {"write.metadata.delete-after-commit.enabled": True, "write.metadata.previous-versions-max": 1}
    table = new_table(warehouse, properties=properties)
    table.upsert(["id"], [(1, "b")])
    (leaving,) = (entry["metadata-file"] for entry in table.metadata()["metadata-log"])
    if other == "a second entry":
        warehouse.register("db.twin", leaving)
    elif other == "a victim in the log":
        victim = new_table(warehouse, name="finance.report")
        table.set_properties({"write.data.path": home(victim)})
        leaving = victim.metadata_location
        edit_metadata(table, lambda document: document["metadata-log"][0].update({"metadata-file": leaving}))

    convert(warehouse, table)

    assert local_path(leaving).exists() == (other != "nobody")


def test_a_fork_in_another_catalog_keeps_its_first_commit(warehouse):
    table = new_table(warehouse)
    twin = warehouse.register("db.twin", table.metadata_location)
    twin.append([(4, "twin")])
    current = twin.metadata_location
    unregister(twin)
    (orphan,) = table.change().add([(5, "never committed")])
    make_old(warehouse.files())

    report = pipeline.expire(ref_of(table), orphans=True)

    assert [found.path for found in report.orphans] == [orphan.path]
    assert reasons(report) == {f"named by {current}, which another catalog may have as its table": 4}
    assert warehouse.register("db.twin", current).rows() == [*ROWS, (4, "twin")]


@slow
def test_and_so_does_one_that_has_been_idle_for_longer_than_the_table_remembers(warehouse):
    table = new_table(warehouse, properties={"write.metadata.previous-versions-max": 1})
    twin = warehouse.register("db.twin", table.metadata_location)
    twin.append([(4, "twin")])
    twin.append([(5, "twin")])
    current = twin.metadata_location
    unregister(twin)
    for key in range(4):
        table.append([(key, "b")])
    assert expire(table).metadata_files_deleted
    make_old(warehouse.files())

    pipeline.expire(ref_of(table), orphans=True)

    assert warehouse.register("db.twin", current).rows() == [*ROWS, (4, "twin"), (5, "twin")]


def test_a_renamed_mirror_keeps_its_files_even_without_the_refs_that_hold_them(warehouse):
    table = new_table(warehouse)
    table.upsert(["id"], [(1, "b")])
    convert(warehouse, table, mirror="db.clean")
    warehouse.java.renameTable(*map(iceberg("catalog.TableIdentifier").parse, ["db.clean", "db.report"]))
    rows = table.rows()
    for name, ref in table.metadata()["refs"].items():
        if name != "main":
            manage = table.java.manageSnapshots()
            (manage.removeTag if ref["type"] == "tag" else manage.removeBranch)(name).commit()
    table.compact()

    assert "possibly needed by db.report" in reasons(expire(table))
    assert warehouse.load("db.report").rows() == rows


@pytest.mark.parametrize("failure", ["Permission denied", "Connection reset"])
def test_a_namespace_that_cannot_be_listed(warehouse, failure):
    table = new_table(warehouse)
    table.append([(4, "a")])
    with mock.patch.object(SqlCatalog, "list_tables", side_effect=OSError(failure)):
        if failure == "Permission denied":
            (warning,) = expire(table).warnings
            assert "could not check whether the tables in db" in warning
        else:
            with pytest.raises(EqdvError, match="cannot list db") as raised:
                expire(table)
            assert raised.value.code == Code.CATALOG
    assert len(table.snapshots()) == (1 if failure == "Permission denied" else 2)


def test_a_damaged_neighbour_stops_no_expiry(warehouse):
    table, damaged = new_table(warehouse), new_table(warehouse, (), name="db.damaged")
    table.append([(4, "a")])
    local_path(damaged.metadata_location).write_text("{")
    report = expire(table)
    assert report.manifest_lists_deleted == 1
    assert "db.damaged" in report.warnings[0]


def clone(warehouse, table, count):
    """More tables with the same columns and two snapshots each. Java would take minutes."""
    document, rows = table.metadata(), []
    for number in range(count):
        folder = warehouse.root / f"db/clone{number}/metadata"
        folder.mkdir(parents=True)
        copy = json.loads(json.dumps(document)) | {"table-uuid": str(uuid.uuid4()), "location": str(folder.parent)}
        for snapshot in copy["snapshots"]:
            original = local_path(snapshot["manifest-list"])
            (folder / original.name).write_bytes(original.read_bytes())
            snapshot["manifest-list"] = str(folder / original.name)
        (folder / "00001-a.metadata.json").write_text(json.dumps(copy | {"metadata-log": []}))
        rows.append((warehouse.name, "db", f"clone{number}", str(folder / "00001-a.metadata.json"), None, "TABLE"))
    with closing(sqlite3.connect(warehouse.database)) as database, database:
        database.executemany("INSERT INTO iceberg_tables VALUES (?, ?, ?, ?, ?, ?)", rows)


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=slow)])
def test_the_requests_of_a_run_grow_with_its_tables_and_not_with_their_square(warehouse, count):
    table = new_table(warehouse, (), name="template.t")
    table.append([])
    table.append([])
    clone(warehouse, table, count)
    requests = Counter()

    def counting(owner, name):
        method = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *given, **named: requests.update([name]) or method(*given, **named)
        )

    with (
        counting(SqlCatalog, "__init__"),
        counting(SqlCatalog, "list_tables"),
        counting(SqlTable, "read_pointer"),
        counting(Storage, "read"),
        counting(Storage, "list"),
    ):
        run = eqdv(warehouse, "expire", "db.*", "--older-than", "0s", "--json")

    assert [line["manifest_lists_deleted"] for line in run.json_lines] == [1] * count
    assert requests["__init__"] <= 3  # The pattern is expanded twice, and one connection serves all the tables.
    assert requests["list"] <= count  # For the index's folder.
    assert requests["list_tables"] <= 2 * count + 2
    assert requests["read_pointer"] <= 10 * count
    assert requests["read"] <= 10 * count
