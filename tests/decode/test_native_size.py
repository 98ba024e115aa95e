"""`NativeSize` keeps each image whole, at the size that Qwen-VL's processor gives it."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture
from support.batches import from_stage, from_stream, tar_of
from support.clips import numbered_clip
from support.decoding import check_batch, count_decoded, needs_nvimgcodec

import shardpipe as sp
from shardpipe.selection.tokens import image_tokens
from shardpipe.stream.base import cursor_of

CROP = sp.NativeSize(8, min_pixels=256, max_pixels=2048)
both_ways = pytest.mark.parametrize("batch_of", [from_stream, from_stage])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def shapes(column):
    return [shapes(v) if isinstance(v, list) else v if v is None else v.shape[1:] for v in column]


def planned_tokens(folder, samples, fields, crop=CROP):
    stream = sp.ValStream(tar_of(folder, samples), batch_size=1, crop=crop, fields=fields)
    part = cursor_of(stream).source.selection
    return image_tokens(part.view, part.layout, part.decoded_as, crop).tolist()


@pytest.mark.parametrize("bounds", [(28, 3136, 1003520), (32, 65536, 200000), (14, 196, 196)])
def test_sizes_are_those_of_qwens_processor(bounds):
    qwen = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    multiple, least, most = bounds
    drawn = np.exp(np.random.default_rng(0).uniform(0, 9, (5000, 2))).astype(int)
    ties = np.indices((20, 20)).reshape(2, -1).T * multiple + multiple // 2
    sizes = np.concatenate([drawn[drawn.max(1) <= 200 * drawn.min(1)], ties])
    ours = sp.NativeSize(multiple, min_pixels=least, max_pixels=most).sizes(sizes)
    assert ours.tolist() == [list(qwen.smart_resize(*size, *bounds)) for size in sizes.tolist()]


def test_without_bounds_sides_are_only_rounded_and_never_vanish():
    sizes = sp.NativeSize(28).sizes(np.array([[3000, 4001], [3, 9000], [0, 0]]))
    assert sizes.tolist() == [[2996, 4004], [28, 8988], [0, 0]]


@both_ways
def test_a_sample_has_any_number_of_images_each_at_its_own_size(tmp_path, batch_of):
    wide, tall, tiny = picture(99, 50, 1), picture(21, 38, 2), picture(5, 5, 3)
    samples = [
        {"txt": "a", "0.jpg": wide, "1.jpg": tall},
        {"txt": "b"},
        {"txt": "c", "0.jpg": tiny},
    ]
    fields = {"images": "*.jpg", "txt": "txt"}
    batch = batch_of(tmp_path, samples, crop=CROP, fields=fields)
    assert shapes(batch["images"]) == [[(32, 56), (40, 24)], [], [(16, 16)]]
    expected = np.array(Image.open(io.BytesIO(tall)).resize((24, 40), Image.Resampling.BICUBIC))
    assert np.abs(batch["images"][0][1].permute(1, 2, 0).numpy() - expected.astype(int)).max() <= 2
    assert planned_tokens(tmp_path, samples, fields) == [28 + 15, 0, 4]


@both_ways
def test_images_are_a_list_even_where_they_would_stack(tmp_path, batch_of):
    batch = batch_of(tmp_path, [{"jpg": picture(33, 18)}] * 2, crop=CROP)
    assert isinstance(batch["image"], list) and shapes(batch["image"]) == [(16, 32)] * 2
    assert batch["target_size"].tolist() == [[16, 32]] * 2
    assert batch["affine"][0].diagonal().tolist() == pytest.approx([32 / 33, 16 / 18])


def test_masks_follow_the_main_image_and_other_fields_keep_their_own_size(tmp_path):
    mask = np.indices((18, 33))[1].astype(np.uint8)
    samples = [{"jpg": picture(33, 18), "npy": npy(mask), "b.jpg": picture(16, 40)}] * 8
    fields = {"image": "jpg", "mask": sp.Mask("npy"), "second": "b.jpg"}
    fields["small"] = sp.Picture("jpg", size=8)
    tar = tar_of(tmp_path, samples)
    batch = next(iter(sp.TrainStream(tar, batch_size=8, crop=CROP, flip=True, fields=fields)))
    assert shapes(batch["mask"]) == [(16, 32)] * 8 and shapes(batch["second"]) == [(40, 16)] * 8
    assert [mask[0, 0, 0] == 32 for mask in batch["mask"]] == batch["flipped"].tolist()
    assert batch["flipped"].any() and batch["small"].shape == (8, 3, 8, 8)
    assert planned_tokens(tmp_path, samples, fields) == [8 + 10] * 8


def test_a_video_has_all_its_frames_and_its_tokens_are_rounded_up(tmp_path):
    samples = [{"mp4": numbered_clip(9, (36, 50))}, {"jpg": picture(33, 18)}]
    fields = {"video": sp.Video("mp4;jpg", fps=12)}
    batch = from_stream(tmp_path, samples, crop=CROP, fields=fields)
    assert shapes(batch["video"]) == [(5, 32, 48), (1, 16, 32)]
    assert list(map(len, batch["video_times"])) == [5, 1]
    assert planned_tokens(tmp_path, samples, fields) == [3 * 24, 8]


def test_a_second_video_with_no_rate_counts_the_frames_of_the_first(tmp_path):
    samples = [{"mp4": numbered_clip(9, (36, 50)), "b.mp4": numbered_clip(12, (32, 16))}]
    fields = {"video": sp.Video("mp4", fps=12), "side": sp.Video("b.mp4")}
    assert shapes(from_stream(tmp_path, samples, crop=CROP, fields=fields)["side"]) == [(5, 32, 16)]
    assert planned_tokens(tmp_path, samples, fields) == [3 * 24 + 3 * 8]


@both_ways
def test_concat_joins_rows_and_keeps_its_type_where_they_lack_the_member(tmp_path, batch_of):
    rows = [np.full((n, 2), n, np.int16) for n in (2, 1)]
    samples = [{"npy": npy(rows[0]), "txt": ""}, {"txt": ""}, {"npy": npy(rows[1]), "txt": ""}]
    fields = {"x": sp.Field("npy", collate="concat", optional=True)}
    batch = batch_of(tmp_path, samples, fields=fields)
    assert torch.equal(batch["x"], torch.from_numpy(np.concatenate(rows)))
    assert batch["x_length"].tolist() == [2, 0, 1]
    _, empty, _ = sp.ValStream(tar_of(tmp_path, samples), batch_size=1, fields=fields)
    assert (empty["x"].dtype, empty["x"].shape) == (torch.int16, (0, 2))


def test_concat_names_a_row_that_differs_in_another_axis(tmp_path):
    samples = [{"npy": npy(np.zeros((2, width)))} for width in (3, 4)]
    with pytest.raises(sp.ShardpipeError, match=r'sample "1".*collate="concat".*\(2, 4\)'):
        from_stream(tmp_path, samples, fields={"x": sp.Field("npy", collate="concat")})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: sp.NativeSize(0), "at least 1"),
        (lambda _: sp.NativeSize(28.0), "whole number"),
        (lambda _: sp.NativeSize(28, max_pixels=512), "is an area"),
        (lambda _: sp.NativeSize(2, min_pixels=99, max_pixels=98), "at least min_pixels"),
        (lambda data: sp.ValStream(data, batch_size=1, buckets=64, crop=CROP), "Packs"),
        (
            lambda data: sp.ValStream(
                data, batch_size=1, fields={"x": sp.Picture("jpg", size=8, crop=CROP)}
            ),
            "plain field",
        ),
    ],
)
def test_refusals(manifest, make, words):
    with pytest.raises(sp.ShardpipeError, match=words):
        make(manifest)


def two_images(folder):
    samples = [{"jpg": picture(90 + n, 50, n), "b.jpg": picture(20, 37 + n, n)} for n in range(4)]
    return tar_of(folder, samples)


def test_the_pixel_cache_gives_the_same_images_for_each_size(tmp_path):
    tar, cached = two_images(tmp_path), {"decode": sp.Decode(cache=True), "cache_dir": tmp_path}
    for crop in CROP, sp.NativeSize(4):
        (expected,) = sp.ValStream(tar, batch_size=4, crop=crop)
        with sp.Loader(sp.ValStream(tar, batch_size=4, crop=crop, **cached), num_workers=0) as own:
            for batch in *own, *own:
                check_batch(batch, expected, "cpu", close=())
            assert own.stats()["cache_hits"] == 8


@needs_nvimgcodec
def test_decoding_on_a_device_gives_the_same_sizes(tmp_path, monkeypatch):
    tar, decoded = two_images(tmp_path), count_decoded(monkeypatch)
    (expected,) = sp.ValStream(tar, batch_size=4, crop=CROP)
    (batch,) = sp.ValStream(tar, batch_size=4, crop=CROP, decode=sp.Decode(device="cpu"))
    check_batch(batch, expected, "cpu", close=("image", "b.jpg"))
    assert sum(decoded) >= 8
