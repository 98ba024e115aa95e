"""The column `checksum`, which is the same for exact duplicates. The index alone gives it."""

from collections.abc import Sequence

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.manifest.columns import Cells, Where
from shardpipe.manifest.fingerprints import digest_of, hash_bounds, own_extensions, size_and_crc
from shardpipe.manifest.keys import Hashes, hash_keys, hash_mix
from shardpipe.manifest.read import FieldTable, Manifest

CHECKSUM = "checksum"


class Checksums:
    """Of each sample's first member among `main` or, if it has none, of all its own members.

    A window's also covers its bounds. Manifests before format 3 have no digests, and a size and a
    CRC-32 alone would take different small PNGs for the same, so their samples have no checksum.
    """

    def __init__(self, manifest: Manifest, main: Sequence[FieldTable]) -> None:
        self._manifest, self._main = manifest, main
        self._own = {name: manifest.fields[name] for name in own_extensions(manifest)}

    def are_recorded(self) -> bool:
        """Whether any sample can have one."""
        return any(field.digest is not None for field in self._main or self._own.values())

    def are_complete(self) -> bool:
        """A result of `precompute` may have samples from manifests of several formats."""
        fields = [*self._main, *self._own.values()]
        return all(field.digest is not None and np.asarray(field.digest).all() for field in fields)

    def __call__(self, where: Where) -> Cells:
        count = len(self._manifest)
        samples = np.arange(*where.indices(count)) if isinstance(where, slice) else where
        sums, left = np.zeros(len(samples), np.uint64), np.arange(len(samples))
        for field in self._main:
            rows = field.rows(samples[left])
            sums[left[rows >= 0]] = _hash_members(field, rows[rows >= 0])
            left = left[rows < 0]
        for name, field in zip(hash_keys(list(self._own)), self._own.values(), strict=True):
            rows = field.rows(samples[left])
            sums[left[rows >= 0]] += hash_mix(_hash_members(field, rows[rows >= 0]), name)
        if windows := self._manifest.extras.windows:
            sums += hash_bounds(windows.bounds[samples])
        return Cells("number", sums.view(np.int64), np.ones(len(sums), np.bool_))


def _hash_members(field: FieldTable, rows: Ints) -> Hashes:
    """A digest has only 63 bits, and the size and CRC-32 fill the last."""
    return hash_mix(digest_of(field, rows), size_and_crc(field, rows))
