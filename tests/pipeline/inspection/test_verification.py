import random
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from eqdv import pipeline
from eqdv.index.shard import Join
from eqdv.tables.commits.transaction import Transaction
from eqdv.tables.history import History
from eqdv.tables.table import TableRef
from support.erasing import expire_with_pyiceberg
from support.oracle import local_path
from support.product import convert, eqdv

SCHEMA = {"id": "long", "v": "string"}


def with_backlog(warehouse, version, branch="main"):
    """Rows 1 and 2 of the first data file are deleted."""
    t = warehouse.create("db.t", SCHEMA, version=version)
    t.append([(n, "old") for n in range(5)])
    if branch != "main":
        t.create_branch(branch)
    t.upsert(["id"], [(1, "new"), (2, "new")], branch=branch)
    return t


def live_positions(t, ref=None):
    return set(t.rows(ref, columns=["_file", "_pos"]))


@pytest.fixture
def plant(monkeypatch):
    """Has the index answer with other positions than it found."""

    def falsify(change):
        honest = Join.under

        def under(join, rules):
            find = honest(join, rules)
            return lambda entries: {path: change(positions) for path, positions in find(entries).items()}

        monkeypatch.setattr(Join, "under", under)

    return falsify


def one_too_many(positions):
    return np.union1d(positions, np.array([4], positions.dtype))


def one_too_few(positions):
    return positions[positions != 2]


FAULTS = [(one_too_many, "rows-lost", 4), (one_too_few, "rows-revived", 2)]


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("branch", ["main", "staging"])
def test_counts_the_rows_that_java_reads_through_random_histories(warehouse, version, branch):
    chance = random.Random(f"{version}{branch}")
    t = warehouse.create("db.t", {"id": "long", "part": "int", "v": "string"}, ["part"], version=version)
    t.append([(n, n % 2, "old") for n in range(30)])
    everywhere = t.unpartitioned_spec_id()
    if branch != "main":
        t.create_branch(branch)
    for step in range(3):
        t.upsert(["id"], [(n, n % 2, f"v{step}") for n in chance.sample(range(30), 6)], branch=branch)
        t.delete_positions({chance.choice(t.data_files(branch)): [0]}, branch=branch)
        t.delete(["id", "v"], [(n, "old") for n in chance.sample(range(30), 3)], spec_id=everywhere, branch=branch)
        t.upsert(["id"], [(n, n % 2, "again") for n in chance.sample(range(30), 4)], branch=branch)
        rows = len(t.rows(branch))
        # Small steps leave equality deletes on both sides of a conversion.
        convert(warehouse, t, staging_branch=branch, verify=True, max_delete_rows=8 if step == 0 else None)
        found = eqdv(warehouse, "verify", t.name, "--json").json
        assert (found["outcome"], found["snapshot_id"]) == ("verified", t.snapshot().id)
        assert found["live_rows_before"] == found["live_rows_after"] == rows
    assert len(found["staged_snapshot_ids"]) == (4 if branch == "staging" else 0)
    conversions = [s for s in t.snapshots() if s.summary.get("eqdv.action") not in (None, "prelude")]
    assert len(conversions) > 3
    for snapshot in conversions:
        found = eqdv(warehouse, "verify", t.name, "--snapshot", snapshot.id, "--json").json
        assert (found["outcome"], found["live_rows_after"]) == ("verified", len(t.rows(snapshot)))


def test_joins_keys_of_every_type_as_java_does(warehouse):
    keys = {
        "double": [0.0, -0.0, float("nan"), None, 0.1],
        "float": [float("nan"), 0.0, -0.0, None, 1.5],
        "string": ["", None, "a", "é", "a\0"],
        "decimal(38, 38)": [Decimal("0E-38"), None, Decimal("1E-38"), Decimal("2E-38"), Decimal("3E-38")],
        "boolean": [False, None, None, True, True],
        "date": [date(1970, 1, 1), None, date(1969, 1, 1), date(2024, 1, 1), date(2025, 1, 1)],
        "timestamp": [None, datetime(1970, 1, 1), datetime(1969, 1, 1), datetime(2024, 1, 1), datetime(2025, 1, 1)],
        "uuid": [UUID(int=0), None, UUID(int=1), UUID(int=2), UUID(int=3)],
        "binary": [None, b"", b"\0", b"\xff", b"a"],
    }
    t = warehouse.create("db.t", {f"c{i}": kind for i, kind in enumerate(keys)}, version=3)
    rows = list(zip(*keys.values(), strict=True))
    t.append(rows)
    start = t.snapshot()
    for i, values in enumerate(keys.values()):
        t.rollback(start)
        deleted = t.delete([f"c{i}"], [(values[0],), (values[2],)])
        found = eqdv(warehouse, "verify", t.name, "--snapshot", deleted.id, "--json").json
        gone = sorted(position for _, position in live_positions(t, start) - live_positions(t))
        assert [(d["rows"], d["first_position"]) for d in found["differences"]] == [(len(gone), gone[0])]
        assert "eqdv did not make it" in found["error"]["message"]


