"""A row's frames are those of a plain decoding from the start, chosen by their timestamps."""

import io
import random
import sys
from fractions import Fraction
from functools import cache

import av
import numpy as np
import psutil
import pytest
from support import SHARED, needs_shared
from support.clips import (
    as_matroska,
    numbered_clip,
    numbered_frame,
    numbers_in,
    plainly_decoded,
    remuxed,
)

from shardpipe.codecs.base import Context
from shardpipe.codecs.video import fit, frames
from shardpipe.codecs.video.clip import open_clip
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.codecs.video.timing import choose_frames, clip_columns, clip_shape, most_frames

FRAMES = 40
B_FRAMES = "x264-params=b-adapt=0:scenecut=0"
REFRESH = ":intra-refresh=1:ref=1:bframes=0"
OPEN_GOP = "x265-params=keyint=12:min-keyint=12:b-adapt=0:bframes=4:scenecut=0"


def h264(more=""):
    return numbered_clip(FRAMES, options=B_FRAMES + more)


def h265(more=""):
    return numbered_clip(FRAMES, (64, 64), codec="libx265", options=OPEN_GOP + more)


def earlier_by(count):
    """The muxer writes an edit list, which hides what then comes before 0."""

    def edit(packets):
        ticks = count * packets[0].duration
        for packet in packets:
            packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return packets

    return edit


