"""`Picture`: a member with a size and crops of its own."""

import warnings

import pytest
import simplejpeg
import torch
from support import picture
from support.batches import WAYS, from_stream, tar_of

import shardpipe as sp

RANDOM = {"crop": sp.RandomResizedCrop(), "flip": True}
PAIR = {"jpg": picture(80, 40, 1), "ref.jpg": picture(30, 60, 2)}


@pytest.mark.parametrize("make", WAYS)
@pytest.mark.parametrize("crop", ["center", sp.CenterCrop(0.5), sp.Letterbox()], ids=repr)
def test_a_picture_is_fitted_as_if_it_were_the_main_one(tmp_path, make, crop):
    fields = {"image": "jpg", "style": sp.Picture("ref.jpg", size="24x16", crop=crop)}
    batch = make(tmp_path, [PAIR] * 8, buckets=32, crop="random", flip=True, fields=fields)
    alone = make(tmp_path, [PAIR] * 8, buckets=["24x16"], crop=crop, fields={"image": "ref.jpg"})
    assert batch["style"].shape == (8, 3, 16, 24) and torch.equal(batch["style"], alone["image"])


@pytest.mark.parametrize("make", WAYS)
def test_all_views_differ_and_come_from_one_decoding(tmp_path, make, monkeypatch):
    calls, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(1) or decode(*a, **k)
    )
    fields = {name: sp.Picture("jpg", size=16, views=3, **RANDOM) for name in ("a", "b")}
    fields["small"] = sp.Picture("jpg", size=8, views=1, **RANDOM)
    batch = make(tmp_path, [{"jpg": picture(300, 200)}] * 4, fields=fields)
    assert batch["a"].shape == (4, 3, 3, 16, 16) and batch["small"].shape == (4, 1, 3, 8, 8)
    assert len(torch.cat([batch["a"], batch["b"]]).flatten(0, 1).unique(dim=0)) == 24
    assert len(calls) == 4


def test_views_are_flipped_each_by_itself_and_anew_in_each_epoch(tmp_path):
    fields = {
        "plain": sp.Picture("jpg", size=8),
        "v": sp.Picture("jpg", size=8, flip=True, views=32),
    }
    with sp.Loader(sp.TrainStream(tar_of(tmp_path, [PAIR]), batch_size=1, fields=fields)) as loader:
        batches = list(loader.batches(2))
    plain = batches[0]["plain"][0]
    flips = [[torch.equal(view, plain.flip(-1)) for view in batch["v"][0]] for batch in batches]
    assert flips[0] != flips[1] and 6 < sum(flips[0]) < 26
    assert sum(torch.equal(view, plain) for view in batches[0]["v"][0]) == 32 - sum(flips[0])


@pytest.mark.parametrize("make", WAYS)
def test_a_second_picture_of_another_ratio_is_refused(tmp_path, make):
    with pytest.raises(sp.ShardpipeError, match=r'"ref.jpg" is 30x60.*80x40.*Picture'):
        make(tmp_path, [PAIR], buckets=32)


@pytest.mark.parametrize("make", WAYS)
def test_a_second_picture_that_is_only_smaller_is_fitted(tmp_path, make):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = make(tmp_path, [{"jpg": picture(101, 50), "low.jpg": picture(25, 13)}], buckets=32)
    assert batch["low.jpg"].shape == batch["image"].shape


def test_views_that_would_all_be_the_same_are_refused():
    with pytest.raises(sp.ShardpipeError, match="All 2 views would be the same"):
        sp.Picture("jpg", size=8, views=2)


def test_a_crop_that_would_reach_no_picture_is_refused(tmp_path):
    with pytest.raises(sp.ShardpipeError, match='do nothing to "v"'):
        from_stream(tmp_path, [PAIR], flip=True, fields={"v": sp.Picture("jpg", size=8)})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"size": (8, 8)}, "WIDTHxHEIGHT"),
        ({"size": 0}, "from 1 to"),
        ({"size": 8, "views": 0}, "views"),
        ({"size": 8, "views": 10**9}, "at most 1,024"),
        ({"size": 8, "crop": "middle"}, "crop must be"),
    ],
)
def test_wrong_settings_name_their_cause(arguments, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.Picture("jpg", **arguments)
