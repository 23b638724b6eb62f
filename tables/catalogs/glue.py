"""The AWS Glue catalog. A commit changes only the metadata pointer; columns and parameters stay as they are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectTimeoutError, ReadTimeoutError
from pyiceberg.catalog import BOTOCORE_SESSION
from pyiceberg.catalog.glue import GlueCatalog, _construct_table_input, _to_columns
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil

from eqdv.tables.catalogs.base import CommitConflict, CommitRefused, NoSuchTable
from eqdv.tables.catalogs.metastore import MetastoreTable
from eqdv.tables.catalogs.names import Identifier
from eqdv.tables.catalogs.timeouts import Timeouts
from eqdv.tables.common.clock import Clock
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.common.text import parse_boolean
from eqdv.tables.spec.documents import with_plain_arrays
from eqdv.tables.spec.metadata import Metadata


class GlueClient(GlueCatalog):
    def __init__(self, name: str, **properties: Any) -> None:
        timeouts, session = Timeouts.of(properties), botocore.session.get_session()
        session.set_default_client_config(Config(connect_timeout=timeouts.short, read_timeout=timeouts.long))
        super().__init__(name, **{BOTOCORE_SESSION: session, **properties})
        self.properties = properties
        self.glue.meta.events.register_first("needs-retry.glue", _give_up_on_silence)


def _give_up_on_silence(caught_exception: Exception | None = None, **_: Any) -> None:
    """Stops boto3 from retrying a timeout. Its ten retries suit throttling, but would multiply the wait."""
    if isinstance(caught_exception, (ConnectTimeoutError, ReadTimeoutError)):
        raise caught_exception


def _name_tags(properties: Mapping[str, Any], identifier: Identifier) -> dict[str, str]:
    """The write tags with the table's and the namespace's name, which Java's Glue catalog adds on request."""
    names = {"namespace": identifier[0], "table": identifier[-1]}
    wanted = [kind for kind in names if str(properties.get(f"s3.write.{kind}-tag-enabled")).lower() == "true"]
    return {f"s3.write.tags.iceberg.{kind}": names[kind] for kind in wanted}


class GlueTable(MetastoreTable):
    overwrite_remedy = "Take lock-impl out of that writer's catalog properties, so that it sends Glue's VersionId"

    def __init__(self, catalog: GlueCatalog, identifier: Identifier, clock: Clock) -> None:
        super().__init__(catalog, identifier, clock)
        self._catalog = catalog
        try:
            self._skip_archive = parse_boolean(str(catalog.properties.get("glue.skip-archive", "true")))
        except ValueError as error:
            message = f"The catalog {catalog.name} has a wrong glue.skip-archive: {error}."
            raise EqdvError(Code.CONFIGURATION, message) from error

    @property
    def _glue(self) -> Any:
        """The catalog's client, which is replaced when its credentials are renewed."""
        return self._catalog.glue

    def _storage_settings(self) -> Mapping[str, Any]:
        return {**self.catalog.properties, **_name_tags(self.catalog.properties, self.identifier)}

    def _get(self) -> Any:
        if len(self.identifier) != 2:
            raise NoSuchTable
        try:
            table = self._glue.get_table(DatabaseName=self.identifier[0], Name=self.identifier[1])["Table"]
        except self._glue.exceptions.EntityNotFoundException as error:
            raise NoSuchTable from error
        if "metadata_location" not in table.get("Parameters", {}):
            raise NoSuchTable
        return table

    def read_pointer(self) -> str:
        return str(self._get()["Parameters"]["metadata_location"])

    def move_pointer(self, old: str, new: str) -> None:
        try:
            table = self._get()
        except Exception as error:
            raise self.failure(error) from error
        if table["Parameters"]["metadata_location"] != old:
            raise CommitConflict
        table["Parameters"] |= {"metadata_location": new, "previous_metadata_location": old}
        try:
            self._update(table, skip_archive=self._skip_archive)
        except ClientError as error:
            reply = error.response["ResponseMetadata"]
            # The client retries by itself, and a retry of a commit that landed is refused.
            if reply.get("RetryAttempts") or reply.get("HTTPStatusCode", 500) >= 500:
                raise
            match error.response["Error"]["Code"]:
                case "ConcurrentModificationException":
                    raise CommitConflict([new]) from error
                case "OperationTimeoutException" | "InternalServiceException":
                    raise
            raise CommitRefused(self.failure(error), [new]) from error

    def create_entry(self, metadata: Metadata) -> None:
        database, name = self.identifier
        table = _construct_table_input(name, metadata.location, {}, _as_model(metadata))
        self._glue.create_table(DatabaseName=database, TableInput=table)

    def describe(self, metadata: Metadata) -> None:
        try:
            table, columns = self._get(), _to_columns(_as_model(metadata))
            if table["StorageDescriptor"].get("Columns") != columns:
                table["StorageDescriptor"]["Columns"] = columns
                self._update(table, skip_archive=self._skip_archive)
        except Exception as error:
            raise self.failure(error) from error

    def rehearse(self, base: Metadata) -> str:
        try:
            with suppress(self._glue.exceptions.ConcurrentModificationException):
                self._update(self._get(), skip_archive=True)
        except Exception as error:
            raise self.failure(error) from error
        return "A Java writer with lock-impl sends Glue no VersionId, and can overwrite commits. Let none set it."

    def _update(self, table: Any, *, skip_archive: bool) -> None:
        writable = self._glue.meta.service_model.shape_for("TableInput").members
        self._glue.update_table(
            DatabaseName=self.identifier[0],
            TableInput={key: value for key, value in table.items() if key in writable},
            VersionId=table["VersionId"],
            SkipArchive=skip_archive,
        )


def _as_model(metadata: Metadata) -> TableMetadata:
    return TableMetadataUtil.parse_obj(with_plain_arrays(metadata.json))
