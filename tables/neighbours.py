"""The other tables that may have a claim to a table's files. `files/deletion.py` decides with what is found here.

eqdv looks at every entry in the table's namespace and in the namespaces of the run's other tables, at the entry
that the table's location is named after, and at any that the catalog finds by that location. Each entry's location is
off limits. Reading an entry's manifests costs more, so that is done only if it is likely to need the files:

- it has the table's UUID, or is a mirror of the table;
- a file lies in one of its write paths;
- it has most of the table's columns, and either shows signs of imported files or is small.
"""

import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyiceberg.catalog import Catalog

from eqdv.tables.catalog_entries import EntrySummary, KnownEntries, column_names, location_by_pointer
from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.base import CatalogTable
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.catalogs.names import Identifier, format_name
from eqdv.tables.common.errors import Code, EqdvError, as_eqdv_error
from eqdv.tables.common.text import some_of
from eqdv.tables.common.threads import in_threads
from eqdv.tables.files import deletion
from eqdv.tables.files.deletion import Decision, OtherTable
from eqdv.tables.files.spelling import is_within, resolved_folder
from eqdv.tables.files.table_folders import TableFolders
from eqdv.tables.patterns import catalog_of
from eqdv.tables.reachable import NeededFiles
from eqdv.tables.spec.metadata import Metadata
from eqdv.tables.spec.metadata_log import deletes_after_commit, is_metadata_file, unlogged_by_next_commit
from eqdv.tables.table import Table

_log = logging.getLogger(__name__)

# How many manifests and manifest lists, in all, are read from tables that only resemble this one.
EXPIRY_BUDGET, ORPHANS_BUDGET = 1_000, 20_000
_CATALOG_THREADS = 8
# What storage showed of a folder is used for this long.
_FOLDERS_FRESH_SECONDS = 3600.0
# Trino, and Java with `unique-table-location`, add this to a table's name to make its folder's.
_UNIQUE_SUFFIX = re.compile(r"-[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}$")

# What is known of each catalog, by its name: for the last few runs over many tables, and for each lone table.
_RUNS_REMEMBERED = 4
_known_by_run: OrderedDict[str, dict[str, KnownEntries]] = OrderedDict()
_known_by_table: "WeakKeyDictionary[CatalogTable, dict[str, KnownEntries]]" = WeakKeyDictionary()
_folders_by_table: "WeakKeyDictionary[CatalogTable, tuple[float, str, TableFolders]]" = WeakKeyDictionary()
_lock = threading.Lock()


class _Entry(NamedTuple):
    # As messages show it.
    name: str
    catalog: Catalog
    identifier: Identifier
    summary: EntrySummary


