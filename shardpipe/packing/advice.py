"""The one form in which `pack` says what it could not use, or had to guess."""

from collections.abc import Iterator, Sequence

from shardpipe.errors import printable

AS_PAIRS = (
    "To keep each with its picture, put them in a tar as a.jpg and a.mask.png, run "
    "`shardpipe index`, and pack the manifest."
)


def advise(what: str, places: Sequence[str], way_out: str) -> Iterator[str]:
    """A line about some files or rows, unless there are none."""
    if places:
        yield advice_line(what, len(places), places[0], way_out)


def advice_line(what: str, count: int, first: str, way_out: str) -> str:
    return printable(f"{what}: {count:,}, such as {first}. {way_out}")
