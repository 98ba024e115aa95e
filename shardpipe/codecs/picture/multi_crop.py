"""Moved to `codec`."""

from shardpipe.codecs.picture.codec import MultiCropCodec as MultiCropCodec
from shardpipe.crops import Crop


def scale_rule(crop: Crop) -> str:
    return crop.scale_rule
