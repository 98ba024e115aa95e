"""What a member becomes: the values of the `fields` argument. Each names the codec to use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec, Shape
from shardpipe.codecs.boxes import BoxesIn, Format, no_boxes
from shardpipe.codecs.documents import Function, PartOf, Undecoded
from shardpipe.codecs.mask import Channels, MaskOf
from shardpipe.codecs.picture.multi_crop import Views, ViewSpec
from shardpipe.codecs.table import CLIP_SUFFIXES, codec_for, is_clip, is_spatial
from shardpipe.codecs.video import VideoCodec, import_pyav
from shardpipe.crops import CropArgument, RandomResizedCrop, crop_of
from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.geometry import MAX_SIDE, Size, parse_size

GEOMETRY_KEYS = ("original_size", "target_size", "crop_top_left")
OWN_KEYS = ("__key__", "__url__", "valid", "flipped", *GEOMETRY_KEYS)
MAX_VIEWS = 1024
MAX_FPS = 10_000

Choices = tuple[str, ...]  # extensions, of which a sample's first is taken
Collate = Literal["list", "stack", "pad"] | Callable[[list[Any]], Any]


@frozen
class BaseField(ABC):
    """What all kinds of field have in common."""

    extensions: str
    stretch = False  # whether it may have another aspect ratio than the main picture
    as_stored = False  # whether the user has said that it follows no crop or flip

    @cached_property
    def choices(self) -> Choices:
        parts = self.extensions.split(";") if isinstance(self.extensions, str) else ()
        return tuple(filter(None, (part.strip(" .").lower() for part in parts)))

    @property
    def is_pattern(self) -> bool:
        """Whether its value is a list of all the members that match."""
        return any("*" in choice for choice in self.choices)

    @property
    def required(self) -> bool:
        """Whether a sample that lacks the member is left out."""
        return not self.is_pattern

    @property
    def follows_crop(self) -> bool:
        """Whether it gets the main picture's scale, crop and flip."""
        return False

    @property
    def own_size(self) -> Size | None:
        """That it is fitted to, apart from the stream's buckets."""
        return None

    @property
    def collation(self) -> Collate | None:
        """None leaves that to the codec."""
        return None if self.required else "list"

    def absent(self) -> Any:
        """Its value in a sample that lacks the member."""
        return None

    def check(self, name: str) -> None:  # noqa: B027 (not every kind has more to check)
        """Refuse extensions that this kind of field cannot read."""

    @abstractmethod
    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        """For the member with an extension, when this is `name` among `fields`."""


@frozen
class Field(BaseField):
    """A field with settings: `fields={"image": "jpg", "caption": Field("json", path="text")}`.

    Args:
        extensions: Of several, as in "jpg;png", a sample gives the first that it has. With a star,
            as in "*.jpg", it gives a list of all that match, such as "0.jpg" and "1.jpg".
        path: Reaches into JSON, MessagePack, npz or safetensors: "meta.captions.0". A sample in
            which it leads nowhere, or to null, is faulty unless the field is optional.
        decode: False gives the member's bytes. A function gets those, and returns the value. It
            runs on the decoding threads, and an exception in it is that sample's fault.
        optional: A sample that lacks the value gets None, instead of being left out.
        collate: How the values become a column. "list" always gives a list, and "stack" always a
            tensor. "pad" adds zeros along axis 0, up to the edge of `Buckets.by` or else the
            longest, and adds the key NAME_length. A function gets the list of values. By default,
            pictures, labels and arrays of one shape are stacked, unless the field is optional or
            has a star, and all else is a list.
        stretch: A second picture shows all that the main one does, though it is stored with
            another aspect ratio, so stretch it over that. Otherwise such a sample is faulty.
        as_stored: An array, or a function's value, that has the main picture's shape comes as it
            is, and any crop or flip of it is up to you. Otherwise the stream refuses it.
    """

    extensions: str
    _: KW_ONLY
    path: str | None = None
    decode: bool | Callable[[bytes], Any] = True
    optional: bool = False
    collate: Collate | None = None
    stretch: bool = False
    as_stored: bool = False

    def __post_init__(self) -> None:
        _check_path("path", self.path)
        _check_collate(self.collate)
        for flag in "optional", "stretch", "as_stored":
            one_of(flag, getattr(self, flag), True, False)
        if not callable(self.decode):
            one_of("decode, unless it is a function,", self.decode, True, False)
        if self.path and not self.decode:
            raise ShardpipeError("path reaches into a decoded member, so it needs decode=True.")
        if self.optional and self.collate == "stack":
            raise ShardpipeError(
                'An optional field may be None, which cannot be stacked. Use collate="pad", which '
                "gives such a row the length 0, or a function."
            )

    @property
    def required(self) -> bool:
        return super().required and not self.optional

    @property
    def is_plain(self) -> bool:
        """Whether its value is what the member's own codec gives."""
        return bool(self.decode) and not callable(self.decode) and self.path is None

    @property
    def follows_crop(self) -> bool:
        return self.is_plain and any(map(is_spatial, self.choices))

    @property
    def collation(self) -> Collate | None:
        return self.collate or super().collation

    def check(self, name: str) -> None:
        if self.path and not callable(self.decode):
            _check_documents(name, self)
        if self.as_stored and self.follows_crop:
            raise ShardpipeError(
                f'fields: "{name}" is a picture, which follows the crop. as_stored=True is for an '
                "array, or for what your own decode= returns."
            )

    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        whole = codec_for(extension) if self.decode else Undecoded()
        if callable(self.decode):
            whole = Function(self.decode)
        return PartOf(whole, self.path, self.optional) if self.path else whole


