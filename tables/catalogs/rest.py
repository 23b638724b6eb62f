"""The REST catalog, which applies updates itself and may vend storage credentials."""

import json
import re
import secrets
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pyiceberg.catalog.rest import Capability, Endpoints
from pyiceberg.exceptions import ForbiddenError, OAuthError
from requests import Response
from xxhash import xxh3_128_digest

from eqdv.tables.catalogs import http
from eqdv.tables.catalogs.base import (
    CatalogTable,
    CommitConflict,
    CommitRefused,
    CommitStateUnknown,
    NoSuchTable,
    UnloadableEntry,
)
from eqdv.tables.catalogs.credentials import renew_credentials
from eqdv.tables.catalogs.document_budget import DocumentBudget
from eqdv.tables.catalogs.names import Identifier, format_name
from eqdv.tables.catalogs.rest_client import RestClient
from eqdv.tables.catalogs.table_settings import with_table_settings
from eqdv.tables.common.clock import Clock
from eqdv.tables.common.commit_count import note_commit
from eqdv.tables.common.errors import Code, EqdvError, cause
from eqdv.tables.common.redaction import redacted_cause
from eqdv.tables.files.storage import Storage
from eqdv.tables.spec.documents import decode_document
from eqdv.tables.spec.metadata import Json, Metadata
from eqdv.tables.spec.updates import (
    ASSERT_REF,
    ASSERT_SHAPE,
    ASSERT_SNAPSHOT,
    ASSERTIONS,
    remove_properties,
    remove_ref,
    set_ref,
)

_NOT_MODIFIED = 304
_TOKEN_EXPIRED = (401, 419)
# Servers give these for a table of another format, and for metadata that they cannot use.
_ENTRY_REJECTED = (400, 406, 422)
# With status 500, only the text tells a missing or damaged metadata file from an outage.
_BAD_METADATA_FILE = re.compile(rb"\b(File)?NotFoundException|NoSuchKey|JsonParseException|JsonEOFException")
_REF_ACTIONS = ("set-snapshot-ref", "remove-snapshot-ref", ASSERT_REF)
_PASSING_TAG = "eqdv-required"
# Nessie adds the first to the catalog's configuration, and the second to the properties of each table.
_NESSIE_CATALOG = "nessie.is-nessie-catalog"
_NESSIE_TABLE = "nessie.catalog.content-id"


class _Loaded(NamedTuple):
    """One reply to a load. Threads share a table, so these are only ever replaced together."""

    digest: bytes
    metadata: Metadata
    # The server's name for this version. While that is current, a load gets an empty reply.
    etag: str | None
    # The catalog's properties at the time, from which the storage got its settings.
    catalog_properties: object


