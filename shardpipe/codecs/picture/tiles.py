"""One row from the tiles of several pictures, each of which is scaled once, into its place.

Scaling is most of a mosaic's cost. So it is bilinear, as in YOLO, and tiles begin at whole pixels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.fit import as_tensor, copy_pixels, fit_pixels, scratch, stored_source
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.geometry import Box, Geometry, Size, Slices

# What `interpolate` calls, after a long list of checks under the GIL.
_bilinear: Callable[..., object] = torch._C._nn._upsample_bilinear2d_aa


def plan_tiles(
    tiles: Sequence[tuple[tuple[Header, Decoded], Geometry]], out: Pixels | None
) -> tuple[Pixels, Callable[[], None]]:
    """A row's memory, and the call that fills it, which must be made on this thread.

    The tiles have one target, and do not overlap. What they leave of it is padding.
    """
    _, first = tiles[0]
    out = np.empty((*first.target, 3), np.uint8) if out is None else out
    gaps = [out[gap] for gap in _find_gaps([tile.paste for _, tile in tiles], first.target)]
    steps = [_plan_tile(*picture, tile, out[tile.paste]) for picture, tile in tiles]
    padding = np.frombuffer(bytes(first.fill) * first.target[1], np.uint8).reshape(-1, 3)

    def fill() -> None:
        for gap in gaps:
            gap[...] = padding[: gap.shape[1]]  # NumPy would write a colour three bytes at a time
        for step in steps:
            step()

    return out, fill


def _find_gaps(places: list[Slices], size: Size) -> Iterator[Slices]:
    """Rectangles that cover what the places do not."""
    edges = {0, size[0]}.union(*((rows.start, rows.stop) for rows, _ in places))
    from_left = sorted(places, key=lambda place: place[1].start)
    for top, bottom in pairwise(sorted(edges)):
        left = 0
        for rows, columns in from_left:
            if rows.start <= top < rows.stop:
                if left < columns.start:
                    yield slice(top, bottom), slice(left, columns.start)
                left = columns.stop
        if left < size[1]:
            yield slice(top, bottom), slice(left, None)


def _plan_tile(
    header: Header, decoded: Decoded, tile: Geometry, place: Pixels
) -> Callable[[], None]:
    size = header.as_stored(upright := place.shape[:2])
    if not (window := _round_box(stored_source(tile, header, decoded.shrink), size)):
        alone = tile._replace(target=upright, destination=Box(0, 0, *upright))
        return partial(fit_pixels, decoded, header, alone, place)

    source = decoded.pixels[window]
    height, width, _ = source.shape
    # Torch would begin with the slower pass, across, on all the rows.
    sizes = [(size[0], width), size] if 4 * height > 5 * size[0] else [size]
    memories = scratch.before, scratch.after, scratch.before
    stages = list(map(_view_of, memories, [(height, width), *sizes]))
    tensors = list(map(as_tensor, stages))
    # Torch mirrors three times as fast as NumPy, but would start all its threads for that.
    by_torch = tile.flipped and header.orientation == 1 and torch.get_num_threads() == 1
    scaled = header.turn_upright(stages[-1][0])[:, :: -1 if tile.flipped else 1]

    def fill() -> None:
        stages[0][0] = source
        for step, (before, after) in zip(sizes, pairwise(tensors), strict=True):
            _bilinear(before, step, False, out=after)
        if by_torch:
            place[...] = tensors[-1].flip(3).numpy()[0].transpose(1, 2, 0)
        else:
            copy_pixels(scaled, place)

    return fill


def _round_box(box: Box, size: Size) -> Slices | None:
    """The nearest whole pixels, unless an edge would move by over half a pixel once scaled.

    That is so only for a second picture that is stored smaller than the main one.
    """
    window = []
    for start, length, side in (box.top, box.height, size[0]), (box.left, box.width, size[1]):
        first, stop = round(start), round(start + length)
        moved = max(abs(first - start), abs(stop - start - length))
        if first == stop or 2 * moved * side > length:
            return None
        window.append(slice(first, stop))
    return window[0], window[1]


def _view_of(memory: Pixels, size: Size) -> Pixels:
    """A batch of one picture: in some memory, if that is large enough."""
    fits = 3 * size[0] * size[1] <= memory.size
    return np.ndarray((1, *size, 3), np.uint8, memory if fits else None)
