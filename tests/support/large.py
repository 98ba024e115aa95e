"""Members that are read by range."""

import io
from functools import cache

import av
import numpy as np

from shardpipe.storage.shard import Extent, Shard
from shardpipe.storage.stretches import LargeMember, measure_stretches
from support.clips import numbered_frame
from support.sounds import recording

FPS, FRAMES, SIZE = 10, 160, (128, 160)


def as_large(data, outline, reads, stretch_bytes=256):
    """However small it is. `reads` gets the span of each read."""

    def read(part):
        reads.append((part.offset, part.end))
        assert part.matches(data[part.offset : part.end])
        return data[part.offset : part.end]

    stretches, _ = measure_stretches([data], len(data), stretch_bytes)
    whole = Extent(Shard("", 0), 0, len(data), int(stretches.crcs[-1]))
    return LargeMember(whole, stretches._replace(outline=outline), read)


@cache
def long_film(format="mp4"):
    """Over 4 MiB, with sound and a keyframe each second. Its frames show their numbers."""
    file, rng = io.BytesIO(), np.random.default_rng(0)
    options = {"g": str(FPS), "qp": "0", "preset": "ultrafast", "threads": "1"}
    song = io.BytesIO(recording("m4a", FRAMES / FPS, 8000))
    with av.open(song) as source, av.open(file, "w", format) as container:
        video = container.add_stream("libx264", FPS, options)
        video.height, video.width = SIZE
        sound = container.add_stream_from_template(source.streams.audio[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.stream = sound
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, SIZE), "rgb24")
            planes = frame.reformat(format="yuv420p", threads=1).to_ndarray()
            planes[: SIZE[0]] ^= rng.integers(0, 2, SIZE, np.uint8) * 7
            planes[:32] = rng.integers(0, 256, (32, SIZE[1]), np.uint8)
            planes[SIZE[0] - 32 : SIZE[0]] = rng.integers(0, 256, (32, SIZE[1]), np.uint8)
            packets += video.encode(av.VideoFrame.from_ndarray(planes, "yuv420p"))
        packets += video.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
