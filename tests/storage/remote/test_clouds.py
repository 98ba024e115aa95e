"""S3, GCS, Azure, the Hub and nginx, each with its own credentials, endpoint and listing."""

import json
import logging
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.parse import parse_qs

import botocore.session
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support import shardpipe
from support.commands import printed, unpacked
from support.fetching import OPTIONS, SHARDS, epoch, index, plain, refusal
from support.servers import Server, await_port, free_port
from support.tables import image, write_table
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.storage.locations.expand import expand
from shardpipe.storage.options import Remote

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_SESSION_TOKEN": "hush"}
NGINX = """
daemon off; master_process off; pid {work}/pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path {work}; proxy_temp_path {work}; fastcgi_temp_path {work};
    uwsgi_temp_path {work}; scgi_temp_path {work};
    server {{
        listen 127.0.0.1:{port};
        root {root};
        location /whole/ {{ alias {root}/; max_ranges 0; }}
    }}
}}
"""


@pytest.fixture(scope="module")
def moto():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = {**os.environ, **KEYS, "AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            await_port(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def s3(moto, originals, monkeypatch):
    """A client of a bucket that has the originals in the folder `a b+c`."""
    for name, value in {**KEYS, "AWS_ENDPOINT_URL": moto}.items():
        monkeypatch.setenv(name, value)
    client = botocore.session.get_session().create_client("s3", "us-east-1")
    client.create_bucket(Bucket="bucket")
    for path in originals.parent.iterdir():
        key = f"a b+c/{path.name}"
        client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes(), ACL="public-read")
    return client


def test_s3_is_indexed_written_and_streamed_and_logs_no_secret(s3, originals, caplog):
    caplog.set_level(logging.DEBUG)
    manifest = index(f"s3://bucket/a b+c/{SHARDS}", "s3://bucket/made.json")
    assert epoch(manifest, 2) == epoch("s3://bucket/a b+c/train.json") == epoch(originals)
    assert "hush" not in caplog.text and "Signature" not in caplog.text
    assert "404" in refusal(epoch, "s3://bucket/none.json")


def test_s3_works_in_a_child_forked_after_the_parent_has_used_it(s3, originals):
    stream = sp.ValStream("s3://bucket/a b+c/train.json", **OPTIONS)
    loader = DataLoader(stream, batch_size=None, num_workers=1, multiprocessing_context="fork")
    assert list(map(plain, loader)) == epoch(originals, kind=sp.ValStream)


def test_folders_and_globs_are_listed(s3):
    shards = [f"s3://bucket/a b+c/train-00{number}.tar" for number in range(3)]
    for pattern in "a b+c/", "a b+c", "a b+c/*.tar", "**/train-??[0-2].tar":
        assert expand(f"s3://bucket/{pattern}") == shards
    assert expand("s3://bucket/*/train-00[!1].tar") == shards[::2]
    assert "No object matches" in refusal(expand, "s3://bucket/*.tar")


def test_a_prefix_may_have_a_dot_and_a_marker_and_a_shard_any_name(s3):
    for key in "data.v2/", "data.v2/a.tar", "shard.001":
        s3.put_object(Bucket="bucket", Key=key, Body=b"" if key.endswith("/") else b"x")
    for pattern in "data.v2", "data.v2/*":
        assert expand(f"s3://bucket/{pattern}") == ["s3://bucket/data.v2/a.tar"]
    assert expand("s3://bucket/shard.001") == ["s3://bucket/shard.001"]


def test_a_writer_fills_and_replaces_a_folder(s3):
    folder = "s3://bucket/my shards"
    for count in 12, 2:
        with sp.Writer(folder, shard_size=10_240, overwrite=True) as out:
            for number in range(count):
                out.write({"__key__": number, "cls": number}, {"odd": number % 2})
            with pytest.raises(sp.ShardpipeError, match="is at work"):
                sp.Writer(folder)
        data = sp.Dataset(out.manifest).where("odd == 1")
        assert [sample["cls"] for sample in data] == list(range(1, count, 2))
    listed = s3.list_objects_v2(Bucket="bucket", Prefix="my shards/")["Contents"]
    assert sorted(own["Key"].rpartition(".")[2] for own in listed) == ["json", "tables", "tar"]


def test_azures_folders_are_no_shards(server, setenv):
    setenv(AZURE_STORAGE_ACCOUNT="a", AZURE_STORAGE_SAS_TOKEN="sig=hush")
    setenv(AZURE_STORAGE_SERVICE_ENDPOINT=server.url)
    (server.folder / "box").mkdir()
    (server.folder / "box/data").touch()
    blobs = {
        "data/fused": "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>",
        "data/none.tar": "<Properties><ResourceType>directory</ResourceType></Properties>",
        "data/old.tar": "<Properties><Content-Length>0</Content-Length></Properties>",
        "data/old.tar/a.tar": "<Properties><Content-Length>0</Content-Length></Properties>",
    }
    entries = "".join(f"<Blob><Name>{name}</Name>{more}</Blob>" for name, more in blobs.items())
    listing = f"<EnumerationResults><Blobs>{entries}</Blobs></EnumerationResults>".encode()
    server.answers = lambda seen: "comp=list" in seen.query and (200, {}, listing)
    for pattern in "data", "data/", "data/**":
        assert expand(f"az://box/{pattern}") == ["az://box/data/old.tar/a.tar"]


def test_presigned_urls_and_public_buckets_need_no_key(s3, originals, monkeypatch):
    places = [{"Bucket": "bucket", "Key": f"a b+c/train-00{number}.tar"} for number in range(3)]
    urls = [s3.generate_presigned_url("get_object", place) for place in places]
    for name in KEYS:
        monkeypatch.delenv(name)
    assert epoch(urls) == epoch(f"s3://bucket/a b+c/{SHARDS}") == epoch(originals)


