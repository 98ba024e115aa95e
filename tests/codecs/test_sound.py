"""Sound by its timestamps, on files whose sound says its own time."""

import numpy as np
import pytest
from support.clips import numbered_clip
from support.large import as_large
from support.sounds import FORMATS, chord, clip_with_sound, recording, time_of

from shardpipe.codecs.base import Context
from shardpipe.codecs.sound.codec import SoundCodec
from shardpipe.codecs.window import Window

RATE = 16000


def decoded(data, holds="recording", rate=RATE, channels=1, **context):
    sound = SoundCodec(rate, channels, holds).decode(data, Context(**context))
    assert not sound.value[:, ~sound.extras["mask"]].any()
    return sound.value, sound.extras["mask"], int(sound.extras["length"])


def lag(samples, at, start):
    """By how much the sound `at` seconds into a row that begins at `start` is early."""
    return time_of(samples[0, round(at * RATE) :][:800], RATE, start + at) - start - at


@pytest.mark.parametrize("extension", FORMATS)
def test_a_recording_has_its_samples_and_none_of_its_encoders(extension):
    data = recording(extension, 2, 48000 if extension in ("ogg", "opus") else 44100)
    count, rate, _ = SoundCodec().probe(data)
    assert count / rate == 2
    whole, heard, length = decoded(data)
    assert whole.shape == (1, 2 * RATE) and heard.all() and length == 2 * RATE
    assert abs(whole[0] - chord(np.arange(length) / RATE))[200:-200].mean() < 0.02

    part, heard, _ = decoded(data, window=Window(1.2345, 1.7345))
    assert heard.all() and part.shape == (1, RATE // 2)
    is_exact = extension not in ("m4a", "opus")  # whose decoders make noise, or settle slowly
    assert abs(part - whole[:, 19752:27752]).max() < (1e-6 if is_exact else 0.02)


@pytest.mark.parametrize("extension", ["wav", "flac", "m4a"])
def test_a_window_by_range_is_the_same_and_reads_a_part(extension, monkeypatch):
    monkeypatch.setattr("shardpipe.codecs.video.tracks.STRETCH_BYTES", 256)
    data, codec, reads = recording(extension, 12, 8000), SoundCodec(), []
    member, window = as_large(data, codec.outline(data)[1], reads), Window(7.3, 7.8)
    codec.foresee(member, Context(window=window))
    assert not reads
    assert (decoded(member, window=window)[0] == decoded(data, window=window)[0]).all()
    assert 0 < sum(stop - start for start, stop in reads) < len(data) / 2


def test_a_window_past_the_end_is_padded():
    samples, heard, length = decoded(recording("mp3", 2, 44100), window=Window(1.5, 2.5))
    assert samples.shape == (1, RATE) and length == heard.sum() == RATE // 2


@pytest.mark.parametrize(
    ("gains", "channels", "expected"),
    [
        ((1, 0.5), 1, [0.75]),
        ((1, 0.5), 2, [1, 0.5]),
        ((0.5,), 2, [0.5, 0.5]),
        ((0.6, 0, 0, 0, 0, 0), 1, [0.1]),
        ((1, 1, 1, 1, 1, 1), 2, [1, 1]),
    ],
)
def test_channels_are_mixed_at_their_level(gains, channels, expected):
    data = recording("wav", 0.05, RATE, gains)
    samples, _, _ = decoded(data, channels=channels)
    assert samples == pytest.approx(np.outer(expected, chord(np.arange(800) / RATE)), abs=1e-4)


@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s24le", "pcm_f32le", "pcm_mulaw", "adpcm_ms"])
def test_every_depth_has_one_full_scale(codec):
    samples, _, _ = decoded(recording("wav", 0.5, RATE, codec=codec))
    assert abs(samples[0, :8000] - chord(np.arange(8000) / RATE)).mean() < 0.015


@pytest.mark.parametrize(
    ("arguments", "silent"),
    [
        ({}, []),  # whose edit list hides the encoder's delay
        ({"codec": "libmp3lame"}, []),
        ({"heard": ((0.5, 2),)}, [(0, 0.47)]),
        ({"heard": ((-0.5, 2),)}, []),
        ({"heard": ((0, 2.5),), "first_frame": 0.5}, []),
        ({"heard": ((0, 1.5),)}, [(1.501, 2)]),
        ({"heard": ((0, 0.7), (0.73, 2))}, [(0.71, 0.72)]),
        ({"movflags": "frag_keyframe+empty_moov"}, []),
        ({"use_editlist": "0"}, []),
        ({"format": "matroska", "heard": ((0, 0.7), (0.9, 2))}, [(0.72, 0.88)]),
        ({"format": "matroska", "codec": "vorbis", "first_frame": 10}, []),
        ({"format": "webm", "codec": "libopus", "heard": ((0.3, 2),)}, [(0, 0.28)]),
        ({"format": "avi", "codec": "pcm_s16le"}, []),
    ],
    ids=str,
)
def test_a_clips_sound_keeps_to_its_frames(arguments, silent):
    data = clip_with_sound(48, **arguments)
    whole, heard, _ = decoded(data, "clip")
    assert whole.shape == (1, 2 * RATE)
    assert abs(lag(whole, 0.55, 0)) <= 0.001 and abs(lag(whole, 1.4, 0)) <= 0.001
    times = np.arange(2 * RATE) / RATE
    is_sure = abs(times - 1) < 0.999  # Matroska, and an edit list, round to milliseconds
    for start, end in silent:
        assert not heard[(start <= times) & (times < end)].any()
        is_sure &= (times < start - 0.04) | (end + 0.04 < times)
    assert heard[is_sure].all()
    later, _, _ = decoded(data, "clip", played=(1.25, 0.25))
    assert later.shape == (1, RATE // 4) and abs(lag(later, 0, 1.25)) <= 0.001


def test_a_cut_between_two_frames_keeps_the_sound_with_the_next():
    samples, heard, _ = decoded(clip_with_sound(48, first_frame=-0.3), "clip")
    assert heard[:-16].all() and abs(lag(samples, 0, 8 / 24)) <= 0.001


def test_a_window_in_frames_begins_with_its_frame():
    window = Window(0, 0, range(30, 36))
    samples, _, _ = decoded(clip_with_sound(48), "clip", window=window)
    assert samples.shape == (1, RATE // 4) and abs(lag(samples, 0, 1.25)) <= 0.001


def test_sound_that_outlasts_the_frames_is_kept():
    assert decoded(clip_with_sound(2, heard=((0, 1),)), "clip")[2] == RATE


def test_a_clip_with_no_track_is_marked():
    samples, heard, length = decoded(numbered_clip(48), "clip")
    assert samples.shape == (1, 2 * RATE) and not heard.any() and length == 0


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "m4a"])
def test_a_recording_that_is_cut_short_is_damaged(extension):
    data = recording(extension, 2, 44100)
    for work in SoundCodec().probe, decoded:
        with pytest.raises(ValueError, match=r"cut short|damaged|not "):
            work(data[: len(data) * 2 // 3])


def test_a_wav_from_a_pipe_and_an_mp3_with_tags_are_whole():
    wav, mp3 = recording("wav", 2, 44100), recording("mp3", 2, 44100)
    at = wav.index(b"data") + 4
    piped = wav[:4] + b"\xff" * 4 + wav[8:at] + b"\xff" * 4 + wav[at + 4 :]
    assert decoded(piped)[2] == 2 * RATE
    assert decoded(mp3 + b"TAG" + bytes(125))[2] == 2 * RATE


@pytest.mark.parametrize("data", [b"", b"no sound", b"#EXTM3U\n#EXTINF:1,\nother.wav\n"])
def test_what_is_no_recording_is_named(data):
    with pytest.raises(ValueError, match=r"it is empty|it starts with"):
        decoded(data)


def test_too_long_a_row_is_refused_before_it_is_decoded():
    with pytest.raises(ValueError, match=r"past the limit.*windows"):
        decoded(recording("wav", 0.05, RATE), window=Window(0, 1e6))
