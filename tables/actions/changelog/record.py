"""What a changelog says about itself, and what its source says about it. Both are table properties.

The log's record has its position. Each append renews the record in the same commit, so the events and the position
cannot disagree, and neither compaction nor expiry can lose the position. The source only names its logs, so that
logging costs it no further commit, and every expiry finds them.
"""

import json
from typing import NamedTuple, get_type_hints

from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.base import CatalogTable
from eqdv.tables.catalogs.names import Identifier, format_name, parse_name
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.history import BEGINNING, ancestor_headers, ancestors, listed_path
from eqdv.tables.properties import CHANGELOG_OF, LOGGED_TO
from eqdv.tables.spec.metadata import Json, Metadata, Snapshot
from eqdv.tables.spec.updates import set_properties
from eqdv.tables.staging.progress import is_empty_commit, keeps_rows

_VERSION = 1


def may_have_events(snapshot: Snapshot) -> bool:
    """Whether the feed may have events for a commit. A trim is maintenance, yet it changes its own branch's rows."""
    return not (keeps_rows(snapshot) or is_empty_commit(snapshot))


class ChangelogRecord(NamedTuple):
    # The source's catalog and name, as in a mirror's record.
    catalog: str
    table: str
    table_uuid: str
    branch: str
    # The source's head when the log was created, and the last snapshot that is logged. BEGINNING is the empty table.
    start_snapshot_id: int
    logged_snapshot_id: int
    logged_sequence_number: int
    # The log's last append. They show if the log itself has been rolled back.
    append_snapshot_id: int = 0
    append_sequence_number: int = 0

    @classmethod
    def of(cls, log: Metadata) -> "ChangelogRecord | None":
        """The record in a table's properties, or None if the table is no changelog."""
        return log.setting(CHANGELOG_OF, lambda text: cls(**_parse(text, get_type_hints(cls))), None)

    @property
    def text(self) -> str:
        return _format(self._asdict())

    def resume_id(self, source: Metadata) -> int | None:
        """The snapshot after which the log goes on, or None if the branch's history no longer has one.

        That is the last logged snapshot, unless a rollback has discarded it and only commits that changed no row.
        """
        if self.logged_snapshot_id == BEGINNING:
            _, has_expired = listed_path(source, self.branch) if self.branch in source.refs else ([], False)
            return None if has_expired else BEGINNING
        on_branch = {header.id for header in ancestor_headers(source, source.ref_id(self.branch))}
        for snapshot in ancestors(source, source.snapshot(self.logged_snapshot_id)):
            if snapshot.id in on_branch:
                return snapshot.id
            if may_have_events(snapshot):
                break
        return None


class AnnouncedLog(NamedTuple):
    """A source's note of one of its changelogs."""

    # The name starts with a catalog only if the log is in another than its source.
    name: str
    is_in_other_catalog: bool

    @property
    def key(self) -> str:
        return f"{LOGGED_TO}.{self.name}"

    def announce(self, source: Metadata) -> list[Json]:
        """The updates that add this note to a source, if it is not there yet."""
        text = _format(self._asdict())
        return [] if source.properties.get(self.key) == text else [set_properties({self.key: text})]

    def full_name(self, source: CatalogTable) -> Identifier:
        """The name with its catalog, so that a nested namespace's first level is not taken for one."""
        parts = parse_name(self.name)
        return parts if self.is_in_other_catalog else (source.catalog.name, *parts)

    def entry(self, source: CatalogTable) -> CatalogTable:
        """The log's catalog entry, which need not exist. Raises if this process does not know that catalog."""
        full_name = self.full_name(source)
        entry, _ = connect.entry_beside(source, format_name(full_name))
        if entry.identifier != full_name[1:]:
            raise EqdvError(Code.CONFIGURATION, f"No catalog named {full_name[0]} is configured here.")
        return entry


def announced_logs(source: Metadata) -> list[AnnouncedLog]:
    """The changelogs that have been started for a table. Some may have been dropped since."""

    def parse(text: str) -> AnnouncedLog:
        return AnnouncedLog(**_parse(text, get_type_hints(AnnouncedLog), {"is-in-other-catalog": False}))

    keys = sorted(key for key in source.properties if key.startswith(f"{LOGGED_TO}."))
    return [log for key in keys if (log := source.setting(key, parse, None))]


def _format(fields: Json) -> str:
    return json.dumps({"version": _VERSION, **{name.replace("_", "-"): value for name, value in fields.items()}})


def _parse(text: str, types: dict[str, type], defaults: Json | None = None) -> Json:
    stored = json.loads(text)
    if isinstance(stored, dict) and stored.get("version", _VERSION) != _VERSION:
        raise ValueError("a newer release of eqdv wrote it")
    values = (defaults or {}) | (stored if isinstance(stored, dict) else {})
    fields = {name: values.get(name.replace("_", "-")) for name in types}
    if not all(isinstance(fields[name], expected) for name, expected in types.items()):
        raise ValueError("it is not the record of a changelog")
    return fields
