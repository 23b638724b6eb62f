"""The change feed's events, against the rows that Java reads before and after each commit."""

import datetime as dt
import random
import tempfile
from collections import Counter

import pyarrow as pa
import pytest

from eqdv.pipeline import EqdvError, build_index, compact
from eqdv.tables.files.storage import Storage
from eqdv.tables.history import BEGINNING
from eqdv.tables.table import TableRef
from eqdv.transforms.changes.commits import commit_range
from eqdv.transforms.changes.feed import ChangeFeed, FeedSettings
from support.changes import ADDS, METADATA_COLUMNS, brief, check_replay, open_feed, read_events
from support.foreign import add_file, edit_metadata, field, parquet_bytes
from support.jvm import iceberg
from support.oracle import local_path
from support.product import convert
from support.staging import new_table, stage

SCHEMA = {"id": "long", "v": "string"}


def test_without_a_start_the_rows_are_inserts_of_the_head(orders):
    reader, snapshot_id = open_feed(orders)
    events, head = reader.read_all(), orders.snapshot()
    assert (events.column_names, snapshot_id) == (["id", "status", *METADATA_COLUMNS], head.id)
    assert sorted(zip(events["id"].to_pylist(), events["status"].to_pylist(), strict=True)) == orders.rows()
    assert {tuple(row.values()) for row in events.select(METADATA_COLUMNS).to_pylist()} == {("INSERT", 0, head.id, 4)}
    assert brief(orders, from_=snapshot_id) == []


def test_an_empty_table_has_no_event_and_nothing_to_resume_from(warehouse):
    reader, snapshot_id = open_feed(warehouse.create("db.t", SCHEMA))
    assert (len(reader.read_all()), snapshot_id) == (0, None)


@pytest.mark.parametrize("version", [2, 3])
def test_upserts_are_updates_before_and_after_maintenance(warehouse, version):
    table = warehouse.create("db.t", SCHEMA, version=version)
    start = table.append([(1, "a"), (2, "a"), (3, "a")]).id
    table.upsert(["id"], [(1, "b"), (3, "a"), (4, "b")])
    table.delete(["id"], [2, 99])
    table.delete(["id"], [2])
    expected = [("UPDATE_BEFORE", 1, "a"), ("UPDATE_AFTER", 1, "b"), ("INSERT", 4, "b"), ("DELETE", 2, "a")]
    assert brief(table, from_=start) == expected
    convert(warehouse, table, tag="clean")
    compact(table.pyiceberg(), rewrite_all=True)
    table.rewrite_manifests()
    assert brief(table, from_=start) == expected
    assert open_feed(table, from_=start).reader.read_all()["_change_ordinal"].to_pylist() == [0, 0, 0, 1]

    table.upsert(["id"], [(1, "c")])
    assert brief(table, from_=table.snapshot("clean").id) == [("UPDATE_BEFORE", 1, "b"), ("UPDATE_AFTER", 1, "c")]
    net = [("DELETE", 2, "a"), ("UPDATE_BEFORE", 1, "a"), ("UPDATE_AFTER", 1, "c"), ("INSERT", 4, "b")]
    assert brief(table, from_=start, net=True) == net


def test_a_row_that_dies_in_its_own_commit_has_no_event(table):
    start, change = table.snapshot().id, table.change()
    (added,) = change.add([(500, "first"), (500, "second")])
    change.delete_positions({added: [0]})
    change.commit()
    assert brief(table, from_=start) == [("INSERT", 500, "second")]


def overwrite(table, rows):
    """Copy-on-write: replaces every data file by one with these rows."""
    update = table.java.newOverwrite()
    for entry in table.data_files():
        update.deleteFile(entry.java)
    for entry in table.change().add(rows) if rows else ():
        update.addFile(entry.java)
    update.commit()


