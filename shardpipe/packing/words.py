"""The words that datasets use for their parts, which say nothing of what a picture shows."""

from shardpipe.storage.locations.splits import spelling_in, words

IMAGES = frozenset({"image", "images", "img", "imgs", "jpegimages", "rgb", "input", "inputs"})
MASKS = frozenset(
    {"mask", "masks", "seg", "segs", "segm", "segmap", "segmentation", "segmentations", "semantic"}
    | {"panoptic", "instance", "instances", "label", "labels", "annotation", "annotations", "ann"}
    | {"anno", "annot", "gt", "groundtruth", "truth", "trimap", "trimaps", "matte", "mattes"}
    | {"alpha", "depth", "depths", "target", "targets", "conditioning"}
)
# They come with the words above, or with a split's.
FILLERS = frozenset(
    {"set", "sets", "data", "dataset", "split", "folder", "dir", "files", "photos", "pictures"}
    | {"pics", "frames", "samples", "raw", "original", "originals", "jpg", "jpeg", "png", "all"}
    | {"full", "mini", "small", "large", "extra", "final", "public", "private", "ilsvrc", "hr"}
    | {"lr", "left", "bit", "fine", "coarse", "ground", "ids", "color", "class", "object", "map"}
    | {"list", "autosplit"}
)
_PARTS = IMAGES | MASKS | FILLERS


def subject_of(name: str) -> tuple[str, ...]:
    """What a name says besides a split or a part: "cars" in `cars_train_images2`."""
    return tuple(
        word
        for word in words(name)
        if not (word in _PARTS or word.isdecimal() or spelling_in(word))
        and not (len(word) == 1 and word.isascii())
    )


def names_a_part(name: str) -> bool:
    """Whether a folder is called after what every dataset has, as `images` or `gtFine`."""
    found = words(name)
    if IMAGES.intersection(found):  # `images_2` is a part, and `label_2` a class
        return not subject_of(name)
    return bool(_PARTS.intersection(found)) and all(w in _PARTS or spelling_in(w) for w in found)


def names_annotations(name: str) -> bool:
    return names_a_part(name) and bool(MASKS.intersection(words(name)))


def without_parts(name: str) -> tuple[str, ...]:
    """What `ulm_7_leftImg8bit` and `ulm_7_gtFine_labelIds` have in common."""
    return tuple(word for word in words(name.replace("8bit", "")) if word not in _PARTS)
