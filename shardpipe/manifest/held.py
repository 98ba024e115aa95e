"""Tiny members that a manifest holds itself, since an entry of a tar would cost each 1 KB.

They are much alike, as scores are behind their safetensors header. So each is padded to a row of
one width, and only the bytes in which those rows differ are stored for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.storage.shard import checksums

SIZE_BYTES = 4  # a row begins with its member's size

Bytes = NDArray[np.uint8]


def pad_members(members: Sequence[bytes]) -> Bytes:
    """[member, byte]: its size, the member, and then zeros."""
    width = max(map(len, members))
    rows = (len(own).to_bytes(SIZE_BYTES, "little") + own.ljust(width, b"\0") for own in members)
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(members), -1)


def sizes_in(padded: Bytes) -> Ints:
    return np.ascontiguousarray(padded[:, :SIZE_BYTES]).view("<u4")[:, 0]


@dataclass(frozen=True)
class Held:
    """The rows of `pad_members`, as they are stored."""

    template: Bytes  # what they have in common
    places: Ints  # ascending: where they may differ
    varying: Bytes  # [member, place]

    @classmethod
    def of(cls, padded: Bytes) -> "Held":
        places = np.flatnonzero((padded != padded[0]).any(axis=0))
        return cls(padded[0].copy(), places, padded[:, places])

    @classmethod
    def gather(cls, count: int, pieces: Sequence[tuple[Ints, "Held"]]) -> "Held":
        """Each piece says which of the `count` members are its own. Any others mean nothing."""
        width = max(len(own.template) for _, own in pieces)
        templates = np.array([np.pad(h.template, (0, width - len(h.template))) for _, h in pieces])
        differs = (templates != templates[0]).any(axis=0)
        for _, own in pieces:
            differs[own.places] = True
        places = np.flatnonzero(differs)
        varying = np.zeros((count, len(places)), np.uint8)
        for (rows, own), template in zip(pieces, templates, strict=True):
            varying[rows] = template[places]
            varying[np.ix_(rows, places.searchsorted(own.places))] = own.varying
        return cls(templates[0] * ~differs, places, varying)

    def take(self, rows: NDArray[np.integer | np.bool_]) -> "Held":
        return replace(self, varying=self.varying[rows])

    def contents(self, rows: Ints | slice) -> list[bytes]:
        width = len(self.template)
        padded = self._padded(rows, width)
        data, starts = padded.tobytes(), range(SIZE_BYTES, padded.size + SIZE_BYTES, width)
        pairs = zip(starts, sizes_in(padded).tolist(), strict=True)
        return [data[start : start + size] for start, size in pairs]

    def sizes(self, rows: Ints | slice) -> Ints:
        return sizes_in(self._padded(rows, SIZE_BYTES))

    def checksums(self, rows: Ints | slice) -> Ints:
        """[member, 2]: the CRC-32 and the digest that it would have in a tar."""
        found = [checksums([data]) for data in self.contents(rows)]
        return np.array(found, np.uint64).reshape(-1, 2)

    def _padded(self, rows: Ints | slice, width: int) -> Bytes:
        varying, wanted = self.varying[rows], self.places < width
        padded = np.tile(self.template[:width], (len(varying), 1))
        padded[:, self.places[wanted]] = varying[:, wanted]
        return padded
