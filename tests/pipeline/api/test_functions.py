"""The public functions, called as a program would call them."""

import dataclasses
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unittest import mock

import pytest

from eqdv import pipeline as api
from eqdv.pipeline import EqdvError
from eqdv.pipeline.cli.main import build_parser
from eqdv.tables.catalogs.sql import SqlTable
from support.engines.process import wait_until
from support.fleet import ROWS, with_backlog
from support.oracle import SqliteWarehouse, local_path
from support.product import eqdv
from support.staging import new_table, stage

# What each function needs beside its table.
NEEDED = {"peek": {"where": "id=1"}, "pause_for": {"duration": "1m"}, "staging_skip": {"through": 1}}
FUNCTIONS = [name for name in api.__all__ if name.islower() and name != "stream"]


@pytest.mark.slow
def test_every_export_exists_and_hides_no_module():
    assert sorted(name for names in api._HOMES.values() for name in names) == sorted(api.__all__)
    assert [name for name in api.__all__ if getattr(api, name).__name__ != name or name not in dir(api)] == []
    assert {module.name for module in pkgutil.iter_modules(api.__path__)} & set(api.__all__) == set()


def test_every_command_has_a_function_and_every_flag_an_argument():
    def commands(parser, prefix=""):
        for action in parser._actions:
            for name, own in action.choices.items() if isinstance(action.choices, dict) else ():
                yield from list(commands(own, f"{name}_")) or [(prefix + name, own)]

    others = {"index": ["build_index", "drop_index"], "pause": ["pause_for"]}
    of_the_terminal = {"help", "json", "verbose", "every", "long", "all", "build", "drop", "yes", "output"}
    missing = []
    for name, parser in commands(build_parser()):
        if name != "demo":
            functions = [getattr(api, own) for own in (name, *others.get(name, ()))]
            functions += [api.Tables, *([api.Tables.convert] if name == "convert" else [])]
            known = {argument for function in functions for argument in inspect.signature(function).parameters}
            known |= set(api.options.Options.__annotations__) if "options" in known else set()
            flags = {action.dest for action in parser._actions if action.option_strings} - of_the_terminal
            missing += [(name, flag) for flag in flags - known if not flag.startswith("metrics_")]
    assert missing == [("convert", "stuck_after")], "which serves the health check of --every"


def test_a_pyiceberg_table_goes_through_its_whole_life_and_nothing_is_printed(tmp_path, capfd):
    with SqliteWarehouse(tmp_path / "own", name="unconfigured") as warehouse:
        java = new_table(warehouse, name="db.t[1]*", version=2)
        new_table(warehouse, name="db.t1")
        java.upsert(["id"], [(1, "b")])
        table, folder, rows = java.pyiceberg(), tmp_path / "index", java.rows()
        capfd.readouterr()

        reports = [
            late := api.status(table, max_lag=0),
            api.check(table),
            api.config(table, {"index_location": folder}),
            built := api.build_index(table, key="id", shards=1),
            api.index(table),
            api.upgrade(table),
            converted := api.convert(table),
            verified := api.verify(table),
            peeked := api.peek(table, {"id": 1}),
            paused := api.pause_for(table, timedelta(hours=1)),
            held := api.compact(table, rewrite_all=True),
            api.resume(table),
            api.compact(table, rewrite_all=True),
            api.drop_index(table),
            api.staging_init(table, keep="1ms"),
            api.staging_skip(table, through=stage(java, (9, "unwanted")).id),
            api.staging_trim(table),
            expired := api.expire(table, older_than=0, orphans=True),
            api.history(table),
        ]

        assert capfd.readouterr() == ("", "")
        assert [report.outcome for report in reports] == [
            *("lagging", "ok", "committed", "built", "shown", "committed", "committed", "verified", "found"),
            *(
                "paused",
                "paused",
                "resumed",
                "committed",
                "dropped",
                "created",
                "committed",
                "committed",
                "committed",
                "shown",
            ),
        ]
        for report in reports:
            assert dataclasses.is_dataclass(report)
            assert type(report).__name__ in api.__all__
            assert json.loads(json.dumps(report.to_json()))["table"] == report.table == "db.t[1]*"
        assert (late.equality_delete_rows, late.key_sets[0].columns, late.files.rows) == (1, ("id",), 4)
        assert (built.data_files_read, built.indexes[0].key) == (2, ("id",))
        assert (verified.snapshot_id, verified.live_rows_after) == (converted.snapshot_id, 3)
        assert [(version.values["v"], version.live) for version in peeked.versions] == [("a", False), ("b", True)]
        assert timedelta(minutes=50) < paused.paused_until - datetime.now(UTC) < timedelta(minutes=61)
        assert type(held).from_json(held.to_json()).paused_until == held.paused_until == paused.paused_until
        assert (expired.snapshots_kept, expired.orphans) == (len(java.snapshots()), ())
        assert (java.rows(), java.equality_deletes(), java.metadata()["format-version"]) == (rows, [], 3)


