"""A trainer's longest waits for a batch, from local and from remote shards.

It runs three epochs of --steps each, since the first boundary is not like later ones.
"""

import gc
import time
from pathlib import Path

import shardpipe as sp
from tools.benchmark.data import PHOTOS
from tools.benchmark.launch import in_child
from tools.benchmark.store import BATCH, PLACES, serving
from tools.benchmark.table import Figures, Row, Table, take_rounds

STEP = 0.1  # seconds of training
EDGE = 20  # steps at the start of an epoch that count as its boundary


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    steps: int = 200,
    ranks: tuple[int, ...] = (1, 8, 64),
    workers: tuple[int, ...] = (0, 2),
) -> Table:
    def measure(row: Row) -> Figures:
        manifest = store.manifest(row["shards"], steps * row["ranks"])
        return in_child(_longest_waits, manifest, row["ranks"], row["workers"])

    rows = [Row(shards=p, ranks=r, workers=w) for r in ranks for w in workers for p in PLACES]
    with serving(scratch, photos) as store:
        return Table(store.about, take_rounds(rows, measure))


def _longest_waits(manifest: Path, ranks: int, workers: int) -> Figures:
    """After the first batch. The garbage collector's pauses are taken out of the other kinds."""
    marks: list[float] = []  # each collection's start and end
    gc.callbacks.append(lambda *_: marks.append(time.perf_counter()))
    stream = sp.TrainStream(
        manifest, batch_size=BATCH, buckets=512, rank=ranks // 2, world_size=ranks
    )
    longest = dict.fromkeys(["Start", "Boundary", "Elsewhere", "Collector"], 0.0)
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        next(batches := loader.batches(3 * len(loader)))
        for number in range(1, 3 * len(loader)):
            marks.clear()
            time.sleep(STEP)
            start = time.perf_counter()
            next(batches)
            wait = time.perf_counter() - start
            for begin, end in list(zip(marks[::2], marks[1::2], strict=False)):
                longest["Collector"] = max(longest["Collector"], end - begin)
                wait -= max(0, end - max(begin, start))
            epoch, step = divmod(number, len(loader))
            kind = "Elsewhere" if step >= EDGE else "Boundary" if epoch else "Start"
            longest[kind] = max(longest[kind], wait)
    return {f"{kind}, ms": 1000 * seconds for kind, seconds in longest.items()}
