"""A sample has one set of size keys, though several calls may each have cropped its picture.

Training needs those of the crop that its latent was made from, and a latent is told by its axes:
it has more than an embedding, which has more than a score.
"""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from shardpipe.decode.replay import AXES, VISIT
from shardpipe.errors import ShardpipeError
from shardpipe.fields import GEOMETRY_KEYS
from shardpipe.selection.catalog import LATENT_AXES

SIZE_KEYS = (*GEOMETRY_KEYS, "flipped")

Sizes = dict[str, Any]


def axes_of(values: Iterable[Any]) -> int:
    """The most among one row's values. A single number has none, whatever its shape."""
    shapes = (value.shape for value in values if isinstance(value, torch.Tensor | np.ndarray))
    most = max((len(shape) for shape in shapes if set(shape) != {1}), default=0)
    return min(most, LATENT_AXES)


def kept(stored: bytes | None, own: Sizes, returned: Sizes, axes: int | None) -> Sizes:
    """What the member holds: an earlier call's keys or the batch's `own`, and over them `returned`.

    `axes` are those of the new values, or None if the batch had its keys from the earlier call.
    """
    earlier = json.loads(stored) if stored else {}
    earlier_axes = earlier.pop(AXES, LATENT_AXES)
    if not earlier:
        return own | returned | {AXES: axes or 0} if own or returned else {}
    if axes is None:
        own = {name: value for name, value in own.items() if name != VISIT}
        return earlier | own | returned | {AXES: earlier_axes}
    if own and axes > earlier_axes:
        return own | returned | {AXES: axes}
    if own and axes == LATENT_AXES:
        _check_same(earlier | returned, own | returned)
    return earlier | returned | {AXES: earlier_axes}


def _check_same(earlier: Sizes, own: Sizes) -> None:
    facts = [(name, earlier.get(name, False), own.get(name, False)) for name in SIZE_KEYS]
    times = [(sizes.get(VISIT) or {}).get("times") for sizes in (earlier, own)]
    if all(times):
        facts.append(("the first and last frame at", times[0], times[1]))
    for name, before, now in facts:
        if before != now:
            raise ShardpipeError(
                f"its stored values were made from a picture with {name} {before}, and the new "
                f"ones from one with {now}. Both have two or more axes, as latents do, and a "
                "sample has one set of size keys. Use the earlier buckets, crop and flip, or "
                "start from the first source, as in Dataset(source).keep(result.keys())."
            )
