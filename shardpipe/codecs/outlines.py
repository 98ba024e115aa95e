"""An object's outline, as COCO stores it: polygons, or the runs of a mask. Read, written and drawn.

Both kinds are drawn by way of their crossings: the pixels at which a column enters or leaves the
object. So the work follows the outline's length and its box in the row, not the image's size.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.mask import nearest_pixels
from shardpipe.geometry import Geometry, Size

MAX_COORDINATE = 1e9
MAX_SIDE = 1 << 20  # of a run-length mask
FINE = 5  # COCO follows a polygon's edges on a grid that is this much finer than the pixels

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Polygons = tuple[Floats, ...]  # each is [point, x and y], and the object is their union


class Runs(NamedTuple):
    """A mask, as the lengths of its runs of 0 and 1 in turn, down one column after another."""

    counts: Ints
    size: Size  # which may be the image's at any scale

    @classmethod
    def of_mask(cls, mask: NDArray[Any]) -> "Runs":
        pixels = mask.T.ravel() != 0
        changes = np.flatnonzero(np.diff(pixels, prepend=False))
        return cls(np.diff(changes, prepend=0, append=pixels.size), (mask.shape[0], mask.shape[1]))


Outline = Polygons | Runs


class _Crossings(NamedTuple):
    """Those of some shapes, one shape's after another's."""

    columns: Ints
    rows: Ints
    counts: Ints  # for each shape


_NO_RUN = np.zeros(1, np.int64)


def read_outline(value: Any) -> Outline | None:
    """From a `segmentation`, or a mask's array. None if it is empty."""
    if getattr(value, "ndim", None) == 2 and all(value.shape):
        return Runs.of_mask(np.asarray(value))
    if value is None or (isinstance(value, list | Mapping) and not value):
        return None
    try:
        if isinstance(value, Mapping):
            return _read_runs(value["counts"], *value["size"])
        if isinstance(value, list):
            # A single polygon may come bare, as numbers or as pairs of them.
            is_bare = not isinstance(value[0], list) or all(_is_point(item) for item in value)
            polygons = [value] if is_bare else value
            return tuple(_read_polygon(polygon) for polygon in polygons if polygon) or None
    except (ArithmeticError, LookupError, TypeError, ValueError):
        pass
    raise ValueError(
        'a segmentation is lists of x and y, or the "counts" of runs within its "size", not '
        f"{value!r:.60}"
    )


def write_outline(outline: Outline | None) -> Any:
    """As a `segmentation` in JSON."""
    if isinstance(outline, Runs):
        return {"size": list(outline.size), "counts": _write_counts(outline.counts)}
    return [write_numbers(polygon) for polygon in outline or ()]


def write_numbers(numbers: Floats) -> list[float]:
    """As one list. Whole numbers are shorter as such, and are parsed sooner."""
    whole = numbers.astype(np.int64)
    return list((whole if (whole == numbers).all() else numbers).ravel().tolist())


def measure_area(outline: Outline, size: Size) -> float:
    """In the pixels of an image of that size."""
    if isinstance(outline, Runs):
        share = outline.counts[1::2].sum() / (outline.size[0] * outline.size[1])
        return float(share * size[0] * size[1])
    doubled = (x @ np.roll(y, 1) - y @ np.roll(x, 1) for x, y in map(np.transpose, outline))
    return float(sum(map(abs, doubled)) / 2)


def find_extent(outline: Outline) -> list[float] | None:
    """The box around it, as x0, y0, x1, y1. None for a mask with no pixel."""
    if not isinstance(outline, Runs):
        points = np.concatenate(outline)
        return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
    ends, height = outline.counts.cumsum(), outline.size[0]
    starts, stops = ends[:-1:2], ends[1::2]
    if not (filled := starts < stops).any():
        return None
    (left, top), (right, bottom) = divmod(starts[filled], height), divmod(stops[filled] - 1, height)
    rows = (top.min(), bottom.max() + 1) if (left == right).all() else (0, height)
    return [int(left[0]), int(rows[0]), int(right[-1]) + 1, int(rows[1])]


