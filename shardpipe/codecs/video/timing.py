"""A clip's shape in the index, and which of its frames a row gets. It is NumPy alone.

A shape is (height, width, frames, ticks, ticks a second): the upright size that a player shows, the
number of frames, and the length as an exact fraction. Functions that take `sides` get one shape to
a row, padded with zeros, so a picture is (height, width, 0, 0, 0) or just (height, width). A sixth
side of 1 marks a revised clip: one whose size or frames the first two releases got wrong.

At a rate of `fps`, frame i of a row is the one on show i / fps seconds after the row's first. A
clip fills as many frames as there are such moments before its end. The plan and the decoder both
count them with `_moments`, so a clip that the plan admits is never too short.

A window of a clip is a clip itself: that of the frames that begin inside the window.
"""

import random
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Shape
from shardpipe.geometry import Size

Floats = NDArray[np.float64]
Rate = float | Literal["fit"] | None  # a `Video`'s `fps`
Followers = Sequence[tuple[Shape, Rate]]  # the shape and `fps` of each

_CLIP_SIDES = 5
MAX_FRAMES = 1_000_000  # nine hours at 30 fps
MAX_SECONDS = 1_000_000
_MAX_NUMBER = (1 << 32) - 1  # that a manifest can hold
# Matroska rounds times to milliseconds. A frame that is due within this many seconds is on show.
ROUNDING = 0.0015


