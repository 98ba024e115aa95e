"""One source of a dry run, and the picture that is shown of its samples."""

from functools import cached_property

from shardpipe.codecs.table import is_spatial
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Choices, Picture, has_video
from shardpipe.geometry import Geometry
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import tally
from shardpipe.schedule.layout import has_only_views
from shardpipe.schedule.selection import Selection


class Part:
    """The samples of one manifest. They have the selection's numbers."""

    def __init__(self, selection: Selection, recipe: Recipe) -> None:
        self.selection, self.manifest, self.recipe = selection, selection.manifest, recipe

    @cached_property
    def picture(self) -> Choices:
        """The one to show: the main picture or, without one, that of the first `Picture` field."""
        if self.crops_picture:
            return self.selection.shaped
        own = (name for name, field in self.recipe.fields.items() if isinstance(field, Picture))
        return next(filter(None, map(self.selection.members.get, own)), ())

    @cached_property
    def crops_picture(self) -> bool:
        """Whether there is a main picture, which gets the stream's crop and flip."""
        shaped, fields = self.selection.shaped, self.recipe.fields
        is_picture = any(map(is_spatial, shaped)) or bool(shaped and has_video(fields))
        return is_picture and not has_only_views(fields)

    def picture_counts(self) -> Ints:
        """How many samples have each of the manifest's shapes, as their `picture`'s."""
        sides = self.manifest.shape_sides
        counts: Ints = tally(self._picture_shapes, len(sides)) * sides[:, :2].all(axis=1)
        return counts  # without the samples that lack one

    def stored(self, samples: Ints) -> Ints:
        """The manifest's numbers for samples."""
        return self.selection.view.numbers(samples)

    def geometry(self, sample: int, bucket: int, seed: int) -> Geometry:
        """Of a sample's `picture`, as the stream would crop and flip it on one visit."""
        height, width = self.manifest.shape_sides[self._picture_shapes[sample], :2].tolist()
        size = max(1, height), max(1, width)
        if not self.crops_picture:
            return Geometry.whole(size, size)
        target = self.selection.grouping.bucket(bucket).target or size
        return self.recipe.crop(size, target, seed, self.recipe.flips(seed))

    @cached_property
    def _picture_shapes(self) -> Ints:
        selection = self.selection
        if self.picture == selection.shaped and selection.shape_of is not None:
            return selection.shape_of
        return selection.shapes_of(self.picture)
