"""Clips, and the tars that hold them."""

import io
import os
from itertools import cycle, islice
from pathlib import Path

import av

from tools.benchmark.data import PHOTOS, write_tar
from tools.benchmark.launch import Failure

VIDEOS = PHOTOS.parent / "videos"


def find_clips(folder: Path, least_seconds: float) -> list[Path]:
    def is_long_enough(path: Path) -> bool:
        with av.open(path) as container:
            return (container.duration or 0) >= least_seconds * av.time_base

    paths = sorted(path for path in folder.glob("*") if path.suffix in (".mp4", ".mkv", ".webm"))
    if not (found := list(filter(is_long_enough, paths))):
        raise Failure(f"{folder} is missing, or holds no clip to use. Name another with --videos.")
    return found


def reencoded(path: Path, size: tuple[int, int], frames: int, codec: str = "libx264") -> bytes:
    """A clip's first frames at 24 fps and a (height, width), with the encoder's defaults."""
    with av.open(path) as source, av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream(codec, 24)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = height, width = size
        stream.codec_context.colorspace = 1  # BT.709, so that no contender has to guess
        stream.codec_context.thread_type = "FRAME"  # as ffmpeg has it; PyAV's would cut slices
        for number, frame in enumerate(islice(source.decode(video=0), frames)):
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
            new = av.VideoFrame.from_ndarray(pixels, "rgb24")
            new = new.reformat(format="yuv420p", dst_colorspace="itu709", threads=1)
            new.pts = number
            container.mux(stream.encode(new))
        container.mux(stream.encode())
    return file.getvalue()


def write_clip_shards(folder: Path, clips: list[bytes], copies: int, shards: int) -> list[str]:
    """Links to one tar, which has the clips in turn. A caption is its clip's place in the list."""
    turns = islice(cycle(enumerate(clips)), copies * len(clips))
    samples = ((str(key), {"mp4": clip, "txt": b"%d" % n}) for key, (n, clip) in enumerate(turns))
    paths = [folder / f"{number:03}.tar" for number in range(shards)]
    write_tar(paths[0], samples)
    for path in paths[1:]:
        os.link(paths[0], path)
    return list(map(str, paths))
