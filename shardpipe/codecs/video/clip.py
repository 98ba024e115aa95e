"""A clip's track, its packets, their times and its size. Damage is a `ValueError`.

Frames are counted from the packets. A header's count is 0 in MKV, WebM and fragmented MP4, and too
high after a cut that copies the stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from typing import NamedTuple, cast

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
from shardpipe.codecs.video.demux import Listing, Packets, as_file, demux, list_packets, open_file
from shardpipe.codecs.video.outline import Facts, load_section
from shardpipe.codecs.video.packets import FOR_SHOW, MODERN, count_timed, find_frames
from shardpipe.codecs.video.ranged import KEY_SPACING, RangedPackets, find_route, route_in
from shardpipe.codecs.video.timing import MAX_FRAMES, ROUNDING, Floats, clip_shape
from shardpipe.geometry import Box, Size
from shardpipe.storage.stretches import Content, LargeMember

MAX_FRAME_PIXELS = 1 << 26  # twice those of 8K

# FFmpeg decodes a frame or more as it opens a file. With these it only reads the headers of H.264
# and H.265, which may be the one place that gives a pixel's shape. `skip_frame` would miss that.
_NO_DECODING = {"codec_whitelist": "h264,hevc", "max_pixels": "1"}
_DECODING = {"max_pixels": str(MAX_FRAME_PIXELS)}  # whatever size the header has claimed

# WebM keeps transparency beside the frames, where FFmpeg's own decoders do not look.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_ALPHA = "matroska_block_additional"  # the side data that holds it

# Of a `Clip`, these go into its outline as they are.
_KEPT = "stamps", "packet_of", "delay", "shape", "stored", "window", "tags"
_TRIED, _TRIED_FOR_ORDER = 2, 24  # packets


class Clip(NamedTuple):
    """An open clip. Its frames are numbered from 0, in the order in which they are shown.

    Of one that is read by range, nothing is read until its `decoder` or its packets are used.
    """

    open_decoder: Callable[[], VideoCodecContext]  # the same one each time
    packets: Packets
    stamps: Ints  # [packet]: when it is shown, in ticks
    packet_of: Ints  # [frame]
    keys: Ints  # the packets that decoding can start from
    delay: int  # packets that the decoder may take before it gives the frame of an earlier one
    tick: Fraction  # of a second
    origin: Fraction  # when the first frame is shown, in seconds on the file's own clock
    times: Floats  # [frame]: in seconds from the first
    shape: Shape
    stored: Size  # of a frame as it is decoded
    window: Box  # the part of that which is shown
    header: Header  # of that part once its pixels are square
    tags: Tags  # as they are before any frame is decoded

    @property
    def decoder(self) -> VideoCodecContext:
        return self.open_decoder()


@contextmanager
def open_clip(data: Content) -> Iterator[Clip]:
    if isinstance(data, LargeMember) and data.outline:
        if (facts := load_section(data.outline, "video")) is None:
            raise ValueError("the clip has no video stream")
        with _blaming_the_clip(), RangedPackets(data, route_in(facts), _NO_DECODING) as packets:
            yield _outlined_clip(facts, packets)
        return
    container = read_container(data)
    with _blaming_the_clip(), _open(data, container.demuxer) as file:
        yield _read_clip(data, file, container, *_main_stream(data, file, with_crcs=False))


def describe_clip(data: Content) -> tuple[Shape, Facts | None]:
    """Its shape, and all that the index keeps to read it by range, if it can be."""
    container = read_container(data)
    with _blaming_the_clip(), _open(data, container.demuxer) as file:
        stream, listing = _main_stream(data, file, with_crcs=True)
        told = Tags.of(stream.codec_context)
        clip = _read_clip(data, file, container, stream, listing)
        has_one_start = len(clip.keys) < listing.is_key.sum()
        if has_one_start or listing.side_data.keys() - {_ALPHA} or _hides_order(clip):
            return clip.shape, None
        if not (route := find_route(data, file, stream, listing, KEY_SPACING)):
            return clip.shape, None
        facts = route._replace(keys=clip.keys)._asdict() | {"told": told, "square": clip.header}
        facts |= {"tick": str(clip.tick), "origin": str(clip.origin)}
        facts |= {name: getattr(clip, name) for name in _KEPT}
        return clip.shape, facts if _decodes_alike(data, clip, facts) else None


def _hides_order(clip: Clip) -> bool:
    """Whether its frames' true order shows only as they are decoded, from the very start."""
    if not clip.delay or (clip.packet_of[1:] < clip.packet_of[:-1]).any():
        return False
    first, given = int(clip.keys[0]), []
    clip.decoder.flush_buffers()
    with suppress(av.FFmpegError):
        for number, packet in enumerate(clip.packets.read(first, first + _TRIED_FOR_ORDER)):
            packet.pts, packet.dts = number, None
            given += [frame.pts or 0 for frame in clip.decoder.decode(packet)]
        return given != sorted(given)
    return True


