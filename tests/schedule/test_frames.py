"""Which frame count, resolution and ratio a clip gets, in a stream and in `bucket_batches`."""

import pickle

import pytest
import webdataset as wds
from support import picture, valid_keys, write_tar
from support.batches import tar_of
from support.clips import numbered_clip
from support.groups import CLIPS, FRAMES, write_clips

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIDEO = {"video": sp.Video("mp4;jpg")}


def in_stream(tar, buckets, **arguments):
    return sp.ValStream(tar, buckets=buckets, **{"batch_size": 8} | arguments)


def in_stage(tar, buckets, **arguments):
    stage = sp.bucket_batches(buckets, **{"batch_size": 8} | arguments)
    return wds.DataPipeline(wds.SimpleShardList([tar]), sp.read_shards(), stage)


@pytest.fixture(params=[in_stream, in_stage])
def shapes(request, tmp_path):
    """The (frames, height, width) that each of some samples gets, or None if it is left out."""

    def shapes(samples, buckets, fields=VIDEO):
        batches = request.param(tar_of(tmp_path, samples), buckets, fields=fields)
        found = {key: tuple(b["video"].shape[2:]) for b in batches for key in valid_keys([b])}
        return [found.get(str(key)) for key in range(len(samples))]

    return shapes


def clips(*counts, **arguments):
    return [
        {"mp4": numbered_clip(n, **arguments)} if n else {"jpg": picture(48, 32)} for n in counts
    ]


@pytest.mark.parametrize(
    ("frames", "fps", "expected"),
    [
        ([9, 1, 4], None, [1, None, 4, 4, 9, 9]),
        ([1, 4, 9], 16, [1, None, None, 4, 4, 9]),
        ([1, 4, 9], 48, [1, None, 4, 9, 9, 9]),
        ([4, 9], None, [None, None, 4, 4, 9, 9]),
        (1, None, [1] * 6),
    ],
)
def test_a_clip_gets_the_longest_count_that_it_can_fill(shapes, frames, fps, expected):
    buckets = sp.Buckets(["24x16"], frames=frames)
    found = shapes(clips(0, 1, 4, 8, 12, 13), buckets, {"video": sp.Video("mp4;jpg", fps=fps)})
    assert [shape and shape[0] for shape in found] == expected


def test_frames_are_chosen_before_the_resolution(shapes):
    sizes = {16: ["24x16", "16x24"], 32: ["48x32", "32x48"]}
    buckets = sp.Buckets(sizes, frames={16: [1, 4, 12], 32: [1, 4]})
    samples = clips(0, 8, 12) + clips(12, size=(48, 32)) + clips(8, size=(16, 24))
    expected = [(1, 32, 48), (4, 32, 48), (12, 16, 24), (12, 24, 16), (4, 16, 24)]
    assert shapes(samples, buckets) == expected


def test_the_shorter_of_two_videos_decides(shapes):
    pairs = [(13, 8), (8, 13), (13, 13), (13, 4)]
    samples = [{"mp4": numbered_clip(a), "depth.mp4": numbered_clip(b)} for a, b in pairs]
    fields = {"depth": sp.Video("depth.mp4"), "video": sp.Video("mp4")}
    assert shapes(samples, FRAMES, fields) == [(5, 16, 24), (5, 16, 24), (9, 16, 24), None]


def test_stored_shapes_hold_whole_clips(shapes):
    fields = {"video": sp.Video("mp4;jpg", fps=12)}
    samples = clips(0, 8, 12) + clips(4, fps=12)
    assert shapes(samples, "stored", fields) == [(n, 32, 48) for n in (1, 4, 6, 4)]


def test_short_clips_and_unwanted_pictures_are_counted(tmp_path):
    manifest = write_clips(tmp_path, 16)
    with pytest.warns(UserWarning) as caught:
        in_stream(manifest, sp.Buckets(["24x16"], frames=[5, 9]), fields=CLIPS["fields"])
    short, stills = (str(warning.message) for warning in caught)
    assert "2 of 16" in short and '"clips2-4": it is too short for 5 frames at 16 fps' in short
    assert "4 of 16" in stills and '"clips0-0": it is a picture' in stills
    with pytest.raises(sp.ShardpipeError, match=r"No sample is left.*too short for 99"):
        in_stream(manifest, sp.Buckets(["24x16"], frames=99), fields=VIDEO)


def test_a_state_knows_the_frame_counts_and_the_rate(tmp_path):
    manifest = write_clips(tmp_path, 2, kinds=[(26, 32, 48)])

    def stream(frames, fps):
        buckets, fields = sp.Buckets(["24x16"], frames=frames), {"v": sp.Video("mp4", fps=fps)}
        return sp.TrainStream(manifest, batch_size=1, buckets=buckets, fields=fields)

    state = stream([5, 9], 16).state_dict()
    stream([9, 5], 16.0).load_state_dict(state)
    for other in stream([5, 9], 12), stream([5, 9], None), stream([5, 10], 16):
        with pytest.raises(sp.ShardpipeError, match=r"another bucket set.*16 fps"):
            other.load_state_dict(state)


def test_a_manifest_without_the_clips_frames_says_what_to_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shardpipe.codecs.video.codec.pyav_version", lambda: None)
        manifest = write_clips(tmp_path, 8, video=False)
    with pytest.raises(sp.ShardpipeError, match="shardpipe index --video"):
        sp.TrainStream(manifest, **CLIPS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"buckets": 256}, "needs buckets with frame counts"),
        ({"fields": None}, "no field is a Video"),
        ({"batch_size": {16: 4}}, r"the buckets have \[\(16, 1\), \(16, 5\), \(16, 9\)\]"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused_before_any_reading(changes, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.TrainStream("nowhere.json", **CLIPS | changes)


@pytest.mark.parametrize("frames", [0, [], "17", [1.5], [True], {512: [1]}, range(1, 10**9), 2**40])
def test_bad_frame_counts_are_refused(frames):
    with pytest.raises(sp.ShardpipeError, match="frame"):
        sp.Buckets.for_resolution(256, frames=frames)


def test_buckets_can_be_printed_and_sent():
    for buckets in (
        sp.Buckets.for_resolution([32, 64], frames=iter([9, 1]), upscale=False),
        sp.Buckets.sdxl(frames=17),
        sp.Buckets.by("seconds", [2.5, 10]),
        sp.Buckets.by("latent"),
    ):
        assert eval(repr(buckets), {"Buckets": sp.Buckets}) == buckets
        assert pickle.loads(pickle.dumps(buckets)) == buckets


def test_a_clip_that_the_index_could_not_read_is_a_fault_only_to_a_video_field(tmp_path):
    members = {"a.mp4": numbered_clip(9), "b.mp4": b"no clip", "c.mp4": numbered_clip(9)}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    arguments = CLIPS | {"fields": {"video": CLIPS["fields"]["video"]}}
    assert valid_keys(sp.ValStream(manifest, batch_size=3)) == ["a", "b", "c"]
    with pytest.raises(sp.ShardpipeError, match=r'clip of 1 sample.*"b".*on_error="skip"'):
        sp.ValStream(manifest, **arguments)
    with pytest.warns(sp.ShardpipeWarning, match=r"1 of 3 samples are left out.*cannot be read"):
        assert valid_keys(sp.ValStream(manifest, **arguments, on_error="skip")) == ["a", "c"]
