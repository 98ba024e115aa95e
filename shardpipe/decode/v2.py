"""Gives a transform from torchvision's `v2` its own types, so that it moves all with the image."""

import sys
from collections.abc import Callable
from typing import Any, get_args

import torch

from shardpipe.codecs.objects import Extra, Mirror, swap_sides
from shardpipe.codecs.raster.fit import store
from shardpipe.decode.v2_points import TOLERANCE, as_points, frame_of, linear_part
from shardpipe.errors import ShardpipeError
from shardpipe.fields import Array, BaseField, Boxes, ParsedFields
from shardpipe.geometry import Size
from shardpipe.job import Sample

# In a target while it is transformed. torchvision's keypoints have no visibility, and its flips do
# not swap left and right, so a frame of points goes along to show whether the image was mirrored.
VISIBILITY, FRAME = "keypoints_visibility", "keypoints_frame"
VECTORS_FRAME = "__frame__"  # in the sample: it shows how optical flow must be turned and scaled
LEAVE_OUT = (
    "Leave out SanitizeBoundingBoxes: a box with nothing left drops out anyway, "
    "with all its extras."
)

Target = dict[str, Any]


class TargetMismatch(ShardpipeError):
    """What a transform has done to the image cannot be done to all that follows it."""


def is_v2(transform: object) -> bool:
    v2 = sys.modules.get("torchvision.transforms.v2")
    parts = transform if isinstance(transform, torch.nn.Sequential) else [transform]
    return v2 is not None and any(isinstance(part, v2.Transform) for part in parts)


def call_v2(
    transform: Callable[[Sample], Any],
    values: Sample,
    main: str,
    following: ParsedFields,
    field: BaseField | None,
) -> Any:
    """`values` are a sample or a batch, and `field` is that of its `main` picture.

    A second picture goes as a mask, which is moved but keeps its colours.
    """
    if isinstance(picture := values[main], list):
        raise ValueError(f'torchvision would change only the first of the list in "{main}"')
    size, is_video = picture.shape[-2:], field and field.has_frames
    names = (following.keys() & values.keys()) - {main}
    values |= {name: _wrap(values[name], size) for name in names}
    if is_video:  # there, time comes before colour
        values[main] = _types().Video(picture.transpose(-4, -3))
    vectors = [
        name
        for name, own in following.items()
        if isinstance(own, Array) and own.vectors and name in values
    ]
    if vectors:
        _require_keypoints("turns and scales vectors")
        values[VECTORS_FRAME] = frame_of(size)
    channels = int(isinstance(values.get("__key__"), list))  # the axis, which is 1 in a batch
    try:
        result = transform(values)
    except ValueError as error:
        if "labels_getter" in str(error) and any(isinstance(f, Boxes) for f in following.values()):
            raise TargetMismatch(f"torchvision cannot find the labels. {LEAVE_OUT}") from None
        raise
    if vectors:
        result = _turn_vectors(result, vectors, size, channels)
    if not isinstance(result, dict):
        return _unwrap(result, size, None)
    size = getattr(result.get(main), "shape", size)[-2:]
    boxes = {name: own for name, own in following.items() if isinstance(own, Boxes)}
    result = {name: _unwrap(value, size, boxes.get(name)) for name, value in result.items()}
    return result | {main: result[main].transpose(-4, -3)} if is_video else result


def _types() -> Any:
    return sys.modules["torchvision.tv_tensors"]


def _require_keypoints(work: str) -> None:
    if not hasattr(_types(), "KeyPoints"):
        raise TargetMismatch(f"a transform {work} only from torchvision 0.23 on.")


