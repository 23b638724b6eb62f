"""S3 behind a proxy: requests, failures, encryption, credentials and remote signing."""

import base64
import json
import random
import secrets
from urllib.parse import parse_qs

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from eqdv.tables.common.errors import Code, EqdvError
from eqdv.tables.files.storage import Storage
from support import stores
from support.product import convert, convert_and_compare
from support.races import changed_table
from support.services.proxy import Reply, serving
from support.services.s3 import BUCKET, READ_ONLY, READ_WRITE, Key
from support.services.s3_proxy import refusal, s3_proxy
from support.services.warehouses import only
from support.stores import DATA, code_of

CUSTOMER_KEY = base64.b64encode(bytes(range(32))).decode()
SSE = "x-amz-server-side-encryption"


@pytest.fixture
def proxy(s3_server):
    with s3_proxy(s3_server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def access(s3_server, proxy):
    return lambda more=(), key=READ_WRITE: {
        "": s3_server.properties(key) | {"s3.endpoint": proxy.endpoint, **dict(more)}
    }


@pytest.fixture(params=["obstore", "boto"])
def path(request, s3_server):
    return s3_server.location(secrets.token_hex(6) + "\x7f" * (request.param == "boto"))


def test_settings_may_end_in_a_newline_as_a_mounted_secret_does(access, path):
    storage = Storage({"": {name: f"{value}\n" for name, value in access()[""].items()}})
    storage.write(path, b"rows")
    assert storage.read(path) == b"rows"


@pytest.mark.parametrize(
    ("size", "methods"),
    [(len(DATA), ["GET"]), (None, ["GET"] * 2), (len(DATA) - 1, ["GET"] * 2), (1 << 30, ["GET", "HEAD", "GET"])],
)
def test_a_footer_takes_one_request_if_the_size_is_right(access, proxy, path, size, methods):
    storage = Storage(access())
    storage.write(path, DATA)
    assert storage.with_file(path, lambda file: file.read_at(100, file.size() - 100), size) == DATA[-100:]
    assert [request.method for request in proxy.requests] == ["PUT", *methods]


@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (429, "TooManyRequestsException"), (500, "Oops")])
def test_throttling_and_server_errors_are_retried(access, proxy, path, status, code):
    storage = Storage(access())
    proxy.hold = lambda request: len(proxy.requests) % 2 and refusal(status, code)
    storage.write(path, b"data")
    assert storage.read(path) == b"data"
    assert [request.method for request in proxy.requests] == ["PUT", "PUT", "GET", "GET"]


@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        (refusal(503, "SlowDown"), Code.STORAGE, "HTTP 503, SlowDown"),
        (refusal(400, "ExpiredToken"), Code.ACCESS_DENIED, "ExpiredToken"),
        (refusal(403, "InvalidAccessKeyId", "No such key"), Code.ACCESS_DENIED, r"No such key\)\. Check its"),
        (refusal(403, "AccessDenied"), Code.ACCESS_DENIED, "Without s3:ListBucket"),
        (refusal(403, "AccessDenied", "Not authorized to perform: s3:ListBucket"), Code.FILE_MISSING, "is missing"),
    ],
)
def test_a_refusal_is_explained(access, proxy, path, reply, code, words):
    proxy.hold = lambda request: reply
    with pytest.raises(EqdvError, match=words) as raised:
        Storage(access({"s3.retry.num-retries": "0"})).read(path)
    assert (raised.value.code, raised.value.may_be_missing) == (code, code != Code.STORAGE)
    assert len(proxy.requests) == 1


