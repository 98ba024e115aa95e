"""The page's figures, as HTML and SVG: a thumbnail with its crop and boxes, and the histograms.

Elements are built as a tree, so that users' text stays text.
"""

import math
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.errors import printable
from shardpipe.geometry import Box, Geometry
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.losses import share_cut_off, share_padded
from shardpipe.inspection.overlay import hue_of
from shardpipe.inspection.tables import format_count
from shardpipe.inspection.thumbnails import MAX_DRAWN, Rectangle, Thumbnail, map_corners, shown_size
from shardpipe.manifest.checksums import Checksums

Child = Element | str | None

MAX_NAMED = 20  # boxes; more labels would hide the image, so they show only under the pointer
LABEL_HEIGHT = 0.1  # about, as a share of a thumbnail's

WIDTH, HEIGHT = 1120, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 1100, 62, 226  # of the plot
BINS = 121  # odd, so that square images have one to themselves
MAX_REACH = 3  # doublings of the ratio to each side; what lies beyond goes in the last bin
TICKS = ((8, 1), (4, 1), (3, 1), (2, 1), (3, 2), (4, 3), (1, 1))

MAX_VISITS = 200_000  # that are looked at; they are in shuffled order, and evenly spaced
MAX_CHARTS, COLUMN_BINS, MAX_TEXTS = 60, 40, 8


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`tag("p.note", "text", aria_label="x")`: a class may follow the name, after a dot."""
    name, _, classes = name.partition(".")
    element = Element(name, {"class": classes} if classes else {})
    for attribute, value in attributes.items():
        element.set(attribute.replace("_", "-"), str(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def draw_thumbnail(thumbnail: Thumbnail, side: int) -> Element:
    if thumbnail.fault:
        picture = tag("div.fault", printable(thumbnail.fault))
    elif thumbnail.strip:
        picture = tag(
            "div.strip", *(_draw_image(thumbnail, frame.jpeg, side) for frame in thumbnail.strip)
        )
    else:
        picture = _draw_image(thumbnail, thumbnail.jpeg, side)
    key, caption = printable(thumbnail.key), " ".join(thumbnail.caption.split())
    name = printable(thumbnail.name)
    words = tag(
        "figcaption",
        tag("span.facts", ", ".join(_facts(thumbnail))),
        tag("span", _box_count(thumbnail)) if thumbnail.boxes is not None else None,
        *(tag("span.malformed", printable(fault)) for fault in thumbnail.box_faults),
        tag("span.caption", caption, title=caption) if caption else None,
        tag("code", key, title=key),
        tag("code", name, title=name) if name and name.rpartition(".")[0] != key else None,
    )
    return tag("figure", tag("div.well", picture), words)


class Canvas:
    """The image with the row inside it or, where there is padding, the other way round."""

    def __init__(self, geometry: Geometry) -> None:
        (h, w), (height, width) = geometry.original, geometry.target
        picture, row = map_corners((0, 0, w, h), geometry), (0, 0, width, height)
        self._whole = row if geometry.is_padded else picture
        self.size = geometry.target if geometry.is_padded else geometry.original
        self.picture, self.row = self.shares(picture), self.shares(row)

    def shares(self, corners: Rectangle) -> Box:
        """A rectangle of the batch's pixels, in shares of the canvas and clipped to it."""
        left, top, right, bottom = self._whole
        x0, x1 = (min(max((x - left) / (right - left), 0), 1) for x in corners[::2])
        y0, y1 = (min(max((y - top) / (bottom - top), 0), 1) for y in corners[1::2])
        return Box(y0, x0, y1 - y0, x1 - x0)


def _draw_image(thumbnail: Thumbnail, jpeg: bytes, side: int) -> Element:
    geometry, canvas = thumbnail.geometry, Canvas(thumbnail.geometry)
    height, width = shown_size(canvas.size, side)
    source = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    style = f"height:{height}px;width:{width}px"
    if geometry.is_padded:
        style += ";background:rgb({:d} {:d} {:d})".format(*geometry.fill)
    return tag(
        "div.picture",
        tag("img", src=source, style=_position_style(canvas.picture), alt=""),
        _draw_overlay(thumbnail.overlay, canvas) if thumbnail.overlay else None,
        tag("div.crop", style=_position_style(canvas.row)) if share_cut_off(geometry) else None,
        *_draw_views(thumbnail, canvas),
        *_draw_boxes(thumbnail, canvas),
        style=style,
    )


