"""Pictures. Format and size come from the bytes, never from the extension.

pixels    a picture's bytes to RGB, as stored
jpeg_top  the same for a JPEG, down to the last row that a crop needs
depth     its numbers, by the depth that its file declares
profile   its colours, from an embedded profile to sRGB
fit       decoded, scaled, turned upright and cropped
views     the codec of a `Picture` field, which has crops of its own
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape, Unstackable
from shardpipe.codecs.picture.header import picture_header
from shardpipe.geometry import Geometry, Size


class PictureCodec(Codec):
    """A picture, as upright RGB: `uint8[3, height, width]`, with the channels last in memory."""

    name = "picture"
    has_shape = spatial = stacks = maskable = True
    imports = ("shardpipe.codecs.picture.fit",)

    def probe(self, data: bytes) -> Shape:
        return picture_header(data).upright

    def decode(self, data: bytes, context: Context) -> NDArray[np.uint8]:
        from shardpipe.codecs.picture.fit import fit_picture

        return self.view(fit_picture(data, context))

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        """One for each view that is made of a picture of this size."""
        return [context.geometry_for(size)]

    def decoded_for(self, size: Size, context: Context) -> list[Geometry]:
        """All that one decoding serves, which says how far the decoder may shrink the picture."""
        return self.geometries(size, context)

    def collate(self, values: list[Any]) -> Any:
        from shardpipe.codecs.tensors import first_odd_shape

        column = super().collate(values)
        if isinstance(column, list) and (row := first_odd_shape(column)):
            raise Unstackable(row)
        return column

    def check(self, data: bytes) -> None:
        from shardpipe.codecs.picture.pixels import decode_pixels

        # At its smallest scale, which still reads all of a JPEG's data.
        decode_pixels(data, picture_header(data), (1, 1), Context())

    def decode_only(self, data: bytes, context: Context) -> None:
        from shardpipe.codecs.picture.fit import decode_for

        header = picture_header(data)
        decode_for(data, header, self.geometries(header.upright, context), context)

    def describe(self, shape: Shape) -> str:
        return f"{shape[1]}x{shape[0]}"

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape | None:
        return (*size, 3) if size else None

    def view(self, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return buffer.swapaxes(-1, -2).swapaxes(-2, -3)

    def stored_values(self, data: bytes) -> NDArray[Any]:
        from shardpipe.codecs.picture.colour import stored_values
        from shardpipe.codecs.picture.pixels import load_picture, upright

        header = picture_header(data)
        with load_picture(data, header) as image:
            return upright(stored_values(image), header.orientation)
