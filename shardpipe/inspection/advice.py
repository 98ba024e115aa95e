"""What looks wrong in a dry run, and the way out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.table import is_recording, is_spatial
from shardpipe.crops import center_crop
from shardpipe.errors import ShardpipeError
from shardpipe.fields import Boxes
from shardpipe.inspection.dry_run import DryRun, InspectedSource, TrainRun
from shardpipe.inspection.tables import explain_undecoded_videos
from shardpipe.inspection.thumbnails import PACKED_BOXES
from shardpipe.manifest.main_image import clip_members, one_member
from shardpipe.plan.buckets import Buckets, area_lost, resolution_of
from shardpipe.plan.lengths import moved_up
from shardpipe.schedule import batch_sizes
from shardpipe.selection.checks import (
    check_fills,
    check_sources,
    explain_costly_requests,
    explain_stretched,
)
from shardpipe.selection.filters import presence_in
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.selection.rasters import is_cut_to_size
from shardpipe.selection.whole import explain_whole_reads

BAD_CROP = 0.25  # of an image's area
FEW, SOME, MANY = 0.01, 0.05, 0.25  # shares of the samples

MUCH_WASTE = 0.1  # of all that is computed


def give_advice(run: DryRun, report: dict[str, Any]) -> Iterator[str]:
    total, used, fillers = report["samples"], report["samples_used"], report["fillers"]
    yield from (f"A new run is refused. {refusal}" for refusal in _find_refusals(run))
    if total - used > SOME * total:
        yield f"{1 - used / total:.0%} of the samples are left out. Check the reasons."
    for part in run.parts:
        yield from (
            _advise_on_gaps(part) if part.selection.fields is None else _advise_on_backgrounds(part)
        )
        yield from explain_stretched(part.selection)
        yield from filter(None, [explain_costly_requests(part.selection)])
        yield from explain_whole_reads(part.selection)
    if run.grouping.budget:
        yield from _advise_on_fill(run, report["fill"])
    elif isinstance(run, TrainRun) and "waste" in report:
        yield from _advise_on_waste(run, report["waste"])
    elif isinstance(run, TrainRun):
        yield from batch_sizes.advice(run.plan, run.borders, run.batch_sizes, run.recipe.crop)
    if fillers > SOME * (rows := report["visits"] + fillers):
        yield (
            f"{fillers / rows:.0%} of an epoch's rows are fillers. Mask the loss with "
            'batch["valid"], or use a smaller batch.'
        )
    if run.population.buckets and any(part.crops_picture for part in run.parts):
        yield from _advise_on_fit(run, run.population.buckets)
    elif not run.grouping.splits and all(map(_stacks_pictures, run.parts)):
        yield from _advise_on_sizes(run)


def advise_on_repeats(run: DryRun, steps: range) -> Iterator[str]:
    """Counted over the global batches of some steps."""
    if not isinstance(run, TrainRun) or run.plan.epochs.once_each:
        return
    batches = (batch for step in steps for batch in run.lanes(step))
    samples = (batch.samples[batch.valid] % len(run.population) for batch in batches)
    twice = [len(np.unique(own)) < len(own) for own in samples]
    if (share := sum(twice) / len(twice)) > FEW:
        way_out = "Its bucket has too few other samples: use fewer buckets, or a smaller batch."
        if run.population.budget:
            way_out = "Visits are kept apart only within each pack: use fewer packs in a step."
        elif not run.plan.epochs.has_repeats:
            way_out = "To keep its visits apart, weigh a source with Dataset.repeat()."
        yield f"{share:.0%} of the batches have some sample twice. {way_out}"


def _find_refusals(run: DryRun) -> Iterator[str]:
    """The command shows a run that a stream would refuse, since that helps to mend it."""
    parts, recipe = run.selection.parts, run.recipe
    yield from filter(None, (part.refusal for part in parts))
    try:
        if recipe.decode:
            check_fills(recipe.fields, recipe.crop)
            check_sources(parts, recipe.crop, recipe.flip, skip=True)
    except ShardpipeError as error:
        yield str(error)


def _advise_on_sizes(run: DryRun) -> Iterator[str]:
    used = ((p.manifest, np.flatnonzero(p.picture_counts()).tolist()) for p in run.parts)
    grouping, sizes = run.grouping, len({own.shape(n) for own, numbers in used for n in numbers})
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


def _advise_on_gaps(part: InspectedSource) -> Iterator[str]:
    """With no `fields`: captions and labels that only some samples have."""
    if clips := clip_members(part.manifest):
        yield explain_undecoded_videos(clips)
    members = [e for e in part.manifest.fields if e in part.selection.members]
    sound = one_member(presence_in(part.selection.view), sorted(filter(is_recording, members)))
    others = {FIT_RECORD, *PACKED_BOXES, *clips, *sound}
    groups = [(e,) for e in members if e not in others and not is_spatial(e)]
    for group in filter(None, [sound, *groups]):
        if lacking := part.selection.count_lacking(group):
            extension = ";".join(group)
            yield (
                f'{lacking:,} sample(s) have no "{extension}", and get None for it. Name it in '
                "fields= to leave them out."
            )


def _advise_on_backgrounds(part: InspectedSource) -> Iterator[str]:
    """Of all fields, only boxes may be lacking without the user having said so."""
    used = len(part.selection)
    for name, field in part.selection.decoded_as.items():
        choices = part.selection.members[name]
        if (
            isinstance(field, Boxes)
            and choices
            and (lacking := part.selection.count_lacking(choices)) > MANY * used
        ):
            yield (
                f'{lacking / used:.0%} of the samples have no "{";".join(choices)}", and so are '
                f'backgrounds with no boxes in "{name}". Check that no label files are missing.'
            )


def _stacks_pictures(part: InspectedSource) -> bool:
    """Whether a column needs the main images of a batch to have one size."""
    fields = (part.selection.fields or {}).values()
    stacked = (f.follows_crop and f.collation in (None, "stack") for f in fields)
    crop = part.recipe.crop
    has_own_size = crop.keeps_whole or is_cut_to_size(part.selection, crop)
    return part.crops_picture and not has_own_size and (not fields or any(stacked))


def _advise_on_fit(run: DryRun, buckets: Buckets) -> Iterator[str]:
    population, crop = run.population, run.recipe.crop
    outcomes, used = run.outcomes, len(run.outcomes.visit)
    # By shape alone, as `max_crop` counts: a margin that the crop was asked for is no fault.
    unfit = (area_lost(buckets, population.shapes, population.nearest) > BAD_CROP)[
        population.shape_of[outcomes.visit % len(population)]
    ]
    harm, noun = batch_sizes.bad_fit(crop), batch_sizes.noun_for(buckets)
    if harm and (count := np.count_nonzero(unfit & ~outcomes.moved)) > FEW * used:
        where = "the nearest one" if crop.pads else "their nearest bucket"
        yield (
            f"{count:,} {noun}(s) {harm} even in {where}. Add buckets of their shape, or leave "
            f"them out with max_crop={BAD_CROP}."
        )
    areas = run.population.shapes.astype(np.int64).prod(axis=1)
    order = np.argsort(areas)
    median = order[np.searchsorted(np.cumsum(run.population.counts[order]), len(population) / 2)]
    largest = resolution_of(buckets.tiers[-1])
    typical = "The median {2} is {1}x{0}".format(*run.population.shapes[median][:2], noun)
    if (count := np.count_nonzero(outcomes.enlarged)) > MANY * used:
        way_out = "leave them out with upscale=False"
        if crop.pads:
            way_out = "pad them with Letterbox(enlarge=False)"
        yield (
            f"{count / used:.0%} of the {noun}s are enlarged. {typical}: use a lower resolution, "
            f"add a smaller tier, or {way_out}."
        )
    # `pack --resize` keeps only the centre crop, so any other would change.
    elif crop is center_crop and areas[median] > 4 * largest**2 and not buckets.frames:
        yield (
            f"{typical}, over twice a bucket's size. `shardpipe pack --resize` writes a copy that "
            "is smaller and loads faster."
        )


def _advise_on_fill(run: DryRun, fill: dict[str, Any]) -> Iterator[str]:
    if 1 - fill["share"] <= MUCH_WASTE:
        return
    way_out = f"The median sample has {np.median(run.visit_lengths):,.0f} tokens: raise the budget"
    if MUCH_WASTE * len(run.steps) < 2:
        way_out = "Much of that is the last step, as there are few: use fewer packs in a step"
    yield f"{1 - fill['share']:.0%} of the budget is empty or padding rows. {way_out}."


def _advise_on_waste(run: TrainRun, shares: dict[str, float]) -> Iterator[str]:
    if shares["total"] <= MUCH_WASTE:
        return
    start = f"{shares['total']:.0%} of what is computed is padding and fillers"
    if shares["padding"] >= shares["remainders"]:
        yield f"{start}, mostly because the edges are far apart. Use more edges."
        return
    way_out = "use a smaller batch"
    if run.plan.step_size.sizes != run.batch_sizes:
        way_out += ", or sync_buckets=False"
    fewer = ""
    if len(run.population.edges) > 1:
        halved = 1 - (1 - shares["total"]) * _epoch_cost(run, stride=1) / _epoch_cost(run, stride=2)
        fewer = f" Every second edge alone would give half as many shapes, and waste {halved:.0%}."
    yield (
        f"{start}, mostly from remainders: the buckets have too few samples for whole batches."
        f" To waste less, {way_out}.{fewer}"
    )


def _epoch_cost(run: TrainRun, stride: int) -> float:
    """Of an epoch that keeps only every so many edges, counted from the last."""
    edges = run.population.edges
    kept = np.arange(len(edges))[::-stride][::-1]
    sizes: Ints = np.diff(np.cumsum(run.nearest_sizes())[kept], prepend=0)
    batch, fewer = run.borders.batch[kept], tuple(edges[number] for number in kept)
    sizes = moved_up(sizes, batch, fewer)
    return float((sizes + -sizes % batch) @ np.array(fewer, float))
