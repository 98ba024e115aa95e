"""A recording's or a clip's sound as packets, and the outline of a large member with either.

The packets are the same whether the member is read whole or by range. Damage is a `ValueError`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import cast

import av
from av.audio.codeccontext import AudioCodecContext
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition, Stream

from shardpipe.arrays import Flags, Ints
from shardpipe.codecs.base import Shape
from shardpipe.codecs.video.clip import describe_clip, has_video, open_clip
from shardpipe.codecs.video.demux import (
    UNKNOWN,
    Listing,
    Packet,
    Packets,
    as_file,
    demuxer_of,
    list_packets,
    open_file,
)
from shardpipe.codecs.video.outline import Facts, dump_outline, load_section
from shardpipe.codecs.video.ranged import RangedPackets, copy_packet, find_route, route_in
from shardpipe.storage.stretches import STRETCH_BYTES, Content, LargeMember

MAX_PACKETS = 5_000_000  # a day of AAC or of Opus

_SKIPS = "skip_samples"  # side data: the samples to drop at a packet's start, and at its end
_TAGS = "strings_metadata", "metadata_update"  # side data that changes no sample


@dataclass(frozen=True)
class SoundTrack:
    """The sound of an open member. Its packets are numbered from 0."""

    demuxer: str
    codec_name: str
    rate: int
    channels: int
    tick: Fraction  # of a second
    stamps: Ints  # [packet]: in ticks
    durations: Ints  # [packet]: in ticks
    hidden: Flags  # [packet]: by an edit list
    skipped: int  # samples of the encoder's delay
    discarded: int  # samples of its padding at the end
    stated_seconds: float | None  # its length as the header has it

    _packets: Packets
    _stream: Callable[[], Stream]
    _origin: Callable[[], Fraction | None]

    @property
    def origin(self) -> Fraction | None:
        """When a clip's first frame is shown, in seconds on this track's clock."""
        return self._origin()

    def decoder(self) -> AudioCodecContext:
        decoder = cast(AudioCodecContext, self._stream().codec_context)
        if decoder.is_open:
            decoder.flush_buffers()
        return decoder

    def packets(self, start: int, stop: int) -> Iterator[Packet]:
        """With their times, and nothing that would make a decoder drop samples."""
        for number, packet in enumerate(self._packets.read(start, stop), start):
            if packet.is_discard or any(own.data_type == _SKIPS for own in packet.iter_sidedata()):
                packet = copy_packet(packet)
            packet.pts = packet.dts = self.stamps.item(number)
            packet.duration, packet.time_base = self.durations.item(number), self.tick
            yield packet

    def announce(self, start: int, stop: int) -> None:
        self._packets.announce(start, stop)


@contextmanager
def open_sound(data: Content) -> Iterator[SoundTrack | None]:
    """The default sound track, or else the first. It is None in a clip that has none."""
    if not (isinstance(data, LargeMember) and data.outline):
        with _open(data) as file:
            if (stream := _main_stream(file)) is None:
                yield None
                return
            listing = _list(data, file, stream, with_crcs=False)
            origin = cache(partial(_origin_of, data) if has_video(file) else lambda: None)
            yield _track(_describe(file, stream, listing), listing.packets, lambda: stream, origin)
    elif (facts := load_section(data.outline, "sound")) is None:
        yield None
    elif "fault" in facts:
        raise ValueError(facts["fault"])
    else:
        start = facts["origin"] and Fraction(facts["origin"])
        with _blaming_the_sound(), RangedPackets(data, route_in(facts)) as ranged:
            yield _track(facts, ranged, lambda: ranged.stream, lambda: start)


def outline_clip(data: Content) -> tuple[Shape, bytes]:
    """A clip's shape and outline. Damage to its sound is a fault only where that is read."""
    shape, video = describe_clip(data)
    if video is None:
        return shape, b""
    try:
        sound = _describe_sound(data, video["origin"])
    except ValueError as error:
        sound = {"fault": str(error)}
    if sound is None:
        return shape, b""
    return shape, dump_outline({"video": video, "sound": sound} if sound else {"video": video})


