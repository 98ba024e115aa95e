"""What a row of `Mosaic` shows, what follows it, what it costs, and what is refused."""

import io
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from support import picture, write_shards
from support.contents import contents
from support.decoding import needs_nvimgcodec
from support.scenes import HEIGHT, WIDTH, classes, encoded, extent, scene, yolo
from support.servers import Server

import shardpipe as sp
from shardpipe.codecs.picture.pixels import Decoding
from shardpipe.plan.position import Position
from shardpipe.runtime.mosaic import MosaicMaker
from shardpipe.storage.reader import Reader
from shardpipe.stream.base import cursor_of

SAMPLES = 16
OBJECT = {1: (24, 12, 192, 96)}  # so that most tiles show some of it


def members(number, prefix):
    """A green rectangle in every orientation, and a flat image whose red is the sample's number."""
    key, orientation = f"{number:05}", number % 8 + 1
    np.save(depth := io.BytesIO(), classes(OBJECT).astype(np.uint16) * (1000 + number))
    return {
        f"{key}.jpg": scene(OBJECT, orientation),
        f"{key}.flat.png": encoded(np.full((HEIGHT // 6, WIDTH // 6, 3), (number, 0, 0), np.uint8)),
        f"{key}.seg.png": encoded(classes(OBJECT)),
        f"{key}.txt": yolo({number: OBJECT[1]}).encode(),
        f"{key}.depth.npy": depth.getvalue(),
        f"{key}.cls": b"%d" % number,
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return sp.build_manifest(write_shards(folder, SAMPLES, 1, make=members), folder / "train.json")


def loader(source, **given):
    arguments = {"batch_size": 8, "buckets": ["96x96"], "crop": sp.Mosaic(), "flip": True}
    stream = sp.TrainStream(source, **arguments | {"fields": {"image": "jpg"}} | given)
    return sp.Loader(stream, num_workers=0, threads=2)


@pytest.mark.parametrize("side", [32, 96], ids=["shrunk by the decoder", "whole"])
def test_masks_arrays_boxes_and_second_images_lie_on_their_tiles(source, side):
    fields = {
        "image": "jpg",
        "flat": "flat.png",
        "mask": sp.Mask("seg.png", fill=255),
        "depth": sp.Array("depth.npy", channels=None, resize="nearest", fill=7),
        "targets": sp.Boxes("txt", format="yolo", extras=["index"]),
        "own": sp.Picture("flat.png", size=4),
        "cls": "cls",
    }
    crop, count = sp.Mosaic(0.8, fill=(200, 0, 201)), 0
    for batch in loader(source, fields=fields, crop=crop, buckets=[f"{side}x{side}"]):
        assert batch["own"][:, 0, 0, 0].tolist() == batch["cls"].tolist()
        for row, keys in enumerate(batch["mosaic_keys"]):
            image, (red, _, _), (mask,) = (batch[name][row] for name in ("image", "flat", "mask"))
            assert keys[0] == batch["__key__"][row] and len(set(keys)) in (1, 4)
            assert set(red.unique().tolist()) - {200} == set(map(int, keys))
            assert (image[2] == 201).equal(mask == 255) and (red == 200).equal(mask == 255)
            assert ((image[1] > 127) != (mask == 2)).sum() < 2 * side
            depth = torch.where(mask == 255, 7, (mask == 2) * (2000 + 2 * red.int()))
            assert batch["depth"][row, 0].int().equal(depth.int())

            target = batch["targets"][row]
            assert target["index"].tolist() == [0] * len(target["labels"])
            for box, label in zip(target["boxes"], target["labels"], strict=True):
                assert box.tolist() == pytest.approx(extent((red == label) & (mask == 2)), abs=0.51)
                count += 1
            # `affine` is that of the row's own image.
            corners = torch.tensor([[0, 0, 1.0], [WIDTH, HEIGHT, 1]]) @ batch["affine"][row].T
            own = corners.sort(dim=0).values.clamp(0, side).flatten().tolist()
            assert own == pytest.approx(extent(red == int(keys[0])), abs=0.51)
    assert count > 2 * SAMPLES


def test_tiles_stay_inside_and_apart_for_any_sizes():
    draw = random.Random(0)
    for seed in range(400):
        crop = sp.Mosaic(1, draw.choice([(0.01, 0.1), (0.5, 1.5), (5, 100)]), draw.choice([0, 0.5]))
        *sizes, target = [tuple(draw.choice([2, 3, 50, 333]) for _ in "hw") for _ in range(5)]
        tiles, painted = crop.tiles(sizes, target, seed, seed % 2 == 1), np.zeros(target, int)
        assert tiles[0] == crop(sizes[0], target, seed, seed % 2 == 1)
        for tile, (h, w) in zip(tiles, sizes, strict=True):
            top, left, height, width = tile.source
            assert 0 <= top < top + height <= h and 0 <= left < left + width <= w
            assert painted[tile.paste].shape == tile.destination[2:] and painted[tile.paste].size
            painted[tile.paste] += 1
        assert painted.max() == 1


def test_scales_shifts_and_the_share_of_mosaics_are_as_asked():
    crop = sp.Mosaic(0.25, (0.2, 0.6), 0.15)
    alone = [seed for seed in range(1000) if not crop.has_partners(seed)]
    boxes = np.array([crop((500, 500), (1000, 1000), seed, False).destination for seed in alone])
    shifts = boxes[:, :2] + boxes[:, 2:] / 2 - 500
    assert len(alone) == pytest.approx(750, abs=40)
    assert np.percentile(boxes[:, 2], [0, 50, 100]) == pytest.approx([200, 400, 600], abs=20)
    assert np.percentile(shifts, [0, 50, 100]) == pytest.approx([-150, 0, 150], abs=12)


def test_one_image_with_no_scale_or_shift_is_a_letterbox(source):
    crops = sp.Mosaic(0, (1, 1), 0), sp.Letterbox()
    ours, theirs = (next(iter(loader(source, crop=crop))) for crop in crops)
    assert ours["affine"].equal(theirs["affine"])
    assert (ours["image"].float() - theirs["image"]).abs().mean() < 1  # bilinear, and bicubic


def test_from_the_epoch_until_every_row_is_one_image(source):
    with loader(source, crop=sp.Mosaic(until=1)) as train:
        counts = [{len(keys) for b in train for keys in b["mosaic_keys"]} for _ in range(2)]
    assert counts == [{4}, {1}]


@pytest.mark.parametrize(("batch_size", "decoded"), [(8, 8), (4, 4), (2, 4), (6, 8)])
def test_whole_groups_are_read_and_decoded_once(source, monkeypatch, batch_size, decoded):
    runs, run = [], Decoding.run
    monkeypatch.setattr(Decoding, "run", lambda self: runs.append(self) or run(self))
    arguments = {"buckets": ["32x32"], "crop": sp.Mosaic(), "fields": {"image": "jpg"}}
    stream = sp.TrainStream(source, batch_size=batch_size, rank=1, world_size=2, **arguments)
    job = cursor_of(stream).schedule().job(Position())
    with closing(MosaicMaker(cursor_of(stream).recipe, Reader(None), threads=3)) as maker:
        assert len(maker.start(job)().batch["image"]) == batch_size
    assert len(job.rows) == len(runs) == decoded


def test_a_damaged_partner_gives_its_place_to_the_rows_own_image(tmp_path):
    def damaged(number, prefix):
        return {f"{number}.jpg": picture(64, 48, number)[: -60 if number == 2 else None]}

    tars = write_shards(tmp_path, 4, 1, make=damaged)
    source = sp.build_manifest(tars, tmp_path / "train.json")
    (batch,) = loader(source, batch_size=4, on_error="skip")
    for key, valid, keys in zip(*map(batch.get, ["__key__", "valid", "mosaic_keys"]), strict=True):
        assert sorted(keys) == (sorted(["0", "1", "3", key]) if valid else [key])
    assert batch["valid"].sum() == 3
    with pytest.raises(sp.ShardpipeError, match='sample "2"'):
        list(loader(source, batch_size=4))


def test_a_mix_and_a_timeline_give_mosaics(source):
    data = sp.Dataset(source)
    mix = sp.Mix({"a": (data, 1), "b": (data, 1)})
    whole = list(loader(sp.Timeline({0: data, 1: mix}), batch_size=4).batches(3))
    halves = loader(sp.Timeline({0: data, 1: mix}), batch_size=2, rank=1, world_size=2).batches(3)
    assert contents(halves) == [rows[2:] for rows in contents(whole)]


def test_a_store_gives_the_same_rows_with_the_cache_cold_warm_or_cleared(source, tmp_path):
    fields = {"image": "jpg", "cls": "cls", "mask": sp.Mask("seg.png", fill=0)}
    arguments = {"batch_size": 2, "rank": 1, "world_size": 2, "fields": fields}
    expected, cached = loader(source, **arguments), sp.Decode(cache=True)
    with Server(Path(source).parent) as server:
        url = f"{server.url}/train.json"
        with loader(url, decode=cached, cache_dir=tmp_path, **arguments) as remote:
            for epoch in range(4):
                assert contents(remote) == contents(expected)
                for entry in tmp_path.glob("pixels/??/*") if epoch == 1 else ():
                    entry.unlink()
            assert remote.stats()["cache_hits"] >= SAMPLES / 2


@needs_nvimgcodec
def test_a_decoding_device_leaves_mosaics_to_the_cpu(source):
    fields = {"image": "jpg", "own": sp.Picture("jpg", size=8)}
    ways = True, sp.Decode(device="cpu")
    usual, other = (next(iter(loader(source, decode=way, fields=fields))) for way in ways)
    assert all(usual[name].equal(other[name]) for name in fields)


def test_bucket_batches_takes_partners_from_its_batch():
    samples = [{"__key__": str(n), "jpg": picture(64, 48, n)} for n in range(6)]
    stage = sp.bucket_batches(batch_size=6, buckets=["32x32"], crop=sp.Mosaic())
    (batch,) = stage(samples)
    assert " ".join(map("".join, batch["mosaic_keys"])) == "0123 1230 2301 3012 4523 5234"
    with pytest.raises(sp.ShardpipeError, match="counts no epochs"):
        sp.bucket_batches(batch_size=6, buckets=["32x32"], crop=sp.Mosaic(until=3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"buckets": None}, "needs a size"),
        ({"decode": False}, "decode=False"),
        ({"fields": {"image": "jpg", "m": sp.Mask("seg.png")}}, "Mosaic pads the mask"),
        ({"fields": {"image": "jpg", "all": "*.png"}}, '"all" would have to follow'),
        ({"fields": {"image": "jpg", "mosaic_keys": "cls"}}, "adds the key"),
        (
            {"fields": {"image": "jpg", "p": sp.Picture("jpg", size=8, crop=sp.Mosaic())}},
            "no other",
        ),
    ],
)
def test_what_cannot_go_with_it_is_refused(source, arguments, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        loader(source, **arguments)


def test_validation_is_refused_and_gets_rectangles_instead(source):
    with pytest.raises(sp.ShardpipeError, match="for_long_side"):
        sp.ValStream(source, batch_size=4, buckets=["32x32"], crop=sp.Mosaic())
    buckets = sp.Buckets.for_long_side(96)
    assert buckets.sizes == ((96, 32), (96, 64), (96, 96), (64, 96), (32, 96))
    assert len(sp.Buckets.for_long_side(640)) == 39 and set(buckets.tiers) == {96}
    with pytest.raises(sp.ShardpipeError, match="multiple of step=32"):
        sp.Buckets.for_long_side(100)


@pytest.mark.parametrize(
    "arguments",
    [{"share": 640}, {"scale": 0.5}, {"scale": (0, 1)}, {"translate": 0.6}, {"until": -1}],
)
def test_wrong_arguments_are_named(arguments):
    with pytest.raises(sp.ShardpipeError, match=next(iter(arguments))):
        sp.Mosaic(**arguments)


def test_a_scale_as_yolo_writes_it_is_told_its_pair():
    with pytest.raises(sp.ShardpipeError, match=r"is \(0\.5, 1\.5\)"):
        sp.Mosaic(scale=0.5)
