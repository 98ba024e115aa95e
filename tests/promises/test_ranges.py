"""Rows that are read by range are those of whole members, wherever the shards lie."""

import gzip
import json
import shutil

import numpy as np
import pytest
from support import ROOT, valid_keys, write_tar
from support.clips import numbered_clip, numbers_in
from support.commands import printed
from support.contents import contents
from support.disks import Disk
from support.large import FPS, FRAMES, long_film
from support.reading import flip, saved
from support.servers import Server
from support.sounds import recording, time_of

import shardpipe as sp
from shardpipe.inspection import verify
from shardpipe.manifest.format import layout_crc
from shardpipe.manifest.indexing import large
from shardpipe.manifest.indexing import members as measuring
from shardpipe.manifest.read import Manifest
from shardpipe.readahead.spool import SPOOLED
from shardpipe.storage import reader
from shardpipe.storage.stretches import LargeMember

pytestmark = pytest.mark.filterwarnings("ignore:.*mostly fillers")

VOLUME = np.arange(72 * 128 * 128, dtype=np.float32).reshape(72, 128, 128)
CLIPS = {
    "fields": {"video": sp.Video("mp4;mkv"), "sound": sp.Audio("mp4;mkv", rate=8000)},
    "buckets": sp.Buckets(["40x32"], frames=[4]),
    "batch_size": 2,
}
PATCHES = {
    "fields": {"volume": sp.Array("npy", channels=None), "points": "points.npy"},
    "crop": sp.Patch((8, 16, 16), around="points", share=0.5),
    "batch_size": 2,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, _isolated):
    folder = tmp_path_factory.mktemp("large")
    members = {"a.mp4": long_film(), "b.mkv": long_film("matroska")}
    for number, key in enumerate("ab"):
        members[f"{key}.npy"] = saved(np.save, VOLUME + number)
        members[f"{key}.points.npy"] = saved(np.save, np.array([[60, 9, 100 + number]]))
    write_tar(folder / "0.tar", dict(sorted(members.items())))
    sp.build_manifest(folder / "0.tar", folder / "m.json", workers=1)
    head = json.loads((folder / "m.json").read_text())  # as a release with no stretches wrote it
    del head["stretches"]
    (folder / "old.json").write_text(json.dumps(head | {"layout_crc32": layout_crc(head)}))
    (tables,) = folder.glob("m.*.tables")
    shutil.copy(tables, folder / tables.name.replace("m", "old", 1))
    return folder


def run(source, steps=2, workers=0, **arguments):
    """The rows, and the bytes that were read for each."""
    with sp.Loader(
        sp.TrainStream(source, **arguments | {"batch_size": 4}), num_workers=workers
    ) as loader:
        batches = contents(loader.batches(steps))
        return batches, loader.stats()["bytes_read"] / steps / 4


def whole(source, **arguments):
    with pytest.warns(sp.ShardpipeWarning, match="read whole.*shardpipe index"):
        batches, size = run(source, **arguments)
    assert size > 4 << 20
    return batches


@pytest.mark.parametrize("arguments", [CLIPS, PATCHES], ids=["clips", "patches"])
def test_a_disk_a_slow_mount_and_a_store_give_the_rows_of_whole_members(
    folder, arguments, monkeypatch
):
    expected = whole(folder / "old.json", **arguments)
    batches, size = run(folder / "m.json", **arguments)
    assert batches == expected and size < 2 << 20
    with Server(folder) as server:
        asked, read = [], reader.Reader.read
        monkeypatch.setattr(reader.Reader, "read", lambda *a: asked.append(a[1]) or read(*a))
        assert run(f"{server.url}/m.json", **arguments)[0] == expected
        assert max(seen.sent for seen in server.reads()) < 1 << 20
    disk = Disk(monkeypatch)
    assert run(folder / "m.json", **arguments)[0] == expected
    assert max(read.size for read in disk.reads) < 1 << 20
    assert {part.shard for part in asked if part.size > 1000} == {SPOOLED}  # all was foreseen


