"""A clip or a recording gives the same frames and sound by range as whole, in every layout."""

import random

import numpy as np
import pytest
from support.clips import numbered_clip, remuxed
from support.large import as_large
from support.sounds import clip_with_sound, recording

from shardpipe.codecs.base import Context
from shardpipe.codecs.video import clip as clips
from shardpipe.codecs.video import ranged, tracks
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.codecs.video.outline import load_section
from shardpipe.codecs.video.tracks import open_sound, outline_media

FRAMES = 72
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
TRACK_FACTS = "rate", "channels", "tick", "origin", "skipped", "discarded", "stated_seconds"


def h264(options="", **more):
    return numbered_clip(FRAMES, options=options, **more)


CLIPS = {
    "mp4": h264,
    "no B-frames": lambda: h264("bf=0"),
    "open GOPs": lambda: h264("x264-params=open-gop=1"),
    "variable rate": lambda: h264(milliseconds=tuple(n * 40 + n % 3 * 9 for n in range(FRAMES))),
    "cut by copying": lambda: remuxed(h264(), edit=lambda packets: packets[5:]),
    "fragments": lambda: remuxed(h264(), **FRAGMENTS),
    "matroska": lambda: remuxed(h264(), "matroska", cluster_time_limit="400"),
    "live matroska": lambda: remuxed(h264(), "matroska", live="1", cluster_time_limit="400"),
    "hevc": lambda: numbered_clip(FRAMES, (64, 64), codec="libx265", options="preset=ultrafast"),
    "vp8": lambda: remuxed(h264(format="webm", codec="libvpx"), "webm", cluster_time_limit="400"),
    "mpeg4": lambda: h264(codec="mpeg4"),
    "avi": lambda: h264(format="avi", codec="mpeg4"),
    "ffv1": lambda: numbered_clip(12, format="matroska", codec="ffv1"),
    "png": lambda: numbered_clip(12, format="mov", codec="png", pixels="rgb24"),
    "with sound": lambda: clip_with_sound(FRAMES),
    "with packets of one size": lambda: clip_with_sound(FRAMES, codec="ac3"),
}
SOUNDS = {
    **{
        own: lambda own=own: recording(own, 5, 16000)
        for own in ["wav", "flac", "mp3", "m4a", "opus"]
    },
    "ogg": lambda: recording("ogg", 4, 48000, (1, 1)),
    "in mp4": lambda: clip_with_sound(FRAMES),
    "pcm in mov": lambda: clip_with_sound(FRAMES, format="mov", codec="pcm_s16le"),
    "in fragments": lambda: clip_with_sound(FRAMES, **FRAGMENTS),
    "in matroska": lambda: clip_with_sound(FRAMES, format="matroska", cluster_time_limit="400"),
    "in avi": lambda: clip_with_sound(FRAMES, format="avi", codec="libmp3lame"),
}


@pytest.fixture(autouse=True)
def _close_marks(monkeypatch):
    monkeypatch.setattr(clips, "KEY_SPACING", 1)
    monkeypatch.setattr(tracks, "STRETCH_BYTES", 1)
    monkeypatch.setattr(ranged, "MAX_SPACING", 1000)


def is_within(reads, foreseen):
    spans = [(start, start + extent.size) for start, extent in foreseen]
    return all(any(a <= start and stop <= b for a, b in spans) for start, stop in reads)


def decoded(codec, data, seed):
    pixels, extras, _ = codec.decode(data, Context(seed=seed))
    return pixels.tobytes(), extras["times"].tolist()


@pytest.mark.parametrize("kind", CLIPS)
def test_frames_are_those_of_the_whole_clip_and_only_foreseen_bytes_are_read(kind):
    data = CLIPS[kind]()
    shape, outline = VideoCodec().outline(data)
    assert outline and shape == VideoCodec().probe(data)
    assert (shape, outline) == VideoCodec().outline(as_large(data, b"", []))
    for seed, (fps, frames) in enumerate([(None, 1), (None, 9), (8, 5), ("fit", 3), (None, None)]):
        codec = VideoCodec(fps).for_row(frames, training=True)
        member = as_large(data, outline, reads := [])
        codec.foresee(member, Context(seed=seed))
        assert not reads
        assert decoded(codec, member, seed) == decoded(codec, data, seed)
        assert is_within(reads, member.foreseen())


def packets_of(track, start, stop):
    return [(bytes(own), own.pts, own.duration) for own in track.packets(start, stop)]


@pytest.mark.parametrize("kind", SOUNDS)
def test_sound_has_the_packets_of_the_whole_member(kind, monkeypatch):
    monkeypatch.delattr(ranged.RangedPackets, "_from_start")
    data, draws = SOUNDS[kind](), random.Random(0)
    outline = outline_media(data)
    assert outline
    with open_sound(data) as whole:
        count = len(whole.stamps)
        for start in 0, count - 3, *(draws.randrange(count - 3) for _ in range(4)):
            with open_sound(member := as_large(data, outline, reads := [])) as part:
                part.announce(start, start + 3)
                assert packets_of(part, start, start + 3) == packets_of(whole, start, start + 3)
                assert part.decoder().extradata == whole.decoder().extradata
                for name in TRACK_FACTS:
                    assert getattr(part, name) == getattr(whole, name)
                assert np.array_equal(part.hidden, whole.hidden)
            assert is_within(reads, member.foreseen())


@pytest.mark.parametrize("kind", ["cut by copying", "with sound", "with packets of one size"])
def test_ffmpeg_is_spared_the_tables_of_an_mp4(kind, monkeypatch):
    """They grow with the file, and it would go through them for every row."""
    for slower in "_cut_as_ffmpeg", "_from_start":
        monkeypatch.setattr(ranged.RangedPackets, slower, lambda *_: [])
    data = CLIPS[kind]()
    member = as_large(data, outline := outline_media(data), [])
    sections = [facts for name in ("video", "sound") if (facts := load_section(outline, name))]
    assert len(sections) == 1 + kind.startswith("with")
    for route in map(ranged.route_in, sections):
        with ranged.RangedPackets(member, route) as packets:
            assert all(packets.between(mark, mark + 1) for mark in range(len(route.numbers) - 1))
            assert not len(packets.stream.index_entries)


def test_a_mark_that_leads_astray_costs_only_time(monkeypatch):
    data, codec = CLIPS["matroska"](), VideoCodec().for_row(5)
    member = as_large(data, codec.outline(data)[1], [])
    monkeypatch.setattr(ranged.RangedPackets, "_demux", lambda *_: [])
    assert decoded(codec, member, 0) == decoded(codec, data, 0)
    monkeypatch.setattr(ranged, "crc32", lambda *_: 0)
    with pytest.raises(ValueError, match="shardpipe index"):
        decoded(codec, member, 0)


def test_a_clip_whose_frames_must_be_counted_from_its_start_has_no_outline():
    data = h264(format="avi", options="bf=2")
    assert VideoCodec().outline(data) == (VideoCodec().probe(data), b"")
