"""What there is to pack. All samples are listed before any is read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shardpipe.packing.advice import Finding

Members = dict[str, bytes]  # by extension

YOLO_BOXES = "boxes.txt"
COCO_BOXES = "boxes.json"


class LooseSample(NamedTuple):
    """A sample that is not in its new shard yet, with the means to read it.

    `read` adds what it notices to the list that it is given, and raises `ValueError` if the sample
    is damaged.
    """

    key: str
    origin: str  # what the user calls it; samples that share a picture share this
    read: Callable[[list[Finding]], Members]


@dataclass
class Collection:
    """The samples of the command's SOURCE, and what was learnt while they were listed."""

    samples: list[LooseSample] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the name of each `cls`
    box_classes: list[str | None] = field(default_factory=list)  # of each box label; None in gaps
    advice: list[str] = field(default_factory=list)  # on what was not used, or was guessed
    caption_files: bool = False  # whether `txt` is whatever file lay beside the picture
    faults: list[str] = field(default_factory=list)  # one line for each sample that is left out
    ignored: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    extensions: list[str] = field(default_factory=list)  # of all members
    masks: frozenset[str] = frozenset()  # the paired pictures that are named as masks
    together: Callable[[str, str], bool] = lambda first, second: False  # in any one sample
    shards: set[Path] = field(default_factory=set)  # that it reads, and which must stay
