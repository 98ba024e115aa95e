"""S3 requests are signed for the bucket's region and host, as servers that check them require."""

import os
import shutil
import ssl
import subprocess
from urllib.parse import urlsplit

import botocore.session
import pytest
import trustme
from support.fetching import epoch, index, refusal, whole
from support.servers import Server, await_port, free_port
from support.signatures import Bucket, error

from shardpipe.storage.address import parse_address
from shardpipe.storage.remote.stores import store_for

URL = "s3://bucket/train.json"


@pytest.fixture
def bucket(server, setenv):
    setenv(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_ENDPOINT_URL=server.url)
    return Bucket(server, "eu-south-2")


def test_amazons_host_is_the_regions_own(setenv):
    def host(name):  # nothing is sent
        place = parse_address(f"s3://{name}/a.tar")
        return urlsplit(store_for(place).request("GET", place).url).hostname

    setenv(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
    setenv(AWS_REGION="eu-south-2", AWS_DEFAULT_REGION="us-west-1")
    assert host("bucket") == "bucket.s3.eu-south-2.amazonaws.com"
    assert host("with.dot") == "s3.eu-south-2.amazonaws.com"


@pytest.mark.parametrize("told", ["in a header", "in the body", "by HeadBucket", "by a redirect"])
def test_the_region_is_found_once(bucket, server, other, originals, told):
    def elsewhere(seen):
        if told == "in a header" or seen.method == "HEAD":
            return error(301, "PermanentRedirect", headers=bucket.header)
        if told == "in the body":
            return error(400, "AuthorizationQueryParametersError", "<Region>eu-south-2</Region>")
        if told == "by HeadBucket":
            return error(400, "IllegalLocationConstraintException")
        target = f"{other.url}{seen.path}?{seen.query}"
        return error(307, "TemporaryRedirect", headers={"Location": target})

    bucket.elsewhere, other.answers = elsewhere, lambda _: error(403, "SignatureDoesNotMatch")
    assert whole(URL) == whole(URL) == originals.read_bytes()
    wrong = [seen.method for seen in server.log if "eu-south-2" not in seen.query]
    assert wrong == (["GET"] if told.startswith("in") else ["GET", "HEAD"])


def test_a_wrong_secret_is_refused_after_one_request(bucket, server, setenv):
    setenv(AWS_REGION="eu-south-2", AWS_SECRET_ACCESS_KEY="wrong")
    assert "HTTP 403 SignatureDoesNotMatch" in refusal(whole, URL)
    assert len(server.log) == 1


def test_the_requester_pays_only_when_told_to(bucket, originals, setenv):
    bucket.requester_pays = True
    assert "AWS_REQUEST_PAYER=requester" in refusal(whole, URL)
    setenv(AWS_REQUEST_PAYER="no")
    assert "must be 'requester' or unset, not 'no'" in refusal(whole, URL)
    setenv(AWS_REQUEST_PAYER="requester")
    assert epoch(index("s3://bucket/", "s3://bucket/a b+é.json")) == epoch(originals)


def test_a_profile_names_the_region_and_the_authority(bucket, originals, tmp_path, setenv):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(pem := tmp_path / "ca.pem")
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-south-2\nca_bundle = {pem}\n")
    with Server(bucket.server.folder, context) as secure:
        secure.answers = bucket.answer
        setenv(AWS_ENDPOINT_URL=secure.url, AWS_CONFIG_FILE=tmp_path / "config", AWS_PROFILE="lab")
        assert whole(URL) == originals.read_bytes()
        assert len(secure.log) == 1
        assert "not trusted" in refusal(whole, f"{secure.url}/train.json")


@pytest.mark.skipif(not shutil.which("minio"), reason="minio is not on PATH")
def test_minio_in_a_region_that_we_were_not_told(originals, tmp_path, setenv):
    port, secret = free_port(), "dummy-secret"
    setenv(MINIO_UPDATE="off", MINIO_CALLHOME_ENABLE="off", MINIO_BROWSER="off")
    setenv(MINIO_ROOT_USER="dummy", MINIO_ROOT_PASSWORD=secret, MINIO_SITE_REGION="eu-south-2")
    setenv(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY=secret)
    setenv(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", tmp_path / "minio"]
    with subprocess.Popen(command, env={**os.environ, "HOME": str(tmp_path)}) as process:
        try:
            await_port(port, process)
            client = botocore.session.get_session().create_client("s3", "eu-south-2")
            client.create_bucket(Bucket="bucket")
            for tar in originals.parent.glob("*.tar"):
                client.put_object(
                    Bucket="bucket", Key=f"a b+é.v2/{tar.name}", Body=tar.read_bytes()
                )
            assert epoch(index("s3://bucket/a b+é.v2", URL)) == epoch(originals)
            setenv(AWS_REQUEST_PAYER="requester")
            assert epoch(URL) == epoch(originals)
            setenv(AWS_SECRET_ACCESS_KEY="wrong")
            assert "SignatureDoesNotMatch" in refusal(whole, URL)
        finally:
            process.kill()
