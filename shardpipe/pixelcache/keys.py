"""The names of the pixel cache's entries, worked out from the index with no member read."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import PIL
import simplejpeg
import torch
from PIL import ImageFile

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture import PictureCodec
from shardpipe.codecs.picture.fit import is_scaled_whole
from shardpipe.codecs.picture.multi_crop import Views
from shardpipe.decode.recipe import Recipe
from shardpipe.geometry import Geometry, Size
from shardpipe.job import Member, Row
from shardpipe.manifest.format import VISIT_COLUMN
from shardpipe.selection.layout import MATCH
from shardpipe.storage.shard import Extent, checksums

VERSION = 2  # raise it when an entry's layout changes, or the pixels that a picture is scaled to
MAX_SMALL_BYTES = 1 << 20  # a larger member is worth a request of its own


class CachedPicture(NamedTuple):
    """A member of a row whose pixels can be cached."""

    name: bytes  # of its entry
    member: Member
    codec: PictureCodec
    context: Context


def shaping(recipe: Recipe) -> str:
    """All that shapes an entry's pixels, apart from the picture and the size that it is given."""
    assert recipe.decode
    versions = VERSION, torch.__version__, PIL.__version__, simplejpeg.__version__
    kernel = torch.backends.cpu.get_cpu_capability()  # machines may share a disk
    settings = recipe.decode.background, bool(recipe.decode.color_profile)
    return repr((*versions, kernel, *settings, bool(ImageFile.LOAD_TRUNCATED_IMAGES)))


def digest(*facts: object) -> bytes:
    return hashlib.blake2b(ascii(facts).encode(), digest_size=16).digest()


class Keys:
    """Names the entries of one recipe's rows. `data` stands for the dataset that they come from."""

    def __init__(self, recipe: Recipe, data: bytes) -> None:
        assert recipe.decode
        self._data = data
        self._recipe, self._settings = recipe, recipe.decode
        self._shaping = digest(shaping(recipe)).hex()

    def names(self, row: Row, target: Size | None) -> dict[bytes, list[str]]:
        """The entries that can serve a row, each with the columns that it stands for."""
        names: dict[bytes, list[str]] = {}
        pictures = self.pictures(row, target)
        for column, picture in pictures.items():
            names.setdefault(picture.name, []).append(column)
        if small := small_members(row, pictures):
            names[self.name_of_small(row, small)] = list(small)
        return names

    def pictures(self, row: Row, target: Size | None) -> dict[str, CachedPicture]:
        """By column."""
        if VISIT_COLUMN in row.members:  # its crop is that of its stored values, and not its seed's
            return {}
        pictures, context = {}, None
        for column, member in row.members.items():
            if not member or MATCH in column:
                continue
            codec = self._recipe.codec(column, member[0])
            if isinstance(codec, PictureCodec):
                context = context or self._context(row, target)
                if scaling := _scaling(codec, context.geometry):
                    field, content = self._recipe.fields.get(column), self._identity(row, member[1])
                    own = context._replace(stretch=bool(field and field.stretch))
                    name = digest(self._shaping, row.key, content, scaling, own.stretch)
                    pictures[column] = CachedPicture(name, member, codec, own)
        return pictures

    def name_of_small(self, row: Row, small: Mapping[str, Extent]) -> bytes:
        return digest(VERSION, row.key, [self._identity(row, member) for member in small.values()])

    def _identity(self, row: Row, member: Extent | bytes) -> tuple[object, ...]:
        """A member's content. A manifest with no digests vouches for it only in its own place."""
        if isinstance(member, bytes):
            return len(member), *checksums([member])
        return member.size, member.crc, member.digest or (self._data, str(row.url))

    def _context(self, row: Row, target: Size | None) -> Context:
        flipped = bool(row.size) and self._recipe.flips(row.seed)
        return Context(
            geometry=row.size and target and self._recipe.crop(row.size, target, row.seed, flipped),
            flipped=flipped,
            background=self._settings.background,
            color_profile=self._settings.color_profile,
            seed=row.seed,
        )


def _scaling(codec: PictureCodec, geometry: Geometry | None) -> object:
    """What fixes a picture's scaled size and how it is decoded. None if each visit draws that."""
    if isinstance(codec, Views):
        return codec.scaling()
    if geometry is None:
        return "as it is"
    scaled, is_whole = geometry.scaled, is_scaled_whole(geometry)
    if is_whole or (scaled == geometry.original and not geometry.cuts_first):
        return geometry.original, scaled, geometry.may_shrink, is_whole
    return None


def small_members(row: Row, pictures: Mapping[str, CachedPicture]) -> dict[str, Extent]:
    """The other members of a row that has cached pictures, which share one entry."""
    others = ((c, m[1]) for c, m in row.members.items() if pictures and m and c not in pictures)
    return {c: e for c, e in others if isinstance(e, Extent) and e.size <= MAX_SMALL_BYTES}