def _decodes_alike(data: Content, clip: Clip, facts: Facts) -> bool:
    """A rare decoder may need more of the file than its header, so its first frames are tried."""
    if clip.decoder.name in MODERN:
        return True

    def first_frames(own: Clip) -> list[tuple[Tags, bytes]]:
        own.decoder.flush_buffers()
        packets = [*own.packets.read(first := int(own.keys[0]), first + _TRIED), None]
        frames = (frame for packet in packets for frame in own.decoder.decode(packet))
        return [(Tags.of(f), f.to_ndarray(format="rgb24", threads=1).tobytes()) for f in frames]

    with suppress(av.FFmpegError), RangedPackets(data, route_in(facts), _NO_DECODING) as packets:
        return first_frames(clip) == first_frames(_outlined_clip(facts, packets))
    return False


def has_video(file: InputContainer) -> bool:
    return any(not stream.disposition & Disposition.attached_pic for stream in file.streams.video)


@contextmanager
def _blaming_the_clip() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:  # as an OSError or a MemoryError, it would blame the machine
        raise ValueError(f"the clip is damaged ({error.strerror})") from None


def _outlined_clip(facts: Facts, packets: RangedPackets) -> Clip:
    @cache
    def open_decoder() -> VideoCodecContext:
        """With what FFmpeg would have learnt from the first frames, had it opened the whole."""
        own = _make_decoder(cast(VideoStream, packets.stream))
        if own is packets.stream.codec_context:
            own.colorspace, own.color_range, own.color_primaries, own.color_trc = facts["told"]
            if not own.width:
                own.height, own.width = facts["stored"]
            own.reorder_depth = facts["delay"]
        return own

    stamps, packet_of, tick = facts["stamps"], facts["packet_of"], Fraction(facts["tick"])
    return Clip(
        open_decoder,
        packets,
        stamps,
        packet_of,
        facts["keys"],
        facts["delay"],
        tick,
        Fraction(facts["origin"]),
        _seconds(stamps[packet_of] - stamps[packet_of[0]], tick),
        tuple(facts["shape"]),
        tuple(facts["stored"]),
        Box(*facts["window"]),
        Header(*facts["square"]),
        Tags(*facts["tags"]),
    )


def _open(data: Content, demuxer: str) -> InputContainer:
    """With its format named, FFmpeg cannot take it for a playlist, and open what that lists."""
    file = open_file(as_file(data), demuxer, _NO_DECODING)
    if not all(stream.codec_context.width for stream in _video_streams(file)):
        file.close()  # as with MPEG-4 part 2, whose size only its decoder tells
        file = open_file(as_file(data), demuxer, _DECODING)
    return file


