"""Points that torchvision moves exactly as it moves pixels, and what a frame of them shows."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from shardpipe.geometry import Size

_FLIPS = "horizontal_flip", "vertical_flip"  # of x, and of y
_FITS = "resize", "crop", "center_crop", "resized_crop", "pad"
_WARPS = "affine", "rotate", "perspective", "elastic"
# In shares of the image: three corners, which fix an affine map, and two points that check it.
_FRAME = [[0, 0], [1, 0], [0, 1], [1, 1], [0.3, 0.6]]
TOLERANCE = 0.01  # pixels, for the rounding of float32


def as_points(xy: torch.Tensor, size: Size) -> Any:
    return _points_type()(xy, canvas_size=size)


def frame_of(size: Size) -> Any:
    """Points to send through a transform, for `linear_part` to read afterwards."""
    shares = torch.tensor(_FRAME, dtype=torch.float64)
    return as_points(shares * shares.new_tensor(size[::-1]), size)


def linear_part(frame: torch.Tensor, size: Size) -> tuple[torch.Tensor, bool]:
    """The 2 x 2 matrix by which the frame of `size` has moved, and whether it holds everywhere."""
    moved = frame.as_subclass(torch.Tensor).double()
    moved = moved - moved[0]
    sides = moved[1:3]
    is_affine = (moved.new_tensor(_FRAME) @ sides - moved).abs().max() < TOLERANCE
    return sides.T / sides.new_tensor(size[::-1]), bool(is_affine)


@cache
def _points_type() -> Any:
    """torchvision flips a keypoint's x to width - 1 - x, but a box's to width - x.

    Its other moves take the first pixel to reach from 0 to 1, as we do. So this type has flips of
    its own. It has the other moves too, since some of those would return the plain type.
    """
    plain = sys.modules["torchvision.tv_tensors"].KeyPoints
    functional = sys.modules["torchvision.transforms.v2.functional"]
    exact = type("KeyPoints", (plain,), {})

    def flip(axis: int, points: Any) -> Any:
        xy = points.as_subclass(torch.Tensor).clone()
        xy[..., axis] = points.canvas_size[1 - axis] - xy[..., axis]
        return exact(xy, canvas_size=points.canvas_size)

    def move(usual: Callable[..., Any], points: Any, *args: Any, **kwargs: Any) -> Any:
        given = plain(points.as_subclass(torch.Tensor), canvas_size=points.canvas_size)
        moved = usual(given, *args, **kwargs)
        return exact(moved.as_subclass(torch.Tensor), canvas_size=moved.canvas_size)

    for axis, name in enumerate(_FLIPS):
        functional.register_kernel(name, exact)(partial(flip, axis))
    for name in (*_FITS, *_WARPS):
        functional.register_kernel(name, exact)(partial(move, getattr(functional, name)))
    return exact
