"""What looks wrong in a dry run, and the way out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpipe.codecs.table import is_spatial
from shardpipe.inspection.dry_run import DryRun
from shardpipe.plan.buckets import Buckets
from shardpipe.schedule import batch_sizes
from shardpipe.schedule.layout import FIT_RECORD

BAD_CROP = 0.25  # of a picture's area
FEW, SOME, MANY = 0.01, 0.05, 0.25  # shares of the samples


def advice(run: DryRun, report: dict[str, Any]) -> Iterator[str]:
    total, used, fillers = report["samples"], report["samples_used"], report["fillers"]
    if total - used > SOME * total:
        yield f"{1 - used / total:.0%} of the samples are left out. Check the reasons."
    yield from _gaps(run)
    yield from batch_sizes.advice(run.plan, run.batch_sizes)
    if fillers > SOME * (used + fillers):
        yield (
            f"{fillers / (used + fillers):.0%} of an epoch's rows are fillers. Mask the loss with "
            'batch["valid"], or use a smaller batch.'
        )
    if run.population.buckets:
        yield from _fitting(run, run.population.buckets)
    elif run.has_pictures and run.shapes == [None]:
        sizes = np.count_nonzero(run.picture_counts())
        if sizes > 1:
            yield f"The pictures have {sizes:,} sizes, and will not stack. Pass buckets=512."


def _gaps(run: DryRun) -> Iterator[str]:
    """Captions and labels that only some samples have, and that the stream does not insist on."""
    for extension, field in run.manifest.fields.items():
        optional = extension in run.selection.members and not is_spatial(extension)
        if optional and field.sample is not None and extension != FIT_RECORD:
            kept = run.selection.samples
            having = len(field.sample) if kept is None else np.isin(kept, field.sample).sum()
            if lacking := len(run.population) - having:
                yield (
                    f'{lacking:,} sample(s) have no "{extension}", and get None for it. Name it in '
                    "fields= to leave them out."
                )


def _fitting(run: DryRun, buckets: Buckets) -> Iterator[str]:
    fates, used = run.fates, len(run.population)
    if (count := np.count_nonzero((fates.crop > BAD_CROP) & ~fates.moved)) > FEW * used:
        yield (
            f"{count:,} picture(s) lose over a quarter of their area even in their nearest bucket. "
            f"Add buckets of their shape, or leave them out with max_crop={BAD_CROP}."
        )
    areas = run.population.shapes.astype(np.int64).prod(axis=1)
    order = np.argsort(areas)
    median = order[np.searchsorted(np.cumsum(run.population.counts[order]), used / 2)]
    typical = "The median picture is {1}x{0}".format(*run.population.shapes[median])
    if (count := np.count_nonzero(fates.enlarged)) > MANY * used:
        yield (
            f"{count / used:.0%} of the pictures are enlarged. {typical}: use a lower resolution, "
            "add a smaller tier, or leave them out with upscale=False."
        )
    elif areas[median] > 4 * max(buckets.tiers) ** 2:
        yield (
            f"{typical}, over twice a bucket's size. `shardpipe pack --resize` writes a copy that "
            "is smaller and loads faster."
        )
