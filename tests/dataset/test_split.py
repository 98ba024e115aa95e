"""No image is on both sides of a split, and a second split holds out its share."""

import json

import numpy as np
import pytest
from support import picture, write_tar
from support.commands import printed, write_folder

import shardpipe as sp
from shardpipe.dataset import split
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import view_of


def indexed(folder, members):
    shard = write_tar(folder / "a.tar", members)
    return sp.Dataset(sp.build_manifest(shard, folder / "m.json", workers=1))


def sides(pair, name):
    return [set(side.column(name).tolist()) for side in pair]


@pytest.fixture
def captioned(tmp_path):
    """Twenty images, each in three samples."""
    data = indexed(tmp_path, {f"{n}.jpg": picture(8 + n // 3, 8) for n in range(60)})
    return data.with_column("photo", np.arange(60) // 3)


def test_a_leak_is_refused_until_by_says_what_goes_together(captioned):
    for seed in None, 1:
        with pytest.raises(sp.ShardpipeError, match=r"both sides.*by=COLUMN"):
            captioned.split(0.3, seed)
    named = captioned.with_column("name", [f"p{n}" for n in captioned.column("photo")])
    for by in "image", "photo", "name":
        rest, held = sides(named.split(0.3, by=by), "photo")
        assert rest and held and not rest & held
    assert set.intersection(*sides(captioned.split(0.3, by="key"), "photo"))
    one_each = captioned.where(np.arange(60) % 3 == 0)
    assert one_each.split(0.3)[1].keys() == one_each.split(0.3, by="key")[1].keys()


def test_a_group_keeps_its_side_whatever_the_type_of_its_column(captioned):
    floats = captioned.with_column("photo", captioned.column("photo") * 1.0)
    held = [sides(data.split(0.3, by="photo"), "photo")[1] for data in (captioned, floats)]
    assert held[0] == held[1] == {0, 2, 6, 7, 8, 11, 12, 15, 17, 19}  # never change this
    with pytest.raises(sp.ShardpipeError, match='"x" has no value for 1 sample'):
        captioned.with_column("x", [None, *range(59)]).split(0.3, by="x")


def test_without_digests_the_bytes_decide(captioned, monkeypatch):
    members = Manifest.members

    def undigested(*arguments):
        extensions, extents = members(*arguments)
        return extensions, extents._replace(digests=[0] * len(extensions))

    monkeypatch.setattr(Manifest, "members", undigested)
    with pytest.raises(sp.ShardpipeError, match="both sides"):
        captioned.split(0.3)
    # Other files with the same size and CRC-32, as small PNGs often are.
    _, held = split.split_view(view_of(captioned), 0.3, None, None, lambda e: b"%d" % e.offset)
    assert len(held) == len(captioned.split(0.3, by="key")[1])


def test_packed_captions_of_one_image_stay_together(tmp_path):
    rows = ({"file_name": f"{n}.jpg", "text": str(m)} for n in range(20) for m in range(1 + n % 3))
    files = {f"{n}.jpg": picture(8 + n, 8) for n in range(20)}
    write_folder(
        tmp_path / "in", files | {"metadata.jsonl": "\n".join(map(json.dumps, rows)).encode()}
    )
    printed("pack", tmp_path / "in", "-o", tmp_path / "out")
    data = sp.Dataset(tmp_path / "out/manifest.json")
    rest, held = sides(data.split(0.4), "width")
    assert rest and held and not rest & held
    saved = sp.Dataset(data.where("width > 12").save(tmp_path / "view.json"))
    assert sides(saved.split(0.4), "width")[1] == {width for width in held if width > 12}


def test_a_second_split_needs_another_seed(tmp_path):
    data = indexed(tmp_path, {f"{n}.cls": b"1" for n in range(2000)})
    rest, test = data.split(0.1)
    few = rest.where(np.arange(len(rest)) < 5)
    saved = sp.Dataset(few.save(tmp_path / "few.json"))
    for side in rest, test, few, saved, data.keep(rest.keys()), data.split(0.1, 0)[0]:
        with pytest.raises(sp.ShardpipeError, match="seed=1"):
            side.split(0.2)
    for held in rest.split(0.2, seed=1)[1], data.split(0.1, seed=1)[0].split(0.2)[1]:
        assert 0.17 < len(held) / 1800 < 0.23
    assert len(rest.split(0.2, seed=0)[1]) == len(data.split(0.2)[1]) - len(test)