def test_copy_on_write_reports_only_the_rows_that_differ_in_any_type(warehouse):
    types = iceberg("types.Types")
    counts = types.MapType.ofOptional(100, 101, types.StringType.get(), types.IntegerType.get())
    schema = {"id": "long", "x": "double", "tags": ["string"], "m": counts, "a b": {"c d": "date"}}
    table = warehouse.create("db.t", schema, version=3)
    day = {"c d": dt.date(2024, 3, 1)}
    same = [(1, float("nan"), ["a", None], {"k": 1}, day), (2, None, None, None, None), (2, None, None, None, None)]
    old = [(3, 0.0, [], {}, day), (4, 1.0, [], {}, day), (5, 1.0, ["a", "b"], {}, day), (6, 1.0, [], {}, None)]
    new = [(3, -0.0, [], {}, day), (4, 1.0, None, {}, day), (5, 1.0, ["ab"], {}, day), (6, 1.0, [], {}, {"c d": None})]
    start = table.append([*same, *old, same[1]]).id
    overwrite(table, [*new, *same])
    events = brief(table, from_=start, key="id")
    pairs = [(kind, key) for key in (3, 4, 5, 6) for kind in ("UPDATE_BEFORE", "UPDATE_AFTER")]
    assert [event[:2] for event in events] == [("DELETE", 2), *pairs]
    assert events[1][-1] == day


def test_columns_are_chosen_by_name_and_the_key_still_pairs(orders):
    start = orders.snapshots()[2].id
    assert brief(orders, from_=start, columns="Status") == [("UPDATE_BEFORE", "paid"), ("UPDATE_AFTER", "shipped")]
    assert brief(orders, from_=start, columns="id") == []
    assert open_feed(orders, columns="status, id").reader.schema.names[:2] == ["status", "id"]
    with pytest.raises(EqdvError, match="Did you mean status"):
        open_feed(orders, columns="stauts")


def test_events_have_the_current_schema_unless_an_end_is_given(table):
    start = table.snapshot().id
    end = table.upsert(["id"], [(1, "new")]).id
    table.rename_column("v", "w")
    table.add_column("n", "int")
    table.upsert(["id"], [(1, "new", 5)])
    assert [event[2] for event in check_replay(table, start)][1:] == [(1, "new", None), (1, "new", None), (1, "new", 5)]
    assert open_feed(table, from_=start, to=end).reader.schema.names[:3] == ["id", "v", "_change_type"]


def test_a_promotion_has_the_events_of_its_staged_commits(warehouse):
    table = new_table(warehouse)
    table.create_branch("staging")
    start = table.snapshot().id
    stage(table, (1, "staged"), (9, "new"))
    convert(warehouse, table, staging_branch="staging")
    events = check_replay(table, start, key="id")
    assert [kind for kind, *_ in events] == ["UPDATE_BEFORE", "UPDATE_AFTER", "INSERT"]


def test_rows_come_back_when_a_commit_drops_their_deletes(table):
    start = table.snapshot().id
    table.delete(["id"], [1, 2])
    table.delete(["id"], [2])
    table.delete_positions({table.data_files()[0]: [50]})
    oldest = min(table.equality_deletes(), key=lambda entry: entry.sequence_number)
    for dropped in (oldest, *table.position_deletes()):
        table.java.newRowDelta().removeDeletes(dropped.java).commit()
    assert [kind for kind, *_ in check_replay(table, start)] == ["DELETE"] * 3 + ["INSERT"] * 2


@pytest.mark.parametrize("version", [2, 3])
def test_a_converted_delete_that_is_dropped_brings_its_row_back(warehouse, version):
    table = warehouse.create("db.t", SCHEMA, version=version)
    start = table.append([(1, "a"), (2, "a")]).id
    table.delete(["id"], [1])
    convert(warehouse, table)
    table.java.newRowDelta().removeDeletes(table.position_deletes()[0].java).commit()
    table.delete(["id"], [1])
    assert [kind for kind, *_ in check_replay(table, start)] == ["DELETE", "INSERT", "DELETE"]


def test_a_null_that_was_deleted_before_its_column_became_required(warehouse):
    table = warehouse.create("db.t", {"id": "long", "s": {"a": "int"}}, version=3)
    start = table.append([(None, (1,)), (1, (None,)), (2, (2,))]).id
    table.delete_positions({table.data_files()[0]: [0, 1]})
    table.java.updateSchema().allowIncompatibleChanges().requireColumn("id").requireColumn("s.a").commit()
    assert brief(table, from_=start) == [("DELETE", None, {"a": 1}), ("DELETE", 1, {"a": None})]
    assert brief(table) == [("INSERT", 2, {"a": 2})]


