"""A sample's objects, moved to where its image's pixels went, and joined with other tiles'."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.outlines import Floats, Ints, draw_outlines, move_points
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Geometry, Size

Extra = Literal["masks", "keypoints", "corners", "crowd", "area", "index"]
Mirror = Sequence[int]  # each keypoint's partner

# A box that its tile cuts stays only if this much is left: of its area, and of each side in pixels.
LEAST_SHARE, LEAST_SIDE = 0.1, 2
SLACK = 1e-6  # pixels, by which rounding may take a keypoint past the edge


class Objects(NamedTuple):
    """What a member says, in the pixels of its upright image. Nothing is clipped yet."""

    boxes: Floats  # [N, 4]: x0, y0, x1, y1
    labels: Ints
    extras: Mapping[Extra, Any]  # an array of N for each, but for "masks" a list of outlines


Tile = tuple[Objects, Geometry]


def no_objects(extras: Sequence[Extra], keypoints: int) -> Objects:
    empty = {
        "masks": [],
        "keypoints": np.zeros((0, keypoints, 3)),
        "corners": np.zeros((0, 4, 2)),
        "crowd": np.zeros(0, np.bool_),
        "area": np.zeros(0),
        "index": np.zeros(0, np.int64),
    }
    return Objects(np.zeros((0, 4)), np.zeros(0, np.int64), {name: empty[name] for name in extras})


def join_extras(name: Extra, parts: Sequence[Any]) -> Any:
    """One extra of several groups of objects. Those with fewer keypoints get unseen ones."""
    if name == "masks":
        return [outline for part in parts for outline in part]
    if name == "keypoints" and len(counts := {part.shape[1] for part in parts}) > 1:
        parts = [np.pad(part, ((0, 0), (0, max(counts) - part.shape[1]), (0, 0))) for part in parts]
    return _join(parts)


def make_target(
    tiles: Sequence[Tile], mirror: Mirror | None, drops_remnants: bool = False
) -> dict[str, Any]:
    """A row's objects, in the form that torchvision's detectors and torchmetrics take."""
    from shardpipe.codecs.tensors import as_tensor

    boxes, kept = move_boxes(tiles, drops_remnants)
    labels = _join([objects.labels for objects, _ in tiles])
    target = {"boxes": boxes[kept], "labels": labels[kept]}
    for name in tiles[0][0].extras:
        parts = [(objects.extras[name], geometry) for objects, geometry in tiles]
        if name == "masks":
            target[name] = _draw_masks(parts, kept, tiles[0][1].target)
            continue
        if name == "keypoints":
            moved = [_follow_flip(move_keypoints(p, g), g.flipped, mirror) for p, g in parts]
        else:
            moved = [move_points(p, g) if name == "corners" else p for p, g in parts]
        values = join_extras(name, moved)[kept]
        target[name] = values.astype(np.float32) if values.dtype.kind == "f" else values
    return {name: as_tensor(values) for name, values in target.items()}


def move_boxes(
    tiles: Sequence[Tile], drops_remnants: bool = False
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """All boxes in the row's pixels, clipped to their tiles, and which of them stay."""
    table = np.array([_describe_tile(geometry) for _, geometry in tiles], np.float64)
    if len(tiles) > 1:
        table = table.repeat([len(objects.boxes) for objects, _ in tiles], axis=0)
    scale, shift, least, most = table.reshape(-1, 4, 1, 2).transpose(1, 0, 2, 3)
    whole = _join([objects.boxes for objects, _ in tiles]).reshape(-1, 2, 2) * scale + shift
    whole.sort(axis=1)  # [box, corner, axis], in which a flip swaps left and right
    # Rounded, so that a box that only touches the crop's edge leaves no sliver.
    points = np.minimum(np.maximum(whole, least), most).round(6).astype(np.float32)
    sides = points[:, 1] - points[:, 0]
    kept = (sides > 0).all(axis=1)
    if drops_remnants:
        uncut = whole[:, 1] - whole[:, 0]
        is_whole = (sides > uncut - 1e-3).all(axis=1)
        has_share = sides.prod(axis=1) >= LEAST_SHARE * uncut.prod(axis=1)
        kept &= is_whole | (has_share & (sides >= LEAST_SIDE).all(axis=1))
    return points.reshape(-1, 4), kept


def move_keypoints(keypoints: Floats, geometry: Geometry) -> Floats:
    """[N, K, 3] in the row's pixels. One that is unseen, or outside the tile, becomes 0, 0, 0."""
    across, down, *shift, left, top, right, bottom = _describe_tile(geometry)
    moved = keypoints * (across, down, 1) + (*shift, 0)
    x, y, visibility = moved[..., 0], moved[..., 1], moved[..., 2]
    inside = (x > left - SLACK) & (x < right + SLACK) & (y > top - SLACK) & (y < bottom + SLACK)
    return np.where((inside & (visibility > 0))[..., None], moved, 0)


def swap_sides(keypoints: Any, mirror: Mirror | None, argument_of: str = "Boxes") -> Any:
    """Keypoints [N, K, ...] of a mirrored image, in which a left hand looks like a right one."""
    if not len(keypoints) or keypoints.shape[1] < 2:
        return keypoints
    if mirror is None:
        raise ShardpipeError(
            f"A flip swaps left and right keypoints, and nothing says which of the "
            f"{keypoints.shape[1]} are partners. List each one's, as in {argument_of}(..., "
            "mirror=[0, 2, 1]) for a nose and two eyes, or do not flip."
        )
    return keypoints[:, list(mirror)]


def is_mirror(partners: Sequence[Any]) -> bool:
    """Whether each keypoint is its partner's partner."""
    numbers = range(len(partners))
    are_numbers = all(type(partner) is int and partner in numbers for partner in partners)
    return bool(numbers) and are_numbers and all(partners[partners[n]] == n for n in numbers)


def _join(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _follow_flip(keypoints: Floats, flipped: bool, mirror: Mirror | None) -> Any:
    return swap_sides(keypoints, mirror) if flipped else keypoints


def _describe_tile(geometry: Geometry) -> tuple[float, ...]:
    (across, _, x), (_, down, y) = geometry.affine_rows
    top, left, height, width = geometry.destination
    return across, down, x, y, left, top, left + width, top + height


def _draw_masks(
    parts: Sequence[tuple[Any, Geometry]], kept: NDArray[np.bool_], size: Size
) -> NDArray[np.uint8]:
    masks = np.zeros((np.count_nonzero(kept), *size), np.uint8)
    stays, done = iter(kept.tolist()), 0
    for outlines, geometry in parts:
        outlines = [outline for outline in outlines if next(stays)]
        draw_outlines(outlines, geometry, masks[done : done + len(outlines)])
        done += len(outlines)
    return masks