def from_second_keyframe(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def in_decoding_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * packet.duration
    return packets


def cut_at_zero(blocks):
    """Frames that are shown before the keyframe are then due before 0."""
    start = [n for n, (_, is_key, _) in enumerate(blocks) if is_key][1]
    return [(time - blocks[start][0], *rest) for time, *rest in blocks[start:]]


def vp9_with_hidden_frames_apart():
    """Each is taken out of the packet of the next frame, whose last byte says how many it holds."""

    def apart(blocks):
        for time, is_key, data in blocks:
            if data[-1] >> 5 == 6:
                width = 1 + (data[-1] >> 3 & 3)
                assert data[-1] & 7 == 1
                length = int.from_bytes(data[-1 - 2 * width :][:width], "little")
                hidden.append(data[:length])
                yield time, False, hidden[-1]
                data = data[length : -2 - 2 * width]
            yield time, is_key, data

    hidden, options = (
        [],
        "crf=-1 b=60k auto-alt-ref=1 lag-in-frames=16 deadline=realtime cpu-used=5",
    )
    clip = numbered_clip(FRAMES, format="webm", codec="libvpx-vp9", options="g=99 " + options)
    clip = as_matroska(clip, apart)
    assert hidden
    return clip


def avi(codec, options=""):
    return numbered_clip(
        FRAMES, format="avi", codec=codec, options="qmax=3 sc_threshold=999999 " + options
    )


def packed_as_by_xvid(packets):
    """A B-frame goes into the packet before it, and leaves a stub."""
    is_b_frame = [bytes(p).partition(b"\0\0\1\xb6")[2][0] >> 6 == 2 for p in packets]
    contents = list(map(bytes, packets))
    contents[0] = contents[0].replace(b"\0\0\1\xb6", b"\0\0\1\xb2DivX503b1393p\0\0\1\xb6")
    for number in np.flatnonzero(is_b_frame):
        contents[number - 1] += contents[number]
        contents[number] = b"\0\0\1\xb6\x51\x9f"
    for number, (old, content) in enumerate(zip(packets, contents, strict=True)):
        new = av.Packet(content)
        new.pts = new.dts = number
        new.time_base, new.is_keyframe = old.time_base, old.is_keyframe
        yield new


# Each makes a clip, and has the number that its first frame shows.
KINDS = {
    "h264": (h264, 0),
    "h264, open GOP": (lambda: h264(":open-gop=1"), 0),
    "h264, intra refresh": (lambda: h264(":intra-refresh=1:ref=1"), 0),
    "h265, open GOP": (h265, 0),
    "h265, temporal layers": (lambda: h265(":temporal-layers=3"), 0),
    "vp8": (lambda: numbered_clip(FRAMES, format="webm", codec="libvpx"), 0),
    "vp9": (lambda: numbered_clip(FRAMES, format="webm", codec="libvpx-vp9"), 0),
    "av1": (lambda: numbered_clip(FRAMES, (64, 64), codec="libsvtav1", options="preset=12"), 0),
    "mpeg4": (lambda: numbered_clip(FRAMES, codec="mpeg4", options="bf=2 qmax=3"), 0),
    "mov": (lambda: remuxed(h264(), "mov"), 0),
    "mkv": (lambda: remuxed(h265(), "matroska"), 0),
    "live mkv": (lambda: remuxed(h264(), "matroska", live="1"), 0),
    "fragments": (lambda: remuxed(h265(), movflags="frag_keyframe+empty_moov"), 0),
    "edit list": (lambda: remuxed(h264(), edit=earlier_by(5)), 5),
    "edit list, open GOP": (lambda: remuxed(h265(), edit=earlier_by(22)), 22),
    "cut at an open GOP": (lambda: remuxed(h265(), "matroska", from_second_keyframe), 12),
    "cut between keyframes": (lambda: remuxed(h264(), "matroska", lambda all: all[5:]), 12),
    "times in decoding order": (lambda: remuxed(h264(), edit=in_decoding_order), 0),
    "h265 cut before 0": (lambda: as_matroska(h265(), cut_at_zero), 12),
    "h264 cut before 0": (lambda: as_matroska(h264(":open-gop=1"), cut_at_zero), 12),
    "cut at an intra refresh": (lambda: as_matroska(h264(REFRESH), cut_at_zero), 13),
    "vp9 with hidden frames": (vp9_with_hidden_frames_apart, 0),
    "avi": (lambda: avi("mpeg4"), 0),
    "avi of DivX 3": (lambda: avi("msmpeg4"), 0),
    "avi with B-frames": (lambda: avi("mpeg4", "bf=2"), 0),
    "avi of h264": (lambda: numbered_clip(FRAMES, format="avi", options=B_FRAMES), 0),
    "avi, packed": (lambda: remuxed(avi("mpeg4", "bf=1"), "avi", packed_as_by_xvid), 0),
    "avi, cut": (lambda: remuxed(avi("mpeg4", "bf=2"), "avi", from_second_keyframe), 12),
}
NEED_PLAIN_DECODING = (
    *("h264, intra refresh", "cut at an intra refresh", "times in decoding order"),
    *("avi with B-frames", "avi of h264", "avi, packed", "avi, cut"),
)


@cache
def clip_of(kind):
    return KINDS[kind][0]()


def decoded(clip, fps=None, seed=0, **row):
    video, extras, _ = VideoCodec(fps, **row).decode(clip, Context(seed=seed))
    return numbers_in(video), extras["times"]


def planes(frame):
    return frame.to_ndarray().tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_the_index_counts_the_frames_that_are_shown(kind):
    clip, first = clip_of(kind), KINDS[kind][1]
    columns = clip_columns(np.array([VideoCodec().probe(clip)]))
    assert columns["frames"] == FRAMES - first == len(plainly_decoded(clip))
    assert columns["fps"] == 24 and columns["seconds"] == (FRAMES - first) / 24
    numbers, times = decoded(clip)
    assert numbers == list(range(first, FRAMES))
    assert times == pytest.approx(np.arange(FRAMES - first) / 24, abs=1e-3)
    VideoCodec().check(clip)


@pytest.mark.parametrize("kind", KINDS)
def test_from_any_start_frames_equal_those_of_a_plain_decoding(kind, monkeypatch):
    plain = list(map(planes, plainly_decoded(clip_of(kind))))
    if kind not in NEED_PLAIN_DECODING:
        monkeypatch.delattr(frames, "_decode_from_start")
    for start in range(len(plain)):
        wanted = range(start, len(plain), [1, 2, 3, 17][start % 4])[:4]
        with open_clip(clip_of(kind)) as clip:
            found = {n: planes(frame) for n, frame in frames.decode_frames(clip, wanted)}
        assert found == {number: plain[number] for number in wanted}


def test_a_frame_of_vp8_that_is_only_for_reference_does_not_count():
    clip = bytearray(clip_of("vp8"))
    with open_clip(bytes(clip)) as opened:
        clip[clip.index(bytes(next(opened.packets.read(3, 4))))] &= ~0x10
    assert VideoCodec().probe(bytes(clip))[2] == FRAMES - 1 == len(plainly_decoded(clip))
    assert decoded(bytes(clip))[0][:5] == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("format", ["matroska", "mp4"])
@pytest.mark.parametrize(
    ("tracks", "main"),  # each is its frames, its side, and whether it is marked as the default
    [
        ([(9, 48, False), (5, 32, True)], 1),
        ([(5, 32, True), (9, 48, False)], 0),
        ([(1, 48, True), (5, 32, False)], 1),
        ([(9, 32, True), (5, 48, True)], 1),
        ([(9, 32, True), (5, 32, True)], 0),
    ],
)
def test_of_several_tracks_the_default_is_read_unless_it_is_a_cover(format, tracks, main):
    with av.open(file := io.BytesIO(), "w", format) as container:
        streams = [container.add_stream("libx264", 24, width=n, height=n) for _, n, _ in tracks]
        for stream, (_, _, is_default) in zip(streams, tracks, strict=True):
            stream.disposition = av.stream.Disposition.default.value * is_default
        for stream, (count, side, _) in zip(streams, tracks, strict=True):
            for number in range(count):
                frame = av.VideoFrame.from_ndarray(numbered_frame(number, (side, side)), "rgb24")
                container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
            container.mux(stream.encode())
    count, side, _ = tracks[main]
    shape = VideoCodec().probe(file.getvalue())
    assert shape[:3] == (side, side, count) and shape[5:] == (1,) * main  # marked unless the first
    assert decoded(file.getvalue())[0] == list(range(count))


def test_frames_that_no_wanted_one_needs_are_not_decoded(monkeypatch):
    real, seen = frames._decode_packets, []
    monkeypatch.setattr(
        frames, "_decode_packets", lambda *a: (seen.append(f) or f for f in real(*a))
    )
    with open_clip(h264()) as clip:
        list(frames.decode_frames(clip, [11, 35]))
    numbers = {frame.pts for frame in seen}
    assert numbers < {*range(12), *range(24, 36)} and len(numbers) <= 16


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread has no lasting ID")
@pytest.mark.parametrize("kind", ["h264", "h265, open GOP", "vp9", "av1"])
def test_ffmpeg_starts_no_thread_that_a_forked_child_would_wait_for(kind, monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    clip, seen = clip_of(kind), []
    monkeypatch.setattr(fit, "fit_pixels", lambda *_: seen.append(threads() - before))
    before = threads()
    VideoCodec(frames=2).decode(clip, Context())
    assert seen == [set(), set()]


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("rate", "fps", "steps"),
    [(24, 16, [0, 1, 3, 4, 6, 7, 9]), (30, 10, [0, 3, 6, 9]), (8, 16, [0, 0, 1, 1, 2, 2, 3])],
)
def test_motion_keeps_its_speed(format, rate, fps, steps):
    clip = numbered_clip(FRAMES, fps=rate, format=format)
    for seed in range(6):
        numbers, times = decoded(clip, fps, frames=len(steps), seed=seed, training=True)
        assert [number - numbers[0] for number in numbers] == steps
        assert times == pytest.approx(np.array(numbers) / rate, abs=1e-3)


def test_a_variable_rate_gives_the_frame_that_is_on_show():
    clip = numbered_clip(8, milliseconds=(500, 520, 540, 560, 600, 950, 1000, 1100))
    numbers, times = decoded(clip, 10)
    assert numbers == [1, 4, 4, 4, 4, 6, 7]
    assert times.tolist() == [0.02, 0.1, 0.1, 0.1, 0.1, 0.5, 0.6]


@pytest.mark.parametrize(("fps", "starts", "middle"), [(None, 36, 17), (12, 32, 15)])
def test_training_draws_any_start_and_validation_takes_the_middle(fps, starts, middle):
    drawn = {decoded(h264(), fps, frames=5, seed=n, training=True)[0][0] for n in range(200)}
    assert drawn == set(range(starts))
    assert {decoded(h264(), fps, frames=5, seed=n)[0][0] for n in range(3)} == {middle}


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("frames", "rate", "fps", "most"),
    [(33, 16, 16, 33), (32, 16, 16, 32), (49, 24, 16, 33), (48, 24, 16, 32), (1, 1, 16, 1)],
)
def test_a_clip_fills_exactly_the_moments_before_its_end(format, frames, rate, fps, most):
    shape = VideoCodec().probe(numbered_clip(frames, fps=rate, format=format))
    assert most_frames(np.array([shape, (9, 9, 0, 0, 0)]), fps).tolist() == [most, 1]


