"""The catalog as eqdv meets it: rivals act between its requests, and a commit's reply may be lost, late or wrong.

The REST catalog is Java's own handler, called in place of a socket.
"""

import io
import json
import re
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlsplit

import requests
import urllib3

from support.history import hooks
from support.history.world import MAIN
from support.jvm import iceberg
from support.oracle import Table, local_path

OK, CONFLICT, UNKNOWN, BAD_REQUEST, REFUSAL = "ok", "conflict", "unknown", "bad request", "refusal"
NOW, LATE, NEVER = "now", "late", "never"
# When a commit is applied, and what eqdv is told. A gateway that repeats a request gets a conflict or a refusal.
FATES = [
    *((NOW, reply) for reply in (CONFLICT, CONFLICT, UNKNOWN, BAD_REQUEST, REFUSAL)),
    *((LATE, reply) for reply in (UNKNOWN, BAD_REQUEST)),
    *((NEVER, reply) for reply in (UNKNOWN, REFUSAL)),
]
BEFORE_SWAP, BEFORE_REPLY = "before the swap", "before the reply"
# A run's third look is the first after its plan.
MOMENTS = ["at look 2", "at look 3", "at look 3", "at look 4", BEFORE_SWAP, BEFORE_SWAP, BEFORE_REPLY, BEFORE_REPLY]

_ERRORS = {
    CONFLICT: (409, "CommitFailedException"),
    UNKNOWN: (504, "CommitStateUnknownException"),
    BAD_REQUEST: (400, "CommitStateUnknownException"),
    REFUSAL: (403, "ForbiddenException"),
}


def _error(status, kind):
    return status, {"error": {"message": kind, "type": kind, "code": status}}