def move_points(points: Floats, geometry: Geometry) -> Floats:
    """[..., 2] in the row's pixels, wherever that is."""
    (across, _, left), (_, down, top) = geometry.affine_rows
    return points * (across, down) + (left, top)


def draw_outlines(outlines: Sequence[Outline], geometry: Geometry, out: NDArray[np.uint8]) -> None:
    """Set each one's pixels to 1, in its mask of `out`, which is [outline, height, width] of zeros.

    Polygons are moved and then filled, by the rule of pycocotools. Runs go by nearest neighbour.
    """
    polygons: list[NDArray[Any]] = []
    owners: list[int] = []
    masks = defaultdict(list)  # the numbers of those with each size
    for number, outline in enumerate(outlines):
        if isinstance(outline, Runs):
            masks[outline.size].append(number)
        else:
            polygons += outline
            owners += [number] * len(outline)
    if polygons:
        _fill(_cross_polygons(polygons, geometry), owners, out)
    for numbers in masks.values():
        _fill(_cross_runs([outlines[number] for number in numbers], geometry), numbers, out)


def to_mask(runs: Runs) -> NDArray[np.uint8]:
    """At its own size."""
    out = np.zeros((1, *runs.size), np.uint8)
    draw_outlines([runs], Geometry.whole(runs.size, runs.size), out)
    return out.reshape(runs.size)


def _is_point(item: list[Any]) -> bool:
    return len(item) == 2 and not isinstance(item[0], list)


def _read_polygon(numbers: list[Any]) -> Floats:
    points = np.array(numbers, np.float64).reshape(-1, 2)
    if not abs(points).max() < MAX_COORDINATE:
        raise ValueError
    return points


def _read_runs(stored: Any, height: int, width: int) -> Runs:
    stored = stored.encode() if isinstance(stored, str) else stored
    counts = _read_counts(stored) if isinstance(stored, bytes) else np.array(stored, np.int64)
    size = int(height), int(width)
    if not (counts.ndim == 1 and 0 < min(size) <= max(size) <= MAX_SIDE and counts.min() >= 0):
        raise ValueError
    if (rest := size[0] * size[1] - int(counts.sum(dtype=np.float64))) < 0:
        raise ValueError
    # Some tools leave out the last run of 0.
    return Runs(np.append(counts, [0] * (len(counts) % 2) + [rest]) if rest else counts, size)


