"""Opens the pixel cache for a stream, under a name that all its ranks and runs agree on."""

from collections.abc import Callable

from shardpipe.codecs.picture.views import scale_rule
from shardpipe.decode.cache_keys import Keys, digest, shaping
from shardpipe.decode.cached import PixelCache
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Picture
from shardpipe.storage.cache.entries import Entries
from shardpipe.storage.cache.quota import Quota


def in_default_cache(owner: str) -> Entries:
    return Entries(Quota.measure(None, None), owner)


def pixel_cache(
    recipe: Recipe,
    data: Callable[[], object] = tuple,
    entries: Callable[[str], Entries] = in_default_cache,
) -> PixelCache | None:
    """None unless the recipe asks for one. `data` names the samples and their buckets."""
    if not (recipe.decode and recipe.decode.cache):
        return None
    fields = [
        (field.choices, isinstance(field, Picture) and (field.size, repr(field.crop)))
        for field in recipe.fields.values()
    ]
    origin = digest(data())
    owner = digest(origin, shaping(recipe), scale_rule(recipe.crop), fields)
    return PixelCache(entries(owner.hex()), Keys(recipe, origin))
