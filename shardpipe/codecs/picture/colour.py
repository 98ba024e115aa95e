"""What a loaded image's numbers mean, by the bit depth and colour profile that its file declares.

Pillow makes 8 bits of most samples. It leaves deep grey as stored, but stretches a PGM's to 16.
A profile is converted to sRGB. Like viewers, we ignore a damaged one.
"""

import io
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from shardpipe.codecs.picture.common import Depth
from shardpipe.codecs.picture.header import open_picture

_MODES = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}  # by a profile's colour space


def depth_of(image: Image.Image) -> Depth:
    depth: Depth = image.info.get("depth", Depth())
    return depth


def needs_scaling(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or depth_of(image).signed


def as_8_bits(image: Image.Image) -> Image.Image:
    """Deep grey, scaled. Pillow's own conversion would clip it to a white sheet."""
    values, white = _signed_values(image), _loaded_white(image)
    least, most = values.min(), values.max()
    if not 0 <= least <= most <= white:
        raise ValueError(
            f"picture has values outside 0 to {white} (from {least} to {most}), so its black and "
            "white are unknown"
        )
    if white > 65535 and 0 < most < white / 510:
        # Such files mostly hold 8-bit or 16-bit values, and do not say which.
        raise ValueError(
            f"picture has 32-bit samples of at most {most}, which would all be black: save it "
            "with the depth that its values have, or read it as a mask"
        )
    shades = white - values if depth_of(image).white_is_zero else values
    grey = Image.fromarray((shades * np.float32(255 / white) + 0.5).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def stored_values(image: Image.Image) -> NDArray[Any]:
    """The numbers in the file, with Pillow's scaling and inverting undone."""
    if lost := image.info.get("lost"):
        raise ValueError(f"a mask keeps all its values, and this TIFF has {lost}: store it as .npy")
    values, depth, white = _signed_values(image), depth_of(image), _loaded_white(image)
    if image.mode[0] == "P" or "depth" not in image.info:
        return values
    if depth.largest > white:
        raise ValueError(
            "a mask of several channels can have 8 bits each, and this has more: store it as .npy"
        )
    if depth.white_is_zero and image.mode in ("1", "L"):
        values = ~values
    if depth.largest < white:
        values = np.rint(values * (depth.largest / white)).astype(values.dtype)
    return values


def _loaded_white(image: Image.Image) -> int:
    if image.format == "PPM" and image.mode == "I":
        return 65535
    return depth_of(image).largest if needs_scaling(image) else 1 if image.mode == "1" else 255


def _signed_values(image: Image.Image) -> NDArray[Any]:
    """Pillow has only unsigned 8 bits and signed 32. Their types stay wherever the values fit."""
    values, depth = np.asarray(image), depth_of(image)
    if image.mode == "L" and depth.signed and values.max() > 127:
        return values.view(np.int8)
    if image.mode == "I" and not depth.signed and values.min() < 0:
        return values.view(np.uint32)
    return values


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
    profile = _parse_profile(data) if isinstance(data, bytes) else None
    if image.mode == "CMYK":
        suitable = ["CMYK"]
    else:  # editors also tag a grey picture with the RGB profile of their working space
        suitable = ["RGB", "L"] if Image.getmodebase(image.mode) == "L" else ["RGB"]
    return profile if profile and profile.mode in suitable else None


def jpeg_profile(data: bytes) -> Profile | None:
    with open_picture(data) as image:
        return profile_of(image)


@lru_cache(64)
def _parse_profile(data: bytes) -> Profile | None:
    try:
        profile = Profile(data)
    except (OSError, ValueError, KeyError, ImageCms.PyCMSError):
        return None
    return None if profile.is_srgb() else profile
