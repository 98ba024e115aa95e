"""The files that `pack` takes for an `Array`: TIFFs that are no colours, and npy with no image."""

import json
from collections.abc import Sequence
from contextlib import suppress

from shardpipe.codecs.arrays import view_npy
from shardpipe.codecs.base import Shape
from shardpipe.codecs.raster.files import DEEP_PNG, explain_channels_first, has_bands
from shardpipe.codecs.raster.files import raster_header as raster_header
from shardpipe.codecs.table import is_spatial
from shardpipe.manifest.main_image import Presence, main_image
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.locations.splits import words

NPY = "npy"


def is_raster(extension: str, data: bytes) -> bool:
    return is_spatial(extension) and has_bands(data)


def has_deep_colours(extension: str, data: bytes) -> bool:
    """Whether it is a PNG with several channels of 16 bits, of which an image keeps 8."""
    return is_spatial(extension) and bool(DEEP_PNG.match(unzip_member(extension, data)))


def is_meant_as_raster(extension: str, data: bytes, presence: Presence) -> bool:
    """One such TIFF among photos of other formats is not, and would only stop their run."""
    main = main_image(presence)
    is_among_photos = extension in main and not all(e.endswith(("tif", "tiff")) for e in main)
    with suppress(ValueError):
        return not is_among_photos and is_raster(extension, data)
    return False


def is_flow(extension: str, data: bytes) -> bool:
    """Whether a paired map has two signed channels, whose values a flip or a scale changes.

    A TIFF must also be named so, since radar has two such bands as well.
    """
    if not extension.endswith(NPY):
        return "flow" in words(extension) and is_raster(extension, data)
    array = view_npy(data)
    return array.ndim == 3 and 2 in array.shape[::2] and array.dtype.kind in "if"


def describe_array(
    extensions: Sequence[str], shape: Shape, kind: str | None, labels: Shape = ()
) -> str:
    """A field for some members, as Python code.

    `shape` is that of one, `kind` their role, and `labels` the shape of a mask that lies over it.
    """
    arguments, is_mask = [json.dumps(";".join(extensions))], kind == "mask"
    if len(shape) == 3 and (is_mask or shape == labels):  # a volume, or its labels
        arguments.append("channels=None")
    elif explain_channels_first("", shape, 2) or (labels and shape[1:] == labels != shape[:-1]):
        arguments.append('channels="first"')
    arguments += ['resize="nearest"'] * is_mask + ["vectors=True"] * (kind == "flow")
    return f"sp.Array({', '.join(arguments)})"
