"""What to make. A job is self-contained, so whoever makes it needs no manifest and no plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

from shardpipe.errors import ShardpipeError, one_of
from shardpipe.storage.shard import Extent

Size = tuple[int, int]  # (height, width)
Sample = dict[str, Any]
Crop = Literal["center", "random"]


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Settings for `decode=`. `background` is the RGB colour that shows through transparency."""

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
    """Settings for `on_error=`. The run stops once more than the share `limit` of rows fail."""

    limit: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.limit, Real) or not 0 <= self.limit < 1:
            raise ShardpipeError(f"limit is a share, at least 0 and under 1, not {self.limit!r}.")


OnError = Literal["raise", "skip"] | Skip


@dataclass(frozen=True)
class Recipe:
    """How rows become a batch. It is the same for every job of a stream."""

    decode: Decode | None
    crop: Crop
    transform: Callable[[Sample], Sample] | None
    batch_transform: Callable[[Sample], Any] | None
    skip: Skip | None
    flip: bool = False
    masks: frozenset[str] = frozenset()  # batch keys
    revision: int = 0  # counts assignments of a transform, which may be the same object, changed

    @classmethod
    def from_arguments(
        cls,
        decode: bool | Decode,
        crop: Crop,
        transform: Callable[[Sample], Sample] | None,
        batch_transform: Callable[[Sample], Any] | None,
        on_error: OnError,
        flip: bool = False,
        masks: frozenset[str] = frozenset(),
    ) -> "Recipe":
        one_of("flip", flip, True, False)
        one_of("crop", crop, "center", "random")
        if not isinstance(decode, Decode):
            one_of("decode", decode, True, False)
        if not isinstance(on_error, Skip):
            one_of("on_error", on_error, "raise", "skip")
        for name, function in ("transform", transform), ("batch_transform", batch_transform):
            check_transform(name, function)
        return cls(
            decode if isinstance(decode, Decode) else Decode() if decode else None,
            crop,
            transform,
            batch_transform,
            on_error if isinstance(on_error, Skip) else Skip() if on_error == "skip" else None,
            bool(flip),
            masks,
        )


def check_transform(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise ShardpipeError(f"{name} must be a function or None, not {function!r}.")


Member = tuple[str, Extent | bytes]  # its extension, and its bytes or where they are


class Row(NamedTuple):
    key: str
    url: str
    seed: int  # 64 bits, for this visit to this sample
    size: Size | None  # of the main picture, upright
    members: dict[str, Member | None]  # by batch key
    source: str | None = None  # its name in a Mix


class Job(NamedTuple):
    """The rows of one batch or, with `replaces`, spares for those of its rows that failed."""

    rows: Sequence[Row]
    valid: list[bool]
    target: Size | None  # None leaves pictures at their own size
    seed: int | None = None  # for `batch_transform`, if not that of the first row
    number: int = 0  # of the batch in its run; spares have their batch's
    replaces: Sequence[int] = ()  # the row of the batch that each spare is for


class BatchResult(NamedTuple):
    """A batch. If rows have failed there is none yet, and its maker waits for spares."""

    batch: Any
    failures: Mapping[int, str] = {}  # by row: a line that names the sample and the cause
    rejected: Sequence[int] = ()  # the valid rows whose flag the transform cleared
