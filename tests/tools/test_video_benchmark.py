"""The contenders for clips all give the same frames. Nothing here is timed."""

import sys

import pytest
import torch
from support import ROOT
from support.clips import numbered_clip, numbers_in

sys.path.insert(0, str(ROOT))

import shardpipe as sp
from tools.benchmark.cases.video import _measured
from tools.benchmark.clips import write_clip_shards
from tools.benchmark.contenders import video
from tools.benchmark.launch import Failure


def test_a_contender_with_other_frames_fails(tmp_path):
    clips = [numbered_clip(60, (32, 56))]
    shards = write_clip_shards(tmp_path, clips, 4, 2)
    manifest = sp.build_manifest(shards, tmp_path / "clips.json", allow_overlap=True)
    times = next(iter(video.stream_of(manifest)))["video_times"][0].tolist()
    job, plain = video.ClipJob(shards, manifest, clips, [times]), video.decode_all(*clips, times)
    assert numbers_in(plain) == [round(24 * time) for time in times]
    assert torch.equal(video.decode_after_seek(*clips, times), plain)
    torch.save([plain.roll(1, dims=1)], expected := tmp_path / "expected.pt")
    assert _measured("limit", job, expected, 1e-9)["Clips/s"] > 0
    with pytest.raises(Failure, match="PSNR"):
        _measured("shardpipe", job, expected, 1e-9)
