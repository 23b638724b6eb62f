"""`eqdv index`, `--index-location` and `--memory-limit`, as a user meets them."""

import signal

import pytest

from eqdv.pipeline import EqdvError
from eqdv.pipeline.executors.local import ResidentPipelines
from eqdv.tables.common.memory import parse_memory
from eqdv.transforms.report import Outcome, Report
from eqdv.transforms.scheduler.events import ReadPlanned, RowsRead
from support.expiry import make_old
from support.misstated import bounds, restate
from support.oracle import local_path
from support.product import convert, convert_and_compare, eqdv


def index(table, *words):
    run = eqdv(table.warehouse, "index", table.name, "--json", *words)
    assert run.status == 0, run
    return run.json


@pytest.fixture
def folder(table):
    """In the table's own folder, where orphan removal looks."""
    folder = local_path(str(table.java.location())) / "index"
    table.java.updateProperties().set("eqdv.index-location", str(folder)).commit()
    return folder


def test_an_index_is_built_shown_used_and_spared_by_orphan_removal(warehouse, table, folder):
    assert index(table)["indexes"] == []
    assert "--key" in eqdv(warehouse, "index", table.name, "--build").stderr
    built = index(table, "--build", "--key", "id", "--memory-limit", "1GiB")
    (own,) = built["indexes"]
    assert (built["data_files_read"], own["key"], own["rows"], own["data_files_covered"]) == (2, ["id"], 200, 2)
    assert own["bytes"] == built["bytes_stored"] == sum(path.stat().st_size for path in folder.rglob("*.eqix"))

    make_old(warehouse.files())
    assert eqdv(warehouse, "expire", table.name, "--orphans", "--yes").status == 0
    table.upsert(["id"], [(1, "new")])
    assert "(id) on main, 4 shards: covers 2 of 3 data files" in eqdv(warehouse, "index", table.name).stdout
    report = convert_and_compare(warehouse, table, memory_limit="1GiB")
    assert (report.data_files_read, report.index_bytes) == (1, index(table)["indexes"][0]["bytes"])
    assert index(table, "--build")["data_files_read"] == 0
    table.delete(["id"], [2])
    assert convert_and_compare(warehouse, table, index_location="").index_bytes == 0


def test_a_drop_deletes_this_tables_segments_and_nothing_else(warehouse, table, folder):
    other = warehouse.create("db.other", {"id": "long"})
    other.append([(1,)])
    index(other, "--build", "--key", "id", "--index-location", folder)
    theirs = set(folder.rglob("*.eqix"))
    index(table, "--build", "--key", "id")
    ours = set(folder.rglob("*.eqix")) - theirs
    shard = next(iter(ours)).parent
    for stray in (folder / "a.eqix", shard.parent / "b.eqix", shard / "c.eqix", shard / "d.parquet"):
        stray.write_text("not ours")
    before = warehouse.files()
    assert (index(table, "--drop", "--dry-run")["files_deleted"], warehouse.files()) == (4, before)
    assert (index(table, "--drop")["files_deleted"], warehouse.files()) == (4, before - ours)


def peek(table, *words):
    found = eqdv(table.warehouse, "peek", table.name, "--json", *words).json
    return [version["live"] for version in found["versions"]], found["data_files_read"]


def test_peek_skips_what_the_index_rules_out_and_still_shows_every_version(warehouse, tmp_path):
    table = warehouse.create("db.t", {"id": "string", "part": "int"}, ["part"], version=3)
    for key in "cdm":
        table.append([("a", 1), (key, 1), ("z", 1)])
    table.delete_positions({next(f for f in table.data_files() if f.sequence_number == 1): [1]})
    table.append([("c", 2), ("e", 2)])
    flags = ["--index-location", tmp_path / "index"]
    index(table, "--build", "--key", "id", *flags)
    assert peek(table, "id=c") == ([False, True], 4)
    assert peek(table, "id=c", *flags) == ([False, True], 2)
    assert peek(table, "id=c", "--live", *flags) == ([True], 1)
    assert peek(table, "id=c", "--live") == ([True], 4)


@pytest.mark.parametrize(("stated", "is_live"), [((500, 600), True), ((50, 60), False)])
def test_peek_finds_a_row_outside_wrong_bounds_and_calls_it_live_when_java_does(table, stated, is_live):
    table.delete(["id"], [5, 55])
    restate(table, next(file for file in table.data_files() if file.sequence_number == 1), **bounds(*stated))
    assert ((5, "v5") in table.rows()) == is_live
    assert peek(table, "id=5") == ([is_live], 1)


@pytest.mark.parametrize(
    ("text", "size"),
    [("1GiB", 1 << 30), ("1.5 Gi", 3 << 29), ("600m", 600 << 20), ("2GB", 2 << 30), ("1000000000", 10**9)],
)
def test_sizes(text, size):
    assert parse_memory(text) == size


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["convert", "--memory-limit", "1024"], "512MiB at least"),
        (["stream", "--memory-limit", "lots"], "not a size"),
        (["index"], "eqdv.index-location"),
        (["index", "--build", "--dry-run"], "--dry-run is for --drop"),
        (["index", "--drop", "--key", "id"], "Add --build"),
        (["index", "--build", "--key", "di", "--index-location", "x"], "no column di"),
    ],
)
def test_wrong_words_name_their_cause(warehouse, table, words, cause):
    run = eqdv(warehouse, words[0], table.name, *words[1:])
    assert (run.status, cause in run.stderr) == (2, True), run


def test_a_relative_path_in_the_property_is_refused(warehouse, table):
    table.java.updateProperties().set("eqdv.index-location", "index").commit()
    table.delete(["id"], [1])
    with pytest.raises(EqdvError, match="absolute path"):
        convert(warehouse, table)


def test_a_stream_says_how_far_its_first_build_is(warehouse, table, monkeypatch):
    def read_and_stop(runner, name, ref, settings, emit):
        emit(ReadPlanned(50_000_000))
        for _ in range(5):
            emit(RowsRead(10_000_000))
        signal.raise_signal(signal.SIGTERM)
        return Report(table=name, outcome=Outcome.NOTHING_TO_DO)

    table.delete(["id"], [1])
    monkeypatch.setattr(ResidentPipelines, "run_cycle", read_and_stop)
    # Each line starts with the time.
    lines = [line.partition(" ")[2] for line in eqdv(warehouse, "stream", table.name).stderr.splitlines()]
    assert lines == [f"eqdv: Indexing: read {rows},000,000 of 50,000,000 rows." for rows in (20, 40)]
