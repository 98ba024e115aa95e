"""Shards and manifests on a web server give the batches that local files give."""

import gzip
import json
import pickle
import shutil
import ssl
import sys

import pytest
import trustme
from support import run, sample, shardpipe, write_shards, write_tar
from support.fetching import OPTIONS, SHARDS, damage, epoch, index, plain, refusal
from support.servers import Server

import shardpipe as sp
from shardpipe.manifest.read import Manifest
from shardpipe.storage.cache.folder import Cache


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize("workers", [0, 2])
def test_from_urls_and_from_an_uploaded_manifest(server, originals, kind, workers):
    expected = epoch(originals, 0, kind, rank=1, world_size=2)
    for source in f"{server.url}/{SHARDS}", f"{server.url}/train.json":
        assert epoch(source, workers, kind, rank=1, world_size=2) == expected


def test_a_local_state_resumes_from_the_server(server, originals):
    with sp.Loader(sp.TrainStream(originals, **OPTIONS)) as local:
        list(local.batches(5))
        state, expected = local.state_dict(), list(map(plain, local.batches(20)))
    with sp.Loader(sp.TrainStream(f"{server.url}/train.json", **OPTIONS)) as loader:
        loader.load_state_dict(state)
        batches = list(loader.batches(20))
    assert list(map(plain, batches)) == expected
    assert batches[0]["__url__"][0].startswith(f"{server.url}/train-00")
    assert type(batches[0]["__url__"][0]) is str


def test_a_mix_of_local_and_remote_sources(server, originals):
    def mix(second):
        return sp.Mix({"a": (originals, 1), "b": (second, 2)})

    assert epoch(mix(f"{server.url}/train.json")) == epoch(mix(originals))


def test_a_stream_survives_pickling(server, originals):
    stream = pickle.loads(pickle.dumps(sp.ValStream(f"{server.url}/train.json", **OPTIONS)))
    assert list(map(plain, stream)) == epoch(originals, kind=sp.ValStream)


def test_indexing_reads_each_shard_once_and_then_only_those_that_changed(server, tmp_path):
    command = "index", f"{server.url}/{SHARDS}", "-o", tmp_path / "a.json", "--workers", 2
    assert "120 samples in 3 shard(s)" in shardpipe(*command).stdout
    assert sorted(seen.path for seen in server.log) == [f"/train-00{n}.tar" for n in range(3)]
    server.log.clear()
    write_tar(server.folder / "train-001.tar", sample(500))
    assert len(Manifest(index(f"{server.url}/{SHARDS}", tmp_path / "a.json"))) == 81
    assert [seen.path for seen in server.reads()] == ["/train-001.tar"]


def test_with_no_version_to_tell_by_a_shard_is_scanned_again(server, tmp_path):
    server.versions = False
    before = Manifest(index(f"{server.url}/{SHARDS}", tmp_path / "a.json")).dataset
    damage(server.folder / "train-000.tar", b"caption 17")
    assert Manifest(index(f"{server.url}/{SHARDS}", tmp_path / "a.json")).dataset != before