class RestTable(CatalogTable):
    def __init__(self, catalog: RestClient, identifier: Identifier, clock: Clock) -> None:
        self.identifier = identifier
        self.storage = Storage({"": catalog.properties}, renew=self._renew, clock=clock)
        self.catalog = self._catalog = catalog
        catalog.clock = clock
        self._path: Any = catalog._split_identifier_for_path(identifier)
        self._url = catalog.url(Endpoints.load_table, prefixed=True, **self._path)
        self._budget = DocumentBudget()
        self._loaded: _Loaded | None = None
        # A server may issue a token for one table, and accept no other for its commits.
        self._table_token: str | None = None

    def _load(self) -> Metadata:
        with self._budget.reserved():
            return self._fetch(self._last_load)

    @property
    def _last_load(self) -> _Loaded | None:
        """None if the catalog's credentials have been renewed since, so that the storage must get them too."""
        loaded = self._loaded
        return loaded if loaded and loaded.catalog_properties is self._catalog.properties else None

    def _fetch(self, known: _Loaded | None) -> Metadata:
        etag = known.etag if known else None
        try:
            reply = self._get(etag)
            if reply.status_code in _TOKEN_EXPIRED:
                self._catalog._refresh_token()
                reply = self._get(etag)
        except Exception as error:
            raise self._unanswered(error) from redacted_cause(error)
        if reply.status_code == _NOT_MODIFIED and known:
            return known.metadata
        if reply.status_code == 404:
            raise NoSuchTable
        if reply.status_code != 200:
            refusal = self._refusal(reply)
            raise UnloadableEntry(refusal.code, refusal.message) if _is_about_the_entry(reply) else refusal
        properties = self._catalog.properties
        digest, last = xxh3_128_digest(self._budget.measured(reply.content)), self._last_load
        metadata = last.metadata if last and last.digest == digest else self._accept(reply.content)
        self._loaded = _Loaded(digest, metadata, reply.headers.get("ETag"), properties)
        return metadata

    def _renew(self) -> None:
        """Only a full reply has new credentials. If the table is gone, the store's own refusal stands."""
        renew_credentials(self._catalog)
        with suppress(NoSuchTable), self._budget.reserved():
            self._fetch(None)

    def _accept(self, content: bytes) -> Metadata:
        try:
            result = decode_document(content, self._url)
            location = result.get("metadata-location") or self._url
            metadata = Metadata(result["metadata"], location, (self._catalog.name, *self.identifier)).checked()
            self._grant(result, metadata)
        except (AttributeError, KeyError, TypeError) as error:
            raise self._failure(Code.CATALOG, "its reply is not a table") from error
        except EqdvError as error:
            if content.startswith((b"{", b"\x1f\x8b")):
                raise
            raise self._failure(Code.CATALOG, "its reply is not a table") from error  # A gateway may have sent a page.
        return metadata

    def _grant(self, result: Json, metadata: Metadata) -> None:
        config = result.get("config") or {}
        shared, self.ignored_properties = with_table_settings(self._catalog.properties | config, metadata.properties)
        shared |= config
        shared["auth.manager"] = self._catalog._auth_manager  # Remote signing needs it.
        if signing := result.get("remote-signing-config"):
            shared = {"signer.endpoint": f"{self._url}/sign", **shared, "remote-signing-config": signing}
        vended = {
            credential["prefix"]: shared | credential["config"]
            for credential in result.get("storage-credentials") or []
        }
        self.storage.grant({"": shared, **vended})
        self._table_token = config.get("token")

    def swap(self, base: Metadata, updates: Sequence[Json]) -> None:
        self._commit(base, requirements(base, updates), [sent for each in updates for sent in _as_sent(base, each)])

    def place(self) -> str:
        """Asks for a staged create, which creates no table, but returns a location and any credentials for it."""
        if Capability.V1_REGISTER_TABLE not in self._catalog._supported_endpoints:
            raise EqdvError(Code.UNSUPPORTED, f"The catalog {self.catalog.name} does not offer to register tables.")
        schema = {"type": "struct", "fields": [{"id": 1, "name": "id", "type": "long", "required": False}]}
        reply = self._create(Endpoints.create_table, {"schema": schema, "stage-create": True})
        return self._accept(reply.content).table_location.rstrip("/")

    def register(self, metadata: Metadata) -> None:
        self._create(Endpoints.register_table, {"metadata-location": metadata.location})
        note_commit(format_name(self.identifier))

    def _create(self, endpoint: str, request: Json) -> Response:
        url = self._catalog.url(endpoint, **self._path)
        body = json.dumps({"name": self.identifier[-1], **request}).encode()
        try:
            reply = self._catalog._session.post(url, body, allow_redirects=False, stream=True)
        except Exception as error:
            raise self._unanswered(error) from redacted_cause(error)
        if reply.status_code == 404 and b"NoSuchNamespace" in reply.content:
            raise self.no_namespace()
        if reply.status_code != 200:
            raise self._refusal(reply)
        return reply

    def describe(self, metadata: Metadata) -> None:
        """A REST server keeps its own list of columns up to date."""

    def rehearse(self, base: Metadata) -> None:
        """Sends a commit whose requirement is false. A server checks the caller's rights first, and changes nothing."""
        nothing = str(uuid.uuid4())
        try:
            with suppress(CommitConflict):
                self._commit(base, [{"type": "assert-table-uuid", "uuid": nothing}], [remove_properties([nothing])])
        except CommitRefused as refused:
            raise refused.error from refused
        except CommitStateUnknown as unknown:
            raise self._failure(Code.CATALOG, str(unknown)) from unknown

    def _commit(self, base: Metadata, required: Sequence[Json], updates: Sequence[Json]) -> None:
        identifier = {"namespace": self.identifier[:-1], "name": self.identifier[-1]}
        body = {"identifier": identifier, "requirements": required, "updates": updates}
        replies = self._post(json.dumps(body).encode())
        last = replies[-1]
        if 200 <= last.status_code < 300:
            return
        # The answer to a repeated request does not show what became of the earlier one.
        if doubtful := list(filter(_leaves_doubt, replies)):
            raise CommitStateUnknown(_reason(doubtful[-1]))
        if last.status_code == 409:
            raise CommitConflict(server_says=_reason(last))
        if last.status_code == 400 and self._has_outgrown(base, updates):
            raise CommitConflict
        raise CommitRefused(self._refusal(last))

    def _has_outgrown(self, base: Metadata, updates: Sequence[Json]) -> bool:
        """Whether an HTTP 400 was really a conflict, judging by how the table has changed.

        A commit to another branch or an upgrade makes a new snapshot invalid, and an expiry does the same to a new ref.
        No requirement can express that, and each server words its error differently.
        """
        with suppress(NoSuchTable, EqdvError):
            now = self.load()
            named = base.snapshots.keys() & {each["snapshot-id"] for each in updates if "type" in each}
            if not named <= now.snapshots.keys():
                return True
            return (now.last_sequence_number, now.format_version) != (base.last_sequence_number, base.format_version)
        return False

    def _post(self, body: bytes) -> list[Response]:
        """Every reply that a commit got, oldest first. Its requirements make it safe to send again."""

        def send(token: str | None) -> list[Response]:
            headers = (
                {"Idempotency-Key": _uuid7(self.storage.clock.now_ms())} if self._catalog.takes_idempotency_keys else {}
            )
            auth = _bearer(token) if token else None
            try:
                # A redirect would turn the commit into a GET, which succeeds.
                reply = self._catalog._session.post(
                    self._url, body, headers=headers, auth=auth, allow_redirects=False, stream=True
                )
            except Exception as error:
                raise CommitStateUnknown(cause(error)) from redacted_cause(error)
            return [*reply.history, reply]

        replies = send(self._table_token)
        if replies[-1].status_code not in _TOKEN_EXPIRED or any(map(_leaves_doubt, replies)):
            return replies
        if loaded := self._loaded:
            self._loaded = loaded._replace(etag=None)  # The next load then brings a new token for the table.
        try:
            self._catalog._refresh_token()
        except Exception as error:
            raise CommitRefused(self._unanswered(error)) from redacted_cause(error)
        return send(None)

    def keeps_refs(self) -> bool | None:
        properties = (self._loaded.metadata if self._loaded else self.load()).properties
        is_nessie = self._catalog.properties.get(_NESSIE_CATALOG) == "true" or _NESSIE_TABLE in properties
        return False if is_nessie else None

    def _get(self, etag: str | None) -> Response:
        headers = {"Accept-Encoding": "gzip"} | ({"If-None-Match": etag} if etag else {})
        return self._catalog._session.get(self._url, headers=headers, stream=True)

    def _unanswered(self, error: Exception) -> EqdvError:
        """The error for a request that got no reply. It is retryable, unless the token server refused access."""
        denied = isinstance(error, (OAuthError, ForbiddenError))
        return self._failure(Code.ACCESS_DENIED if denied else Code.CATALOG, cause(error))

    def _refusal(self, reply: Response) -> EqdvError:
        denied = reply.status_code in (*_TOKEN_EXPIRED, 403)
        return self._failure(Code.ACCESS_DENIED if denied else Code.CATALOG, _reason(reply))

    def _failure(self, code: Code, reason: str) -> EqdvError:
        remedy = "Check the credentials and grants" if code == Code.ACCESS_DENIED else "Check it"
        return self._request_failed(
            code, f"The catalog {self._catalog.name} failed: {reason}. {remedy}, and run again."
        )


