"""What there is to pack, and what `pack` has to say of it. All is listed before any is read."""

import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.columns import Cells
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import Presence
from shardpipe.packing.spool import Spool

Members = dict[str, bytes]  # by extension

_PLACE_IN_LIST = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class Noun(NamedTuple):
    """What messages call the files that become samples."""

    one: str
    many: str


PICTURES = Noun("picture", "pictures")
CLIPS = Noun("clip", "clips")
BOTH = Noun("picture or clip", "pictures or clips")
RECORDINGS = Noun("recording", "recordings")
ARRAYS = Noun("array", "arrays")


class SourceOptions(NamedTuple):
    """The flags that say how to read the source, under their own names."""

    split: str | None
    allow_splits: bool
    unpaired: bool
    crowds: str | None
    boxes_on: str | None
    video: bool
    yolo: bool
    images: Path | None
    mask: list[str]
    pair: list[str]
    metadata: Path | None
    picture_column: str | None
    caption_column: str | None
    where: str | None
    without: Sequence[str] = ()


class LooseSample(NamedTuple):
    """A sample that is not in its new shard yet, with the means to read it.

    `read` raises `ValueError` if the sample is damaged.
    """

    key: str
    origin: str  # what the user calls it
    read: Callable[[], Members]
    # These two are for a sample of a `Part`, of which the collection knows nothing.
    # A column whose values are not all `is_short` and of one type stays out of the manifest.
    columns: Mapping[str, Any] = MappingProxyType({})
    image: str = ""  # the member by which exact copies are found, if it has one


class Part(NamedTuple):
    """Some samples of a source that can only be read from front to back, as Parquet is."""

    count: int  # type: ignore[assignment]
    read: Callable[[], Iterator[LooseSample]]  # in any process, whatever other parts were read


class Measure(NamedTuple):
    """What the source is like now."""

    version: str  # changes with any file that its samples are read from
    sizes: Ints = np.zeros(0, np.int64)  # for each of `keys`, in a tar, as far as is known


def size_in_tar(size: Any) -> Any:
    """Of a member with its header. It takes a number or an array."""
    return tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE


@dataclass
class Collection:
    """The samples of the command's SOURCE, and what was learnt while they were listed."""

    keys: Sequence[str] = ()  # of the samples that can be read in any order
    sample: Callable[[int], LooseSample] = ().__getitem__  # makes one of those, by its number
    parts: list[Part] = field(default_factory=list)  # in the place of `keys` and `columns`
    measure: Callable[[], Measure] = lambda: Measure("")
    columns: dict[str, Cells] = field(default_factory=dict)  # with a value for each sample
    classes: list[str] = field(default_factory=list)  # the name of each `cls`
    box_classes: dict[int, str] = field(default_factory=dict)  # the name of each box's label
    advice: list[str] = field(default_factory=list)  # on what some samples lack
    faults: list[str] = field(default_factory=list)  # one line for each sample that is left out
    ignored: defaultdict[str, Spool[str]] = field(default_factory=lambda: defaultdict(Spool))
    presence: Presence = field(default_factory=lambda: Presence.of_samples({}))
    roles: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # as in a manifest
    latents: list[str] = field(default_factory=list)  # precomputed values that lie over the image
    values: dict[str, tuple[str, ...]] = field(default_factory=dict)  # precomputed, by name
    root: Path = Path()  # the folder that the images' paths start from
    # For each sample, the first origin that has the same image. It may have to read them.
    find_originals: Callable[[], Iterable[str]] = list
    yolo: bool = False  # whether text of any extension may be YOLO labels
    video: bool = False  # whether videos are checked, and indexed for a `Video` field
    noun: Noun = PICTURES
    needed: set[Path] = field(default_factory=set)  # files that it reads, and which must stay
    entries: dict[str, Any] = field(default_factory=dict)  # more for the manifest's JSON

    @property
    def count(self) -> int:
        return len(self.keys) + sum(part.count for part in self.parts)

    @property
    def masks(self) -> set[str]:
        """The members whose values must stay intact."""
        return {name for name, role in self.roles.items() if role["kind"] in ("mask", "depth")}

    def leave_out(self, unwanted: set[str]) -> None:
        """Forget what was learnt of the members that --without names."""
        self.roles = {name: role for name, role in self.roles.items() if name not in unwanted}
        if "cls" in unwanted:
            self.classes = []
        if unwanted and all(role["kind"] != "boxes" for role in self.roles.values()):
            self.box_classes = {}

    def declare(self, flag: str, typed: Iterable[str], kind: str) -> None:
        """Take the values of --mask or --pair that name a member."""
        members = parse_members(typed)
        usable = sorted(name for name in self.presence.extensions if codec_for(name).maskable)
        if unknown := sorted(members - set(usable)):
            raise ShardpipeError(
                f"{flag} {abridge(unknown)} is none of the pictures and arrays: {abridge(usable)}."
            )
        self.roles |= {member: role_of(member, kind) for member in members}