def test_s3_signs_for_the_region_that_the_bucket_names(server, originals, monkeypatch):
    for name, value in {**KEYS, "AWS_ENDPOINT_URL": server.url}.items():
        monkeypatch.setenv(name, value)
    (server.folder / "bucket").symlink_to(".")
    server.error_headers = {"x-amz-bucket-region": "eu-west-3"}
    server.fault = lambda seen: None if "eu-west-3" in seen.query else "301"
    assert epoch("s3://bucket/train.json") == epoch(originals)
    assert sum(seen.fault == "301" for seen in server.log) == 1


def test_gcs_speaks_the_xml_api(s3, moto, originals, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", moto)
    assert epoch("gs://bucket/a b+c/") == epoch(originals)


def test_gcs_sends_the_token_of_a_service_account(server, originals, tmp_path, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "token").write_text('{"access_token": "hush", "expires_in": 3600}')
    (server.folder / "bucket").symlink_to(".")
    server.allows = lambda seen: seen.headers.get("authorization") == "Bearer hush"
    with Server(tmp_path) as issuer:
        account = {"type": "service_account", "project_id": "dummy", "client_email": "a@b.invalid"}
        account |= {"private_key": key.decode(), "token_uri": f"{issuer.url}/token"}
        (tmp_path / "key.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        assert epoch(index(f"gs://bucket/{SHARDS}", "gs://bucket/made.json")) == epoch(originals)
        assert len(issuer.log) == 1


@pytest.mark.parametrize("way", ["connection string", "key", "sas", "login"])
def test_azure_takes_each_kind_of_credential(server, originals, monkeypatch, way):
    token = SimpleNamespace(token="hush", expires_on=time.time() + 3600)
    login = SimpleNamespace(get_token=lambda scope: token)  # the real one would ask the machine
    monkeypatch.setattr(
        "shardpipe.storage.remote.stores.azure.DefaultAzureCredential", lambda: login
    )
    (server.folder / "account").symlink_to(".")
    (server.folder / "box").symlink_to(".")
    endpoint = f"{server.url}/account"
    settings = {"ACCOUNT": "account", "SERVICE_ENDPOINT": endpoint} | {
        "connection string": {
            "CONNECTION_STRING": f"AccountName=account;AccountKey=ZHVtbXk=;BlobEndpoint={endpoint}"
        },
        "key": {"KEY": "ZHVtbXk="},
        "sas": {"SAS_TOKEN": "?sv=2021-08-06&sig=hush"},
        "login": {},
    }[way]
    for name, value in settings.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    if way == "login":
        server.allows = lambda seen: seen.headers.get("Authorization") == "Bearer hush"
    else:
        server.allows = lambda seen: "sig" in parse_qs(seen.query)
    assert epoch(index(f"az://box/{SHARDS}", "az://box/made.json")) == epoch(originals)


@pytest.mark.parametrize(
    ("url", "library", "extra"),
    [("s3", "botocore", "s3"), ("gs", "google.auth", "gcs"), ("az", "azure.identity", "azure")],
)
def test_a_missing_library_gives_the_install_command(monkeypatch, url, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"shardpipe.storage.remote.stores.{extra}", raising=False)
    monkeypatch.setattr("shardpipe.storage.remote.stores._made", {})
    assert f'pip install ".[{extra}]"' in refusal(epoch, f"{url}://bucket/a.tar")


def test_the_hub_is_asked_once_a_shard_and_again_when_a_link_expires(hub, other, originals):
    url = "hf://datasets/org/name@refs/pr/1/train.json"
    with sp.Loader(
        sp.TrainStream(url, remote=Remote(read_ahead=0), **OPTIONS), num_workers=0
    ) as loader:
        batches = list(loader.batches(5))
        other.signature = "second"
        assert list(map(plain, (*batches, *loader))) == epoch(originals)
    asked = [seen.path for seen in hub.log]
    assert asked.count("/datasets/org/name/resolve/refs%2Fpr%2F1/train-001.tar") == 2
    assert len(other.reads()) > 50
    assert not [seen for seen in other.log if "Authorization" in seen.headers]


def test_the_hub_is_listed_and_takes_a_manifest_as_a_commit(hub, originals):
    shardpipe("index", "hf://datasets/org/name", "-o", url := "hf://datasets/org/name/made.json")
    assert epoch(url) == epoch(originals)


def test_the_hub_says_how_to_log_in(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = refusal(epoch, "hf://datasets/org/name/train.json")
    assert "hf auth login" in message and "hf_wrong" not in message


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on PATH")
def test_nginx_with_ranges_and_without(originals, tmp_path):
    port, config = free_port(), tmp_path / "nginx.conf"
    config.write_text(NGINX.format(work=tmp_path, root=originals.parent, port=port))
    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", config]) as process:
        try:
            await_port(port, process)
            for source in SHARDS, "whole/train.json":
                assert epoch(f"http://127.0.0.1:{port}/{source}") == epoch(originals)
        finally:
            process.kill()
    assert len(list(tmp_path.rglob("unpacked/*.tar"))) == 3


def test_parquet_in_s3_is_packed(s3, tmp_path):
    cells = [image(0), image(1)]
    path = write_table(tmp_path / "a.parquet", {"image": cells, "label": ["b", "a"]})
    s3.put_object(Bucket="bucket", Key="tables/a.parquet", Body=path.read_bytes())
    printed("pack", "s3://bucket/tables", "-o", tmp_path / "out", "--no-shuffle")
    found = [(own["jpg"], own["cls"]) for own in unpacked(tmp_path / "out").values()]
    assert found == [(cells[0]["bytes"], b"1"), (cells[1]["bytes"], b"0")]
