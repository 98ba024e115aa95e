"""Real recordings, and clips with sound, whose sound says its own time."""

import io
from fractions import Fraction
from functools import cache
from itertools import pairwise

import av
import numpy as np

from support.clips import numbered_clip

# By extension: FFmpeg's names for the container and the encoder.
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "vorbis"),
    "opus": ("opus", "libopus"),
}
_PITCHES, _PHASES = np.random.default_rng(0).uniform([200, 0], [2500, 7], (16, 2)).T


def chord(times):
    """The sound at some seconds. Its tones never come round together, so no stretch repeats."""
    return np.sin(2 * np.pi * np.outer(times, _PITCHES) + _PHASES).mean(axis=1)


def time_of(samples, rate, near):
    """The second at which some samples of `chord` begin, if that is within 0.1 s of `near`."""
    samples = np.asarray(samples, np.float64)
    times = near + np.arange(-rate // 10, rate // 10 + len(samples)) / rate
    match = np.fft.irfft(np.fft.rfft(chord(times)) * np.fft.rfft(samples, len(times)).conj())
    time = times[match[: -len(samples)].argmax()]
    likeness = np.corrcoef(samples, chord(time + np.arange(len(samples)) / rate))[0, 1]
    assert likeness > 0.9, f"the sound near {near} s is no part of the chord"
    return time


@cache
def recording(extension, seconds, rate=48000, gains=(1,), codec=None, **options):
    """Each channel is `chord` times its gain. `options` are the container's."""
    file, (format, usual) = io.BytesIO(), FORMATS[extension]
    with av.open(file, "w", format, options) as container:
        stream = _add_track(container, codec or usual, rate, len(gains))
        container.mux(_encode(stream, [(0, seconds)], gains))
    return file.getvalue()


@cache
def clip_with_sound(
    frames, fps=24, format="mp4", codec="aac", heard=None, first_frame=0, rate=48000, **options
):
    """A numbered clip, whose first frame is shown at the second `first_frame` of its file.

    `heard` lists the stretches that have sound, as (start, end) in the file's seconds. The sound at
    the first frame is `chord(0)`.
    """
    file, silent = io.BytesIO(), numbered_clip(frames, fps=fps, codec=_VIDEO.get(format, "libx264"))
    with av.open(io.BytesIO(silent)) as source, av.open(file, "w", format, options) as container:
        video = container.add_stream_from_template(source.streams.video[0], opaque=True)
        track = _add_track(container, codec, rate, 1)
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for packet in packets:
            shift = round(first_frame / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, video
        heard = heard or [(first_frame, first_frame + frames / fps)]
        packets += _encode(track, heard, (1,), first_frame)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


_VIDEO = {"webm": "libvpx-vp9", "avi": "mpeg4"}


def _add_track(container, codec, rate, channels):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    if codec == "vorbis":  # FFmpeg's own encoder, since not every wheel has libvorbis
        layout = "stereo"
    options = {"strict": "-2", "aac_coder": "fast"}
    return container.add_stream(codec, rate, options, layout=layout, bit_rate=96_000)


def _encode(stream, heard, gains, origin=0):
    """Where the sound has a gap, packets are left out, and the others keep their times."""
    rate, gains = stream.rate, np.resize(gains, stream.channels)
    numbers = np.arange(round(heard[0][0] * rate), round(heard[-1][1] * rate))
    samples = np.outer(gains, chord(numbers / rate - origin)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", stream.layout.name)
    frame.sample_rate, frame.pts, frame.time_base = rate, int(numbers[0]), Fraction(1, rate)
    gaps = [(before[1], after[0]) for before, after in pairwise(heard)]
    packets = [*stream.encode(frame), *stream.encode()]
    return [p for p in packets if not any(a <= p.pts * p.time_base < b for a, b in gaps)]
