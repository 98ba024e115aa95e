"""The commands name all that is left out, point to the next step, and show no secret."""

import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from support import picture, write_tar
from support.commands import command, printed, refusal, result, write_folder

import shardpipe as sp


@pytest.fixture
def packed(tmp_path):
    printed("pack", write_folder(tmp_path / "in", {"a.jpg": None}), "-o", tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def served(packed, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", str(packed.parent / "cache"))
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)  # has the query
    handler = partial(SimpleHTTPRequestHandler, directory=packed)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "form", ["http://me:hunter2@{}", "http://{}?Signature=hunter2" + "x" * 300]
)
def test_no_output_holds_a_secret(served, tmp_path, form):
    url, page = form.format(f"{served}/manifest.json"), tmp_path / "a.html"
    views = [], ["--step", 0], ["--key", "a"], ["--rank", 0], ["--left-out"], ["--html", page]
    runs = [["inspect", url, *view] for view in views]
    runs.append(["pack", url, "-o", tmp_path / "again", "--overwrite"])
    runs += [[*run, "--json"] for run in runs]
    runs.append(["bench", url, "--batch-sizes", 1, "--workers", 0, "--seconds", 0.01, "--json"])
    for run in runs:
        status, out, err = command(*run)
        assert status == 0 and "hunter2" not in out + err, run
    assert "hunter2" not in page.read_text() + refusal("inspect", url, "--html", url)


def test_every_sample_that_is_left_out_is_listed_and_the_warning_says_how(tmp_path):
    members = {"ok.jpg": picture(64, 64), "lone.txt": b"x", "bad.jpg": b"?"}
    tiny = {f"tiny{number}.jpg": picture(8, 8) for number in range(3)}
    shards = [write_tar(tmp_path / "a.tar", members), write_tar(tmp_path / "b.tar", tiny)]
    with pytest.warns(UserWarning, match="Left out"):
        manifest = sp.build_manifest(shards, tmp_path / "a.json", skip_bad=True)
    words = "inspect", manifest, "--min-side", 9, "--left-out"
    entries = result(*words)["left_out"]
    assert [(e["shard"][-5:], e["key"], e["by"]) for e in entries] == [
        ("a.tar", "bad", "index"),
        ("a.tar", "lone", "stream"),
        *(("b.tar", f"tiny{number}", "stream") for number in range(3)),
    ]
    lines = printed(*words).splitlines()
    assert len(lines) == 6 and f'{shards[1]}: sample "tiny2": it is under min_side=9' in lines[-1]
    with pytest.warns(UserWarning) as caught:
        sp.ValStream(manifest, batch_size=1, buckets=sp.Buckets.for_resolution(64, min_side=9))
    assert any("inspect --left-out" in str(warning.message) for warning in caught)


def test_a_packed_folder_points_to_its_manifest(packed, tmp_path):
    for name, *flags in ["inspect"], ["bench"], ["pack", "-o", tmp_path / "again"]:
        message = refusal(name, packed, *flags)
        assert str(packed / "manifest.json") in message and "shardpipe index" not in message


def test_a_sample_with_nothing_to_resize_is_told_what_it_lacks(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.jpg": picture(64, 64), "b.txt": b"x"})
    manifest = sp.build_manifest(shard, tmp_path / "a.json")
    message = refusal("pack", manifest, "-o", tmp_path / "out", "--resize", 32)
    assert "keep theirs in .jpg, and this one has only .txt" in message


def test_one_of_a_thing_is_not_plural(tmp_path):
    folder, page = (
        write_folder(tmp_path / "in", {"a.jpg": None, "b.heic": b"x"}),
        tmp_path / "a.html",
    )
    text = printed("pack", folder, "-o", tmp_path / "out")
    text += printed("inspect", tmp_path / "out/manifest.json", "--html", page) + page.read_text()
    assert "1 sample in 1 shard" in text
    assert not re.search(r"\b1 (sample|file|step|shard)s", text)