@pytest.mark.slow
def test_a_program_needs_no_main_guard_prints_nothing_and_keeps_its_logging(warehouse, tmp_path):
    tables = [with_backlog(warehouse, name) for name in ("db.a", "db.b")]
    broken = with_backlog(warehouse, "db.broken")
    local_path(broken.equality_deletes()[0].path).unlink()
    (script := tmp_path / "job.py").write_text(
        "import logging, sys\n"
        "import eqdv.pipeline\n"
        "assert not {'pyarrow', 'pyiceberg'} & set(sys.modules)\n"
        "open(sys.argv[1], 'a').write('ran')\n"
        "from eqdv.pipeline import Tables, convert, status\n"
        "assert status('db.a').equality_delete_files and 'apache_beam' not in sys.modules\n"
        "assert list(Tables(['db.a', 'db.broken']).run(convert).failures) == ['db.broken']\n"
        "results = Tables('db.*').convert(table_timeout='5m')\n"
        "assert results.reports['db.b'].commits == 1 and results.failures['db.broken'].code == 'file-missing'\n"
        "assert not logging.root.handlers\n"
    )
    run = subprocess.run([sys.executable, script, tmp_path / "log"], capture_output=True, text=True, timeout=180)
    assert (run.returncode, run.stdout, run.stderr, (tmp_path / "log").read_text()) == (0, "", "", "ran"), run.stderr
    assert [(table.rows(), table.equality_deletes()) for table in tables] == [(ROWS, [])] * 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_argument_is_a_usage_error_and_changes_nothing(warehouse, name):
    table, function = new_table(warehouse), getattr(api, name)
    parameters = inspect.signature(function).parameters
    first, *others = [own for own in parameters if own != "options"]
    others += api.options.Options.__annotations__ if "options" in parameters else ()
    good, before = {first: "db.t", **NEEDED.get(name, {})}, table.metadata_location
    calls = [{}, good | {first: None}, good | {first: "t"}, good | {"catalogue": "default"}]
    calls += [good | {own: bad} for own in (first, *others) for bad in (object(), [object()], {1: 2}, {b"x"}, -1.5)]

    for arguments in calls:
        with pytest.raises(EqdvError) as raised:
            function(**arguments)
        assert raised.value.code == "usage", (arguments, raised.value)
    assert table.metadata_location == before


def test_mistakes_say_what_was_meant(warehouse):
    new_table(warehouse)
    with pytest.raises(TypeError, match="Did you mean max_lag"):
        api.status("db.t", maxlag="1m")
    with pytest.raises(EqdvError, match=r"is a pattern.*Tables"):
        api.status("db.*")
    with pytest.raises(EqdvError, match="orphans=True"):
        api.expire("db.t", orphans_older_than="2d")


def test_an_error_carries_what_was_found(warehouse):
    with_backlog(warehouse, "db.t", {"eqdv.after-age": "5 mintues"})
    with pytest.raises(EqdvError, match="after-age") as raised:
        api.status("db.t")
    assert (raised.value.report.outcome, raised.value.report.equality_delete_files) == ("failed", 1)


def test_peek_takes_python_s_values(warehouse):
    key = {
        "s": ("string", "NULL"),
        "q": ("string", "'it''s'"),
        "none": ("string", None),
        "flag": ("boolean", True),
        "day": ("date", date(2024, 3, 1)),
        "at": ("timestamptz", datetime(2024, 3, 1, 13, 0, 0, 5, UTC)),
        "price": ("decimal(9,2)", Decimal("12.50")),
        "ratio": ("double", 1e-7),
        "uuid": ("uuid", uuid.UUID(int=7)),
        "raw": ("binary", b"\x1f\x8b"),
    }
    table = warehouse.create("db.t", {name: type_ for name, (type_, _) in key.items()})
    table.append([tuple(value for _, value in key.values())])
    found = api.peek("db.t", {name: value for name, (_, value) in key.items()})
    assert found.version_count == api.peek("db.t", found.versions[0].values).version_count == 1
    assert api.peek("db.t", {"s": None}).outcome == api.peek("db.t", {"none": "NULL"}).outcome == "not-found"
    assert found.to_json()["versions"] == eqdv(warehouse, "peek", "db.t", "flag=true", "--json").json["versions"]


