"""33 frames from windows of long files: against clips cut beforehand, and over HTTP.

The files are 720p H.264 at 1.8 Mbit/s, with a keyframe every 2 s. A window has 4 s, so that a clip
can be cut at keyframes with no new encoding: it is then the very same packets, and shardpipe must
give the same frames from both, bit for bit. Every contender's first frames are also compared with
those of a plain decoding.

Memory is the peak over all processes, less what the trainer had before its loader. Requests and
bytes over HTTP are counted in a pass over one window of each file, so that no two rows share any.
"""

import hashlib
import io
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import psutil
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import shardpipe as sp
from tools.benchmark.clips import VIDEOS, find_clips
from tools.benchmark.contenders import Batches, installed
from tools.benchmark.contenders.video import (
    BATCH_SIZE,
    FPS,
    FRAMES,
    SIZE,
    decode_all,
    decode_with_torchcodec,
)
from tools.benchmark.data import write_tar
from tools.benchmark.internals import index_copies, memory, spooled_bytes, usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.store import LOCAL, Store, serving_shard
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

RATE, CPU, BYTES, REQUESTS = "Rows/s", "CPU ms/row", "MB/row", "Requests/row"
HTTP, LINK = "HTTP, 50 ms, 200 MB/s", 200e6
STORED_FPS, KEY_SECONDS, WINDOW_SECONDS, BIT_RATE = 24, 2, 4, 2_050_000
FILES, FILE_SECONDS, MIN_PSNR = 16, 300, 30


class Data(NamedTuple):
    """Shards with one long file each, or with short ones. Every window is `clip`."""

    urls: list[str]
    shard_bytes: int
    manifest: Path
    seconds: int  # of a file
    clip: bytes


def run(
    scratch: Path,
    videos: Path = VIDEOS,
    longest_minutes: int = 30,
    rounds: int = 1,
    seconds: float = 4,
) -> Table:
    def write(name: str, length: int, store: Store | None = None) -> Data:
        names, shard = [f"{length}-{n:03}.tar" for n in range(FILES)], scratch / f"{length}.tar"
        if not shard.exists():
            # As many clips as windows, or their passes would be so short that starting them counts.
            count = FILE_SECONDS // WINDOW_SECONDS if length == WINDOW_SECONDS else 1
            sample = {"mp4": _repeated(clip, length), "txt": b"caption"}
            write_tar(shard, ((f"film{number}", sample) for number in range(count)))
            for own in names:
                os.link(shard, scratch / own)
        urls = [f"{store.url if store else scratch}/{own}" for own in names]
        index_copies(manifest := scratch / f"{name}.json", shard, urls)
        return Data(urls, shard.stat().st_size, manifest, length, clip)

    def measure(row: Row) -> Figures:
        data = datasets[row["files"], row["shards"]]
        figures, frames = in_child(_measured, row["contender"], data, seconds)
        if row["shards"] == LOCAL and digests.setdefault("frames", frames) != frames:
            raise Failure("its frames are not those of the clips that were cut beforehand")
        if row["shards"] == HTTP and row["contender"] == "shardpipe":
            figures |= _count_requests(store, data)
        return figures

    clip, digests = _encoded(find_clips(videos, WINDOW_SECONDS)[0]), dict[str, str]()
    lengths = {"4 s, cut beforehand": WINDOW_SECONDS, "5 min": FILE_SECONDS}
    lengths[f"{longest_minutes} min"] = 60 * longest_minutes
    datasets = {(name, LOCAL): write(str(own), own) for name, own in lengths.items()}
    rows = [Row(contender="shardpipe", files=name, shards=LOCAL) for name in lengths]
    rows += [Row(contender=name, files="5 min", shards=HTTP) for name in CONTENDERS]
    for row in rows:
        if "torchcodec" in row.name and not installed("torchcodec"):
            row.skipped = "torchcodec is not installed"
    with serving_shard(scratch / f"{FILE_SECONDS}.tar", rate=LINK) as store:
        datasets["5 min", HTTP] = write("remote", FILE_SECONDS, store)
        take_rounds(rows, measure, rounds)

    def against(place: str, bases: list[Row], name: str) -> Any:
        def column(row: Row) -> str:
            lists = [ratios(row, base, name) for base in bases if base.in_play]
            return spread(list(map(min, zip(*lists, strict=False))), ".2f")

        return lambda row: column(row) if row["shards"] == place else ""

    columns = plain(rows) | {
        "CPU x cut": against(LOCAL, rows[:1], CPU),
        "Bytes x cut": against(LOCAL, rows[:1], BYTES),
        "Rate x best webdataset": against(HTTP, rows[-2:], RATE),
    }
    size = datasets["5 min", LOCAL].shard_bytes / 1e6
    return Table(f"A file of 5 min has {size:.0f} MB. Batches have {BATCH_SIZE}.", rows, columns)


def _stream(data: Data, is_training: bool, where: str | None = None) -> Any:
    source = sp.Dataset(data.manifest)
    if data.seconds > WINDOW_SECONDS:
        source = source.windows(length=WINDOW_SECONDS)
    return (sp.TrainStream if is_training else sp.ValStream)(
        source.where(where) if where else source,
        batch_size=BATCH_SIZE,
        buckets=sp.Buckets([f"{SIZE[1]}x{SIZE[0]}"], frames=[FRAMES]),
        fields={"video": sp.Video("mp4", fps=FPS), "txt": "txt"},
    )