@frozen
class Mask(BaseField):
    """A field whose values must stay intact: `fields={"image": "jpg", "seg": Mask("seg.png")}`.

    It gets the main picture's scale, crop and flip, by nearest neighbour, and comes as
    `[B, C, H, W]` of the stored values. A palette gives its indices, and 16 bits give `int32`.

    Args:
        extensions: Of a picture, or of an npy with two or three axes. Several are joined by ";",
            and a sample gives the first that it has.
        fill: The value of the padding, such as the label that a loss ignores. `Letterbox` needs it.
            If the stored type cannot hold it, as with -100 in a PNG, the mask gets a wider type.
        channels: "last" for an npy of `[H, W, C]`, or "first" for one of `[C, H, W]`.
        collate, stretch: As for `Field`.
    """

    extensions: str
    _: KW_ONLY
    fill: float | None = None
    channels: Channels = "last"
    collate: Collate | None = None
    stretch: bool = False

    def __post_init__(self) -> None:
        one_of("channels", self.channels, "first", "last")
        one_of("stretch", self.stretch, True, False)
        _check_collate(self.collate)
        fill = 0 if self.fill is None else self.fill
        if not isinstance(fill, Real) or (abs(fill) >= 1 << 53 and abs(fill) != math.inf):
            raise ShardpipeError(f"fill must be a number such as 0 or 255, not {fill!r}.")

    @property
    def follows_crop(self) -> bool:
        return True

    @property
    def collation(self) -> Collate | None:
        return self.collate or super().collation

    def check(self, name: str) -> None:
        if not all(codec_for(extension).maskable for extension in self.choices):
            raise ShardpipeError(
                f'fields: the mask "{name}" must be a picture or an npy: {self.extensions!r}.'
            )

    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        return MaskOf(codec_for(extension), self.fill, self.channels)


@frozen
class Picture(BaseField):
    """A picture with a size, crop and flip of its own, apart from the stream's buckets.

        fields = {"image": "jpg", "style": Picture("ref.jpg", size=224)}
        fields = {"views": Picture("jpg", size=224, crop=RandomResizedCrop(), flip=True, views=2)}

    It comes as `uint8[B, 3, H, W]`. All `Picture` fields of one member share one decoding.

    Args:
        extensions: As for `Field`.
        size: A square's side, or "WIDTHxHEIGHT".
        crop, flip: As for a stream. Each field and each view draws its own, from the sample's seed.
        views: The number of crops to take. The batch then has `uint8[B, views, 3, H, W]`.
    """

    extensions: str
    _: KW_ONLY
    size: int | str
    crop: CropArgument = "center"
    flip: bool = False
    views: int | None = None

    def __post_init__(self) -> None:
        one_of("flip", self.flip, True, False)
        if self.views is not None and whole_number("views", self.views, least=1) > MAX_VIEWS:
            raise ShardpipeError(f"views is at most {MAX_VIEWS:,}, not {self.views:,}.")
        self._spec("")
        is_random = self.flip or self.crop == "random" or isinstance(self.crop, RandomResizedCrop)
        if (self.views or 1) > 1 and not is_random:
            raise ShardpipeError(
                f"All {self.views} views would be the same. Pass crop=RandomResizedCrop(), or take "
                "one view and copy it in a transform."
            )

    @property
    def own_size(self) -> Size:
        return _size(self.size)

    def check(self, name: str) -> None:
        if not all(map(is_spatial, self.choices)):
            raise ShardpipeError(f'fields: "{name}" must be a picture: {self.extensions!r}.')

    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        pictures = {n: field for n, field in fields.items() if isinstance(field, Picture)}
        sharing = [f._spec(n) for n, f in pictures.items() if set(f.choices) == set(self.choices)]
        return Views(self._spec(name), sharing)

    def _spec(self, name: str) -> ViewSpec:
        views = self.views and int(self.views)
        return ViewSpec(name, self.own_size, crop_of(self.crop), bool(self.flip), views)


