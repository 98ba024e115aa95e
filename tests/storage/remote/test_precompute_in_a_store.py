"""`precompute` from a web server into S3, and training from there."""

import botocore.session
import pytest
from moto.server import ThreadedMotoServer
from support.precomputing import (
    OPTIONS,
    Counting,
    by_a_loop,
    by_key,
    die,
    exit_codes,
    stored,
)

import shardpipe as sp
from shardpipe.precomputing import parts
from shardpipe.storage.address import parse_address
from shardpipe.storage.remote import requests
from shardpipe.storage.remote.stores.s3 import S3

OUTPUT = "s3://bucket/my latents/"


@pytest.fixture
def s3(setenv):
    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    endpoint = "http://{}:{}".format(*store.get_host_and_port())
    setenv(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_ENDPOINT_URL=endpoint)
    botocore.session.get_session().create_client("s3", "us-east-1").create_bucket(Bucket="bucket")
    yield
    store.stop()


def test_a_kill_between_a_record_and_its_shard_loses_only_that(s3, server, originals, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 100_000)
    source, upload, uploads = f"{server.url}/train.json", requests.upload, []

    def cut_short(files):
        uploads.append(files)
        if len(uploads) == 2:
            upload(dict(list(files.items())[:1]))
            die()
        upload(files)

    def doomed(rank):
        requests.upload = cut_short
        sp.precompute(sp.ValStream(source, **OPTIONS), Counting(), OUTPUT)

    assert exit_codes(1, doomed) == [-9]
    data = sp.precompute(sp.ValStream(source, **OPTIONS), function := Counting(), OUTPUT)
    assert 60 < len(set(function.keys)) == len(function.keys) < 100

    server.log.clear()
    expected = by_key(by_a_loop(sp.ValStream(originals, **OPTIONS)))
    assert stored(data) == stored(OUTPUT + "manifest.json") == expected
    assert not server.reads()  # of the source's shards

    sp.precompute(sp.ValStream(source, **OPTIONS), function := Counting(), OUTPUT.rstrip("/"))
    assert not function.keys

    with pytest.raises(sp.ShardpipeError, match="is an output of precompute"):
        sp.Dataset(OUTPUT)
    client = botocore.session.get_session().create_client("s3", "us-east-1")
    tar = client.list_objects_v2(Bucket="bucket", Prefix="my latents/0")["Contents"][0]["Key"]
    client.put_object(Bucket="bucket", Key=tar, Body=b"cut")
    with pytest.warns(UserWarning, match="the size is not the one that was written"):
        data = sp.precompute(sp.ValStream(source, **OPTIONS), Counting(), OUTPUT)
    assert stored(data) == expected


def test_an_upload_has_its_checksum(server, tmp_path):
    (path := tmp_path / "file").write_bytes(b"abc")
    requests.upload({parse_address(f"{server.url}/file"): path})
    assert server.log[-1].headers["Content-MD5"] == "kAFQmDzST7DWlj99KOF/cg=="


def test_what_is_too_large_for_one_request_is_refused_first(s3, originals, tmp_path, monkeypatch):
    small, large = tmp_path / "small", tmp_path / "large"
    small.touch()
    with large.open("wb") as file:
        file.truncate((5 << 30) + 1)
    with pytest.raises(sp.ShardpipeError, match=r"at most 5\.0 in one request"):
        requests.upload(
            {parse_address(f"s3://bucket/{path.name}"): path for path in (small, large)}
        )
    assert not {"small", "large"} & set(requests.keys_below(parse_address("s3://bucket/")))

    monkeypatch.setattr(S3, "max_upload", 1000)
    with pytest.raises(sp.ShardpipeError, match="Write to a disk"):
        sp.precompute(sp.ValStream(originals, **OPTIONS), function := Counting(), "s3://bucket/big")
    assert not function.keys
