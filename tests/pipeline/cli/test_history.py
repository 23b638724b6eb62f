from datetime import UTC, datetime, timedelta

import pytest

from eqdv.tables.common.text import parse_since
from support.fleet import with_backlog
from support.oracle import local_path
from support.product import convert, eqdv
from support.staging import command, new_table, promote, stage


def events(table, *words):
    run = eqdv(table.warehouse, "history", table.name, "--json", *words)
    assert run.status == 0, run.stderr
    return run.json["events"]


def ms(table, snapshot_id):
    return int(table.java.snapshot(snapshot_id).timestampMillis())


def test_lists_each_action_with_its_size_and_lag_and_outlives_an_expiry(warehouse):
    table = new_table(warehouse)
    assert eqdv(warehouse, "history", "db.t").stdout == "db.t: no action by eqdv.\n"
    oldest = table.upsert(["id"], [(1, "b"), (2, "b")])
    table.delete(["id"], [(3,)])
    converted = convert(warehouse, table).snapshot_id
    eqdv(warehouse, "compact", "db.t", "--rewrite-all")
    command(table, "init", "--keep", "1ms")
    staged, _ = stage(table, (1, "c"), (7, "c")), stage(table, (8, "c"))
    promoted = promote(table).snapshot_id
    command(table, "trim")
    lags = [
        (ms(table, ours) - ms(table, theirs.id)) / 1000 for ours, theirs in ((converted, oldest), (promoted, staged))
    ]

    conversion, compaction, promotion, trim = before = events(table)

    assert [(own["action"], own["branch"]) for own in before] == [
        *(("convert", "main"), ("compact", "main"), ("promote", "main"), ("trim", "staging"))
    ]
    assert [own["lag_seconds"] for own in before] == [lags[0], None, lags[1], None]
    assert [conversion[key] for key in ("snapshot_id", "equality_delete_files_removed", "rows_deleted")] == [
        converted,
        2,
        3,
    ]
    assert [compaction[key] for key in ("data_files_removed", "data_files_added", "rows_removed", "rows_added")] == [
        2,
        1,
        5,
        2,
    ]
    assert [promotion[key] for key in ("data_files_added", "rows_added", "rows_deleted")] == [2, 3, 1]
    assert (trim["data_files_removed"], trim["delete_files_removed"]) == (0, 2)

    count = len(table.snapshots())
    eqdv(warehouse, "expire", "db.t", "--older-than", "0s")
    *kept, expiry = events(table)
    assert kept == before
    assert (expiry["action"], expiry["snapshots_expired"]) == ("expire", count - len(table.snapshots()))
    lines = eqdv(warehouse, "history", "db.t").stdout.splitlines()
    assert lines[1].split() == ["WHEN", "ACTION", "BRANCH", "SNAPSHOT", "BEHIND", "WHAT"]
    assert lines[2].endswith("replaced 2 equality delete files; deleted 3 rows")
    assert lines[3].endswith("less 3 dead rows")
    assert lines[6].endswith(f"removed {expiry['snapshots_expired']} snapshots")


def test_since_and_limit_keep_the_newest_and_a_rolled_back_commit_has_no_branch(warehouse):
    table = with_backlog(warehouse, "db.t")
    start = table.snapshot()
    first = convert(warehouse, table).snapshot_id
    table.rollback(start)
    second = convert(warehouse, table).snapshot_id
    moment = datetime.fromtimestamp(ms(table, second) / 1000, UTC)

    assert [(own["snapshot_id"], own["branch"]) for own in events(table, "--since", "1h")] == [
        (first, None),
        (second, "main"),
    ]
    for words in (["--since", moment.isoformat()], ["--limit", "1"]):
        assert [own["snapshot_id"] for own in events(table, *words)] == [second]
    assert events(table, "--since", "0s") == []
    assert "2 actions by eqdv; the newest 1 follow" in eqdv(warehouse, "history", "db.t", "--limit", "1").stdout


def test_says_where_the_list_may_be_cut(warehouse):
    table = with_backlog(warehouse, "db.t")
    convert(warehouse, table)
    table.append([(4, "a")])
    table.expire()
    for path in local_path(table.metadata_location).parent.glob("*.metadata.json"):
        if path != local_path(table.metadata_location):
            path.unlink()
    assert events(table) == []
    assert "has expired." in eqdv(warehouse, "history", "db.t").stdout
    assert eqdv(warehouse, "history", "db.t", "--since", "0s", "--json").json["known_since"] is None


def test_shows_what_was_published(warehouse):
    table = with_backlog(warehouse, "db.t")
    converted = convert(warehouse, table, mirror="db.clean").snapshot_id
    assert [(own["action"], own["source_snapshot_id"]) for own in events(table)] == [
        ("convert", None),
        ("publish", converted),
    ]
    table.append([(9, "a")])
    convert(warehouse, table, mirror="db.clean")
    count, _, conversion, folded = eqdv(warehouse, "history", "db.t", "--limit", 1).stdout.splitlines()
    assert (count, conversion.split()[1]) == ("db.t: 1 action by eqdv, besides publications.", "convert")
    assert folded.startswith("  2 publications, the last at ")
    *_, empty, clean = eqdv(warehouse, "history", "db.t", "--all").stdout.splitlines()
    assert "an empty snapshot" in empty
    assert "without equality deletes" in clean


@pytest.mark.parametrize("log", ["", "[]", '{"version":2,"expiries":[[1,1]]}', '{"version":1,"expiries":[[1e30,1]]}'])
def test_a_log_of_expiries_that_cannot_be_read_stops_nothing(warehouse, log):
    table = new_table(warehouse, properties={"eqdv.expiries": log})
    table.append([(4, "a")])
    assert events(table) == []
    assert eqdv(warehouse, "expire", "db.t", "--older-than", "0s").status == 0
    assert [own["snapshots_expired"] for own in events(table)] == [1]


def test_since_is_read_as_people_type_it():
    for text in ("2024-03-01 13:00", "2024-03-01T13:00:00Z", " 2024-03-01 14:00+01:00", "2024-03-01 13:00 utc"):
        assert parse_since(text) == datetime(2024, 3, 1, 13, tzinfo=UTC)
    for text in ("2h", "2 hours ago"):
        assert abs(datetime.now(UTC) - parse_since(text) - timedelta(hours=2)) < timedelta(minutes=1)
    for text in ("yesterday", "2024-13-01", "01/03/2024", "5", ""):
        with pytest.raises(ValueError, match="2024-03-01 13:00"):
            parse_since(text)
