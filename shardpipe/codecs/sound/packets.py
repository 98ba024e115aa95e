"""When a track is heard, which packets a stretch of it needs, and their decoding.

Times are in seconds on the file's own clock. Damage is a `ValueError`.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, pairwise
from typing import cast

import av
import numpy as np

from shardpipe.codecs.video.tracks import SoundTrack
from shardpipe.storage.stretches import Content

LEAD_IN = 0.25  # that a decoder needs to settle, since a packet leans on those before it
MP3_LEAD_IN = 1.0  # whose packets may keep their bits in the last dozen
LEAD_OUT = 0.05  # that the resampler looks ahead, and more

_MAX_OVERLAP = 1  # by which a timestamp may go back
_LAST_PACKETS = 8  # enough to decode the very last
_ROUNDED = Fraction(1, 1000)  # from this tick on, as in Matroska, a time may be off by one


def start_of(track: SoundTrack) -> float:
    """When its first sample is heard, which is after the encoder's delay."""
    first = int(track.stamps[0]) - (track.tick >= _ROUNDED)
    return max(0.0, float(first * track.tick) + track.skipped / track.rate)


def stated_end(track: SoundTrack) -> float:
    """When its last packet is over. In some formats, that includes the encoder's padding."""
    last = len(track.hidden) - 1 - int(track.hidden[::-1].argmin())
    stamps = track.stamps[max(last - _LAST_PACKETS, 0) : last + 1]
    duration = track.durations[last] or np.diff(stamps).max(initial=0)  # Matroska may not say
    return float((int(stamps[-1] + duration) + (track.tick >= _ROUNDED)) * track.tick)


def end_of(track: SoundTrack, last: av.AudioFrame) -> float:
    """When its sound is over, given the frame that its very last packet has."""
    decoded = cast(int, last.pts) * float(track.tick) + last.samples / last.sample_rate
    return min(decoded - track.discarded / track.rate, stated_end(track))


def packets_between(track: SoundTrack, start: float, end: float) -> range:
    """Those that must be decoded for the sound between two times."""
    shown = np.where(track.hidden, track.stamps.min(), track.stamps)
    times = np.maximum.accumulate(shown) * float(track.tick)
    if (times - shown * float(track.tick))[~track.hidden].max(initial=0) > _MAX_OVERLAP:
        raise ValueError(
            "the sound's timestamps start again, as in files that are joined end to end (encode "
            "it anew)"
        )
    lead_in = MP3_LEAD_IN if track.codec_name.startswith("mp3") else LEAD_IN
    first, stop = times.searchsorted([start - lead_in, end + LEAD_OUT]).tolist()
    return range(max(first - 1, 0), min(stop + 1, len(times)))


def origin_of(track: SoundTrack) -> float:
    """What a row's times count from: a clip's first frame, or else the first sample."""
    return start_of(track) if track.origin is None else float(track.origin)


def decode_packets(track: SoundTrack, numbers: range) -> Iterator[av.AudioFrame]:
    """Their frames, less those that an edit list hides. Nothing is trimmed from a frame."""
    decoder = track.decoder()
    decoder.thread_count = 1
    decoder.options = {"flags2": "+skip_manual"}
    if track.codec_name == "flac":  # whose frames have checksums
        decoder.options["err_detect"] = "crccheck+explode"
    # An MP3 has nothing around its packets, so a tag among them comes as one that is damaged.
    may_fail = is_bare = track.demuxer == "mp3"
    hidden = chain(track.hidden[numbers.start : numbers.stop].tolist(), [False])
    packets = chain(track.packets(numbers.start, numbers.stop), [None])
    for packet, is_hidden in zip(packets, hidden, strict=True):
        try:
            frames, may_fail = decoder.decode(packet), is_bare
        except av.FFmpegError as error:
            if not may_fail:
                raise ValueError(f"the sound is damaged ({error.strerror})") from None
            frames, may_fail = [], False
        for before, frame in pairwise(frames):
            if frame.pts is None:  # as in ADPCM, where a packet has many
                ticks = before.samples / (before.sample_rate * track.tick)
                frame.pts = cast(int, before.pts) + round(ticks)
        yield from () if is_hidden else frames


def measure(track: SoundTrack) -> tuple[int, int, int]:
    """A recording's samples, rate and channels. Only its last few packets are decoded.

    A header's length will not do: in many an MP3 it is a guess, and in a piped WAV it is none.
    """
    count = packets_between(track, stated_end(track), stated_end(track)).stop
    frames = list(decode_packets(track, range(max(count - _LAST_PACKETS, 0), count)))
    if not frames or (seconds := end_of(track, frames[-1]) - start_of(track)) <= 0:
        raise ValueError("the recording has no sound")
    rate = frames[-1].sample_rate
    return round(seconds * rate), rate, frames[-1].layout.nb_channels


def check_whole(track: SoundTrack, data: Content) -> None:
    """FFmpeg ends a recording that is cut short with no error."""
    length = int.from_bytes(data[4:8], "little") if data[:4] == b"RIFF" else 0
    # Some writers count a WAV's header in its length, and those to a pipe give the largest one.
    lacks_bytes = len(data) + 64 < length < 0x7FFF0000
    # Only an MP3 that gives its encoder's delay gives its length.
    is_stated = track.demuxer == "flac" or (track.demuxer == "mp3" and track.skipped)
    stated = (track.stated_seconds or 0) if is_stated else 0
    if lacks_bytes or stated_end(track) < stated - LEAD_IN:
        raise ValueError("the recording is cut short")
