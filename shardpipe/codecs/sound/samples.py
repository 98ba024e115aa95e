"""Decoded sound, mixed down, resampled and put where its timestamps say.

Counting samples would not do: after each gap in a track, its sound would be early. So the frames
are divided into runs that have no gap, and each run is resampled and placed by itself.
"""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple, cast

import av
import av.filter
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardpipe.arrays import Flags
from shardpipe.codecs.sound.packets import (
    decode_packets,
    end_of,
    origin_of,
    packets_between,
    start_of,
    stated_end,
)
from shardpipe.codecs.video.tracks import SoundTrack

Samples = NDArray[np.float32]  # [channel, time]

MAX_DRIFT = 0.002  # seconds between a frame's timestamp and its place in a run
_NEIGHBOURS = 3  # on each side, which outvote a frame whose timestamp alone is off


class Sound(NamedTuple):
    """Some seconds of a track."""

    samples: Samples
    heard: Flags  # [time]: False where the track has no sound, and the samples are zeros

    @classmethod
    def absent(cls, channels: int, count: int) -> "Sound":
        return cls(np.zeros((channels, count), np.float32), np.zeros(count, np.bool_))


def packets_for(track: SoundTrack, start: float, seconds: float) -> range:
    """Those of a row that begins `start` seconds after the track's origin."""
    time = origin_of(track) + start
    return packets_between(track, time, time + seconds)


def read_sound(track: SoundTrack, start: float, rate: int, out: Sound) -> None:
    """Fill `out` with what is heard from `start` seconds after the track's origin."""
    numbers, origin = packets_for(track, start, len(out.heard) / rate), origin_of(track)
    if not (frames := list(decode_packets(track, numbers))):
        return
    # An encoder puts a delay before the sound, and padding after it.
    end = end_of(track, frames[-1]) if numbers.stop == len(track.stamps) else stated_end(track)
    first = round(start * rate)
    begins, ends = (round((time - origin) * rate) - first for time in (start_of(track), end))
    for time, run in _find_runs(frames, float(track.tick)):
        at, samples = _resample(run, time - origin, first, rate, len(out.samples))
        low, high = max(at, begins, 0), min(at + samples.shape[1], ends, len(out.heard))
        if low < high:
            out.samples[:, low:high] = samples[:, low - at : high - at]
            out.heard[low:high] = True


def _resample(
    run: list[av.AudioFrame], time: float, first: int, rate: int, channels: int
) -> tuple[int, Samples]:
    """A run that begins at `time`, and its place in a row that begins with the sample `first`."""
    own_rate, fifo = run[0].sample_rate, av.AudioFifo()
    for frame in run:
        frame.pts = None
        fifo.write(frame)
    # Begin on a sample that both rates have, so that a window gets those of the whole file.
    at, period = round(time * own_rate), own_rate // math.gcd(own_rate, rate)
    spare = -at % period
    if 0 < spare < fifo.samples and (at + spare) * rate <= first * own_rate:
        fifo.read(spare)
        at += spare
    samples = _convert(cast(av.AudioFrame, fifo.read()), rate, channels)
    return round(at * rate / own_rate) - first, samples


def _find_runs(
    frames: Iterable[av.AudioFrame], tick: float
) -> Iterator[tuple[float, list[av.AudioFrame]]]:
    """Frames of one kind that follow each other with no gap, and the time of the first."""
    for (rate, *_), group in groupby(frames, _kind_of):
        alike = list(group)
        stamps, counts = np.array([(frame.pts, frame.samples) for frame in alike], np.int64).T
        counted = (counts.cumsum() - counts) / rate
        # A gap moves all later timestamps. Rounding, or a recorder's jitter, moves single ones.
        lags = np.pad(stamps * tick - counted, _NEIGHBOURS, "edge")
        lags = np.median(sliding_window_view(lags, 2 * _NEIGHBOURS + 1), axis=1)
        start = 0
        while start < len(alike):
            has_drifted = abs(lags[start:] - lags[start]) > MAX_DRIFT
            stop = start + int(np.append(has_drifted, True).argmax())
            yield counted[start] + lags[start], alike[start:stop]
            start = stop


def _kind_of(frame: av.AudioFrame) -> tuple[int, str, int]:
    return frame.sample_rate, frame.format.name, frame.layout.nb_channels


def _convert(frame: av.AudioFrame, rate: int, channels: int) -> Samples:
    """One channel is the mean of all, and is copied to several. FFmpeg mixes the other cases."""
    own, graph = frame.layout.nb_channels, av.filter.Graph()
    graph.threads = 1
    layout = frame.layout.name if own in (1, channels) else f"{channels}c"
    source = graph.add_abuffer(
        sample_rate=frame.sample_rate,
        format=frame.format.name,
        layout=frame.layout.name,
        time_base=Fraction(1, frame.sample_rate),
    )
    filters = [("aresample", f"{rate}:osf=flt:ochl={layout}:rematrix_maxval=1"), ("abuffersink",)]
    if channels == 1 and own > 2:  # of which FFmpeg would weight some, and drop others
        mean = "+".join(f"c{channel}" for channel in range(own))
        filters[:0] = [("aformat", "flt|fltp"), ("pan", f"mono|c0<{mean}")]
    try:
        graph.link_nodes(source, *(graph.add(*arguments) for arguments in filters)).configure()
    except av.FFmpegError:
        raise ValueError(
            f"its {own} channels cannot be mixed to {channels} (pass channels=1 or {own})"
        ) from None
    graph.push(frame)
    graph.push(None)
    parts = [np.zeros(0, np.float32)]
    try:
        while True:
            parts.append(cast(av.AudioFrame, graph.pull()).to_ndarray()[0])
    except av.EOFError:
        return np.concatenate(parts).reshape(-1, 1 if own == 1 else channels).T
