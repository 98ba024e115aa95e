"""A clip's shape in the index, and which of its frames a row gets. It is NumPy alone.

A shape is (height, width, frames, ticks, ticks a second): the upright size that a player shows, the
number of frames, and the length as an exact fraction. Functions that take `sides` get one shape to
a row, padded with zeros, so a picture is (height, width, 0, 0, 0) or just (height, width). A sixth
side of 1 marks a revised clip: one whose size or frames the first two releases got wrong.

At a rate of `fps`, frame i of a row is the one on show i / fps seconds after the row's first. A
clip fills as many frames as there are such moments before its end. The plan and the decoder both
count them with `_moments`, so a clip that the plan admits is never too short.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Shape
from shardpipe.geometry import Size

Floats = NDArray[np.float64]
Followers = Sequence[tuple[Shape, float | None]]  # the shape and `fps` of each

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
    return {"frames": frames, "fps": frames * rate / np.maximum(ticks, 1), "seconds": ticks / rate}


def most_frames(sides: NDArray[Any], fps: float | None) -> Ints:
    """The most frames that each can fill at a rate, or with None as they are stored."""
    frames, ticks, rate = _lengths(sides)
    if fps is None:
        return frames
    seconds = ticks / rate
    return np.where(frames > 1, _moments(seconds, _slack(seconds, frames), fps), 1)


def choose_frames(
    shape: Shape,
    times: Floats,
    fps: float | None,
    count: int,
    place: float | None,
    followers: Followers = (),
) -> Ints:
    """The numbers of a row's frames, in order.

    One repeats where the clip is slower than `fps`. So does the last if the clip ends too soon, as
    one may that follows another, or that is a filler because no longer one is sound.

    Args:
        shape: The clip's.
        times: Of all its frames, in seconds from the first.
        fps: None takes consecutive frames.
        count: The frames of the row.
        place: Which of the frames that leave enough room is the first, from 0 up to 1. None takes
            the middle of the clip.
        followers: The shape and `fps` of each clip that follows this one. They need room too.
    """
    seconds = shape[3] / shape[4]
    slack = _slack(seconds, len(times))

    def frame_after(first: Any, steps: Any) -> Ints:
        if fps is None:
            return np.asarray(np.minimum(first + steps, len(times) - 1))
        return _on_show(shape, times, times[first] + steps / fps)

    numbers = np.arange(len(times))
    has_room = numbers + count <= len(times)
    if fps is not None:
        has_room = _moments(seconds - times, slack, fps) >= count
    for (_, _, frames, ticks, rate, *_), other_fps in followers:
        end, other_slack = ticks / rate, _slack(ticks / rate, frames)
        if other_fps is None:
            has_room &= times[frame_after(numbers, count - 1)] < end - other_slack
        else:
            has_room &= (times < end) & (_moments(end - times, other_slack, other_fps) >= count)
    last = max(0, int(has_room.sum()) - 1)
    if place is not None:
        first = int(place * (last + 1))
    else:
        first = min(last, int(_on_show(shape, times, times[last] / 2))) if fps else last // 2
    return frame_after(first, np.arange(count))


def follow_frames(shape: Shape, times: Floats, fps: float | None, count: int, main: Floats) -> Ints:
    """The same for a second clip. It starts with the `main` row, and with no `fps` keeps to it."""
    return _on_show(shape, times, main if fps is None else main[0] + np.arange(count) / fps)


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
