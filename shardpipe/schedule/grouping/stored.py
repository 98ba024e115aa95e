"""`buckets="stored"`."""

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for
from shardpipe.fields import Choices
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import Population
from shardpipe.schedule.grouping.base import Bucket, Grouping
from shardpipe.schedule.layout import MATCH, Layout


class ByShape(Grouping):
    """A bucket for each stored shape."""

    rule = "stored"

    def member(self, layout: Layout, decode: bool) -> Choices:
        """The picture, unless there is none or `fields` leaves it out. Then the first array."""
        if layout.reads_picture or (layout.picture and not layout.named):
            return layout.picture
        whole = (choices for column, choices in layout.members.items() if MATCH not in column)
        return next(filter(_are_arrays, whole), layout.picture)

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.stored(shape_of, shapes)

    def bucket_of(self, sides: Shape) -> Bucket:
        return Bucket(sides)


def _are_arrays(choices: Choices) -> bool:
    codecs = list(map(codec_for, choices))
    return bool(codecs) and all(codec.has_shape and not codec.spatial for codec in codecs)
