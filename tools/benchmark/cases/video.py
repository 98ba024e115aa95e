"""Clips: 33 frames at 16 fps fitted to 448 x 256, and memory over many clips.

Every contender takes the same frames, from the middle of each clip. They are compared with those of
webdataset-pyav: a plain decoding, resized by torch's antialiased bicubic.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch

import shardpipe as sp
from tools.benchmark.clips import VIDEOS, find_clips, reencoded, write_clip_shards
from tools.benchmark.contenders import installed
from tools.benchmark.contenders.video import (
    BATCH_SIZE,
    FPS,
    FRAMES,
    VIDEO_CONTENDERS,
    ClipJob,
    decode_all,
    stream_of,
)
from tools.benchmark.internals import memory, usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Column, Figures, Row, Table, plain, ratios, spread, take_rounds

ALL = tuple(VIDEO_CONTENDERS)
RATE, CPU, PSNR = "Clips/s", "CPU ms/clip", "Lowest PSNR, dB"
MIN_PSNR = 30  # below it, a contender has other frames or another crop
COPIES, SHARDS = 8, 32


def hd(
    scratch: Path,
    videos: Path = VIDEOS,
    only: tuple[str, ...] = ALL,
    rounds: int = 2,
    seconds: float = 3,
) -> Table:
    scenes = {path.stem: path for path in find_clips(videos, 5)}.values()
    clips = [reencoded(path, (720, 1280), 120) for path in scenes]
    what = f"{len(clips)} clips of 720p H.264, each 5 s at 24 fps"
    return _compare(scratch, clips, what, only, rounds, seconds)


def real(
    scratch: Path,
    videos: Path = VIDEOS,
    only: tuple[str, ...] = ALL,
    rounds: int = 1,
    seconds: float = 3,
) -> Table:
    clips = [path.read_bytes() for path in find_clips(videos, FRAMES / FPS)]
    return _compare(scratch, clips, f"{len(clips)} clips as they are", only, rounds, seconds)


def over_many(scratch: Path, videos: Path = VIDEOS, clips: int = 5000) -> Table:
    scene = find_clips(videos, 1)[0]
    small = [reencoded(scene, (180, 320), 24, codec) for codec in ("libx264", "libvpx-vp9")]
    manifest, _ = in_child(
        _indexed, scratch, write_clip_shards(scratch, small, 50, -(-clips // 100))
    )
    rows = []
    for so_far, pss in in_child(_memory_by_tenth, manifest, clips):
        rows.append(Row(clips=f"{so_far:,}"))
        rows[-1].runs.append({"PSS, MB": pss / 1e6})
    return Table("A training loader with its defaults, on 9 frames of H.264 and VP9.", rows)


def _compare(
    scratch: Path, clips: list[bytes], what: str, only: tuple[str, ...], rounds: int, seconds: float
) -> Table:
    def against(base: Row) -> Column:
        return lambda row: spread(ratios(row, base, RATE), ".2f")

    shards = write_clip_shards(scratch, clips, COPIES, SHARDS)
    manifest, indexing = in_child(_indexed, scratch, shards)
    times = islice(
        (row for b in stream_of(manifest) for row in b["video_times"].tolist()), len(clips)
    )
    job = ClipJob(shards, manifest, clips, list(times))
    torch.save(list(map(decode_all, clips, job.times)), expected := scratch / "expected.pt")
    rows = [Row(contender=name) for name in only]
    for row in rows:
        if "torchcodec" in row.name and not installed("torchcodec"):
            row.skipped = "torchcodec is not installed"
    take_rounds(rows, lambda row: in_child(_measured, row.name, job, expected, seconds), rounds)
    bases = [row for row in rows if row.in_play and row.name != "shardpipe"]
    columns = plain(rows) | {
        f"x {row.name.removeprefix('webdataset-')}": against(row) for row in bases
    }
    megabytes = sum(map(len, clips)) / len(clips) / 1e6
    about = (
        f"{what}, of {megabytes:.2f} MB on average, in batches of {BATCH_SIZE}. Indexing takes "
        f"{indexing * 1000:.1f} ms a clip on one core, with its reading and its checksum."
    )
    return Table(about, rows, columns)


def _indexed(scratch: Path, shards: list[str]) -> tuple[Path, float]:
    """The manifest, and the seconds that it took for each clip."""
    start = time.perf_counter()
    manifest = scratch / "clips.json"
    sp.build_manifest(shards, manifest, video=True, workers=1, allow_overlap=True)
    return manifest, (time.perf_counter() - start) / json.loads(manifest.read_text())["samples"]


def _measured(name: str, job: ClipJob, expected: Path, seconds: float) -> Figures:
    # Each stretch has every clip equally often, and the same number of batches from each worker.
    stretch = math.lcm(len(job.clips), usable_cores())
    with closing(VIDEO_CONTENDERS[name](job)) as batches:
        warm_up = list(islice(batches, -(-len(job.clips) // BATCH_SIZE) * usable_cores()))
        count, cpu, start = 0, _cpu_seconds(), time.perf_counter()
        while not count or time.perf_counter() - start < seconds:
            count += sum(BATCH_SIZE for _ in islice(batches, stretch))
        elapsed, cpu = time.perf_counter() - start, _cpu_seconds() - cpu
    figures = {RATE: count / elapsed, CPU: 1000 * cpu / count}
    if name == "limit":
        return figures
    lowest = min(_psnrs(warm_up, torch.load(expected)))
    if lowest < MIN_PSNR:
        raise Failure(f"its frames have a PSNR of {lowest:.1f} dB")
    return figures | {PSNR: lowest}


def _psnrs(batches: list[dict[str, Any]], expected: list[torch.Tensor]) -> Iterator[float]:
    for batch in batches:
        for video, caption in zip(batch["video"], batch["txt"], strict=True):
            error = (video.float() - expected[int(caption)]).square().mean()
            yield float(10 * torch.log10(255**2 / error))


def _cpu_seconds() -> float:
    root = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [root, *root.children()])


def _memory_by_tenth(manifest: Path, clips: int) -> list[tuple[int, int]]:
    buckets, fields = (
        sp.Buckets.for_resolution(128, frames=[9]),
        {"video": sp.Video("mp4", fps=FPS)},
    )
    stream = sp.TrainStream(manifest, batch_size=10, buckets=buckets, fields=fields)
    readings, count = [], 0
    with sp.Loader(stream) as loader:
        for _ in range(10):
            count += sum(len(batch["video"]) for batch in loader.batches(-(-clips // 100)))
            readings.append((count, memory.tree_total(psutil.Process().pid)))
    return readings
