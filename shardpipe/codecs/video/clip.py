"""A clip's track, its packets, their times and its size. Damage is a `ValueError`.

Frames are counted from the packets. A header's count is 0 in MKV, WebM and fragmented MP4, and too
high after a cut that copies the stream.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple, cast

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Shape
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.video.colour import Tags
from shardpipe.codecs.video.containers import Aperture, Container, Track, read_container
from shardpipe.codecs.video.packets import Packet, count_timed, find_frames
from shardpipe.codecs.video.timing import MAX_FRAMES, ROUNDING, Floats, clip_shape
from shardpipe.geometry import Box, Size
from shardpipe.storage.compression import MAX_MEMBER_BYTES

MAX_FRAME_PIXELS = 1 << 26  # twice those of 8K

# FFmpeg decodes a frame or more as it opens a file. With these it only reads the headers of H.264
# and H.265, which may be the one place that gives a pixel's shape. `skip_frame` would miss that.
_NO_DECODING = {"codec_whitelist": "h264,hevc", "max_pixels": "1"}
_DECODING = {"max_pixels": str(MAX_FRAME_PIXELS)}  # whatever size the header has claimed
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}

# WebM keeps transparency beside the frames, where FFmpeg's own decoders do not look.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Clip(NamedTuple):
    """An open clip. Its frames are numbered from 0, in the order in which they are shown."""

    decoder: VideoCodecContext
    packets: list[Packet]  # in the order of decoding
    stamps: Ints  # [packet]: when it is shown, in the stream's own units
    packet_of: Ints  # [frame]
    times: Floats  # [frame]: in seconds from the first
    shape: Shape
    stored: Size  # of a frame as it is decoded
    window: Box  # the part of that which is shown
    header: Header  # of that part once its pixels are square
    tags: Tags  # as they are before any frame is decoded


@contextmanager
def open_clip(data: bytes) -> Iterator[Clip]:
    container = read_container(data)
    try:
        with _open(data, container.demuxer) as file:
            yield _read_clip(data, file, container)
    except av.FFmpegError as error:  # as an OSError or a MemoryError, it would blame the machine
        raise ValueError(f"the clip is damaged ({error.strerror})") from None


def _open(data: bytes, demuxer: str) -> InputContainer:
    """With its format named, FFmpeg cannot take it for a playlist, and open what that lists."""
    with av.logging.Capture():  # of its complaints about the options, if its log is on
        file = av.open(io.BytesIO(data), "r", demuxer, _NO_DECODING, **_ANY_TAGS)
    if not all(stream.codec_context.width for stream in _video_streams(file)):
        file.close()  # as with MPEG-4 part 2, whose size only its decoder tells
        file = av.open(io.BytesIO(data), "r", demuxer, _DECODING, **_ANY_TAGS)
    return cast(InputContainer, file)


def _video_streams(file: InputContainer) -> list[VideoStream]:
    streams = [s for s in file.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("the clip has no video stream")
    if not (streams := [stream for stream in streams if stream.codec_context is not None]):
        raise ValueError("the clip is in a video format that PyAV cannot decode")
    return streams


def _read_clip(data: bytes, file: InputContainer, container: Container) -> Clip:
    stream, packets = _main_stream(file)
    track, context = _track_of(stream, file, container), stream.codec_context
    stored, tags = (context.height, context.width), _container_tags(data, container.demuxer, stream)
    window = (track.crop or Aperture(*stored)).box_in(stored)
    pixel = 1 if track.has_square_pixels else stream.sample_aspect_ratio or 1
    header = Header(*_square_size(stored, window, pixel), track.orientation, False)
    has_times = container.demuxer != "avi"
    # FFmpeg passes over damage between an AVI's frames. Its index still lists those that are lost.
    if not has_times and len(packets) < len(stream.index_entries):
        raise ValueError("the clip is damaged between its frames")

    decoder = _make_decoder(stream)
    timed = count_timed(packets, decoder) if has_times else None
    stamps, packet_of = find_frames(packets, decoder, has_times)
    ticks, tick = stamps[packet_of] - stamps[packet_of[0]], cast(Fraction, stream.time_base)
    seconds = _length(ticks, tick, has_times * (packets[packet_of[-1]].duration or 0))
    shape = clip_shape(header.upright, len(ticks), _exact_length(seconds, len(ticks), stream))
    is_first, is_whole = stream.index == _video_streams(file)[0].index, window[2:] == stored
    if not (is_first and is_whole and timed in (None, len(ticks))):
        shape = (*shape, 1)
    times = ticks * float(tick.numerator) / tick.denominator
    return Clip(decoder, packets, stamps, packet_of, times, shape, stored, window, header, tags)


def _main_stream(file: InputContainer) -> tuple[VideoStream, list[Packet]]:
    """The default track, or of several the largest. A cover picture may be a track, and default."""
    streams = _video_streams(file)
    packets = _demux(file, streams)

    def merit(stream: VideoStream) -> tuple[bool, bool, int]:
        area = stream.codec_context.height * stream.codec_context.width
        return len(packets[stream.index]) > 1, bool(stream.disposition & Disposition.default), area

    stream = max(streams, key=merit)
    if (listed := stream.index_entries) and listed[-1].pos + listed[-1].size > (file.size or 0):
        raise ValueError("the clip is cut short")
    return stream, packets[stream.index]


def _demux(file: InputContainer, streams: list[VideoStream]) -> dict[int, list[Packet]]:
    """By the number of their stream."""
    packets: dict[int, list[Packet]] = {stream.index: [] for stream in streams}
    size = 0
    for count, packet in enumerate(filter(lambda packet: packet.size, file.demux(*streams)), 1):
        if packet.is_corrupt:
            raise ValueError("the clip is cut short")
        packets[packet.stream_index].append(packet)
        size += packet.size  # an edit list can play the same bytes again and again
        if count > MAX_FRAMES or size > MAX_MEMBER_BYTES:
            raise ValueError(
                f"the clip is past the limit of {MAX_FRAMES:,} frames or {MAX_MEMBER_BYTES:,} bytes"
            )
    return packets


def _track_of(stream: VideoStream, file: InputContainer, container: Container) -> Track:
    """FFmpeg makes a stream of each track, and of each picture in the file's tags."""
    earlier = [other.disposition for other in file.streams.video if other.index < stream.index]
    number = sum(
        not flags & Disposition.attached_pic or bool(flags & Disposition.timed_thumbnails)
        for flags in earlier
    )
    return container.tracks[number] if number < len(container.tracks) else Track()


