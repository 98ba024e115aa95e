"""Remote shards open with either reader, and their secrets stay out of batches and messages."""

import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import webdataset as wds
from support import valid_keys, write_shards, write_tar

import shardpipe as sp
from shardpipe.storage.locations.expand import allow_pipe

KEYS = [f"{number:05}" for number in range(6)]
each_reader = pytest.mark.parametrize("reader", [sp.read_shards, wds.tarfile_to_samples])


class Signed(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("?sig=SECRET"):
            super().do_GET()
        else:
            self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_shards(tmp_path, 6, 2)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def batches(source, reader):
    shards = sp.ShardList(source, infinite=False)
    return list(wds.DataPipeline(shards, reader(), sp.bucket_batches(["32x32"], 3)))


@each_reader
def test_signed_urls_are_read_and_not_shown(host, reader, tmp_path):
    made = batches(f"{host}/train-{{000..001}}.tar?sig=SECRET", reader)
    assert valid_keys(made) == KEYS
    assert made[0]["__url__"] == [f"{host}/train-000.tar"] * 3
    assert b"SECRET" not in pickle.dumps(made)

    write_tar(tmp_path / "bad.tar", {"1.jpg": b""})
    with pytest.raises(sp.ShardpipeError, match=r'bad\.tar: sample "1"'):
        batches(f"{host}/bad.tar?sig=SECRET", reader)


def test_neither_a_missing_shard_nor_a_refusal_is_skipped(host):
    read = sp.read_shards(on_error="skip")
    with pytest.raises(sp.ShardpipeError, match=r"gone\.tar: no such file"):
        next(read([{"url": f"{host}/gone.tar?sig=SECRET"}]))
    with pytest.raises(sp.ShardpipeError, match="403"):
        next(read([{"url": f"{host}/train-000.tar"}]))


@each_reader
def test_allowed_commands_are_read(reader, tmp_path):
    write_shards(tmp_path, 6, 2)
    source = allow_pipe(f"pipe:cat {tmp_path}/train-{{000..001}}.tar")
    assert valid_keys(batches({"any": source}, reader)) == KEYS


def test_a_command_that_nobody_allowed_is_not_run(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="allow_pipe"):
        next(sp.read_shards()([{"url": f"pipe:touch {tmp_path}/ran"}]))
    assert not (tmp_path / "ran").exists()
