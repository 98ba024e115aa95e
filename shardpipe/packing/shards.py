"""Samples written to numbered shards of a limited size, each indexed as soon as it is whole."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import ScanOptions, ShardScan
from shardpipe.packing.output import UNFINISHED
from shardpipe.packing.sample import Members
from shardpipe.storage.tar_writer import Permissions, write_tars

_PERMISSIONS = Permissions(0o444, "bigdata")  # as webdataset's own writer sets them


def write_shards(
    samples: Iterable[tuple[str, Members]], folder: Path, split: str, limit: int, video: bool
) -> Iterator[tuple[str, ShardScan]]:
    """Each shard's name and index. Only a sample over `limit` bytes makes a shard over it."""
    in_order = ((key, dict(sorted(members.items()))) for key, members in samples)
    paths = (str(folder / f"{split}-{number:06}.tar{UNFINISHED}") for number in count())
    for path in write_tars(in_order, paths, limit, _PERMISSIONS):
        name = path.removesuffix(UNFINISHED)
        index = scan(path, ScanOptions(video=video))  # now, while the page cache still holds it
        if index.faults:
            raise ShardpipeError(describe(name, *index.faults[0]))
        yield name, index