@frozen
class Boxes(BaseField):
    """Bounding boxes: `fields={"image": "jpg", "targets": Boxes("txt", format="yolo")}`.

    Each row gets `{"boxes": float32[N, 4], "labels": int64[N]}`, as x0, y0, x1, y1 in the batch's
    pixels. Boxes follow the main picture's scale, crop and flip, and are clipped to it. One with
    nothing left drops out with its label. A sample that lacks the member has no boxes.

    Stored boxes refer to the picture as viewers and labelling tools show it, which is after its
    EXIF orientation. The batch's "affine" leads from that picture to the batch's pixels.

    Args:
        extensions: The member: YOLO text, JSON, MessagePack, npy, npz or safetensors.
        format: "xyxy" is two corners, and "xywh" is COCO's corner and size, both in pixels. "yolo"
            is the centre and size, in shares of the picture.
        path: Where the boxes are, as for `Field`: "objects.bbox". Default: the whole of a list, or
            a dict's "boxes".
        labels: Where their labels are, as whole numbers. Default: the "labels" beside the
            boxes. With none, or with False, all labels are 0.
        keypoints: How many follow the box in a line of YOLO text, or 0 for polygons. It is needed
            only where a line could be either.
    """

    extensions: str
    _: KW_ONLY
    format: Format
    path: str | None = None
    labels: str | Literal[False] | None = None
    keypoints: int | None = None

    def __post_init__(self) -> None:
        if self.keypoints is not None:
            whole_number("keypoints", self.keypoints, least=0)
        one_of("format", self.format, "xyxy", "xywh", "yolo")
        _check_path("path", self.path)
        if self.labels is not False:
            _check_path("labels", self.labels)

    @property
    def required(self) -> bool:
        return False

    @property
    def follows_crop(self) -> bool:
        return True

    def absent(self) -> Any:
        return no_boxes()

    def check(self, name: str) -> None:
        if self.path or self.labels:
            _check_documents(name, self)
        elif self.format != "yolo" and not all(map(_holds_numbers, self.choices)):
            raise ShardpipeError(
                f'fields: "{name}" reads {self.extensions!r} as text, which needs format="yolo". '
                "Boxes in pixels are read from JSON or an array."
            )

    def codec(self, extension: str, name: str, fields: "ParsedFields") -> BoxesIn:
        document = codec_for(extension) if _holds_numbers(extension) else None
        return BoxesIn(document, self.format, self.path, self.labels, self.keypoints)


@frozen
class Video(BaseField):
    """A clip, decoded: `fields={"video": Video("mp4", fps=16), "caption": "txt"}`.

    It comes as `uint8[B, 3, T, H, W]`, where T is one of the buckets' `frames`. The batch also gets
    NAME_times, `float64[B, T]`: when each frame is shown, in seconds from the file's first frame.
    The start is drawn from the sample's seed in training, and is the middle in validation. The
    stream's crop and flip apply to all frames alike. A second `Video` field gets the start, crop
    and flip of the first, or of the one named "video". With no `fps`, it gets the frames that are
    on show at that one's times.

    It needs `pip install 'shardpipe[video]'`.

    Args:
        extensions: Of MP4, MOV, MKV, WebM or AVI, or of an animated GIF, PNG, WebP or AVIF. A still
            picture is a clip of one frame, so "mp4;jpg" trains on both.
        fps: Frames are chosen by their timestamps to give this rate, so motion keeps its speed.
            None takes consecutive frames.
        size: A square's side, or "WIDTHxHEIGHT", for a second camera. As in a `Picture`, its middle
            is fitted to that, apart from the stream's crop and flip.
        matrix: "bt601" or "bt709", for a clip that does not say how its colours are stored. By
            default such a clip is BT.601, as in FFmpeg.
    """

    extensions: str
    _: KW_ONLY
    fps: float | None = None
    size: int | str | None = None
    matrix: Literal["bt601", "bt709"] | None = None

    def __post_init__(self) -> None:
        import_pyav(*VideoCodec.imports)
        one_of("matrix", self.matrix, None, "bt601", "bt709")
        if self.size is not None:
            _size(self.size)
        if (fps := self.fps) is None:
            return
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) <= MAX_FPS:
            raise ShardpipeError(
                f"fps must be None, or a number above 0 and up to {MAX_FPS:,}, not {fps!r}."
            )
        object.__setattr__(self, "fps", float(fps))

    @property
    def follows_crop(self) -> bool:
        return self.size is None

    @property
    def own_size(self) -> Size | None:
        return None if self.size is None else _size(self.size)

    def check(self, name: str) -> None:
        if self.is_pattern or not all(is_clip(e) or is_spatial(e) for e in self.choices):
            raise ShardpipeError(
                f'fields: "{name}" must be one clip ({", ".join(CLIP_SUFFIXES)}) or picture: '
                f"{self.extensions!r}."
            )

    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        still, size = is_spatial(extension), self.own_size
        return VideoCodec(self.fps, still=still, size=size, matrix=self.matrix)