class Neighbours:
    """The other catalog entries around one version of a table. Make a new one for each deletion.

    Methods raise EqdvError if a catalog or a store fails. What eqdv has no right to see, or finds damaged, cannot stop
    every other table in the namespace for good, so it goes into `unseen`.
    """

    def __init__(
        self, table: Table, metadata: Metadata, budget: int = EXPIRY_BUDGET, *, locations_only: bool = False
    ) -> None:
        """`locations_only` is for a caller that runs often. It reuses listings, and reads pointers where it can."""
        self._table = table
        self._metadata = metadata
        self._budget = budget
        self._locations_only = locations_only
        # Where other entries' metadata files are read. Without it, only their pointers are.
        self._storage = None if locations_only else table.storage
        self._known = cache(partial(_known_entries, table))
        self._hash = cache(NeededFiles().hash)
        self._connections: list[connect.Connection] = []
        # For each namespace or table that could not be looked at, the reason.
        self.unseen: dict[str, EqdvError] = {}

    def decide(self, paths: Sequence[str]) -> Decision:
        """Which of these files, that the table no longer needs, may be deleted."""
        if not paths:
            return Decision([], {})
        return deletion.decide(self._metadata, paths, list(self._other_tables()), self._owners_in_storage)

    def owner_of(self, folder: str) -> str | None:
        """Words for another table whose location holds a folder, if there is one."""
        names = (entry.name for entry in self._entries if is_within(folder, entry.summary.location))
        return next(names, None) or self._owners_in_storage([folder]).get(folder)

    def sharing(self, folder: str) -> str | None:
        """The name of an entry that may write into a folder of this table's, or that has the table's UUID."""
        for entry in self._entries:
            writes_there = any(is_within(other, folder) for other in (entry.summary.location, *entry.summary.folders))
            if writes_there or is_within(folder, entry.summary.location) or self._is_twin(entry.summary):
                return entry.name
        return None

    @property
    def warnings(self) -> list[str]:
        return [
            f"eqdv could not check whether {some_of(self.unseen)} may need this table's files. {error}"
            for error in list(self.unseen.values())[:1]
        ]

    def _other_tables(self) -> Iterator[OtherTable]:
        columns, budget = column_names(self._metadata), float(self._budget)
        for entry in sorted(self._entries, key=lambda entry: entry.summary.reading_cost):
            summary = entry.summary
            is_related = self._is_twin(summary) or self._is_lagging_mirror(summary)
            is_alike = not summary.mirror_of and 2 * len(columns & summary.columns) >= len(columns) > 0
            is_read = is_alike and (summary.has_imports or summary.reading_cost <= budget)
            if is_read and not summary.has_imports:
                budget -= summary.reading_cost
            needed_among = partial(self._needed_among, entry, is_related)
            yield OtherTable(entry.name, summary.location, summary.folders, is_related or is_read, needed_among)

    def _needed_among(self, entry: _Entry, is_related: bool, paths: Collection[str]) -> Collection[str]:
        """If its manifests cannot be read, the entry may need whatever there was a reason to ask about."""
        known, hashes = self._known(entry.catalog), list(map(self._hash, paths))
        try:
            return list(compress(paths, known.needs(entry.catalog, entry.identifier, hashes, afresh=is_related)))
        except Exception as error:
            self.unseen[entry.name] = as_eqdv_error(error)
        if is_related or (entry.summary.has_imports and self.unseen[entry.name].retryable):
            return paths
        return [path for path in paths if any(is_within(path, folder) for folder in entry.summary.folders)]

    def _is_twin(self, other: EntrySummary) -> bool:
        """Whether it is the same table, registered under a second name."""
        return other.uuid is not None and other.uuid == self._metadata.uuid

    def _is_lagging_mirror(self, other: EntrySummary) -> bool:
        """Whether it is a mirror of this table, at a snapshot that the table no longer keeps."""
        return str(self._metadata.uuid) in other.mirror_of and other.head_id not in self._metadata.snapshots

    @cached_property
    def _entries(self) -> list[_Entry]:
        this, location = self._table.catalog_table, self._metadata.table_location
        candidates = self._candidates()
        # After a run's first table, nearly all summaries are known, and threads would cost more than the lookups.
        unknown = [
            (catalog, name) for catalog, name in candidates if not self._known(catalog).has_summary(name, self._storage)
        ]
        fetched = dict(zip(unknown, in_threads(self._look_at, unknown, _CATALOG_THREADS), strict=True))
        found = (fetched[candidate] if candidate in fetched else self._look_at(candidate) for candidate in candidates)
        entries = list(filter(None, found))
        for (catalog, *identifier), pointer in this.pointers_into(location).items():
            if is_within(pointer, location):
                name = format_name(identifier if catalog == this.catalog.name else [catalog, *identifier])
                entries.append(_Entry(name, this.catalog, (), EntrySummary(location_by_pointer(pointer))))
        return [entry for entry in entries if entry.summary.location]

    def _look_at(self, candidate: tuple[Catalog, Identifier]) -> _Entry | None:
        catalog, identifier = candidate
        is_elsewhere = catalog is not self._table.catalog_table.catalog
        name = format_name((catalog.name, *identifier) if is_elsewhere else identifier)
        look = partial(self._known(catalog).summary, catalog, identifier, self._storage)
        summary = look()
        if summary and (self._is_twin(summary) or self._is_lagging_mirror(summary)):
            summary = look(afresh=True)
        if summary and summary.error:
            self.unseen[name] = summary.error
        return summary and _Entry(name, catalog, identifier, summary)

    def _candidates(self) -> list[tuple[Catalog, Identifier]]:
        """The entries to look at. Some may not exist."""
        this = self._table.catalog_table
        named = [(this.catalog, this.identifier), *self._companions()]
        found: dict[tuple[Catalog, Identifier], None] = {}
        for catalog, namespace in dict.fromkeys((catalog, identifier[:-1]) for catalog, identifier in named):
            is_home = (catalog, namespace) == (this.catalog, this.identifier[:-1])
            try:
                listed = self._known(catalog).listing(catalog, namespace, afresh=is_home and not self._locations_only)
            except EqdvError as error:
                if error.retryable:
                    raise
                self.unseen[f"the tables in {format_name(namespace)}"] = error
                listed = [name for other, name in named if other is catalog and name[:-1] == namespace]
            found |= dict.fromkeys((catalog, identifier) for identifier in listed)
        if not self._is_location_proven and (namesake := _namesake(self._metadata.table_location)):
            found[this.catalog, namesake] = None
        # Hive and Glue ignore case, so they may list this very table under another spelling.
        # Any other catalog shows that it does so by a fresh listing that lacks the spelling by which the table loads.
        is_respelled = not self._locations_only and (this.catalog, this.identifier) not in found
        spell = str.lower if is_respelled or connect.ignores_case(this.catalog) else str
        itself = (this.catalog, tuple(map(spell, this.identifier)))
        return [(catalog, name) for catalog, name in found if (catalog, tuple(map(spell, name))) != itself]

    def _companions(self) -> Iterator[tuple[Catalog, Identifier]]:
        """The run's tables. Its patterns are expanded here, since a stream starts before it has listed them all."""
        table_catalog = self._table.catalog_table.catalog
        catalogs = {table_catalog.name.lower(): table_catalog}
        for ref in self._table.companions:
            try:
                if (name := catalog_of(ref.name, ref.catalog)).lower() not in catalogs:
                    self._connections.append(connect.connection(name, ref.catalog_properties, ref.run_id))
                    catalogs[name.lower()] = self._connections[-1].catalog
                catalog = catalogs[name.lower()]
                found = self._known(catalog).matches(ref)
                yield from ((catalog, identifier) for identifier in found.tables)
                if found.error and found.error.code != Code.TABLE_NOT_FOUND:
                    raise EqdvError(found.error.code, found.error.message)
            except EqdvError as error:
                if error.retryable:
                    raise EqdvError(error.code, f"eqdv cannot tell which files {ref.name} needs. {error}") from error
                self.unseen[ref.name] = error

    def _owners_in_storage(self, folders: Sequence[str]) -> dict[str, str]:
        entry, now, location = self._table.catalog_table, self._table.clock.monotonic(), self._metadata.table_location
        known = _folders_by_table.get(entry)
        if known is None or now - known[0] > _FOLDERS_FRESH_SECONDS or known[1] != location:
            known = (now, location, TableFolders(is_location_proven=self._is_location_proven))
            _folders_by_table[entry] = known
        owners = known[2].owners(self._table.storage, self._metadata, folders)
        if known[2].refusal:
            self.unseen["a table in the same location"] = known[2].refusal
        return owners

    @cached_property
    def _is_location_proven(self) -> bool:
        """Whether the catalog's warehouse has this location for the table's name, which no owner can forge."""
        entry = self._table.catalog_table
        # A REST catalog's warehouse is often a name, and not a folder.
        if not re.match(r"/|\w+:/", warehouse := str(entry.catalog.properties.get("warehouse"))):
            return False
        location = _UNIQUE_SUFFIX.sub("", (resolved_folder(self._metadata.table_location) or "").removesuffix("/"))
        *namespace, name = entry.identifier
        parents = {separator.join(namespace) + suffix for separator in "/." for suffix in ("", ".db")}
        is_plain = not any("/" in part for part in entry.identifier)
        return is_plain and any(location == f"{resolved_folder(warehouse)}{parent}/{name}" for parent in parents)


