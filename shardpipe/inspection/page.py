"""The HTML report: one file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterator
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element

from shardpipe.errors import printable
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.histogram import histogram
from shardpipe.inspection.markup import document, tag
from shardpipe.inspection.sheets import Tile, shown_size
from shardpipe.inspection.wording import (
    bucket_table,
    counted,
    fullest,
    left_out_lines,
    left_out_total,
    totals,
)

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
TILE = 160  # CSS pixels


def page(run: DryRun, report: dict[str, Any], sheets: dict[int, list[Tile]]) -> bytes:
    name = printable("/".join(run.manifest.path.parts[1:][-2:]))
    head = [
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: shardpipe inspect"),
        tag("style", files(__package__).joinpath("page.css").read_text("utf-8")),
    ]
    return document(head, [tag("h1", name), *_body(run, report, sheets)])


def _body(run: DryRun, report: dict[str, Any], sheets: dict[int, list[Tile]]) -> Iterator[Element]:
    yield tag("code", printable(report["stream"]))
    yield _figures(report)
    yield from (tag("p.advice", printable(line)) for line in report["advice"])
    if run.has_pictures:
        marked = report["buckets"] if run.population.buckets else []
        chart = histogram(run.manifest.shape_sides[:, :2], run.picture_counts(), marked, sheets)
        yield tag("h2", "Aspect ratios", tag("small", "pictures, on a square-root scale"))
        yield tag("div.wide", chart)

    worst_first = sorted(sheets, key=lambda number: -report["buckets"][number]["worst_crop"])
    for number in worst_first:
        bucket = report["buckets"][number]
        note = counted(bucket["samples"], "sample")
        if run.population.buckets:
            note += f", mean crop {bucket['mean_crop']:.1%}, worst first"
        yield tag("h2", bucket["name"], tag("small", note), id=f"bucket-{number}")
        tallest = max(shown_size(tile.geometry.original, TILE)[0] for tile in sheets[number])
        yield tag("div.sheet", *map(_figure, sheets[number]), style=f"--tallest:{tallest}px")

    yield tag("h2", "Buckets")
    yield _table(bucket_table(report, fullest(report)))
    yield tag("h2", "Fields")
    yield _table([["field", "samples"], *([e, f"{n:,}"] for e, n in report["fields"].items())])
    yield tag("h2", "Left out")
    yield from (tag("p", printable(line)) for line in list(left_out_lines(report)) or ["Nothing."])


def _figures(report: dict[str, Any]) -> Element:
    total = totals(report)
    figures = {
        "samples": f"{report['samples_used']:,}",
        "left out": left_out_total(report),
        "shards": f"{len(report['shards']):,}",
        "steps per epoch": f"{report['steps_per_epoch']:,}",
        "fillers": f"{report['fillers']:,}",
        "mean crop": f"{total['mean_crop']:.1%}",
        "enlarged": f"{total['enlarged'] / total['samples']:.1%}",
    }
    return tag("dl.figures", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()))


def _table(rows: list[list[str]]) -> Element:
    head = tag("tr", *(tag("th", cell) for cell in rows[0]))
    body = (tag("tr", *(tag("td", printable(cell)) for cell in row)) for row in rows[1:])
    return tag("div.wide", tag("table", head, *body))


def _figure(tile: Tile) -> Element:
    size, (top, left, rows, columns) = tile.geometry.original, tile.geometry.source
    if tile.fault:
        picture = tag("div.fault", printable(tile.fault))
    else:
        height, width = shown_size(size, TILE)
        source = f"data:image/jpeg;base64,{b64encode(tile.jpeg).decode()}"
        box = (
            f"top:{top / size[0]:.2%};left:{left / size[1]:.2%};"
            f"height:{rows / size[0]:.2%};width:{columns / size[1]:.2%}"
        )
        image = tag("img", src=source, width=width, height=height, alt="")
        picture = tag(
            "div.picture", image, tag("div.crop", style=box) if (rows, columns) != size else None
        )
    facts = [f"{size[1]}x{size[0]}", *[f"{tile.crop:.0%} lost"] * (tile.crop > 0)]
    facts += ["moved"] * tile.moved + ["enlarged"] * tile.enlarged
    key, caption = printable(tile.key), " ".join(tile.caption.split())
    name = printable(tile.name)
    words = tag(
        "figcaption",
        tag("span.facts", ", ".join(facts)),
        tag("span.caption", caption, title=caption) if caption else None,
        tag("code", key, title=key),
        tag("code", name, title=name) if name and name.rpartition(".")[0] != key else None,
    )
    return tag("figure", tag("div.well", picture), words)
