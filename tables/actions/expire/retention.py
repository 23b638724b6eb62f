"""The spec's snapshot retention policy, with one addition for running queries.

Java counts a snapshot's age from its commit. So the head of a quiet table can expire the moment that it is replaced,
and take the files of a running query with it. Here its age counts from when it stopped being the head.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, pairwise

from eqdv.tables.actions.cleanup_guard import GUARD_TAG, spent_guard
from eqdv.tables.actions.expire.policy import Policy
from eqdv.tables.actions.publish.hold import PREFIX as MIRROR_PREFIX
from eqdv.tables.actions.publish.sources import PublishedFor, is_published
from eqdv.tables.actions.refs import TRIAL_PREFIX
from eqdv.tables.history import ancestor_headers
from eqdv.tables.spec.metadata import MAIN, Json, Metadata, Snapshot


def aged_refs(metadata: Metadata, policy: Policy, now_ms: int) -> set[str]:
    """The branches and tags that expiry removes, which never include main.

    Those are the refs that are older than they may get, and eqdv's guard tag and trial tags once they are of no use.
    """
    return (
        spent_guard(metadata)
        | {
            name
            for name, ref in metadata.refs.items()
            if name != MAIN
            and (snapshot := metadata.snapshot(ref["snapshot-id"]))
            and now_ms - snapshot.timestamp_ms > _ref_setting(ref, "max-ref-age-ms", policy.max_ref_age_ms)
        }
        | {name for name in metadata.refs if name.startswith(TRIAL_PREFIX)}
    )


def retained_snapshots(metadata: Metadata, refs: Collection[str], policy: Policy, now_ms: int) -> set[int]:
    """What these refs keep, and the young snapshots that none of them leads to."""
    kept, referenced = set[int](), set[int]()
    cut_off = now_ms - policy.max_snapshot_age_ms
    # A stream asks after every poll. While no snapshot is old enough for any ref, there is no history to walk.
    branches = (name for name in refs if metadata.refs[name]["type"] == "branch")
    latest_cut_off = max([cut_off, *(_cut_off(name, metadata.refs[name], policy, now_ms) for name in branches)])
    if (oldest := metadata.snapshots.oldest_timestamp_ms()) is not None and oldest >= latest_cut_off:
        return set(metadata.snapshots)
    for name in refs:
        ref = metadata.refs[name]
        kept.add(ref["snapshot-id"])
        if ref["type"] != "branch":
            continue
        branch_cut_off = _cut_off(name, ref, policy, now_ms)
        fewest = _ref_setting(ref, "min-snapshots-to-keep", policy.min_snapshots_to_keep)
        is_keeping, replaced_at = True, 0
        for newer, snapshot in enumerate(ancestor_headers(metadata, ref["snapshot-id"])):
            referenced.add(snapshot.id)
            is_young = snapshot.timestamp_ms >= branch_cut_off or replaced_at > branch_cut_off
            if is_keeping := is_keeping and (newer < fewest or is_young):
                kept.add(snapshot.id)
            replaced_at = snapshot.timestamp_ms
    kept.update(_heads_of_main_since(metadata, _cut_off(MAIN, metadata.refs.get(MAIN, {}), policy, now_ms)))
    kept.update(_published_since(metadata, cut_off))
    young = {header.id for header in metadata.snapshots.headers() if header.timestamp_ms >= cut_off}
    # Readers that know no refs go by this field.
    current = {metadata.json.get("current-snapshot-id")}
    return metadata.snapshots.keys() & (kept | current | (young - referenced))


def _cut_off(name: str, branch: Json, policy: Policy, now_ms: int) -> float:
    """A mirror's branch may have an age of 1 ms from an earlier release. It must not shorten the source's history."""
    if name.startswith(MIRROR_PREFIX):
        return now_ms - policy.max_snapshot_age_ms
    return now_ms - _ref_setting(branch, "max-snapshot-age-ms", policy.max_snapshot_age_ms)


def _heads_of_main_since(metadata: Metadata, cut_off: float) -> Iterator[int]:
    """The snapshot log also shows the heads that a rollback, a fast-forward or a replaced table left behind."""
    # If the table was replaced by an empty one, only its last update bounds the time of that.
    end = {"timestamp-ms": metadata.json["last-updated-ms"]}
    log = chain(metadata.snapshot_log, [end])
    yield from (entry["snapshot-id"] for entry, successor in pairwise(log) if successor["timestamp-ms"] > cut_off)
    # Some libraries clear the log when they replace a table. The last commit before the cut-off is then taken for the
    # head of that time.
    if next(iter(metadata.snapshot_log), end)["timestamp-ms"] > cut_off:
        no_commits = {*metadata.labelled(is_published), metadata.ref_id(GUARD_TAG)}
        old = (header for header in metadata.snapshots.headers() if header.timestamp_ms <= cut_off)
        commits = [header for header in old if header.id not in no_commits]
        on_main = ancestor_headers(metadata, metadata.ref_id(MAIN))
        if commits and all(header.timestamp_ms > cut_off for header in on_main):
            yield max(commits, key=lambda header: header.timestamp_ms).id


def _published_since(metadata: Metadata, cut_off: float) -> Iterator[int]:
    """The clean snapshots that a tag or a mirror has shown since the cut-off.

    They need not form a chain. A ref leaves one when the next is committed, or else the next for that same ref.
    """
    records = metadata.snapshots.records_of(metadata.labelled(is_published))
    clean = sorted(map(Snapshot.of, records), key=lambda snapshot: snapshot.sequence_number)
    by_ref = defaultdict(list)
    for snapshot in clean:
        if published := PublishedFor.of(snapshot):
            by_ref[published.branch, published.tag].append(snapshot)
    for series in (clean, *by_ref.values()):
        yield from (snapshot.id for snapshot, successor in pairwise(series) if successor.timestamp_ms > cut_off)


def _ref_setting(ref: Json, key: str, default: float) -> float:
    return default if ref.get(key) is None else int(ref[key])