def outline_media(data: Content) -> bytes:
    """That of a recording, which may turn out to be a clip."""
    with _open(data) as file:
        is_clip = has_video(file)
    if is_clip:
        return outline_clip(data)[1]
    return dump_outline({"sound": sound}) if (sound := _describe_sound(data, None)) else b""


def _describe_sound(data: Content, origin: str | None) -> Facts | None:
    """It is empty if there is no sound, and None if that cannot be read by range."""
    with _open(data) as file:
        if (stream := _main_stream(file)) is None:
            return {}
        listing = _list(data, file, stream, with_crcs=True)
        facts = _describe(file, stream, listing)
        if not listing.total or listing.side_data.keys() - {_SKIPS, *_TAGS}:
            return None
        seconds = float(int(listing.pts[-1] - listing.pts[0]) * Fraction(facts["tick"]))
        spacing = max(STRETCH_BYTES, int(len(data) / max(seconds, 1)))  # a second of the file
        route = find_route(data, file, stream, listing, spacing)
        return route and facts | route._asdict() | {"origin": origin}


@contextmanager
def _open(data: Content) -> Iterator[InputContainer]:
    try:
        file = open_file(as_file(data), None)
    except av.FFmpegError:
        found = f"it starts with {data[:12]!r}" if len(data) else "it is empty"
        raise ValueError(f"not a whole WAV, FLAC, MP3, M4A or Ogg file, or clip: {found}") from None
    with _blaming_the_sound(), file:
        yield file


@contextmanager
def _blaming_the_sound() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:  # as an OSError or a MemoryError, it would blame the machine
        raise ValueError(f"the sound is damaged ({error.strerror})") from None


def _main_stream(file: InputContainer) -> AudioStream | None:
    streams = file.streams.audio
    stream = max(streams, key=lambda own: own.disposition & Disposition.default, default=None)
    if stream is not None and stream.codec_context is None:
        raise ValueError("the sound is in a format that PyAV cannot decode")
    return stream


def _list(data: Content, file: InputContainer, stream: AudioStream, with_crcs: bool) -> Listing:
    listing = list_packets(data, file, [stream], MAX_PACKETS, with_crcs)[stream.index]
    if (listing.pts == UNKNOWN).any():
        raise ValueError("the sound has packets with no timestamp")
    if demuxer_of(file) == "mov" and listing.is_corrupt.any():  # in a WAV, any last packet may be
        raise ValueError("the sound is cut short")
    return listing


def _describe(file: InputContainer, stream: AudioStream, listing: Listing) -> Facts:
    decoder, tick = stream.codec_context, stream.time_base or Fraction(0)
    skips = listing.side_data.get(_SKIPS, {})
    return {
        "demuxer": demuxer_of(file),
        "codec": decoder.name,
        "rate": decoder.sample_rate,
        "channels": decoder.channels,
        "tick": str(tick),
        "stamps": listing.pts,
        "durations": listing.durations,
        "hidden": listing.is_discard,
        "skipped": int.from_bytes(skips.get(0, b"")[:4], "little"),
        "discarded": sum(int.from_bytes(own[4:8], "little") for own in skips.values()),
        "stated_seconds": None if stream.duration is None else float(stream.duration * tick),
    }


def _track(
    facts: Facts,
    packets: Packets,
    stream: Callable[[], Stream],
    origin: Callable[[], Fraction | None],
) -> SoundTrack:
    return SoundTrack(
        facts["demuxer"],
        facts["codec"],
        facts["rate"],
        facts["channels"],
        Fraction(facts["tick"]),
        facts["stamps"],
        facts["durations"],
        facts["hidden"].astype(bool),
        facts["skipped"],
        facts["discarded"],
        facts["stated_seconds"],
        packets,
        stream,
        origin,
    )


def _origin_of(data: Content) -> Fraction:
    with open_clip(data) as clip:
        return clip.origin
