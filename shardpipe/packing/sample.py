"""What there is to pack. All samples are listed before any is read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.manifest.columns import Cells
from shardpipe.packing.advice import PICTURES, Finding, Noun

Members = dict[str, bytes]  # by extension


class SourceOptions(NamedTuple):
    """The flags that say how to read the source, under their own names."""

    allow_splits: bool
    video: bool
    yolo: bool
    images: Path | None
    mask: list[str]
    pair: list[str]
    metadata: Path | None
    picture_column: str | None
    caption_column: str | None
    where: str | None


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
    columns: dict[str, Cells] = field(default_factory=dict)  # with a value for each sample
    classes: list[str] = field(default_factory=list)  # the name of each `cls`
    box_classes: dict[int, str] = field(default_factory=dict)  # the name of each box's label
    advice: list[str] = field(default_factory=list)  # on what was not used, or was guessed
    caption_files: bool = False  # whether `txt` is whatever file lay beside the picture
    faults: list[str] = field(default_factory=list)  # one line for each sample that is left out
    ignored: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    extensions: list[str] = field(default_factory=list)  # of all members
    masks: set[str] = field(default_factory=set)  # the extensions whose values must stay intact
    yolo: bool = False  # whether text of any extension may be YOLO labels
    video: bool = False  # whether clips are checked, and indexed for a `Video` field
    noun: Noun = PICTURES
    together: Callable[[str, str], bool] = lambda first, second: False  # in any one sample
    needed: set[Path] = field(default_factory=set)  # files that it reads, and which must stay
    entries: dict[str, Any] = field(default_factory=dict)  # more for the manifest's JSON

    def declare_masks(self, typed: Iterable[str]) -> None:
        """Take the values of --mask that name a member."""
        masks = {extension.strip(" .").lower() for extension in typed}
        usable = [extension for extension in self.extensions if codec_for(extension).maskable]
        if unknown := sorted(masks - set(usable)):
            raise ShardpipeError(
                f"--mask {abridge(unknown)} is none of the pictures and arrays: {abridge(usable)}."
            )
        self.masks |= masks


def same_ratio(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two sizes have one aspect ratio, give or take the pixel that a resize rounds away."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)
