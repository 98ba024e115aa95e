"""The contenders for clips. The peers are told the times of the frames that shardpipe chooses."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import webdataset as wds
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

import shardpipe as sp
from tools.benchmark.comparison.fitting import cover
from tools.benchmark.contenders import Batches
from tools.benchmark.internals import usable_cores

FRAMES, FPS, SIZE, BATCH_SIZE = 33, 16, (256, 448), 2
MARGIN = 1e-4  # seconds after a frame's own time, at which it is surely on show

Decoder = Callable[[bytes, list[float]], torch.Tensor]  # gives uint8[3, time, height, width]


class ClipJob(NamedTuple):
    """What every contender is to do."""

    shards: list[str]
    manifest: Path
    clips: list[bytes]
    times: list[list[float]]  # of the frames that are wanted of each


def stream_of(manifest: Path) -> sp.ValStream:
    buckets = sp.Buckets([f"{SIZE[1]}x{SIZE[0]}"], frames=[FRAMES])
    fields: dict[str, Any] = {"video": sp.Video("mp4", fps=FPS), "txt": "txt"}
    return sp.ValStream(manifest, batch_size=BATCH_SIZE, buckets=buckets, fields=fields)


def with_shardpipe(job: ClipJob) -> Batches:
    with sp.Loader(stream_of(job.manifest)) as loader:
        while True:
            yield from loader


def with_webdataset(decode: Decoder, job: ClipJob) -> Batches:
    def decoded(sample: dict[str, Any]) -> dict[str, Any]:
        return {"video": decode(sample["mp4"], job.times[int(sample["txt"])]), "txt": sample["txt"]}

    dataset = wds.WebDataset(job.shards, resampled=True, shardshuffle=False).map(decoded)
    yield from DataLoader(
        dataset, BATCH_SIZE, num_workers=usable_cores(), multiprocessing_context="fork"
    )


def decode_all(clip: bytes, times: list[float]) -> torch.Tensor:
    """The plain way, as in torchvision's `read_video`: every frame as RGB, and then a choice."""
    with av.open(io.BytesIO(clip), "r") as container:
        container.streams.video[0].thread_count = 1
        pairs = [(frame.time, _rgb(frame)) for frame in container.decode(video=0)]
    shown = np.array([time for time, _ in pairs])
    numbers = (shown - shown[0]).searchsorted(np.add(times, MARGIN)) - 1
    return _fitted(torch.from_numpy(np.stack([pairs[number][1] for number in numbers])))


def decode_after_seek(clip: bytes, times: list[float]) -> torch.Tensor:
    """The careful way: from the keyframe to the last wanted frame, with only those made RGB."""
    frames: list[Any] = []
    with av.open(io.BytesIO(clip), "r") as container:
        stream = container.streams.video[0]
        stream.thread_count, tick, first = 1, stream.time_base or 1, stream.start_time or 0
        wanted = [first + round(time / tick) for time in times]
        container.seek(wanted[0], stream=stream)
        for frame in container.decode(stream):
            if repeats := wanted.count(frame.pts or 0):
                frames += [_rgb(frame)] * repeats
            if len(frames) == len(wanted):
                break
    return _fitted(torch.from_numpy(np.stack(frames)))


def decode_with_torchcodec(clip: bytes, times: list[float], resizes: bool = False) -> torch.Tensor:
    """With `resizes`, FFmpeg scales the frames. torchcodec offers only bilinear for that."""
    from torchcodec.decoders import VideoDecoder  # type: ignore[import-not-found,unused-ignore]
    from torchcodec.transforms import Resize  # type: ignore[import-not-found,unused-ignore]

    open_with = partial(VideoDecoder, clip, dimension_order="NHWC", num_ffmpeg_threads=1)
    about = (decoder := open_with()).metadata
    if resizes:
        decoder = open_with(transforms=[Resize(cover((about.height, about.width), SIZE)[0])])
    moments = [about.begin_stream_seconds + time + MARGIN for time in times]
    return _fitted(decoder.get_frames_played_at(moments).data)


def limit(job: ClipJob) -> Batches:
    """The needed frames of clips in memory, decoded and dropped: no RGB, no resize, no batch."""
    tasks = cycle(zip(job.clips, job.times, strict=True))

    def batch(pairs: list[tuple[bytes, list[float]]]) -> dict[str, Any]:
        for clip, times in pairs:
            if len(set(_needed_frames(clip, times))) < len(set(times)):
                raise ValueError("the limit has missed a frame")
        return {}

    with ThreadPoolExecutor(usable_cores()) as pool:
        under_way = []
        while True:
            under_way.append(pool.submit(batch, [next(tasks) for _ in range(BATCH_SIZE)]))
            if len(under_way) > usable_cores():
                yield under_way.pop(0).result()


def _needed_frames(clip: bytes, times: list[float]) -> Iterator[int | None]:
    with av.open(io.BytesIO(clip), "r", options={"skip_frame": "all"}) as container:
        stream = container.streams.video[0]
        decoder, packets = stream.codec_context, [p for p in container.demux(stream) if p.size]
        first, tick = stream.start_time or 0, stream.time_base or 1
        wanted = {first + round(time / tick) for time in times}
        last = max(n for n, packet in enumerate(packets) if packet.pts in wanted)
        start = max(
            n for n, p in enumerate(packets) if p.is_keyframe and (p.pts or 0) <= min(wanted)
        )
        decoder.thread_count, decoder.options = 1, {}
        for packet in [*packets[start : last + 1], None]:
            is_spare = packet and packet.pts not in wanted and decoder.name == "h264"
            decoder.skip_frame = "NONREF" if is_spare else "DEFAULT"
            yield from (frame.pts for frame in decoder.decode(packet) if frame.pts in wanted)


def _rgb(frame: av.VideoFrame) -> Any:
    return frame.to_ndarray(format="rgb24", threads=1)


def _fitted(frames: torch.Tensor) -> torch.Tensor:
    """From [time, height, width, 3], by antialiased bicubic and a centre crop."""
    scaled, top, left = cover((frames.shape[1], frames.shape[2]), SIZE)
    frames = frames.permute(0, 3, 1, 2)
    if frames.shape[2:] != scaled:
        frames = interpolate(frames, scaled, mode="bicubic", antialias=True)
    return frames[..., top : top + SIZE[0], left : left + SIZE[1]].transpose(0, 1)


VIDEO_CONTENDERS: dict[str, Callable[[ClipJob], Batches]] = {
    "shardpipe": with_shardpipe,
    "webdataset-pyav": partial(with_webdataset, decode_all),
    "webdataset-pyav-seek": partial(with_webdataset, decode_after_seek),
    "webdataset-torchcodec": partial(with_webdataset, decode_with_torchcodec),
    "webdataset-torchcodec-bilinear": partial(
        with_webdataset, partial(decode_with_torchcodec, resizes=True)
    ),
    "limit": limit,
}
