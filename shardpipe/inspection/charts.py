"""The report's histograms, as SVG: of the aspect ratios, and of each column."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.errors import printable
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.wording import counted, tag

WIDTH, HEIGHT = 1120, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 1100, 62, 226  # of the plot
BINS = 121  # odd, so that square pictures have one to themselves
MAX_REACH = 3  # doublings of the ratio to each side; what lies beyond goes in the last bin
TICKS = ((8, 1), (4, 1), (3, 1), (2, 1), (3, 2), (4, 3), (1, 1))


def histogram(
    sizes: Ints, counts: Ints, buckets: list[dict[str, Any]], linked: Container[int]
) -> Element:
    """`counts` is how many pictures have each (height, width). `linked` buckets have a sheet."""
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
            tip = tag("title", f"{bucket['name']}: {counted(bucket['samples'], 'sample')}")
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


MAX_VISITS = 200_000  # that are looked at; they are in shuffled order, and evenly spaced
MAX_CHARTS, COLUMN_BINS, MAX_TEXTS = 60, 40, 8


def column_charts(run: DryRun) -> Iterator[Element]:
    visits = run.fates.visit[:: -(-len(run.fates.visit) // MAX_VISITS)]
    owners, samples = run.owners(visits)
    found: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    for owner, part in enumerate(run.parts):
        stored = np.sort(part.stored(samples[owners == owner]))
        for name, read in part.selection.view.columns.items():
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
            body = _numbers(np.concatenate(arrays)) if are_numbers else _texts(arrays, len(visits))
            yield tag("div.chart", title, *body)


def _numbers(values: NDArray[Any]) -> Iterator[Element]:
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
    marks = _short(low), f"median {_short(np.median(values))}", _short(high)
    yield tag("div.axis", *(tag("span", mark) for mark in marks))


def _texts(arrays: list[NDArray[Any]], total: int) -> Iterator[Element]:
    counts = Counter(str(value) for array in arrays for value in array.tolist())
    rows = counts.most_common(MAX_TEXTS)
    if others := len(counts) - len(rows):
        rows.append((f"{others:,} others", counts.total() - sum(count for _, count in rows)))
    for text, count in rows:
        label, share = printable(text) or '""', f"{count / total:.1%}"
        yield tag("div.share", tag("span", label, title=label), share, style=f"--share:{share}")


def _short(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e7 else f"{number:.3g}"
