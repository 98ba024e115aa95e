"""A sample to be packed. A source lists all of its samples before it reads any."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Members = dict[str, bytes]  # by extension


class LooseSample(NamedTuple):
    key: str
    origin: str  # what the user calls it; samples that share a picture share this
    read: Callable[[], Members]  # raises `ValueError` if this sample is damaged


@dataclass
class Collection:
    samples: list[LooseSample] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the name of each `cls`
    advice: list[str] = field(default_factory=list)  # on what was not used, or was guessed
    caption_files: bool = False  # whether `txt` is whatever file lay beside the picture
    faults: list[str] = field(default_factory=list)  # one line for each sample that is left out
    ignored: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    extensions: list[str] = field(default_factory=list)  # of all members
    together: Callable[[str, str], bool] = lambda first, second: False  # in any one sample
    shards: set[Path] = field(default_factory=set)  # that it reads, and which must stay
