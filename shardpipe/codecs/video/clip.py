"""A clip's packets, their times and its size, found with no decoding. Damage is a `ValueError`.

Frames are counted from the packets. A header's count is 0 in MKV, WebM and fragmented MP4, and too
high after a cut that copies the stream.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from shardpipe.codecs.base import Shape
from shardpipe.codecs.video.timing import ROUNDING, Floats, Ints, clip_shape
from shardpipe.formats.limits import MAX_MEMBER_BYTES
from shardpipe.formats.pictures.header import Header
from shardpipe.formats.videos import read_container
from shardpipe.geometry import Size

MAX_FRAME_PIXELS = 1 << 26  # twice those of 8K
MAX_FRAMES = 1_000_000  # nine hours at 30 fps
MAX_SECONDS = 1_000_000

# FFmpeg decodes a frame or more as it opens a file. With these it only reads the headers of H.264
# and H.265, which may be the one place that gives a pixel's shape. `skip_frame` would miss that.
_NO_DECODING = {"codec_whitelist": "h264,hevc", "max_pixels": "1"}
DECODING = {"max_pixels": str(MAX_FRAME_PIXELS)}  # whatever size the header has claimed
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}

# A packet of these is units, each after its length. This byte of the settings says how wide it is.
_UNIT_LENGTH_AT = {"h264": 4, "hevc": 21}

Packet: TypeAlias = "av.Packet[Any]"


class Clip(NamedTuple):
    """An open clip. Its frames are numbered from 0, in the order in which they are shown."""

    stream: VideoStream
    packets: list[Packet]  # in the order of decoding
    stamps: Ints  # [packet]: when it is shown, in the stream's own units
    packet_of: Ints  # [frame]
    times: Floats  # [frame]: in seconds from the first
    seconds: Fraction  # until the last frame ends
    header: Header  # of a frame once its pixels are square

    @property
    def shape(self) -> Shape:
        return clip_shape(self.header.upright, len(self.times), self.seconds)


@contextmanager
def open_clip(data: bytes) -> Iterator[Clip]:
    demuxer, orientation = read_container(data)
    try:
        with _open(data, demuxer) as file:
            yield _clip(file, orientation)
    except av.FFmpegError as error:  # as an OSError or a MemoryError, it would blame the machine
        raise ValueError(f"the clip is damaged ({error.strerror})") from None


def _open(data: bytes, demuxer: str) -> InputContainer:
    """With its format named, FFmpeg cannot take it for a playlist, and open what that lists."""
    with av.logging.Capture():  # of its complaints about the options, if its log is on
        file = av.open(io.BytesIO(data), "r", demuxer, _NO_DECODING, **_ANY_TAGS)
    if _video_stream(file).codec_context.width:
        return file
    file.close()  # as with MPEG-4 part 2, whose size only its decoder tells
    return av.open(io.BytesIO(data), "r", demuxer, DECODING, **_ANY_TAGS)


def _video_stream(file: InputContainer) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((s for s in file.streams.video if not s.disposition & cover), None)
    if stream is None:
        raise ValueError("the clip has no video stream")
    if stream.codec_context is None:
        raise ValueError("the clip is in a video format that PyAV cannot decode")
    return stream


def _clip(file: InputContainer, orientation: int) -> Clip:
    stream = _video_stream(file)
    header = Header(*_square_size(stream), orientation, False)
    packets = _packets(file, stream)
    stamps = np.array([packet.pts for packet in packets], np.int64)
    _check_start(packets, stream)
    shown = _shown(packets, stamps, stream.codec_context.name)
    packet_of = shown[stamps[shown].argsort(kind="stable")]
    ticks, tick = stamps[packet_of] - stamps[packet_of[0]], cast(Fraction, stream.time_base)
    seconds = _length(ticks, tick, packets[packet_of[-1]].duration or 0)
    seconds = _unrounded(seconds, len(ticks), stream)
    times = ticks * float(tick.numerator) / tick.denominator
    return Clip(stream, packets, stamps, packet_of, times, seconds, header)


def _square_size(stream: VideoStream) -> Size:
    """Pixels that are not square change the width, as in players."""
    height, stored_width = stream.codec_context.height, stream.codec_context.width
    width = round(stored_width * (stream.sample_aspect_ratio or 1))
    if height * max(width, stored_width) > MAX_FRAME_PIXELS:
        raise ValueError(
            f"the clip's frames are past the limit of {MAX_FRAME_PIXELS:,} pixels: they are "
            f"{max(width, stored_width):,} x {height:,}"
        )
    if not height * width:
        raise ValueError("the clip does not state its size")
    return height, width


def _packets(file: InputContainer, stream: VideoStream) -> list[Packet]:
    packets, size = [], 0
    for packet in file.demux(stream):
        if packet.is_corrupt:
            raise ValueError("the clip is cut short")
        if packet.size and packet.pts is None:
            raise ValueError("the clip has frames with no timestamp")
        if packet.size:
            packets.append(packet)
        size += packet.size  # an edit list can play the same bytes again and again
        if len(packets) > MAX_FRAMES or size > MAX_MEMBER_BYTES:
            raise ValueError(
                f"the clip is past the limit of {MAX_FRAMES:,} frames or {MAX_MEMBER_BYTES:,} bytes"
            )
    if (listed := stream.index_entries) and listed[-1].pos + listed[-1].size > (file.size or 0):
        raise ValueError("the clip is cut short")
    return packets


def _check_start(packets: list[Packet], stream: VideoStream) -> None:
    """A damaged keyframe is taken for none, so the clip would seem to be cut before the next."""
    decoder = stream.codec_context
    settings, place = decoder.extradata or b"", _UNIT_LENGTH_AT.get(decoder.name)
    if place is None or len(settings) <= place or settings[0] != 1:
        return
    width = 1 + (settings[place] & 3)
    for packet in takewhile(lambda packet: not packet.is_keyframe, packets):
        data, at = memoryview(packet), 0
        while length := int.from_bytes(data[at : at + width], "big"):
            at += width + length
        if at != len(data):
            raise ValueError("the clip is damaged at its start")


def _shown(packets: list[Packet], stamps: Ints, codec: str) -> Ints:
    """The packets that give a frame.

    An edit list hides some. So does a cut, after which the first few refer to frames that are gone.
    """
    start = next((n for n, packet in enumerate(packets) if packet.is_keyframe), len(packets))
    shown = [
        number
        for number, packet in enumerate(packets[start:], start)
        if stamps[number] >= stamps[start] and not packet.is_discard
        if codec != "vp8" or memoryview(packet)[0] & 0x10  # VP8 has frames for reference alone
    ]
    if not shown:
        raise ValueError("the clip shows no frame, or has no keyframe to start from")
    return np.array(shown)


def _length(ticks: Ints, tick: Fraction, last: int) -> Fraction:
    """`last` is the last frame's duration. Without one, it stays as long as the others do."""
    span, frames = int(ticks[-1]), len(ticks)
    seconds = tick * (span + (max(last, 0) or Fraction(span, frames - 1 or 1) or 1))
    if seconds > MAX_SECONDS:
        raise ValueError(f"the clip is past the limit of {MAX_SECONDS:,} seconds")
    return seconds


def _unrounded(seconds: Fraction, frames: int, stream: VideoStream) -> Fraction:
    """A constant rate gives the length without the rounding of the timestamps."""
    exact = (frames / rate for rate in (stream.base_rate, stream.average_rate) if rate)
    return next((length for length in exact if abs(length - seconds) <= ROUNDING), seconds)