@only("postgres-s3")
@pytest.mark.parametrize("format", ["parquet", "orc", "avro"])
def test_a_failure_in_mid_file_is_never_called_damage(service_warehouse, storage_proxy, format):
    name = f"{service_warehouse.namespace}.t"
    table = service_warehouse.create(name, {"id": "long", "v": "string"}, version=3)
    table.append([(key, random.Random(key).randbytes(2000).hex()) for key in range(200)], format=format)
    table.delete(["id"], [7])
    service_warehouse.properties["s3.retry.num-retries"] = "0"
    (data,) = table.data_files()

    def refusing_the_start(reply):
        def hold(request):
            if data.path.endswith(request.path) and int(request.range[len("bytes=") :].partition("-")[0]) < 10_000:
                return reply
            return None

        return hold

    for reply, code in [(refusal(400, "ExpiredToken"), Code.ACCESS_DENIED), (refusal(500, "Oops"), Code.STORAGE)]:
        storage_proxy.hold = refusing_the_start(reply)
        assert code_of(convert, service_warehouse, table) == code
    assert any(data.path.endswith(request.path) and request.status == 206 for request in storage_proxy.requests)
    storage_proxy.hold = lambda request: None
    convert_and_compare(service_warehouse, table)


def test_credentials_that_die_in_mid_upload_fail_it_in_a_way_that_can_be_retried(access, proxy, path):
    storage = Storage(access(key=READ_ONLY), renew=lambda: storage.grant(access()))

    def upload():
        with storage.create(path) as stream:
            stream.write(b"data")

    assert code_of(upload) == Code.STORAGE
    upload()
    assert storage.read(path) == b"data"


@pytest.mark.parametrize(
    ("settings", "algorithm", "key"),
    [
        ({"s3.sse.type": "s3"}, "AES256", None),
        ({"s3.sse.type": "KMS", "s3.sse.key": "alias/dummy"}, "aws:kms", "alias/dummy"),
        ({"s3.sse.type": "dsse-kms"}, "aws:kms:dsse", None),
        ({"s3.server-side-encryption": "aws:kms", "s3.sse-kms-key-id": "alias/dummy"}, "aws:kms", "alias/dummy"),
        ({"s3.sse.type": "none"}, None, None),
    ],
)
def test_every_upload_asks_for_the_configured_encryption(access, proxy, path, settings, algorithm, key):
    """SeaweedFS has no KMS here, so the proxy refuses each upload once it has seen how it starts."""
    proxy.hold = lambda request: refusal(403, "AccessDenied")
    storage = Storage(access(settings))

    def stream():
        with storage.create(path) as stream:
            stream.write(bytes(9 << 20))

    assert code_of(storage.write, path, b"data") == code_of(stream) == Code.ACCESS_DENIED
    asked = [(sent.method, sent.headers[SSE], sent.headers[f"{SSE}-aws-kms-key-id"]) for sent in proxy.requests]
    assert asked == [("PUT", algorithm, key), ("POST", algorithm, key)]


def test_a_customers_key_is_needed_to_read_what_it_wrote(access, path):
    storage = Storage(access({"s3.sse.type": "custom", "s3.sse.key": CUSTOMER_KEY}))
    storage.write(path, DATA)
    assert (storage.read(path), storage.read_range(path, 70_001, 9)) == (DATA, DATA[70_001:70_010])
    assert code_of(Storage(access()).read, path) == Code.STORAGE


@only("rest-s3")
def test_a_catalogs_encryption_reaches_every_file(service_warehouse, catalog_proxy, storage_proxy):
    table = changed_table(service_warehouse, f"{service_warehouse.namespace}.t")
    catalog_proxy.vend({"s3.sse.type": "s3", "s3.endpoint": storage_proxy.endpoint}, "config")
    convert_and_compare(service_warehouse, table)
    assert {request.headers[SSE] for request in storage_proxy.requests if request.method == "PUT"} == {"AES256"}


def test_a_doubled_slash_reaches_the_store_as_it_is(access, proxy):
    proxy.hold = lambda request: Reply(200, [("ETag", '"x"')], b"")
    for key in ("a//b", "/a", "a/./b"):
        Storage(access()).write(f"s3://{BUCKET}/{key}", b"data")
        assert proxy.requests.pop().path == f"/{BUCKET}/{key}"