def test_a_map_that_is_copied_in_another_order_is_unchanged(warehouse):
    types = iceberg("types.Types")
    counts = types.MapType.ofOptional(100, 101, types.StringType.get(), types.IntegerType.get())
    table = warehouse.create("db.t", {"id": "long", "m": counts})
    entries = pa.map_(field("key", pa.string(), 3, nullable=False), field("value", pa.int32(), 4))
    schema = pa.schema([field("id", pa.int64(), 1), field("m", entries, 2)])
    for maps in ([[("a", 1), ("b", 2)], [("a", 1), ("b", 2)]], [[("b", 2), ("a", 1)], [("a", 2), ("b", 1)]]):
        add_file(table, parquet_bytes(pa.table([[1, 2], maps], schema=schema)), "parquet", 2)
    table.drop_data_file(table.data_files()[0])
    events = brief(table, from_=table.snapshots()[0].id, net=True)
    assert [event[:2] for event in events] == [("DELETE", 2), ("INSERT", 2)]


def test_deletes_that_list_the_key_in_another_order_still_pair(warehouse):
    table = warehouse.create("db.t", {"a": "long", "b": "long", "v": "string"})
    start, change = table.append([(1, 1, "old"), (2, 2, "old")]).id, table.change()
    change.upsert(["a", "b"], [(1, 1, "new")])
    change.upsert(["b", "a"], [(2, 2, "new")])
    change.commit()
    assert [kind for kind, *_ in brief(table, from_=start)] == ["UPDATE_BEFORE", "UPDATE_AFTER"] * 2


def test_a_column_without_values_does_not_stand_for_all_columns(warehouse):
    table = warehouse.create("db.t", {"id": "long", "u": "unknown"}, version=3)
    with pytest.raises(EqdvError, match="Choose others with --columns"):
        open_feed(table, columns="u")


def test_a_time_means_the_head_of_that_time_despite_fast_forwards_and_rollbacks(warehouse):
    table = warehouse.create("db.t", SCHEMA)
    first = table.append([(1, "first")]).id
    table.create_branch("audit")
    table.append([(2, "audited")], branch="audit")
    table.java.manageSnapshots().fastForwardBranch("main", "audit").commit()
    table.append([(3, "undone")])
    table.rollback("audit")
    start_ms = table.metadata()["last-updated-ms"] - 100_000

    def space_out(metadata):
        """The commits are made at 0, 1 and 3 seconds. Main is moved at 0, 2, 3 and 4."""
        for records, seconds in ((metadata["snapshots"], (0, 1, 3)), (metadata["snapshot-log"], (0, 2, 3, 4))):
            for record, second in zip(records, seconds, strict=True):
                record["timestamp-ms"] = start_ms + 1000 * second

    def at(milliseconds):
        return dt.datetime(1970, 1, 1, tzinfo=dt.UTC) + dt.timedelta(milliseconds=start_ms + milliseconds)

    edit_metadata(table, space_out)
    assert open_feed(table, to=at(1999)).snapshot_id == first
    assert brief(table, from_=at(1999)) == [("INSERT", 2, "audited")]
    assert brief(table, from_=at(2000)) == brief(table, from_=at(4000)) == []
    assert len(brief(table, from_=at(-1))) == 2
    with pytest.raises(EqdvError, match=r"the head at .* was rolled back"):
        open_feed(table, from_=at(3500))


def test_lost_history_fails_and_says_how_to_start_again(warehouse):
    table = warehouse.create("db.t", SCHEMA, version=2)
    first, second = table.append([(1, "a")]).id, table.append([(2, "a")]).id
    undone = table.delete(["id"], [1]).id
    table.rollback(second)
    table.delete(["id"], [2])
    with pytest.raises(EqdvError, match=r"rolled back.*without --from"):
        open_feed(table, from_=undone)
    with pytest.raises(EqdvError, match="--from is later than --to"):
        open_feed(table, from_=second, to=first)
    assert len(brief(table, from_="2001-01-01")) == 3
    assert brief(table, from_=dt.datetime.now(dt.UTC) + dt.timedelta(seconds=1)) == []

    # PyIceberg also erases the parent's id, so that the oldest snapshot looks like the table's first.
    table.pyiceberg().maintenance.expire_snapshots().by_id(first).commit()
    for start in (first, "2001-01-01", BEGINNING):
        with pytest.raises(EqdvError, match=r"expired.*without --from") as raised:
            open_feed(table, from_=start)
        assert raised.value.code == "snapshot-not-found"


def test_a_missing_file_fails_the_reader(table):
    reader, _ = open_feed(table)
    local_path(table.data_files()[0].path).unlink()
    with pytest.raises(EqdvError) as raised:
        reader.read_all()
    assert raised.value.code == "file-missing"


