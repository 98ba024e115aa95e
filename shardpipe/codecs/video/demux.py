"""A media file opened with PyAV, and the packets of its tracks, listed and read in order."""

import io
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Stream
from zlib_ng.zlib_ng import crc32

from shardpipe.arrays import Flags, Ints
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.stretches import Content

Packet: TypeAlias = "av.Packet[Any]"

UNKNOWN = -(1 << 63)  # in place of a timestamp
READ_BYTES = 1 << 20  # at a time, from a member that is not in memory

BRIEF = {
    # No playlist is among them, for which FFmpeg would open the files that it lists.
    "format_whitelist": "wav,w64,aiff,flac,mp3,aac,ogg,mov,matroska,avi",
    # FFmpeg would decode seconds of every track as it opens the file.
    "probesize": "32",
    "max_probe_packets": "1",
    "max_pixels": "1",
}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}


def open_file(file: Any, demuxer: str | None, options: Mapping[str, str] = BRIEF) -> InputContainer:
    """By default it decodes nothing, and learns little more than the header says."""
    with av.logging.Capture():  # of its complaints about the options, if its log is on
        return cast(InputContainer, av.open(file, "r", demuxer, dict(options), **_ANY_TAGS))


def as_file(data: Content) -> Any:
    return io.BytesIO(data) if isinstance(data, bytes) else _MemberFile(data)


class VirtualFile(ABC):
    """As much of a file as PyAV asks for."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    @abstractmethod
    def bytes_at(self, start: int, most: int) -> bytes:
        """It may give fewer. None at all is the end of the file."""

    def read(self, most: int) -> bytes:
        data = self.bytes_at(self._position, most)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position


class _MemberFile(VirtualFile):
    def __init__(self, data: Content) -> None:
        super().__init__(len(data))
        self._data, self._start, self._held = data, 0, b""

    def bytes_at(self, start: int, most: int) -> bytes:
        if not 0 <= start - self._start < len(self._held):
            self._start = start - start % READ_BYTES
            self._held = self._data[self._start : self._start + READ_BYTES]
        return self._held[start - self._start : start - self._start + most]


class Packets(ABC):
    """Those of one track, numbered from 0 in the order of decoding."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Iterator[Packet]:
        """A reader sets their times as it needs them."""

    def announce(self, start: int, stop: int) -> None:  # noqa: B027 (only some are read by range)
        """Tell read-ahead that these will be read."""


class _Held(Packets):
    def __init__(self, packets: list[Packet]) -> None:
        self._packets = packets

    def read(self, start: int, stop: int) -> Iterator[Packet]:
        return iter(self._packets[start:stop])


class Streamed(Packets):
    """Those of a member that is too large to hold. Each reading begins at the file's start."""

    def __init__(self, data: Content, demuxer: str, stream: int) -> None:
        self._data, self._demuxer, self._stream = data, demuxer, stream

    def read(self, start: int, stop: int) -> Iterator[Packet]:
        with open_file(as_file(self._data), self._demuxer) as file:
            yield from islice(demux(file, [file.streams[self._stream]]), start, stop)


class Listing(NamedTuple):
    """What the demuxer says of each packet of a track."""

    packets: Packets
    pts: Ints
    dts: Ints
    durations: Ints
    sizes: Ints
    positions: Ints  # in the file, or -1
    crcs: Ints  # of its bytes and those of all before it, if they were asked for
    is_key: Flags
    is_discard: Flags
    is_corrupt: Flags
    is_for_show: Flags  # and not for reference alone
    side_data: dict[str, dict[int, bytes]]  # by kind, and then by packet; only its first bytes

    @property
    def total(self) -> int:
        return len(self.sizes)


def demux(file: InputContainer, streams: Sequence[Stream]) -> Iterator[Packet]:
    return filter(lambda packet: packet.size, file.demux(*streams))


def demuxer_of(file: InputContainer) -> str:
    return file.format.name.partition(",")[0]


def list_packets(
    data: Content,
    file: InputContainer,
    streams: Sequence[Stream],
    most: int,
    with_crcs: bool,
    tests: Mapping[int, Callable[[memoryview], bool]] = {},
) -> dict[int, Listing]:
    """By the number of their stream. The packets themselves are kept only if `data` is bytes.

    For some streams, `tests` tell from a packet's bytes whether it is for show.
    """
    facts = {stream.index: array("q") for stream in streams}
    counts, crcs = dict.fromkeys(facts, 0), dict.fromkeys(facts, 0)
    held: dict[int, list[Packet]] = {number: [] for number in facts}
    sides: dict[int, Any] = {number: defaultdict(dict) for number in facts}
    size, limit = 0, max(MAX_MEMBER_BYTES, len(data))
    for count, packet in enumerate(demux(file, streams), 1):
        own, pts, dts, pos = packet.stream_index, packet.pts, packet.dts, packet.pos
        for side in packet.iter_sidedata():
            sides[own][side.data_type][counts[own]] = bytes(memoryview(side)[:8])
        if with_crcs:
            crcs[own] = crc32(packet, crcs[own])
        if isinstance(data, bytes):
            held[own].append(packet)
        is_shown = tests[own](memoryview(packet)) if own in tests else True
        flags = packet.is_keyframe | packet.is_discard << 1 | packet.is_corrupt << 2 | is_shown << 3
        times = UNKNOWN if pts is None else pts, UNKNOWN if dts is None else dts
        place = packet.size, -1 if pos is None else pos, crcs[own]
        facts[own].extend((*times, packet.duration or 0, *place, flags))
        counts[own] += 1
        size += packet.size  # an edit list can play the same bytes again and again
        if count > most or size > limit:
            raise ValueError(f"the clip is past the limit of {most:,} frames or {limit:,} bytes")

    def listing(number: int) -> Listing:
        *columns, flags = np.frombuffer(facts[number], np.int64).reshape(-1, 7).T
        own = _Held(held[number]) if held[number] else Streamed(data, demuxer_of(file), number)
        marks = (flags & bit > 0 for bit in (1, 2, 4, 8))
        return Listing._make([own, *columns, *marks, dict(sides[number])])

    return {number: listing(number) for number in facts}
