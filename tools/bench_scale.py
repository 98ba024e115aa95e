"""Time and memory of one rank in 1,024, on synthetic manifests of up to 100 million samples.

    python -m tools.bench_scale FOLDER --millions 1 10 100

The shards are sparse files of zeros with matching checksums, which a real Loader reads undecoded.
The manifests stay in FOLDER for the next run: 100 million samples take 5 GB.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

import shardpipe as sp
from shardpipe.manifest.part import MEMBER, Part
from shardpipe.manifest.review import Notes
from shardpipe.manifest.write import write_manifest

PER_SHARD = 1000
SIZES = {"jpg": 100_000, "txt": 80, "json": 600}  # bytes
RANKS, BATCH_SIZE = 1024, 32
STEP_SECONDS = 0.1  # of the stand-in for a model


def write_synthetic(folder: Path, samples: int) -> Path:
    manifest = folder / "manifest.json"
    if manifest.exists():
        return manifest
    folder.mkdir(parents=True, exist_ok=True)
    members: NDArray[np.void] = np.zeros((PER_SHARD, len(SIZES)), MEMBER)
    members["sample"], members["field"] = np.indices(members.shape)
    members["size"] = list(SIZES.values())
    members["crc"] = [zlib.crc32(bytes(size)) for size in SIZES.values()]
    members["shape"][:, 0] = 1 + np.arange(PER_SHARD)
    members = members.ravel()
    blocks = 1 + -(-members["size"].astype(np.int64) // 512)
    members["offset"] = np.cumsum(blocks) - blocks + 1
    size = 512 * int(blocks.sum() + 2)
    paths = [folder / f"{number:06}.tar" for number in range(samples // PER_SHARD)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(size)

    def parts() -> Iterator[tuple[str, Part]]:
        for number, path in enumerate(paths):
            keys = [f"{key:010}" for key in range(number * PER_SHARD, (number + 1) * PER_SHARD)]
            shapes = [(), *map(tuple, _photo_sizes(number).tolist())]
            yield str(path), Part(size, keys=keys, fields=[*SIZES], shapes=shapes, members=members)

    write_manifest(manifest, parts, Notes({}, []))
    return manifest


def _photo_sizes(seed: int) -> NDArray[np.int64]:
    """Half have one of a few common ratios. In all there are some 50,000 distinct sizes."""
    rng = np.random.default_rng(seed)
    common = rng.choice([4 / 3, 3 / 2, 3 / 4, 1], PER_SHARD, p=[0.55, 0.2, 0.15, 0.1])
    ratios = np.where(rng.random(PER_SHARD) < 0.5, common, rng.lognormal(0.15, 0.3, PER_SHARD))
    heights = 48 * rng.integers(8, 28, PER_SHARD)
    return np.stack([heights, np.rint(heights * ratios)], axis=1).astype(np.int64)


class Watch(threading.Thread):
    """Peak anonymous memory of this process and its workers, shared pages counted once."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.megabytes = 0.0
        self.files = 0

    def run(self) -> None:
        me = psutil.Process()
        while True:
            try:
                pids = [me.pid, *(child.pid for child in me.children())]
                self.megabytes = max(self.megabytes, sum(map(_anonymous, pids)))
                self.files = max(self.files, *(psutil.Process(pid).num_fds() for pid in pids))
            except (OSError, psutil.Error):  # a worker has just ended
                pass
            time.sleep(0.1)


def _anonymous(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) / 1000


def measure(manifest: Path, workers: int, resume: bool) -> dict[str, float]:
    """Resume 150 steps before the end of epoch 7, and go on for 50 steps into the next."""
    make_stream, make_loader = sp.TrainStream, sp.Loader  # importing torch is not ours to time
    (watch := Watch()).start()
    start = time.perf_counter()
    stream = make_stream(
        manifest, batch_size=BATCH_SIZE, buckets=512, decode=False, rank=700, world_size=RANKS
    )
    with make_loader(stream, num_workers=workers) as loader:
        if resume:
            loader.skip(max(0, 8 * len(loader) - 150))
            loader.load_state_dict(loader.state_dict())
        waits = []
        for _ in loader.batches(200 if resume else 1):
            waits.append(time.perf_counter() - start)
            time.sleep(STEP_SECONDS)
            start = time.perf_counter()
    found = {"first": waits[0], "stall": max(waits[1:], default=0)}
    return found | {"memory": watch.megabytes, "files": watch.files}


def in_new_process(*arguments: object) -> dict[str, float]:
    code = f"from {__spec__.name} import *; print(json.dumps(measure(*{arguments!r})))"
    found: dict[str, float] = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100])
    options = parser.parse_args()
    if min(options.millions) < 1:
        parser.error("--millions must be at least 1")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{options.folder} cannot be used as a folder: {error.strerror}")
    print(
        "| Samples | Index, bytes a sample | First batch | Resume | Longest wait after it "
        "| Memory, no worker | Memory, 4 workers | Open files |\n" + "|---" * 8 + "|"
    )
    for millions in options.millions:
        samples = millions * 10**6
        manifest = write_synthetic(options.folder.absolute() / f"{millions}", samples)
        index = sum(path.stat().st_size for path in manifest.parent.glob("manifest.*"))
        runs = (0, False), (0, True), (4, True)
        fresh, alone, crewed = (in_new_process(str(manifest), *run) for run in runs)
        print(
            f"| {millions} million | {index / samples:.1f} | {fresh['first']:.1f} s "
            f"| {alone['first']:.1f} s | {1000 * max(alone['stall'], crewed['stall']):.0f} ms "
            f"| {alone['memory']:.0f} MB | {crewed['memory']:.0f} MB "
            f"| {max(alone['files'], crewed['files']):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
