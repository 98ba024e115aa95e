"""The packets of a large member's track, read by range: the very ones that all of it would give.

The index keeps a `Route` for a track: where the file's header lies, and marks, which are packets
that reading can start from. Each keyframe has one, unless they lie close together.

FFmpeg is never asked to seek, since for that it reads all over some formats, and lands elsewhere in
others. An MP4's header says where each packet lies. Any other file is made of units that stand by
themselves, so its header and some of its units make a short file, which is read from its start.
Either way the packets are checked against a CRC-32 of those that the index saw.
"""

import io
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import dropwhile, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Stream
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import Ints
from shardpipe.codecs.video.containers import cluster_starts, mp4_header
from shardpipe.codecs.video.demux import (
    BRIEF,
    Listing,
    Packet,
    Packets,
    Streamed,
    VirtualFile,
    demux,
    demuxer_of,
    open_file,
)
from shardpipe.codecs.video.mp4_tables import find_packets, without_tables
from shardpipe.codecs.video.outline import Facts
from shardpipe.storage.stretches import Content, LargeMember

KEY_SPACING = 32 << 10  # the fewest bytes between two marks at keyframes
MAX_SPACING = 256 << 10  # after so many any packet gets a mark, so that a read can end there
BATCH_BYTES = 8 << 20  # are read at a time, unless two marks lie further apart

_FIRST_BYTES = 8 << 10  # beyond its header, without which some formats do not open
_LOOK_AHEAD = 1 << 10  # beyond a packet, where a demuxer sees that it has ended
_OGG_PAGE = 1 << 16
_AVI_CHUNK_HEADER = 8


class Route(NamedTuple):
    """How one track is read by range. Its arrays have a last entry for the track's end."""

    demuxer: str
    stream: int
    header: tuple[int, int]  # its start and stop
    brand: str  # an MP4's first box in hex, which would take a request of its own
    numbers: Ints  # [mark]: its packet
    positions: Ints  # [mark]: where that lies, as the demuxer says
    starts: Ints  # [mark]: where the unit begins that holds it
    crcs: Ints  # [mark]: of the packets before it
    keys: Ints | None = None  # the keyframes' packets, which a decoder of video must be told
    # [packet]: in a fragmented MP4, whose header does not list them
    offsets: Ints | None = None
    sizes: Ints | None = None


