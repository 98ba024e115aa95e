"""The random crop of ImageNet training, written apart from shardpipe's, for the peers to use."""

import math
import random
from typing import Any, NamedTuple

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


class Cut(NamedTuple):
    """The box of a picture that is scaled to the target, and whether it is then mirrored."""

    top: int
    left: int
    height: int
    width: int
    flipped: bool

    @classmethod
    def from_affine(cls, affine: Any, side: int) -> "Cut":
        (across, _, x), (_, down, y) = affine.tolist()
        left = min(-x / across, (side - x) / across)
        box = -y / down, left, side / down, side / abs(across)
        return cls._make([*map(round, box), across < 0])


def draw_cut(size: tuple[int, int]) -> Cut:
    """Quicker than torchvision's own draw, which makes a tensor of each number."""
    (h, w), flipped = size, random.random() < 0.5
    for _ in range(10):
        area = h * w * random.uniform(*SCALE)
        ratio = math.exp(random.uniform(*map(math.log, RATIO)))
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= h and 0 < width <= w:
            break
    else:
        height, width = min(h, round(w / RATIO[0])), min(w, round(h * RATIO[1]))
    return Cut(random.randint(0, h - height), random.randint(0, w - width), height, width, flipped)