def _read_counts(text: bytes) -> Ints:
    """Five bits to a letter, and a sixth for "more". From the fourth, counts are differences."""
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if codes[-1] & 32 or (codes >> 6).any():
        raise ValueError
    (lasts,) = (codes < 32).nonzero()
    starts = np.concatenate([_NO_RUN, lasts[:-1] + 1])
    digits = codes & 31
    digits[lasts] -= 2 * (digits[lasts] & 16)  # a number's last digit has its sign
    places = np.arange(len(codes)) - starts.repeat(lasts + 1 - starts)
    counts: Ints = np.add.reduceat(digits << 5 * places, starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _write_counts(counts: Ints) -> str:
    values = counts.copy()
    values[3:] -= counts[1:-2]
    bits = np.frexp(np.where(values < 0, ~values, values))[1] + 1  # with the sign
    lengths = (bits + 4) // 5
    codes = values.repeat(lengths) >> 5 * _count_up(lengths) & 31 | 32
    codes[lengths.cumsum() - 1] -= 32
    return (codes + ord("0")).astype(np.uint8).tobytes().decode()


def _count_up(counts: NDArray[Any]) -> Ints:
    """The numbers from 0 up to each count, one range after another."""
    ends = counts.cumsum()
    numbers: Ints = np.arange(ends[-1]) - (ends - counts).repeat(counts)
    return numbers


def _cross_runs(masks: list[Any], geometry: Geometry) -> _Crossings:
    """The masks are `Runs` of one size."""
    (height, width), (down, across) = masks[0].size, geometry.paste
    rows, columns = nearest_pixels((height, width), geometry)
    # They are taken as one mask, side by side. Each gets an even number of runs for that.
    ends = np.concatenate(
        [part for m in masks for part in (m.counts, _NO_RUN[: len(m.counts) % 2])]
    )
    ends = ends.cumsum()
    tops = (columns + width * np.arange(len(masks))[:, None]).ravel() * height
    # Whole runs of 1, of which the first and the last may reach into other columns.
    first = ends.searchsorted(tops, "right") & ~1
    counts = (ends.searchsorted(tops + height) + 1 & ~1) - first
    stored_rows = ends[first.repeat(counts) + _count_up(counts)] - tops.repeat(counts)
    return _Crossings(
        np.tile(np.arange(across.start, across.stop), len(masks)).repeat(counts),
        rows.searchsorted(stored_rows) + down.start,
        counts.reshape(len(masks), -1).sum(axis=1),
    )


def _cross_polygons(polygons: list[Floats], geometry: Geometry) -> _Crossings:
    """An edge is a line of cells in the fine grid, with one for each step along its longer axis.

    It crosses a column between the two cells in the column's middle, at the upper of them.
    """
    rows, columns = geometry.paste
    sizes = np.array([len(polygon) for polygon in polygons])
    stops = sizes.cumsum()
    following = np.arange(1, stops[-1] + 1)
    following[stops - 1] -= sizes
    starts = np.trunc(move_points(np.concatenate(polygons), geometry) * FINE + 0.5)
    ends = starts[following]

    middle = FINE // 2
    first = np.ceil((np.minimum(starts[:, 0], ends[:, 0]) - middle) / FINE)
    stop = np.ceil((np.maximum(starts[:, 0], ends[:, 0]) - middle) / FINE)
    first = np.maximum(first, columns.start)
    counts = np.maximum(np.minimum(stop, columns.stop) - first, 0).astype(np.int64)

    dx, dy = (ends - starts).T
    steep = abs(dy) > abs(dx)
    along = np.where(steep, dy, dx)
    x0, y0 = np.where(np.less(along, 0)[:, None], ends, starts).T
    slope = np.where(steep, dx, dy) / np.where(along, along, 1)

    column = first.repeat(counts) + _count_up(counts)
    x0, y0, slope, steep = (each.repeat(counts) for each in (x0, y0, slope, steep))
    cell, falls = column * FINE + middle, slope < 0
    # A steep edge is near the crossing at this step: either just before it, or just after.
    step = np.rint((cell + 0.5 - x0) / np.where(steep, slope, 1))
    is_past = (x0 + slope * step + 0.5 >= cell + 1) != falls
    y = np.where(steep, y0 + step - is_past, np.floor(y0 + slope * (cell - x0 + falls) + 0.5))
    row = np.minimum(np.maximum(np.ceil((y - middle) / FINE), rows.start), rows.stop)
    counts = np.add.reduceat(counts, stops - sizes)
    return _Crossings(column.astype(np.int64), row.astype(np.int64), counts)


def _fill(crossings: _Crossings, owners: list[int], out: NDArray[np.uint8]) -> None:
    """Each shape is added to the mask of its owner. Only its box is touched."""
    columns, rows, counts = crossings
    if not len(rows):
        return
    numbers, counts = np.array(owners)[counts > 0], counts[counts > 0]
    starts = counts.cumsum() - counts
    tops, lefts = np.minimum.reduceat(rows, starts), np.minimum.reduceat(columns, starts)
    bottoms, rights = np.maximum.reduceat(rows, starts), np.maximum.reduceat(columns, starts) + 1
    strides = rights - lefts + 7 & ~7
    places = rows * strides.repeat(counts) + columns - (tops * strides + lefts).repeat(counts)
    table = np.array([numbers, starts, counts, tops, bottoms, lefts, rights, strides]).T.tolist()
    last = None
    for number, start, count, top, bottom, left, right, stride in table:
        pixels = np.zeros((bottom - top + 1, stride), np.uint8)
        np.bitwise_xor.at(pixels.ravel(), places[start : start + count], np.uint8(1))
        words = pixels.view(np.uint64)  # eight columns at a time
        np.bitwise_xor.accumulate(words, axis=0, out=words)
        box, pixels = out[number, top:bottom, left:right], pixels[:-1, : right - left]
        box[:], last = pixels | box if number == last else pixels, number
