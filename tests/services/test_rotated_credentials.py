"""A running stream takes up the credentials that someone has changed in `.pyiceberg.yaml`."""

import json
import os
import secrets
import threading
from contextlib import closing, contextmanager

import psycopg2
import pytest

from eqdv.pipeline import Stream
from eqdv.pipeline.api.runs import RunRequest
from eqdv.tables.settings import Settings
from eqdv.tables.table import TableRef
from eqdv.transforms.scheduler.options import RunOptions
from support.fleet import ROWS, with_backlog
from support.services.postgres import PASSWORD, USER
from support.services.warehouses import only
from support.streams import Witness, eventually


@pytest.fixture
def configure(service_warehouse, tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))

    def write(changes):
        lines = (f"    {name}: {json.dumps(value)}" for name, value in (service_warehouse.properties | changes).items())
        (tmp_path / "next").write_text("\n".join(["catalog:", "  default:", *lines]))
        os.replace(tmp_path / "next", tmp_path / ".pyiceberg.yaml")

    return write


@contextmanager
def outlasting_a_rotation(warehouse, **settings):
    """The first block revokes the credentials, and the function that it is given must lead to a recovery."""
    table, seen = with_backlog(warehouse, f"{warehouse.namespace}.t"), Witness()
    options = RunOptions(streaming=True, poll_interval=0.1)
    request = RunRequest([TableRef(f"{warehouse.namespace}.t*")], Settings(**settings), options)
    with Stream(request, seen, threading.Event()) as stream:
        seen.nth(1, table.name)

        def await_refusal():
            table.upsert(["id"], [(2, "b")])
            assert eventually(lambda: stream.summary().failures.get(table.name)).code == "access-denied"

        yield await_refusal
        eventually(lambda: not table.equality_deletes() and not stream.summary().failures)
    assert table.rows() == ROWS


@only("rest-s3", "postgres-s3", "glue")
def test_a_new_key_for_the_storage(service_warehouse, s3_server, configure):
    old, new = s3_server.add_key(), s3_server.add_key()
    configure(old.properties)
    with outlasting_a_rotation(service_warehouse, mirror=f"{service_warehouse.namespace}.mirror") as await_refusal:
        s3_server.revoke_key(old)
        await_refusal()
        configure(new.properties)


@only("postgres")
def test_a_new_user_for_the_database(service_warehouse, postgres_server, configure):
    old, new = (f"user_{secrets.token_hex(4)}" for _ in range(2))

    def execute(statement):
        with closing(psycopg2.connect(postgres_server.uri.replace("+psycopg2", ""))) as database:
            database.autocommit = True
            database.cursor().execute(statement)

    for user in (old, new):
        execute(f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD 'dummy-of-{user}'")
    uris = [postgres_server.uri.replace(f"{USER}:{PASSWORD}", f"{user}:dummy-of-{user}") for user in (old, new)]
    configure({"uri": uris[0]})
    with outlasting_a_rotation(service_warehouse) as await_refusal:
        execute(f"ALTER ROLE {old} PASSWORD 'dummy-revoked'")
        execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{old}'")
        await_refusal()
        configure({"uri": uris[1]})


@only("rest")
def test_a_new_token_for_the_rest_catalog(service_warehouse, catalog_proxy, configure):
    def has_old_token(request):
        return request.headers["Authorization"] == "Bearer dummy-old"

    configure({"token": "dummy-old"})
    with outlasting_a_rotation(service_warehouse) as await_refusal:
        catalog_proxy.respond(401, when=has_old_token, times=10**6)
        await_refusal()
        configure({"token": "dummy-new"})
