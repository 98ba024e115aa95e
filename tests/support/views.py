"""Tiny datasets with columns, and the batches that all ranks plan for them."""

import warnings
from collections import Counter

import numpy as np

import shardpipe as sp
from shardpipe.stream.base import cursor_of
from support import SIZES, picture, write_tar

PICTURES = [picture(width // 4, height // 4) for width, height in SIZES]


def tars(folder, numbers, name="part", per_shard=40):
    """Sample n has the key f"{n:05}", one of a few shapes, and the caption n."""
    numbers = list(numbers)
    return [
        write_tar(
            folder / f"{name}-{start // per_shard}.tar",
            [
                member
                for n in numbers[start : start + per_shard]
                for member in ((f"{n:05}.jpg", PICTURES[n % 7]), (f"{n:05}.txt", b"%d" % n))
            ],
        )
        for start in range(0, len(numbers), per_shard)
    ]


def dataset(folder, numbers, name="part", **options):
    """With a column "n" of the samples' numbers."""
    manifest = sp.build_manifest(tars(folder, numbers, name, **options), folder / f"{name}.json")
    data = sp.Dataset(manifest)
    return data.with_column("n", [int(key) for key in data.keys()])  # noqa: SIM118 (no dict)


class Run:
    """All ranks of a run, through the real streams and states, but with no shard read."""

    def __init__(self, source, state=None, batch_size=4, world_size=1, **arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.loaders = [
                sp.Loader(
                    sp.TrainStream(
                        source, batch_size=batch_size, rank=r, world_size=world_size, **arguments
                    )
                )
                for r in range(world_size)
            ]
        self.loader = self.loaders[0]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state)

    def step(self):
        """The next global batch, as (key, valid, source, seed) for each row, and its epoch."""
        rows, epoch = [], self.loader.epoch
        for _ in range(self.loader.stream.batches_per_step):
            for loader in self.loaders:
                loader.skip(0)
                cursor = cursor_of(loader.stream)
                job = cursor.schedule().job(cursor.position())
                pairs = zip(job.rows, job.valid, strict=True)
                rows += [(row.key, valid, row.source, row.seed) for row, valid in pairs]
                loader.skip(1)
        return rows, epoch

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def rest_of_epoch(self):
        steps, epoch = [], self.loader.epoch
        while self.loader.epoch == epoch:
            steps.append(self.step())
        return steps

    def state(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        return states[0]


def visits(steps, source=None):
    """How often each key is in a valid row: of any source, or of one."""
    return Counter(
        key for rows, _ in steps for key, valid, name, _ in rows if valid and source in (None, name)
    )


def by_key(data, counts):
    counts = np.broadcast_to(counts, len(data)).tolist()
    return +Counter(dict(zip(data.keys(), counts, strict=True)))
