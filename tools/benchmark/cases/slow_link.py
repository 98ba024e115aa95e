"""The first batches from a store 50 ms away, over a link of --megabytes a second."""

import time
from pathlib import Path

import shardpipe as sp
from tools.benchmark.data import PHOTOS
from tools.benchmark.store import BATCH, REMOTE, serving
from tools.benchmark.table import Figures, Row, Table, take_rounds

STREAMS = {"Training": "TrainStream", "Validation": "ValStream"}


def run(scratch: Path, photos: Path = PHOTOS, megabytes: float = 20, rounds: int = 1) -> Table:
    def measure(row: Row) -> Figures:
        kind, manifest = getattr(sp, STREAMS[row["stream"]]), store.manifest(REMOTE, 200)
        before, start = store.settled_counts()[1], time.perf_counter()
        with sp.Loader(kind(manifest, batch_size=BATCH, buckets=512)) as loader:
            next(batches := iter(loader))
            figures = {
                "First batch, s": time.perf_counter() - start,
                "Its size, MB": loader.stats()["bytes_read"] / 1e6,
                "Sent before it, MB": (store.counts[1] - before) / 1e6,
            }
            next(batches)
            return figures | {"Second batch, s": time.perf_counter() - start}

    with serving(scratch, photos, rate=megabytes * 1e6) as store:
        return Table(store.about, take_rounds([Row(stream=s) for s in STREAMS], measure, rounds))
