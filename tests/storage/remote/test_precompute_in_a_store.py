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
    encode,
    exit_codes,
    stored,
)

import shardpipe as sp
from shardpipe.precomputing import parts
from shardpipe.storage.remote import requests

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
        sp.precompute(sp.ValStream(source, **OPTIONS), encode, OUTPUT)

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
        data = sp.precompute(sp.ValStream(source, **OPTIONS), encode, OUTPUT)
    assert stored(data) == expected
