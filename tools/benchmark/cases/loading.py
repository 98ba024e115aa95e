"""Loaders that make the same batches as fast as they can.

--only names the contenders, and a run lasts at least --seconds. In `prefitted`, shardpipe reads
what `pack --resize 512` wrote, and webdataset the originals.
"""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools.benchmark.comparison.check import IDENTICAL
from tools.benchmark.comparison.compare import COLUMNS, ROUNDS, SECONDS, compare, ratio_columns
from tools.benchmark.comparison.indexes import SHARDPIPE, index_for
from tools.benchmark.comparison.job import Job, photo_job
from tools.benchmark.data import PHOTOS, Dataset, find_jpegs, write_shards
from tools.benchmark.launch import run_command
from tools.benchmark.table import Column, Row, Table

OURS = "shardpipe", "shardpipe-best"
PHOTO_LOADERS = *OURS, "webdataset", "webdataset-torchvision", "energon", "dali", "spdl", "limit"
LARGE_LOADERS = *PHOTO_LOADERS[:3], "webdataset-draft", *PHOTO_LOADERS[3:]
WALLPAPERS = Path("/usr/share/backgrounds")  # Debian's mate-backgrounds and lomiri-wallpapers-16.04


def photos(
    resolution: int,
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = PHOTO_LOADERS,
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    return _table(dict.fromkeys(only, photo_job(scratch, photos, resolution)), rounds, seconds)


photos_256, photos_512 = partial(photos, 256), partial(photos, 512)


def large(
    scratch: Path,
    photos: Path = WALLPAPERS,
    only: tuple[str, ...] = LARGE_LOADERS,
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    return _table(dict.fromkeys(only, _large_job(scratch, photos, 512)), rounds, seconds)


def random_crop(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = PHOTO_LOADERS[:-1],
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    job = replace(photo_job(scratch, photos, 224), random_crop=True)
    return _table(dict.fromkeys(only, job), rounds, seconds)


def random_crop_large(
    scratch: Path,
    photos: Path = WALLPAPERS,
    only: tuple[str, ...] = LARGE_LOADERS[:-1],
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    job = replace(_large_job(scratch, photos, 224), random_crop=True)
    return _table(dict.fromkeys(only, job), rounds, seconds)


def prefitted(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = (*OURS, "webdataset"),
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    job, folder = photo_job(scratch, photos, 512), scratch / "fitted"
    index_for("shardpipe", job.data)
    run_command(*SHARDPIPE, "pack", job.data.manifest, "-o", folder, "--resize", 512)
    ours = replace(job, data=Dataset(folder, job.data.originals, reencoded=True))
    return _table({name: ours if name in OURS else job for name in only}, rounds, seconds)


def small(
    scratch: Path,
    only: tuple[str, ...] = (*OURS, "webdataset", "energon", "dali", "spdl"),
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    files = [scratch / f"{number}.bin" for number in range(4096)]
    for number, file in enumerate(files):
        file.write_bytes(random.Random(number).randbytes(4096))
    job = Job(write_shards(scratch / "small", files, "bin"), None, 256, 1000)
    return _table(dict.fromkeys(only, job), rounds, seconds)


def _large_job(scratch: Path, photos: Path, resolution: int) -> Job:
    data = write_shards(scratch / "large", find_jpegs(photos, baseline_only=True), "jpg")
    return Job(data, resolution, 4, 16)


def _table(jobs: dict[str, Job], rounds: int, seconds: float) -> Table:
    rows, job = compare(jobs, rounds, seconds), next(iter(jobs.values()))
    # A contender whose bytes are not identical fails its check.
    quality: dict[str, Column] = (
        {"PSNR, dB": _psnr} if job.resolution else {"Bytes": lambda _: "identical"}
    )
    return Table(str(job), rows, COLUMNS | quality | ratio_columns(rows))


def _psnr(row: Row) -> str:
    psnr = row["psnr"] or {}
    if psnr.get("fifth_percentile") == IDENTICAL:
        return "identical"
    return ", ".join(f"{value:.1f}" for value in psnr.values())
