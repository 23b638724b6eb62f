"""A changelog table: creating it, checking that it is this source's, and committing to it.

The log is loaded before the source, and a commit lands only if the log's position is still the one that its events
follow. So each commit of the source is logged once, however many jobs run, and wherever they are killed.
"""

import uuid
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from eqdv.tables import properties
from eqdv.tables.actions.changelog import shape
from eqdv.tables.actions.changelog.record import AnnouncedLog, ChangelogRecord, may_have_events
from eqdv.tables.actions.publish import ownership, placement
from eqdv.tables.actions.publish.lag import Published
from eqdv.tables.actions.publish.record import refusal, template_hint
from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.base import NoSuchTable
from eqdv.tables.catalogs.names import format_name, parse_name
from eqdv.tables.commits.snapshots import NewSnapshot, Operation, new_snapshot_id
from eqdv.tables.commits.transaction import Commit, Transaction, update_metadata
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.history import BEGINNING, Answer, ancestors
from eqdv.tables.spec import updates
from eqdv.tables.spec.documents import encode_document
from eqdv.tables.spec.entries import Entry
from eqdv.tables.spec.metadata import MAIN, Json, Metadata, Snapshot
from eqdv.tables.table import Table

START_AGAIN = (
    "To start again, drop the changelog and delete its folder, or give it a new name. "
    "Its readers must then start again from the new log's first snapshot of the source"
)
# In the summary of each append: the source's snapshot that the log then reaches.
_LOGGED_SNAPSHOT = "eqdv.logged-snapshot-id"
# A new format version, a new schema, the switch to that schema, and a look that finds nothing left to do.
_MOST_SCHEMA_STEPS = 4


class LogState(NamedTuple):
    """A changelog's metadata and record, and its source's metadata, which was loaded after them."""

    log: Metadata
    record: ChangelogRecord
    source: Metadata


class _LogTable(Table):
    """A table that loads only while it is the one that was found to be the log.

    A turn may take minutes, and must not commit to another table that has taken the log's name meanwhile.
    """

    checked_uuid: str | None = None

    def load(self) -> Metadata:
        if (metadata := super().load()).uuid != self.checked_uuid:
            raise EqdvError(Code.CONFLICT, f"Another table has taken the name of the changelog {self.name} meanwhile.")
        return metadata


