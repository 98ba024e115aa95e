"""`index`, `verify`, `pack`, `inspect` and `bench` on clips."""

import json
import sys

import pytest
from support import picture, run, valid_keys, write_tar
from support.clips import numbered_clip, numbers_in, remuxed, scrambled
from support.commands import command, printed, refusal, result, unpacked, write_folder

import shardpipe as sp
from shardpipe.inspection.bench import stage_times

SHORT, LONG = numbered_clip(12), numbered_clip(40, (48, 32), 30)


def test_index_opens_clips_with_no_flag(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.mp4": SHORT, "b.mp4": LONG, "c.MKV": SHORT})
    said = printed("index", tar, "-o", tmp_path / "a.json")
    assert "12 to 40 frames, 24 to 30 fps, 0.5 to 1.33 seconds" in said
    assert "all 48x32; 12 frames, 24 fps, 0.5 seconds" in said
    assert sp.Dataset(tar).where("seconds > 1").keys() == ["b"]


def test_a_bad_clip_is_a_fault_only_to_a_video_field_or_with_the_flag(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.mp4": SHORT, "b.mp4": LONG[:-50]})
    words = "index", tar, "-o", (manifest := tmp_path / "a.json")
    assert "2 samples" in printed(*words)
    assert next(iter(sp.ValStream(manifest, batch_size=2)))["mp4"] == [SHORT, LONG[:-50]]

    options = {"batch_size": 1, "fields": {"video": sp.Video("mp4")}}
    with pytest.raises(sp.ShardpipeError, match=r'sample "b".*--video'):
        sp.ValStream(manifest, **options)
    with pytest.warns(sp.ShardpipeWarning, match="1 of 2 samples are left out"):
        assert valid_keys(sp.ValStream(manifest, on_error="skip", **options)) == ["a"]

    status, _, error = command(*words, "--video")
    assert status == 1 and 'sample "b": .mp4: the clip is cut short' in error
    with pytest.warns(sp.ShardpipeWarning, match="cut short"):
        assert len(sp.Dataset(sp.build_manifest(tar, manifest, video=True, skip_bad=True))) == 1


def test_indexing_clips_needs_no_torch(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.mp4": SHORT})
    code = "import sys, shardpipe.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = run(sys.executable, "-c", code, "index", tar, "-o", tmp_path / "a.json")
    assert "12 frames" in done.stdout


def test_without_pyav_clips_are_bytes_and_the_messages_say_what_to_do(tmp_path):
    tar, manifest = write_tar(tmp_path / "a.tar", {"a.mp4": SHORT}), tmp_path / "a.json"
    code = (
        "import sys; sys.modules['av'] = None; from shardpipe.cli import main\n"
        "assert main([*sys.argv[1:], '--video']) == 1\n"
        "assert main(sys.argv[1:]) == main(['verify', sys.argv[-1], '--decode']) == 0"
    )
    done = run(sys.executable, "-c", code, "index", tar, "-o", manifest)
    assert done.stderr == "error: Video needs PyAV: pip install 'shardpipe[video]'\n"
    assert "as bytes" in done.stdout and "To decode clips, install PyAV" in done.stdout

    # As in a manifest of a release, made without --video.
    assert next(iter(sp.ValStream(manifest, batch_size=1)))["mp4"] == [SHORT]
    with pytest.raises(sp.ShardpipeError, match="Index the tars again"):
        sp.ValStream(manifest, batch_size=1, fields={"video": sp.Video("mp4")})
    with pytest.raises(sp.ShardpipeError, match="PyAV"):
        sp.Dataset(manifest).where("seconds > 2")
    assert "12 frames" in printed("index", tar, "-o", manifest)


def test_verify_decodes_clips(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.mp4": SHORT, "b.mp4": scrambled(LONG)})
    manifest = sp.build_manifest(tar, tmp_path / "a.json")
    assert result("verify", manifest)["ok"]
    status, out, _ = command("verify", manifest, "--decode", "--json")
    (fault,) = json.loads(out)["faults"]
    assert (status, fault["key"]) == (1, "b") and "the clip is damaged" in fault["cause"]


@pytest.mark.parametrize(
    "captions",
    [
        {"a.txt": "short", "b c.MKV.txt": "long"},
        {"metadata.csv": "file_name,text\na.mp4,short\nb c.MKV,long\n"},
    ],
)
def test_pack_takes_a_folder_of_clips_with_captions(tmp_path, captions):
    clips = {"a.mp4": SHORT, "b c.MKV": remuxed(LONG, "matroska")}
    folder, manifest = (
        write_folder(tmp_path / "in", clips | captions),
        tmp_path / "out/manifest.json",
    )
    report = result("pack", folder, "-o", tmp_path / "out")
    assert not report["advice"] and not report["ignored"]
    assert unpacked(tmp_path / "out")["a"]["mp4"] == SHORT
    printed("pack", manifest, "-o", tmp_path / "again")
    for source in manifest, tmp_path / "again/manifest.json":
        batches = sp.ValStream(source, batch_size=1, **eval(f"dict({report['read_with']})"))
        found = {batch["caption"][0]: numbers_in(batch["video"][0]) for batch in batches}
        assert found == {"short": list(range(12)), "long": list(range(40))}


def test_pack_takes_clips_beside_pictures_only_when_asked(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.jpg": picture(8, 8), "b.mp4": SHORT, "c.flv": "x"})
    report = result("pack", folder, "-o", tmp_path / "pictures")
    assert list(unpacked(tmp_path / "pictures")) == ["a"]
    assert report["ignored"]["clips, which --video packs"]["first"] == "b.mp4"
    report = result("pack", folder, "-o", tmp_path / "both", "--video")
    assert sorted(unpacked(tmp_path / "both")) == ["a", "b"]
    assert report["read_with"] == 'fields={"video": sp.Video("mp4;jpg")}'
    assert report["ignored"]["files of other types"]["first"] == "c.flv"


def test_pack_refuses_a_damaged_clip_and_what_is_for_pictures(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.mp4": SHORT, "b.mp4": LONG[:-50]})
    words = "pack", folder, "-o", tmp_path / "out"
    assert "b.mp4: its .mp4: the clip is cut short" in refusal(*words)
    assert "--resize is for pictures" in refusal(*words, "--resize", "256")
    assert "are for pictures" in refusal(*words, "--mask", "depth")
    assert result(*words, "--skip-bad")["splits"]["train"]["samples"] == 1


def test_bench_times_the_frames_that_a_row_gets(tmp_path, monkeypatch):
    from shardpipe.codecs.video import frames

    real, wanted = frames._runs, set()
    monkeypatch.setattr(frames, "_runs", lambda c, w: wanted.add(len(w)) or real(c, w))
    tar = write_tar(tmp_path / "a.tar", {f"{n}.mp4": LONG for n in range(4)})
    buckets, fields = sp.Buckets(["16x16"], frames=[5]), {"video": sp.Video("mp4")}
    options = {"batch_size": 4, "buckets": buckets, "fields": fields}
    times = stage_times(lambda **more: sp.TrainStream(tar, **options | more), 0.01)
    assert wanted == {5} and times["decoding"] > 0


@pytest.mark.parametrize(
    ("second", "flag"),
    [("{}.depth.mp4", "depth"), ("depth/{}.mp4", "depth"), ("{}_depth.mp4", "depth.mp4")],
)
def test_pack_pairs_clips_as_it_advises(tmp_path, second, flag):
    files = {f"{key}.mp4": LONG for key in "ab"} | {second.format(key): SHORT for key in "ab"}
    folder = write_folder(tmp_path / "in", files)
    advice = refusal("pack", folder, "-o", tmp_path / "apart")
    assert "--pair depth" in advice and "--mask" not in advice and "icture" not in advice
    report = result("pack", folder, "-o", tmp_path / "out", "--pair", flag)
    assert [members["depth.mp4"] for members in unpacked(tmp_path / "out").values()] == [SHORT] * 2
    fields = 'fields={"video": sp.Video("mp4"), "depth": sp.Video("depth.mp4")}'
    assert report["read_with"] == fields and not report["advice"]


@pytest.fixture
def with_depth(tmp_path):
    files = {"a.mp4": SHORT, "a.depth.mp4": SHORT, "b.mov": SHORT, "b.depth.mp4": SHORT}
    return sp.build_manifest(write_tar(tmp_path / "a.tar", files), tmp_path / "a.json", video=True)


def test_only_formats_that_take_turns_are_one_field(with_depth):
    said = printed("inspect", with_depth, "--frames", 5, "--batch-size", 1)
    assert "'video': Video(extensions='mov;mp4'" in said
    assert "'depth.mp4': Video(extensions='depth.mp4'" in said
    assert "median clip" in said and "picture" not in said


def test_messages_say_how_to_get_at_clips(with_depth):
    said = refusal("inspect", with_depth, "--buckets", 256)
    assert "--frames" in said and "Video(" in said
    said = printed("inspect", with_depth)
    assert "stay bytes" in said and "have no" not in said