def _known_entries(table: Table, catalog: Catalog) -> KnownEntries:
    with _lock:
        if companions := table.companions:
            known = _known_by_run.setdefault(companions[0].run_id, {})
            _known_by_run.move_to_end(companions[0].run_id)
            if len(_known_by_run) > _RUNS_REMEMBERED:
                _known_by_run.popitem(last=False)
        else:
            known = _known_by_table.setdefault(table.catalog_table, {})
        return known.setdefault(catalog.name.lower(), KnownEntries(table.clock))


def delete_unlogged_versions(table: Table, base: Metadata) -> None:
    """Deletes the metadata files that a commit on `base` has pushed out of the log, if the table asks for that.

    A REST catalog does so itself. This runs after the commit, so it never raises.
    """
    if not (deletes_after_commit(base) and isinstance(table.catalog_table, MetastoreTable)):
        return
    try:
        paths = list(filter(is_metadata_file, unlogged_by_next_commit(base)))
        deletion.delete(table.storage, Neighbours(table, base, locations_only=True).decide(paths))
    except Exception as error:
        _log.info("The old metadata files of %s were left in place. %s", table.name, as_eqdv_error(error))


def _namesake(location: str) -> Identifier | None:
    """The table to which a catalog would have given this location. A table that was registered again keeps it."""
    *_, namespace, name = ["", "", *location.rstrip("/").split("/")]
    identifier = (namespace.removesuffix(".db"), _UNIQUE_SUFFIX.sub("", name))
    return identifier if all(re.fullmatch(r"\w+", part) for part in identifier) else None
