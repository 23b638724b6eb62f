"""What a run knows of the other entries in its catalogs: where each keeps its files, and which files it needs.

A run's tables share this knowledge, so 200 tables cost 200 loads and not 40,000. Only a summary of each entry is kept,
since a table's metadata can be large. Threads share it without a lock; at worst two of them make the same request.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchNamespaceError

from eqdv.tables.catalogs import connect
from eqdv.tables.catalogs.base import CatalogTable, NoSuchTable, UnloadableEntry
from eqdv.tables.catalogs.credentials import renew_credentials
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.catalogs.names import Identifier, format_name
from eqdv.tables.common.clock import Clock
from eqdv.tables.common.errors import Code, EqdvError, as_eqdv_error, cause
from eqdv.tables.files.locations import data_folder, metadata_folder
from eqdv.tables.files.spelling import folder_of
from eqdv.tables.files.storage import Storage
from eqdv.tables.patterns import Found, find_ref
from eqdv.tables.properties import MIRROR_OF
from eqdv.tables.reachable import NeededFiles
from eqdv.tables.spec.columns import NAME_MAPPING
from eqdv.tables.spec.metadata import MAIN, Metadata
from eqdv.tables.table import Table, TableRef

FLINK_MANIFESTS = "flink.manifests.location"
# What was learnt of an entry is used for this long.
_FRESH_SECONDS = 600.0

_REFUSALS = ("denied", "forbidden", "unauthorized", "unauthorised", "not authorized", "does not support")


class EntrySummary(NamedTuple):
    """One catalog entry. If only its pointer was read, the location is inferred from that."""

    location: str
    folders: Sequence[str] = ()
    uuid: str | None = None
    columns: frozenset[str] = frozenset()
    # Whether it shows signs of files that it did not write: `add_files` leaves a name mapping, and so on.
    has_imports: bool = False
    # For a mirror, the property that names its source, and its current snapshot.
    mirror_of: str = ""
    head_id: int | None = None
    # An upper bound, more or less, on the requests that it takes to read all of its manifests.
    reading_cost: float = math.inf
    # Why the metadata could not be read.
    error: EqdvError | None = None


class _Needs(NamedTuple):
    read_at: float
    files: NeededFiles
    # Sorted.
    hashes: NDArray[np.int64]


@dataclass
class KnownEntries:
    """The entries of one catalog. Methods take the caller's connection, so that this keeps none open."""

    clock: Clock
    _matches: dict[str, tuple[float, Found]] = field(default_factory=dict)
    _listings: dict[Identifier, tuple[float, list[Identifier]]] = field(default_factory=dict)
    _summaries: dict[tuple[Identifier, bool], tuple[float, EntrySummary | None]] = field(default_factory=dict)
    _needs: dict[Identifier, _Needs] = field(default_factory=dict)

    def matches(self, wanted: TableRef) -> Found:
        """The tables that a name or a pattern stands for."""
        known = self._matches.get(wanted.name)
        if known is None or self._is_stale(known[0]) or (known[1].error and known[1].error.retryable):
            known = self._matches[wanted.name] = (self.clock.monotonic(), find_ref(wanted))
        return known[1]

    def listing(self, catalog: Catalog, namespace: Identifier, *, afresh: bool) -> list[Identifier]:
        known = self._listings.get(namespace)
        if afresh or known is None or self._is_stale(known[0]):
            before = known[1] if known else []
            known = self._listings[namespace] = (self.clock.monotonic(), tables_in(catalog, namespace))
            for dropped in set(before).difference(known[1]):
                self._needs.pop(dropped, None)
                for is_pointer_only in (True, False):
                    self._summaries.pop((dropped, is_pointer_only), None)
        return known[1]

    def has_summary(self, identifier: Identifier, storage: Storage | None) -> bool:
        """Whether `summary` can answer without a request."""
        known = self._summaries.get((identifier, storage is None))
        return known is not None and not self._is_stale(known[0])

    def summary(
        self, catalog: Catalog, identifier: Identifier, storage: Storage | None, *, afresh: bool = False
    ) -> EntrySummary | None:
        """None if there is no such table. It raises only if the catalog itself fails.

        `storage` is tried first for the metadata file, which saves a client for each entry. Without it, only a
        metastore's pointer is read.
        """
        known = self._summaries.get(key := (identifier, storage is None))
        if afresh or known is None or self._is_stale(known[0]):
            entry = connect.entry(catalog, identifier, self.clock)
            known = self._summaries[key] = (self.clock.monotonic(), _summarize(entry, storage))
        return known[1]

    def needs(self, catalog: Catalog, identifier: Identifier, hashes: Sequence[int], *, afresh: bool) -> list[bool]:
        """For each `NeededFiles.hash` of a path, whether an entry needs it. Raises if its manifests cannot be read."""
        needs = self._needs.get(identifier)
        if afresh or needs is None or self._is_stale(needs.read_at):
            # Taken out while it is in use, since a NeededFiles serves one thread at a time.
            earlier = self._needs.pop(identifier, None)
            files, read_at = earlier.files if earlier else NeededFiles(), self.clock.monotonic()
            table = Table(connect.entry(catalog, identifier, self.clock))
            needs = self._needs[identifier] = _Needs(read_at, files, _needed_hashes(table, files))
        wanted = np.asarray(hashes, np.int64)
        return list(needs.hashes.searchsorted(wanted, "left") < needs.hashes.searchsorted(wanted, "right"))

    def _is_stale(self, read_at: float) -> bool:
        return self.clock.monotonic() - read_at > _FRESH_SECONDS


