"""Photos on a mount where a seek takes --seek-ms, against the same mount with no delay.

Every run starts cold. Its rate counts from the first batch, for --seconds or to the end of a pass.
Training first reads a whole span of the shuffle, so a run of a few seconds shows only that.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import shardpipe as sp
from tools.benchmark.comparison.indexes import SHARDPIPE
from tools.benchmark.data import PHOTOS
from tools.benchmark.internals import index_copies
from tools.benchmark.launch import in_child, run_command
from tools.benchmark.mount import mounted
from tools.benchmark.store import BATCH, SHARD_SAMPLES, write_photo_shard
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

WORK = "training", "validation", "mix", "verify"
FITTED, UNDECODED, RATE = "to 256", "undecoded", "Samples/s"
VERIFIED_SHARDS = 16  # enough that starting the command is a small part of its time


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = WORK,
    seek_ms: float = 20,
    shards: int = 50,
    seconds: float = 24,
    rounds: int = 1,
) -> Table:
    def measure(row: Row) -> Figures:
        mount.seek.value, before = row["seek, ms"] / 1000, mount.seeks.value
        if row["work"] == "verify":
            took = run_command(*SHARDPIPE, "verify", manifest(urls[:VERIFIED_SHARDS])).seconds
            samples = len(urls[:VERIFIED_SHARDS]) * SHARD_SAMPLES
            figures = {RATE: samples / took}
        elif row["work"] == "webdataset":
            samples, figures = in_child(_webdataset, urls, seconds)
        else:
            parts = [urls[::2], urls[1::2]] if row["work"] == "mix" else [urls]
            manifests = list(map(manifest, parts))
            samples, figures = in_child(_ours, row["work"], row["photos"], manifests, seconds)
        return figures | {"Samples a seek": samples / (mount.seeks.value - before)}

    def manifest(some: list[str]) -> Path:
        index_copies(path := scratch / f"{time.time_ns()}.json", shard, some)
        return path

    def against(row: Row, work: str, seek: float) -> str:
        base = table.get((work, row["photos"], seek), row)
        return "" if base is row else spread(ratios(row, base, RATE), ".2f")

    cases = [("webdataset", UNDECODED, seek_ms)]
    for work in only:
        cases += [(work, UNDECODED, seek_ms)]
        both = [(work, FITTED, seek) for seek in (seek_ms, 0)]
        cases += [(work, UNDECODED, 0)] if work == "verify" else both
    table = {c: Row(**dict(zip(("work", "photos", "seek, ms"), c, strict=True))) for c in cases}
    (folder := scratch / "shards").mkdir()
    shard = write_photo_shard(scratch, photos)
    for number in range(shards):
        os.link(shard, folder / f"{number:05}.tar")
    with mounted(folder, scratch / "mount") as mount:
        urls = [str(mount.path / name) for name in sorted(os.listdir(folder))]
        rows = take_rounds(list(table.values()), measure, rounds)
    columns = plain(rows) | {
        "Of no delay": lambda row: against(row, row["work"], 0),
        "x webdataset": lambda row: against(row, "webdataset", seek_ms),
    }
    return Table(f"{shards * SHARD_SAMPLES:,} photos, in batches of {BATCH}.", rows, columns)


def _ours(work: str, photos: str, manifests: list[Path], seconds: float) -> tuple[int, Figures]:
    kind = sp.ValStream if work == "validation" else sp.TrainStream
    sources = {str(number): (path, 1) for number, path in enumerate(manifests)}
    options: dict[str, Any] = {"buckets": 256} if photos == FITTED else {"decode": False}
    stream = kind(sp.Mix(sources) if work == "mix" else manifests[0], batch_size=BATCH, **options)
    with sp.Loader(stream) as loader:
        return _timed(loader, seconds)


def _webdataset(urls: list[str], seconds: float) -> tuple[int, Figures]:
    import webdataset as wds
    from torch.utils.data import DataLoader

    samples = wds.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).to_tuple("jpg", "txt")
    # With workers it is slower, since all bytes then go through a pipe.
    return _timed(DataLoader(samples.batched(BATCH), batch_size=None, collate_fn=tuple), seconds)


def _timed(loader: Iterable[object], seconds: float) -> tuple[int, Figures]:
    start, times = time.perf_counter(), []
    for _ in loader:
        times.append(time.perf_counter())
        if times[-1] - times[0] > seconds:
            break
    rate = BATCH * (len(times) - 1) / (times[-1] - times[0])
    return BATCH * len(times), {RATE: rate, "First batch, s": times[0] - start}