class Network:
    """Stands for the warehouse in `support.product.eqdv`."""

    def __init__(self, world):
        self._world, self._warehouse = world, world.table.warehouse
        self.name = self._warehouse.name if world.setup.catalog == "sql" else "rest"
        rest = {"type": "rest", "uri": "http://127.0.0.1:1"}
        self.properties = self._warehouse.properties if world.setup.catalog == "sql" else rest
        self.env = {f"PYICEBERG_CATALOG__{self.name}__{key}".upper(): value for key, value in self.properties.items()}
        self._in_flight, self.failure = [], None
        self.prepare()

    def prepare(self, rivals=(), fate=None):
        """`rivals` are (moment, function) pairs. `fate` is that of the next commit."""
        self._rivals, self._fate, self._looks = list(rivals), fate, 0

    @contextmanager
    def connected(self):
        """eqdv takes any exception for the catalog's, so one of the test's own is kept, and raised afterwards."""
        with (
            hooks.intercepting_metastore(self._guarded(self._look), self._guarded(self._commit)),
            mock.patch.object(requests.adapters.HTTPAdapter, "send", self._guarded(self._send)),
            mock.patch("time.sleep"),
        ):
            try:
                yield
            finally:
                if self.failure:
                    raise self.failure

    def _guarded(self, function):
        def guarded(*arguments, **options):
            try:
                return function(*arguments, **options)
            except Exception as error:
                self.failure = self.failure or error
                raise

        return guarded

    def deliver_late_commits(self):
        while self._in_flight:
            self._world.tell("    the late commit arrives")
            self._world.counts["late commits"] += 1
            self._apply(self._in_flight.pop(0))

    def _look(self):
        self._looks += 1
        self._let_rivals_act(f"at look {self._looks}")

    def _let_rivals_act(self, now):
        due = [act for moment, act in self._rivals if moment == now]
        self._rivals = [rival for rival in self._rivals if rival[0] != now]
        for act in due:
            self._world.tell(f"    {now}:")
            act()

    def _commit(self, swap):
        """The reply. `swap` applies the commit, and says whether it landed."""
        self.deliver_late_commits()
        self._let_rivals_act(BEFORE_SWAP)
        (when, lie), self._fate = self._fate or (NOW, None), None
        landed = when == NOW and self._apply(swap)
        if when == LATE:
            self._in_flight.append(swap)
        self._let_rivals_act(BEFORE_REPLY)
        if lie:
            self._world.counts.update(["wrong replies", f"reply: {lie}"])
            self._world.tell(f"    the commit is applied {when}, and the reply is: {lie}")
        return lie or (OK if landed else CONFLICT)

    def _apply(self, swap):
        if landed := swap():
            self._world.counts["swaps"] += 1
            self._world.observe()
        return landed

    def _send(self, adapter, request, *_, **__):
        status, body = self._answer(request)
        reply = urllib3.HTTPResponse(io.BytesIO(json.dumps(body).encode()), status=status, preload_content=False)
        return adapter.build_response(request, reply)

    def _answer(self, request):
        url = urlsplit(request.url)
        route, _, leaf = re.sub("^/v1/", "", url.path).partition("/tables/")
        name, world = f"db.{leaf}", self._world
        match request.method, route, leaf:
            case "GET", "config", "":
                return 200, {"defaults": {}, "overrides": {}}
            case "GET", "namespaces", "":
                return 200, {"namespaces": [] if "parent" in url.query else [["db"]]}
            case "GET" | "HEAD", "namespaces/db", "":
                return 200, {"namespace": ["db"], "properties": {}}
            case "GET", "namespaces/db/tables", "":
                listed = self._warehouse.java.listTables(iceberg("catalog.Namespace").of("db"))
                return 200, {"identifiers": [{"namespace": ["db"], "name": str(table.name())} for table in listed]}
            case "POST", "namespaces/db/tables", "":  # Staged, to learn the location.
                location = f"file://{self._warehouse.root}/db/{json.loads(request.body)['name']}"
                return 200, {"metadata": world.metadata | {"location": location}}
            case "POST", "namespaces/db/register", "":
                body = json.loads(request.body)
                return self._stored(self._warehouse.register(f"db.{body['name']}", body["metadata-location"]).name)
            case "GET", "namespaces/db", _ if name == world.table.name:
                self._look()
                return 200, self._shown()
            case "POST", "namespaces/db", _ if name == world.table.name:
                # eqdv asks for another table's UUID to try its rights, and that is no commit.
                is_commit = world.metadata["table-uuid"].encode() in request.body
                reply = self._commit(lambda: self._update(name, request.body)) if is_commit else CONFLICT
                return (200, self._shown()) if reply == OK else _error(*_ERRORS[reply])
            case "GET", "namespaces/db", _:
                return self._stored(name)
            case "POST", "namespaces/db", _:
                if (missing := self._stored(name))[0] != 200:
                    return missing
                reply = self._commit(lambda: self._update(name, request.body))
                return self._stored(name) if reply == OK else _error(*_ERRORS[reply])
        raise AssertionError(f"the catalog does not know {request.method} {request.url}")

    def _stored(self, name):
        """The reply to a load of any table but the world's."""
        try:
            location = Table(self._warehouse, name).metadata_location
        except iceberg("exceptions.NoSuchTableException"):
            return _error(404, "NoSuchTableException")
        except iceberg("exceptions.NotFoundException"):
            return _error(404, "NotFoundException")
        return 200, {"metadata-location": location, "metadata": json.loads(local_path(location).read_bytes())}

    def _update(self, table, body):
        request = iceberg("rest.requests.UpdateTableRequestParser").fromJson(body.decode())
        name = iceberg("catalog.TableIdentifier").parse(table)
        try:
            iceberg("rest.CatalogHandlers").updateTable(self._warehouse.java, name, request)
        except (iceberg("exceptions.CommitFailedException"), iceberg("exceptions.ValidationException")):
            return False
        return True

    def _shown(self):
        world = self._world
        if world.setup.catalog == "rest":
            return {"metadata-location": world.location, "metadata": world.metadata}
        head = [{k: v for k, v in world.kept[world.heads[MAIN]].items() if k != "parent-snapshot-id"}]
        logs = {"snapshot-log": world.metadata["snapshot-log"][-1:], "metadata-log": []}
        narrow = world.metadata | logs | {"snapshots": head}
        path = self._warehouse.root.parent / world.location.rpartition("/")[2]
        path.write_text(json.dumps(narrow))
        return {"metadata-location": path.as_uri(), "metadata": narrow}
