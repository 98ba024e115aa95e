"""Credentials are read again before a refusal is final, and a token server's fault may pass."""

import json
import logging
import sys
import threading
from importlib.metadata import version

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support import run
from support.fetching import epoch, refusal, whole
from support.signatures import Bucket, error

JSON = {"Content-Type": "application/json"}
NEVER = "2100-01-01T00:00:00Z"


def reply(status=200, **fields):
    return status, JSON, json.dumps(fields).encode()


def in_turn(*answers):
    """Gives each answer once, and the last for ever."""
    coming = list(answers)
    return lambda _: coming.pop(0) if len(coming) > 1 else coming[0]


def accept(server, token, status=401):
    bearer = f"Bearer {token}"
    server.answers = lambda seen: seen.headers["Authorization"] != bearer and (status, {})


@pytest.fixture
def bucket(server, setenv):
    setenv(AWS_ENDPOINT_URL=server.url)
    return Bucket(server)


@pytest.fixture
def gcs(server, other, tmp_path, setenv):
    """A function that writes the key file of an account, whose token server is `other`/NAME."""
    (server.folder / "bucket").symlink_to(".")
    setenv(STORAGE_EMULATOR_HOST=server.url, GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
    key = rsa.generate_private_key(65537, 1024).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    def write_key(name):
        account = {"type": "service_account", "project_id": "dummy", "client_email": "a@b.invalid"}
        account |= {"private_key": key.decode(), "token_uri": f"{other.url}/{name}"}
        (tmp_path / "key.json").write_text(json.dumps(account))

    write_key("old")
    return write_key


@pytest.fixture
def azure(server, other, setenv):
    """A container, and a managed identity whose token server is `other`."""
    (server.folder / "box").symlink_to(".")
    setenv(AZURE_STORAGE_ACCOUNT="a", AZURE_STORAGE_SERVICE_ENDPOINT=server.url)
    setenv(AZURE_TOKEN_CREDENTIALS="ManagedIdentityCredential", MSI_ENDPOINT=f"{other.url}/token")
    return lambda token: reply(access_token=token, expires_in=3600, resource="storage")


@pytest.mark.parametrize("change", ["expired", "new secret"])
def test_aws_files_are_read_again(bucket, tmp_path, setenv, change):
    def write_keys(key, secret):
        text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
        (tmp_path / "credentials").write_text(text)

    setenv(AWS_SHARED_CREDENTIALS_FILE=tmp_path / "credentials")
    write_keys("dummy", "dummy")
    first = whole("s3://bucket/train.json")
    key = "new" if change == "expired" else "dummy"
    bucket.secrets, bucket.expired = {key: "other"}, {"dummy"} - {key}
    write_keys(key, "other")
    assert whole("s3://bucket/train.json") == first


def test_a_run_outlives_its_keys_with_many_reads_in_flight(bucket, originals, tmp_path, setenv):
    def renew_midway(_):
        with lock:
            if len(bucket.server.log) >= 15 and not bucket.expired:
                keys.write_text(keys.read_text().replace("id = dummy", "id = new"))
                bucket.expired = {"dummy"}

    keys = tmp_path / "credentials"
    keys.write_text("[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    setenv(AWS_SHARED_CREDENTIALS_FILE=keys)
    lock, bucket.secrets["new"] = threading.Lock(), "dummy"
    bucket.server.fault = renew_midway
    options = {"shuffle": "full", "rank": 0, "world_size": 2}
    assert epoch("s3://bucket/train.json", **options) == epoch(originals, **options)
    assert bucket.expired


def test_netrc_is_read_again(server, tmp_path, setenv):
    setenv(NETRC=tmp_path / "netrc")
    for password, encoded in ("old", "bWU6b2xk"), ("new", "bWU6bmV3"):
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {password}\n")
        server.allows = lambda seen, login=encoded: seen.headers["Authorization"].endswith(login)
        assert whole(f"{server.url}/train.json")
    assert len(server.log) == 3


@pytest.mark.parametrize("status", [401, 404])
def test_the_hubs_token_is_read_again(hub, tmp_path, status):
    first = whole(url := "hf://datasets/org/name/train.json")
    hub.allows = lambda _: True
    accept(hub, "hf_new", status)
    (tmp_path / "token").write_text("hf_new")
    assert whole(url) == first


@pytest.mark.skipif(
    version("huggingface_hub").startswith("0."), reason="version 0.36 cannot renew a login"
)
def test_the_hubs_library_renews_a_login_that_has_expired(hub, tmp_path):
    stored = "[me]\nhf_token = hf_old\nrefresh_token = again\nexpires_at = 1\n"
    (tmp_path / "stored_tokens").write_text(stored)
    (tmp_path / "token").write_text("hf_old")
    token = reply(access_token="hf_hush", expires_in=10**6, token_type="bearer")
    hub.answers = lambda seen: seen.path == "/oauth/token" and token
    script = (  # the library reads its variables when it is imported
        "from shardpipe.storage.sequential import look_up_all;"
        "assert all(look_up_all(['hf://datasets/org/name/train.json']))"
    )
    run(sys.executable, "-c", script)


@pytest.mark.parametrize("refuser", ["the store", "the token server"])
def test_a_gcs_key_file_is_read_again(gcs, server, other, refuser):
    seconds, revoked = 3600 if refuser == "the store" else 1, set()
    other.answers = lambda seen: (
        reply(400, error="invalid_grant")
        if seen.path in revoked
        else reply(access_token=seen.path[1:], expires_in=seconds)
    )
    accept(server, "old")
    first = whole("gs://bucket/train.json")
    accept(server, "new")
    revoked.add("/old")
    gcs("new")
    assert whole("gs://bucket/train.json") == first
    accept(server, "newer")
    revoked.add("/new")
    assert "invalid_grant" in refusal(whole, "gs://bucket/train.json")


def test_a_fault_of_googles_token_server_passes(gcs, server, other):
    other.answers = in_turn((502, {}), reply(access_token="hush", expires_in=3600))
    accept(server, "hush")
    assert whole("gs://bucket/train.json")


def test_a_fault_of_googles_metadata_server_passes_and_a_refusal_does_not(gcs, other, setenv):
    host = other.url.removeprefix("http://")
    setenv(GCE_METADATA_HOST=host, GCE_METADATA_IP=host)  # read when the library is imported
    account = reply(email="a@b.invalid", scopes=[], access_token="hush", expires_in=1)
    other.answers = in_turn((502, {}), account, account, (404, {}))
    script = """
import google.auth.compute_engine
from shardpipe import ShardpipeError
from shardpipe.storage.sequential import look_up_all

google.auth.default = lambda **_: (google.auth.compute_engine.Credentials(), None)
try:
    for _ in range(2):
        print(all(look_up_all(["gs://bucket/train.json"])))
except ShardpipeError as error:
    print(error)
"""
    first, second = run(sys.executable, "-c", script).stdout.splitlines()[:2]
    assert first == "True" and "credentials were not accepted" in second


@pytest.mark.parametrize("status", [503, 403])
def test_a_fault_of_a_containers_token_server_passes(bucket, other, setenv, monkeypatch, status):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{other.url}/keys")
    keys = reply(AccessKeyId="dummy", SecretAccessKey="dummy", Token="hush", Expiration=NEVER)
    other.answers = in_turn(*[(status, {})] * 7, keys)  # botocore itself tries three times
    if status == 503:
        assert whole("s3://bucket/train.json")
    else:
        assert "403" in refusal(whole, "s3://bucket/train.json")


def test_a_fault_of_sts_passes_and_a_refusal_does_not(bucket, other, tmp_path, setenv, caplog):
    def failure(status, code):
        return status, {}, b"<ErrorResponse>%b</ErrorResponse>" % error(status, code)[2]

    caplog.set_level(logging.DEBUG)
    setenv(AWS_ENDPOINT_URL_STS=other.url, AWS_MAX_ATTEMPTS=1, AWS_REGION="us-east-1")
    setenv(AWS_ROLE_ARN="arn:aws:iam::123456789012:role/dummy")
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=tmp_path / "identity")
    assert "identity" in refusal(whole, "s3://bucket/train.json")  # no missing shard, but this file
    (tmp_path / "identity").write_text("dummy")
    other.answers = lambda _: failure(403, "AccessDenied")
    assert "AccessDenied" in refusal(whole, "s3://bucket/train.json")
    keys = (
        "<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>dummy</AccessKeyId>"
        "<SecretAccessKey>dummy</SecretAccessKey><SessionToken>hush</SessionToken>"
        f"<Expiration>{NEVER}</Expiration></Credentials></AssumeRoleWithWebIdentityResult></Response>"
    )
    faults = failure(503, "Unavailable"), failure(400, "Throttling")
    other.answers = in_turn(*faults, (200, {}, keys.encode()))
    assert whole("s3://bucket/train.json")
    assert "hush" not in caplog.text


def test_an_azure_token_is_asked_for_again_through_faults(azure, server, other, monkeypatch):
    monkeypatch.setattr("azure.core.pipeline.policies.RetryPolicy.is_retry", lambda *_: False)
    busy = reply(503, error="temporarily_unavailable")
    for token in "old", "new":
        other.answers = in_turn(busy, busy, azure(token))
        accept(server, token)
        assert whole("az://box/train.json")


def test_a_rejected_azure_identity_reads_only_public_containers(azure, server, other):
    other.answers = lambda _: reply(400, error="invalid_request")
    assert whole("az://box/train.json")
    accept(server, "hush")
    assert "not accepted: invalid_request" in refusal(whole, "az://box/train.json")
