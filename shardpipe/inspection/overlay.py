"""The masks, corners and keypoints of a thumbnail's objects, as a clear sheet to lay over it."""

import colorsys
import io
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from shardpipe.codecs.objects import Extra, Objects, move_keypoints
from shardpipe.codecs.outlines import draw_outlines, move_points
from shardpipe.geometry import Colour, Geometry

DRAWN: tuple[Extra, ...] = "masks", "corners", "keypoints"
HUE_STEP = 137.5  # degrees from one label's colour to the next, which keeps any few apart
MASK_ALPHA, RADIUS = 110, 3


def hue_of(label: int) -> float:
    return (label + 1) * HUE_STEP % 360


def draw_overlay(shown: Iterable[tuple[Objects, int]], whole: Geometry) -> bytes:
    """A PNG, or nothing if it would be blank. `shown` has the number of each object in its list."""
    sheet = Image.new("RGBA", whole.target[::-1])
    pen, shown = ImageDraw.Draw(sheet), list(shown)
    for objects, number in shown:
        if "masks" in objects.extras:
            mask = np.zeros((1, *whole.target), np.uint8)
            draw_outlines([objects.extras["masks"][number]], whole, mask)
            sheet.paste((*_colour(objects, number), MASK_ALPHA), mask=Image.fromarray(mask[0] > 0))
    for objects, number in shown:
        colour = _colour(objects, number)
        if "corners" in objects.extras:
            corners = objects.extras["corners"][number]
            if len(set(corners[:, 0])) > 2 or len(set(corners[:, 1])) > 2:  # not the box once more
                points = move_points(corners[[0, 1, 2, 3, 0]], whole).clip(-1e4, 1e4)
                pen.line(points.ravel().tolist(), colour, width=2)
        if "keypoints" in objects.extras:
            for x, y, seen in move_keypoints(objects.extras["keypoints"][number], whole).tolist():
                if seen:
                    pen.circle((x, y), RADIUS, colour, outline="black")
    if not sheet.getbbox():
        return b""
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _colour(objects: Objects, number: int) -> Colour:
    """That of its box, in page.css."""
    red, green, blue = colorsys.hls_to_rgb(hue_of(int(objects.labels[number])) / 360, 0.62, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)
