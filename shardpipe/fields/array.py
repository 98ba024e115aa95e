"""`Array`: a raster or a volume that keeps its type and channels as it follows the crop."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, Literal

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.arrays import Ints
from shardpipe.codecs.mask import Channels
from shardpipe.codecs.raster.codec import RasterCodec
from shardpipe.codecs.raster.files import channel_axis, import_extra
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.fields.base import BaseField, ParsedFields


@frozen
class Array(BaseField):
    """A raster or a volume of any type and channels, which follows the crop and the flip.

        fields = {"image": Array("tif")}  # 13 bands of uint16
        fields = {"image": "jpg", "flow": Array("flow.npy", vectors=True)}
        fields = {"image": "jpg", "depth": Array("depth.png", resize="nearest", fill=0)}

    It comes as `[B, C, H, W]` or `[B, C, D, H, W]`, in its stored type. It is the main image if it
    is named `image`, or if no other field is an image.

    Args:
        extensions: The extension of an npy, a TIFF, a PNG or another image. With several, joined
            by `;`, the first that a sample has is read. With `decode`, it may be any.
        channels: `"last"` for an array of `[H, W, C]` or `[D, H, W, C]`, `"first"` for one of
            `[C, H, W]` or `[C, D, H, W]`, and None for one with no such axis, which gets C = 1.
            So does an array that has only the axes which are cut, such as `[H, W]`.
        resize: `"bilinear"` is antialiased, and rounds whole numbers. `"nearest"` invents no
            value, so use it for labels, and for a map in which some value means "unknown".
        vectors: The values are displacements in the array's own pixels, as in optical flow, with x
            in channel 0 and y in channel 1. They are scaled with the array, and a flip negates x.
            A third channel is resized like any other.
        fill: The value of the padding, which the stored type must hold. The default is 0, but with
            `resize="nearest"` there is none, since any value could be a class.
        decode: A function that gets the member's bytes, with any `.gz` still zipped, and returns an
            array. It runs on several decoding threads at once, and an exception in it is an error
            in that sample.

    **Crops.** A crop of two axes moves the last two, and leaves a volume its depth. Beside a main
    image, the array may be stored at another size, but must have its aspect ratio. Under a `Patch`
    or tiles of three axes, all arrays must have the same sides.

    **Images** say themselves where their channels are, and are turned upright. A palette gives
    its indices. TIFF, and PNG with several channels of 16 bits, need
    `pip install 'shardpipe[tiff]'`. Of a TIFF, the first series is read at its full size. Its
    pages are channels, or the depth if it has bands too, `channels` is None, or three axes are cut.
    A NumPy array that tifffile saved with no word of its axes is read like an npy.

    **Buckets** go by the shapes in the index, which has those of npy and of images. A main array
    in another format, such as NIfTI, works with `Patch` or with no buckets.
    """

    extensions: str
    _: KW_ONLY
    channels: Channels | None = "last"
    resize: Literal["bilinear", "nearest"] = "bilinear"
    vectors: bool = False
    fill: float | None = None
    decode: Callable[[bytes], Any] | None = None

    stretch_advice = "Check its channels=, or store it with the main picture's aspect ratio"

    def __post_init__(self) -> None:
        one_of("channels", self.channels, "first", "last", None)
        one_of("resize", self.resize, "bilinear", "nearest")
        one_of("vectors", self.vectors, True, False)
        if self.fill is not None and not isinstance(self.fill, Real):
            raise ShardpipeError(f"fill must be a number such as 0 or 255, not {self.fill!r}.")
        if self.decode is not None and not callable(self.decode):
            raise ShardpipeError(
                f"An Array's decode is a function from bytes to an array, not {self.decode!r}."
            )

    @property
    def channels_at(self) -> Channels | None:
        return self.channels

    @property
    def has_own_decoder(self) -> bool:
        return self.decode is not None

    @property
    def follows_crop(self) -> bool:
        return True

    @property
    def must_match_ratio(self) -> bool:
        return False  # its codec checks that, since a TIFF or a decoder may give another shape

    @property
    def lacks_fill(self) -> bool:
        return self.fill is None and self.resize == "nearest"

    def check(self, name: str) -> None:
        if self.is_pattern or not (self.decode or all(codec_for(e).maskable for e in self.choices)):
            raise ShardpipeError(
                f'fields: the array "{name}" must be one npy, TIFF or other image: '
                f"{self.extensions!r}. For another format, pass Array(..., decode=function)."
            )
        if not self.decode and any(e.endswith(("tif", "tiff")) for e in self.choices):
            import_extra("tifffile")  # now, since a fork may come while threads decode

    def codec(self, extension: str, name: str, fields: ParsedFields) -> RasterCodec:
        nearest, fill = self.resize == "nearest", self.fill
        return RasterCodec(name, extension, self.channels, nearest, self.vectors, fill, self.decode)

    def check_sizes_are_indexed(self) -> None:
        """For a main array, where buckets resize."""
        if not all(codec_for(extension).has_shape for extension in self.choices):
            raise ShardpipeError(
                f"Buckets go by the sizes in the index, which has none for {self.extensions!r}. "
                "Store the arrays as npy, or cut them with crop=Patch(...) and no buckets."
            )

    def as_pictures(self, shapes: Ints) -> Ints:
        """A manifest's table of shapes, with each cut down to its height and width."""
        table = np.zeros_like(shapes)
        for rank in 2, 3, 4:
            if (rows := shapes[:, 0] == rank).any():
                end = rank + (channel_axis((0,) * rank, self.channels) != rank - 1)
                table[rows, 0], table[rows, 1:3] = 2, shapes[rows, end - 2 : end]
        return table


def main_array(fields: ParsedFields) -> str | None:
    """The `Array` that picks the bucket and the crop, if no image or video does."""
    if any(field.has_frames for field in fields.values()):
        return None
    names = [n for n, f in fields.items() if f.required and f.follows_crop and not f.is_annotation]
    main = min(names, key=lambda n: (n != "image", isinstance(fields[n], Array)), default=None)
    return main if main is not None and isinstance(fields[main], Array) else None