@pytest.mark.parametrize(("version", "branch"), [(2, "main"), (3, "main"), (3, "staging")])
@pytest.mark.parametrize(("fault", "kind", "position"), FAULTS)
def test_a_wrong_position_is_refused_before_a_commit_and_found_after(
    warehouse, plant, version, branch, fault, kind, position
):
    t = with_backlog(warehouse, version, branch)
    path, right = t.data_files()[0].path, live_positions(t, branch)
    plant(fault)
    location, files = t.metadata_location, warehouse.files()
    for dry_run in ([], ["--dry-run"]):
        run = eqdv(warehouse, "convert", t.name, "--staging-branch", branch, "--verify", "--json", *dry_run)
        assert (run.status, run.json["error"]["code"]) == (1, "verify-failed")
        assert f"1 row of {path}, the first at position {position}" in run.stderr
        assert (t.metadata_location, warehouse.files()) == (location, files)

    convert(warehouse, t, staging_branch=branch)
    assert live_positions(t) ^ right == {(path, position)}
    run = eqdv(warehouse, "verify", t.name, "--json")
    assert (run.status, run.json["outcome"], run.json["error"]["code"]) == (1, "failed", "verify-failed")
    assert run.json["differences"] == [{"kind": kind, "data_file": path, "rows": 1, "first_position": position}]
    change, values = "lost" if kind == "rows-lost" else "gained", {"id": position, "v": "old"}
    assert run.json["differing_rows"] == [{"change": change, "data_file": path, "position": position, "values": values}]
    assert run.json["rollback"]["discarded_count"] == (branch == "staging")
    assert "CHANGED ROWS" in eqdv(warehouse, "verify", t.name).stdout


def test_since_finds_a_wrong_commit_that_later_ones_hide_and_what_a_rollback_would_cost(warehouse, plant, monkeypatch):
    t = warehouse.create("db.t", SCHEMA, version=3)
    t.append([(n, f"\x1b[2J'{n}'\n") for n in range(40)])
    t.delete(["id"], [0])
    first = convert(warehouse, t, tag="clean").snapshot_id
    right = t.delete(["id"], [1])
    plant(lambda positions: np.union1d(positions, np.arange(10, 40, dtype=positions.dtype)))
    wrong = convert(warehouse, t).snapshot_id
    monkeypatch.undo()
    later = [t.delete(["id"], [2])]
    last = convert(warehouse, t).snapshot_id
    later.append(t.append([(50, "new")]))
    empty = convert(warehouse, t, tag="clean").snapshot_id
    assert eqdv(warehouse, "verify", t.name).status == 0

    run = eqdv(warehouse, "verify", t.name, "--since", "1h", "--json")
    checked = {commit["snapshot_id"]: commit["outcome"] for commit in run.json["commits"]}
    assert (run.status, run.json["error"]["code"], len(checked)) == (1, "verify-failed", 6)
    assert {first, last, empty, t.snapshot("clean").id} < checked.keys()
    assert {key: outcome for key, outcome in checked.items() if outcome != "verified"} == {wrong: "failed"}
    (failure,) = run.json["failures"]
    assert [row["values"]["id"] for row in failure["differing_rows"]] == list(range(10, 30))
    assert failure["rollback"]["snapshot_id"] == right.id
    assert [commit["snapshot_id"] for commit in failure["rollback"]["discarded"]] == [each.id for each in later]
    assert f"would discard 2 commits of the writer, from snapshot {later[0].id}" in run.stderr
    text = eqdv(warehouse, "verify", t.name, "--since", "1h").stdout
    assert r"10: id=10, v='\x1b[2J''10''\n'" in text
    assert str(later[1].id) in text

    since = datetime.fromtimestamp(int(t.java.snapshot(last).timestampMillis()) / 1000, UTC)
    report = pipeline.verify(t.name, since=since, catalog=warehouse.name, catalog_properties=warehouse.properties)
    assert (report.outcome, len(report.commits), report.known_since) == ("verified", 3, None)


