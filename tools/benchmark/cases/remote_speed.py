"""Remote shards against local ones, over two epochs of --steps, taken as fast as they come."""

import time
from pathlib import Path
from statistics import mean

import psutil

import shardpipe as sp
from tools.benchmark.data import PHOTOS
from tools.benchmark.internals import memory, spooled_bytes
from tools.benchmark.launch import in_child
from tools.benchmark.store import BATCH, LOCAL, PLACES, serving
from tools.benchmark.table import Column, Figures, Row, Table, plain, ratios, spread, take_rounds


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    steps: int = 200,
    workers: tuple[int, ...] = (0, 2),
    rounds: int = 11,
) -> Table:
    def measure(row: Row) -> Figures:
        return in_child(_timed, store.manifest(row["shards"], steps), row["workers"])

    def of_local(name: str) -> Column:
        local = {row["workers"]: row for row in rows if row["shards"] == LOCAL}
        return lambda row: spread(ratios(row, local[row["workers"]], name), ".2f")

    rows: list[Row] = []
    with serving(scratch, photos) as store:
        for count in workers:
            rows += take_rounds([Row(shards=p, workers=count) for p in PLACES], measure, rounds)
    shares = {
        "Of local": of_local("Samples/s"),
        "After the first batch": of_local("Samples/s after the first batch"),
        "In epoch 2": of_local("Samples/s in epoch 2"),
    }
    return Table(store.about, rows, plain(rows) | shares)


def _timed(manifest: Path, workers: int) -> Figures:
    new_stream = sp.TrainStream  # importing torch is not ours to time
    process, peak, waits, start = psutil.Process(), 0, [], time.perf_counter()
    stream = new_stream(manifest, batch_size=BATCH, buckets=512)
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        for _ in loader.batches(2 * len(loader)):
            now = time.perf_counter()
            waits.append(now - start)
            start, peak = now, max(peak, memory.rss(process) + spooled_bytes(loader))
    first, *later = waits
    return {
        "Samples/s": BATCH / mean(waits),  # from the making of the stream
        "Samples/s after the first batch": BATCH / mean(later),
        "Samples/s in epoch 2": BATCH / mean(waits[len(waits) // 2 :]),  # its boundary included
        "First batch, s": first,
        "Longest wait, s": max(later[len(later) // 10 :]),
        "Memory, MB": peak / 1e6,
    }
