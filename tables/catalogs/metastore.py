"""Catalogs that hold only a pointer to the metadata file, which the client writes."""

import gzip
import logging
import re
import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import NoSuchNamespaceError

from eqdv.tables.catalogs.base import (
    REFUSAL,
    CatalogTable,
    CommitConflict,
    CommitRefused,
    CommitStateUnknown,
    NoSuchTable,
)
from eqdv.tables.catalogs.credentials import renew_credentials
from eqdv.tables.catalogs.document_budget import DocumentBudget
from eqdv.tables.catalogs.names import Identifier, format_name
from eqdv.tables.catalogs.table_settings import with_table_settings
from eqdv.tables.common.clock import Clock
from eqdv.tables.common.commit_count import note_commit
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.files.deletion import discard
from eqdv.tables.files.locations import metadata_location
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.documents import encode_document
from eqdv.tables.spec.metadata import Json, Metadata
from eqdv.tables.spec.updates import apply_updates

_log = logging.getLogger(__name__)


class MetastoreTable(CatalogTable):
    # Set where a writer can move the pointer without comparing it, and so erase a commit of ours.
    overwrite_remedy: str | None = None

    def __init__(self, catalog: MetastoreCatalog, identifier: Identifier, clock: Clock) -> None:
        self.identifier = identifier
        self.storage = Storage({"": catalog.properties}, renew=self._renew, clock=clock)
        self.catalog: MetastoreCatalog = catalog
        self._full_name = (catalog.name, *identifier)
        self._loaded: Metadata | None = None
        self._budget = DocumentBudget()
        # The locations before and after our last commit, until a later one shows whether it was built on.
        self._moved: tuple[str, str] | None = None

    @abstractmethod
    def read_pointer(self) -> str:
        """The current metadata location. Raises NoSuchTable."""

    @abstractmethod
    def move_pointer(self, old: str, new: str) -> None:
        """Sets the metadata location to `new` if it is `old`. Raises what `swap` does.

        Any other error leaves the outcome unknown. A CommitConflict or CommitRefused lists `new` among its files,
        unless it is certain that the catalog never pointed to it.
        """

    @abstractmethod
    def create_entry(self, metadata: Metadata) -> None:
        """Creates the catalog's entry for a metadata file. Raises the client library's errors."""

    def default_location(self) -> str:
        return self.catalog._get_default_warehouse_location(".".join(self.identifier[:-1]), self.identifier[-1])

    def place(self) -> str:
        try:
            return self.default_location()
        except NoSuchNamespaceError as error:
            raise self.no_namespace() from error
        except ValueError as error:
            raise EqdvError(
                Code.CONFIGURATION,
                f"The catalog {self.catalog.name} has no place for the table {format_name(self.identifier)}. "
                "Give the namespace a location, or the catalog a warehouse.",
            ) from error
        except Exception as error:
            raise self.failure(error) from error

    def register(self, metadata: Metadata) -> None:
        try:
            self.create_entry(metadata)
        except Exception as error:
            raise self.failure(error) from error
        note_commit(format_name(self.identifier))

    def turn(self, base: Metadata) -> AbstractContextManager[None]:
        """Holds the catalog's lock on the table during a commit, if the catalog has locks."""
        return nullcontext()

    def _load(self) -> Metadata:
        location, metadata = self._pointer(), self._loaded
        while metadata is None or metadata.location != location:
            try:
                metadata = self._loaded = self._read(location)
            except EqdvError as error:
                # Writers may delete old metadata files as they commit.
                if not error.may_be_missing or location == (location := self._pointer()):
                    raise
            else:
                self._grant(metadata.properties)
                self._report_overwrite(metadata)
        return metadata

    def _storage_settings(self) -> Mapping[str, Any]:
        return self.catalog.properties

    def _grant(self, table_properties: Mapping[str, str]) -> None:
        settings, self.ignored_properties = with_table_settings(self._storage_settings(), table_properties)
        self.storage.grant({"": settings})

    def _renew(self) -> None:
        renew_credentials(self.catalog)
        self._grant(self._loaded.properties if self._loaded else {})

    def _read(self, location: str) -> Metadata:
        with self._budget.reserved():
            return Metadata.parse(self._budget.measured(self.storage.read(location)), location, self._full_name)

    def _report_overwrite(self, metadata: Metadata) -> None:
        if self._moved and metadata.location != self._moved[1]:
            if _skips(metadata, *self._moved):
                message = "Another writer overwrote eqdv's commit to %s, which has to be made again. %s."
                _log.warning(message, format_name(self.identifier), self.overwrite_remedy)
            self._moved = None

    def _pointer(self) -> str:
        try:
            return self.read_pointer()
        except (NoSuchTable, EqdvError):
            raise
        except Exception as error:
            raise self.failure(error) from error

    def swap(self, base: Metadata, updates: Sequence[Json]) -> None:
        document = apply_updates(base, updates, self.checked_now_ms(base))
        zipped = base.properties.get("write.metadata.compression-codec", "").lower() == "gzip"
        version = re.match(r"(\d+)-", base.location.rpartition("/")[2])
        name = f"{int(version[1]) + 1 if version else 0:05d}-{uuid.uuid4()}{'.gz' * zipped}.metadata.json"
        location = metadata_location(base, name)
        with self._budget.reserved():
            data = encode_document(document)
            self._write_and_point_to(base, location, gzip.compress(data, compresslevel=3) if zipped else data)
        if self.overwrite_remedy and self._is_overwritten(base.location, location):
            raise CommitStateUnknown(f"another writer overwrote it. {self.overwrite_remedy}", [location])

    def _write_and_point_to(self, base: Metadata, location: str, data: bytes) -> None:
        with self.turn(base):
            try:
                self.storage.write(location, data)
                self.move_pointer(base.location, location)
            except (CommitConflict, CommitRefused) as failure:
                if location not in failure.files:
                    discard(self.storage, [location])
                raise
            except EqdvError:
                discard(self.storage, [location])
                raise
            except Exception as error:
                raise CommitStateUnknown(cause(error), [location]) from error

    def _is_overwritten(self, old: str, new: str) -> bool:
        """Whether another writer has erased the commit. Only one already under way can, so one check catches most."""
        self._moved = (old, new)
        with suppress(NoSuchTable, EqdvError):
            return self._pointer() != new and _skips(self.load(), old, new)
        return False

    def keeps_refs(self) -> bool:
        return True

    def failure(self, error: BaseException) -> EqdvError:
        """The EqdvError for a client's error that certainly changed nothing."""
        reason = cause(error)
        if REFUSAL.search(reason):
            return self._request_failed(
                Code.ACCESS_DENIED,
                f"The catalog {self.catalog.name} refuses access: {reason}. Check the credentials and grants.",
            )
        message = f"The catalog {self.catalog.name} failed: {reason}. Check it, and run again."
        return self._request_failed(Code.CATALOG, message)


def _skips(metadata: Metadata, old: str, new: str) -> bool:
    """Whether the metadata descends from `old` by another way than `new`."""
    line = [*(entry["metadata-file"] for entry in metadata.json.get("metadata-log") or []), metadata.location]
    return old in line[:-1] and new not in line
