"""All that the benchmarks use of shardpipe beyond its public names.

The manifest's modules are imported on use, or they would count towards every peer's memory.
"""

import hashlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.inspection import memory as memory
from shardpipe.machine import usable_cores as usable_cores
from shardpipe.manifest.indexing.shard_scan import ScanOptions

KEY_DIGITS = 10


def spooled_bytes(loader: Any) -> int:
    """What has been read ahead into a file in memory, and so is in no process's RSS."""
    spool = (pipeline := loader._runner.pipeline) and pipeline.reader.spool
    return os.fstat(spool.descriptor).st_blocks * 512 if spool else 0


def batches_left(loader: Any) -> int:
    """Of a training loader's present epoch."""
    return int(next(loader.stream._cursor.epoch_lengths()))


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
    samples: int,
    per_shard: int,
    sizes: dict[str, int],
    shapes: NDArray[Any],
    columns: Mapping[str, NDArray[Any]] = {},
    sparse: bool = False,
) -> None:
    """Write a manifest, and beside it sparse shards of zeros that match its checksums.

    `sizes` has the bytes of each member of a sample, of which the first is an image or a video.
    `shapes` has the sides of those for some whole shards, and `columns` numbers. Both repeat.
    With `sparse`, the shapes alone are written, so all keys and members are empty.
    """
    from shardpipe.manifest.columns import Column
    from shardpipe.manifest.format import Extras
    from shardpipe.manifest.write import ManifestWriter, ShapeTable, bytes_in_tar, choose_block

    blocks = np.array([1 + -(-size // 512) for size in sizes.values()])
    shard_bytes = 512 * int(per_shard * blocks.sum() + 2)
    names = [f"{number:06}.tar" for number in range(samples // per_shard)]
    for name in names:
        with open(f"{manifest.parent}/{name}", "wb", buffering=0) as file:
            file.truncate(shard_bytes)

    table, period = ShapeTable(), np.arange(len(shapes))
    arrays = {(next(iter(sizes)), "shape"): table.number(map(tuple, shapes.tolist()))}
    for (extension, size), first in zip(sizes.items(), blocks.cumsum() - blocks + 1, strict=True):
        own = {"offset": first + period % per_shard * blocks.sum(), "size": size}
        for array, values in (own | {"crc": zlib.crc32(bytes(size))}).items():
            arrays[extension, array] = np.broadcast_to(0 if sparse else values, len(period))

    with ManifestWriter(manifest, samples) as writer:
        for extension in sizes:
            largest = {a: int(values.max()) for (e, a), values in arrays.items() if e == extension}
            writer.reserve_field(extension, samples, largest, is_joined=False)
        writer.reserve_keys(1 if sparse else KEY_DIGITS * samples)
        writer.store_shapes(table.array())
        for start in range(0, samples, len(period)):
            for (extension, array), values in arrays.items():
                if not sparse or array == "shape":
                    writer.append(("fields", extension, array), values[: samples - start])
            if not sparse:
                numbers = start + period[: samples - start]
                writer.append(("keys", "text"), _digits(numbers))
                writer.append(("keys", "end"), KEY_DIGITS * (numbers + 1))
        whole = {name: Column("number", np.resize(own, samples)) for name, own in columns.items()}
        shards = [{"url": name, "samples": per_shard, "bytes": shard_bytes} for name in names]
        writer.finish(
            hashlib.sha256(repr([samples, sizes, sparse]).encode()).hexdigest()[:32],
            choose_block(samples, samples * bytes_in_tar(np.array([*sizes.values()]))),
            writer.store_extras(Extras(whole)) | {"ignored": {}, "left_out": [], "shards": shards},
        )


def _digits(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    """The numbers as keys, end to end."""
    text, rest = np.empty((len(numbers), KEY_DIGITS), np.uint8), numbers.astype(np.uint32)
    for place in reversed(range(KEY_DIGITS)):
        text[:, place], rest = rest - (higher := rest // 10) * 10 + ord("0"), higher
    return text.ravel()
