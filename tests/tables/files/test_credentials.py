"""What goes wrong on the way to a store's credentials. Every server is a stub on loopback."""

import logging
import os

import pytest
from pyiceberg.catalog.noop import NoopCatalog

from eqdv.tables.catalogs.connect import find_table, open_catalog
from eqdv.tables.catalogs.credentials import open_renewable, renew_credentials
from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.storage import Storage
from support.services.proxy import Reply, serving
from support.services.rest_proxy import is_config, json_reply
from support.stores import code_of

HEADERS = [("Content-Range", "bytes 0-3/4"), ("ETag", '"x"'), ("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")]
DATA = Reply(206, HEADERS, b"data")
KEYS = {"s3.region": "us-east-1", "s3.access-key-id": "dummy", "s3.secret-access-key": "dummy"}
BLOB = "abfss://c@a.dfs.core.windows.net/f"
METADATA = {"format-version": 2, "location": "s3://b/t", "last-sequence-number": 0, "last-updated-ms": 0}
METADATA |= {"schemas": [{"type": "struct", "schema-id": 0, "fields": []}], "current-schema-id": 0}
METADATA |= {"partition-specs": [{"spec-id": 0, "fields": []}], "default-spec-id": 0, "table-uuid": "u"}


def recording(seen, reply=DATA):
    return serving(lambda request: seen.append(request) or reply)


@pytest.fixture
def aws_environment(tmp_path, monkeypatch):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "dummy-of-the-environment")


@pytest.mark.parametrize("key", ["f", "a//f"])
@pytest.mark.usefixtures("aws_environment")
def test_the_environments_keys_sign_for_the_configured_region(monkeypatch, key):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "other")
    with recording(seen := []) as endpoint:
        assert Storage({"": {"s3.endpoint": endpoint, "s3.region": "given"}}).read(f"s3://b/{key}") == b"data"
    key_id, _, region, *_ = seen[0].headers["Authorization"].partition("Credential=")[2].split("/")
    assert (key_id, region) == ("dummy-of-the-environment", "given")


def test_a_key_may_have_its_secret_under_the_other_name():
    with recording(seen := []) as endpoint:
        halves = {"s3.endpoint": endpoint, "s3.access-key-id": "own", "client.secret-access-key": "dummy"}
        assert Storage({"": halves}).read("s3://b/f") == b"data"
    assert "Credential=own/" in seen[0].headers["Authorization"]


@pytest.mark.parametrize("key", ["f", "a//f"])
@pytest.mark.parametrize(("status", "code"), [(403, Code.ACCESS_DENIED), (404, Code.STORAGE)])
@pytest.mark.usefixtures("aws_environment")
def test_a_role_that_cannot_be_assumed_is_no_missing_file(monkeypatch, key, status, code):
    body = b"<ErrorResponse><Error><Code>No</Code><Message>Injected</Message></Error></ErrorResponse>"
    with recording([], Reply(status, [], body)) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", endpoint)
        storage = Storage({"": {"s3.endpoint": endpoint, "s3.role-arn": "arn:aws:iam::123456789012:role/dummy"}})
        assert code_of(storage.read, f"s3://b/{key}") == code


def test_a_token_server_that_is_not_found_is_no_missing_file(monkeypatch):
    with recording(seen := [], Reply(404, [], b"")) as endpoint:
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", endpoint)
        principal = {f"adls.{name}": "dummy" for name in ("tenant-id", "client-id", "client-secret")}
        storage = Storage({"": {"adls.connection-string": f"BlobEndpoint={endpoint}", **principal}})
        assert code_of(storage.read, BLOB) == code_of(storage.delete, BLOB) == Code.STORAGE
    assert {request.path for request in seen} == {"/dummy/oauth2/v2.0/token"}


