"""The fields that describe the main image, and move with it: `Mask` and `Boxes`."""

import math
from dataclasses import KW_ONLY
from numbers import Real
from typing import Any, Literal

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec
from shardpipe.codecs.boxes import BoxesIn, Format, no_boxes
from shardpipe.codecs.documents import PartOf
from shardpipe.codecs.mask import Channels, MaskOf
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.fields.base import (
    BaseField,
    Collate,
    ParsedFields,
    check_collate,
    check_documents,
    check_path,
)


@frozen
class Mask(BaseField):
    """A segmentation mask, a depth map or any other map whose values must stay as they are.

        fields = {"image": "jpg", "labels": Mask("seg.png", fill=255)}

    It gets the main image's scale, crop and flip by nearest neighbour, whatever size it is stored
    at. It comes as `[B, C, H, W]`, with its stored values and channels.

    Args:
        extensions: The extension of an image, or of an npy with two or three axes. With several,
            joined by `;`, the first that a sample has is read.
        path: The name of the array inside an npz or safetensors: `Mask("npz", path="depth")`.
        fill: The value of the padding, such as the label that your loss ignores. `Letterbox`
            requires it. If the stored type cannot hold it, as with -100 in a PNG, the mask gets a
            wider type.
        channels: `"last"` for an npy of `[H, W]` or `[H, W, C]`, and `"first"` for one of
            `[C, H, W]`. C may be 0. It may also differ between samples, which makes the column a
            list.
        collate: How the values become a column of the batch, as for a `Field`.
        stretch: Stretch the mask over the main image. Without it, a mask whose aspect ratio differs
            by more than 1% and a pixel's rounding is refused.

    A palette image gives its indices, and a 16-bit image gives `int32`. So read a depth map as
    `Mask("depth.png", fill=0)`: as a plain image, it would have only 8 bits. A TIFF whose extra
    bands or pages would be lost is an error in its sample.

    Values are never changed, so a flip does not negate optical flow. Do that in the rows where
    `flipped` is True.
    """

    extensions: str
    _: KW_ONLY
    path: str | None = None
    fill: float | None = None
    channels: Channels = "last"
    collate: Collate | None = None
    stretch: bool = False

    is_annotation = True
    stretch_advice = (
        "If it shows the same, and is only stored squeezed, pass Mask(..., stretch=True)"
    )

    def __post_init__(self) -> None:
        check_path("path", self.path)
        one_of("channels", self.channels, "first", "last")
        one_of("stretch", self.stretch, True, False)
        check_collate(self.collate)
        fill = 0 if self.fill is None else self.fill
        if not isinstance(fill, Real) or (abs(fill) >= 1 << 53 and abs(fill) != math.inf):
            raise ShardpipeError(f"fill must be a number such as 0 or 255, not {fill!r}.")

    @property
    def follows_crop(self) -> bool:
        return True

    @property
    def must_match_ratio(self) -> bool:
        # Of several arrays, the index has the shape of only one. The decoder checks the others.
        return super().must_match_ratio and not self.path

    @property
    def lacks_fill(self) -> bool:
        return self.fill is None

    @property
    def collation(self) -> Collate | None:
        return self.collate or super().collation

    def check(self, name: str) -> None:
        codecs = map(codec_for, self.choices)
        if not all(codec.has_tensors if self.path else codec.maskable for codec in codecs):
            raise ShardpipeError(
                f'fields: the mask "{name}" must be a picture or an npy, or with path= an array '
                f"inside npz or safetensors: {self.extensions!r}."
            )

    def codec(self, extension: str, name: str, fields: ParsedFields) -> Codec:
        whole = codec_for(extension)
        return MaskOf(
            PartOf(whole, self.path, False) if self.path else whole, self.fill, self.channels
        )


@frozen
class Boxes(BaseField):
    """Bounding boxes and their labels, which move with the main image.

        fields = {"image": "jpg", "targets": Boxes("txt", format="yolo")}

    The column is a list, with `{"boxes": float32[N, 4], "labels": int64[N]}` for each row. A box is
    x0, y0, x1, y1 in the batch's pixels. Boxes get the main image's scale, crop and flip, and are
    clipped to it. A box with nothing left is dropped, together with its label.

    Args:
        extensions: The extension of YOLO text, or of JSON, MessagePack, npy, npz or safetensors.
        format: How a box is stored. `"xyxy"` is two corners, and `"xywh"` is COCO's corner and
            size, both in pixels. `"yolo"` is the centre and size, in shares of the image.
        path: Where the boxes are, as for a `Field`: `"objects.bbox"`. The default is the whole of
            a list, or a dict's `boxes`.
        labels: Where the labels are, as whole numbers. The default is the `labels` beside the
            boxes. With none there, or with False, all labels are 0. Boxes that have a key such as
            `category` beside them, and no `labels`, need this argument.
        keypoints: How many keypoints follow the box in a line of YOLO text, or 0 for polygons. It
            is needed only where a line could be either.

    Stored boxes must refer to the upright image, after its EXIF orientation, as labelling tools
    show it. The batch's `affine` leads from that image to the batch's pixels.

    A member that is missing or empty, or boxes that are null, mean an image with no objects. A
    malformed box is an error in its sample, and the message gives its line or its number.
    """

    extensions: str
    _: KW_ONLY
    format: Format
    path: str | None = None
    labels: str | Literal[False] | None = None
    keypoints: int | None = None

    is_annotation = True

    def __post_init__(self) -> None:
        if self.keypoints is not None:
            whole_number("keypoints", self.keypoints, least=0)
        one_of("format", self.format, "xyxy", "xywh", "yolo")
        check_path("path", self.path)
        if self.labels is not False:
            check_path("labels", self.labels)

    @property
    def required(self) -> bool:
        return False

    @property
    def follows_crop(self) -> bool:
        return True

    @property
    def must_match_ratio(self) -> bool:
        return False

    def absent(self) -> Any:
        return no_boxes()

    def check(self, name: str) -> None:
        if self.path or self.labels:
            check_documents(name, self)
        elif self.format != "yolo" and not all(map(_holds_numbers, self.choices)):
            raise ShardpipeError(
                f'fields: "{name}" reads {self.extensions!r} as text, which needs format="yolo". '
                "Boxes in pixels are read from JSON or an array."
            )

    def codec(self, extension: str, name: str, fields: ParsedFields) -> BoxesIn:
        document = codec_for(extension) if _holds_numbers(extension) else None
        return BoxesIn(document, self.format, self.path, self.labels, self.keypoints)


def _holds_numbers(extension: str) -> bool:
    codec = codec_for(extension)
    return codec.has_keys or (codec.has_shape and not codec.spatial)
