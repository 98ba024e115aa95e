"""`to_original`: what a model has found in a batch, in the pixels of the original images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardpipe.codecs.objects import swap_sides
from shardpipe.errors import ShardpipeError
from shardpipe.fields.annotations import parse_mirror


def to_original(
    predictions: Mapping[str, Any],
    batch: Mapping[str, Any],
    row: int,
    *,
    mirror: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Maps one row's predictions, or its target, back to the original image.

        results = model(batch["image"] / 255)
        found = [to_original(result, batch, row) for row, result in enumerate(results)]

    It undoes the stream's scale, crop, padding and flip, and those of `pack --resize`. It knows
    nothing of what a transform has moved. Tensors stay on their device.

    Args:
        predictions: A dict of tensors in the batch's pixels. These keys are mapped, and any other
            is returned as it is:

            - `boxes`, `[N, 4]` as x0, y0, x1, y1, are clipped to the image.
            - `masks`, `[..., H, W]`, get the original's height and width, with 0 where the crop
              has cut it off. They may cover the row at any resolution. Floats are interpolated
              bilinearly, so apply a threshold afterwards. Other types go by nearest neighbour.
            - `keypoints` are `[N, K, 2]` or `[N, K, 3]`. One that is 0, 0, 0 stays so.
            - `corners` are `[N, 4, 2]`, and are not clipped.
        batch: It needs `affine`, `original_size` and `target_size`.
        row: Which of its rows.
        mirror: Each keypoint's partner, as in `Boxes`. Only keypoints of a flipped row need it.
    """
    if not isinstance(predictions, Mapping):
        raise ShardpipeError(
            "to_original takes the predictions of one row, as a dict with keys such as "
            f'"boxes", not {type(predictions).__name__}.'
        )
    if lacking := [key for key in ("affine", "original_size", "target_size") if key not in batch]:
        raise ShardpipeError(f'to_original needs the batch\'s "{lacking[0]}", which it lacks.')
    (across, _, left), (_, down, top) = batch["affine"][row].tolist()
    height, width = batch["original_size"][row].tolist()
    rows, columns = batch["target_size"][row].tolist()

    def unmap(points: Tensor) -> Tensor:
        points = points.to(torch.promote_types(points.dtype, torch.float32))
        return (points - points.new_tensor([left, top])) / points.new_tensor([across, down])

    mapped = dict(predictions)
    if (boxes := _take(predictions, "boxes", 2, (4,))) is not None:
        points = unmap(boxes.unflatten(1, (2, 2)))
        points = points.flip(1).where(points.new_tensor([across, down]) < 0, points)
        mapped["boxes"] = points.clamp(min=0).minimum(points.new_tensor([width, height])).flatten(1)
    if (corners := _take(predictions, "corners", 3, (2,))) is not None:
        mapped["corners"] = unmap(corners)
    if (keypoints := _take(predictions, "keypoints", 3, (2, 3))) is not None:
        moved = torch.cat([unmap(keypoints[..., :2]), keypoints[..., 2:]], dim=-1)
        if keypoints.shape[-1] == 3:
            moved *= keypoints.any(dim=-1, keepdim=True)
        if across < 0:
            moved = swap_sides(moved, _check_mirror(mirror, moved), "to_original")
        mapped["keypoints"] = moved
    if (masks := _take(predictions, "masks")) is not None:
        masks = _resample(masks, -1, width, across / columns, left / columns)
        mapped["masks"] = _resample(masks, -2, height, down / rows, top / rows)
    return mapped


def _take(
    predictions: Mapping[str, Any], key: str, axes: int | None = None, last: tuple[int, ...] = ()
) -> Tensor | None:
    """The value, if it is there. It must have that many `axes`, and one of the `last` sizes."""
    if predictions.get(key) is None:
        return None
    value = torch.as_tensor(predictions[key])
    if not (value.ndim == axes and value.shape[-1] in last if axes else value.ndim >= 2):
        forms = {"boxes": "N, 4", "corners": "N, 4, 2", "keypoints": "N, K, 3", "masks": "N, H, W"}
        raise ShardpipeError(f'"{key}" must be [{forms[key]}], not {list(value.shape)}.')
    return value


def _check_mirror(mirror: Sequence[int] | None, keypoints: Tensor) -> Sequence[int] | None:
    partners = parse_mirror(mirror)
    if partners and len(keypoints) and len(partners) != keypoints.shape[1]:
        raise ShardpipeError(
            f"mirror lists {len(partners)} keypoint(s), and there are {keypoints.shape[1]}."
        )
    return partners


def _resample(masks: Tensor, axis: int, count: int, step: float, start: float) -> Tensor:
    """Along one axis, the values at `count` pixels. `start` and `step` are shares of that axis."""
    side = masks.shape[axis]
    centres = ((torch.arange(count, dtype=torch.float64) + 0.5) * step + start) * side
    shape = (-1,) if axis == -1 else (-1, 1)

    def take(places: Tensor) -> Tensor:
        return masks.index_select(axis, places.long().clamp(0, side - 1).to(masks.device))

    if masks.is_floating_point():
        before = (centres - 0.5).floor()
        values = take(before).lerp_(
            take(before + 1), (centres - 0.5 - before).to(masks).view(shape)
        )
    else:
        values = take(centres.floor())
    if (outside := (centres < 0) | (centres >= side)).any():
        values.masked_fill_(outside.to(masks.device).view(shape), 0)
    return values