def test_with_an_index_only_the_files_that_are_hit_are_opened(warehouse, tmp_path, monkeypatch):
    table = warehouse.create("db.t", SCHEMA, version=3)
    for file in range(4):  # Every file's bounds cover every key.
        table.append([(key, "old") for key in range(file, 400, 4)])
    files, start = [entry.path for entry in table.data_files()], table.snapshot().id
    build_index(table.pyiceberg(), key="id", index_location=tmp_path / "index")
    table.upsert(["id"], [(200, "new"), (204, "new")])
    opened, with_file = [], Storage.with_file

    def note_opening(storage, path, *arguments, **keywords):
        opened.append(path)
        return with_file(storage, path, *arguments, **keywords)

    monkeypatch.setattr(Storage, "with_file", note_opening)

    assert len(check_replay(table, start, index_location=tmp_path / "index")) == 4
    assert len([path for path in opened if path in files]) == 1
    for segment in (tmp_path / "index").rglob("*.eqix"):
        segment.write_bytes(b"damaged")
    assert len(check_replay(table, start, index_location=tmp_path / "index")) == 4


def batches_within(memory_limit, table, start, **settings):
    """The public limit is too large for a quick test."""
    opened = TableRef(table.name, table.warehouse.name, table.warehouse.properties).open()
    metadata = opened.load()
    commits, _ = commit_range(opened.history(metadata), "main", start, None)
    return list(ChangeFeed(opened, metadata, FeedSettings(memory_limit=memory_limit, **settings)).batches(commits))


def test_a_commit_that_outgrows_memory_is_compared_in_parts(warehouse, monkeypatch, tmp_path):
    table = warehouse.create("db.t", SCHEMA, version=3)
    start = table.append([(key, "old") for key in range(3000)]).id
    table.upsert(["id"], [(key, "new" if key % 2 else "old") for key in range(1000, 4000)])
    batches = batches_within(200_000, table, start)
    events = pa.Table.from_batches(batches)
    assert len(batches) > 4
    assert Counter(events["_change_type"].to_pylist()) == {"UPDATE_BEFORE": 1000, "UPDATE_AFTER": 1000, "INSERT": 1000}

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(EqdvError, match="Set TMPDIR"):
        batches_within(200_000, table, start)


def test_rows_with_one_key_or_with_none_are_compared_in_parts_too(warehouse):
    table = warehouse.create("db.t", {"kind": "string", "numbers": ["long"]}, version=3)
    equal = ("same", (7, None))
    old = [*(("same", (n, 0)) for n in range(4000)), *[equal] * 3000]
    new = [*(("same", (n, 0)) for n in range(2000, 5000)), *[equal] * 2500]
    start = table.append(old).id
    overwrite(table, new[::-1])
    with_key = ["DELETE"] * 1500 + ["UPDATE_BEFORE", "UPDATE_AFTER"] * 1000
    for key_ids, kinds in (((), ["DELETE"] * 2500 + ["INSERT"] * 1000), ((1,), with_key)):
        batches = batches_within(400_000, table, start, key_ids=key_ids)
        events = [(e["_change_type"], ("same", tuple(e["numbers"]))) for batch in batches for e in batch.to_pylist()]
        assert [kind for kind, _ in events] == kinds
        assert Counter(row for kind, row in events if kind in ADDS) == Counter(new) - Counter(old)
        assert Counter(row for kind, row in events if kind not in ADDS) == Counter(old) - Counter(new)
        assert max(map(len, batches)) < 1000


