"""A real table beside the model. Whatever eqdv commits is checked at once, with Java as the reader."""

import json
from collections import Counter
from itertools import count

import fastavro

from eqdv.tables.actions.cleanup_guard import GUARD_TAG
from support.history.mirror import Mirror
from support.history.model import EMPTY, waiting
from support.history.readers import Readers
from support.oracle import local_path
from support.publishing import HOLD, SOURCE, TAG

MAIN, STAGING = "main", "staging"
MARKER, ACTION = "equality-convert-staging-snapshot", "eqdv.action"
_DELETED, _EQUALITY = 2, 2


class World:
    def __init__(self, table, setup):
        self.table, self.setup = table, setup
        self.versions, self.heads = {EMPTY.id: EMPTY}, {}
        # Of each clean snapshot, the version that it stands for.
        self.clean, self.mirror = {}, Mirror(self)
        # The empty snapshots that the guard tag has named.
        self.guards = set()
        self.serials = count(1)
        self.story, self.counts = [], Counter()
        # What has ever been done that may excuse a stop: "moved", "rolled back", "replaced", "picked", "expired", and
        # "erased" if the metadata files that described expired snapshots are gone too.
        self.past = set()
        # The id of each snapshot that eqdv has committed, and the skips that it was asked for.
        self.commits, self.skips = [], set()
        self.network = self.stream = None
        # The other catalog entries by name, and all who read without the table's refs.
        self.other_tables, self.readers = {}, Readers()
        # What may excuse a refusal: "twin" and "mirror renamed" while they last, and "twin committed" for good.
        self.hindrances = set()
        # A slow writer's files with the function that commits them, and when the running query began.
        self.slow_write = self.query_started_ms = None
        # Whether the changelog had lost its place at its last turn. None if a wrong reply left that open.
        self.is_log_lost = False
        self._listed, self._files = {}, {}
        self._read_metadata()

    @property
    def pattern(self):
        """A pattern for which eqdv works on this table alone."""
        return "db.t*" if self.other_tables else "db.*"

    def end_query(self):
        self.readers.remove("a query")
        self.query_started_ms = None

    def tell(self, text):
        self.story.append(text)

    def name(self, snapshot_id):
        """Snapshot ids differ from one play to the next. These names don't."""
        if snapshot_id in self.clean:
            return f"c{list(self.clean).index(snapshot_id)}"
        return f"s{list(self.versions).index(snapshot_id)}" if snapshot_id in self.versions else str(snapshot_id)

    def head(self, branch):
        return self.versions[self.heads.get(branch, EMPTY.id)]

    def waiting(self):
        return list(waiting(self.head(MAIN), self.head(STAGING), self.forks))

    def unpromoted(self):
        return self.head(MAIN).due(self.head(STAGING), self.forks)

    def accept(self, *versions):
        """Takes in what another tool has done."""
        self.versions |= {version.id: version for version in versions}
        self.heads = self._read_metadata()
        assert self.kept.keys() <= {*self.versions, *self.clean, *self.guards}, (
            "an actor has not told the model of its snapshot"
        )
        self.readers.forget_broken()
        self.mirror.look()

    def observe(self):
        """Takes in what eqdv has done since the last look, and checks it."""
        kept_before, before = set(self.kept), self.heads
        self.heads = self._read_metadata()
        for snapshot_id in [id_ for id_ in self.kept if id_ not in self.versions and id_ not in self.clean]:
            if self.kept[snapshot_id]["summary"].get(ACTION) == "guard":
                assert self.heads[GUARD_TAG] == snapshot_id
                self.guards.add(snapshot_id)
            elif SOURCE in self.kept[snapshot_id]["summary"]:
                self._observe_clean(self.kept[snapshot_id])
            else:
                self._observe_snapshot(self.kept[snapshot_id], before)
        if gone := kept_before - self.kept.keys():
            self._observe_expiry(gone)
        for ref in (MAIN, STAGING, TAG, HOLD):
            if self.heads.get(ref) != before.get(ref):
                assert ref in self.heads, f"eqdv removed {ref}"
                if ref in (TAG, HOLD):
                    self._check_onward(ref, self.clean.get(before.get(ref), EMPTY), self.clean[self.heads[ref]])
                else:
                    self._check_move(ref, self.versions[before.get(ref, EMPTY.id)], self.head(ref), kept_before)
        self.mirror.look()

    def _observe_clean(self, snapshot):
        id_, source = snapshot["snapshot-id"], self.versions[int(snapshot["summary"][SOURCE])]
        self.clean[id_], rows = source, self.table.rows(id_)
        self.counts["clean beside a writer" if self.equality_deletes(source.id) else "clean"] += 1
        self.tell(f"    publishes {self.name(source.id)} as {self.name(id_)}")
        assert not self.equality_deletes(id_), "a clean snapshot has equality deletes"
        assert rows == sorted(source.rows), f"wrong rows in a clean snapshot: {_difference(rows, source.rows)}"

    def _check_onward(self, ref, old, new):
        """It goes back only with a branch."""
        holders = [self.head(branch) for branch in (MAIN, STAGING) if self.head(branch).descends_from(new)]
        is_back = old.id != new.id and old.descends_from(new)
        assert not (is_back and holders and all(head.descends_from(old) for head in holders)), f"{ref} went back"

    def _observe_expiry(self, gone):
        assert "expired by eqdv" in self.past, "eqdv removed a snapshot"
        self.counts["expiries"] += 1
        self.tell(f"    expires {' '.join(sorted(map(self.name, gone)))}")
        waiting = [version for version in self.waiting() if version.id in gone] if STAGING in self.heads else []
        lost = [change for version in waiting for change in version.parent.lacks(version)]
        assert not any(c.added or c.keys or c.rows for c in set(lost) & set(self.unpromoted())), "staged rows expired"

    def _observe_snapshot(self, snapshot, heads_before):
        id_, action = snapshot["snapshot-id"], snapshot["summary"].get(ACTION)
        parent = self.versions[snapshot.get("parent-snapshot-id", EMPTY.id)]
        through = self.versions.get(int(snapshot["summary"].get(MARKER, -1)))
        rows = self.table.rows(id_)
        if action == "promote":
            version = parent.promoted(id_, through, self.forks)
            revived = [c.number for c in parent.due(through, self.forks) if c.added and c.number in parent.discarded]
            assert not revived, f"eqdv brought back what a replacement discarded: {revived}"
        elif action == "skip":
            assert through.id in self.skips, "eqdv skipped unasked"
            version = parent.skipped(id_, through)
        elif action == "trim":
            version = parent.child(id_, rows=self._rows_after_trim(id_, parent, heads_before), is_queue=True)
        else:
            version = parent.child(id_, **({"passed": id_} if action == "init" else {}))
        self.versions[id_] = version
        if action not in ("publish", "prelude"):  # Empty snapshots, which no report counts.
            self.commits.append(id_)
        self.counts[f"commit: {action}"] += 1
        reach = f" through {self.name(through.id)}" if through else ""
        self.tell(f"    lands {self.name(id_)} on {self.name(parent.id)}: {action}{reach}")
        if action == "promote":
            staging = self.versions[heads_before[STAGING]]
            assert staging.descends_from(through), "eqdv promoted what is not on the branch"
            assert self.equality_deletes(id_) <= self.equality_deletes(parent.id), "eqdv promoted equality deletes"
        assert rows == sorted(version.rows), f"wrong rows: {_difference(rows, version.rows)}"

    def _rows_after_trim(self, id_, staging, heads):
        """Those that main will have after the next promotion."""
        return self.versions[heads.get(MAIN, EMPTY.id)].promoted(id_, staging, self.forks).rows

    def _check_move(self, ref, old, new, kept_before):
        if ref == STAGING and new.id == self.heads.get(MAIN):
            assert not any(c.added or c.keys or c.rows for c in new.lacks(old)), "init dropped staged changes"
        else:
            assert new.id not in kept_before, f"eqdv moved {ref} to an old snapshot"
            has_prelude = new.parent.id in self.kept.keys() - kept_before and self._is_prelude(new.parent.id)
            assert (new.parent.parent if has_prelude else new.parent).id == old.id, f"eqdv dropped a commit from {ref}"
            assert ref == STAGING or not new.is_queue, "eqdv trimmed the target"

    def _is_prelude(self, snapshot_id):
        return self.kept[snapshot_id]["summary"].get(ACTION) == "prelude"

    def check_files(self):
        needed = {path for id_ in self.kept for path in self.files(id_)}
        missing = sorted(path for path in needed if not local_path(path).exists())
        assert not missing, f"files are gone: {missing}"
        self.readers.check_files()

    def check_rows(self):
        rows, expected = self.table.rows(), self.head(MAIN).rows
        assert rows == sorted(expected), f"wrong rows on main: {_difference(rows, expected)}"

    def has_trace_of(self, snapshot_id):
        """Whether a snapshot or a parent has the id, or a descendant has a file that it added."""
        if any(snapshot_id in (id_, kept.get("parent-snapshot-id")) for id_, kept in self.kept.items()):
            return True
        version = self.versions[snapshot_id]
        added = self.files(snapshot_id).keys() - self.files(version.parent.id).keys()
        later = (id_ for id_ in self.kept if id_ in self.versions and self.versions[id_].descends_from(version))
        return any(added & self.files(id_).keys() for id_ in later)

    def equality_deletes(self, snapshot_id):
        return {path for path, content in self.files(snapshot_id).items() if content == _EQUALITY}

    def files(self, snapshot_id):
        """All that a snapshot needs or needed, as {location: its content in a manifest, or None}."""
        return self._files.get(snapshot_id, {})

    def _list_files(self, manifest_list):
        found = {manifest_list: None}
        for manifest in (record["manifest_path"] for record in self._records(manifest_list)):
            live = (entry["data_file"] for entry in self._records(manifest) if entry["status"] != _DELETED)
            found |= {manifest: None} | {file["file_path"]: file["content"] for file in live}
        return found

    def _records(self, location):
        if location not in self._listed:
            assert local_path(location).exists(), f"files are gone: {location}"
            with local_path(location).open("rb") as file:
                self._listed[location] = list(fastavro.reader(file))
        return self._listed[location]

    def _read_metadata(self):
        self.location = self.table.metadata_location
        self.metadata = json.loads(local_path(self.location).read_bytes())
        snapshots = sorted(self.metadata["snapshots"], key=lambda snapshot: snapshot["sequence-number"])
        self.kept = {snapshot["snapshot-id"]: snapshot for snapshot in snapshots}
        for id_ in self.kept.keys() - self._files.keys():
            self._files[id_] = self._list_files(self.kept[id_]["manifest-list"])
        # Main's own commits, as far as the snapshot log and eqdv's record still show them.
        log = {(entry["snapshot-id"], entry["timestamp-ms"]) for entry in self.metadata.get("snapshot-log", [])}
        record = json.loads(self.metadata["properties"].get("eqdv.promoted.staging.to.main", "{}"))
        self.forks = {id_ for id_, snapshot in self.kept.items() if (id_, snapshot["timestamp-ms"]) in log}
        self.forks.add(record.get("fork-snapshot-id"))
        return {name: ref["snapshot-id"] for name, ref in self.metadata["refs"].items()}


def _difference(rows, expected):
    found, wanted = Counter(rows), Counter(expected)
    return f"lost {sorted(wanted - found)}, extra {sorted((found - wanted).elements())}"