def test_expire_asks_before_it_deletes_an_orphan(warehouse):
    table = new_table(warehouse)
    (orphan := local_path(table.data_files()[0].path).with_name("old.parquet")).write_text("x")
    os.utime(orphan, (0, 0))
    with pytest.raises(EqdvError, match="not confirmed") as raised:
        api.expire("db.t", orphans=True, confirm=lambda name, orphans: False)
    assert ([own.bytes for own in raised.value.report.orphans], orphan.exists()) == ([1], True)
    assert (api.expire("db.t", orphans=True).orphans_deleted, orphan.exists()) == (1, False)


def leases(table):
    return [value for key, value in table.metadata()["properties"].items() if key.startswith("eqdv.paused-until")]


def test_a_block_pauses_its_tables_renews_them_and_lets_go_when_it_raises(warehouse):
    tables = [with_backlog(warehouse, "db.a"), with_backlog(warehouse, "db.b", {"eqdv.enabled": "false"})]

    def work():
        with api.pause("db.*", lease=1) as names:
            assert names == ["db.a", "db.b"]
            first = leases(tables[1])
            wait_until(lambda: leases(tables[1]) > first)
            with api.pause("db.a"):
                assert (len(leases(tables[0])), api.convert("db.a").outcome) == (2, "paused")
            assert len(leases(tables[0])) == 1
            raise KeyError("the caller's own")

    with pytest.raises(KeyError):
        work()
    assert list(map(leases, tables)) == [[], []]


def test_a_block_is_not_entered_unless_every_table_is_paused(warehouse):
    tables, move = [new_table(warehouse, name=name) for name in ("db.a", "db.b")], SqlTable.move_pointer

    def refuse_b(own, *arguments):
        if own.identifier[-1] == "b":
            raise EqdvError("access-denied", "No.")
        return move(own, *arguments)

    refusing = mock.patch.object(SqlTable, "move_pointer", refuse_b)
    with refusing, pytest.raises(EqdvError, match=r"db\.b could not be paused"), api.pause("db.*"):
        pytest.fail("It was entered.")
    assert list(map(leases, tables)) == [[], []]


def test_a_run_over_many_tables_sorts_them_and_a_failure_stops_no_other(warehouse):
    good, out = with_backlog(warehouse, "db.z"), with_backlog(warehouse, "db.out", {"eqdv.enabled": "false"})
    with_backlog(warehouse, "db.bad", {"eqdv.after-age": "soon"})
    new_table(warehouse, name="db.clean")
    tables = api.Tables(["db.*", "web.*"])

    results = tables.run(api.convert, verify=True)

    outcomes = {name: report.outcome for name, report in results.reports.items()}
    assert outcomes == {"db.clean": "nothing-to-do", "db.z": "committed"}
    assert list(results.skipped) == ["db.out"]
    with pytest.raises(EqdvError, match=r"2 failed: db\.bad \(configuration\); web\.\* \(table-not-found\)") as raised:
        results.raise_failures()
    assert raised.value.report is results
    assert (good.rows(), good.equality_deletes(), len(out.equality_deletes())) == (ROWS, [], 1)
    verified = api.Tables("db.*").run(api.verify)
    verified.raise_failures()
    assert (list(verified.reports), list(verified.skipped)) == (["db.z"], ["db.bad", "db.clean", "db.out"])
    assert "db.out" in tables.run(api.config, {"enabled": True}).reports
    assert list(api.Tables([good.pyiceberg(), "db.out"]).run(api.status).reports) == ["db.z", "db.out"]


@pytest.mark.parametrize(
    "call",
    [
        lambda tables: tables.run(api.status, max_lag="soon"),
        lambda tables: tables.run(api.status, maxlag=1),
        lambda tables: tables.run(api.convert, dryrun=True),
        lambda tables: tables.run(api.convert, mirror="db.m"),
        lambda tables: tables.run(api.config, {"Mirror": "db.m"}),
        lambda tables: tables.run(api.status, catalog="other"),
        lambda tables: tables.run(api.peek),
        lambda tables: tables.run(api.pause),
        lambda tables: tables.run("status"),
        lambda tables: tables.run(lambda table: table.name()),
        lambda tables: tables.convert(jobs=0),
        lambda tables: tables.convert(table_timeout=0),
        lambda tables: tables.convert(through_snapshot=1),
        lambda _: api.Tables("db.*", catalog_properties={"hook": lambda: 0}).convert(),
        lambda _: api.Tables(7),
        lambda _: api.Tables("orders"),
    ],
)
def test_a_wrong_call_for_many_tables_raises_at_once(warehouse, call):
    warehouse.create("db.t", {"id": "long"})
    with pytest.raises(EqdvError) as raised:
        call(api.Tables("db.*"))
    assert raised.value.code == "usage"
