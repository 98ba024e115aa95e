"""What a frame's numbers mean, and how HDR and wide gamuts become ordinary RGB.

Matrices, primaries and transfer curves go by their numbers in H.273.
"""

from functools import cache
from typing import NamedTuple

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from numpy.typing import NDArray

_BT709, _BT601, _BT2020 = 1, 6, 9
_MATRICES = {"bt601": _BT601, "bt709": _BT709}
_CONVERTIBLE = _BT709, 4, 5, _BT601, 7, _BT2020  # with FCC, BT.470 and SMPTE 240M
_UNTAGGED = 0, 2, 3  # none, unspecified and reserved
_FULL_RANGE = 2
_PQ, _HLG = 16, 18

# From the linear light of wide primaries to that of BT.709's.
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_FROM_DCI_P3 = [[1.1575, -0.1550, -0.0026], [-0.0415, 1.0456, -0.0041], [-0.0180, -0.0786, 1.0966]]
_FROM_P3 = [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]]
_GAMUTS = {_BT2020: _FROM_BT2020, 11: _FROM_DCI_P3, 12: _FROM_P3}

_WHITE_NITS = 203  # of a sheet of paper in HDR, by BT.2408
_HLG_NITS = 1000  # of the display that HLG is rendered for
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_KNEE = 0.5  # light up to this share of white is kept, and all above is squeezed in below white
_DEEP_WHITE = 255 << 8  # in FFmpeg's RGB of 16 bits
_STEPS = 8191  # of light, in the table that makes it 8 bits


class Tags(NamedTuple):
    """How a clip's colours are coded."""

    matrix: int
    range: int
    primaries: int
    transfer: int

    @classmethod
    def of(cls, tagged: av.VideoFrame | VideoCodecContext) -> "Tags":
        return cls(tagged.colorspace, tagged.color_range, tagged.color_primaries, tagged.color_trc)

    @property
    def needs_mapping(self) -> bool:
        """Whether its RGB would look pale, or too dull, on an ordinary screen."""
        return self.transfer in (_PQ, _HLG) or self.primaries in _GAMUTS


def colour_tags(frame: av.VideoFrame, container: Tags, codec: str, matrix: str | None) -> Tags:
    """The frame's own, or else its container's. With neither, `matrix` or what FFmpeg takes."""
    own = Tags.of(frame)
    # VP8 has no tags, and its decoder says BT.601. Others say "limited range" where they have none.
    if codec in ("vp8", "libvpx") or own.matrix in _UNTAGGED:
        levels = own.range if own.range == _FULL_RANGE else container.range or own.range
        own = own._replace(matrix=container.matrix, range=levels)
    transfer = container.transfer if own.transfer in _UNTAGGED else own.transfer
    primaries = container.primaries if own.primaries in _UNTAGGED else own.primaries
    is_hdr, number = transfer in (_PQ, _HLG), own.matrix
    if is_hdr and primaries in _UNTAGGED:
        primaries = _BT2020
    if frame.format.is_rgb:
        number = frame.colorspace
    elif number in _UNTAGGED:
        number = _BT2020 if is_hdr else _MATRICES[matrix or "bt601"]
    elif number not in _CONVERTIBLE:
        raise ValueError(
            f"the clip's colour matrix, number {number} of H.273, cannot be made RGB "
            "(convert it to BT.709)"
        )
    return Tags(number, own.range, primaries, transfer)


def map_to_srgb(planes: NDArray[np.uint16], tags: Tags) -> NDArray[np.uint8]:
    """From [3, height, width] of 16 bits to [height, width, 3] of 8. Each pixel goes by itself."""
    light = _light_table(tags.transfer).take(planes >> 4)
    if tags.transfer == _HLG:  # it holds the scene's light, and a display adds contrast
        light *= np.einsum("c,chw->hw", _BT2020_LUMINANCE, light) ** np.float32(0.2)
        light *= _HLG_NITS / _WHITE_NITS
    if gamut := _GAMUTS.get(tags.primaries):  # not `@`, whose library starts threads
        light = np.einsum("rc,chw->rhw", np.array(gamut, np.float32), light)
    if tags.transfer in (_PQ, _HLG):  # by the brightest channel, so that hues stay
        peak = np.maximum(light.max(axis=0), _KNEE)
        light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    steps = (light * _STEPS + 0.5).clip(0, _STEPS).astype(np.intp)
    return np.stack(list(_srgb_table().take(steps)), axis=-1)


@cache
def _light_table(transfer: int) -> NDArray[np.float32]:
    """The linear light of each level of 12 bits. White is 1, except in HLG, whose peak is."""
    level = np.minimum((np.arange(4096) * 16 + 7.5) / _DEEP_WHITE, 1)
    if transfer == _PQ:  # the constants of both are BT.2100's
        root = level ** (1 / 78.84375)
        share = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** 6.277394636
        light = share * 10_000 / _WHITE_NITS
    elif transfer == _HLG:
        upper = (np.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(level <= 0.5, level**2 / 3, upper)
    else:  # as sRGB, so that greys keep their levels
        light = np.where(level <= 0.04045, level / 12.92, ((level + 0.055) / 1.055) ** 2.4)
    return np.asarray(light, np.float32)


@cache
def _srgb_table() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _STEPS + 1)
    level = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * level), np.uint8)
