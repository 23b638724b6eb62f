"""`eqdv changes`."""

import datetime as dt
import json
import uuid
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from support.foreign import add_file, numbered, parquet_bytes
from support.jvm import iceberg
from support.oracle import local_path
from support.product import eqdv, eqdv_process, start_eqdv


def test_events_go_to_stdout_and_the_snapshot_to_resume_from_to_stderr(warehouse, orders):
    files, (*_, start, head) = warehouse.files(), orders.snapshots()
    run = eqdv(warehouse, "changes", "db.orders", "--from", start.id)
    commit = {"_change_ordinal": 0, "_commit_snapshot_id": head.id, "_commit_snapshot_sequence_number": 4}
    assert run.json_lines == [
        {"id": 1, "status": "paid", "_change_type": "UPDATE_BEFORE", **commit},
        {"id": 1, "status": "shipped", "_change_type": "UPDATE_AFTER", **commit},
    ]
    assert (run.status, run.stderr) == (
        0,
        f"db.orders: 0 inserts, 1 update, 0 deletes. Resume with --from {head.id}.\n",
    )
    assert warehouse.files() == files


def test_a_file_is_parquet_or_json_lines_and_a_failure_leaves_none(warehouse, orders, tmp_path):
    (folder := tmp_path / "out").mkdir()
    run = eqdv(warehouse, "changes", "db.orders", "--from", "1h", "--output", folder / "a.parquet", "--json")
    assert (run.json["snapshot_id"], run.json["inserts"], run.json["updates"]) == (orders.snapshot().id, 4, 3)
    eqdv(warehouse, "changes", "db.orders", "--from", "1h", "--output", folder / "b.jsonl")
    lines = (folder / "b.jsonl").read_text().splitlines()
    assert pq.read_table(folder / "a.parquet").to_pylist() == list(map(json.loads, lines))

    assert "cannot be written" in eqdv(warehouse, "changes", "db.orders", "--output", folder / "no/c.parquet").stderr
    local_path(orders.data_files()[0].path).unlink()
    assert eqdv(warehouse, "changes", "db.orders", "--output", folder / "c.parquet").status == 1
    assert sorted(path.name for path in folder.iterdir()) == ["a.parquet", "b.jsonl"]


def test_a_file_that_is_replaced_keeps_its_links_and_its_mode(warehouse, orders, tmp_path):
    (file := tmp_path / "private.jsonl").touch(mode=0o600)
    (link := tmp_path / "latest.jsonl").symlink_to(file)
    assert eqdv(warehouse, "changes", "db.orders", "--output", link).status == 0
    assert (link.is_symlink(), file.stat().st_mode & 0o777, len(file.read_text().splitlines())) == (True, 0o600, 4)


def test_bad_input_is_named(warehouse, orders, tmp_path):
    problems = {
        ("--output", ""): "is not a file",
        ("--output", f"{tmp_path}/new/"): "is not a file",
        ("--output", tmp_path / "a.csv"): "writes Parquet or JSON Lines",
        ("--from", 10**30): "has no snapshot",
        ("--from", -1): "has no snapshot",
        ("--from", "yesterday"): "give a moment",
        ("--from", "1.5e18"): "give a moment",
        ("--to", 7): "Give --to a later snapshot",
        ("--key", "ID,nope"): "has no primitive column nope",
    }
    for flags, problem in problems.items():
        run = eqdv(warehouse, "changes", "db.orders", *flags)
        assert (run.status > 0, run.stdout, problem in run.stderr) == (True, "", True), run
    assert "no snapshot to resume from" in eqdv(warehouse, "changes", "db.orders", "--to", "0001-01-01").stderr


@pytest.mark.slow
def test_a_closed_pipe_ends_the_feed_quietly_and_a_full_disk_does_not(warehouse):
    table, rows = warehouse.create("db.t", {"id": "long"}), 2_000_000
    add_file(table, parquet_bytes(numbered(id=range(rows))), "parquet", rows)
    with start_eqdv(warehouse, "changes", "db.t") as process:
        assert json.loads(process.stdout.readline())["id"] == 0
        process.stdout.close()
        assert (process.stderr.read(), process.wait(120)) == ("", 1)
    with open("/dev/full", "w") as full:
        run = eqdv_process(warehouse, "changes", "db.t", stdout=full)
    message = "eqdv: The events cannot be written to standard output: No space left on device.\n"
    assert (run.status, run.stderr) == (1, message)


def test_json_keeps_every_value_exact_and_text_as_text(warehouse):
    types = iceberg("types.Types")
    longs = types.ListType.ofOptional(102, types.LongType.get())
    lists_by_number = types.MapType.ofOptional(100, 101, types.IntegerType.get(), longs)
    values = {
        "d": ("decimal(20,2)", Decimal("123456789012345678.90"), "123456789012345678.90"),
        "x": ("double", float("nan"), "NaN"),
        "u": ("uuid", uuid.UUID(int=1), str(uuid.UUID(int=1))),
        "day": ("date", dt.date(2024, 3, 1), "2024-03-01"),
        "b": ("binary", b"\x1f\x8b", "0x1f8b"),
        "s": ("string", "\x1b[2J\n=1+1", "\x1b[2J\n=1+1"),
        "m": (lists_by_number, {1: [2**63 - 1, None]}, [{"key": 1, "value": [2**63 - 1, None]}]),
    }
    table = warehouse.create("db.t", {name: kind for name, (kind, _, _) in values.items()})
    table.append([tuple(value for _, value, _ in values.values()), (None,) * len(values)])
    run = eqdv(warehouse, "changes", "db.t")
    assert "\x1b" not in run.stdout
    rows = [[row[name] for name in values] for row in run.json_lines]
    assert rows == [[shown for _, _, shown in values.values()], [None] * len(values)]
