"""The arguments that say how rows become a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from shardpipe.codecs.base import Codec
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.crops import CROP_CLASSES, Crop, CropArgument, crop_of
from shardpipe.decode.settings import Decode, OnError, Skip
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.fields import Collate, Field, Fields, ParsedFields, Video, parse_fields
from shardpipe.schedule import checks
from shardpipe.schedule.grouping import Grouping
from shardpipe.schedule.layout import MATCH
from shardpipe.schedule.rows import Member, Sample

if TYPE_CHECKING:
    from shardpipe.schedule.source import PlannedSource

_PLAIN = Field("jpg")  # stands for any picture that comes under its own extension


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
    blanks: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)
    checked: set[str] = field(default_factory=set, compare=False)
    _codecs: dict[tuple[str, str], Codec] = field(default_factory=dict, init=False)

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
        _check_geometry(crop, flip, parsed, grouping)
        if decode:
            checks.check_fills(parsed, crop_of(crop))
            if flip or grouping.resizes:
                _check_undecoded(parsed)
        check_transform("transform", transform)
        check_transform("batch_transform", batch_transform)
        if isinstance(decode, Decode):
            decode.check(crop, parsed)
        else:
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

    def for_source(self, source: "PlannedSource") -> "Recipe":
        """With what the index says of the fields. It refuses those that would not come right."""
        if not self.decode:
            return self
        parts, fields = source.parts, self.fields
        checks.check_sources(parts, self.crop, self.flip, skip=bool(self.skip))
        uneven = frozenset(checks.find_uneven(source, fields))
        examples = {n: checks.examples(parts, n) for n, f in fields.items() if f.collation == "pad"}
        # Only what a user's own decoder returns is not in the index.
        own = {n for n, f in fields.items() if isinstance(f, Field) and callable(f.decode)}
        checked = {column for part in parts for column in part.members} - own
        return replace(self, uneven=uneven, examples=examples, checked=checked)

    def following(self, names: Iterable[str]) -> ParsedFields:
        """The fields that get the main picture's crop. A name with no field is an extension."""
        unnamed = (name for name in names if MATCH not in name and name not in self.fields)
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

    def absent(self, name: str) -> Any:
        """The value of a batch key in a sample that has no member for it."""
        if name not in self.fields:
            return None
        if self.fields[name].is_pattern:
            return []
        return self.fields[name].absent() if self.decode else None

    def collation(self, name: str) -> Collate | None:
        """How a field wants its column made, or None for the codec's own way."""
        asked = self.fields[name].collation if name in self.fields else None
        if not asked and name in self.uneven and not self.transform:
            return "list"
        return asked if self.decode or not asked else "list"  # bytes cannot be stacked


def _check_geometry(crop: object, flip: bool, fields: ParsedFields, grouping: Grouping) -> None:
    """Refuse crops that would be dropped in silence."""
    if isinstance(crop, CROP_CLASSES) and not grouping.resizes:
        raise ShardpipeError(
            f'crop={type(crop).__name__}() needs a size to fit to, such as buckets=["224x224"].'
        )
    own = [name for name, field in fields.items() if field.own_size]
    followers = {name: field for name, field in fields.items() if field.follows_crop}
    if not own or any(isinstance(field, Field | Video) for field in followers.values()):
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
    if not followers or any(isinstance(field, Field | Video) for field in followers.values()):
        return
    for name, own in fields.items():
        if isinstance(own, Field) and not own.as_stored and any(map(is_spatial, own.choices)):
            raise ShardpipeError(
                f'fields: "{next(iter(followers))}" gets the crop and flip, and the picture '
                f'"{name}" would not follow them, since it has decode=. To move it yourself by '
                '"affine", pass Field(..., as_stored=True).'
            )


def check_transform(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ShardpipeError(f"{name} must be a function or None, not {function!r}.")