@pytest.mark.slow
def test_since_says_what_it_could_not_check(warehouse):
    t = with_backlog(warehouse, 3)
    assert "has no commit by eqdv since" in eqdv(warehouse, "verify", t.name, "--since", "1h").stderr
    assert eqdv(warehouse, "verify", t.name, "--since", "1h", "--snapshot", 1).status == 2
    convert(warehouse, t)
    t.delete(["id"], [3])
    convert(warehouse, t)
    expiry = t.java.expireSnapshots().cleanExpiredFiles(False)
    for snapshot in t.snapshots()[:3]:
        expiry.expireSnapshotId(snapshot.id)
    expiry.commit()
    run = eqdv(warehouse, "verify", t.name, "--since", "1h", "--json")
    assert (run.status, [commit["outcome"] for commit in run.json["commits"]]) == (0, ["skipped", "verified"])
    assert run.json["known_since"] == run.json["commits"][0]["committed_at"]
    local_path(t.position_deletes()[0].path).unlink()
    run = eqdv(warehouse, "verify", t.name, "--since", "1h", "--json")
    assert (run.status, run.json["error"]["code"]) == (1, "file-missing")


def test_lists_the_rows_that_differ_between_a_compactions_inputs_and_outputs(warehouse):
    t = warehouse.create("db.t", SCHEMA, version=2)
    t.append([(1, "a"), (2, "twice"), (2, "twice")])
    source = local_path(t.data_files()[0].path)
    t.append([(3, "c")])
    eqdv(warehouse, "compact", t.name, "--rewrite-all")
    rows = pq.read_table(source)
    pq.write_table(rows.set_column(1, rows.schema.field(1), pa.array(["a", "twice", "other"])), source)
    found = eqdv(warehouse, "verify", t.name, "--json").json
    assert [(row["change"], row["values"]) for row in found["differing_rows"]] == [
        ("lost", {"id": 2, "v": "other"}),
        ("gained", {"id": 2, "v": "twice"}),
    ]


def test_an_index_that_finds_nothing_is_refused_and_a_mended_one_commits(warehouse, plant, monkeypatch):
    t = with_backlog(warehouse, 3)
    rows, files = t.rows(), warehouse.files()
    plant(lambda positions: positions[:0])
    run = eqdv(warehouse, "convert", t.name, "--verify")
    assert (run.status, "bring back 2 rows" in run.stderr, warehouse.files()) == (1, True, files)
    monkeypatch.undo()
    assert eqdv(warehouse, "convert", t.name, "--verify", "--dry-run", "--json").json["outcome"] == "dry-run"
    assert warehouse.files() == files
    assert eqdv(warehouse, "convert", t.name, "--verify", "--json").json["outcome"] == "committed"
    assert t.rows() == rows


def falsify_commits(monkeypatch, t, falsify):
    """Has `falsify` alter each commit's last snapshot. It is also given the entries of main's data files, by path."""
    table, run = TableRef(t.name, t.warehouse.name, t.warehouse.properties).open(), Transaction.run

    def falsified(commit, metadata):
        *prelude, change = commit.snapshots
        return commit._replace(snapshots=[*prelude, falsify(change, table.live(metadata, metadata.head("main")).data)])

    monkeypatch.setattr(Transaction, "run", lambda self, prepare: run(self, lambda now: falsified(prepare(now), now)))


@pytest.mark.parametrize("branch", ["main", "staging"])
def test_finds_a_lost_data_file(warehouse, monkeypatch, branch):
    t = with_backlog(warehouse, 3, branch)
    lost = t.data_files(branch)[1].path

    def forgetful(change, live_data):
        dropped = [entry.file for entry in live_data.values() if entry.file.path == lost]
        added = [entry for entry in change.added if entry.file.path != lost]
        return replace(change, added=added, removed=[*change.removed, *dropped])

    falsify_commits(monkeypatch, t, forgetful)
    convert(warehouse, t, staging_branch=branch)
    assert t.rows() == [(0, "old"), (3, "old"), (4, "old")]
    run = eqdv(warehouse, "verify", t.name, "--json")
    assert run.status == 1
    assert run.json["differences"] == [{"kind": "file-lost", "data_file": lost, "rows": 2, "first_position": 0}]


def test_finds_a_data_file_that_was_numbered_anew(warehouse, monkeypatch):
    t = with_backlog(warehouse, 3)
    path, lineage = t.data_files()[1].path, t.lineage()

    def renumbering(change, live_data):
        entry = live_data[path]
        return replace(change, added=[*change.added, entry], removed=[*change.removed, entry.file])

    falsify_commits(monkeypatch, t, renumbering)
    convert(warehouse, t)
    assert t.lineage() != lineage
    found = eqdv(warehouse, "verify", t.name, "--json").json["differences"]
    assert [(difference["kind"], difference["data_file"]) for difference in found] == [("file-changed", path)]


