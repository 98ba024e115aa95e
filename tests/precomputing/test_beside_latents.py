"""An image or a clip that is read beside its latent gets the crop, flip and frames of that."""

import shutil

import pytest
import torch
from support import ROOT, picture, write_tar
from support.clips import numbered_clip
from support.commands import printed

import shardpipe as sp

BUCKETS = ["32x32", "24x40"]
BOTH = {"image": "jpg", "latent": "latent"}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    images = {n: picture(*((60, 50) if n < 5 else (40, 80)), n) for n in range(8)}
    members = {f"{n}.{e}": image for n, image in images.items() for e in ("jpg", "hint.jpg")}
    return write_tar(tmp_path_factory.mktemp("source") / "a.tar", members)


def encoded(source, output, name="image", **arguments):
    stream = sp.ValStream(source, **{"batch_size": 4, "fields": {"image": "jpg"}} | arguments)
    return sp.precompute(stream, lambda b: {"latent": b[name], "n": b["valid"]}, output)


def epoch(data, **arguments):
    return list(sp.Loader(sp.TrainStream(data, batch_size=4, **arguments), num_workers=0))


@pytest.mark.parametrize("crop", ["center", "random", sp.RandomResizedCrop(), sp.Letterbox(0)])
def test_an_image_gets_the_crop_and_flip_that_were_encoded(shard, tmp_path, crop):
    data = encoded(shard, tmp_path, buckets=BUCKETS, crop=crop, flip=True)
    for arguments in [
        {"buckets": BUCKETS},
        {"buckets": BUCKETS, "crop": crop, "flip": True},
        {"buckets": BUCKETS, "decode": sp.Decode(cache=True)},
        {"buckets": sp.Buckets.by("latent")},
        {"buckets": sp.Buckets.by("latent"), "fields": BOTH | {"image": "hint.jpg"}},
    ]:
        batches = epoch(data, **{"fields": BOTH} | arguments)
        assert all(batch["image"].equal(batch["latent"]) for batch in batches)
        assert sum(batch["valid"].sum() for batch in batches) == 8
        assert set(torch.cat([batch["flipped"] for batch in batches]).tolist()) == {False, True}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"buckets": ["16x16"]}, "buckets that precompute had"),
        ({"buckets": BUCKETS, "flip": True}, "Leave out flip=True"),
        ({"buckets": BUCKETS, "crop": "random"}, "Leave out crop="),
    ],
)
def test_another_crop_is_refused_beside_a_latent_but_not_beside_a_score(
    shard, tmp_path, arguments, message
):
    data = encoded(shard, tmp_path, buckets=BUCKETS)
    with pytest.raises(sp.ShardpipeError, match=message):
        epoch(data, fields=BOTH, on_error="skip", **arguments)
    assert epoch(data, fields={"image": "jpg", "n": "n"}, **arguments)


def test_a_crop_that_the_function_has_made_is_not_known(shard, tmp_path):
    def function(batch):
        return {"latent": batch["image"].flip(-1), "flipped": batch["valid"]}

    data = sp.precompute(sp.ValStream(shard, batch_size=4, buckets=BUCKETS), function, tmp_path)
    with pytest.raises(sp.ShardpipeError, match="flipped True"):
        epoch(data, fields=BOTH, buckets=BUCKETS)


def test_only_a_picture_field_that_was_encoded_keeps_its_crop(shard, tmp_path):
    view = sp.Picture("jpg", size=16, crop=sp.RandomResizedCrop(), flip=True)
    data = encoded(shard, tmp_path, "view", fields={"view": view})
    fields = {"view": view, "other": view, "latent": "latent"}
    runs = [epoch(data, fields=fields, seed=seed) for seed in range(2)]
    assert all(batch["view"].equal(batch["latent"]) for run in runs for batch in run)
    first, second = (
        next(b["other"][b["__key__"].index("0")] for b in run if "0" in b["__key__"])
        for run in runs
    )
    assert not first.equal(second)


def test_a_clip_gets_the_frames_that_were_encoded(tmp_path):
    clips = write_tar(tmp_path / "a.tar", {f"{n}.mp4": numbered_clip(20 + n) for n in range(4)})
    buckets, video = sp.Buckets.for_resolution(32, frames=[3]), {"video": sp.Video("mp4", fps=10)}
    data = encoded(clips, tmp_path / "out", "video", buckets=buckets, fields=video, flip=True)
    for own in buckets, sp.Buckets.by("latent"):
        (batch,) = epoch(data, fields=video | {"latent": "latent"}, buckets=own)
        assert batch["video"].equal(batch["latent"])
    with pytest.raises(sp.ShardpipeError, match="fps=10"):
        epoch(data, fields={"video": sp.Video("mp4"), "latent": "latent"}, buckets=buckets)


@pytest.mark.parametrize("version", [1, 2])
def test_what_each_format_stored_is_followed(tmp_path, version):
    fixtures = shutil.copytree(ROOT / "tests/fixtures", tmp_path / "fixtures")
    data = fixtures / f"precomputed-v{version}/manifest.json"
    arguments = {"fields": {"image": "png", "latent": "latent"}, "buckets": ["16x16"]}
    (batch,) = epoch(data, crop=sp.CenterCrop(0.9), **arguments)
    assert (
        torch.nn.functional.avg_pool2d(batch["image"].float(), 8).bfloat16().equal(batch["latent"])
    )
    with pytest.raises(sp.ShardpipeError, match=["crop_top_left", "another crop"][version - 1]):
        epoch(data, crop=sp.Letterbox(), **arguments)


def test_packed_latents_stay_with_their_images_when_indexed_again(shard, tmp_path):
    data = encoded(shard, tmp_path / "latents", buckets=BUCKETS, crop="random", flip=True)
    printed("pack", data.save(tmp_path / "all.json"), "-o", packed := tmp_path / "packed")
    tar = packed / "train-000000.tar"
    elsewhere = sp.build_manifest(packed, tmp_path / "other.json")
    for source in tar, elsewhere, sp.build_manifest(packed, packed / "manifest.json"):
        batches = epoch(source, buckets=BUCKETS, fields=BOTH)
        assert batches and all(batch["image"].equal(batch["latent"]) for batch in batches)
    assert [path.name for path in packed.glob("*.json")] == ["manifest.json"]
    with pytest.raises(sp.ShardpipeError, match="not packed with the same precomputed values"):
        sp.build_manifest([shard, tar], tmp_path / "both.json", allow_overlap=True)
    # The source's tars hold no value, though the manifest that is replaced names them.
    plain = sp.build_manifest(shard, tmp_path / "all.json")
    assert "image" in epoch(plain, buckets=BUCKETS)[0]
