"""What the manifest records of keypoints: how many an object has, and which are partners."""

import re
from collections.abc import Sequence
from typing import Any

from shardpipe.codecs.objects import Mirror, is_mirror
from shardpipe.packing.collection import Collection

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD = re.compile(r"(?i:left|right)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]")


def record_keypoints(
    collection: Collection, extension: str, count: int, mirror: Mirror | None
) -> None:
    role = {**collection.roles[extension], "keypoints": count}
    if mirror and len(mirror) == count and is_mirror(mirror):
        role["mirror"] = list(mirror)
    elif count > 1:
        collection.advice.append(
            f"The labels do not say which of the {count:,} keypoints are partners. To flip them, "
            "pass Boxes(..., mirror=)."
        )
    collection.roles[extension] = role


def pair_by_name(names: Sequence[Any], count: int) -> tuple[int, ...] | None:
    """The mirror that names such as left_eye and REye give, filled up to `count` keypoints.

    It is None where they leave it open. A name with a number and no side may lie on either.
    """
    own = [tuple(word.lower() for word in _WORD.findall(str(name))) for name in names]
    others = [tuple(_OTHER_SIDE.get(word, word) for word in words) for words in own]
    middle = [words for words, other in zip(own, others, strict=True) if words == other]
    if own == others or set(own) != set(others) or len(set(own)) < len(own):
        return None
    if any(word.isdigit() for words in middle for word in words):
        return None
    return *map(own.index, others), *range(len(own), count)
