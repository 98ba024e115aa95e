"""What an entry holds of an image, and what one visit needs of that.

An entry holds the last step that all visits have in common. Most crops scale the whole image and
then cut it, so the entry is the scaled image. The others scale only what they cut, so the entry is
the image as the decoder gives it, and a visit reads the rows that it needs.

The decoder shrinks a large JPEG by as much as a visit's box allows, which changes the pixels. So
where visits draw their scale, an image gets an entry for each shrink, once a visit asks for it.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture import fit
from shardpipe.codecs.picture.codec import MultiCropCodec, PictureCodec
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.pixels import Decoding, Pixels
from shardpipe.geometry import Geometry, Size
from shardpipe.pixelcache.entries import Entries, Entry
from shardpipe.pixelcache.keys import CachedPicture

SHRINKS = 1, 2, 4, 8

_PLAIN = ""  # in place of a field's name, for an image that follows the stream's crop
_LABEL = struct.Struct("<IIB?2x")  # the image's `Header`


class CachedDecoding(NamedTuple):
    """One decoding of an image, as the cache stands in for it."""

    name: bytes  # of the entry
    header: Header
    views: dict[str, list[Geometry]]  # all that the decoding serves, by field
    shrink: int
    is_scaled: bool  # the entry is the scaled, upright image, and not the decoder's
    shape: tuple[int, int, int]  # of the entry
    rows: tuple[int, int]  # where those that are needed start and stop

    @classmethod
    def plan(cls, picture: CachedPicture, header: Header) -> "CachedDecoding":
        """Raises `ValueError` for an image that cannot follow the main one."""
        views = picture.codec.geometries_by_field(header.upright, picture.context)
        if _PLAIN in views and fit.is_kept_as_stored(header, views[_PLAIN][0]):
            views = {_PLAIN: [Geometry.whole(header.upright, header.upright)]}  # as `plan_picture`
        every = [geometry for own in views.values() for geometry in own]
        own = views[_field_of(picture.codec)][0]
        shrink = fit.shrink_for(header, every)
        if is_scaled := not picture.draws_scale and fit.is_scaled_whole(own):
            size, rows = own.scaled, (0, own.scaled[0])
        else:
            size = -(-header.height // shrink), -(-header.width // shrink)
            rows = fit.rows_for(header, every, shrink)
        return cls(picture.name_at(shrink), header, views, shrink, is_scaled, (*size, 3), rows)

    @property
    def label(self) -> bytes:
        return _LABEL.pack(*self.header)

    def geometries_of(self, codec: PictureCodec) -> list[Geometry]:
        return self.views[_field_of(codec)]

    def decode(self, data: bytes, context: Context) -> Pixels:
        """All of the entry's pixels. Raises `ValueError` if they would not suit every visit."""
        decoding = Decoding(data, self.header, self.shrink, context)
        if self.is_scaled:
            return fit.scale_whole(decoding.run(), self.header, self.shape[:2])
        # Pillow would read past a blemish, but at another scale than a visit that stops above it.
        return (decoding.run_shrunk() if self.header.plain_jpeg else decoding.run()).pixels

    def read(self, entry: Entry) -> Pixels | None:
        """The entry's pixels, of which only `rows` are filled. None if those are damaged."""
        (start, stop), row_bytes = self.rows, 3 * self.shape[1]
        content = entry.read(start * row_bytes, stop * row_bytes)
        return None if content is None else content.reshape(self.shape)

    def plan_fit(self, geometry: Geometry, out: Pixels) -> Callable[[Pixels], None]:
        """The call that makes one view from the entry's pixels."""
        if self.is_scaled:
            return partial(fit.cut_scaled, geometry=geometry, out=out)
        return fit.plan_fit(self.header, geometry, self.shrink, out)


def find_entry(
    entries: Entries, picture: CachedPicture
) -> tuple[CachedDecoding | None, Entry | None]:
    """The visit, if any entry of the image tells its header, and the entry that it needs."""
    for shrink in SHRINKS if picture.draws_scale else SHRINKS[:1]:
        if entry := entries.find(name := picture.name_at(shrink)):
            with suppress(ValueError):  # which is reported where the member is decoded
                visit = CachedDecoding.plan(picture, Header(*_LABEL.unpack(entry.label)))
                return visit, entry if visit.name == name else entries.find(visit.name)
    return None, None


def entry_name(entries: Entries, picture: CachedPicture, main_size: Size | None) -> bytes:
    """The entry that a visit needs. With none to tell, the image is taken for one like the main."""
    if not picture.draws_scale:
        return picture.name
    visit, _ = find_entry(entries, picture)
    if not visit and main_size:
        is_jpeg = picture.member[0].lower().endswith(("jpg", "jpeg"))
        visit = CachedDecoding.plan(picture, Header(*main_size, orientation=1, plain_jpeg=is_jpeg))
    return visit.name if visit else picture.name_at(1)


def _field_of(codec: PictureCodec) -> str:
    return codec.spec.name if isinstance(codec, MultiCropCodec) else _PLAIN
