"""The fields that describe the main image, and move with it: `Mask` and `Boxes`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from numbers import Integral, Real
from typing import Any, Literal, get_args

from shardpipe.arguments import frozen, replace
from shardpipe.codecs.base import Codec
from shardpipe.codecs.boxes import BoxesIn, Format
from shardpipe.codecs.documents import PartOf
from shardpipe.codecs.mask import Channels, MaskOf
from shardpipe.codecs.objects import Extra, is_mirror, make_target, no_objects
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
from shardpipe.geometry import Geometry, Size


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

    Values are never changed, so a flip does not negate optical flow. For that, and for maps that
    should be interpolated or keep their type, use an `Array`.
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
    def channels_at(self) -> Channels:
        return self.channels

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
    clipped to it. A box with nothing left is dropped, together with its label and its extras.

    Args:
        extensions: The extension of YOLO text, or of JSON, MessagePack, npy, npz or safetensors.
        format: How a box is stored. `"xyxy"` is two corners, and `"xywh"` is COCO's corner and
            size, both in pixels. `"yolo"` is the centre and size, in shares of the image.
        path: Where the boxes are, as for a `Field`: `"objects.bbox"`. The default is the whole of
            a list, or a dict's `boxes`.
        labels: Where the labels are, as whole numbers. The default is the `labels` beside the
            boxes. With none there, or with False, all labels are 0. Boxes that have a key such as
            `category` beside them, and no `labels`, need this argument.
        keypoints: How many keypoints an object has, or 0 for polygons in YOLO text. `pack` records
            it. In other shards, it settles a line that could be either, and gives an image with no
            objects its K, which is otherwise 0.
        extras: What else each target gets, with an entry for each of its boxes.

            - `"masks"` is `uint8[N, H, W]` of 0 and 1. Polygons are moved and then filled as
              pycocotools fills them, and run-length masks go by nearest neighbour. An object that
              has neither is an error in its sample.
            - `"keypoints"` is `float32[N, K, 3]`: x, y and the stored visibility. One that is not
              labelled, or that the crop cuts off, is 0, 0, 0.
            - `"corners"` is `float32[N, 4, 2]`, for oriented boxes. They keep their order and are
              not clipped. An object with only a box gets its corners, and any outline that is not
              four points is an error in its sample.
            - `"crowd"` is `bool[N]`. Only with it do the crowd regions that `pack` keeps apart
              come too, after the other objects.
            - `"area"` is `float32[N]`, in pixels of the uncropped image at its own scale, as
              evaluation needs it. Where none is stored, it is that of the outline or the box.
            - `"index"` is `int64[N]`, the place in the stored list, for values of your own.
        mirror: Each keypoint's partner under a flip, as `[0, 2, 1]` for a nose and two eyes. `pack`
            records it where the labels say. Flipping several keypoints without it is refused.

    In a document of your own, extras lie beside the boxes under COCO's keys `segmentation`,
    `keypoints`, `area` and `iscrowd`, and under `corners`. An array `masks` of `[N, H, W]` serves
    too. The boxes are the same with any extras, so a crop may leave a box whose mask is empty.

    Stored boxes must refer to the upright image, after its EXIF orientation, as labelling tools
    show it. The batch's `affine` leads from that image to the batch's pixels.

    A member that is missing or empty, or boxes that are null, mean an image with no objects. A
    malformed box is an error in its sample, and the message gives its line or its number.

    To mix sources that were packed from YOLO and from COCO labels, give each format a field.
    """

    extensions: str
    _: KW_ONLY
    format: Format
    path: str | None = None
    labels: str | Literal[False] | None = None
    keypoints: int | None = None
    extras: Sequence[Extra] = ()
    mirror: Sequence[int] | None = None

    is_annotation = True

    def __post_init__(self) -> None:
        if self.keypoints is not None:
            whole_number("keypoints", self.keypoints, least=0)
        one_of("format", self.format, "xyxy", "xywh", "yolo")
        check_path("path", self.path)
        if self.labels is not False:
            check_path("labels", self.labels)
        object.__setattr__(self, "extras", _parse_extras(self.extras))
        object.__setattr__(self, "mirror", parse_mirror(self.mirror))
        if self.mirror and "keypoints" not in self.extras:
            raise ShardpipeError('mirror pairs keypoints, so it needs extras=["keypoints"].')
        if self.mirror and self.keypoints not in (None, len(self.mirror)):
            raise ShardpipeError(
                f"mirror lists {len(self.mirror)} keypoint(s), and keypoints={self.keypoints}."
            )
        if self.keypoints == 0 and "keypoints" in self.extras:
            raise ShardpipeError('keypoints=0 says that there are none for extras=["keypoints"].')

    @property
    def required(self) -> bool:
        return False

    @property
    def follows_crop(self) -> bool:
        return True

    @property
    def must_match_ratio(self) -> bool:
        return False

    def absent(self, size: Size | None = None) -> Any:
        geometry = Geometry.whole(size or (1, 1), size or (1, 1))
        return make_target([(no_objects(self.extras, self._count or 0), geometry)], None)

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
        return BoxesIn(
            document, self.format, self.path, self.labels, self._count, self.extras, self.mirror
        )

    @property
    def _count(self) -> int | None:
        return len(self.mirror) if self.mirror else self.keypoints


def with_recorded_keypoints(
    fields: ParsedFields, roles: Mapping[str, Mapping[str, Any]]
) -> ParsedFields:
    """Give each `Boxes` that reads keypoints the count and the mirror that `pack` has recorded."""
    completed = dict(fields)
    for name, field in fields.items():
        if isinstance(field, Boxes) and "keypoints" in field.extras and not field.mirror:
            role = next((roles[e] for e in field.choices if e in roles), {})
            if "keypoints" in role and field.keypoints in (None, role["keypoints"]):
                recorded = {"keypoints": role["keypoints"], "mirror": role.get("mirror")}
                completed[name] = replace(field, **recorded)
    return completed


def parse_mirror(mirror: Any) -> tuple[int, ...] | None:
    if mirror is None:
        return None
    given = mirror.tolist() if hasattr(mirror, "tolist") else mirror
    given = given if isinstance(given, Sequence) else ()
    partners = tuple(int(n) if isinstance(n, Integral) else n for n in given)
    if not is_mirror(partners):
        raise ShardpipeError(
            "mirror lists each keypoint's partner, whose own partner is that keypoint, as "
            f"[0, 2, 1] for a nose and two eyes, not {mirror!r:.200}."
        )
    return partners


def _parse_extras(extras: Any) -> tuple[Extra, ...]:
    """In one order, so that equal fields compare equal."""
    is_several = isinstance(extras, Iterable) and not isinstance(extras, str)
    names = list(extras) if is_several else [extras]
    for name in names:
        one_of("each of extras", name, *get_args(Extra))
    return tuple(name for name in get_args(Extra) if name in names)


def _holds_numbers(extension: str) -> bool:
    codec = codec_for(extension)
    return codec.has_keys or (codec.has_shape and not codec.spatial)
