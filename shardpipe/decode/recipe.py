"""The arguments that say how rows become a batch."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from dataclasses import fields as dataclass_fields
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shardpipe.arguments import frozen
from shardpipe.codecs.base import Codec
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.crops import Crop, CropArgument, crop_of
from shardpipe.crops.patch import Patch
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.fields import Collate, Field, Fields, ParsedFields, parse_fields
from shardpipe.fields.array import main_array
from shardpipe.fields.base import WITH_LENGTHS
from shardpipe.geometry import Size
from shardpipe.job import ColumnSpec, Member, Sample
from shardpipe.selection import checks
from shardpipe.selection.grouping import Grouping
from shardpipe.selection.rasters import check_patch

if TYPE_CHECKING:  # `shardpipe inspect` makes a recipe, and starts without torch
    import torch

Self = TypeVar("Self", bound="Recipe")

_PLAIN = Field("jpg")  # stands for any image that comes under its own extension


@frozen
class Decode:
    """How a stream decodes images. Pass it as `decode=`.

    ```python
    stream = sp.TrainStream("train.json", batch_size=32, buckets=256, decode=sp.Decode(cache=True))
    ```

    Args:
        background: The colour that shows through transparent pixels, as red, green and blue from 0
            to 255.
        color_profile: Whether to convert an image with an embedded ICC profile to sRGB, as viewers
            do. By default profiles are ignored, as in Pillow and torchvision. A damaged profile is
            always ignored, and masks never change.
        cache: Whether to use the pixel cache. It keeps each image in the stream's `cache_dir`,
            decoded but not yet cropped or flipped, for its later visits. Batches are the same, bit
            for bit, and you can turn it on or off at a resume.
        device: Where JPEGs are decoded, cropped and resized, and where batches then arrive: "cuda",
            or a GPU by its name, number or `torch.device`. "cpu" runs the same code with no GPU,
            for tests. Both need `pip install 'shardpipe[gpu]'`. Only "cpu" has been run so far.

    The pixel cache takes three bytes a pixel. It serves every crop, and holds most images at their
    bucket's scale. Under `RandomResizedCrop`, or a crop that keeps under a quarter of an image, it
    holds the larger image that the decoder gives, and resizes that on each visit. It does not hold
    videos, masks, fields with a star, or images that are read beside precomputed latents.

    **With a device**, rows, order and crops are the same as without one, and a state loads either
    way. Pixels are close to the CPU's, and agree within one level on any number of ranks. A
    `batch_transform` gets the batch on the device, in your thread, and that GPU's random numbers
    are seeded for it too. `transform` and `cache` are refused, and `pin_memory` has no effect.

    - The device gets baseline JPEGs, grey or YCbCr. These are decoded on the CPU, and copied into
      the same batch: other formats, progressive and CMYK JPEGs, those with a profile under
      `color_profile`, and those too large for the limit below, as from about 4,096 x 4,096. So
      are masks, videos, and fields with a star or with a `collate` other than "list".
    - A damaged image fails in the same way as without a device.
    - Each time that a loader starts, four images are also made on the CPU. A PSNR under 30 dB
      between the two is an error.
    - A loader's tensors take at most 1 GiB of the GPU, besides the batches that you hold and two
      more. nvImageCodec has buffers of its own, which that does not count.
    """

    _: KW_ONLY
    background: tuple[int, int, int] = (255, 255, 255)
    color_profile: bool = False
    cache: bool = False
    device: "str | int | torch.device | None" = None

    def __post_init__(self) -> None:
        one_of("color_profile", self.color_profile, True, False)
        one_of("cache", self.cache, True, False)
        colour = tuple(self.background) if isinstance(self.background, Sequence) else ()
        if len(colour) != 3 or not all(type(c) is int and 0 <= c <= 255 for c in colour):
            raise ShardpipeError(
                f"background must be (red, green, blue), each 0 to 255, not {self.background!r}."
            )
        object.__setattr__(self, "background", colour)
        if self.device is not None:
            object.__setattr__(self, "device", _name_decoding_device(self.device))
            if self.cache:
                raise ShardpipeError(
                    "The pixel cache holds what the CPU has decoded, so Decode takes cache=True or "
                    "a device, not both. With the cache, give the device to the Loader."
                )


@frozen
class Skip:
    """Skips bad samples, up to a limit. Pass it as `on_error=`.

    ```python
    stream = sp.TrainStream("train.json", batch_size=32, buckets=256, on_error=sp.Skip(limit=0.01))
    ```

    A sample that fails its checksum, its decoding or the transform is logged to the `shardpipe`
    logger, and counted in `Loader.stats()["skipped"]`. Its row becomes a padding row, which holds a
    good sample and has `valid` set to False, so the ranks stay in step. `on_error="skip"` is the
    same as `Skip()`.

    Args:
        limit: The run stops once more than this share of a rank's rows so far have failed. The
            rows are counted as at least 1,000.

    If the source is tars and not a manifest, the samples that indexing finds bad are left out too.

    Errors that are not one sample's always end the run: a shard that is missing, cut short or
    changed, a disk or store that keeps failing, a cache that cannot be written, and a lack of
    memory or file descriptors.
    """

    _: KW_ONLY
    limit: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.limit, Real) or not 0 <= self.limit < 1:
            raise ShardpipeError(f"limit is a share, at least 0 and under 1, not {self.limit!r}.")


OnError = Literal["raise", "skip"] | Skip


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become a batch. It is the same for every job of a stream."""

    decode: Decode | None
    crop: Crop
    flip: bool
    fields: ParsedFields  # empty if every member is read under its own extension
    transform: Callable[[Sample], Sample] | None
    batch_transform: Callable[[Sample], Any] | None
    skip: Skip | None
    training: bool = True  # whether a clip's start is drawn from the seed, or is its middle
    measured: str | None = None  # the field or column that `Buckets.by` names
    valid_only: bool = False  # a batch that has a valid row has no others, for a trainer's model
    uneven: frozenset[str] = frozenset()  # columns that would stack in only some batches
    examples: Mapping[str, Sequence[Member]] = field(default_factory=dict)  # of padded fields

    # What a process learns as it decodes: for each padded column a row of length 0, and the
    # columns that need follow no crop.
    blanks: "dict[str, torch.Tensor]" = field(default_factory=dict, compare=False)
    checked: set[ColumnSpec] = field(default_factory=set, compare=False)
    _codecs: dict[tuple[str, str], Codec] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.transform and self.decode and self.decode.device:
            raise ShardpipeError(
                "A transform runs on each sample, and with Decode(device=) its image is not "
                "decoded yet. Use a batch_transform, which gets the batch on the device, or "
                "Field(..., decode=function) for a member that is no image."
            )

    @classmethod
    def from_arguments(
        cls,
        grouping: Grouping,
        *,
        decode: bool | Decode,
        crop: CropArgument,
        flip: bool,
        fields: Fields | ParsedFields | None,
        transform: Callable[[Sample], Sample] | None,
        batch_transform: Callable[[Sample], Any] | None,
        on_error: OnError,
        training: bool = True,
    ) -> "Recipe":
        parsed = {} if fields is None else parse_fields(fields)
        one_of("flip", flip, True, False)
        check_patch(crop_of(crop), parsed, grouping)
        _check_geometry(crop, flip, parsed, grouping)
        if decode:
            checks.check_fills(parsed, crop_of(crop))
            if flip or grouping.resizes or isinstance(crop, Patch):
                _check_undecoded(parsed)
        check_transform("transform", transform)
        check_transform("batch_transform", batch_transform)
        if not isinstance(decode, Decode):
            one_of("decode", decode, True, False)
        if not isinstance(on_error, Skip):
            one_of("on_error", on_error, "raise", "skip")
        return cls(
            decode=decode if isinstance(decode, Decode) else Decode() if decode else None,
            crop=crop_of(crop),
            flip=bool(flip),
            fields=parsed,
            transform=transform,
            batch_transform=batch_transform,
            skip=on_error if isinstance(on_error, Skip) else Skip() if on_error == "skip" else None,
            training=training,
            measured=grouping.measured,
        )

    @classmethod
    def like(cls: type[Self], recipe: "Recipe", **changes: Any) -> Self:
        """A recipe's arguments in a subclass."""
        given = (own.name for own in dataclass_fields(recipe) if own.init)
        return cls(**{name: getattr(recipe, name) for name in given} | changes)

    def for_source(self, source: checks.BatchedSource) -> "Recipe":
        """With what the index says of the fields. It refuses those that would not come right."""
        if not self.decode:
            return self
        parts, fields = source.parts, self.fields
        checks.check_sources(parts, self.crop, self.flip, skip=bool(self.skip))
        if not self.transform:
            checks.check_whole_videos(source, fields, self.crop)
        uneven = frozenset(checks.find_uneven(source, fields, self.crop))
        padded = [name for name, own in fields.items() if own.collation in WITH_LENGTHS]
        examples = {name: checks.find_examples(parts, name) for name in padded}
        # Only what a user's own decoder returns is not in the index.
        own = {name for name in fields if fields[name].has_own_decoder}
        checked = {c for part in parts for c in part.layout.columns if c.name not in own}
        return replace(self, uneven=uneven, examples=examples, checked=checked)

    @cached_property
    def main_array(self) -> str | None:
        """The field that is the main image, if it is an `Array`."""
        return main_array(self.fields)

    @cached_property
    def places_by_members(self) -> bool:
        """Whether a row's geometry may hang on more than the size that the index has."""
        return bool(self.main_array) or isinstance(self.crop, Patch)

    def following(self, names: Iterable[str]) -> ParsedFields:
        """The fields that get the main image's crop. A name with no field is an extension."""
        unnamed = (name for name in names if name not in self.fields)
        plain = dict.fromkeys(filter(is_spatial, unnamed), _PLAIN)
        named = {name: field for name, field in self.fields.items() if field.follows_crop}
        return {**plain, **named} if self.decode else {}

    def flips(self, seed: int) -> bool:
        """Whether the visit with this seed is mirrored."""
        return self.flip and seed >> 63 == 1

    def codec(self, name: str, extension: str) -> Codec:
        """The one that decodes a member under a batch key."""
        if name not in self.fields:
            return codec_for(extension)
        if (name, extension) not in self._codecs:
            self._codecs[name, extension] = self.fields[name].codec(extension, name, self.fields)
        return self._codecs[name, extension]

    def absent(self, name: str, size: Size | None = None) -> Any:
        """The value of a batch key in a sample that has no member for it. `size` is its row's."""
        if name not in self.fields:
            return None
        if self.fields[name].is_pattern:
            return []
        return self.fields[name].absent(size) if self.decode else None

    def collation(self, name: str) -> Collate | None:
        """How a field wants its column made, or None for the codec's own way."""
        asked = self.fields[name].collation if name in self.fields else None
        if not asked and name in self.uneven and not self.transform:
            return "list"
        if not asked and self.crop.keeps_whole and self._has_own_size(name):
            return "list"
        return asked if self.decode or not asked else "list"  # bytes cannot be stacked

    def _has_own_size(self, name: str) -> bool:
        """Whether a column's rows differ in shape if each image and video is kept whole."""
        video = self.fields.get(name.removesuffix("_times"))
        return name in self.following([name]) or bool(video and video.has_frames)


