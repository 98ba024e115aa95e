"""All that is aligned with a picture follows its crop and flip, or the stream refuses."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture
from support.batches import WAYS, from_stream, tar_of
from support.pictures import tiff

import shardpipe as sp

JPEG = picture(64, 32)
HALVES = np.repeat([[1, 2]], 16, axis=1).repeat(32, axis=0).astype(np.uint8)  # 32 x 32
each_way = pytest.mark.parametrize("make", WAYS)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def saved(values, format="PNG", **options):
    Image.fromarray(values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read_npy(data):
    return np.load(io.BytesIO(data))


def refused(cause):
    return pytest.raises(sp.ShardpipeError, match=cause)


@each_way
@pytest.mark.parametrize("kind", [sp.Mask, sp.Field])
def test_a_partner_is_stretched_only_if_its_field_says_so(tmp_path, make, kind):
    samples, options = [{"jpg": JPEG, "png": saved(HALVES * 100)}], {"buckets": ["16x16"]}
    with refused(rf"32x32.*64x32.*{kind.__name__}\(..., stretch=True\)"):
        make(tmp_path, samples, fields={"image": "jpg", "x": kind("png")}, **options)
    batch = make(
        tmp_path, samples, fields={"image": "jpg", "x": kind("png", stretch=True)}, **options
    )
    assert batch["x"][0, 0, 0, [0, 6, 9, 15]].tolist() == [100, 100, 200, 200]


@pytest.mark.parametrize("cache", [False, True])
def test_a_stretched_sample_can_be_skipped(tmp_path, cache):
    samples = [{"jpg": JPEG, "x.jpg": picture(32, height)} for height in (16, 32)]
    options = {"buckets": ["16x16"], "decode": sp.Decode(cache=cache), "on_error": "skip"}
    with pytest.warns(sp.ShardpipeWarning, match="1 sample.s. cannot be fitted"):
        batch = from_stream(tmp_path, samples, cache_dir=tmp_path / "cache", **options)
    assert batch["valid"].tolist() == [True, False]


@each_way
def test_a_second_camera_of_another_ratio_needs_a_size(tmp_path, make):
    pytest.importorskip("av")
    samples = [{"top.jpg": JPEG, "wrist.jpg": picture(32, 32)}]
    fields, buckets = {"top": sp.Video("top.jpg")}, sp.Buckets(["16x16"], frames=[1])
    with refused(r"Video\(..., size="):
        make(tmp_path, samples, buckets=buckets, fields=fields | {"wrist": sp.Video("wrist.jpg")})
    fields["wrist"] = sp.Video("wrist.jpg", size=8)
    assert make(tmp_path, samples, buckets=buckets, fields=fields)["wrist"].shape == (1, 3, 1, 8, 8)


@each_way
@pytest.mark.parametrize("shape", [(32, 64), (32, 64, 13), (13, 32, 64)])
@pytest.mark.parametrize("moves", [{"flip": True}, {"buckets": ["16x16"]}], ids=str)
def test_an_array_that_lies_over_a_moved_picture_is_refused(tmp_path, make, shape, moves):
    samples = [{"jpg": JPEG, "npy": npy(np.zeros(shape))}] * 8
    with refused("as_stored=True"):
        make(tmp_path, samples, **moves)
    fields = {"image": "jpg", "x": sp.Field("npy", as_stored=True)}
    assert make(tmp_path, samples, fields=fields, **moves)["x"].shape == (8, *shape)


def test_a_smaller_map_counts_but_not_a_pose_or_a_match_by_chance(tmp_path):
    def batch(*shapes, **moves):
        samples = [{"jpg": picture(64, 64), "npy": npy(np.zeros(shape))} for shape in shapes]
        return from_stream(tmp_path, samples, **moves)

    with refused("as_stored=True"):
        batch((4, 16, 16), flip=True)
    assert batch((4, 16, 16), buckets=["32x32"])["npy"].shape == (1, 4, 16, 16)  # only scaled
    assert batch((4, 4), flip=True)["npy"].shape == (1, 4, 4)
    assert len(batch((64, 64), (9, 64), (20, 64), buckets=["32x16"])["npy"]) == 3


@each_way
@pytest.mark.parametrize("image", ["npy", sp.Field("npy", decode=read_npy)], ids=["plain", "own"])
@pytest.mark.parametrize("moves", [{"flip": True}, {"buckets": ["16x8"]}], ids=str)
def test_a_mask_is_not_moved_without_its_array(tmp_path, make, image, moves):
    samples = [{"npy": npy(np.dstack([HALVES] * 5)), "png": saved(HALVES)}] * 8
    with refused("would not follow"):
        make(tmp_path, samples, fields={"image": image, "mask": sp.Mask("png")}, **moves)


@each_way
def test_boxes_are_not_moved_without_a_picture_that_stays_bytes(tmp_path, make):
    samples, boxes = [{"jpg": JPEG, "txt": "0 .5 .5 1 1"}], {"t": sp.Boxes("txt", format="yolo")}
    with refused("as_stored=True"):
        make(tmp_path, samples, flip=True, fields=boxes | {"x": sp.Field("jpg", decode=False)})
    fields = boxes | {"x": sp.Field("jpg", decode=False, as_stored=True)}
    assert make(tmp_path, samples, flip=True, fields=fields)["x"] == [JPEG]


@each_way
@pytest.mark.parametrize(
    "fields", [{"x": "npy"}, {"x": sp.Mask("npy")}, {"x": sp.Field("jpg", optional=True)}], ids=repr
)
def test_a_flip_with_nothing_to_mirror_is_refused(tmp_path, make, fields):
    with refused("flip=True"):
        make(tmp_path, [{"npy": npy(HALVES), "jpg": JPEG}], fields=fields, flip=True)


@each_way
def test_padding_a_mask_needs_its_fill(tmp_path, make):
    samples, options = [{"png": saved(HALVES)}], {"buckets": ["32x64"], "crop": sp.Letterbox()}
    with refused("fill=255"):
        make(tmp_path, samples, fields={"m": sp.Mask("png")}, **options)
    batch = make(tmp_path, samples, fields={"m": sp.Mask("png", fill=255)}, **options)
    assert batch["m"].unique().tolist() == [1, 2, 255]


@each_way
@pytest.mark.parametrize("buckets", [None, ["64x32"]])
def test_a_mask_with_its_channels_first_must_say_so(tmp_path, make, buckets):
    flow = np.random.default_rng(0).random((2, 32, 64), np.float32)
    samples = [{"jpg": JPEG, "npy": npy(flow)}]
    with refused('channels="first"'):
        make(tmp_path, samples, buckets=buckets, fields={"image": "jpg", "m": sp.Mask("npy")})
    fields = {"image": "jpg", "m": sp.Mask("npy", channels="first")}
    assert np.array_equal(make(tmp_path, samples, buckets=buckets, fields=fields)["m"][0], flow)


def test_a_larger_partner_keeps_its_detail_under_a_centre_crop(tmp_path):
    stripes = np.tile(np.array([0, 0, 255, 255], np.uint8), (128, 32))
    samples = [{"jpg": picture(32, 32), "large.jpg": saved(stripes, "JPEG", quality=98)}]
    batch = from_stream(tmp_path, samples, buckets=["112x112"], crop=sp.CenterCrop())
    assert abs(batch["large.jpg"][0, 0].numpy() - stripes[8:-8, 8:-8].astype(int)).max() < 8


def two_pages():
    return saved(HALVES, "TIFF", save_all=True, append_images=[Image.fromarray(HALVES + 1)])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(1, [8] * 4, b"\1\2\3\4", tags={262: 2, 277: 4, 338: 0}), "4 bands"),
        (tiff(1, [8] * 4, b"\1\2\3\4", tags={262: 2, 277: 4, 338: 1}), "premultiplied"),
        (tiff(1, [16] * 2, b"\1\2", b"\3\4", tags={277: 2, 284: 2, 338: 0}), "not supported"),
        (two_pages(), "several pages"),
    ],
    ids=["infrared", "alpha", "planes", "pages"],
)
def test_a_tiff_mask_loses_no_values(tmp_path, data, cause):
    with refused(cause):
        from_stream(tmp_path, [{"tif": data}], fields={"m": sp.Mask("tif")})


@each_way
def test_a_tiff_of_many_bands_reaches_a_users_own_decoder(tmp_path, make):
    data = tiff(2, [16] * 13, bytes(52), tags={277: 13, 338: [0] * 12})
    batch = make(tmp_path, [{"tif": data}], fields={"x": sp.Field("tif", decode=len)})
    assert batch["x"].tolist() == [len(data)] and batch["original_size"].tolist() == [[1, 2]]
    with refused("13 channel.*not supported.*decode=function"):
        make(tmp_path, [{"tif": data}])


def test_a_member_named_affine_is_refused_only_where_that_key_is_added(tmp_path):
    samples = [{"jpg": JPEG, "affine": b"x"}]
    with refused("another name"):
        from_stream(tmp_path, samples)
    assert from_stream(tmp_path, samples, fields={"affine": "affine"})["affine"] == [b"x"]
    assert sp.Dataset(tar_of(tmp_path, samples))[0]["affine"] == b"x"
    batch = from_stream(tmp_path, samples, fields={"image": "jpg"})
    assert torch.equal(batch["affine"][0], torch.eye(2, 3))
