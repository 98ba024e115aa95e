"""The one form in which `pack` says what it could not use, or had to guess."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardpipe.errors import printable


class Noun(NamedTuple):
    """What messages call the files that become samples."""

    one: str
    many: str


PICTURES = Noun("picture", "pictures")
CLIPS = Noun("clip", "clips")
BOTH = Noun("picture or clip", "pictures or clips")


class Finding(NamedTuple):
    """Something that is noticed once a sample is read, and is counted over all of them."""

    what: str
    way_out: str
    least_share: float = 0  # of all samples, below which it is chance
    stops: bool = False  # whether the run ends once that share is reached


def advise(what: str, places: Sequence[str], way_out: str) -> Iterator[str]:
    """A line about some files or rows, unless there are none."""
    if places:
        yield advice_line(what, len(places), places[0], way_out)


def advice_line(what: str, count: int, first: str, way_out: str) -> str:
    return printable(f"{what}: {count:,}, such as {first}. {way_out}")