def test_a_worker_reads_what_was_not_foreseen_with_the_secret_of_its_shard(folder, monkeypatch):
    monkeypatch.setattr(LargeMember, "foreseen", lambda _: [])
    signed = sp.Remote(urls=lambda url: f"{url}?sig=1")
    with Server(folder) as server:
        server.allows = lambda seen: seen.query == "sig=1" or not seen.path.endswith(".tar")
        remote = run(f"{server.url}/m.json", steps=1, workers=1, remote=signed, **PATCHES)
    assert remote[0] == run(folder / "m.json", steps=1, **PATCHES)[0]


def test_a_window_takes_three_requests_at_most(folder):
    with Server(folder) as server:
        windows = sp.Dataset(f"{server.url}/m.json").windows(length=2)
        batches = list(sp.ValStream(windows, **CLIPS))
    assert len(keys := valid_keys(batches)) == 2 * FRAMES / FPS / 2
    assert len(server.reads()) <= 3 * len(keys)
    for batch in batches:
        for key, video in zip(batch["__key__"], batch["video"], strict=True):
            assert numbers_in(video)[0] == (20 * int(key[2:]) + 8) % 100


@pytest.mark.parametrize("place", ["disk", "slow disk", "store"])
def test_a_damaged_stretch_fails_only_the_rows_that_read_it(folder, tmp_path, place, monkeypatch):
    shutil.copytree(folder, tmp_path := tmp_path / "copy")
    flip(tmp_path / "0.tar", long_film()[len(long_film()) * 9 // 16 :][:64])
    if place == "slow disk":
        Disk(monkeypatch)
    with Server(tmp_path) as server:
        data = sp.Dataset(f"{server.url if place == 'store' else tmp_path}/m.json")
        windows = data.windows(length=2).keep(["a@0", "a@4", "a@7"])
        assert valid_keys(sp.ValStream(windows, on_error="skip", **CLIPS)) == ["a@0", "a@7"]
        with pytest.raises(sp.ShardpipeError, match=r'"a@4": \.mp4: its CRC-32'):
            list(sp.ValStream(windows, **CLIPS))


@pytest.mark.parametrize("held", [1 << 30, 0], ids=["whole", "in parts"])
def test_verify_checks_every_stretch(folder, tmp_path, monkeypatch, held):
    def damage():
        return [own for task in verify.verify(manifest, None, 1) for own in task.damage]

    monkeypatch.setattr(verify, "MAX_HELD_BYTES", held)
    monkeypatch.setattr(verify, "TASK_BYTES", 1 << 30)
    shutil.copytree(folder, tmp_path := tmp_path / "copy")
    manifest = Manifest(tmp_path / "m.json")
    assert not damage()
    flip(tmp_path / "0.tar", long_film()[2 << 20 :][:64])
    assert [(own.key, "CRC-32" in own.cause) for own in damage()] == [("a", True)]
    data = manifest.stretches.data.copy()
    data[manifest.stretches.start + 40] ^= 1
    manifest.stretches = manifest.stretches._replace(data=data)
    assert len(damage()) == 4


def test_saved_joined_packed_and_precomputed_manifests_keep_the_stretches(folder, tmp_path):
    def outlined(path):
        return np.count_nonzero(Manifest(path).stretches.outline)

    data, only = sp.Dataset(folder / "m.json"), {"fields": {"points": "points.npy"}}
    data.keep(["b"]).save(tmp_path / "b.json")
    data.windows(length=2).keep(["a@1"]).save(tmp_path / "window.json")
    captions = write_tar(tmp_path / "captions.tar", {"a.txt": b"a", "b.txt": b"b"})
    sp.build_manifest(captions, tmp_path / "joined.json", join={"x": folder / "0.tar"}, workers=1)
    stream = sp.ValStream(data, batch_size=2, **only)
    sp.precompute(stream, lambda batch: {"z": batch["points"]}, tmp_path / "z")
    printed("pack", tmp_path / "b.json", "-o", tmp_path / "packed")
    names = "b.json", "window.json", "packed/manifest.json", "joined.json", "z/manifest.json"
    assert [outlined(tmp_path / name) for name in names] == [2, 2, 2, 4, 4]


def test_a_member_past_the_limit_is_indexed_and_read_in_parts(folder, tmp_path, monkeypatch):
    for module in measuring, reader:
        monkeypatch.setattr(module, "MAX_MEMBER_BYTES", 2 << 20)
    monkeypatch.setattr(large, "MAX_HELD_BYTES", 0)
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress((folder / "0.tar").read_bytes(), 0))
    expected = Manifest(folder / "m.json").stretches.data
    for tar in shutil.copy(folder / "0.tar", tmp_path), tmp_path / "0.tar.gz":
        manifest = sp.build_manifest(tar, tmp_path / "m.json", workers=1)
        assert np.array_equal(Manifest(manifest).stretches.data, expected)
        assert valid_keys(sp.ValStream(manifest, **CLIPS)) == ["a", "b"]
    with pytest.raises(sp.ShardpipeError, match=r"past the limit .* read whole"):
        sp.Dataset(manifest)["a"]


def test_a_long_recording_is_read_by_range_though_it_is_small(tmp_path):
    members = {f"{seconds}.wav": recording("wav", seconds, 4000) for seconds in (40, 61)}
    manifest = sp.build_manifest(write_tar(tmp_path / "0.tar", members), tmp_path / "m.json")
    assert np.count_nonzero(Manifest(manifest).stretches.outline) == 1
    windows = sp.Dataset(manifest).windows(length=1).keep(["40@30", "61@30"])
    stream = sp.ValStream(windows, batch_size=2, fields={"sound": sp.Audio("wav", rate=4000)})
    with sp.Loader(stream, num_workers=0) as loader:
        ((whole, ranged),) = (batch["sound"] for batch in loader)
        assert loader.stats()["bytes_read"] < len(members["40.wav"]) + len(members["61.wav"]) / 2
    assert whole.any() and whole.equal(ranged)


def test_inspect_names_a_layout_that_is_read_whole(tmp_path):
    clip = numbered_clip(24, format="avi", options="bf=2")
    tar = write_tar(tmp_path / "0.tar", {"a.avi": clip + bytes(4 << 20), "b.avi": clip})
    manifest = sp.build_manifest(tar, tmp_path / "m.json", workers=1)
    text = " ".join(printed("inspect", manifest, "--frames", 4, "--batch-size", 1).split())
    assert '1 sample(s) have a "avi" of over 4 MiB that is read whole' in text and '"a"' in text


def test_stored_stretches_of_version_3_are_read_by_range():
    """Never update this fixture."""
    manifest = ROOT / "tests/fixtures/stretches-v3/manifest.json"
    fields = {"video": sp.Video("mp4"), "sound": sp.Audio("mp4", rate=8000)}
    volumes = {"fields": {"volume": sp.Array("npy", channels=None)}, "crop": sp.Patch((3, 8, 8))}
    batches = []
    for arguments in CLIPS | {"fields": fields}, volumes:
        with sp.Loader(
            sp.ValStream(manifest, **arguments | {"batch_size": 1}), num_workers=0
        ) as loader:
            batches += loader
            assert loader.stats()["bytes_read"] < 1 << 18
    assert numbers_in(batches[0]["video"][0]) == [10, 11, 12, 13]
    heard = batches[0]["sound"][0, 0].numpy()
    assert time_of(heard, 8000, 3333 / 8000) == pytest.approx(10 / 24, abs=0.001)
    first = batches[1]["crop_start"][0, 0]
    assert batches[1]["volume"][0, 0, :, 0, 0].tolist() == [first, first + 1, first + 2]
