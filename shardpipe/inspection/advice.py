"""What looks wrong in a dry run, and the way out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpipe.codecs.table import is_spatial
from shardpipe.crops import Letterbox, center_crop
from shardpipe.fields import Boxes, Choices
from shardpipe.inspection import waste
from shardpipe.inspection.boxes import PACKED
from shardpipe.inspection.dry_run import DryRun
from shardpipe.plan.buckets import Buckets, cropped, resolution_of
from shardpipe.schedule import batch_sizes
from shardpipe.schedule.checks import stretched, unmatched
from shardpipe.schedule.layout import FIT_RECORD

BAD_CROP = 0.25  # of a picture's area
FEW, SOME, MANY = 0.01, 0.05, 0.25  # shares of the samples


def advice(run: DryRun, report: dict[str, Any]) -> Iterator[str]:
    total, used, fillers = report["samples"], report["samples_used"], report["fillers"]
    if total - used > SOME * total:
        yield f"{1 - used / total:.0%} of the samples are left out. Check the reasons."
    yield from unmatched([run.selection])
    yield from _backgrounds(run) if run.recipe.fields else _gaps(run)
    yield from stretched(run.selection)
    if "waste" in report:
        yield from waste.advice(run, report["waste"])
    else:
        yield from batch_sizes.advice(run.plan, run.batch_sizes, run.recipe.crop)
    if fillers > SOME * (used + fillers):
        yield (
            f"{fillers / (used + fillers):.0%} of an epoch's rows are fillers. Mask the loss with "
            'batch["valid"], or use a smaller batch.'
        )
    if run.population.buckets and run.crops_picture:
        yield from _fitting(run, run.population.buckets)
    elif not run.selection.grouping.splits and _stacks_pictures(run):
        yield from _unstackable(run)


def _unstackable(run: DryRun) -> Iterator[str]:
    grouping, sizes = run.selection.grouping, np.count_nonzero(run.picture_counts())
    if sizes < 2:
        return
    if not grouping.videos:
        way_out = "Read them as Picture(..., size=224)" if grouping.measured else "Pass buckets=512"
        yield f"The pictures have {sizes:,} sizes, and will not stack. {way_out}."
    elif max(run.batch_sizes) > 1:
        yield (
            f"The clips have {sizes:,} sizes or lengths, and will not stack. Pass "
            "buckets=Buckets.for_resolution(256, frames=[17, 33])."
        )


def _gaps(run: DryRun) -> Iterator[str]:
    """With no `fields`: captions and labels that only some samples have."""
    for extension in run.manifest.fields:
        if extension not in run.selection.members or is_spatial(extension):
            continue
        if extension not in (FIT_RECORD, *PACKED) and (lacking := _lacking(run, (extension,))):
            yield (
                f'{lacking:,} sample(s) have no "{extension}", and get None for it. Name it in '
                "fields= to leave them out."
            )


def _backgrounds(run: DryRun) -> Iterator[str]:
    """Of all fields, only boxes may be lacking without the user having said so."""
    used = len(run.population)
    for name, field in run.recipe.fields.items():
        choices = run.selection.members[name]
        if (
            isinstance(field, Boxes)
            and choices
            and (lacking := _lacking(run, choices)) > MANY * used
        ):
            yield (
                f'{lacking / used:.0%} of the samples have no "{";".join(choices)}", and so are '
                f'backgrounds with no boxes in "{name}". Check that no label files are missing.'
            )


def _lacking(run: DryRun, choices: Choices) -> int:
    if any(run.manifest.fields[extension].sample is None for extension in choices):
        return 0
    has, kept = run.selection.has(choices), run.selection.samples
    return len(run.population) - int(np.count_nonzero(has if kept is None else has[kept]))


def _stacks_pictures(run: DryRun) -> bool:
    """Whether a column needs the main pictures of a batch to have one size."""
    fields = run.recipe.fields.values()
    stacked = (f.follows_crop and f.collation in (None, "stack") for f in fields)
    return run.crops_picture and (not fields or any(stacked))


def _fitting(run: DryRun, buckets: Buckets) -> Iterator[str]:
    population, crop = run.population, run.recipe.crop
    fates, used = run.fates, len(population)
    # By shape alone, as `max_crop` counts: a margin that the crop was asked for is no fault.
    unfit = (cropped(buckets, population.shapes, population.nearest) > BAD_CROP)[
        population.shape_of
    ]
    harm = batch_sizes.bad_fit(crop)
    if harm and (count := np.count_nonzero(unfit & ~fates.moved)) > FEW * used:
        where = "the nearest one" if isinstance(crop, Letterbox) else "their nearest bucket"
        yield (
            f"{count:,} picture(s) {harm} even in {where}. Add buckets of their shape, or leave "
            f"them out with max_crop={BAD_CROP}."
        )
    areas = run.population.shapes.astype(np.int64).prod(axis=1)
    order = np.argsort(areas)
    median = order[np.searchsorted(np.cumsum(run.population.counts[order]), used / 2)]
    largest = resolution_of(buckets.tiers[-1])
    typical = "The median picture is {1}x{0}".format(*run.population.shapes[median])
    if (count := np.count_nonzero(fates.enlarged)) > MANY * used:
        way_out = "leave them out with upscale=False"
        if isinstance(crop, Letterbox):
            way_out = "pad them with Letterbox(enlarge=False)"
        yield (
            f"{count / used:.0%} of the pictures are enlarged. {typical}: use a lower resolution, "
            f"add a smaller tier, or {way_out}."
        )
    # `pack --resize` keeps only the centre crop, so any other would change.
    elif crop is center_crop and areas[median] > 4 * largest**2 and not buckets.frames:
        yield (
            f"{typical}, over twice a bucket's size. `shardpipe pack --resize` writes a copy that "
            "is smaller and loads faster."
        )
