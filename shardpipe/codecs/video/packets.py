"""Which of a clip's packets give a frame, and when that is shown. Damage is a `ValueError`.

Packets are not always frames. Those of today's codecs say in their first bytes whether they give
one. Where only the decoder can tell, it is asked, for as few packets as will do.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from av.video.codeccontext import VideoCodecContext

from shardpipe.arrays import Flags, Ints
from shardpipe.codecs.video.demux import UNKNOWN, Listing, Packet

MODERN = "h264", "hevc", "vp8", "vp9", "libvpx", "libvpx-vp9", "av1", "libdav1d"
# A packet of these is units, each after its length. This byte of the settings says how wide it is.
_UNIT_LENGTH_AT = {"h264": 4, "hevc": 21}
_IDR = 5  # the unit of H.264 after which no frame needs an earlier one
_MAX_REORDERED = 16  # later frames that may be decoded before a frame
_MAX_STUB_BYTES = 19  # of a packet of MPEG-4 part 2 that may only stand in for a frame


def find_frames(
    listing: Listing, decoder: VideoCodecContext, has_times: bool
) -> tuple[Ints, Ints, Ints]:
    """When each packet is shown, the packet of each frame in the order of showing, and keyframes.

    An edit list hides some packets. So does a cut, after which the first few need frames that are
    gone. Without `has_times`, as in AVI, packets have only the times of their decoding. Frames are
    then listed in the order of their packets, and their true order is found as they are decoded.
    """
    keys = np.flatnonzero(listing.is_key)
    start = int(keys[0]) if len(keys) else listing.total
    for packet in listing.packets.read(0, start) if start else ():
        _unit_kinds(packet, decoder)  # a damaged keyframe is taken for none
    if not len(keys):
        raise ValueError("the clip has no keyframe to start from")
    stamps, is_shown = _stamps(listing.pts if has_times else listing.dts)
    is_shown[:start] = False
    is_shown &= (stamps >= stamps[start]) & ~listing.is_discard & listing.is_for_show

    # DivX and Xvid put two frames in one packet and a stub in the next, or a stub for no change.
    has_stubs = decoder.name == "mpeg4" and bool((listing.sizes <= _MAX_STUB_BYTES).any())
    if has_stubs or _may_start_late(listing, start, decoder, has_times):
        gave_frame = _try_decoding(listing.packets.read(start, listing.total), decoder, has_stubs)
        is_shown[start : start + len(gave_frame)] &= gave_frame
    if not len(shown := np.flatnonzero(is_shown)):
        raise ValueError("the clip shows no frame")
    if has_stubs:
        stamps[shown] = np.sort(stamps[shown])
        keys = keys[:1]  # a decoding from any other would miscount the frames
    if not has_times and decoder.has_b_frames and len(shown) > 2:
        later = stamps[shown[1:]]  # each frame is shown as the next packet is decoded
        stamps[shown] = np.append(later, 2 * later[-1] - later[-2])
    stamps[start] = min(stamps[start], stamps[shown].min())
    return stamps, shown[stamps[shown].argsort(kind="stable")], keys


def count_timed(listing: Listing, decoder: VideoCodecContext) -> int | None:
    """The frames as the first two releases counted them, where that may differ from today's."""
    if FOR_SHOW.get(decoder.name) is _is_shown_in_vp8 or not listing.total:
        return None
    start = int(listing.is_key.argmax())
    times = listing.pts[start:]
    first = 0 if times[0] == UNKNOWN else times[0]
    return int(np.count_nonzero((times >= first) & ~listing.is_discard[start:]))


def _stamps(times: Ints) -> tuple[Ints, Flags]:
    """Those, and which are known. In Matroska, a packet that is due before 0 has no time."""
    is_known = times != UNKNOWN
    if is_known.cumsum()[~is_known].max(initial=0) > _MAX_REORDERED or not is_known.any():
        raise ValueError("the clip has frames with no timestamp")
    return np.where(is_known, times, -1), is_known


def _is_shown_in_vp8(data: memoryview) -> bool:
    return bool(data[0] & 0x10)


def _is_shown_in_vp9(data: memoryview) -> bool:
    """A frame shows itself, or an earlier one. Profile 3 has one more bit before those two."""
    return any(byte & (0b101 if byte & 0x30 == 0x30 else 0b1010) for byte in _first_bytes(data))


# These have frames for reference alone.
FOR_SHOW = {
    "vp8": _is_shown_in_vp8,
    "libvpx": _is_shown_in_vp8,
    "vp9": _is_shown_in_vp9,
    "libvpx-vp9": _is_shown_in_vp9,
}


def _first_bytes(data: memoryview) -> Iterator[int]:
    """That of each frame in a packet of VP9. One with several ends in a list of their lengths."""
    yield data[0]
    count, width = 1 + (data[-1] & 7), 1 + (data[-1] >> 3 & 3)
    index, at = data[-2 - count * width :], 0
    if data[-1] >> 5 == 6 and index[0] == data[-1]:
        for number in range(count - 1):
            at += int.from_bytes(index[1 + number * width :][:width], "little")
            yield from data[at : at + 1]


def _may_start_late(
    listing: Listing, start: int, decoder: VideoCodecContext, has_times: bool
) -> bool:
    """Whether a cut may have left packets that give no frame, though their times say they do.

    Live encoders of H.264 renew the picture strip by strip, and the decoder waits until it is new.
    """
    if listing.is_key[start:].all():
        return False
    if decoder.name == "h264":
        return _IDR not in _unit_kinds(next(listing.packets.read(start, start + 1)), decoder)
    return not has_times or decoder.name not in MODERN


def _unit_kinds(packet: Packet, decoder: VideoCodecContext) -> list[int]:
    """As H.264 numbers them. There are none if the packet is not made of units with lengths."""
    settings, place = decoder.extradata or b"", _UNIT_LENGTH_AT.get(decoder.name)
    if place is None or len(settings) <= place or settings[0] != 1:
        return []
    data, width, at, kinds = memoryview(packet), 1 + (settings[place] & 3), 0, []
    while length := int.from_bytes(data[at : at + width], "big"):
        kinds += [byte & 31 for byte in data[at + width :][:1]]
        at += width + length
    if at != len(data) and not packet.is_keyframe:
        raise ValueError("the clip is damaged at its start")
    return kinds


def _try_decoding(packets: Iterable[Packet], decoder: VideoCodecContext, whole: bool) -> list[bool]:
    """Whether each gives a frame. Unless `whole`, it stops once two have come, as the rest will."""
    given: set[int | None] = set()
    for number, packet in enumerate(packets):
        packet.pts, packet.dts = number, None
        given |= {frame.pts for frame in decoder.decode(packet)}
        if len(given) > 1 and not whole:
            break
    given |= {frame.pts for frame in decoder.decode(None)}
    return [tried in given for tried in range(number + 1)]
