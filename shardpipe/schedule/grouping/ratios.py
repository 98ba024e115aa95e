"""The buckets that pictures and clips are fitted to."""

import json

import numpy as np

from shardpipe.codecs.base import Shape
from shardpipe.errors import ShardpipeError
from shardpipe.fields import Choices, ParsedFields
from shardpipe.plan.buckets import Buckets, nearest, refusals, tier_numbers, tier_spans
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.population import Population
from shardpipe.schedule.grouping.base import Bucket, Grouping, Refusals
from shardpipe.schedule.layout import Layout


class ByAspectRatio(Grouping):
    """Pictures go to the size that is nearest in aspect ratio, and are fitted to it.

    Clips first get the longest frame count that they can fill.
    """

    resizes = True

    def __init__(self, fields: ParsedFields, buckets: Buckets) -> None:
        super().__init__(fields)
        if self.videos and not buckets.frames:
            raise ShardpipeError(
                f'The video "{next(iter(self.videos))}" needs buckets with frame counts, such as '
                "Buckets.for_resolution(256, frames=[17, 33])."
            )
        if buckets.frames and not self.videos:
            raise ShardpipeError(
                "The buckets have frames, and no field is a Video. Pass one, such as "
                'fields={"video": Video("mp4", fps=16)}.'
            )
        self._buckets, self._tier_of = buckets, tier_numbers(buckets).tolist()
        self.tiers = tuple(dict.fromkeys(buckets.tiers))
        sizes = [buckets.sizes[span] for span in tier_spans(buckets)]
        settings = [sizes, buckets.upscale, buckets.max_crop, *buckets.frames]
        self.rule = f"{len(buckets)} sizes, {derive(json.dumps(settings)):016x}"

    def member(self, layout: Layout, decode: bool) -> Choices:
        return layout.picture

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.resized(shape_of, shapes[:, 1:3], self._buckets, self._frames(shapes))

    def bucket_of(self, sides: Shape) -> Bucket:
        return self.bucket(int(self._nearest(np.array([[0, *sides]]))[0]))

    def bucket(self, number: int) -> Bucket:
        frames = self._buckets.frames[number] if self.videos else None
        return Bucket(number, self._buckets.sizes[number], self._tier_of[number], frames)

    def refusals(self, shapes: Ints) -> Refusals:
        too_short = self._too_short(shapes) if self.videos else {}
        return too_short | refusals(self._buckets, shapes[:, 1:3], self._nearest(shapes))

    def _too_short(self, shapes: Ints) -> Refusals:
        """Clips are made stills only if nothing else is asked for, as with frames=[1]."""
        counts, is_clip = set(self._buckets.frames), shapes[:, 0] > 2
        least, fps = min(counts - {1}, default=1), next(iter(self.videos.values())).fps
        rate = f" at {fps:g} fps" if fps else ""
        short = shapes[:, 3] < least
        return {
            f"it is too short for {least:,} frames{rate}": is_clip & short,
            "it is a picture, and frames= has no 1": ~is_clip & np.bool_(1 not in counts),
        }

    def _nearest(self, shapes: Ints) -> Ints:
        return nearest(self._buckets, shapes[:, 1:3], self._frames(shapes))

    def _frames(self, shapes: Ints) -> Ints | None:
        return shapes[:, 3] if self.videos else None
