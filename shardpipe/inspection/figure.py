"""One thumbnail as HTML: the picture, its crop or padding, its boxes, and the words below."""

from base64 import b64encode
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from shardpipe.errors import printable
from shardpipe.geometry import Box
from shardpipe.inspection.canvas import Canvas, mapped, shown_size
from shardpipe.inspection.losses import cut_off, padding
from shardpipe.inspection.sheets import Tile
from shardpipe.inspection.wording import tag

MAX_DRAWN = 300  # boxes or views on one thumbnail
MAX_NAMED = 20  # boxes; more labels would hide the picture, so they show only under the pointer
LABEL_HEIGHT = 0.1  # about, as a share of a thumbnail's
HUE_STEP = 137.5  # degrees from one label's colour to the next, which keeps any few apart


def figure(tile: Tile, side: int) -> Element:
    if tile.fault:
        picture = tag("div.fault", printable(tile.fault))
    elif tile.strip:
        picture = tag("div.strip", *(_picture(tile, frame.jpeg, side) for frame in tile.strip))
    else:
        picture = _picture(tile, tile.jpeg, side)
    key, caption = printable(tile.key), " ".join(tile.caption.split())
    name = printable(tile.name)
    words = tag(
        "figcaption",
        tag("span.facts", ", ".join(_facts(tile))),
        tag("span", _box_count(tile)) if tile.boxes is not None else None,
        *(tag("span.malformed", printable(fault)) for fault in tile.box_faults),
        tag("span.caption", caption, title=caption) if caption else None,
        tag("code", key, title=key),
        tag("code", name, title=name) if name and name.rpartition(".")[0] != key else None,
    )
    return tag("figure", tag("div.well", picture), words)


def _picture(tile: Tile, jpeg: bytes, side: int) -> Element:
    geometry, canvas = tile.geometry, Canvas(tile.geometry)
    height, width = shown_size(canvas.size, side)
    source = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    style = f"height:{height}px;width:{width}px"
    if geometry.is_padded:
        style += ";background:rgb({:d} {:d} {:d})".format(*geometry.fill)
    return tag(
        "div.picture",
        tag("img", src=source, style=_placed(canvas.picture), alt=""),
        tag("div.crop", style=_placed(canvas.row)) if cut_off(geometry) else None,
        *_views(tile, canvas),
        *_boxes(tile, canvas),
        style=style,
    )


def _views(tile: Tile, canvas: Canvas) -> Iterator[Element]:
    for name, view in tile.views[:MAX_DRAWN]:
        top, left, height, width = view.source
        place = canvas.shares(mapped((left, top, left + width, top + height), tile.geometry))
        title = printable(name) + ", flipped" * view.flipped
        yield tag("div.view", style=_placed(place), title=title)


def _boxes(tile: Tile, canvas: Canvas) -> Iterator[Element]:
    boxes = tile.boxes or []
    for box in boxes[:MAX_DRAWN]:
        name, place = printable(box.name), canvas.shares(box.corners)
        if box.kept or (place.height and place.width):  # one beyond the picture is only counted
            yield tag(
                "div.box" if box.kept else "div.box dropped",
                _label(name, place) if len(boxes) <= MAX_NAMED else None,
                style=f"{_placed(place)};--hue:{(box.label + 1) * HUE_STEP % 360:.0f}",
                title=name + ": drops out" * (not box.kept),
            )


def _label(name: str, place: Box) -> Element:
    """Above its box where there is room, and reaching towards the middle of the picture."""
    edge = "right" if place.left + place.width / 2 > 0.5 else "left"
    level = "bottom:100%" if place.top > LABEL_HEIGHT else "top:0"
    return tag("span", name, style=f"{edge}:-2px;{level}")


def _facts(tile: Tile) -> Iterator[str]:
    geometry = tile.geometry
    yield from filter(None, [printable(tile.source)])
    yield "{1}x{0}".format(*geometry.original)
    if len(tile.strip) > 1:
        yield f"{tile.strip[0].seconds:.2f} to {tile.strip[-1].seconds:.2f} s"
    if tile.lost:
        yield f"{tile.lost:.0%} lost"
    if geometry.is_padded:
        yield f"{padding(geometry):.0%} padding"
    notes = {"moved": tile.moved, "enlarged": tile.enlarged, "flipped": geometry.flipped}
    yield from (note for note, holds in notes.items() if holds)


def _box_count(tile: Tile) -> str:
    boxes = tile.boxes or []
    count, dropped = len(boxes), sum(not box.kept for box in boxes)
    text = f"{count:,} box{'es' * (count > 1)}" if count else "no boxes"
    if dropped:
        text += f", {dropped:,} drop{'s' * (dropped == 1)} out"
    return text + f", the first {MAX_DRAWN} drawn" * (count > MAX_DRAWN)


def _placed(shares: Box) -> str:
    return ";".join(f"{name}:{share:.2%}" for name, share in shares._asdict().items())