def _draw_overlay(png: bytes, canvas: Canvas) -> Element:
    source = f"data:image/png;base64,{b64encode(png).decode()}"
    return tag("img.overlay", src=source, style=_position_style(canvas.picture), alt="")


def _draw_views(thumbnail: Thumbnail, canvas: Canvas) -> Iterator[Element]:
    for name, view in thumbnail.views[:MAX_DRAWN]:
        top, left, height, width = view.source
        place = canvas.shares(
            map_corners((left, top, left + width, top + height), thumbnail.geometry)
        )
        title = printable(name) + ", flipped" * view.flipped
        yield tag("div.view", style=_position_style(place), title=title)


def _draw_boxes(thumbnail: Thumbnail, canvas: Canvas) -> Iterator[Element]:
    boxes = thumbnail.boxes or []
    for box in boxes[:MAX_DRAWN]:
        name, place = printable(box.name), canvas.shares(box.corners)
        if box.kept or (place.height and place.width):  # one beyond the image is only counted
            yield tag(
                "div.box" if box.kept else "div.box dropped",
                _draw_label(name, place) if len(boxes) <= MAX_NAMED else None,
                style=f"{_position_style(place)};--hue:{hue_of(box.label):.0f}",
                title=name + ": drops out" * (not box.kept),
            )


def _draw_label(name: str, place: Box) -> Element:
    """Above its box where there is room, and reaching towards the middle of the image."""
    edge = "right" if place.left + place.width / 2 > 0.5 else "left"
    level = "bottom:100%" if place.top > LABEL_HEIGHT else "top:0"
    return tag("span", name, style=f"{edge}:-2px;{level}")


def _facts(thumbnail: Thumbnail) -> Iterator[str]:
    geometry = thumbnail.geometry
    yield from filter(None, [printable(thumbnail.source)])
    yield "{1}x{0}".format(*geometry.original)
    if len(thumbnail.strip) > 1:
        yield f"{thumbnail.strip[0].seconds:.2f} to {thumbnail.strip[-1].seconds:.2f} s"
    if thumbnail.lost:
        yield f"{thumbnail.lost:.0%} lost"
    if geometry.is_padded:
        yield f"{share_padded(geometry):.0%} padding"
    notes = {"moved": thumbnail.moved, "enlarged": thumbnail.enlarged, "flipped": geometry.flipped}
    yield from (note for note, holds in notes.items() if holds)


def _box_count(thumbnail: Thumbnail) -> str:
    boxes = thumbnail.boxes or []
    count, dropped = len(boxes), sum(not box.kept for box in boxes)
    text = f"{count:,} box{'es' * (count > 1)}" if count else "no boxes"
    if dropped:
        text += f", {dropped:,} drop{'s' * (dropped == 1)} out"
    return text + f", the first {MAX_DRAWN} drawn" * (count > MAX_DRAWN)


def _position_style(shares: Box) -> str:
    return ";".join(f"{name}:{share:.2%}" for name, share in shares._asdict().items())