def test_a_listing_goes_on_past_a_key_that_obstore_cannot_name(access, s3_server):
    storage, folder = Storage(access()), s3_server.location(secrets.token_hex(6))
    paths = [f"{folder}/{name}" for name in ("a", "b\x7f", "c")]
    for path in paths:
        storage.write(path, b"data")
    assert [found.path for found in storage.list(folder)] == paths


def test_configured_keys_take_nothing_from_the_environment(access, proxy, path, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stray-dummy-token")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{proxy.endpoint}/stray")
    Storage(access({"client.session-token": "stray-dummy-token"})).write(path, b"data")
    assert [(sent.path.split("/")[1], sent.headers["x-amz-security-token"]) for sent in proxy.requests] == [
        (BUCKET, None)
    ]


def test_a_profile_is_read_and_its_role_assumed(access, proxy, path, tmp_path, monkeypatch):
    source, asked = Key("source", "source-dummy-secret"), []
    (tmp_path / "keys").write_text(f"[dummy]\naws_access_key_id={source.id}\naws_secret_access_key={source.secret}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    answer = """<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>assumed</AccessKeyId>
        <SecretAccessKey>dummy</SecretAccessKey><SessionToken>dummy-token</SessionToken>
        <Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""
    proxy.hold = lambda request: Reply(200, [("ETag", '"x"')], b"")
    role = "arn:aws:iam::123456789012:role/dummy"
    with serving(lambda request: asked.append(request) or Reply(200, [], answer.encode())) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts)
        for more, signer in [({}, "source"), ({"s3.role-arn": role}, "assumed")]:
            Storage(access({"s3.profile-name": "dummy", **more}, key=None)).write(path, b"data")
            assert f"Credential={signer}/" in proxy.requests.pop().headers["Authorization"]
    assert parse_qs(asked[0].body.decode())["RoleArn"] == [role]
    assert "Credential=source/" in asked[0].headers["Authorization"]


class _UnsignedPayload(S3SigV4Auth):
    def payload(self, request):
        return "UNSIGNED-PAYLOAD"


def sign(request):
    """As the REST spec's RemoteSignRequest and RemoteSignResult say."""
    if (request.path, request.headers["Authorization"]) != ("/v1/sign", "Bearer catalog-dummy-token"):
        return Reply(403, [], b"")
    asked = json.loads(request.body)
    signed = AWSRequest(asked["method"], asked["uri"], {name: value for name, (value,) in asked["headers"].items()})
    _UnsignedPayload(Credentials(READ_WRITE.id, READ_WRITE.secret), "s3", asked["region"]).add_auth(signed)
    headers = {name: [value] for name, value in signed.headers.items()}
    return Reply(200, [], json.dumps({"uri": asked["uri"], "headers": headers}).encode())


@only("postgres-s3")
@pytest.mark.parametrize(
    ("switch", "names"),
    [
        ({"s3.signer": "S3V4RestSigner", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}, "s3.signer"),
        ({"s3.remote-signing-enabled": "true"}, "signer"),
    ],
)
def test_a_catalog_signs_for_a_run_whose_own_key_is_useless(service_warehouse, s3_server, switch, names):
    table = changed_table(service_warehouse, f"{service_warehouse.namespace}.t")
    with serving(sign) as signer:
        properties = service_warehouse.properties
        properties |= Key("unknown", "dummy").properties | switch
        properties |= {f"{names}.uri": signer, f"{names}.endpoint": "v1/sign", "token": "wrong-dummy-token"}
        assert code_of(convert, service_warehouse, table) == Code.ACCESS_DENIED
        properties["token"] = "catalog-dummy-token"
        convert_and_compare(service_warehouse, table)
        folder = s3_server.location(secrets.token_hex(6))
        stores.names_are_opaque_and_listed_as_written(Storage({"": properties}), folder)