class Changelog:
    """The changelog of one branch of a table. It need not exist yet."""

    def __init__(self, source: Table, name: str, branch: str) -> None:
        self._entry, is_elsewhere = connect.entry_beside(source.catalog_table, name)
        self.name = format_name([self._entry.catalog.name] * is_elsewhere + list(self._entry.identifier))
        self._note = AnnouncedLog(self.name, is_elsewhere)
        self.table = _LogTable(self._entry, source.clock, companions=source.companions)
        self._source = weakref.ref(source)  # A strong reference would keep the source in `_changelogs` for ever.
        self.branch = branch
        self._given_name = name

    @property
    def source(self) -> Table:
        source = self._source()
        assert source is not None, "the caller holds the source"
        return source

    def load(self) -> LogState | None:
        """None if there is no such table. Raises if the table is not this source's to append to."""
        try:
            log = self._entry.load()
        except NoSuchTable:
            return None
        return self._checked(log)

    def open(self, allowed_namespaces: str | None) -> LogState:
        """Loads the log, or creates it at the source's head. From then on, expiry keeps what is not logged."""
        state = self.load() or self._create(allowed_namespaces)
        if self._note.announce(state.source):
            self._announce()
        return state

    def follow_schema(self, state: LogState) -> LogState:
        """Gives the log its source's schema."""

        def plan(log: Metadata) -> list[Json]:
            return shape.next_schema_step(log, self._checked(log).source)

        for _ in range(_MOST_SCHEMA_STEPS):
            if not shape.next_schema_step(state.log, state.source):
                return state
            update_metadata(self.table, plan)
            state = self._checked(self.table.load())
            self._entry.describe(state.log)
        raise EqdvError(Code.CONFLICT, f"The changelog {self.name} did not take its source's schema. Run again.")

    def append(self, state: LogState, files: Sequence[Entry], through: Snapshot) -> bool:
        """Commits the events that follow the position in `state`, and moves that to `through`.

        Returns False, and deletes the files, if another job has moved the position first.
        """
        snapshot_id, base = new_snapshot_id(), ChangelogRecord.of(state.log)
        moved = state.record._replace(logged_snapshot_id=through.id, logged_sequence_number=through.sequence_number)

        def prepare(log: Metadata) -> Commit | None:
            if ChangelogRecord.of(log) != base:
                return None
            self._require_intact(log, state.record)
            record, snapshots = moved, []
            if files:
                record = moved._replace(append_snapshot_id=snapshot_id, append_sequence_number=log.next_sequence_number)
                summary, head = {_LOGGED_SNAPSHOT: str(through.id)}, log.head(MAIN)
                merged = log.last_sequence_number
                snapshots = [NewSnapshot(snapshot_id, MAIN, head, Operation.APPEND, summary, files, merge_up_to=merged)]
            # A REST catalog cannot assert a property. But whoever has logged events meanwhile has moved main.
            renewal = updates.set_properties({properties.CHANGELOG_OF: record.text})
            return Commit(snapshots, [renewal, updates.assert_ref(MAIN)])

        # This job is the log's writer, so there is no other to leave room for.
        transaction = Transaction(self.table, snapshot_id if files else None, is_urgent=True)
        transaction.drafts.adopt(entry.file.path for entry in files)
        return transaction.run(prepare).is_committed

    def status(self, state: LogState | None, now: float) -> Published:
        """The log's position, and the age of the oldest change that it lacks."""
        if state is None:
            return Published(self.name, None, None, 0.0)
        since, logged = now, state.record.logged_snapshot_id
        resume_id = state.record.resume_id(state.source)
        for snapshot in ancestors(state.source, state.source.head(self.branch)):
            if snapshot.id == resume_id:
                break
            if snapshot.sequence_number < state.record.logged_sequence_number:
                # The branch was rolled back at some time after the log's last commit.
                since = min(since, state.log.json["last-updated-ms"] / 1000)
                break
            if may_have_events(snapshot):
                since = snapshot.timestamp_ms / 1000
        return Published(self.name, state.log.ref_id(MAIN), logged, round(max(0.0, now - since), 3))

    def _checked(self, log: Metadata) -> LogState:
        source, entry, other_name = self.source.load(), self.source.catalog_table, "Give this changelog another name"
        if (record := ChangelogRecord.of(log)) is None:
            raise refusal(f"The table {self.name} exists, and eqdv did not create it as a changelog", other_name)
        logs = f"The table {self.name} logs the branch {record.branch} of {record.table}"
        if record.table_uuid != source.uuid and record.table == self.source.name:
            problem = f"The changelog {self.name} belongs to an earlier table named {record.table}, with another UUID"
            raise refusal(problem, START_AGAIN)
        if (record.table_uuid, record.branch) != (source.uuid, self.branch):
            other_uuid = "" if record.table_uuid == source.uuid else ", which has another UUID"
            raise refusal(logs + other_uuid, other_name + template_hint(record.table, source))
        if record.catalog != ownership.catalog_to_record(entry, self._entry):
            raise refusal(f"{logs} in another catalog", other_name)
        if not ownership.is_sole_heir(entry, source, parse_name(record.table)):
            raise refusal(f"{logs}, and {self.source.name} may be a second registration of that table", other_name)
        self._require_intact(log, record)
        self.table.checked_uuid = log.uuid
        return LogState(log, record._replace(table=self.source.name), source)

    def _require_intact(self, log: Metadata, record: ChangelogRecord) -> None:
        """Raises if someone else has changed the log, so that going on would lose events or keep them for ever."""
        # Without the day, another tool's compaction would mix the days, and their rows could never be removed.
        if log.specs.get(0) != [shape.DAY_FIELD] or shape.DAY_FIELD not in log.specs[log.json["default-spec-id"]]:
            problem = f"Someone else has changed the partitioning of the changelog {self.name}"
            raise refusal(problem, f"Partition it by day(_logged_at) again. {START_AGAIN}")
        # A rollback of the log leaves its record as it was.
        lineage = self.table.history(log).short_lineage(log.head(MAIN))
        last = record.append_snapshot_id
        if last and lineage.holds(last, record.append_sequence_number) is Answer.NO:
            problem = f"The changelog {self.name} was rolled back or replaced, and has lost events"
            raise refusal(problem, f"Set it back to its snapshot {last}. {START_AGAIN}")

    def _announce(self) -> None:
        update_metadata(self.source, self._note.announce)

    def _create(self, allowed_namespaces: str | None) -> LogState:
        source, entry = self.source.load(), self.source.catalog_table
        if source.format_version == 1:
            raise EqdvError(Code.UNSUPPORTED, "A changelog needs a table of format version 2 or 3. Run `eqdv upgrade`.")
        if properties.CHANGELOG_OF in source.properties:
            raise refusal(f"The table {self.source.name} is a changelog itself", "Read it as it is")
        shape.log_schema(source)
        placement.require_allowed(self._entry, entry, allowed_namespaces, "changelog")
        try:
            location = self._entry.place()
            placement.require_vacant(self._entry, location, source, "changelog")
            ownership.require_sole_claim(entry, source, self._given_name, "changelog")
            self._announce()
            self._register(location, self.source.load())
        except EqdvError:
            if state := self.load():  # Another job was faster, or only the reply was lost.
                return state
            raise
        if (state := self.load()) is None:
            raise EqdvError(Code.CONFLICT, f"The changelog {self.name} was dropped as it was created. Run again.")
        return state

    def _register(self, location: str, source: Metadata) -> None:
        """After a failure the metadata file stays, since no reply proves that the catalog has not taken it."""
        head = source.head(self.branch)
        start, number = (head.id, head.sequence_number) if head else (BEGINNING, 0)
        catalog = ownership.catalog_to_record(self.source.catalog_table, self._entry)
        record = ChangelogRecord(catalog, self.source.name, str(source.uuid), self.branch, start, start, number)
        document = shape.first_document(source, location, record, self.source.checked_now_ms(source))
        path = f"{location}/metadata/00000-{uuid.uuid4()}.metadata.json"
        self._entry.storage.write(path, encode_document(document))
        self._entry.register(Metadata(document, path))


_changelogs: "weakref.WeakKeyDictionary[Table, dict[tuple[str, str], Changelog]]" = weakref.WeakKeyDictionary()


def changelog_of(source: Table, name: str, branch: str) -> Changelog:
    """The one Changelog object for a name, which keeps its connection and caches for as long as its source is open."""
    known = _changelogs.setdefault(source, {})
    if (name, branch) not in known:
        known[name, branch] = Changelog(source, name, branch)
    return known[name, branch]