def _video_streams(file: InputContainer) -> list[VideoStream]:
    streams = [s for s in file.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("the clip has no video stream")
    if not (streams := [stream for stream in streams if stream.codec_context is not None]):
        raise ValueError("the clip is in a video format that PyAV cannot decode")
    return streams


def _read_clip(
    data: Content, file: InputContainer, container: Container, stream: VideoStream, listing: Listing
) -> Clip:
    track, context = _track_of(stream, file, container), stream.codec_context
    stored, tags = (context.height, context.width), _container_tags(data, container.demuxer, stream)
    window = (track.crop or Aperture(*stored)).box_in(stored)
    pixel = 1 if track.has_square_pixels else cast(Fraction, stream.sample_aspect_ratio) or 1
    header = Header(*_square_size(stored, window, pixel), track.orientation, False)
    has_times = container.demuxer != "avi"
    # FFmpeg passes over damage between an AVI's frames. Its index still lists those that are lost.
    if not has_times and listing.total < len(stream.index_entries):
        raise ValueError("the clip is damaged between its frames")

    decoder = _make_decoder(stream)
    timed = count_timed(listing, decoder) if has_times else None
    stamps, packet_of, keys = find_frames(listing, decoder, has_times)
    ticks, tick = stamps[packet_of] - stamps[packet_of[0]], cast(Fraction, stream.time_base)
    seconds = _length(ticks, tick, has_times * int(listing.durations[packet_of[-1]]))
    shape = clip_shape(header.upright, len(ticks), _exact_length(seconds, len(ticks), stream))
    is_first, is_whole = stream.index == _video_streams(file)[0].index, window[2:] == stored
    if not (is_first and is_whole and timed in (None, len(ticks))):
        shape = (*shape, 1)
    # A keyframe does not repeat a palette, or the settings of a clip that is several in a row.
    sides = listing.side_data
    if changes := [*sides.get("palette", ()), *filter(None, sides.get("new_extradata", ()))]:
        keys = keys[keys <= max(min(changes), keys[0])]
    origin = tick * int(stamps[packet_of[0]] if has_times else listing.dts[packet_of[0]])
    if (
        container.demuxer == "mov"
        and listing.is_discard[: packet_of[0]].any()
        and file.streams.audio
    ):
        origin += tick * _wait_for_first_frame(data, stream, listing, int(packet_of[0]))
    order = stamps, packet_of, keys, decoder.reorder_depth
    timing = tick, origin, _seconds(ticks, tick)
    return Clip(
        lambda: decoder, listing.packets, *order, *timing, shape, stored, window, header, tags
    )


def _wait_for_first_frame(data: Content, stream: VideoStream, listing: Listing, first: int) -> int:
    """The ticks from the start of an edit to the packet `first`, if the edit cuts into a frame.

    That is so after `ffmpeg -ss -c copy`. FFmpeg then moves the frames up to the edit's start, and
    leaves the sound where it is. Its plainer reading of edit lists moves nothing.
    """
    with open_file(as_file(data), "mov", {**_NO_DECODING, "advanced_editlist": "0"}) as file:
        packets = demux(file, [file.streams[stream.index]])
        due = next((p.pts for p in packets if p.pos == listing.positions[first]), None)
    wait = 0 if due is None else due - int(listing.pts[first])
    # It is less than the frame that was cut into, unless the list has several edits.
    return wait if 0 < wait < listing.durations[: first + 1].max() else 0


def _seconds(ticks: Ints, tick: Fraction) -> Floats:
    return ticks * float(tick.numerator) / tick.denominator


def _main_stream(
    data: Content, file: InputContainer, with_crcs: bool
) -> tuple[VideoStream, Listing]:
    """The default track, or of several the largest. A cover picture may be a track, and default."""
    streams = _video_streams(file)
    tests = {s.index: test for s in streams if (test := FOR_SHOW.get(s.codec_context.name))}
    listings = list_packets(data, file, streams, MAX_FRAMES, with_crcs, tests)
    if any(listing.is_corrupt.any() for listing in listings.values()):
        raise ValueError("the clip is cut short")

    def merit(stream: VideoStream) -> tuple[bool, bool, int]:
        area = stream.codec_context.height * stream.codec_context.width
        is_default = bool(stream.disposition & Disposition.default)
        return listings[stream.index].total > 1, is_default, area

    stream = max(streams, key=merit)
    if (listed := stream.index_entries) and listed[-1].pos + listed[-1].size > (file.size or 0):
        raise ValueError("the clip is cut short")
    return stream, listings[stream.index]


def _track_of(stream: VideoStream, file: InputContainer, container: Container) -> Track:
    """FFmpeg makes a stream of each track, and of each picture in the file's tags."""
    earlier = [other.disposition for other in file.streams.video if other.index < stream.index]
    number = sum(
        not flags & Disposition.attached_pic or bool(flags & Disposition.timed_thumbnails)
        for flags in earlier
    )
    return container.tracks[number] if number < len(container.tracks) else Track()


def _container_tags(data: Content, demuxer: str, stream: VideoStream) -> Tags:
    """In PyAV 17, reading the headers of H.265 overwrites the container's colour tags."""
    if av.__version__ >= "18" or stream.codec_context.name != "hevc":
        return Tags.of(stream.codec_context)
    with open_file(as_file(data), demuxer, {"codec_whitelist": "none"}) as file:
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
