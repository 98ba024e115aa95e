"""What fitting an image to its bucket costs: the part that is cut off, or the padding."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.crops import Crop
from shardpipe.geometry import Geometry
from shardpipe.plan.buckets import Buckets, area_lost, fills

Loss = Literal["crop", "padding"]  # a share of the image's area, or of the bucket's


def share_cut_off(geometry: Geometry) -> float:
    """The share of the image's area that one visit loses."""
    (height, width), source = geometry.original, geometry.source
    return 1 - source.height * source.width / (height * width)


def share_padded(geometry: Geometry) -> float:
    """The share of the bucket's area that one visit leaves empty."""
    (height, width), filled = geometry.target, geometry.destination
    return 1 - filled.height * filled.width / (height * width)


def loss_kind(crop: Crop) -> Loss | None:
    """The loss that follows from the sizes alone. None if each visit draws its own."""
    if crop.draws_scale:
        return None
    return "padding" if crop.pads else "crop"


def compute_losses(crop: Crop, buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.float64]:
    """That loss, for images of these sizes in the chosen buckets, before any rounding."""
    if not loss_kind(crop):
        return np.zeros(len(sizes))
    # What covering a bucket cuts off an image, fitting inside it leaves empty.
    lost = area_lost(buckets, sizes, chosen)
    if crop.side_share < 1:
        return 1 - (1 - lost) * crop.side_share**2
    if not crop.enlarge:
        forgone = np.maximum(1, _scales(buckets, sizes, chosen).min(axis=1))
        return np.asarray(1 - (1 - lost) / forgone**2)
    return lost


def is_enlarged(crop: Crop, buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.bool_]:
    """Whether each image is scaled up. For a random box: whether even the whole would be."""
    if crop.pads:
        return np.asarray((_scales(buckets, sizes, chosen).min(axis=1) > 1) & crop.enlarge)
    if crop.side_share < 1:
        return ~fills(buckets, (sizes * crop.side_share + 1e-6).astype(np.int64), chosen)
    return ~fills(buckets, sizes, chosen)


def _scales(buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.float64]:
    """[picture, axis]: the bucket's side over the image's."""
    return np.asarray(np.array(buckets.sizes)[chosen] / np.maximum(sizes, 1))