def check_transform(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ShardpipeError(f"{name} must be a function or None, not {function!r}.")


def _name_decoding_device(device: object) -> str:
    """Whether the machine has it is asked only when a batch is."""
    name = f"cuda:{device}" if type(device) is int else str(device)
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ShardpipeError(
            f'Decode\'s device must be "cuda", a GPU such as "cuda:1", or "cpu", not {device!r}. '
            "Loader(device=) moves batches to any other."
        )
    return name


def _check_geometry(
    crop: CropArgument, flip: bool, fields: ParsedFields, grouping: Grouping
) -> None:
    """Refuse crops that would be dropped in silence."""
    if crop_of(crop).needs_size and not grouping.resizes:
        raise ShardpipeError(
            f'crop={type(crop).__name__}() needs a size to fit to, such as buckets=["224x224"].'
        )
    if crop_of(crop).keeps_whole and grouping.resizes:
        raise ShardpipeError(
            "crop=NativeSize() gives each image a size of its own, and these buckets would give it "
            "another. Pass buckets=Packs(...) or None, or another crop."
        )
    for name, given in fields.items():
        if given.own_crop and given.own_crop.keeps_whole:
            raise ShardpipeError(
                f'fields: "{name}" has one size, which NativeSize would not keep. Read it as a '
                "plain field, and give the stream crop=NativeSize(...)."
            )
    own = [name for name, field in fields.items() if field.own_size]
    followers = {name: field for name, field in fields.items() if field.follows_crop}
    if not own or any(not field.is_annotation for field in followers.values()):
        return
    kind = type(fields[own[0]]).__name__
    if followers:
        raise ShardpipeError(
            f'fields: "{next(iter(followers))}" follows the main picture, not the {kind} '
            f'"{own[0]}". Give that no size of its own, and give the stream its size and crop, as '
            'buckets=["224x224"].'
        )
    if flip or crop != "center":
        way_out = "Give them to its Picture" if kind == "Picture" else "Drop them, or its size="
        raise ShardpipeError(f'The stream\'s crop and flip do nothing to "{own[0]}". {way_out}.')


def _check_undecoded(fields: ParsedFields) -> None:
    """Refuse masks and boxes that would move, while the only picture stays as it is stored."""
    followers = {name: field for name, field in fields.items() if field.follows_crop}
    if not followers or any(not field.is_annotation for field in followers.values()):
        return
    for name, own in fields.items():
        if own.is_left_behind and any(map(is_spatial, own.choices)):
            raise ShardpipeError(
                f'fields: "{next(iter(followers))}" gets the crop and flip, and the picture '
                f'"{name}" would not follow them, since it has decode=. To move it yourself by '
                '"affine", pass Field(..., as_stored=True).'
            )
