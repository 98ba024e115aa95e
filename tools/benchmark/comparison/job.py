"""What every contender is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.benchmark.data import Dataset, find_jpegs, write_shards

# "txt" has each sample's name. Beside it is "image", uint8[B, 3, H, W], or "bin", undecoded.
# With random crops, a peer adds "cuts" and shardpipe "affine", so that the pixels can be checked.
Batch = dict[str, Any]


@dataclass(frozen=True)
class Job:
    data: Dataset
    resolution: int | None  # None: the samples stay undecoded
    batch_size: int
    shuffle_buffer: int  # samples, for the peers that shuffle that way
    step: Callable[[], None] | None = None  # of training, after each batch
    random_crop: bool = False  # and a flip, to a square of the resolution, in place of buckets

    def __str__(self) -> str:
        work = f"fitted to {self.resolution}" if self.resolution else "undecoded"
        if self.random_crop:
            work = f"cropped at random to {self.resolution} x {self.resolution} and flipped"
        return f"{len(self.data.originals):,} samples, {work}, in batches of {self.batch_size}."


def photo_job(scratch: Path, photos: Path, resolution: int) -> Job:
    return Job(write_shards(scratch / "photos", find_jpegs(photos), "jpg"), resolution, 16, 100)
