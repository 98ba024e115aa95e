"""One batch to be made. A job is self-contained, so whoever makes it needs no manifest or plan."""

from collections.abc import Sequence
from typing import NamedTuple

from shardpipe.geometry import Size
from shardpipe.schedule.rows import Rows


class Job(NamedTuple):
    """The rows of one batch or, with `replaces`, spares for those of its rows that failed."""

    rows: Rows
    valid: list[bool]
    target: Size | None  # None leaves pictures at their own size
    seed: int  # for `batch_transform`
    replaces: Sequence[int] = ()  # the row of the batch that each spare is for
    frames: int | None = None  # of each clip; None gives all that it can fill
    edge: float | None = None  # of a bucket by length
