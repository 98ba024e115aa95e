"""What a crop costs a picture: the part that is cut off, or the padding that is added."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.crops import CenterCrop, Crop, Letterbox, RandomResizedCrop
from shardpipe.geometry import Geometry
from shardpipe.plan.buckets import Buckets, area_lost, fills

Loss = Literal["crop", "padding"]  # a share of the picture's area, or of the bucket's


def loss_of(crop: Crop) -> Loss | None:
    """The loss that follows from the sizes alone. None if each visit draws its own."""
    if isinstance(crop, RandomResizedCrop):
        return None
    return "padding" if isinstance(crop, Letterbox) else "crop"


def losses(crop: Crop, buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.float64]:
    """That loss, for pictures of these sizes in the chosen buckets, before any rounding."""
    if not loss_of(crop):
        return np.zeros(len(sizes))
    # What covering a bucket cuts off a picture, fitting inside it leaves empty.
    lost = area_lost(buckets, sizes, chosen)
    if isinstance(crop, CenterCrop):
        return 1 - (1 - lost) * crop.share**2
    if isinstance(crop, Letterbox) and not crop.enlarge:
        forgone = np.maximum(1, _scales(buckets, sizes, chosen).min(axis=1))
        return np.asarray(1 - (1 - lost) / forgone**2)
    return lost


def enlarged(crop: Crop, buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.bool_]:
    """Whether each picture is scaled up. For a random box: whether even the whole would be."""
    if isinstance(crop, Letterbox):
        return np.asarray((_scales(buckets, sizes, chosen).min(axis=1) > 1) & bool(crop.enlarge))
    if isinstance(crop, CenterCrop):
        return ~fills(buckets, (sizes * crop.share + 1e-6).astype(np.int64), chosen)
    return ~fills(buckets, sizes, chosen)


def cut_off(geometry: Geometry) -> float:
    """The share of the picture's area that one visit loses."""
    (height, width), source = geometry.original, geometry.source
    return 1 - source.height * source.width / (height * width)


def padding(geometry: Geometry) -> float:
    """The share of the bucket's area that one visit leaves empty."""
    (height, width), filled = geometry.target, geometry.destination
    return 1 - filled.height * filled.width / (height * width)


def _scales(buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.float64]:
    """[picture, axis]: the bucket's side over the picture's."""
    return np.asarray(np.array(buckets.sizes)[chosen] / np.maximum(sizes, 1))
