"""One row from the tiles of several pictures, each of which is scaled once, into its place."""

from collections.abc import Sequence

import numpy as np

from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.fit import fit_pixels
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.geometry import Box, Geometry


def join_pictures(
    tiles: Sequence[tuple[tuple[Header, Decoded], Geometry]], out: Pixels | None
) -> Pixels:
    """The tiles have one target, and do not overlap. What they leave of it is padding."""
    _, first = tiles[0]
    out = np.empty((*first.target, 3), np.uint8) if out is None else out
    covered = sum(tile.destination.height * tile.destination.width for _, tile in tiles)
    if 3 * covered < out.size:
        out[0] = first.fill
        out[1:] = out[0]
    for (header, decoded), tile in tiles:
        place = out[tile.paste]
        size = place.shape[:2]
        fit_pixels(decoded, header, tile._replace(target=size, destination=Box(0, 0, *size)), place)
    return out
