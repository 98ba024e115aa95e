"""Real clips, whose frames show their own numbers."""

import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np

QUIET = {"libx265": {"x265-params": "log-level=none:pools=none:frame-threads=1"}}


def numbered_frame(number, size):
    """Red is the last digit of its number, and green the one before. Blue is a moving pattern."""
    rows, columns = np.indices(size)
    frame = np.empty((*size, 3), np.uint8)
    frame[..., :2] = 20 + 24 * (number % 10), 20 + 24 * (number // 10 % 10)
    frame[..., 2] = 128 + 70 * np.sin((columns + number) / 5) * np.cos((rows - number / 2) / 7)
    return frame


def numbers_in(video):
    """The last two digits of the number of each frame of [3, T, H, W], however it was cropped."""
    _, frames, height, width = video.shape
    middle = np.asarray(video)[:2, :, height // 3 : -(height // 3), width // 3 : -(width // 3)]
    ones, tens = ((middle.reshape(2, frames, -1).mean(axis=2) - 20) / 24).round().astype(int)
    return (10 * tens + ones).tolist()


@cache
def numbered_clip(frames, size=(32, 48), fps=24, **arguments):
    """`size` is (height, width). The other arguments are those of `encoded`."""
    return encoded([numbered_frame(number, size) for number in range(frames)], fps, **arguments)


def encoded(
    frames,
    fps=24,
    format="mp4",
    codec="libx264",
    options="",
    pixels="yuv420p",
    milliseconds=None,
    matrix="itu601",
    full_range=False,
    prepare=lambda stream: None,
):
    """RGB arrays as a clip. `options` are the encoder's, as "g=8 bf=2". Times are optional."""
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        chosen = {"g": "12", "crf": "12"} | dict(pair.split("=", 1) for pair in options.split())
        for name, value in QUIET.get(codec, {}).items():
            chosen[name] = ":".join(filter(None, [value, chosen.get(name)]))
        stream = container.add_stream(codec, Fraction(fps), chosen)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = pixels, 1
        tick = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        encoder.time_base = tick
        prepare(stream)
        colour = {"dst_colorspace": matrix, "dst_color_range": "JPEG" if full_range else "MPEG"}
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgba" if array.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=pixels, threads=1, **colour)
            frame.pts, frame.time_base = milliseconds[number] if milliseconds else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def remuxed(clip, format="mp4", edit=lambda packets: packets, **options):
    """The same packets in a new file, as `ffmpeg -c copy` makes it, after an `edit` of them."""
    file = io.BytesIO()
    with av.open(io.BytesIO(clip)) as source, av.open(file, "w", format, options) as container:
        stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            container.mux(packet)
    return file.getvalue()


def blocks_of(clip):
    """Each packet as (milliseconds, whether it is a keyframe, bytes)."""
    with av.open(io.BytesIO(clip)) as source:
        packets = [packet for packet in source.demux(video=0) if packet.size]
        return [(round(1000 * p.pts * p.time_base), p.is_keyframe, bytes(p)) for p in packets]


def as_matroska(clip, edit=lambda blocks: blocks, video=()):
    """A clip of 24 fps as other writers leave it, which FFmpeg's would mend or cannot write.

    `video` has more elements for its track, by their IDs: numbers, or dicts of elements.
    """
    with av.open(io.BytesIO(clip)) as source:
        codec = source.streams.video[0].codec_context
        name = {"h264": "MPEG4/ISO/AVC", "hevc": "MPEGH/ISO/HEVC"}.get(codec.name, codec.name)
        track = {0xD7: 1, 0x83: 1, 0x86: f"V_{name.upper()}".encode(), 0x23E383: 10**9 // 24}
        track[0x63A2] = codec.extradata or b""
        track[0xE0] = {0xB0: codec.width, 0xBA: codec.height, **dict(video)}
    cluster = _element(0xE7, 0)
    for time, is_key, data in edit(blocks_of(clip)):
        cluster += _element(0xA3, b"\x81" + struct.pack(">hB", time, is_key << 7) + data)
    segment = {0x1549A966: {0x2AD7B1: 10**6}, 0x1654AE6B: {0xAE: track}, 0x1F43B675: cluster}
    return _element(0x1A45DFA3, {0x4282: b"matroska"}) + _element(0x18538067, segment)


def _element(name, value):
    if isinstance(value, dict):
        value = b"".join(_element(*item) for item in value.items())
    elif isinstance(value, int):
        value = struct.pack(">I", value)
    return struct.pack(">I", name).lstrip(b"\0") + struct.pack(">I", 1 << 28 | len(value)) + value


def plainly_decoded(clip):
    """PyAV's frames, from the start."""
    with av.open(io.BytesIO(clip)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return list(container.decode(video=0))


def scrambled(clip):
    """An MP4 whose structure is sound, so that it can be indexed, but whose frames are not."""
    data, at = bytearray(clip), clip.index(b"mdat") + 4
    while at < clip.rindex(b"moov") - 4:  # each unit of H.264 is its length, its kind and the rest
        length = int.from_bytes(data[at : at + 4], "big")
        data[at + 5 : at + 4 + length] = b"\1" * (length - 1)
        at += 4 + length
    return bytes(data)
