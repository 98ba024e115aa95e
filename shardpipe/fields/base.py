"""What the rest of the code may ask of any field, and `Field`, the plain kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any, ClassVar, Literal

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec
from shardpipe.codecs.documents import Function, PartOf, Undecoded
from shardpipe.codecs.mask import Channels
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.codecs.video.timing import Rate
from shardpipe.crops import Crop
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.geometry import Size

Choices = tuple[str, ...]  # extensions, of which a sample's first is taken
Collate = Literal["list", "stack", "pad", "concat"] | Callable[[list[Any]], Any]
WITH_LENGTHS = "pad", "concat"  # the collations that take rows of any length, and add NAME_length


@frozen
class BaseField(ABC):
    """A kind of field. A subclass needs only `codec`, and overrides what else is true of it.

    Other code asks a field these questions, and does not test its class.
    """

    extensions: str

    stretch = False  # it may have another aspect ratio than the main image
    as_stored = False  # the user has said that it follows no crop or flip
    is_annotation = False  # it describes the main image, as masks and boxes do, and is not one
    has_frames = False  # it is a video, which is cut to its bucket's number of frames
    has_sound = False  # it is sound, which keeps in step with the main video
    added_keys: ClassVar[tuple[str, ...]] = ()  # that its codec puts beside it, as NAME_suffix
    stretch_advice = (  # for a member whose aspect ratio is not that of the main image
        "If it shows the same, and is only stored squeezed, pass Field(..., stretch=True). If it "
        "is unrelated, use Picture(..., size=224)"
    )

    @abstractmethod
    def codec(self, extension: str, name: str, fields: "ParsedFields") -> Codec:
        """For the member with an extension, when this is `name` among `fields`."""

    def check(self, name: str) -> None:  # noqa: B027 (not every kind has more to check)
        """Refuse extensions that this kind of field cannot read."""

    # Which members it reads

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

    # What its value is

    @property
    def is_plain(self) -> bool:
        """Whether its value is what the member's own codec gives."""
        return False

    @property
    def has_own_decoder(self) -> bool:
        """Whether a user's function makes its value, of which the index then knows nothing."""
        return False

    @property
    def path(self) -> str | None:
        """Where its value lies inside a document."""
        return None

    @property
    def channels_at(self) -> Channels | None:
        """For a mask or an array, the end at which its channels are stored."""
        return None

    @property
    def fps(self) -> Rate:
        """The rate at which frames are chosen."""
        return None

    @property
    def collation(self) -> Collate | None:
        """How its column is made. None leaves that to the codec."""
        return None if self.required else "list"

    def collate_keys(
        self, name: str, columns: Mapping[str, Any], measured: str | None, edge: float | None
    ) -> dict[str, Any] | None:
        """Its column and those of its `added_keys`, if they must be made together.

        `columns` has every key's values. A bucket by length has the `edge` of what is `measured`.
        """
        return None

    def absent(self, size: Size | None = None) -> Any:
        """Its value in a sample that lacks the member, and whose image is fitted to `size`."""
        return None

    # How it is cropped

    @property
    def follows_crop(self) -> bool:
        """Whether it gets the main image's scale, crop and flip."""
        return False

    @property
    def must_match_ratio(self) -> bool:
        """Whether a member is refused if the index gives it another ratio than the main image."""
        return self.follows_crop and not self.stretch

    @property
    def lacks_fill(self) -> bool:
        """Whether it could not be padded, since the user has not said with what."""
        return False

    @property
    def own_size(self) -> Size | None:
        """The size that it is fitted to, apart from the stream's buckets."""
        return None

    @property
    def own_crop(self) -> Crop | None:
        """The crop that it was given, apart from the stream's."""
        return None

    @property
    def is_left_behind(self) -> bool:
        """Whether it stays as it is when the main image moves, and the user may not know that."""
        return not (self.follows_crop or self.own_size or self.as_stored)

    @property
    def leaves_arrays_behind(self) -> bool:
        """The same, for an array that it reads with the member's own codec."""
        return False


ParsedFields = Mapping[str, BaseField]  # by batch key


