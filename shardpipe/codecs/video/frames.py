"""The wanted frames of a clip, exactly as a decoding from its start would give them.

FFmpeg's own seeking misses frames with open GOPs and fragments. So the decoder is fed packets by
hand, from the keyframe before a wanted frame, and passes over those that no wanted frame needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from shardpipe.codecs.video.clip import Clip
from shardpipe.codecs.video.demux import Packet

Numbered = tuple[int, av.VideoFrame]


class _ShortcutFailed(Exception):
    """A shortcut did not give the frames that the packets promise."""


def decode_frames(clip: Clip, wanted: Sequence[int]) -> Iterator[Numbered]:
    """Each wanted frame with its number. If one comes twice, the later is the right one."""
    with suppress(_ShortcutFailed, av.FFmpegError):
        for packets, frames in _runs(clip, wanted):
            yield from _decode_run(clip, packets, frames)
        return
    numbers = set(wanted)
    yield from (pair for pair in _decode_from_start(clip) if pair[0] in numbers)


def decode_all(clip: Clip) -> Iterator[Numbered]:
    return _decode_from_start(clip)


def announce_frames(clip: Clip, wanted: Sequence[int]) -> None:
    """Tell read-ahead of the packets that `decode_frames` will take."""
    for run, _ in _runs(clip, wanted):
        clip.packets.announce(run.start, _likely_stop(clip, run))


def _runs(clip: Clip, wanted: Sequence[int]) -> list[tuple[range, list[int]]]:
    """Stretches of packets that can be decoded by themselves, and the wanted frames in each."""
    runs: list[tuple[range, list[int]]] = []
    keys, key_stamps = clip.keys, clip.stamps[clip.keys]
    for frame in sorted(set(wanted)):
        packet = int(clip.packet_of[frame])
        # In an open GOP, frames that are shown before their keyframe need the GOP before it.
        start = int(keys[(keys <= packet) & (key_stamps <= clip.stamps[packet])][-1])
        if runs and start <= runs[-1][0].stop:
            run, frames = runs.pop()
            frames.append(frame)
            runs.append((range(min(run.start, start), max(run.stop, packet + 1)), frames))
        else:
            runs.append((range(start, packet + 1), [frame]))
    return runs


def _likely_stop(clip: Clip, run: range) -> int:
    """The end of the packets that a run takes. To show that frames are in order may take more."""
    return max(run.stop, run.start + 2) + clip.delay if _is_in_order(clip) else run.stop


def _is_in_order(clip: Clip) -> bool:
    return bool((clip.packet_of[1:] > clip.packet_of[:-1]).all())


def _numbered(clip: Clip, start: int, stop: int) -> Iterator[Packet]:
    """A frame gets its packet's timestamp, so make that its number: timestamps can repeat."""
    numbers = np.full(len(clip.stamps), -1)
    numbers[clip.packet_of] = np.arange(len(clip.packet_of))
    for number, packet in enumerate(clip.packets.read(start, stop), start):
        packet.pts, packet.dts = numbers.item(number), None
        yield packet


def _decode_run(clip: Clip, run: range, wanted: list[int]) -> Iterator[Numbered]:
    decoder = clip.decoder
    # AVI, and a file made from a raw stream, have timestamps in the order of decoding, whatever the
    # true order is. That shows only if no frame is passed over, and none is forced out early.
    in_order = _is_in_order(clip)
    skips, missing = _can_skip(decoder) and not in_order, set(wanted)

    def packets() -> Iterator[Packet]:
        stop = _likely_stop(clip, run)
        rest = _numbered(clip, stop, len(clip.stamps)) if in_order else ()
        for packet in chain(_numbered(clip, run.start, stop), rest):
            decoder.skip_frame = "NONREF" if skips and packet.pts not in missing else "DEFAULT"
            yield packet

    last = None
    for frame in _decode_packets(decoder, packets()):
        if frame.is_corrupt or (in_order and last is not None and frame.pts != last + 1):
            raise _ShortcutFailed
        if frame.pts in missing:
            missing.remove(frame.pts)
            yield frame.pts, frame
        # It takes two frames to show that they come in order.
        if not missing and not (in_order and last is None and frame.pts != len(clip.times) - 1):
            return
        last = frame.pts
    raise _ShortcutFailed


def _can_skip(decoder: VideoCodecContext) -> bool:
    """Whether no frame needs one that is marked "not for reference"."""
    if decoder.name == "hevc":  # a higher temporal layer may, so there must be only one
        settings = decoder.extradata or b""
        return len(settings) > 21 and settings[21] >> 3 & 7 == 1
    return decoder.name == "h264"


def _decode_from_start(clip: Clip) -> Iterator[Numbered]:
    """Every frame, numbered as it comes, so that nothing depends on the timestamps."""
    decoder, packets = clip.decoder, _numbered(clip, int(clip.keys[0]), len(clip.stamps))
    decoder.skip_frame, count = "DEFAULT", 0
    for count, frame in enumerate(_decode_packets(decoder, packets), 1):
        if frame.is_corrupt:
            raise ValueError(f"the clip is damaged at frame {count - 1:,}")
        yield count - 1, frame
    if count != len(clip.times):
        raise ValueError(
            f"the clip is damaged: it has {len(clip.times):,} frames, and gives {count:,}"
        )


def _decode_packets(
    decoder: VideoCodecContext, packets: Iterable[Packet]
) -> Iterator[av.VideoFrame]:
    """The frames that are shown, down to those that the decoder holds back at the end."""
    decoder.flush_buffers()
    for packet in chain(packets, [None]):
        yield from (frame for frame in decoder.decode(packet) if frame.pts != -1)
