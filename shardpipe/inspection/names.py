"""The shape and the name of each bucket, whatever the grouping."""

import numpy as np

from shardpipe.codecs.table import codec_for
from shardpipe.codecs.video import VideoCodec
from shardpipe.plan.population import Population
from shardpipe.schedule.selection import Selection


def bucket_shapes(population: Population, selection: Selection) -> list[list[int] | None]:
    """(height, width) or a stored shape, or None where samples of any shape may meet."""
    if population.buckets:
        return [list(size) for size in population.buckets.sizes]
    if population.edges or not (selection.grouping.splits or selection.grouping.measured):
        return [None] * population.bucket_count
    used = np.flatnonzero(population.counts)
    firsts = used[np.unique(population.nearest[used], return_index=True)[1]]
    return [sides[:rank] for rank, *sides in population.shapes[firsts].tolist()]


def bucket_name(selection: Selection, number: int, shape: list[int] | None) -> str:
    """Such as "448x256", "448x256x33" for 33 frames, "(4, 32, 56)" or "up to 512"."""
    grouping = selection.grouping
    bucket = grouping.bucket(number)
    if shape is None:
        return "all" if bucket.edge is None else f"up to {bucket.edge:,}"
    if bucket.frames:
        return f"{shape[1]}x{shape[0]}x{bucket.frames}"
    if grouping.measured:
        return codec_for(selection.members[grouping.measured][0]).describe(tuple(shape))
    codec = VideoCodec() if grouping.videos else codec_for(selection.shaped[0])
    return codec.describe(tuple(shape))
