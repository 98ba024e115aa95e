"""The arguments that say how rows become a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from shardpipe.codecs.base import Codec
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.geometry import CROPS, Crop
from shardpipe.schedule.fields import Fields, Mask, parse_fields
from shardpipe.schedule.rows import Sample

CropName = Literal["center", "random"]


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Settings for a stream's `decode=`, as in `decode=Decode(background=(0, 0, 0))`.

    Args:
        background: The red, green and blue, each 0 to 255, that show through transparency.
    """

    background: tuple[int, int, int] = (255, 255, 255)

    def __post_init__(self) -> None:
        colour = tuple(self.background) if isinstance(self.background, Sequence) else ()
        if len(colour) != 3 or not all(type(c) is int and 0 <= c <= 255 for c in colour):
            raise ShardpipeError(
                f"background must be (red, green, blue), each 0 to 255, not {self.background!r}."
            )
        object.__setattr__(self, "background", colour)


@dataclass(frozen=True, kw_only=True)
class Skip:
    """Settings for a stream's `on_error=`, as in `on_error=Skip(limit=0.01)`.

    A sample that fails to be checked, decoded or transformed is logged and counted, and its row
    becomes a filler. A fault of a whole shard, a disk or a store is never skipped.

    Args:
        limit: The run stops once more than this share of a rank's rows so far have failed, or of
            1,000 rows if that is more.
    """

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
    special_fields: Mapping[str, Mask]  # by batch key: those that bring a codec of their own
    transform: Callable[[Sample], Sample] | None
    batch_transform: Callable[[Sample], Any] | None
    skip: Skip | None

    @classmethod
    def from_arguments(
        cls,
        *,
        decode: bool | Decode,
        crop: CropName,
        flip: bool,
        fields: Fields | None,
        transform: Callable[[Sample], Sample] | None,
        batch_transform: Callable[[Sample], Any] | None,
        on_error: OnError,
    ) -> "Recipe":
        if fields is not None:
            parse_fields(fields)
        one_of("flip", flip, True, False)
        one_of("crop", crop, *CROPS)
        check_transform("transform", transform)
        check_transform("batch_transform", batch_transform)
        if not isinstance(decode, Decode):
            one_of("decode", decode, True, False)
        if not isinstance(on_error, Skip):
            one_of("on_error", on_error, "raise", "skip")
        return cls(
            decode=decode if isinstance(decode, Decode) else Decode() if decode else None,
            crop=CROPS[crop],
            flip=bool(flip),
            special_fields={k: v for k, v in (fields or {}).items() if not isinstance(v, str)},
            transform=transform,
            batch_transform=batch_transform,
            skip=on_error if isinstance(on_error, Skip) else Skip() if on_error == "skip" else None,
        )

    def codec(self, name: str, extension: str) -> Codec:
        """The one that decodes a member under a batch key."""
        field = self.special_fields.get(name)
        return field.codec(extension) if field else codec_for(extension)


def check_transform(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ShardpipeError(f"{name} must be a function or None, not {function!r}.")