def draw_ratio_histogram(
    sizes: Ints, counts: Ints, buckets: list[dict[str, Any]], linked: Container[int]
) -> Element:
    """`counts` is how many images have each (height, width). `linked` buckets have a sheet."""
    ratios = np.log2(sizes[counts > 0, 1] / sizes[counts > 0, 0])
    marks = [(math.log2(b["shape"][1] / b["shape"][0]), b) for b in buckets]
    widest = max(float(np.abs(ratios).max()), 1, *(abs(ratio) for ratio, _ in marks))
    reach = min(widest, MAX_REACH) + 0.05
    clipped = ratios.clip(-reach, reach)
    heights, edges = np.histogram(clipped, BINS, (-reach, reach), weights=counts[counts > 0])

    def x(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (ratio + reach) / (2 * reach), 1)

    def y(count: float) -> float:
        """A square root, or one common ratio would flatten all the others."""
        return round(BOTTOM - (BOTTOM - TOP - 8) * math.sqrt(count / heights.max()), 1)

    def parts() -> Iterator[Element]:
        for count in sorted({int(heights.max()) // share for share in (1, 4, 16)} | {0}):
            yield tag("line.grid", x1=LEFT, x2=RIGHT, y1=y(count), y2=y(count))
            yield tag("text.count", f"{count:,}", x=LEFT - 6, y=y(count) + 4)
        for wide, high in sorted({*TICKS, *(tick[::-1] for tick in TICKS)}):
            if abs(ratio := math.log2(wide / high)) <= reach:
                yield tag("text.ratio", f"{wide}:{high}", x=x(ratio), y=BOTTOM + 17)
        for count, low, high in zip(heights.tolist(), edges, edges[1:], strict=False):
            if count:
                tip = tag("title", f"{count:,} with a ratio of {2**low:.2f} to {2**high:.2f}")
                top, width = min(y(count), BOTTOM - 1), round(x(high) - x(low) - 1, 1)
                yield tag("rect.bar", tip, x=x(low), y=top, width=width, height=BOTTOM - top)
        labelled: list[float] = []  # the fullest buckets have first pick of the room
        for ratio, bucket in sorted(marks, key=lambda mark: -mark[1]["samples"]):
            at = x(min(max(ratio, -reach), reach))
            tip = tag("title", f"{bucket['name']}: {format_count(bucket['samples'], 'sample')}")
            mark = tag("a.bucket" if bucket["samples"] else "a.bucket empty", tip)
            if bucket["number"] in linked:
                mark.set("href", f"#bucket-{bucket['number']}")
            mark.append(tag("line", x1=at, x2=at, y1=TOP, y2=BOTTOM))
            if all(abs(at - other) >= 13 for other in labelled):  # a line's height
                turn = f"translate({at + 2} {TOP - 4}) rotate(-60)"
                mark.append(tag("text", "{1}x{0}".format(*bucket["shape"]), transform=turn))
                labelled.append(at)
            yield mark

    label = "Samples by aspect ratio, with a line at each bucket"
    return tag("svg", *parts(), viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=label)


def draw_column_charts(run: DryRun) -> Iterator[Element]:
    visits = run.outcomes.visit[:: -(-len(run.outcomes.visit) // MAX_VISITS)]
    owners, samples = run.owners(visits)
    found: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    for owner, part in enumerate(run.parts):
        stored = np.sort(part.stored(samples[owners == owner]))
        for name, read in part.selection.view.columns.items():
            if isinstance(read, Checksums):  # whose spread says nothing
                continue
            cells = read(stored)
            cells = cells._replace(values=cells.values[cells.present])
            found[name].append(cells._replace(present=cells.present[cells.present]).array())
    for name in sorted(found)[:MAX_CHARTS]:
        if arrays := [array for array in found[name] if len(array)]:
            are_numbers = all(array.dtype.kind in "iuf" for array in arrays)
            missing = 1 - sum(map(len, arrays)) / len(visits)
            title = tag(
                "h3", printable(name), tag("small", f"{missing:.1%} missing" * (missing > 0))
            )
            body = (
                _draw_numbers(np.concatenate(arrays))
                if are_numbers
                else _draw_texts(arrays, len(visits))
            )
            yield tag("div.chart", title, *body)


def _draw_numbers(values: NDArray[Any]) -> Iterator[Element]:
    is_whole, values = values.dtype.kind != "f", values.astype(np.float64)
    if not len(values := values[np.isfinite(values)]):
        return
    low, high = float(values.min()), float(values.max())
    if is_whole and high < 1 << 50:  # each bar has equally many whole numbers
        width = -(-(high - low + 1) // COLUMN_BINS)
        numbers = (values - low) // width
    else:
        width = high / COLUMN_BINS - low / COLUMN_BINS or 1
        numbers = np.minimum(values / width - low / width, COLUMN_BINS - 1)
    counts = np.bincount(numbers.astype(np.int64).clip(0))

    def bars() -> Iterator[Element]:
        for number, count in enumerate(counts.tolist()):
            tip = f"{count / len(values):.1%} from {low + number * width:,.6g}"
            yield tag(
                "i", title=tip, style=f"height:{max(count / counts.max(), 0.02 * bool(count)):.1%}"
            )

    yield tag("div.bars", *bars())
    marks = _format_number(low), f"median {_format_number(np.median(values))}", _format_number(high)
    yield tag("div.axis", *(tag("span", mark) for mark in marks))


def _draw_texts(arrays: list[NDArray[Any]], total: int) -> Iterator[Element]:
    counts = Counter(str(value) for array in arrays for value in array.tolist())
    rows = counts.most_common(MAX_TEXTS)
    if others := len(counts) - len(rows):
        rows.append((f"{others:,} others", counts.total() - sum(count for _, count in rows)))
    for text, count in rows:
        label, share = printable(text) or '""', f"{count / total:.1%}"
        yield tag("div.share", tag("span", label, title=label), share, style=f"--share:{share}")


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e7 else f"{number:.3g}"