def requirements(base: Metadata, updates: Sequence[Json]) -> list[Json]:
    """The REST requirements for a commit, which say what must not have changed since `base`."""
    refs = {update["ref-name"] for update in updates if update["action"] in _REF_ACTIONS}
    added = {update["snapshot"]["snapshot-id"] for update in updates if update["action"] == "add-snapshot"}
    branches = [update for update in updates if update.get("type") == "branch"]
    if added - {branch["snapshot-id"] for branch in branches if branch["ref-name"] in base.refs}:
        # The first snapshot of a branch has no parent, and Java lets such a one set the sequence number back.
        refs |= base.refs.keys()
    unmoved = [
        {"type": "assert-ref-snapshot-id", "ref": name, "snapshot-id": base.refs.get(name, {}).get("snapshot-id")}
        for name in sorted(refs)
    ]
    if any(update["action"] == ASSERT_SHAPE for update in updates):
        unmoved += [
            {"type": "assert-current-schema-id", "current-schema-id": base.schema["schema-id"]},
            {"type": "assert-default-spec-id", "default-spec-id": base.json["default-spec-id"]},
        ]
    return [{"type": "assert-table-uuid", "uuid": base.uuid}, *unmoved] if base.uuid else unmoved


def _as_sent(base: Metadata, update: Json) -> list[Json]:
    if update["action"] == ASSERT_SNAPSHOT:
        # No requirement names a snapshot, but a server refuses to tag one that it lacks.
        return [set_ref(base, _PASSING_TAG, update["snapshot-id"], {"type": "tag"}), remove_ref(_PASSING_TAG)]
    return [] if update["action"] in ASSERTIONS else [update]


def _leaves_doubt(reply: Response) -> bool:
    # Polaris has sent this type with the status 400.
    is_refusal = 400 <= reply.status_code < 500 and b"CommitStateUnknownException" not in reply.content
    return not is_refusal or reply.status_code == 408


def _uuid7(now_ms: int) -> str:
    """A UUID of version 7, which the spec asks for: the time in milliseconds, and then random bits."""
    return str(uuid.UUID(int=now_ms << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62)))


def _bearer(token: str) -> Callable[[Any], Any]:
    def sign(request: Any) -> Any:
        request.headers["Authorization"] = f"Bearer {token}"
        return request

    return sign


def _is_about_the_entry(reply: Response) -> bool:
    """Whether a failed load will fail again until someone repairs or drops that entry."""
    if reply.status_code == 500:
        return bool(_BAD_METADATA_FILE.search(reply.content))
    return reply.status_code in _ENTRY_REJECTED


def _reason(reply: Response) -> str:
    try:
        message = decode_document(reply.content, reply.url)["error"]["message"]
    except (EqdvError, KeyError, TypeError):
        message = reply.reason
    throttled = "it is throttling requests: " * (reply.status_code == http.TOO_MANY_REQUESTS)
    return f"{throttled}HTTP {reply.status_code}, {cause(Exception(message))}"
