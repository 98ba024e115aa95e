"""The stretches of a manifest's large members.

They are found by a member's digest, and not by its sample. So a join, a view or a window needs no
bookkeeping for them, and members with the same bytes share theirs.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints
from shardpipe.storage.shard import Extents
from shardpipe.storage.stretches import MIN_RANGED_BYTES

_NONE = np.zeros(0, np.uint64)


class StretchTable(NamedTuple):
    """Each member's `Stretches`, as they are dumped."""

    digest: Ints = _NONE  # [member]: ascending
    start: Ints = _NONE  # [member]: in `data`
    size: Ints = _NONE
    outline: Ints = _NONE  # [member]: the size of its outline
    data: NDArray[np.uint8] = _NONE.view(np.uint8)

    def of(self, columns: Iterable[Extents]) -> dict[int, bytes]:
        """Those of some members, by digest."""
        if not len(self.digest):
            return {}
        pairs = (pair for own in columns for pair in zip(own.digests, own.sizes, strict=True))
        return dict(self.entries([digest for digest, size in pairs if size > MIN_RANGED_BYTES]))

    def entries(self, digests: Ints | list[int]) -> Iterator[tuple[int, bytes]]:
        """Those that it has, each once."""
        for row in np.unique(self._rows(digests)).tolist():
            if row >= 0:
                start = self.start.item(row)
                yield (
                    self.digest.item(row),
                    self.data[start : start + self.size.item(row)].tobytes(),
                )

    def has(self, digests: Ints) -> Flags:
        return self._rows(digests) >= 0

    def has_outline(self, digests: Ints) -> Flags:
        rows = self._rows(digests)
        return np.asarray((rows >= 0) & (self.outline[rows] > 0) if len(self.digest) else rows >= 0)

    def is_sound(self) -> bool:
        if len(set(map(len, self[:4]))) > 1 or (self.digest[1:] <= self.digest[:-1]).any():
            return False
        return bool(
            (self.start.astype(np.int64) + self.size.astype(np.int64) <= len(self.data)).all()
        )

    def _rows(self, digests: Ints | list[int]) -> Ints:
        """-1 for one that it lacks."""
        wanted = np.asarray(digests, self.digest.dtype)
        if not len(self.digest):
            return np.full(len(wanted), -1)
        rows = self.digest.searchsorted(wanted)
        return np.where(self.digest.take(rows, mode="clip") == wanted, rows, -1)
