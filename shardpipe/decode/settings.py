"""The settings that a stream's `decode` and `on_error` take."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from numbers import Real
from typing import Literal

from shardpipe.arguments import frozen
from shardpipe.codecs.picture.fit import MAX_WASTE
from shardpipe.crops import CenterCrop, RandomResizedCrop
from shardpipe.errors import ShardpipeError, one_of, warn
from shardpipe.fields import ParsedFields, Picture


@frozen
class Decode:
    """Settings for a stream's `decode=`, as in `decode=Decode(background=(0, 0, 0))`.

    Args:
        background: The red, green and blue, each 0 to 255, that show through transparency.
        color_profile: Convert a picture that has an embedded ICC profile to sRGB, as viewers do.
            By default profiles are ignored, as in Pillow and torchvision. Masks never change.
        cache: Keep each picture's scaled pixels in the stream's disk cache, and decode it only on
            its first visit. Batches are identical to those without it.
    """

    _: KW_ONLY
    background: tuple[int, int, int] = (255, 255, 255)
    color_profile: bool = False
    cache: bool = False

    def __post_init__(self) -> None:
        one_of("color_profile", self.color_profile, True, False)
        one_of("cache", self.cache, True, False)
        colour = tuple(self.background) if isinstance(self.background, Sequence) else ()
        if len(colour) != 3 or not all(type(c) is int and 0 <= c <= 255 for c in colour):
            raise ShardpipeError(
                f"background must be (red, green, blue), each 0 to 255, not {self.background!r}."
            )
        object.__setattr__(self, "background", colour)

    def check(self, crop: object, fields: ParsedFields) -> None:
        """Say at the start which of a stream's crops the cache cannot serve."""
        crops = {"the stream's crop": crop}
        crops |= {f'the crop of "{n}"': f.crop for n, f in fields.items() if isinstance(f, Picture)}
        for owner, own in crops.items():
            if self.cache and (reason := _why_uncached(own)):
                warn(
                    f"Decode(cache=True) cannot serve {owner}, which {reason}. Those pictures "
                    'are decoded on every visit. crop="random" and flip=True can be served.'
                )


def _why_uncached(crop: object) -> str | None:
    if isinstance(crop, RandomResizedCrop):
        return "draws a new scale for each visit"
    if isinstance(crop, CenterCrop) and MAX_WASTE * crop.share**2 < 4 / 3:  # for a usual photo
        return "keeps too little of a picture for all of it to be scaled"
    return None


@frozen
class Skip:
    """Settings for a stream's `on_error=`, as in `on_error=Skip(limit=0.01)`.

    A sample that fails to be checked, decoded or transformed is logged and counted, and its row
    becomes a filler. A fault of a whole shard, a disk or a store is never skipped.

    Args:
        limit: The run stops once more than this share of a rank's rows so far have failed, or of
            1,000 rows if that is more.
    """

    _: KW_ONLY
    limit: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.limit, Real) or not 0 <= self.limit < 1:
            raise ShardpipeError(f"limit is a share, at least 0 and under 1, not {self.limit!r}.")


OnError = Literal["raise", "skip"] | Skip
