"""The `Video` field: its arguments, and its place beside the other fields."""

import pytest
import torch
from support import picture, write_tar
from support.batches import WAYS, from_stream
from support.clips import numbered_clip, numbers_in
from support.reading import refusal

import shardpipe as sp

CLIP = numbered_clip(12)
BUCKETS = sp.Buckets(["24x16"], frames=[1, 4])


@pytest.mark.parametrize("fps", [0, -1, "16", True, float("nan"), float("inf")])
def test_a_rate_is_a_positive_number(fps):
    assert "fps must be" in refusal(sp.Video, "mp4", fps=fps)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"video": sp.Video("flv")}, "must be one clip (mp4, "),
        ({"video": sp.Video("*.mp4")}, "must be one clip"),
        ({"video": sp.Video("mp4"), "video_times": "txt"}, 'adds the key "video_times"'),
    ],
)
def test_fields_that_cannot_work_are_refused(tmp_path, fields, said):
    assert said in refusal(from_stream, tmp_path, [{"mp4": CLIP, "txt": "a"}], fields=fields)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("buckets", [None, BUCKETS])
def test_a_picture_is_a_clip_of_one_frame(tmp_path, way, buckets):
    samples, fields = [{"jpg": picture(48, 32)}] * 2, {"video": sp.Video("mp4;jpg", fps=8)}
    batch = way(tmp_path, samples, buckets=buckets, fields=fields | {"image": "jpg"})
    assert torch.equal(batch["video"], batch["image"][:, :, None])
    assert batch["video_times"].tolist() == [[0], [0]]


def test_a_transform_gets_the_frames_and_their_times(tmp_path):
    def backwards(sample):
        return sample | {"video": sample["video"].flip(1), "video_times": -sample["video_times"]}

    options = {"buckets": BUCKETS, "fields": {"video": sp.Video("mp4")}}
    batch = from_stream(tmp_path, [{"mp4": CLIP}] * 2, transform=backwards, **options)
    assert numbers_in(batch["video"][1]) == [7, 6, 5, 4]
    assert (batch["video_times"][1] * 24).tolist() == pytest.approx([-4, -5, -6, -7])


def test_boxes_and_masks_follow_a_clip_and_its_bytes_can_come_too(tmp_path):
    fields = {
        "video": sp.Video("mp4"),
        "file": "mp4",
        "mask": sp.Mask("png"),
        "targets": sp.Boxes("txt", format="yolo"),
    }
    sample = {"mp4": CLIP, "png": picture(48, 32, format="PNG"), "txt": "0 .25 .25 .5 .5"}
    batch = from_stream(tmp_path, [sample], buckets=BUCKETS, fields=fields)
    assert batch["video"].is_contiguous(memory_format=torch.channels_last_3d)
    assert (batch["video"].shape, batch["mask"].shape) == ((1, 3, 4, 16, 24), (1, 3, 16, 24))
    assert batch["targets"][0]["boxes"].tolist() == [[0, 0, 12, 8]] and batch["file"] == [CLIP]
    assert batch["original_size"].tolist() == [[32, 48]]


def test_the_advice_for_videos_in_buckets_names_all_their_formats(tmp_path):
    samples = [{"mp4": CLIP}, {"mp4": CLIP}, {"mov": CLIP}]
    assert 'Video("mp4;mov")' in refusal(from_stream, tmp_path, samples, buckets=64)


@pytest.mark.parametrize("other", [{"frames": 24}, {"frames": 12, "size": (32, 32)}])
def test_whole_videos_that_cannot_stack_are_refused_before_any_is_decoded(tmp_path, other):
    source = write_tar(tmp_path / "a.tar", {"a.mp4": CLIP, "b.mp4": numbered_clip(**other)})
    options = {"fields": {"video": sp.Video("mp4")}}
    assert "frames=[17, 33]" in refusal(sp.TrainStream, source, batch_size=2, **options)
    assert len(list(sp.ValStream(source, batch_size=1, **options))) == 2


def test_whole_videos_stack_if_the_field_evens_them_out(tmp_path):
    samples = [{"mp4": CLIP}, {"mp4": numbered_clip(6, (32, 32), fps=12)}]
    batch = from_stream(tmp_path, samples, fields={"video": sp.Video("mp4", fps=8, size=16)})
    assert batch["video"].shape == (2, 3, 4, 16, 16)
