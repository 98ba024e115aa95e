"""`Writer` beside webdataset's ShardWriter followed by `index`, from samples in memory.

Both end with tars and their manifest. `Writer` also waits until all is on the disk, which the
other leaves to the page cache. Each is run on some data and on ten times as much.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import webdataset as wds

import shardpipe as sp
from tools.benchmark.data import PHOTOS, find_jpegs
from tools.benchmark.launch import Failure
from tools.benchmark.table import Figures, Row, Table, take_rounds

SHARD_BYTES = 100_000_000

Samples = Iterator[dict[str, Any]]


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    photo_samples: int = 10_000,
    small_samples: int = 50_000,
    rounds: int = 3,
) -> Table:
    files = [path.read_bytes() for path in find_jpegs(photos)]
    kinds: dict[str, tuple[Callable[[int], Samples], int]] = {
        "photos": (partial(_photos, files), photo_samples),
        "4 KB": (_tokens, small_samples),
    }

    def measure(row: Row) -> Figures:
        make, count = kinds[row["samples"]]
        ours, theirs = (_time(write, scratch, make, count) for write in (_ours, _theirs))
        tenth = _time(_ours, scratch, make, count // 10)
        return {
            "Writer, samples/s": count / ours,
            "ShardWriter and index, samples/s": count / theirs,
            "Times as fast": theirs / ours,
            "Time for 10 times the data": ours / tenth,
        }

    for write in _ours, _theirs:  # their imports are not timed
        _time(write, scratch, kinds["photos"][0], 10)
    about = f"{photo_samples:,} photos with a caption, and {small_samples:,} samples of 4 KB."
    return Table(about, take_rounds([Row(samples=name) for name in kinds], measure, rounds))


def _photos(files: list[bytes], count: int) -> Samples:
    for number in range(count):
        photo, facts = files[number % len(files)], {"id": number, "licence": "CC BY"}
        yield {"__key__": f"{number:09}", "jpg": photo, "txt": f"photo {number}", "json": facts}


def _tokens(count: int) -> Samples:
    tokens = np.random.default_rng(0).integers(0, 50_000, 1000, np.int32)
    for number in range(count):
        yield {"__key__": f"{number:09}", "npy": tokens, "cls": number % 1000}


def _ours(folder: Path, samples: Samples) -> Path | str:
    with sp.Writer(folder, shard_size=SHARD_BYTES) as out:
        for sample in samples:
            out.write(sample)
    return out.manifest


def _theirs(folder: Path, samples: Samples) -> Path | str:
    with wds.ShardWriter(str(folder / "%06d.tar"), maxsize=SHARD_BYTES, verbose=0) as out:
        for sample in samples:
            out.write(sample)
    return sp.build_manifest(folder, folder / "manifest.json")


def _time(
    write: Callable[[Path, Samples], Path | str],
    scratch: Path,
    make: Callable[[int], Samples],
    count: int,
) -> float:
    (folder := scratch / "shards").mkdir()
    os.sync()  # so that no run waits for what the one before has written
    began = time.perf_counter()
    manifest = write(folder, make(count))
    seconds = time.perf_counter() - began
    if (found := len(sp.Dataset(manifest))) != count:
        raise Failure(f"it wrote {found} samples of {count}")
    shutil.rmtree(folder)
    return seconds
