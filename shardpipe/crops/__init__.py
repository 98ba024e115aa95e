"""How an image is fitted to its bucket: the values of the `crop` argument.

A new crop is a subclass of `Crop`, and its name in `CROP_CLASSES`.

base      what the rest of the code may ask of any crop
resizing  the crops that scale one image to its bucket
mosaic    `Mosaic`, which joins the images of four rows
patch     `Patch`, which cuts a block at the stored scale
native    `NativeSize`, which gives each image a size of its own
"""

from typing import Literal

from shardpipe.crops.base import Crop as Crop
from shardpipe.crops.mosaic import Mosaic as Mosaic
from shardpipe.crops.native import NativeSize as NativeSize
from shardpipe.crops.patch import Patch as Patch
from shardpipe.crops.resizing import CenterCrop as CenterCrop
from shardpipe.crops.resizing import Letterbox as Letterbox
from shardpipe.crops.resizing import RandomResizedCrop as RandomResizedCrop
from shardpipe.crops.resizing import center_crop as center_crop
from shardpipe.crops.resizing import locate_in_original as locate_in_original
from shardpipe.crops.resizing import random_crop as random_crop
from shardpipe.errors import ShardpipeError

CROP_CLASSES = RandomResizedCrop, CenterCrop, Letterbox, Mosaic, NativeSize, Patch
NAMED_CROPS: dict[str, Crop] = {"center": center_crop, "random": random_crop}
CropArgument = Literal["center", "random"] | Crop


def crop_of(crop: object) -> Crop:
    """Read the `crop` argument."""
    if isinstance(crop, CROP_CLASSES):
        return crop
    if isinstance(crop, str) and crop in NAMED_CROPS:
        return NAMED_CROPS[crop]
    objects = ", ".join(f"{kind.__name__}()" for kind in CROP_CLASSES)
    raise ShardpipeError(
        f"crop must be 'center' or 'random', or one of shardpipe's {objects}, not {crop!r}."
    )