def test_what_the_index_admits_is_never_too_short():
    draw = random.Random(0)
    for _ in range(500):
        gaps = [draw.choice([1001, 1001, 1250, 30, 9000]) for _ in range(draw.randint(1, 60))]
        times, seconds = np.cumsum([0, *gaps[:-1]]) / 30_000, Fraction(sum(gaps), 30_000)
        shape = clip_shape((8, 8), len(gaps), seconds)
        fps = draw.choice([0.5, 8, 16, 30_000 / 1001, 30, 120])
        most = int(most_frames(np.array([shape]), fps)[0])
        for count in most, draw.randint(1, most):
            numbers = choose_frames(shape, times, fps, count, draw.choice([None, 0, 1 - 1e-16]))
            due = times[numbers[0]] + np.arange(count) / fps
            assert (times[numbers] <= due + 0.002).all() and due[-1] < seconds
            assert (np.append(times, np.inf)[numbers + 1] > due).all()


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("flower.webm", (540, 960, 150)),
        ("friday.mp4", (480, 640, 185)),
        ("milk.mkv", (480, 640, 51)),
    ],
)
def test_real_clips(name, shape):
    data = (SHARED / "videos" / name).read_bytes()
    plain, wanted = plainly_decoded(data), range(20, 50, 3)
    with open_clip(data) as clip:
        assert clip.shape[:3] == shape
        found = {n: planes(frame) for n, frame in frames.decode_frames(clip, wanted)}
    assert found == {number: planes(plain[number]) for number in wanted}