@frozen
class Field(BaseField):
    """A member of each sample, with settings for how it is read.

        fields = {"image": "jpg", "caption": Field("json", path="caption")}

    In a stream's `fields`, a string such as `"jpg;png"` is short for `Field("jpg;png")`. The
    member is decoded as its extension says.

    Args:
        extensions: The member's extension, such as `"jpg"` or `"edges.png"`. With several, as in
            `"jpg;png"`, the first that a sample has is read. With a star, as in `"*.jpg"`, each
            row gets a list of all the members that match.
        path: Where the value is inside JSON, MessagePack, npz or safetensors. A path is keys and
            list positions joined by dots, as in `"meta.captions.0"`. A key that meets a list is
            taken from each of its items. If the path leads nowhere or to null, that is an error in
            the sample, unless the field is optional.
        decode: False gives the member's bytes as they are in the tar, so a `.gz` is still zipped.
            A function gets those bytes and returns the value. It runs on several decoding threads
            at once, so draw random numbers in a transform instead. An exception in it is an error
            in that sample. The stream's own `decode=False` makes every field bytes.
        optional: A sample that lacks the member, or in which `path` finds nothing, stays in the
            stream and gets None.
        collate: How the values become a column of the batch.

            - None, the default, stacks images, labels and arrays of one shape, unless the field is
              optional or has a star. All else is a list, including numbers from JSON.
            - `"list"` always gives a list.
            - `"stack"` always gives a tensor `[B, ...]`. Rows of different shapes are an error.
            - `"pad"` adds zeros along each row's first axis, up to the longest row or, with
              `Buckets.by`, to the bucket's edge. The key `NAME_length` holds the lengths, and None
              has the length 0.
            - `"concat"` joins the rows along their first axis, with no padding, as a padding-free
              model takes them. It adds `NAME_length` too.
            - A function gets the list of values and returns the column.
        stretch: Stretch a second image over the main one. Use it where the image shows all that
            the main one does, but is stored with another aspect ratio.
        as_stored: Give an array, or your function's value, as it is stored even though it has the
            main image's shape. It is then up to you to move it by the batch's `affine`.

    **Missing members.** A sample that lacks a required member is left out, with a warning. A field
    that no sample has is refused, even an optional one. So is an optional field, or one with a
    star, that would miss an image, video or recording only by its format. Members that no field
    names are not read, and several fields may name the same member.

    **The main image** decides a sample's bucket and crop. It is the field named `image`, or else
    the first image field that is not a `Mask` or a `Picture`. A second image gets its scale, crop
    and flip, whatever size it is stored at. If the two aspect ratios differ by more than 1% and a
    pixel's rounding, the sample is refused: pass `stretch=True`, read an unrelated image as a
    `Picture`, or skip a few bad samples with `on_error="skip"`.

    **Lists of members.** With a star, `2.jpg` comes before `10.jpg`, the list may be empty, and
    `"*.jpg"` does not match a plain `jpg`. The images are fitted to the sample's bucket, so with
    `buckets`, a sample that has no image at all is left out. To keep it, use
    `Picture("*.jpg", size=224)` and no `buckets`.

    **Arrays beside an image.** A plain array, and whatever your own decoder returns, is neither
    cropped nor flipped. So the stream refuses two kinds of value, unless you read them as a `Mask`
    or pass `as_stored=True`:

    - An array that in most samples has the image's size, or its aspect ratio and sides of 16 or
      more, if the image is cut, padded or flipped. `bucket_batches` goes by the first sample, and
      by the exact size.
    - Your decoder's value of the image's size, if the image is flipped, or if only masks and boxes
      are cropped.

    **Padded columns.** A batch in which every row lacks a padded or joined field keeps the dtype
    and the other axes that the field has in other samples. `bucket_batches` has no index to look
    those up in, so until it meets such a sample it gives `int64[B, 0]`.

    **Precomputed values.** A safetensors member that `precompute` wrote is just its tensor, and
    needs no path.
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
        check_path("path", self.path)
        check_collate(self.collate)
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
        return bool(self.decode) and not callable(self.decode) and self.path is None

    @property
    def has_own_decoder(self) -> bool:
        return callable(self.decode)

    @property
    def follows_crop(self) -> bool:
        return self.is_plain and any(map(is_spatial, self.choices))

    @property
    def must_match_ratio(self) -> bool:
        # An image in a list gets a crop of its own if it needs one.
        return super().must_match_ratio and not self.is_pattern

    @property
    def leaves_arrays_behind(self) -> bool:
        return self.decode is True and not self.as_stored

    @property
    def collation(self) -> Collate | None:
        return self.collate or super().collation

    def check(self, name: str) -> None:
        if self.path and not callable(self.decode):
            check_documents(name, self)
        if self.as_stored and self.follows_crop:
            raise ShardpipeError(
                f'fields: "{name}" is a picture, which follows the crop. as_stored=True is for an '
                "array, or for what your own decode= returns."
            )

    def codec(self, extension: str, name: str, fields: ParsedFields) -> Codec:
        whole = codec_for(extension) if self.decode else Undecoded()
        if callable(self.decode):
            whole = Function(self.decode)
        return PartOf(whole, self.path, self.optional) if self.path else whole


def check_documents(name: str, field: BaseField) -> None:
    if not all(codec_for(extension).has_keys for extension in field.choices):
        raise ShardpipeError(
            f'fields: "{name}" has a path, which reaches into JSON, MessagePack, npz or '
            f"safetensors, not into {field.extensions!r}."
        )


def check_collate(collate: object) -> None:
    if not callable(collate):
        one_of("collate, unless it is a function,", collate, None, "list", "stack", "pad", "concat")


def check_path(name: str, path: object) -> None:
    if path is not None and not (isinstance(path, str) and path):
        raise ShardpipeError(f'{name} must be keys joined by dots, as "meta.text", not {path!r}.')
