"""From a bucket's samples to a batch, for the peers that leave this to their user."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from tools.benchmark.comparison.cropping import Cut, draw_cut
from tools.benchmark.comparison.fitting import Sample, Size, stored_size
from tools.benchmark.comparison.job import Batch, Job

Fit = Callable[[bytes, Size, Cut | None], Any]  # gives [height, width, 3]


def make_batch(job: Job, bucket: Size | None, samples: list[Sample], fit: Fit) -> Batch:
    names = [sample["txt"] for sample in samples]
    if bucket is None:
        return {"txt": names, "bin": [sample["bin"] for sample in samples]}
    jpegs = [sample["jpg"] for sample in samples]
    cuts = [draw_cut(stored_size(jpeg)) if job.random_crop else None for jpeg in jpegs]
    # In a worker this stacks straight into shared memory. Channels stay last, sparing a shuffle.
    images = default_collate([fit(j, bucket, cut) for j, cut in zip(jpegs, cuts, strict=True)])
    return {"txt": names, "image": images.permute(0, 3, 1, 2), "cuts": cuts}