def _turn_vectors(result: Any, names: list[str], size: Size, channels: int) -> Sample:
    """The arrays have been moved as masks. This does the same to the vectors in them."""
    if not isinstance(result, dict) or VECTORS_FRAME not in result:
        raise TargetMismatch(
            f'to move "{names[0]}", the transform must keep the dict and its keys.'
        )
    matrix, is_affine = linear_part(result.pop(VECTORS_FRAME), size)

    def turn(value: Any, axis: int) -> Any:
        if isinstance(value, list):
            return [turn(item, 0) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        old = value.as_subclass(torch.Tensor).movedim(axis, 0)
        count, new = min(len(old), 2), old.clone()
        if not is_affine or matrix[count:, :count].any():
            raise TargetMismatch(
                f'the vectors of "{names[0]}" cannot follow this transform. They follow flips, '
                "crops, padding and resizing, and with both x and y also rotations and shears."
            )
        for row, weights in enumerate(matrix[:count, :count].tolist()):
            # Leaving out the zeros keeps an unknown x, such as NaN, from spoiling y.
            parts = [old[n].double() * weight for n, weight in enumerate(weights) if weight]
            store(torch.stack(parts).sum(dim=0).numpy(), new[row].numpy())
        return new.movedim(0, axis)

    return result | {name: turn(result[name], channels) for name in names if name in result}


def _wrap(value: Any, size: Size) -> Any:
    if isinstance(value, list):
        return [_wrap(item, size) for item in value]
    if isinstance(value, dict):
        return _wrap_target(value, size)
    return _types().Mask(value) if isinstance(value, torch.Tensor) else value


def _wrap_target(target: Target, size: Size) -> Target:
    types = _types()
    wrapped = {"boxes": types.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)}
    if "masks" in target:
        wrapped["masks"] = types.Mask(target["masks"])
    if target.keys() & {"corners", "keypoints"}:
        _require_keypoints("moves keypoints and corners")
    if "corners" in target:
        wrapped["corners"] = types.BoundingBoxes(
            target["corners"].flatten(1), format="XYXYXYXY", canvas_size=size, clamping_mode=None
        )
    if (keypoints := target.get("keypoints")) is not None:
        wrapped["keypoints"] = as_points(keypoints[..., :2].contiguous(), size)
        wrapped[FRAME] = as_points(frame_of(size).repeat(len(keypoints), 1, 1), size)
        wrapped[VISIBILITY] = keypoints[..., 2]
    return target | wrapped


def _unwrap(value: Any, size: Size, field: Boxes | None) -> Any:
    types = _types()
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, size, field) for item in value)
    if not isinstance(value, dict):
        return value.as_subclass(torch.Tensor) if isinstance(value, types.TVTensor) else value
    plain = {key: _unwrap(item, size, field) for key, item in value.items()}
    boxes = value.get("boxes")
    if not isinstance(boxes, torch.Tensor if field else types.BoundingBoxes):
        return plain
    aligned = [key for key in ("boxes", "labels", *get_args(Extra)) if key in plain]
    if behind := [key for key in aligned if len(plain[key]) != len(boxes)]:
        raise TargetMismatch(
            f"the transform has removed boxes, and not their {', '.join(behind)}. {LEAVE_OUT}"
        )
    if "corners" in plain and plain["corners"].shape[1:] == (8,):
        plain["corners"] = plain["corners"].unflatten(1, (4, 2))
    if FRAME in plain:
        size = getattr(value["keypoints"], "canvas_size", size)
        mirror = field.mirror if field else None
        plain["keypoints"] = _restore_keypoints(
            plain["keypoints"], plain.pop(VISIBILITY), plain.pop(FRAME), size, mirror
        )
    if isinstance(boxes, types.BoundingBoxes) and boxes.format.name == "XYXY":
        kept = (plain["boxes"][:, 2:] > plain["boxes"][:, :2]).all(dim=1)  # as in a crop
        plain |= {} if kept.all() else {key: plain[key][kept] for key in aligned}
    return plain


def _restore_keypoints(
    points: torch.Tensor,
    visibility: torch.Tensor,
    frame: torch.Tensor,
    size: Size,
    mirror: Mirror | None,
) -> Any:
    limits = points.new_tensor(size[::-1])
    is_seen = (visibility > 0) & ((points > -TOLERANCE) & (points < limits + TOLERANCE)).all(dim=-1)
    points = points.clamp(min=0).minimum(limits)
    keypoints = torch.cat([points, visibility[..., None]], -1) * is_seen[..., None]
    if not len(frame) or torch.det((frame[0, 1:3] - frame[0, 0]).double()) >= 0:
        return keypoints
    try:
        return swap_sides(keypoints, mirror)
    except ShardpipeError as error:
        raise TargetMismatch(str(error)) from None
