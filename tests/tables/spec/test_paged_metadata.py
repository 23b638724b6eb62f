"""Metadata with a long history is held in pages. It must read and write as plain JSON does."""

import json
import random
import tracemalloc

import pytest

from eqdv.tables.common.errors import EqdvError
from eqdv.tables.history import newest_ancestor
from eqdv.tables.spec import updates
from eqdv.tables.spec.documents import encode_document
from eqdv.tables.spec.metadata import Metadata


def long_history(count, seed=1):
    chance = random.Random(seed)
    ids = [chance.getrandbits(63) for _ in range(count)]
    snapshots = [
        {
            "sequence-number": place + 1,
            "snapshot-id": snapshot_id,
            **({"parent-snapshot-id": ids[place - 1]} if place else {}),
            "timestamp-ms": 1000 * place,
            "summary": {f"total-of-some-kind-{key}": str(place * key) for key in range(20)},
            "manifest-list": f"s3://bucket/db/t/metadata/snap-{chance.getrandbits(128):x}.avro",
            "unknown": {"nested": [place, 1.5, None, 2**70, "é💾"]},
        }
        for place, snapshot_id in enumerate(ids)
    ]
    return {
        "format-version": 2,
        "location": "s3://bucket/db/t",
        "last-updated-ms": 1000 * count,
        "last-sequence-number": count,
        "schemas": [{"fields": []}],
        "partition-specs": [{"spec-id": 0, "fields": []}],
        "current-snapshot-id": ids[-1],
        "snapshots": snapshots,
        "snapshot-log": [{"timestamp-ms": 1000 * place, "snapshot-id": key, "x": 1} for place, key in enumerate(ids)],
        "unknown": {"snapshots": [1], "metadata": {}},
    }


SPELLINGS = {
    "compact": lambda document: json.dumps(document, separators=",:", ensure_ascii=False).encode(),
    "indented, with a byte order mark": lambda document: json.dumps(document, indent=1).encode("utf-8-sig"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("oddity", ["plain", "\ud800", float("inf")], ids=["plain", "lone surrogate", "infinity"])
def test_a_commit_changes_what_it_names_and_carries_everything_else(spelling, oddity):
    document = long_history(1500)
    snapshots = document["snapshots"]
    snapshots[700]["odd"] = oddity
    data = SPELLINGS[spelling](document) if oddity == "plain" else json.dumps(document).encode()
    base = Metadata.parse(data, "f")
    ids = [snapshot["snapshot-id"] for snapshot in snapshots]
    assert list(base.snapshots.items()) == list(zip(ids, snapshots, strict=True))
    assert [header.parent_id for header in base.snapshots.headers()] == [None, *ids[:-1]]
    assert list(base.snapshots.newer_than(1200)) == snapshots[1200:]

    new = {"sequence-number": 1501, "snapshot-id": 7, "timestamp-ms": 2_000_000}
    changes = [
        *updates.remove_snapshots(base, {*ids[:300], ids[900]}),
        updates.remove_parents([ids[901]]),
        updates.add_snapshot(new),
        updates.set_ref(base, "main", 7),
    ]
    written = json.loads(encode_document(updates.apply_updates(base, changes, 0)))

    del snapshots[901]["parent-snapshot-id"]
    assert written["snapshots"] == [*snapshots[300:900], *snapshots[901:], new]
    assert written["snapshot-log"] == [*document["snapshot-log"][901:], {"timestamp-ms": 2_000_000, "snapshot-id": 7}]
    assert written["unknown"] == document["unknown"]
    assert len(base.snapshots) == len(base.snapshot_log) == 1500


def test_snapshots_are_found_by_id_and_the_last_of_two_with_one_id_counts():
    document = long_history(300)
    records = document["snapshots"]
    records[5]["snapshot-id"], records[250]["snapshot-id"] = -7, records[10]["snapshot-id"]
    expected = {record["snapshot-id"]: record for record in records}
    snapshots = Metadata.parse(json.dumps(document).encode(), "f").snapshots
    assert (list(snapshots.items()), len(snapshots)) == (list(expected.items()), 299)
    assert not any(absent in snapshots for absent in (None, -8, 0, 2**63, "-7"))


def test_a_snapshot_takes_little_memory_and_versions_share_it():
    document = long_history(4000, seed=2)
    first = json.dumps(document).encode()
    after_expiry = json.dumps(document | {"snapshots": document["snapshots"][10:]}).encode()
    tracemalloc.start()
    try:
        versions = [Metadata.parse(first, "first")]
        one = tracemalloc.get_traced_memory()[0]
        versions.append(Metadata.parse(after_expiry, "second"))
        both = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert one < 200 * 4000
    assert both - one < 25 * 4000


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"total-of", b"\xff", "not valid JSON"),
        (b'"timestamp-ms": 0,', b"", "timestamp-ms"),
        (b'"timestamp-ms": 0,', b'"timestamp-ms": 99999999999999999999,', "not Iceberg table metadata"),
        (b'"snapshots": [', b'"snapshots": [3,', "not Iceberg table metadata"),
    ],
)
def test_a_damaged_snapshot_is_refused_when_the_metadata_is_loaded(old, new, words):
    with pytest.raises(EqdvError, match=f"The file f .*{words}"):
        Metadata.parse(json.dumps(long_history(3)).encode().replace(old, new, 1), "f")


def is_marked(snapshot):
    return "marked" in snapshot.summary


def test_the_newest_ancestor_of_a_kind_is_found_across_pages_and_not_on_another_line():
    document = long_history(1500)
    snapshots = document["snapshots"]
    for place in (100, 400, 1200):
        snapshots[place]["summary"]["marked"] = "yes"
    snapshots[1300]["parent-snapshot-id"] = snapshots[1100]["snapshot-id"]
    metadata = Metadata.parse(json.dumps(document).encode(), "f")

    def found_from(place):
        found = newest_ancestor(metadata, metadata.snapshot(snapshots[place]["snapshot-id"]), is_marked)
        return found and found.sequence_number - 1

    assert [found_from(place) for place in (1499, 1299, 400, 399, 99)] == [400, 1200, 400, 100, None]
