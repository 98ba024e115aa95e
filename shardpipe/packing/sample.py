"""A sample to be packed. A source lists all of its samples before it reads any."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Members = dict[str, bytes]  # by extension


class Sample(NamedTuple):
    key: str
    origin: str  # what the user calls it; samples that share a picture share this
    read: Callable[[], Members]  # raises `ValueError` if this sample is damaged


@dataclass
class Source:
    samples: list[Sample] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the name of each `cls`
    text_columns: list[str] = field(default_factory=list)  # that could have been the caption
    faults: list[str] = field(default_factory=list)  # one line for each sample that is left out
    ignored: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    extensions: list[str] = field(default_factory=list)  # of all members
    together: Callable[[str, str], bool] = lambda first, second: False  # in any one sample
    shards: set[Path] = field(default_factory=set)  # that it reads, and which must stay
