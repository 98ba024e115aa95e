"""Samples written to tars of a limited size, through webdataset's writer."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from webdataset import TarWriter

from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import ScanOptions, ShardScan
from shardpipe.packing.output import UNFINISHED
from shardpipe.packing.sample import Members


def write_shards(
    samples: Iterable[tuple[str, Members]], folder: Path, split: str, limit: int, video: bool
) -> Iterator[tuple[str, ShardScan]]:
    """Each shard's name and index. Only a sample over `limit` bytes makes a shard over it."""
    sized = ((key, members, _tar_bytes(key, members)) for key, members in samples)
    room = limit // tarfile.RECORDSIZE * tarfile.RECORDSIZE - 2 * tarfile.BLOCKSIZE  # the end mark
    sample, number = next(sized, None), 0
    while sample:
        name, used = str(folder / f"{split}-{number:06}.tar"), 0
        with open(name + UNFINISHED, "wb") as file:
            with TarWriter(file, encoder=False, keep_meta=True, mtime=0) as tar:
                while sample and (not used or used + sample[2] <= room):
                    key, members, size = sample
                    tar.write({**members, "__key__": key})
                    sample, used = next(sized, None), used + size
            file.flush()
            os.fsync(file.fileno())
        # Now, while the page cache still holds it.
        part = scan(name + UNFINISHED, ScanOptions(video=video))
        if part.faults:
            raise ShardpipeError(describe(name, *part.faults[0]))
        yield name, part
        number += 1


def _tar_bytes(key: str, members: Members) -> int:
    headers = sum(len(tarfile.TarInfo(f"{key}.{extension}").tobuf()) for extension in members)
    return headers + sum(len(data) + -len(data) % tarfile.BLOCKSIZE for data in members.values())