def role_of(member: str, kind: str) -> dict[str, str]:
    """An array that is paired with an image is a map of values, like a depth map."""
    return {"kind": "depth" if kind == "picture" and not codec_for(member).spatial else kind}


def parse_members(typed: Iterable[str]) -> frozenset[str]:
    return frozenset(extension.strip(" .").lower() for extension in typed)


def parse_without(typed: Iterable[str]) -> frozenset[str]:
    return parse_members(name for text in typed for name in re.split("[;,]", text))


def find_unwanted(typed: Iterable[str], present: Mapping[str, Iterable[str]]) -> set[str]:
    """The members that --without names. `present` has those that each name stands for."""
    names = parse_without(typed)
    known = {name.lower(): members for name, members in present.items()}
    if unknown := sorted(names - known.keys()):
        raise ShardpipeError(
            f"--without {abridge(unknown)} is nothing that the samples have: "
            f"{abridge(sorted(present), 20)}."
        )
    unwanted = {member for name in names for member in known[name]}
    if names and {NAME, *unwanted}.issuperset(m for own in present.values() for m in own):
        raise ShardpipeError("--without names every member, which leaves nothing to pack.")
    return unwanted


def pattern_of(extension: str) -> str:
    """`images.*.jpg` for `images.0.jpg`, an item of a list. Any other stays as it is."""
    return _PLACE_IN_LIST.sub("*", extension)


class Notice(NamedTuple):
    """Something that is noticed once a sample is read, and is counted over all of them."""

    what: str
    outcome: str  # or, if it stops the run, the way on
    stops_above: float | None = None  # a share of all samples, up to which it is chance


class NoticeCounter:
    """A count of what was noticed in the samples, of which there are `total`."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._counts: Counter[Notice] = Counter()
        self._first: dict[Notice, str] = {}

    def add(self, origin: str, found: list[Notice]) -> None:
        for notice in found:
            self._count(notice, 1, origin)

    def state(self) -> list[Any]:
        """As JSON, for another counter to `merge`."""
        return [[notice, count, self._first[notice]] for notice, count in self._counts.items()]

    def merge(self, state: list[Any]) -> None:
        for notice, count, first in state:
            self._count(Notice(*notice), count, first)

    def _count(self, notice: Notice, count: int, origin: str) -> None:
        self._counts[notice] += count
        self._first[notice] = min(origin, self._first.get(notice, origin))
        share = notice.stops_above
        if share is not None and self._counts[notice] > share * self._total:
            cause = f"{notice.what}, such as {origin}, stopped the run. {notice.outcome}"
            raise ShardpipeError(printable(f"{cause} Nothing was written."))

    def advice(self) -> Iterator[str]:
        for notice in sorted(self._counts, key=lambda notice: notice.what):
            if notice.stops_above is None:
                count, first = self._counts[notice], self._first[notice]
                yield _format_count(notice.what, count, first, notice.outcome)


def note_count(what: str, places: Iterable[str], outcome: str) -> Iterator[str]:
    """A line about some files or rows, unless there are none."""
    places = iter(places)
    for first in places:
        yield _format_count(what, 1 + sum(1 for _ in places), first, outcome)


def _format_count(what: str, count: int, first: str, outcome: str) -> str:
    return printable(f"{what}: {count:,}, such as {first}. {outcome}")