@pytest.mark.slow
def test_changed_rows_are_found_all_through_a_long_file(warehouse):
    table, rows = warehouse.create("db.t", {"id": "long"}, version=3), 2_500_000
    add_file(
        table, parquet_bytes(pa.table([pa.arange(0, rows)], pa.schema([field("id", pa.int64(), 1)]))), "parquet", rows
    )
    start, keys = table.snapshot().id, [0, *range((1 << 20) - 2, (1 << 20) + 2), 1 << 21, rows - 1]
    table.delete(["id"], keys[::2])
    table.delete(["id"], keys[1::2])
    assert brief(table, from_=start) == [("DELETE", key) for key in keys[::2] + keys[1::2]]
    ids = open_feed(table).reader.read_all()["id"].to_numpy()
    assert (len(ids), ids.sum()) == (rows - len(keys), rows * (rows - 1) // 2 - sum(keys))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 14))])
def test_a_random_history_replays_exactly(warehouse, tmp_path, seed):
    draw = random.Random(seed)
    partition_by = draw.choice([[], ["bucket[2](id)"]])
    table = warehouse.create("db.t", SCHEMA, version=2 + seed % 2, partition_by=partition_by)
    index = {"index_location": tmp_path / "index"} if seed % 3 == 0 else {}

    def rows():
        return [(draw.randrange(12), draw.choice(["a", "b", "c", None])) for _ in range(draw.randint(1, 5))]

    def delete_a_position():
        for entry in draw.sample(table.data_files(), min(1, len(table.data_files()))):
            table.delete_positions({entry: [0]})

    def list_a_file_again():
        for entry in [] if table.position_deletes() else table.data_files()[:1]:
            table.java.newFastAppend().appendFile(entry.java).commit()

    steps = [
        *[lambda: table.upsert(["id"], rows(), format=draw.choice(["parquet", "orc", "avro"]))] * 4,
        lambda: table.append(rows()),
        lambda: table.delete(["id"], [key for key, _ in rows()]),
        lambda: table.delete(["id", "v"], rows()),
        lambda: overwrite(table, [*table.rows()[1:], *rows()]),
        lambda: convert(warehouse, table, late=None, **index),
        lambda: compact(table.pyiceberg(), rewrite_all=True),
        *([list_a_file_again] if seed % 4 == 2 else [delete_a_position, table.compact]),
    ]
    table.append(rows())
    for _ in range(14):
        draw.choice(steps)()
    check_replay(table, BEGINNING, **index)
    start = draw.choice(table.snapshots()).id
    check_replay(table, start, **index)

    net, before, after = read_events(table, from_=start, net=True), Counter(table.rows(start)), Counter(table.rows())
    assert Counter(row for kind, _, row in net if kind in ADDS) == after - before
    assert Counter(row for kind, _, row in net if kind not in ADDS) == before - after


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_history_of_odd_keys_evolution_and_other_tools_replays_exactly(warehouse, tmp_path, seed):
    draw = random.Random(seed)
    table = warehouse.create("db.t", {"id": "int", "x": "double", "v": "string"}, version=2 + seed % 2)
    index = {"index_location": tmp_path / "index"} if seed % 4 > 1 else {}
    domains = [[None, 1, 2, 3], [None, float("nan"), 0.0, -0.0], [None, "", "a"]]

    def rows():
        return [tuple(map(draw.choice, domains)) for _ in range(draw.randint(2, 8))]

    def delete_everywhere():
        column = draw.randrange(3)
        key = draw.choice(domains[column])
        table.delete([table.columns[column]], [key], spec_id=table.unpartitioned_spec_id())

    def add_a_column():
        table.add_column(f"c{len(domains)}", "long")
        domains.append([None, 1])

    def cherry_pick():
        table.create_branch(branch := f"b{draw.getrandbits(32)}")
        picked = table.append(rows(), branch=branch)
        table.upsert(["id"], rows())
        table.java.manageSnapshots().cherrypick(picked.id).commit()

    def compact_as_an_overwrite():
        """Some tools call their maintenance an overwrite."""
        if compaction := table.compact(files=table.data_files()[:2]):
            edit_metadata(table, lambda metadata: metadata["snapshots"][-1]["summary"].update(operation="overwrite"))
            assert brief(table, from_=compaction.parent) == []

    def drop_a_delete():
        for entry in draw.sample(table.delete_files(), min(1, len(table.delete_files()))):
            table.java.newRowDelta().removeDeletes(entry.java).commit()

    steps = [
        *[lambda: table.upsert(draw.choice([["id"], ["x"], ["id", "x"]]), rows())] * 3,
        lambda: table.partition_by(draw.choice([[], ["v"], ["bucket[2](id)"]])),
        lambda: table.promote_column("id", "long"),
        lambda: convert(warehouse, table, late=None, **index),
        lambda: table.rollback(table.snapshot().parent or table.snapshot().id),
        *[delete_everywhere, add_a_column, cherry_pick, compact_as_an_overwrite, drop_a_delete],
    ]
    table.append(rows())
    for step in draw.sample(steps, len(steps)) + draw.choices(steps, k=6):
        step()
    check_replay(table, BEGINNING, **index)
