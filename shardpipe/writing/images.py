"""A Pillow image or an array to an image file's bytes. No value is scaled or clipped on the way."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from shardpipe.codecs.picture.tiff import MOST_BANDS
from shardpipe.codecs.raster.files import import_extra

QUALITY = 95  # of the lossy formats

_FORMATS = {  # Pillow's names, where they are not the suffix itself
    **dict.fromkeys(("jpg", "jfif", "jpe"), "JPEG"),
    **dict.fromkeys(("apng", "image", "img"), "PNG"),
    **dict.fromkeys(("pgm", "pbm", "pnm"), "PPM"),
    "tif": "TIFF",
}
_LOSSY = "JPEG", "WEBP", "AVIF"
_OPAQUE = "JPEG", "PPM", "BMP"
_WITH_FRAMES = "GIF", "PNG", "WEBP", "AVIF", "TIFF"
_MOST_CHANNELS = 4


def encode_image(suffix: str, value: Any, *, channels_first: bool) -> bytes:
    """`channels_first` decides for an array whose shape leaves that open."""
    form, file = _FORMATS.get(suffix, suffix.upper()), io.BytesIO()
    options = {"quality": QUALITY} if form in _LOSSY else {}
    if isinstance(value, Image.Image):
        if getattr(value, "is_animated", False) and value.format != "MPO":  # a camera's JPEG
            if form not in _WITH_FRAMES:
                raise ValueError(
                    f"{form} would keep only one frame. Use .webp, or pass its .copy()"
                )
            value.save(file, form, save_all=True, **options)
            return file.getvalue()
        if value.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # the tag is not written
            value = ImageOps.exif_transpose(value)
        if value.mode.startswith(("I", "F")):  # which Pillow would clip to fit the format
            value = np.asarray(value)
    elif not isinstance(value, np.ndarray):
        raise ValueError(
            "it takes a Pillow image, an array, a tensor, or a file's bytes or Path, not this "
            f"{type(value).__name__}"
        )
    if isinstance(value, np.ndarray):
        pixels = _channels_last(value, channels_first, MOST_BANDS if form == "TIFF" else 0)
        if form == "TIFF" and not (
            pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,), (4,))
        ):
            bands = {"planarconfig": "contig"} if pixels.ndim == 3 else {}
            import_extra("tifffile").imwrite(file, pixels, photometric="minisblack", **bands)
            return file.getvalue()
        value = Image.fromarray(_narrow(pixels, form))
    _in_mode_for(form, value).save(file, form, icc_profile=value.info.get("icc_profile"), **options)
    return file.getvalue()


def _channels_last(array: NDArray[Any], by_default_first: bool, most_bands: int) -> NDArray[Any]:
    """[height, width], or with several channels after them."""
    if array.ndim == 3:
        for most in _MOST_CHANNELS, most_bands:
            may_be_first, may_be_last = array.shape[0] <= most, array.shape[-1] <= most
            if may_be_first or may_be_last:
                break
        if by_default_first if may_be_first == may_be_last else may_be_first:
            array = np.moveaxis(array, 0, -1)
        array = array[..., 0] if array.shape[-1] == 1 else array
    has_room = array.ndim == 2 or (array.ndim == 3 and (most_bands or may_be_first or may_be_last))
    if not (has_room and array.size and array.dtype.kind in "biuf"):
        raise ValueError(
            f"{array.dtype} of shape {array.shape} is no image, which has a height, a width and up "
            f"to {_MOST_CHANNELS} channels. Store it in .npy"
        )
    return array


def _narrow(pixels: NDArray[Any], form: str) -> NDArray[Any]:
    """In the least depth that holds them. A uint16 stays one, as a depth map should."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f":
        raise ValueError(
            f"the range of a {pixels.dtype} image is not known. Convert it to uint8, or keep its "
            "values in .npy or .tif"
        )
    low, high = int(pixels.min()), int(pixels.max())
    if low >= 0 and high < 1 << 8 and pixels.dtype.str[1:] != "u2":
        return pixels.astype(np.uint8)
    if low >= 0 and high < 1 << 16 and pixels.ndim == 2 and form in ("PNG", "PPM"):
        return pixels.astype(np.uint16)
    raise ValueError(
        f"{form} cannot hold {pixels.dtype} of shape {pixels.shape}, from {low} to {high}. Store "
        "it in .npy or .tif"
    )


def _in_mode_for(form: str, image: Image.Image) -> Image.Image:
    if form in _OPAQUE and image.has_transparency_data:
        if np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
            raise ValueError(f"{form} cannot hold transparency. Use .png or .webp, or convert it")
        return image.convert("L" if image.mode in ("L", "LA") else "RGB")
    return image.convert("RGB") if form in ("JPEG", "PPM") and image.mode == "P" else image
