"""What eqdv needs of a catalog.

PyIceberg supplies configuration, authentication and connections. Metadata bypasses its models, which
refuse to write format version 3 and drop fields that they don't know.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set

from pyiceberg.catalog import Catalog

from eqdv.tables.catalogs.credentials import renew_credentials
from eqdv.tables.catalogs.names import Identifier, format_name
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.locations import metadata_location
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.metadata import Json, Metadata

# How a metastore or its database says that we lack a right.
REFUSAL = re.compile(r"denied|readonly|read-only|not authorized|authentication|security token", re.IGNORECASE)


class NoSuchTable(Exception):
    pass


class UnloadableEntry(EqdvError):
    """The catalog works, and says that it cannot load this one entry as an Iceberg table."""


class CommitConflict(Exception):
    """The catalog says that another commit came first, so the commit should be retried.

    This does not prove that the commit failed: a gateway that repeats a request gets this answer for one that
    succeeded. `files` were written for the commit. The caller deletes them once the table shows that it failed.

    Some REST servers give this answer to a commit that they will never accept. `server_says` has a server's own words.
    """

    def __init__(self, files: Sequence[str] = (), *, server_says: str | None = None) -> None:
        super().__init__()
        self.server_says = server_says
        self.files = files


class CommitRefused(Exception):
    """The catalog refused, and a retry will not help. As with a conflict, only the table shows the outcome."""

    def __init__(self, error: EqdvError, files: Sequence[str] = ()) -> None:
        super().__init__(error.message)
        self.error = error
        self.files = files


class CommitStateUnknown(Exception):
    """The commit may have been applied, or may still be. `files` must stay until that is known."""

    def __init__(self, reason: str, files: Sequence[str] = ()) -> None:
        super().__init__(reason)
        self.files = files


class CatalogTable(ABC):
    """One table in a catalog."""

    catalog: Catalog
    identifier: Identifier
    storage: Storage
    # Keeps the catalog open.
    connection: object = None
    # The storage properties that the table sets and is not trusted with, as of the last load.
    ignored_properties: Set[str] = frozenset()

    def load(self) -> Metadata:
        """The current metadata. Raises NoSuchTable or EqdvError."""
        properties = self.catalog.properties
        try:
            return self._load()
        except EqdvError:
            if self.catalog.properties is properties:
                raise
        return self._load()  # The failure has made the catalog take up new credentials.

    @abstractmethod
    def _load(self) -> Metadata: ...

    def _request_failed(self, code: Code, message: str) -> EqdvError:
        """The error for a request to the catalog. Its cause may be old credentials, which this renews for the next."""
        renew_credentials(self.catalog)
        return EqdvError(code, message)

    @abstractmethod
    def swap(self, base: Metadata, updates: Sequence[Json]) -> None:
        """Commits updates that were computed from `base`, by an atomic swap of the table's metadata.

        Raises CommitConflict, CommitRefused or CommitStateUnknown. It raises EqdvError only if the updates were
        certainly not applied, because they were never sent or were rolled back.
        """

    @abstractmethod
    def keeps_refs(self) -> bool | None:
        """Whether the catalog keeps branches and tags besides main, or None if only trying tells."""

    @abstractmethod
    def rehearse(self, base: Metadata) -> str | None:
        """Tests whether the catalog would allow a commit, without changing the table. Raises EqdvError if not.

        Returns what the table's other writers must do to commit safely, if the catalog does not enforce it.
        """

    @abstractmethod
    def place(self) -> str:
        """For a table that does not exist: the location that the catalog would give it, which `storage` can write."""

    @abstractmethod
    def register(self, metadata: Metadata) -> None:
        """Create the entry, for a metadata file that has been written. Raises EqdvError, also if the name is taken."""

    @abstractmethod
    def describe(self, metadata: Metadata) -> None:
        """Where the catalog lists a table's columns itself, make them those of the current schema."""

    def checked_now_ms(self, metadata: Metadata) -> int:
        """The time, compared with the clock of the store that holds the table's metadata files."""
        return int(self.storage.checked_time(metadata_location(metadata, "")) * 1000)

    def pointers_into(self, folder: str) -> dict[Identifier, str]:
        """The other entries, in any namespace, whose metadata file may lie in a folder. Few catalogs can tell.

        Each key starts with the name of a catalog, and each value is the metadata file's location.
        """
        return {}

    def no_namespace(self) -> EqdvError:
        return EqdvError(
            Code.CONFIGURATION,
            f"The catalog {self.catalog.name} has no namespace {format_name(self.identifier[:-1])} to hold "
            f"{format_name(self.identifier)}. Create the namespace, or correct the name.",
        )