FIELD_CLASSES = Field, Mask, Picture, Boxes, Video
Fields = Mapping[str, str | Field | Mask | Picture | Boxes | Video]
ParsedFields = Mapping[str, BaseField]  # by batch key


def has_video(fields: Fields | ParsedFields | None) -> bool:
    """Whether the index must have the shapes of clips."""
    return isinstance(fields, Mapping) and any(isinstance(f, Video) for f in fields.values())


def main_video(fields: ParsedFields) -> str | None:
    """The `Video` field that picks the bucket: the one named "video", or else the first.

    One with a size of its own comes last.
    """
    names = [name for name, field in fields.items() if isinstance(field, Video)]
    return min(names, key=lambda n: (not fields[n].follows_crop, n != "video"), default=None)


def parse_fields(fields: object) -> dict[str, BaseField]:
    """Read the `fields` argument."""
    example = '{"image": "jpg;png", "caption": "txt"}'
    if not isinstance(fields, Mapping):
        raise ShardpipeError(f"fields maps names to extensions, as {example}, not {fields!r}.")
    parsed = {}
    for name, value in fields.items():
        field = value if isinstance(value, BaseField) else Field(value)
        if name in OWN_KEYS:
            raise ShardpipeError(f'fields: "{name}" is a key of every batch. Pick another name.')
        if isinstance(field.extensions, BaseField):
            raise ShardpipeError(
                f'fields: "{name}" has one field inside another. Each takes extensions, such as '
                '"jpg". Do any further work in a transform.'
            )
        if not isinstance(name, str) or not field.choices:
            raise ShardpipeError(
                f"fields: {name!r}: {field.extensions!r} is not of the form {example}."
            )
        if field.collation == "pad" and f"{name}_length" in fields:
            raise ShardpipeError(
                f'fields: padding "{name}" adds the key "{name}_length". Pick another name for it.'
            )
        if isinstance(field, Video) and f"{name}_times" in fields:
            raise ShardpipeError(
                f'fields: the video "{name}" adds the key "{name}_times". Pick another name for it.'
            )
        field.check(name)
        parsed[name] = field
    return parsed


def explain_stretch(name: str, field: BaseField | None, size: Size, main: Size) -> str:
    """Why a member of another aspect ratio cannot follow the main picture, and the ways on."""
    way_out = "If it shows the same, and is only stored squeezed, pass {}(..., stretch=True)"
    if isinstance(field, Video):
        way_out = "Give it a size of its own: Video(..., size=224)"
    elif isinstance(field, Mask):
        way_out = way_out.format("Mask")
    else:
        way_out = f"{way_out.format('Field')}. If it is unrelated, use Picture(..., size=224)"
    return (
        f'"{name}" is {size[1]}x{size[0]}, and would be stretched over a main picture of '
        f"{main[1]}x{main[0]}. {way_out}"
    )


def explain_left_behind(name: str, shape: Shape, main: Size) -> str:
    """Why an array that lies over the main picture is refused, and the ways on."""
    return (
        f'"{name}", of shape {shape}, lies over the picture of {main[1]}x{main[0]}, and would not '
        "follow its crop and flip. An npy follows them as a Mask. To get it as it is, and move it "
        'yourself by "affine" if need be, pass Field(..., as_stored=True).'
    )


def _holds_numbers(extension: str) -> bool:
    codec = codec_for(extension)
    return codec.has_keys or (codec.has_shape and not codec.spatial)


def _check_documents(name: str, field: BaseField) -> None:
    if not all(codec_for(extension).has_keys for extension in field.choices):
        raise ShardpipeError(
            f'fields: "{name}" has a path, which reaches into JSON, MessagePack, npz or '
            f"safetensors, not into {field.extensions!r}."
        )


def _check_collate(collate: object) -> None:
    if not callable(collate):
        one_of("collate, unless it is a function,", collate, None, "list", "stack", "pad")


def _check_path(name: str, path: object) -> None:
    if path is not None and not (isinstance(path, str) and path):
        raise ShardpipeError(f'{name} must be keys joined by dots, as "meta.text", not {path!r}.')


def _size(size: object) -> Size:
    if parsed := parse_size(f"{size}x{size}" if isinstance(size, Integral) else size):
        return parsed
    raise ShardpipeError(
        f'size must be a number such as 224, or "WIDTHxHEIGHT", with sides from 1 to {MAX_SIDE}, '
        f"not {size!r}."
    )
