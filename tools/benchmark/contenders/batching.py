"""From a bucket's samples to a batch, for the peers that leave this to their user."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from tools.benchmark.comparison.fitting import Sample, Size
from tools.benchmark.comparison.job import Batch

Fit = Callable[[bytes, Size], Any]  # gives [height, width, 3]


def make_batch(bucket: Size | None, samples: list[Sample], fit: Fit) -> Batch:
    names = [sample["txt"] for sample in samples]
    if bucket is None:
        return {"txt": names, "bin": [sample["bin"] for sample in samples]}
    # In a worker this stacks straight into shared memory. Channels stay last, sparing a shuffle.
    images = default_collate([fit(sample["jpg"], bucket) for sample in samples])
    return {"txt": names, "image": images.permute(0, 3, 1, 2)}
