"""The pixel cache under `Mosaic`: an entry is the decoder's image, of which all tiles are made."""

from collections.abc import Mapping
from typing import Any

from shardpipe.job import Job
from shardpipe.pixelcache.maker import CachingMaker, LoadedRow
from shardpipe.runtime.maker import Outs
from shardpipe.runtime.mosaic import MosaicMaker


class CachingMosaicMaker(CachingMaker, MosaicMaker):
    """The first base loads the samples, and leaves to the second what the cache does not have."""

    def _join_rows(
        self, job: Job, outs: Mapping[int, Outs], numbers: list[int], loaded: list[LoadedRow]
    ) -> list[LoadedRow]:
        samples: list[Any] = [row.sample for row in loaded]
        if any(sample is None for sample in samples):
            return [LoadedRow(None)]
        joined = super()._join_rows(job, outs, numbers, samples)
        return [row._replace(sample=own) for row, own in zip(loaded, joined, strict=False)]