def clip_shape(size: Size, frames: int, seconds: Fraction) -> Shape:
    if frames > MAX_FRAMES or seconds > MAX_SECONDS:
        raise ValueError(
            f"the clip is past the limit of {MAX_FRAMES:,} frames or {MAX_SECONDS:,} seconds"
        )
    length = seconds.limit_denominator(_MAX_NUMBER // (int(seconds) + 1))
    return (*size, frames, length.numerator, length.denominator)


def are_clips(sides: NDArray[Any]) -> NDArray[np.bool_]:
    """False for a picture, and for a member with no shape."""
    return np.asarray(_lengths(sides)[1] > 0)


def are_revised(sides: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(sides[:, _CLIP_SIDES:].any(axis=1))


def clip_columns(sides: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """`frames`, the mean `fps`, and `seconds`. A picture has one frame, and 0 for the others."""
    frames, ticks, rate = _lengths(sides)
    fps = np.where(ticks > 0, frames * rate / np.maximum(ticks, 1), 0)
    return {"frames": frames, "fps": fps, "seconds": ticks / rate}


def most_frames(sides: NDArray[Any], fps: Rate) -> Ints:
    """The most frames that each can fill at a rate, or with no rate as they are stored."""
    frames, ticks, rate = _lengths(sides)
    if fps is None or fps == "fit":
        return frames
    seconds = ticks / rate
    return np.where(frames > 1, _moments(seconds, _slack(seconds, frames), fps), 1)


def frames_between(shape: Shape, times: Floats, start: float, end: float) -> range:
    """The frames that begin from `start` and before `end`, or else the one that is then on show."""
    slack = _slack(shape[3] / shape[4], len(times))
    first, stop = times.searchsorted([start - slack, end - slack]).tolist()
    return range(first, stop) if first < stop else range(max(first - 1, 0), max(first, 1))


def count_between(frames: Floats, seconds: Floats, start: Floats, end: Floats) -> Ints:
    """How many those are, for each of some windows. It takes each clip's rate to be constant."""
    slack, fps = _slack(seconds, frames), frames / seconds
    first, stop = (np.ceil((moment - slack) * fps) for moment in (start, end))
    return np.asarray((np.minimum(stop, frames) - first).clip(1), np.int64)


def shorten(sides: NDArray[Any], counts: Ints) -> Ints:
    """The shapes of clips that are cut to some numbers of frames, at their mean rates."""
    frames, ticks, rate = _lengths(sides)
    return np.column_stack([sides[:, :2].astype(np.int64), counts, ticks * counts, rate * frames])


def draw_place(seed: int) -> float:
    """The `place` of a training row. Not `Random(seed)`, whose numbers its transform gets."""
    return random.Random(f"start {seed}").random()


def choose_frames(
    shape: Shape,
    times: Floats,
    fps: Rate,
    count: int | None,
    place: float | None,
    followers: Followers = (),
    within: range | None = None,
) -> Ints:
    """The numbers of a row's frames, in order.

    One repeats where the clip is slower than `fps`. So does the last if the clip ends too soon, as
    one may that follows another, or that is a filler because no longer one is sound.

    Args:
        shape: The clip's.
        times: Of all its frames, in seconds from the first.
        fps: None takes consecutive frames, and "fit" spreads them from the first to the last.
        count: The frames of the row. None takes all that the clip can fill.
        place: Which of the frames that leave enough room is the first, from 0 up to 1. None takes
            the middle of the clip.
        followers: The shape and `fps` of each clip that follows this one. They need room too.
        within: The frames of the row's window, if it has one.
    """
    count = count or count_frames(shape, fps, within)
    low, stop = (within.start, min(within.stop, len(times))) if within else (0, len(times))
    numbers = np.arange(min(low, stop - 1), stop)
    starts, end = times[numbers], _end_of(shape, times, stop)
    if fps == "fit":
        moments = np.linspace(starts[0], starts[-1], count) if count > 1 else [starts.mean()]
        return np.asarray(np.interp(moments, starts, numbers).round(6).round(), np.int64)

    def frame_after(first: Any, steps: Any) -> Ints:
        later = first + steps if fps is None else _on_show(shape, times, times[first] + steps / fps)
        return np.asarray(np.minimum(later, stop - 1))

    has_room = numbers + count <= stop
    if fps is not None:
        has_room = _moments(end - starts, _slack(shape[3] / shape[4], len(times)), fps) >= count
    for (_, _, frames, ticks, rate, *_), other_fps in followers:
        other_end, slack = ticks / rate, _slack(ticks / rate, frames)
        if other_fps is None or other_fps == "fit":
            has_room &= times[frame_after(numbers, count - 1)] < other_end - slack
        else:
            other_end = min(other_end, end) if within else other_end
            has_room &= starts < other_end
            has_room &= _moments(other_end - starts, slack, other_fps) >= count
    last = max(0, int(has_room.sum()) - 1)
    if place is not None:
        first = int(place * (last + 1))
    elif fps:
        middle = _on_show(shape, times, (starts[0] + starts[last]) / 2)
        first = min(last, int(middle - numbers[0]))
    else:
        first = last // 2
    return frame_after(numbers[first], np.arange(count))


def count_frames(shape: Shape, fps: Rate, within: range | None = None) -> int:
    """The most that one clip can fill, or a window of it."""
    sides = np.array([shape])
    return int(most_frames(shorten(sides, np.array([len(within)])) if within else sides, fps)[0])


def time_frames(shape: Shape, times: Floats, frames: range) -> tuple[float, float]:
    """When some frames begin, and for how many seconds they are shown.

    A constant rate gives the latter without the rounding of the timestamps.
    """
    start = float(times[min(frames.start, len(times) - 1)])
    seconds, exact = _end_of(shape, times, frames.stop) - start, len(frames) * shape[3] / shape[4]
    exact /= len(times)
    return start, exact if abs(exact - seconds) <= ROUNDING else seconds


def time_row(shape: Shape, times: Floats, fps: Rate, numbers: Ints) -> tuple[float, float]:
    """The same for a row's frames, played at its rate or, with no rate, as they are stored."""
    start, seconds = time_frames(shape, times, range(numbers[0], numbers[-1] + 1))
    return start, seconds if fps is None or fps == "fit" else len(numbers) / fps


def follow_frames(shape: Shape, times: Floats, fps: Rate, count: int, main: Floats) -> Ints:
    """The same for a second clip. It starts with the `main` row, and with no rate keeps to it."""
    moments = main if fps is None or fps == "fit" else main[0] + np.arange(count) / fps
    return _on_show(shape, times, moments)


def _end_of(shape: Shape, times: Floats, stop: int) -> float:
    """When the frames before the number `stop` are over."""
    return float(times[stop]) if stop < len(times) else shape[3] / shape[4]


def _on_show(shape: Shape, times: Floats, moments: Any) -> Ints:
    slack = _slack(shape[3] / shape[4], len(times))
    return np.asarray(times.searchsorted(moments + slack, "right") - 1)


def _moments(seconds: Any, slack: Any, fps: float) -> Ints:
    """How many of 0, 1 / fps, 2 / fps and so on come before the end of some seconds."""
    return np.asarray(np.ceil((seconds - slack) * fps).clip(1, _MAX_NUMBER), np.int64)


def _slack(seconds: Any, frames: Any) -> Any:
    """`ROUNDING`, but well under the time of one frame."""
    return np.minimum(ROUNDING, seconds / frames / 3)


def _lengths(sides: NDArray[Any]) -> tuple[Ints, Ints, Ints]:
    """Frames, ticks and ticks a second."""
    rest = np.zeros((3, len(sides)), np.int64)
    if sides.shape[1] >= _CLIP_SIDES:
        rest[:] = sides[:, 2:_CLIP_SIDES].T
    return np.maximum(rest[0], 1), rest[1], np.maximum(rest[2], 1)
