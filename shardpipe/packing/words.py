"""The words in the name of a file or folder, and those that datasets use for their parts."""

import re
from functools import lru_cache

IMAGES = frozenset({"image", "images", "img", "imgs", "jpegimages", "rgb", "input", "inputs"})
MASKS = frozenset(
    {"mask", "masks", "seg", "segs", "segm", "segmap", "segmentation", "segmentations", "semantic"}
    | {"panoptic", "instance", "instances", "label", "labels", "annotation", "annotations", "ann"}
    | {"anno", "annot", "gt", "groundtruth", "truth", "trimap", "trimaps", "matte", "mattes"}
    | {"alpha", "depth", "depths", "target", "targets", "conditioning"}
)
# They come with the words above, or with a split's, and say nothing of what a picture shows.
FILLERS = frozenset(
    {"set", "sets", "data", "dataset", "split", "folder", "dir", "files", "photos", "pictures"}
    | {"pics", "frames", "samples", "raw", "original", "originals", "jpg", "jpeg", "png", "all"}
    | {"full", "mini", "small", "large", "extra", "final", "public", "private", "ilsvrc", "hr"}
    | {"lr", "left", "fine", "coarse", "ground", "ids", "color", "class", "object", "map"}
    | {"query", "gallery", "bbox", "pred", "predictions", "examples", "preview", "backup", "docs"}
)

# The first form is for `VOCtest`, whose last capital starts no word.
_WORD = re.compile(r"[A-Z]{2,}(?=train|val|test)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """`JPEGImages_val2017` has the words jpeg, images, val and 2017."""
    return tuple(word.lower() for word in _WORD.findall(name.replace("8bit", "")))  # Cityscapes


def is_filler(word: str) -> bool:
    return word in FILLERS or word.isdecimal() or (len(word) == 1 and word.isascii())


def names_a_part(name: str) -> bool:
    """Whether a folder is called after what every dataset has, as `images` or `gtFine`."""
    found = words(name)
    return bool(found) and all(w in IMAGES or w in MASKS or w in FILLERS for w in found)