def _with_shardpipe(data: Data) -> Batches:
    """From a disk it validates, so that files and clips give the same frames."""
    with sp.Loader(_stream(data, is_training="://" in data.urls[0])) as loader:
        while True:
            for batch in loader:
                stats = loader.stats()
                yield batch | {BYTES: stats["bytes_read"] / stats["samples"], "loader": loader}


def _with_webdataset(data: Data, resizes: bool = False) -> Batches:
    """One window a visit, as Cosmos takes them. The benchmark's server knows only ranges."""

    def decoded(sample: dict[str, Any]) -> dict[str, Any]:
        start = WINDOW_SECONDS * random.randrange(data.seconds // WINDOW_SECONDS)
        times = [start + step * STORED_FPS // FPS / STORED_FPS for step in range(FRAMES)]
        video = decode_with_torchcodec(sample["mp4"], times, resizes)
        return {"video": video, "video_times": torch.tensor(times, dtype=torch.float64)}

    urls = [f"pipe:curl -s --noproxy '*' -r 0-{data.shard_bytes - 1} {url}" for url in data.urls]
    dataset = wds.WebDataset(urls, resampled=True, shardshuffle=False).map(decoded)
    loader = DataLoader(
        dataset, BATCH_SIZE, num_workers=usable_cores(), multiprocessing_context="fork"
    )
    yield from (batch | {BYTES: data.shard_bytes} for batch in loader)


CONTENDERS: dict[str, Callable[[Data], Batches]] = {
    "shardpipe": _with_shardpipe,
    "webdataset-torchcodec": _with_webdataset,
    "webdataset-torchcodec-bilinear": lambda data: _with_webdataset(data, resizes=True),
}


def _measured(name: str, data: Data, seconds: float) -> tuple[Figures, str]:
    """Its figures, and a digest of its first frames."""
    root, cores = psutil.Process(), usable_cores()
    before, peak = memory.pss(root), 0
    with closing(CONTENDERS[name](data)) as batches:
        for batch in islice(batches, 2 * cores):  # apart, since looking at memory takes CPU time
            spooled = spooled_bytes(batch["loader"]) if "loader" in batch else 0
            peak = max(peak, memory.tree_total(root.pid) + spooled)
        video, times = batch["video"][0].clone(), batch["video_times"][0] % WINDOW_SECONDS
        for _ in islice(batches, 2 * cores):  # those that were made meanwhile
            pass
        count, cpu, start = 0, _cpu_seconds(root), time.perf_counter()
        while not count or time.perf_counter() - start < seconds:
            count += sum(BATCH_SIZE for _ in islice(batches, cores))
        elapsed, cpu = time.perf_counter() - start, _cpu_seconds(root) - cpu
        size = next(batches)[BYTES]
    error = (video.float() - decode_all(data.clip, times.tolist())).square().mean()
    if (psnr := float(10 * torch.log10(255**2 / error))) < MIN_PSNR:
        raise Failure(f"its frames have a PSNR of {psnr:.1f} dB")
    figures = {RATE: count / elapsed, CPU: 1000 * cpu / count, BYTES: size / 1e6}
    digest = hashlib.sha256(video.contiguous().numpy()).hexdigest()
    return figures | {"Memory, MB": (peak - before) / 1e6}, digest


def _count_requests(store: Store, data: Data) -> Figures:
    stream = _stream(data, is_training=False, where="start == 100")  # which looks at each shard
    before = store.settled_counts()
    rows = sum(len(batch["video"]) for batch in stream)
    requests, size = (now - then for now, then in zip(store.counts[:], before, strict=True))
    return {REQUESTS: requests / rows, BYTES: size / rows / 1e6}


def _cpu_seconds(root: psutil.Process) -> float:
    """With that of the commands that have ended."""
    return sum(sum(own.cpu_times()[:4]) for own in [root, *root.children()])


def _encoded(path: Path) -> bytes:
    """One window of a clip, with closed GOPs."""
    every = KEY_SECONDS * STORED_FPS
    options = {"x264-params": f"keyint={every}:scenecut=0", "b": str(BIT_RATE)}
    with av.open(path) as source, av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", STORED_FPS, options)
        stream.height, stream.width = 720, 1280
        stream.codec_context.colorspace = 1  # BT.709, so that no contender has to guess
        stream.codec_context.thread_type = "FRAME"  # as ffmpeg has it; PyAV's would cut slices
        frames = islice(source.decode(video=0), WINDOW_SECONDS * STORED_FPS)
        for number, frame in enumerate(frames):
            new = frame.reformat(1280, 720, "yuv420p", dst_colorspace="itu709", threads=1)
            new = av.VideoFrame.from_ndarray(new.to_ndarray(), "yuv420p")
            new.pts = number
            container.mux(stream.encode(new))
        container.mux(stream.encode())
    return file.getvalue()


def _repeated(clip: bytes, seconds: int) -> bytes:
    def packets(number: int) -> Iterator[Any]:
        with av.open(io.BytesIO(clip), "r") as source:
            for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                shift = round(number * WINDOW_SECONDS / packet.time_base)
                packet.pts, packet.dts = (packet.pts or 0) + shift, (packet.dts or 0) + shift
                packet.stream = stream
                yield packet

    file = io.BytesIO()
    with av.open(io.BytesIO(clip), "r") as first, av.open(file, "w", "mp4") as container:
        stream = container.add_stream_from_template(first.streams.video[0], opaque=True)
        for number in range(seconds // WINDOW_SECONDS):
            container.mux(list(packets(number)))
    return file.getvalue()