class RangedPackets(Packets):
    """A track's packets by its route. Leaving the `with` block closes the header.

    `options` are FFmpeg's, to open that with: the same as for the whole file.
    """

    def __init__(self, data: Content, route: Route, options: Mapping[str, str] = BRIEF) -> None:
        self._data, self._route, self._options, self._files = data, route, options, ExitStack()

    def __enter__(self) -> "RangedPackets":
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    @cached_property
    def stream(self) -> Stream:
        """The track as the header describes it, which gives its decoder."""
        is_mp4 = self._route.demuxer == "mov"
        return self._open(without_tables(memoryview(self._header)) if is_mp4 else self._header)

    @cached_property
    def _stream_with_tables(self) -> Stream:
        return self._open(self._header)

    def _open(self, header: bytes) -> Stream:
        route = self._route
        file: Any = io.BytesIO(header)
        if route.demuxer == "mov":
            file = _Mp4Header(bytes.fromhex(route.brand), header, len(self._data))
        opened = self._files.enter_context(open_file(file, route.demuxer, self._options))
        return opened.streams[route.stream]

    def read(self, start: int, stop: int) -> Iterator[Packet]:
        numbers = self._route.numbers
        for first, last in self._batches(start, stop):
            if (packets := self.between(first, last)) is None:
                yield from self._from_start(max(start, int(numbers[first])), stop)
                return
            yield from packets[max(0, start - numbers[first]) : stop - numbers[first]]

    def announce(self, start: int, stop: int) -> None:
        assert isinstance(self._data, LargeMember)
        spans = [self._header_span, *(self._span(*marks) for marks in self._batches(start, stop))]
        self._data.announce(*zip(*spans, strict=True))

    def between(self, first: int, last: int) -> list[Packet] | None:
        """Those from one mark up to another, or None if they are not what the index saw."""
        route, (start, stop) = self._route, self._span(first, last)
        wanted = slice(*route.numbers[[first, last]].tolist())
        data, position = self._data[start:stop], int(route.positions[first])
        packets: list[Packet] = []
        for take in (self._cut, self._cut_as_ffmpeg) if route.demuxer == "mov" else (self._demux,):
            with suppress(av.FFmpegError, IndexError):
                packets = take(data, start, position, wanted)
            if self._are_sound(packets, first, last):
                break
        else:
            return None
        if route.keys is not None:
            keys = set(route.keys[slice(*route.keys.searchsorted([wanted.start, wanted.stop]))])
            for number, packet in enumerate(packets, wanted.start):
                packet.is_keyframe = number in keys
        return packets

    @property
    def _header_span(self) -> tuple[int, int]:
        start, stop = self._route.header
        beyond = {"mov": 0, "ogg": _OGG_PAGE}.get(self._route.demuxer, _FIRST_BYTES)
        return start, min(stop + beyond, len(self._data))

    @cached_property
    def _header(self) -> bytes:
        return self._data[slice(*self._header_span)]

    def _span(self, first: int, last: int) -> tuple[int, int]:
        route = self._route
        beyond = {"mov": 0, "ogg": _OGG_PAGE}.get(route.demuxer, _LOOK_AHEAD)
        return int(route.starts[first]), min(int(route.positions[last]) + beyond, len(self._data))

    def _batches(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The marks around some packets, in pairs."""
        numbers, positions = self._route.numbers, self._route.positions
        first = int(numbers.searchsorted(start, "right")) - 1
        end = min(int(numbers.searchsorted(stop)), len(numbers) - 1) if start < stop else first
        while first < end:
            last = min(end, int(positions.searchsorted(positions[first] + BATCH_BYTES)))
            yield first, last
            first = last

    def _cut(self, data: bytes, start: int, position: int, wanted: slice) -> list[Packet]:
        route, count = self._route, wanted.stop - wanted.start
        if route.offsets is None or route.sizes is None:
            places = find_packets(memoryview(self._header), route.stream, position, count)
        else:
            places = np.column_stack([route.offsets[wanted], route.sizes[wanted]]).tolist()
        return _copy_packets(data, start, places)

    def _cut_as_ffmpeg(self, data: bytes, start: int, position: int, wanted: slice) -> list[Packet]:
        """Slower, for a track whose packets are not simply those of its tables."""
        entries = self._stream_with_tables.index_entries[wanted]
        return _copy_packets(data, start, [(entry.pos, entry.size) for entry in entries])

    def _demux(self, data: bytes, start: int, position: int, wanted: slice) -> list[Packet]:
        route, header = self._route, self._header[: self._route.header[1]]
        # It cannot seek, so FFmpeg does not look for what the header says lies at the end.
        joined = SimpleNamespace(read=io.BytesIO(header + data).read)
        first = position - start + len(header)
        with open_file(joined, route.demuxer) as file:
            packets = demux(file, [file.streams[route.stream]])
            own = dropwhile(lambda packet: packet.pos is None or packet.pos < first, packets)
            return list(islice(own, wanted.stop - wanted.start))

    def _are_sound(self, packets: list[Packet], first: int, last: int) -> bool:
        route, crc = self._route, int(self._route.crcs[first])
        for packet in packets:
            crc = crc32(packet, crc)
        count = route.numbers[last] - route.numbers[first]
        return bool(len(packets) == count and crc == route.crcs[last])

    def _from_start(self, start: int, stop: int) -> Iterator[Packet]:
        """The slow way, for a mark at which the demuxer has not found its footing."""
        route = self._route
        first = int(route.numbers.searchsorted(start, "right")) - 1
        streamed = Streamed(self._data, route.demuxer, route.stream)
        rest = streamed.read(int(route.numbers[first]), int(route.numbers[-1]))
        while (at := int(route.numbers[first])) < min(stop, route.numbers[-1]):
            packets = list(islice(rest, int(route.numbers[first + 1]) - at))
            if not self._are_sound(packets, first, first + 1):
                raise ValueError(
                    "this PyAV cuts it into other packets than the one that indexed it (run "
                    "`shardpipe index` again)"
                )
            yield from packets[max(0, start - at) : stop - at]
            first += 1


class _Mp4Header(VirtualFile):
    """An MP4 whose `moov` box comes last, after a gap in which every read finds the end."""

    def __init__(self, brand: bytes, movie: bytes, size: int) -> None:
        start = size + BATCH_BYTES  # FFmpeg would read its way across a short gap
        super().__init__(start + len(movie))
        self._front = brand + struct.pack(">I4sQ", 1, b"skip", start - len(brand))
        self._movie, self._movie_start = movie, start

    def bytes_at(self, start: int, most: int) -> bytes:
        if start < self._movie_start:
            return self._front[start : start + most]
        return self._movie[start - self._movie_start : start - self._movie_start + most]


def copy_packet(data: Any) -> Packet:
    """One with these bytes and nothing else. It has the padding that decoders read into."""
    packet: Packet = av.Packet(memoryview(data).nbytes)
    packet.update(data)
    return packet


def _copy_packets(data: bytes, start: int, places: Iterable[Sequence[int]]) -> list[Packet]:
    """Those at some positions and with some sizes, from the part of a file that is at `start`."""
    view = memoryview(data)
    return [copy_packet(view[at - start : at - start + size]) for at, size in places]


def find_route(
    data: Content, file: InputContainer, stream: Stream, listing: Listing, spacing: int
) -> Route | None:
    """None if the track cannot be read by range. Keyframes get marks `spacing` bytes apart."""
    demuxer, positions = demuxer_of(file), listing.positions
    known = np.flatnonzero(positions >= 0)
    if not len(known) or known[0] or (np.diff(positions[known]) < 0).any():
        return None  # as under an edit list that goes back and forth
    numbers = _choose_marks(listing, spacing)
    end = positions.max() + listing.sizes[positions.argmax() :].sum()
    at = np.append(positions[numbers], end if demuxer == "mov" else end + _OGG_PAGE)
    numbers = np.append(numbers, listing.total)
    crcs = np.append(0, listing.crcs)[numbers]
    route = Route(demuxer, stream.index, (0, 0), "", numbers, at, at, crcs)
    if demuxer == "mov":
        brand, header, has_fragments = mp4_header(data)
        route = route._replace(header=header, brand=brand.hex())
        if has_fragments:
            route = route._replace(offsets=positions, sizes=listing.sizes)
    elif demuxer == "matroska":
        clusters = np.array(cluster_starts(data))
        starts = clusters[clusters.searchsorted(at, "right") - 1]
        route = route._replace(header=(0, int(clusters[0])), starts=starts)
    else:
        starts = at - _AVI_CHUNK_HEADER * (demuxer == "avi")
        route = route._replace(header=(0, int(starts[0])), starts=starts)
    return route if _leads_there(data, route, stream) else None


def _choose_marks(listing: Listing, spacing: int) -> Ints:
    """Only a packet that is the first at its position can be found again by that."""
    positions = listing.positions
    is_first = np.diff(np.maximum.accumulate(positions), prepend=-1) > 0
    numbers = np.flatnonzero(is_first)
    marks, any_spacing = [], max(spacing, MAX_SPACING)
    next_key = next_any = 0
    columns = numbers.tolist(), positions[numbers].tolist(), listing.is_key[numbers].tolist()
    for number, position, is_key in zip(*columns, strict=True):
        if position >= next_any or (is_key and position >= next_key):
            marks.append(number)
            next_any = position + any_spacing
            next_key = position + spacing if is_key else next_key
    return np.array(marks)


def _leads_there(data: Content, route: Route, stream: Stream) -> bool:
    """Whether the header gives the same decoder, and some marks the same packets."""
    last = len(route.numbers) - 2
    with suppress(av.FFmpegError, IndexError), RangedPackets(data, route) as ranged:
        ours, theirs = ranged.stream.codec_context, stream.codec_context
        if ours and theirs and (ours.name, ours.extradata) == (theirs.name, theirs.extradata):
            return all(ranged.between(mark, mark + 1) for mark in {0, last // 2, last})
    return False


def route_in(facts: Facts) -> Route:
    return Route(**{name: facts[name] for name in Route._fields})
