"""The Hub is asked for few links, each good for any range, and its rate limit is waited out."""

import json
import logging
import multiprocessing
import os
import shutil
import stat
from collections import Counter
from urllib.parse import unquote

import pytest
from support import sample, write_tar
from support.fetching import epoch, index, refusal, whole

from shardpipe.storage.address import parse_address
from shardpipe.storage.locations.expand import expand
from shardpipe.storage.remote.objects import RemoteObject
from shardpipe.storage.retry import Retrier

REPOSITORY = "hf://datasets/org/name"
SHARD = f"{REPOSITORY}/train-000.tar"


def as_a_rank(hub, name="train-000.tar"):
    """Read a shard of a manifest, knowing nothing of what others have resolved."""
    data = (hub.folder / name).read_bytes()
    with RemoteObject(parse_address(f"{REPOSITORY}/{name}"), len(data)).open(
        Retrier(), 100
    ) as file:
        assert file.read() == data[100:]


def links_in(folder):
    return list(folder.glob("shardpipe-links-*/*"))


def limited(seconds):
    return {"RateLimit": f'"api";r=7;t=900, "resolvers";r=0;t={seconds}'}


def test_a_link_is_asked_for_with_no_range_and_read_with_one(hub, other, originals):
    assert epoch(f"{REPOSITORY}/train.json", shuffle="full") == epoch(originals, shuffle="full")
    assert set(Counter(seen.path for seen in hub.log).values()) == {1}
    assert not any("Range" in seen.headers for seen in hub.log)
    assert all("Range" in seen.headers for seen in other.log)


def test_so_is_one_for_a_browsers_url_of_a_renamed_repository(hub, originals):
    hub.allows = lambda _: True
    hub.answers = lambda seen: (
        "/old/" in seen.path and (307, {"Location": seen.path.replace("/old/", "/name/")})
    )
    assert epoch(f"{hub.url}/datasets/org/old/resolve/main/train.json") == epoch(originals)
    assert set(Counter(seen.path for seen in hub.log).values()) == {1}


def test_a_mirror_that_serves_the_files_itself_can_still_seek(hub, originals, tmp_path):
    hub.redirect = lambda _: None
    (hub.folder / "datasets/org/name/resolve").mkdir(parents=True)
    (hub.folder / "datasets/org/name/resolve/main").symlink_to(hub.folder)
    assert epoch(f"{REPOSITORY}/train.json") == epoch(originals)
    assert not list(tmp_path.rglob("unpacked/*.tar"))


def test_ranks_share_a_link_and_its_successor(hub, other):
    for count, other.signature in enumerate(("first", "second"), 1):
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=as_a_rank, args=(hub,)) for _ in range(3)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [0, 0, 0]
        assert len(hub.log) == count


def test_a_link_is_private_to_its_user_and_its_token(hub, other, tmp_path, setenv, caplog):
    caplog.set_level(logging.DEBUG)
    as_a_rank(hub)
    [link] = links_in(tmp_path / "user-cache")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (link.parent, link)] == [0o700, 0o600]
    assert "hf_hush" not in link.read_text() + link.name
    other.fault = lambda _: "403"
    assert "Signature" not in refusal(as_a_rank, hub) + caplog.text
    other.fault = lambda _: None
    setenv(HF_TOKEN="hf_another")
    assert "HTTP 403" in refusal(as_a_rank, hub)


def test_links_are_shared_without_a_cache_and_work_without_any_folder(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", os.devnull)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    as_a_rank(hub)
    as_a_rank(hub)
    assert len(hub.log) == 1
    [link] = links_in(tmp_path)
    link.parent.chmod(0o777)  # others could plant a link now
    link.unlink()
    as_a_rank(hub)
    assert not links_in(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", os.devnull)
    as_a_rank(hub)


@pytest.mark.parametrize("content", ["", "[1", "null", "of an earlier run"])
def test_a_link_that_is_damaged_or_old_is_not_borrowed(hub, tmp_path, content):
    as_a_rank(hub)
    [link] = links_in(tmp_path / "user-cache")
    resolved, url = json.loads(link.read_text())
    link.write_text(json.dumps([resolved - 600, url]) if " " in content else content)
    as_a_rank(hub)
    as_a_rank(hub)
    assert len(hub.log) == 2


def test_a_file_uploaded_anew_is_not_read_through_its_old_link(hub, other):
    stored = ["old.tar"]
    hub.redirect = lambda _: f"{other.url}/{stored[0]}?Signature=first&Policy=any"
    shutil.copy(hub.folder / "train-000.tar", hub.folder / "old.tar")
    as_a_rank(hub)
    write_tar(hub.folder / "train-000.tar", sample(0))
    stored[0] = "train-000.tar"
    as_a_rank(hub)
    stored[0] = "train.json"
    assert whole(SHARD) == (hub.folder / "train.json").read_bytes()


def test_a_rate_limit_is_waited_out_beyond_the_patience_and_named(hub, setenv, caplog):
    setenv(SHARDPIPE_PATIENCE=0.5)
    hub.answers = lambda _: len(hub.log) == 1 and (429, limited(1))
    assert whole(SHARD) == (hub.folder / "train-000.tar").read_bytes()
    assert len(hub.log) == 2
    assert "rate limit is reached, HTTP 429. Waiting 1 s" in caplog.text


@pytest.mark.parametrize("seconds", [0, 1, 86400])
def test_a_rate_limit_that_does_not_end_is_an_error(hub, setenv, monkeypatch, seconds):
    monkeypatch.setattr("shardpipe.storage.retry.MAX_WINDOWS", 1)
    setenv(SHARDPIPE_PATIENCE=0.05)
    hub.answers = lambda _: (429, limited(seconds))
    assert "rate limit is reached" in refusal(whole, SHARD)


def test_a_bucket_is_listed_read_and_written(hub, originals, monkeypatch):
    def tree(seen):
        before, listed, prefix = unquote(seen.path).partition("/tree")
        files = (str(path.relative_to(hub.folder)) for path in hub.folder.rglob("*.tar"))
        found = [{"type": "file", "path": path} for path in files if path.startswith(prefix[1:])]
        return (
            listed and before == "/api/buckets/org/name" and (200, {}, json.dumps(found).encode())
        )

    def upload(_, bucket, *, add):  # the real one speaks Xet
        assert bucket == "org/name"
        for path, name in add:
            shutil.copy(path, hub.folder / name)

    monkeypatch.setattr("huggingface_hub.HfApi.batch_bucket_files", upload, raising=False)
    hub.answers, bucket = tree, "hf://buckets/org/name"
    assert len(expand(bucket)) == 3
    for name in "data.v2", "data.v22":
        shutil.copytree(originals.parent, hub.folder / name)
    assert epoch(index(f"{bucket}/data.v2", f"{bucket}/made.json")) == epoch(originals)
    assert "has no revisions" in refusal(whole, f"{bucket}@main/train.json")