def test_the_first_conversion_after_an_upgrade_may_assign_row_ids(warehouse):
    t = with_backlog(warehouse, 2)
    t.delete_positions({t.data_files()[0]: [0]})
    t.upgrade()
    convert(warehouse, t, verify=True)
    assert "changed no row" in eqdv(warehouse, "verify", t.name).stdout


def test_a_promotion_onto_an_empty_table_is_verified(warehouse):
    t = warehouse.create("db.t", SCHEMA, version=3)
    t.upsert(["id"], [(1, "a"), (2, "b")], branch="staging")
    t.upsert(["id"], [(1, "c")], branch="staging")
    convert(warehouse, t, staging_branch="staging")
    run = eqdv(warehouse, "verify", t.name)
    assert (run.status, "the empty branch, plus 2 staged snapshots" in run.stdout) == (0, True)


def test_says_why_it_cannot_verify(warehouse):
    t = with_backlog(warehouse, 3, "staging")
    parent, promoted = t.snapshot(), t.snapshot("staging")

    def refusal(*words):
        run = eqdv(warehouse, "verify", t.name, *words)
        assert (run.status, run.stdout) == (1, "")
        return run.stderr

    assert "has no conversion by eqdv" in refusal()
    assert "is not a conversion" in refusal("--snapshot", parent.id)
    assert f"Did you mean {parent.id}?" in refusal("--snapshot", parent.id + 1)
    convert(warehouse, t, staging_branch="staging")
    assert "staging has no conversion" in refusal("--target-branch", "staging")
    vector = local_path(t.position_deletes()[0].path)
    vector.rename(vector.with_suffix(".away"))
    assert f"{vector} is missing" in refusal()
    t.append([(9, "z")], branch="staging")
    t.java.expireSnapshots().expireSnapshotId(promoted.id).commit()
    assert f"the staged snapshot {promoted.id}, which it promoted, has expired" in refusal()
    t.expire()
    assert f"its parent, {parent.id}, has expired" in refusal()


@pytest.mark.parametrize("version", [2, 3])
def test_an_erased_parent_is_no_reason_to_roll_back(warehouse, monkeypatch, version):
    t = with_backlog(warehouse, version)
    convert(warehouse, t)
    parent = t.snapshot(t.snapshot().parent)
    expire_with_pyiceberg(t)
    run = eqdv(warehouse, "verify", t.name, "--json")
    assert run.json["error"]["code"] == "snapshot-not-found"
    assert f"its parent, {parent.id}, has expired" in run.stderr
    monkeypatch.setattr(History, "parent_id", lambda history, snapshot: None)
    again = eqdv(warehouse, "verify", t.name)
    assert "its parent has expired" in again.stderr
    assert "roll back" not in run.stderr + again.stderr


@pytest.mark.slow
def test_tables_that_other_engines_wrote_verify_and_can_be_peeked_at(warehouse, shared_table):
    t, expected = shared_table
    assert eqdv(warehouse, "status", t.name, "--json").json["equality_delete_files"] == len(t.equality_deletes())
    column = expected["columns"][0]
    key = next(row[0] for row in expected["rows"] if row[0] is not None)

    def live_versions():
        found = eqdv(warehouse, "peek", t.name, f"{column}={key}", "--limit", "1k", "--json").json
        return sum(version["live"] for version in found["versions"])

    before = live_versions()
    convert(warehouse, t, verify=True)
    found = eqdv(warehouse, "verify", t.name, "--json").json
    assert (found["outcome"], found["live_rows_after"]) == ("verified", len(expected["rows"]))
    assert before == live_versions() == sum(row[0] == key for row in expected["rows"])


@pytest.mark.slow
def test_a_range_does_not_pass_on_publications_alone_if_its_conversion_cannot_be_checked(warehouse):
    table = warehouse.create("db.t", {"id": "long", "v": "string"})
    table.append([(1, "a")])
    table.upsert(["id"], [(1, "b")])
    convert(warehouse, table, tag="clean")
    table.expire()
    run = eqdv(warehouse, "verify", "db.t", "--since", "1h", "--json")
    assert (run.status, run.json.get("error", {}).get("code")) == (1, "snapshot-not-found"), run
    assert "has expired" in run.json["error"]["message"]
