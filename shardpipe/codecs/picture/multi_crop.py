"""Moved to `codec`."""

from shardpipe.codecs.picture.codec import Views as Views
from shardpipe.crops import Crop


def scale_rule(crop: Crop) -> str:
    return crop.scale_rule