def test_a_google_token_outranks_default_credentials_of_any_kind(tmp_path, monkeypatch):
    (tmp_path / "dummy.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "dummy.json"))
    with recording(seen := []) as endpoint:
        assert Storage({"": {"gcs.service.host": endpoint, "gcs.oauth2.token": "dummy"}}).read("gs://b/f") == b"data"
    assert seen[0].headers["Authorization"] == "Bearer dummy"


def test_a_signature_stays_out_of_the_log_of_a_retry(caplog):
    replies = [Reply(202, [], b""), None]
    with serving(lambda request: replies.pop()) as endpoint, caplog.at_level(logging.DEBUG):
        Storage({"": {"adls.connection-string": f"{endpoint}?sig=dummy-signature"}}).delete(BLOB)
    assert not replies
    assert "dummy-signature" not in caplog.text


def test_a_table_that_is_dropped_before_a_renewal_leaves_the_stores_own_error():
    loads = [json_reply(200, {"metadata": METADATA})]

    def answer(request):
        if is_config(request):
            return json_reply(200, {"defaults": {}, "overrides": {}})
        return loads.pop() if loads else Reply(404, [], b"")

    with serving(answer) as uri, recording([], Reply(403, [], b"")) as endpoint:
        table = find_table(open_catalog("lake", {"uri": uri, "s3.endpoint": endpoint, **KEYS}), [("db", "t")])
        with pytest.raises(EqdvError, match="HTTP 403"):
            table.storage.read("s3://b/t/f")


@pytest.mark.parametrize("key", ["f", "a//f"])
@pytest.mark.usefixtures("aws_environment")
def test_a_server_of_ones_own_is_asked_unsigned_if_there_are_no_credentials(monkeypatch, key):
    for name in [name for name in os.environ if name.startswith("AWS_") and not name.endswith("_FILE")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("AWS_WEB_IDENTITY_TOKEN_FILE", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with recording(seen := []) as endpoint:
        assert Storage({"": {"s3.endpoint": endpoint, "s3.region": "given"}}).read(f"s3://b/{key}") == b"data"
    assert "Authorization" not in seen[0].headers


def open_then_rotate_token(home, uri, accepted, other_change=""):
    """Opens a table with the old token. Then the server accepts only the new one, which the configuration gets too."""
    configuration = f"catalog:\n  lake:\n    uri: {uri}\n    token: "
    (home / ".pyiceberg.yaml").write_text(f"{configuration}dummy-old\n")
    table = find_table(open_catalog("lake", {}), [("db", "t")])
    accepted[:] = ["dummy-new"]
    (home / ".pyiceberg.yaml").write_text(f"{configuration}dummy-new\n{other_change}")
    return table


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ("", "now uses its changed configuration"),
        ("    warehouse: another\n", "Restart the job to change warehouse."),
        ("    header.Polaris-Realm: another\n", "Restart the job to change header.polaris-realm."),
        ("  ][", "not valid YAML"),
    ],
    ids=["only the token", "also the address", "also the realm", "a damaged file"],
)
def test_a_refusal_takes_up_a_changed_token_but_no_other_catalog(tmp_path, monkeypatch, caplog, change, warning):
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    accepted, seen = ["dummy-old"], []

    def answer(request):
        seen.append(token := request.headers["Authorization"].removeprefix("Bearer "))
        if token not in accepted:
            return Reply(403, [], b"")
        return json_reply(200, {"defaults": {}, "overrides": {}} if is_config(request) else {"metadata": METADATA})

    with serving(answer) as uri:
        table = open_then_rotate_token(tmp_path, uri, accepted, change)
        for _ in range(2):
            assert code_of(table.load) == Code.ACCESS_DENIED if change else table.load().uuid == "u"
    assert ("dummy-new" in seen) == (not change)
    assert caplog.text.count(warning) == 1


def test_a_token_for_which_the_server_chooses_another_catalog_is_not_taken_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    accepted, paths = ["dummy-old"], []

    def answer(request):
        paths.append(request.path)
        if (token := request.headers["Authorization"].removeprefix("Bearer ")) not in accepted:
            return Reply(403, [], b"")
        config = {"defaults": {}, "overrides": {"prefix": token.replace("dummy", "tenant")}}
        return json_reply(200, config if is_config(request) else {"metadata": METADATA})

    with serving(answer) as uri:
        table = open_then_rotate_token(tmp_path, uri, accepted)
        assert code_of(table.load) == Code.ACCESS_DENIED
    assert not [path for path in paths if "tenant-new" in path]
    assert "gives other values of prefix" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "is_taken"),
    [
        ("AccountKey=ZHVtbXkx;AccountName=a", "AccountKey=ZHVtbXky;AccountName=a", True),
        ("AccountKey=ZHVtbXkx;AccountName=a", "AccountKey=ZHVtbXky;AccountName=b", False),
        ("http://127.0.0.1:1/a?sv=1&sig=dummy-1", "http://127.0.0.1:1/a?sv=2&sig=dummy-2", True),
        ("http://127.0.0.1:1/a?sig=dummy-1", "http://127.0.0.1:1/b?sig=dummy-2", False),
    ],
)
def test_a_connection_string_may_change_its_key_but_not_its_account(old, new, is_taken):
    configured = {"adls.connection-string": old}
    catalog = open_renewable(configured.copy, lambda properties: NoopCatalog("lake", **properties))
    configured["adls.connection-string"] = new
    renew_credentials(catalog)
    assert catalog.properties["adls.connection-string"] == (new if is_taken else old)