def test_indexing_never_holds_a_shard_whole(server, tmp_path):
    write_tar(server.folder / "big.tar", {f"{n}.bin": bytes(1 << 20) for n in range(32)})
    script = (
        "import sys, tracemalloc, shardpipe as sp, shardpipe.storage.remote.objects;"
        "sp.build_manifest;"
        "tracemalloc.start(); sp.build_manifest(*sys.argv[1:]);"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    peak = run(sys.executable, "-c", script, f"{server.url}/big.tar", tmp_path / "a.json").stdout
    assert int(peak) < 8 << 20


def test_gaps_in_a_range_are_listed_together_or_left_out(server, originals, tmp_path):
    message = refusal(index, f"{server.url}/train-{{000..004}}.tar", tmp_path / "a.json")
    assert f"{server.url}/train-003.tar" in message and "train-004.tar" in message
    with pytest.warns(UserWarning, match="Left out"):
        manifest = index(f"{server.url}/train-{{000..004}}.tar", tmp_path / "a.json", skip_bad=True)
    assert epoch(manifest) == epoch(originals)


def test_a_manifest_written_to_a_server_moves_with_its_shards(server, originals):
    folder = server.folder / "my data"
    folder.mkdir()
    for number in range(3):
        (server.folder / f"train-00{number}.tar").rename(folder / f"é #{number}.tar")
    url = f"{server.url}/my%20data"
    index(f"{url}/%C3%A9%20%23{{0..2}}.tar", f"{url}/new.json")
    assert [seen.path[-6:] for seen in server.log if seen.method == "PUT"] == ["tables", "w.json"]
    assert json.loads((folder / "new.json").read_text())["shards"][0]["url"] == "é #0.tar"
    assert epoch(f"{url}/new.json") == epoch(folder / "new.json") == epoch(originals)


def test_a_remote_manifest_is_read_afresh_and_its_tables_once(server):
    for _ in range(2):
        assert len(Manifest(f"{server.url}/train.json")) == 120
    assert sum(seen.path.endswith(".tables") for seen in server.log) == 1
    index(write_shards(server.folder, 7, 1), server.folder / "train.json")
    assert len(Manifest(f"{server.url}/train.json")) == 7


def test_a_missing_or_foreign_manifest_is_named_by_its_url(server):
    (server.folder / "page.json").write_text("<html>")
    next(server.folder.glob("*.tables")).unlink()
    for name, cause in ("no", "404"), ("page", "not JSON"), ("train", "the two together"):
        message = refusal(epoch, url := f"{server.url}/{name}.json")
        assert url in message and cause in message


def test_a_tar_given_for_a_manifest_is_not_downloaded(server, tmp_path):
    url, cache = f"{server.url}/train-000.tar", tmp_path / "unused cache"
    assert f"{url} is not a shardpipe manifest but a tar" in refusal(
        Manifest, url, cache=Cache(cache)
    )
    assert not cache.exists()


def test_a_list_on_the_server_names_shards_beside_it(server, originals):
    lines = f"\ufeff# mine\r\ntrain-{{000..001}}.tar\r\n{server.url}/train-002.tar\r\n"
    (server.folder / "all.txt").write_text(lines)
    assert epoch(f"{server.url}/all.txt") == epoch(originals)


def test_a_query_that_names_the_object_is_kept(server, originals):
    server.redirect = lambda seen: seen.query and f"/{seen.query.removeprefix('file=')}"
    assert epoch(f"{server.url}/get?file={SHARDS}") == epoch(originals)


def test_verify_reads_remote_members(server, tmp_path):
    packed = server.folder / "train-002.tar"
    packed.write_bytes(gzip.compress(packed.read_bytes()))
    manifest = index(f"{server.url}/{SHARDS}", tmp_path / "a.json")
    damage(server.folder / "train-000.tar", b"caption 17")
    done = shardpipe("verify", manifest, status=1)
    assert '"00017"' in done.stdout + done.stderr
    assert "train-002" not in done.stdout + done.stderr


def test_a_shard_list_pipeline_resumes_after_cuts(server, originals):
    def samples(folder):
        shards = sp.ShardList(f"{folder}/{SHARDS}", infinite=False)
        return [{**found, "__url__": None} for found in sp.read_shards()(shards)]

    server.fail_next("cut", "cut", "reset", "cut")
    assert samples(server.url) == samples(originals.parent)
    assert sum(seen.sent for seen in server.log) == sum(
        path.stat().st_size for path in server.folder.glob("*.tar")
    )


def test_https_needs_a_certificate_that_is_trusted(server, originals, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Server(server.folder, context) as secure:
        assert "certificate is not trusted" in refusal(epoch, f"{secure.url}/train.json")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert epoch(f"{secure.url}/train.json") == epoch(originals)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_the_authorities_may_be_in_a_folder(server, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    run("openssl", "rehash", tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path))
    with Server(server.folder, context) as secure:
        assert len(Manifest(f"{secure.url}/train.json")) == 120


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("ftp://127.0.0.1/a.tar", "not ftp://"),
        ("http:///a.tar", "no valid host"),
        ("http://127.0.0.1:port/a.tar", "no valid host"),
        ("{}/", "cannot list a folder"),
        ("{}/train-*.tar", "cannot list a folder"),
        ("hf://datasets/name.tar", "hf://datasets/ORG/NAME"),
    ],
)
def test_a_location_that_cannot_work_says_why(server, monkeypatch, source, cause):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    assert cause in refusal(epoch, source.format(server.url))


def test_a_star_in_a_name_is_written_escaped(server, tmp_path):
    shutil.copy(server.folder / "train-000.tar", server.folder / "a*.tar")
    manifest = index(f"{server.url}/a%2A.tar", tmp_path / "a.json")
    assert len(epoch(manifest, batch_size=1)) == 40


def test_a_local_index_imports_no_network_library(originals, tmp_path):
    script = (
        "import sys; from shardpipe.cli import main; main(['index', *sys.argv[1:]]);"
        "assert not {'urllib3', 'botocore', 'azure', 'google.auth'} & sys.modules.keys()"
    )
    run(sys.executable, "-c", script, originals.parent, "-o", tmp_path / "a.json")
