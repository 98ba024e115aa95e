"""Clips keep the eight promises: beside pictures, from a store, and where some are damaged."""

import io
import random
import sys
from collections import Counter

import pytest
import torch
from PIL import Image
from support import run, valid_keys, write_shards, write_tar
from support.clips import numbered_clip, numbered_frame, numbers_in, scrambled
from support.reading import flip, index, refusal
from support.servers import Server

import shardpipe as sp

SAMPLES, FPS = 30, 16
SIZES = [(32, 48), (48, 32)]
# The frames and rate of each kind of sample, and the frames of its row. It has none if too short.
KINDS = [(1, 0, 1), (13, 24, 9), (40, 30, 9), (12, 24, 5), (3, 8, 5), (4, 24, 0)]
KEPT = sorted(f"{n:05}" for n in range(SAMPLES) if KINDS[n % 6][2])
DAMAGED = "00002", "00009", "00013"
BATCH_SIZES = {(32, 1): 6, (32, 5): 3, (32, 9): 3}

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|over a quarter|mostly fillers)")


def members(number, prefix, damaged=()):
    (frames, rate, _), key, size = KINDS[number % 6], f"{number:05}", SIZES[number // 6 % 2]
    if not rate:
        Image.fromarray(numbered_frame(0, size)).save(file := io.BytesIO(), "PNG")
        return {f"{key}.png": file.getvalue(), f"{key}.txt": key.encode()}
    clip = numbered_clip(frames, size, rate)
    return {f"{key}.mp4": scrambled(clip) if key in damaged else clip, f"{key}.txt": key.encode()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for name, damaged in ("sound", ()), ("damaged", DAMAGED):
        tars = write_shards(folder, SAMPLES, 2, name, make=lambda *a, d=damaged: members(*a, d))
        sp.build_manifest(tars, folder / f"{name}.json", video=True)
    return folder


def stream(source, kind=sp.TrainStream, world_size=1, rank=0, fps=FPS, **more):
    arguments = {
        "batch_size": {tier: size // world_size for tier, size in BATCH_SIZES.items()},
        "buckets": sp.Buckets.for_resolution(32, step=8, frames=[1, 5, 9]),
        "fields": {"video": sp.Video("mp4;png", fps=fps), "caption": "txt"},
    }
    return kind(source, world_size=world_size, rank=rank, **arguments | more)


def rows(*batches):
    def plain(value):
        return (value.shape, value.numpy().tobytes()) if torch.is_tensor(value) else value

    return [
        {name: plain(column[row]) for name, column in batch.items() if name != "__url__"}
        for batch in batches
        for row in range(len(batch["valid"]))
    ]


def check_frames(batch):
    """Each row, fillers too, shows the frames that its times name, at the speed of the clip."""
    video, times = batch["video"], batch["video_times"]
    assert (video.dtype, times.dtype, video.shape[1]) == (torch.uint8, torch.float64, 3)
    for key, frames, seconds in zip(batch["__key__"], video, times, strict=True):
        rate, numbers = KINDS[int(key) % 6][1], numbers_in(frames)
        assert numbers == [numbers[0] + i * rate // FPS for i in range(len(numbers))]
        assert (seconds * rate).tolist() == pytest.approx(numbers)
    assert batch["caption"] == batch["__key__"]


def add_noise(sample):
    return sample | {"noise": random.random() + torch.rand(()).item()}


@pytest.mark.parametrize(
    ("name", "remote", "crop"),
    [
        ("sound", False, "random"),
        ("sound", True, sp.RandomResizedCrop()),
        ("damaged", False, sp.Letterbox()),
        ("damaged", True, "center"),
    ],
)
def test_training_is_exact_on_any_topology_and_after_a_resume(folder, name, remote, crop):
    options = {"crop": crop, "flip": True, "transform": add_noise, "on_error": "skip"}
    with Server(folder) as server:
        source = f"{server.url if remote else folder}/{name}.json"
        with sp.Loader(stream(source, **options), num_workers=int(remote)) as whole:
            first = list(whole.batches(2))
            state, rest = whole.state_dict(), list(whole)
            skipped, again = whole.stats()["skipped"], list(whole)
        ranks = [
            sp.Loader(stream(source, world_size=3, rank=rank, **options), num_workers=0)
            for rank in range(3)
        ]
        for rank in ranks:
            rank.load_state_dict(state)
        for batch, *parts in zip(rest, *ranks, strict=True):
            assert rows(batch) == rows(*parts)
    lost = DAMAGED if name == "damaged" else ()
    assert sorted(valid_keys(first + rest)) == [key for key in KEPT if key not in lost]
    assert skipped == len(lost) and valid_keys(again) != valid_keys(first + rest)
    for batch in first + rest + again:
        check_frames(batch)
        frames = batch["video"].shape[2]
        assert len(batch["valid"]) == BATCH_SIZES[32, frames]
        assert {KINDS[int(key) % 6][2] for key in valid_keys([batch])} <= {frames}


def test_each_epoch_draws_new_starts_and_validation_takes_the_middle(folder):
    def starts(batches):
        pairs = (zip(b["__key__"], b["video_times"][:, 0].tolist(), strict=True) for b in batches)
        return {round(time * 30) for pair in pairs for key, time in pair if key == "00002"}

    train = sp.Loader(stream(folder / "sound.json"), num_workers=0)
    assert len(starts(train.batches(4 * len(train)))) > 2
    assert starts(stream(folder / "sound.json", sp.ValStream)) == {12}


@pytest.mark.parametrize("name", ["sound", "damaged"])
def test_validation_gives_each_clip_once_on_any_world_size(folder, name):
    def valid_rows(world_size):
        options = {"world_size": world_size, "on_error": "skip", "batch_size": 2}
        source = folder / f"{name}.json"
        ranks = [list(stream(source, sp.ValStream, rank=r, **options)) for r in range(world_size)]
        assert len(set(map(len, ranks))) == 1
        found = rows(*(batch for rank in ranks for batch in rank))
        return sorted((row for row in found if any(row["valid"][1])), key=lambda r: r["__key__"])

    alone, lost = valid_rows(1), DAMAGED if name == "damaged" else ()
    assert [row["__key__"] for row in alone] == [key for key in KEPT if key not in lost]
    assert valid_rows(3) == alone


def test_nothing_is_lost_in_silence(folder, tmp_path):
    with pytest.warns(UserWarning, match='5 of 30 samples are left out.*sample "00005"'):
        stream(folder / "sound.json")
    message = refusal(list, stream(folder / "damaged.json", sp.ValStream))
    assert 'sample "00002": .mp4: the clip is damaged' in message
    manifest = index(tmp_path, tar := write_tar(tmp_path / "a.tar", members(1, "")), video=True)
    flip(tar, b"x264")
    assert "CRC-32" in refusal(list, stream(manifest, sp.ValStream))


def test_a_state_is_refused_at_another_rate(folder):
    state = sp.Loader(stream(folder / "sound.json")).state_dict()
    other = sp.Loader(stream(folder / "sound.json", fps=16.01))
    assert "state" in refusal(other.load_state_dict, state)


def test_tars_need_no_index(folder):
    tars = sorted(folder.glob("sound-*.tar"))
    assert isinstance(
        next(iter(sp.ValStream(tars, batch_size=1, fields={"a": "mp4"})))["a"][0], bytes
    )
    assert rows(*stream(tars, sp.ValStream)) == rows(*stream(folder / "sound.json", sp.ValStream))


@pytest.mark.parametrize("fps", [None, 12])
def test_a_second_clip_shows_the_same_moments_as_the_first(tmp_path, fps):
    same, other = numbered_clip(40), numbered_clip(21, fps=12) if fps else numbered_clip(44)
    files = {
        f"{n}.{e}": clip for n in range(8) for e, clip in [("mp4", same), ("depth.mp4", other)]
    }
    fields = {"depth": sp.Video("depth.mp4", fps=fps), "video": sp.Video("mp4", fps=fps)}
    options = {"batch_size": 8, "buckets": sp.Buckets(["16x16"], frames=[5]), "fields": fields}
    batch = next(iter(sp.TrainStream(write_tar(tmp_path / "a.tar", files), **options)))
    for video, depth in zip(batch["video"], batch["depth"], strict=True):
        assert numbers_in(depth) == [number // (2 if fps else 1) for number in numbers_in(video)]
    assert len(Counter(batch["video_times"][:, 0].tolist())) > 3


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize(("fps", "depth_fps"), [(None, None), (12, 12), (12, None)])
def test_a_row_lies_within_a_second_clip_that_is_slower_and_shorter(tmp_path, kind, fps, depth_fps):
    clips = {"mp4": numbered_clip(72), "depth.mp4": numbered_clip(8, fps=12)}
    tar = write_tar(tmp_path / "a.tar", {f"{n}.{e}": clips[e] for n in range(8) for e in clips})
    fields = {"video": sp.Video("mp4", fps=fps), "depth": sp.Video("depth.mp4", fps=depth_fps)}
    buckets = sp.Buckets(["16x16"], frames=[5])
    batch = next(iter(kind(tar, batch_size=8, buckets=buckets, fields=fields)))
    for video, depth in zip(batch["video"], batch["depth"], strict=True):
        assert numbers_in(depth) == [number // 2 for number in numbers_in(video)]
    assert batch["video_times"][:, 0].any()


SCRIPT = """
import sys
import shardpipe as sp

options = {
    "batch_size": 2,
    "buckets": sp.Buckets(["32x32"], frames=[3]),
    "fields": {"video": sp.Video("mp4")},
}
val = sp.Loader(sp.ValStream(sys.argv[1], **options), num_workers=0, threads=2)
next(batches := iter(val))
with sp.Loader(sp.TrainStream(sys.argv[1], **options), num_workers=2, start_method="fork") as train:
    print(sum(int(batch["valid"].sum()) for batch in train), len(list(batches)) > 0)
"""


def test_decoding_in_validation_does_not_hang_the_workers_that_are_forked_later(tmp_path):
    clips = [numbered_clip(6, (64, 64), codec=codec) for codec in ("libx264", "libsvtav1")]
    tar = write_tar(tmp_path / "a.tar", {f"{n}.mp4": clips[n % 2] for n in range(40)})
    done = run(sys.executable, "-c", SCRIPT, tar, timeout=120)
    assert done.stdout.split() == ["40", "True"]
