"""A picture's embedded colour profile, converted to sRGB. Like viewers, we ignore a damaged one."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from shardpipe.formats.pictures import open_picture

_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}  # by a profile's colour space


class Profile:
    """A colour profile that is sound. Any number of threads may use it at once."""

    def __init__(self, data: bytes) -> None:
        source = ImageCms.ImageCmsProfile(io.BytesIO(data))
        self.mode = _MODES[source.profile.xcolor_space.strip()]
        srgb = ImageCms.createProfile("sRGB")
        self._transform = ImageCms.buildTransform(source, srgb, self.mode, "RGB")

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """As RGB, or as RGBA if the picture has transparency."""
        if not image.has_transparency_data:
            return self._transform.apply(image.convert(self.mode))
        image = image.convert("RGBA")
        converted = self._transform.apply(image.convert(self.mode))
        converted.putalpha(image.getchannel("A"))
        return converted

    def is_srgb(self) -> bool:
        """By what it does to a grid of colours, since sRGB goes by many names."""
        colours = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
        before = Image.fromarray(colours).convert(self.mode)
        change = np.asarray(self.to_srgb(before), int) - np.asarray(before.convert("RGB"))
        return bool(abs(change).max() <= 1)


def profile_of(image: Image.Image) -> Profile | None:
    """The profile to convert from, if the picture has one that suits it and is not sRGB."""
    data = image.info.get("icc_profile")
    profile = _parsed(data) if isinstance(data, bytes) else None
    if image.mode == "CMYK":
        suitable = ["CMYK"]
    else:  # editors also tag a grey picture with the RGB profile of their working space
        suitable = ["RGB", "L"] if Image.getmodebase(image.mode) == "L" else ["RGB"]
    return profile if profile and profile.mode in suitable else None


def jpeg_profile(data: bytes) -> Profile | None:
    with open_picture(data) as image:
        return profile_of(image)


@lru_cache(64)
def _parsed(data: bytes) -> Profile | None:
    try:
        profile = Profile(data)
    except (OSError, ValueError, KeyError, ImageCms.PyCMSError):
        return None
    return None if profile.is_srgb() else profile
