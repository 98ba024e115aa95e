"""The HTML report: one file, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, tostring

import numpy as np

from shardpipe.errors import abridge, printable
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.figures import (
    Canvas,
    Child,
    draw_column_charts,
    draw_ratio_histogram,
    draw_thumbnail,
    tag,
)
from shardpipe.inspection.losses import Loss, share_cut_off
from shardpipe.inspection.tables import (
    bucket_table,
    bucket_totals,
    format_count,
    frames_table,
    fullest_buckets,
    left_out_lines,
    left_out_total,
    length_lines,
    next_change_lines,
    source_table,
    timeline_table,
)
from shardpipe.inspection.thumbnails import Thumbnail, shown_size

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
TILE, BOXES_TILE = 160, 256  # CSS pixels; the labels of boxes need room
STRIP_TILE, STRIP_GAP = 132, 2  # so that two strips fit side by side


class ShownStep(NamedTuple):
    """The images of one step."""

    number: int
    batches: dict[str, list[Thumbnail]]  # by heading


def render_page(
    run: DryRun, report: dict[str, Any], sheets: dict[int, list[Thumbnail]], step: ShownStep
) -> bytes:
    names = ("/".join(manifest.path.parts[1:][-2:]) for manifest in run.manifests)
    name = abridge([source["name"] for source in report.get("sources", ())] or list(names))
    head = [
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: shardpipe inspect"),
        tag("style", files(__package__).joinpath("page.css").read_text("utf-8")),
    ]
    return _serialize(head, [tag("h1", name), *_body(run, report, sheets), *_step(step)])


def _body(
    run: DryRun, report: dict[str, Any], sheets: dict[int, list[Thumbnail]]
) -> Iterator[Element]:
    yield tag("code", printable(report["stream"]))
    yield _key_figures(report, run.loss)
    yield from (
        tag("p.advice", printable(line)) for line in (*next_change_lines(report), *report["advice"])
    )
    for title, rows in ("Timeline", timeline_table(report)), ("Sources", source_table(report)):
        yield from (tag("h2", title), _table(rows)) if rows else ()
    if pictured := [part for part in run.parts if part.picture and part.picture_counts().any()]:
        sizes = np.concatenate([part.selection.picture_sizes for part in pictured])
        counts = np.concatenate([part.picture_counts() for part in pictured])
        marked = report["buckets"] if run.population.buckets else []
        chart = draw_ratio_histogram(sizes, counts, marked, sheets)
        yield tag("h2", "Aspect ratios", tag("small", "samples, on a square-root scale"))
        yield tag("div.wide", chart)
    if by_frames := frames_table(report):
        yield from (tag("h2", "Frames by ratio"), _table(by_frames))
    yield tag("h2", "Columns", tag("small", "as shares of the epoch's visits"))
    yield tag("div.charts", *draw_column_charts(run))

    thumbnails = [thumbnail for sheet in sheets.values() for thumbnail in sheet]
    has_boxes = any(thumbnail.boxes for thumbnail in thumbnails)
    if thumbnails:
        yield tag("p.legend", " ".join(_legend(run.epoch, thumbnails)))
    worst_first = sorted(sheets, key=lambda n: -report["buckets"][n].get(f"worst_{run.loss}", 0))
    for number in worst_first:
        bucket = report["buckets"][number]
        note = format_count(bucket["samples"], "sample")
        if run.population.buckets and run.loss:
            note += f", mean {run.loss} {bucket[f'mean_{run.loss}']:.1%}, worst first"
        yield tag("h2", bucket["name"], tag("small", note), id=f"bucket-{number}")
        yield _sheet(sheets[number], has_boxes)

    yield tag("h2", "Buckets")
    yield _table(bucket_table(report, fullest_buckets(report)))
    yield from (tag("p", line) for line in length_lines(report))
    yield tag("h2", "Fields")
    yield _table([["field", "samples"], *([e, f"{n:,}"] for e, n in report["fields"].items())])
    yield tag("h2", "Left out")
    yield from (tag("p", printable(line)) for line in list(left_out_lines(report)) or ["Nothing."])


def _step(step: ShownStep) -> Iterator[Element]:
    parts = []
    for heading, thumbnails in step.batches.items():
        title = tag("h2", f"Step {step.number:,}", tag("small", heading))
        parts += [title, _sheet(thumbnails, any(thumbnail.boxes for thumbnail in thumbnails))]
    if parts:
        yield tag("section", *parts, id="step")


def _key_figures(report: dict[str, Any], loss: Loss | None) -> Element:
    total = bucket_totals(report)
    figures = {
        "samples": f"{report['samples_used']:,}",
        "left out": left_out_total(report),
        "shards": f"{len(report['shards']):,}",
        "steps per epoch": f"{report['steps_per_epoch']:,}",
        "fillers": f"{report['fillers']:,}",
        **({f"mean {loss}": f"{total[f'mean_{loss}']:.1%}"} if loss else {}),
        "enlarged": f"{total['enlarged'] / total['samples']:.1%}",
    }
    if "fill" in report:
        del figures["enlarged"]
        figures["budget filled"] = f"{report['fill']['share']:.1%}"
    if "waste" in report:
        figures["waste"] = f"{total['waste']:.1%}"
    return tag("dl.figures", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _table(rows: list[list[str]]) -> Element:
    head = tag("tr", *(tag("th", cell) for cell in rows[0]))
    body = (tag("tr", *(tag("td", printable(cell)) for cell in row)) for row in rows[1:])
    return tag("div.wide", tag("table", head, *body))


def _sheet(thumbnails: list[Thumbnail], has_boxes: bool) -> Element:
    frames = max(1, *(len(thumbnail.strip) for thumbnail in thumbnails))
    side = BOXES_TILE if has_boxes else STRIP_TILE if frames > 1 else TILE
    tallest = max(shown_size(Canvas(thumbnail.geometry).size, side)[0] for thumbnail in thumbnails)
    figures = (draw_thumbnail(thumbnail, side) for thumbnail in thumbnails)
    width = frames * (side + STRIP_GAP) - STRIP_GAP
    return tag("div.sheet", *figures, style=f"--side:{width}px;--tallest:{tallest}px")


def _legend(epoch: int, thumbnails: list[Thumbnail]) -> Iterator[str]:
    """A sentence for each kind of mark that the thumbnails have."""
    yield f"Thumbnails show each sample as it comes in epoch {epoch}."
    if any(len(thumbnail.strip) > 1 for thumbnail in thumbnails):
        yield "A clip's strip runs from the first frame that it gets to the last."
    if any(share_cut_off(thumbnail.geometry) for thumbnail in thumbnails):
        yield "The darkened part is cut off."
    if any(thumbnail.geometry.is_padded for thumbnail in thumbnails):
        yield "The plain border is padding."
    if any(thumbnail.views for thumbnail in thumbnails):
        yield "Yellow frames are the crops of Picture fields."
    if any(thumbnail.boxes for thumbnail in thumbnails):
        yield "Solid boxes are in the batch, and dashed ones drop out."
    if any(thumbnail.overlay for thumbnail in thumbnails):
        yield "Masks are tinted, keypoints are dots, and slanted frames are oriented boxes."


def _serialize(head: Iterable[Child], body: Iterable[Child]) -> bytes:
    page = tag(
        "html", tag("head", tag("meta", charset="utf-8"), *head), tag("body", *body), lang="en"
    )
    text = "<!doctype html>\n" + tostring(page, "unicode", method="html") + "\n"
    return text.encode(errors="backslashreplace")
