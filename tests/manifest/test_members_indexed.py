"""What the index records of a member: its digest, and its shape even where it is not decoded."""

import json

import numpy as np
import pytest
from support import ROOT, picture, valid_keys, write_tar
from support.clips import numbered_clip
from support.pictures import tiff
from support.reading import index, refusal
from xxhash import xxh3_64_intdigest

import shardpipe as sp
from shardpipe.manifest.read import Manifest

BANDS = tiff(1, 16, bytes(26), tags={277: 13})


def digests(path, extension):
    manifest = Manifest(path)
    return manifest.members([extension], np.arange(len(manifest)))[1].digests


def test_each_member_has_a_digest_through_joins_and_views(tmp_path):
    members = {"a.jpg": picture(8, 8), "b.jpg": picture(8, 8, 1), "b.bin": bytes(3_000_000)}
    captions = write_tar(tmp_path / "c.tar", {"b.txt": b"dog", "a.txt": b"cat"})
    path = index(tmp_path, write_tar(tmp_path / "a.tar", members), join={"c": captions})
    first, second, large = (xxh3_64_intdigest(data) >> 1 for data in members.values())
    assert digests(path, "jpg") == [first, second] and digests(path, "bin") == [0, large]
    view = sp.Dataset(path).keep(["b"]).save(tmp_path / "view.json")
    assert digests(view, "c.txt") == [xxh3_64_intdigest(b"dog") >> 1]


def test_an_old_manifest_has_no_digests_and_gains_none_by_saving(tmp_path):
    old = ROOT / "tests/fixtures/packed-v1/manifest.json"
    assert (
        digests(old, "jpg") == digests(sp.Dataset(old).save(tmp_path / "m.json"), "jpg") == [0, 0]
    )


def test_clips_are_indexed_and_a_bad_one_is_a_fault_only_if_asked(tmp_path):
    pytest.importorskip("av")
    tar = write_tar(tmp_path / "a.tar", {"a.mp4": numbered_clip(5), "b.mp4": b"no clip"})
    manifest = Manifest(index(tmp_path, tar, skip_bad=True))
    shapes = list(map(manifest.shape, manifest.fields["mp4"].shape))
    assert shapes[0][:3] == (32, 48, 5) and shapes[1] == ()
    assert 'sample "b"' in refusal(index, tmp_path, tar, video=True)


def test_a_picture_that_we_cannot_decode_is_a_fault_only_to_a_field_that_tries(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.tif": BANDS})
    for source in tar, index(tmp_path, tar, skip_bad=True):
        (batch,) = sp.ValStream(source, batch_size=1, fields={"n": sp.Field("tif", decode=len)})
        assert list(batch["n"]) == [len(BANDS)]
        with pytest.raises(sp.ShardpipeError, match='sample "a"'):
            list(sp.ValStream(source, batch_size=1, buckets=8))


def test_skip_bad_leaves_such_a_picture_out_from_among_others(tmp_path):
    """As it always has, so the states of those datasets still fit."""
    photo = {"b.jpg": picture(8, 8)}
    both = write_tar(tmp_path / "both.tar", {"a.tif": BANDS, **photo})
    with pytest.warns(sp.ShardpipeWarning, match='sample "a"'):
        skipped = json.loads(index(tmp_path, both, skip_bad=True).read_text())
    without = json.loads(index(tmp_path, write_tar(tmp_path / "b.tar", photo)).read_text())
    assert skipped["dataset"] == without["dataset"]
    assert valid_keys(sp.ValStream(both, batch_size=2, decode=False)) == ["a", "b"]


def test_a_manifest_of_version_3_opens_whole():
    path = ROOT / "tests/fixtures/manifest-v3/manifest.json"
    data, manifest = sp.Dataset(path), Manifest(path)
    assert data.keys() == ["0", "1", "2"] and data.column("score").tolist() == [0, 0.5, 1]
    boxes = {"kind": "boxes", "format": "yolo"}
    assert manifest.roles == {"boxes.txt": boxes, "mask.png": {"kind": "mask"}}
    (extent,) = manifest.extents("txt", np.array([2]))
    assert data[2]["txt"] == "caption 2" and extent.digest == 0x5BE43CF13A2790B5
