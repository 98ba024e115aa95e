"""Secrets reach the host that they are for, and nothing else."""

import base64
import json
import logging
import pickle
import traceback

import pytest
from support import shardpipe, write_tar
from support.fetching import OPTIONS, SHARDS, epoch, index, refusal

import shardpipe as sp
from shardpipe.storage.locations.expand import allow_pipe
from shardpipe.storage.options import Remote

SECRET = "hunter2"
QUERY = f"Expires=9&Signature={SECRET}%2F%3D+x"
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}@/".encode()).decode()


@pytest.fixture(params=["signed", "password"])
def locked(request, server):
    """A function from a file's name to the only URL that the server now accepts for it."""
    if request.param == "signed":
        server.allows = lambda seen: seen.query == QUERY
        return lambda name: f"{server.url}/{name}?{QUERY}"
    server.allows = lambda seen: seen.headers.get("Authorization") == BASIC
    return lambda name: f"{server.url.replace('//', f'//me:{SECRET}%40%2F@')}/{name}"


def files_holding_it(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes() + bytes(path)]


def test_none_is_in_a_log_a_file_a_batch_or_a_state(server, locked, originals, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.fail_next("503", "cut", "reset")
    for source in locked(SHARDS), locked("train.json"):
        assert epoch(source, cache_dir=tmp_path / "cache") == epoch(originals)
        with sp.Loader(stream := sp.TrainStream(source, **OPTIONS)) as loader:
            shown = pickle.dumps([list(loader.batches(2)), loader.state_dict(), repr(stream)])
        assert SECRET.encode() not in shown
    assert SECRET not in caplog.text + repr(Remote(urls=locked(SHARDS)))
    assert not files_holding_it(tmp_path)


def test_the_index_command_shows_and_stores_none(server, locked, tmp_path):
    done = shardpipe("index", locked(SHARDS), "-o", locked("new.json"), "--workers", 2)
    assert f"Wrote {server.url}/new.json in" in done.stdout
    assert SECRET not in done.stdout + done.stderr
    assert not files_holding_it(tmp_path)


def test_a_manifest_gets_its_secrets_back_from_the_caller(locked, originals, tmp_path, monkeypatch):
    manifest, expected = index(locked(SHARDS), tmp_path / "a.json"), epoch(originals)
    assert "Remote(urls=...)" in refusal(epoch, manifest)
    assert epoch(manifest, remote=Remote(urls=locked("train-{002..000}.tar"))) == expected
    monkeypatch.setenv("SHARDPIPE_URLS", locked(SHARDS))
    assert epoch(manifest) == expected


def test_a_function_signs_again_when_a_signature_runs_out(server, originals):
    valid = ["a"]
    server.allows = lambda seen: seen.query == f"sig={valid[0]}"
    remote = Remote(urls=lambda url: f"{url}?sig={valid[0]}", read_ahead=0)
    with sp.Loader(sp.TrainStream(f"{server.url}/train.json", remote=remote, **OPTIONS)) as loader:
        first = list(loader.batches(2))
        valid[0] = "b"
        keys = [batch["__key__"] for batch in (*first, *loader)]
    assert keys == [batch["__key__"] for batch in epoch(originals)]
    assert server.log[-1].query == "sig=b"


@pytest.mark.parametrize("fault", ["403", "404", "500", "reset", None])
def test_none_is_in_the_error_of_a_failed_request(server, locked, monkeypatch, fault):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.05")
    server.fault, server.allows = lambda _: fault, lambda _: False
    with pytest.raises(sp.ShardpipeError) as caught:
        epoch(locked("train-000.tar"))
    assert f"{server.url}/train-000.tar" in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "source",
    [
        "{url}/a-{{0..3.tar?sig=hunter2",
        "{url}/${{UNSET}}.tar?sig=hunter2",
        "{url}/a.tar?sig=hunter2::{url}/a.tar?sig=hunter2x",
        "{url}/list.txt?sig=hunter2",
        "{url}/a.json?sig=hunter2::{url}/b.tar",
        "http://me:hunter2/x@127.0.0.1/a.tar",
        "s3://me:hunter2@bucket/a.tar",
        "pipe:cat a.tar # hunter2",
        "pipe:cat {{ # hunter2",
    ],
)
def test_none_is_in_the_error_of_a_bad_location(server, source):
    assert SECRET not in refusal(epoch, source.format(url=server.url))


def test_none_follows_a_redirect_to_another_origin(server, other, locked, originals):
    server.redirect = lambda seen: f"{other.url}{seen.path}"
    assert epoch(locked(SHARDS)) == epoch(originals)
    assert other.reads()
    assert not [seen for seen in other.log if seen.query or "Authorization" in seen.headers]


def test_a_password_follows_a_redirect_on_its_own_origin(server, originals, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}@/\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.allows = lambda seen: seen.headers.get("Authorization") == BASIC
    server.redirect = lambda seen: seen.path.startswith("/old") and seen.path[4:]
    assert epoch(f"{server.url}/old/{SHARDS}") == epoch(originals)


def test_no_file_can_have_a_command_run(originals, tmp_path):
    command = f"pipe:touch {tmp_path}/ran; cat {originals.parent}/train-000.tar # {SECRET}"
    (tmp_path / "list.txt").write_text(command)
    assert "allow_pipe" in refusal(epoch, command)
    assert "allow_pipe" in refusal(epoch, tmp_path / "list.txt")
    manifest = index(originals.parent / "train-000.tar", tmp_path / "a.json")
    head = json.loads(manifest.read_text())
    head["shards"][0]["url"] = command
    manifest.write_text(json.dumps(head))
    other_command = Remote(urls=allow_pipe("pipe:true"))
    assert "keeps no command" in refusal(epoch, manifest, remote=other_command)
    assert not (tmp_path / "ran").exists()

    assert len(epoch(allow_pipe(tmp_path / "list.txt"))) == 5
    assert (tmp_path / "ran").exists()
    assert not files_holding_it(tmp_path / "user-cache")


def test_verify_inspect_and_pack_read_a_locked_manifest_and_show_none(server, locked, tmp_path):
    big = write_tar(server.folder / "big.tar", {f"{n}.bin": bytes(6 << 20) for n in range(3)})
    sp.build_manifest(big, server.folder / "big.json")  # enough for verify to start processes
    runs = [
        shardpipe("verify", locked("big.json"), "--workers", 2),
        shardpipe("inspect", locked("train.json"), "--html", tmp_path / "report.html"),
        shardpipe("pack", locked("train.json"), "-o", tmp_path / "packed", "--resize", 32),
        shardpipe("inspect", locked("train-000.tar"), status=1),
    ]
    assert "3 samples" in runs[0].stdout and "120 samples" in runs[2].stdout
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    assert not any(SECRET in done.stdout + done.stderr for done in runs)
    assert not files_holding_it(tmp_path)


def test_a_usage_error_repeats_no_secret():
    done = shardpipe("verify", "a.json", f"http://127.0.0.1/b.json?sig={SECRET}", status=2)
    assert "b.json" in done.stderr and SECRET not in done.stderr
