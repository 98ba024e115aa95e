"""All that the benchmarks use of shardpipe beyond its public names.

The manifest's modules are imported on use, or they would count towards every peer's memory.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.inspection import memory as memory
from shardpipe.machine import usable_cores as usable_cores
from shardpipe.manifest.indexing.shard_scan import ScanOptions


def spooled_bytes(loader: Any) -> int:
    """What has been read ahead into a file in memory, and so is in no process's RSS."""
    spool = (pipeline := loader._runner.pipeline) and pipeline.reader.spool
    return os.fstat(spool.descriptor).st_blocks * 512 if spool else 0


def index_copies(manifest: Path, shard: Path, urls: list[str]) -> None:
    """Write a manifest of one shard under many names. Scanning each would give the same."""
    from shardpipe.manifest.indexing.merge import write_manifest
    from shardpipe.manifest.indexing.review import Choices, review
    from shardpipe.manifest.indexing.scan import scan

    part = scan(str(shard), ScanOptions())
    parts = [(url, part) for url in urls]
    write_manifest(manifest, lambda: parts, review(parts, {}, Choices()))


def list_windows(manifest: Path, output: Path, counts: Any, bounds: Any) -> None:
    """Write the manifest as `index --windows json.scenes` would, had the JSON these lists.

    `counts` has each sample's windows, and `bounds` a row of starts, one of ends and one of zeros.
    """
    from shardpipe.manifest.format import Extras
    from shardpipe.manifest.read import Manifest
    from shardpipe.manifest.windows.shapes import with_findings
    from shardpipe.manifest.windows.stored import Form, WindowList
    from shardpipe.manifest.write import rewrite

    listed = WindowList.of(Form("json", "scenes"), counts, bounds)
    files = Manifest(manifest)
    rewrite(files, None, Extras(window_list=with_findings(files, listed)), output)


def index_zeros(
    manifest: Path,
    shards: int,
    per_shard: int,
    sizes: dict[str, int],
    shapes: Callable[[int], list[tuple[int, ...]]],
) -> None:
    """Write a manifest, and beside it sparse shards of zeros that match its checksums.

    `sizes` has the bytes of each member of a sample, of which the first is an image or a video.
    `shapes` gives the shapes of those in the shard of a given number.
    """
    from shardpipe.manifest.indexing.merge import write_manifest
    from shardpipe.manifest.indexing.review import Notes
    from shardpipe.manifest.indexing.shard_scan import MEMBER, ShardScan

    members: NDArray[np.void] = np.zeros((per_shard, len(sizes)), MEMBER)
    members["sample"], members["field"] = np.indices(members.shape)
    members["size"] = list(sizes.values())
    members["crc"] = [zlib.crc32(bytes(size)) for size in sizes.values()]
    members["shape"][:, 0] = 1 + np.arange(per_shard)
    members = members.ravel()
    blocks = 1 + -(-members["size"].astype(np.int64) // 512)
    members["offset"] = np.cumsum(blocks) - blocks + 1
    size = 512 * int(blocks.sum() + 2)
    paths = [manifest.with_name(f"{number:06}.tar") for number in range(shards)]
    for path in paths:
        with path.open("wb") as file:
            file.truncate(size)

    endings = [f"{sample:04}" for sample in range(per_shard)]

    def parts() -> Iterator[tuple[str, ShardScan]]:
        for number, path in enumerate(paths):
            stem, table = path.stem, [(), *shapes(number)]
            keys = [stem + ending for ending in endings]
            scan = ShardScan(size, keys=keys, fields=[*sizes], shapes=table, members=members)
            yield str(path), scan

    write_manifest(manifest, parts, Notes({}, []))