def tables_in(catalog: Catalog, namespace: Identifier) -> list[Identifier]:
    """The tables of a namespace. Raises EqdvError, with the code ACCESS_DENIED if trying again would not help."""
    try:
        return [(*namespace, identifier[-1]) for identifier in catalog.list_tables(namespace)]
    except NoSuchNamespaceError:
        return []
    except Exception as error:
        renew_credentials(catalog)
        is_refusal = any(word in f"{type(error).__name__} {error}".lower() for word in _REFUSALS)
        raise EqdvError(
            Code.ACCESS_DENIED if is_refusal else Code.CATALOG,
            f"The catalog {catalog.name} cannot list {format_name(namespace)}: {cause(error)}. "
            + ("Check the grants." if is_refusal else "Check it, and run again."),
        ) from error


def column_names(metadata: Metadata) -> frozenset[str]:
    """The top-level columns that the table has ever had, in lower case."""
    return frozenset(str(column["name"]).lower() for schema in metadata.schemas for column in schema["fields"])


def location_by_pointer(pointer: str) -> str:
    """A table's location, as far as the location of its metadata file shows."""
    return folder_of(pointer).removesuffix("metadata/")


def _summarize(entry: CatalogTable, storage: Storage | None) -> EntrySummary | None:
    """The entry's owner may have put anything in its metadata, so any exception only makes it unreadable."""
    location = ""
    try:
        if isinstance(entry, MetastoreTable):
            pointer = entry.read_pointer()
            location = location_by_pointer(pointer)
            if storage is None:
                return EntrySummary(location)
            with suppress(EqdvError):
                return _summary_of(Metadata.parse(storage.read(pointer), pointer))
        return _summary_of(entry.load())
    except NoSuchTable:
        return None
    except Exception as error:
        failure = entry.failure(error) if isinstance(entry, MetastoreTable) and not location else as_eqdv_error(error)
    if failure.code == Code.CATALOG and not isinstance(failure, UnloadableEntry):
        name = format_name(entry.identifier)
        remedy = f"If only {name} fails, repair or drop that table."
        raise EqdvError(failure.code, f"eqdv cannot tell which files {name} needs. {failure} {remedy}")
    return EntrySummary(location, error=failure)


def _summary_of(metadata: Metadata) -> EntrySummary:
    properties = metadata.properties
    folders = [folder_of(metadata.location), str(properties.get(FLINK_MANIFESTS) or "")]
    for write_folder in (data_folder, metadata_folder):
        with suppress(EqdvError):
            folders.append(write_folder(metadata))
    head = metadata.snapshots.get(metadata.ref_id(MAIN) or 0)
    files = str((head.get("summary") or {}).get("total-data-files")) if head else "0"
    return EntrySummary(
        location=str(metadata.table_location),
        folders=list(filter(None, folders)),
        uuid=metadata.uuid,
        columns=column_names(metadata),
        has_imports=NAME_MAPPING in properties or str(properties.get("gc.enabled", "true")).lower() != "true",
        mirror_of=str(properties.get(MIRROR_OF, "")),
        head_id=metadata.ref_id(MAIN),
        reading_cost=2 * len(metadata.snapshots) + int(files) if files.isdecimal() else math.inf,
    )


def _needed_hashes(table: Table, files: NeededFiles) -> NDArray[np.int64]:
    """The table's own expiry may delete manifests while they are read. Then reading starts again."""
    try:
        metadata = table.catalog_table.load()
        while True:
            # A mirror's other snapshots are its purge guard, and earlier heads whose files may be gone.
            heads = {metadata.ref_id(MAIN)} if MIRROR_OF in metadata.properties else metadata.snapshots.keys()
            try:
                arrays = list(files.hashes(table, metadata, metadata.snapshots.keys() & heads))
                break
            except EqdvError as error:
                seen, metadata = metadata, table.catalog_table.load()
                if not error.may_be_missing or seen.snapshots.keys() <= metadata.snapshots.keys():
                    raise
    except NoSuchTable:
        return np.empty(0, np.int64)
    files.keep_only(metadata)
    return np.unique(np.concatenate([np.asarray(hashes, np.int64) for hashes in arrays]))
