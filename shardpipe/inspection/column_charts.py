"""A small histogram for each column, of the values that an epoch visits."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import printable
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.markup import tag

MAX_VISITS = 200_000  # that are looked at; they are in shuffled order, and evenly spaced
MAX_CHARTS, BINS, MAX_TEXTS = 60, 40, 8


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
        width = -(-(high - low + 1) // BINS)
        numbers = (values - low) // width
    else:
        width = high / BINS - low / BINS or 1
        numbers = np.minimum(values / width - low / width, BINS - 1)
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
