"""The requests and bytes that the middle rank asks of a store, over --epochs of --steps each.

The server counts from the making of the stream until it rests, so reading ahead in vain counts too.
"""

from pathlib import Path
from typing import Any

import numpy as np

import shardpipe as sp
from tools.benchmark.data import PHOTOS
from tools.benchmark.store import BATCH, REMOTE, serving
from tools.benchmark.table import Figures, Row, Table, take_rounds

TENTH = "Training on a tenth"  # of each shard, picked at random
STREAMS = ("Training", 0), ("Training", 4), (TENTH, 4), ("Validation", 4)  # with their workers


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    steps: int = 200,
    epochs: int = 1,
    ranks: tuple[int, ...] = (1, 8, 64),
) -> Table:
    def count(row: Row) -> Figures:
        kind = sp.ValStream if row["stream"] == "Validation" else sp.TrainStream
        options: dict[str, Any] = {"batch_size": BATCH, "buckets": 512, "decode": False}
        options |= {"rank": row["ranks"] // 2, "world_size": row["ranks"], "batch_transform": len}
        data = sp.Dataset(store.manifest(REMOTE, steps * row["ranks"]))
        if row["stream"] == TENTH:
            data = data.where(np.random.default_rng(0).random(len(data)) < 0.1)
        before = store.settled_counts()
        with sp.Loader(kind(data, **options), num_workers=row["workers"]) as loader:
            for _ in range(epochs):
                sum(loader)
            requests, sent = (b - a for a, b in zip(before, store.settled_counts(), strict=True))
            stats = loader.stats()
        return {
            "Samples a request": stats["samples"] / requests,
            "Bytes sent / needed": sent / stats["bytes_read"],
        }

    rows = [Row(stream=kind, ranks=n, workers=workers) for n in ranks for kind, workers in STREAMS]
    with serving(scratch, photos, delay=0) as store:
        return Table(store.about, take_rounds(rows, count))
