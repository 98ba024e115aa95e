"""Wherever a row of a window starts, its frames lie inside it and its sound is in step."""

import random

import pytest
from support import write_tar
from support.clips import numbers_in
from support.contents import contents
from support.sounds import clip_with_sound, time_of

import shardpipe as sp

CLIPS = {
    "late.mp4": clip_with_sound(96, heard=((0.1, 4),)),
    "gap.mkv": clip_with_sound(96, format="matroska", heard=((0, 0.1), (0.14, 4))),
}


@pytest.mark.parametrize("seed", range(4))
def test_frames_and_sound_keep_to_their_window_and_to_each_other(tmp_path, seed):
    draw = random.Random(seed)
    fps, rate = [16, None, "fit", 30][seed], draw.choice([16000, 22050, 24000])
    starts = [draw.uniform(0.2, 2.5) for _ in range(6)]
    ends = [start + draw.uniform(0.6, 1.5) for start in starts]
    table = {"key": ["late", "gap"] * 3, "start": starts, "end": ends}
    data = sp.Dataset(sp.build_manifest(write_tar(tmp_path / "a.tar", CLIPS), tmp_path / "a.json"))
    data = data.windows(table)
    bounds = dict(
        zip(data.keys(), zip(data.column("start"), data.column("end"), strict=True), strict=True)
    )

    def make():
        fields = {"video": sp.Video("mp4;mkv", fps=fps), "audio": sp.Audio("mp4;mkv", rate=rate)}
        buckets = sp.Buckets(["48x32"], frames=[8])
        return sp.Loader(
            sp.TrainStream(data, batch_size=2, buckets=buckets, fields=fields), num_workers=0
        )

    with make() as loader:
        batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for batch in batches:
        columns = (batch[name] for name in ("__key__", "video", "audio", "audio_length"))
        for key, video, audio, length in zip(*columns, strict=True):
            (start, end), times = bounds.pop(key), [number / 24 for number in numbers_in(video)]
            assert start - 0.002 <= times[0] and times[-1] < end
            if fps == "fit":
                assert times[0] < start + 1 / 24 and end - 1 / 23 < times[-1]
            seconds = times[-1] + 1 / 24 - times[0] if fps in (None, "fit") else 8 / fps
            assert abs(length - rate * seconds) <= 0.5
            for at in 0, int(length) - 800:
                due = times[0] + at / rate
                assert time_of(audio[0, at : at + 800], rate, due) == pytest.approx(due, abs=0.002)
    assert not bounds
    with make() as resumed:
        resumed.load_state_dict(states[0])
        assert contents(resumed) == contents(batches[1:])