def _container_tags(data: bytes, demuxer: str, stream: VideoStream) -> Tags:
    """In PyAV 17, reading the headers of H.265 overwrites the container's colour tags."""
    if av.__version__ >= "18" or stream.codec_context.name != "hevc":
        return Tags.of(stream.codec_context)
    options = {"codec_whitelist": "none"}
    with (
        av.logging.Capture(),
        av.open(io.BytesIO(data), "r", demuxer, options, **_ANY_TAGS) as file,
    ):
        return Tags.of(cast(VideoStream, file.streams[stream.index]).codec_context)


def _square_size(stored: Size, window: Box, pixel: Fraction | int) -> Size:
    """Pixels that are not square change the width, as in players."""
    height, width = int(window.height), round(window.width * pixel)
    if stored[0] * max(width, stored[1]) > MAX_FRAME_PIXELS:
        raise ValueError(
            f"the clip's frames are past the limit of {MAX_FRAME_PIXELS:,} pixels: they are "
            f"{max(width, stored[1]):,} x {stored[0]:,}"
        )
    if not height * width:
        raise ValueError("the clip does not state its size")
    return height, width


def _make_decoder(stream: VideoStream) -> VideoCodecContext:
    decoder = stream.codec_context
    has_alpha = any(name.lower() == "alpha_mode" for name in stream.metadata)
    if has_alpha and decoder.name in _WITH_ALPHA:
        decoder = cast(VideoCodecContext, av.CodecContext.create(_WITH_ALPHA[decoder.name], "r"))
    # Clips are decoded side by side. FFmpeg's own threads would also hang a child that is forked.
    decoder.thread_count = 1
    decoder.options = dict(_DECODING)
    return decoder


def _length(ticks: Ints, tick: Fraction, last: int) -> Fraction:
    """`last` is the last frame's duration. Without one, it stays as long as the others do."""
    span, frames = int(ticks[-1]), len(ticks)
    return tick * (span + (max(last, 0) or Fraction(span, frames - 1 or 1) or 1))


def _exact_length(seconds: Fraction, frames: int, stream: VideoStream) -> Fraction:
    """A constant rate gives the length without the rounding of the timestamps."""
    exact = (frames / rate for rate in (stream.base_rate, stream.average_rate) if rate)
    return next((length for length in exact if abs(length - seconds) <= ROUNDING), seconds)
