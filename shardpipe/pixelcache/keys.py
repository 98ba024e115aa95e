"""The names of the pixel cache's entries, worked out from the index with no member read."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple, cast

import PIL
import simplejpeg
import torch
from PIL import ImageFile

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.codec import MultiCropCodec, PictureCodec
from shardpipe.codecs.picture.fit import is_scaled_whole
from shardpipe.crops.mosaic import Mosaic
from shardpipe.crops.patch import Patch
from shardpipe.decode.mosaic import UnplacedRecipe
from shardpipe.decode.patches import is_placed_by_index
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Picture
from shardpipe.geometry import Size
from shardpipe.job import ColumnRole, ColumnSpec, Member, Row
from shardpipe.storage.shard import Extent, checksums
from shardpipe.storage.stretches import Content

VERSION = 3  # raise it when an entry's layout changes, or the pixels that an image is scaled to
MAX_SMALL_BYTES = 1 << 20  # a larger member is worth a request of its own


class CachedPicture(NamedTuple):
    """A member of a row whose pixels can be cached."""

    name: bytes  # of its entry, or with `draws_scale` what those of its entries are made from
    member: Member
    codec: PictureCodec
    context: Context
    draws_scale: bool  # each visit does, so it has an entry for each shrink that they ask for

    def name_at(self, shrink: int) -> bytes:
        return self.name[:-1] + bytes([shrink]) if self.draws_scale else self.name

    def shares_decoding(self, other: "CachedPicture") -> bool:
        """Whether both are views that one decoding, and so one reading of an entry, serves."""
        codecs = self.codec, other.codec
        first, second = (c.sharing if isinstance(c, MultiCropCodec) else None for c in codecs)
        return self.name == other.name and first == second


class Keys:
    """Names the entries of one recipe's rows. `data` stands for their samples and buckets.

    Attributes:
        owner: The stream's name in the cache, on which all its ranks and runs agree.
    """

    def __init__(self, recipe: Recipe, data: object) -> None:
        assert recipe.decode
        self._data = _digest(data)
        self._recipe = UnplacedRecipe.like(recipe) if isinstance(recipe.crop, Mosaic) else recipe
        self._settings = recipe.decode
        shaping = _describe_shaping(recipe)
        self._shaping = _digest(shaping).hex()
        fields = [
            (field.choices, isinstance(field, Picture) and (field.size, repr(field.crop)))
            for field in recipe.fields.values()
        ]
        self.owner = _digest(self._data, shaping, recipe.crop.scale_rule, fields).hex()

    def pictures(self, row: Row, target: Size | None) -> dict[ColumnSpec, CachedPicture]:
        if row.has_recorded_crop:  # its crop is that of its stored values, and not its seed's
            return {}
        if not is_placed_by_index(row, target, self._recipe):
            return {}
        pictures, context = {}, None
        # Under another crop, only its own header tells how an image in a list is cropped.
        roles = ColumnRole.VALUE, *[ColumnRole.MATCH] * self._recipe.crop.keeps_whole
        for column, member in row.members.items():
            if not member or column.role not in roles:
                continue
            codec = self._recipe.codec(column.name, member[0])
            if isinstance(codec, PictureCodec):
                context = context or self._context(row, target)
                field = self._recipe.fields.get(column.name)
                own = context._replace(stretch=True) if field and field.stretch else context
                scaling, content = _scaling(codec, own), self._identity(row, member[1])
                name = _digest(self._shaping, row.key, content, scaling, own.stretch)
                pictures[column] = CachedPicture(name, member, codec, own, scaling is None)
        return pictures

    def name_of_small(self, row: Row, small: Mapping[ColumnSpec, Extent]) -> bytes:
        return _digest(VERSION, row.key, [self._identity(row, member) for member in small.values()])

    def _identity(self, row: Row, member: Extent | Content) -> tuple[object, ...]:
        """A member's content. A manifest with no digests vouches for it only in its own place."""
        if not isinstance(member, Extent):  # an image is never read by range
            return len(member), *checksums([cast(bytes, member)])
        return member.size, member.crc, member.digest or (self._data, str(row.url))

    def _context(self, row: Row, target: Size | None) -> Context:
        flipped = bool(row.size) and self._recipe.flips(row.seed)
        target = row.size if isinstance(self._recipe.crop, Patch) else target  # it has its own
        return Context(
            geometry=row.size and target and self._recipe.crop(row.size, target, row.seed, flipped),
            flipped=flipped,
            background=self._settings.background,
            color_profile=self._settings.color_profile,
            seed=row.seed,
            own_crop=self._recipe.crop if self._recipe.crop.keeps_whole else None,
        )


def _scaling(codec: PictureCodec, context: Context) -> object:
    """What fixes an image's scaled size and how it is decoded. None if each visit draws that."""
    if isinstance(codec, MultiCropCodec):
        return codec.scaling()
    if (geometry := context.geometry) is None:
        return context.own_crop.scale_rule if context.own_crop else "as it is"
    if geometry.cuts_first:
        return None
    return geometry.original, geometry.scaled, geometry.may_shrink, is_scaled_whole(geometry)


def small_members(
    row: Row, pictures: Mapping[ColumnSpec, CachedPicture]
) -> dict[ColumnSpec, Extent]:
    """The other members of a row that has cached images, which share one entry."""
    others = ((c, m[1]) for c, m in row.members.items() if pictures and m and c not in pictures)
    in_tars = ((c, e) for c, e in others if isinstance(e, Extent) and not e.shard.held)
    return {c: e for c, e in in_tars if e.size <= MAX_SMALL_BYTES}


def _describe_shaping(recipe: Recipe) -> str:
    """All that shapes an entry's pixels, apart from the image and the size that it is given."""
    assert recipe.decode
    versions = VERSION, torch.__version__, PIL.__version__, simplejpeg.__version__
    kernel = torch.backends.cpu.get_cpu_capability()  # machines may share a disk
    settings = recipe.decode.background, bool(recipe.decode.color_profile)
    return repr((*versions, kernel, *settings, bool(ImageFile.LOAD_TRUNCATED_IMAGES)))


def _digest(*facts: object) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()
